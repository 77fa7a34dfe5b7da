"""Estimates for a flight whose drone is out of reach and sent no end record, as after a pulled battery.

The station then has the spot checks but no counts of the other frames, which the on-board estimator needs. It
weights each labelled frame by its inverse inclusion probability instead, and counts a frame as one trial, so
the intervals are wider. The audit of the log gives the final metrics.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from skytally.estimation.count_estimates import Z_95
from skytally.estimation.score_model import ScoreModel
from skytally.estimation.spot_check import IOU_COUNT_COLUMN, IOU_SUM_COLUMN, count_outcomes, match_spot_check
from skytally.link.compact_summary import round_metrics
from skytally.metrics.boxes import FloatArray
from skytally.metrics.jackknife import compute_wilson_bound
from skytally.schema.messages import CompactMetrics, SummaryMessage, VerdictDetails
from skytally.schema.records import FlightHeader, LabelBox, SpotCheckRequest
from skytally.schema.summary import Estimate, Metrics


def estimate_interim_summary(
    header: FlightHeader, last: SummaryMessage, checks: Sequence[tuple[SpotCheckRequest, list[LabelBox]]]
) -> SummaryMessage:
    """Return the drone's `last` summary, with the metrics of the labelled `checks`, which is not empty."""
    edges = np.array(ScoreModel(header).edges)
    outcomes = np.array([match_spot_check(pick.candidates, boxes, header, edges) for pick, boxes in checks])
    weights = 1 / np.array([pick.chance for pick, _ in checks])
    class_ids = {name: index for index, name in enumerate(header.classes) if name not in header.unscored}
    classes = {
        name: _update_metrics(last.classes.get(name, CompactMetrics()), outcomes[:, index], weights)
        for name, index in class_ids.items()
        if name in last.classes or outcomes[:, index].any()
    }
    overall = _update_metrics(last.overall, outcomes[:, list(class_ids.values())].sum(axis=1), weights)
    return replace(last, labelled_frames=len(checks), overall=overall, classes=last.classes | classes)


def decide_interim_verdict(
    header: FlightHeader, last: VerdictDetails, summary: SummaryMessage
) -> VerdictDetails:
    """Return `degraded` if `summary` shows a low recall or the drone's `last` verdict was; never `ok`."""
    for name, calibration in header.calibration.classes.items() if header.calibration else ():
        high = summary.classes[name].recall.high if name in summary.classes else None
        if high is not None and high < calibration.required_recall:
            reason = (
                f"With the spot checks since the last contact, recall for {name} is at most {high:.2f}, "
                f"under the required {calibration.required_recall:.2f}."
            )
            failures = list(dict.fromkeys(("missed_objects", *last.failures)))
            return replace(last, verdict="degraded", reason=reason, failures=failures, checks_needed=None)
    return withdraw_verdict(last)


def withdraw_verdict(last: VerdictDetails) -> VerdictDetails:
    """Return `unknown` unless `last` is `degraded`: later labels may contain false negatives."""
    if last.verdict == "degraded":
        return last
    reason = f"At the last contact the drone said {last.verdict}. Its verdict omits the spot checks since."
    return replace(last, verdict="unknown", reason=reason, checks_needed=None)


def _update_metrics(last: CompactMetrics, outcomes: FloatArray, weights: FloatArray) -> CompactMetrics:
    tp, fp, fn = count_outcomes(outcomes)
    estimates = {
        "precision": _estimate_ratio(tp, tp + fp, weights),
        "recall": _estimate_ratio(tp, tp + fn, weights),
        "f1": _estimate_ratio(2 * tp, 2 * tp + fp + fn, weights),
        "mean_iou": _estimate_ratio(outcomes[:, IOU_SUM_COLUMN], outcomes[:, IOU_COUNT_COLUMN], weights),
        "false_positives_per_frame": _estimate_rate(fp, weights),
    }
    rounded = round_metrics(replace(Metrics(), **estimates))
    counts = {"tp": int(tp.sum()), "fp": int(fp.sum()), "fn": int(fn.sum())}
    return replace(last, **counts, **{name: getattr(rounded, name) for name in estimates})


def _compute_effective_size(weights: FloatArray) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _estimate_ratio(numerators: FloatArray, denominators: FloatArray, weights: FloatArray) -> Estimate:
    if not denominators.any():
        return Estimate()
    value = float(weights @ numerators / (weights @ denominators))
    size = _compute_effective_size(weights * denominators)
    low = min(value, compute_wilson_bound(value, size, -1))
    return Estimate(value, low, max(value, compute_wilson_bound(value, size, 1)))


def _estimate_rate(counts: FloatArray, weights: FloatArray) -> Estimate:
    """Return the weighted mean of `counts` with a Poisson score interval, widened by any overdispersion."""
    rate = float(np.average(counts, weights=weights))
    dispersion = max(1.0, float(np.average((counts - rate) ** 2, weights=weights)) / rate) if rate else 1.0
    step = Z_95**2 * dispersion / _compute_effective_size(weights)
    half_width = math.sqrt(step * rate + step**2 / 4)
    return Estimate(rate, max(0.0, rate + step / 2 - half_width), rate + step / 2 + half_width)
