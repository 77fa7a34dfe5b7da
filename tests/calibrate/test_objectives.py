import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.calibrate.objectives import AlertBudget, BestF, LeastCost, PrecisionFloor, RecallTarget
from skytally.calibrate.threshold_selection import (
    ClassCandidates,
    choose_threshold,
    cross_validate_threshold,
    describe_unmet_objective,
)
from skytally.metrics.counts import PrCurve
from skytally.metrics.requirement import compute_required_ratio

SCORES = np.array([95, 91, 88, 84, 80, 74, 69, 62, 55, 48, 44, 39, 33, 28, 22, 18, 12, 9, 5, 3]) / 100
IS_TRUE_POSITIVE = np.array([1, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0], bool)
CURVE = PrCurve.from_scores(SCORES, IS_TRUE_POSITIVE, object_count=10, frame_count=600)


@pytest.mark.parametrize(
    ("objective", "class_count", "threshold"),
    [
        (RecallTarget(0.7), 1, 0.55),
        (RecallTarget(0.9), 1, 0.33),
        (RecallTarget(1), 1, 0.18),
        (PrecisionFloor(0.75), 1, 0.55),
        (PrecisionFloor(1), 1, 0.88),
        (BestF(1), 1, 0.33),
        (BestF(0.1), 1, 0.88),
        (LeastCost(miss=10), 1, 0.18),
        (LeastCost(miss=1, false_alarm=10), 1, 0.88),
        (AlertBudget(2, frames_per_s=10), 1, 0.55),
        (AlertBudget(2, frames_per_s=10), 2, 0.74),
        (AlertBudget(0, frames_per_s=10), 1, 0.88),
    ],
)
def test_objective_selects_expected_threshold(objective, class_count, threshold):
    assert describe_unmet_objective(CURVE, objective, class_count) is None
    assert choose_threshold(CURVE, objective, class_count) == threshold


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1), st.integers(1, 10))
def test_recall_target_selects_highest_feasible_threshold(candidates, tenths):
    score, is_true_positive = np.array([*candidates, (5, True)]).T
    curve = PrCurve.from_scores(
        score / 10, is_true_positive == 1, object_count=is_true_positive.sum(), frame_count=1
    )
    feasible = [
        t for t in range(1, 10) if 10 * is_true_positive[score >= t].sum() >= tenths * is_true_positive.sum()
    ]
    assert choose_threshold(curve, RecallTarget(tenths / 10), 1) == max(feasible) / 10


@pytest.mark.parametrize(
    ("objective", "expected_text"),
    [
        (RecallTarget(0.9), "nearest is 0.7, with recall 0.666 and precision 0.666: 1 false negatives in 3"),
        (PrecisionFloor(0.9), "1 false positives (0.1 per frame)"),
        (AlertBudget(1, frames_per_s=1), "6 false alerts a minute"),
        (LeastCost(miss=1, false_alarm=5), "never alerting"),
    ],
)
def test_unmet_objective_reports_nearest_point_and_cost(objective, expected_text):
    curve = PrCurve.from_scores(
        np.array([0.9, 0.8, 0.7, 0.6]), np.array([False, True, True, False]), object_count=3, frame_count=10
    )
    assert expected_text in describe_unmet_objective(curve, objective, 1)


def test_class_without_true_positives_meets_no_objective():
    assert "best recall is 0" in describe_unmet_objective(
        PrCurve.from_scores(np.array([0.9]), np.array([False]), 5, 10), BestF(), 1
    )


def test_held_out_flight_does_not_affect_its_threshold():
    score, flight_index = np.array([0.9, 0.8, 0.4, 0.3]), np.array([0, 0, 1, 1])
    candidates = ClassCandidates(
        score, np.ones(4, bool), flight_index, object_counts=np.array([2, 2]), frame_counts=np.array([5, 5])
    )
    results = cross_validate_threshold(candidates, ["easy", "hard"], RecallTarget(1), 1)
    assert [(held_out.threshold, held_out.recall) for held_out in results.values()] == [(0.3, 1), (0.8, 0)]


@given(st.floats(1e-6, 1), st.floats(0, 1), st.none() | st.floats(0, 1))
def test_required_ratio_is_at_least_half_of_validated_value(validated, margin, explicit):
    assert validated / 2 <= compute_required_ratio(validated, margin, explicit) <= 1


def test_required_ratio_is_validated_value_minus_margin():
    assert [
        compute_required_ratio(0.9, 0.15, None),
        compute_required_ratio(0.2, 0.15, None),
        compute_required_ratio(0.9, 0.15, 0.8),
    ] == [
        0.75,
        0.1,
        0.8,
    ]
