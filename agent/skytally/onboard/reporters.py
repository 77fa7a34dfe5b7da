"""Reports a flight's finds and status: as records for the log and the crew, and as text for the pilot."""

import itertools
import logging
from collections import Counter

import cv2
import numpy as np

from skytally.camera.images import CROP_SIZE_PX, compute_crop_region, encode_jpeg
from skytally.camera.source import CapturedFrame
from skytally.common.pixels import Pixels
from skytally.geo.elevation import ElevationModel
from skytally.onboard.flight_log import RecordDispatcher
from skytally.schema.records import (
    LEG_SPAN,
    Box,
    Find,
    Frame,
    Label,
    LabelBox,
    Review,
    SpotCheckRequest,
    SummaryRecord,
)
from skytally.schema.summary import Failure, Health, Summary, Verdict
from skytally.telemetry.client import AutopilotClient
from skytally.tracking.find_tracker import FindTracker
from skytally.tracking.flight_contents import FlightContents
from skytally.tracking.missed_objects import add_false_negative_finds
from skytally.tracking.reference_subjects import list_subject_boxes

logger = logging.getLogger(__name__)

CROP_JPEG_QUALITY = 80
_BOX_MARGIN_PX = 6
_BOX_COLOR_BGR = (0, 210, 255)


def encode_find_crop(image: Pixels, xyxy: Box) -> bytes:
    """Return a square JPEG crop of `image` around the pixel box `xyxy`, with a rectangle drawn outside it."""
    left, top, right, bottom = compute_crop_region(image, xyxy, square=True)
    crop = cv2.resize(image[top:bottom, left:right], (CROP_SIZE_PX, CROP_SIZE_PX))
    if crop.ndim == 2:
        crop = cv2.cvtColor(crop, cv2.COLOR_GRAY2BGR)
    x1, y1, x2, y2 = xyxy
    scale = CROP_SIZE_PX / (right - left)
    top_left = (int((x1 - left) * scale) - _BOX_MARGIN_PX, int((y1 - top) * scale) - _BOX_MARGIN_PX)
    bottom_right = (int((x2 - left) * scale) + _BOX_MARGIN_PX, int((y2 - top) * scale) + _BOX_MARGIN_PX)
    cv2.rectangle(crop, top_left, bottom_right, _BOX_COLOR_BGR, 1)
    return encode_jpeg(np.asarray(crop, np.uint8), CROP_JPEG_QUALITY)


class FindReporter:
    """Records each new or updated find with its crop, and sends each new alert to the pilot."""

    def __init__(
        self, dispatcher: RecordDispatcher, autopilot: AutopilotClient | None, terrain: ElevationModel | None
    ) -> None:
        first_id = dispatcher.log.leg * LEG_SPAN + 1
        self._dispatcher = dispatcher
        self._autopilot = autopilot
        self._tracker = FindTracker(dispatcher.log.flight, first_id, terrain)
        self.recording_finds = FlightContents()
        """The finds of a recording, for the terminal. A live flight retains none."""
        self._find_count_by_leg: Counter[int] = Counter()
        self._duplicate_find_ids: set[int] = set()
        """The finds of `restore_tracks`, whose objects a previous leg reported under another ID."""
        self._crop_numbers = itertools.count(first_id)  # a find can get several crops from one frame

    def report_detections(
        self, frame: Frame, capture: CapturedFrame, truth: list[LabelBox] | None = None
    ) -> None:
        """Update the tracker with `frame`, and report the finds that it creates or updates.

        If the frame is in a reference pass, its ground `truth` identifies the subjects.
        """
        subjects = None if truth is None or frame.reference_pass is None else list_subject_boxes(truth)
        for find in self._tracker.process_frame(frame, capture.pixels, subjects, capture.motion):
            self._report_find(find, capture.pixels if find.frame == frame.frame else None)

    def report_reference_subjects(self, pick: SpotCheckRequest, label: Label) -> None:
        """Mark the alerts that `label` shows to be subjects of the reference pass of `pick`."""
        for find in self._tracker.mark_subjects(
            pick, list_subject_boxes(label.marks or (), label.bystanders)
        ):
            self._report_find(find, None)

    def report_false_negatives(
        self, spot_check: SpotCheckRequest, label: Label, image: Pixels | None
    ) -> None:
        """Report the objects in `label` that the detector missed as finds, with crops if `image` is set."""
        for find in add_false_negative_finds(self._tracker, self._dispatcher.log.flight, spot_check, label):
            self._report_find(find, image)

    def restore_find(self, find: Find) -> None:
        """Register a `find` of a previous leg without reporting it again."""
        self._tracker.restore_find(find)
        self._register_find_id(find.find)
        if find.origin:
            self.recording_finds.apply_record(find)

    def restore_tracks(self, frame: Frame, capture: CapturedFrame) -> None:
        """Track the detections of a previous leg's `frame`, so that their objects raise no second alert."""
        for find in self._tracker.process_frame(frame, capture.pixels, motion=capture.motion):
            if find.find // LEG_SPAN == self._dispatcher.log.leg:
                self._duplicate_find_ids.add(find.find)

    def apply_review(self, review: Review) -> None:
        self._tracker.apply_review(review)

    def is_valid_find_id(self, find_id: int) -> bool:
        """Return whether `find_id` can belong to this flight.

        Every ID of a previous leg is valid: its find may have been transmitted but never written to disk.
        """
        leg, number = divmod(find_id, LEG_SPAN)
        return leg < self._dispatcher.log.leg or 1 <= number <= self._find_count_by_leg[leg]

    def _report_find(self, find: Find, image: Pixels | None) -> None:
        if find.find in self._duplicate_find_ids and find.score is not None:
            return
        if image is not None:
            find.picture = f"find-{find.find}-{next(self._crop_numbers)}.jpg"
        self._dispatcher.dispatch_record(find)
        if find.origin:
            self.recording_finds.apply_record(find)
        if image is not None and find.picture:
            self._dispatcher.dispatch_image(find.picture, encode_find_crop(image, find.xyxy))
        if self._register_find_id(find.find) and self._autopilot and not find.reference:
            position = f" {find.place.lat_deg:.5f},{find.place.lon_deg:.5f}" if find.place else ""
            # The class name is last because a STATUSTEXT is truncated to 50 bytes.
            self._autopilot.send_status_text(f"FIND{position} {find.name}")

    def _register_find_id(self, find_id: int) -> bool:
        """Count `find_id`. Return True if it is new, and False if it updates an earlier find."""
        leg, number = divmod(find_id, LEG_SPAN)
        is_new = number > self._find_count_by_leg[leg]
        if is_new:
            self._find_count_by_leg[leg] = number
        return is_new


