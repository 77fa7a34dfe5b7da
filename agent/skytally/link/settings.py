"""The broker's address and credentials. This module has no heavy imports, because `--help` loads it."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from skytally.common.errors import InputError

DEFAULT_BANDWIDTH_KBIT_S = 1000.0
MIN_BANDWIDTH_KBIT_S = 16.0
MAX_INBOX_SIZE = 1000
"""The number of received records that may wait to be logged."""
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


def format_url(scheme: str, host: str, port: int) -> str:
    """Format a URL, with brackets around an IPv6 `host`."""
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost". It resolves no name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_plaintext_network_url(url: str) -> bool:
    """Return whether data sent to `url` leaves this machine unencrypted. False if `url` is malformed."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return False
    return parts.scheme in ("mqtt", "http") and not is_loopback(parts.hostname or "localhost")


class BrokerAddress(NamedTuple):
    """A broker URL without credentials, safe to display and log."""

    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        return format_url(*self)


@dataclass(frozen=True)
class LinkSettings:
    """The MQTT options. Raises `InputError` if `broker` is invalid, or `ca_file` is set without TLS."""

    broker: str = field(repr=False)
    """May contain a password. Display and log `address` instead."""
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    """A PEM file or a pairing file: see `load_client_config`."""
    bandwidth_kbit_s: float = DEFAULT_BANDWIDTH_KBIT_S

    def __post_init__(self) -> None:
        if self.address.scheme == "mqtt" and self.ca_file:
            raise InputError(f"{self.address} is not encrypted: --broker-ca and --pairing need mqtts://")

    @property
    def address(self) -> BrokerAddress:
        # The error omits the value, because a mistyped URL may contain a password at any position.
        url_error = InputError("--broker must be of the form mqtt://HOST:PORT, or mqtts://HOST:PORT for TLS")
        try:
            url = urlsplit(self.broker.strip())
            host, port = url.hostname, url.port
            (host or "").encode("idna")
        except ValueError:
            raise url_error from None
        if url.scheme not in _DEFAULT_PORTS or not host or port == 0 or url.path.strip("/") or url.fragment:
            raise url_error
        return BrokerAddress(url.scheme, host, port or _DEFAULT_PORTS[url.scheme])

    def get_credentials(self, default_username: str) -> tuple[str | None, str | None]:
        """Return the username and password, from the options or else the URL.

        With only a password, the username is `default_username`: access rules identify a drone by its name.
        """
        url = urlsplit(self.broker.strip())
        password = self.password or unquote(url.password or "") or None
        username = self.username or unquote(url.username or "") or (default_username if password else None)
        return username, password
