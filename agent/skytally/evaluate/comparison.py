"""Compare two detectors on the same labelled frames.

- Every difference is the candidate's value minus the baseline's, each at its own thresholds.
- The comparison is paired: both detectors lose the same flight in each jackknife replicate, so the variation
  that they share cancels. Two separate confidence intervals can overlap although the difference is certain.
- Only classes that both evaluations score are compared.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from msgspec import Struct

from skytally.common.errors import InputError
from skytally.common.names import format_names
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.evaluate.result import Evaluation
from skytally.evaluate.runner import EvaluatedFrames, evaluate_frames
from skytally.evaluate.settings import EvaluateSettings
from skytally.metrics import paired_difference
from skytally.metrics.average_precision import compute_coco_metrics
from skytally.metrics.boxes import BoolArray, FloatArray, IntArray
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.jackknife import MIN_FLIGHTS, count_by_block, split_blocks
from skytally.metrics.matcher import match_batch
from skytally.metrics.paired_difference import Difference, ResamplingUnit

_MAX_AP_REPLICATES = 10  # each replicate computes AP again for both detectors


class MetricDifferences(Struct, frozen=True, kw_only=True):
    """The differences for one class, or overall. Field names are JSON keys."""

    objects: int
    only_baseline: int
    """The number of labelled objects that only the baseline detects."""
    only_candidate: int
    recall: Difference
    false_positives_per_frame: Difference = Difference()
    precision: Difference = Difference()
    f1: Difference = Difference()
    ap50: Difference = Difference()


class Comparison(Struct, frozen=True, kw_only=True):
    """The result of `compare`. Field names are JSON keys."""

    baseline: Evaluation
    candidate: Evaluation
    flights: int | None
    """The number of flights, or None without `group_by`."""
    overall: MetricDifferences
    classes: dict[str, MetricDifferences]
    notes: list[str]


@dataclass(frozen=True)
class _MatchedFrames:
    """One detector's results on the compared classes."""

    batch: FrameBatch
    block_counts: FloatArray
    """Class × (true positives, false positives, false negatives) × block."""
    is_missed: BoolArray
    """For each label, whether it is a false negative."""


def compare(
    baseline_settings: EvaluateSettings,
    candidate_settings: EvaluateSettings,
    progress: ProgressCallback = ignore_progress,
) -> Comparison:
    """Evaluate both settings and estimate the differences.

    Raises InputError for invalid input, or if the two do not share frames, labels and matching rule.
    """
    baseline, candidate = (
        evaluate_frames(entry, progress) for entry in (baseline_settings, candidate_settings)
    )
    classes = [name for name in baseline.batch.classes if name in candidate.batch.classes]
    _check_paired(baseline, candidate, classes)
    estimator = _DifferenceEstimator(baseline, candidate, classes, baseline_settings.max_detections, progress)
    by_class = {name: estimator.estimate_differences(name) for name in classes}
    return Comparison(
        baseline=baseline.evaluation,
        candidate=candidate.evaluation,
        flights=len(baseline.flights.names) if baseline_settings.group_by else None,
        overall=estimator.estimate_differences(None),
        classes=by_class,
        notes=_collect_notes(
            baseline.evaluation, candidate.evaluation, by_class, bool(baseline_settings.group_by)
        ),
    )


def _check_paired(baseline: EvaluatedFrames, candidate: EvaluatedFrames, classes: list[str]) -> None:
    subject = f"{baseline.evaluation.detections} and {candidate.evaluation.detections} cannot be compared"
    if not classes:
        raise InputError(
            f"{subject}: one scores {format_names(baseline.batch.classes)}, "
            f"the other {format_names(candidate.batch.classes)}; --map renames a class"
        )
    if baseline.matching != candidate.matching:
        raise InputError(f"{subject}: one matches by {baseline.matching}, the other by {candidate.matching}")
    first_ids, second_ids = (
        [image.id for image in side.flights.dataset.images] for side in (baseline, candidate)
    )
    if first_ids != second_ids:
        raise InputError(
            f"{subject}: they cover different frames ({len(first_ids):,} and {len(second_ids):,}); "
            "select the same ones with --part or --flights"
        )
    first, second = (side.batch.select_classes(classes) for side in (baseline, candidate))
    if not (
        np.array_equal(first.truth_frame, second.truth_frame)
        and np.array_equal(first.truth.class_id, second.truth.class_id)
    ):
        raise InputError(
            f"{subject}: their class maps give different labels for {format_names(classes)}; "
            "give a --map that covers every renamed class"
        )


