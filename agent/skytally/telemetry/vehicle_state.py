"""The vehicle's recent telemetry, and its pose at any recent time. The caller supplies the time.

- Values are interpolated between samples. For a limited time after the last sample, the position is
  extrapolated and the attitude is held.
- Stale data is reported as unknown: a fix that is 10 s old would misplace a find by about 100 m.
"""

import math
from typing import Literal, NamedTuple

from skytally.geo.coordinates import LatLon, compute_offset_m, offset_position
from skytally.schema.pose import HeightSource, Pose, PoseErrors
from skytally.telemetry.gimbals import CameraDirection, GimbalSet
from skytally.telemetry.quaternion import (
    IDENTITY,
    Quaternion,
    compute_yaw_tilt_deg,
    interpolate_quaternions,
    quaternion_to_attitude,
)
from skytally.telemetry.settings import CameraSettings
from skytally.telemetry.time_series import MAX_ATTITUDE_AGE_S, TimeSeries
from skytally.telemetry.zoom import ZoomTracker

LINK_TIMEOUT_S = 3.0
MAX_FIX_AGE_S = 2.0
MAX_RANGE_AGE_S = 1.0
MAX_RANGEFINDER_TILT_DEG = 30.0
MAX_TERRAIN_REPORT_AGE_S = 3.0
MAX_TERRAIN_REPORT_OFFSET_M = 50.0
"""A report from further away answers a ground station's query about another position."""
_MAX_TAKEOFF_HEIGHT_M = 5.0
_RATE_WINDOW_S = 0.3

TelemetryStatus = Literal["silent", "no fix", "fix"]


class GpsFix(NamedTuple):
    """A measured position. Where known: the height above take-off, the velocity and the altitude."""

    lat_deg: float
    lon_deg: float
    height_m: float | None = None
    velocity_m_s: complex = 0j
    """North + j × east."""
    climb_rate_m_s: float = 0.0
    altitude_m: float | None = None

    def extrapolate_position(self, elapsed_s: float) -> "GpsFix":
        return self._translate_position(self.velocity_m_s * elapsed_s, self.climb_rate_m_s * elapsed_s)

    def interpolate_position(self, end: "GpsFix", fraction: float) -> "GpsFix":
        climb_m = 0.0 if self.height_m is None or end.height_m is None else end.height_m - self.height_m
        return self._translate_position(compute_offset_m(self[:2], end[:2]) * fraction, climb_m * fraction)

    def _translate_position(self, offset_m: complex, climb_m: float) -> "GpsFix":
        height_m, altitude_m = (None if m is None else m + climb_m for m in (self.height_m, self.altitude_m))
        position = offset_position(self[:2], offset_m)
        return GpsFix(*position, height_m, self.velocity_m_s, self.climb_rate_m_s, altitude_m)


