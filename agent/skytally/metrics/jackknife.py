"""Metrics of fully labelled frames, with jackknife 95% confidence intervals for recall and precision.

The intervals describe further data from the same distribution. Boxes in a frame, and frames in a flight, are
correlated, so whole flights are left out in turn. The jackknife variance gives an effective sample size for
the Wilson score interval (Korn and Graubard).

A class that occurs in fewer than MIN_FLIGHTS flights is resampled by blocks of consecutive frames instead.
That interval excludes the variation between flights; `resampled_by` says which kind was computed.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from skytally.metrics.boxes import FloatArray, IntArray
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import Matches
from skytally.schema.summary import Estimate, Metrics, MetricsByClass

MIN_FLIGHTS = 3
_BLOCKS_PER_FLIGHT = 20
_Z_95 = 1.959964
_T_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


class JackknifeMetrics(Metrics, frozen=True, kw_only=True):
    """Metrics with the resampling unit of their confidence intervals. A "stretch" is a block of frames."""

    resampled_by: Literal["flight", "stretch"]


def compute_jackknife_metrics(
    batch: FrameBatch, matches: Matches, thresholds: Sequence[float | None], flight_index: IntArray
) -> MetricsByClass:
    """Compute recall, precision and the other metrics with confidence intervals, per class and overall.

    `batch` holds only the detections that reach `thresholds`. `flight_index` gives each frame's flight.
    """
    block_index, flight_by_block = split_blocks(flight_index)
    block_counts = count_by_block(batch, matches, block_index, len(flight_by_block))
    detection_counts = np.bincount(batch.detections.class_id, minlength=len(batch.classes)).tolist()
    frame_counts = np.bincount(block_index).astype(np.float64)
    common_threshold = thresholds[0] if len(set(thresholds)) == 1 else None
    return MetricsByClass(
        frames=batch.frame_count,
        labelled_frames=batch.frame_count,
        overall=_compute_metrics(
            block_counts.sum(axis=0), frame_counts, flight_by_block, common_threshold, sum(detection_counts)
        ),
        classes={
            name: _compute_metrics(
                block_counts[class_id],
                frame_counts,
                flight_by_block,
                thresholds[class_id],
                detection_counts[class_id],
            )
            for class_id, name in enumerate(batch.classes)
        },
    )


def estimate_ratio(numerators: FloatArray, denominators: FloatArray) -> Estimate:
    """Estimate a ratio of sums, with its confidence interval, from the terms of each independent unit."""
    numerators, denominators = numerators[denominators > 0], denominators[denominators > 0]
    if not len(denominators):
        return Estimate()
    value = float(numerators.sum() / denominators.sum())
    sample_size = max(1.0, _compute_effective_sample_size(numerators, denominators, value))
    low, high = (compute_wilson_bound(value, sample_size, side) for side in (-1, 1))
    return Estimate(value, min(value, low), max(value, high))


def estimate_rate(counts: FloatArray, frame_counts: FloatArray) -> Estimate:
    """Estimate a count per frame from each independent unit's `counts` and `frames`.

    The bounds are Poisson score bounds, widened by the overdispersion between the units.
    """
    counts, frame_counts = counts[frame_counts > 0], frame_counts[frame_counts > 0]
    if not len(frame_counts):
        return Estimate()
    total, frame_count, unit_count = float(counts.sum()), float(frame_counts.sum()), len(frame_counts)
    dispersion = max(total, 1.0)  # a single unit may be a single object throughout
    if unit_count > 1 and total:
        variance = (
            (unit_count - 1) * float(((total - counts) / (frame_count - frame_counts)).var()) * frame_count**2
        )
        dispersion = max(1.0, variance / total) * (compute_t_quantile(unit_count - 1) / _Z_95) ** 2
    step = _Z_95**2 * dispersion
    centre, half_width = total + step / 2, math.sqrt(step * total + step**2 / 4)
    low, high = (round(max(0.0, centre + side * half_width) / frame_count, 6) for side in (-1, 1))
    return Estimate(total / frame_count, low, high)


def compute_wilson_bound(value: float, sample_size: float, side: int) -> float:
    """Return the lower (`side` -1) or upper (1) 95% Wilson bound of `value` in `sample_size` trials.

    The continuity correction is applied: without it the coverage is 93%.
    """
    proportion = min(1.0, max(0.0, value + side / (2 * sample_size)))
    return round(compute_uncorrected_bound(proportion, sample_size, side * _Z_95), 4) + 0.0


def compute_uncorrected_bound(value: float, sample_size: float, z_score: float) -> float:
    """Return the Wilson bound of `value` at `z_score` standard errors, which may be negative."""
    weight = z_score**2 / sample_size
    spread = math.sqrt(value * (1 - value) / sample_size + weight / (4 * sample_size))
    return (value + weight / 2 + z_score * spread) / (1 + weight)


def _compute_effective_sample_size(numerators: FloatArray, denominators: FloatArray, value: float) -> float:
    """Return the effective sample size of the ratio `value`, from its jackknife variance."""
    unit_count = len(denominators)
    if unit_count == 1:
        return 1.0
    leave_one_out = (numerators.sum() - numerators) / (denominators.sum() - denominators)
    variance = (unit_count - 1) * float(leave_one_out.var())
    # With zero variance, as at a recall of 1, all boxes of a unit may show a single object.
    if variance < 1e-18:
        return float(unit_count)
    degrees_of_freedom = count_degrees_of_freedom(denominators)
    return (
        min(float(denominators.sum()), value * (1 - value) / variance)
        * (_Z_95 / compute_t_quantile(degrees_of_freedom)) ** 2
    )


def count_degrees_of_freedom(unit_sizes: FloatArray) -> int:
    """Return the degrees of freedom of a jackknife variance over two or more units of `unit_sizes`."""
    # Kish's effective number of units: the variance is poorly estimated if one unit dominates.
    effective_units = max(MIN_FLIGHTS, math.ceil(unit_sizes.sum() ** 2 / (unit_sizes**2).sum() - 1e-9))
    return min(len(unit_sizes), effective_units) - 1


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 0.975 quantile of Student's t distribution, to three decimals."""
    return (
        _T_QUANTILES.get(degrees_of_freedom)
        or _Z_95 + 2.3723 / degrees_of_freedom + 2.8225 / degrees_of_freedom**2 + 2.9 / degrees_of_freedom**3
    )


