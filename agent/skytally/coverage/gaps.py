"""Convert the cells of a segment whose POD is below a minimum into polygons that are worth flying.

Ground that is too narrow or too small is in no gap, but its area is reported, so that it is never hidden.
"""

import math
from collections.abc import Iterator

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio import features
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry
from shapely.geometry.polygon import orient

from skytally.coverage.raster import Cause
from skytally.coverage.result import Gap
from skytally.coverage.segment_raster import SegmentRaster, project_geometry
from skytally.coverage.segments import Segment, compute_area_m2, repeat_longitudes, wrap_longitudes
from skytally.geo.coordinates import PolygonRings
from skytally.metrics.boxes import BoolArray

MIN_GAP_WIDTH_M = 10.0
"""About twice the error of a footprint's position."""
MIN_GAP_AREA_M2 = 400.0
CAUSE_WINDOW_M = 25.0
"""A cell takes the most frequent cause within a square of this size, so that a fringe joins its gap."""


def find_gaps(
    segment: Segment, segment_raster: SegmentRaster | None, min_pod: float
) -> tuple[list[Gap], float]:
    """Return the unnumbered gaps of `segment` below `min_pod`, and the area of its slivers in m²."""
    if segment_raster is None:
        parts = shapely.get_parts(segment.geometry)
        return [_build_gap(segment, part, Cause.NOT_FLOWN, 0.0) for part in parts], 0.0
    raster, is_inside = segment_raster.raster, segment_raster.is_inside
    cell_m = abs(raster.transform.a)
    is_low = is_inside & ((raster.pod < min_pod) | ~raster.is_covered)
    is_gap, min_area_m2 = _remove_narrow_regions(is_low, math.ceil(MIN_GAP_WIDTH_M / cell_m)), MIN_GAP_AREA_M2
    if is_gap.sum() * cell_m**2 < min_area_m2 and is_low.sum() > is_inside.sum() / 2:
        is_gap, min_area_m2 = is_low, 0.0  # the segment itself is small or narrow
    causes = _smooth_causes(raster.cause, is_gap, cell_m)
    regions = [
        (shape(geometry), Cause(int(value)))
        for geometry, value in features.shapes(causes, is_gap, transform=raster.transform)
    ]
    unflown_area = segment_raster.area.difference(segment_raster.extent)
    if unflown_area.area:
        merged = shapely.union_all(
            [unflown_area, *(area for area, cause in regions if cause == Cause.NOT_FLOWN)]
        )
        regions = [region for region in regions if region[1] != Cause.NOT_FLOWN]
        regions += [(part, Cause.NOT_FLOWN) for part in shapely.get_parts(merged)]
    areas = [(area, cause) for area, cause in regions if area.area >= min_area_m2]
    labels = np.zeros(is_gap.shape, np.int32)
    if areas:
        labelled_areas = ((area, label) for label, (area, _) in enumerate(areas, 1))
        features.rasterize(labelled_areas, out=labels, transform=raster.transform)
    pod_sums = np.bincount(labels[is_gap], raster.pod[is_gap], minlength=len(areas) + 1)[1:]
    gaps = []
    for (area, cause), pod_sum in zip(areas, pod_sums.tolist(), strict=True):
        outline = project_geometry(area.simplify(0.75 * cell_m), raster, is_inverse=True)
        outline = wrap_longitudes(outline, segment.geometry.bounds[0])
        clipped_outline = outline.buffer(0).intersection(segment.geometry)
        if clipped_outline.area:
            gaps.append(_build_gap(segment, clipped_outline, cause, pod_sum * cell_m**2 / area.area))
    return gaps, float((is_low & (labels == 0)).sum() * cell_m**2)


def _build_rings(area: BaseGeometry) -> list[PolygonRings]:
    """Return the polygons of the (longitude, latitude) `area`, split at the antimeridian as RFC 7946 asks."""
    return [
        [
            [(round(lat, 7), round(lon, 7)) for lon, lat in ring.coords]
            for ring in (part.exterior, *part.interiors)
        ]
        for part in map(orient, _split_at_antimeridian(area))
    ]


def _split_at_antimeridian(area: BaseGeometry) -> Iterator[shapely.Polygon]:
    west_deg, _, east_deg, _ = area.bounds
    pieces = [area]
    if west_deg < -180 or east_deg > 180:
        world = shapely.box(-180, -90, 180, 90)
        pieces = [copy.intersection(world) for copy in repeat_longitudes(area)]
    return (part for part in shapely.get_parts(pieces) if part.area)


def _build_gap(segment: Segment, area: BaseGeometry, cause: Cause, pod: float) -> Gap:
    point = area.representative_point()
    return Gap(
        number=0,
        segment=segment.name,
        cause=cause.name.lower(),
        area_m2=round(compute_area_m2(area), 1),
        pod=round(pod, 3),
        lat_deg=round(point.y, 6),
        lon_deg=round(math.remainder(point.x, 360), 6),
        polygons=_build_rings(area),
    )


def _remove_narrow_regions(mask: BoolArray, width_cells: int) -> BoolArray:
    """Return the morphological opening of `mask`. Mirrored anchors keep an even kernel from shifting it."""
    kernel = np.ones((width_cells, width_cells), np.uint8)
    eroded = cv2.erode(mask.astype(np.uint8), kernel, anchor=(0, 0))
    return cv2.dilate(eroded, kernel, anchor=(width_cells - 1, width_cells - 1)).astype(bool) & mask


def _smooth_causes(causes: NDArray[np.uint8], is_gap: BoolArray, cell_m: float) -> NDArray[np.uint8]:
    """Return the locally most frequent cause, with regions below MIN_GAP_AREA_M2 merged into a neighbour."""
    window_size = (int(CAUSE_WINDOW_M / cell_m) | 1,) * 2
    smoothed, max_counts = np.zeros(causes.shape, np.uint8), np.zeros(causes.shape, np.uint16)
    for cause in np.unique(causes[is_gap]):
        has_cause = (is_gap & (causes == cause)).astype(np.uint8)
        counts = cv2.boxFilter(has_cause, cv2.CV_16U, window_size, normalize=False)
        smoothed[counts > max_counts] = cause
        max_counts = np.maximum(max_counts, counts)
    min_cell_count = math.ceil(MIN_GAP_AREA_M2 / cell_m**2)
    if is_gap.sum() > min_cell_count:
        smoothed = features.sieve(smoothed, min_cell_count, mask=is_gap)
    return smoothed
