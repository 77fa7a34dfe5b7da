"""Area-based protocols: coverage, DetEval and TIoU. Each scores one class in one frame.

DetEval follows the ICDAR 2013 evaluation script, and TIoU its authors' script. Both match boxes in input
order, not by score, and discard the detections that lie mostly within one ignored label.
"""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from skytally.metrics.boxes import (
    BoolArray,
    Detections,
    FloatArray,
    GroundTruth,
    compute_area,
    compute_area_fraction,
    compute_intersection,
    compute_iou,
)
from skytally.metrics.counts import compute_ratio
from skytally.metrics.matcher import match_detections
from skytally.schema.calibration import Matching

MIN_AREA_RECALL = 0.8
MIN_AREA_PRECISION = 0.4
SPLIT_CREDIT = 0.8
_TIOU_MIN_IOU = 0.5
"""Exclusive, unlike the minimum IoU of a true positive."""
_TIOU_MAX_IGNORED_FRACTION = 0.5
_TIOU_TOLERANCE = 0.01
"""TIoU does not penalize a truncated or an outlier area up to this fraction."""


class ProtocolScore(Struct, frozen=True):
    recall: float | None
    precision: float | None
    f1: float | None
    one_to_one: int
    splits: int
    """Labels matched by several detections."""
    merges: int
    """Detections matched to several labels."""


