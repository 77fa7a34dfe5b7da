"""Threshold selection for one class, and its leave-one-flight-out cross-validation.

No function in this module receives a test flight.
"""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from skytally.calibrate.objectives import Objective
from skytally.metrics.boxes import BoolArray, FloatArray, IntArray
from skytally.metrics.counts import MatchCounts, PrCurve
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import Matches


@dataclass(frozen=True)
class ClassCandidates:
    """The true and false positives of one class, down to the pipeline's minimum score."""

    score: FloatArray
    is_true_positive: BoolArray
    flight_index: IntArray
    object_counts: IntArray
    """The number of labelled objects in each flight."""
    frame_counts: IntArray
    """The number of frames in each flight."""

    @classmethod
    def from_matches(
        cls, batch: FrameBatch, matches: Matches, class_name: str, flight_indices: IntArray
    ) -> "ClassCandidates":
        """Select the candidates of class `class_name`. `flight_indices` gives each frame's flight."""
        class_index, frame_counts = batch.classes.index(class_name), np.bincount(flight_indices)
        candidate_mask = (batch.detections.class_id == class_index) & (
            matches.is_true_positive | matches.is_false_positive
        )
        label_mask = (batch.truth.class_id == class_index) & ~batch.truth.ignore
        return cls(
            batch.detections.score[candidate_mask],
            matches.is_true_positive[candidate_mask],
            flight_indices[batch.detection_frame[candidate_mask]],
            np.bincount(flight_indices[batch.truth_frame[label_mask]], minlength=len(frame_counts)),
            frame_counts,
        )

    def compute_curve(self, flight_mask: BoolArray | None = None) -> PrCurve:
        """Compute the precision-recall curve of the flights in `flight_mask`, or of all flights."""
        selected = np.ones(len(self.frame_counts), np.bool_) if flight_mask is None else flight_mask
        candidate_mask = selected[self.flight_index]
        object_count, frame_count = (
            int(self.object_counts[selected].sum()),
            int(self.frame_counts[selected].sum()),
        )
        return PrCurve.from_scores(
            self.score[candidate_mask], self.is_true_positive[candidate_mask], object_count, frame_count
        )


class LeaveOneOutResult(Struct, frozen=True, kw_only=True):
    """The metrics of one flight at the threshold selected on the other flights."""

    threshold: float
    reached: bool
    """Whether the other flights met the objective. If not, `threshold` is their nearest threshold."""
    tp: int
    fp: int
    fn: int
    recall: float | None
    precision: float | None
    false_positives_per_frame: float


def describe_unmet_objective(curve: PrCurve, objective: Objective, class_count: int) -> str | None:
    """Describe the nearest operating point and its cost, or return None if `objective` can be met.

    `class_count` is the number of classes that share `objective`.
    """
    if not curve.tp.any():
        return (
            f"none of its {curve.object_count:,} objects is detected at any threshold, "
            "so the best recall is 0"
        )
    point = objective.choose_operating_point(curve, class_count)
    if point.reached:
        return None
    index = point.index
    return (
        f"no threshold gives {objective}. The nearest is {curve.threshold[index]:g}, with recall "
        f"{_format_rounded_down(curve.recall[index])} "
        f"and precision {_format_rounded_down(curve.precision[index])}: "
        f"{curve.object_count - curve.tp[index]:,} false negatives in {curve.object_count:,} objects, "
        f"and {objective.format_cost(curve, index)}"
    )


def _format_rounded_down(value: float) -> str:
    """Format `value` rounded down to three decimals, so that it is attainable as a target."""
    return f"{np.floor(value * 1000 + 1e-9) / 1000:.3f}"


def choose_threshold(curve: PrCurve, objective: Objective, class_count: int) -> float:
    """Return the threshold on `curve` for `objective`, which `class_count` classes share."""
    return float(curve.threshold[objective.choose_operating_point(curve, class_count).index])


def cross_validate_threshold(
    candidates: ClassCandidates, flight_names: list[str], objective: Objective, class_count: int
) -> dict[str, LeaveOneOutResult]:
    """Score each flight at the threshold selected on the others, and return the results by flight name.

    The result is empty unless at least two flights contain the class.
    """
    if np.count_nonzero(candidates.object_counts) < 2:
        return {}
    results = {}
    for flight_index, name in enumerate(flight_names):
        held_out_mask = np.arange(len(flight_names)) == flight_index
        remaining_curve = candidates.compute_curve(~held_out_mask)
        if remaining_curve.tp.any():
            point = objective.choose_operating_point(remaining_curve, class_count)
            threshold = float(remaining_curve.threshold[point.index])
            counts, frame_count = (
                candidates.compute_curve(held_out_mask).get_counts(threshold),
                int(candidates.frame_counts[flight_index]),
            )
            results[name] = _build_leave_one_out_result(threshold, point.reached, counts, frame_count)
    return results


def _build_leave_one_out_result(
    threshold: float, reached: bool, counts: MatchCounts, frame_count: int
) -> LeaveOneOutResult:
    return LeaveOneOutResult(
        threshold=threshold,
        reached=reached,
        tp=counts.tp,
        fp=counts.fp,
        fn=counts.fn,
        recall=counts.recall,
        precision=counts.precision,
        false_positives_per_frame=counts.fp / frame_count,
    )
