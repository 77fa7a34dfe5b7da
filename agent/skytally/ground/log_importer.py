"""Imports the records that MQTT did not deliver from logs uploaded or copied into the station's directory.

- A find made out of radio range must become an alert. So a log contributes every record that its drone would
  have sent, and each is ingested once, from whichever source delivers it first.
- A log that is altered or has an untrusted key contributes the finds with valid signatures, and no metrics or
  track. It is imported again when its key is accepted. A log signed with a different key than the received
  checkpoints contributes nothing: it could occupy genuine sequence numbers.
- A log is read again only if its files or the station's version change. Logs are read in the order of their
  start times, the latest first, so that an archive that is copied in does not delay or define the search.
"""

import logging
import math
import threading
import time
from itertools import filterfalse, takewhile
from pathlib import Path

from skytally import __version__
from skytally.audit.log_verifier import LogVerifier, read_verified_image
from skytally.audit.settings import AuditSettings
from skytally.common.errors import InputError
from skytally.common.files import compute_sha256
from skytally.flightlog.directory import is_write_locked, list_flights, list_log_files
from skytally.flightlog.reader import read_flight_header
from skytally.ground.database_rows import ImportedLog
from skytally.ground.drone_keys import DroneKey
from skytally.ground.mqtt_service import FAULT_DISPLAY_S
from skytally.ground.state import StationState
from skytally.ground.validation import validate_record, validate_seq
from skytally.link.outbox import SPOT_CHECK_QUEUES, get_queue_name, is_ground_truth_label
from skytally.link.protocol import InvalidMessageError, validate_message_id
from skytally.schema.messages import StationEvidence
from skytally.schema.records import AnyRecord, ImageRecord, TrackPoint

logger = logging.getLogger(__name__)

SCAN_INTERVAL_S = 1.0


