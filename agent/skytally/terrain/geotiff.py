"""Resamples GeoTIFFs and SRTM tiles to a prepared file, with GDAL. The flying process never imports this.

As a program, it takes the output path and the input paths, and prints an input error to standard output.
"""

import logging
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import rasterio
from numpy.typing import NDArray
from rasterio.enums import Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError, RasterioIOError
from rasterio.transform import from_origin
from rasterio.vrt import WarpedVRT
from rasterio.warp import transform_bounds

from skytally.common.errors import InputError
from skytally.geo.coordinates import compute_metres_per_degree
from skytally.geo.elevation import MAX_ELEVATION_M, MIN_ELEVATION_M
from skytally.terrain.grid_files import HGT_SUFFIX, GridLayout, read_hgt_tile, write_prepared_file

logger = logging.getLogger(__name__)

Bounds = tuple[float, float, float, float]
"""South, west, north and east, in degrees."""

MIN_SPACING_M = 5.0
"""A finer model is resampled to this, which is already below the error of the aircraft's position."""
MAX_PREPARED_BYTES = 1 << 30

_WGS84 = "EPSG:4326"
_READ_ERRORS = (RasterioError, RasterioIOError)  # unrelated classes before rasterio 1.4
_MARGIN_CELLS = 2
_STRIP_CELL_COUNT = 1 << 20
_GDAL_CACHE_MB = 32
_METRES_PER_UNIT = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 1.0),
    **dict.fromkeys(("ft", "foot", "feet", "international foot"), 0.3048),
    **dict.fromkeys(("us survey foot", "us survey feet", "foot_us", "ftus", "us-ft"), 1200 / 3937),
    "cm": 0.01,
}


@dataclass(frozen=True)
class _Source:
    """An open elevation raster. An elevation in metres is a stored value × `scale_m` + `offset_m`."""

    path: Path
    dataset: Any
    scale_m: float
    offset_m: float
    nodata: float | None
    bounds: Bounds
    lat_step_deg: float
    lon_step_deg: float


def prepare_terrain(
    paths: Sequence[Path], output_path: Path, bounds: Bounds | None = None, elevation_unit: str | None = None
) -> None:
    """Write the rasters at `paths`, cropped to `bounds`, as the prepared file `output_path`.

    `elevation_unit` overrides the files' own. Raises InputError for a file that is not an elevation model,
    an ambiguous unit, or a result that is empty or larger than `MAX_PREPARED_BYTES`.
    """
    with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_MB << 20), ExitStack() as exit_stack:
        sources = [_open_source(path, elevation_unit, exit_stack) for path in paths]
        grids = [(source, layout) for source in sources if (layout := _plan_layout(source, bounds))]
        if not grids:
            covered = ",".join(f"{value:.4f}" for value in sources[0].bounds)
            raise InputError(f"--bounds {bounds} is outside every file; {paths[0]} covers {covered}")
        if (size_bytes := sum(layout.size_bytes for _, layout in grids)) > MAX_PREPARED_BYTES:
            raise InputError(
                f"{paths[0]}: the prepared terrain would take {size_bytes >> 20} MB, above the limit of "
                f"{MAX_PREPARED_BYTES >> 20} MB; crop it with `skytally terrain --bounds`"
            )
        write_prepared_file(output_path, [layout for _, layout in grids], _resample_grids(grids, sources))


