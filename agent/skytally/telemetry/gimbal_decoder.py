"""Decodes gimbal messages by what each firmware sends, which often contradicts the message's flags.

| sender | its angles are relative to |
|---|---|
| a MAVLink gimbal | what its flags say |
| ArduPilot, for a servo mount | the airframe, although the flags say the horizon |
| ArduPilot, for a MAVLink gimbal | what the gimbal sent, although the flags say the heading |
| ArduPilot, for any other mount | the heading |
| PX4 to 1.17, for its own outputs | the heading or the airframe, although the flags say north |
"""

import math
from typing import Any, NamedTuple

from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.telemetry.firmware import Firmware
from skytally.telemetry.gimbals import GimbalReport
from skytally.telemetry.quaternion import IDENTITY, Quaternion, compute_yaw_tilt_deg, euler_to_quaternion
from skytally.telemetry.settings import GIMBAL_COMPONENT_IDS, GimbalFrame
from skytally.telemetry.vehicle_state import VehicleState

MAX_REPEAT_DURATION_S = 2.0
MAX_REPEAT_ROTATION_DEG = 10.0
_MAX_GYRO_BIAS_RAD_S = 0.01
_MAX_RELAY_DIFFERENCE_DEG = 15.0

# Values of ArduPilot's MNTn_TYPE.
_SERVO_MOUNT, _STORM32_MOUNT, _MAVLINK_MOUNT = 1, 4, 6
_SENSED_MOUNTS = (6, 8, 10, 11, 12)
"""MAVLink, Siyi, Xacti, Viewpro and Topotek: their angles are measured, so they vary during a manoeuvre."""

_PX4_MAVLINK2_OUTPUT = 2
_PX4_SETPOINT_VERSION = (1, 18)
_PX4_OUTPUT_FRAMES: dict[float | None, tuple[GimbalFrame, ...]] = {
    1: ("airframe",),
    2: ("heading",),
    3: ("airframe",),
}
"""By MNT_DO_STAB. With 0, PX4 does not know whether the mount stabilizes itself."""

_FAILURE_FLAGS = {
    dialect.GIMBAL_DEVICE_ERROR_FLAGS_ENCODER_ERROR: "an encoder error",
    dialect.GIMBAL_DEVICE_ERROR_FLAGS_POWER_ERROR: "a power error",
    dialect.GIMBAL_DEVICE_ERROR_FLAGS_MOTOR_ERROR: "a motor error",
    dialect.GIMBAL_DEVICE_ERROR_FLAGS_SOFTWARE_ERROR: "a software error",
    dialect.GIMBAL_DEVICE_ERROR_FLAGS_COMMS_ERROR: "a communication error",
    dialect.GIMBAL_DEVICE_ERROR_FLAGS_CALIBRATION_RUNNING: "a calibration in progress",
}


class _RepeatedValues(NamedTuple):
    """A run of identical messages from one mount."""

    values: tuple[float, ...]
    start_s: float
    start_attitude: Quaternion | None
    is_frozen: bool = False


