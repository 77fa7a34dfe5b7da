"""Read search segments: the named polygons of a map file.

- Every polygon and every closed line is a segment. Markers, folders and open lines are not.
- An outline that crosses itself is repaired only if that barely changes its area. Otherwise the intended
  ground is ambiguous, and the error names the feature.
- Longitudes are continuous within a segment, so one that crosses the antimeridian extends beyond ±180°.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyproj
import shapely
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry
from shapely.geometry.polygon import orient

from skytally.common.errors import InputError
from skytally.common.files import read_bytes
from skytally.common.names import format_names
from skytally.coverage.segment_formats import MAX_FILE_BYTES, FileFeature, Vertices, decode_features
from skytally.datasets.parsing import error_context
from skytally.geo.coordinates import LatLon

logger = logging.getLogger(__name__)

MAX_SEGMENT_COUNT = 1000
MAX_SEGMENT_EXTENT_M = 50_000.0
"""The limit of the diagonal of a segment's bounding box. A larger one usually has a stray vertex."""
MAX_RING_VERTEX_COUNT = 50_000
MIN_SEGMENT_AREA_M2 = 1.0
MAX_LOOP_AREA_FRACTION = 0.02
"""The largest fraction of a ring's area that may lie in loops, as freehand drawing leaves them."""
MAX_CLOSING_DISTANCE_M = 50.0
MAX_CLOSING_FRACTION = 0.05
"""A line is closed if its ends are within both this fraction of its length and MAX_CLOSING_DISTANCE_M."""

_ELLIPSOID = pyproj.Geod(ellps="WGS84")


@dataclass(frozen=True)
class Segment:
    """A search segment."""

    name: str
    geometry: BaseGeometry
    """A valid polygon or multipolygon in (longitude, latitude), WGS 84."""

    @property
    def area_m2(self) -> float:
        """The horizontal area on the ellipsoid."""
        return compute_area_m2(self.geometry)

    def compute_distance_m(self, position: LatLon) -> float:
        """Return the distance from the segment's centroid to `position`."""
        centroid = self.geometry.centroid
        return float(_ELLIPSOID.inv(centroid.x, centroid.y, position[1], position[0])[2])


@dataclass(frozen=True)
class SegmentFile:
    """The segments of a file, with unique names, and a note for whatever was skipped, repaired or renamed."""

    segments: list[Segment] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_segments(path: Path) -> SegmentFile:
    """Read the segments in the file at `path`. Raise InputError as `parse_segments` does."""
    return parse_segments(read_bytes(path, MAX_FILE_BYTES), str(path))


def parse_segments(data: bytes, file_name: str) -> SegmentFile:
    """Return the segments in `data`: GeoJSON, KML, KMZ or GPX. `file_name` is used in messages only.

    Raise InputError, naming the feature, if one is invalid or there is no segment.
    """
    features = decode_features(data, file_name)
    has_polygons = any(feature.polygons for feature in features)
    result = SegmentFile()
    skipped_lines = []
    segments_by_name: dict[str, Segment] = {}
    for feature in features:
        if feature.lines and not feature.polygons:
            with error_context(f"{file_name}: {feature}"):
                skip_reason = _find_skip_reason(feature, has_polygons)
            if skip_reason:
                skipped_lines.append(f"{feature}, {skip_reason}")
                continue
        if not (polygons := feature.polygons or [[line] for line in feature.lines]):
            continue
        with error_context(f"{file_name}: {feature}"):
            geometry, is_repaired = _build_geometry(polygons)
        name = base_name = feature.name or f"Segment {len(segments_by_name) + 1}"
        if name in segments_by_name and segments_by_name[name].geometry.equals(geometry):
            continue
        suffix = 1
        while name in segments_by_name:
            suffix += 1
            name = f"{base_name} ({suffix})"
        if name != base_name:
            result.notes.append(f"{file_name}: {feature} repeats a name, and is listed as {name!r}.")
        if is_repaired:
            result.notes.append(f"{file_name}: {feature} crosses itself slightly; its loops are included.")
        segments_by_name[name] = Segment(name, geometry)
        if len(segments_by_name) > MAX_SEGMENT_COUNT:
            raise InputError(f"{file_name}: has more than the limit of {MAX_SEGMENT_COUNT:,} segments")
    skipped_text = format_names(skipped_lines, 4)
    if not segments_by_name:
        content = f"skipped: {skipped_text}" if skipped_lines else f"features: {len(features)}"
        raise InputError(f"{file_name}: has no polygon or closed line to use as a segment ({content})")
    if skipped_lines:
        result.notes.append(f"{file_name}: not segments: {skipped_text}.")
    result.segments.extend(segments_by_name.values())
    logger.info("Read %d segments from %s", len(result.segments), file_name)
    return result


def compute_area_m2(geometry: BaseGeometry) -> float:
    """Return the area on the ellipsoid of a polygon or multipolygon in (longitude, latitude)."""
    polygons = (orient(part) for part in shapely.get_parts(geometry) if part.area)
    return sum(_ELLIPSOID.geometry_area_perimeter(polygon)[0] for polygon in polygons)


