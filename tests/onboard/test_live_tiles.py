"""Live tile scheduling: which regions it selects, and how the log's consumers account for partial frames."""

import json
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from msgspec.structs import replace

from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.camera.source import CapturedFrame
from skytally.coverage.raster import Cause
from skytally.estimation.drift_monitor import DriftMonitor
from skytally.estimation.sampler import SpotCheckSampler
from skytally.geo.coordinates import offset_position
from skytally.geo.elevation import ElevationGrid, ElevationModel
from skytally.geo.footprint import compute_view_footprint
from skytally.geo.geolocation import build_camera_view
from skytally.onboard.health import HealthMonitor
from skytally.onboard.tile_selector import MAX_WHOLE_FRAME_INTERVAL_S, TiledLiveSource
from skytally.schema.calibration import ValueRange
from skytally.schema.pose import Attitude, CameraModel, Pose, PoseErrors
from skytally.schema.records import (
    Find,
    Frame,
    Label,
    LabelBox,
    ReferenceCommand,
    SpotCheckRequest,
    TrackPoint,
)
from skytally.tracking.tile_scheduler import LOOK_TIMEOUT_S
from support import pod_flights
from support.cards import run_command
from support.flights import CALIBRATION, make_header
from support.graphs import draw_blobs, open_detector, write_blob_detector
from support.reference_flights import SessionDriver
from support.terrain import HOME, build_polygon, build_pose, build_terrain

SIZE, LENS, HEIGHT_M = (448, 224), CameraModel(90.0), 56.0
"""The footprint is 112 m × 56 m, at 4 px per metre."""
WHOLE_FRAME_S, SPEED_M_S, LANE_S = 2.0, 10.0, 30.0
EMPTY_IMAGE = draw_blobs([], SIZE)
PERSON_M = complex(150, 85)
"""Only the second lane shows this position."""


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return open_detector(write_blob_detector(tmp_path_factory.mktemp("model") / "blobs.onnx"), tile_px=128)


def start_flight(directory, detector, **settings):
    return SessionDriver(directory, detector, 0.5, live=True, lens=LENS, crew=True, **settings)


def generate_captures(
    driver, detector, lanes_east_m=(0, 56), speed_m_s=SPEED_M_S, skipped_count=1, turn_s=0.0, errors=None
):
    """Yield the selected frames of northward lanes. Each takes a time in proportion to its windows."""
    window_count, number = len(detector.list_windows(*SIZE)), 0
    for lane_index, east_m in enumerate(lanes_east_m):
        time_s = 0.0
        while time_s < LANE_S:
            offset_m, number = complex(speed_m_s * time_s, east_m), number + 1 + skipped_count
            pose = Pose(
                *offset_position(HOME, offset_m), HEIGHT_M, gimbal=Attitude(0.0, -90.0), errors=errors
            )
            relative_m = PERSON_M - offset_m
            left, top = round(216 + 4 * relative_m.imag), round(104 - 4 * relative_m.real)
            is_visible = 0 <= left <= SIZE[0] - 16 and 0 <= top <= SIZE[1] - 16
            image = draw_blobs([(left, top, 0.9)], SIZE) if is_visible else EMPTY_IMAGE
            captured_s = driver.log.started_s + lane_index * (LANE_S + WHOLE_FRAME_S + turn_s) + time_s
            item = CapturedFrame(image, number, captured_s, skipped_count=skipped_count, pose=pose)
            (capture,) = TiledLiveSource([item], lambda: driver.session.tile_selector)
            yield capture
            time_s += WHOLE_FRAME_S * (len(capture.windows) / window_count if capture.region else 1)


@pytest.fixture(scope="module")
def flight(tmp_path_factory, detector):
    driver = start_flight(tmp_path_factory.mktemp("flights"), detector, checks_per_minute=4)
    for capture in generate_captures(driver, detector):
        driver.session.process_frame(capture, detector.detect(capture.pixels, capture.windows))
        if capture.region:
            labelled_number = capture.number
    marks = [LabelBox((2.0, 100.0, 18.0, 116.0), "person")]
    driver.session.apply_label(Label(frame=labelled_number, marks=marks, id="label-1"))
    summary = driver.land()
    frames = driver.read_records(Frame)
    partial_frames = [frame for frame in frames if frame.region]
    return SimpleNamespace(driver=driver, summary=summary, frames=frames, partial_frames=partial_frames)


