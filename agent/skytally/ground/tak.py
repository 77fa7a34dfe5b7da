"""Sends finds and aircraft to TAK as Cursor on Target (CoT), through pytak.

- pytak's configuration is built from `TakSettings` alone, so its default multicast address, its environment
  variables and its files have no effect.
- All network I/O is on one thread, which never holds the state's lock while it waits.
- Whatever the server sends is discarded.
"""

import asyncio
import logging
import re
import ssl
import threading
import time
import warnings
from typing import Any
from xml.etree.ElementTree import Element

from skytally.common.errors import InputError
from skytally.ground.settings import TakSettings
from skytally.ground.state import StationState
from skytally.ground.tak_markers import Marker, MarkerSchedule
from skytally.reports.xml_writer import add_element

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "The 'aiohttp' package")  # needed only for certificate enrollment
    import pytak
    from pytak.client_functions import get_ssl_ctx, get_tls_config

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.2
MAX_EVENTS_PER_POLL = 50
NETWORK_TIMEOUT_S = 10.0
RECONNECT_INTERVAL_S = 3.0
MIN_CONNECTED_S = 1.0
"""A closed UDP port or a rejected client certificate is reported only after the connection has opened."""
PING_INTERVAL_S = 10.0
PONG_TIMEOUT_S = 25.0

_URL_PATTERN = re.compile(r"(tcp|tls|udp|udp\+broadcast)://([a-z0-9_.-]+):([0-9]{1,5})/?")
_DEFAULT_KEY_PASSWORD = "atakatak"
"""That of TAK Server's certificate scripts. With no password at all, OpenSSL would prompt for one."""
_COORDINATE_DECIMALS = 7
"""pytak's default of 4 would move a find by up to 11 m."""
_CONTROL_STALE_S = 60
_PONG_TYPE = b"t-x-c-t-r"


class TakOutput:
    """Keeps the TAK destination up to date, and reports outages in `state.tak_fault_message`.

    Raises `InputError` if `settings` has an invalid address or unusable TLS files.
    """

    def __init__(self, state: StationState, settings: TakSettings) -> None:
        self._state = state
        self._url = settings.url
        self._config = build_pytak_config(settings)
        self._schedule = MarkerSchedule(state)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name="tak", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join(2)

    async def _run(self) -> None:
        task = asyncio.create_task(self._maintain_connection())
        while not self._stop_event.is_set():
            await asyncio.sleep(POLL_INTERVAL_S)
        task.cancel()

    async def _maintain_connection(self) -> None:
        while True:
            try:
                await self._send_until_failure()
            except Exception as error:  # pytak also raises SyntaxError and ValueError
                if not self._state.tak_fault_message:
                    logger.warning("TAK output to %s failed", self._url, exc_info=True)
                self._state.tak_fault_message = (
                    f"TAK at {self._url} is not receiving finds ({_describe_error(error)}). "
                    "Report them by radio."
                )
            await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def _send_until_failure(self) -> None:
        reader, writer = await asyncio.wait_for(pytak.protocol_factory(self._config), NETWORK_TIMEOUT_S)
        connection = _StreamConnection(reader, writer) if reader else _DatagramConnection(writer)
        try:
            connected_s = time.monotonic()
            self._schedule.mark_all_due(connected_s)
            while True:
                now_s = time.monotonic()
                self._schedule.update_markers(now_s)
                for marker in self._schedule.take_due_markers(now_s, MAX_EVENTS_PER_POLL):
                    await asyncio.wait_for(connection.send_event(encode_marker(marker)), NETWORK_TIMEOUT_S)
                await asyncio.sleep(POLL_INTERVAL_S)
                await asyncio.wait_for(connection.check_peer(), NETWORK_TIMEOUT_S)
                if self._state.tak_fault_message and now_s - connected_s >= MIN_CONNECTED_S:
                    logger.info("TAK output to %s has recovered", self._url)
                    self._state.tak_fault_message = ""
        finally:
            connection.close()


class _DatagramConnection:
    """A UDP destination. Its only sign of failure is a routing error or an ICMP message."""

    def __init__(self, client: Any) -> None:
        self._client = client

    async def send_event(self, event: bytes) -> None:
        await self._client.send(event)

    async def check_peer(self) -> None:
        _ = self._client.exception  # This property raises the socket's pending error.

    def close(self) -> None:
        self._client.close()