@lru_cache(8)  # the table asks for one segment once for each sortie
def repeat_longitudes(geometry: BaseGeometry) -> list[BaseGeometry]:
    """Return `geometry` and its copies 360° west and east, for comparisons across the antimeridian."""
    return [translate(geometry, shift_deg) for shift_deg in (-360, 0, 360)]


def wrap_longitudes(geometry: BaseGeometry, reference_lon_deg: float) -> BaseGeometry:
    """Return `geometry` with each longitude within 180° of `reference_lon_deg`."""
    return shapely.transform(
        geometry, lambda points: points - (360, 0) * np.round((points - reference_lon_deg) / 360)
    )


def _find_skip_reason(feature: FileFeature, has_polygons: bool) -> str:
    """Return why the lines of `feature` are not a segment, or "" if they are."""
    if feature.is_recorded_track and has_polygons:
        return "a recorded track"
    for line in feature.lines:
        if len(line) < 4:
            return "an open line"
        _check_positions(line)
        closing_distance_m = _ELLIPSOID.inv(*line[0], *line[-1])[2]
        length_m = _ELLIPSOID.geometry_length(shapely.LineString(line))
        if closing_distance_m > min(MAX_CLOSING_DISTANCE_M, MAX_CLOSING_FRACTION * length_m):
            return f"a line whose ends are {closing_distance_m:,.0f} m apart"
        if feature.is_recorded_track:
            try:
                _fill_ring(line, line[0][0])
            except ValueError:
                logger.debug("The track of %s is not an outline", feature, exc_info=True)
                return "a recorded track"
    return ""


def _build_geometry(polygons: Sequence[Sequence[Vertices]]) -> tuple[BaseGeometry, bool]:
    """Return the union of `polygons`, and whether a ring was repaired. Raise ValueError if one is invalid."""
    if not all(rings and rings[0] for rings in polygons):
        raise ValueError("a polygon has no coordinates")
    reference_lon_deg = polygons[0][0][0][0]
    parts, is_repaired = [], False
    for rings in polygons:
        areas, repair_flags = zip(*(_fill_ring(ring, reference_lon_deg) for ring in rings), strict=True)
        if any(not shapely.relate_pattern(areas[0], hole, "T********") for hole in areas[1:]):
            raise ValueError("a hole lies outside its polygon; save separate areas as a MultiPolygon")
        parts.append(areas[0].difference(shapely.union_all(areas[1:])) if areas[1:] else areas[0])
        is_repaired |= any(repair_flags)
    geometry = shapely.union_all(parts)
    if (extent_m := _ELLIPSOID.inv(*geometry.bounds)[2]) > MAX_SEGMENT_EXTENT_M:
        raise ValueError(
            f"it spans {extent_m / 1000:,.0f} km, more than the limit of {MAX_SEGMENT_EXTENT_M / 1000:g} km; "
            "correct any stray vertex, or divide it"
        )
    if compute_area_m2(geometry) < MIN_SEGMENT_AREA_M2:
        raise ValueError(f"its area must be at least {MIN_SEGMENT_AREA_M2:g} m²")
    return geometry, is_repaired


def _fill_ring(ring: Vertices, reference_lon_deg: float) -> tuple[BaseGeometry, bool]:
    """Return the area that `ring` encloses, within 180° of `reference_lon_deg`, and whether it had loops."""
    if not 3 <= (vertex_count := len(set(ring))) <= MAX_RING_VERTEX_COUNT:
        raise ValueError(
            f"a ring needs 3 to {MAX_RING_VERTEX_COUNT:,} distinct vertices, got {vertex_count:,}"
        )
    _check_positions(ring)
    polygon = wrap_longitudes(shapely.Polygon(ring), reference_lon_deg)
    if polygon.is_valid:
        return polygon, False
    faces = shapely.get_parts(shapely.polygonize([shapely.union_all([polygon.boundary])]))
    if not len(faces):
        raise ValueError("its vertices lie on one line, so it encloses no area")
    areas = shapely.area(faces)
    if areas.max() < (1 - MAX_LOOP_AREA_FRACTION) * areas.sum():
        raise ValueError(
            f"its outline crosses itself, so its area is ambiguous: {shapely.is_valid_reason(polygon)}; "
            "redraw it without a crossing"
        )
    return shapely.union_all(faces), True


def _check_positions(vertices: Vertices) -> None:
    """Raise ValueError, with the likely cause, unless each vertex is a longitude and a latitude."""
    for lon_deg, lat_deg in vertices:
        if abs(lon_deg) <= 360 and abs(lat_deg) <= 90:
            continue
        if not math.isfinite(lon_deg + lat_deg):
            fix = "both must be finite numbers"
        elif abs(lon_deg) <= 90 and abs(lat_deg) <= 180:
            fix = "they seem to be swapped"
        else:
            fix = "if they are projected, such as UTM, export in WGS 84 (EPSG:4326)"
        raise ValueError(
            f"expected a longitude in [-180, 180] and a latitude in [-90, 90], "
            f"got {lon_deg:.10g} and {lat_deg:.10g}; {fix}"
        )
