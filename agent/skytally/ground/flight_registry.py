"""Resolves the drone name, flight ID and start time of a message to a flight, and loads and tracks flights.

Every flight of the current search is loaded. Any other flight is loaded when a message, an annotation or the
crew opens it, and is unloaded again once `MAX_OPEN_EARLIER_FLIGHTS` others have been opened since, or
`VISIBLE_WINDOW_S` has passed and it has no confirmed find. So memory does not grow with the archive.
"""

import logging
from collections.abc import Callable, Hashable, Iterable
from itertools import takewhile
from typing import Generic, TypeVar

from skytally.common.clock import get_utc_s
from skytally.ground.database import StationDatabase
from skytally.ground.database_rows import FlightRow
from skytally.ground.flight_state import FlightState
from skytally.ground.radio_names import RadioNameTable
from skytally.ground.search_index import SearchIndex
from skytally.link.protocol import InvalidMessageError, validate_message_id
from skytally.schema.records import AnyRecord, Label, TrackPoint

logger = logging.getLogger(__name__)

VISIBLE_WINDOW_S = 3 * 24 * 3600
MAX_OPEN_EARLIER_FLIGHTS = 10
MAX_LOADED_FLIGHTS = 5000
_MIN_CLOCK_STEP_S = 1e-6

K = TypeVar("K", bound=Hashable)


class ChangeFeed(Generic[K]):
    """Keys in the order of their last change. A query costs time proportional to the keys it returns."""

    def __init__(self) -> None:
        self.cursor = 0
        self._cursors: dict[K, int] = {}

    def mark_changed(self, key: K) -> None:
        self.cursor += 1
        self._cursors.pop(key, None)
        self._cursors[key] = self.cursor

    def discard_keys(self, predicate: Callable[[K], bool]) -> None:
        self._cursors = {key: cursor for key, cursor in self._cursors.items() if not predicate(key)}

    def list_changes(self, cursor: int) -> list[K]:
        """Return the keys changed after `cursor`, oldest change first."""
        return list(takewhile(lambda key: self._cursors[key] > cursor, reversed(self._cursors)))[::-1]


