"""Greedy matching of detections to ground truth, shared by live metrics, calibration and evaluation.

- Matching is one to one, within a class, in descending order of score (the COCO rule). The matches above any
  threshold therefore do not depend on the candidates below it.
- A detection matches an ignored label only if no regular label is available.
- A region matches any number of detections, by the fraction of the detection's area inside it.
- A label that the crew drew or tapped also matches by position, so that its imprecision is not counted as an
  error of the detector.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skytally.common.errors import InputError
from skytally.metrics.boxes import (
    ANY_CLASS,
    BoolArray,
    Detections,
    FloatArray,
    GroundTruth,
    IntArray,
    compute_area,
    compute_area_fraction,
    compute_centre,
    compute_intersection,
    compute_iou,
    compute_rounded_area,
    filter_label_boxes,
)
from skytally.metrics.frame_batch import FrameBatch
from skytally.schema.calibration import Matching
from skytally.schema.records import Candidate, FlightHeader, LabelBox

UNMATCHED = -1
MAX_PAIRS = 20_000_000
_MAX_IOU_THRESHOLD = 1 - 1e-10
"""The IoU of a box with itself, less a tolerance for rounding error."""
_MAX_AREA_RATIO = 1.5
"""A detection with more than this multiple of a drawn box's area does not match it by position."""


@dataclass(frozen=True, slots=True)
class Matches:
    """The result of matching: one row per detection, in input order."""

    label_index: IntArray
    """The row of the matched label, or UNMATCHED."""
    is_true_positive: BoolArray
    is_false_positive: BoolArray
    iou: FloatArray
    """The IoU of a true positive with its label; 0 for other detections."""

    def mask_false_negatives(self, truth: GroundTruth) -> BoolArray:
        """Return a mask of the rows of `truth` that are neither ignored nor matched."""
        is_false_negative = ~truth.ignore
        is_false_negative[self.label_index[self.is_true_positive]] = False
        return is_false_negative


@dataclass(frozen=True, slots=True)
class MatchedFrame:
    """The detections and ground truth of one labelled frame of a flight, and their matches."""

    detections: Detections
    truth: GroundTruth
    label_boxes: list[LabelBox]
    """The box of each row of `truth`."""
    matches: Matches
    has_iou: BoolArray
    """The true positives that enter the mean IoU: their label is precise and meets the flight's rule."""

    def list_false_negatives(self) -> list[LabelBox]:
        """Return the label boxes that are neither ignored nor matched."""
        return [
            self.label_boxes[row] for row in np.flatnonzero(self.matches.mask_false_negatives(self.truth))
        ]


@dataclass(frozen=True, slots=True)
class CandidatePairs:
    """The (detection row, label row) pairs that satisfy the matching rule, and their similarity."""

    rows: IntArray
    columns: IntArray
    similarity: FloatArray


def resolve_matching(
    iou: float | None, centre_px: float | None, validated: Matching | None = None
) -> Matching:
    """Return the requested matching rule, or else the calibration's `validated` one, or else the default.

    Raises InputError if both `iou` and `centre_px` are set, or if the requested rule differs from
    `validated`: metrics validated under one rule do not apply to another.
    """
    if iou and centre_px:
        raise InputError("give --match-iou or --match-centre-px, not both")
    requested = Matching("iou", iou) if iou else Matching("centre", centre_px) if centre_px else None
    if requested and validated and requested != validated:
        raise InputError(f"the calibration's metrics hold for {validated}, not for {requested}")
    return requested or validated or Matching()


def match_detections(detections: Detections, truth: GroundTruth, matching: Matching) -> Matches:
    """Match the `detections` of one frame to its `truth`."""
    similarity, allowed = _compute_similarity(detections.xyxy[:, None], truth.xyxy, truth.region, matching)
    rows, columns = np.nonzero(allowed & _is_same_class(detections.class_id[:, None], truth.class_id))
    return _build_matches(detections, truth, CandidatePairs(rows, columns, similarity[rows, columns]))


def match_frame(
    header: FlightHeader,
    candidates: Sequence[Candidate],
    label_boxes: Sequence[LabelBox],
    thresholds: Sequence[float] | FloatArray | None = None,
) -> MatchedFrame:
    """Match one frame's `candidates` to its `label_boxes`, with the classes and matching rule of `header`.

    `thresholds` holds the minimum score of each class, and defaults to `header.thresholds`.
    """
    min_scores = header.thresholds if thresholds is None else thresholds
    detections = Detections.from_candidates(candidates).filter_by_threshold(min_scores)
    boxes = filter_label_boxes(label_boxes, header.classes)
    truth = GroundTruth.from_label_boxes(boxes, header.classes)
    if all(box.fit == "exact" for box in boxes):
        matches = match_detections(detections, truth, header.matching)
        return MatchedFrame(detections, truth, boxes, matches, matches.is_true_positive)

    fits, detected = np.array([box.fit for box in boxes]), detections.xyxy[:, None]
    similarity, meets_rule = _compute_similarity(detected, truth.xyxy, truth.region, header.matching)
    distance_px, is_near = _compare_positions(detected, truth.xyxy, fits == "point")
    by_position = (fits != "exact") & ~truth.region
    allowed = meets_rule | (by_position & is_near)
    rows, columns = np.nonzero(allowed & _is_same_class(detections.class_id[:, None], truth.class_id))
    similarity = np.where(by_position, -distance_px, similarity)
    matches = _build_matches(detections, truth, CandidatePairs(rows, columns, similarity[rows, columns]))
    is_precise_pair = meets_rule & np.isin(fits, ("exact", "tight"))
    has_iou = matches.is_true_positive & is_precise_pair[np.arange(len(detections)), matches.label_index]
    return MatchedFrame(detections, truth, boxes, matches, has_iou)


