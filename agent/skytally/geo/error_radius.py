"""The error model of geolocation: the radius around a position that contains the object 90% of the time."""

import math

import numpy as np

from skytally.geo.elevation import RAY_DISTANCES_M, ComplexPoints, find_first_crossings
from skytally.metrics.boxes import FloatArray
from skytally.schema.pose import PoseErrors

# Standard deviations for uncorrected GPS, a magnetometer and a barometer on a small aircraft.
POSITION_ERROR_M = 2.5
TILT_ERROR_RAD = math.radians(1.5)
YAW_ERROR_RAD = math.radians(3.0)
HEIGHT_ERROR_M = 3.0

DEFAULT_MAX_SLOPE_DEG = 31.0
"""The steepest sustained slope that a radius allows for where no elevation model gives the ground."""
LOCAL_GRADIENT_RATIO = 5 / 3
"""Within one image, a hillside is this much steeper than on average: 45° on a sustained 31°."""
UNKNOWN_TAKEOFF_DISTANCE_M = 200.0
"""An unknown take-off point is assumed to be this far from the flight's first position."""
MAX_SEARCH_HEIGHT_M = 120.0
"""The usual legal ceiling. An aircraft that is higher above take-off is probably over higher ground."""
MAX_DEPTH_M = 300.0
"""Unknown ground is at most this far below the camera, or twice the height if that is more."""

_Z_90 = 1.645
_MIN_CLOSING_RATE = 0.01


class RayErrors:
    """The displacement of the end of each ray by one standard deviation of each independent error.

    `rays` is 3 × n unit vectors (north, east, down), and `distances_m` their lengths to the ground.
    `gradients` is the slope of the ground there, as the rise per metre northwards + j × eastwards.
    """

    def __init__(
        self,
        rays: FloatArray,
        distances_m: FloatArray,
        errors: PoseErrors | None,
        gradients: ComplexPoints,
    ) -> None:
        position_m, height_m, yaw_rad, tilt_rad = _combine_errors(errors)
        tilt_m, yaw_m = tilt_rad * distances_m, yaw_rad * distances_m
        self._distances_m, self._horizontal = distances_m, rays[0] + 1j * rays[1]
        self._reach, bearing = abs(self._horizontal), np.exp(1j * np.angle(self._horizontal))
        # The rows are the errors of north, east, height, the ray's pitch, and its direction across the range.
        self._shifts_m = shifts_m = np.zeros((5, len(distances_m)), np.complex128)
        shifts_m[0], shifts_m[1], shifts_m[3] = position_m, 1j * position_m, bearing * rays[2] * tilt_m
        shifts_m[4] = 1j * bearing * np.hypot(tilt_m, yaw_m * self._reach)
        self._clearances_m = -(shifts_m * np.conj(gradients)).real
        self._clearances_m[2] = height_m
        self._clearances_m[3] += tilt_m * self._reach
        self._closing_rate = np.maximum(
            rays[2] + (self._horizontal * np.conj(gradients)).real, _MIN_CLOSING_RATE
        )

    def compute_planar_radii_m(self) -> FloatArray:
        """Return the 90% radii if the ground is the plane that is tangent at the end of each ray."""
        errors_m = self._shifts_m + self._clearances_m * (self._horizontal / self._closing_rate)
        return _convert_to_radii_m((abs(errors_m) ** 2).sum(axis=0), abs((errors_m**2).sum(axis=0)))

    def compute_profile_radii_m(self, clearances_m: FloatArray) -> FloatArray:
        """Return how far the intersection moves if a ray is too low or too high by its 90% error.

        `clearances_m` is the result of `ElevationModel.compute_clearances_m`. A ray that grazes a ridge may
        end on it or on the ground behind it, and its radius spans both. It is infinite if that is the sky.
        """
        variances = self._clearances_m**2
        angular_variance = variances[3:].sum(axis=0) / self._distances_m**2
        margins_m = _Z_90 * np.sqrt(
            variances[:3].sum(axis=0)[:, None] + angular_variance[:, None] * RAY_DISTANCES_M**2
        )
        bounds_m, _ = find_first_crossings(
            np.concatenate([clearances_m - margins_m, clearances_m + margins_m])
        )
        radii_m: FloatArray = abs(bounds_m.reshape(2, -1) - self._distances_m).max(axis=0) * self._reach
        return radii_m


