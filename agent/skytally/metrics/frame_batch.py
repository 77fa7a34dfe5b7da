"""The detections and ground truth of many fully labelled frames, as two tables.

Both tables are sorted by frame. Only nearby boxes are paired, one chunk at a time, so time and memory are
linear in the number of frames.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skytally.metrics.boxes import (
    ANY_CLASS,
    BoolArray,
    Detections,
    FloatArray,
    GroundTruth,
    IntArray,
    compute_area,
)

_PAIRS_PER_CHUNK = 1 << 17


@dataclass(frozen=True, kw_only=True)
class FrameBatch:
    """`detection_frame` and `truth_frame` give each row's frame index, from 0."""

    classes: list[str]
    frame_count: int
    detections: Detections
    detection_frame: IntArray
    truth: GroundTruth
    truth_frame: IntArray
    truth_area_px: FloatArray
    """Decides a label's size bucket. COCO files give the mask's area, where there is a mask."""
    truth_text: Sequence[str]

    @classmethod
    def from_frames(
        cls, classes: Sequence[str], frames: Sequence[tuple[Detections, GroundTruth]]
    ) -> "FrameBatch":
        detections, detection_frame = concatenate_detections([detected for detected, _ in frames])
        labels = [GroundTruth.from_label_boxes([], classes), *(truth for _, truth in frames)]
        truth = GroundTruth(
            *(np.concatenate([getattr(table, name) for table in labels]) for name in GroundTruth.__slots__)
        )
        return cls(
            classes=list(classes),
            frame_count=len(frames),
            detections=detections,
            detection_frame=detection_frame,
            truth=truth,
            truth_frame=_repeat_indices([len(truth) for _, truth in frames]),
            truth_area_px=compute_area(truth.xyxy),
            truth_text=[""] * len(truth),
        )

    def filter_by_threshold(self, thresholds: Sequence[float] | FloatArray) -> "FrameBatch":
        """Keep the detections whose score is at least their class's entry in `thresholds`."""
        return self.select_detections(
            self.detections.score >= np.asarray(thresholds)[self.detections.class_id]
        )

    def select_detections(self, mask: BoolArray) -> "FrameBatch":
        return replace(self, detections=self.detections[mask], detection_frame=self.detection_frame[mask])

    def select_labels(self, mask: BoolArray) -> "FrameBatch":
        return replace(
            self,
            truth=self.truth[mask],
            truth_frame=self.truth_frame[mask],
            truth_area_px=self.truth_area_px[mask],
            truth_text=[self.truth_text[row] for row in np.flatnonzero(mask).tolist()],
        )

    def select_frames(self, mask: BoolArray) -> "FrameBatch":
        """Keep the frames selected by `mask`, reindexed from 0."""
        subset = self.select_detections(mask[self.detection_frame]).select_labels(mask[self.truth_frame])
        new_index = np.cumsum(mask, dtype=np.int64) - 1
        return replace(
            subset,
            frame_count=int(mask.sum()),
            detection_frame=new_index[subset.detection_frame],
            truth_frame=new_index[subset.truth_frame],
        )

    def select_classes(self, names: Sequence[str]) -> "FrameBatch":
        """Keep the classes in `names`, indexed in that order, and the regions ignored for all classes."""
        excluded_id = ANY_CLASS - 1
        class_ids = {name: new_id for new_id, name in enumerate(names)}
        new_id = np.array([*(class_ids.get(name, excluded_id) for name in self.classes), ANY_CLASS], np.int64)
        detected, labelled = new_id[self.detections.class_id], new_id[self.truth.class_id]
        reindexed = replace(
            self,
            classes=list(names),
            detections=replace(self.detections, class_id=detected),
            truth=replace(self.truth, class_id=labelled),
        )
        return reindexed.select_detections(detected != excluded_id).select_labels(labelled != excluded_id)

    def count_objects(self) -> IntArray:
        """Return the number of ground-truth objects per class, excluding ignored ones."""
        return np.bincount(self.truth.class_id[~self.truth.ignore], minlength=len(self.classes))

    def iter_frame_slices(self) -> Iterator[tuple[slice, slice]]:
        """Yield each frame's slice of the detections and its slice of the ground truth."""
        boundaries = np.arange(self.frame_count + 1)
        detected = np.searchsorted(self.detection_frame, boundaries).tolist()
        labelled = np.searchsorted(self.truth_frame, boundaries).tolist()
        for frame in range(self.frame_count):
            yield slice(detected[frame], detected[frame + 1]), slice(labelled[frame], labelled[frame + 1])

    def iter_nearby_pairs(self, gap_px: float = 0.0) -> Iterator[tuple[IntArray, IntArray]]:
        """Yield chunks of (detection rows, label rows), of any class, in one frame and within `gap_px`."""
        label_counts = np.bincount(self.truth_frame, minlength=self.frame_count)
        first_label = (np.cumsum(label_counts) - label_counts)[self.detection_frame]
        pair_counts = label_counts[self.detection_frame]
        detected = np.ascontiguousarray(self.detections.xyxy.T)
        labelled = np.ascontiguousarray((self.truth.xyxy + np.array([-1, -1, 1, 1]) * gap_px).T)
        chunk_starts = np.flatnonzero(np.diff(np.cumsum(pair_counts) // _PAIRS_PER_CHUNK)) + 1
        for chunk in np.split(np.arange(len(pair_counts), dtype=np.int64), chunk_starts):
            count = pair_counts[chunk]
            rows = np.repeat(chunk, count)
            columns = np.arange(len(rows)) + np.repeat(first_label[chunk] - (np.cumsum(count) - count), count)
            for low, high in ((0, 2), (1, 3)):
                is_near = (detected[low][rows] <= labelled[high][columns]) & (
                    detected[high][rows] >= labelled[low][columns]
                )
                rows, columns = rows[is_near], columns[is_near]
            yield rows, columns


def concatenate_detections(frames: Sequence[Detections]) -> tuple[Detections, IntArray]:
    """Concatenate per-frame detections, and return them with each row's frame index."""
    tables = [Detections.from_candidates([]), *frames]
    columns = (np.concatenate([getattr(table, name) for table in tables]) for name in Detections.__slots__)
    return Detections(*columns), _repeat_indices([len(table) for table in frames])


def _repeat_indices(lengths: list[int]) -> IntArray:
    return np.repeat(np.arange(len(lengths), dtype=np.int64), np.array(lengths, np.int64))
