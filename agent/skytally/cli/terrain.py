"""The `skytally terrain` command."""

from pathlib import Path

import click

from skytally.cli.options import PATH, json_option
from skytally.common.errors import InputError


def _parse_bounds(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    message = (
        f"expected SOUTH,WEST,NORTH,EAST in decimal degrees, such as 44.2,-71.4,44.3,-71.2, got {text!r}"
    )
    try:
        south, west, north, east = map(float, text.split(","))
    except ValueError as error:
        raise click.BadParameter(message) from error
    if not (-90 <= south < north <= 90 and -180 <= west < east <= 180):
        raise click.BadParameter(message)
    return south, west, north, east


@click.command()
@click.argument("input_path", metavar="PATH", type=PATH)
@click.option("--out", "output_path", type=PATH, required=True, help="The .terrain file to write.")
@click.option(
    "--bounds", metavar="S,W,N,E", callback=_parse_bounds, help="Crop to these latitudes and longitudes."
)
@click.option(
    "--elevation-unit", type=click.Choice(["m", "ft"]), help="The unit of elevations. [default: the file's]"
)
@json_option
def command(
    input_path: Path,
    output_path: Path,
    bounds: tuple[float, float, float, float] | None,
    elevation_unit: str | None,
    as_json: bool,
) -> None:
    """Prepare a GeoTIFF, an SRTM .hgt tile or a directory of them for --terrain on the aircraft."""
    import numpy as np

    from skytally.cli import output
    from skytally.terrain.geotiff import prepare_terrain
    from skytally.terrain.grid_files import PREPARED_SUFFIX, read_prepared_file
    from skytally.terrain.loader import list_terrain_files

    if output_path.suffix.lower() != PREPARED_SUFFIX:
        raise InputError(f"--out must end in {PREPARED_SUFFIX}, got {output_path}")
    paths = [path for path in list_terrain_files(input_path) if path.suffix.lower() != PREPARED_SUFFIX]
    if not paths:
        raise InputError(f"{input_path}: already prepared; give it to --terrain")
    prepare_terrain(paths, output_path, bounds, elevation_unit)
    grids = [
        {
            "bounds_deg": [round(value, 5) for value in grid.bounds_deg],
            "spacing_m": round(grid.spacing_m, 1),
            "min_elevation_m": round(float(np.fmin.reduce(grid.samples, axis=None)), 1),
            "max_elevation_m": round(float(np.fmax.reduce(grid.samples, axis=None)), 1),
            "void_fraction": round(float(np.isnan(grid.samples[2:-2, 2:-2]).mean()), 4),
        }
        for grid in read_prepared_file(output_path)
    ]
    if as_json:
        output.print_json({"path": str(output_path), "grids": grids})
        return
    line = (
        "{bounds_deg}: {min_elevation_m:.0f} to {max_elevation_m:.0f} m, "
        "{spacing_m:g} m between samples, {void_fraction:.1%} void"
    )
    lines = [
        f"Wrote {output_path} ({output_path.stat().st_size / 1e6:.1f} MB).",
        *map(line.format_map, grids),
    ]
    output.stdout_console.print("\n".join(lines), soft_wrap=True, markup=False)
