"""The state of one flight, reduced from records in any order and from the crew's annotations.

Metrics come from the drone. Only annotations that it never logged are scored at the station, once it has
landed or is out of reach.
"""

import logging
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from skytally.ground.annotations import Alert, AlertTable, AnnotationDeliveryTracker, MarkState
from skytally.ground.database_rows import FlightRow, SpotCheckAnswer, SubmittedAnnotation
from skytally.ground.detected_marks import DetectedMarkTracker
from skytally.ground.flight_metrics import SummaryHistory, invalidate_verdict, recompute_summary
from skytally.ground.interim_metrics import decide_interim_verdict, estimate_interim_summary, withdraw_verdict
from skytally.ground.label_merge import find_same_objects
from skytally.ground.review_status import ReviewTable
from skytally.link.compact_summary import build_summary_message, build_verdict_details
from skytally.metrics.matcher import UNMATCHED
from skytally.schema.messages import SummaryMessage, VerdictDetails
from skytally.schema.records import (
    ESTIMATOR_VERSION,
    AnyRecord,
    EndRecord,
    Event,
    Find,
    FlightHeader,
    ImageRecord,
    Label,
    LabelBox,
    Review,
    SpotCheckRequest,
    TrackPoint,
)
from skytally.schema.summary import Health, Summary
from skytally.tracking.flight_contents import FlightContents
from skytally.tracking.missed_objects import build_station_finds

logger = logging.getLogger(__name__)

DRONE_FIND_TIMEOUT_S = 5.0
"""How long the station waits for a live drone's finds for a label, before it creates them itself."""


class OpenCheckCounts(NamedTuple):
    """The numbers of picks that wait for an answer."""

    search: int
    reference: int
    redo: int
    """Skipped or withdrawn ones. The other counts exclude them, because a lone user cannot answer them."""

    @property
    def unanswered(self) -> int:
        return self.search + self.reference


def hash_record(record: AnyRecord) -> int:
    """Return a hash of the content of `record`, valid within this process."""
    return hash(msgspec.json.encode(record))


