"""Serial and UDP transports to the autopilot. Reads time out after 20 ms; a failure raises OSError."""

import logging
import re
import socket
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import serial

from skytally.common.errors import InputError

logger = logging.getLogger(__name__)

BAUD_RATES = (115200, 57600, 921600, 9600, 38400, 460800, 230400)
"""If the connection string has no baud rate, these are tried in order until a valid message is received."""

_IO_TIMEOUT_S = 0.02
_SOURCE_PORTS = range(24_000, 32_000)  # below the range from which the kernel assigns ports
_UDP_PATTERN = re.compile(r"(udp|udpin|udpout):(?://)?([\w.-]+):([0-9]{1,5})")
_SERIAL_PATTERN = re.compile(r"(/.+?|COM[0-9]+)(?:[:,]([1-9][0-9]{2,6}))?")


class TelemetryTransport(Protocol):
    """A byte stream to and from the autopilot or GPS receiver."""

    must_initiate: bool
    """Whether the peer sends nothing until it has received a packet."""

    def read(self) -> bytes:
        """Return the received bytes, which are empty after a timeout."""

    def confirm_peer(self) -> None:
        """Direct later writes to the sender of the last read, which contained valid telemetry."""

    def write(self, data: bytes) -> None: ...
    def close(self) -> None: ...


def parse_connection_string(connection_string: str) -> list[Callable[[], TelemetryTransport]]:
    """Return the transport factories to try in order. Raise InputError if `connection_string` is invalid."""
    if (udp_match := _UDP_PATTERN.fullmatch(connection_string)) and 0 < int(udp_match[3]) < 65536:
        scheme, host, port = udp_match.groups()
        return [partial(UdpTransport, (host, int(port)), listen=scheme != "udpout")]
    if serial_match := _SERIAL_PATTERN.fullmatch(connection_string):
        path, baud_rate = serial_match.groups()
        return [
            partial(SerialTransport, path, rate) for rate in ([int(baud_rate)] if baud_rate else BAUD_RATES)
        ]
    raise InputError(
        f"invalid --autopilot {connection_string!r}: expected a serial port (/dev/ttyACM0, or "
        "/dev/ttyAMA0:921600 with a baud rate), a UDP address to listen on (udp:127.0.0.1:14550) "
        "or one to connect to (udpout:192.168.144.10:14550), with a port from 1 to 65535"
    )


class SerialTransport:
    """A serial port, opened for exclusive access."""

    must_initiate = False  # the peer may be a GPS receiver, which interprets its input as configuration

    def __init__(self, path: str, baud_rate: int) -> None:
        # Two readers of one port would each receive only part of the bytes, so the second open must fail.
        self._port = serial.Serial(
            path, baud_rate, timeout=_IO_TIMEOUT_S, write_timeout=_IO_TIMEOUT_S, exclusive=True
        )
        self._has_logged_write_timeout = False
        logger.debug("Opened serial port %s at %d baud", path, baud_rate)

    def read(self) -> bytes:
        return self._port.read(4096)

    def confirm_peer(self) -> None:
        """Do nothing: a serial port has only one peer."""

    def write(self, data: bytes) -> None:
        """Write `data`, or discard it on a timeout: a peer that does not read may still send telemetry."""
        try:
            self._port.write(data)
        except serial.SerialTimeoutException:
            if not self._has_logged_write_timeout:
                logger.warning("Write to %s timed out: discarding output", self._port.port, exc_info=True)
            self._has_logged_write_timeout = True
        else:
            self._has_logged_write_timeout = False

    def close(self) -> None:
        try:
            self._port.reset_output_buffer()  # otherwise close() blocks for up to 30 s on unsent bytes
        except Exception:  # an unplugged port raises termios.error, which is not an OSError
            logger.debug("Cannot reset the output buffer of %s", self._port.port, exc_info=True)
        self._port.close()


class UdpTransport:
    """A UDP socket that is bound to `address` if `listen` is set, and otherwise connected to it."""

    def __init__(self, address: tuple[str, int], listen: bool) -> None:
        self.must_initiate = not listen
        self._peer_address: Any = None if listen else address
        self._last_sender_address: Any = None
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.settimeout(_IO_TIMEOUT_S)
        try:
            if listen:
                self._socket.bind(address)
            else:
                self._bind_source_port(address)
                self._socket.connect(address)
        except OSError:
            self._socket.close()
            raise

    def _bind_source_port(self, address: tuple[str, int]) -> None:
        """Use the same source port at every start: PX4 sends only to its first peer's address and port."""
        port = _SOURCE_PORTS[zlib.crc32(repr(address).encode()) % len(_SOURCE_PORTS)]
        try:
            self._socket.bind(("", port))
        except OSError:
            logger.warning("UDP port %d is in use: PX4 may not answer another one", port, exc_info=True)

    def read(self) -> bytes:
        try:
            data, self._last_sender_address = self._socket.recvfrom(65535)
        except TimeoutError:
            return b""
        return data

    def confirm_peer(self) -> None:
        self._peer_address = self._last_sender_address

    def write(self, data: bytes) -> None:
        if self.must_initiate:
            self._socket.send(data)
        elif self._peer_address:
            self._socket.sendto(data, self._peer_address)

    def close(self) -> None:
        self._socket.close()
