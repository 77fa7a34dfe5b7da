"""The ground that a camera sees on an elevation model: the footprint, and the parts that the terrain hides.

Polygons are built in metres from the nadir, with x east and y north. Unknown ground is never seen.
"""

import math

import numpy as np
import shapely

from skytally.geo.coordinates import LatLon, offset_position
from skytally.geo.elevation import ComplexPoints, ElevationModel, find_first_crossings
from skytally.geo.geolocation import MAX_COVERAGE_RANGE_RATIO, CameraView, ImageSize, compute_coverage_cone
from skytally.schema.pose import PoseErrors

MAX_HIDDEN_POLYGON_COUNT = 6
"""More are merged by their convex hull, which bounds the size of a track point."""

MIN_GRAZING_GRADIENT = 0.15
"""A line of sight that meets the ground at a smaller gradient may be blocked by unmapped relief."""
MARGIN_STD_DEVS = 0.5
"""Ridges are raised, and the height for the range limit is lowered, by this multiple of its error."""

_OUTLINE_RAY_COUNT = 64
_SECTOR_COUNT = 80
_RING_COUNT = 224
_TOLERANCE_RATIO = 0.01
"""The tolerance of simplification, as a fraction of the square root of the footprint's area."""
_MIN_DOWN = -0.95
_UNIT_CIRCLE = np.exp(1j * np.arange(24) * math.tau / 24)


def compute_terrain_footprint(
    view: CameraView, image_size: ImageSize
) -> tuple[list[LatLon], list[list[LatLon]], bool]:
    """Return the footprint of `view`, its hidden polygons, and whether unknown ground truncated it.

    As on flat ground, it ends at `MAX_COVERAGE_RANGE_RATIO` times the height above ground. Ground that is
    visible only if the model has no error counts as hidden.
    """
    terrain, altitude_m = view.terrain, view.pose.altitude_m
    assert terrain is not None and altitude_m is not None
    if not len(corners := compute_coverage_cone(view, image_size)):
        return [], [], False
    edge_ray_count = math.ceil(_OUTLINE_RAY_COUNT / len(corners))
    rays = np.linspace(corners, np.roll(corners, -1, axis=0), edge_ray_count, endpoint=False, axis=1)
    rays = rays.reshape(-1, 3).T / np.linalg.norm(rays, axis=2).ravel()
    # The outline of an image that includes the zenith does not enclose the ground in it.
    if (np.cross(rays.T, np.roll(rays.T, -1, axis=0))[:, 2] < 0).all() or rays[2].min() < _MIN_DOWN:
        return [], [], False
    distances_m, is_unknown = find_first_crossings(terrain.compute_clearances_m(view.nadir, altitude_m, rays))
    margin_m = min(MARGIN_STD_DEVS * (view.pose.errors or PoseErrors()).height_m, view.height_m / 2)
    max_range_m = MAX_COVERAGE_RANGE_RATIO * (view.height_m - margin_m)
    horizontal = rays[0] + 1j * rays[1]
    # Rays end beyond the range limit, so that the intersection removes the slivers between those that miss.
    outline_m = horizontal * np.minimum(distances_m, 2 * max_range_m / np.maximum(abs(horizontal), 1e-9))
    is_truncated = bool((is_unknown & (abs(outline_m) < max_range_m)).any())
    in_range = shapely.make_valid(_build_polygon(outline_m)) & _build_polygon(_UNIT_CIRCLE * max_range_m)
    footprint = max(_list_polygons(in_range), key=lambda polygon: polygon.area, default=None)
    if footprint is None or footprint.area < 1e-3:
        return [], [], is_truncated
    tolerance_m = _TOLERANCE_RATIO * math.sqrt(footprint.area)
    hidden = [
        polygon
        for shadow in _compute_shadows(terrain, view.nadir, altitude_m, footprint, margin_m)
        for polygon in _list_polygons(shapely.intersection(shadow, footprint))
        if polygon.area > (3 * tolerance_m) ** 2
    ]
    hidden.sort(key=lambda polygon: -polygon.area)
    if len(hidden) > MAX_HIDDEN_POLYGON_COUNT:
        last_index = MAX_HIDDEN_POLYGON_COUNT - 1
        hidden[last_index:] = _list_polygons(shapely.MultiPolygon(hidden[last_index:]).convex_hull)
    return (
        _convert_to_ring(footprint, view.nadir, tolerance_m),
        [_convert_to_ring(polygon, view.nadir, tolerance_m) for polygon in hidden],
        is_truncated,
    )


