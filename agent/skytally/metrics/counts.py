"""True positive, false positive and false negative counts, their ratios, and precision-recall curves.

A ratio with a zero denominator is None, never 0 or 1.
"""

from dataclasses import dataclass

import numpy as np

from skytally.metrics.boxes import BoolArray, Detections, FloatArray, GroundTruth, IntArray
from skytally.metrics.matcher import Matches


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


@dataclass(frozen=True, slots=True)
class MatchCounts:
    """Match counts. `iou_sum` is the sum of the IoU of the true positives."""

    tp: int = 0
    fp: int = 0
    fn: int = 0
    iou_sum: float = 0.0

    def __add__(self, other: "MatchCounts") -> "MatchCounts":
        return MatchCounts(
            self.tp + other.tp, self.fp + other.fp, self.fn + other.fn, self.iou_sum + other.iou_sum
        )

    @property
    def precision(self) -> float | None:
        return compute_ratio(self.tp, self.tp + self.fp)

    @property
    def recall(self) -> float | None:
        return compute_ratio(self.tp, self.tp + self.fn)

    @property
    def f1(self) -> float | None:
        return compute_ratio(2 * self.tp, 2 * self.tp + self.fp + self.fn)

    @property
    def mean_iou(self) -> float | None:
        return compute_ratio(self.iou_sum, self.tp)


def count_matches(detections: Detections, truth: GroundTruth, matches: Matches, class_id: int) -> MatchCounts:
    """Count the `matches` of class `class_id`."""
    in_class = detections.class_id == class_id
    return MatchCounts(
        tp=int(matches.is_true_positive[in_class].sum()),
        fp=int(matches.is_false_positive[in_class].sum()),
        fn=int(matches.mask_false_negatives(truth)[truth.class_id == class_id].sum()),
        iou_sum=float(matches.iou[in_class].sum()),
    )


@dataclass(frozen=True)
class PrCurve:
    """The precision-recall curve of one class: one row per distinct score, in descending order.

    Matching is greedy by score, so one matching of all candidates serves every threshold.
    """

    threshold: FloatArray
    tp: IntArray
    fp: IntArray
    object_count: int
    frame_count: int

    @classmethod
    def from_scores(
        cls, score: FloatArray, is_true_positive: BoolArray, object_count: int, frame_count: int
    ) -> "PrCurve":
        """Build from true and false positives. The caller excludes candidates on ignored labels."""
        negated_scores, row_index = np.unique(-score, return_inverse=True)
        tp = np.cumsum(np.bincount(row_index[is_true_positive], minlength=len(negated_scores)))
        fp = np.cumsum(np.bincount(row_index[~is_true_positive], minlength=len(negated_scores)))
        return cls(-negated_scores, tp, fp, object_count, frame_count)

    @property
    def recall(self) -> FloatArray:
        return self.tp / self.object_count

    @property
    def precision(self) -> FloatArray:
        return self.tp / (self.tp + self.fp)

    def compute_f_score(self, beta: float) -> FloatArray:
        """Return the F-beta score at each threshold."""
        return self.tp / (beta**2 * self.object_count + self.tp + self.fp) * (1 + beta**2)

    def get_counts(self, threshold: float) -> MatchCounts:
        """Return the counts of the detections whose score is at least `threshold`."""
        row_count = int((self.threshold >= threshold).sum())
        tp, fp = (int(self.tp[row_count - 1]), int(self.fp[row_count - 1])) if row_count else (0, 0)
        return MatchCounts(tp, fp, self.object_count - tp)
