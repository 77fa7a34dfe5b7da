import numpy as np
import pytest
from msgspec.structs import replace

from skytally.metrics.jackknife import estimate_rate
from skytally.metrics.requirement import check_requirements, format_distinct, get_false_positive_limit
from skytally.schema.summary import Estimate, Metrics, MetricsByClass
from support.flights import CALIBRATION, PERSON_CALIBRATION


def build_calibration(**changes):
    return replace(CALIBRATION, classes={"person": replace(PERSON_CALIBRATION, **changes)})


def build_scores(tp, fn, fp, frame_count=1000):
    recall = Estimate(*[tp / (tp + fn)] * 3) if tp + fn else Estimate()
    metrics = Metrics(
        tp=tp, fn=fn, fp=fp, recall=recall, false_positives_per_frame=Estimate(fp / frame_count)
    )
    return MetricsByClass(
        frames=frame_count, labelled_frames=frame_count, overall=metrics, classes={"person": metrics}
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 2 * 100 / 400),
        ({"required_precision": 0.5}, 400 / 400),
        ({"precision": Estimate(1.0), "required_precision": 0.9}, 3 / 400),
        ({"max_false_positives_per_frame": 0.01}, 0.01),
    ],
    ids=["twice the validated rate", "explicit precision", "no validated false positive", "stated"],
)
def test_false_positive_limit_of_400_true_positives_in_400_frames(changes, expected):
    assert get_false_positive_limit(build_calibration(**changes), "person") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tp", "fn", "fp", "verdict", "failures"),
    [
        (90, 10, 499, "ok", ()),
        (90, 10, 501, "degraded", ("false_alerts",)),
        (69, 31, 0, "degraded", ("missed_objects",)),
        (0, 5, 900, "degraded", ("missed_objects", "false_alerts")),
        (3, 0, 0, "unknown", ()),
        (0, 0, 400, "unknown", ()),
        (0, 0, 900, "degraded", ("false_alerts",)),
    ],
)
def test_recall_and_false_positive_rate_are_judged_and_precision_is_not(tp, fn, fp, verdict, failures):
    result = check_requirements(build_scores(tp, fn, fp), CALIBRATION)
    assert (result.verdict, result.failures) == (verdict, failures)


def test_omitted_empty_frames_deny_ok_but_not_a_recall_failure():
    assert check_requirements(build_scores(90, 10, 0), CALIBRATION, 200).verdict == "unknown"
    assert check_requirements(build_scores(10, 90, 900), CALIBRATION, 200).failures == ("missed_objects",)


def test_close_values_are_formatted_apart():
    assert format_distinct(0.7069, 0.7072) == ["0.7069", "0.7072"]
    assert format_distinct(0.0004, 0.5) == ["0.0004", "0.5000"]


@pytest.mark.parametrize("cluster_size", [1, 8])
def test_rate_interval_covers_clustered_counts(cluster_size):
    generator, frames = np.random.default_rng(0), np.full(20, 50.0)
    rates = [
        estimate_rate(cluster_size * generator.poisson(2.0, 20).astype(float), frames) for _ in range(300)
    ]
    assert np.mean([rate.low <= cluster_size * 0.04 <= rate.high for rate in rates]) >= 0.93
