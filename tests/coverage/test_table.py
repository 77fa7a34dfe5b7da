"""The segment table and the gaps, from a grid and sorties in memory."""

import pytest
import shapely
from msgspec.structs import replace

from skytally.coverage.grid import CoverageGrid
from skytally.coverage.sortie import Sortie
from skytally.coverage.table import build_flown_segments, compute_coverage
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, Review, TrackPoint
from skytally.tracking.flight_contents import FlightContents
from support.flights import make_header
from support.search_flights import HEIGHT_M, LENS, ORIGIN, generate_track, locate_point, make_segment

WESTERN_LANES_M = [20, 60, 100, 140, 175]
"""Their footprints span 0 to 200 m east."""
SEGMENT = make_segment("A", 0, 50, 400, 250)


def compute_result(segments, *flights, simulated_ids=(), **options):
    """Return the coverage of `flights`, each an iterable of records."""
    grid, sorties = CoverageGrid(), []
    for number, records in enumerate(flights, 1):
        key = f"flight-{number}"
        sortie = Sortie(key, make_header(key, lens=LENS, simulated=key in simulated_ids), FlightContents())
        for record in (sortie.header, *records):
            grid.add_record(key, record)
            sortie.contents.apply_record(record)
            if isinstance(record, TrackPoint):
                sortie.track.add_point(record)
        sorties.append(sortie)
    return compute_coverage(grid, segments or build_flown_segments(sorties), sorties, **options)


def make_find(number, position=None, **fields):
    place = position and GeoPosition(*locate_point(*position), 10.0)
    return Find(find=number, name="person", score=0.9, frame=1, xyxy=(0, 0, 9, 9), place=place, **fields)


@pytest.mark.parametrize(
    "origin", [ORIGIN, (-16.8, 179.9972), (69.6, 17.999)], ids=["", "antimeridian", "zone"]
)
def test_half_flown_segment_has_half_the_pod_and_one_gap(origin):
    segments = [make_segment("A", 0, 50, 400, 250, origin), make_segment("West", 0, 50, 190, 250, origin)]
    result = compute_result(segments, generate_track(WESTERN_LANES_M, 300, origin), min_pod=0.3)
    whole, west = result.segments
    assert whole.area_m2 == pytest.approx(80_000, rel=0.01)
    assert (whole.covered_fraction, west.covered_fraction) == (pytest.approx(0.5, abs=0.02), 1)
    assert whole.pod.value == pytest.approx(west.pod.value / 2, abs=0.02)
    assert 0 < west.pod.low < west.pod.value < west.pod.high <= 1
    assert (whole.pod_basis, whole.assumed_flat_fraction, result.canopy_considered) == ("assumed", 1, False)
    [gap] = result.gaps
    assert (gap.segment, gap.cause, gap.area_m2) == ("A", "not_flown", pytest.approx(40_000, rel=0.06))
    assert len(gap.polygons) == (2 if origin[1] > 179 else 1)
    assert all(abs(lon_deg) <= 180 for rings in gap.polygons for _, lon_deg in rings[0])
    assert any(
        shapely.Polygon(rings[0]).contains(shapely.Point(locate_point(390, 150, origin)))
        for rings in gap.polygons
    )


def test_second_sortie_raises_the_cumulative_pod_but_not_the_coverage():
    [row] = compute_result([SEGMENT], *(generate_track(WESTERN_LANES_M, 300) for _ in range(2))).segments
    first, second = row.sorties
    assert first.pod == second.pod and row.covered_fraction == first.covered_fraction
    assert first.pod.value < row.pod.value < row.covered_fraction + 0.01


def test_simulated_sortie_adds_nothing_to_a_real_search():
    flights = generate_track([20], 300), [*generate_track([300], 300), make_find(1, (300, 100))]
    result = compute_result([SEGMENT], *flights, simulated_ids=["flight-2"])
    [row] = result.segments
    real, simulated = row.sorties
    assert simulated.simulated and simulated.pod.value > 0
    assert (row.pod.value, row.unreviewed_alerts) == (pytest.approx(real.pod.value, rel=0.01), 0)
    assert not (row.simulated or result.simulated)


@pytest.mark.parametrize("lane_east_m", [200, -10], ids=["inside", "beside"])
def test_sweep_width_is_below_the_footprint_width_wherever_the_lane_is(lane_east_m):
    [row] = compute_result([SEGMENT], generate_track([lane_east_m], 300)).segments
    assert 0.5 * HEIGHT_M < row.effective_sweep_width_m < HEIGHT_M


def test_unflown_segment_is_one_gap_and_gaps_are_largest_first():
    segments = [
        make_segment("Tiny", 100, 900, 103, 903),
        SEGMENT,
        make_segment("Far", 5000, 0, 25_000, 20_000),
    ]
    result = compute_result(segments, generate_track(WESTERN_LANES_M, 300), min_pod=0.3)
    far = result.segments[2]
    assert (far.covered_fraction, far.pod.high, far.effective_sweep_width_m, far.sorties) == (0, 0, None, [])
    assert [(gap.number, gap.segment) for gap in result.gaps] == [(1, "Far"), (2, "A"), (3, "Tiny")]


def test_narrow_strip_is_a_sliver_and_a_wide_one_is_a_gap():
    result = compute_result(
        [make_segment("A", 0, 50, 180, 250)], generate_track([20, 73, 165], 300), min_pod=0.4
    )
    [gap] = result.gaps
    assert gap.area_m2 == pytest.approx(42 * 200, rel=0.2)
    assert 0 < result.sliver_area_m2 < 10 * 200


def test_gap_that_was_in_view_has_the_cause_poor_detection():
    result = compute_result([SEGMENT], generate_track(WESTERN_LANES_M, 300), min_pod=0.999)
    areas_m2 = {gap.cause: gap.area_m2 for gap in result.gaps}
    assert areas_m2 == pytest.approx({"not_flown": 40_000, "poor_detection": 40_000}, rel=0.06)


def test_alerts_are_counted_by_error_circle_until_decided():
    records = [make_find(number, (100, 100)) for number in (1, 2, 3, 4)]
    records += [
        Review(find=2, answer="unsure"),
        Review(find=3, answer="rejected"),
        Review(find=4, answer="confirmed"),
    ]
    records += [make_find(5, (-5, 100)), make_find(6, (-50, 100)), make_find(7)]
    records.append(make_find(8, (100, 100), reference=True))
    result = compute_result([SEGMENT], records)
    [row] = result.segments
    assert (row.unreviewed_alerts, row.confirmed_finds, result.unassigned_alerts) == (3, 1, 2)


def test_without_segments_a_stray_position_does_not_enlarge_the_flown_area():
    track = list(generate_track([0, 120], 300))
    track[20] = replace(track[20], lat_deg=0.0, lon_deg=0.0, seen=[], view=None)
    result = compute_result([], track, min_pod=0.3)
    [row] = result.segments
    assert row.name == "Flown area" and 40_000 < row.area_m2 < 60_000
    assert result.gaps[0].cause == "not_flown"
