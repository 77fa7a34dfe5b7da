"""The `skytally audit` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from skytally.cli.audit_options import add_evidence_options
from skytally.cli.options import (
    FRACTION,
    PATH,
    class_map_option,
    json_option,
    label_format_option,
    unlisted_images_option,
)
from skytally.common.errors import InputError
from skytally.common.names import normalize_name
from skytally.datasets.settings import LabelFormat, UnlistedImages

if TYPE_CHECKING:
    from skytally.audit.station_evidence import StationEvidenceSource


def _parse_thresholds(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, float]:
    """Parse "T" or "NAME=T,..." into thresholds by class name. The default has the empty name."""
    entries = [entry.rpartition("=") for entry in text.split(",")] if text else []
    thresholds = {
        normalize_name(name): FRACTION.convert(value, option, context) for name, _, value in entries
    }
    if len(thresholds) < len(entries) or any(not name for name, _, _ in entries[1:]):
        raise click.BadParameter(
            f"expected one number with a decimal point, or person=0.4,car=0.6, got {text!r}"
        )
    return thresholds


@click.command()
@click.argument("paths", metavar="FLIGHT_DIR...", nargs=-1, required=True, type=PATH)
@add_evidence_options
@click.option(
    "--labels", "labels_path", type=PATH, help="Labels made later, of the footage or of the stored images."
)
@label_format_option
@unlisted_images_option
@class_map_option
@click.option(
    "--threshold",
    "thresholds",
    metavar="T|NAME=T,...",
    callback=_parse_thresholds,
    help="Rescore at a different threshold.",
)
@click.option("--report", "report_path", type=PATH, help="Write a report: one HTML file.")
@click.option(
    "--jobs",
    "process_count",
    type=click.IntRange(1, 61),
    help="Flights audited at once. [default: one per CPU core]",
)
@click.option(
    "--dask",
    "dask_address",
    metavar="ADDRESS",
    help="Audit on this Dask cluster, whose workers can read the flights.",
)
@json_option
def command(
    paths: tuple[Path, ...],
    trusted_keys: frozenset[str],
    evidence_source: "StationEvidenceSource | None",
    labels_path: Path | None,
    label_format: LabelFormat | None,
    unlisted_images: UnlistedImages | None,
    class_map: dict[str, str],
    thresholds: dict[str, float],
    report_path: Path | None,
    process_count: int | None,
    dask_address: str | None,
    as_json: bool,
) -> None:
    """Verify flight logs and recompute their metrics. A directory of flights is audited as a fleet.

    Exits 0 only if every log is sealed with a trusted key, and its records match its published metrics.
    """
    from skytally.audit.runner import audit_fleet, audit_flight
    from skytally.audit.settings import AuditSettings
    from skytally.cli import audit_view, output
    from skytally.flightlog.directory import find_flights, list_skipped_directories
    from skytally.flightlog.reader import read_flight_header

    directories = find_flights(paths) + [
        skipped for path in paths for skipped in list_skipped_directories(path)
    ]
    if labels_path and len(directories) > 1:
        raise InputError(
            f"--labels requires one flight, got {len(directories)}: frame numbers repeat across flights"
        )
    settings = AuditSettings(
        trusted_keys=trusted_keys,
        labels_path=labels_path,
        label_format=label_format,
        unlisted_images=unlisted_images,
        class_map=class_map,
        thresholds=thresholds,
    )
    if directories == list(paths) == [paths[0]] and not dask_address:
        evidence = evidence_source.fetch_evidence(read_flight_header(paths[0])) if evidence_source else None
        audit = audit_flight(paths[0], settings, evidence, report_path)
        (output.print_json if as_json else audit_view.print_flight_audit)(audit)
        passed = audit.passed
    else:
        fleet = audit_fleet(
            directories,
            settings,
            evidence_source,
            report_path,
            process_count=process_count,
            dask_address=dask_address,
            progress=output.track_progress,
        )
        (output.print_json if as_json else audit_view.print_fleet_audit)(fleet)
        passed = fleet.passed
    if report_path:
        output.print_note(f"Report: {report_path}")
    raise SystemExit(0 if passed else 1)
