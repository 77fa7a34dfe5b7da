"""The agent's interface for writing a flight log.

- Appending a record never raises, and is done from one thread. In a live flight it never blocks on the disk.
  A recording can be processed faster than the disk writes, so it blocks instead of dropping records.
- A flight is never overwritten, and two agents never write the same flight.
- Every record gets the next sequence number, so a dropped record leaves a gap in the signed log.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from skytally.common import clock
from skytally.common.errors import InputError
from skytally.common.files import compute_sha256
from skytally.common.names import validate_id
from skytally.flightlog.directory import FlightLock, get_image_path, has_upload_started
from skytally.flightlog.flush_thread import DISK_TIMEOUT_S, DiskState, FlushThread
from skytally.flightlog.keys import SigningKey, get_public_key_hex, register_flight_key
from skytally.flightlog.reader import read_flight_header, read_log_tail
from skytally.flightlog.segment_writer import SegmentWriter
from skytally.flightlog.write_buffer import (
    MAX_IMAGE_BYTES,
    MAX_PERIODIC_RECORD_BYTES,
    TARGET_BATCH_BYTES,
    WriteBuffer,
)
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.records import (
    LEG_SPAN,
    AnyRecord,
    EndRecord,
    FlightHeader,
    ImageRecord,
    Label,
    ResumeRecord,
    Review,
)

logger = logging.getLogger(__name__)

LIVE_CLOSE_TIMEOUT_S = 1.5
"""How long closing a live flight waits for the disk. Writing continues in the background afterwards."""
_ENCODER = msgspec.json.Encoder(enc_hook=lambda numpy_value: numpy_value.tolist())


class FlightLogWriter:
    """Writes one leg of a flight. Construct it with `create` or `resume`."""

    def __init__(
        self,
        segment_writer: SegmentWriter,
        flight: FlightHeader,
        live: bool,
        leg: int = 0,
        elapsed_s: float = 0.0,
    ) -> None:
        self.directory = segment_writer.directory
        self.flight = flight
        self.leg = leg
        self.started_s = time.monotonic() - elapsed_s
        self.dropped_record_count = 0
        self._is_live = live
        self._last_seq = leg * LEG_SPAN
        self._first_dropped_annotation_seq: int | None = None
        self._consecutive_drops: Counter[type[AnyRecord]] = Counter()
        self._buffer = WriteBuffer()
        self._flush_thread = FlushThread(segment_writer, self._buffer, flight.flight_id)

    @classmethod
    def create(
        cls, log_directory: Path, flight: FlightHeader, key: SigningKey, *, live: bool = False
    ) -> "FlightLogWriter":
        """Start a log in `log_directory` with the header `flight`, signed with `key`.

        Raise InputError if the flight ID is invalid or in use, or the disk is not writable. A `live` flight
        starts on an unwritable disk, and is buffered until the disk recovers.
        """
        directory = log_directory / validate_id(flight.flight_id, "the flight ID")
        segment_writer = SegmentWriter(directory, flight.flight_id, key)
        log = cls(segment_writer, flight, live)
        log.append_record(flight)
        if log.dropped_record_count:
            raise InputError(f"{directory}: a file name or setting of this flight is not valid UTF-8")
        try:
            segment_writer.create_directory()
            if not live:
                log._flush_thread.flush_buffer()
        except OSError as error:
            if isinstance(error, FileExistsError) and directory.exists():
                raise InputError(f"{directory}: this flight exists already; use another flight ID") from error
            if not live:
                segment_writer.close()
                raise InputError(f"cannot write {directory}: {error.strerror}") from error
            log._flush_thread.report_error(error)
        register_flight_key(flight, get_public_key_hex(key))
        logger.info("%s: started the flight log", directory)
        log._flush_thread.start()
        return log

    @classmethod
    def resume(cls, directory: Path, key: SigningKey) -> "FlightLogWriter":
        """Start the next leg of the flight in `directory`.

        The leg's first record is synced immediately, so no later leg can reuse its sequence numbers. Raise
        InputError if the flight is locked, sealed, uploaded, unreadable, unwritable or not signed with `key`.
        """
        try:
            with ExitStack() as on_failure:
                lock = FlightLock(directory, exclusive=True)
                on_failure.callback(lock.close)
                log = cls._start_next_leg(directory, key, lock)
                log._flush_thread.flush_buffer()
                on_failure.pop_all()
        except BlockingIOError as error:
            raise InputError(f"{directory}: another agent or an upload has locked this flight") from error
        except OSError as error:
            raise InputError(f"cannot write {directory}: {error.strerror}") from error
        logger.info("%s: resumed the flight log at leg %d", directory, log.leg)
        log._flush_thread.start()
        return log

    @classmethod
    def _start_next_leg(cls, directory: Path, key: SigningKey, lock: FlightLock) -> "FlightLogWriter":
        flight, tail = read_flight_header(directory), read_log_tail(directory)
        if tail is None or tail.batch.has_seal or has_upload_started(directory):
            raise InputError(f"{directory}: cannot resume a flight that is sealed, uploaded or unreadable")
        if tail.batch.public_key.hex() != get_public_key_hex(key):
            raise InputError(f"{directory}: cannot resume a flight that was signed with another key")
        segment_writer = SegmentWriter(directory, flight.flight_id, key)
        segment_writer.resume_after(tail.batch, lock)
        gap_s = tail.age_s
        leg = tail.batch.last_seq // LEG_SPAN + 1
        elapsed_s = tail.t_s if flight.replayed else tail.t_s + (gap_s or 0.0)
        log = cls(segment_writer, flight, live=not flight.replayed, leg=leg, elapsed_s=elapsed_s)
        log.append_record(ResumeRecord(leg=log.leg, gap_s=gap_s))
        return log

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint of the last synced batch, or None before the first sync."""
        return self._flush_thread.checkpoint

    @property
    def synced_seq(self) -> int:
        """The `seq` through which every crew annotation, and every other record not dropped, is on disk."""
        seq = checkpoint.seq if (checkpoint := self.checkpoint) else 0
        dropped_seq = self._first_dropped_annotation_seq
        return seq if dropped_seq is None else min(seq, dropped_seq - 1)

    @property
    def is_sealed(self) -> bool:
        """Whether the batch with the seal is synced."""
        return self._flush_thread.is_sealed

    @property
    def disk_state(self) -> DiskState:
        return self._flush_thread.disk_state

    @property
    def fault_message(self) -> str:
        """The log's faults as a message for the crew, or "" if there are none."""
        error_message, dropped_image_count = (
            self._flush_thread.error_message,
            self._flush_thread.dropped_image_count,
        )
        sentences = (
            f"The flight log cannot be written: {error_message}." if error_message else "",
            f"Records lost from the flight log: {self.dropped_record_count}."
            if self.dropped_record_count
            else "",
            f"Images not stored: {dropped_image_count}." if dropped_image_count else "",
        )
        return " ".join(filter(None, sentences))

    def append_record(self, record: AnyRecord) -> None:
        """Set `seq`, `t_s` and `utc_s` on `record` and buffer it, or count it as dropped."""
        if not self._is_live and self._buffer.record_bytes > MAX_PERIODIC_RECORD_BYTES // 2:
            self._flush_thread.wait_until_drained()
        self._last_seq += 1
        record.seq = self._last_seq
        record.t_s = round(time.monotonic() - self.started_s, 3)
        record.utc_s = clock.get_utc_s()
        is_annotation = isinstance(record, Review) or (isinstance(record, Label) and not record.final)
        try:
            line = _ENCODER.encode(record)
        except UnicodeEncodeError:  # a file name with undecodable bytes
            self._report_dropped_record(record, is_annotation, "it contains text that is not valid UTF-8")
            return
        if not self._buffer.add_record(record, line):
            self._report_dropped_record(record, is_annotation, f"no buffer capacity for {len(line):,} bytes")
            return
        if self._consecutive_drops and (drop_count := self._consecutive_drops.pop(type(record), 0)):
            tag = record.__struct_config__.tag
            logger.warning(
                "%s: accepting %s records again after dropping %d", self.directory, tag, drop_count
            )
        if is_annotation or self._buffer.record_bytes > TARGET_BATCH_BYTES:
            self._flush_thread.request_flush()

    @contextmanager
    def group_records(self) -> Iterator[None]:
        """Write the records appended in this context in one batch, so that a kill leaves all or none."""
        self._buffer.begin_group()
        try:
            yield
        finally:
            self._buffer.end_group()

    def append_image(self, name: str, jpeg: bytes) -> ImageRecord:
        """Buffer `jpeg`, then append and return its record. Raise InputError if `name` is invalid."""
        get_image_path(self.directory, name)  # validates the name
        if not self._is_live and self._buffer.image_bytes + len(jpeg) > MAX_IMAGE_BYTES // 2:
            self._flush_thread.wait_until_drained()
        self._buffer.add_image(name, jpeg)
        record = ImageRecord(name=name, sha256=compute_sha256(jpeg), size_bytes=len(jpeg))
        self.append_record(record)
        if self._buffer.image_bytes > MAX_IMAGE_BYTES // 8:
            self._flush_thread.request_flush()
        return record

    def read_image(self, name: str) -> bytes | None:
        """Return the JPEG data of the image `name` from the buffer or the disk, or None if unavailable."""
        try:
            return self._buffer.get_image(name) or get_image_path(self.directory, name).read_bytes()
        except (OSError, InputError):
            logger.debug("%s: cannot read image %r", self.directory, name, exc_info=True)
            return None

    def seal(self, end: EndRecord) -> None:
        """Append `end` in a batch with the seal, and close the log.

        Until that batch is synced, the log is reported as not sealed and the disk state gives the cause.
        """
        self._flush_thread.seal_seq = self._last_seq + 1
        self.append_record(end)
        self.close()

    def close(self) -> None:
        """Flush the buffer and release the lock. A flight closed without a seal can be resumed."""
        if self.dropped_record_count:
            logger.error(
                "%s: dropped %d records in leg %d", self.directory, self.dropped_record_count, self.leg
            )
        self._flush_thread.stop(LIVE_CLOSE_TIMEOUT_S if self._is_live else DISK_TIMEOUT_S)

    def _report_dropped_record(self, record: AnyRecord, is_annotation: bool, reason: str) -> None:
        """Count `record`. Log annotations and the first consecutive drop of a type at ERROR, else DEBUG."""
        self.dropped_record_count += 1
        if is_annotation and self._first_dropped_annotation_seq is None:
            self._first_dropped_annotation_seq = record.seq
        self._consecutive_drops[type(record)] += 1
        level = (
            logging.ERROR if is_annotation or self._consecutive_drops[type(record)] == 1 else logging.DEBUG
        )
        tag = record.__struct_config__.tag
        logger.log(level, "%s: dropped %s record seq=%d: %s", self.directory, tag, record.seq, reason)
