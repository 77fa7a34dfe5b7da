"""Completes each pose of a flight with its altitude, its height above ground and that height's source.

The sources are, in order: the elevation model, the autopilot's terrain report or rangefinder, and flat ground
at the camera's laser target or at the take-off elevation. Every fallback from the model, and every height
that locates nothing, is a fault.
"""

import cmath
import math

import numpy as np
from msgspec.structs import replace

from skytally.geo.coordinates import LatLon, compute_offset_m, offset_position
from skytally.geo.elevation import ElevationModel
from skytally.geo.error_radius import (
    POSITION_ERROR_M,
    UNKNOWN_TAKEOFF_DISTANCE_M,
    YAW_ERROR_RAD,
    compute_ground_error_m,
    compute_max_gradient,
)
from skytally.geo.geolocation import MAX_BAROMETER_DRIFT_M, MAX_COVERAGE_RANGE_RATIO, MIN_HEIGHT_M
from skytally.schema.pose import Pose, PoseErrors

ALTITUDE_ERROR_M = 15.0
"""The standard deviation of a reported altitude against an elevation model, whose datum may differ."""
TERRAIN_REPORT_ERROR_M = 15.0
"""The 90% error of an autopilot's terrain database, which is SRTM on a grid of up to 100 m."""
LASER_TARGET_ERROR_M = 10.0
"""The allowance for a laser's target that is a tree or a roof, and not the ground."""
MAX_TAKEOFF_HEIGHT_M = 1.0
"""A flight whose first height is within this of zero starts at its take-off point."""
LAUNCH_AREA_RADIUS_M = 50.0

_FALLBACK_TEXT = "the ground is assumed flat and error radii are wider."
OUTSIDE_FAULT = f"The aircraft flew outside the terrain file, where {_FALLBACK_TEXT}"
VOID_FAULT = f"The aircraft flew over a void in the terrain file, where {_FALLBACK_TEXT}"
NO_TAKEOFF_FAULT = f"The take-off elevation is unknown: {_FALLBACK_TEXT} Give --takeoff-elevation-m."
_NO_GEOMETRY_TEXT = "finds get its own position and nothing is covered."
BELOW_TAKEOFF_FAULT = (
    f"The aircraft flew at or below its take-off point, where {_NO_GEOMETRY_TEXT} Give --terrain."
)
BELOW_TERRAIN_FAULT = (
    f"The aircraft flew at or below the terrain model, where {_NO_GEOMETRY_TEXT} "
    "Check the take-off elevation."
)


class HeightResolver:
    """Completes the poses of one leg, in order. The arguments are the options of the same names.

    If `is_resumed`, the leg starts in the air, so its first position is never the take-off point.
    """

    def __init__(
        self,
        terrain: ElevationModel | None,
        takeoff_elevation_m: float | None = None,
        max_slope_deg: float | None = None,
        *,
        is_resumed: bool = False,
    ) -> None:
        self.faults: list[str] = []
        """What degraded the latest pose, one sentence each."""
        self._terrain = terrain
        self._stated_elevation_m = takeoff_elevation_m
        self._max_slope_deg = max_slope_deg
        self._is_resumed = is_resumed
        self._first_position: LatLon | None = None
        self._home: LatLon | None = None
        self._takeoff = None if takeoff_elevation_m is None else (takeoff_elevation_m, 0.0)
        """The take-off elevation and its standard deviation, in metres."""
        self._takeoff_fault = ""

    def complete_pose(self, pose: Pose) -> Pose:
        """Return `pose` with its heights, its take-off point and their errors, and update `faults`."""
        self.faults = []
        if pose.lat_deg is None or pose.lon_deg is None:
            return pose
        position = (pose.lat_deg, pose.lon_deg)
        distance_m = self._update_home(pose, position)
        altitude = self._get_altitude(pose)
        pose = replace(
            pose,
            home=self._home,
            altitude_m=round(altitude[0], 2) if altitude else None,
            max_slope_deg=pose.max_slope_deg if self._max_slope_deg is None else self._max_slope_deg,
        )
        pose = self._apply_terrain(pose, position, altitude) or _apply_flat_ground(pose, distance_m)
        height_m, is_away = (
            pose.height_above_ground_m,
            self._home is None or distance_m > LAUNCH_AREA_RADIUS_M,
        )
        if height_m is not None and height_m < (MIN_HEIGHT_M if is_away else -MAX_BAROMETER_DRIFT_M):
            if pose.height_source == "takeoff":
                self.faults.append(BELOW_TAKEOFF_FAULT)
            elif pose.height_source != "rangefinder":
                self.faults.append(BELOW_TERRAIN_FAULT)
        return pose

    def _update_home(self, pose: Pose, position: LatLon) -> float:
        """Track the take-off point, and return the distance to it in metres, or an allowance if unknown."""
        if pose.home and pose.home != self._home:
            self._set_home(pose.home, is_reported=True)
        if self._first_position is None and pose.height_m is not None:
            self._first_position = position
            if not (self._home or self._is_resumed) and abs(pose.height_m) <= MAX_TAKEOFF_HEIGHT_M:
                self._set_home(position, is_reported=False)
        distance_m = abs(compute_offset_m(self._home or self._first_position or position, position))
        return distance_m if self._home else distance_m + UNKNOWN_TAKEOFF_DISTANCE_M

    def _set_home(self, home: LatLon, *, is_reported: bool) -> None:
        """Take the take-off elevation from the model at `home`. A stated one overrides an inferred `home`."""
        self._home, self._takeoff_fault, stated_m = home, "", self._stated_elevation_m
        self._takeoff = None if stated_m is None else (stated_m, 0.0)
        if (
            self._terrain is None
            or (sample := _find_elevation(self._terrain, home, POSITION_ERROR_M)) is None
        ):
            return
        model_m, error_m = sample
        if is_reported or stated_m is None:
            self._takeoff = (model_m, error_m)
        if self._takeoff and stated_m is not None and abs(stated_m - model_m) > 3 * error_m:
            self._takeoff = (self._takeoff[0], abs(stated_m - model_m))
            self._takeoff_fault = (
                f"--takeoff-elevation-m is {stated_m:.0f} m, but the terrain at take-off is {model_m:.0f} m. "
                f"Positions use {self._takeoff[0]:.0f} m, with wider error radii."
            )

    def _get_altitude(self, pose: Pose) -> tuple[float, float] | None:
        """Return the altitude and its standard deviation in metres, or None if it is unknown."""
        if self._takeoff and pose.height_m is not None:
            return self._takeoff[0] + pose.height_m, self._takeoff[1]
        return None if pose.altitude_m is None else (pose.altitude_m, ALTITUDE_ERROR_M)

    def _apply_terrain(
        self, pose: Pose, position: LatLon, altitude: tuple[float, float] | None
    ) -> Pose | None:
        """Return `pose` with its height above the model, or None if the model does not apply."""
        if self._terrain is None:
            return None
        if (sample := self._terrain.find_sample(position)) is None:
            self.faults.append(VOID_FAULT if self._terrain.contains_position(position) else OUTSIDE_FAULT)
            return None
        ground_m, model_error_m = sample
        altitude = altitude or _compute_laser_altitude(self._terrain, pose, position)
        is_measured = pose.height_source not in ("takeoff", "laser")
        if altitude is None and is_measured and pose.height_above_ground_m is not None:
            altitude = (ground_m + pose.height_above_ground_m, model_error_m)
        if altitude is None:
            self.faults.append(NO_TAKEOFF_FAULT)
            return None
        if self._takeoff_fault:
            self.faults.append(self._takeoff_fault)
        errors = pose.errors or PoseErrors()
        return replace(
            pose,
            altitude_m=round(altitude[0], 2),
            height_above_ground_m=round(altitude[0] - ground_m, 2),
            height_source="terrain_file",
            errors=replace(
                errors, height_m=round(math.hypot(errors.height_m, altitude[1], model_error_m), 1)
            ),
        )


