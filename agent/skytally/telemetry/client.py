"""The client for the autopilot or GPS receiver. All I/O runs on its own thread, so no query blocks on it.

- The protocol is detected from the received data. After an error or a timeout the transport is reopened,
  without a retry limit.
- A lost link changes `state` but not `armed`, so a loose cable does not end a flight.
"""

import copy
import logging
import math
import os
import threading
import time
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

from skytally.schema.pose import Pose
from skytally.telemetry.firmware import Firmware
from skytally.telemetry.gimbals import CameraDirection
from skytally.telemetry.nmea import NmeaParser
from skytally.telemetry.signing import derive_signing_key
from skytally.telemetry.status_text import StatusTextQueue
from skytally.telemetry.transports import TelemetryTransport, parse_connection_string
from skytally.telemetry.vehicle_state import LINK_TIMEOUT_S, TelemetryStatus, VehicleState

logger = logging.getLogger(__name__)

RECONNECT_DELAY_S = 0.5
SILENT_PORT_DELAY_S = 1.2
"""A GPS receiver sends at least once a second, so a port that is silent for longer gets heartbeats."""


class AutopilotSetup(NamedTuple):
    firmware: Firmware | None
    """None without a MAVLink autopilot."""
    connected_duration_s: float
    gimbal_ids: list[int]
    direction: CameraDirection | str
    camera_fault: str
    pose: Pose


