"""One flight's alerts and annotations (labels and reviews), independent of the order in which records arrive.

An object that the crew labelled and the detector missed must appear on the map even if the drone never
receives the label. The station then creates that find itself. If the drone later reports a find for the same
box, both are merged into one alert.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

from skytally.ground.database_rows import SubmittedAnnotation
from skytally.schema.records import Find, FrameOrigin, Label, LabelBox, Review
from skytally.tracking.find_tracker import is_duplicate_label
from skytally.tracking.flight_contents import FindHistory, FlightContents
from skytally.tracking.missed_objects import MIN_STATION_FIND_ID, compute_station_find_id

MarkState = Literal["marked", "unsure", "withdrawn"]
"""Whether a mark is in its frame's label, or else why not."""


@dataclass
class Alert:
    """All find records of one object."""

    number: int
    """Constant, whereas `latest_find.find` may change from the station's number to the drone's."""
    histories: dict[int, FindHistory]
    """By find number. A merged alert has two: the station's and the drone's."""
    by_crew: bool = False
    find_numbers: set[int] = field(default_factory=set)
    """Every number that refers to this alert, including a station's number from before a restart."""
    mark_state: MarkState | None = None
    """That of the strongest of `marks`."""
    marks: list[Find] = field(default_factory=list)
    """The find records that the crew's marks created."""

    @property
    def is_marked(self) -> bool:
        """Whether someone has marked the object, and has not withdrawn the mark."""
        return self.mark_state in ("marked", "unsure")

    @property
    def latest_find(self) -> Find:
        """The latest record in log order. One of the drone supersedes the station's, whose `seq` is 0."""
        return max((history.latest for history in self.histories.values()), key=lambda find: find.seq)

    @property
    def first_utc_s(self) -> float:
        """The time of the first detection."""
        return min(history.first.utc_s for history in self.histories.values())

    @property
    def first_origin(self) -> FrameOrigin | None:
        """The origin of the first detection, in a recording."""
        return min((history.first for history in self.histories.values()), key=lambda find: find.frame).origin

    def list_crop_names(self) -> list[str]:
        """Return the image names of the crops, latest first."""
        crops = (crop for history in self.histories.values() for crop in history.crop_names.items())
        return [name for _, name in sorted(crops, reverse=True)]


class AlertTable:
    """Groups the finds of `contents` into alerts. Calls `on_change` with the number of each changed alert."""

    def __init__(
        self,
        contents: FlightContents,
        on_change: Callable[[int], None],
        get_mark_state: Callable[[Find], MarkState],
    ) -> None:
        self._finds = contents.finds
        self._on_change = on_change
        self._get_mark_state = get_mark_state
        self._marks_by_frame: dict[int, list[Find]] = {}
        self._alerts: dict[int, Alert] = {}
        """A merged alert has two keys: the station's find number and the drone's."""
        self._alerts_by_crop: dict[str, Alert] = {}

    def __getitem__(self, number: int) -> Alert:
        return self._alerts[number]

    def __contains__(self, number: int) -> bool:
        return number in self._alerts

    def index_find(self, find: Find) -> None:
        """Assign `find`, which is already applied to the flight's contents, to its alert."""
        station_alert = self._alerts.get(compute_station_find_id(find)) if find.score is None else None
        alert = self._alerts.get(find.find) or station_alert or Alert(find.find, {})
        self._alerts[find.find] = alert
        alert.find_numbers.add(find.find)
        if find.score is None:
            alert.by_crew = True
            alert.marks.append(find)
            self._marks_by_frame.setdefault(find.frame, []).append(find)
            self._update_mark_state(alert)
            if self._alerts.setdefault(station_find_id := compute_station_find_id(find), alert) is alert:
                alert.find_numbers.add(station_find_id)
        alert.histories[find.find] = self._finds[find.find]
        if find.picture:
            self._alerts_by_crop[find.picture] = alert
        self._on_change(alert.number)

    def has_mark(self, find: Find) -> bool:
        """Return whether the mark that created `find` already has an alert, by the drone's own rule."""
        box = LabelBox(find.xyxy, find.name)
        return any(is_duplicate_label(mark, box) for mark in self._marks_by_frame.get(find.frame, ()))

    def update_mark_states(self, frame: int) -> None:
        """Update the alerts of the marks in `frame`, whose label or answers have changed."""
        for mark in self._marks_by_frame.get(frame, ()):
            self._update_mark_state(alert := self._alerts[mark.find])
            self._on_change(alert.number)

    def _update_mark_state(self, alert: Alert) -> None:
        alert.mark_state = min(map(self._get_mark_state, alert.marks), key=get_args(MarkState).index)

    def notify_image_received(self, image_name: str) -> None:
        if alert := self._alerts_by_crop.get(image_name):
            self._on_change(alert.number)

    def notify_review_received(self, find_number: int) -> None:
        if alert := self._alerts.get(find_number):
            self._on_change(alert.number)

    def list_alerts(self) -> list[Alert]:
        return [alert for number, alert in self._alerts.items() if number == alert.number]


class AnnotationDeliveryTracker:
    """Tracks which of the annotations submitted at this station are in the drone's log."""

    def __init__(self) -> None:
        self.submissions: dict[str, SubmittedAnnotation] = {}
        """By annotation ID."""
        self.log_records: list[Label | Review] = []
        """Annotations received as records of the drone's log, from any author."""
        self.is_log_sealed = False

    def list_submitted(self) -> list[Label | Review]:
        return [submission.annotation for submission in self.submissions.values()]

    def list_unlogged(self) -> list[Label | Review]:
        """Return the submissions that the drone has neither acknowledged nor sealed into its log.

        Reviews of finds that only the station knows are excluded, because they are never sent.
        """
        unacknowledged = [entry.annotation for entry in self.submissions.values() if not entry.is_logged]
        if not unacknowledged:
            return []
        sealed_ids = {record.id for record in self.log_records} if self.is_log_sealed else set()
        return [
            annotation
            for annotation in unacknowledged
            if annotation.id not in sealed_ids
            and (isinstance(annotation, Label) or annotation.find < MIN_STATION_FIND_ID)
        ]

    def list_pending(self) -> list[Label | Review]:
        """Return the unlogged submissions that the drone has not rejected.

        A drone rejects, for example, a label for a frame that was lost in a power failure.
        """
        return [entry for entry in self.list_unlogged() if not self.submissions[entry.id].rejection_reason]

    def list_logged(self) -> list[Label | Review]:
        """Return the drone's annotation records in log order, then those acknowledged but not yet relayed."""
        relayed_ids = {record.id for record in self.log_records}
        acknowledged = (
            submission.annotation
            for submission in self.submissions.values()
            if submission.is_logged and submission.annotation.id not in relayed_ids
        )
        return [*sorted(self.log_records, key=lambda record: record.seq), *acknowledged]