def test_second_lane_omits_tiles_on_the_side_of_the_first(flight):
    assert len(flight.partial_frames) >= 10
    assert all(frame.at_s > LANE_S for frame in flight.partial_frames)
    # Near its end, the second lane also shows ground beyond the end of the first.
    assert {frame.region[::2] for frame in flight.partial_frames if frame.at_s < 55} == {(106, 448)}
    whole_times_s = [frame.at_s for frame in flight.frames if not frame.region]
    assert max(b - a for a, b in pairwise(whole_times_s)) <= MAX_WHOLE_FRAME_INTERVAL_S / 2 + WHOLE_FRAME_S


def test_partial_frames_raise_finds_but_enter_no_estimate(flight):
    finds = flight.driver.read_records(Find)
    partial_numbers = {frame.frame for frame in flight.partial_frames}
    assert len({find.find for find in finds if find.score}) == 1
    assert any(find.frame in partial_numbers for find in finds if find.score)
    picks = flight.driver.read_records(SpotCheckRequest)
    assert picks and partial_numbers.isdisjoint(pick.frame for pick in picks)
    assert flight.summary.frames == len(flight.frames) - len(partial_numbers)
    assert audit_flight(flight.driver.log.directory, AuditSettings()).figures_agree


def test_label_of_a_partial_frame_raises_a_find_and_is_no_false_negative(flight):
    assert sum(find.score is None for find in flight.driver.read_records(Find)) == 1
    assert flight.summary.crew_chosen == type(flight.summary.crew_chosen)()


def test_evaluate_excludes_partial_frames(flight, tmp_path):
    rows = (f"{frame.frame},1,2,100,16,16,1,1,1\n" for frame in flight.frames)
    (tmp_path / "gt.txt").write_text("".join(rows))
    arguments = ["--detections", flight.driver.log.directory, "--labels", "gt.txt", "--json"]
    notes = " ".join(json.loads(run_command(tmp_path, "evaluate", *arguments))["notes"])
    assert f"{len(flight.partial_frames)} frames are excluded" in notes
    assert "missing from the log" not in notes


def test_each_footprint_is_that_of_the_processed_region_and_leaves_no_gap(flight):
    points = flight.driver.read_records(TrackPoint)
    assert [point.view.region for point in points] == [frame.region for frame in flight.frames]
    for point in points:
        left, top, right, bottom = point.view.region or (0, 0, *SIZE)
        aircraft = build_polygon([(point.lat_deg, point.lon_deg)] * 4).bounds
        expected_m = np.array([left - 224, 112 - bottom, right - 224, 112 - top]) / 4 + aircraft
        assert build_polygon(point.seen).bounds == pytest.approx(expected_m, abs=0.2)
        assert (point.view.hidden, point.view.frame_count) == ([], 1)
    covered = shapely.union_all([build_polygon(point.seen) for point in points])
    assert covered.contains(shapely.box(-55, 0, 111, 280))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"lanes_east_m": (0, 200)}),
        ({}, {"speed_m_s": 0.0}),
        ({}, {"speed_m_s": 30.0}),
        ({}, {"skipped_count": 0}),
        ({}, {"errors": PoseErrors(yaw_deg=20.0)}),
        ({}, {"turn_s": LOOK_TIMEOUT_S}),
        ({"reference_frames": (range(1, 500),)}, {}),
    ],
    ids=["no overlap", "hover", "gaps", "fast detector", "assumed yaw", "expired looks", "reference frames"],
)
def test_frames_are_whole_where_scheduling_does_not_apply(tmp_path, detector, settings, options):
    driver = start_flight(tmp_path, detector, **settings)
    assert not any(capture.region for capture in generate_captures(driver, detector, **options))
    driver.land()


