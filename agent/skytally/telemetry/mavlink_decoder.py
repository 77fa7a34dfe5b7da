"""Updates the vehicle's state from the MAVLink messages of one system. No I/O and no clock."""

import logging
import math
import struct
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.telemetry.firmware import MOUNT_TYPE_PARAMETERS, Firmware
from skytally.telemetry.gimbal_decoder import GimbalDecoder
from skytally.telemetry.quaternion import euler_to_quaternion
from skytally.telemetry.vehicle_state import GpsFix, VehicleState, is_valid_position

logger = logging.getLogger(__name__)

_PLANE_TYPES = (dialect.MAV_TYPE_FIXED_WING, *range(19, 26))  # the range has the VTOL types
_MAX_QUATERNION_AGE_S = 0.5
_INVALID_SIGNAL_QUALITY = 1


class MessageDecoder:
    """Decodes for `vehicle` the system whose autopilot sent `heartbeat`."""

    def __init__(self, vehicle: VehicleState, heartbeat: Any) -> None:
        self.firmware = firmware = Firmware()
        if heartbeat.autopilot == dialect.MAV_AUTOPILOT_ARDUPILOTMEGA:
            firmware.name, firmware.is_ardupilot_plane = "ArduPilot", heartbeat.type in _PLANE_TYPES
        elif heartbeat.autopilot == dialect.MAV_AUTOPILOT_PX4:
            firmware.name = "PX4"
        self._vehicle = vehicle
        self._gimbal_decoder = GimbalDecoder(vehicle, firmware)
        self._fix_type_by_receiver: dict[str, int] = {}
        self._first_hfov_deg_by_camera: dict[int, float] = {}
        self._quaternion_received_s = -math.inf

    def handle_message(self, message: Any, is_from_autopilot: bool, now_s: float) -> None:
        """Apply `message`, which the autopilot or another component of its system sent at `now_s`."""
        match message.get_type():
            case "GIMBAL_DEVICE_ATTITUDE_STATUS":
                self._gimbal_decoder.handle_device_status(message, is_from_autopilot, now_s)
            case "CAMERA_FOV_STATUS" | "CAMERA_SETTINGS":
                self._handle_zoom(message, is_from_autopilot, now_s)
            case "DISTANCE_SENSOR":
                if _is_valid_downward_range(message):
                    self._vehicle.add_range(now_s, message.current_distance / 100)
            case _ if is_from_autopilot:
                self._handle_autopilot_message(message, now_s)

    def _handle_autopilot_message(self, message: Any, now_s: float) -> None:
        vehicle = self._vehicle
        match message.get_type():
            case "HEARTBEAT":
                self.firmware.uses_mavlink1 = message.get_msgbuf()[0] == dialect.PROTOCOL_MARKER_V1
                armed = bool(message.base_mode & dialect.MAV_MODE_FLAG_SAFETY_ARMED)
                if armed != vehicle.armed:
                    logger.info("The vehicle is %s", "armed" if armed else "disarmed")
                vehicle.set_armed(armed)
            case "GPS_RAW_INT" | "GPS2_RAW":
                self._fix_type_by_receiver[message.get_type()] = message.fix_type
            case "GLOBAL_POSITION_INT":
                vehicle.add_fix(now_s, self._decode_fix(message))
            case "SYSTEM_TIME":
                vehicle.set_utc(now_s, message.time_unix_usec / 1e6)
            case "ATTITUDE" | "ATTITUDE_QUATERNION":
                self._handle_attitude(message, now_s)
            case "MOUNT_STATUS":
                self._gimbal_decoder.handle_mount_status(message, now_s)
            case "HOME_POSITION":
                if is_valid_position(home := (message.latitude / 1e7, message.longitude / 1e7)):
                    vehicle.home = home
            case "TERRAIN_REPORT" if message.spacing:  # 0 means no data, or an extrapolated height
                position = (message.lat / 1e7, message.lon / 1e7)
                vehicle.add_terrain_report(now_s, position, message.current_height)
            case "PARAM_VALUE":
                self._handle_parameter(message)
            case "AUTOPILOT_VERSION" if message.flight_sw_version:
                self.firmware.version = divmod(message.flight_sw_version >> 16, 256)

    def _decode_fix(self, message: Any) -> GpsFix | None:
        """Convert GLOBAL_POSITION_INT to degrees, metres and metres per second."""
        fix_type = max(self._fix_type_by_receiver.values(), default=dialect.GPS_FIX_TYPE_3D_FIX)
        if fix_type < dialect.GPS_FIX_TYPE_2D_FIX:  # the autopilot still sends a drifting inertial estimate
            return None
        has_altitude = message.alt and fix_type >= dialect.GPS_FIX_TYPE_3D_FIX
        return GpsFix(
            lat_deg=message.lat / 1e7,
            lon_deg=message.lon / 1e7,
            height_m=message.relative_alt / 1000,
            velocity_m_s=complex(message.vx, message.vy) / 100,
            climb_rate_m_s=-message.vz / 100,
            altitude_m=message.alt / 1000 if has_altitude else None,
        )

    def _handle_attitude(self, message: Any, now_s: float) -> None:
        """Prefer ArduPilot Plane's quaternion: its ATTITUDE is adjusted for the pilot's display."""
        vehicle = self._vehicle
        if message.get_type() == "ATTITUDE_QUATERNION":
            rotation = (message.q1, message.q2, message.q3, message.q4)
            if self.firmware.is_ardupilot_plane and 0.9 < math.hypot(*rotation) < 1.1:
                self._quaternion_received_s, vehicle.pitch_error_deg = now_s, 0.0
                vehicle.attitude.add_sample(now_s, rotation)
        elif now_s - self._quaternion_received_s > _MAX_QUATERNION_AGE_S:
            trim_deg, vehicle.pitch_error_deg = self.firmware.get_pitch_trim_deg()
            angles_rad = (message.yaw, message.pitch + math.radians(trim_deg), message.roll)
            if math.isfinite(sum(angles_rad)):
                vehicle.attitude.add_sample(now_s, euler_to_quaternion(*angles_rad))

    def _handle_parameter(self, message: Any) -> None:
        firmware, name, value = self.firmware, message.param_id, message.param_value
        if name not in firmware.list_parameter_names() or not math.isfinite(value):
            return
        if firmware.name == "PX4" and message.param_type == dialect.MAV_PARAM_TYPE_INT32:
            (value,) = struct.unpack("<i", struct.pack("<f", value))  # PX4 copies the bytes; ArduPilot casts
        if firmware.parameters.get(name) != value:
            logger.info("The autopilot's parameter %s is %g", name, value)
        firmware.parameters[name] = value
        for mount_number, parameter_name in MOUNT_TYPE_PARAMETERS.items():
            if name == parameter_name:
                self._gimbal_decoder.register_mount(mount_number)

    def _handle_zoom(self, message: Any, is_from_autopilot: bool, now_s: float) -> None:
        zoom = self._vehicle.zoom
        camera_id = (message.camera_device_id or 1) if is_from_autopilot else message.get_srcComponent()
        if message.get_type() == "CAMERA_SETTINGS":
            zoom.add_zoom(now_s, camera_id, message.zoomLevel)
            return
        is_measured = True
        if is_from_autopilot and self.firmware.name == "ArduPilot":  # it sends CAMn_HFOV at any zoom
            first_deg = self._first_hfov_deg_by_camera.setdefault(camera_id, message.hfov)
            constants_deg = [value for name, value in self.firmware.parameters.items() if "HFOV" in name]
            if not constants_deg and zoom.is_zoomed(now_s, camera_id):
                constants_deg = [first_deg]
            is_measured = message.hfov not in constants_deg
        zoom.add_hfov(now_s, camera_id, message.hfov, is_measured)


def _is_valid_downward_range(message: Any) -> bool:
    """Return whether DISTANCE_SENSOR measures the ground. Out of range, drivers report a limit or beyond."""
    return bool(
        message.orientation == dialect.MAV_SENSOR_ROTATION_PITCH_270
        and message.min_distance < message.current_distance < message.max_distance
        and message.signal_quality != _INVALID_SIGNAL_QUALITY
    )
