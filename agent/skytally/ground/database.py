"""The station's SQLite database. Rows hold the JSON of schema/ as received, and indexes over it.

- Writes are buffered in memory until `commit` syncs them together. Nothing is acknowledged before that.
- If the disk fails, writes stay buffered until the next commit, so the crew still receives alerts.
- One station locks the file exclusively. All methods are thread-safe, and no `put_*` waits for the disk.
"""

import logging
import os
import sqlite3
import threading
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from skytally.common.errors import InputError
from skytally.ground.database_rows import (
    FlightIndexRow,
    FlightRow,
    ImportedLog,
    ReviewContext,
    SearchPlan,
    SearchRow,
    SpotCheckAnswer,
    StatusRow,
    SubmittedAnnotation,
)
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.messages import StatusMessage, SummaryMessage
from skytally.schema.records import AnyRecord, Label, Review

logger = logging.getLogger(__name__)

DATABASE_FILE = "station.db"
DATABASE_FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"Skyt", "big")
_SCHEMA_SQL = f"""
BEGIN;
CREATE TABLE flights (
    key INTEGER PRIMARY KEY, drone TEXT, flight_id TEXT, began_utc_s REAL, heard_utc_s REAL
);
CREATE TABLE records (flight INTEGER, seq INTEGER, body TEXT, PRIMARY KEY (flight, seq));
CREATE TABLE pictures (flight INTEGER, seq INTEGER, jpeg BLOB, PRIMARY KEY (flight, seq));
CREATE TABLE summaries (flight INTEGER, t_s REAL, body TEXT, PRIMARY KEY (flight, t_s));
CREATE TABLE heads (flight INTEGER, signature TEXT, body TEXT, PRIMARY KEY (flight, signature));
CREATE TABLE answers (id TEXT PRIMARY KEY, flight INTEGER, body TEXT, logged INTEGER, declined TEXT);
CREATE TABLE statuses (drone TEXT PRIMARY KEY, body TEXT, heard_utc_s REAL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {DATABASE_FORMAT};
COMMIT;
"""
_ADDED_TABLES_SQL = """
CREATE TABLE IF NOT EXISTS radio_names (
    flight INTEGER, find INTEGER, serial INTEGER, PRIMARY KEY (flight, find)
);
CREATE TABLE IF NOT EXISTS review_contexts (flight INTEGER, id TEXT, body TEXT, PRIMARY KEY (flight, id));
CREATE TABLE IF NOT EXISTS leases (client TEXT PRIMARY KEY, flight INTEGER, frame INTEGER);
CREATE TABLE IF NOT EXISTS spot_check_answers (
    flight INTEGER, frame INTEGER, body TEXT, PRIMARY KEY (flight, frame)
);
CREATE TABLE IF NOT EXISTS searches (
    number INTEGER PRIMARY KEY, requested_utc_s REAL, first_utc_s REAL, last_utc_s REAL
);
CREATE TABLE IF NOT EXISTS flight_index (
    flight INTEGER PRIMARY KEY, search INTEGER, unreviewed_count INTEGER, confirmed_count INTEGER
);
CREATE TABLE IF NOT EXISTS search_plans (search INTEGER PRIMARY KEY, body TEXT);
CREATE TABLE IF NOT EXISTS imported_logs (name BLOB PRIMARY KEY, body TEXT);
"""
"""Tables that a format 1 database may lack. Earlier versions ignore them, so the format is unchanged."""

_FLIGHT_KEY_COLUMNS: dict[object, int] = {
    "answers": 1,
    **dict.fromkeys(("records", "summaries", "review_contexts", "spot_check_answers", "radio_names"), 0),
}
"""The tables from which a flight is loaded, and the index of their flight key."""

