"""Kriging of a count's error over unlabelled frames from its errors on labelled frames, and its priors.

The score model's error on a frame has three components:
- a trend over the whole window, linear in features of the frame;
- a drift that is correlated between nearby frames, with a scale per frame;
- independent noise.

Sites alternate along the flight: a gap of unlabelled frames, a labelled frame, a gap, and so on, ending with
a gap. The first axis of every array is a batch of independent counts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skytally.estimation.score_model import THRESHOLD_BIN
from skytally.metrics.boxes import FloatArray, IntArray

GAP_SITES, CHECK_SITES = slice(0, None, 2), slice(1, None, 2)

_JITTER = 1e-9
"""Keeps the covariance matrix invertible when a labelled frame has zero variance."""


@dataclass(frozen=True, slots=True)
class KrigingResult:
    gap_errors: FloatArray
    """The predicted error of each gap."""
    weights: FloatArray
    """The kriging weights: their dot product with the checks' errors predicts the gaps' total error."""
    variance: FloatArray
    """The variance of that prediction under the prior."""
    chi_square: FloatArray
    """The squared Mahalanobis norm of the errors. Its prior mean is the number of informative checks."""
    residuals: FloatArray
    """The leave-one-out residual of each check."""


def krige_errors(
    position: FloatArray, trend: FloatArray, drift: FloatArray, noise: FloatArray, errors: FloatArray
) -> KrigingResult:
    """Predict the errors of the gaps from the `errors` of the checks.

    `trend` (batch, site, feature) and `drift` (batch, site) are standard deviations; `noise` is a variance.
    The drift's correlation decays by a factor of e per unit of `position`.
    """
    correlation = np.exp(-np.abs(position[:, None] - position))
    gap_trend, gap_drift = trend[:, GAP_SITES].sum(axis=1), drift[:, GAP_SITES]
    check_trend, check_drift = trend[:, CHECK_SITES], drift[:, CHECK_SITES]

    check_covariance = (
        check_trend @ check_trend.transpose(0, 2, 1)
        + check_drift[:, :, None] * correlation[CHECK_SITES, CHECK_SITES] * check_drift[:, None]
    )
    diagonal = np.arange(errors.shape[1])
    check_covariance[:, diagonal, diagonal] += noise[:, CHECK_SITES] + _JITTER
    cross_covariance = (check_trend * gap_trend[:, None]).sum(-1) + check_drift * (
        gap_drift @ correlation[GAP_SITES, CHECK_SITES]
    )
    prior_variance = (gap_trend**2).sum(-1) + (
        gap_drift @ correlation[GAP_SITES, GAP_SITES] * gap_drift + noise[:, GAP_SITES]
    ).sum(-1)

    inverse = np.linalg.inv(check_covariance)
    solved = inverse @ np.stack([cross_covariance, errors], axis=-1)
    weights, dual_weights = solved[..., 0], solved[..., 1]
    slopes = dual_weights[:, None] @ check_trend
    return KrigingResult(
        gap_errors=(trend[:, GAP_SITES] * slopes).sum(-1)
        + gap_drift * (check_drift * dual_weights @ correlation[CHECK_SITES, GAP_SITES]),
        weights=weights,
        variance=np.maximum(prior_variance - (weights * cross_covariance).sum(-1), 0.0),
        chi_square=(dual_weights * errors).sum(-1),
        residuals=dual_weights / inverse[:, diagonal, diagonal],
    )


class ErrorPrior(NamedTuple):
    """The prior of a count: its expected value and the components of its error, as class × site arrays.

    The variances are deliberately large, so that a few labels dominate the prior.
    """

    expected: FloatArray
    upper_bound: FloatArray
    trend: FloatArray
    drift: FloatArray
    noise: FloatArray
    correlation_length_picks: float
    """The correlation length of the drift, in intervals between picks."""


def build_true_positive_prior(
    frame_counts: IntArray, alerts: FloatArray, expected_tp: FloatArray
) -> ErrorPrior:
    """Build the prior of the true positives. It allows any precision, whatever the scores."""
    true_positives = expected_tp[..., THRESHOLD_BIN:].sum(-1)
    # An isolated alert may have a different precision from one among many.
    frames_with_alerts = -frame_counts * np.expm1(-alerts / np.maximum(frame_counts, 1))
    trend = np.stack([0.27 * alerts, 0.7 * true_positives, 0.2 * frames_with_alerts], axis=-1)
    return ErrorPrior(
        true_positives, alerts, trend, 0.5 * alerts, 0.35 * alerts, correlation_length_picks=2.2
    )


def build_false_negative_prior(
    frame_counts: IntArray,
    candidates: IntArray,
    expected_tp: FloatArray,
    vanished: FloatArray,
    unseen_per_object: list[float],
) -> ErrorPrior:
    """Build the prior of the false negatives, which may accompany low scores, true positives or neither."""
    below_threshold, true_positives = (
        expected_tp[..., :THRESHOLD_BIN].sum(-1),
        expected_tp[..., THRESHOLD_BIN:].sum(-1),
    )
    undetected = (
        np.array(unseen_per_object)[:, None] * (below_threshold + true_positives) + 0.005 * frame_counts
    )
    # A false positive, or a candidate just under the threshold, is often a poorly localized object.
    mislocalized = 0.15 * (candidates[..., THRESHOLD_BIN - 1 :].sum(-1) - true_positives)
    false_negatives = 1.2 * below_threshold + undetected + mislocalized
    trend = np.stack([below_threshold, 0.4 * true_positives, 0.4 * vanished, 0.15 * frame_counts], axis=-1)
    drift, noise = 0.9 * false_negatives + 0.4 * frame_counts, 3.3 * false_negatives + 0.18 * frame_counts
    return ErrorPrior(
        false_negatives,
        np.full(false_negatives.shape, np.inf),
        trend,
        drift,
        noise,
        correlation_length_picks=5,
    )
