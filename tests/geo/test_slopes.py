"""Geolocation and footprints on terrain, checked against values worked by hand."""

import math

import numpy as np
import pytest
import shapely
from msgspec.structs import replace

from skytally.geo.coordinates import compute_offset_m, offset_position
from skytally.geo.error_radius import HEIGHT_ERROR_M, POSITION_ERROR_M, TILT_ERROR_RAD, YAW_ERROR_RAD
from skytally.geo.geolocation import build_camera_view, compute_footprint
from skytally.geo.heights import HeightResolver
from skytally.geo.terrain_footprint import compute_terrain_footprint
from skytally.schema.pose import Attitude, CameraModel, Pose, PoseErrors
from skytally.terrain.loader import open_terrain
from support.geolocation import geolocate_pixel
from support.terrain import HOME, build_polygon, build_pose, build_terrain

TAN_30 = math.tan(math.radians(30))
IMAGE_SIZE, IMAGE_CENTRE = (1000, 800), (500, 400)
CAMERA_MODEL = CameraModel(hfov_deg=90)
SLOPE = build_terrain(lambda north_m, east_m: 1000 + TAN_30 * north_m)
FLAT = build_terrain(lambda north_m, east_m: 1000)
# A ridge runs east to west: it rises from 80 m north to a crest 50 m high at 100 m, and ends at 120 m.
RIDGE = build_terrain(lambda north_m, east_m: 1000 + np.maximum(0, 50 - 2.5 * abs(north_m - 100)))


def locate_centre(pose, terrain):
    """Return the offset of the image centre from the aircraft, and its radius."""
    position = geolocate_pixel(pose, CAMERA_MODEL, IMAGE_SIZE, IMAGE_CENTRE, terrain)
    nadir = (pose.lat_deg, pose.lon_deg)
    return compute_offset_m(nadir, (position.lat_deg, position.lon_deg)), position.radius_m


def compute_polygons(pose, terrain, camera_model=CAMERA_MODEL):
    """Return the footprint and the union of its hidden polygons, in metres east and north of `HOME`."""
    view = build_camera_view(pose, camera_model, IMAGE_SIZE, terrain)
    seen, hidden, _ = compute_terrain_footprint(view, IMAGE_SIZE)
    return build_polygon(seen), shapely.union_all([build_polygon(ring) for ring in hidden])


@pytest.mark.parametrize("north_m", [0, 520, -520], ids=["at take-off", "300 m above it", "300 m below it"])
@pytest.mark.parametrize(
    ("yaw_deg", "pitch_deg", "expected_m"),
    [
        pytest.param(0, -90, 0, id="nadir"),
        pytest.param(0, -45, 38.04, id="uphill: 60 / (1 + tan 30°)"),
        pytest.param(180, -45, -141.96, id="downhill: 60 / (1 - tan 30°)"),
        pytest.param(90, -45, 60j, id="along the contour"),
        pytest.param(45, -45, 30.13 + 30.13j, id="diagonal: 60 / (1 + tan 30° cos 45°)"),
        pytest.param(0, 0, 103.92, id="at the horizon: 60 / tan 30°"),
        pytest.param(0, 10, 149.62, id="above the horizon: 60 / (tan 30° - tan 10°)"),
    ],
)
def test_ray_from_60_m_above_30_degree_slope_matches_closed_form(north_m, yaw_deg, pitch_deg, expected_m):
    pose = build_pose(SLOPE, north_m, 60 + TAN_30 * north_m, yaw_deg, pitch_deg)
    offset_m, radius_m = locate_centre(pose, SLOPE)
    assert pose.height_above_ground_m == pytest.approx(60, abs=0.05)
    assert offset_m == pytest.approx(expected_m, abs=0.1)
    assert 5 < radius_m < 12 + 0.3 * abs(expected_m)


def test_ray_ends_at_first_intersection():
    # 1100 - x = 1000 + 2.5 (x - 80) at x = 85.71, although the ray is also at ground level at x = 100.
    assert locate_centre(build_pose(RIDGE, 0, 100, 0, -45), RIDGE)[0] == pytest.approx(85.71, abs=0.1)


