import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from skytally.estimation.sampler import SpotCheckSampler, SystematicSampler
from skytally.schema.records import Frame
from support.replays import SYNTHETIC_FLIGHT, generate_scenes

ALERT = (0, 0.9, 0.0, 0.0, 20.0, 40.0)
CANDIDATE_SEQUENCES = {
    "typical": [candidates for candidates, _ in generate_scenes(0, 600, lambda _: 0.8)],
    "empty": [[]] * 600,
    "crowded": [[ALERT] * 50] * 600,
    "dense start": [[ALERT] * 20] * 100 + [[]] * 500,
    "dense end": [[]] * 500 + [[ALERT] * 20] * 100,
}


def run_sampler(
    sequence,
    flight=SYNTHETIC_FLIGHT,
    seed=0,
    budget_fraction=1.0,
    check_count=None,
    frame_count=None,
    checks_per_minute=None,
):
    """Return each frame's inclusion probability and whether it was picked, at ten frames per second."""
    sampler = SpotCheckSampler(
        flight, seed, check_count=check_count, frame_count=frame_count, checks_per_minute=checks_per_minute
    )
    sampler.budget_fraction = budget_fraction
    frames = [
        Frame(frame=index + 1, at_s=index / 10, size=(640, 512), candidates=candidates)
        for index, candidates in enumerate(sequence)
    ]
    picked = [sampler.sample_frame(frame) for frame in frames]
    return np.array([frame.chance for frame in frames]), np.array(picked)


@pytest.mark.parametrize("calibration", [SYNTHETIC_FLIGHT.calibration, None])
@pytest.mark.parametrize("name", CANDIDATE_SEQUENCES)
def test_recording_budget_is_met_and_spread_over_frames(name, calibration):
    probabilities, picked = run_sampler(
        CANDIDATE_SEQUENCES[name],
        replace(SYNTHETIC_FLIGHT, calibration=calibration),
        check_count=30,
        frame_count=600,
    )
    assert 28 <= picked.sum() <= 32
    assert probabilities.min() > 0 and probabilities.max() <= 1
    assert picked.reshape(3, -1).sum(axis=1).min() >= 2


@pytest.mark.parametrize("name", CANDIDATE_SEQUENCES)
def test_live_source_meets_check_rate(name):
    probabilities, picked = run_sampler(CANDIDATE_SEQUENCES[name] * 10, checks_per_minute=10)
    assert 92 <= picked.sum() <= 108
    assert probabilities.min() > 0


def test_empty_recording_does_not_defer_checks_to_end():
    probabilities, _ = run_sampler(CANDIDATE_SEQUENCES["empty"], check_count=30, frame_count=600)
    tenths = probabilities.reshape(10, -1).sum(axis=1)
    assert tenths.min() > 1.3 and tenths.max() < 6.5


def test_reduced_budget_fraction_lowers_picks_and_inclusion_probabilities():
    probabilities, picked = run_sampler(
        CANDIDATE_SEQUENCES["typical"] * 10, budget_fraction=0.25, checks_per_minute=20
    )
    assert picked.sum() == pytest.approx(50, abs=4)
    assert picked.sum() == pytest.approx(probabilities.sum(), abs=1.01)


def test_budget_of_at_least_frame_count_picks_every_frame():
    probabilities, picked = run_sampler(CANDIDATE_SEQUENCES["typical"][:25], check_count=30, frame_count=25)
    assert picked.all() and (probabilities == 1).all()


@pytest.mark.parametrize("stated", [1, 200])
def test_frames_past_stated_length_have_positive_decaying_probability(stated):
    probabilities, picked = run_sampler(
        CANDIDATE_SEQUENCES["typical"] * 10, check_count=10, frame_count=stated
    )
    assert probabilities.min() > 0 and picked[3000:].any()
    assert picked.sum() < 80


def test_frames_with_alerts_or_vanished_objects_have_higher_probability():
    sequence = ([[]] * 50 + [[ALERT] * 8] * 20 + [[]] * 30) * 5
    probabilities, _ = run_sampler(sequence, check_count=30, frame_count=500)
    assert probabilities[260] > 3 * probabilities[245] and probabilities[270] > 3 * probabilities[245]


def test_transient_alerts_do_not_dominate_persistent_alerts():
    sequence = ([[]] * 100 + [[ALERT]] + [[]] * 100 + [[ALERT]] * 50) * 20
    probabilities = run_sampler(sequence, checks_per_minute=2)[0].reshape(20, -1)[5:]
    assert probabilities[:, 100].mean() < 3 * probabilities[:, -25].mean()


def test_frequent_class_does_not_dominate_rare_class():
    cars = [(1, *ALERT[1:])] * 40
    sequence = [[ALERT, *cars] if index % 20 == 19 else cars for index in range(600)]
    flight = replace(SYNTHETIC_FLIGHT, classes=["person", "car"], thresholds=[0.5, 0.5])
    probabilities, _ = run_sampler(sequence, flight, check_count=30, frame_count=600)
    assert probabilities[19::20].mean() > 3 * probabilities.mean()


def test_picks_are_determined_by_seed():
    first, repeated, other = (
        run_sampler(CANDIDATE_SEQUENCES["typical"], seed=seed, check_count=30, frame_count=600)[1]
        for seed in (1, 1, 2)
    )
    assert (first == repeated).all() and (first != other).any()


def test_pick_frequency_equals_inclusion_probability():
    targets = [0.02, 0.5, 0.9, 1.0, 0.1, 0.3, 0.7, 0.05]
    draws = np.array(
        [
            [systematic_sampler.draw_sample(target) for target in targets]
            for systematic_sampler in map(SystematicSampler, range(4000))
        ]
    )
    probabilities, picked = draws.mean(axis=0).T
    assert picked == pytest.approx(probabilities, abs=0.025)


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=60), st.integers(0, 1000))
def test_pick_count_stays_within_one_of_cumulative_probability(targets, seed):
    systematic_sampler = SystematicSampler(seed)
    probabilities, picked = np.array([systematic_sampler.draw_sample(target) for target in targets]).T
    assert probabilities.min() > 0 and probabilities.max() <= 1
    assert np.abs(np.cumsum(probabilities - picked)).max() < 1 + 1e-9
