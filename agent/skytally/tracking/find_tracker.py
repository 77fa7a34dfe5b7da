"""Deduplicates detections into finds: one alert per object instead of one per frame.

- Every detection at or above its threshold continues a find or creates one, in the same frame.
- A find matches at most one box per frame, so two objects that ever share a frame are two finds.
- A reference subject's find is not an alert, so it never absorbs a detection that may be another object.
- Memory is bounded, and the cost per frame does not grow during a flight.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from skytally.common.pixels import Pixels
from skytally.geo.elevation import ElevationModel
from skytally.metrics.boxes import BoolArray, Detections, GroundTruth, IntArray, compute_iou
from skytally.schema.records import Find, FlightHeader, Frame, LabelBox, Review, SpotCheckRequest
from skytally.tracking.association import UNASSIGNED, GeoIndex
from skytally.tracking.camera_motion import CameraMotion, create_thumbnail
from skytally.tracking.find_table import FindTable
from skytally.tracking.image_tracker import ImageTracker
from skytally.tracking.observations import MANUAL_LABEL_SCORE, LocalTangentPlane, Observations
from skytally.tracking.reference_subjects import UndecidedFinds, classify_subjects

MAX_TRACKED_FINDS = 5000
"""Beyond this, the least recently observed find is evicted, and its object would raise a new alert."""

_DUPLICATE_LABEL_IOU = 0.5


class FindTracker:
    """Associates detections with finds, first by image tracking and then by ground position.

    New finds get consecutive IDs from `first_find_id`. Without `terrain`, error radii allow for slopes.
    """

    def __init__(
        self, header: FlightHeader, first_find_id: int, terrain: ElevationModel | None = None
    ) -> None:
        self._header = header
        self._terrain = terrain
        self._is_sparse = "looks" in header.settings
        self._thresholds = np.array(header.thresholds)
        self._min_threshold = min(header.thresholds, default=0.0)
        self._find_ids = count(first_find_id)
        self._plane = LocalTangentPlane()
        self._table = FindTable(MAX_TRACKED_FINDS)
        self._image_tracker = ImageTracker(MAX_TRACKED_FINDS)
        self._geo_index = GeoIndex(MAX_TRACKED_FINDS)
        self._manual_finds: deque[Find] = deque(maxlen=MAX_TRACKED_FINDS)
        self._reference_slots: set[int] = set()
        self._undecided_finds = UndecidedFinds()

    def process_frame(
        self,
        frame: Frame,
        image: Pixels,
        subjects: Sequence[LabelBox] | None = None,
        motion: CameraMotion | None = None,
    ) -> list[Find]:
        """Return the new finds of `frame`, followed by revisions of existing finds.

        The caller must crop `image` for each find whose `frame` field is this frame's number. `subjects`
        are the boxes of the reference subjects in `frame`, if they are already known. `motion` is the
        camera's since the previous call, if it was measured across skipped frames.
        """
        detections = self._filter_candidates(frame)
        if not (detections or self._is_sparse or self._image_tracker.needs_motion_update(frame.at_s)):
            return []
        observations = self._geolocate_detections(detections, frame)
        thumbnail = create_thumbnail(frame.at_s, image, observations.view)
        slots = self._image_tracker.match_observations(observations, thumbnail, motion)
        if not detections:
            return []
        is_subject = self._separate_subjects(frame, detections, observations, subjects, slots)
        (untracked_rows,) = (slots == UNASSIGNED).nonzero()
        if len(untracked_rows):
            excluded_slots = np.concatenate(
                [slots[slots != UNASSIGNED], self._image_tracker.get_registered_slots()]
            )
            slots[untracked_rows] = self._geo_index.match_observations(
                observations, untracked_rows, excluded_slots
            )

        (matched_rows,) = (slots != UNASSIGNED).nonzero()
        revised_finds = self._table.record_observations(
            slots[matched_rows], observations, matched_rows, frame.at_s
        )
        new_finds = []
        for row in untracked_rows[slots[untracked_rows] == UNASSIGNED].tolist():
            find = observations.build_find(row, next(self._find_ids), observation_count=1)
            find.reference = is_subject is not None and is_subject.item(row)
            slots[row] = self._store_find(find, observations.crop_quality.item(row), frame.at_s)
            new_finds.append(find)
        self._image_tracker.update_tracks(slots, observations, frame.at_s)
        self._geo_index.update_positions(
            slots,
            observations.class_id,
            observations.position_m,
            observations.error_radius_m,
            observations.nadir_m,
        )
        if frame.reference_pass is not None or self._undecided_finds:
            find_ids = [self._table.find_by_slot[slot].find for slot in slots.tolist()]
            self._undecided_finds.add_frame(frame, find_ids, new_finds)
        return new_finds + revised_finds

    def mark_subjects(self, pick: SpotCheckRequest, subjects: Sequence[LabelBox]) -> list[Find]:
        """Return a revision of each alert that was raised for one of the labelled `subjects` of `pick`."""
        is_subject = self.mask_subjects(pick, self._filter_candidates(pick), subjects)
        revised_finds = []
        for find_id in self._undecided_finds.pop_finds(pick.frame, is_subject):
            if (slot := self._table.slot_by_find_id.get(find_id)) is not None:
                find = replace(self._table.find_by_slot[slot], reference=True, seq=0, t_s=0.0, utc_s=0.0)
                self._table.find_by_slot[slot] = find
                self._set_reference(slot, True)
                revised_finds.append(find)
        return revised_finds

    def mask_subjects(
        self, pick: SpotCheckRequest, detections: Detections, subjects: Sequence[LabelBox]
    ) -> BoolArray:
        """Return which `detections` in `pick` are among its labelled `subjects` and at their position."""
        observations = self._geolocate_detections(detections, pick)
        truth = GroundTruth.from_label_boxes(subjects, self._header.classes)
        return classify_subjects(pick, detections, observations, self._plane, truth)[0]

    def add_missed_object(self, request: SpotCheckRequest, box: LabelBox) -> Find | None:
        """Return a find for `box`, a false negative that the crew labelled in the frame of `request`.

        If an existing find lies there and matches nothing else in that frame, it is revised with the
        crew's crop. Return None if the same box was added before.
        """
        table = self._table
        frame_finds = [find for find in self._manual_finds if find.frame == request.frame]
        if any(is_duplicate_label(find, box) for find in frame_finds):
            return None
        labelled_slots = np.array(
            [table.slot_by_find_id[find.find] for find in frame_finds if find.find in table.slot_by_find_id],
            np.int64,
        )
        detected = self._geolocate_detections(self._filter_candidates(request), request)
        excluded_slots = np.concatenate([labelled_slots, self._match_by_position(detected, labelled_slots)])
        candidate = (self._header.classes.index(box.name), MANUAL_LABEL_SCORE, *box.xyxy)
        observations = self._geolocate_detections(Detections.from_candidates([candidate]), request)
        if slots := self._match_by_position(observations, excluded_slots).tolist():
            observation_count = table.observation_counts.item(slots[0]) + 1
            find = observations.build_find(0, table.find_by_slot[slots[0]].find, observation_count)
        else:
            find = observations.build_find(0, next(self._find_ids), observation_count=1)
        self.restore_find(find)
        return find

    def apply_review(self, review: Review) -> None:
        """Exclude the reviewed find from matching by position for as long as it is rejected."""
        if (slot := self._table.slot_by_find_id.get(review.find)) is not None:
            self._geo_index.is_rejected[slot] = review.answer == "rejected" or slot in self._reference_slots

    def restore_find(self, find: Find) -> None:
        """Load a logged `find` after a restart, so that its object does not raise another alert."""
        if find.score is None:
            self._manual_finds.append(find)
        slot = self._store_find(find, MANUAL_LABEL_SCORE if find.score is None else find.score, -np.inf)
        class_id = self._header.classes.index(find.name)
        position_m, error_radius_m = self._plane.project_position(find.place)
        self._geo_index.update_positions(
            np.array([slot], np.int64),
            np.array([class_id], np.int64),
            np.array([position_m], np.complex128),
            np.array([error_radius_m], np.float64),
        )

    def _separate_subjects(
        self,
        frame: Frame,
        detections: Detections,
        observations: Observations,
        subjects: Sequence[LabelBox] | None,
        slots: IntArray,
    ) -> BoolArray | None:
        """Return the mask of the reference subjects, and unassign other objects from reference `slots`."""
        if frame.reference_pass is None and self._reference_slots.isdisjoint(slots.tolist()):
            return None
        truth = None if subjects is None else GroundTruth.from_label_boxes(subjects, self._header.classes)
        is_subject, is_other = classify_subjects(frame, detections, observations, self._plane, truth)
        for row in np.flatnonzero(is_other).tolist():
            if slots.item(row) in self._reference_slots:
                self._image_tracker.clear_slot(slots.item(row))
                slots[row] = UNASSIGNED
        return is_subject

    def _set_reference(self, slot: int, is_reference: bool) -> None:
        if is_reference:
            self._reference_slots.add(slot)
            self._geo_index.is_rejected[slot] = True
        else:
            self._reference_slots.discard(slot)

    def _filter_candidates(self, frame: Frame | SpotCheckRequest) -> Detections:
        """Return the candidates at or above their class threshold.

        Candidates are sorted by descending score and most are below every threshold, so those are not read.
        """
        end = bisect_right(frame.candidates, -self._min_threshold, key=lambda candidate: -candidate[1])
        return Detections.from_candidates(frame.candidates[:end]).filter_by_threshold(self._thresholds)

    def _geolocate_detections(self, detections: Detections, frame: Frame | SpotCheckRequest) -> Observations:
        return Observations(detections, frame, self._header, self._plane, self._terrain)

    def _match_by_position(self, observations: Observations, excluded_slots: IntArray) -> IntArray:
        """Return the slots that match one of `observations` by ground position."""
        slots = self._geo_index.match_observations(observations, np.arange(len(observations)), excluded_slots)
        matched_slots: IntArray = slots[slots != UNASSIGNED]
        return matched_slots

    def _store_find(self, find: Find, crop_quality: float, time_s: float) -> int:
        """Insert or replace `find` in the table and return its slot."""
        slot = self._table.slot_by_find_id.get(find.find)
        if slot is None:
            slot = self._table.allocate_slot()
            self._image_tracker.clear_slot(slot)
            self._geo_index.clear_slot(slot)
        self._table.store_find(slot, find, crop_quality, self._plane.project_position(find.place), time_s)
        self._set_reference(slot, find.reference)
        return slot


def is_duplicate_label(find: Find, box: LabelBox) -> bool:
    """Return whether `box` repeats the mark that created `find`, in the same frame."""
    return find.name == box.name and bool(
        compute_iou(np.array(find.xyxy), np.array(box.xyxy)) >= _DUPLICATE_LABEL_IOU
    )