class FlightStatusReporter:
    """Records the periodic summary and each change of health or verdict, and updates the pilot's status."""

    def __init__(self, dispatcher: RecordDispatcher, autopilot: AutopilotClient | None) -> None:
        self._dispatcher = dispatcher
        self._autopilot = autopilot
        self._health = Health()
        self._verdict_state: tuple[Verdict, list[Failure]] = ("unknown", [])
        self._pilot_status = format_pilot_status(self._health, *self._verdict_state)

    def report_status(self, health: Health) -> Summary:
        """Record `health` and the current summary, and return the summary."""
        self._record_health_changes(health)
        summary = self._dispatcher.evaluator.compute_summary()
        self._dispatcher.dispatch_record(SummaryRecord(summary=summary, health=health))
        if (summary.verdict, summary.failures) != self._verdict_state:
            self._verdict_state = (summary.verdict, summary.failures)
            self._dispatcher.dispatch_event("verdict", f"{summary.verdict}: {summary.reason}")
            logger.info("Verdict changed to %s: %s", summary.verdict, summary.reason)
        if (status := format_pilot_status(health, *self._verdict_state)) != self._pilot_status:
            self._pilot_status = status
            if self._autopilot:
                is_alert = bool(summary.failures) or _is_search_stopped(health)
                self._autopilot.send_status_text(status, status=True, is_alert=is_alert)
        return summary

    def _record_health_changes(self, health: Health) -> None:
        previous, self._health = self._health, health
        if health.autopilot != previous.autopilot:
            self._dispatcher.dispatch_event("autopilot", health.autopilot)
        if health.disk != previous.disk:
            self._dispatcher.dispatch_event("disk", health.disk)
        for fault in health.faults:
            if fault not in previous.faults:
                self._dispatcher.dispatch_event("fault", fault)


def _is_search_stopped(health: Health) -> bool:
    return health.camera == "blind" or health.detector == "stopped"


def format_pilot_status(health: Health, verdict: Verdict, failures: list[Failure]) -> str:
    """Return one STATUSTEXT of at most 50 bytes for both `health` and `verdict`.

    A single message ensures that a passing verdict never replaces a health warning.
    """
    if _is_search_stopped(health):
        return "Skytally: NOT SEARCHING"
    if len(failures) > 1:
        return "Skytally: DEGRADED, misses people + false alerts"
    if failures == ["missed_objects"]:
        return "Skytally: DEGRADED, misses people, search again"
    if failures == ["false_alerts"]:
        return "Skytally: DEGRADED, too many false alerts"
    return f"Skytally: searching, detector {verdict.upper()}"
