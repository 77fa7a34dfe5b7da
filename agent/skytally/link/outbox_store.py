"""All disk I/O for the outboxes of the current flight and earlier ones.

A flight with unacknowledged records has `outbox.json` in its directory, with one cursor per queue. The
cursors only avoid retransmissions: the station discards duplicates, so a stale file is harmless.

The I/O runs on worker threads, because an SD card can stall for seconds, or permanently.
"""

import logging
import queue
import threading
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from skytally.common.errors import InputError
from skytally.common.files import read_bytes, write_atomic
from skytally.flightlog.directory import get_image_path
from skytally.flightlog.reader import read_flight_header, read_records
from skytally.flightlog.writer import FlightLogWriter
from skytally.link.outbox import (
    END_OF_LOG_SEQ,
    IMAGE_QUEUES,
    SPOT_CHECK_QUEUES,
    Outbox,
    SequenceRange,
    get_queue_name,
    is_ground_truth_label,
)
from skytally.schema.records import LEG_SPAN, AnyRecord, CrewRecord, ImageRecord

logger = logging.getLogger(__name__)

CURSOR_FILE = "outbox.json"
CURSOR_FORMAT = 1
MAX_ACTIVE_FLIGHTS = 3
IMAGE_PREFETCH_COUNT = 3

ResultT = TypeVar("ResultT")
Callback = Callable[[], object]


class AckCursors(msgspec.Struct):
    """The contents of `outbox.json`."""

    format: int
    drone: str
    acknowledged: dict[str, int]


