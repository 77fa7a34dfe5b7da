"""What the segment table and a mission need of one flight, apart from its POD: its track and its alerts."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from skytally.coverage.segments import MAX_SEGMENT_COUNT, repeat_longitudes
from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.geo.flight_map import TrackSegmenter
from skytally.schema.records import Find, FlightHeader, GroundView, TrackPoint, compute_area_fraction
from skytally.tracking.flight_contents import FlightContents

MAX_STEP_M = 1000.0
"""A longer step between track points is a position fault or an interruption, not flown track."""


class SearchTrack:
    """Accumulates the track points of one flight, in log order. Reference passes are left out."""

    def __init__(self) -> None:
        self.home: LatLon | None = None
        """The take-off point, or else the first position."""
        self.last_view: GroundView | None = None
        self.heights_m = array("d")
        """The height above ground of each view."""
        self.frame_rates = array("d")
        """Processed frames per second, between consecutive views."""
        self._segmenter = TrackSegmenter()
        self._previous: tuple[int, TrackPoint] | None = None
        self._footprints: list[BaseGeometry] = []
        self._pending_vertices, self._pending_counts = array("d"), array("q")
        """Footprints that are not yet geometries, since shapely builds many at once far faster."""
        self._step_lengths_m = array("d")
        self._outlines: list[array[float]] = []
        """The longitudes and latitudes, interleaved, of each run of nearby positions and footprints."""
        self._index: shapely.STRtree | None = None
        self._lengths_m: dict[BaseGeometry, float] = {}
        """By area, for the footprints in `_index`. A live table asks for the same areas again and again."""

    @property
    def has_footprint(self) -> bool:
        """Whether the camera viewed any ground."""
        return bool(self._step_lengths_m)

    def add_point(self, point: TrackPoint) -> None:
        """Add the next track point."""
        view, position = point.view, (point.lat_deg, point.lon_deg)
        if view and view.reference_pass is not None:
            return
        self.home = (view and view.pose.home) or self.home or position
        run_index = self._segmenter.assign_segment(point).segment_index
        previous_run_index, previous = self._previous or (None, point)
        self._previous = run_index, point
        step_m = abs(compute_offset_m((previous.lat_deg, previous.lon_deg), position))
        if not self._outlines or step_m > MAX_STEP_M:
            self._outlines.append(array("d"))
        reference_lon_deg = self._outlines[-1][0] if self._outlines[-1] else point.lon_deg
        vertices: list[float] = []
        for lat_deg, lon_deg in (position, *point.seen):
            vertices += reference_lon_deg + math.remainder(lon_deg - reference_lon_deg, 360), lat_deg
        self._outlines[-1].extend(vertices)
        if len(point.seen) < 3:
            return
        if run_index != previous_run_index or step_m > MAX_STEP_M or not previous.seen:
            # The first footprint of a pass covers ground before the aircraft has moved.
            step_m = math.sqrt(shapely.Polygon(_compute_offsets_m(position, point.seen)).area)
        elif view and (interval_s := _get_time_s(point) - _get_time_s(previous)) > 0:
            self.frame_rates.append(
                view.frame_count * compute_area_fraction(view.region, view.size) / interval_s
            )
        self._pending_vertices.extend(vertices[2:])
        self._pending_counts.append(len(point.seen))
        self._step_lengths_m.append(step_m)
        self._index = None
        if view:
            self.last_view = view
            if height_m := view.pose.height_above_ground_m or view.pose.height_m:
                self.heights_m.append(height_m)

    def compute_length_m(self, area: BaseGeometry) -> float:
        """Return the track length spent on `area`: each step counts by the part of its footprint inside.

        The aircraft's own track would be wrong for a camera that looks across the boundary.
        """
        if self._pending_counts:
            owners = np.repeat(np.arange(len(self._pending_counts)), self._pending_counts)
            outlines = shapely.linestrings(np.reshape(self._pending_vertices, (-1, 2)), indices=owners)
            self._footprints.extend(shapely.convex_hull(np.asarray(outlines, np.object_)))
            self._pending_vertices, self._pending_counts = array("d"), array("q")
        if self._index is None or len(self._lengths_m) > MAX_SEGMENT_COUNT:
            self._index, self._lengths_m = shapely.STRtree(self._footprints), {}
        if area in self._lengths_m:
            return self._lengths_m[area]
        footprints, length_m = self._index.geometries, 0.0
        for shifted_area in repeat_longitudes(area):
            shapely.prepare(shifted_area)
            indices = self._index.query(shifted_area, "intersects")
            fractions = np.ones(len(indices))
            is_partial = ~shapely.contains(shifted_area, footprints[indices])
            partial_footprints = footprints[indices[is_partial]]
            inside_areas = shapely.area(shapely.intersection(partial_footprints, shifted_area))
            fractions[is_partial] = inside_areas / np.maximum(shapely.area(partial_footprints), 1e-18)
            length_m += float(fractions @ np.array(self._step_lengths_m)[indices])
        return self._lengths_m.setdefault(area, length_m)

    def build_hulls(self) -> Iterator[BaseGeometry]:
        """Yield convex polygons in (longitude, latitude) that together contain the track and footprints."""
        for outline in self._outlines:
            if (
                len(outline) >= 6
                and (hull := shapely.LineString(np.reshape(outline, (-1, 2))).convex_hull).area
            ):
                yield hull


@dataclass
class Sortie:
    """One flight. The caller keeps `contents` and `track` up to date."""

    key: str
    """Its key in the coverage grid."""
    header: FlightHeader
    contents: FlightContents
    track: SearchTrack = field(default_factory=SearchTrack)
    no_pod_reason: str = ""
    """Why the flight is not in the grid, or "". Its alerts count regardless, since one may be a person."""

    def iter_alerts(self) -> Iterator[tuple[Find, str | None]]:
        """Yield the latest record and the crew's decision of each find, except reference subjects."""
        for number, history in self.contents.finds.items():
            if not self.contents.is_reference_subject(number):
                yield history.latest, self.contents.get_decision(number)


def _compute_offsets_m(origin: LatLon, points: list[LatLon]) -> list[tuple[float, float]]:
    return [
        (offset_m.imag, offset_m.real) for offset_m in (compute_offset_m(origin, point) for point in points)
    ]


def _get_time_s(point: TrackPoint) -> float:
    return point.t_s if point.at_s is None else point.at_s
