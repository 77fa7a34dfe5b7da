"""Check that a candidate model is as accurate as the original, on frames not used for quantization.

- With labels, the metrics are AP50 and recall at the threshold.
- Without labels, the original's detections at the threshold serve as pseudo-labels. Any small change moves a
  score near the threshold across it, so a pseudo-label counts as detected at half the threshold, and the
  original's detections between the two scores are ignored.
- A class that the labels do not cover is compared with pseudo-labels.
- A class with enough objects to resolve `max_loss` must also pass individually.
- No class may lose more than two true positives, if the loss also exceeds `max_loss` of its objects or a
  fifth of the original's true positives. `max_loss` alone would accept a model that no longer detects a rare
  or low-recall class at all.
- A sample with too few true positives verifies nothing, and the gate reports that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from skytally.metrics.average_precision import compute_coco_metrics
from skytally.metrics.boxes import Detections, FloatArray, GroundTruth, compute_iou
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import match_batch
from skytally.optimize.frame_sample import FrameSample
from skytally.schema.calibration import Matching
from skytally.schema.records import LabelBox

MIN_OBJECT_COUNT = 20
PSEUDO_LABEL_THRESHOLD_FACTOR = 0.5
_MIN_OBJECTS_FOR_CLASS_CHECK = 100
_TOLERATED_LOST_COUNT, _MAX_LOST_FRACTION = 2, 0.2
_EPSILON = 1e-9


class AccuracyMetrics(Struct, frozen=True):
    """The accuracy on one class, or overall. The field names are keys of the JSON report."""

    objects: int
    found: int
    """Number of true positives at the threshold."""
    ap50: float | None
    recall: float | None


@dataclass(frozen=True)
class AccuracyByClass:
    overall: AccuracyMetrics
    classes: dict[str, AccuracyMetrics]


class AccuracyGate:
    """Compares the detections of candidate models with the original's, on the validation frames."""

    def __init__(
        self,
        sample: FrameSample,
        classes: list[str],
        baseline_detections: Sequence[Detections],
        thresholds: Mapping[str, float],
        max_loss: float,
    ) -> None:
        self._classes, self._max_loss = classes, max_loss
        class_thresholds = np.array([thresholds[name] for name in classes])
        self._labelled_classes = sample.labelled_classes or []
        is_unlabelled = np.array([name not in self._labelled_classes for name in classes])
        self._thresholds = np.where(is_unlabelled, PSEUDO_LABEL_THRESHOLD_FACTOR, 1.0) * class_thresholds
        pseudo_labels = (
            _build_pseudo_labels(detections[is_unlabelled[detections.class_id]], classes, class_thresholds)
            for detections in baseline_detections
        )
        self._ground_truth = [
            GroundTruth.from_label_boxes(frame.label_boxes + boxes, classes)
            for frame, boxes in zip(sample.validation_frames, pseudo_labels, strict=True)
        ]
        self.baseline = self.measure_accuracy(baseline_detections)

    @property
    def has_enough_true_positives(self) -> bool:
        """Whether a regression is measurable. The original's false negatives cannot reveal one."""
        return self.baseline.overall.found >= MIN_OBJECT_COUNT

    @property
    def unverified_classes(self) -> list[str]:
        """The classes for which the original has fewer than MIN_OBJECT_COUNT true positives."""
        true_positives = {name: metrics.found for name, metrics in self.baseline.classes.items()}
        return [name for name in self._classes if true_positives.get(name, 0) < MIN_OBJECT_COUNT]

    def measure_accuracy(self, frame_detections: Sequence[Detections]) -> AccuracyByClass:
        """Compute AP50 and recall of `frame_detections`, which has one element per validation frame."""
        batch = FrameBatch.from_frames(
            self._classes, list(zip(frame_detections, self._ground_truth, strict=True))
        )
        max_detections = max(1, *map(len, frame_detections))
        ap50 = {
            name: result.ap50 for name, result in compute_coco_metrics(batch, max_detections).classes.items()
        }
        thresholded = batch.filter_by_threshold(self._thresholds)
        matched_class_ids = thresholded.detections.class_id[
            match_batch(thresholded, Matching()).is_true_positive
        ]
        true_positives = np.bincount(matched_class_ids, minlength=len(ap50)).tolist()
        by_class = {
            name: AccuracyMetrics(object_count, tp_count, ap50[name], tp_count / object_count)
            for name, object_count, tp_count in zip(
                batch.classes, batch.count_objects().tolist(), true_positives, strict=True
            )
            if object_count
        }
        return AccuracyByClass(self._aggregate_classes(by_class), by_class)

    def _aggregate_classes(self, by_class: dict[str, AccuracyMetrics]) -> AccuracyMetrics:
        """Compute the overall metrics of the labelled classes, or of all classes without labels."""
        included = [by_class[name] for name in by_class if name in (self._labelled_classes or by_class)]
        # Without labels, one spurious detection of a rare class would weigh as much in the mean AP50 as
        # all the people.
        frequent = [
            metrics for metrics in included if self._labelled_classes or metrics.objects >= MIN_OBJECT_COUNT
        ]
        object_count = sum(metrics.objects for metrics in included)
        tp_count = sum(metrics.found for metrics in included)
        if not object_count:
            return AccuracyMetrics(object_count, tp_count, None, None)
        mean_ap50 = float(np.mean([metrics.ap50 or 0.0 for metrics in frequent or included]))
        return AccuracyMetrics(object_count, tp_count, mean_ap50, tp_count / object_count)

    def describe_regression(self, candidate: AccuracyByClass) -> str:
        """Describe the first limit that `candidate` exceeds relative to the baseline, or return ""."""
        comparisons = [("", self.baseline.overall, candidate.overall)] + [
            (f" on {name}", baseline, candidate.classes[name])
            for name, baseline in self.baseline.classes.items()
            if baseline.objects >= _MIN_OBJECTS_FOR_CLASS_CHECK
        ]
        for suffix, baseline, actual in comparisons:
            for metric_name, old, new in (
                ("AP50", baseline.ap50, actual.ap50),
                ("recall", baseline.recall, actual.recall),
            ):
                if old is not None and new is not None and old - new > self._max_loss + _EPSILON:
                    return f"loses {old - new:.3f} of {metric_name}{suffix}"
        max_lost_fraction = max(self._max_loss, _MAX_LOST_FRACTION)
        for name, baseline in self.baseline.classes.items():
            lost_count = baseline.found - candidate.classes[name].found
            limit = min(self._max_loss * baseline.objects, max_lost_fraction * baseline.found)
            if lost_count > max(_TOLERATED_LOST_COUNT, limit + _EPSILON):
                return f"loses {lost_count} of {baseline.found} true positives on {name}"
        return ""


def _build_pseudo_labels(
    detections: Detections, classes: list[str], thresholds: FloatArray
) -> list[LabelBox]:
    """Convert one frame's `detections`, sorted by descending score, to ground-truth boxes.

    A box is `difficult`, and so ignored, if its score is below its class's threshold, or if it duplicates a
    box with a higher score: whether a duplicate survives non-maximum suppression is unstable.
    """
    detections = detections[
        detections.score >= thresholds[detections.class_id] * PSEUDO_LABEL_THRESHOLD_FACTOR
    ]
    is_same_object = (compute_iou(detections.xyxy[:, None], detections.xyxy) >= Matching().limit) & (
        detections.class_id[:, None] == detections.class_id
    )
    is_ignored = (detections.score < thresholds[detections.class_id]) | np.tril(is_same_object, -1).any(
        axis=1
    )
    rows = zip(detections.xyxy.tolist(), detections.class_id.tolist(), is_ignored.tolist(), strict=True)
    return [LabelBox(tuple(xyxy), classes[class_id], difficult=ignored) for xyxy, class_id, ignored in rows]