class FlightState(FlightContents):
    """The records, alerts, annotations and summaries received for one flight."""

    def __init__(self, row: FlightRow, on_alert_change: Callable[[int], None]) -> None:
        super().__init__()
        self.row = row
        self.header: FlightHeader | None = None
        self.end: EndRecord | None = None
        self.track_points: list[TrackPoint] = []
        """In log order."""
        self.coverage_inputs: list[AnyRecord | SummaryMessage] = []
        """What the POD grid may need, in arrival order."""
        self.record_hashes: dict[int, int] = {}
        """The `hash_record` of each stored record, by sequence number."""
        self.alerts = AlertTable(self, on_alert_change, self._get_mark_state)
        self.answers: dict[int, dict[str, SpotCheckAnswer]] = {}
        """The answers to spot checks, by frame number and then client ID."""
        self.review_table = ReviewTable()
        self.delivery = AnnotationDeliveryTracker()
        self.summaries = SummaryHistory()
        self.events: list[Event] = []
        self.verdict_details: VerdictDetails | None = None
        """From the drone's latest status."""
        self.command_acks: dict[str, Future[str]] = {}
        """By ID, for each unacknowledged reference command: its rejection reason, or "" once it is logged."""
        self._find_records: list[Find] = []
        self._detected_marks = DetectedMarkTracker()
        self._is_live = False
        self._labels_awaiting_finds: list[Label] = []
        self._find_deadlines_s: dict[str, float] = {}
        """By the ID of each of those labels: until when the drone may send its finds."""
        self._cached_metrics: tuple[SummaryMessage, VerdictDetails] | None = None
        self._has_inconsistent_records = False

    def apply_record(self, record: AnyRecord) -> None:
        """Apply a `record` of the drone's log."""
        self.record_hashes[record.seq] = hash_record(record)
        self._update_contents(record)
        if not isinstance(record, FlightHeader | Find | Review | ImageRecord):
            self.coverage_inputs.append(record)
        match record:
            case FlightHeader():
                self.header = record
            case EndRecord():
                self.end = record
                self.delivery.is_log_sealed = True
            case Find():
                self._find_records.append(record)
            case TrackPoint():
                insort(self.track_points, record, key=lambda point: point.seq)
            case Event():
                self.events.append(record)
            case Label() | Review():
                self.delivery.log_records.append(record)

    def apply_submission(self, submission: SubmittedAnnotation) -> None:
        label = submission.annotation
        if isinstance(label, Label) and label.id not in self.delivery.submissions:
            self.coverage_inputs.append(label)
            if label.marks:
                self._labels_awaiting_finds.append(label)
        self.delivery.submissions[submission.annotation.id] = submission
        self._update_contents(submission.annotation)

    def apply_summary(self, message: SummaryMessage) -> bool:
        """Apply the summary `message`. Return False if it is a duplicate or out of order."""
        self._cached_metrics = None
        if is_new := self.summaries.add_message(message):
            self.coverage_inputs.append(message)
        return is_new

    def _update_contents(self, record: AnyRecord) -> None:
        """Apply `record`, from the log or from this station, to the contents and the alerts."""
        super().apply_record(record)
        self._detected_marks.add_record(record)
        self._cached_metrics = None
        match record:
            case Find():
                self.alerts.index_find(record)
            case Review():
                self.review_table.add_review(record)
                self.alerts.notify_review_received(record.find)
            case Label():
                self.alerts.update_mark_states(record.frame)
            case ImageRecord():
                self.alerts.notify_image_received(record.name)

    def list_unreviewed_alerts(self) -> list[Alert]:
        """Return the alerts that need an answer."""
        return [
            alert
            for alert in self.alerts.list_alerts()
            if self.review_table.resolve_status(alert).review is None and not alert.latest_find.reference
        ]

    def iter_open_spot_checks(self) -> Iterator[SpotCheckRequest]:
        """Yield the spot checks that have an image, and no answer that counts."""
        if self.header:
            for request in self.spot_checks.values():
                is_open = self._needs_answer(request.frame) and request.picture in self.images
                if is_open and self._has_valid_classes(request):
                    yield request

    def count_open_spot_checks(self) -> OpenCheckCounts:
        counts = Counter(
            "redo"
            if request.frame in self.labels
            else "search"
            if request.reference_pass is None
            else "reference"
            for request in self.iter_open_spot_checks()
        )
        return OpenCheckCounts(*(counts[name] for name in OpenCheckCounts._fields))

    def _needs_answer(self, frame: int) -> bool:
        """A withdrawn frame is redone only if `answers` shows which clients have seen its detections."""
        label = self.labels.get(frame)
        if label is None:
            return True
        return label.marks is None and not label.final and (frame in self.answers or not label.revision)

    def _get_mark_state(self, find: Find) -> MarkState:
        def contains_find(label: Label) -> bool:
            boxes = [LabelBox(find.xyxy, find.name)]
            return not self.header or find_same_objects(self.header, label.marks or (), boxes) != [UNMATCHED]

        if find.frame not in self.labels or contains_find(self.labels[find.frame]):
            return "marked"
        skipped = (
            entry.label for entry in self.answers.get(find.frame, {}).values() if entry.state == "skipped"
        )
        return "unsure" if any(map(contains_find, skipped)) else "withdrawn"

    def update_link_state(self, is_live: bool, now_s: float) -> bool:
        """Create the finds that the drone can no longer send in time. Return whether `is_live` has changed.

        An acknowledged label is no exception: the drone may lose power before it sends the finds. Also create
        the finds of detected marks that a rejection may hide, which the drone never sends.
        """
        for label in self._labels_awaiting_finds.copy():
            if not is_live or now_s >= self._find_deadlines_s.setdefault(
                label.id, now_s + DRONE_FIND_TIMEOUT_S
            ):
                self._labels_awaiting_finds.remove(label)
                self._find_deadlines_s.pop(label.id, None)
                self.create_false_negative_finds(label)
        if self.header:
            self._add_station_finds(
                self._detected_marks.pop_hidden_finds(self.header, self._get_valid_request)
            )
        was_live, self._is_live = self._is_live, is_live
        if was_live != is_live:
            self._cached_metrics = None
        return was_live != is_live

    def _get_valid_request(self, frame: int) -> SpotCheckRequest | None:
        request = self.spot_checks.get(frame)
        return request if request and self._has_valid_classes(request) else None

    def _has_valid_classes(self, request: SpotCheckRequest) -> bool:
        class_count = len(self.header.classes) if self.header else 0
        return all(0 <= candidate[0] < class_count for candidate in request.candidates)

    def create_false_negative_finds(self, label: Label) -> None:
        """Create a find for each false negative in `label`, as the drone would if it received the label."""
        if self.header and (request := self.spot_checks.get(label.frame)):
            self._add_station_finds(build_station_finds(self.header, request, label))

    def _add_station_finds(self, finds: list[Find]) -> None:
        for find in finds:
            if not self.alerts.has_mark(find):
                self._update_contents(find)

    def get_metrics_and_verdict(self) -> tuple[SummaryMessage | None, VerdictDetails | None]:
        """Return the latest metrics and their verdict."""
        if self._cached_metrics is None and self.end is None:
            self._cached_metrics = None if self._is_live else self._compute_interim_metrics()
        elif self._cached_metrics is None and self.end:
            summary = self._compute_final_summary(self.end)
            is_recording = bool(self.header and self.header.replayed)
            message = build_summary_message(
                self.row.drone, self.end.t_s, summary, Health(), is_recording=is_recording
            )
            self._cached_metrics = message, build_verdict_details(summary)
        return self._cached_metrics or (self.summaries.latest, self.verdict_details)

    def get_late_summary(self) -> SummaryMessage | None:
        """Return the metrics if they include labels that the drone's last summary lacks, or else None."""
        summary, _ = self.get_metrics_and_verdict()
        if self.end:
            return (
                summary if any(isinstance(entry, Label) for entry in self.delivery.list_pending()) else None
            )
        return None if summary is self.summaries.latest else summary

    def _compute_interim_metrics(self) -> tuple[SummaryMessage, VerdictDetails] | None:
        """Return estimates that include the labels which the drone's last summary lacks, if there are any."""
        last = self.summaries.latest
        if not (self.header and last and self.delivery.submissions):
            return None
        checks = [
            (request, marks)
            for frame, label in sorted(self.labels.items())
            if (request := self.spot_checks.get(frame)) and (marks := label.marks) is not None
            if request.reference_pass is None and self._has_valid_classes(request)
        ]
        has_pending_label = any(isinstance(entry, Label) for entry in self.delivery.list_pending())
        if not has_pending_label and len(checks) <= last.labelled_frames:
            return None
        details = self.verdict_details or VerdictDetails(
            verdict=last.verdict, reason="From the drone's last summary.", failures=last.failures
        )
        if checks and self._count_logged_checks(None) >= last.labelled_frames:
            last = estimate_interim_summary(self.header, last, checks)
            details = decide_interim_verdict(self.header, details, last)
        else:
            details = withdraw_verdict(details)
        return replace(last, verdict=details.verdict, failures=details.failures), details

    def _compute_final_summary(self, end: EndRecord) -> Summary:
        pending = self.delivery.list_pending()
        if self.header and pending and self.can_score_late_annotations():
            requests = list(filter(self._has_valid_classes, self.spot_checks.values()))
            annotations = [*self.delivery.list_logged(), *pending]
            try:
                return recompute_summary(self.header, end, requests, annotations, self._find_records)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                # One drone's inconsistent records must not break the page for all drones.
                logger.warning(
                    "Cannot score late annotations of flight %s", self.row.flight_id, exc_info=True
                )
                self._has_inconsistent_records = True
        unscored_frames = {annotation.frame for annotation in pending if isinstance(annotation, Label)}
        return invalidate_verdict(end.summary, len(unscored_frames)) if unscored_frames else end.summary

    def can_score_late_annotations(self) -> bool:
        """Return whether the station can add annotations to the final summary. If not, only an audit can.

        Another version's `end.ledger` may have a different meaning, and recomputing with fewer labels than
        the drone had would lose information.
        """
        end, has_current_estimator = (
            self.end,
            self.header is not None and self.header.estimator_version == ESTIMATOR_VERSION,
        )
        if not (end and end.ledger and has_current_estimator) or self._has_inconsistent_records:
            return False
        reference = end.summary.reference
        has_reference_labels = (
            bool(reference.reused_from)
            or self._count_logged_checks(reference.number) >= reference.labelled_frames
        )
        return has_reference_labels and self._count_logged_checks(None) >= end.summary.labelled_frames

    def _count_logged_checks(self, pass_number: int | None) -> int:
        """Count the received picks with a logged label, of a reference pass or (None) of the search."""
        labelled_frames = {
            annotation.frame
            for annotation in self.delivery.list_logged()
            if isinstance(annotation, Label) and annotation.marks is not None
        }
        picks = (self.spot_checks[frame] for frame in labelled_frames & self.spot_checks.keys())
        return sum(pick.reference_pass == pass_number for pick in picks)
