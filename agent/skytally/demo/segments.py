"""The search segments of the demo: three strips of the lanes that the simulated flight reaches."""

import math
from itertools import pairwise
from pathlib import Path

from skytally.common.files import replace_atomically
from skytally.reports.geo_formats import MapFeature, write_geojson
from skytally.sim.flight import FRAMES_PER_S
from skytally.sim.route import DEFAULT_PLAN, LANE_LENGTH_M, LANE_SPACING_M, SPEED_M_S
from skytally.sim.search import REFERENCE_PASS_DURATION_S
from skytally.sim.site import FLAT_SITE

SEGMENT_NAMES = ("A", "B", "C")


def write_demo_segments(path: Path, frame_count: int, scenario: str) -> None:
    """Write the segments of a flight of `frame_count` frames to `path`, as GeoJSON."""
    duration_s = frame_count / FRAMES_PER_S - (REFERENCE_PASS_DURATION_S if scenario == "search" else 0)
    segment_count = len(SEGMENT_NAMES)
    lane_count = max(segment_count, math.ceil(duration_s * SPEED_M_S / DEFAULT_PLAN.lane_and_turn_m))
    edges_m = [
        LANE_SPACING_M * round(index * lane_count / segment_count) for index in range(segment_count + 1)
    ]
    features = []
    for name, (west_m, east_m) in zip(SEGMENT_NAMES, pairwise(edges_m), strict=True):
        corners_m = [(west_m, 0), (east_m, 0), (east_m, LANE_LENGTH_M), (west_m, LANE_LENGTH_M), (west_m, 0)]
        ring = [FLAT_SITE.convert_to_lat_lon(*corner_m) for corner_m in corners_m]
        features.append(
            MapFeature(
                kind="segment", title=name, description="SIMULATED", colour="#000000", polygons=[[ring]]
            )
        )
    with replace_atomically(path) as temporary_path:
        write_geojson(features, temporary_path)