def _open_source(path: Path, elevation_unit: str | None, exit_stack: ExitStack) -> _Source:
    is_hgt = path.suffix.lower() == HGT_SUFFIX
    if is_hgt:
        read_hgt_tile(path)  # validates the name and the size, with a clearer message than GDAL's
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotGeoreferencedWarning)
            dataset = exit_stack.enter_context(rasterio.open(path, driver="SRTMHGT" if is_hgt else "GTiff"))
        if not dataset.crs or dataset.transform.is_identity:
            raise InputError(f"{path}: has no coordinate system; export it as a georeferenced GeoTIFF")
        if dataset.count > 2 or (dataset.dtypes[0] == "uint8" and dataset.scales[0] == 1):
            raise InputError(
                f"{path}: {dataset.count} bands of {dataset.dtypes[0]} are an image, not an elevation model"
            )
        crs = pyproj.CRS.from_wkt(dataset.crs.to_wkt())
        if not (crs.is_geographic or crs.is_projected):
            raise InputError(f"{path}: its coordinate system, {crs.name}, has no position on the earth")
        unit_m = _get_unit_m(path, crs, "m" if is_hgt else elevation_unit or dataset.units[0])
        scale_m, offset_m = dataset.scales[0] * unit_m, dataset.offsets[0] * unit_m
        nodata = dataset.nodata if dataset.nodata is not None else _detect_nodata(dataset, scale_m, offset_m)
        west, south, east, north = transform_bounds(dataset.crs, _WGS84, *dataset.bounds)
    except _READ_ERRORS as error:
        raise InputError(f"{path}: not a readable GeoTIFF: {error.__cause__ or error}") from error
    south, north = sorted((south, north))
    east += 360 * (east < west)
    if not -91 <= south < north <= 91:
        raise InputError(f"{path}: latitudes {south:g} to {north:g} are invalid; check its coordinate system")
    north_m, east_m = compute_metres_per_degree((south + north) / 2)
    if crs.is_geographic:
        lat_step_deg, lon_step_deg = (north - south) / dataset.height, (east - west) / dataset.width
    else:
        cell_area_m2 = (north - south) * north_m * (east - west) * east_m / dataset.height / dataset.width
        lat_step_deg, lon_step_deg = math.sqrt(cell_area_m2) / north_m, math.sqrt(cell_area_m2) / east_m
    factor = max(1.0, MIN_SPACING_M / (lat_step_deg * north_m))
    bounds = (south, west, north, east)
    return _Source(
        path, dataset, scale_m, offset_m, nodata, bounds, lat_step_deg * factor, lon_step_deg * factor
    )


def _get_unit_m(path: Path, crs: pyproj.CRS, unit_name: str | None) -> float:
    """Return the length of the elevation unit: `unit_name`, or else that of the vertical axis of `crs`."""
    remedy = "convert it with `skytally terrain --elevation-unit m` or `ft`"
    if unit_name:
        if (unit_m := _METRES_PER_UNIT.get(unit_name.strip().lower())) is None:
            raise InputError(f"{path}: unknown elevation unit {unit_name!r}; {remedy}")
        return unit_m
    if vertical_axis := next((axis for axis in crs.axis_info if axis.direction == "up"), None):
        return float(vertical_axis.unit_conversion_factor)
    if crs.is_projected and (axis := crs.axis_info[0]).unit_conversion_factor != 1:
        raise InputError(
            f"{path}: its grid is in {axis.unit_name}, but it states no elevation unit; {remedy}"
        )
    return 1.0


def _detect_nodata(dataset: Any, scale_m: float, offset_m: float) -> float | None:
    """Return the undeclared void marker of `dataset`, such as -9999, which must not be interpolated."""
    for _, window in dataset.block_windows(1):
        minimum = float(dataset.read(1, window=window).min())
        if not minimum * scale_m + offset_m >= MIN_ELEVATION_M:
            return minimum
    return None


def _plan_layout(source: _Source, bounds: Bounds | None) -> GridLayout | None:
    """Return a grid that covers `source` within `bounds` and is aligned with its cells, or None if empty."""
    source_south, source_west, source_north, source_east = source.bounds
    south, west, north, east = bounds or source.bounds
    top = math.floor((source_north - min(north, source_north)) / source.lat_step_deg)
    bottom = math.ceil((source_north - max(south, source_south)) / source.lat_step_deg)
    left = math.floor((max(west, source_west) - source_west) / source.lon_step_deg)
    right = math.ceil((min(east, source_east) - source_west) / source.lon_step_deg)
    if bottom <= top or right <= left:
        return None
    return GridLayout(
        row_count=bottom - top + 2 * _MARGIN_CELLS,
        column_count=right - left + 2 * _MARGIN_CELLS,
        north_deg=source_north - (top - _MARGIN_CELLS + 0.5) * source.lat_step_deg,
        west_deg=source_west + (left - _MARGIN_CELLS + 0.5) * source.lon_step_deg,
        lat_step_deg=source.lat_step_deg,
        lon_step_deg=source.lon_step_deg,
    )


