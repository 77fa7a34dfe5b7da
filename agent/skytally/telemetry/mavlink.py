"""The MAVLink 1 and 2 protocol. No I/O and no clock: it consumes and produces bytes.

- Only an autopilot's heartbeat selects the vehicle; ground stations, gimbals and radios also send heartbeats.
- It sends only heartbeats, status text, and requests for messages and parameter values. It never commands the
  vehicle and never sets a parameter.
"""

import logging
import math
from typing import Any

from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.telemetry.firmware import Firmware
from skytally.telemetry.mavlink_decoder import MessageDecoder
from skytally.telemetry.request_schedule import RequestSchedule
from skytally.telemetry.settings import CAMERA_COMPONENT_IDS, NO_CAMERA_ID
from skytally.telemetry.signing import SignatureVerifier
from skytally.telemetry.vehicle_state import LINK_TIMEOUT_S, VehicleState

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_S = 1.0
MAX_STATUS_TEXT_BYTES = 50
MAX_QUERY_ATTEMPTS = 10
RESPONSE_TIMEOUT_S = 10.0
_ZOOM_POLL_INTERVAL_S = 0.5

_REQUIRED_RATES_HZ = {
    dialect.MAVLINK_MSG_ID_GLOBAL_POSITION_INT: 5,
    dialect.MAVLINK_MSG_ID_ATTITUDE: 10,
    dialect.MAVLINK_MSG_ID_GPS_RAW_INT: 1,
    dialect.MAVLINK_MSG_ID_SYSTEM_TIME: 1,
}
_OPTIONAL_RATES_HZ = {
    dialect.MAVLINK_MSG_ID_GIMBAL_DEVICE_ATTITUDE_STATUS: 10,
    dialect.MAVLINK_MSG_ID_DISTANCE_SENSOR: 5,
    dialect.MAVLINK_MSG_ID_HOME_POSITION: 1,
}
_ZOOM_MESSAGE_IDS = (dialect.MAVLINK_MSG_ID_CAMERA_FOV_STATUS, dialect.MAVLINK_MSG_ID_CAMERA_SETTINGS)
_ARDUPILOT_RATES_HZ = {dialect.MAVLINK_MSG_ID_TERRAIN_REPORT: 2, **dict.fromkeys(_ZOOM_MESSAGE_IDS, 2)}
_PLANE_RATES_HZ = {dialect.MAVLINK_MSG_ID_ATTITUDE_QUATERNION: 10}
_USED_MESSAGE_IDS = {
    *_REQUIRED_RATES_HZ,
    *_OPTIONAL_RATES_HZ,
    *_ARDUPILOT_RATES_HZ,
    *_PLANE_RATES_HZ,
    dialect.MAVLINK_MSG_ID_AUTOPILOT_VERSION,
    dialect.MAVLINK_MSG_ID_COMMAND_ACK,
    dialect.MAVLINK_MSG_ID_GPS2_RAW,
    dialect.MAVLINK_MSG_ID_HEARTBEAT,
    dialect.MAVLINK_MSG_ID_MOUNT_STATUS,
    dialect.MAVLINK_MSG_ID_PARAM_VALUE,
}
"""The autopilot's other messages, which are most of its traffic, only show that the link works."""
# Components of these types sometimes set a valid `autopilot` field in their heartbeats.
_NON_AIRCRAFT_TYPES = (
    dialect.MAV_TYPE_GCS,
    dialect.MAV_TYPE_ANTENNA_TRACKER,
    dialect.MAV_TYPE_ONBOARD_CONTROLLER,
    dialect.MAV_TYPE_GIMBAL,
    dialect.MAV_TYPE_CAMERA,
    dialect.MAV_TYPE_ADSB,
)