def _find_elevation(
    terrain: ElevationModel, position: LatLon, position_error_m: float
) -> tuple[float, float] | None:
    """Return the elevation at an uncertain `position` and its standard deviation, or None if it has none."""
    if (sample := terrain.find_sample(position)) is None:
        return None
    gradient = abs(terrain.compute_gradients(position, np.zeros(1, np.complex128)).item())
    return sample[0], math.hypot(sample[1], gradient * position_error_m)


def compute_laser_target_m(pose: Pose) -> tuple[complex, float] | None:
    """Return the horizontal offset and the depth of the laser's target, or None unless it is in range."""
    if pose.laser_range_m is None or pose.gimbal is None:
        return None
    pitch_rad = math.radians(pose.gimbal.pitch_deg)
    depth_m, reach_m = -pose.laser_range_m * math.sin(pitch_rad), pose.laser_range_m * math.cos(pitch_rad)
    if depth_m < MIN_HEIGHT_M or not abs(reach_m) <= MAX_COVERAGE_RANGE_RATIO * depth_m:
        return None
    return cmath.rect(reach_m, math.radians(pose.gimbal.yaw_deg)), depth_m


def _compute_laser_altitude(
    terrain: ElevationModel, pose: Pose, position: LatLon
) -> tuple[float, float] | None:
    """Return the altitude that puts the laser's target on `terrain`, and its standard deviation."""
    if (target := compute_laser_target_m(pose)) is None:
        return None
    offset_m, depth_m = target
    position_error_m = math.hypot(POSITION_ERROR_M, YAW_ERROR_RAD * abs(offset_m))
    sample = _find_elevation(terrain, offset_position(position, offset_m), position_error_m)
    return sample and (sample[0] + depth_m, math.hypot(sample[1], LASER_TARGET_ERROR_M))


def _apply_flat_ground(pose: Pose, takeoff_distance_m: float) -> Pose:
    """Return `pose` with flat ground at its laser's target or at take-off, unless its height is measured."""
    if pose.height_source == "terrain_report":
        return replace(pose, ground_error_m=TERRAIN_REPORT_ERROR_M)
    if pose.height_above_ground_m is None and (target := compute_laser_target_m(pose)):
        error_m = LASER_TARGET_ERROR_M + compute_max_gradient(pose.max_slope_deg) * abs(target[0])
        return replace(
            pose,
            height_above_ground_m=round(target[1], 2),
            height_source="laser",
            ground_error_m=round(error_m),
        )
    if pose.height_above_ground_m is not None or pose.height_m is None:
        return pose
    ground_error_m = round(compute_ground_error_m(pose.height_m, takeoff_distance_m, pose.max_slope_deg))
    return replace(
        pose, height_above_ground_m=pose.height_m, height_source="takeoff", ground_error_m=ground_error_m
    )
