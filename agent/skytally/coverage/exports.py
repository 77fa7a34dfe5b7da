"""Write the gaps as map features and the POD grid as a GeoTIFF. Both carry the conditions of the result."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
import shapely

from skytally.common.errors import InputError
from skytally.coverage.formatting import describe_conditions, format_area, format_cause, format_percent
from skytally.coverage.grid import CoverageGrid
from skytally.coverage.raster import Cause
from skytally.coverage.result import CoverageResult
from skytally.coverage.segment_raster import build_searched_area
from skytally.coverage.segments import Segment, wrap_longitudes
from skytally.reports.geo_formats import MapFeature

CAUSE_COLOURS = {
    "not_flown": "#d55e00",
    "hidden_by_terrain": "#7a3db8",
    "too_high": "#0072b2",
    "poor_detection": "#b8860b",
    "no_camera_signal": "#17212b",
}
_BAND_NAMES = ("pod", "low", "high", "is_covered", "is_measured", "is_assumed_flat", "cause")


def build_gap_features(result: CoverageResult) -> list[MapFeature]:
    """Return a feature for each gap in `result`, largest first."""
    rows, conditions = {row.name: row for row in result.segments}, " ".join(describe_conditions(result))
    title_prefix = "SIMULATED " * result.simulated
    return [
        MapFeature(
            kind="gap",
            title=f"{title_prefix}Gap {gap.number} in {gap.segment}: {format_cause(gap.cause)}",
            description=f"{format_area(gap.area_m2)} with a mean POD of {format_percent(gap.pod)} "
            f"({rows[gap.segment].pod_basis}), below {format_percent(result.min_pod)}. {conditions}",
            colour=CAUSE_COLOURS[gap.cause],
            polygons=gap.polygons,
            properties={
                "gap": gap.number,
                "segment": gap.segment,
                "cause": gap.cause,
                "area_m2": gap.area_m2,
                "pod": gap.pod,
                "pod_basis": rows[gap.segment].pod_basis,
                "assumed_flat": bool(rows[gap.segment].assumed_flat_fraction),
                "canopy_considered": result.canopy_considered,
                "simulated": result.simulated,
            },
        )
        for gap in result.gaps
    ]


def write_geotiff(
    grid: CoverageGrid, segments: Sequence[Segment], result: CoverageResult, path: Path
) -> None:
    """Write the cumulative grid of the flown part of `segments`, one named band per layer.

    Raise InputError if no part was flown.
    """
    reference_lon_deg = segments[0].geometry.bounds[0] if segments else 0.0
    segment_area = shapely.union_all(
        [wrap_longitudes(entry.geometry, reference_lon_deg) for entry in segments]
    )
    overlap = build_searched_area(grid).intersection(segment_area.envelope)
    if not overlap.area:
        raise InputError("cannot write a GeoTIFF: no verified flight covered ground in any segment")
    raster = grid.compute_raster(overlap.bounds)
    height, width = raster.pod.shape
    layout = {"count": len(_BAND_NAMES), "dtype": "float32", "compress": "deflate", "interleave": "band"}
    with rasterio.open(
        path, "w", "GTiff", width, height, crs=raster.crs, transform=raster.transform, **layout
    ) as file:
        for band, name in enumerate(_BAND_NAMES, 1):
            file.write(getattr(raster, name).astype(np.float32), band)
            file.set_band_description(band, name)
        file.update_tags(
            TIFFTAG_IMAGEDESCRIPTION=" ".join(describe_conditions(result)),
            canopy_considered=str(result.canopy_considered).lower(),
            simulated=str(result.simulated).lower(),
            causes=", ".join(f"{cause.value}={cause.name.lower()}" for cause in Cause),
        )
