"""Recall, precision, F1 and mean IoU from spot checks, each with a 95% confidence interval.

- With every frame labelled, the metrics are exact.
- A metric that no label informs is undefined: the score model alone is not a measurement.
- The intervals of the counts are combined by the method of variance estimates recovery (MOVER), which remains
  valid at 0 and 1.
"""

import math
from collections.abc import Sequence

from skytally.estimation.count_estimates import Z_95, CountEstimates, CountInterval
from skytally.estimation.score_model import THRESHOLD_BIN
from skytally.estimation.sufficient_statistics import ClassStatistics, LabelledSums
from skytally.metrics.counts import MatchCounts, compute_ratio
from skytally.schema.summary import Estimate, Metrics, ThresholdAlternative

_PRIOR_IOU_STD = 0.12
_ROUNDING_SCALE = 10_000
_RATE_DECIMALS = 6


def estimate_metrics(estimates: CountEstimates, frame_count: int) -> Metrics:
    """Compute the metrics and their confidence intervals from the `estimates` of `frame_count` frames."""
    labelled, true_positives, false_negatives, alerts = (
        estimates.labelled,
        estimates.true_positives,
        estimates.false_negatives,
        estimates.alerts,
    )
    observed = MatchCounts(round(labelled.tp), round(labelled.fp), round(labelled.fn))
    if estimates.is_exact:
        exact_iou = compute_ratio(labelled.iou_sum, labelled.iou_count)
        exact = (observed.precision, observed.recall, observed.f1, exact_iou)
        precision, recall, f1, mean_iou = (Estimate(value, value, value) for value in exact)
    else:
        precision = recall = f1 = mean_iou = Estimate()
        if observed.precision is not None:
            precision = round_estimate(*(count / alerts for count in true_positives))
        if observed.recall is not None:
            recall = _estimate_recall(true_positives, false_negatives, estimates.correlation)
        if observed.f1 is not None:
            f1 = _estimate_f1(alerts, true_positives, false_negatives)
        if labelled.iou_count:
            mean_iou = _estimate_mean_iou(labelled, true_positives)
    return Metrics(
        tp=observed.tp,
        fp=observed.fp,
        fn=observed.fn,
        precision=precision,
        recall=recall,
        f1=f1,
        mean_iou=mean_iou,
        false_positives_per_frame=_estimate_false_positive_rate(estimates, frame_count),
    )


def _estimate_false_positive_rate(estimates: CountEstimates, frame_count: int) -> Estimate:
    """Estimate false positives per frame. They are the alerts that are not true positives."""
    labelled, true_positives = estimates.labelled, estimates.true_positives
    if not frame_count or (estimates.alerts and not labelled.tp + labelled.fp):
        return Estimate()
    counts = (
        estimates.alerts - count for count in (true_positives.value, true_positives.high, true_positives.low)
    )
    return Estimate(*(round(max(0.0, count) / frame_count, _RATE_DECIMALS) for count in counts))


def estimate_alternatives(
    statistics: ClassStatistics,
    estimates: CountEstimates,
    edges: Sequence[float],
    min_score: float,
    frame_count: int,
) -> list[ThresholdAlternative]:
    """Estimate the metrics at each alternative threshold in `edges` that is at least `min_score`.

    Each bin's true positives are estimated from its own labels, then scaled to agree with `estimates`.
    """
    bins, labelled = statistics.bins, estimates.labelled
    bin_tp, bin_detections = [], []
    for score_bin in bins:
        prior_precision = compute_ratio(score_bin.unlabelled_expected, score_bin.unlabelled) or 0.0
        bin_tp.append(
            score_bin.unlabelled * (score_bin.true_positives + prior_precision) / (score_bin.labelled + 1)
        )
        bin_detections.append(
            score_bin.unlabelled
            * (score_bin.true_positives + score_bin.false_positives + 1)
            / (score_bin.labelled + 1)
        )
    unlabelled_tp, unlabelled_fn = (
        estimates.true_positives.value - labelled.tp,
        estimates.false_negatives.value - labelled.fn,
    )
    scales = [min(1.0, compute_ratio(unlabelled_fn, sum(bin_tp[1:THRESHOLD_BIN])) or 0.0)] * THRESHOLD_BIN
    scales += [compute_ratio(unlabelled_tp, sum(bin_tp[THRESHOLD_BIN:])) or 0.0] * (len(bins) - THRESHOLD_BIN)
    rows = []
    for first_bin, threshold in enumerate(edges, start=1):
        if first_bin != THRESHOLD_BIN and min_score <= threshold <= 1:
            above = range(first_bin, len(bins))
            tp = sum(bins[b].true_positives + min(bin_tp[b] * scales[b], bin_detections[b]) for b in above)
            labelled_count = sum(bins[b].true_positives + bins[b].false_positives for b in above)
            precision = tp / (labelled_count + sum(bin_detections[first_bin:])) if labelled_count else None
            recall = (
                tp / (estimates.true_positives.value + estimates.false_negatives.value)
                if labelled.tp + labelled.fn
                else None
            )
            detections = round(sum(bins[b].labelled + bins[b].unlabelled for b in above))
            rate = (
                round((labelled_count + sum(bin_detections[first_bin:]) - tp) / frame_count, _RATE_DECIMALS)
                if labelled_count
                else None
            )
            rows.append(
                ThresholdAlternative(
                    threshold, detections, _round_ratio(precision), _round_ratio(recall), rate
                )
            )
    return rows