class AutopilotClient:
    """Receives MAVLink or NMEA telemetry from `connection_string`, the value of `--autopilot`.

    The client updates `vehicle`, which no other thread may use.
    `signing_secret` is `--mavlink-key`. Raises InputError if it or `connection_string` is invalid.
    """

    def __init__(
        self, connection_string: str, vehicle: VehicleState | None = None, signing_secret: str | None = None
    ) -> None:
        # Imported lazily: pymavlink takes 20 MB of memory, which a flight without an autopilot does not need.
        from skytally.telemetry.mavlink import MavlinkSession

        self._link_fault = ""
        self._is_signing = signing_secret is not None
        self._is_gps_receiver = False
        self._connection_string = connection_string
        self._transport_factories = parse_connection_string(connection_string)
        self._vehicle = vehicle or VehicleState()
        self._mavlink = MavlinkSession(
            self._vehicle, None if signing_secret is None else derive_signing_key(signing_secret)
        )
        self._nmea = NmeaParser(self._vehicle)
        self._text_queue = StatusTextQueue()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="autopilot", daemon=True)

    @property
    def armed(self) -> bool | None:
        """The arming state. None before the first heartbeat, and always for a GPS receiver."""
        return self._vehicle.armed

    @property
    def flights_armed(self) -> int:
        """The number of times that the vehicle has been armed."""
        with self._lock:  # a caller that reads a new count must also read the corresponding `armed`
            return self._vehicle.arm_count

    @property
    def state(self) -> TelemetryStatus:
        with self._lock:
            return self._vehicle.get_status(time.monotonic())

    @property
    def fault(self) -> str:
        """Why telemetry is missing or unusable, as a sentence for the crew. Empty if there is no fault."""
        with self._lock:
            now_s = time.monotonic()
            if link_fault := self._mavlink.get_signing_fault(now_s) or self._link_fault:
                return link_fault
            camera_fault = self._vehicle.get_camera_fault(now_s)
        return camera_fault and f"Finds get only the aircraft's position, because {camera_fault}."

    def get_setup(self) -> AutopilotSetup:
        """Return a snapshot of the firmware and of the camera's reports."""
        with self._lock:
            vehicle, now_s = self._vehicle, time.monotonic()
            return AutopilotSetup(
                firmware=copy.deepcopy(self._mavlink.firmware) if self._mavlink.autopilot_address else None,
                connected_duration_s=now_s - self._mavlink.selected_s,
                gimbal_ids=vehicle.gimbals.list_ids(),
                direction=vehicle.get_camera_direction(now_s),
                camera_fault=vehicle.get_camera_fault(now_s),
                pose=vehicle.get_pose(now_s),
            )

    def get_pose(self, monotonic_s: float) -> Pose:
        """Return the pose interpolated to `monotonic_s`. Fields that are unknown or stale are None."""
        with self._lock:
            return self._vehicle.get_pose(monotonic_s)

    def get_utc_s(self, monotonic_s: float) -> float | None:
        """Convert `monotonic_s` to Unix time according to GPS, or return None before the first fix."""
        with self._lock:
            return self._vehicle.get_utc_s(monotonic_s)

    def send_status_text(self, text: str, *, status: bool = False, is_alert: bool = True) -> None:
        """Queue the first 50 bytes of `text` for the pilot's screen, where it pops up if `is_alert`.

        With `status`, the text bypasses the queue and replaces any unsent status.
        """
        with self._lock:
            self._text_queue.add_message(text, status, is_alert)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop the I/O thread, waiting at most `RECONNECT_DELAY_S` for it."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(RECONNECT_DELAY_S)

    def _run(self) -> None:
        factories = cycle(self._transport_factories)
        open_transport = next(factories)
        while not self._closed.is_set():
            opened_s = time.monotonic()
            try:
                with closing(open_transport()) as transport:
                    self._serve_connection(transport)
            except Exception as error:  # pyserial raises several types on disconnection; all need a reopen
                cause = _describe_error(error)
                self._set_fault(
                    f"The autopilot at {self._connection_string} cannot be reached: {cause}.", error
                )
                self._closed.wait(RECONNECT_DELAY_S)
            else:
                if self._vehicle.last_received_s < opened_s:  # nothing valid arrived: try the next baud rate
                    open_transport = next(factories)

    def _serve_connection(self, transport: TelemetryTransport) -> None:
        """Exchange messages until the client is closed or nothing valid arrives for `LINK_TIMEOUT_S`."""
        with self._lock:
            self._mavlink.reset_connection()
        opened_s, is_connected, is_silent = time.monotonic(), False, not self._is_gps_receiver
        while not self._closed.is_set():
            data, now_s = transport.read(), time.monotonic()
            is_silent = is_silent and not data
            # PX4 1.14 starts MAVLink on its USB port only after it has received a heartbeat.
            must_initiate = transport.must_initiate or (is_silent and now_s - opened_s > SILENT_PORT_DELAY_S)
            with self._lock:
                if self._parse_input(data, now_s):
                    transport.confirm_peer()
                    if not is_connected:
                        logger.info("Receiving telemetry from %s", self._connection_string)
                    self._link_fault, is_connected = "", True
                output = self._build_output(now_s, is_connected, must_initiate)
            if output:
                transport.write(output)
            if now_s - max(opened_s, self._vehicle.last_received_s) > LINK_TIMEOUT_S:
                fault = f"No MAVLink heartbeat or NMEA sentence arrives at {self._connection_string}."
                self._set_fault(self._mavlink.get_signing_fault(now_s) or fault)
                return

    def _parse_input(self, data: bytes, now_s: float) -> bool:
        """Feed `data` to the parsers and return whether it completed a valid message from the vehicle."""
        if not data:
            return False
        self._mavlink.feed_bytes(data, now_s)
        # A MAVLink stream can tunnel another receiver's sentences, and sentences have no signature.
        if not (self._mavlink.autopilot_address or self._is_signing):
            self._nmea.feed_bytes(data, now_s)
            self._is_gps_receiver = self._vehicle.last_received_s > -math.inf
        return self._vehicle.last_received_s == now_s

    def _build_output(self, now_s: float, is_connected: bool, must_initiate: bool) -> bytes:
        """Return the packets that are due at `now_s`."""
        if not (is_connected and self._mavlink.autopilot_address):
            return self._mavlink.poll_heartbeat(now_s) if must_initiate else b""
        session, message = self._mavlink, self._text_queue.pop_message(now_s)
        output = session.poll_heartbeat(now_s) + (session.encode_status_text(*message) if message else b"")
        return output + session.poll_stream_requests(now_s) + session.poll_queries(now_s)

    def _set_fault(self, fault: str, error: Exception | None = None) -> None:
        """Set the link's `fault`, and log it only if it has changed, because it recurs on every retry."""
        if fault != self._link_fault:
            logger.warning("%s Reconnecting.", fault, exc_info=error)
        self._link_fault = fault


def _describe_error(error: Exception) -> str:
    if isinstance(error.__context__, BlockingIOError):
        return "another program has the port open"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return str(error)
