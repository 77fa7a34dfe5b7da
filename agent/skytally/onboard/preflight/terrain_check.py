"""The preflight check of `--terrain`: whether it is readable, and has the ground around the aircraft."""

import time

import numpy as np

from skytally.common.errors import InputError
from skytally.geo.heights import HeightResolver
from skytally.onboard.preflight.result import PreflightResult, report_error
from skytally.onboard.settings import RunSettings
from skytally.schema.pose import Pose
from skytally.telemetry.client import AutopilotClient
from skytally.terrain.loader import open_terrain

CHECKED_RADIUS_M = 1000.0
_CHECKED_STEP_M = 10.0


def check_terrain(settings: RunSettings, autopilot: AutopilotClient | None) -> PreflightResult:
    """Check `settings.terrain` at the position that `autopilot` reports now."""
    return check_terrain_at_pose(settings, autopilot.get_pose(time.monotonic()) if autopilot else Pose())


def check_terrain_at_pose(settings: RunSettings, pose: Pose) -> PreflightResult:
    """Check that `settings.terrain` has elevations at `pose`, and within `CHECKED_RADIUS_M` of it."""
    if settings.terrain is None:
        finding = "none: the ground is assumed flat, and error radii allow for slopes"
        return PreflightResult("terrain", "caution", finding, "Give --terrain.")
    remedy = "Set --terrain to an elevation model of the whole search area."
    try:
        terrain = open_terrain(settings.terrain)
    except InputError as error:
        return report_error("terrain", error, remedy)
    if pose.lat_deg is None or pose.lon_deg is None:
        finding = f"{settings.terrain} is readable, but there is no position to check it at"
        return PreflightResult("terrain", "caution", finding)
    position = (pose.lat_deg, pose.lon_deg)
    if not terrain.contains_position(position):
        finding = f"{settings.terrain} does not include {position[0]:.5f}, {position[1]:.5f}"
        return PreflightResult("terrain", "no-go", finding, remedy)
    if (sample := terrain.find_sample(position)) is None:
        finding = f"{settings.terrain} has a void at {position[0]:.5f}, {position[1]:.5f}"
        if settings.takeoff_elevation_m is None:
            return PreflightResult(
                "terrain", "no-go", finding, "Give --takeoff-elevation-m, or another model."
            )
        return PreflightResult("terrain", "caution", finding, remedy)
    finding = f"the ground here is at {sample[0]:.0f} m"
    heights = HeightResolver(terrain, settings.takeoff_elevation_m)
    heights.complete_pose(pose)
    if heights.faults:
        return PreflightResult("terrain", "caution", " ".join([f"{finding}.", *heights.faults]))
    steps_m = np.arange(-CHECKED_RADIUS_M, CHECKED_RADIUS_M + 1, _CHECKED_STEP_M)
    offsets_m = np.add.outer(steps_m, 1j * steps_m)
    elevations_m = terrain.get_offset_elevations_m(position, offsets_m[abs(offsets_m) <= CHECKED_RADIUS_M])
    finding += f", and {np.nanmin(elevations_m):.0f} to {np.nanmax(elevations_m):.0f} m within 1 km"
    if unknown_fraction := np.isnan(elevations_m).mean():
        finding += f"; {max(unknown_fraction, 0.01):.0%} of that area is void or outside the file"
        return PreflightResult("terrain", "caution", finding, remedy)
    return PreflightResult("terrain", "go", finding)
