"""`skytally upload`."""

from pathlib import Path

import click

from skytally.cli.link_options import add_pairing_options
from skytally.cli.options import PATH, json_option
from skytally.common.errors import CheckFailedError, InputError

# Named after the broker because a station has one certificate, so one setting serves both MQTT and HTTPS.
ca_option = click.option(
    "--broker-ca", "--ca", "ca_file", type=PATH, help="The station's certificate, to trust for https://."
)


@click.command()
@click.argument("flight_paths", metavar="[FLIGHT_DIR]...", nargs=-1, type=PATH)
@add_pairing_options
@click.option(
    "--upload-to",
    "--to",
    "location",
    required=True,
    help="The station's URL, a directory, or s3://BUCKET/PREFIX.",
)
@click.option("--token", help="The station's upload token. Prefer the SKYTALLY_TOKEN environment variable.")
@ca_option
@click.option(
    "--log-dir",
    "log_directory",
    type=PATH,
    default=Path("flights"),
    show_default=True,
    help="The directory of flights to upload, if no FLIGHT_DIR is given.",
)
@click.option(
    "--unsealed", "include_unsealed", is_flag=True, help="Do not wait for an unsealed flight to be resumed."
)
@click.option("--recheck", is_flag=True, help="Verify previously uploaded flights again.")
@json_option
def command(
    flight_paths: tuple[Path, ...],
    location: str,
    token: str | None,
    ca_file: Path | None,
    log_directory: Path,
    include_unsealed: bool,
    recheck: bool,
    as_json: bool,
) -> None:
    """Upload finished flights to the station, a directory or S3. It is resumable and safe to repeat."""
    from skytally.cli.output import print_json, print_note
    from skytally.flightlog.directory import find_flights, list_flights
    from skytally.upload.runner import FlightUploader, UploadResult

    def print_result(result: UploadResult) -> None:
        size = f" ({result.sent_bytes / 1e6:.1f} MB)" if result.sent_bytes else ""
        print_note(f"{result.flight}: {result.state}{size}" + (f": {result.reason}" if result.reason else ""))

    if not flight_paths and not log_directory.is_dir():
        raise InputError(f"{log_directory}: no such directory; give FLIGHT_DIR or --log-dir")
    directories = find_flights(flight_paths) if flight_paths else list_flights(log_directory)
    uploader = FlightUploader(
        directories, location, token, ca_file=ca_file, include_unsealed=include_unsealed, recheck=recheck
    )
    results = uploader.run(print_result)
    if as_json:
        print_json({"done": all(result.is_complete for result in results), "flights": results})
    elif not results:
        print_note(f"{log_directory} contains no flights.")
    if failed_count := sum(result.state == "failed" for result in results):
        raise CheckFailedError(f"{failed_count} of {len(results)} flights could not be uploaded")
