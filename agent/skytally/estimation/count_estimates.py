"""Estimates of a window's true positives and false negatives, with 95% confidence intervals.

- The counts of labelled frames are exact; only the unlabelled frames contribute variance.
- The intervals are asymmetric, so they remain valid for small counts.
- The weights of the variance components were tuned for coverage: see docs/validation.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from skytally.estimation.sufficient_statistics import ClassStatistics, CountPrediction, LabelledSums

Z_95 = 1.96

_TP_PRIOR_WEIGHT, _FN_PRIOR_WEIGHT = 2.0, 5.6
"""Prior weights of the model variance. False negatives come in bursts that a few labels can all miss."""
_VANISHED_VARIANCE_WEIGHT = 5.0
"""Every vanished object may be a false negative in a frame that was not sampled."""
_HALF_CORRECTION_CHECKS = 300
"""At this many checks, the Horvitz-Thompson correction has a weight of at least one half."""
_FULL_VARIANCE_CHECKS = 100
"""From this many checks, the variance includes all of the Horvitz-Thompson variance."""
_CENTRE_SHIFT = 0.3
"""The fraction of the unapplied Horvitz-Thompson correction that shifts the interval's centre."""
_TP_INTERVAL_MARGIN = 6
"""Added to both sides of the interval of true positives. It matters when few alerts are unlabelled."""
_CORRELATION_LIMITS = (-0.9, 0.6)
"""Limits on the error correlation of true positives and false negatives. Higher narrows recall's interval."""
_CLASS_CORRELATION = 0.25
"""The correlation between two classes' errors: conditions that hide one class often hide the other."""


class CountInterval(NamedTuple):
    """A count over all frames, with its 95% confidence interval."""

    value: float
    low: float
    high: float


class CountEstimates(NamedTuple):
    """The estimated counts of one class, or of all classes pooled, in a window."""

    labelled: LabelledSums
    is_exact: bool
    alerts: float
    """The number of alerts, excluding those in ignored regions."""
    true_positives: CountInterval
    false_negatives: CountInterval
    correlation: float
    """The error correlation of the two counts: positive if crowded frames went unsampled, negative if
    frames with low recall did."""


class _PointEstimate(NamedTuple):
    """The estimate of a count over the unlabelled frames."""

    value: float
    centre: float
    """The centre of the confidence interval."""
    variance: float


def estimate_counts(statistics: ClassStatistics) -> CountEstimates:
    """Estimate one class's counts over all frames of a window from its `statistics`."""
    labelled, unlabelled = statistics.labelled, statistics.unlabelled
    alerts = unlabelled.alerts - min(max(unlabelled.ignored, 0.0), unlabelled.alerts)
    true_positives = _correct_prediction(statistics.true_positives, _TP_PRIOR_WEIGHT)
    false_negatives = _correct_prediction(
        statistics.false_negatives, _FN_PRIOR_WEIGHT, _VANISHED_VARIANCE_WEIGHT * unlabelled.vanished**2
    )
    unlabelled_fn = (
        _compute_poisson_interval(false_negatives) if unlabelled.frame_count else CountInterval(0, 0, 0)
    )
    if not labelled.fn:  # until a false negative is observed, there may be none
        unlabelled_fn = unlabelled_fn._replace(low=0.0)
    unlabelled_tp = _compute_wilson_interval(alerts, true_positives)
    if not labelled.tp:  # scores alone are no evidence of a true positive
        unlabelled_tp = unlabelled_tp._replace(value=0.0, low=0.0)
    correlation = unlabelled.covariance / max(
        math.sqrt(true_positives.variance * false_negatives.variance), 1e-9
    )
    return CountEstimates(
        labelled,
        not unlabelled.frame_count,
        labelled.tp + labelled.fp + alerts,
        CountInterval(*(labelled.tp + count for count in unlabelled_tp)),
        CountInterval(*(labelled.fn + count for count in unlabelled_fn)),
        min(max(correlation, _CORRELATION_LIMITS[0]), _CORRELATION_LIMITS[1]),
    )


