"""The thread that flushes the write buffer to disk and tracks the disk's state.

- An image is synced before the record that names it, or else that record has `shed` set.
- A batch whose write fails is retried until it succeeds.
- A checkpoint is published only after its batch is synced, so the station never knows more than the disk.
"""

import atexit
import logging
import shutil
import threading
import time
from typing import Literal

import msgspec

from skytally.flightlog.batch import Batch
from skytally.flightlog.segment_writer import SegmentWriter
from skytally.flightlog.write_buffer import BufferedRecord, WriteBuffer
from skytally.schema.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

SYNC_INTERVAL_S = 0.8
"""Below 1 s, so that a record is on disk within 1 s including the time to write it."""
STALL_THRESHOLD_S = 1.0
STALL_REPORT_DURATION_S = 5.0
"""How long a stall is still reported after it ends, so that a status sent once a second includes it."""
DISK_TIMEOUT_S = 30.0
"""How long a recording, or an exiting process, waits for a stalled disk."""
MIN_FREE_BYTES_FOR_IMAGES = 100 << 20

DiskState = Literal["ok", "low", "stalled", "failing"]


class FlushThread:
    """Writes the buffered records and images of one flight in the background."""

    def __init__(self, segment_writer: SegmentWriter, buffer: WriteBuffer, flight_id: str) -> None:
        self.checkpoint: Checkpoint | None = None
        self.error_message = ""
        self.dropped_image_count = 0
        self.is_sealed = False
        self.seal_seq: int | None = None
        self._segment_writer = segment_writer
        self._directory = segment_writer.directory
        self._buffer = buffer
        self._flight_id = flight_id
        self._unwritten_batch: Batch | None = None
        self._is_space_low = False
        self._image_drop_reason = ""
        self._write_started_s: float | None = None
        self._stalled_until_s = 0.0
        self._wake_event = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="flight log", daemon=True)

    @property
    def disk_state(self) -> DiskState:
        if self.error_message:
            return "failing"
        if time.monotonic() < self._stalled_until_s or self._write_duration_s > STALL_THRESHOLD_S:
            return "stalled"
        return "low" if self._is_space_low else "ok"

    @property
    def _write_duration_s(self) -> float:
        started_s = self._write_started_s
        return 0.0 if started_s is None else time.monotonic() - started_s

    def start(self) -> None:
        self._thread.start()

    def request_flush(self) -> None:
        """Wake the thread to flush now. While writes are failing, keep to the retry interval."""
        if not self.error_message:
            self._wake_event.set()

    def wait_until_drained(self) -> None:
        """Block until the buffer is empty, a write fails, or one write takes DISK_TIMEOUT_S."""
        while (
            len(self._buffer)
            and not self.error_message
            and self._thread.is_alive()
            and self._write_duration_s < DISK_TIMEOUT_S
        ):
            self._wake_event.set()
            time.sleep(0.005)

    def stop(self, timeout_s: float) -> None:
        """Request a last flush and wait `timeout_s`. If that is below DISK_TIMEOUT_S, wait again at exit."""
        self._is_stopping = True
        self._wake_event.set()
        self._thread.join(timeout_s)
        if self._thread.is_alive() and timeout_s < DISK_TIMEOUT_S:
            atexit.register(self._wait_at_exit)
        elif self._thread.is_alive():
            self.error_message = f"the disk has not responded for {DISK_TIMEOUT_S:g} s"
            logger.error("%s: %s", self._directory, self.error_message)

    def flush_buffer(self) -> None:
        """Write the buffered records, or raise OSError. After `start`, only the thread may call this."""
        remaining_count = len(self._buffer)
        if self._unwritten_batch:
            self._write_batch(self._unwritten_batch)
        while remaining_count > 0:
            self._write_started_s = time.monotonic()
            records = self._buffer.pop_batch()
            remaining_count -= len(records)
            self._is_space_low = self._has_low_free_space()
            lines = [self._finalize_line(record) for record in records]
            seqs = range(records[0].seq, records[-1].seq + 1)
            self._write_batch(
                self._segment_writer.pack_next_batch(lines, seqs, seal=seqs[-1] == self.seal_seq)
            )
            if (duration_s := self._write_duration_s) > STALL_THRESHOLD_S:
                if time.monotonic() - duration_s >= self._stalled_until_s:
                    logger.warning("%s: the disk stalled; a write took %.1f s", self._directory, duration_s)
                self._stalled_until_s = time.monotonic() + STALL_REPORT_DURATION_S
        self._write_started_s = None

    def report_error(self, error: Exception) -> None:
        """Set `error_message` from `error`, and log it unless it repeats the current error."""
        message = (error.strerror or str(error)) if isinstance(error, OSError) else repr(error)
        if message != self.error_message:
            logger.warning("%s: cannot write the flight log: %s", self._directory, message, exc_info=error)
        self.error_message = message

    def _run(self) -> None:
        is_last_flush = False
        while not is_last_flush:
            self._wake_event.clear()
            is_last_flush, next_flush_s = self._is_stopping, time.monotonic() + SYNC_INTERVAL_S
            try:
                self.flush_buffer()
            except Exception as error:  # not only OSError: a bug must not end the thread unreported
                self.report_error(error)
            else:
                if self.error_message:
                    logger.info("%s: the flight log is writable again", self._directory)
                self.error_message = ""
            if not self._is_stopping:
                self._wake_event.wait(next_flush_s - time.monotonic())
        self._segment_writer.close()
        if self.error_message:
            lost_count = len(self._buffer) + (
                self._unwritten_batch.record_count if self._unwritten_batch else 0
            )
            logger.error("%s: closed with %d unwritten records, which are lost", self._directory, lost_count)
        else:
            logger.info("%s: closed the flight log, sealed=%s", self._directory, self.is_sealed)

    def _wait_at_exit(self) -> None:
        """Wait for the last flush, since exiting discards the buffer. Log it, so it is not seen as a hang."""
        if self._thread.is_alive():
            logger.warning(
                "%s: waiting up to %g s for the end of the log to be written", self._directory, DISK_TIMEOUT_S
            )
            self._thread.join(DISK_TIMEOUT_S)
        if self._thread.is_alive() or self.error_message:
            logger.error("%s: the end of the log was not written, so the log has no seal", self._directory)

    def _write_batch(self, batch: Batch) -> None:
        self._unwritten_batch = batch
        self._segment_writer.append_batch(batch)
        self._unwritten_batch = None
        self.is_sealed = batch.has_seal
        self.checkpoint = batch.build_checkpoint(self._flight_id)

    def _has_low_free_space(self) -> bool:
        try:
            return shutil.disk_usage(self._directory).free < MIN_FREE_BYTES_FOR_IMAGES
        except OSError:
            return False  # the write that follows reports the error

    def _finalize_line(self, record: BufferedRecord) -> bytes:
        """Write the image of `record`, if any, and return its JSON line, with `shed` set on failure."""
        if record.image_record is None or self._write_image(record.image_record.name):
            return record.line
        return msgspec.json.encode(msgspec.structs.replace(record.image_record, shed=True))

    def _write_image(self, name: str) -> bool:
        """Move the image `name` from the buffer to disk. Return False if it was dropped instead."""
        jpeg = self._buffer.get_image(name)
        if jpeg is None or self._is_space_low:
            self._report_dropped_image(name, "the disk is nearly full" if jpeg else "the buffer overflowed")
            return False
        try:
            self._segment_writer.write_image(name, jpeg)
        except OSError as error:
            self._report_dropped_image(name, error.strerror or str(error), error)
            return False
        self._buffer.remove_image(name)
        if self._image_drop_reason:
            self._image_drop_reason = ""
            logger.info("%s: storing images again; %d dropped", self._directory, self.dropped_image_count)
        return True

    def _report_dropped_image(self, name: str, reason: str, error: OSError | None = None) -> None:
        """Count the image, and log it at ERROR if `reason` has changed and at DEBUG if it repeats."""
        level = logging.DEBUG if reason == self._image_drop_reason else logging.ERROR
        logger.log(level, "%s: dropped image %s: %s", self._directory, name, reason, exc_info=error)
        self._image_drop_reason = reason
        self.dropped_image_count += 1
