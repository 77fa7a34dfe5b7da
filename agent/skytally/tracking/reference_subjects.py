"""Tells the subjects of a reference pass from other objects in its frames. When in doubt, it is not one."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from skytally.metrics.boxes import BoolArray, Detections, GroundTruth, compute_iou
from skytally.schema.records import Find, Frame, LabelBox, SpotCheckRequest
from skytally.tracking.observations import LocalTangentPlane, Observations

SUBJECT_RADIUS_M = 15.0
"""Subjects stand within 10 m of the reference position. The rest allows for geolocation error."""
_MIN_SUBJECT_IOU = 0.25
"""Under the matching rule's usual 0.5, so that a loose box on a subject does not raise an alert."""


def classify_subjects(
    frame: Frame | SpotCheckRequest,
    detections: Detections,
    observations: Observations,
    plane: LocalTangentPlane,
    subjects: GroundTruth | None,
) -> tuple[BoolArray, BoolArray]:
    """Return which `detections` are known to be reference subjects, and which are known not to be.

    The evidence is the frame's `subject_position`, and its labelled `subjects` if there is a label. A subject
    must satisfy all of the evidence that there is.
    """
    has_evidence = np.full(len(detections), subjects is not None)
    is_other = np.full(len(detections), frame.reference_pass is None)
    if subjects is not None:
        overlaps = compute_iou(detections.xyxy[:, None], subjects.xyxy) >= _MIN_SUBJECT_IOU
        is_other |= ~(overlaps & (detections.class_id[:, None] == subjects.class_id)).any(axis=1)
    if frame.subject_position:
        distance_m = abs(observations.position_m - plane.project_point(frame.subject_position))
        has_evidence |= ~np.isnan(distance_m)
        is_other |= distance_m > SUBJECT_RADIUS_M
    return has_evidence & ~is_other, is_other


class UndecidedFinds:
    """The alerts of the latest pass, which a label may yet show to be its subjects.

    An alert that is also observed outside the pass is dropped: its track may have moved to another object.
    """

    def __init__(self) -> None:
        self._pass_number: int | None = None
        self._find_ids: set[int] = set()
        self._find_ids_by_pick: dict[int, list[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._find_ids)

    def add_frame(self, frame: Frame, find_ids: list[int], new_finds: Sequence[Find]) -> None:
        """Add `frame`. `find_ids` has the find of each of its detections, and includes `new_finds`."""
        if frame.reference_pass is None:
            self._find_ids.difference_update(find_ids)
            return
        if frame.reference_pass != self._pass_number:
            self._pass_number, self._find_ids, self._find_ids_by_pick = frame.reference_pass, set(), {}
        self._find_ids.update(find.find for find in new_finds if not find.reference)
        if frame.chance:
            self._find_ids_by_pick[frame.frame] = find_ids

    def pop_finds(self, frame: int, is_subject: BoolArray) -> list[int]:
        """Remove and return the finds of the detections in the pick `frame` that `is_subject` selects."""
        selected = self._find_ids.intersection(compress(self._find_ids_by_pick.get(frame, ()), is_subject))
        self._find_ids -= selected
        return sorted(selected)


def list_subject_boxes(boxes: Sequence[LabelBox], bystanders: Sequence[int] = ()) -> list[LabelBox]:
    """Return the `boxes` of a reference frame that are subjects: not regions, nor indices in `bystanders`."""
    return [box for index, box in enumerate(boxes) if not (box.ignore or index in bystanders)]
