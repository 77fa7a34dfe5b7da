import numpy as np
import pytest

from skytally.metrics.jackknife import estimate_ratio
from skytally.metrics.paired_difference import estimate_ratio_difference


def estimate_by_flight(baseline_counts, candidate_counts, object_counts):
    numerators, denominators = (
        np.float64([baseline_counts, candidate_counts]),
        np.float64([object_counts] * 2),
    )
    return estimate_ratio_difference(numerators, denominators, np.arange(len(object_counts)))


def test_equal_flights_give_paired_t_interval_plus_pseudo_count():
    difference = estimate_by_flight([20, 50, 80, 90], [25, 57, 84, 98], [100] * 4)
    variance = np.var([0.05, 0.07, 0.04, 0.08], ddof=1) / 4 + 2 / 402**2
    half_width = 3.182 * variance**0.5
    assert (difference.low, difference.value, difference.high) == pytest.approx(
        (0.06 - half_width, 0.06, 0.06 + half_width)
    )
    assert difference.low > 0
    assert estimate_ratio(np.float64([20, 50, 80, 90]), np.full(4, 100.0)).high > difference.candidate


def test_three_flights_with_one_subject_each_show_no_difference():
    difference = estimate_by_flight([20] * 3, [0] * 3, [20] * 3)
    assert (difference.value, difference.low) == (-1, -1)
    assert difference.high > 0


def test_single_unit_gives_no_interval():
    difference = estimate_by_flight([5, 0, 0], [9, 0, 0], [10, 0, 0])
    assert (difference.value, difference.low, difference.high) == (pytest.approx(0.4), None, None)


@pytest.mark.parametrize("flight_count", [3, 6, 20])
def test_interval_covers_true_difference_when_advantage_varies_by_flight(flight_count):
    rng = np.random.default_rng(flight_count)
    covered = []
    for _ in range(1000):
        object_counts = 1 + rng.lognormal(3, 1, flight_count).astype(int)
        recalls = rng.uniform(0.3, 0.7, flight_count)
        advantages = rng.uniform(-0.15, 0.25, flight_count)
        counts = (rng.binomial(object_counts, probability) for probability in (recalls, recalls + advantages))
        difference = estimate_by_flight(*counts, object_counts)
        covered.append(difference.low <= 0.05 <= difference.high)
    assert 0.94 <= np.mean(covered) <= 0.995