class LogImporter:
    """Scans `flights_directory` on its own thread, and imports new or changed logs into `state`."""

    def __init__(self, state: StationState, flights_directory: Path) -> None:
        self._state = state
        self._flights_directory = flights_directory
        self._logs = state.database.read_imported_logs()
        """By directory name. A failed import is recorded only here, so a restart repeats it."""
        self._sealed_directories: set[Path] = set()
        """Those that need no further scan. Any other log may be a copy in progress."""
        self._queue: dict[Path, float] = {}
        """The start time of each log that awaits import."""
        self._scanned_s = -math.inf
        self._faults: dict[Path, tuple[str, float]] = {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="log-importer", daemon=True)

    @property
    def fault_messages(self) -> list[str]:
        """The import failures of the last `FAULT_DISPLAY_S` seconds, for the crew."""
        now_s = time.monotonic()
        return [text for text, failed_s in list(self._faults.values()) if now_s - failed_s < FAULT_DISPLAY_S]

    def list_logs(self) -> dict[Path, ImportedLog]:
        """Return the logs that have been imported, by directory. Thread-safe."""
        return {self._flights_directory / name: log for name, log in self._logs.copy().items()}

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop_event.wait(0 if self.import_next_log() else SCAN_INTERVAL_S):
            pass

    def import_next_log(self) -> bool:
        """Import one new or changed log. Return False if there is none."""
        directory, exception = None, None
        try:
            directory = self._find_changed_log()
            reason = self._import_log(directory) if directory else ""
        except Exception as error:  # One log must neither stop the thread nor fail silently.
            reason, exception = str(error).removeprefix(f"{directory}: "), error
        path = directory or self._flights_directory
        previous_message, _ = self._faults.pop(path, ("", 0.0))
        if reason:
            message = f"Alerts may be missing from {path.name}: {reason}."
            self._faults[path] = message, time.monotonic()
            if message != previous_message:
                logger.warning("Incomplete import of %s: %s", path, reason, exc_info=exception)
        return directory is not None

    def _find_changed_log(self) -> Path | None:
        if not self._queue or time.monotonic() - self._scanned_s >= SCAN_INTERVAL_S:
            self._scan_directories()
            self._scanned_s = time.monotonic()
        if directory := max(self._queue, key=self._queue.__getitem__, default=None):
            del self._queue[directory]
        return directory

    def _scan_directories(self) -> None:
        """Queue each log that is new or changed, or whose key has become trusted."""
        directories = set(list_flights(self._flights_directory))
        self._sealed_directories &= directories
        self._queue = {directory: self._queue[directory] for directory in self._queue.keys() & directories}
        trusted_keys = set(self._state.drone_keys.list_keys(trusted=True))
        for name in [name for name, log in self._logs.items() if log.untrusted_key in trusted_keys]:
            del self._logs[name]
            self._sealed_directories.discard(self._flights_directory / name)
        for directory in filterfalse(
            is_write_locked, directories - self._sealed_directories - self._queue.keys()
        ):
            log = self._logs.get(directory.name)
            if log is None or log.digest != _compute_digest(directory):
                self._queue[directory] = _read_start_utc_s(directory)
            elif log.is_sealed:
                self._sealed_directories.add(directory)

    def _import_log(self, directory: Path) -> str:
        """Import the log in `directory`. Return why finds may be missing, or an empty string."""
        log = self._logs[directory.name] = ImportedLog(_compute_digest(directory))
        header = read_flight_header(directory)
        validate_message_id(header.drone, "the drone name")
        stored_seqs, checkpoints = self._state.read_seqs_and_checkpoints(header)
        trusted_keys = self._state.drone_keys.get_trusted_keys(header.drone)
        evidence = StationEvidence(heads=checkpoints, trusted_keys=trusted_keys)
        verifier = LogVerifier(directory, AuditSettings(), evidence)
        if checkpoints and verifier.public_key_hex not in {checkpoint.key for checkpoint in checkpoints}:
            raise InputError("its log is not signed with the key that was received in flight")
        reason = ""
        records = self._select_records(verifier)
        new_records = [record for record in records if record.seq not in stored_seqs]
        logger.info("Importing %d records from %s", len(new_records), directory)
        for record in takewhile(self._is_running, new_records):
            jpeg = read_verified_image(directory, record) if isinstance(record, ImageRecord) else b""
            if jpeg is not None:
                try:
                    validate_seq(record.seq)
                    validate_record(record, jpeg)
                    self._state.import_record(header, record, jpeg)
                except InvalidMessageError as error:
                    reason = f"the station cannot use record {record.seq}: {error}"
                    logger.debug("%s: %s", directory, reason)
        log.is_sealed = verifier.integrity == "sealed"
        log.last_track_seq = max((entry.seq for entry in records if isinstance(entry, TrackPoint)), default=0)
        with self._state.lock:
            row = self._state.registry.find_row(header.drone, header.flight_id, header.utc_s)
        log.flight_key = row.key if row else None
        key = DroneKey(header.drone, verifier.public_key_hex)
        log.untrusted_key = None if verifier.is_key_trusted else key
        if not reason and self._is_running(header):
            self._state.database.put_imported_log(directory.name, log)
        self._state.commit_and_unload()
        if not verifier.is_key_trusted and self._is_running(header):
            self._state.drone_keys.record_key(key, is_authenticated=False)
            reason = reason or "its key is not trusted, so only its finds are shown. See `skytally keys`"
        is_faulty = verifier.integrity == "altered" or not verifier.has_all_records
        return f"its log is {verifier.integrity}; see its report" if is_faulty else reason

    def _select_records(self, verifier: LogVerifier) -> list[AnyRecord]:
        """Return the header and the verified records that the drone would have sent to the station."""
        records: list[AnyRecord] = []
        needs_crew_labels = True
        for record in takewhile(self._is_running, verifier.iter_verified_records()):
            needs_crew_labels = needs_crew_labels and not is_ground_truth_label(record)
            if get_queue_name(record):
                records.append(record)
        if verifier.no_verdict_reason:
            records = [record for record in records if get_queue_name(record) in ("finds", "crops")]
        if not needs_crew_labels:
            records = [record for record in records if get_queue_name(record) not in SPOT_CHECK_QUEUES]
        return [verifier.header, *records]

    def _is_running(self, _record: AnyRecord) -> bool:
        return not self._stop_event.is_set()


def _compute_digest(directory: Path) -> str:
    """Return `ImportedLog.digest`. Sizes alone are not enough: Windows preallocates a copy."""
    stats = ((directory / name).stat() for name in list_log_files(directory))
    return compute_sha256(repr([__version__, *((stat.st_size, stat.st_mtime_ns) for stat in stats)]).encode())


def _read_start_utc_s(directory: Path) -> float:
    """Return the log's start time, or infinity if its header is unreadable, which its import then reports."""
    try:
        return read_flight_header(directory).utc_s
    except (InputError, OSError):
        logger.debug("Cannot read the header of %s", directory, exc_info=True)
        return math.inf
