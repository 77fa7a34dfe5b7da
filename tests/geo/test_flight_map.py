import pytest

from skytally.geo.coordinates import offset_position
from skytally.geo.flight_map import CoverageUnion, TrackSegmenter, build_flight_map
from skytally.schema.pose import Pose
from skytally.schema.records import LEG_SPAN, GroundView, TrackPoint
from support.terrain import HOME, compute_area_m2


def build_track(times_s, leg_start_s=float("inf")):
    segmenter = TrackSegmenter()
    points = (
        TrackPoint(seq=index + LEG_SPAN * (t_s >= leg_start_s), t_s=t_s, lat_deg=47.0, lon_deg=8.0)
        for index, t_s in enumerate(times_s, 1)
    )
    return list(map(segmenter.assign_segment, points))


def get_line_times_s(track):
    return [[point.t_s for point in line] for line in build_flight_map(track, []).track_lines]


def test_track_breaks_at_gaps_and_leg_boundaries_and_omits_isolated_points():
    track = build_track([0, 5, 10.1, 20, 21, 22, 23], leg_start_s=22)
    assert get_line_times_s(track) == [[0, 5], [20, 21], [22, 23]]


def test_subsampled_track_breaks_only_at_original_gaps():
    track = build_track([*range(30), *range(40, 70)])
    assert get_line_times_s(track[::10]) == [[0, 10, 20], [40, 50, 60]]


def build_point(frame, at_s=0.0, seen=(), hidden=(), height_source=None):
    view = GroundView(
        frame=frame, frame_count=1, size=(4, 3), pose=Pose(height_source=height_source), hidden=hidden
    )
    return TrackPoint(lat_deg=HOME[0], lon_deg=HOME[1], seen=seen, at_s=at_s, view=view)


def build_square(corner_m, side_m):
    return [offset_position(HOME, corner_m + side_m * vertex) for vertex in (0, 1, 1 + 1j, 1j)]


def test_track_breaks_by_capture_time_but_not_between_consecutive_stills():
    segmenter = TrackSegmenter()
    points = [build_point(*values) for values in ((1, 0), (2, 12), (3, 24), (90, 36), (91, 100))]
    assert [segmenter.assign_segment(point).segment_index for point in points] == [0, 0, 0, 1, 2]


def test_coverage_excludes_ground_that_every_view_hides_and_separates_assumed_flat_ground():
    square = build_square(0, 100)
    points = [
        build_point(1, 0, square, [build_square(10 + 10j, 40)], "terrain_file"),
        build_point(2, 1, square, [build_square(30 + 30j, 40)], "terrain_file"),
        build_point(3, 2, build_square(80, 100), [], "rangefinder"),
    ]
    coverage = CoverageUnion(points * 100).build_coverage()
    assert compute_area_m2(coverage.on_terrain) == pytest.approx(100 * 100 - 20 * 20, rel=0.01)
    assert compute_area_m2(coverage.assumed_flat) == pytest.approx(80 * 100, rel=0.01)
