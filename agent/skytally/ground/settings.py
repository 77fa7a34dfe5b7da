"""The station's settings. This module has no heavy imports, because the command's help loads it."""

from dataclasses import dataclass, field
from pathlib import Path

from skytally.link.settings import LinkSettings

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8470
DEFAULT_BROKER_PORT = 1883
COORDINATE_FORMATS = ("dd", "ddm", "utm", "mgrs")
"""Decimal degrees, degrees and decimal minutes, UTM, and MGRS, which on WGS 84 equals USNG."""


@dataclass(frozen=True)
class TakSettings:
    """The destination of Cursor on Target events. The other fields apply to `tls://` only."""

    url: str
    cert_path: Path | None = None
    key_path: Path | None = None
    ca_path: Path | None = None
    server_name: str | None = None
    """The name in the server's certificate, if it is not the host of `url`."""
    password: str | None = field(default=None, repr=False)
    """That of the client's private key."""


@dataclass(frozen=True)
class StationSettings:
    """The station's data directory and listening addresses. Most fields match an option of the command."""

    directory: Path
    port: int = DEFAULT_PORT
    """0 selects a free port, as it does for `broker_port`."""
    broker_port: int = DEFAULT_BROKER_PORT
    listen: str = LOOPBACK
    broker_listen: str | None = None
    """Defaults to `listen`."""
    link: LinkSettings | None = None
    """An external broker to use instead of the embedded one."""
    drones: tuple[str, ...] = ()
    """Drone names. Each gets a password for the embedded broker, if it has none yet."""
    tls_cert: Path | None = None
    """Replaces the generated certificate, and enables TLS on loopback too."""
    tls_key: Path | None = None
    no_tls: bool = False
    """Whether to serve the network unencrypted."""
    tak: TakSettings | None = None
    """None sends nothing to TAK."""
    basemaps: tuple[Path, ...] = ()
    """MBTiles or PMTiles files, from bottom to top."""
    coordinate_format: str = "dd"
    """One of `COORDINATE_FORMATS`, for browsers that have not chosen their own."""
    segments: Path | None = None
    """A map file whose segments are added to the current search."""
    terrain: Path | None = None
    canopy: Path | None = None
    canopy_units: str | None = None
