"""Build the geometry of a flight's map: its track, the covered ground and its finds.

- The track is split at gaps in the positions, because a straight line there would be an interpolation.
- Coverage excludes ground that the terrain hides, and separates ground that was assumed flat.
"""

import cmath
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.polygon import orient

from skytally.geo.coordinates import LatLon, PolygonRings, compute_metres_per_degree, offset_position
from skytally.schema.records import LEG_SPAN, Find, TrackPoint

MAX_TRACK_GAP_S = 5.0
"""The track breaks at a longer interval between two points, and between legs."""
MAX_STILL_INTERVAL_S = 30.0
"""The limit between two consecutive frames, such as stills, since nothing between them was lost."""

_CIRCLE_VERTEX_COUNT = 36
_BATCH_POINT_COUNT = 256
_TOLERANCE_M = 0.1
"""Coverage is simplified and eroded by this much, so that unobserved ground is never shown as searched."""


class SegmentedPoint(NamedTuple):
    """A track point and the index of its continuous segment, which remains valid after subsampling."""

    segment_index: int
    point: TrackPoint


class TrackSegmenter:
    """Assigns the track points of one flight, in log order, to continuous segments."""

    def __init__(self) -> None:
        self._previous: TrackPoint | None = None
        self._segment_index = 0

    def assign_segment(self, point: TrackPoint) -> SegmentedPoint:
        """Return `point` with its segment, which is new after a gap or a leg boundary."""
        previous, self._previous = self._previous, point
        if previous and _is_track_gap(previous, point):
            self._segment_index += 1
        return SegmentedPoint(self._segment_index, point)


def _is_track_gap(previous: TrackPoint, point: TrackPoint) -> bool:
    is_next_frame = previous.view and point.view and point.view.frame == previous.view.frame + 1
    max_interval_s = MAX_STILL_INTERVAL_S if is_next_frame else MAX_TRACK_GAP_S
    interval_s = abs(get_time_s(point) - get_time_s(previous))
    return interval_s > max_interval_s or get_leg(point) != get_leg(previous)


def get_time_s(point: TrackPoint) -> float:
    """Return the capture time of `point`. One from an earlier release has only the time of logging."""
    return point.t_s if point.at_s is None else point.at_s


def get_leg(point: TrackPoint) -> int:
    """Return the index of the leg in which `point` was logged."""
    return (point.view.frame if point.view else point.seq) // LEG_SPAN  # a resumed recording has no gap


class FindLocation(NamedTuple):
    """A find's position and its error radius, which is None if the position is the aircraft's."""

    point: LatLon
    radius_m: float | None

    def build_error_circle(self) -> PolygonRings | None:
        """Return the polygon of the error radius, or None if there is no radius."""
        if not self.radius_m:
            return None
        angles_rad = (-math.tau * index / _CIRCLE_VERTEX_COUNT for index in range(_CIRCLE_VERTEX_COUNT))
        ring = [offset_position(self.point, cmath.rect(self.radius_m, angle_rad)) for angle_rad in angles_rad]
        return [[*ring, ring[0]]]


@dataclass(frozen=True)
class FlightMap:
    """The geometry of one flight, in WGS 84."""

    track_lines: list[list[TrackPoint]]
    """The continuous segments that have at least two points."""
    find_locations: dict[int, FindLocation]
    """By find number. A find without a position is absent."""


def build_flight_map(track: Sequence[SegmentedPoint], finds: Iterable[Find]) -> FlightMap:
    """Return the map of `track`, which may be subsampled, and of the latest record of each of `finds`."""
    segments = (
        [point for _, point in group] for _, group in groupby(track, lambda entry: entry.segment_index)
    )
    return FlightMap(
        track_lines=[segment for segment in segments if len(segment) > 1],
        find_locations={
            find.find: FindLocation((find.place.lat_deg, find.place.lon_deg), find.place.radius_m)
            for find in finds
            if find.place
        },
    )


class Coverage(NamedTuple):
    """The ground that processed frames covered. The two parts do not overlap."""

    on_terrain: list[PolygonRings]
    """Projected onto an elevation model."""
    assumed_flat: list[PolygonRings]


class CoverageUnion:
    """Accumulates the union of footprints, in memory that grows with its outline and not with the track."""

    def __init__(self, points: Iterable[TrackPoint] = ()) -> None:
        self._origin: LatLon | None = None
        self._pending_points: list[TrackPoint] = []
        self._unions: dict[bool, list[shapely.Geometry]] = {True: [], False: []}
        """Partial unions in metres east and north of the origin, by whether they are on terrain."""
        for point in points:
            self.add_point(point)

    def add_point(self, point: TrackPoint) -> None:
        if len(point.seen) > 2:
            self._origin = self._origin or (point.lat_deg, point.lon_deg)
            self._pending_points.append(point)
            if len(self._pending_points) >= _BATCH_POINT_COUNT:
                self._merge_pending_points()

    def build_coverage(self) -> Coverage:
        """Return the union of the footprints so far, less what the terrain hides in each."""
        self._merge_pending_points()
        on_terrain, assumed_flat = (shapely.union_all(self._unions[key]) for key in (True, False))
        return Coverage(self._list_rings(on_terrain), self._list_rings(assumed_flat - on_terrain))

    def _merge_pending_points(self) -> None:
        points, self._pending_points = self._pending_points, []
        if not points:
            return
        footprints = self._build_polygons([point.seen for point in points])
        for index, point in enumerate(points):
            if point.view and (hidden := [ring for ring in point.view.hidden if len(ring) > 2]):
                footprints[index] -= shapely.union_all(self._build_polygons(hidden))
        is_on_terrain = np.array(
            [bool(p.view and p.view.pose.height_source == "terrain_file") for p in points]
        )
        for key, unions in self._unions.items():
            unions.append(shapely.union_all(footprints[is_on_terrain == key]))

    def _build_polygons(self, rings: Sequence[Sequence[LatLon]]) -> NDArray[np.object_]:
        """Return a valid polygon for each of `rings`, in metres east and north of the origin."""
        assert self._origin is not None
        offsets_deg = np.array([vertex for ring in rings for vertex in ring]) - self._origin
        offsets_m = ((offsets_deg + 180) % 360 - 180) * compute_metres_per_degree(self._origin[0])
        indices = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
        polygons = np.asarray(shapely.polygons(shapely.linearrings(offsets_m[:, ::-1], indices=indices)))
        is_invalid = ~shapely.is_valid(polygons)
        polygons[is_invalid] = shapely.buffer(polygons[is_invalid], 0)
        return polygons

    def _list_rings(self, geometry: shapely.Geometry) -> list[PolygonRings]:
        if self._origin is None:
            return []
        eroded = shapely.buffer(shapely.simplify(geometry, _TOLERANCE_M), -_TOLERANCE_M, join_style="mitre")
        polygons = (orient(part) for part in shapely.get_parts(eroded) if not part.is_empty)
        return [
            [
                [offset_position(self._origin, complex(north_m, east_m)) for east_m, north_m in ring.coords]
                for ring in (polygon.exterior, *polygon.interiors)
            ]
            for polygon in polygons
        ]
