"""The confusion matrix and frame-level classification metrics.

Both are derived from the same matches as the box counts, so they agree with them at every threshold.
"""

import numpy as np
from msgspec import Struct

from skytally.metrics.boxes import BoolArray, IntArray
from skytally.metrics.counts import compute_ratio
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import Matches, match_batch
from skytally.schema.calibration import Matching


class ClassErrorRates(Struct, frozen=True):
    """The fraction of a class's objects not detected as that class: undetected plus misclassified."""

    error: float | None
    missed: float | None
    taken_for_another: float | None


class ConfusionMatrix(Struct, frozen=True):
    classes: list[str]
    matrix: list[list[int]]
    """Rows are ground-truth classes and columns are detected classes. The last of each is background."""
    errors: dict[str, ClassErrorRates]


class FrameLevelMetrics(Struct, frozen=True, kw_only=True):
    """A frame is positive if it contains an object, and predicted positive if it has a detection."""

    tp: int
    fp: int
    fn: int
    tn: int
    tp_by_luck: int
    """True-positive frames in which no detection matched an object."""
    recall: float | None
    precision: float | None
    f1: float | None
    accuracy: float | None
    always_empty_accuracy: float | None
    """The accuracy of a detector that never detects anything."""


def compute_confusion_matrix(batch: FrameBatch, matches: Matches, matching: Matching) -> ConfusionMatrix:
    """Build the confusion matrix from `matches`, which were computed with `matching`."""
    background = len(batch.classes)
    matrix = np.zeros((background + 1, background + 1), np.int64)
    matched_class = batch.detections.class_id[matches.is_true_positive]
    np.add.at(matrix, (matched_class, matched_class), 1)

    # A misclassification is a false positive that matches a false negative of another class.
    unmatched = batch.select_detections(matches.is_false_positive).select_labels(
        matches.mask_false_negatives(batch.truth)
    )
    cross_class = match_batch(unmatched, matching, any_class=True)
    true_class = np.append(unmatched.truth.class_id, background)[cross_class.label_index]
    np.add.at(matrix, (true_class, unmatched.detections.class_id), 1)
    np.add.at(
        matrix[:, background], unmatched.truth.class_id[cross_class.mask_false_negatives(unmatched.truth)], 1
    )

    rows: list[list[int]] = matrix.tolist()
    errors = {
        name: _compute_class_error(rows[class_id], class_id) for class_id, name in enumerate(batch.classes)
    }
    return ConfusionMatrix(batch.classes, rows, errors)


def _compute_class_error(row: list[int], class_id: int) -> ClassErrorRates:
    object_count = sum(row)
    error_count = object_count - row[class_id]
    return ClassErrorRates(
        compute_ratio(error_count, object_count),
        compute_ratio(row[-1], object_count),
        compute_ratio(error_count - row[-1], object_count),
    )


def compute_frame_level_metrics(
    batch: FrameBatch, matches: Matches, class_id: int | None = None
) -> FrameLevelMetrics:
    """Compute the frame-level metrics of class `class_id`, or of all classes if it is None."""

    def mask_frames(frame: IntArray, classes: IntArray, mask: BoolArray) -> BoolArray:
        selected = mask if class_id is None else mask & (classes == class_id)
        return np.bincount(frame[selected], minlength=batch.frame_count) > 0

    has_object = mask_frames(batch.truth_frame, batch.truth.class_id, ~batch.truth.ignore)
    has_match = mask_frames(batch.detection_frame, batch.detections.class_id, matches.is_true_positive)
    has_detection = has_match | mask_frames(
        batch.detection_frame, batch.detections.class_id, matches.is_false_positive
    )
    tn, fp, fn, tp = np.bincount(2 * has_object + has_detection, minlength=4).tolist()
    return FrameLevelMetrics(
        tp=tp,
        fp=fp,
        fn=fn,
        tn=tn,
        tp_by_luck=tp - int(has_match.sum()),
        recall=compute_ratio(tp, tp + fn),
        precision=compute_ratio(tp, tp + fp),
        f1=compute_ratio(2 * tp, 2 * tp + fp + fn),
        accuracy=compute_ratio(tp + tn, batch.frame_count),
        always_empty_accuracy=compute_ratio(fp + tn, batch.frame_count),
    )
