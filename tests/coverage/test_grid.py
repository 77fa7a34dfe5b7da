"""The geometry of the coverage grid, and how it combines looks, passes and sorties."""

import random

import numpy as np
import pytest
import shapely
from msgspec.structs import replace
from pyproj import Transformer

from skytally.common.errors import InputError
from skytally.coverage.raster import Cause
from skytally.geo.coordinates import offset_position
from skytally.geo.elevation import ElevationGrid, ElevationModel
from skytally.schema.calibration import Tiling
from skytally.schema.pose import PoseErrors
from skytally.schema.records import Event, ReferencePass, SummaryRecord, TrackPoint
from skytally.schema.summary import Health
from support.pod_flights import (
    ORIGIN,
    POD_PIPELINE,
    build_grid,
    get_cell,
    make_lane,
    make_pod_header,
    make_track_point,
    make_valid_summaries,
)

SUMMARIES = make_valid_summaries(range(0, 700, 10), recall=0.6)


def get_pod(*sorties, offset_m=100, **options):
    return get_cell(build_grid(*([*SUMMARIES, *records] for records in sorties), **options), offset_m)["pod"]


def replace_poses(points, **fields):
    return [
        replace(point, view=replace(point.view, pose=replace(point.view.pose, **fields))) for point in points
    ]


def test_one_frame_gives_the_measured_recall():
    assert get_pod([make_track_point(0, 100, frame_count=1)]) == pytest.approx(0.6, abs=0.01)


def test_hovering_with_a_noisy_position_gives_the_recall_of_one_frame():
    noise = random.Random(1)
    hover = [
        make_track_point(t_s, 100 + complex(noise.uniform(-1, 1), noise.uniform(-1, 1))) for t_s in range(600)
    ]
    assert get_pod(hover) == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("noise_m", [2.0, 4.0])
def test_hovering_in_gusts_gives_no_more_than_two_passes(noise_m):
    noise = random.Random(1)
    hover = [
        make_track_point(t_s, complex(noise.gauss(100, noise_m), noise.gauss(0, noise_m)))
        for t_s in range(600)
    ]
    assert get_pod(hover) < get_pod(make_lane() + make_lane(100)) + 0.02


def test_passes_and_sorties_add_less_than_independent_trials():
    one_pass = get_pod(make_lane())
    assert 0.65 < one_pass < 0.85
    for twice in (get_pod(make_lane() + make_lane(100)), get_pod(make_lane(), make_lane())):
        assert one_pass + 0.02 < twice < 1 - (1 - one_pass) ** 2 - 0.05


def test_recording_that_is_processed_twice_counts_once():
    header, lane = make_pod_header(replayed=True), make_lane()
    other_flight = [make_track_point(t_s, 5 * t_s + 0.5) for t_s in range(40)]
    assert get_pod(lane, lane[::4], lane, header=header) == pytest.approx(get_pod(lane), abs=0.01)
    assert get_pod(lane, other_flight, header=header) > get_pod(lane) + 0.02


def test_low_frame_rate_leaves_gaps_between_footprints():
    grid = build_grid([make_track_point(t_s, 50 * t_s, frame_count=1) for t_s in range(4)])
    assert get_cell(grid, 50)["is_covered"]
    assert get_cell(grid, 75)["cause"] == Cause.NOT_FLOWN


@pytest.mark.parametrize(("height_m", "pitch_deg"), [(50, -90), (60, -55), (120, -40)])
def test_covered_cells_are_inside_the_footprint_and_nearly_fill_it(height_m, pitch_deg):
    point = make_track_point(0, 0, height_m, pitch_deg=pitch_deg)
    grid = build_grid([point])
    raster = grid.compute_raster(grid.list_searched_bounds()[0])
    to_grid = Transformer.from_crs(4326, raster.crs)
    footprint = shapely.Polygon([to_grid.transform(*vertex) for vertex in point.seen])
    rows, columns = raster.is_covered.nonzero()
    assert shapely.contains_xy(footprint, *(raster.transform @ (columns + 0.5, rows + 0.5))).all()
    assert len(rows) * raster.transform.a**2 > 0.85 * footprint.area
    assert ((raster.low >= 0) & (raster.low <= raster.pod) & (raster.pod <= raster.high)).all()


def test_pod_falls_with_height_to_no_credit():
    cells = [get_cell(build_grid(make_lane(height_m=height_m)), 100) for height_m in (50, 100, 250)]
    assert cells[0]["pod"] > cells[1]["pod"] > cells[2]["pod"] == cells[2]["high"] == 0
    assert [cell["cause"] for cell in cells] == [Cause.POOR_DETECTION, Cause.TOO_HIGH, Cause.TOO_HIGH]
    assert cells[2]["is_covered"]


