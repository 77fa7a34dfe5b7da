"""The plan over the gaps: its altitudes, its lanes and its limits."""

from itertools import pairwise

import numpy as np
import pytest
import shapely
from msgspec.structs import replace

from skytally.common.errors import InputError
from skytally.coverage.gaps import find_gaps
from skytally.coverage.mission import (
    CORRIDOR_HALF_WIDTH_M,
    MAX_WAYPOINT_COUNT,
    MIN_CLEARANCE_M,
    MissionSettings,
    build_plan_document,
    plan_mission,
)
from skytally.coverage.sortie import Sortie
from skytally.geo.coordinates import compute_offset_m
from skytally.geo.elevation import ElevationGrid, ElevationModel
from skytally.tracking.flight_contents import FlightContents
from support.flights import make_header
from support.search_flights import HEIGHT_M, LENS, ORIGIN, generate_track, make_segment

FLAT_GROUND = MissionSettings(is_ground_flat=True)


def make_gaps(*bounds_m):
    return [
        replace(find_gaps(make_segment("A", *bounds), None, 0.5)[0][0], number=number)
        for number, bounds in enumerate(bounds_m, 1)
    ]


def make_sorties(frames_per_second=10):
    sortie = Sortie("one", make_header(lens=LENS), FlightContents())
    for point in generate_track([0], 100, frames_per_second=frames_per_second):
        sortie.track.add_point(point)
    return [sortie]


def make_terrain(seed):
    """Return ground with random 60 m steps between samples 30 m apart, to 1.5 km around the origin."""
    samples = np.random.default_rng(seed).uniform(2000, 2060, (100, 100)) + 15 * np.arange(100)
    return ElevationModel([ElevationGrid(samples, ORIGIN[0] + 0.014, ORIGIN[1] - 0.017, 0.00028, 0.00034)])


def get_route(document):
    """Return the offset and the altitude of each navigation item of a plan."""
    parameters = [item["params"] for item in document["mission"]["items"] if item["command"] in (16, 22)]
    return [(compute_offset_m(ORIGIN, values[4:6]), values[6]) for values in parameters]


@pytest.mark.parametrize("seed", range(3))
def test_route_clears_steep_ground_between_waypoints_and_in_transit(seed):
    terrain = make_terrain(seed)
    mission = plan_mission(make_gaps((500, 300, 800, 700)), make_sorties(), terrain, MissionSettings())
    document = build_plan_document(mission)
    route = get_route(document)
    assert {item["frame"] for item in document["mission"]["items"] if item["command"] != 178} == {0}
    assert route[0][0] == route[-1][0] == 0 and len(route) <= MAX_WAYPOINT_COUNT
    for (start_m, start_altitude_m), (end_m, end_altitude_m) in pairwise(route):
        offsets_m, altitudes_m = (
            np.linspace(start_m, end_m, 40),
            np.linspace(start_altitude_m, end_altitude_m, 40),
        )
        heights_m = altitudes_m - terrain.get_offset_elevations_m(ORIGIN, offsets_m)
        assert heights_m.min() > HEIGHT_M - 5 and heights_m.max() < 120
        for side_m in CORRIDOR_HALF_WIDTH_M * np.array([1, 1j, -1, -1j]):
            assert (
                min(altitudes_m - terrain.get_offset_elevations_m(ORIGIN, offsets_m + side_m))
                >= MIN_CLEARANCE_M
            )


def test_lanes_cover_each_gap_at_a_speed_that_the_frame_rate_allows():
    bounds_m = [(100, 100, 400, 230), (-90, 0, -70, 200)]
    mission = plan_mission(make_gaps(*bounds_m), make_sorties(), None, FLAT_GROUND)
    document = build_plan_document(mission)
    route = shapely.LineString([(offset_m.imag, offset_m.real) for offset_m, _ in get_route(document)])
    assert all(route.buffer(HEIGHT_M / 2).contains(shapely.box(*bounds)) for bounds in bounds_m)
    assert [item["command"] for item in document["mission"]["items"][:3]] == [22, 178, 16]
    assert {altitude_m for _, altitude_m in get_route(document)} == {HEIGHT_M}
    assert (mission.gap_numbers, mission.speed_m_s) == ([1, 2], 8)
    slow_mission = plan_mission(make_gaps(*bounds_m), make_sorties(0.2), None, FLAT_GROUND)
    assert slow_mission.speed_m_s == pytest.approx(0.8 * 0.2 * HEIGHT_M * 1080 / 1920, rel=0.01)


def test_simulated_sortie_does_not_set_the_take_off_point_of_a_real_search():
    simulated = Sortie("two", make_header(lens=LENS, simulated=True), FlightContents())
    for point in generate_track([0], 100, (47.0, 8.0)):
        simulated.track.add_point(point)
    mission = plan_mission(make_gaps((0, 0, 99, 99)), [*make_sorties(), simulated], None, FLAT_GROUND)
    assert mission.home == ORIGIN


def test_gap_larger_than_one_sortie_is_flown_in_part_within_the_length_limit():
    mission = plan_mission(make_gaps((0, 0, 9000, 6000)), make_sorties(), None, FLAT_GROUND)
    assert (mission.gap_numbers, mission.partial_gap_number) == ([], 1)
    assert 4000 < mission.length_m <= FLAT_GROUND.max_length_m


@pytest.mark.parametrize(
    ("gaps", "terrain", "message"),
    [
        ([], make_terrain(0), "no gap"),
        (make_gaps((0, 0, 99, 99)), None, "needs --terrain"),
        (make_gaps((2000, 0, 2099, 99)), make_terrain(0), "no elevation near"),
        (make_gaps((9000, 0, 9099, 99)), make_terrain(0), "raise --plan-length-m"),
        ([replace(*make_gaps((0, 0, 99, 99)), cause="too_high")], make_terrain(0), "--plan-height-m below"),
    ],
)
def test_plan_is_refused_instead_of_guessed(gaps, terrain, message):
    with pytest.raises(InputError, match=message):
        plan_mission(gaps, make_sorties(), terrain, MissionSettings())