def pool_classes(classes: Sequence[CountEstimates]) -> CountEstimates:
    """Pool the estimates of `classes` into one."""
    true_positives, false_negatives = (
        _sum_intervals([estimates.true_positives for estimates in classes]),
        _sum_intervals([estimates.false_negatives for estimates in classes]),
    )
    covariance = sum(
        t.correlation * _compute_width(t.true_positives) * _compute_width(t.false_negatives) for t in classes
    )
    return CountEstimates(
        LabelledSums(*map(sum, zip(*(estimates.labelled for estimates in classes), strict=True))),
        all(estimates.is_exact for estimates in classes),
        sum(estimates.alerts for estimates in classes),
        true_positives,
        false_negatives,
        covariance / max(_compute_width(true_positives) * _compute_width(false_negatives), 1e-9),
    )


def _correct_prediction(
    prediction: CountPrediction, prior_weight: float, extra_variance: float = 0.0
) -> _PointEstimate:
    """Add the Horvitz-Thompson correction to `prediction`; `prior_weight` scales the model variance.

    The correction is unbiased for any detector but has a high variance. Its weight grows with the number of
    checks, and faster if it is significant against its own variance.
    """
    check_count, correction, correction_variance = (
        prediction.check_count,
        prediction.correction,
        prediction.correction_variance,
    )
    min_weight = check_count / (check_count + _HALF_CORRECTION_CHECKS)
    weight = max(min_weight, 1 - Z_95**2 * correction_variance / correction**2 if correction**2 else 0.0)
    model_variance = (
        prediction.variance * (prior_weight + 0.07 * prediction.chi_square) + extra_variance
    ) / (1 + check_count)
    empirical_variance = (
        0.5 * prediction.empirical_variance
        + min(1.0, (check_count / _FULL_VARIANCE_CHECKS) ** 2 + weight**2) * correction_variance
    )
    value = prediction.total + weight * correction
    return _PointEstimate(
        value,
        value + _CENTRE_SHIFT * (1 - weight) * correction,
        model_variance + empirical_variance + prediction.nonresponse_variance,
    )


def _compute_wilson_interval(max_count: float, estimate: _PointEstimate) -> CountInterval:
    """Return the Wilson interval of a count out of `max_count`, at its effective sample size."""
    if not max_count:
        return CountInterval(0, 0, 0)
    proportion, standard_error = (
        min(max(estimate.centre / max_count, 0.0), 1.0),
        math.sqrt(estimate.variance) / max_count,
    )
    boundary_distance = max(min(proportion, 1 - proportion), min(standard_error, 0.5), 1e-9)
    step = Z_95**2 * standard_error**2 / (boundary_distance * (1 - boundary_distance))
    centre, half_width = proportion + step / 2, math.sqrt(step * proportion * (1 - proportion) + step**2 / 4)
    low, high = (max_count * bound / (1 + step) for bound in (centre - half_width, centre + half_width))
    return _clip_interval(max_count, estimate.value, low - _TP_INTERVAL_MARGIN, high + _TP_INTERVAL_MARGIN)


def _compute_poisson_interval(estimate: _PointEstimate) -> CountInterval:
    """Return the score interval of an overdispersed Poisson count with the variance of `estimate`."""
    count = max(estimate.centre, 0.0)
    step = Z_95**2 * estimate.variance / max(count, math.sqrt(estimate.variance), 1e-9)
    centre, half_width = count + step / 2, math.sqrt(step * count + step**2 / 4)
    return _clip_interval(math.inf, estimate.value, centre - half_width, centre + half_width)


def _clip_interval(max_count: float, value: float, low: float, high: float) -> CountInterval:
    return CountInterval(
        *(min(max(count, 0.0), max_count) for count in (value, min(low, value), max(high, value)))
    )


def _compute_width(interval: CountInterval) -> float:
    return interval.high - interval.low


def _sum_intervals(intervals: Sequence[CountInterval]) -> CountInterval:
    def combine_errors(errors: list[float]) -> float:
        return math.sqrt(
            (1 - _CLASS_CORRELATION) * sum(e * e for e in errors) + _CLASS_CORRELATION * sum(errors) ** 2
        )

    value = sum(interval.value for interval in intervals)
    below, above = [t.value - t.low for t in intervals], [t.high - t.value for t in intervals]
    return CountInterval(value, value - combine_errors(below), value + combine_errors(above))