class _StreamConnection:
    """A TCP or TLS connection. A server that has answered one ping must keep answering."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._next_ping_s = time.monotonic()
        self._pong_deadline_s = float("inf")
        self._read_task = asyncio.create_task(self._discard_input(reader))

    async def _discard_input(self, reader: asyncio.StreamReader) -> None:
        while data := await reader.read(1 << 16):
            if _PONG_TYPE in data or self._pong_deadline_s < float("inf"):
                self._pong_deadline_s = time.monotonic() + PONG_TIMEOUT_S

    async def send_event(self, event: bytes) -> None:
        self._writer.write(event)
        await self._writer.drain()

    async def check_peer(self) -> None:
        """Send a ping if one is due. Raises `OSError` if the server has disconnected or stopped answering."""
        if self._read_task.done():
            raise self._read_task.exception() or ConnectionError("the server closed the connection")
        if time.monotonic() > self._pong_deadline_s:
            raise ConnectionError(f"no reply for {PONG_TIMEOUT_S:g} s")
        if time.monotonic() >= self._next_ping_s:
            self._next_ping_s = time.monotonic() + PING_INTERVAL_S
            await self.send_event(_encode_control_event("skytally-ping", "t-x-c-t", Element("detail")))

    def close(self) -> None:
        self._read_task.cancel()  # This also marks a finished task's exception as retrieved.
        self._writer.transport.abort()


def encode_marker(marker: Marker) -> bytes:
    """Return the CoT event that shows or withdraws `marker`.

    `ce` is the 90% radius, which is how ATAK reads it. `hae` and `le` are "unknown", because the station has
    no height above the ellipsoid.
    """
    detail = Element("detail")
    if marker.is_withdrawn:
        add_element(detail, "link", uid=marker.uid, relation="none", type=marker.cot_type)
        add_element(detail, "__forcedelete")
        return _encode_control_event(f"{marker.uid}-delete", "t-x-d-d", detail)
    add_element(detail, "contact", callsign=marker.callsign)
    add_element(detail, "remarks", marker.remarks)
    event = pytak.cot_event(
        uid=marker.uid,
        cot_type=marker.cot_type,
        stale=marker.stale_s,
        opex="s" if marker.is_simulated else None,
        point=pytak.cot_point(
            marker.lat_deg, marker.lon_deg, marker.radius_m, precision=_COORDINATE_DECIMALS
        ),
        detail=detail,
    )
    return bytes(pytak.serialize_cot(event))


def _encode_control_event(uid: str, cot_type: str, detail: Element) -> bytes:
    event = pytak.cot_event(uid=uid, cot_type=cot_type, stale=_CONTROL_STALE_S, detail=detail)
    return bytes(pytak.serialize_cot(event))


def build_pytak_config(settings: TakSettings) -> dict[str, str]:
    """Return pytak's complete configuration. Raises `InputError` for an invalid address or TLS file."""
    match = _URL_PATTERN.fullmatch(settings.url.strip().lower())
    if not (match and 0 < int(match[3]) < 65536):
        # Only the end is quoted, because the start may be a password or an enrollment token.
        address = re.split("[?#]", settings.url)[0].rpartition("@")[2]
        raise InputError(
            "--tak must be tls://HOST:PORT, tcp://HOST:PORT, udp://HOST:PORT or udp+broadcast://HOST:PORT, "
            f"with a host name or IPv4 address, a port from 1 to 65535 and nothing else; got {address!r}"
        )
    scheme, host, port = match.groups()
    # Without "+wo" (write-only), pytak would also bind the UDP destination's address.
    config = {"COT_URL": f"{scheme}{'+wo' * scheme.startswith('udp')}://{host}:{port}"}
    if scheme == "tls":
        return config | _build_tls_config(settings)
    if settings != TakSettings(settings.url):
        raise InputError(
            f"--tak is {scheme}://, which is unencrypted; use tls:// or omit the --tak-* options"
        )
    return config


def _build_tls_config(settings: TakSettings) -> dict[str, str]:
    if not (settings.cert_path and settings.ca_path):
        raise InputError(
            "--tak tls:// needs a client certificate (--tak-cert) and the server's CA (--tak-ca)"
        )
    paths = {"--tak-cert": settings.cert_path, "--tak-key": settings.key_path, "--tak-ca": settings.ca_path}
    for flag, path in paths.items():
        if path and not path.is_file():
            raise InputError(f"{flag} {path}: no such file")
    values = {
        "PYTAK_TLS_CLIENT_CERT": settings.cert_path,
        "PYTAK_TLS_CLIENT_KEY": settings.key_path or settings.cert_path,
        "PYTAK_TLS_CLIENT_CAFILE": settings.ca_path,
        "PYTAK_TLS_CLIENT_PASSWORD": settings.password or _DEFAULT_KEY_PASSWORD,
        "PYTAK_TLS_CLIENT_CIPHERS": "DEFAULT",  # pytak's "ALL" includes suites that authenticate nobody
        "PYTAK_TLS_SERVER_EXPECTED_HOSTNAME": settings.server_name or "",
    }
    config = {key: str(value).replace("%", "%%") for key, value in values.items()}  # ConfigParser's escape
    try:
        get_ssl_ctx(get_tls_config(config))
    except (ValueError, AttributeError, OSError) as error:
        if isinstance(error, OSError):  # pytak wraps the errors of the client's PEM files in ValueError
            raise InputError(
                f"--tak-ca {settings.ca_path}: not a readable PEM certificate. Convert a .p12 trust store "
                "with `openssl pkcs12 -legacy -nokeys -in FILE.p12 -out ca.pem`"
            ) from error
        raise InputError(
            f"--tak-cert {settings.cert_path}: cannot load the certificate and its private key. Give a .p12 "
            "file, or PEM files with --tak-key, and check --tak-password"
        ) from error
    return config


def _describe_error(error: BaseException) -> str:
    """Return the cause of `error`. pytak's own text for a bad certificate advises disabling verification."""
    if isinstance(error, asyncio.TimeoutError):
        return f"no response for {NETWORK_TIMEOUT_S:g} s"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
        return f"{cause.verify_message.rstrip('.')}; check --tak-ca and --tak-server-name"
    return str(error) or type(error).__name__
