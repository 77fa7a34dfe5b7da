"""Network utilities for the station's servers: listening sockets and HTTP bodies."""

import ipaddress
import re
import socket
from pathlib import Path

import msgspec
import psutil
from starlette.requests import Request
from starlette.responses import Response

from skytally.common.errors import InputError
from skytally.ground.settings import LOOPBACK
from skytally.link.settings import format_url, is_loopback

STATIC_DIRECTORY = Path(__file__).with_name("static")
_HOSTNAME_PATTERN = re.compile(r"[\w.-]+")


class ListeningSocket:
    """A TCP socket that is bound before its server starts, so that a port in use raises one clear error."""

    def __init__(self, host: str, port: int, option_hint: str) -> None:
        """Listen on `host` and `port`, or raise `InputError` with a reference to `option_hint`."""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self.socket = socket.create_server((host, port), family=family)
        except (OSError, TypeError) as error:
            raise InputError(f"cannot listen on {host}, port {port}: {error}. See {option_hint}.") from error
        # Responses are small and often take two writes, which Nagle's algorithm would delay.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, self.port = self.socket.getsockname()[:2]
        self._address = ipaddress.ip_address(address)
        self.is_public = is_network_address(address)

    def list_hosts(self) -> list[str]:
        """Return the addresses at which the socket is reachable, then names that outlast an address."""
        if self._address.is_loopback:
            return [str(self._address)]
        addresses = [str(self._address)]
        if self._address.is_unspecified:
            addresses = _list_interface_addresses(self.socket.family)
        hostname = socket.gethostname()
        names = [f"{hostname.partition('.')[0]}.local", hostname]
        return list(dict.fromkeys([*addresses, *filter(_HOSTNAME_PATTERN.fullmatch, names)])) or [LOOPBACK]

    def build_urls(self, scheme: str) -> list[str]:
        """Return the socket's URL for each of its hosts."""
        return [format_url(scheme, host, self.port) for host in self.list_hosts()]


def is_network_address(address: str) -> bool:
    """Return whether a server bound to `address` is open to the network, and needs TLS and passwords."""
    return not is_loopback(address)


def _list_interface_addresses(family: socket.AddressFamily) -> list[str]:
    """Return this machine's addresses in `family`, except loopback and scoped (link-local IPv6) ones."""
    running_interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running_interfaces
        and entry.family == family
        and "%" not in entry.address
        and not is_loopback(entry.address)
    ]


async def read_request_body(request: Request, max_bytes: int) -> bytes | None:
    """Return the body of `request`, or None as soon as it exceeds `max_bytes`."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            return None
    return bytes(body)


def build_json_response(value: object, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status_code, media_type="application/json")
