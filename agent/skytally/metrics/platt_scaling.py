"""Platt scaling: the probability that a candidate is a true positive, fitted on validation flights.

The fit only guides the sampler and reduces the variance of the estimates. Labels correct it where it is
wrong.
"""

import numpy as np

from skytally.metrics.boxes import BoolArray, FloatArray
from skytally.schema.calibration import PlattParameters

_SCORE_EPSILON = 1e-4
_L2_WEIGHT = 0.5
"""L2 regularization towards the identity mapping keeps the fit finite on few or separable candidates."""
_MAX_ITERATIONS = 200


def calibrate_scores(parameters: PlattParameters, score: FloatArray) -> FloatArray:
    """Return the calibrated probability of each `score`."""
    return _sigmoid(parameters.slope * _logit(score) + parameters.bias)


def fit_platt_scaling(score: FloatArray, is_true_positive: BoolArray, object_count: int) -> PlattParameters:
    """Fit one class by Newton's method.

    `score` and `is_true_positive` cover its candidates down to the minimum score, excluding ignored ones.
    `object_count` is its number of ground-truth objects.
    """
    design = np.stack([_logit(score), np.ones(len(score))], axis=1)
    identity = np.array([1.0, 0.0])

    def compute_loss(coefficients: FloatArray) -> float:
        log_odds = design @ coefficients
        return float(
            (np.logaddexp(0, log_odds) - is_true_positive * log_odds).sum()
            + _L2_WEIGHT / 2 * ((coefficients - identity) ** 2).sum()
        )

    coefficients = identity
    for _ in range(_MAX_ITERATIONS):
        probabilities = _sigmoid(design @ coefficients)
        gradient = design.T @ (probabilities - is_true_positive) + _L2_WEIGHT * (coefficients - identity)
        step = np.linalg.solve(
            design.T * (probabilities * (1 - probabilities)) @ design + _L2_WEIGHT * np.eye(2), gradient
        )
        while compute_loss(coefficients - step) > compute_loss(
            coefficients
        ):  # Newton's step overshoots far from the optimum
            step /= 2
        coefficients = coefficients - step
        if np.abs(step).max() < 1e-8:
            break
    tp_count = int(is_true_positive.sum())
    undetected_ratio = (object_count - tp_count + 0.1) / (tp_count + 1)
    return PlattParameters(
        round(float(coefficients[0]), 4), round(float(coefficients[1]), 4), round(undetected_ratio, 4)
    )


def _logit(score: FloatArray) -> FloatArray:
    clipped = np.clip(score, _SCORE_EPSILON, 1 - _SCORE_EPSILON)
    logit: FloatArray = np.log(clipped / (1 - clipped))
    return logit


def _sigmoid(log_odds: FloatArray) -> FloatArray:
    probabilities: FloatArray = (1 + np.tanh(log_odds / 2)) / 2
    return probabilities