def match_batch(batch: FrameBatch, matching: Matching, *, any_class: bool = False) -> Matches:
    """Match each frame of `batch` independently. With `any_class`, ignore the classes."""
    return _build_matches(
        batch.detections, batch.truth, find_candidate_pairs(batch, matching, any_class=any_class)
    )


def find_candidate_pairs(batch: FrameBatch, matching: Matching, *, any_class: bool = False) -> CandidatePairs:
    """Return the pairs that satisfy `matching`. Raises InputError if there are more than MAX_PAIRS."""
    detections, truth = batch.detections, batch.truth
    chunks, pair_count = [], 0
    for rows, columns in batch.iter_nearby_pairs(matching.limit if matching.by == "centre" else 0.0):
        similarity, allowed = _compute_similarity(
            detections.xyxy[rows], truth.xyxy[columns], truth.region[columns], matching
        )
        if not any_class:
            allowed &= _is_same_class(detections.class_id[rows], truth.class_id[columns])
        chunks.append((rows[allowed], columns[allowed], similarity[allowed]))
        if (pair_count := pair_count + int(allowed.sum())) > MAX_PAIRS:
            raise InputError(f"more than the limit of {MAX_PAIRS:,} pairs of a detection and a label overlap")
    return CandidatePairs(*map(np.concatenate, zip(*chunks, strict=True)))


def _compute_similarity(
    detected: FloatArray, labelled: FloatArray, region: BoolArray, matching: Matching
) -> tuple[FloatArray, BoolArray]:
    """Return the similarity (IoU or negated centre distance) and whether it satisfies `matching`."""
    overlap_px, detected_area_px = compute_intersection(detected, labelled), compute_rounded_area(detected)
    if matching.by == "iou":
        similarity = compute_area_fraction(
            overlap_px,
            np.where(
                region, detected_area_px, detected_area_px + compute_rounded_area(labelled) - overlap_px
            ),
        )
        return similarity, similarity >= min(matching.limit, _MAX_IOU_THRESHOLD)
    distance = np.linalg.norm(compute_centre(detected) - compute_centre(labelled), axis=-1)
    return -distance, np.where(
        region, compute_area_fraction(overlap_px, detected_area_px) >= 0.5, distance <= matching.limit
    )


def _compare_positions(
    detected: FloatArray, labelled: FloatArray, is_point: BoolArray
) -> tuple[FloatArray, BoolArray]:
    """Return the centre distance in pixels, and whether the boxes match by position.

    A drawn box matches if its centre is inside a detection that is not much larger. A point matches if either
    centre is inside the other box.
    """
    offset_px = abs(compute_centre(detected) - compute_centre(labelled))
    is_in_detection, is_in_label = (
        (2 * offset_px <= xyxy[..., 2:] - xyxy[..., :2]).all(axis=-1) for xyxy in (detected, labelled)
    )
    has_plausible_area = compute_area(detected) <= _MAX_AREA_RATIO * compute_area(labelled)
    return np.linalg.norm(offset_px, axis=-1), np.where(
        is_point, is_in_detection | is_in_label, is_in_detection & has_plausible_area
    )


def _is_same_class(detected: IntArray, labelled: IntArray) -> BoolArray:
    same: BoolArray = (detected == labelled) | (labelled == ANY_CLASS)
    return same


def _build_matches(detections: Detections, truth: GroundTruth, pairs: CandidatePairs) -> Matches:
    label_index = assign_labels(
        pairs.rows, pairs.columns, pairs.similarity, detections.score, truth.ignore, truth.region
    )
    is_true_positive = label_index != UNMATCHED
    is_true_positive[is_true_positive] = ~truth.ignore[label_index[is_true_positive]]
    matched_iou = np.zeros(len(detections))
    matched_iou[is_true_positive] = compute_iou(
        detections.xyxy[is_true_positive], truth.xyxy[label_index[is_true_positive]]
    )
    return Matches(label_index, is_true_positive, label_index == UNMATCHED, matched_iou)


def assign_labels(
    rows: IntArray,
    columns: IntArray,
    similarity: FloatArray,
    score: FloatArray,
    ignore: BoolArray,
    region: BoolArray,
) -> IntArray:
    """Return each detection's label row, or UNMATCHED, from the candidate pairs (`rows`, `columns`).

    The pairs may span many frames. Ties go to the earlier detection and the later label, as in COCO.
    """
    order = np.lexsort((-columns, -similarity, ignore[columns], rows, -score[rows]))
    assignments: dict[int, int] = {}
    matched_labels: set[int] = set()
    pairs = zip(rows[order].tolist(), columns[order].tolist(), region[columns[order]].tolist(), strict=True)
    for row, column, is_region in pairs:
        if row not in assignments and (is_region or column not in matched_labels):
            assignments[row] = column
            matched_labels.add(column)
    label_index = np.full(len(score), UNMATCHED, np.int64)
    label_index[list(assignments)] = list(assignments.values())
    return label_index