_RECORD_DECODER: "msgspec.json.Decoder[AnyRecord]" = msgspec.json.Decoder(AnyRecord)
_ANNOTATION_DECODER: "msgspec.json.Decoder[Label | Review]" = msgspec.json.Decoder(Label | Review)
_SUMMARY_DECODER = msgspec.json.Decoder(SummaryMessage)
_CHECKPOINT_DECODER = msgspec.json.Decoder(Checkpoint)
_STATUS_DECODER = msgspec.json.Decoder(StatusMessage)
_REVIEW_CONTEXT_DECODER = msgspec.json.Decoder(ReviewContext)
_IMPORTED_LOG_DECODER = msgspec.json.Decoder(ImportedLog)
_SEARCH_PLAN_DECODER = msgspec.json.Decoder(SearchPlan)
_ANSWERS_DECODER = msgspec.json.Decoder(dict[str, SpotCheckAnswer])

T = TypeVar("T")


class StationDatabase:
    """The database in `directory`. Opening and reading raise `InputError` if it is invalid or in use."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / DATABASE_FILE
        self.fault_message = ""
        """Why the last commit failed, for the crew; empty if it succeeded."""
        self._pending_rows: dict[tuple[object, ...], tuple[object, ...]] = {}
        """By table name and primary key."""
        self._pending_lock, self._disk_lock = threading.Lock(), threading.RLock()
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self.path, timeout=0.5, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot open {self.path}: {error}") from error
        try:
            self._lock_and_initialize()
        except (sqlite3.Error, InputError) as error:
            self._connection.close()
            cause = "another station is using it" if "locked" in str(error) else error
            raise InputError(f"{self.path}: {cause}") from error

    def _lock_and_initialize(self) -> None:
        connection = self._connection
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        if connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            connection.executescript(_SCHEMA_SQL)
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise InputError("not a Skytally station's database")
        if (file_format := connection.execute("PRAGMA user_version").fetchone()[0]) != DATABASE_FORMAT:
            raise InputError(f"format {file_format}, where this Skytally reads format {DATABASE_FORMAT}")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN IMMEDIATE; COMMIT"
        )
        connection.executescript(_ADDED_TABLES_SQL)

    def close(self) -> None:
        if not self.commit():
            logger.error("Closing %s with %d unsaved rows", self.path, len(self._pending_rows))
        self._connection.close()

    def commit(self) -> bool:
        """Write and sync all buffered rows, and return whether that succeeded."""
        with self._disk_lock:
            with self._pending_lock:
                rows, self._pending_rows = self._pending_rows, {}
            try:
                with self._connection:
                    for (table, *_), row in rows.items():
                        placeholders = ", ".join("?" * len(row))
                        self._connection.execute(f"REPLACE INTO {table} VALUES ({placeholders})", row)
            except sqlite3.Error as error:
                if not self.fault_message:
                    logger.warning("Cannot write to %s; buffering rows in memory", self.path, exc_info=True)
                self.fault_message = (
                    f"The station cannot save to {self.path} ({error}). Free some disk space."
                )
                with self._pending_lock:
                    self._pending_rows = rows | self._pending_rows
                return False
            if self.fault_message:
                logger.info("Writing to %s has resumed", self.path)
            self.fault_message = ""
            return True

    def _put_row(self, table: str, row: tuple[object, ...], key_column_count: int = 1) -> None:
        with self._pending_lock:
            self._pending_rows[(table, *row[:key_column_count])] = row

    def put_flight(self, row: FlightRow) -> None:
        self._put_row("flights", msgspec.structs.astuple(row))

    def put_record(self, flight_key: int, record: AnyRecord) -> None:
        self._put_row("records", (flight_key, record.seq, _encode_json(record)), key_column_count=2)

    def put_image(self, flight_key: int, seq: int, jpeg: bytes) -> None:
        self._put_row("pictures", (flight_key, seq, jpeg), key_column_count=2)

    def put_summary(self, flight_key: int, message: SummaryMessage) -> None:
        self._put_row("summaries", (flight_key, message.t_s, _encode_json(message)), key_column_count=2)

    def put_checkpoint(self, flight_key: int, checkpoint: Checkpoint) -> None:
        self._put_row(
            "heads", (flight_key, checkpoint.signature, _encode_json(checkpoint)), key_column_count=2
        )

    def put_submission(self, flight_key: int, submission: SubmittedAnnotation) -> None:
        annotation, is_logged, reason = (
            submission.annotation,
            submission.is_logged,
            submission.rejection_reason,
        )
        self._put_row("answers", (annotation.id, flight_key, _encode_json(annotation), is_logged, reason))

    def put_review_context(self, flight_key: int, review_id: str, context: ReviewContext) -> None:
        self._put_row("review_contexts", (flight_key, review_id, _encode_json(context)), key_column_count=2)

    def put_radio_serial(self, flight_key: int, find_number: int, serial: int) -> None:
        self._put_row("radio_names", (flight_key, find_number, serial), key_column_count=2)

    def put_status(self, status: StatusMessage, received_utc_s: float) -> None:
        self._put_row("statuses", (status.drone, _encode_json(status), received_utc_s))

    def put_lease(self, client_id: str, flight_key: int | None, frame: int | None) -> None:
        """Store the spot check that `client_id` holds. `flight_key` is None if it holds none."""
        self._put_row("leases", (client_id, flight_key, frame))

    def put_answers(self, flight_key: int, frame: int, answers: dict[str, SpotCheckAnswer]) -> None:
        self._put_row("spot_check_answers", (flight_key, frame, _encode_json(answers)), key_column_count=2)

    def put_search(self, row: SearchRow) -> None:
        self._put_row("searches", msgspec.structs.astuple(row))

    def put_search_plan(self, search_number: int, plan: SearchPlan) -> None:
        self._put_row("search_plans", (search_number, _encode_json(plan)))

    def put_flight_index(self, row: FlightIndexRow) -> None:
        self._put_row("flight_index", msgspec.structs.astuple(row))

    def put_imported_log(self, directory_name: str, log: ImportedLog) -> None:
        self._put_row("imported_logs", (os.fsencode(directory_name), _encode_json(log)))

    def has_unsaved_rows(self, flight_key: int) -> bool:
        """Return whether the flight has buffered content, which the `read_*` methods would omit."""
        with self._disk_lock, self._pending_lock:
            return any(
                row[_FLIGHT_KEY_COLUMNS[table]] == flight_key
                for (table, *_), row in self._pending_rows.items()
                if table in _FLIGHT_KEY_COLUMNS
            )

    def read_last_search(self) -> SearchRow | None:
        rows = self._fetch_rows("SELECT * FROM searches ORDER BY number DESC LIMIT 1")
        return SearchRow(*rows[0]) if rows else None

    def read_last_search_plan(self) -> tuple[int, SearchPlan] | None:
        """Return the number and the plan of the last search that has one."""
        rows = self._fetch_rows("SELECT search, body FROM search_plans ORDER BY search DESC LIMIT 1")
        return (rows[0][0], self._decode_body(rows[0][1], _SEARCH_PLAN_DECODER)) if rows else None

    def read_flight_index(self) -> list[FlightIndexRow]:
        return [FlightIndexRow(*row) for row in self._fetch_rows("SELECT * FROM flight_index")]

    def read_imported_logs(self) -> dict[str, ImportedLog]:
        """Return the imported logs, by directory name."""
        rows = self._fetch_rows("SELECT name, body FROM imported_logs")
        return {os.fsdecode(name): self._decode_body(body, _IMPORTED_LOG_DECODER) for name, body in rows}

    def read_leases(self) -> list[tuple[str, int, int]]:
        """Return the client ID, flight key and frame number of every lease."""
        return self._fetch_rows("SELECT client, flight, frame FROM leases WHERE flight IS NOT NULL")

    def read_answers(self, flight_key: int) -> dict[int, dict[str, SpotCheckAnswer]]:
        """Return the answers to the flight's spot checks, by frame number and then client ID."""
        rows = self._fetch_rows("SELECT frame, body FROM spot_check_answers WHERE flight = ?", flight_key)
        return {frame: self._decode_body(body, _ANSWERS_DECODER) for frame, body in rows}

    def read_flights(self) -> list[FlightRow]:
        return [FlightRow(*row) for row in self._fetch_rows("SELECT * FROM flights ORDER BY key")]

    def read_records(self, flight_key: int) -> list[AnyRecord]:
        rows = self._fetch_rows("SELECT body FROM records WHERE flight = ? ORDER BY seq", flight_key)
        return [self._decode_body(body, _RECORD_DECODER) for (body,) in rows]

    def read_image(self, flight_key: int, seq: int) -> bytes | None:
        """Return the JPEG of the image record `seq`, even if it is not committed yet."""
        with self._disk_lock:
            pending_row = self._pending_rows.get(("pictures", flight_key, seq))
            query = "SELECT jpeg FROM pictures WHERE flight = ? AND seq = ?"
            rows = [pending_row] if pending_row else self._fetch_rows(query, flight_key, seq)
        return next((jpeg for *_, jpeg in rows if isinstance(jpeg, bytes)), None)

    def read_summaries(self, flight_key: int) -> list[SummaryMessage]:
        rows = self._fetch_rows("SELECT body FROM summaries WHERE flight = ? ORDER BY t_s", flight_key)
        return [self._decode_body(body, _SUMMARY_DECODER) for (body,) in rows]

    def read_checkpoints(self, flight_key: int) -> list[Checkpoint]:
        rows = self._fetch_rows("SELECT body FROM heads WHERE flight = ?", flight_key)
        checkpoints = (self._decode_body(body, _CHECKPOINT_DECODER) for (body,) in rows)
        return sorted(checkpoints, key=lambda checkpoint: checkpoint.seq)

    def read_first_checkpoints(self) -> list[tuple[str, Checkpoint]]:
        """Return the drone name and first stored checkpoint of each flight, in the order of arrival."""
        rows = self._fetch_rows(
            "SELECT drone, body FROM heads JOIN flights ON flight = key "
            "WHERE heads.rowid IN (SELECT min(rowid) FROM heads GROUP BY flight) ORDER BY heads.rowid"
        )
        return [(drone, self._decode_body(body, _CHECKPOINT_DECODER)) for drone, body in rows]

    def read_submissions(self, flight_key: int) -> list[SubmittedAnnotation]:
        """Return the flight's submitted annotations, ordered by revision and then time."""
        rows = self._fetch_rows("SELECT body, logged, declined FROM answers WHERE flight = ?", flight_key)
        submissions = [
            SubmittedAnnotation(self._decode_body(body, _ANNOTATION_DECODER), bool(is_logged), reason)
            for body, is_logged, reason in rows
        ]
        return sorted(submissions, key=lambda entry: (entry.annotation.revision, entry.annotation.utc_s))

    def read_review_contexts(self, flight_key: int) -> dict[str, ReviewContext]:
        """Return the flight's review contexts, by review ID."""
        rows = self._fetch_rows("SELECT id, body FROM review_contexts WHERE flight = ?", flight_key)
        return {review_id: self._decode_body(body, _REVIEW_CONTEXT_DECODER) for review_id, body in rows}

    def read_radio_serials(self, flight_key: int) -> dict[int, int]:
        """Return the serials of the flight's radio names, by find number."""
        return dict(self._fetch_rows("SELECT find, serial FROM radio_names WHERE flight = ?", flight_key))

    def read_next_radio_serial(self) -> int:
        return int(self._fetch_rows("SELECT coalesce(max(serial) + 1, 0) FROM radio_names")[0][0])

    def read_statuses(self) -> list[StatusRow]:
        rows = self._fetch_rows("SELECT body, heard_utc_s FROM statuses")
        return [StatusRow(self._decode_body(body, _STATUS_DECODER), utc_s) for body, utc_s in rows]

    def _fetch_rows(self, query: str, *parameters: int) -> list[Any]:
        try:
            with self._disk_lock:
                return self._connection.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise InputError(f"{self.path}: {error}") from error

    def _decode_body(self, body: str, decoder: "msgspec.json.Decoder[T]") -> T:
        try:
            return decoder.decode(body)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.path}: a row is corrupt ({error})") from error


def check_station_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` contains a station's database."""
    if not (directory / DATABASE_FILE).is_file():
        raise InputError(f"{directory}: not a station directory: it has no {DATABASE_FILE}")


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
