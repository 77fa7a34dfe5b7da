"""Compute the segment table and the gaps: a pure function of the grid, the segments and the sorties.

A segment's POD is the mean over its whole area, so ground that was not covered lowers it. So are the ends of
its interval, because the error of a recall estimate is common to all cells and does not average out.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import shapely
from msgspec.structs import replace
from shapely.geometry.base import BaseGeometry

from skytally.coverage.gaps import find_gaps
from skytally.coverage.grid import CoverageGrid
from skytally.coverage.result import DEFAULT_MIN_POD, CoverageResult, Gap, SegmentRow, SortieRow, SortieStatus
from skytally.coverage.segment_raster import SegmentRaster, build_searched_area, rasterize_segment
from skytally.coverage.segments import Segment, repeat_longitudes, wrap_longitudes
from skytally.coverage.sortie import Sortie
from skytally.geo.coordinates import LatLon
from skytally.geo.flight_map import FindLocation
from skytally.schema.records import Find
from skytally.schema.summary import Estimate

MIN_MEASURED_FRACTION = 0.95
"""The fraction of a segment's POD that must rest on measured recall for its basis to be `measured`."""
UNKNOWN_POSITION_RADIUS_M = 100.0
"""The error radius of an alert that has only the aircraft's position."""


class GroundAssessment(NamedTuple):
    """What the grid says of one segment, for one sortie or all."""

    statistics: dict[str, Any]
    """The fields of `SegmentCoverage` that are means over the segment's cells."""
    is_searched: bool
    gaps: list[Gap]
    sliver_area_m2: float


GroundAssessor = Callable[[Segment, BaseGeometry, str | None, float | None], GroundAssessment]


class _AlertCounts(NamedTuple):
    unreviewed: int
    confirmed: int


class _AlertIndex:
    """The alerts of one sortie that are not rejected, by their error circles."""

    def __init__(self, sortie: Sortie) -> None:
        alerts = [(find, decision) for find, decision in sortie.iter_alerts() if decision != "rejected"]
        self._is_confirmed = np.array([decision == "confirmed" for _, decision in alerts], bool)
        self._is_assigned = np.zeros(len(alerts), bool)
        self._circles = shapely.STRtree([_build_error_circle(find) for find, _ in alerts])

    @property
    def unassigned_count(self) -> int:
        """The number of unreviewed alerts that are in no segment counted so far."""
        return int((~self._is_assigned & ~self._is_confirmed).sum())

    def count_alerts(self, segment: Segment) -> _AlertCounts:
        """Count the alerts that may be in `segment`. One near a boundary counts on both sides."""
        copies = repeat_longitudes(segment.geometry)
        indices = np.unique(self._circles.query(np.array(copies), "intersects")[1])
        self._is_assigned[indices] = True
        confirmed_count = int(self._is_confirmed[indices].sum())
        return _AlertCounts(len(indices) - confirmed_count, confirmed_count)


def compute_coverage(
    grid: CoverageGrid,
    segments: Sequence[Segment],
    sorties: Sequence[Sortie],
    min_pod: float = DEFAULT_MIN_POD,
    notes: Sequence[str] = (),
    assess: GroundAssessor | None = None,
) -> CoverageResult:
    """Return a row for each of `segments`, and their ground below `min_pod`. `notes` are passed through.

    `grid` must hold exactly those of `sorties` that have no `no_pod_reason`. `assess` replaces
    `assess_ground`, for a caller that caches it.
    """
    assess = assess or partial(assess_ground, grid)
    searched_area = build_searched_area(grid)
    searched_areas = {sortie.key: build_searched_area(grid, sortie.key) for sortie in sorties}
    has_real_sortie = any(not (sortie.header.simulated or sortie.no_pod_reason) for sortie in sorties)
    alert_indexes = {sortie.key: _AlertIndex(sortie) for sortie in sorties}
    rows, sliver_area_m2 = [], 0.0
    gaps: list[Gap] = []
    for segment in segments:
        area_m2, cumulative = segment.area_m2, assess(segment, searched_area, None, min_pod)
        sortie_rows = []
        for sortie in sorties:
            ground = cumulative
            if len(sorties) > 1:
                ground = assess(segment, searched_areas[sortie.key], sortie.key, None)
            length_m = sortie.track.compute_length_m(segment.geometry) if ground.is_searched else 0.0
            statistics = ground.statistics
            alert_counts = alert_indexes[sortie.key].count_alerts(segment)
            if statistics["covered_fraction"] or any(alert_counts):
                row = SortieRow(
                    **statistics,
                    flight_id=sortie.header.flight_id,
                    drone=sortie.header.drone,
                    effective_sweep_width_m=_divide_or_none(statistics["pod"].value * area_m2, length_m),
                    track_length_m=round(length_m, 1),
                    unreviewed_alerts=alert_counts.unreviewed,
                    confirmed_finds=alert_counts.confirmed,
                    simulated=sortie.header.simulated,
                )
                sortie_rows.append(row)
        rows.append(_build_segment_row(segment, cumulative.statistics, sortie_rows, has_real_sortie))
        gaps += cumulative.gaps
        sliver_area_m2 += cumulative.sliver_area_m2
    gaps.sort(key=lambda gap: -gap.area_m2)
    return CoverageResult(
        segments=rows,
        gaps=[replace(gap, number=number) for number, gap in enumerate(gaps, 1)],
        min_pod=min_pod,
        sliver_area_m2=round(sliver_area_m2),
        sorties=[
            SortieStatus(
                flight_id=sortie.header.flight_id,
                drone=sortie.header.drone,
                simulated=sortie.header.simulated,
                start_utc_s=sortie.header.utc_s,
                no_pod_reason=sortie.no_pod_reason,
            )
            for sortie in sorties
        ],
        unassigned_alerts=sum(index.unassigned_count for index in alert_indexes.values()),
        canopy_considered=grid.has_canopy,
        simulated=not has_real_sortie and any(sortie.header.simulated for sortie in sorties),
        notes=list(notes),
    )


