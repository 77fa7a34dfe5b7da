"""A model of how ArduPilot and PX4 use a MAVLink port, without I/O. pymavlink signs and verifies for it."""

import hashlib
import math
import struct

from pymavlink.dialects.v20 import ardupilotmega as dialect
from pymavlink.quaternion import QuaternionBase

from skytally.telemetry.mavlink import MavlinkSession
from skytally.telemetry.settings import CameraSettings
from skytally.telemetry.vehicle_state import VehicleState
from support.fake_autopilot import HOME

ARDUPILOT, PX4 = dialect.MAV_AUTOPILOT_ARDUPILOTMEGA, dialect.MAV_AUTOPILOT_PX4
LOCKS = dialect.GIMBAL_DEVICE_FLAGS_ROLL_LOCK | dialect.GIMBAL_DEVICE_FLAGS_PITCH_LOCK
HOME_E7 = (round(HOME[0] * 1e7), round(HOME[1] * 1e7))
MESSAGES = dialect.MAVLink(None)
"""Its `*_encode` methods create unpacked messages."""


def build_quaternion(yaw_deg, pitch_deg, roll_deg):
    return list(QuaternionBase([math.radians(angle) for angle in (roll_deg, pitch_deg, yaw_deg)]).q)


def encode_gimbal_status(angles_deg, flags, device_id=1, failure_flags=0, rate_rad_s=math.nan):
    rotation, rates = build_quaternion(*angles_deg), [rate_rad_s] * 3
    return MESSAGES.gimbal_device_attitude_status_encode(
        0, 0, 0, flags, rotation, *rates, failure_flags, math.nan, math.nan, device_id
    )


class FakeFirmware:
    """An autopilot 100 m above HOME. It also sends `extra_messages`, and answers the agent's queries."""

    def __init__(
        self,
        autopilot_type=ARDUPILOT,
        parameters=None,
        version=None,
        vehicle_type=dialect.MAV_TYPE_QUADROTOR,
        passphrase=None,
        waits_for_heartbeat=False,
    ):
        self._identity, self._parameters, self._version = (vehicle_type, autopilot_type), parameters, version
        self._is_px4 = self._uses_mavlink1 = autopilot_type == PX4
        self._is_waiting = waits_for_heartbeat
        self.attitude_deg, self.height_m, self.extra_messages, self.accepted_messages = (0, 0, 0), 100, [], []
        self.codec = dialect.MAVLink(None, 1, 1)
        self.codec.robust_parsing = True
        if passphrase:
            signing = self.codec.signing
            signing.secret_key, signing.sign_outgoing = hashlib.sha256(passphrase.encode()).digest(), True
            signing.timestamp = 10**14  # the year 2046, so no clock of the test machine matches

    def exchange_bytes(self, data):
        """Receive `data`, and return the responses and one round of telemetry."""
        messages = []
        for request in self.codec.parse_buffer(data) or ():
            if request.get_type() != "BAD_DATA":
                self.accepted_messages.append(request)
                self._is_waiting &= request.get_type() != "HEARTBEAT"
                self._uses_mavlink1 &= request.get_msgbuf()[0] == dialect.PROTOCOL_MARKER_V1
                messages += self._respond_to_request(request)
        messages += [
            MESSAGES.heartbeat_encode(*self._identity, 0, 0, 0),
            MESSAGES.global_position_int_encode(0, *HOME_E7, 1_500_000, self.height_m * 1000, 0, 0, 0, 0),
            MESSAGES.attitude_encode(0, *map(math.radians, reversed(self.attitude_deg)), 0, 0, 0),
            *self.extra_messages,
        ]
        return b"".join(
            message.pack(self.codec, force_mavlink1=self._uses_mavlink1)
            for message in messages
            if not self._is_waiting and not (self._uses_mavlink1 and message.get_msgId() > 255)
        )

    def _respond_to_request(self, request):
        if request.get_type() == "PARAM_REQUEST_READ" and request.param_id in (self._parameters or {}):
            value, value_type = self._parameters[request.param_id], dialect.MAV_PARAM_TYPE_REAL32
            if isinstance(value, int):
                value_type = dialect.MAV_PARAM_TYPE_INT32
                value = struct.unpack("<f", struct.pack("<i", value))[0] if self._is_px4 else value
            yield MESSAGES.param_value_encode(request.param_id.encode(), value, value_type, 1, 65535)
        elif request.get_type() == "COMMAND_LONG" and request.param1 == 148 and self._version:
            version = self._version[0] << 24 | self._version[1] << 16
            yield MESSAGES.autopilot_version_encode(0, version, 0, 0, 0, *[[0] * 8] * 3, 0, 0, 0)


class SimulatedLink:
    """Connects `firmware` to a session at 10 Hz of simulated time. `settings` are `CameraSettings`."""

    def __init__(self, firmware, fixed_camera=False, signing_key=None, **settings):
        self.firmware, self.now_s = firmware, 0.0
        self.vehicle = VehicleState(fixed_camera, CameraSettings(**settings))
        self.session = MavlinkSession(self.vehicle, signing_key)

    def advance_time(self, duration_s=0.5, messages_by_component=None):
        """Exchange messages for `duration_s`, also from other components, and return the last pose."""
        session = self.session
        for _ in range(round(duration_s * 10)):
            now_s = self.now_s = self.now_s + 0.1
            output = session.poll_heartbeat(now_s) + session.poll_stream_requests(now_s)
            data = self.firmware.exchange_bytes(output + session.poll_queries(now_s))
            for component_id, message in (messages_by_component or {}).items():
                data += message.pack(dialect.MAVLink(None, 1, component_id))
            session.feed_bytes(data, now_s)
        return self.vehicle.get_pose(self.now_s)

    def get_camera_fault(self):
        return self.vehicle.get_camera_fault(self.now_s)