def test_large_frame_has_enough_pixels_only_with_tiling():
    lane = make_lane(height_m=250, size=(3840, 2160))
    tiled = make_pod_header(pipeline=replace(POD_PIPELINE, tiling=Tiling(640)))
    assert get_pod(lane) == 0
    assert get_pod(lane, header=tiled) > 0.6


def test_far_ground_in_an_oblique_view_has_a_lower_pod():
    look = [make_track_point(0, 0, 50, pitch_deg=-40)]
    assert get_pod(look, offset_m=45) > get_pod(look, offset_m=80) + 0.1


def make_slope(gradient):
    """Return terrain that rises northwards by `gradient`, and is at 1000 m at ORIGIN."""
    elevations_m = 1000 + gradient * 1111 * np.array([[1.0, 1.0], [-1.0, -1.0]])
    return ElevationModel([ElevationGrid(elevations_m, ORIGIN[0] + 0.01, ORIGIN[1] - 0.01, 0.02, 0.02)])


def test_ground_that_falls_away_has_a_lower_pod():
    look = [make_track_point(0, 0, 50, pitch_deg=-40)]
    assert get_pod(look, offset_m=60, terrain=make_slope(-0.4)) < get_pod(look, offset_m=60) - 0.1


@pytest.mark.parametrize("has_views", [True, False])
def test_terrain_corrects_a_flight_that_assumed_flat_ground(has_views):
    takeoff = TrackPoint(lat_deg=ORIGIN[0], lon_deg=ORIGIN[1], height_m=0.0)
    lane = [takeoff, *(point if has_views else replace(point, view=None) for point in make_lane())]
    assert get_pod(lane, offset_m=100 + 12j) > 0.4
    outside = get_cell(build_grid(lane, terrain=make_slope(0.3)), 100 + 12j)  # only 20 m above the ground
    assert (outside["is_covered"], outside["low"]) == (False, 0) and outside["pod"] < 0.15
    assert get_cell(build_grid(lane, terrain=make_slope(-0.6)), 150)["cause"] == Cause.TOO_HIGH


def test_pose_error_lowers_the_pod_at_the_edge_of_the_footprint():
    lane = make_lane()
    assert get_pod(lane, offset_m=100 + 15j) < get_pod(lane) - 0.03
    assert get_pod(replace_poses(lane, errors=PoseErrors(position_m=30))) < get_pod(lane) - 0.15


@pytest.mark.parametrize("position_m", [0, 10, 30, 200])
def test_position_error_moves_the_pod_without_changing_its_total(position_m):
    def compute_raster(**fields):
        grid = build_grid(replace_poses([make_track_point(0, 0, frame_count=1)], **fields))
        return grid.compute_raster(
            (ORIGIN[1] - 0.003, ORIGIN[0] - 0.002, ORIGIN[1] + 0.003, ORIGIN[0] + 0.002)
        )

    exact, uncertain = compute_raster(), compute_raster(errors=PoseErrors(position_m=position_m))
    assert 0.8 < uncertain.pod.sum() / (exact.pod.max() * exact.is_covered.sum()) < 1.02
    assert (uncertain.is_covered == exact.is_covered).all()
    assert uncertain.pod[~uncertain.is_covered].any() and not uncertain.low[~uncertain.is_covered].any()
    assert position_m < 30 or uncertain.pod.max() < 0.25 * exact.pod.max()


def test_splitting_a_flight_into_sorties_does_not_raise_the_lower_bound():
    lanes = [make_lane(100 * index) for index in range(4)]
    together = get_cell(build_grid([*SUMMARIES, *(point for lane in lanes for point in lane)]), 100)
    separate = get_cell(build_grid(*([*SUMMARIES, *lane] for lane in lanes)), 100)
    assert separate["low"] == pytest.approx(together["low"], abs=0.01)


def test_assumed_flat_ground_far_from_home_has_a_lower_bound_than_mapped_ground():
    home = offset_position(ORIGIN, -2000)
    flat = get_cell(build_grid(replace_poses(make_lane(), home=home)), 100 + 8j)
    mapped_lane = replace_poses(
        make_lane(), home=home, height_source="terrain_file", height_above_ground_m=50.0
    )
    mapped = get_cell(build_grid(mapped_lane), 100 + 8j)
    assert (flat["is_assumed_flat"], mapped["is_assumed_flat"]) == (True, False)
    assert flat["low"] < mapped["low"] - 0.03 and flat["pod"] <= mapped["pod"]


def test_hidden_ground_gets_no_credit_until_another_view_sees_it():
    hidden = [[offset_position(ORIGIN, corner_m) for corner_m in (90 - 9j, 110 - 9j, 110 + 9j, 90 + 9j)]]
    cell = get_cell(build_grid(make_lane(hidden=hidden)), 100)
    assert (cell["pod"], cell["is_covered"], cell["cause"]) == (0, False, Cause.HIDDEN_BY_TERRAIN)
    assert get_pod(make_lane(hidden=hidden), make_lane()) == pytest.approx(get_pod(make_lane()))