def _resample_grids(
    grids: Sequence[tuple[_Source, GridLayout]], sources: Sequence[_Source]
) -> Iterator[NDArray[np.float32]]:
    """Yield the rows of `grids` in strips. Adjacent `sources` fill the margins, so tiles have no seams."""
    has_elevation = False
    for source, layout in grids:
        neighbours = [other for other in sources if other is not source and _is_adjacent(source, other)]
        strip_row_count = max(1, _STRIP_CELL_COUNT // layout.column_count)
        for first_row in range(0, layout.row_count, strip_row_count):
            rows = range(first_row, min(first_row + strip_row_count, layout.row_count))
            strip_m = _resample_strip(source, layout, rows)
            for neighbour in neighbours:
                strip_m = np.where(np.isnan(strip_m), _resample_strip(neighbour, layout, rows), strip_m)
            has_elevation = has_elevation or not np.isnan(strip_m).all()
            yield strip_m
    if not has_elevation:
        raise InputError(
            f"{sources[0].path}: every sample in the area is a void; use another elevation model"
        )


def _is_adjacent(source: _Source, other: _Source) -> bool:
    """Return whether `other` touches `source` and has a similar resolution, and so a similar error."""
    (south, west, north, east), margin_deg = source.bounds, _MARGIN_CELLS * source.lon_step_deg
    other_south, other_west, other_north, other_east = other.bounds
    gap_deg = max(south - other_north, other_south - north, west - other_east, other_west - east)
    return gap_deg <= margin_deg and other.lat_step_deg <= 1.5 * source.lat_step_deg


def _resample_strip(source: _Source, layout: GridLayout, rows: range) -> NDArray[np.float32]:
    """Return the elevations of `source` in metres at the `rows` of `layout`, with NaN for a void."""
    north_edge_deg = layout.north_deg - (rows.start - 0.5) * layout.lat_step_deg
    west_edge_deg = layout.west_deg - layout.lon_step_deg / 2
    try:
        with WarpedVRT(
            source.dataset,
            # With the vertical axis, GDAL would convert the elevations' unit a second time.
            src_crs=pyproj.CRS.from_wkt(source.dataset.crs.to_wkt()).to_2d().to_wkt(),
            src_nodata=source.nodata,
            crs=_WGS84,
            transform=from_origin(west_edge_deg, north_edge_deg, layout.lon_step_deg, layout.lat_step_deg),
            width=layout.column_count,
            height=len(rows),
            resampling=Resampling.bilinear,
            tolerance=0.01,
            dtype="float32",
            nodata=np.nan,
        ) as warped:
            strip_m: NDArray[np.float32] = warped.read(1) * source.scale_m + source.offset_m
    except _READ_ERRORS as error:
        raise InputError(f"{source.path}: not a readable GeoTIFF: {error.__cause__ or error}") from error
    if (strip_m > MAX_ELEVATION_M).any():
        raise InputError(
            f"{source.path}: the elevation {np.nanmax(strip_m):.0f} m is above {MAX_ELEVATION_M:.0f} m; "
            "set its nodata value, or its unit with `skytally terrain --elevation-unit`"
        )
    return np.where(strip_m >= MIN_ELEVATION_M, strip_m, np.float32(np.nan))


if __name__ == "__main__":
    try:
        prepare_terrain([Path(argument) for argument in sys.argv[2:]], Path(sys.argv[1]))
    except InputError as input_error:
        logger.debug("Preparation failed", exc_info=True)
        print(input_error)
        sys.exit(input_error.exit_status)