class _IoWorker:
    """Runs tasks in order on its own thread. Results and exceptions return through `call_soon`."""

    def __init__(self, thread_name: str, call_soon: Callable[[Callback], None]) -> None:
        self._call_soon = call_soon
        self._tasks: queue.Queue[Callback | None] = queue.Queue()
        self._pending_keys: set[Hashable] = set()
        self._thread = threading.Thread(target=self._run, name=thread_name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit_task(
        self, key: Hashable, task: Callable[[], ResultT], on_result: Callable[[ResultT], object] | None = None
    ) -> None:
        """Queue `task`, unless a task with the same `key` is pending."""
        if key not in self._pending_keys:
            self._pending_keys.add(key)
            self._tasks.put(partial(self._run_task, key, task, on_result))

    def close(self, timeout_s: float) -> None:
        self._tasks.put(None)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        for task in iter(self._tasks.get, None):
            task()

    def _run_task(
        self, key: Hashable, task: Callable[[], ResultT], on_result: Callable[[ResultT], object] | None
    ) -> None:
        try:
            result = task()
        except Exception as error:
            self._call_soon(partial(_raise_error, error))  # The link thread logs and reports it.
        else:
            if on_result:
                self._call_soon(partial(on_result, result))
        self._call_soon(partial(self._pending_keys.discard, key))


class OutboxStore:
    """Holds the outboxes of `drone`'s flights in `log_dir`, refills them from disk and saves their cursors.

    `call_soon` schedules a callback on the link thread, which is the only thread that may use this class.
    """

    def __init__(self, log_dir: Path, drone: str, call_soon: Callable[[Callback], None]) -> None:
        self._log_dir = log_dir
        self._drone = drone
        self._log: FlightLogWriter | None = None
        self._saved_cursors: dict[str, dict[str, int]] = {}
        self._is_save_failing = False
        self.outboxes: dict[str, Outbox] = {}
        """By flight ID, newest flight first."""
        # Two workers, so that scanning hours of log does not delay the crop of a new find.
        self._log_worker = _IoWorker("link-log", call_soon)
        self._file_worker = _IoWorker("link-files", call_soon)

    def start(self) -> None:
        """Start the workers, and scan the log directory for earlier flights with unacknowledged records."""
        self._log_worker.start()
        self._file_worker.start()
        scan = partial(_scan_undelivered_flights, self._log_dir, self._drone)
        self._file_worker.submit_task("scan", scan, self._add_undelivered_flights)

    def open_outbox(self, log: FlightLogWriter, on_annotation_ids: Callable[[list[str]], None]) -> Outbox:
        """Create the outbox of `log`. `on_annotation_ids` receives the annotation IDs of its earlier legs."""
        self._log = log
        outbox = Outbox(log.directory, log.leg * LEG_SPAN, log.flight.utc_s)
        outbox.add_record(log.flight)
        self.outboxes.pop(outbox.flight_id, None)
        self.outboxes = {outbox.flight_id: outbox} | self.outboxes
        if log.leg:
            self._file_worker.submit_task(
                (outbox, "cursors"),
                partial(_read_cursors, log.directory, self._drone),
                lambda cursors: outbox.restore_cursors(cursors or {}),
            )
            read_ids = partial(_read_annotation_ids, log.directory)
            self._log_worker.submit_task((outbox, "annotations"), read_ids, on_annotation_ids)
        else:
            on_annotation_ids([])
            self.save_cursors(is_flying=True)
        return outbox

    def list_active_outboxes(self) -> list[Outbox]:
        """Return the newest `MAX_ACTIVE_FLIGHTS` outboxes that have unacknowledged records."""
        return [outbox for outbox in self.outboxes.values() if not outbox.is_delivered][:MAX_ACTIVE_FLIGHTS]

    def refill_outboxes(self) -> None:
        """Start loading the evicted records and the images that are to be sent next."""
        for outbox in self.list_active_outboxes():
            log = self._get_attached_log(outbox)
            for queue_name in outbox.queues:
                self._reload_gap(outbox, queue_name, log.synced_seq if log else END_OF_LOG_SEQ)
            self._prefetch_images(outbox, log)

    def save_cursors(self, is_flying: bool) -> None:
        """Write the cursors that changed, and release the outboxes of ended, fully delivered flights."""
        for flight_id, outbox in list(self.outboxes.items()):
            is_in_progress = is_flying and self._get_attached_log(outbox) is not None
            if outbox.is_delivered and not is_in_progress:
                logger.info("Flight %s: the station has acknowledged every record", flight_id)
                del self.outboxes[flight_id]
                self._saved_cursors.pop(flight_id, None)
                self._file_worker.submit_task((outbox, "delete"), partial(_delete_cursors, outbox.directory))
            elif (cursors := outbox.compute_cursors()) != self._saved_cursors.get(flight_id):
                self._saved_cursors[flight_id] = cursors
                write = partial(self._write_cursors, outbox.directory, cursors)
                self._file_worker.submit_task((outbox, "save"), write)

    def close(self, timeout_s: float) -> None:
        """Stop the workers, waiting up to `timeout_s` for pending writes."""
        self._log_worker.close(0)
        self._file_worker.close(timeout_s)

    def _get_attached_log(self, outbox: Outbox) -> FlightLogWriter | None:
        return self._log if self._log and self._log.directory == outbox.directory else None

    def _add_undelivered_flights(self, outboxes: list[Outbox]) -> None:
        for outbox in outboxes:
            if outbox.flight_id not in self.outboxes:
                logger.info("Flight %s: resuming delivery to the station", outbox.flight_id)
                self.outboxes[outbox.flight_id] = outbox
                self._saved_cursors[outbox.flight_id] = outbox.compute_cursors()

    def _reload_gap(self, outbox: Outbox, queue_name: str, synced_seq: int) -> None:
        gap = outbox.gaps.get(queue_name)
        if not gap or gap.after_seq >= synced_seq or not (limit := outbox.get_reload_limit(queue_name)):
            return
        synced_range = SequenceRange(gap.after_seq, min(gap.last_seq, synced_seq))

        def requeue_records(result: tuple[list[AnyRecord], int]) -> None:
            records, scanned_seq = result
            current_gap = outbox.gaps.get(queue_name)
            # If the start of the gap moved during the read, the result is stale.
            if current_gap and current_gap.after_seq == synced_range.after_seq:
                outbox.shrink_gap(queue_name, scanned_seq)
                for record in records:
                    outbox.add_record(record)

        read = partial(_read_queue_records, outbox.directory, queue_name, synced_range, limit)
        self._log_worker.submit_task((outbox, queue_name), read, requeue_records)

    def _prefetch_images(self, outbox: Outbox, log: FlightLogWriter | None) -> None:
        records = [
            record
            for queue_name in IMAGE_QUEUES
            for record in outbox.list_in_sending_order(queue_name)[:IMAGE_PREFETCH_COUNT]
        ]
        outbox.jpegs = {
            record.seq: outbox.jpegs[record.seq] for record in records if record.seq in outbox.jpegs
        }
        for record in records:
            if isinstance(record, ImageRecord) and record.seq not in outbox.jpegs:
                read = partial(log.read_image if log else partial(_read_image, outbox.directory), record.name)
                self._file_worker.submit_task(
                    (outbox, record.seq), read, partial(_cache_image, outbox, record)
                )

    def _write_cursors(self, directory: Path, cursors: dict[str, int]) -> None:
        """Write `outbox.json` on the file worker. Failures are only logged: the flight log reports them."""
        contents = msgspec.json.encode(AckCursors(CURSOR_FORMAT, self._drone, cursors))
        try:
            if directory.is_dir():  # Do not recreate the directory of a flight deleted after its upload.
                write_atomic(directory / CURSOR_FILE, contents)
        except InputError:
            level = logging.DEBUG if self._is_save_failing else logging.WARNING
            logger.log(level, "Cannot write %s", directory / CURSOR_FILE, exc_info=True)
            self._is_save_failing = True
        else:
            self._is_save_failing = False


def _raise_error(error: Exception) -> None:
    raise error


def _cache_image(outbox: Outbox, record: ImageRecord, jpeg: bytes | None) -> None:
    """Store `jpeg` for sending. None means that the file is missing, as when the disk was full."""
    if jpeg is None:
        logger.warning(
            "Flight %s: dropped record seq=%d from the outbox: image %s is unavailable",
            outbox.flight_id,
            record.seq,
            record.name,
        )
        outbox.remove_records([record.seq])
    else:
        outbox.jpegs[record.seq] = jpeg


def _read_image(directory: Path, name: str) -> bytes | None:
    try:
        return read_bytes(get_image_path(directory, name))
    except InputError:
        logger.debug("Cannot read image %s in %s", name, directory, exc_info=True)
        return None


def _read_queue_records(
    directory: Path, queue_name: str, seq_range: SequenceRange, limit: int
) -> tuple[list[AnyRecord], int]:
    """Return the queue's first `limit` records in `seq_range`, and the sequence number scanned up to.

    A deleted or unreadable log counts as scanned to the end of `seq_range`.
    """
    records = []
    try:
        for record in read_records(directory, seq_range.after_seq):
            if record.seq > seq_range.last_seq:
                break
            if get_queue_name(record) == queue_name or (
                queue_name in SPOT_CHECK_QUEUES and is_ground_truth_label(record)
            ):
                records.append(record)
                if len(records) == limit:
                    return records, record.seq
    except (InputError, OSError):
        logger.exception(
            "Flight %s: cannot read the log; dropped the unread records of queue %r after seq=%d",
            directory.name,
            queue_name,
            seq_range.after_seq,
        )
    return records, seq_range.last_seq


def _read_annotation_ids(directory: Path) -> list[str]:
    return [record.id for record in read_records(directory) if isinstance(record, CrewRecord) and record.id]


def _read_cursors(directory: Path, drone: str) -> dict[str, int] | None:
    """Return the saved cursors: None for another drone's flight, and empty if the file is unusable."""
    path = directory / CURSOR_FILE
    try:
        saved = msgspec.json.decode(read_bytes(path), type=AckCursors)
    except (InputError, msgspec.DecodeError):
        logger.warning("Cannot read %s: the flight's records will be sent again", path, exc_info=True)
        return {}
    if saved.drone != drone:
        return None
    if saved.format != CURSOR_FORMAT:
        logger.warning(
            "%s has format %d, not %d: the flight's records will be sent again",
            path,
            saved.format,
            CURSOR_FORMAT,
        )
        return {}
    return saved.acknowledged


def _scan_undelivered_flights(log_dir: Path, drone: str) -> list[Outbox]:
    """Return the outboxes of `drone`'s flights that have `outbox.json`, newest first."""
    outboxes = []
    for directory in sorted((path.parent for path in log_dir.glob(f"*/{CURSOR_FILE}")), reverse=True):
        if (cursors := _read_cursors(directory, drone)) is not None:
            outboxes.append(Outbox(directory, END_OF_LOG_SEQ, _read_start_utc_s(directory)))
            outboxes[-1].restore_cursors(cursors)
    return outboxes


def _read_start_utc_s(directory: Path) -> float | None:
    try:
        return read_flight_header(directory).utc_s
    except (InputError, OSError):
        logger.warning("Cannot read the flight header in %s", directory, exc_info=True)
        return None


def _delete_cursors(directory: Path) -> None:
    try:
        (directory / CURSOR_FILE).unlink(missing_ok=True)
    except OSError:
        logger.warning("Cannot delete %s", directory / CURSOR_FILE, exc_info=True)