@pytest.mark.parametrize("drop_m", [51, 49], ids=["just below the crest", "just above the crest"])
def test_radius_of_ray_that_grazes_a_ridge_spans_the_crest_and_the_ground_behind(drop_m):
    offset_m, radius_m = locate_centre(
        build_pose(RIDGE, 0, 100, 0, -math.degrees(math.atan(drop_m / 100))), RIDGE
    )
    assert abs(offset_m - 100) < radius_m < 130 and abs(offset_m - 200) < radius_m


@pytest.mark.parametrize(("yaw_deg", "pitch_deg"), [(180, -20), (0, 40)])
def test_ray_that_misses_the_terrain_is_withheld(yaw_deg, pitch_deg):
    terrain = build_terrain(lambda north_m, east_m: 3000 + TAN_30 * north_m, 50, 4000)
    assert locate_centre(build_pose(terrain, 0, 60, yaw_deg, pitch_deg), terrain) == (0, None)


def test_ray_over_a_void_gets_the_flat_position_and_a_radius_that_allows_for_slopes():
    terrain = build_terrain(lambda north_m, east_m: np.where(north_m > 30, np.nan, 1000))
    offset_m, radius_m = locate_centre(build_pose(terrain, 0, 60, 0, -45), terrain)
    assert offset_m == pytest.approx(60, abs=0.1) and abs(offset_m - 141.96) < radius_m


@pytest.mark.parametrize("takeoff_distance_m", [0, 520])
def test_radius_without_terrain_contains_find_60_m_above_slope_and_360_m_above_takeoff(takeoff_distance_m):
    offset_m, radius_m = locate_centre(build_pose(None, takeoff_distance_m, 360, 0, -41.3), None)
    assert offset_m == pytest.approx(410, abs=1)
    assert abs(offset_m - 68.3) < radius_m and abs(offset_m - 41.2) < radius_m  # a plateau, and a 30° slope


def test_radius_without_terrain_grows_with_distance_from_takeoff():
    radii_m = [locate_centre(build_pose(None, north_m, 60, 0, -70), None)[1] for north_m in (0, 50, 150, 300)]
    assert radii_m[0] == pytest.approx(18.1, abs=0.1) and all(np.diff(radii_m) > 5)


def test_pose_errors_and_zoom_apply():
    pose = build_pose(FLAT, 0, 100, 0, -90, hfov_deg=45)
    position = geolocate_pixel(pose, None, IMAGE_SIZE, (1000, 400), FLAT)
    assert compute_offset_m(HOME, (position.lat_deg, position.lon_deg)) == pytest.approx(41.42j, abs=0.05)
    # hypot(2.5 m, 10 m, 100 m × 1.5°) = 10.64 m per axis, and a radius of 2.146 σ contains 90%.
    assert locate_centre(replace(pose, errors=PoseErrors(position_m=10)), FLAT)[1] == 22.8


@pytest.mark.parametrize(("yaw_deg", "pitch_deg"), [(0, -90), (0, -45), (180, -60), (90, -45), (0, 0)])
def test_radius_on_30_degree_slope_contains_90_percent_at_assumed_errors(yaw_deg, pitch_deg):
    random, pose = np.random.default_rng(1), build_pose(SLOPE, 0, 80, yaw_deg, pitch_deg)
    true_m, _ = locate_centre(pose, SLOPE)
    height_error_m = math.hypot(HEIGHT_ERROR_M, pose.errors.height_m)
    std_devs = (POSITION_ERROR_M, POSITION_ERROR_M, height_error_m, YAW_ERROR_RAD, TILT_ERROR_RAD)
    is_within_radius = []
    for north_m, east_m, up_m, *angles_rad in random.normal(0, std_devs, (300, 5)).tolist():
        yaw_error_deg, pitch_error_deg = map(math.degrees, angles_rad)
        shift_m = complex(north_m, east_m)
        measured = build_pose(SLOPE, shift_m, 80 + up_m, yaw_deg + yaw_error_deg, pitch_deg + pitch_error_deg)
        offset_m, radius_m = locate_centre(measured, SLOPE)
        is_within_radius.append(abs(shift_m + offset_m - true_m) <= radius_m)
    assert 0.88 <= np.mean(is_within_radius) <= 0.98


