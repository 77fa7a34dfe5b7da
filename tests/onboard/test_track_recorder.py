"""When track points are recorded, and whether their footprints add up to the ground that was seen."""

import math

import pytest
import shapely

from skytally.geo.flight_map import CoverageUnion
from skytally.geo.geolocation import compute_footprint
from skytally.link.protocol import encode_message
from skytally.onboard.track_recorder import TrackRecorder
from skytally.schema.pose import CameraModel
from skytally.schema.records import Frame
from support.terrain import build_polygon, build_pose, compute_area_m2

CAMERA_MODEL, IMAGE_SIZE = CameraModel(33), (640, 512)


def build_frames(times_s, speed_m_s=0.0, get_gimbal_deg=lambda time_s: (0, -90)):
    poses = (build_pose(None, speed_m_s * time_s, 50, *get_gimbal_deg(time_s)) for time_s in times_s)
    return [
        Frame(frame=number, at_s=time_s, size=IMAGE_SIZE, candidates=[], pose=pose)
        for number, (time_s, pose) in enumerate(zip(times_s, poses, strict=True), 1)
    ]


def record_track(frames, *, is_live=False):
    points = []
    recorder = TrackRecorder(CAMERA_MODEL, None, points.append, is_live=is_live)
    for frame in frames:
        recorder.add_frame(frame)
    recorder.flush_frame()
    return points


def test_hover_gives_one_point_per_second_of_capture_time_and_counts_every_frame():
    points = record_track(build_frames([index / 10 for index in range(26)]))
    assert [(point.at_s, point.view.frame_count) for point in points] == [(0, 1), (1, 10), (2, 10), (2.5, 5)]


def test_each_still_gives_a_point_even_if_two_share_a_timestamp():
    frames = build_frames([0, 3, 6, 9], speed_m_s=10)
    frames[2].at_s = 3
    assert [point.view.frame for point in record_track(frames)] == [1, 2, 3, 4]


def test_no_point_stands_for_frames_on_both_sides_of_an_outage_or_of_a_reference_pass():
    frames = build_frames([0, 0.1, 0.2, 5, 5.1, 5.2, 5.3])
    frames[5].reference_pass = frames[6].reference_pass = 1
    views = [point.view for point in record_track(frames)]
    assert [(view.frame, view.frame_count) for view in views] == [(1, 1), (3, 2), (4, 1), (5, 1), (7, 2)]


@pytest.mark.parametrize(
    ("speed_m_s", "get_gimbal_deg"),
    [
        pytest.param(25, lambda time_s: (0, -90), id="a footprint's length per second"),
        pytest.param(10, lambda time_s: (45, -90), id="diagonal"),
        pytest.param(15, lambda time_s: (0, -45), id="oblique"),
        pytest.param(5, lambda time_s: (40 * math.sin(time_s / 2), -40), id="panning"),
    ],
)
def test_live_track_covers_95_percent_of_the_ground_in_all_frames_within_12_kbit_s(speed_m_s, get_gimbal_deg):
    frames = build_frames([index / 10 for index in range(600)], speed_m_s, get_gimbal_deg)
    points = record_track(frames, is_live=True)
    footprints = [build_polygon(compute_footprint(frame.pose, CAMERA_MODEL, IMAGE_SIZE)) for frame in frames]
    area_m2 = compute_area_m2(CoverageUnion(points).build_coverage().assumed_flat)
    assert 0.95 < area_m2 / shapely.union_all(footprints).area <= 1
    assert sum(len(encode_message(point)) for point in points) * 8 / 60 < 12_000
