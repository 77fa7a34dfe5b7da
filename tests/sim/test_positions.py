"""The agent over real terrain, against the simulator's ground truth."""

import importlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from skytally.detector.settings import DetectorSettings
from skytally.geo.coordinates import compute_offset_m
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import RunSettings


def test_finds_and_coverage_on_30_degree_slope_match_ground_truth(data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    positions = importlib.import_module("positions")
    path = data / "terrain/cobb.tif"
    flight, slope_deg = positions.SiteSampler(path).create_flight(positions.CASES[0], seed=6)
    score = positions.score_flight(flight, path, modes=["terrain"])["terrain"]
    assert slope_deg == pytest.approx(30, abs=2)
    assert len(score.errors_m) >= 15
    assert np.mean(np.less_equal(score.errors_m, score.radii_m)) >= 0.9
    assert np.median(score.radii_m) < 15
    assert score.covered_m2 == pytest.approx(score.true_m2, rel=0.05)


def test_simulator_options_set_site_height_and_reference_position(data):
    origin_deg, takeoff_deg = (44.262, -71.296), (44.2706, -71.3033)  # below the summit, and on it
    settings = RunSettings(
        source="sim",
        detector=DetectorSettings(model=""),
        terrain=data / "terrain/N44W072.hgt",
        sim_scenario="search",
        sim_frames=1,
        sim_height_m=100,
        sim_origin=origin_deg,
        sim_takeoff=takeoff_deg,
    )
    with ExitStack() as exit_stack:
        context = open_run_context(settings, exit_stack)
        pose = next(iter(context.source)).pose
    ground_m, takeoff_m = (
        context.terrain.find_sample(p)[0] for p in ((pose.lat_deg, pose.lon_deg), takeoff_deg)
    )
    assert pose.home == takeoff_deg
    assert ground_m < takeoff_m - 500
    # The true ground differs from the file by 3 m or more (1 σ) at each of the two points.
    assert pose.height_m == pytest.approx(ground_m + 100 - takeoff_m, abs=15)
    assert abs(compute_offset_m(origin_deg, context.settings.reference_position)) < 30
    assert context.settings.max_slope_deg is None