class _DifferenceEstimator:
    """Estimates the differences between two evaluations that `_check_paired` accepts."""

    def __init__(
        self,
        baseline: EvaluatedFrames,
        candidate: EvaluatedFrames,
        classes: list[str],
        max_detections: int,
        progress: ProgressCallback,
    ) -> None:
        self._classes, self._max_detections, self._progress = classes, max_detections, progress
        self._block_indices, self._flight_by_block = split_blocks(baseline.flights.flight_indices)
        self._omits_empty_frames = bool(
            baseline.evaluation.omitted_frames or candidate.evaluation.omitted_frames
        )
        self._sides = [self._match_frames(side) for side in (baseline, candidate)]
        self._get_ap_replicates = cache(self._compute_ap_replicates)

    def _match_frames(self, frames: EvaluatedFrames) -> _MatchedFrames:
        batch = frames.batch.select_classes(self._classes)
        alerts = batch.filter_by_threshold([frames.thresholds[name] for name in self._classes])
        matches = match_batch(alerts, frames.matching)
        block_counts = count_by_block(alerts, matches, self._block_indices, len(self._flight_by_block))
        return _MatchedFrames(batch, block_counts[:, :3], matches.mask_false_negatives(alerts.truth))

    def estimate_differences(self, class_name: str | None) -> MetricDifferences:
        """Estimate the differences for `class_name`, or over all compared classes if it is None."""
        is_selected = np.array([class_name in (name, None) for name in self._classes])
        tp, fp, fn = np.stack([side.block_counts[is_selected].sum(axis=0) for side in self._sides], axis=1)
        baseline, candidate = self._sides
        in_class = is_selected[baseline.batch.truth.class_id]
        recall = paired_difference.estimate_ratio_difference(tp, tp + fn, self._flight_by_block)
        differences = {}
        if not self._omits_empty_frames:
            frame_counts = np.broadcast_to(np.bincount(self._block_indices).astype(np.float64), fp.shape)
            differences = {
                "false_positives_per_frame": paired_difference.estimate_ratio_difference(
                    fp, frame_counts, self._flight_by_block, is_proportion=False
                ),
                "precision": paired_difference.estimate_ratio_difference(tp, tp + fp, self._flight_by_block),
                "f1": paired_difference.estimate_ratio_difference(
                    2 * tp, 2 * tp + fp + fn, self._flight_by_block
                ),
                "ap50": self._estimate_ap_difference(class_name, (tp + fn)[0], recall.resampled_by),
            }
        return MetricDifferences(
            objects=int((tp + fn)[0].sum()),
            only_baseline=int((in_class & candidate.is_missed & ~baseline.is_missed).sum()),
            only_candidate=int((in_class & baseline.is_missed & ~candidate.is_missed).sum()),
            recall=recall,
            **differences,
        )

    def _estimate_ap_difference(
        self, class_name: str | None, object_counts: FloatArray, unit: ResamplingUnit | None
    ) -> Difference:
        """Estimate the difference in AP50. `object_counts` has the object count of each block."""
        if unit is None:
            return Difference()
        ap50 = self._get_ap_replicates(unit)[:, :, [*self._classes, None].index(class_name)]
        group_counts = np.bincount(self._group_blocks(unit), object_counts).astype(np.float64)
        return paired_difference.estimate_difference(ap50[:, 0], ap50[:, 1:], group_counts, unit)

    def _group_blocks(self, unit: ResamplingUnit) -> IntArray:
        """Return the replicate that omits each block. Units share replicates if there are many."""
        units = self._flight_by_block if unit == "flight" else np.arange(len(self._flight_by_block))
        return np.unique(units, return_inverse=True)[1] % _MAX_AP_REPLICATES

    def _compute_ap_replicates(self, unit: ResamplingUnit) -> FloatArray:
        """Return AP50 as detector × (all frames, *replicates) × (*classes, overall); NaN if undefined."""
        frame_groups = self._group_blocks(unit)[self._block_indices]
        omitted_groups = range(-1, int(frame_groups.max()) + 1)
        values = []
        for group in self._progress(omitted_groups, len(omitted_groups), "Resampling"):
            results = [
                compute_coco_metrics(side.batch.select_frames(frame_groups != group), self._max_detections)
                for side in self._sides
            ]
            values.append(
                [
                    [metrics.ap50 for metrics in (*result.classes.values(), result.overall)]
                    for result in results
                ]
            )
        return np.array(values, np.float64).swapaxes(0, 1)


def _collect_notes(
    baseline: Evaluation, candidate: Evaluation, by_class: dict[str, MetricDifferences], is_grouped: bool
) -> list[str]:
    notes = [note for note in baseline.notes if note in candidate.notes]
    for role, evaluation in (("Baseline", baseline), ("Candidate", candidate)):
        notes += [f"{role}: {note}" for note in evaluation.notes if note not in notes]
        if excluded := [name for name in evaluation.classes if name not in by_class]:
            notes.append(
                f"Only the {role.lower()} is scored on {format_names(excluded)}, which is not compared."
            )
    if not is_grouped:
        notes.append(
            "Without --group-by, the confidence intervals are resampled by blocks of frames, "
            "and exclude the variance between flights."
        )
    elif sparse := [
        name for name, differences in by_class.items() if differences.recall.resampled_by == "stretch"
    ]:
        notes.append(
            f"Fewer than {MIN_FLIGHTS} flights contain {format_names(sparse)}: "
            "intervals that are resampled by blocks of frames exclude the variance between flights."
        )
    return notes
