"""The ground speed and lane spacing that leave no gap."""

import math

import pytest

from skytally.geo.search_limits import compute_search_limits
from skytally.schema.pose import CameraModel


def test_nadir_limits_are_the_footprint_width_and_its_length_per_frame():
    assert compute_search_limits(CameraModel(90), (1600, 900), 40, 0.5) == pytest.approx((22.5, 80), rel=1e-3)


def test_tilted_camera_lane_is_as_wide_as_the_rear_edge():
    speed_m_s, spacing_m = compute_search_limits(CameraModel(30, -45), (640, 640), 50, 1)
    near_rad, far_rad, half_fov_rad = map(math.radians, (30, 60, 15))
    assert spacing_m == pytest.approx(2 * 50 / math.cos(near_rad) * math.sin(half_fov_rad), rel=1e-3)
    assert speed_m_s == pytest.approx(50 * (math.tan(far_rad) - math.tan(near_rad)), rel=1e-3)


def test_camera_that_sees_no_near_ground_has_no_limits():
    assert compute_search_limits(CameraModel(20, 0), (640, 480), 50, 10) is None
