"""The station's shared state, guarded by one lock, and the operations that update and persist it.

Every update is also written to the database, from which a restart rebuilds the same state. No thread
commits while it holds the lock, so a slow disk does not block the page.
"""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from skytally.common.clock import get_utc_s
from skytally.ground.database import StationDatabase, check_station_directory
from skytally.ground.database_rows import SubmittedAnnotation
from skytally.ground.drone_keys import DroneKeyStore
from skytally.ground.drone_status import DroneStatusTracker
from skytally.ground.flight_registry import FlightRegistry
from skytally.ground.flight_state import FlightState, hash_record
from skytally.link.protocol import InvalidMessageError, validate_message_id
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.messages import StationEvidence, StatusMessage, SummaryMessage
from skytally.schema.records import AnyRecord, FlightHeader, Label, Review

logger = logging.getLogger(__name__)

MAX_DRONES = 500
_MAX_REASON_LENGTH = 300


class StationState:
    """All drones and flights. Hold `lock` to use an attribute, or a method that does not acquire it."""

    def __init__(self, database: StationDatabase) -> None:
        self.lock = threading.RLock()
        self.database = database
        self.run_id = secrets.token_hex(4)
        self.registry = FlightRegistry(database)
        self.flights = self.registry.flights
        self.drone_keys = DroneKeyStore(database.path.parent)
        self.drone_keys.migrate_database(database)
        self.drones: dict[str, DroneStatusTracker] = {}
        self.rejection_count = 0
        """The number of rejected messages and logins."""
        self.recent_rejections: deque[str] = deque(maxlen=5)
        self.tak_fault_message = ""
        """Why the TAK output is down. Needs no lock."""
        self._restore_statuses()

    def _restore_statuses(self) -> None:
        for status, received_utc_s in self.database.read_statuses():
            if received_utc_s >= self.registry.visible_from_utc_s:
                age_s = get_utc_s() - received_utc_s
                sent_s = time.monotonic() - age_s if age_s >= 0 else None
                self.drones[status.drone] = DroneStatusTracker(status, sent_s)
                if flight := self.find_flight(status):
                    flight.verdict_details = status.judgement

    @property
    def view_id(self) -> str:
        """Changes with each restart and each new search, when a page must discard what it has."""
        return f"{self.run_id}-{self.registry.searches.current.number}"

    def commit_and_unload(self) -> None:
        """Save all buffered rows, then unload the flights that are no longer needed. Acquires `lock`."""
        self.database.commit()
        with self.lock:
            self.registry.unload_earlier_flights()

    def record_rejection(self, reason: str) -> None:
        """Count and log a rejection; a recently repeated `reason` is logged at DEBUG. Acquires `lock`."""
        reason = reason[:_MAX_REASON_LENGTH]
        with self.lock:
            level = logging.DEBUG if reason in self.recent_rejections else logging.WARNING
            self.rejection_count += 1
            self.recent_rejections.append(reason)
        logger.log(level, "Rejected: %r", reason)

    def find_flight(self, status: StatusMessage) -> FlightState | None:
        """Return the flight that `status` refers to, if it is loaded."""
        row = self.registry.find_row(status.drone, status.flight_id or "", status.began_utc_s)
        return self.flights.get(row.key) if row else None

    def iter_live_flights(self, now_s: float) -> Iterator[FlightState]:
        """Yield the flights whose drones are flying and connected, and so can receive annotations."""
        for drone in self.drones.values():
            is_live = drone.status.state == "flying" and drone.get_link_state(now_s) == "live"
            if is_live and (flight := self.find_flight(drone.status)):
                yield flight

    def ingest_status(self, status: StatusMessage, is_retained: bool, now_s: float) -> bool:
        """Apply `status` and return whether it is new and came directly from the drone.

        Raises `InvalidMessageError` if its flight ID is invalid or a limit on drones or flights is exceeded.
        """
        if status.drone not in self.drones and len(self.drones) >= MAX_DRONES:
            raise InvalidMessageError(f"drone {status.drone} exceeds the limit of {MAX_DRONES} drones")
        if status.flight_id is not None:
            validate_message_id(status.flight_id, "the flight ID")
        drone = self.drones.setdefault(status.drone, DroneStatusTracker(status))
        was_live = drone.get_link_state(now_s) == "live"
        if is_retained or not drone.update_status(status, self.run_id, now_s):
            return False
        if not was_live and drone.get_link_state(now_s) == "live":
            logger.info("Drone %s is connected, in state %s", status.drone, status.state)
        self.database.put_status(status, get_utc_s())
        row = self.registry.find_row(status.drone, status.flight_id or "", status.began_utc_s)
        is_archived = row is not None and not self.registry.searches.is_current(row.key)
        if status.flight_id is not None and (status.state == "flying" or not is_archived):
            flight = self.registry.get_or_create_flight(status.drone, status.flight_id, status.began_utc_s)
            if status.state == "flying":
                self.registry.mark_flying(flight)
            flight.verdict_details = status.judgement
            self.registry.flight_changes.mark_changed(flight.row.key)
        return True

    def ingest_record(
        self,
        drone: str,
        flight_id: str,
        record: AnyRecord,
        jpeg: bytes = b"",
        start_utc_s: float | None = None,
    ) -> None:
        """Apply and store `record` and its image `jpeg` in the flight that began at `start_utc_s`.

        A duplicate is ignored. Raises `InvalidMessageError` if the flight has other content at `record.seq`.
        """
        if isinstance(record, FlightHeader):
            start_utc_s = record.utc_s
        flight = self.registry.get_or_create_flight(drone, flight_id, start_utc_s)
        if record.seq in flight.record_hashes:
            if flight.record_hashes[record.seq] != hash_record(record):
                raise InvalidMessageError(
                    f"flight {flight_id} already has a different record with seq={record.seq}. "
                    "If two aircraft use this name, give each its own with --drone"
                )
        else:
            self.registry.apply_record(flight, record)
            if jpeg:  # The image is written first, because a stored record is never ingested again.
                self.database.put_image(flight.row.key, record.seq, jpeg)
            self.database.put_record(flight.row.key, record)

    def import_record(self, header: FlightHeader, record: AnyRecord, jpeg: bytes) -> None:
        """Ingest `record` from the log file that starts with `header`. Acquires `lock`."""
        with self.lock:
            self.ingest_record(header.drone, header.flight_id, record, jpeg, header.utc_s)

    def ingest_summary(self, message: SummaryMessage) -> None:
        flight = self.registry.get_or_create_flight(message.drone, message.flight_id, message.began_utc_s)
        if flight.apply_summary(message):
            self.database.put_summary(flight.row.key, message)
            self.registry.flight_changes.mark_changed(flight.row.key)

    def ingest_submission(self, flight: FlightState, submission: SubmittedAnnotation) -> None:
        """Apply and store a new annotation, or the updated delivery status of an existing one."""
        flight.apply_submission(submission)
        self.database.put_submission(flight.row.key, submission)
        self.registry.flight_changes.mark_changed(flight.row.key)

    def read_seqs_and_checkpoints(self, header: FlightHeader) -> tuple[set[int], list[Checkpoint]]:
        """Return what is stored of the flight `header`, without loading it onto the page. Acquires `lock`."""
        with self.lock:
            row = self.registry.find_row(header.drone, header.flight_id, header.utc_s)
        if row is None:
            return set(), []
        seqs = {record.seq for record in self.database.read_records(row.key)}
        return seqs, self.database.read_checkpoints(row.key)

    def build_evidence(self, drone: str, flight_id: str, start_utc_s: float) -> StationEvidence:
        """Return a flight's checkpoints and annotations, and its drone's trusted keys. Acquires `lock`.

        If no flight matches, return the checkpoints of every flight with `flight_id`, so that a log with
        an altered drone name or start time is still checked against them.
        """
        with self.lock:
            match = self.registry.find_row(drone, flight_id, start_utc_s)
            rows = [match] if match else self.registry.list_rows(flight_id)
            annotations = self._list_annotations(match.key) if match else []
            return StationEvidence(
                heads=[checkpoint for row in rows for checkpoint in self.database.read_checkpoints(row.key)],
                labels=[annotation for annotation in annotations if isinstance(annotation, Label)],
                reviews=[annotation for annotation in annotations if isinstance(annotation, Review)],
                trusted_keys=self.drone_keys.get_trusted_keys(drone),
                radio_names=self.registry.radio_names.get_flight_names(match.key) if match else {},
            )

    def _list_annotations(self, flight_key: int) -> list[Label | Review]:
        """Return a flight's submitted annotations, without loading an archived flight onto the page."""
        if flight := self.flights.get(flight_key):
            return flight.delivery.list_submitted()
        return [submission.annotation for submission in self.database.read_submissions(flight_key)]


def read_station_evidence(station_directory: Path, header: FlightHeader) -> StationEvidence:
    """Read the evidence for the flight `header` from the directory of a stopped station.

    Raises `InputError` if the database is missing, invalid or in use.
    """
    check_station_directory(station_directory)
    with closing(StationDatabase(station_directory)) as database:
        return StationState(database).build_evidence(header.drone, header.flight_id, header.utc_s)