class FlightRegistry:
    """An index of all flights in `database`, and the state of the loaded ones. Not thread-safe."""

    def __init__(self, database: StationDatabase) -> None:
        self.flights: dict[int, FlightState] = {}
        """The loaded flights, by database key."""
        self.flight_changes: ChangeFeed[int] = ChangeFeed()
        self.alert_changes: ChangeFeed[tuple[int, int]] = ChangeFeed()
        self.track_points: list[tuple[int, TrackPoint]] = []
        """The flight key and track point, for the current search, in arrival order."""
        self.radio_names = RadioNameTable(database)
        self.searches = SearchIndex(database)
        self._database = database
        self._rows_by_id: dict[str, list[FlightRow]] = {}
        """Flight IDs are not unique. Each list ends with the most recently received flight."""

        rows = sorted(database.read_flights(), key=lambda row: row.received_utc_s)
        self.rows = {row.key: row for row in rows}
        """All stored flights, by database key."""
        self._last_key = max(self.rows, default=0)
        requested_utc_s = self.searches.current.requested_utc_s or 0.0
        self._last_utc_s = max(requested_utc_s, rows[-1].received_utc_s if rows else 0.0)
        for row in rows:
            self._rows_by_id.setdefault(row.flight_id, []).append(row)
            if row.key not in self.searches.entries:  # stored by an earlier release
                self._assign_search(row, is_flying=bool(database.read_checkpoints(row.key)))
        for row in self.list_earlier_rows():
            if self.searches.entries[row.key].unreviewed_count is None:
                self._load_flight(row).update_link_state(False, 0.0)
                database.commit()
                self._unload_flight(row.key)
        open_keys = self._select_open_keys(self.list_earlier_rows())
        for row in rows:
            if row.key in open_keys or self.searches.is_current(row.key):
                self._load_flight(row)

    @property
    def visible_from_utc_s(self) -> float:
        return self._last_utc_s - VISIBLE_WINDOW_S

    def _advance_clock(self) -> float:
        """Return a strictly increasing UTC time, so that a clock set back cannot hide a new flight."""
        self._last_utc_s = max(get_utc_s(), self._last_utc_s + _MIN_CLOCK_STEP_S)
        return self._last_utc_s

    def list_search_flights(self) -> list[FlightState]:
        """Return the flights of the current search, which are always loaded."""
        return [flight for key, flight in self.flights.items() if self.searches.is_current(key)]

    def list_earlier_rows(self) -> list[FlightRow]:
        """Return the flights outside the current search, the last received first."""
        rows = (row for row in self.rows.values() if not self.searches.is_current(row.key))
        return sorted(rows, key=lambda row: -row.received_utc_s)

    def start_search(self) -> None:
        """Start an empty search. A drone in the air brings its flight along with its next status."""
        self.searches.start_search(self._advance_clock())
        self.track_points.clear()

    def add_to_search(self, flight: FlightState) -> None:
        """Make the loaded `flight` part of the current search."""
        if not self.searches.is_current(flight.row.key):
            self.searches.add_flight(flight.row.key)
            self.track_points += [(flight.row.key, point) for point in flight.track_points]

    def mark_flying(self, flight: FlightState) -> None:
        """Make `flight` part of the current search, by the station's clock: its drone's may be wrong."""
        self._assign_search(flight.row, is_flying=True)

    def _assign_search(self, row: FlightRow, *, is_flying: bool) -> None:
        flown_utc_s = row.received_utc_s
        if not is_flying and row.start_utc_s is not None:
            flown_utc_s = min(flown_utc_s, row.start_utc_s)
        previous_search, was_current = self.searches.current, self.searches.is_current(row.key)
        self.searches.assign_flight(row.key, flown_utc_s, is_flying=is_flying)
        if self.searches.current is not previous_search:
            self.track_points.clear()
            was_current = False
        if not was_current and (flight := self.flights.get(row.key)):
            self.track_points += [(row.key, point) for point in flight.track_points]

    def _select_open_keys(self, earlier_rows: Iterable[FlightRow]) -> set[int]:
        """Return the keys of those `earlier_rows` that stay on the page."""
        rows = [
            row
            for row in earlier_rows
            if row.received_utc_s >= (self.searches.current.requested_utc_s or 0.0)
            and (row.received_utc_s >= self.visible_from_utc_s or self._count_alerts(row.key)[1])
        ]
        rows.sort(key=lambda row: (-row.received_utc_s, row.key))
        return {row.key for row in rows[:MAX_OPEN_EARLIER_FLIGHTS]}

    def _count_alerts(self, flight_key: int) -> tuple[int | None, int | None]:
        """Return the flight's numbers of unreviewed and of confirmed alerts."""
        if (flight := self.flights.get(flight_key)) is None:
            entry = self.searches.entries[flight_key]
            return entry.unreviewed_count, entry.confirmed_count
        decisions = [
            flight.review_table.resolve_status(alert).decision for alert in flight.alerts.list_alerts()
        ]
        return len(flight.list_unreviewed_alerts()), decisions.count("confirmed")

    def unload_earlier_flights(self) -> None:
        """Unload the flights that are neither in the current search nor open."""
        rows = [flight.row for key, flight in self.flights.items() if not self.searches.is_current(key)]
        for key in {row.key for row in rows} - self._select_open_keys(rows):
            self._unload_flight(key)

    def _unload_flight(self, flight_key: int) -> None:
        """Unload the flight, unless the database could not restore all of it yet."""
        self.flights[flight_key].update_link_state(False, 0.0)  # creates the alerts of undelivered labels
        if not self._database.has_unsaved_rows(flight_key):
            self.searches.set_counts(flight_key, *self._count_alerts(flight_key))
            del self.flights.pop(flight_key).alerts  # breaks the reference cycles, to free it at once
            self.radio_names.unload_flight(flight_key)
            self.flight_changes.discard_keys(lambda key: key == flight_key)
            self.alert_changes.discard_keys(lambda key: key[0] == flight_key)

    def open_flight(self, flight_key: int) -> FlightState:
        """Return the flight `flight_key`, loaded. Raises `InvalidMessageError` if there is none."""
        if (row := self.rows.get(flight_key)) is None:
            raise InvalidMessageError("There is no such flight.")
        if not self.searches.is_current(flight_key):
            self._mark_received(row)
        return self._load_flight(row)

    def _mark_received(self, row: FlightRow) -> None:
        row.received_utc_s = self._advance_clock()
        self._database.put_flight(row)

    def list_rows(self, flight_id: str) -> list[FlightRow]:
        return self._rows_by_id.get(flight_id, [])

    def list_loaded_flights(self, drone: str, flight_id: str) -> list[FlightState]:
        """Return the loaded flights of `drone` with `flight_id`. They differ in their start times."""
        rows = self.list_rows(flight_id)
        return [self.flights[row.key] for row in rows if row.drone == drone and row.key in self.flights]

    def find_row(self, drone: str, flight_id: str, start_utc_s: float | None) -> FlightRow | None:
        """Return the most recently received matching flight. An unknown start time matches any other."""
        for row in reversed(self.list_rows(flight_id)):
            if row.drone == drone and (start_utc_s is None or row.start_utc_s in (None, start_utc_s)):
                return row
        return None

    def get_or_create_flight(
        self, drone: str, flight_id: str, start_utc_s: float | None = None
    ) -> FlightState:
        """Return the flight that a message refers to, and mark it as the most recently received.

        Raises `InvalidMessageError` if `flight_id` is invalid, or on exceeding `MAX_LOADED_FLIGHTS`.
        """
        row = self.find_row(drone, validate_message_id(flight_id, "the flight ID"), start_utc_s)
        if row is None:
            if len(self.flights) >= MAX_LOADED_FLIGHTS:
                raise InvalidMessageError(
                    f"flight {flight_id} exceeds the limit of {MAX_LOADED_FLIGHTS} flights"
                )
            self._last_key += 1
            row = self.rows[self._last_key] = FlightRow(self._last_key, drone, flight_id, None, 0.0)
            logger.info("New flight %s of drone %s", flight_id, drone)
        if start_utc_s is not None:
            row.start_utc_s = start_utc_s
        self._mark_received(row)
        if row.key not in self.searches.entries:
            self._assign_search(row, is_flying=False)
        self._rows_by_id[flight_id] = [
            *(other for other in self.list_rows(flight_id) if other is not row),
            row,
        ]
        return self._load_flight(row)

    def _load_flight(self, row: FlightRow) -> FlightState:
        """Return the state of the flight in `row`, reading it from the database on first use."""
        if row.key not in self.flights:
            flight: FlightState = FlightState(row, lambda number: self._publish_alert(flight, number))
            self.radio_names.load_flight(row.key)
            self.searches.set_counts(row.key, None, None)
            flight.review_table.contexts = self._database.read_review_contexts(row.key)
            flight.answers = self._database.read_answers(row.key)
            for record in self._database.read_records(row.key):
                self.apply_record(flight, record)
            for submission in self._database.read_submissions(row.key):
                flight.apply_submission(submission)
            for message in self._database.read_summaries(row.key):
                flight.apply_summary(message)
            self._restore_station_finds(flight)
            self.flights[row.key] = flight
            self.flight_changes.mark_changed(row.key)
        return self.flights[row.key]

    def _publish_alert(self, flight: FlightState, number: int) -> None:
        self.radio_names.assign_name(flight.row.key, flight.alerts[number].find_numbers)
        self.alert_changes.mark_changed((flight.row.key, number))

    def _restore_station_finds(self, flight: FlightState) -> None:
        """Recreate the alerts that the station raised from labels, if the drone's finds have not arrived."""
        if any(number not in flight.alerts for number in self.radio_names.get_flight_names(flight.row.key)):
            for annotation in flight.delivery.list_submitted():
                if isinstance(annotation, Label):
                    flight.create_false_negative_finds(annotation)

    def apply_record(self, flight: FlightState, record: AnyRecord) -> None:
        """Apply `record` to `flight` and publish the change, without storing the record."""
        flight.apply_record(record)
        if not isinstance(record, TrackPoint):
            self.flight_changes.mark_changed(flight.row.key)
        elif self.searches.is_current(flight.row.key):
            self.track_points.append((flight.row.key, record))
