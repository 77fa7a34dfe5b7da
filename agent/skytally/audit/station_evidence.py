"""Fetch a station's evidence for a flight (checkpoints, labels and reviews), and merge its annotations.

An object that the crew labelled after landing, and the detector missed, becomes a find, as on the station.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from skytally.common.errors import CheckFailedError, InputError
from skytally.common.files import read_bytes
from skytally.schema.messages import WIRE_VERSION, StationEvidence
from skytally.schema.records import (
    LEG_SPAN,
    AnyRecord,
    Find,
    FlightHeader,
    Frame,
    Label,
    Review,
    SpotCheckRequest,
)
from skytally.tracking.missed_objects import MIN_STATION_FIND_ID, build_station_finds, compute_station_find_id
from skytally.upload.station_client import MAX_RESPONSE_BYTES, StationClient

EvidenceReader = Callable[[Path, FlightHeader], StationEvidence]


class StationEvidenceSource:
    """A running station, a station's data directory, or the evidence file of one flight."""

    def __init__(
        self,
        location: str | StationEvidence,
        token: str | None = None,
        read_directory: EvidenceReader | None = None,
        ca_file: Path | None = None,
    ) -> None:
        """`location` is a URL, an evidence file or, if a directory reader is passed, a data directory.

        A station that reads a log itself passes the evidence.
        """
        self._read_directory = read_directory
        self._source: StationClient | Path | StationEvidence
        if isinstance(location, StationEvidence):
            self._source = location
        elif location.lower().startswith(("http://", "https://")):
            self._source = StationClient(location, token, ca_file)
        else:
            self._source = Path(location)

    def fetch_evidence(self, header: FlightHeader) -> StationEvidence:
        """Return the evidence for `header`'s flight. Raise InputError if it is unavailable or invalid."""
        if isinstance(self._source, StationEvidence):
            return self._source
        if isinstance(self._source, Path):
            if self._read_directory and self._source.is_dir():
                return self._read_directory(self._source, header)
            return _read_evidence_file(self._source, header)
        query = {"drone": header.drone, "flight_id": header.flight_id, "began_utc_s": header.utc_s}
        try:
            return self._source.get_json("api/witnessed", query, StationEvidence)
        except CheckFailedError as error:  # its exit status, 1, would mean that the flight failed the audit
            raise InputError(str(error)) from error


def _read_evidence_file(path: Path, header: FlightHeader) -> StationEvidence:
    try:
        evidence = msgspec.json.decode(read_bytes(path, MAX_RESPONSE_BYTES), type=StationEvidence)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a station's witness file: {error}") from error
    if evidence.version != WIRE_VERSION:
        raise InputError(f"{path}: witness file version must be {WIRE_VERSION}, got {evidence.version}")
    if not (evidence.heads or evidence.labels or evidence.reviews or evidence.trusted_keys):
        raise InputError(f"{path}: the witness file contains no checkpoints, labels or reviews")
    if other_ids := {checkpoint.flight_id for checkpoint in evidence.heads} - {header.flight_id}:
        raise InputError(f"{path}: the witness file is for flight {min(other_ids)}, not {header.flight_id}")
    return evidence


class LateAnnotationMerger:
    """Converts the station's annotations that are absent from the log into records that follow the log."""

    def __init__(self, header: FlightHeader, evidence: StationEvidence) -> None:
        self._header = header
        annotations: list[Label | Review] = [*evidence.labels, *evidence.reviews]
        self._unlogged = {annotation.id or index: annotation for index, annotation in enumerate(annotations)}
        self._labelled_frame_numbers = {label.frame for label in evidence.labels}
        self._labels = evidence.labels
        self._requests: dict[int, SpotCheckRequest] = {}
        self._partial_frame_numbers: set[int] = set()
        self._find_numbers: dict[int, int] = {}
        """Maps the station's number of each crew-labelled find to its number in the log."""
        self._radio_names = evidence.radio_names
        self._last_seq = 0

    def add_record(self, record: AnyRecord) -> None:
        """Process the next record of the log."""
        self._last_seq = record.seq
        if isinstance(record, Frame):
            if record.frame in self._labelled_frame_numbers:
                self._requests[record.frame] = SpotCheckRequest.from_frame(record, None)
                if record.region:
                    self._partial_frame_numbers.add(record.frame)
        elif isinstance(record, Label | Review):
            self._unlogged.pop(record.id, None)
        elif isinstance(record, Find) and record.score is None:
            self._find_numbers[compute_station_find_id(record)] = record.find

    def map_radio_names(self) -> dict[int, str]:
        """Return the station's radio names by the audit's find numbers. Call after `build_late_records`."""
        return {self._find_numbers.get(number, number): name for number, name in self._radio_names.items()}

    def build_late_records(self) -> Iterator[Label | Find | Review]:
        """Yield the unlogged annotations and the finds that they imply. Call after the last `add_record`.

        New finds are numbered as if in an additional leg, so that they cannot collide with the drone's.
        """
        free_numbers = count((self._last_seq // LEG_SPAN + 1) * LEG_SPAN + 1)
        labels = [label for label in self._unlogged.values() if isinstance(label, Label)]
        reviews = [review for review in self._unlogged.values() if isinstance(review, Review)]

        def renumber_finds(finds: Iterable[Find]) -> Iterator[Find]:
            for find in finds:
                if find.find not in self._find_numbers:
                    self._find_numbers[find.find] = find_number = next(free_numbers)
                    yield replace(find, find=find_number)

        for label in labels:
            if request := self._requests.get(label.frame):
                is_partial = label.frame in self._partial_frame_numbers
                yield replace(label, candidates=None if is_partial else request.candidates)
                yield from renumber_finds(build_station_finds(self._header, request, label))
        # The station also raises an alert for a detected mark if the detection's alert was rejected.
        alerted = {review.find for review in reviews} | self._radio_names.keys()
        for label in self._labels:
            if request := self._requests.get(label.frame):
                finds = build_station_finds(self._header, replace(request, candidates=[]), label)
                yield from renumber_finds(find for find in finds if find.find in alerted)
        for review in reviews:
            if review.find < MIN_STATION_FIND_ID or review.find in self._find_numbers:
                yield replace(review, find=self._find_numbers.get(review.find, review.find))