class VehicleState:
    """The state that the protocol parsers update. All times are on one monotonic clock.

    With `fixed_camera`, gimbals are ignored. Without it, the camera's direction is unknown until one reports.
    """

    def __init__(self, fixed_camera: bool = False, camera_settings: CameraSettings | None = None) -> None:
        self.fixed_camera = fixed_camera
        self.camera_settings = camera_settings or CameraSettings()
        self.last_received_s = -math.inf
        self.armed: bool | None = None
        self.arm_count = 0
        self.home: LatLon | None = None
        """The home position that the autopilot reports."""
        self.fixes = TimeSeries[GpsFix](
            MAX_FIX_AGE_S, GpsFix.interpolate_position, GpsFix.extrapolate_position
        )
        self.attitude = TimeSeries[Quaternion](MAX_ATTITUDE_AGE_S, interpolate_quaternions)
        self.pitch_error_deg = 0.0
        """The standard deviation of an unknown pitch trim in `attitude`."""
        self.gimbals = GimbalSet(self.camera_settings.gimbal_id)
        self.zoom = ZoomTracker(self.camera_settings)
        # The ground's height above take-off is stored, because it does not change when the aircraft climbs.
        self._ground_heights_m: dict[HeightSource, TimeSeries[float]] = {
            "rangefinder": TimeSeries(MAX_RANGE_AGE_S, _interpolate_linearly),
            "terrain_report": TimeSeries(MAX_TERRAIN_REPORT_AGE_S, _interpolate_linearly),
        }
        self._last_disarmed_position: LatLon | None = None
        self._last_invalid_fix_s = -math.inf
        self._utc_offset_s: float | None = None

    def set_armed(self, armed: bool) -> None:
        """Update the arming state. A vehicle that is armed in its first heartbeat counts as armed once."""
        if armed and not self.armed:
            self.arm_count += 1
        self.armed = armed

    def add_fix(self, time_s: float, fix: GpsFix | None) -> None:
        """Record `fix`. None, an out-of-range position and (0, 0), the autopilots' default, mean no fix."""
        if not (fix and is_valid_position(fix[:2])):
            self._last_invalid_fix_s = time_s
            return
        self.fixes.add_sample(time_s, fix)
        if self.armed is False and abs(fix.height_m or 0) < _MAX_TAKEOFF_HEIGHT_M:
            self._last_disarmed_position = fix[:2]

    def add_range(self, time_s: float, range_m: float) -> None:
        """Record a valid `range_m` along the airframe's down axis, unless the airframe is tilted too far."""
        if rotation := self.attitude.get_value(time_s):
            tilt_deg = compute_yaw_tilt_deg(IDENTITY, rotation)[1]
            if tilt_deg <= MAX_RANGEFINDER_TILT_DEG:
                self._add_height(time_s, "rangefinder", range_m * math.cos(math.radians(tilt_deg)))

    def add_terrain_report(self, time_s: float, position: LatLon, height_m: float) -> None:
        """Record the aircraft's `height_m` above the terrain at `position`, if the aircraft is there."""
        fix = self._get_fix(time_s)
        if fix and abs(compute_offset_m(fix[:2], position)) <= MAX_TERRAIN_REPORT_OFFSET_M:
            self._add_height(time_s, "terrain_report", height_m)

    def set_utc(self, time_s: float, utc_s: float) -> None:
        """Record the UTC time, only with a fix: without one, autopilots send zero or an unverified time."""
        if utc_s and self._get_fix(time_s):
            self._utc_offset_s = utc_s - time_s

    def get_utc_s(self, time_s: float) -> float | None:
        """Convert the monotonic `time_s` to Unix time, or return None if no GPS time was received."""
        return None if self._utc_offset_s is None else time_s + self._utc_offset_s

    def get_status(self, now_s: float) -> TelemetryStatus:
        if now_s - self.last_received_s > LINK_TIMEOUT_S:
            return "silent"
        return "fix" if self._get_fix(now_s) else "no fix"

    def get_pose(self, time_s: float) -> Pose:
        """Return the pose at `time_s`. Fields that are unknown or stale are None."""
        fix, rotation = self._get_fix(time_s), self.attitude.get_value(time_s)
        direction, hfov_deg = self.get_camera_direction(time_s), self._get_hfov_deg(time_s)
        if isinstance(direction, str) or isinstance(hfov_deg, str):
            direction, hfov_deg = "unknown", None
        known_direction = None if isinstance(direction, str) else direction
        gimbal = None if self.fixed_camera else known_direction
        height_above_ground_m, height_source = self._get_height_above_ground(time_s, fix)
        return Pose(
            lat_deg=fix.lat_deg if fix else None,
            lon_deg=fix.lon_deg if fix else None,
            height_m=round(fix.height_m, 2) if fix and fix.height_m is not None else None,
            aircraft=quaternion_to_attitude(rotation) if rotation else None,
            gimbal=quaternion_to_attitude(gimbal.rotation) if gimbal else None,
            gimbal_silent=known_direction is None,
            no_position="" if fix else self._describe_missing_fix(time_s),
            altitude_m=round(fix.altitude_m, 2) if fix and fix.altitude_m is not None else None,
            height_above_ground_m=height_above_ground_m,
            height_source=height_source,
            home=self.home or self._last_disarmed_position,
            hfov_deg=hfov_deg,
            errors=self._compute_errors(time_s, fix, known_direction) if fix else None,
        )

    def get_camera_direction(self, time_s: float) -> CameraDirection | str:
        """Return the direction of the gimbal, or the airframe's for a fixed camera, or why it is unknown."""
        aircraft = self.attitude.get_value(time_s)
        if not self.fixed_camera:
            return self.gimbals.get_direction(time_s, aircraft)
        return CameraDirection(aircraft, ("airframe",)) if aircraft else "the autopilot reports no attitude"

    def get_camera_fault(self, time_s: float) -> str:
        """Return why the reports of a gimbal or of a zoom camera are unusable at `time_s`, or ""."""
        has_gimbal = not self.fixed_camera and self.gimbals.list_ids()
        results = (self.get_camera_direction(time_s) if has_gimbal else None, self._get_hfov_deg(time_s))
        return next((result for result in results if isinstance(result, str)), "")

    def _get_hfov_deg(self, time_s: float) -> float | str | None:
        if self.fixed_camera and self.camera_settings.hfov_deg is None:
            return None  # without --hfov-deg the log has no camera model, and so no mount pitch
        gimbal_count = len(self.gimbals.list_ids())
        if self.fixed_camera and gimbal_count and self.camera_settings.camera_id is None:
            return None  # the camera that reports is the pilot's, on the gimbal
        return self.zoom.get_hfov_deg(time_s, has_other_payload=gimbal_count > 1)

    def _get_fix(self, time_s: float) -> GpsFix | None:
        is_fix_lost = self.fixes.latest_time_s <= self._last_invalid_fix_s <= time_s
        return None if is_fix_lost else self.fixes.get_value(time_s)

    def _add_height(self, time_s: float, source: HeightSource, height_above_ground_m: float) -> None:
        fix = self._get_fix(time_s)
        if fix and fix.height_m is not None and math.isfinite(height_above_ground_m):
            self._ground_heights_m[source].add_sample(time_s, fix.height_m - height_above_ground_m)

    def _get_height_above_ground(
        self, time_s: float, fix: GpsFix | None
    ) -> tuple[float | None, HeightSource | None]:
        if fix and fix.height_m is not None:
            for source, series in self._ground_heights_m.items():
                if (ground_height_m := series.get_value(time_s)) is not None:
                    return round(fix.height_m - ground_height_m, 2), source
        return None, None

    def _compute_errors(
        self, time_s: float, fix: GpsFix, direction: CameraDirection | None
    ) -> PoseErrors | None:
        """Combine the camera's motion during `latency_error_s` with the uncertainty of `direction`."""
        latency_s, yaw_deg, tilt_deg = self.camera_settings.latency_error_s, 0.0, 0.0
        if direction:
            if not isinstance(earlier := self.get_camera_direction(time_s - _RATE_WINDOW_S), str):
                angles_deg = compute_yaw_tilt_deg(earlier.rotation, direction.rotation)
                yaw_deg, tilt_deg = (angle_deg * latency_s / _RATE_WINDOW_S for angle_deg in angles_deg)
            trim_error_deg = self.pitch_error_deg if "airframe" in direction.frames else 0.0
            yaw_deg = math.hypot(yaw_deg, direction.yaw_error_deg)
            tilt_deg = math.hypot(tilt_deg, direction.tilt_error_deg, trim_error_deg)
        values = (abs(fix.velocity_m_s) * latency_s, abs(fix.climb_rate_m_s) * latency_s, yaw_deg, tilt_deg)
        errors = PoseErrors(*(round(value, 2) for value in values))
        return None if errors == PoseErrors() else errors

    def _describe_missing_fix(self, time_s: float) -> str:
        """Return the value of `Pose.no_position`, which is stored in the flight log and shown to the crew."""
        age_s = time_s - self.fixes.latest_time_s
        if self.last_received_s == -math.inf:
            return "the autopilot has not been heard"
        if self._last_invalid_fix_s >= self.fixes.latest_time_s or age_s <= MAX_FIX_AGE_S:
            return "no GPS fix"
        return f"the last fix is {age_s:.0f} s old"


def is_valid_position(position: LatLon) -> bool:
    """Return whether `position` is in range and is not (0, 0), which autopilots send before a fix."""
    return any(position) and abs(position[0]) < 90 and abs(position[1]) <= 180


def _interpolate_linearly(start: float, end: float, fraction: float) -> float:
    return start + (end - start) * fraction
