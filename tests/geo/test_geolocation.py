"""Geolocation, checked against closed-form values that are independent of the simulator."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from skytally.geo.coordinates import compute_offset_m, offset_position
from skytally.geo.error_radius import HEIGHT_ERROR_M, POSITION_ERROR_M, TILT_ERROR_RAD, YAW_ERROR_RAD
from skytally.geo.geolocation import build_camera_view, compute_footprint
from skytally.schema.pose import Attitude, CameraModel, GeoPosition, Pose
from support.geolocation import geolocate_pixel

NADIR = (45.0, 8.0)
IMAGE_SIZE, IMAGE_CENTRE = (1000, 800), (500, 400)
CAMERA_MODEL = CameraModel(hfov_deg=90)  # focal length 500 px: 0.2 m per pixel at nadir from 100 m
LEVEL_POSE = Pose(*NADIR, height_m=100, aircraft=Attitude(0), max_slope_deg=0)


def compute_nadir_offset_m(position):
    return compute_offset_m(NADIR, (position.lat_deg, position.lon_deg))


@pytest.mark.parametrize(
    ("pose_overrides", "mount_pitch_deg", "pixel", "north_m", "east_m"),
    [
        pytest.param({}, -90, IMAGE_CENTRE, 0, 0, id="nadir"),
        pytest.param({}, -90, (1000, 0), 80, 100, id="top right is north-east"),
        pytest.param({"aircraft": Attitude(90)}, -90, (1000, 0), -100, 80, id="flying east, right is south"),
        pytest.param({}, -45, IMAGE_CENTRE, 100, 0, id="100 m × tan 45°"),
        pytest.param({}, -45, (1000, 400), 100, 141.42, id="slant range 141 m × tan 45°"),
        pytest.param({}, -45, (500, 650), 33.33, 0, id="tan(45° - atan 0.5) is a third"),
        pytest.param({"aircraft": Attitude(0, -10)}, -90, IMAGE_CENTRE, -17.63, 0, id="nose down looks back"),
        pytest.param(
            {"aircraft": Attitude(0, 0, 30)}, -90, IMAGE_CENTRE, 0, -57.74, id="banked right looks left"
        ),
        pytest.param(
            {"aircraft": Attitude(0, 0, 30)}, -45, IMAGE_CENTRE, 115.47, -57.74, id="bank before mount"
        ),
        pytest.param(
            {"gimbal": Attitude(225, -30)}, -90, IMAGE_CENTRE, -122.47, -122.47, id="gimbal overrides mount"
        ),
    ],
)
def test_pixel_is_geolocated_to_closed_form_offset(pose_overrides, mount_pitch_deg, pixel, north_m, east_m):
    position = geolocate_pixel(
        replace(LEVEL_POSE, **pose_overrides), CameraModel(90, mount_pitch_deg), IMAGE_SIZE, pixel
    )
    assert compute_nadir_offset_m(position) == pytest.approx(complex(north_m, east_m), abs=0.02)


@pytest.mark.parametrize(
    ("lat_deg", "north_m", "east_m"), [(0, 110.574, 111.320), (45, 111.132, 78.847), (-60, 111.412, 55.800)]
)
def test_offset_matches_tabulated_degree_lengths(lat_deg, north_m, east_m):
    assert compute_offset_m((lat_deg, 8), (lat_deg + 0.001, 8.001)) == pytest.approx(
        complex(north_m, east_m), abs=0.002
    )


def test_offset_wraps_at_antimeridian():
    assert offset_position((0, 179.9995), 111.32j) == (0, -179.9995)
    assert compute_offset_m((0, 179.9995), (0, -179.9995)) == pytest.approx(111.32j, abs=0.01)


@pytest.mark.parametrize(
    ("pose_overrides", "camera_model", "reason"),
    [
        ({}, CameraModel(90, -9), "horizon"),
        ({}, CameraModel(90, 0), "horizon"),
        ({"gimbal": Attitude(0, 30)}, CAMERA_MODEL, "horizon"),
        ({"height_m": None}, CAMERA_MODEL, "height is unknown"),
        ({"height_m": -40}, CAMERA_MODEL, "not above its take-off point"),
        ({"aircraft": None}, CAMERA_MODEL, "direction is unknown"),
        ({"gimbal_silent": True}, CAMERA_MODEL, "direction is unknown"),
        ({}, None, "field of view"),
    ],
)
def test_geolocation_falls_back_to_aircraft_position_with_reason(pose_overrides, camera_model, reason):
    position = geolocate_pixel(replace(LEVEL_POSE, **pose_overrides), camera_model, IMAGE_SIZE, IMAGE_CENTRE)
    assert position == GeoPosition(*NADIR, None, position.aircraft_because)
    assert reason in position.aircraft_because


def test_pose_without_fix_has_no_position_and_no_footprint():
    pose = Pose(aircraft=Attitude(0), no_position="no GPS fix")
    assert (
        geolocate_pixel(pose, CAMERA_MODEL, IMAGE_SIZE, IMAGE_CENTRE),
        compute_footprint(pose, CAMERA_MODEL, IMAGE_SIZE),
    ) == (None, [])


def test_error_radius_at_nadir_matches_closed_form_value():
    # hypot(2.5 m, 100 m × 1.5°) = 3.62 m per axis, and a radius of 2.146 σ contains 90%.
    assert geolocate_pixel(LEVEL_POSE, CAMERA_MODEL, IMAGE_SIZE, IMAGE_CENTRE).radius_m == 7.8


@pytest.mark.parametrize(("height_m", "pitch_deg"), [(100, -90), (30, -60), (60, -45), (120, -25)])
def test_error_radius_has_90_percent_coverage_at_assumed_sensor_errors(height_m, pitch_deg):
    camera_model, random = CameraModel(60, pitch_deg), np.random.default_rng(0)
    true_offset_m = compute_nadir_offset_m(
        geolocate_pixel(replace(LEVEL_POSE, height_m=height_m), camera_model, IMAGE_SIZE, IMAGE_CENTRE)
    )
    angles_deg = map(math.degrees, (YAW_ERROR_RAD, TILT_ERROR_RAD, TILT_ERROR_RAD))
    std_devs = (POSITION_ERROR_M, POSITION_ERROR_M, HEIGHT_ERROR_M, *angles_deg)
    is_within_radius = []
    for north_m, east_m, up_m, *attitude_deg in random.normal(0, std_devs, (2000, 6)).tolist():
        pose = Pose(
            *offset_position(NADIR, complex(north_m, east_m)),
            height_m + up_m,
            Attitude(*attitude_deg),
            max_slope_deg=0,
        )
        position = geolocate_pixel(pose, camera_model, IMAGE_SIZE, IMAGE_CENTRE)
        is_within_radius.append(abs(compute_nadir_offset_m(position) - true_offset_m) <= position.radius_m)
    assert np.mean(is_within_radius) == pytest.approx(0.9, abs=0.02)


def test_nadir_footprint_equals_image_corners():
    corners = [
        compute_offset_m(NADIR, corner) for corner in compute_footprint(LEVEL_POSE, CAMERA_MODEL, IMAGE_SIZE)
    ]
    assert corners == pytest.approx([80 - 100j, 80 + 100j, -80 + 100j, -80 - 100j], abs=0.02)


@given(st.integers(0, 359), st.integers(-90, 90), st.integers(-180, 180))
def test_footprint_excludes_ground_beyond_max_range_or_behind_camera(yaw, pitch, roll):
    polygon = compute_footprint(
        replace(LEVEL_POSE, gimbal=Attitude(yaw, pitch, roll)), CAMERA_MODEL, IMAGE_SIZE
    )
    assert all(
        abs(compute_offset_m(NADIR, corner)) < 326 for corner in polygon
    )  # the range of the octagon's vertices
    assert not (polygon and pitch > 40)
    assert polygon or pitch > -30


def test_homography_moves_ground_down_when_flying_north():
    second_pose = replace(LEVEL_POSE, lat_deg=offset_position(NADIR, 20)[0], height_m=50)
    x, y, scale = build_camera_view(second_pose, CAMERA_MODEL, IMAGE_SIZE).compute_homography_from(
        build_camera_view(LEVEL_POSE, CAMERA_MODEL, IMAGE_SIZE)
    ) @ (550, 400, 1)
    assert (x / scale, y / scale) == pytest.approx((600, 600), abs=0.1)