@pytest.mark.parametrize("is_height_measured", [False, True], ids=["take-off height", "rangefinder"])
def test_radius_without_terrain_contains_90_percent_on_real_mountains(data, is_height_measured):
    terrain, random = open_terrain(data / "terrain/N44W072.hgt"), np.random.default_rng(2)
    is_within_radius = []
    while len(is_within_radius) < 200:
        home = (random.uniform(44.25, 44.33), random.uniform(-71.33, -71.27))  # the Presidential Range
        nadir = offset_position(home, complex(*random.uniform(-700, 700, 2)))
        height_m, ground_m = random.uniform(40, 120), terrain.find_sample(nadir)[0]
        pose = replace(
            build_pose(None, 0, None, random.uniform(0, 360), random.uniform(-90, -35)),
            lat_deg=nadir[0],
            lon_deg=nadir[1],
            home=home,
            height_m=ground_m + height_m - terrain.find_sample(home)[0],
        )
        true_m, _ = locate_centre(HeightResolver(terrain).complete_pose(pose), terrain)
        if is_height_measured:
            pose = replace(pose, height_above_ground_m=height_m, height_source="rangefinder")
        offset_m, radius_m = locate_centre(HeightResolver(None).complete_pose(pose), None)
        if radius_m:
            is_within_radius.append(abs(offset_m - true_m) <= radius_m)
    assert np.mean(is_within_radius) >= 0.9


def test_nadir_footprint_on_30_degree_slope_is_the_closed_form_trapezoid():
    # The rows at ±0.8 meet the slope at depths of 60 / (1 ± 0.8 tan 30°) = 41.04 m and 111.50 m.
    seen, hidden = compute_polygons(build_pose(SLOPE, 0, 60, 0, -90), SLOPE)
    expected = shapely.Polygon([(-41.04, 32.83), (41.04, 32.83), (111.5, -89.2), (-111.5, -89.2)])
    assert (seen ^ expected).area < 0.002 * expected.area and hidden.is_empty


@pytest.mark.parametrize("gimbal_deg", [(0, -90), (30, -45), (200, -20), (0, 0), (100, -30, 40), (0, 60)])
def test_footprint_on_flat_terrain_equals_flat_footprint(gimbal_deg):
    pose = build_pose(FLAT, 0, 100, *gimbal_deg)
    seen, hidden = compute_polygons(pose, FLAT)
    in_range = shapely.Point(0, 0).buffer(3 * (100 - pose.errors.height_m / 2))
    expected = build_polygon(compute_footprint(pose, CAMERA_MODEL, IMAGE_SIZE)) & in_range
    assert (seen ^ expected).area <= 0.02 * expected.area and hidden.is_empty


def test_ground_behind_a_ridge_is_hidden():
    # From 100 m, the line over the 50 m crest at 100 m reaches the ground at 200 m.
    seen, hidden = compute_polygons(build_pose(RIDGE, 0, 100, 0, -40), RIDGE)
    expected = seen & shapely.box(-1000, 100, 1000, 200)
    assert (hidden ^ expected).area < 0.08 * expected.area


@pytest.mark.parametrize(("height_m", "is_covered"), [(55, False), (85, True)])
def test_slope_at_a_grazing_angle_is_not_covered(height_m, is_covered):
    # The slope's plane is 10 m or 40 m below the camera: the incidence at 140 m is 0.07 or 0.29.
    terrain = build_terrain(lambda north_m, east_m: 1000 + np.minimum(0, 45 - 0.5 * north_m))
    seen, hidden = compute_polygons(build_pose(terrain, 0, height_m, 0, -45), terrain)
    assert (seen - hidden).contains(shapely.Point(0, 140)) == is_covered


