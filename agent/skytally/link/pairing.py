"""The pairing file: everything that one drone needs in order to reach and authenticate one station."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from skytally.common.errors import InputError
from skytally.common.files import read_text
from skytally.link.settings import format_url

PAIRING_FORMAT = 1
MAX_PAIRING_BYTES = 1 << 20

Host = Annotated[str, Meta(pattern=r"^[\w.:-]+\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]


class Pairing(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The contents of a pairing file, which the station writes."""

    format: int = PAIRING_FORMAT
    drone: str
    hosts: Annotated[list[Host], Meta(min_length=1)]
    """The station's addresses and host names, in the order in which to try them."""
    broker_port: Port
    broker_password: str
    upload_port: Port | None
    """None if the station's HTTP server is not reachable at `hosts`."""
    token: str
    certificate: str | None
    """The station's certificate as PEM, or None if the station runs without TLS."""

    def __repr__(self) -> str:
        return f"Pairing(drone={self.drone!r}, ...)"


def read_pairing(path: Path) -> Pairing:
    """Read the pairing file at `path`. Raises `InputError` if it is unreadable or invalid."""
    try:
        pairing = msgspec.json.decode(read_text(path, MAX_PAIRING_BYTES), type=Pairing)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not a pairing file ({error}). Copy pairing/DRONE.json from the station's directory."
        ) from error
    if pairing.format != PAIRING_FORMAT:
        raise InputError(f"{path}: pairing format must be {PAIRING_FORMAT}, got {pairing.format}")
    return pairing


def read_pairing_settings(path: Path) -> dict[str, str]:
    """Return the settings that the pairing file at `path` supplies, by settings key."""
    pairing = read_pairing(path)
    host = pairing.hosts[0]
    broker_scheme, http_scheme = ("mqtts", "https") if pairing.certificate else ("mqtt", "http")
    settings = {
        "drone": pairing.drone,
        "broker": format_url(broker_scheme, host, pairing.broker_port),
        "broker_password": pairing.broker_password,
        "token": pairing.token,
    }
    if pairing.certificate:
        settings["broker_ca"] = str(path)
    if pairing.upload_port:
        settings["upload_to"] = format_url(http_scheme, host, pairing.upload_port)
    return settings