class GimbalDecoder:
    """Adds the reports of all gimbals to `vehicle`."""

    def __init__(self, vehicle: VehicleState, firmware: Firmware) -> None:
        self._vehicle, self._firmware = vehicle, firmware
        self._has_device_status = False
        self._latest_rotation_by_id: dict[int, Quaternion] = {}
        self._repeats_by_id: dict[int, _RepeatedValues] = {}

    def register_mount(self, mount_number: int) -> None:
        """Apply ArduPilot's type parameter for `mount_number`, which has just been received."""
        if mount_type := self._firmware.get_mount_type(mount_number):
            self._vehicle.gimbals.register_gimbal(mount_number)
            self._vehicle.gimbals.set_relayed(mount_number, mount_type in (_STORM32_MOUNT, _MAVLINK_MOUNT))

    def handle_mount_status(self, message: Any, now_s: float) -> None:
        """Handle MOUNT_STATUS, the only report of ArduPilot before 4.3."""
        if not self._has_device_status:
            centidegrees = (message.pointing_c, message.pointing_a, message.pointing_b)
            rotation = euler_to_quaternion(*(math.radians(angle / 100) for angle in centidegrees))
            frame: GimbalFrame = "airframe" if self._firmware.get_mount_type(1) == _SERVO_MOUNT else "heading"
            report = GimbalReport(rotation, self._get_configured_frames(0) or (frame,))
            self._vehicle.gimbals.add_report(now_s, 1, report)

    def handle_device_status(self, message: Any, is_from_autopilot: bool, now_s: float) -> None:
        """Handle GIMBAL_DEVICE_ATTITUDE_STATUS from any component of the vehicle."""
        self._has_device_status = True
        gimbal_id = (message.gimbal_device_id or 1) if is_from_autopilot else message.get_srcComponent()
        is_mount = is_from_autopilot and gimbal_id <= len(GIMBAL_COMPONENT_IDS)
        rotation, flags = tuple(message.q), message.flags
        failures = [text for flag, text in _FAILURE_FLAGS.items() if message.failure_flags & flag]
        fault = f"reports {failures[0]}" if failures else ""
        if not 0.9 < math.hypot(*rotation) < 1.1:
            rotation, fault = IDENTITY, fault or "reports no angle"
        else:
            self._latest_rotation_by_id[gimbal_id] = rotation
            if is_mount:
                self._detect_relay(gimbal_id, rotation)
                fault = fault or self._get_mount_fault(message, gimbal_id, now_s)
        frames = self._get_configured_frames(flags) or (
            self._get_mount_frames(gimbal_id, flags) if is_mount else (_get_flagged_frame(flags),)
        )
        self._vehicle.gimbals.add_report(now_s, gimbal_id, GimbalReport(rotation, frames, fault))

    def _get_configured_frames(self, flags: int) -> tuple[GimbalFrame, ...]:
        frame = self._vehicle.camera_settings.gimbal_frame
        if frame == "earth-if-locked":
            return ("earth" if flags & dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK else "heading",)
        return (frame,) if frame else ()

    def _get_mount_frames(self, mount_number: int, flags: int) -> tuple[GimbalFrame, ...]:
        if self._firmware.name == "PX4":
            return self._get_px4_frames(flags)
        if self._firmware.name != "ArduPilot" or _get_flagged_frame(flags) == "earth":
            return (_get_flagged_frame(flags),)
        mount_type = self._firmware.get_mount_type(mount_number)
        is_locked = flags & dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK
        if not mount_type:
            return ("heading", "airframe", "earth") if is_locked else ("heading", "airframe")
        # Before 4.5, ArduPilot sets no yaw flag, so the gimbal may be locked.
        may_be_locked = is_locked or not flags & dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME
        if mount_type == _MAVLINK_MOUNT and may_be_locked:
            return ("heading", "earth")
        return ("airframe",) if mount_type == _SERVO_MOUNT else ("heading",)

    def _get_px4_frames(self, flags: int) -> tuple[GimbalFrame, ...]:
        firmware, flagged_frame = self._firmware, _get_flagged_frame(flags)
        if firmware.parameters.get("MNT_MODE_OUT") == _PX4_MAVLINK2_OUTPUT:
            return (flagged_frame,)
        stabilization = firmware.parameters.get("MNT_DO_STAB")
        output_frames = _PX4_OUTPUT_FRAMES.get(stabilization, ("heading", "airframe"))
        # Only versions that report their outputs set NEUTRAL permanently, together with a lock.
        is_old = flags & dialect.GIMBAL_DEVICE_FLAGS_NEUTRAL or (
            firmware.version and firmware.version < _PX4_SETPOINT_VERSION
        )
        if is_old or stabilization in (0, 3):
            return output_frames
        # Later versions report the setpoint, which a stabilized mount reaches.
        return (flagged_frame,) if firmware.version and stabilization else (*output_frames, flagged_frame)

    def _detect_relay(self, mount_number: int, rotation: Quaternion) -> None:
        """Without a type parameter, recognize a relayed gimbal by its equal angles."""
        original = self._latest_rotation_by_id.get(GIMBAL_COMPONENT_IDS[mount_number - 1])
        if original and not self._firmware.get_mount_type(mount_number):
            is_equal = max(compute_yaw_tilt_deg(original, rotation)) < _MAX_RELAY_DIFFERENCE_DEG
            self._vehicle.gimbals.set_relayed(mount_number, is_equal)

    def _get_mount_fault(self, message: Any, mount_number: int, now_s: float) -> str:
        if self._firmware.name != "ArduPilot":
            return ""
        if not message.gimbal_device_id and self._firmware.get_mount_type(2):
            return "cannot be distinguished from gimbal 2: upgrade ArduPilot to 4.5 or later"
        return "is frozen: it repeats one angle" if self._is_frozen(message, mount_number, now_s) else ""

    def _is_frozen(self, message: Any, mount_number: int, now_s: float) -> bool:
        """Detect a dead gimbal, whose last report ArduPilot repeats without a failure flag.

        An angle cannot stay identical while the gimbal reports a rotation, or the aircraft manoeuvres.
        """
        rates = (message.angular_velocity_x, message.angular_velocity_y, message.angular_velocity_z)
        rates_rad_s = [rate for rate in rates if math.isfinite(rate)]
        values, attitude = (*message.q, *rates_rad_s), self._vehicle.attitude.get_value(now_s)
        repeats = self._repeats_by_id.get(mount_number)
        if repeats is None or repeats.values != values:
            repeats = _RepeatedValues(values, now_s, attitude)
        elif repeats.start_attitude is None:
            repeats = repeats._replace(start_attitude=attitude)
        elif attitude and now_s - repeats.start_s > MAX_REPEAT_DURATION_S:
            is_sensed = self._firmware.get_mount_type(mount_number) in _SENSED_MOUNTS
            rotation_deg = max(compute_yaw_tilt_deg(repeats.start_attitude, attitude))
            is_rotating = math.hypot(*rates_rad_s) > _MAX_GYRO_BIAS_RAD_S
            if is_rotating or (is_sensed and rotation_deg > MAX_REPEAT_ROTATION_DEG):
                repeats = repeats._replace(is_frozen=True)
        self._repeats_by_id[mount_number] = repeats
        return repeats.is_frozen


def _get_flagged_frame(flags: int) -> GimbalFrame:
    is_earth_frame = flags & dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME or (
        flags & dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK
        and not flags & dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME
    )
    return "earth" if is_earth_frame else "heading"
