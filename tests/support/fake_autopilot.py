"""A fake autopilot on a pseudo-terminal, which replays telemetry logs or reports a hovering aircraft."""

import math
import os
import select
import threading
import tty

from pymavlink.dialects.v20 import ardupilotmega as dialect

HOME = (46.5, 8.0)


def read_tlog_packets(path):
    """Yield the seconds since the first entry, and the packet, for each entry of the tlog file `path`."""
    data, offset = path.read_bytes(), 0
    first_timestamp_us = int.from_bytes(data[:8], "big")
    while offset < len(data):
        start = offset + 8
        end = start + data[start + 1] + (8 if data[start] == dialect.PROTOCOL_MARKER_V1 else 12)
        yield (int.from_bytes(data[offset:start], "big") - first_timestamp_us) / 1e6, data[start:end]
        offset = end


def decode_messages(data):
    codec = dialect.MAVLink(None)
    codec.robust_parsing = True
    return codec.parse_buffer(data) or []


class MavlinkEncoder:
    """Encodes the packets of one MAVLink component."""

    def __init__(self, system_id=1, component_id=1, use_mavlink1=False):
        self._codec = dialect.MAVLink(None, system_id, component_id)
        self._use_mavlink1 = use_mavlink1

    def encode_message(self, name, *fields):
        message = getattr(self._codec, f"{name}_encode")(*fields)
        return message.pack(self._codec, force_mavlink1=self._use_mavlink1)

    def encode_heartbeat(
        self,
        armed=False,
        vehicle_type=dialect.MAV_TYPE_QUADROTOR,
        autopilot_type=dialect.MAV_AUTOPILOT_ARDUPILOTMEGA,
    ):
        base_mode = dialect.MAV_MODE_FLAG_SAFETY_ARMED * armed
        return self.encode_message("heartbeat", vehicle_type, autopilot_type, base_mode, 0, 0)

    def encode_position(self, lat_deg=HOME[0], lon_deg=HOME[1], height_m=60.0, north_m_s=0.0):
        position = (round(lat_deg * 1e7), round(lon_deg * 1e7), 0, round(height_m * 1000))
        return self.encode_message("global_position_int", 0, *position, round(north_m_s * 100), 0, 0, 65535)

    def encode_attitude(self, yaw_deg=0.0, pitch_deg=0.0, roll_deg=0.0):
        return self.encode_message("attitude", 0, *map(math.radians, (roll_deg, pitch_deg, yaw_deg)), 0, 0, 0)

    def encode_gps_status(self, fix_type):
        return self.encode_message("gps_raw_int", 0, fix_type, 0, 0, 0, 0, 0, 0, 0, 0)

    def encode_gimbal_status(self, quaternion, flags):
        return self.encode_message("gimbal_device_attitude_status", 0, 0, 0, flags, quaternion, 0, 0, 0, 0)


class FakeSerialAutopilot:
    """A context manager that creates the serial port `path` in `directory`, to pass as --autopilot.

    While `armed` is True or False it reports a hover over HOME at 10 Hz; while it is None it sends nothing.
    Opening a serial port flushes its input, so send other data only after a message has been received.
    A `firmware`, which is a `FakeFirmware`, replaces the hover.
    """

    def __init__(self, directory, armed=False, firmware=None):
        self._firmware = firmware
        self.path = directory / "ttyAUTOPILOT"
        self.armed = armed
        self._received_bytes = b""
        self._write_lock = threading.Lock()
        self._thread = None

    def __enter__(self) -> "FakeSerialAutopilot":
        self.connect_port()
        return self

    def __exit__(self, *_):
        self.disconnect_port()

    def connect_port(self):
        """Create the port and start reporting."""
        self._master_fd, self._slave_fd = os.openpty()
        tty.setraw(self._slave_fd)
        os.set_blocking(self._master_fd, False)
        self.path.symlink_to(os.ttyname(self._slave_fd))
        self._disconnected = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def disconnect_port(self):
        """Remove the port, as when a USB cable is disconnected."""
        if self._thread:
            self._disconnected.set()
            self._thread.join()
            self._thread = None
            self.path.unlink()
            os.close(self._master_fd)
            os.close(self._slave_fd)

    def send_bytes(self, data):
        """Block until all of `data` is written or the port is removed."""
        remaining = memoryview(data)
        with self._write_lock:
            while remaining and not self._disconnected.is_set():
                if select.select([], [self._master_fd], [], 0.1)[1]:
                    remaining = remaining[os.write(self._master_fd, remaining) :]

    def get_received_messages(self, message_type=None):
        """Return the MAVLink messages that the agent has sent, optionally only those of `message_type`."""
        messages = decode_messages(self._received_bytes)
        return [message for message in messages if message_type in (None, message.get_type())]

    def get_status_texts(self):
        return [message.text for message in self.get_received_messages("STATUSTEXT")]

    def _run(self):
        encoder = MavlinkEncoder()
        while not self._disconnected.wait(0.1):
            is_readable = select.select([self._master_fd], [], [], 0)[0]
            data = os.read(self._master_fd, 65536) if is_readable else b""
            self._received_bytes += data
            if self._firmware:
                self.send_bytes(self._firmware.exchange_bytes(data))
            elif (armed := self.armed) is not None:
                self.send_bytes(
                    encoder.encode_heartbeat(armed) + encoder.encode_position() + encoder.encode_attitude()
                )
