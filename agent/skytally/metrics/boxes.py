"""Column-oriented boxes and their overlaps.

Boxes are corners (x1, y1, x2, y2) in continuous pixels: a box from 0 to 10 is 10 wide. The functions
broadcast: pass `a[:, None]` and `b` to get every pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skytally.schema.records import Candidate, LabelBox

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

ANY_CLASS = -1


@dataclass(frozen=True, slots=True)
class Detections:
    """Detected boxes, one row each."""

    xyxy: FloatArray
    score: FloatArray
    class_id: IntArray

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "Detections":
        return Detections(self.xyxy[rows], self.score[rows], self.class_id[rows])

    @classmethod
    def from_candidates(cls, candidates: Sequence[Candidate] | FloatArray) -> "Detections":
        """Build from rows of (class id, score, x1, y1, x2, y2)."""
        table = np.array(candidates, np.float64).reshape(-1, 6)
        return cls(table[:, 2:], table[:, 1], table[:, 0].astype(np.int64))

    def to_candidates(self) -> list[Candidate]:
        return list(zip(self.class_id.tolist(), self.score.tolist(), *self.xyxy.T.tolist(), strict=True))

    def filter_by_threshold(self, thresholds: Sequence[float] | FloatArray) -> "Detections":
        """Return the detections whose score is at least their class's entry in `thresholds`."""
        return self[self.score >= np.asarray(thresholds)[self.class_id]]


@dataclass(frozen=True, slots=True)
class GroundTruth:
    """Ground-truth boxes, one row each."""

    xyxy: FloatArray
    class_id: IntArray
    """Negative for a region that is ignored for all classes."""
    ignore: BoolArray
    """The box is never a false negative, and a detection on it is neither a true nor a false positive."""
    region: BoolArray
    """The box is ignored and may match many detections: a crowd or an unlabelled area."""

    def __len__(self) -> int:
        return len(self.class_id)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "GroundTruth":
        return GroundTruth(self.xyxy[rows], self.class_id[rows], self.ignore[rows], self.region[rows])

    @classmethod
    def from_label_boxes(cls, label_boxes: Sequence[LabelBox], classes: Sequence[str]) -> "GroundTruth":
        """Build from the `label_boxes` that apply to `classes`. All names must already be normalized."""
        class_ids = {"": ANY_CLASS} | {name: class_id for class_id, name in enumerate(classes)}
        selected = filter_label_boxes(label_boxes, classes)
        return cls(
            np.array([box.xyxy for box in selected], np.float64).reshape(-1, 4),
            np.array([class_ids[box.name] for box in selected], np.int64),
            np.array([box.ignore or box.difficult for box in selected], np.bool_),
            np.array([box.ignore for box in selected], np.bool_),
        )


def filter_label_boxes(label_boxes: Sequence[LabelBox], classes: Sequence[str]) -> list[LabelBox]:
    """Return the `label_boxes` that apply to `classes`. A box with no name applies to every class."""
    names = {"", *classes}
    return [box for box in label_boxes if box.name in names]


def compute_area(xyxy: FloatArray) -> FloatArray:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_rounded_area(xyxy: FloatArray) -> FloatArray:
    """Return the area in px², with the width and height rounded to 10 decimals.

    This recovers the sides that a COCO file stored: (0.1 + 32) - 0.1 is not exactly 32. The rounding error
    would decide a box that lies exactly on an IoU threshold or on the boundary of a size bucket.
    """
    sides = (xyxy[..., 2:] - xyxy[..., :2]).round(10)
    return sides[..., 0] * sides[..., 1]


def compute_centre(xyxy: FloatArray) -> FloatArray:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def compute_intersection(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return the intersection area of boxes `a` and `b` in px²."""
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0.0)
    overlap_px: FloatArray = sides[..., 0] * sides[..., 1]
    return overlap_px


def compute_area_fraction(overlap_px: FloatArray, area_px: FloatArray) -> FloatArray:
    """Return `overlap_px / area_px`. A box with zero area has an overlap of 0."""
    return overlap_px / np.maximum(area_px, 1e-12)


def compute_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    overlap_px = compute_intersection(a, b)
    return compute_area_fraction(overlap_px, compute_area(a) + compute_area(b) - overlap_px)
