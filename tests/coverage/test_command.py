"""`skytally coverage` on flight logs: verification, late annotations and the output files."""

import json
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
import rasterio
from click.testing import CliRunner

from skytally import api
from skytally.audit.log_verifier import LogVerifier
from skytally.audit.settings import AuditSettings
from skytally.cli.coverage import command
from skytally.common.errors import CheckFailedError, InputError
from skytally.coverage.segments import read_segments
from skytally.flightlog.keys import SigningKey
from skytally.schema.messages import StationEvidence
from skytally.schema.records import Frame, Label, Review
from support.flights import SIGNING_KEY, FlightBuilder, make_flight, make_ground_truth
from support.search_flights import (
    LENS,
    generate_track,
    locate_point,
    make_search_flight,
    make_segment,
    write_segments,
)
from support.tampering import copy_flight, re_sign_log

PUBLIC_KEY = SIGNING_KEY.public_key().public_bytes_raw().hex()
NAME = '<b>Ridge & "Río"'
SEGMENT = make_segment(NAME, 0, 50, 200, 250)


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    """A simulated flight over the western half of SEGMENT."""
    return make_search_flight(
        tmp_path_factory.mktemp("logs"), "one", generate_track([20, 75], 300), simulated=True
    )


@pytest.fixture
def segments_path(tmp_path):
    return write_segments(tmp_path / "segments.json", [SEGMENT])


def invoke_command(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments), "--trust", PUBLIC_KEY])


def test_every_output_states_the_conditions_and_keeps_names_as_text(flight, segments_path, tmp_path):
    paths = {suffix: tmp_path / f"out.{suffix}" for suffix in ("geojson", "kml", "tif", "html")}
    options = [f"--out={path}" for path in paths.values()]
    outcome = invoke_command(flight, "--segments", segments_path, "--min-pod=0.3", *options)
    assert outcome.exit_code == 0, outcome.exception
    with rasterio.open(paths["tif"]) as dataset:
        assert dataset.descriptions[:3] == ("pod", "low", "high")
        swept_area_m2, tags = dataset.read(1).sum() * dataset.res[0] ** 2, str(dataset.tags())
    assert 0.5 * 20_000 < swept_area_m2 < 1.1 * 20_000
    for text in (outcome.stdout, tags, *(paths[suffix].read_text() for suffix in ("geojson", "kml", "html"))):
        for condition in ("SIMULATED", "Canopy was not considered", "Flat ground was assumed", "ASSUMED"):
            assert condition in text
    assert "<b>" not in paths["html"].read_text()
    assert ElementTree.parse(paths["kml"]).findtext(".//{*}name") == f"SIMULATED Gap 1 in {NAME}: not flown"
    for suffix in ("geojson", "kml"):  # a gap can be the next sortie's segment
        assert read_segments(paths[suffix]).segments[0].area_m2 == pytest.approx(20_000, rel=0.1)


def test_canopy_lowers_the_pod(flight, segments_path, tmp_path):
    north_deg, west_deg = locate_point(-2000, 2000)
    layout = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.01, 0, west_deg, 0, -0.01, north_deg)}
    with rasterio.open(tmp_path / "canopy.tif", "w", "GTiff", 5, 5, 1, dtype="uint8", **layout) as dataset:
        dataset.write(np.full((5, 5), 60, np.uint8), 1)
    open_ground, forest = (
        api.compute_coverage(flight, segments_path, canopy=canopy, trust=PUBLIC_KEY)
        for canopy in (None, tmp_path / "canopy.tif")
    )
    assert forest.canopy_considered and not open_ground.canopy_considered
    assert forest.segments[0].pod.value == pytest.approx(0.4 * open_ground.segments[0].pod.value, rel=0.01)


def test_copies_of_a_flight_count_once_and_a_verified_copy_is_preferred(flight, segments_path, tmp_path):
    altered_copy, intact_copy = (copy_flight(flight, tmp_path / name) for name in ("altered", "intact"))
    re_sign_log(altered_copy, SigningKey.generate())
    result = api.compute_coverage(
        [altered_copy, flight, flight, intact_copy], segments_path, trust=PUBLIC_KEY
    )
    assert result.segments == api.compute_coverage(flight, segments_path, trust=PUBLIC_KEY).segments
    assert result.notes == ["one was given 3 times, and counts once."]


