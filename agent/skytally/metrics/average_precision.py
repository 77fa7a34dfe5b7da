"""COCO average precision (AP) and average recall (AR).

- Equal scores keep the order of their frames, then their order within the frame.
- A size bucket ignores the labels and the false positives of other sizes.
- A class with no labels has no AP and is excluded from means.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from skytally.metrics.boxes import BoolArray, FloatArray, IntArray, compute_rounded_area
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import UNMATCHED, assign_labels, find_candidate_pairs
from skytally.schema.calibration import Matching

MAX_DETECTIONS = 100
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES_PX = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_RECALL_POINTS = np.linspace(0, 1, 101)
_IOU_50_INDEX, _IOU_75_INDEX = 0, 5


class ApMetrics(Struct, frozen=True, kw_only=True):
    """All but `ap50` and `ap75` are means over the ten IoU thresholds from 0.50 to 0.95."""

    ap50: float | None
    ap75: float | None
    ap50_95: float | None
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ar_1: float | None
    ar_10: float | None
    ar: float | None
    ar_small: float | None
    ar_medium: float | None
    ar_large: float | None


class CocoMetrics(Struct, frozen=True, kw_only=True):
    """COCO metrics per class, and their mean."""

    overall: ApMetrics
    classes: dict[str, ApMetrics]
    max_detections: int
    """The limit per class and frame."""
    detections_over_limit: int


def compute_coco_metrics(batch: FrameBatch, max_detections: int = MAX_DETECTIONS) -> CocoMetrics:
    """Compute COCO metrics from the `max_detections` highest scores of each class in each frame."""
    rank = _compute_frame_ranks(batch)
    within_limit = rank < max_detections
    ranked = _RankedDetections(batch.select_detections(within_limit), rank[within_limit])
    tables = {name: ranked.compute_table(*area_range) for name, area_range in AREA_RANGES_PX.items()}
    return CocoMetrics(
        overall=_average_tables(tables, slice(None)),
        classes={name: _average_tables(tables, slice(n, n + 1)) for n, name in enumerate(batch.classes)},
        max_detections=max_detections,
        detections_over_limit=int((~within_limit).sum()),
    )


def _compute_frame_ranks(batch: FrameBatch) -> IntArray:
    """Return each detection's rank by score, from 0, within its frame and class."""
    group = batch.detection_frame * len(batch.classes) + batch.detections.class_id
    order = np.lexsort((-batch.detections.score, group))
    rank = np.empty(len(order), np.int64)
    rank[order] = np.arange(len(order)) - np.searchsorted(group[order], group[order])
    return rank


class _RankedDetections:
    """Detections sorted by class, then by descending score."""

    def __init__(self, batch: FrameBatch, rank: IntArray) -> None:
        detections = batch.detections
        self.batch = batch
        self.pairs = find_candidate_pairs(batch, Matching("iou", float(IOU_THRESHOLDS[0])))
        self.order = np.lexsort((-detections.score, detections.class_id))
        self.rank = rank[self.order]
        self.area_px = compute_rounded_area(detections.xyxy)[self.order]
        self.starts = np.searchsorted(detections.class_id[self.order], np.arange(len(batch.classes) + 1))

    def compute_table(self, low_px: float, high_px: float) -> FloatArray:
        """Return IoU threshold × class × (AP, AR@1, AR@10, AR) for areas from `low_px` to `high_px`."""
        truth, label_px = self.batch.truth, self.batch.truth_area_px
        ignore = truth.ignore | (label_px < low_px) | (label_px > high_px)
        object_counts = np.bincount(truth.class_id[~ignore], minlength=len(self.batch.classes))
        in_bucket = (self.area_px >= low_px) & (self.area_px <= high_px)
        table = np.full((len(IOU_THRESHOLDS), len(object_counts), 4), np.nan)
        for iou_index, iou_threshold in enumerate(IOU_THRESHOLDS if object_counts.any() else ()):
            label_index = self._match_labels(iou_threshold, ignore)
            is_true_positive = np.append(~ignore, False)[label_index]  # UNMATCHED indexes the appended False
            is_false_positive = (label_index == UNMATCHED) & in_bucket
            for class_id in np.flatnonzero(object_counts):
                class_rows = slice(self.starts[class_id], self.starts[class_id + 1])
                table[iou_index, class_id] = _compute_ap_and_recall(
                    is_true_positive[class_rows],
                    is_false_positive[class_rows],
                    self.rank[class_rows],
                    int(object_counts[class_id]),
                )
        return table

    def _match_labels(self, iou_threshold: float, ignore: BoolArray) -> IntArray:
        pairs, is_close = self.pairs, self.pairs.similarity >= iou_threshold
        score, region = self.batch.detections.score, self.batch.truth.region
        label_index = assign_labels(
            pairs.rows[is_close], pairs.columns[is_close], pairs.similarity[is_close], score, ignore, region
        )
        return label_index[self.order]


def _compute_ap_and_recall(
    is_true_positive: BoolArray, is_false_positive: BoolArray, rank: IntArray, object_count: int
) -> Sequence[float]:
    """Return (AP, AR@1, AR@10, AR) for one class's detections in descending order of score."""
    # Precision peaks only at true positives, so they alone determine its envelope.
    tp_indices = np.flatnonzero(is_true_positive)
    cumulative_tp = np.arange(1, len(tp_indices) + 1)
    precision = cumulative_tp / (
        cumulative_tp + np.searchsorted(np.flatnonzero(is_false_positive), tp_indices)
    )
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0.0)
    ap = envelope[np.searchsorted(cumulative_tp / object_count, _RECALL_POINTS)].mean()
    return (
        ap,
        (rank[tp_indices] < 1).sum() / object_count,
        (rank[tp_indices] < 10).sum() / object_count,
        len(tp_indices) / object_count,
    )


def _average_tables(tables: dict[str, FloatArray], classes: slice) -> ApMetrics:
    def compute_mean(size: str, column: int, iou_indices: int | slice = slice(None)) -> float | None:
        values = tables[size][iou_indices, classes, column]
        defined = values[~np.isnan(values)]
        return float(defined.mean()) if defined.size else None

    return ApMetrics(
        ap50=compute_mean("all", 0, _IOU_50_INDEX),
        ap75=compute_mean("all", 0, _IOU_75_INDEX),
        ap50_95=compute_mean("all", 0),
        ap_small=compute_mean("small", 0),
        ap_medium=compute_mean("medium", 0),
        ap_large=compute_mean("large", 0),
        ar_1=compute_mean("all", 1),
        ar_10=compute_mean("all", 2),
        ar=compute_mean("all", 3),
        ar_small=compute_mean("small", 3),
        ar_medium=compute_mean("medium", 3),
        ar_large=compute_mean("large", 3),
    )
