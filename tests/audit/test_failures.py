"""Reports and terminal views name the failure of a degraded flight, and the action that it calls for."""

import pytest
from msgspec.structs import replace

from skytally.audit.fleet import aggregate_audits
from skytally.audit.report import render_fleet_report
from skytally.audit.runner import audit_with_report
from skytally.audit.settings import AuditSettings
from skytally.cli.audit_view import print_fleet_audit, print_flight_audit
from skytally.cli.flight_view import render_summary
from skytally.cli.output import stdout_console
from skytally.schema.records import Find
from support.flights import CALIBRATION, FlightBuilder

MISSED_ADVICE = "misses people: search this ground again"
FALSE_ALERTS_ADVICE = "the crew cannot keep up"


@pytest.fixture(scope="module")
def audits(tmp_path_factory):
    """Map each flight ID to its (audit, report)."""
    log_directory, results = tmp_path_factory.mktemp("flights"), {}
    calibration = replace(CALIBRATION, max_false_alerts_per_minute=2.0)
    for flight_id, false_positive_count, has_missed_people in (
        ("empty", 0, False),
        ("noisy", 5, False),
        ("missing", 0, True),
        ("both", 5, True),
    ):
        builder = FlightBuilder.create(log_directory, flight_id, calibration=calibration)
        builder.add_labelled_frames(61, false_positive_count, has_missed_people)
        for find_number in range(1, false_positive_count + 1):
            builder.add_record(Find(find=find_number, name="person", score=0.6, frame=1, xyxy=(1, 1, 9, 9)))
        results[flight_id] = audit_with_report(builder.seal_log(), AuditSettings(), None)
    return results


@pytest.mark.parametrize(
    ("flight_id", "has_missed_objects", "has_false_alerts"),
    [("empty", False, False), ("noisy", False, True), ("missing", True, False), ("both", True, True)],
)
def test_every_view_gives_the_advice_for_each_failure(
    audits, flight_id, has_missed_objects, has_false_alerts
):
    audit, report = audits[flight_id]
    with stdout_console.capture() as audit_output:
        print_flight_audit(audit)
    with stdout_console.capture() as flight_output:
        stdout_console.print(render_summary(audit.as_flown))
    for text in (report, audit_output.get(), flight_output.get()):
        assert (MISSED_ADVICE in text, FALSE_ALERTS_ADVICE in text) == (has_missed_objects, has_false_alerts)
        assert f"False alerts per minute: {5 * has_false_alerts:.2f}" in text and "can handle 2." in text


def test_altered_log_gives_no_advice(tmp_path):
    flight_directory = FlightBuilder.create(tmp_path).add_labelled_frames(20, 5).seal_log()
    audit, report = audit_with_report(
        flight_directory, AuditSettings(trusted_keys=frozenset({"0" * 64})), None
    )
    assert (audit.integrity, audit.verdict, audit.failures) == ("altered", "unknown", [])
    assert FALSE_ALERTS_ADVICE not in report


def test_report_shows_the_false_positive_limit_and_no_required_precision(audits):
    report = " ".join(audits["noisy"][1].split())
    assert 'False positives per frame <td class="bad">5.00 <td>0.25<td>at most 0.50</tr>' in report
    assert report.count("</i>required<") == report.count("</i>limit<") == 1


def test_fleet_counts_failures_and_shows_the_highest_rate(audits):
    fleet = aggregate_audits(audit for audit, _ in audits.values())
    (group,) = fleet.by_drone
    assert (group.degraded, group.missed_objects, group.false_alerts, group.unknown) == (3, 2, 2, 1)
    assert (group.median_false_positives_per_frame, group.highest_false_positives_per_frame) == (2.5, 5.0)
    with stdout_console.capture() as output:
        print_fleet_audit(fleet)
    for text in (render_fleet_report(fleet, {}), output.get()):
        assert "degraded, too many false alerts" in text
        assert "degraded, misses people and too many false alerts" in text
    assert f"<strong>missing:</strong> The detector {MISSED_ADVICE}" in render_fleet_report(fleet, {})
