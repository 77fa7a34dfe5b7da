"""Detects a mismatch between the detector's class ids or names and those of the labels."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import match_batch
from skytally.schema.calibration import Matching
from skytally.schema.records import Candidate, FlightHeader, LabelBox

_MIN_OVERLAPS = 5
_MAX_AGREEING_FRACTION = 0.05
"""With shifted ids, the detector's own misclassifications occasionally agree with the labels."""
_MIN_SYSTEMATIC_FRACTION = 0.7
_MIN_CONFUSED_FRACTION = 1 / 3
"""A shift affects most objects of a class. False positives on a search with nobody in view fall on a few."""
_UNDETECTED = ""
_MAX_FRAMES = 100
"""A mismatch is present from the start, so only the first frames with alerts and labels are checked."""


def count_class_overlaps(
    batch: FrameBatch, scored: Collection[str], matching: Matching
) -> Counter[tuple[str, str]]:
    """Count (labelled class, detected class) over class-agnostic matches where either is in `scored`.

    The labels without a detection are counted with `_UNDETECTED` as their detected class.
    """
    matches = match_batch(batch, matching, any_class=True)
    names = np.array(batch.classes, object)
    labelled = names[batch.truth.class_id[matches.label_index[matches.is_true_positive]]]
    pairs = Counter(zip(labelled, names[batch.detections.class_id[matches.is_true_positive]], strict=True))
    overlaps = Counter(
        {pair: count for pair, count in pairs.items() if pair[0] in scored or pair[1] in scored}
    )
    overlaps.update(
        (name, _UNDETECTED) for name in names[batch.truth.class_id[matches.mask_false_negatives(batch.truth)]]
    )
    return overlaps


def describe_class_mismatch(pairs: Counter[tuple[str, str]]) -> str | None:
    """Describe the mismatch if `pairs` consistently has different classes; otherwise return None."""
    overlaps = Counter({pair: count for pair, count in pairs.items() if pair[1] != _UNDETECTED})
    total = overlaps.total()
    agreeing_count = sum(count for (labelled, detected), count in overlaps.items() if labelled == detected)
    modal_counts = {labelled: count for (labelled, _), count in reversed(overlaps.most_common())}
    if total < _MIN_OVERLAPS or agreeing_count > _MAX_AGREEING_FRACTION * total:
        return None
    if sum(modal_counts.values()) < _MIN_SYSTEMATIC_FRACTION * total:
        return None
    (labelled, detected), confused_count = overlaps.most_common(1)[0]
    if confused_count < _MIN_CONFUSED_FRACTION * (confused_count + pairs[labelled, _UNDETECTED]):
        return None
    return (
        f"{total} detections overlap a label, but {agreeing_count or 'none'} agree on its class: "
        f"what is labelled {labelled!r} is detected as {detected!r}. "
        "The class ids are probably shifted, or the names differ; correct the ids, or give --names or --map"
    )


class ClassMismatchDetector:
    """Checks a flight in progress for a class mismatch. Matching is deferred until a result is requested."""

    def __init__(self, flight: FlightHeader) -> None:
        self._flight = flight
        self._remaining_frames = _MAX_FRAMES
        self._pending: list[tuple[list[Candidate], Sequence[LabelBox]]] = []
        self._overlaps: Counter[tuple[str, str]] = Counter()

    def add_frame(self, candidates: Sequence[Candidate], label_boxes: Sequence[LabelBox]) -> None:
        """Queue a labelled frame if it has both alerts and labels, up to `_MAX_FRAMES` frames."""
        thresholds = self._flight.thresholds
        if (
            self._remaining_frames
            and label_boxes
            and (alerts := [box for box in candidates if box[1] >= thresholds[box[0]]])
        ):
            self._remaining_frames -= 1
            self._pending.append((alerts, label_boxes))

    def describe_mismatch(self) -> str | None:
        """Match the queued frames and describe the class mismatch, or return None if there is none."""
        if self._pending:
            flight, pending, self._pending = self._flight, self._pending, []
            label_names = (box.name for _, label_boxes in pending for box in label_boxes if box.name)
            classes = list(dict.fromkeys([*flight.classes, *label_names]))
            frames = [
                (Detections.from_candidates(a), GroundTruth.from_label_boxes(m, classes)) for a, m in pending
            ]
            self._overlaps += count_class_overlaps(
                FrameBatch.from_frames(classes, frames), flight.classes, flight.matching
            )
        return describe_class_mismatch(self._overlaps)