def _estimate_recall(
    true_positives: CountInterval, false_negatives: CountInterval, correlation: float
) -> Estimate:
    """Estimate recall, TP / (TP + FN), and its 95% confidence interval."""
    return round_estimate(*_compute_mover_interval(true_positives, false_negatives, correlation))


def _compute_mover_interval(
    a: CountInterval, b: CountInterval, correlation: float = 0.0
) -> tuple[float, float, float]:
    """Return a / (a + b) and its MOVER confidence bounds. `correlation` is that of the errors of a and b."""
    return (
        a.value / (a.value + b.value),
        _compute_mover_lower_bound(a, b, correlation),
        1 - _compute_mover_lower_bound(b, a, correlation),
    )


def _compute_mover_lower_bound(a: CountInterval, b: CountInterval, correlation: float) -> float:
    lower_margin, upper_margin = a.value - a.low, b.high - b.value
    a_term, b_term = a.value**2 - lower_margin**2, b.value**2 - upper_margin**2
    if a_term <= 0:
        return 0.0
    cross_term = a.value * b.value - correlation * lower_margin * upper_margin
    return a_term / (a_term + cross_term + math.sqrt(max(0.0, cross_term**2 - a_term * b_term)))


def _estimate_f1(alerts: float, true_positives: CountInterval, false_negatives: CountInterval) -> Estimate:
    """Estimate F1 = 2 TP / (TP + alerts + FN).

    One true positive fewer is often one false negative more, so each bound is the mean of the bound for
    independent errors and the bound with both counts at their extremes.
    """
    value, low, high = _compute_mover_interval(
        true_positives, CountInterval(*(alerts + count for count in false_negatives))
    )
    worst, best = (
        true_positives.low / (true_positives.low + alerts + false_negatives.high),
        true_positives.high / (true_positives.high + alerts + false_negatives.low),
    )
    return round_estimate(2 * value, low + worst, high + best)


def _estimate_mean_iou(labelled: LabelledSums, tp_interval: CountInterval) -> Estimate:
    """Estimate the mean IoU. True positives without one get the inverse-probability-weighted mean."""
    frame_count, true_positives = labelled.frames_with_iou, tp_interval.value
    unlabelled = true_positives - labelled.iou_count
    value = (
        labelled.iou_sum + unlabelled * labelled.weighted_iou / labelled.weighted_iou_count
    ) / true_positives
    sum_of_squares = labelled.frame_iou_squared - labelled.frame_iou**2 / frame_count
    variance = (2 * _PRIOR_IOU_STD**2 + max(0.0, sum_of_squares)) / (frame_count + 1)
    variance *= labelled.weighted_iou_count_squared / labelled.weighted_iou_count**2
    variance *= 1 - labelled.iou_count / tp_interval.high  # unlabelled true positives may exist unexpectedly
    half_width = Z_95 * math.sqrt(variance * (1 + 2 / frame_count))
    return round_estimate(value, value - half_width, value + half_width)


def round_estimate(value: float, low: float, high: float) -> Estimate:
    """Round the bounds outwards to 4 decimals, so that the aircraft and the auditor's machine agree."""
    low, high = (
        math.floor(low * _ROUNDING_SCALE + 1e-6) / _ROUNDING_SCALE,
        math.ceil(high * _ROUNDING_SCALE - 1e-6) / _ROUNDING_SCALE,
    )
    return Estimate(_round_ratio(value), max(0.0, low), min(1.0, high))


def _round_ratio(value: float | None) -> float | None:
    return None if value is None else min(1.0, round(value * _ROUNDING_SCALE) / _ROUNDING_SCALE)
