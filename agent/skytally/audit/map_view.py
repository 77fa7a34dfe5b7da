"""Project a flight's track, covered ground and finds onto the report's map. North is up."""

from collections.abc import Sequence
from dataclasses import dataclass

import shapely

from skytally.audit.reference_evidence import GROUND_CELL_SIZE_M, InjectedGroundCell
from skytally.audit.report_data import ReportData
from skytally.audit.result import LastPosition
from skytally.geo.coordinates import LatLon, PolygonRings, compute_offset_m
from skytally.geo.flight_map import build_flight_map
from skytally.reports.plots import compute_ticks

WIDTH_PX, HEIGHT_PX = 800, 520
MAX_MARKERS = 1000
_MARGIN_PX = 64
_MIN_EXTENT_M = 50.0
_TOLERANCE_PX = 0.5

PixelPoint = tuple[float, float]


@dataclass(frozen=True)
class MapMarker:
    """A find's position and error radius."""

    find_number: int
    x_px: float
    y_px: float
    radius_px: float


@dataclass(frozen=True)
class MapView:
    """The map's contents, in SVG pixels."""

    start: PixelPoint | None
    """The first position of the track."""
    last_position: PixelPoint | None
    track_lines: list[list[PixelPoint]]
    coverage: list[list[list[PixelPoint]]]
    """Each polygon's exterior ring, followed by the rings of its holes."""
    flat_coverage: list[list[list[PixelPoint]]]
    """The same, for ground that was assumed flat."""
    markers: list[MapMarker]
    cells: list[tuple[PixelPoint, InjectedGroundCell]]
    """The centre of each cell, for "person" or else the first injected class."""
    cell_size_px: float
    scale_bar_m: float
    scale_bar_px: float
    size_px: tuple[int, int] = (WIDTH_PX, HEIGHT_PX)


def build_map_view(
    data: ReportData, cells: Sequence[InjectedGroundCell] = (), last_position: LastPosition | None = None
) -> MapView | None:
    """Fit the flight into the map, or return None if it logged no position."""
    flight_map = build_flight_map(data.track.items, data.select_top_finds(MAX_MARKERS))
    positions = [(point.lat_deg, point.lon_deg) for _, point in data.track.items]
    points = positions + [location.point for location in flight_map.find_locations.values()]
    if last_position:
        points.append((last_position.lat_deg, last_position.lon_deg))
    if not points:
        return None
    origin = points[0]
    coverage = data.coverage.build_coverage()
    coverage_vertices = [vertex for polygons in coverage for exterior, *_ in polygons for vertex in exterior]
    offsets_m = [compute_offset_m(origin, point) for point in points + coverage_vertices]
    north_m, east_m = [offset.real for offset in offsets_m], [offset.imag for offset in offsets_m]
    centre_m = complex(max(north_m) + min(north_m), max(east_m) + min(east_m)) / 2
    px_per_m = min(
        (HEIGHT_PX - 2 * _MARGIN_PX) / max(max(north_m) - min(north_m), _MIN_EXTENT_M),
        (WIDTH_PX - 2 * _MARGIN_PX) / max(max(east_m) - min(east_m), _MIN_EXTENT_M),
    )

    def project_point(point: LatLon) -> PixelPoint:
        offset_px = (compute_offset_m(origin, point) - centre_m) * px_per_m
        return round(WIDTH_PX / 2 + offset_px.imag, 1), round(HEIGHT_PX / 2 - offset_px.real, 1)

    def project_polygons(polygons: list[PolygonRings]) -> list[list[list[PixelPoint]]]:
        """Project `polygons`, without the detail that is smaller than a pixel."""
        outlines = (
            shapely.Polygon(exterior, holes).simplify(_TOLERANCE_PX)
            for exterior, *holes in ([list(map(project_point, ring)) for ring in rings] for rings in polygons)
        )
        return [
            [[(x, y) for x, y in ring.coords] for ring in shapely.get_rings(outline)] for outline in outlines
        ]

    scale_bar_m = compute_ticks(0, WIDTH_PX / 2 / px_per_m)[1]
    cell_class = min((cell.name for cell in cells), key=lambda name: name != "person", default=None)
    return MapView(
        start=project_point(positions[0]) if positions else None,
        last_position=project_point(points[-1]) if last_position else None,
        track_lines=[
            [project_point((point.lat_deg, point.lon_deg)) for point in line]
            for line in flight_map.track_lines
        ],
        coverage=project_polygons(coverage.on_terrain),
        flat_coverage=project_polygons(coverage.assumed_flat),
        markers=[
            MapMarker(find_number, *project_point(point), round((radius_m or 0) * px_per_m, 1))
            for find_number, (point, radius_m) in flight_map.find_locations.items()
        ],
        cells=[
            (project_point((cell.lat_deg, cell.lon_deg)), cell) for cell in cells if cell.name == cell_class
        ],
        cell_size_px=round(GROUND_CELL_SIZE_M * px_per_m, 1),
        scale_bar_m=scale_bar_m,
        scale_bar_px=round(scale_bar_m * px_per_m, 1),
    )
