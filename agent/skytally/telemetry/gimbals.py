"""The direction of the search camera, from the reports of one of the aircraft's gimbals.

Reports of different gimbals are never mixed. A report lists every reference frame that it may be in: a small
disagreement between them becomes an uncertainty, and a large one makes the direction unknown.
"""

import math
from typing import NamedTuple

from skytally.telemetry.quaternion import (
    Quaternion,
    compute_yaw_tilt_deg,
    euler_to_quaternion,
    interpolate_quaternions,
    multiply_quaternions,
    quaternion_to_attitude,
)
from skytally.telemetry.settings import GIMBAL_COMPONENT_IDS, GimbalFrame
from skytally.telemetry.time_series import MAX_ATTITUDE_AGE_S, TimeSeries

MAX_DISAGREEMENT_DEG = 20.0
ERROR_PER_DISAGREEMENT = 0.7
"""The standard deviation, as a fraction of a disagreement, whose 90% radius contains both alternatives."""
_GIMBAL_LOCK_MARGIN_DEG = 0.5


class GimbalReport(NamedTuple):
    rotation: Quaternion
    frames: tuple[GimbalFrame, ...]
    """The reference frames that `rotation` may be in, the most probable first."""
    fault: str = ""
    """Why `rotation` is invalid, as a predicate of "gimbal 1"."""

    def interpolate_rotation(self, end: "GimbalReport", fraction: float) -> "GimbalReport":
        if self.fault or end.fault or self.frames != end.frames:
            return self
        return GimbalReport(interpolate_quaternions(self.rotation, end.rotation, fraction), self.frames)


class CameraDirection(NamedTuple):
    """A rotation in the earth frame, with the frames that it was derived from and its standard deviations."""

    rotation: Quaternion
    frames: tuple[GimbalFrame, ...]
    yaw_error_deg: float = 0.0
    tilt_error_deg: float = 0.0
    gimbal_id: int | None = None


class GimbalSet:
    """The aircraft's gimbals, by mount number or component ID. `selected_id` is `--gimbal-id`."""

    def __init__(self, selected_id: int | None) -> None:
        self._selected_id = selected_id
        self._reports_by_id: dict[int, TimeSeries[GimbalReport]] = {}
        self._relayed_mounts: set[int] = set()

    def register_gimbal(self, gimbal_id: int) -> None:
        """Count `gimbal_id` even if it never reports, so that another gimbal is not mistaken for it."""
        if gimbal_id not in self._reports_by_id:
            self._reports_by_id[gimbal_id] = TimeSeries(MAX_ATTITUDE_AGE_S, GimbalReport.interpolate_rotation)

    def add_report(self, time_s: float, gimbal_id: int, report: GimbalReport) -> None:
        self.register_gimbal(gimbal_id)
        self._reports_by_id[gimbal_id].add_sample(time_s, report)

    def set_relayed(self, mount_number: int, is_relayed: bool) -> None:
        """State whether the autopilot's `mount_number` only repeats a MAVLink gimbal's own reports."""
        (self._relayed_mounts.add if is_relayed else self._relayed_mounts.discard)(mount_number)

    def list_ids(self) -> list[int]:
        """Return one ID for each physical gimbal."""
        return sorted({self._resolve_id(gimbal_id) for gimbal_id in self._reports_by_id})

    def get_direction(self, time_s: float, aircraft: Quaternion | None) -> CameraDirection | str:
        """Return the selected gimbal's direction at `time_s`, or the reason why it is unknown."""
        gimbal_ids = self.list_ids()
        if not gimbal_ids:
            return "no gimbal reports"
        gimbal_id = self._resolve_id(self._selected_id or gimbal_ids[0])
        if gimbal_id not in gimbal_ids or (self._selected_id is None and len(gimbal_ids) > 1):
            choices = " or ".join(map(str, gimbal_ids))
            return f"the search camera's gimbal is not identified: set --gimbal-id to {choices}"
        report = self._reports_by_id[gimbal_id].get_value(time_s)
        if report is None or report.fault:
            return f"gimbal {gimbal_id} {report.fault if report else 'does not report'}"
        if report.frames == ("earth",):
            return CameraDirection(report.rotation, report.frames, gimbal_id=gimbal_id)
        if aircraft is None:
            return "the autopilot reports no attitude"
        estimates = [_convert_to_earth_frame(report.rotation, frame, aircraft) for frame in report.frames]
        rotation = estimates[0]
        disagreements_deg = [compute_yaw_tilt_deg(rotation, other) for other in estimates]
        yaw_deg, tilt_deg = map(max, zip(*disagreements_deg, strict=True))
        if max(yaw_deg, tilt_deg) > MAX_DISAGREEMENT_DEG:
            return f"the reference frame of gimbal {gimbal_id} is ambiguous: set --gimbal-frame"
        if report.frames[0] == "airframe":
            tilt_deg = math.hypot(tilt_deg, _compute_axis_order_error_deg(report.rotation, aircraft))
        errors_deg = (yaw_deg * ERROR_PER_DISAGREEMENT, tilt_deg * ERROR_PER_DISAGREEMENT)
        return CameraDirection(rotation, report.frames, *errors_deg, gimbal_id)

    def _resolve_id(self, gimbal_id: int) -> int:
        """Prefer a MAVLink gimbal's own reports: the autopilot's copy loses their frame and failure flags."""
        if gimbal_id in self._relayed_mounts and GIMBAL_COMPONENT_IDS[gimbal_id - 1] in self._reports_by_id:
            return GIMBAL_COMPONENT_IDS[gimbal_id - 1]
        return gimbal_id


def _convert_to_earth_frame(rotation: Quaternion, frame: GimbalFrame, aircraft: Quaternion) -> Quaternion:
    if frame == "earth":
        return rotation
    if frame == "heading":
        heading_rad = math.radians(quaternion_to_attitude(aircraft).yaw_deg)
        return multiply_quaternions(euler_to_quaternion(heading_rad, 0, 0), rotation)
    # The pitch servo is innermost on a usual mount, and the firmware's stabilization assumes so too.
    yaw_rad, pitch_rad, roll_rad = map(math.radians, _get_servo_angles_deg(rotation))
    outer_axes = multiply_quaternions(aircraft, euler_to_quaternion(yaw_rad, 0, roll_rad))
    return multiply_quaternions(outer_axes, euler_to_quaternion(0, pitch_rad, 0))


def _get_servo_angles_deg(rotation: Quaternion) -> tuple[float, float, float]:
    """Return the yaw, pitch and roll that the firmware encoded as `rotation`. The pitch may exceed 90°."""
    angles = quaternion_to_attitude(rotation)
    if abs(angles.roll_deg) <= 90:
        return angles.yaw_deg, angles.pitch_deg, angles.roll_deg
    return angles.yaw_deg + 180, -180 - angles.pitch_deg, math.remainder(angles.roll_deg + 180, 360)


def _compute_axis_order_error_deg(rotation: Quaternion, aircraft: Quaternion) -> float:
    """Return how far the camera is from its estimate if the roll servo, not the pitch servo, is innermost."""
    _, pitch_deg, roll_deg = _get_servo_angles_deg(rotation)
    if abs(pitch_deg + 90) < _GIMBAL_LOCK_MARGIN_DEG:  # gimbal lock hides the roll servo's angle
        roll_deg = quaternion_to_attitude(aircraft).roll_deg
    return abs(roll_deg * math.sin(math.radians(pitch_deg)))