def test_altered_log_earns_no_pod_and_fails_the_command(flight, segments_path, tmp_path):
    altered_copy = copy_flight(flight, tmp_path / "altered")
    re_sign_log(altered_copy, SigningKey.generate())
    outcome = invoke_command(altered_copy, "--segments", segments_path, "--json")
    result = json.loads(outcome.stdout)
    assert isinstance(outcome.exception, CheckFailedError)
    assert result["segments"][0]["pod"] == {"value": 0, "low": 0, "high": 0}
    assert "altered" in result["sorties"][0]["no_pod_reason"]
    assert result["gaps"][0]["area_m2"] == result["segments"][0]["area_m2"]


def test_labels_and_reviews_after_landing_change_the_table(segments_path, tmp_path):
    builder = FlightBuilder.create(tmp_path / "logs", lens=LENS).add_frames(40, 1, labelled=False)
    for point in generate_track([20, 75], 300):
        builder.add_record(point)
    directory = builder.seal_log()
    missed_boxes = [msgspec.structs.replace(box, xyxy=(200, 5, 220, 30)) for box in make_ground_truth(1)[:1]]
    labels = [Label(frame=frame, marks=missed_boxes, id=f"late-{frame}") for frame in range(1, 41)]
    results = []
    for evidence in (
        StationEvidence(trusted_keys=[PUBLIC_KEY]),
        StationEvidence(trusted_keys=[PUBLIC_KEY], reviews=[Review(find=1, answer="rejected", id="late")]),
        StationEvidence(trusted_keys=[PUBLIC_KEY], labels=labels),
    ):
        (tmp_path / "witness.json").write_bytes(msgspec.json.encode(evidence))
        results.append(api.compute_coverage(directory, segments_path, station=tmp_path / "witness.json"))
    before, reviewed, labelled = results
    assert (before.unassigned_alerts, reviewed.unassigned_alerts) == (1, 0)
    assert labelled.segments[0].pod.value < before.segments[0].pod.value / 2


def test_skipping_frames_keeps_the_other_records_and_the_requested_frames(tmp_path):
    builder = FlightBuilder.create(tmp_path).add_frames(10).flush_log().add_frames(10).flush_log()
    directory = builder.seal_log()
    all_records = list(LogVerifier(directory, AuditSettings(), None).iter_verified_records())
    verifier = LogVerifier(directory, AuditSettings(), None)
    records = list(verifier.iter_verified_records({15}))
    assert (verifier.integrity, verifier.has_all_records) == ("sealed", True)
    assert {1, 15} & {record.frame for record in records if isinstance(record, Frame)} == {15}
    assert [record for record in all_records if record not in records and not isinstance(record, Frame)] == []


def test_flight_without_footprints_says_so(tmp_path):
    result = api.compute_coverage(make_flight(tmp_path), trust=PUBLIC_KEY, out=tmp_path / "debrief.html")
    assert all(row.covered_fraction == 0 for row in result.segments)
    assert result.notes == ["flight-1 logged no camera footprint, so it covered no ground."]


def test_swapped_coordinates_within_range_are_detected_from_the_flight(tmp_path):
    origin = (47.0, 8.0)
    directory = make_search_flight(tmp_path / "logs", "one", generate_track([20], 100, origin))
    path = write_segments(tmp_path / "swapped.json", [make_segment("B", 0, 0, 200, 200, origin[::-1])])
    with pytest.raises(InputError, match=r"segment 'B' .* swapped"):
        api.compute_coverage(directory, path, trust=PUBLIC_KEY)


@pytest.mark.parametrize(
    ("name", "message"),
    [("segments.json", "input file"), ("out.shp", "must end in"), ("out.plan", "--terrain")],
)
def test_invalid_output_writes_no_file(flight, segments_path, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        api.compute_coverage(
            flight, segments_path, trust=PUBLIC_KEY, out=[tmp_path / "a.kml", tmp_path / name]
        )
    assert list(tmp_path.iterdir()) == [segments_path]
