"""The `skytally export` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from skytally.cli import output
from skytally.cli.audit_options import add_evidence_options
from skytally.cli.options import PATH, json_option
from skytally.common.errors import CheckFailedError

if TYPE_CHECKING:
    from skytally.audit.station_evidence import StationEvidenceSource

_FORMATS = (
    "coco",
    "jsonl",
    "csv",
    "parquet",
    "geojson",
    "kml",
    "kmz",
    "gpx",
    "coco-set",
    "yolo",
    "cvat",
    "label-studio",
)
_TABLES = ("detections", "frames", "labels", "finds", "flights")
_FAILED_INTEGRITY_STATES = ("damaged", "altered")


@click.command()
@click.argument("paths", metavar="FLIGHT_DIR...", type=PATH, nargs=-1, required=True)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(_FORMATS, case_sensitive=False),
    metavar="FORMAT",
    required=True,
    help="One of the formats above.",
)
@click.option(
    "--out", "output_path", type=PATH, required=True, help="The file, or the new directory, to write."
)
@click.option(
    "--table",
    type=click.Choice(_TABLES),
    default=_TABLES[0],
    show_default=True,
    help="The table to write as csv.",
)
@add_evidence_options
@json_option
def command(
    paths: tuple[Path, ...],
    format_name: str,
    output_path: Path,
    table: str,
    trusted_keys: frozenset[str],
    evidence_source: "StationEvidenceSource | None",
    as_json: bool,
) -> None:
    """Export flights for other tools. Each FLIGHT_DIR is a flight, or a directory of flights.

    \b
    coco                 one flight's detections, as a COCO results list
    jsonl                every record of the log
    csv, parquet         tables of detections, frames, labels, finds and flights
    geojson, kml, gpx    finds, the track and the covered ground
    kmz                  the same in folders, with each find's image
    coco-set, yolo       spot-checked frames with their labels, to train on
    cvat, label-studio   unlabelled frames, with detections as pre-annotations
    """
    from skytally.export.runner import export_flights

    result = export_flights(
        paths,
        format_name,
        output_path,
        table=table,
        trusted_keys=trusted_keys,
        evidence_source=evidence_source,
        progress=output.track_progress,
    )
    for reason, count in result.left_out.items():
        output.print_note(f"Omitted: {reason}: {count:,}.")
    for note in result.notes:
        output.print_note(note)
    for flight_id, integrity in result.integrity.items():
        if integrity == "unsealed":
            output.print_note(
                f"{flight_id} is still flying or ended abruptly: its last records may be missing."
            )
    if as_json:
        output.print_json(result)
    else:
        counts = ", ".join(f"{item_type}: {count:,}" for item_type, count in result.written.items())
        output.stdout_console.print(f"Wrote {output_path} ({counts or 'no rows'}).", soft_wrap=True)
    if failures := [
        f"{flight_id} is {state}"
        if state in _FAILED_INTEGRITY_STATES
        else f"{flight_id} has an untrusted key (see --trust)"
        for flight_id, state in result.integrity.items()
        if state in _FAILED_INTEGRITY_STATES or not result.key_trusted[flight_id]
    ]:
        raise CheckFailedError(
            f"{', '.join(failures)}: run `skytally audit` for the cause before relying on the export"
        )