def test_ground_under_a_camera_outage_has_that_cause():
    points = [
        TrackPoint(t_s=point.t_s, lat_deg=point.lat_deg, lon_deg=point.lon_deg, height_m=50)
        for point in make_lane()
    ]
    grid = build_grid([Event(t_s=0, kind="blind"), Event(t_s=25, kind="seeing"), *points])
    assert [get_cell(grid, north_m)["cause"] for north_m in (50, 180)] == [
        Cause.NO_CAMERA_SIGNAL,
        Cause.NOT_FLOWN,
    ]


def test_reference_pass_gets_no_credit():
    assert get_pod(make_lane(reference_pass=1)) == 0
    without_views = [replace(point, view=None) for point in make_lane()]
    assert get_pod([ReferencePass(number=1, action="start"), *without_views]) == 0


@pytest.mark.parametrize(("pitch_deg", "offset_m"), [(-90, 100), (-90, 100 + 10j), (-45, 150 + 10j)])
def test_log_without_views_gives_no_more_than_one_with_them(pitch_deg, offset_m):
    lane = make_lane(pitch_deg=pitch_deg)
    without_views = [replace(point, view=None, at_s=None) for point in lane]
    assert 0.3 < get_pod(without_views, offset_m=offset_m) <= get_pod(lane, offset_m=offset_m) + 1e-3


def test_repeated_and_reordered_records_add_no_credit():
    lane = [replace(point, seq=index + 1) for index, point in enumerate(make_lane())]
    interleaved = [point for pair in zip(lane[20:], lane[:20], strict=True) for point in pair]
    assert get_pod(lane + lane) == get_pod(lane)
    assert get_pod(interleaved) == pytest.approx(get_pod(lane), abs=0.02)


def test_incremental_result_equals_the_batch_result():
    grid = build_grid([])
    for point in make_lane():
        grid.add_record(0, point)
        cell = get_cell(grid, 100)
    assert cell == get_cell(build_grid(make_lane()), 100)


def test_distant_searches_and_a_stray_position_are_separate_areas():
    sydney = (-33.9, 151.2)
    grid = build_grid([*make_lane(), make_track_point(5.5, 0, origin=(0.0, 0.0))], make_lane(origin=sydney))
    rasters = [grid.compute_raster(bounds) for bounds in grid.list_searched_bounds()]
    assert len(rasters) == 3 and all(raster.pod.size < 1000 for raster in rasters)
    assert get_cell(grid, 100, origin=sydney)["pod"] == pytest.approx(get_cell(grid, 100)["pod"], abs=0.03)
    with pytest.raises(InputError, match="limit is 400 km²"):
        grid.compute_raster((-72.0, 44.0, -71.0, 45.0))


def test_simulated_sortie_adds_nothing_to_a_real_search():
    grid = build_grid(make_lane(length_m=50))
    for record in (make_pod_header(simulated=True), *make_lane()):
        grid.add_record("simulated", record)
    assert get_cell(grid, 150)["pod"] == 0 < get_cell(grid, 150, "simulated")["pod"]
    grid.remove_sortie(0)
    assert grid.compute_raster(grid.list_searched_bounds()[0]).is_simulated


def test_flight_that_does_not_detect_the_class_has_no_pod():
    assert get_pod(make_lane(), class_name="boat") == 0


def test_class_for_people_under_another_name_is_the_default():
    header = make_pod_header(classes=["car", "pedestrian"], thresholds=[0.5, 0.5], calibration=None)
    summary = make_valid_summaries([0])[0].summary
    renamed = SummaryRecord(
        summary=replace(summary, classes={"pedestrian": summary.classes["person"]}), health=Health()
    )
    assert get_cell(build_grid([renamed, *make_lane()], header=header), 100)["pod"] > 0.7


@pytest.mark.parametrize("lon_deg", [179.99995, -72.00005])
def test_lane_on_the_antimeridian_or_a_zone_boundary_has_the_usual_pod(lon_deg):
    origin = (ORIGIN[0], lon_deg)
    grid = build_grid([*SUMMARIES, *make_lane(origin=origin)])
    assert all(grid.compute_raster(bounds).pod.size < 1000 for bounds in grid.list_searched_bounds())
    for east_m in (-7, 7):
        assert get_cell(grid, 100 + east_m * 1j, origin=origin)["pod"] == pytest.approx(
            get_pod(make_lane()), abs=0.04
        )


def test_abutting_footprints_leave_no_seam():
    looks = [make_track_point(t_s, 24 * t_s, frame_count=1) for t_s in range(5)]
    assert min(get_pod(looks, offset_m=north_m) for north_m in range(30, 70, 5)) > 0.58
