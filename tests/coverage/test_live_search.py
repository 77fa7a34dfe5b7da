"""The live coverage: its independence of the order of arrival, its caches and its map layer."""

import random

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from skytally.coverage.grid import CoverageGrid
from skytally.coverage.live_search import LiveSearch
from skytally.coverage.live_updates import FlightUpdate
from skytally.coverage.map_layer import TILE_SIZE_PX, render_tiles
from skytally.coverage.result import POD_BANDS
from skytally.coverage.sortie import Sortie
from skytally.coverage.table import compute_coverage
from skytally.geo.coordinates import offset_position
from skytally.link.compact_summary import build_summary_message
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import Event, TrackPoint
from skytally.schema.summary import Health
from skytally.tracking.flight_contents import FlightContents
from support.pod_flights import ORIGIN, make_lane, make_pod_header, make_track_point, make_valid_summaries
from support.search_flights import make_segment

HEADER = make_pod_header()
SEGMENTS = [make_segment("A", -15, 0, 40, 100, ORIGIN), make_segment("B", -15, 600, 40, 800, ORIGIN)]


def make_messages(times_s, **options):
    records = make_valid_summaries(times_s, **options)
    return [build_summary_message("heron", entry.t_s, entry.summary, Health()) for entry in records]


def make_records():
    """Return a lane through both segments in log order, with a camera outage and a recall that falls."""
    points = [
        replace(point, seen=[], view=None) if 140 < point.t_s < 150 else point for point in make_lane(0, 800)
    ]
    events = [Event(t_s=140.5, kind="blind", text=""), Event(t_s=149.5, kind="seeing", text="")]
    messages = make_messages(range(1, 100, 5), recall=0.9) + make_messages(range(101, 160, 5), recall=0.4)
    records = sorted([*messages, *points, *events], key=lambda record: record.t_s)
    return [
        record if isinstance(record, SummaryMessage) else replace(record, seq=seq)
        for seq, record in enumerate(records, 1)
    ]


def compute_expected_result(records):
    grid, sortie = CoverageGrid(), Sortie("1", HEADER, FlightContents())
    for record in (HEADER, *records):
        grid.add_record(sortie.key, record)
        if isinstance(record, TrackPoint):
            sortie.track.add_point(record)
    return compute_coverage(grid, SEGMENTS, [sortie])


def add_records(search, records, flight_key=1, header=HEADER, **fields):
    search.apply_update(FlightUpdate(flight_key, header, records, [], **fields))
    search.load_changes()
    return search.compute_result(SEGMENTS, 0.5)[0]


def sample_layer(tiles, offset_m):
    """Return the basis and the colour that the layer has at `offset_m` from ORIGIN, or None."""
    lat_deg, lon_deg = offset_position(ORIGIN, offset_m)
    for (west, south, east, north), _, images in tiles.values():
        row, column = (north - lat_deg) / (north - south), (lon_deg - west) / (east - west)
        for basis, png in images.items() if 0 <= row < 1 and 0 <= column < 1 else ():
            image = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
            if (pixel := image[int(row * TILE_SIZE_PX), int(column * TILE_SIZE_PX)])[3]:
                return basis, "#" + pixel[2::-1].tobytes().hex()
    return None


def test_every_incremental_result_equals_a_computation_from_scratch():
    search, records = LiveSearch(None, None), make_records()
    for end in range(33, len(records) + 33, 33):
        assert add_records(search, records[end - 33 : end]) == compute_expected_result(records[:end])


@pytest.mark.parametrize("seed", range(3))
def test_result_is_independent_of_the_order_of_arrival(seed):
    search, records, rng = LiveSearch(None, None), make_records(), random.Random(seed)
    shuffled = rng.sample(records, len(records))
    messages = (record for record in records if isinstance(record, SummaryMessage))  # these arrive in order
    shuffled = [next(messages) if isinstance(record, SummaryMessage) else record for record in shuffled]
    for start in range(0, len(records), 70):
        result = add_records(search, shuffled[start : start + 70])
    assert result == compute_expected_result(records)
    assert "no_camera_signal" in {gap.cause for gap in result.gaps}


def test_late_summary_lowers_pod_until_it_is_withdrawn():
    search = LiveSearch(None, None)
    initial = add_records(search, [*make_lane(), *make_messages(range(1, 40))])
    (late_summary,) = make_messages([39], failures=["missed_objects"])
    lowered = add_records(search, [], late_summary=late_summary)
    assert lowered.segments[0].pod.value < initial.segments[0].pod.value
    assert add_records(search, []) == initial


def test_layer_draws_only_observed_ground_by_basis_and_omits_simulated_flights():
    search = LiveSearch(None, None)
    simulated_points = [make_track_point(t_s, 300j + 5 * t_s) for t_s in range(20)]
    add_records(search, simulated_points, 1, make_pod_header(flight_id="simulated", simulated=True))
    tiles = render_tiles(search.grid, {})
    assert sample_layer(tiles, 50 + 300j)[0] == "assumed"

    hidden = [[offset_position(ORIGIN, corner_m) for corner_m in (90 - 9j, 90 + 9j, 120 + 9j, 120 - 9j)]]
    result = add_records(search, [*make_lane(hidden=hidden), *make_messages(range(1, 40), recall=0.9)], 2)
    tiles = render_tiles(search.grid, tiles)
    assert sample_layer(tiles, 50) == ("measured", POD_BANDS[0.75])
    assert [sample_layer(tiles, offset_m) for offset_m in (105, 50 + 25j, 50 - 25j, 50 + 300j)] == [None] * 4
    assert not result.simulated
    assert all(tile is tiles[name] for name, tile in render_tiles(search.grid, tiles).items())