def assess_ground(
    grid: CoverageGrid,
    segment: Segment,
    searched_area: BaseGeometry,
    sortie_key: str | None,
    min_pod: float | None,
) -> GroundAssessment:
    """Assess `segment` for one sortie or all. Without `min_pod`, no gaps are computed."""
    raster = rasterize_segment(grid, segment, searched_area, sortie_key)
    gaps, sliver_area_m2 = ([], 0.0) if min_pod is None else find_gaps(segment, raster, min_pod)
    return GroundAssessment(_summarize_raster(raster), raster is not None, gaps, sliver_area_m2)


def build_flown_segments(sorties: Iterable[Sortie]) -> list[Segment]:
    """Return a segment around each connected area that `sorties` flew, for a search that has no segments."""
    hulls = [hull for sortie in sorties for hull in sortie.track.build_hulls()]
    flown_area = shapely.union_all([wrap_longitudes(hull, hulls[0].bounds[0]) for hull in hulls])
    parts = sorted(shapely.get_parts(flown_area), key=lambda part: -part.area)
    return [
        Segment(f"Flown area {number}" if len(parts) > 1 else "Flown area", part)
        for number, part in enumerate(parts, 1)
    ]


def _build_segment_row(
    segment: Segment, statistics: dict[str, Any], sortie_rows: list[SortieRow], has_real_sortie: bool
) -> SegmentRow:
    """Return the cumulative row. Its sweep width is the mean of the sorties', weighted by track length.

    As in the grid, simulated sorties add nothing to a real search.
    """
    rows = [row for row in sortie_rows if not (row.simulated and has_real_sortie)]
    length_m = sum(row.track_length_m for row in rows)
    swept_area_m2 = sum((row.effective_sweep_width_m or 0) * row.track_length_m for row in rows)
    return SegmentRow(
        **statistics,
        name=segment.name,
        area_m2=round(segment.area_m2, 1),
        sorties=sortie_rows,
        effective_sweep_width_m=_divide_or_none(swept_area_m2, length_m),
        track_length_m=round(length_m, 1),
        unreviewed_alerts=sum(row.unreviewed_alerts for row in rows),
        confirmed_finds=sum(row.confirmed_finds for row in rows),
        simulated=any(row.simulated for row in rows),
    )


def _summarize_raster(segment_raster: SegmentRaster | None) -> dict[str, Any]:
    """Return the fields of `SegmentCoverage` that are means over the segment's cells."""
    covered = pod = low = high = measured_pod = flat = 0.0
    if segment_raster:
        raster, scale = segment_raster.raster, segment_raster.rasterized_fraction
        layers = (raster.is_covered, raster.pod, raster.low, raster.high)
        covered, pod, low, high, measured_pod, flat = (
            scale * float(layer[segment_raster.is_inside].mean(dtype=np.float64))
            for layer in (
                *layers,
                raster.pod * raster.is_measured,
                raster.is_covered & raster.is_assumed_flat,
            )
        )
    measured_fraction = measured_pod / pod if pod else 0.0
    # A footprint's position error moves POD into a segment, but never makes up for ground that was not seen.
    pod, high = min(pod, covered), min(high, covered)
    return {
        "covered_fraction": round(covered, 6),
        "pod": Estimate(round(pod, 6), round(low, 6), round(high, 6)),
        "pod_basis": "measured" if measured_fraction >= MIN_MEASURED_FRACTION else "assumed",
        "measured_fraction": round(measured_fraction, 4),
        "assumed_flat_fraction": round(flat / covered, 4) if covered else 0.0,
    }


def _divide_or_none(area_m2: float, length_m: float) -> float | None:
    return round(area_m2 / length_m, 1) if length_m else None


def _build_error_circle(find: Find) -> BaseGeometry:
    """Return where `find` may be, in (longitude, latitude); empty if it has no position."""
    if find.place is None:
        return shapely.Polygon()
    return _build_circle((find.place.lat_deg, find.place.lon_deg), find.place.radius_m)


@lru_cache(20_000)
def _build_circle(point: LatLon, radius_m: float | None) -> BaseGeometry:
    rings = FindLocation(
        point, UNKNOWN_POSITION_RADIUS_M if radius_m is None else radius_m
    ).build_error_circle()
    vertices = shapely.MultiPoint([vertex[::-1] for vertex in (rings[0] if rings else [point])])
    return wrap_longitudes(vertices, point[1]).convex_hull
