"""The `skytally keys` command."""

from contextlib import closing
from pathlib import Path

import click

from skytally.cli.options import PATH, json_option
from skytally.common.errors import InputError


@click.command(context_settings={"show_default": True})
@click.option("--station-dir", type=PATH, default="station", help="The station's directory.")
@click.option("--accept", "key_prefix", metavar="KEY", help="Trust this new or changed key.")
@click.option("--out", "output_path", type=PATH, help="Write the trusted keys to this file, for --trust.")
@json_option
def command(station_dir: Path, key_prefix: str | None, output_path: Path | None, as_json: bool) -> None:
    """List, export or accept the public keys of a station's drones. The station may be running."""
    from skytally.cli import output
    from skytally.common.files import write_atomic
    from skytally.ground.database import StationDatabase, check_station_directory
    from skytally.ground.drone_keys import DroneKeyStore

    check_station_directory(station_dir)
    store = DroneKeyStore(station_dir)
    if output_path and output_path.resolve().parent == station_dir.resolve():
        raise InputError(f"--out must be outside the station's directory, got {output_path}")
    if not store.path.exists():
        with closing(StationDatabase(station_dir)) as database:
            store.migrate_database(database)
    if key_prefix is not None:
        output.print_note(f"Accepted the key of {store.accept_key(key_prefix).drone}.")
    trusted, untrusted = store.list_keys(trusted=True), store.list_keys(trusted=False)
    if output_path:
        write_atomic(output_path, store.format_trusted_keys().encode())
    if as_json:
        output.print_json(
            {
                "trusted": [entry._asdict() for entry in trusted],
                "untrusted": [entry._asdict() for entry in untrusted],
            }
        )
    elif output_path:
        output.stdout_console.print(f"Wrote {output_path} (keys: {len(trusted):,}).", soft_wrap=True)
    else:
        output.stdout_console.print(store.format_trusted_keys(), end="", soft_wrap=True)
    if not trusted:
        output.print_note("The station trusts no key yet. It records a drone's key during its first flight.")
    for entry in untrusted:
        output.print_note(
            f"Untrusted: {entry}. If the drone's preflight shows it, run: {entry.accept_command}"
        )
