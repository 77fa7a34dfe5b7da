import re
from urllib.parse import unquote

import pytest
from msgspec.structs import replace

from skytally.audit.fleet import aggregate_audits
from skytally.audit.report import render_fleet_report
from skytally.audit.runner import audit_fleet
from skytally.audit.settings import AuditSettings
from skytally.cli.audit_view import print_fleet_audit, print_flight_audit
from skytally.cli.output import stdout_console
from skytally.common import clock
from skytally.flightlog import keys
from skytally.flightlog.directory import list_flights
from skytally.schema.summary import Estimate
from support.flights import SIGNING_KEY, FlightBuilder, make_flight
from support.tampering import copy_flight

SETTINGS = AuditSettings(trusted_keys=frozenset({keys.get_public_key_hex(SIGNING_KEY)}))


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("fleet")
    flight_specs = (("heron", 0.5), ("heron", 0.8), ("tern", 0.2), ("tern", 0.95))
    with pytest.MonkeyPatch.context() as patch:
        for index, (drone, threshold) in enumerate(flight_specs):
            patch.setattr(clock, "get_utc_s", lambda day=index // 3: 86400.0 * day)
            make_flight(
                log_directory,
                f"f{index}",
                frame_count=6,
                spot_check_interval=1,
                key=SIGNING_KEY,
                drone=drone,
                thresholds=[threshold],
            )
    (log_directory / "f3" / "pictures" / "check-1.jpg").unlink()
    (log_directory / "invalid").mkdir()
    (log_directory / "invalid" / "000001.log").write_text("not a log")
    return list_flights(log_directory)


@pytest.fixture(scope="module")
def fleet(directories):
    return audit_fleet(directories, SETTINGS, process_count=1)


def test_flights_are_grouped_and_altered_log_is_excluded_from_metrics(fleet):
    heron, tern = fleet.by_drone
    assert (heron.name, heron.flights, heron.passed) == ("heron", 2, 2)
    assert (heron.median_recall, heron.lowest_recall) == pytest.approx(((10 / 12 + 0.5) / 2, 0.5), abs=1e-4)
    assert (tern.flights, tern.passed, tern.lowest_recall) == (2, 1, 1.0)
    assert [(day.name, day.flights) for day in fleet.by_date] == [("1970-01-01", 3), ("1970-01-02", 1)]
    assert [model.name for model in fleet.by_model] == ["made-up.onnx (abababab)"]


def test_invalid_flight_fails_fleet_without_stopping_it(fleet, directories):
    assert (fleet.integrity, fleet.passed, len(fleet.flights)) == ("altered", False, 4)
    assert [failure.folder for failure in fleet.unaudited] == [str(directories[-1])]
    assert audit_fleet(directories[:3], SETTINGS, process_count=1).passed
    assert not audit_fleet([directories[0], directories[-1]], SETTINGS, process_count=1).passed


def test_copies_of_flight_count_once_as_worst_copy(directories, tmp_path):
    (copy_flight(directories[0], tmp_path) / "flight.spare").unlink()
    fleet = audit_fleet([directories[0], tmp_path / "f0"], SETTINGS, process_count=1)
    assert (len(fleet.flights), fleet.by_drone[0].flights, fleet.by_drone[0].passed) == (2, 1, 0)


def test_weakest_class_is_the_one_with_the_lowest_recall(fleet):
    audit = fleet.flights[0]
    car_metrics = replace(audit.overall, recall=Estimate(0.99, 0.98, 1.0))
    assert replace(audit, classes={"car": car_metrics, **audit.classes}).weakest_class_text == "person 0.83"


def test_process_pool_result_equals_serial_result(fleet, directories):
    assert audit_fleet(directories, SETTINGS, process_count=2) == fleet


def test_dask_result_equals_serial_result(fleet, directories, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        assert audit_fleet(directories, SETTINGS, dask_address=cluster.scheduler_address) == fleet


def test_fleet_report_lists_every_flight(directories, tmp_path):
    audit_fleet(directories, SETTINGS, report_path=tmp_path / "fleet.html", process_count=1)
    html = (tmp_path / "fleet.html").read_text()
    assert "3 of 5 logs are sealed" in html
    links = re.findall('<th><a href="(.*?)">(.*?)</a>', html)
    assert sorted(flight_id for _, flight_id in links) == ["f0", "f1", "f2", "f3"]
    for url, flight_id in links:
        flight_html = (tmp_path / unquote(url)).read_text()
        assert f"<h1>Flight {flight_id}</h1>" in flight_html and 'href="../fleet.html"' in flight_html
    assert "Lowest recall" not in html and "Weakest class" in html and "Recall, worst flight" in html
    assert "Not audited" in html
    assert "f3: pictures/check-1.jpg: missing" in html


def test_fleet_report_leads_with_degraded_flight_and_counts_its_copies_once(directories, tmp_path):
    directory = FlightBuilder.create(tmp_path, "missing").add_labelled_frames(20, 0, True).seal_log()
    altered_copy = copy_flight(directory, tmp_path / "copy")
    with (altered_copy / "000001.log").open("ab") as file:
        file.write(b"appended after the seal")
    paths = [directories[0], directory, altered_copy, copy_flight(directories[0], tmp_path)]
    fleet = audit_fleet(paths, SETTINGS, report_path=tmp_path / "fleet.html", process_count=1)
    assert fleet.statement[:2] == [
        "The detector missed people on 1 of 2 flights.",
        "1 of 2 logs did not pass the audit.",
    ]
    html = (tmp_path / "fleet.html").read_text()
    assert "Audit of 2 flights" in html and f"<strong>{fleet.statement[0]}</strong>" in html
    assert html.count("copy, not counted") == 2
    assert html.count("<circle") == 2 + 2 + 1  # recall, false positives, and the one defined precision
    assert len(list((tmp_path / "fleet-flights").iterdir())) == 4


def test_threshold_override_is_reported_as_what_if_beside_the_actual_verdict(tmp_path):
    directory = make_flight(tmp_path, frame_count=200, spot_check_interval=1, thresholds=[0.8])
    settings = AuditSettings(thresholds={"": 0.25})
    fleet = audit_fleet([directory], settings, report_path=tmp_path / "fleet.html", process_count=1)
    (audit,) = fleet.flights
    assert (audit.verdict, audit.at_flown_thresholds.verdict) == ("ok", "degraded")
    html = (tmp_path / "fleet.html").read_text()
    assert "<strong>The detector missed people on 1 of 1 flights." in html
    assert "search this ground again" in html and "What-if verdict" in html and 'good">ok' not in html
    flight_html = next((tmp_path / "fleet-flights").iterdir()).read_text()
    assert "Detector: degraded, as flown." in flight_html and "not flown: ok." in flight_html
    with stdout_console.capture() as output:
        print_fleet_audit(fleet)
        print_flight_audit(audit)
    for expected in ("missed people on 1 of 1", "Verdict as flown: degraded", "not flown: ok"):
        assert expected in output.get()


def test_fleet_report_leads_with_people_missed_earlier_in_a_flight(fleet):
    audit = replace(fleet.flights[0], verdict="unknown", failures=[], had_missed_objects=True)
    html = render_fleet_report(aggregate_audits([audit]), {})
    assert "<strong>The detector missed people on 1 of 1 flights." in html
    assert "search this ground again" in html and "unknown, missed people earlier in the flight" in html