def _compute_shadows(
    terrain: ElevationModel, nadir: LatLon, altitude_m: float, footprint: shapely.Polygon, margin_m: float
) -> list[shapely.Geometry]:
    """Return the hidden ground around `footprint`, by a radial sweep of the horizon from the nadir.

    A line of sight must clear the terrain by `margin_m`, and meet the ground at `MIN_GRAZING_GRADIENT`.
    Each half of the sweep is one geometry, so that a shadow all around a summit has no hole.
    """
    vertices_m = _get_vertices_m(footprint)
    bearings_rad = np.unwrap(np.angle(vertices_m))
    span_rad = math.tau if footprint.intersects(shapely.Point(0, 0)) else min(np.ptp(bearings_rad), math.tau)
    edges = np.exp(1j * (bearings_rad.min() + np.linspace(0, span_rad, 2 * _SECTOR_COUNT + 1)))
    ring_width_m = abs(vertices_m).max() / _RING_COUNT
    ranges_m = (np.arange(_RING_COUNT) + 0.5) * ring_width_m
    rises_m = terrain.get_offset_elevations_m(nadir, np.outer(edges[1::2], ranges_m)) - altitude_m
    tangents = rises_m / ranges_m
    is_hidden = ~(tangents >= np.maximum.accumulate(tangents, axis=1))  # a NaN hides everything behind it
    is_hidden[:, 1:] |= np.diff(tangents) < MIN_GRAZING_GRADIENT * np.diff(np.log(ranges_m))
    # Nearer than `lag` rings to its end, a line of sight that is steep enough has less than the margin.
    lag = 1 + math.ceil(margin_m / MIN_GRAZING_GRADIENT / ring_width_m)
    raised_horizons = np.maximum.accumulate(tangents + margin_m / ranges_m, axis=1)
    is_hidden[:, lag:] |= tangents[:, lag:] < raised_horizons[:, :-lag]
    sectors, rings = np.diff(is_hidden, axis=1, prepend=False, append=False).nonzero()
    if not len(sectors):
        return []
    sectors, near_m, far_m = sectors[::2], rings[::2] * ring_width_m, rings[1::2] * ring_width_m
    # Adjacent wedges overlap slightly, so that rounding leaves no gap between them.
    left, right = edges[2 * sectors] * np.exp(-1e-6j), edges[2 * sectors + 2] * np.exp(1e-6j)
    corners_m = np.stack([left * near_m, left * far_m, right * far_m, right * near_m], axis=1)
    wedges = np.asarray(shapely.polygons(np.stack([corners_m.imag, corners_m.real], axis=-1)))
    is_first_half = sectors < _SECTOR_COUNT // 2
    return [shapely.union_all(wedges[is_first_half]), shapely.union_all(wedges[~is_first_half])]


def _build_polygon(vertices_m: ComplexPoints) -> shapely.Polygon:
    return shapely.Polygon(np.stack([vertices_m.imag, vertices_m.real], axis=1))


def _get_vertices_m(polygon: shapely.Polygon) -> ComplexPoints:
    """Return the closed exterior ring of `polygon`, as north + j × east."""
    return shapely.get_coordinates(polygon.exterior) @ np.array([1j, 1])


def _list_polygons(geometry: shapely.Geometry) -> list[shapely.Polygon]:
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return [part for part in parts if isinstance(part, shapely.Polygon) and not part.is_empty]


def _convert_to_ring(polygon: shapely.Polygon, nadir: LatLon, tolerance_m: float) -> list[LatLon]:
    """Return the positions of the simplified exterior of `polygon`, without the closing vertex."""
    (simplified,) = _list_polygons(shapely.Polygon(polygon.exterior).simplify(tolerance_m))
    return [offset_position(nadir, vertex_m) for vertex_m in _get_vertices_m(simplified)[:-1].tolist()]
