"""Render the debrief: one printable, self-contained HTML page with the table, a map and the gaps.

Rows that do not fit the page are dropped in this order: small gaps, then the rows of single sorties. The
segments are always all listed, so a search with very many of them continues on a second page.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from skytally.coverage import formatting
from skytally.coverage.exports import CAUSE_COLOURS
from skytally.coverage.result import CoverageResult, Gap
from skytally.coverage.segments import Segment
from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.metrics.boxes import FloatArray
from skytally.reports.plots import compute_ticks
from skytally.reports.rendering import render_template

MAX_TABLE_ROW_COUNT = 26
MAX_LISTED_GAP_COUNT = 10
MAX_DRAWN_GAP_COUNT = 2000
_WIDTH_PX, _HEIGHT_PX, _MARGIN_PX = 400, 290, 22


@dataclass(frozen=True)
class _MapProjection:
    """Maps positions to SVG pixels. North is up."""

    origin: LatLon
    centre_m: complex
    px_per_m: float

    @classmethod
    def fit_segments(cls, segments: Sequence[Segment]) -> "_MapProjection":
        corners = _convert_to_positions(shapely.bounds([segment.geometry for segment in segments]))
        offsets_m = np.array([compute_offset_m(corners[0], corner) for corner in corners])
        low_m = complex(offsets_m.real.min(), offsets_m.imag.min())
        size_m = complex(offsets_m.real.max(), offsets_m.imag.max()) - low_m
        px_per_m = min(
            (_HEIGHT_PX - 2 * _MARGIN_PX) / size_m.real, (_WIDTH_PX - 2 * _MARGIN_PX) / size_m.imag
        )
        return cls(corners[0], low_m + size_m / 2, px_per_m)

    def project_point(self, lat_deg: float, lon_deg: float) -> tuple[float, float]:
        offset_px = (compute_offset_m(self.origin, (lat_deg, lon_deg)) - self.centre_m) * self.px_per_m
        return round(_WIDTH_PX / 2 + offset_px.imag, 1), round(_HEIGHT_PX / 2 - offset_px.real, 1)

    def build_path(self, rings: Sequence[Sequence[LatLon]]) -> str:
        return "".join(
            "M" + " ".join("{},{}".format(*self.project_point(*point)) for point in ring) + "Z"
            for ring in rings
        )

    def build_gap_path(self, gap: Gap) -> str:
        return "".join(map(self.build_path, gap.polygons))

    def build_segment_path(self, segment: Segment) -> str:
        rings = shapely.get_rings(shapely.get_parts(segment.geometry))
        return self.build_path([_convert_to_positions(shapely.get_coordinates(ring)) for ring in rings])

    def locate_label(self, segment: Segment) -> tuple[float, float]:
        """Return a point in the north of `segment`, away from the label of a gap that fills it."""
        west_deg, south_deg, east_deg, north_deg = segment.geometry.bounds
        northern_part = shapely.box(west_deg, (south_deg + 1.5 * north_deg) / 2.5, east_deg, north_deg)
        point = segment.geometry.intersection(northern_part).representative_point()
        return self.project_point(point.y, point.x)


def _convert_to_positions(coordinates: FloatArray) -> list[LatLon]:
    """Return the (latitude, longitude) of each pair of longitude and latitude in `coordinates`."""
    return [(float(lat_deg), float(lon_deg)) for lon_deg, lat_deg in coordinates.reshape(-1, 2)]


def render_debrief(result: CoverageResult, segments: Sequence[Segment]) -> str:
    """Return the debrief of `result`, which was computed for `segments`, as HTML."""
    row_count = sum(1 + len(row.sorties) for row in result.segments)
    projection = _MapProjection.fit_segments(segments) if segments else None
    return render_template(
        __name__,
        "debrief.html",
        result=result,
        segments=segments,
        formatting=formatting,
        has_sortie_rows=len(result.sorties) > 1 and row_count <= MAX_TABLE_ROW_COUNT,
        listed_gaps=result.gaps[:MAX_LISTED_GAP_COUNT],
        drawn_gaps=result.gaps[:MAX_DRAWN_GAP_COUNT],
        cause_colours=CAUSE_COLOURS,
        projection=projection,
        scale_bar_m=compute_ticks(0, _WIDTH_PX / projection.px_per_m)[1] if projection else 0,
        size_px=(_WIDTH_PX, _HEIGHT_PX),
    )
