import numpy as np
from pytest import approx

from skytally.metrics.platt_scaling import calibrate_scores, fit_platt_scaling
from skytally.schema.calibration import PlattParameters


def test_fit_recovers_platt_parameters():
    rng = np.random.default_rng(0)
    score = rng.uniform(0.01, 0.99, 20_000)
    is_true_positive = rng.random(len(score)) < calibrate_scores(PlattParameters(2.0, -1.5), score)
    fitted = fit_platt_scaling(score, is_true_positive, object_count=int(is_true_positive.sum() * 1.25))
    assert (fitted.slope, fitted.bias, fitted.unseen_per_object) == approx((2, -1.5, 0.25), abs=0.08)


def test_separable_scores_give_probabilities_strictly_between_zero_and_one():
    score = np.array([0.0, 0.1, 0.9, 1.0])
    probabilities = calibrate_scores(fit_platt_scaling(score, score > 0.5, 2), score[1:3])
    assert 0.001 < probabilities[0] < 0.5 < probabilities[1] < 0.999
