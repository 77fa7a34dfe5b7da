import numpy as np
import pytest

from skytally.metrics import jackknife
from skytally.metrics.matcher import match_batch
from skytally.schema.calibration import Matching
from skytally.schema.summary import Estimate
from support.datasets import make_frame, make_frame_batch, make_square

TP_FRAME, FN_FRAME = make_frame([(make_square(0), 0.9)], [make_square(0)]), make_frame([], [make_square(0)])


def compute_person_metrics(*flights):
    batch = make_frame_batch(*(labelled_frame for flight in flights for labelled_frame in flight))
    flight_index = np.repeat(np.arange(len(flights)), [len(flight) for flight in flights])
    return jackknife.compute_jackknife_metrics(
        batch, match_batch(batch, Matching()), [0.5, 0.5], flight_index
    ).classes["person"]


@pytest.mark.parametrize("flights", [3, 5, 12])
def test_intervals_cover_mean_when_flights_differ(flights):
    rng = np.random.default_rng(flights)
    covered = 0
    for _ in range(1000):
        object_counts = rng.integers(20, 400, flights)
        true_positives = rng.binomial(object_counts, rng.beta(7, 3, flights))
        estimate = jackknife.estimate_ratio(true_positives.astype(float), object_counts.astype(float))
        covered += estimate.low <= 0.7 <= estimate.high
    assert covered >= 930


def test_between_flight_variance_widens_interval():
    homogeneous = compute_person_metrics(
        *[[TP_FRAME, TP_FRAME, FN_FRAME] * 20] * 2,
        [TP_FRAME, TP_FRAME, FN_FRAME] * 19 + [TP_FRAME, FN_FRAME, FN_FRAME],
    )
    heterogeneous = compute_person_metrics([TP_FRAME] * 60, [TP_FRAME] * 59 + [FN_FRAME], [FN_FRAME] * 60)
    assert homogeneous.recall.value == heterogeneous.recall.value
    assert heterogeneous.recall.low < 0.2 and homogeneous.recall.low > 0.45


def test_only_flights_containing_class_are_resampling_units():
    assert compute_person_metrics([TP_FRAME, FN_FRAME], [TP_FRAME], [FN_FRAME]).resampled_by == "flight"
    assert compute_person_metrics([TP_FRAME, FN_FRAME], [TP_FRAME], [make_frame()]).resampled_by == "stretch"


def test_perfect_recall_on_three_flights_has_wide_interval():
    recall = compute_person_metrics(*[[TP_FRAME] * 100] * 3).recall
    assert (recall.value, recall.high) == (1, 1) and recall.low < 0.5


def test_ratio_with_zero_denominator_is_undefined():
    metrics = compute_person_metrics([make_frame()])
    assert metrics.recall == metrics.precision == metrics.f1 == metrics.mean_iou == Estimate()