def compute_level_radii_m(
    reach_ratios: FloatArray, depths_m: FloatArray, errors: PoseErrors | None
) -> FloatArray:
    """Return the closed form of `RayErrors.compute_planar_radii_m` for level ground, which is much faster.

    `reach_ratios` is each ray's horizontal distance per metre of depth, and `depths_m` that of the ground.
    """
    position_m, height_m, yaw_rad, tilt_rad = _combine_errors(errors)
    squared_reaches, squared_depths_m2 = reach_ratios * reach_ratios, depths_m * depths_m
    squared_secants = 1 + squared_reaches
    tilt_variance = tilt_rad**2 * squared_depths_m2 * squared_secants
    down_range_variance = tilt_variance * squared_secants + height_m**2 * squared_reaches
    cross_range_variance = tilt_variance + yaw_rad**2 * squared_depths_m2 * squared_reaches
    total_variance = down_range_variance + cross_range_variance + 2 * position_m**2
    return _convert_to_radii_m(total_variance, abs(down_range_variance - cross_range_variance))


def _combine_errors(errors: PoseErrors | None) -> tuple[float, float, float, float]:
    """Return the standard deviations of position and height in metres, and of yaw and tilt in radians."""
    if errors is None:
        return POSITION_ERROR_M, HEIGHT_ERROR_M, YAW_ERROR_RAD, TILT_ERROR_RAD
    return (
        math.hypot(POSITION_ERROR_M, errors.position_m),
        math.hypot(HEIGHT_ERROR_M, errors.height_m),
        math.hypot(YAW_ERROR_RAD, math.radians(errors.yaw_deg)),
        math.hypot(TILT_ERROR_RAD, math.radians(errors.tilt_deg)),
    )


def _convert_to_radii_m(total_variance: FloatArray, anisotropy: FloatArray) -> FloatArray:
    """Return the 90% radii of ellipses whose axes' variances have this sum and this difference."""
    # 1.645 σ for a one-dimensional error and 2.146 σ for a circular one. Interpolating adds at most 2%.
    doubled_major = total_variance + anisotropy
    radii_m: FloatArray = np.sqrt(doubled_major / 2) * (
        _Z_90 + 0.501 * (total_variance - anisotropy) / doubled_major
    )
    return radii_m


def add_bias_to_radii_m(radii_m: FloatArray, biases_m: FloatArray) -> FloatArray:
    """Return the 90% radii of errors that have `radii_m` about a mean which is `biases_m` from zero."""
    # A large bias adds to the one-sided 90% error along it, which is 1.282 σ of 2.146 σ, not in quadrature.
    combined_m: FloatArray = 0.6 * radii_m + np.hypot(0.4 * radii_m, biases_m)
    return combined_m


def compute_max_gradient(max_slope_deg: float | None) -> float:
    """Return the tangent of `max_slope_deg`, or of `DEFAULT_MAX_SLOPE_DEG` if it is None."""
    return math.tan(math.radians(DEFAULT_MAX_SLOPE_DEG if max_slope_deg is None else max_slope_deg))


def compute_ground_error_m(height_m: float, takeoff_distance_m: float, max_slope_deg: float | None) -> float:
    """Return how far the ground below the aircraft may be from the take-off elevation."""
    implied_distance_m = 2 * (height_m - MAX_SEARCH_HEIGHT_M) / compute_max_gradient(None)
    return compute_max_gradient(max_slope_deg) * max(takeoff_distance_m, implied_distance_m)


def compute_depth_bounds_m(
    reach_ratios: FloatArray, height_m: float, ground_error_m: float, max_slope_deg: float | None
) -> tuple[FloatArray, FloatArray]:
    """Return the least and the greatest depth below the camera at which rays may meet unknown ground.

    `reach_ratios` is each ray's horizontal distance per metre of depth. The ground below the camera is at
    `height_m` ± `ground_error_m`, and from there it rises or falls as on a hillside of `max_slope_deg`.
    """
    slope_ratios = LOCAL_GRADIENT_RATIO * compute_max_gradient(max_slope_deg) * reach_ratios
    min_depths_m = max(0.0, height_m - ground_error_m) / (1 + slope_ratios)
    max_depths_m = (height_m + ground_error_m) / np.maximum(1 - slope_ratios, 1e-9)
    return min_depths_m, np.minimum(max_depths_m, max(MAX_DEPTH_M, 2 * height_m))
