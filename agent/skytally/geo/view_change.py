"""How much the view changes between two poses, as a fraction of the image's width or height."""

import math

import numpy as np

from skytally.geo.coordinates import compute_offset_m
from skytally.geo.geolocation import CameraView, ImageSize

MAX_MEASURED_ANGLE_ERROR_DEG = 3.0
"""A larger error marks an angle that was assumed instead of measured."""
_MAX_RELIEF_FACTOR = 3.0
_MAX_RANGE_M = 10_000.0
_GRID_FRACTIONS = np.array([0.1, 0.5, 0.9])


def compute_view_change(previous: CameraView, current: CameraView, image_size: ImageSize) -> float:
    """Return the largest displacement of the ground in `previous`, or the log zoom ratio if that is larger.

    It is infinite if some of that ground is behind the camera of `current`.
    """
    width, height = image_size
    pixels = np.add.outer(1j * height * _GRID_FRACTIONS, width * _GRID_FRACTIONS).ravel()
    rays = previous.compute_rays(pixels)
    ranges_m = previous.height_m / np.maximum(rays[2], previous.height_m / _MAX_RANGE_M)
    if previous.terrain and previous.pose.altitude_m is not None:
        terrain_ranges_m = previous.terrain.intersect_rays(previous.nadir, previous.pose.altitude_m, rays)
        ranges_m = np.where(np.isnan(terrain_ranges_m), ranges_m, terrain_ranges_m.clip(1, _MAX_RANGE_M))
    baseline_m = compute_offset_m(current.nadir, previous.nadir)
    climb_m = current.height_m - previous.height_m
    if current.pose.height_m is not None and previous.pose.height_m is not None:
        climb_m = current.pose.height_m - previous.pose.height_m
    points_m = rays * ranges_m + np.array([[baseline_m.real], [baseline_m.imag], [climb_m]])
    x, y, depth = np.linalg.solve(current.pixel_to_ray, points_m)
    if (depth <= 0).any():
        return math.inf
    # The determinant of `pixel_to_ray` is the focal length.
    zoom_ratio = np.linalg.det(current.pixel_to_ray) / np.linalg.det(previous.pixel_to_ray)
    return max(
        float(np.abs(x / depth - pixels.real).max() / width),
        float(np.abs(y / depth - pixels.imag).max() / height),
        abs(math.log(zoom_ratio)),
    )


def has_measured_attitude(view: CameraView) -> bool:
    """Return whether the telemetry of `view` would show a movement of the gimbal."""
    errors = view.pose.errors
    return errors is None or max(errors.yaw_deg, errors.tilt_deg) <= MAX_MEASURED_ANGLE_ERROR_DEG


def compute_relief_factor(view: CameraView) -> float:
    """Return how many times faster the ground would move if it were as near as its error allows."""
    nearest_m = view.height_m - (view.pose.ground_error_m or 0.0)
    return view.height_m / max(nearest_m, view.height_m / _MAX_RELIEF_FACTOR)