def test_frames_are_whole_from_the_start_of_a_reference_pass(tmp_path, detector):
    driver = start_flight(tmp_path, detector)
    captures = generate_captures(driver, detector)
    partial_capture = next(capture for capture in captures if capture.region)
    driver.session.apply_reference_command(ReferenceCommand(action="start"))
    driver.session.process_frame(partial_capture, detector.detect(EMPTY_IMAGE, partial_capture.windows))
    assert not any(capture.region for capture in captures)
    driver.land()
    assert [(frame.reference_pass, frame.chance) for frame in driver.read_records(Frame)] == [(None, 0.0)]


def test_partial_frames_raise_a_warning_about_the_image_but_not_about_their_alerts():
    person = replace(CALIBRATION.classes["person"], conditions={"size_px": ValueRange(50.0, 90.0)})
    conditions = {"brightness": ValueRange(50.0, 200.0)}
    monitor = DriftMonitor(
        make_header(calibration=replace(CALIBRATION, classes={"person": person}, conditions=conditions))
    )
    frame = Frame(frame=1, at_s=0.0, size=SIZE, candidates=[(0, 0.99, 0, 0, 9, 9)], brightness=5.0)
    for _ in range(10):
        monitor.add_frame(replace(frame, region=(0, 0, 128, 128)))
    assert [warning.split(" than")[0] for warning in monitor.get_warnings()] == ["The picture is darker"]


def test_spot_check_rate_is_unchanged_by_partial_frames():
    sampler, check_count = SpotCheckSampler(make_header(), 0, checks_per_minute=2), 0
    for index in range(1800):
        if index % 7:
            sampler.defer_budget(2.0 * index)
        else:
            check_count += sampler.sample_frame(
                Frame(frame=index, at_s=2.0 * index, size=SIZE, candidates=[])
            )
    assert check_count == pytest.approx(120, abs=6)


def test_whole_frame_after_short_partial_frames_is_no_stall():
    monitor = HealthMonitor(True, 0.0)
    for time_s, region in ((10.0, None), (20.0, None), (21.0, (0, 0, 128, 128)), (22.0, (0, 0, 128, 128))):
        monitor.record_frame(CapturedFrame(EMPTY_IMAGE, 1, time_s, region=region), time_s)
    assert monitor.get_detector_fault(32.0) == ""


def test_footprints_of_two_halves_partition_that_on_a_slope():
    terrain = build_terrain(lambda north_m, east_m: 0.3 * east_m, half_width_m=300)
    view = build_camera_view(build_pose(terrain, 0j, HEIGHT_M, 30.0, -80.0), LENS, SIZE, terrain)
    whole, left, right = (
        build_polygon(compute_view_footprint(view, SIZE, region)[0])
        for region in (None, (0, 0, 224, 224), (224, 0, 448, 224))
    )
    assert (left | right).symmetric_difference(whole).area < 0.02 * whole.area
    assert (left & right).area < 0.01 * whole.area


@pytest.mark.parametrize("has_terrain", [False, True])
def test_pod_credits_one_look_to_the_region_and_none_to_the_rest(has_terrain):
    point = pod_flights.make_track_point(0, 100, frame_count=1, region=(320, 0, 640, 512))
    view = build_camera_view(point.view.pose, pod_flights.LENS, point.view.size)
    point = replace(point, seen=compute_view_footprint(view, point.view.size, point.view.region)[0])
    options = {}
    if has_terrain:
        lat_deg, lon_deg = pod_flights.ORIGIN
        grid = ElevationGrid(np.zeros((201, 201), np.float32), lat_deg + 0.01, lon_deg - 0.01, 1e-4, 1e-4)
        options = {"terrain": ElevationModel([grid])}
        point = replace(
            point, view=replace(point.view, pose=replace(point.view.pose, home=pod_flights.ORIGIN))
        )
    summaries = pod_flights.make_valid_summaries(range(0, 100, 10), recall=0.6)
    coverage_grid = pod_flights.build_grid([*summaries, point], **options)
    assert 0.5 < pod_flights.get_cell(coverage_grid, 100 + 9j)["pod"] <= 0.61
    omitted_cell = pod_flights.get_cell(coverage_grid, 100 - 12j)
    assert (omitted_cell["pod"], omitted_cell["cause"]) == (pytest.approx(0, abs=0.02), Cause.NOT_FLOWN)
