"""The typed rows of the station's database."""

from typing import Literal, NamedTuple

import msgspec

from skytally.coverage.result import DEFAULT_MIN_POD
from skytally.schema.messages import StatusMessage
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Label, Review


class FlightRow(msgspec.Struct):
    """A row of the `flights` table. Fields map to columns by position."""

    key: int
    drone: str
    flight_id: str
    start_utc_s: float | None
    received_utc_s: float
    """When the last message for this flight arrived."""


class SearchRow(msgspec.Struct):
    """A row of the `searches` table."""

    number: int
    requested_utc_s: float | None = None
    """When the crew started the search, or None if it started after a gap."""
    first_utc_s: float | None = None
    last_utc_s: float | None = None
    """The range of times at which its flights were flown."""


class StoredSegment(msgspec.Struct, frozen=True):
    name: str
    wkb: bytes
    """The geometry in (longitude, latitude), as well-known binary."""
    added_utc_s: float


class SearchPlan(msgspec.Struct, frozen=True):
    """What the search manager has set for one search."""

    segments: tuple[StoredSegment, ...] = ()
    min_pod: float = DEFAULT_MIN_POD
    """Ground below it is a gap."""


class FlightIndexRow(msgspec.Struct):
    """A row of the `flight_index` table. The counts are None while the flight is loaded."""

    flight_key: int
    search_number: int | None = None
    unreviewed_count: int | None = None
    confirmed_count: int | None = None


class ImportedLog(msgspec.Struct):
    """The state of a log directory when it was last imported."""

    digest: str
    """Of the station's version and the sizes and modification times of the log's files."""
    is_sealed: bool = False
    untrusted_key: tuple[str, str] | None = None
    """The drone name and public key, if only the finds were imported because the key is untrusted."""
    flight_key: int | None = None
    last_track_seq: int = 0
    """Of the track points that were accepted."""


class SubmittedAnnotation(msgspec.Struct):
    """A label or review submitted at this station, and the drone's response to it."""

    annotation: Label | Review
    is_logged: bool = False
    rejection_reason: str = ""


ReviewDecision = Literal["confirmed", "rejected", "unsure"]


class Objection(msgspec.Struct, frozen=True):
    """An answer that lost to a more cautious, concurrent one."""

    by: str
    answer: ReviewDecision


class ReviewContext(msgspec.Struct):
    """What the station knows about a review, beyond its record."""

    position: GeoPosition | None
    """The position that the reviewer saw."""
    is_marked: bool
    """Whether the reviewer saw that the crew had marked the object in a spot check."""
    find_numbers: list[int]
    """The find numbers of the reviewed alert. A restart can merge it with another alert."""
    is_undo: bool = False
    objections: list[Objection] = []


AnswerState = Literal["submitted", "skipped", "withdrawn"]


class SpotCheckAnswer(msgspec.Struct):
    """One client's marks of a frame. Only a `submitted` answer is part of the frame's label."""

    label: Label
    state: AnswerState


class StatusRow(NamedTuple):
    status: StatusMessage
    received_utc_s: float
