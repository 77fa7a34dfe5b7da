"""The simulator's `search` scenario."""

import pytest

from skytally.geo.coordinates import compute_offset_m
from skytally.sim.flight import FRAMES_PER_S, SimulatedFlight
from skytally.sim.search import CREW_COUNT, REFERENCE_PASS_DURATION_S


@pytest.mark.parametrize("seed", [0, 1])
def test_whole_crew_is_unoccluded_near_the_reference_position(seed):
    flight = SimulatedFlight(seed, 3600, scenario="search")
    for frame_number in (60, 180, 270):
        targets = flight.sightings(frame_number)
        assert [target.mark.difficult for target in targets] == [False] * CREW_COUNT
        for target in targets:
            assert abs(compute_offset_m(flight.reference_position, (target.lat_deg, target.lon_deg))) < 10


def test_search_after_the_pass_is_mostly_empty_with_a_few_people():
    flight = SimulatedFlight(0, 3600, scenario="search")
    first_frame = round((REFERENCE_PASS_DURATION_S + 2) * FRAMES_PER_S)
    frames = [flight.sightings(frame_number) for frame_number in range(first_frame, 3600, 60)]
    identities = {target.identity for targets in frames for target in targets}
    assert 2 <= len(identities) <= 4 and all(identity.startswith("person") for identity in identities)
    assert sum(map(bool, frames)) < 0.2 * len(frames)