@pytest.mark.parametrize("terrain", [FLAT, None])
@pytest.mark.parametrize(
    ("pitch_deg", "errors", "expected_bounds_m"),
    [
        pytest.param(-90, PoseErrors(0, 0, 4.9, 4.9), (-100, -80, 100, 80), id="recorded angles"),
        pytest.param(-90, PoseErrors(tilt_deg=5), (-99.6, -66.6, 99.6, 66.6), id="tan(38.66° - 5°)"),
        pytest.param(-90, PoseErrors(yaw_deg=60), (-80, -80, 80, 80), id="inscribed circle"),
        pytest.param(-70, PoseErrors(0, 0, 60, 5), (-24.3, -24.3, 24.3, 24.3), id="tan(38.66° - 25°)"),
        pytest.param(-45, PoseErrors(yaw_deg=60), None, id="nadir is outside the image"),
    ],
)
def test_footprint_has_only_ground_in_view_despite_assumed_angles(
    terrain, pitch_deg, errors, expected_bounds_m
):
    pose = build_pose(terrain, 0, 100, 0, pitch_deg, errors=errors)
    seen = compute_polygons(pose, terrain)[0] if terrain else None
    seen = build_polygon(compute_footprint(pose, CAMERA_MODEL, IMAGE_SIZE)) if seen is None else seen
    assert seen.bounds == pytest.approx(expected_bounds_m, abs=1) if expected_bounds_m else seen.is_empty


def test_footprint_with_assumed_heading_is_in_view_at_both_ends_of_its_error():
    seen, left, right = (
        build_polygon(
            compute_footprint(build_pose(None, 0, 100, *angles, errors=errors), CAMERA_MODEL, IMAGE_SIZE)
        )
        for angles, errors in (((0, -65), PoseErrors(yaw_deg=10)), ((-10, -65), None), ((10, -65), None))
    )
    assert (left & right).buffer(0.02).contains(seen) and seen.area > 0.97 * (left & right).area


def test_reported_field_of_view_without_camera_model_does_not_imply_a_nadir_mount():
    pose = replace(build_pose(None, 0, 60, 0, hfov_deg=60), gimbal=None, aircraft=Attitude(0))
    assert build_camera_view(pose, None, IMAGE_SIZE) == "the camera's direction is unknown"


@pytest.mark.parametrize("pitch_deg", [-90, -75, -60])
def test_rangefinder_radius_contains_find_on_a_local_slope_of_44_degrees(pitch_deg):
    pose = build_pose(None, 500, 360, 0, pitch_deg, height_above_ground_m=60, height_source="rangefinder")
    offset_m, radius_m = locate_centre(pose, None)
    reach_ratio = math.tan(math.radians(90 + pitch_deg))
    true_m = reach_ratio * 60 / (1 - reach_ratio * math.tan(math.radians(44)))
    assert abs(offset_m - true_m) + 1.28 * POSITION_ERROR_M < radius_m


@pytest.mark.parametrize(("terrain", "source"), [(None, "laser"), (SLOPE, "terrain_file")])
def test_laser_range_locates_the_centre_without_a_takeoff_elevation(terrain, source):
    # From 60 m above the slope and at -60°, the ray meets it at a depth of 45 m, 25.98 m north.
    pose = Pose(*HOME, 360.0, gimbal=Attitude(0, -60), laser_range_m=51.96)
    pose = HeightResolver(terrain).complete_pose(pose)
    offset_m, radius_m = locate_centre(pose, terrain)
    assert pose.height_source == source and offset_m == pytest.approx(25.98, abs=0.1)
    assert pose.height_above_ground_m == pytest.approx(60 if terrain else 45, abs=0.1)
    assert radius_m < (15 if terrain else 100)


@pytest.mark.parametrize(("pitch_deg", "range_m"), [(-10, 900), (5, 100), (-60, 0), (-60, -50)])
def test_distant_or_invalid_laser_target_is_ignored(pitch_deg, range_m):
    assert build_pose(None, 0, 60, 0, pitch_deg, laser_range_m=range_m).height_source == "takeoff"


