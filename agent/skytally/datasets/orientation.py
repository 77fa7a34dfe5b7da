"""Detect labels that were drawn on an image's stored pixels, ignoring its EXIF orientation tag.

A label file does not record which orientation its tool displayed, and a half turn keeps the image's size.
The detections decide: they overlap the labels under only one of the two readings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skytally.camera.exif import read_orientation
from skytally.common.errors import InputError
from skytally.datasets.dataset import ImageSize
from skytally.metrics.boxes import Detections, FloatArray, compute_iou
from skytally.schema.records import LabelBox

_MIN_IOU = 0.3
_MIN_EVIDENCE_RATIO = 3
_MIN_TOTAL_EVIDENCE = 0.3
_MIN_SINGLE_IMAGE_EVIDENCE = 1.5
"""More than one detection can supply, so that one coincidence among many images is not an error."""
_MAX_DETECTIONS = 300
_TRANSPOSED = frozenset({5, 6, 7, 8})
_MIRRORED_X = frozenset({2, 3, 6, 7})
_MIRRORED_Y = frozenset({3, 4, 7, 8})


@dataclass
class _Evidence:
    """The detection score that the labels gain under each reading, summed over labels."""

    stored: float = 0.0
    displayed: float = 0.0
    example_path: str | Path = ""
    """The image that contributes most to `stored`."""
    example_stored: float = 0.0


class OrientationCheck:
    """Compares both readings of the labels in `labels_path`, for each value of the tag."""

    def __init__(self, labels_path: Path) -> None:
        self._labels_path = labels_path
        self._evidence: dict[int, _Evidence] = {}

    def add_image(
        self, path: str | Path, size: ImageSize, label_boxes: Sequence[LabelBox], detections: Detections
    ) -> None:
        """Add the image at `path`, whose displayed size is `size`. `path` is empty for a video's frame.

        Raises InputError if this image alone shows that its labels ignore the tag.
        """
        if (
            not (path and label_boxes and len(detections))
            or (orientation := read_orientation(Path(path))) == 1
        ):
            return
        detections = detections[np.argsort(-detections.score)[:_MAX_DETECTIONS]]
        xyxy = np.array([box.xyxy for box in label_boxes if not box.ignore], np.float64).reshape(-1, 4)
        # Normalized labels were scaled to the displayed size; labels in pixels refer to the stored size.
        label_sizes = {size, size[::-1] if orientation in _TRANSPOSED else size}
        readings = [
            _apply_orientation(xyxy / (extent * 2), orientation) * (size * 2) for extent in label_sizes
        ]
        stored_scores = max((_compute_best_scores(boxes, detections) for boxes in readings), key=np.sum)
        gains = stored_scores - _compute_best_scores(xyxy, detections)
        stored, displayed = float(gains[gains > 0].sum()), float(-gains[gains < 0].sum())
        if stored >= max(_MIN_SINGLE_IMAGE_EVIDENCE, _MIN_EVIDENCE_RATIO * displayed):
            raise self._build_error(path, orientation)
        evidence = self._evidence.setdefault(orientation, _Evidence())
        evidence.stored += stored
        evidence.displayed += displayed
        if stored > evidence.example_stored:
            evidence.example_stored, evidence.example_path = stored, path

    def validate_images(self) -> None:
        """Raise InputError if the added images together show that their labels ignore the tag."""
        for orientation, evidence in self._evidence.items():
            if evidence.stored >= max(_MIN_TOTAL_EVIDENCE, _MIN_EVIDENCE_RATIO * evidence.displayed):
                raise self._build_error(evidence.example_path, orientation)

    def _build_error(self, path: str | Path, orientation: int) -> InputError:
        return InputError(
            f"{self._labels_path}: its boxes fit the stored pixels of {path}, but that image is read "
            f"rotated or mirrored by its EXIF orientation tag ({orientation}). Remove the tag from copies of "
            "the images (exiftool -Orientation= DIRECTORY), or label them with a tool that applies it"
        )


def _apply_orientation(normalized_xyxy: FloatArray, orientation: int) -> FloatArray:
    """Map boxes from the stored image to the displayed one, in coordinates normalized to each."""
    corners = normalized_xyxy.reshape(-1, 2, 2)
    if orientation in _TRANSPOSED:
        corners = corners[..., ::-1]
    corners = np.where([orientation in _MIRRORED_X, orientation in _MIRRORED_Y], 1 - corners, corners)
    return np.sort(corners, axis=1).reshape(-1, 4)


def _compute_best_scores(xyxy: FloatArray, detections: Detections) -> FloatArray:
    """Return the highest score among the `detections` that overlap each box of `xyxy`, or 0."""
    is_overlapping = compute_iou(xyxy[:, None], detections.xyxy) >= _MIN_IOU
    scores: FloatArray = (is_overlapping * detections.score).max(axis=1)
    return scores
