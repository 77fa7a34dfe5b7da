"""The completion of poses: which source gives the height above ground, and which faults are reported."""

import numpy as np
import pytest

from skytally.estimation.reference_passes import is_on_ground
from skytally.geo import heights
from skytally.geo.coordinates import offset_position
from skytally.geo.heights import HeightResolver
from skytally.schema.pose import Pose
from skytally.schema.records import Frame
from support.terrain import HOME, build_terrain

# The ground rises 1 m in 2 northwards from 1,000 m at HOME, and is void more than 400 m east of it.
TERRAIN = build_terrain(lambda north_m, east_m: np.where(east_m > 400, np.nan, 1000 + north_m / 2), 10, 800)


def complete_pose(resolver, offset_m, height_m, **fields):
    return resolver.complete_pose(Pose(*offset_position(HOME, offset_m), height_m, **fields))


def get_heights(pose):
    return pose.altitude_m, pose.height_above_ground_m, pose.height_source


def test_terrain_at_home_overrides_reported_altitude_and_rangefinder():
    measured = {"altitude_m": 1480, "height_above_ground_m": 45, "height_source": "rangefinder"}
    pose = complete_pose(HeightResolver(TERRAIN), 600, 360, home=HOME, **measured)
    assert get_heights(pose) == (1360, 60, "terrain_file")


def test_flight_that_starts_on_the_ground_takes_off_from_its_first_position():
    resolver = HeightResolver(TERRAIN)
    complete_pose(resolver, 0, 0.3)
    pose = complete_pose(resolver, -600, -240)
    assert (*get_heights(pose), pose.home, resolver.faults) == (760, 60, "terrain_file", HOME, [])


@pytest.mark.parametrize(("first_height_m", "is_resumed"), [(80, False), (0, True)])
def test_flight_that_starts_in_the_air_has_no_takeoff_point(first_height_m, is_resumed):
    resolver = HeightResolver(TERRAIN, is_resumed=is_resumed)
    complete_pose(resolver, 0, first_height_m)
    complete_pose(resolver, -300, 0)
    pose = complete_pose(resolver, 600, 360)
    assert (*get_heights(pose), pose.home) == (None, 360, "takeoff", None)
    assert resolver.faults == [heights.NO_TAKEOFF_FAULT]


def test_stated_takeoff_elevation_overrides_reported_altitude_which_has_a_larger_error():
    stated = complete_pose(HeightResolver(TERRAIN, 1000), 600, 360, altitude_m=1370)
    reported = complete_pose(HeightResolver(TERRAIN), 600, 360, altitude_m=1370)
    assert (stated.height_above_ground_m, stated.errors.height_m) == (60, 1.8)
    assert (reported.height_above_ground_m, reported.errors.height_m) == (70, 15.1)


def test_stated_takeoff_elevation_that_contradicts_the_terrain_is_a_fault_and_widens_the_error():
    resolver = HeightResolver(TERRAIN, 1040)
    pose = complete_pose(resolver, 0, 60, home=HOME)
    assert (pose.height_above_ground_m, pose.errors.height_m) == (60, 40)
    assert "is 1040 m, but the terrain at take-off is 1000 m" in resolver.faults[0]


@pytest.mark.parametrize(("offset_m", "fault"), [(500j, heights.VOID_FAULT), (900, heights.OUTSIDE_FAULT)])
def test_unknown_terrain_is_a_fault_and_falls_back_to_the_next_source(offset_m, fault):
    resolver = HeightResolver(TERRAIN)
    pose = complete_pose(resolver, offset_m, 70, home=HOME)
    assert (*get_heights(pose), resolver.faults) == (1070, 70, "takeoff", [fault])
    assert pose.ground_error_m == pytest.approx(0.6 * abs(offset_m), abs=1)
    pose = complete_pose(resolver, offset_m, 70, height_above_ground_m=50, height_source="terrain_report")
    assert (*get_heights(pose), pose.ground_error_m) == (1070, 50, "terrain_report", 15)
    complete_pose(resolver, 0, 70)
    assert resolver.faults == []


@pytest.mark.parametrize(
    ("terrain", "offset_m", "height_m", "faults", "is_grounded"),
    [
        (None, 0, -2, [], True),
        (None, -600, -240, [heights.BELOW_TAKEOFF_FAULT], False),
        (None, -120, 0, [heights.BELOW_TAKEOFF_FAULT], True),
        (TERRAIN, -120, 0, [], False),
        (TERRAIN, 600, 200, [heights.BELOW_TERRAIN_FAULT], False),
    ],
)
def test_flight_below_the_assumed_ground_is_a_fault(terrain, offset_m, height_m, faults, is_grounded):
    resolver = HeightResolver(terrain)
    pose = complete_pose(resolver, offset_m, height_m, home=HOME)
    assert resolver.faults == faults
    assert is_on_ground(Frame(frame=1, at_s=0, size=(4, 3), candidates=[], pose=pose)) == is_grounded