def test_summit_is_not_hidden_by_the_shadow_around_it():
    terrain = build_terrain(lambda north_m, east_m: np.where(np.hypot(north_m, east_m) < 30, 1050, 1000))
    _, hidden = compute_polygons(build_pose(terrain, 0, 60, 0, -90), terrain)
    assert not hidden.intersects(shapely.Point(0, 0).buffer(20))
    assert all(hidden.contains(shapely.Point(point)) for point in ((40, 5), (-40, 5), (5, 40), (5, -40)))


def test_footprint_ends_at_the_edge_of_the_model():
    terrain = build_terrain(lambda north_m, east_m: 1000, half_width_m=100)
    view = build_camera_view(build_pose(terrain, 0, 100, 0, -45), CAMERA_MODEL, IMAGE_SIZE, terrain)
    seen, _, is_truncated = compute_terrain_footprint(view, IMAGE_SIZE)
    assert is_truncated and 90 < build_polygon(seen).bounds[3] <= 100.1


def test_covered_ground_equals_ground_that_projects_into_the_image_and_is_visible():
    terrain = build_terrain(lambda north_m, east_m: 1000 + 40 * np.sin(north_m / 45) * np.cos(east_m / 70))
    random, covered_m2, true_m2 = np.random.default_rng(3), 0.0, 0.0
    for _ in range(12):
        nadir_m = complex(*random.uniform(-300, 300, 2))
        height_m = terrain.find_sample(offset_position(HOME, nadir_m))[0] - 1000 + 60
        pose = build_pose(terrain, nadir_m, height_m, random.uniform(0, 360), random.uniform(-70, -10))
        view = build_camera_view(pose, CAMERA_MODEL, IMAGE_SIZE, terrain)
        offsets_m = np.add.outer(np.arange(-178, 180, 4), 1j * np.arange(-178, 180, 4)).ravel()
        offsets_m = offsets_m[abs(offsets_m) <= 3 * (60 - pose.errors.height_m / 2)]
        depths_m = pose.altitude_m - terrain.get_offset_elevations_m(view.nadir, offsets_m)
        x, y, depth = np.linalg.solve(view.pixel_to_ray, [offsets_m.real, offsets_m.imag, depths_m])
        is_in_image = (x > 0) & (x < IMAGE_SIZE[0] * depth) & (y > 0) & (y < IMAGE_SIZE[1] * depth)
        fractions = np.linspace(0, 1, 66)[1:-1, None]
        offsets_m, depths_m = offsets_m[is_in_image], depths_m[is_in_image]
        ground_m = terrain.get_offset_elevations_m(view.nadir, fractions * offsets_m)
        margins_m = np.minimum(0.15 * abs(offsets_m) * (1 - fractions), pose.errors.height_m / 2)
        area_m2 = 16 * (pose.altitude_m - fractions * depths_m - ground_m >= margins_m).all(axis=0).sum()
        seen, hidden = compute_polygons(pose, terrain)
        assert (seen - hidden).area == pytest.approx(area_m2, rel=0.1)
        covered_m2, true_m2 = covered_m2 + (seen - hidden).area, true_m2 + area_m2
    assert covered_m2 == pytest.approx(true_m2, rel=0.03)


def test_frame_without_detections_has_no_positions():
    view = build_camera_view(build_pose(SLOPE, 0, 60, 0, -45), CAMERA_MODEL, IMAGE_SIZE, SLOPE)
    assert [len(values) for values in view.geolocate_pixels(np.empty(0, complex))] == [0, 0]


@pytest.mark.parametrize(("terrain", "expected_m"), [(SLOPE, 0.1076), (None, 0.1697)])
def test_ground_sample_distance_is_slant_range_over_focal_length(terrain, expected_m):
    view = build_camera_view(build_pose(terrain, 0, 60, 0, -45), CAMERA_MODEL, IMAGE_SIZE, terrain)
    assert view.compute_ground_sample_m(IMAGE_SIZE) == expected_m  # 38.04 m or 60 m, × √2 / 500 px
