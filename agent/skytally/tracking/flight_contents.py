"""Reduce a flight's records to its finds, spot checks, labels, reviews and image records.

The result does not depend on the order of the records, so the station, the audit and an export agree.
"""

from dataclasses import dataclass, field

from skytally.schema.records import AnyRecord, Find, ImageRecord, Label, Review, SpotCheckRequest
from skytally.schema.revisions import RevisionMap


@dataclass(slots=True)
class FindHistory:
    """The records of one find number: the first and the latest in log order, and their crops."""

    first: Find
    latest: Find
    crop_names: dict[int, str] = field(default_factory=dict)
    """Image names, by the sequence number of the find record that references them."""

    @property
    def latest_crop_name(self) -> str | None:
        """The image name in the latest record that has one."""
        return self.crop_names[max(self.crop_names)] if self.crop_names else None

    def add_find(self, find: Find) -> None:
        """Add a record of this find."""
        if find.seq < self.first.seq:
            self.first = find
        if find.seq >= self.latest.seq:
            self.latest = find
        if find.picture:
            self.crop_names[find.seq] = find.picture


class FlightContents:
    """The reduced records of one flight. A subclass extends `apply_record` to filter or to keep more."""

    def __init__(self) -> None:
        self.finds: dict[int, FindHistory] = {}
        """By find number."""
        self.reviews: RevisionMap[Review] = RevisionMap()
        """By find number."""
        self.spot_checks: dict[int, SpotCheckRequest] = {}
        """By frame number."""
        self.labels: RevisionMap[Label] = RevisionMap()
        """By frame number."""
        self.images: dict[str, ImageRecord] = {}
        """By file name."""

    def apply_record(self, record: AnyRecord) -> None:
        """Apply `record`. Idempotent. Record types that affect no attribute are ignored."""
        match record:
            case Find():
                self.finds.setdefault(record.find, FindHistory(record, record)).add_find(record)
            case Review():
                self.reviews.add_revision(record.find, record, record)
            case SpotCheckRequest():
                self.spot_checks[record.frame] = record
            case Label():
                self.labels.add_revision(record.frame, record, record)
            case ImageRecord():
                self.images[record.name] = record

    def is_reference_subject(self, find_number: int) -> bool:
        """Return whether `find_number` is a subject of a reference pass, and so not a result of the search.

        A find that the crew confirmed remains a result, because its position has been reported.
        """
        return self.finds[find_number].latest.reference and self.get_decision(find_number) != "confirmed"

    def get_decision(self, find_number: int) -> str | None:
        """Return the answer of the effective review of `find_number`, or None if it has no review."""
        review = self.reviews.get(find_number)
        return review.answer if review else None
