"""Station finds for marks that match a detection whose alert may have been rejected.

Such a mark normally raises no alert, because its detection has raised one. No record links a detection to its
find, so any rejected find of the same class that is not known to be elsewhere gives the mark its own alert.
An undo does not remove that alert. It is withheld while a confirmed find is at the same position, since
searchers go there anyway. A restart reproduces every alert that was answered or is still needed.
"""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from skytally.geo.coordinates import compute_offset_m
from skytally.schema.records import AnyRecord, Find, FlightHeader, Label, Review, SpotCheckRequest
from skytally.schema.revisions import RevisionMap
from skytally.tracking.missed_objects import build_station_finds

POSITION_MARGIN_M = 20.0
"""Added to the error radii, which are 90% bounds. It also covers movement between two records of a find."""
MAX_DUPLICATE_DISTANCE_M, MAX_DUPLICATE_RADIUS_M = 5.0, 25.0
"""A mark repeats a confirmed find within this distance, if both have at most this error radius."""


class DetectedMarkTracker:
    """Compares one flight's detected marks with its rejected finds. Records may arrive in any order."""

    def __init__(self) -> None:
        self._pending_labels: list[Label] = []
        self._mark_finds: dict[int, Find] = {}
        """By station find ID: the finds of the detected marks that have no alert of their own."""
        self._find_records: defaultdict[int, list[Find]] = defaultdict(list)
        """The drone's records, by find number. The station's finds, whose `seq` is 0, are excluded."""
        self._alerted_marks: dict[int, Find] = {}
        self._decisions = RevisionMap[str]()
        self._rejected_numbers: set[int] = set()
        self._is_dirty = False

    def add_record(self, record: AnyRecord) -> None:
        """Add `record`, from the drone's log or from this station."""
        match record:
            case Label() if record.marks:
                self._pending_labels.append(record)
            case Review():
                if record.answer == "rejected":
                    self._rejected_numbers.add(record.find)
                self._decisions.add_revision(record.find, record, record.answer)
                self._is_dirty = True
            case Find() if record.seq:
                self._find_records[record.find].append(record)
                self._is_dirty |= record.find in self._decisions

    def pop_hidden_finds(
        self, header: FlightHeader, get_request: Callable[[int], SpotCheckRequest | None]
    ) -> list[Find]:
        """Return, once, the find of each mark that a rejection may hide. `get_request` takes a frame."""
        if not self._rejected_numbers:
            return []
        labels = self._pending_labels
        self._pending_labels = []
        for label in sorted(labels, key=lambda label: label.revision):
            if request := get_request(label.frame):
                self._mark_finds |= _build_detected_finds(header, request, label)
                self._is_dirty = True
            else:
                self._pending_labels.append(label)
        if not self._is_dirty:
            return []
        self._is_dirty = False
        rejected = [find for number in self._rejected_numbers for find in self._find_records[number]]
        confirmed = self._list_confirmed_finds()
        hidden = {
            number: self._mark_finds.pop(number)
            for number, mark in list(self._mark_finds.items())
            if (number in self._decisions or not any(_is_duplicate(mark, find) for find in confirmed))
            and any(_may_be_same_object(mark, find) for find in rejected)
        }
        self._alerted_marks |= hidden
        return list(hidden.values())

    def _list_confirmed_finds(self) -> list[Find]:
        """Return the latest record of each confirmed find of the drone, and each confirmed mark."""
        latest = {
            number: max(records, key=lambda record: record.seq)
            for number, records in self._find_records.items()
            if records
        }
        return [
            find
            for number, find in (latest | self._alerted_marks).items()
            if self._decisions.get(number) == "confirmed"
        ]


def _build_detected_finds(header: FlightHeader, request: SpotCheckRequest, label: Label) -> dict[int, Find]:
    """Return, by ID, the finds that `label` would add if `request` had no detections."""
    false_negative_ids = {find.find for find in build_station_finds(header, request, label)}
    finds = build_station_finds(header, replace(request, candidates=[]), label)
    return {find.find: find for find in finds if find.find not in false_negative_ids}


def _is_duplicate(mark: Find, find: Find) -> bool:
    """Return whether `mark` and `find` have one class and, with small radii, nearly one position."""
    first, second = mark.place, find.place
    if mark.name != find.name or not (first and second and first.radius_m and second.radius_m):
        return False
    offset_m = compute_offset_m((first.lat_deg, first.lon_deg), (second.lat_deg, second.lon_deg))
    return (
        max(first.radius_m, second.radius_m) <= MAX_DUPLICATE_RADIUS_M
        and abs(offset_m) <= MAX_DUPLICATE_DISTANCE_M
    )


def _may_be_same_object(mark: Find, find: Find) -> bool:
    """Return False only if `mark` and `find` differ in class, or are both geolocated and far apart."""
    if mark.name != find.name:
        return False
    first, second = mark.place, find.place
    if first is None or second is None or first.radius_m is None or second.radius_m is None:
        return True
    offset_m = compute_offset_m((first.lat_deg, first.lon_deg), (second.lat_deg, second.lon_deg))
    return abs(offset_m) <= first.radius_m + second.radius_m + POSITION_MARGIN_M
