"""A reference pass in the audit and in exports: shown as such, and never counted as part of the search."""

import csv
import json

import pytest

from skytally.audit.runner import audit_with_report
from skytally.audit.settings import AuditSettings
from skytally.export.runner import export_flights
from skytally.flightlog.directory import list_flights
from skytally.flightlog.reader import read_flight_header, read_records
from skytally.link.compact_summary import (
    SummaryTrimmer,
    build_summary_message,
    build_verdict_details,
    encode_summary,
    fill_omitted_metrics,
)
from skytally.link.protocol import decode_message
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import EndRecord, Find, Frame, ImageRecord, Injection, SpotCheckRequest
from skytally.schema.summary import Health
from support.external_services import run_skytally


class LoggedFlight:
    def __init__(self, directory):
        self.directory = directory
        self._records = list(read_records(directory))
        self.trusted_keys = frozenset([audit_with_report(directory, AuditSettings(), None)[0].key])

    def get_records(self, record_type):
        return [record for record in self._records if isinstance(record, record_type)]

    def export(self, format_name, path, **options):
        export_flights([self.directory], format_name, path, trusted_keys=self.trusted_keys, **options)
        return path


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    """A dense simulated flight whose first frames are a reference pass."""
    directory = tmp_path_factory.mktemp("reference")
    result = run_skytally(
        *("run", "--source", "sim", "--sim-frames", 90, "--reference-frames", "1-12", "--spot-checks", 6),
        *("--injection-fraction", 0.1, "--log-dir", directory / "flights", "--key", directory / "drone.key"),
    )
    assert result.returncode == 0, result.stderr
    return LoggedFlight(*list_flights(directory / "flights"))


def test_training_set_has_no_reference_pick_or_injected_image(flight, tmp_path):
    picks = flight.get_records(SpotCheckRequest)
    spot_checks = [pick for pick in picks if pick.reference_pass is None]
    assert 0 < len(spot_checks) < len(picks)
    assert any(image.name.startswith("injected-") for image in flight.get_records(ImageRecord))
    for format_name in ("coco-set", "yolo"):
        exported = {
            path.read_bytes() for path in flight.export(format_name, tmp_path / format_name).rglob("*.jpg")
        }
        assert exported == {
            (flight.directory / "pictures" / pick.picture).read_bytes() for pick in spot_checks
        }


def test_tables_and_maps_have_no_reference_frame_or_subject(flight, tmp_path):
    def read_column(table, column):
        with flight.export("csv", tmp_path / f"{table}.csv", table=table).open(encoding="utf-8-sig") as file:
            return {int(row[column]) for row in csv.DictReader(file)}

    finds = flight.get_records(Find)
    subject_numbers = {find.find for find in finds if find.reference}
    search_numbers = {find.find for find in finds} - subject_numbers
    search_frames = {frame.frame for frame in flight.get_records(Frame) if frame.reference_pass is None}
    assert subject_numbers and read_column("finds", "find") == search_numbers
    assert read_column("frames", "frame") == search_frames == set(range(13, 91))
    assert read_column("labels", "frame") | read_column("detections", "frame") <= search_frames
    features = json.loads(flight.export("geojson", tmp_path / "map.geojson").read_text())["features"]
    assert {feature["properties"].get("find") for feature in features} - {None} == search_numbers


def test_audit_reports_the_pass_apart_from_the_search(flight):
    audit, html = audit_with_report(flight.directory, AuditSettings(trusted_keys=flight.trusted_keys), None)
    subject_numbers = {find.find for find in flight.get_records(Find) if find.reference}
    assert audit.reference_finds == len(subject_numbers)
    assert html.count('alt="Find ') == audit.finds
    assert not any(f'alt="Find {number}"' in html for number in subject_numbers)
    assert not any(f"frame {number}," in html for number in range(1, 13)), "no pick is in a gallery"
    injected_count = sum(len(record.targets) for record in flight.get_records(Injection) if record.change)
    assert sum(cell.total for cell in audit.injected_ground_cells) == injected_count > 0
    assert f"<strong>{audit.classes['person'].expected_recall.value:.2f}" in html
    assert "The outlined targets are not real" in html and 'class="cell' in html


def test_summaries_carry_every_estimate_within_the_bandwidth(flight):
    summary = flight.get_records(EndRecord)[0].summary
    health = Health(camera="seeing", detector="running", frames_per_s=10.0, frame_age_ms=80)
    complete = build_summary_message("rescue-heron-2", 3600.0, summary, health)
    complete.began_utc_s = read_flight_header(flight.directory).utc_s
    trimmer, received, restored = SummaryTrimmer(), {}, None
    for _ in range(12):
        payload = encode_summary(trimmer.trim_to_size(complete, 966))
        assert len(payload) <= 966
        restored = fill_omitted_metrics(decode_message(payload, SummaryMessage), restored)
        assert (restored.reference_state, restored.basis) == ("valid", summary.basis)
        received |= json.loads(payload)["classes"]["person"]
    assert restored.classes["person"].precision == complete.classes["person"].precision
    details = build_verdict_details(summary)
    assert (details.basis, details.reference) == (summary.basis, summary.reference)
    for metric in ("reference_recall", "injected_recall", "expected_recall"):
        exact, rounded = (
            getattr(summary.classes["person"], metric),
            getattr(details.classes["person"], metric),
        )
        assert received[metric] == {"value": rounded.value, "low": rounded.low, "high": rounded.high}
        assert exact.low - 0.01 <= rounded.low <= exact.low
