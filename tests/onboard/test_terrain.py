"""`--terrain` in preflight, and in a run over a recording with its own telemetry."""

import json

import numpy as np
import pytest

from skytally.detector.settings import DetectorSettings
from skytally.flightlog.reader import read_records
from skytally.geo import heights
from skytally.ground.validation import validate_record
from skytally.link.protocol import InvalidMessageError
from skytally.onboard.preflight.terrain_check import check_terrain_at_pose
from skytally.onboard.settings import RunSettings
from skytally.schema.pose import Pose, PoseErrors
from skytally.schema.records import Event, Frame, GroundView, TrackPoint
from support.external_services import run_skytally
from support.recordings import format_keyed_entry, format_srt, write_video


@pytest.fixture(scope="module")
def tile_path(tmp_path_factory):
    """A tile that is at 1,000 m at 46.5° N and rises 30 m per row northwards, with a void 926 m north."""
    samples = np.add.outer(np.clip(1000 + 30 * (600 - np.arange(1201)), 0, 3000), np.zeros(1201))
    samples[590, 290:310] = -32768
    path = tmp_path_factory.mktemp("terrain") / "N46E008.hgt"
    samples.astype(">i2").tofile(path)
    return path


@pytest.mark.parametrize(
    ("position", "takeoff_elevation_m", "result", "finding"),
    [
        ((46.5, 8.5), None, "go", "at 1000 m, and 676 to 1324 m within 1 km"),
        ((46.5, 8.5), 200, "caution", "is 200 m, but the terrain at take-off is 1000 m"),
        ((46.505, 8.25), None, "caution", "of that area is void"),
        ((46.5, 8.0001), None, "caution", "50% of that area is void or outside"),
        ((46.5083, 8.25), None, "no-go", "has a void at 46.50830, 8.25000"),
        ((45.5, 8.5), None, "no-go", "does not include 45.50000, 8.50000"),
        ((None, None), None, "caution", "no position"),
    ],
)
def test_preflight_checks_the_terrain_around_the_aircraft(
    tile_path, position, takeoff_elevation_m, result, finding
):
    settings = RunSettings(
        source="sim",
        detector=DetectorSettings(model="starter"),
        terrain=tile_path,
        takeoff_elevation_m=takeoff_elevation_m,
    )
    check = check_terrain_at_pose(settings, Pose(*position, 0.0))
    assert (check.result, finding in check.finding) == (result, True), check.finding


def test_recording_logs_heights_and_reports_a_void(tile_path, tmp_path):
    angles = "[gb_yaw: 0.0 gb_pitch: -90.0 gb_roll: 0.0]"
    heights_m = [0, *(60 + 30 * row for row in range(1, 11))]
    entries = [
        format_keyed_entry(4 * row, 92.634 * row, fields=f"[rel_alt: {height_m} abs_alt: 20] {angles}")
        for row, height_m in enumerate(heights_m)
    ]
    write_video(tmp_path / "DJI_0001.MP4", len(entries), frames_per_s=0.25)
    (tmp_path / "DJI_0001.SRT").write_text(format_srt(entries, interval_s=4))
    options = ["--model", "starter", "--threshold", 0.5, "--hfov-deg", 90, "--terrain", tile_path, "--json"]
    result = run_skytally(
        "run", "--source", tmp_path / "DJI_0001.MP4", *options, "--log-dir", tmp_path / "logs"
    )
    assert heights.VOID_FAULT in json.dumps(json.loads(result.stdout))
    records = list(read_records(next((tmp_path / "logs").iterdir())))
    frames = [record for record in records if isinstance(record, Frame)]
    pose = frames[5].pose
    assert (pose.altitude_m, pose.height_above_ground_m) == pytest.approx((1210, 60), abs=0.1)
    assert (pose.height_source, frames[-1].pose.height_source) == ("terrain_file", "takeoff")
    assert frames[5].ground_sample_m == pytest.approx(60 / 80, abs=0.01)
    assert [record.at_s for record in records if isinstance(record, TrackPoint)] == list(range(0, 44, 4))
    assert heights.VOID_FAULT in [record.text for record in records if isinstance(record, Event)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"size": (0, 512)}, "track size"),
        ({"frame_count": -1}, "frame_count"),
        ({"hidden": [[(1, 1), (2, 2)]]}, "vertex count"),
        ({"hidden": [[(1, 1), (2, 2), (91, 3)]]}, "hidden lat_deg"),
        ({"pose": Pose(hfov_deg=0)}, "hfov_deg"),
        ({"pose": Pose(height_above_ground_m=1e300)}, "height_above_ground_m"),
        ({"pose": Pose(errors=PoseErrors(1e300))}, "errors"),
    ],
)
def test_station_rejects_track_point_with_view_out_of_range(fields, message):
    view = GroundView(**{"frame": 1, "frame_count": 1, "size": (640, 512), "pose": Pose()} | fields)
    with pytest.raises(InvalidMessageError, match=message):
        validate_record(TrackPoint(lat_deg=1, lon_deg=1, view=view), b"")
