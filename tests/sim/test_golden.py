"""Golden values for the strings that seed the simulator: "route", "scene", "plot", "track" and "corner".

Changing one of them, or the order of the random draws, changes every simulated flight and the starter
detector's training set. No value here depends on pixels, which vary with the OpenCV version.
"""

from unittest.mock import Mock

import numpy as np
import pytest

from skytally.schema.pose import Attitude, Pose
from skytally.sim.flight import SimulatedFlight
from skytally.sim.world import World

SEED, FRAME_COUNT = 7, 900


@pytest.fixture(scope="module")
def flight():
    return SimulatedFlight(SEED, FRAME_COUNT)


@pytest.mark.parametrize(
    ("frame_number", "position", "aircraft", "gimbal"),
    [
        (1, (47.2148085, 14.5652709, 69.06), (0.35, -8.23, -0.56), (0.35, -60.23, -0.56)),
        (120, (47.2153448, 14.5652661, 69.74), (1.21, -8.31, 0.24), (1.21, -60.31, 0.24)),
        (700, (47.2155077, 14.5658188, 70.52), (181.58, -7.78, 0.71), (181.58, -59.78, 0.71)),
    ],
)
def test_measured_pose_matches_golden_value(flight, frame_number, position, aircraft, gimbal):
    assert flight.capture(frame_number).pose == Pose(*position, Attitude(*aircraft), Attitude(*gimbal))


@pytest.mark.parametrize(
    ("frame_number", "identity", "xyxy", "position_deg"),
    [
        (60, "vehicle 0.0.0", (253.5, 391.2, 300.0, 458.7), (47.2153148, 14.5652170)),
        (60, "person 0.0.3", (150.6, 420.9, 165.9, 439.3), (47.2153092, 14.5651115)),
        (120, "vehicle 0.2.0", (363.9, 163.7, 397.4, 221.0), (47.2157646, 14.5653292)),
        (120, "person 0.1.5", (161.3, 326.2, 175.6, 345.1), (47.2156530, 14.5651231)),
        (700, "vehicle 1.0.2", (421.5, 308.2, 483.7, 362.1), (47.2151799, 14.5656625)),
        (700, "person 1.0.5", (154.0, 207.2, 179.8, 224.6), (47.2150863, 14.5659423)),
    ],
)
def test_ground_truth_matches_golden_value(flight, frame_number, identity, xyxy, position_deg):
    target = {target.identity: target for target in flight.sightings(frame_number)}[identity]
    assert target.mark.xyxy == xyxy
    assert (target.lat_deg, target.lon_deg) == pytest.approx(position_deg, abs=1e-7)


def test_field_boundary_matches_golden_value():
    boundary_m = World(SEED, hard_from_s=15).get_cell(0, 0).base.polygon
    expected_m = [[5.456, -7.606], [48.742, -3.282], [45.648, 36.587], [-4.708, 37.09]]
    assert boundary_m.round(3).tolist() == expected_m


def test_texture_seed_matches_golden_value(monkeypatch):
    default_rng = Mock(wraps=np.random.default_rng)
    monkeypatch.setattr(np.random, "default_rng", default_rng)
    SimulatedFlight(SEED, FRAME_COUNT)
    default_rng.assert_called_once_with(9994787576992613446)
