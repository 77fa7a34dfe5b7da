"""Read a flight log's header, records and tail, with one segment in memory at a time.

Readers skip corrupt data and records of unknown types, and accept a truncated end, so a log can be read
while it is written. They do not verify signatures: the audit does.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skytally.common import clock
from skytally.common.errors import InputError
from skytally.common.files import read_bytes
from skytally.flightlog.batch import Batch, UnknownRecord, find_batches, is_torn_write
from skytally.flightlog.directory import (
    HEADER_BACKUP_FILE,
    MAX_LOG_FILE_BYTES,
    has_upload_started,
    is_flight_directory,
    is_write_locked,
    list_flights,
    list_segments,
)
from skytally.schema.records import LOG_FORMAT, AnyRecord, FlightHeader, Frame

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class FileOffset:
    """A byte offset in one file of a flight log."""

    file_name: str
    offset: int

    def __str__(self) -> str:
        return f"{self.file_name}, byte {self.offset}"


@dataclass(frozen=True, slots=True)
class CorruptSpan:
    """A range of bytes that contains no valid batch."""

    size_bytes: int
    is_torn_write: bool
    """True if the range ends its segment and matches a power loss."""


def scan_segment(path: Path) -> Iterator[tuple[FileOffset, Batch | CorruptSpan]]:
    """Yield batches and corrupt spans that together cover every byte of the segment at `path`.

    Raise InputError if the file cannot be read or exceeds MAX_FILE_BYTES.
    """
    data = read_bytes(path, MAX_LOG_FILE_BYTES)
    end_offset = 0
    for offset, batch in find_batches(data):
        if offset > end_offset:
            yield FileOffset(path.name, end_offset), CorruptSpan(offset - end_offset, is_torn_write=False)
        yield FileOffset(path.name, offset), batch
        end_offset = offset + len(batch.data)
    if end_offset < len(data):
        tail = data[end_offset:]
        yield FileOffset(path.name, end_offset), CorruptSpan(len(tail), is_torn_write(tail))


def iter_batches(path: Path) -> Iterator[Batch]:
    """Yield the batches with valid checksums in the segment at `path`."""
    for position, span in scan_segment(path):
        if isinstance(span, Batch):
            yield span
        else:
            logger.debug("%s: skipped %d unreadable bytes at byte %d", path, span.size_bytes, position.offset)


def read_first_batch(directory: Path) -> Batch | None:
    """Read the batch that contains the flight header, or its backup. Return None if both are corrupt.

    Raise InputError if `directory` is not a flight log, or its format is not LOG_FORMAT.
    """
    if not is_flight_directory(directory):
        raise InputError(f"{directory}: {'not a flight log' if directory.exists() else 'no such directory'}")
    for path in filter(Path.is_file, [*list_segments(directory)[:1], directory / HEADER_BACKUP_FILE]):
        try:
            batch = next(iter_batches(path), None)
        except InputError:
            logger.warning("%s: cannot read this copy of the flight header", path, exc_info=True)
            continue
        if batch and batch.first_seq == 1:
            if batch.format != LOG_FORMAT:
                raise InputError(f"{directory}: log format {batch.format}; this version reads {LOG_FORMAT}")
            return batch
    return None


def read_last_batch(directory: Path) -> Batch | None:
    """Read the last batch with valid checksums. Return None if there is none."""
    for path in reversed(list_segments(directory)):
        if batches := list(iter_batches(path)):
            return batches[-1]
    return None


def read_flight_header(directory: Path) -> FlightHeader:
    """Read the header of the flight in `directory`. Raise InputError if it has no valid header."""
    batch = read_first_batch(directory)
    match batch.decode_records() if batch else []:
        case [FlightHeader() as flight] if len(flight.classes) == len(flight.thresholds):
            return flight
    raise InputError(f"{directory}: the flight header is damaged, and so is its backup, {HEADER_BACKUP_FILE}")


def read_records(directory: Path, after_seq: int = 0) -> Iterator[AnyRecord]:
    """Yield every readable record of a known type with `seq` above `after_seq`, once and in order.

    The flight header is first. Raise InputError if it is invalid or a segment cannot be read.
    """
    flight = read_flight_header(directory)
    if after_seq < flight.seq:
        after_seq = flight.seq
        yield flight
    unknown_count = corrupt_count = 0
    for path in list_segments(directory):
        for batch in iter_batches(path):
            if batch.last_seq <= after_seq:
                continue
            body = batch.decode_body()
            unknown_count += sum(record.seq > after_seq for record in body.unknown_records)
            corrupt_count += max(batch.record_count - body.valid_count, 0)
            for record in body.known_records:
                if record.seq > after_seq:
                    after_seq = record.seq
                    yield record
    if unknown_count:
        logger.info("%s: skipped %d records of unknown types", directory, unknown_count)
    if corrupt_count:
        logger.warning("%s: skipped %d records that cannot be decoded", directory, corrupt_count)


def find_frame(directory: Path, frame_number: int) -> Frame | None:
    """Return the frame record numbered `frame_number`, or None.

    Frame numbers increase, so only one segment is searched and only its matching batches are decoded.
    """
    needle = b'"frame":%d,' % frame_number
    for path in reversed(list_segments(directory)):
        first_frame = next((frame for batch in iter_batches(path) for frame in _decode_frames(batch)), None)
        if first_frame and first_frame.frame <= frame_number:
            matching_batches = (batch for batch in iter_batches(path) if needle in batch.decompress_body())
            frames = (frame for batch in matching_batches for frame in _decode_frames(batch))
            return next((frame for frame in frames if frame.frame == frame_number), None)
    return None


def _decode_frames(batch: Batch) -> list[Frame]:
    return [record for record in batch.decode_records() if isinstance(record, Frame)]


RESUME_TIMEOUT_S = 600.0
"""How long an unsealed flight is reserved for an agent that restarts in the air, and is not uploaded."""


@dataclass(frozen=True)
class LogTail:
    """A log's last batch, and the timestamps of its last record, whether of a known or an unknown type."""

    batch: Batch
    t_s: float
    utc_s: float

    @property
    def age_s(self) -> float | None:
        """Seconds since the last record; None if the clock has stepped back, as without a clock battery."""
        age_s = round(clock.get_utc_s() - self.utc_s, 3)
        return age_s if age_s >= 0 else None

    @property
    def is_final(self) -> bool:
        """Whether the flight is sealed or RESUME_TIMEOUT_S has expired."""
        # If the wall clock is unusable, the uptime is how long the agent has had to restart.
        age_s = time.monotonic() if self.age_s is None else self.age_s
        return self.batch.has_seal or age_s > RESUME_TIMEOUT_S


def read_log_tail(directory: Path) -> LogTail | None:
    """Read the tail of the flight in `directory`. Return None if it has no readable last record."""
    batch = read_last_batch(directory)
    if batch is None:
        return None
    body = batch.decode_body()
    candidates: list[AnyRecord | UnknownRecord] = [*body.known_records[-1:], *body.unknown_records[-1:]]
    last_record = max(candidates, key=lambda record: record.seq, default=None)
    return None if last_record is None else LogTail(batch, last_record.t_s, last_record.utc_s)


def list_resumable_flights(log_directory: Path, timeout_s: float = RESUME_TIMEOUT_S) -> list[Path]:
    """List the unsealed flights in `log_directory` that stopped within `timeout_s`, newest first."""
    resumable = []
    for directory in list_flights(log_directory):
        if has_upload_started(directory) or is_write_locked(directory):
            continue
        try:
            tail = read_log_tail(directory)
        except InputError:
            logger.warning("%s: the log cannot be read, so it is not resumed", directory, exc_info=True)
            continue
        if tail and not tail.batch.has_seal and (tail.age_s or 0) <= timeout_s:
            resumable.append((tail.utc_s, directory))
    return [directory for _, directory in sorted(resumable, reverse=True)]
