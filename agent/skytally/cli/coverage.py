"""The `skytally coverage` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from skytally.cli import output
from skytally.cli.audit_options import add_evidence_options
from skytally.cli.options import PATH, POSITIVE, FiniteFloatRange, canopy_units_option, json_option
from skytally.common.errors import CheckFailedError
from skytally.common.names import format_names
from skytally.coverage import formatting
from skytally.coverage.result import (
    DEFAULT_MIN_POD,
    DEFAULT_ROUTE_LENGTH_M,
    MIN_PLAN_HEIGHT_M,
    CoverageResult,
    SegmentCoverage,
)

if TYPE_CHECKING:
    from skytally.audit.station_evidence import StationEvidenceSource
    from skytally.coverage.canopy import CanopyUnits

MAX_PRINTED_GAP_COUNT = 10


@click.command()
@click.argument("paths", metavar="FLIGHT_DIR...", type=PATH, nargs=-1, required=True)
@click.option(
    "--segments",
    "segments_path",
    type=PATH,
    help="The search segments: GeoJSON (as from CalTopo), KML, KMZ or GPX. [default: the area flown]",
)
@click.option("--terrain", "terrain_path", type=PATH, help="An elevation file, or a directory of them.")
@click.option("--canopy", "canopy_path", type=PATH, help="A GeoTIFF of canopy cover, which lowers POD.")
@canopy_units_option
@click.option(
    "--min-pod",
    type=FiniteFloatRange(0, 1, min_open=True, max_open=True),
    default=DEFAULT_MIN_POD,
    show_default=True,
    help="Ground below this POD is a gap.",
)
@click.option("--out", "output_paths", type=PATH, multiple=True, help="A file to write. May be repeated.")
@click.option(
    "--plan-height-m",
    type=FiniteFloatRange(MIN_PLAN_HEIGHT_M, 500),
    help="The plan's height above ground. [default: that of the last flight]",
)
@click.option(
    "--plan-length-m",
    type=POSITIVE,
    default=DEFAULT_ROUTE_LENGTH_M,
    show_default=True,
    help="The maximum length of the plan's route, including the return.",
)
@click.option(
    "--flat-ground",
    "is_ground_flat",
    is_flag=True,
    help="Allow a plan without --terrain: no ground on its route is above the take-off point.",
)
@add_evidence_options
@json_option
def command(
    paths: tuple[Path, ...],
    segments_path: Path | None,
    terrain_path: Path | None,
    canopy_path: Path | None,
    canopy_units: "CanopyUnits | None",
    min_pod: float,
    output_paths: tuple[Path, ...],
    plan_height_m: float | None,
    plan_length_m: float,
    is_ground_flat: bool,
    trusted_keys: frozenset[str],
    evidence_source: "StationEvidenceSource | None",
    as_json: bool,
) -> None:
    """Compute the probability of detection (POD) per search segment, and the gaps to fly again.

    Each FLIGHT_DIR is a flight, or a directory of flights. The suffix of --out selects its content:

    \b
    .geojson, .kml   the gaps
    .plan            a QGroundControl route over the largest gaps, to review
    .tif             the POD grid
    .html            a one-page debrief
    """
    from skytally.coverage.mission import MissionSettings
    from skytally.coverage.runner import CoverageSettings, run_coverage

    settings = CoverageSettings(
        segments_path=segments_path,
        terrain_path=terrain_path,
        canopy_path=canopy_path,
        canopy_units=canopy_units,
        min_pod=min_pod,
        output_paths=output_paths,
        mission=MissionSettings(
            height_m=plan_height_m, max_length_m=plan_length_m, is_ground_flat=is_ground_flat
        ),
        trusted_keys=trusted_keys,
    )
    result = run_coverage(paths, settings, evidence_source, output.track_progress)
    if as_json:
        output.print_json(result)
    else:
        print_coverage(result)
    for note in (*result.notes, *(f"Wrote {path}." for path in output_paths)):
        output.print_note(note)
    if failed_ids := [sortie.flight_id for sortie in result.sorties if sortie.no_pod_reason]:
        raise CheckFailedError(
            f"{format_names(failed_ids)}: no POD, because verification failed. Run `skytally audit` for the "
            "cause; if the key is unknown here, pass --trust or --station"
        )


def print_coverage(result: CoverageResult) -> None:
    """Print the segment table, the largest gaps and the conditions of `result`."""
    rows = []
    for row in result.segments:
        rows.append((row.name, formatting.format_area(row.area_m2), *_format_cells(row)))
        if len(result.sorties) > 1:
            rows += ((f"  {sortie.flight_id}", "", *_format_cells(sortie)) for sortie in row.sorties)
    header = ("segment", "area", "covered", "POD", "basis", "sweep width", "unreviewed alerts", "confirmed")
    console = output.stdout_console
    console.print(output.build_table("Probability of detection", header, rows), "")
    gaps = result.gaps[:MAX_PRINTED_GAP_COUNT]
    gap_rows = (
        (
            gap.number,
            gap.segment,
            formatting.format_cause(gap.cause),
            formatting.format_area(gap.area_m2),
            f"{gap.lat_deg:.5f}, {gap.lon_deg:.5f}",
        )
        for gap in gaps
    )
    if gaps:
        title = f"Fly again: ground below {formatting.format_percent(result.min_pod)} POD"
        console.print(
            output.build_table(title, ("gap", "segment", "cause", "area", "position"), gap_rows), ""
        )
    for sentence in (
        *formatting.describe_remainder(result, len(gaps)),
        *formatting.describe_conditions(result),
    ):
        console.print(sentence, soft_wrap=True)


def _format_cells(row: SegmentCoverage) -> tuple[object, ...]:
    return (
        formatting.format_percent(row.covered_fraction),
        formatting.format_pod(row),
        formatting.format_basis(row),
        formatting.format_sweep_width(row),
        row.unreviewed_alerts,
        row.confirmed_finds,
    )