class MavlinkSession:
    """Updates `vehicle` from one autopilot's messages, and encodes the packets to send to it.

    With `signing_key`, every packet that is sent is signed, and every packet that is accepted must be.
    """

    def __init__(self, vehicle: VehicleState, signing_key: bytes | None = None) -> None:
        self._vehicle = vehicle
        self.autopilot_address: tuple[int, int] | None = None
        """The system ID and component ID of the selected autopilot."""
        self._decoder: MessageDecoder | None = None
        self._camera_component_ids: set[int] = set()
        self._signing_key = signing_key
        self._verifier: SignatureVerifier | None = None
        self._rejection, self._rejected_s = "", -math.inf
        """Why and when an autopilot's heartbeat last failed verification."""
        self._encoder = dialect.MAVLink(None, 1, dialect.MAV_COMP_ID_ONBOARD_COMPUTER)
        self._encoder.signing.secret_key, self._encoder.signing.sign_outgoing = signing_key, bool(signing_key)
        self._heartbeat_sent_s = -math.inf
        self.selected_s = math.inf
        """When the autopilot was selected."""
        self.reset_connection()

    @property
    def firmware(self) -> Firmware:
        return self._decoder.firmware if self._decoder else Firmware()

    def reset_connection(self) -> None:
        """Discard any partial packet and repeat all requests: the autopilot may have restarted."""
        self._parser = dialect.MAVLink(None)
        self._parser.robust_parsing = True
        self._requests = RequestSchedule()
        if self._signing_key and not self._vehicle.armed:  # a restart can set its timestamps back
            self._verifier = SignatureVerifier(self._signing_key)

    def feed_bytes(self, data: bytes, now_s: float) -> None:
        """Parse `data`, received at `now_s`. It may be split at any point; invalid bytes are skipped."""
        for message in self._parser.parse_buffer(data) or ():
            source = (message.get_srcSystem(), message.get_srcComponent())
            message_id = message.get_msgId()
            if message_id < 0 or (self._verifier and not self._verify_message(message, source, now_s)):
                continue
            if source == self.autopilot_address and message_id not in _USED_MESSAGE_IDS:
                self._vehicle.last_received_s = now_s
                continue
            if _is_autopilot_heartbeat(message) and self._can_select_autopilot(source, now_s):
                logger.info("Selected the MAVLink autopilot at system %d, component %d", *source)
                self.autopilot_address, self._decoder = source, MessageDecoder(self._vehicle, message)
                self.selected_s = now_s
            if self._decoder and self.autopilot_address and source[0] == self.autopilot_address[0]:
                self._record_message(message, source, now_s)
                self._decoder.handle_message(message, source == self.autopilot_address, now_s)

    def get_signing_fault(self, now_s: float) -> str:
        """Return a sentence for the crew if signing blocks either direction of the link, or ""."""
        firmware = self.firmware
        if now_s - self._vehicle.last_received_s > LINK_TIMEOUT_S:
            return self._rejection if now_s - self._rejected_s < RESPONSE_TIMEOUT_S else ""
        is_ignored = not firmware.has_responded and now_s - self.selected_s > RESPONSE_TIMEOUT_S
        if is_ignored and firmware.signs_messages and not self._signing_key:
            return "The autopilot uses signing and ignores the agent: set --mavlink-key."
        return ""

    def poll_heartbeat(self, now_s: float) -> bytes:
        """Return a heartbeat packet if one is due. Routers and UDP servers send only to active peers."""
        if now_s - self._heartbeat_sent_s < HEARTBEAT_INTERVAL_S:
            return b""
        self._heartbeat_sent_s = now_s
        heartbeat = self._encoder.heartbeat_encode(
            dialect.MAV_TYPE_ONBOARD_CONTROLLER, dialect.MAV_AUTOPILOT_INVALID, 0, 0, dialect.MAV_STATE_ACTIVE
        )
        return self._pack_message(heartbeat)

    def poll_stream_requests(self, now_s: float) -> bytes:
        """Return the requests that are due: for every stream at first, then for those that have stopped."""
        if self.autopilot_address is None:
            return b""
        component_id, firmware = self.autopilot_address[1], self.firmware
        rates_hz = _REQUIRED_RATES_HZ | _OPTIONAL_RATES_HZ
        rates_hz |= _ARDUPILOT_RATES_HZ if firmware.name == "ArduPilot" else {}
        rates_hz |= _PLANE_RATES_HZ if firmware.is_ardupilot_plane else {}
        return b"".join(
            self._encode_request(
                component_id, dialect.MAV_CMD_SET_MESSAGE_INTERVAL, message_id, 1e6 / rate_hz
            )
            for message_id, rate_hz in rates_hz.items()
            if self._requests.claim_request(
                (component_id, message_id), now_s, math.inf if message_id in _REQUIRED_RATES_HZ else 1
            )
        )

    def poll_queries(self, now_s: float) -> bytes:
        """Return the queries that are due: for parameter values, PX4's version and the cameras' zoom."""
        if self.autopilot_address is None:
            return b""
        packets, firmware, claim_request = b"", self.firmware, self._requests.claim_request
        for name in firmware.list_parameter_names():
            if not self._requests.is_answered(name) and claim_request(name, now_s, MAX_QUERY_ATTEMPTS):
                query = self._encoder.param_request_read_encode(*self.autopilot_address, name.encode(), -1)
                packets += self._pack_message(query)
        keys = [
            (component_id, message_id)
            for component_id in self._camera_component_ids
            for message_id in _ZOOM_MESSAGE_IDS
            if claim_request((component_id, message_id), now_s, MAX_QUERY_ATTEMPTS, _ZOOM_POLL_INTERVAL_S)
        ]
        version_key = (self.autopilot_address[1], dialect.MAVLINK_MSG_ID_AUTOPILOT_VERSION)
        is_version_needed = firmware.name == "PX4" and not self._requests.is_answered(version_key)
        if is_version_needed and claim_request(version_key, now_s, MAX_QUERY_ATTEMPTS):
            keys.append(version_key)
        for component_id, message_id in keys:
            packets += self._encode_request(component_id, dialect.MAV_CMD_REQUEST_MESSAGE, message_id)
        return packets

    def encode_status_text(self, text: str, is_alert: bool = False) -> bytes:
        """Encode `text`, truncated to `MAX_STATUS_TEXT_BYTES` at a character boundary.

        An alert has the severity ERROR, the lowest that QGroundControl pops up. Other text has WARNING, the
        lowest that ground stations show on the pilot's main screen.
        """
        truncated = text.encode(errors="replace")[:MAX_STATUS_TEXT_BYTES].decode(errors="ignore").encode()
        severity = dialect.MAV_SEVERITY_ERROR if is_alert else dialect.MAV_SEVERITY_WARNING
        return self._pack_message(self._encoder.statustext_encode(severity, truncated))

    def _verify_message(self, message: Any, source: tuple[int, int], now_s: float) -> bool:
        assert self._verifier
        is_signed = _is_signed(message)
        if is_signed and self._verifier.verify_packet(bytes(message.get_msgbuf()), source):
            signing = self._encoder.signing
            signing.timestamp = max(signing.timestamp, self._verifier.latest_timestamp + 1)
            return True
        if _is_autopilot_heartbeat(message):
            self._rejected_s = now_s
            self._rejection = (
                "The autopilot's signatures are invalid: set --mavlink-key to its key."
                if is_signed
                else "The autopilot's messages are unsigned: enable its signing, or remove --mavlink-key."
            )
        return False

    def _can_select_autopilot(self, source: tuple[int, int], now_s: float) -> bool:
        """Accept the first autopilot, and another only if the selected one has timed out while disarmed."""
        is_timed_out = now_s - self._vehicle.last_received_s > LINK_TIMEOUT_S and not self._vehicle.armed
        return self.autopilot_address is None or (is_timed_out and source != self.autopilot_address)

    def _record_message(self, message: Any, source: tuple[int, int], now_s: float) -> None:
        """Update the link's state for `message`, from any component of the selected system."""
        message_type = message.get_type()
        self._requests.record_response((source[1], message.get_msgId()), now_s)
        if source != self.autopilot_address:
            if source[1] in CAMERA_COMPONENT_IDS and self._vehicle.camera_settings.camera_id != NO_CAMERA_ID:
                self._camera_component_ids.add(source[1])
            return
        self._vehicle.last_received_s, firmware = now_s, self.firmware
        if message_type == "HEARTBEAT":
            firmware.signs_messages = _is_signed(message)
        elif message_type == "PARAM_VALUE" and message.param_id in firmware.list_parameter_names():
            self._requests.record_response(message.param_id, now_s)
            firmware.has_responded = True
        elif message_type == "COMMAND_ACK" and message.target_component == self._encoder.srcComponent:
            firmware.has_responded = True

    def _encode_request(
        self, component_id: int, command: int, message_id: int, interval_us: float = 0
    ) -> bytes:
        assert self.autopilot_address
        target = (self.autopilot_address[0], component_id)
        parameters = (message_id, interval_us, 0, 0, 0, 0, 0)
        return self._pack_message(self._encoder.command_long_encode(*target, command, 0, *parameters))

    def _pack_message(self, message: Any) -> bytes:
        """Serialize with the vehicle's system ID; with another, ground stations show a second aircraft."""
        self._encoder.srcSystem = self.autopilot_address[0] if self.autopilot_address else 1
        # PX4 sends MAVLink 1, which has no gimbal message, until it receives MAVLink 2.
        use_mavlink1 = self.firmware.uses_mavlink1 and self.firmware.name != "PX4"
        packet: bytes = message.pack(self._encoder, force_mavlink1=use_mavlink1)
        self._encoder.seq = (self._encoder.seq + 1) % 256
        return packet


def _is_autopilot_heartbeat(message: Any) -> bool:
    return bool(
        message.get_type() == "HEARTBEAT"
        and message.autopilot != dialect.MAV_AUTOPILOT_INVALID
        and message.type not in _NON_AIRCRAFT_TYPES
    )


def _is_signed(message: Any) -> bool:
    return bool(message.get_header().incompat_flags & dialect.MAVLINK_IFLAG_SIGNED)
