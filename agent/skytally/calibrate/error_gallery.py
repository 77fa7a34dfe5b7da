"""The error gallery of a calibration report: the largest false negatives and highest-scoring false positives.

Adjacent frames repeat one error, so crops are at least `_MIN_FRAME_DISTANCE` frames apart where possible.
"""

from functools import partial

import numpy as np

from skytally.calibrate.study import ScoredPartition
from skytally.camera.images import read_image
from skytally.metrics.boxes import ANY_CLASS, FloatArray, IntArray, compute_area
from skytally.metrics.matcher import match_detections
from skytally.reports.gallery import (
    AnnotatedCrop,
    GalleryEntry,
    GalleryFrame,
    build_box_overlays,
    build_gallery,
)

MAX_CROP_COUNT = 8
_MIN_FRAME_DISTANCE = 10


def crop_false_negatives(partition: ScoredPartition, class_name: str) -> list[AnnotatedCrop]:
    """Return crops of the largest false negatives of `class_name`, largest first."""
    alerts, truth = partition.alerts, partition.alerts.truth
    indices = np.flatnonzero(
        partition.matches.mask_false_negatives(truth) & (truth.class_id == alerts.classes.index(class_name))
    )
    size_px = np.sqrt(compute_area(truth.xyxy))
    entries = [
        GalleryEntry(
            int(alerts.truth_frame[index]), tuple(truth.xyxy[index].tolist()), f"{size_px[index]:.0f} px"
        )
        for index in _select_worst_errors(indices, size_px, alerts.truth_frame)
    ]
    return build_gallery(entries, partial(_load_frame, partition, class_name))


def crop_false_positives(partition: ScoredPartition, class_name: str) -> list[AnnotatedCrop]:
    """Return crops of the highest-scoring false positives of `class_name`, highest first."""
    alerts, detections = partition.alerts, partition.alerts.detections
    indices = np.flatnonzero(
        partition.matches.is_false_positive & (detections.class_id == alerts.classes.index(class_name))
    )
    entries = [
        GalleryEntry(
            int(alerts.detection_frame[index]),
            tuple(detections.xyxy[index].tolist()),
            f"score {detections.score[index]:.2f}",
        )
        for index in _select_worst_errors(indices, detections.score, alerts.detection_frame)
    ]
    return build_gallery(entries, partial(_load_frame, partition, class_name))


def _select_worst_errors(indices: IntArray, severity: FloatArray, frame_indices: IntArray) -> list[int]:
    remaining = indices[np.argsort(-severity[indices], kind="stable")]
    selected: list[int] = []
    while len(remaining) and len(selected) < MAX_CROP_COUNT:
        is_distant = (
            np.abs(frame_indices[remaining][:, None] - frame_indices[selected]) >= _MIN_FRAME_DISTANCE
        ).all(axis=1)
        selected.append(int(remaining[is_distant.argmax()]))  # the most severe, if none is distant
        remaining = remaining[remaining != selected[-1]]
    return sorted(selected, key=lambda index: -severity[index])


def _load_frame(partition: ScoredPartition, class_name: str, frame_index: int) -> GalleryFrame:
    """Read the image at `frame_index`, with overlays for the boxes of `class_name` only."""
    alerts, class_index = partition.alerts, partition.alerts.classes.index(class_name)
    detections = alerts.detections[
        (alerts.detection_frame == frame_index) & (alerts.detections.class_id == class_index)
    ]
    truth = alerts.truth[alerts.truth_frame == frame_index]
    truth = truth[np.isin(truth.class_id, (class_index, ANY_CLASS))]
    overlays = build_box_overlays(
        detections, truth, match_detections(detections, truth, partition.matching), alerts.classes
    )
    image = read_image(partition.inference.paths[frame_index])
    return GalleryFrame(image, overlays, str(partition.flights.dataset.images[frame_index]))
