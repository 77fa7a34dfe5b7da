"""The estimate of the dependence between looks."""

import numpy as np
import pytest

from skytally.coverage.dependence import SubjectSightings, estimate_dependence, track_subjects
from skytally.coverage.detection import DEFAULT_DEPENDENCE, convert_to_hazard


@pytest.mark.parametrize("dependence", [1.0, 6.0])
def test_estimate_recovers_the_dependence_of_many_subjects(dependence):
    random = np.random.default_rng(1)
    frailty = random.gamma(1 / dependence, size=300)
    found_counts = random.binomial(12, 1 - np.exp(-frailty * convert_to_hazard(np.float32(0.6), dependence)))
    estimate = estimate_dependence([(found_count, 12) for found_count in found_counts.tolist()])
    assert estimate.value == pytest.approx(dependence, rel=0.2)


def test_without_repeated_sightings_the_default_applies():
    estimate = estimate_dependence([(1, 1), (0, 1)])
    assert estimate.value == pytest.approx(DEFAULT_DEPENDENCE, rel=0.01)
    assert estimate.for_high < estimate.value < estimate.for_low


def test_subjects_are_tracked_by_position_unless_ambiguous():
    frames = [
        SubjectSightings(np.array(positions_m, complex), np.array(is_found, bool))
        for positions_m, is_found in [
            ([0, 4], [1, 0]),
            ([4.5, 0.5j], [0, 1]),
            ([2], [1]),
            ([], []),
            ([2], [0]),
        ]
    ]
    assert track_subjects(frames) == [(2, 2), (0, 2), (1, 1), (0, 1)]
