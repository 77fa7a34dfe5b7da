"""`skytally ground`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skytally.cli.link_options import add_broker_options, add_plaintext_guard
from skytally.cli.options import PATH, canopy_units_option, json_option
from skytally.common.errors import InputError
from skytally.ground.settings import (
    COORDINATE_FORMATS,
    DEFAULT_BROKER_PORT,
    DEFAULT_PORT,
    LOOPBACK,
    StationSettings,
    TakSettings,
)

if TYPE_CHECKING:
    from skytally.ground.station import Station

PORT = click.IntRange(0, 65535)


@click.command(context_settings={"show_default": True})
@click.option("--station-dir", type=PATH, default="station", help="The directory for received data.")
@click.option(
    "--basemap", "basemaps", type=PATH, multiple=True, help="A raster MBTiles or PMTiles map. Repeatable."
)
@click.option("--segments", type=PATH, help="Add these segments to the search: GeoJSON, KML, KMZ or GPX.")
@click.option("--terrain", type=PATH, help="An elevation file, or a directory of them, for POD and plans.")
@click.option("--canopy", type=PATH, help="A GeoTIFF of canopy cover, which lowers POD.")
@canopy_units_option
@click.option(
    "--coordinates",
    "coordinate_format",
    type=click.Choice(COORDINATE_FORMATS, case_sensitive=False),
    default="dd",
    help="Decimal degrees, degrees and minutes, UTM or MGRS/USNG. Each browser can choose another.",
)
@click.option(
    "--listen",
    metavar="ADDRESS",
    default=LOOPBACK,
    help="0.0.0.0 serves the network, with TLS and credentials.",
)
@click.option("--port", type=PORT, default=DEFAULT_PORT, help="The page's port; 0 selects a free port.")
@click.option("--broker-listen", metavar="ADDRESS", help="The embedded broker's address, if not --listen.")
@click.option("--broker-port", type=PORT, default=DEFAULT_BROKER_PORT, help="The embedded broker's port.")
@click.option("--drones", metavar="NAME,...", help="Create a password and a pairing file for each.")
@click.option("--tls-cert", type=PATH, help="A PEM certificate to use instead of the generated one.")
@click.option("--tls-key", type=PATH, help="The certificate's private key.")
@click.option("--no-tls", is_flag=True, help="Serve the network unencrypted, passwords and images included.")
@click.option(
    "--tak",
    "tak_url",
    metavar="tls://HOST:PORT",
    help="Send finds and aircraft to TAK; also tcp:// or udp://.",
)
@click.option("--tak-cert", type=PATH, help="The TAK client certificate, as .p12 or PEM.")
@click.option("--tak-key", type=PATH, help="Its private key, if that is a separate PEM file.")
@click.option("--tak-ca", type=PATH, help="The TAK server's CA certificate, as PEM.")
@click.option("--tak-server-name", metavar="NAME", help="The name in the server's certificate, if not HOST.")
@click.option("--tak-password", help="The private key's password. Prefer SKYTALLY_TAK_PASSWORD.")
@add_plaintext_guard
@add_broker_options
@json_option
def command(station_dir: Path, drones: str | None, as_json: bool, **options: Any) -> None:
    """Serve the ground crew's page until stopped. Without --broker, start an embedded broker."""
    from skytally.cli.output import print_json, print_note, stdout_console
    from skytally.cli.signals import install_stop_flag
    from skytally.ground.station import Station

    drone_names = tuple(name.strip() for name in (drones or "").split(",") if name.strip())
    tak = _pop_tak_settings(options)
    stop_flag = install_stop_flag()
    with Station(StationSettings(station_dir, drones=drone_names, tak=tak, **options)) as station:
        info = _collect_startup_info(station)
        if as_json:
            print_json(info)
        else:
            stdout_console.print(_format_startup_info(info), soft_wrap=True)
        for note in station.segment_notes:
            print_note(note)
        if station.is_broker_public and not info["drone_passwords"]:
            print_note("No drone can log in yet. Name them with --drones.")
        if station.settings.no_tls and (station.is_page_public or station.is_broker_public):
            print_note("TLS is off: anyone on this network can read the passwords and the images.")
        fault = ""
        while not stop_flag.is_requested():
            time.sleep(0.2)
            service_fault = station.mqtt_service.fault_message or station.state.database.fault_message
            if fault != (fault := service_fault or station.state.tak_fault_message):
                print_note(fault or "The station has recovered.")


def _pop_tak_settings(options: dict[str, Any]) -> TakSettings | None:
    """Remove the TAK options from `options`. Raises `InputError` if any is given without --tak."""
    url, *tls_values = (
        options.pop(f"tak_{name}") for name in ("url", "cert", "key", "ca", "server_name", "password")
    )
    if url is None and any(tls_values):
        raise InputError("the --tak-* options need an address: add --tak tls://HOST:PORT")
    return None if url is None else TakSettings(url, *tls_values)


def _collect_startup_info(station: "Station") -> dict[str, Any]:
    """Return the URLs and credentials. Secrets are included only on a terminal, as other output is logged."""
    from skytally.cli.output import stdout_console
    from skytally.ground.auth import CREDENTIALS_FILE, STATION_USER

    credentials, path = station.credentials, station.settings.directory / CREDENTIALS_FILE

    def format_secret(secret: str) -> str:
        return secret if stdout_console.is_terminal else f"in {path}"

    drones = [user for user in credentials.passwords if user != STATION_USER and station.is_broker_public]
    return {
        "page": station.url,
        "page_alternatives": station.alternative_urls,
        "certificate_sha256": station.identity.fingerprint if station.identity else None,
        "crew_key": format_secret(credentials.crew_key) if station.is_page_public else None,
        "broker": station.broker_url,
        "drone_passwords": {drone: format_secret(credentials.passwords[drone]) for drone in drones},
        "observer_password": format_secret(credentials.observer_password or "")
        if station.is_broker_public
        else None,
        "pairing_files": {drone: str(path) for drone, path in station.pairing_paths.items()},
        "tak": station.settings.tak and station.settings.tak.url,
        "upload_token": format_secret(credentials.upload_token),
        "folder": str(station.settings.directory),
    }


def _format_startup_info(info: dict[str, Any]) -> str:
    lines = [
        ("Crew's page", info["page"]),
        ("  or", "  ".join(info["page_alternatives"])),
        ("  its key", info["crew_key"]),
        ("Certificate SHA-256", info["certificate_sha256"]),
        ("Broker", info["broker"]),
        *((f"  password of {drone}", password) for drone, password in info["drone_passwords"].items()),
        *((f"  pairing file of {drone}", path) for drone, path in info["pairing_files"].items()),
        ("  password of observer", info["observer_password"]),
        ("TAK", info["tak"]),
        ("Upload token", info["upload_token"]),
        ("Data", info["folder"]),
    ]
    width = max(len(label) for label, _ in lines)
    return (
        "\n".join(f"{label:{width}}  {value}" for label, value in lines if value) + "\nPress Ctrl-C to stop."
    )