@dataclass(frozen=True, slots=True)
class ProtocolCounts:
    """Recall is `recall_credit / label_count`; precision is `precision_credit / detection_count`."""

    recall_credit: float = 0.0
    label_count: int = 0
    precision_credit: float = 0.0
    detection_count: int = 0
    one_to_one: int = 0
    splits: int = 0
    merges: int = 0

    def __add__(self, other: "ProtocolCounts") -> "ProtocolCounts":
        return ProtocolCounts(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def compute_score(self) -> ProtocolScore:
        recall = compute_ratio(max(self.recall_credit, 0), self.label_count)
        precision = compute_ratio(max(self.precision_credit, 0), self.detection_count)
        if recall and precision:
            f1: float | None = 2 * recall * precision / (recall + precision)
        else:
            f1 = 0.0 if self.label_count or self.detection_count else None
        return ProtocolScore(recall, precision, f1, self.one_to_one, self.splits, self.merges)


def score_area_coverage(detections: Detections, truth: GroundTruth) -> ProtocolCounts:
    """Score the fraction of each label covered by detections, and of each detection covered by labels."""
    matches = match_detections(detections, truth, Matching())
    detections, truth = detections[matches.is_true_positive | matches.is_false_positive], truth[~truth.ignore]
    detected, labelled = detections.xyxy, truth.xyxy
    match_types = score_deteval(detections, truth)
    return ProtocolCounts(
        sum(_compute_covered_fraction(box, detected) for box in labelled),
        len(labelled),
        sum(_compute_covered_fraction(box, labelled) for box in detected),
        len(detected),
        match_types.one_to_one,
        match_types.splits,
        match_types.merges,
    )


def score_deteval(detections: Detections, truth: GroundTruth) -> ProtocolCounts:
    """Score by Wolf and Jolion's DetEval: one-to-one matches, then splits, then merges.

    A one-to-one match needs both boxes to overlap no other scored box. A split or merge needs its one box to
    overlap several; if only one of those qualifies as a component, the pair scores as a one-to-one match.
    """
    overlap_px = compute_intersection(truth.xyxy[:, None], detections.xyxy)
    recall = compute_area_fraction(overlap_px, compute_area(truth.xyxy)[:, None])
    precision = compute_area_fraction(overlap_px, compute_area(detections.xyxy))
    is_scored = _mask_scored_detections(detections, truth, MIN_AREA_PRECISION)
    overlaps = (overlap_px > 0) & ~truth.ignore[:, None] & is_scored
    meets_recall, meets_precision = recall >= MIN_AREA_RECALL, precision >= MIN_AREA_PRECISION
    one_to_one = _mask_exclusive_pairs(meets_recall & meets_precision) & _mask_exclusive_pairs(overlaps)
    label_unmatched: BoolArray = ~truth.ignore & (one_to_one.sum(axis=1) == 0)
    detection_unmatched: BoolArray = is_scored & (one_to_one.sum(axis=0) == 0)
    pair_count = int(one_to_one.sum())
    total = ProtocolCounts(
        pair_count, int((~truth.ignore).sum()), pair_count, int(is_scored.sum()), one_to_one=pair_count
    )
    single_pair = ProtocolCounts(recall_credit=1, precision_credit=1, one_to_one=1)

    # The reference script rounds the summed fractions to four decimals.
    for label in np.flatnonzero(overlaps.sum(axis=1) > 1):
        components = meets_precision[label] & detection_unmatched
        if round(recall[label, components].sum(), 4) >= MIN_AREA_RECALL:
            label_unmatched[label] = detection_unmatched[components] = False
            count = int(components.sum())
            split = ProtocolCounts(
                recall_credit=SPLIT_CREDIT, precision_credit=SPLIT_CREDIT * count, splits=1
            )
            total += split if count > 1 else single_pair
    for detection in np.flatnonzero(detection_unmatched & (overlaps.sum(axis=0) > 1)):
        components = meets_recall[:, detection] & label_unmatched
        if round(precision[components, detection].sum(), 4) >= MIN_AREA_PRECISION:
            label_unmatched[components] = False
            count = int(components.sum())
            merge = ProtocolCounts(recall_credit=count, precision_credit=1, merges=1)
            total += merge if count > 1 else single_pair
    return total


def score_tiou(detections: Detections, truth: GroundTruth) -> ProtocolCounts:
    """Score matches by IoU, penalizing recall for truncation and precision for covering other labels.

    Each label matches the first unmatched detection above the minimum IoU. As in the authors' script, the
    other labels include the ignored ones.
    """
    detected = detections.xyxy[_mask_scored_detections(detections, truth, _TIOU_MAX_IGNORED_FRACTION)]
    labelled = truth.xyxy[~truth.ignore]
    is_unmatched = np.ones(len(detected), np.bool_)
    total = ProtocolCounts(label_count=len(labelled), detection_count=len(detected))
    for label, ious in zip(labelled, compute_iou(labelled[:, None], detected), strict=True):
        candidates = np.flatnonzero(is_unmatched & (ious > _TIOU_MIN_IOU))
        if not len(candidates):
            continue
        is_unmatched[candidates[0]] = False
        box, iou = detected[candidates[0]], float(ious[candidates[0]])
        overlap_px = compute_intersection(box, label)
        truncated = float((compute_area(label) - overlap_px) / compute_area(label))
        outlier = float((compute_covered_area(box, truth.xyxy) - overlap_px) / compute_area(box))
        total += ProtocolCounts(
            recall_credit=iou * (1 - truncated if truncated > _TIOU_TOLERANCE else 1),
            precision_credit=iou * (1 - outlier if outlier > _TIOU_TOLERANCE else 1),
            one_to_one=1,
        )
    return total


def compute_covered_area(box: FloatArray, others: FloatArray) -> float:
    """Return the area in px² of the intersection of `box` with the union of `others`."""
    components = np.clip(
        others[compute_intersection(box, others) > 0], np.tile(box[:2], 2), np.tile(box[2:], 2)
    )
    xs, ys = np.unique(components[:, ::2]), np.unique(components[:, 1::2])
    covers_column = (components[:, :1] <= xs[:-1]) & (xs[1:] <= components[:, 2:3])
    covers_row = (components[:, 1:2] <= ys[:-1]) & (ys[1:] <= components[:, 3:])
    return float(np.diff(ys) @ (covers_row.T @ covers_column) @ np.diff(xs))


def _compute_covered_fraction(box: FloatArray, others: FloatArray) -> float:
    return float(compute_area_fraction(np.array(compute_covered_area(box, others)), compute_area(box)))


def _mask_scored_detections(detections: Detections, truth: GroundTruth, max_fraction: float) -> BoolArray:
    """Mask the detections with at most `max_fraction` of their area in any one ignored label."""
    overlap_px = compute_intersection(truth.xyxy[truth.ignore, None], detections.xyxy)
    fractions = compute_area_fraction(overlap_px, compute_area(detections.xyxy))
    return np.asarray((fractions <= max_fraction).all(axis=0))


def _mask_exclusive_pairs(pairs: BoolArray) -> BoolArray:
    """Mask the true elements of `pairs` that are alone in both their row and their column."""
    return np.asarray(pairs & (pairs.sum(axis=1, keepdims=True) == 1) & (pairs.sum(axis=0) == 1))
