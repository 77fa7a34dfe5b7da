"""Overlay a segment on the POD grid.

Only the flown part of a segment is rasterized, so that time and memory depend on the flights and not on the
segment's size.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from pyproj.enums import TransformDirection
from rasterio.features import geometry_mask
from rasterio.transform import array_bounds
from shapely.geometry.base import BaseGeometry

from skytally.coverage.grid import CoverageGrid
from skytally.coverage.looks import get_transformer
from skytally.coverage.raster import PodRaster
from skytally.coverage.segments import Segment, repeat_longitudes
from skytally.metrics.boxes import BoolArray

_MARGIN_DEG = 0.001
"""Spans the cells outside a footprint that its position error gives some POD."""
_MAX_EDGE_DEG = 0.01


@dataclass(frozen=True)
class SegmentRaster:
    """The POD raster around the flown part of one segment."""

    raster: PodRaster
    area: BaseGeometry
    """The segment, in the raster's coordinate system."""
    extent: BaseGeometry
    """The raster's outline, in the same system. No flight covered the part of `area` outside it."""
    is_inside: BoolArray
    """The cells that belong to the segment: at least one."""

    @property
    def rasterized_fraction(self) -> float:
        """The fraction of the segment that the raster spans."""
        return min(1.0, self.area.intersection(self.extent).area / self.area.area)


def build_searched_area(grid: CoverageGrid, sortie_key: str | None = None) -> BaseGeometry:
    """Return rectangles around what one sortie or all looked at, repeated beyond the antimeridian."""
    area = shapely.union_all([shapely.box(*bounds) for bounds in grid.list_searched_bounds(sortie_key)])
    return shapely.union_all(repeat_longitudes(area.buffer(_MARGIN_DEG, join_style="mitre")))


def rasterize_segment(
    grid: CoverageGrid, segment: Segment, searched_area: BaseGeometry, sortie_key: str | None = None
) -> SegmentRaster | None:
    """Return the raster of `segment` for one sortie or all. None if it is outside their `searched_area`."""
    overlap = searched_area.intersection(segment.geometry)
    if not overlap.area:
        return None
    raster = grid.compute_raster(overlap.bounds, sortie_key)
    area = project_geometry(shapely.segmentize(segment.geometry, _MAX_EDGE_DEG), raster)
    shape = raster.pod.shape
    is_inside = geometry_mask([area], shape, raster.transform, invert=True)
    if not is_inside.any():  # the segment is narrower than a cell
        is_inside = geometry_mask([area], shape, raster.transform, all_touched=True, invert=True)
    return SegmentRaster(raster, area, shapely.box(*array_bounds(*shape, raster.transform)), is_inside)


def project_geometry(geometry: BaseGeometry, raster: PodRaster, is_inverse: bool = False) -> BaseGeometry:
    """Project `geometry` from (longitude, latitude) to the coordinate system of `raster`, or back."""
    transformer = get_transformer(raster.crs.to_epsg() or 0)
    direction = TransformDirection.INVERSE if is_inverse else TransformDirection.FORWARD
    return shapely.transform(
        geometry,
        lambda points: np.column_stack(
            transformer.transform(points[:, 0], points[:, 1], direction=direction)
        ),
    )
