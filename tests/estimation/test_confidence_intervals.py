"""Short seeded versions of benchmarks/spot_checks.py. The limits allow for the small number of trials."""

import numpy as np
import pytest
from msgspec.structs import replace

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.schema.records import Frame, Label, SpotCheckRequest
from support.replays import (
    DAYS,
    SYNTHETIC_FLIGHT,
    Replay,
    build_fault_replays,
    generate_scenes,
    load_real_replay,
)

HEALTHY = Replay("healthy", SYNTHETIC_FLIGHT, generate_scenes(1, 300, lambda _: 0.8))
METRIC_NAMES = ("precision", "recall", "f1", "mean_iou")


def run_trials(replay, check_count, trial_count, nonresponse_rate=0.0):
    """Yield, for each defined metric, its exact value and each trial's estimate and confidence bounds."""
    exact = replay.compute_exact_summary().overall
    replay.plan_sampling(check_count)
    trial_metrics = [
        replay.compute_final_summary(seed, nonresponse_rate).overall for seed in range(trial_count)
    ]
    for name in METRIC_NAMES:
        estimates = [
            (estimate.value, estimate.low, estimate.high)
            for metrics in trial_metrics
            if (estimate := getattr(metrics, name)).value is not None
        ]
        if estimates:
            yield getattr(exact, name).value, *np.array(estimates).T


def compute_coverage(results):
    return [np.mean((low <= truth) & (truth <= high)) for truth, _, low, high in results]


@pytest.mark.parametrize(("check_count", "nonresponse_rate"), [(10, 0), (30, 0), (30, 1 / 3), (100, 0)])
def test_intervals_cover_exact_value(check_count, nonresponse_rate):
    assert min(compute_coverage(run_trials(HEALTHY, check_count, 50, nonresponse_rate))) >= 0.93


@pytest.mark.parametrize("check_count", [10, 30])
@pytest.mark.parametrize("replay", build_fault_replays(HEALTHY), ids=lambda replay: replay.name)
def test_intervals_cover_exact_value_with_wrong_calibration(replay, check_count):
    assert min(compute_coverage(run_trials(replay, check_count, 50))) >= 0.9


def test_intervals_cover_failure_during_label_outage():
    scenes = generate_scenes(1, 300, lambda progress: 0.3 if progress > 2 / 3 else 0.8)
    assert (
        min(
            compute_coverage(run_trials(Replay("", SYNTHETIC_FLIGHT, scenes, outage=range(200, 301)), 45, 30))
        )
        >= 0.93
    )


def test_intervals_cover_exact_value_without_calibration():
    replay = Replay("", replace(SYNTHETIC_FLIGHT, calibration=None), HEALTHY.scenes)
    assert min(compute_coverage(run_trials(replay, 30, 50))) >= 0.93


def test_real_days_are_covered_with_lower_error_than_random_sampling(data):
    gains, covered = [], []
    for replay in (load_real_replay(day, [name]) for name in ("person", "car") for day in DAYS):
        precision, recall, *_ = run_trials(replay, 30, 30)
        covered += compute_coverage([precision, recall])
        errors = [np.mean((value - truth) ** 2) for truth, value, _, _ in (precision, recall)]
        gains += list(replay.compute_random_sampling_mse(30)[:, 0] / errors)
    assert np.median(gains) > 2.5 and min(gains) > 1
    assert np.mean(covered) >= 0.95


def test_error_is_small_on_long_flight_with_many_checks():
    replay = Replay("", SYNTHETIC_FLIGHT, generate_scenes(2, 4000, lambda _: 0.45))
    results = list(run_trials(replay, 500, 4))
    assert min(compute_coverage(results)) >= 0.75
    assert all(
        (high - low).max() < 0.12 and abs(value - truth).max() < 0.04 for truth, value, low, high in results
    )


def test_unlabelled_segment_widens_recall_interval():
    def estimate_recall(is_answered):
        evaluator = OnlineEvaluator(SYNTHETIC_FLIGHT)
        for index, (candidates, label_boxes) in enumerate(HEALTHY.scenes):
            evaluator.add_record(Frame(frame=index, at_s=index, size=(640, 512), candidates=candidates))
            if index % 5 == 0:
                evaluator.add_record(
                    SpotCheckRequest(
                        frame=index, chance=0.2, at_s=index, size=(640, 512), candidates=candidates
                    )
                )
                evaluator.add_record(Label(frame=index, marks=label_boxes if is_answered(index) else None))
        return evaluator.end_flight("landed").summary.overall.recall

    uniform, early = (
        estimate_recall(lambda index: index % 15 == 0),
        estimate_recall(lambda index: index < 100),
    )
    assert early.high - early.low > 1.2 * (uniform.high - uniform.low)


def test_alternative_thresholds_are_estimated_from_same_checks():
    exact = HEALTHY.compute_exact_summary().alternatives["person"]
    HEALTHY.plan_sampling(60)
    estimated = HEALTHY.compute_final_summary(0).alternatives["person"]
    assert [alternative.threshold for alternative in estimated] == [0.3, 0.4, 0.6, 0.7]
    for estimate, truth in zip(estimated, exact, strict=True):
        assert estimate.detections == truth.detections
        assert (estimate.precision, estimate.recall) == pytest.approx(
            (truth.precision, truth.recall), abs=0.1
        )