def split_blocks(flight_index: IntArray) -> tuple[IntArray, IntArray]:
    """Split flights into blocks of consecutive frames. Return each frame's block and each block's flight."""
    order = np.argsort(flight_index, kind="stable")
    frame_index = np.empty(len(flight_index), np.int64)
    frame_index[order] = np.arange(len(flight_index)) - np.searchsorted(
        flight_index[order], flight_index[order]
    )
    block_keys = (
        flight_index * _BLOCKS_PER_FLIGHT
        + frame_index * _BLOCKS_PER_FLIGHT // np.bincount(flight_index)[flight_index]
    )
    unique_keys, block_index = np.unique(block_keys, return_inverse=True)
    return block_index, unique_keys // _BLOCKS_PER_FLIGHT


def count_by_block(
    batch: FrameBatch, matches: Matches, block_index: IntArray, block_count: int
) -> FloatArray:
    """Return class × (true positives, false positives, false negatives, IoU sum) × block."""
    shape = (len(batch.classes), block_count)
    is_false_negative = matches.mask_false_negatives(batch.truth)
    detection_cells = batch.detections.class_id * block_count + block_index[batch.detection_frame]
    false_negative_cells = (
        batch.truth.class_id[is_false_negative] * block_count
        + block_index[batch.truth_frame[is_false_negative]]
    )
    terms = (
        (detection_cells[matches.is_true_positive], None),
        (detection_cells[matches.is_false_positive], None),
        (false_negative_cells, None),
        (detection_cells, matches.iou),
    )
    sums = [np.bincount(cells, weights, math.prod(shape)).reshape(shape) for cells, weights in terms]
    return np.stack(sums, axis=1).astype(np.float64)


def _compute_metrics(
    block_counts: FloatArray,
    frame_counts: FloatArray,
    flight_by_block: IntArray,
    threshold: float | None,
    detection_count: int,
) -> JackknifeMetrics:
    by_flight = np.array([np.bincount(flight_by_block, row) for row in block_counts])
    has_enough_flights = np.count_nonzero(by_flight[0] + by_flight[2]) >= MIN_FLIGHTS
    tp, fp, fn, iou_sum = by_flight if has_enough_flights else block_counts
    return JackknifeMetrics(
        threshold=threshold,
        detections=detection_count,
        tp=int(tp.sum()),
        fp=int(fp.sum()),
        fn=int(fn.sum()),
        precision=estimate_ratio(tp, tp + fp),
        false_positives_per_frame=estimate_rate(
            fp,
            np.bincount(flight_by_block, frame_counts).astype(np.float64)
            if has_enough_flights
            else frame_counts,
        ),
        recall=estimate_ratio(tp, tp + fn),
        f1=estimate_ratio(2 * tp, 2 * tp + fp + fn),
        mean_iou=estimate_ratio(iou_sum, tp),
        resampled_by="flight" if has_enough_flights else "stretch",
    )
