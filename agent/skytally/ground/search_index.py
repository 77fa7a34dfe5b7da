"""Defines the current search: the flights that share one map, one alert list and one coverage result.

A flight joins the current search if it is flown within `MAX_SEARCH_GAP_S` of that search's other flights. A
later one starts a new search, as the crew also can at any time. An earlier one belongs to no search.
Membership is stored, so neither a restart nor a late record changes it.
"""

import logging

from skytally.ground.database import StationDatabase
from skytally.ground.database_rows import FlightIndexRow, SearchRow

logger = logging.getLogger(__name__)

MAX_SEARCH_GAP_S = 3 * 24 * 3600


class SearchIndex:
    """The search and the alert counts of every flight in `database`. Not thread-safe."""

    def __init__(self, database: StationDatabase) -> None:
        self._database = database
        self.entries = {entry.flight_key: entry for entry in database.read_flight_index()}
        self.current = database.read_last_search() or SearchRow(1)

    def is_current(self, flight_key: int) -> bool:
        """Return whether the flight `flight_key` is part of the current search."""
        return flight_key in self.entries and self.entries[flight_key].search_number == self.current.number

    def assign_flight(self, flight_key: int, flown_utc_s: float, *, is_flying: bool = False) -> None:
        """Assign a flight by the time when it was flown. One that `is_flying` always becomes current."""
        if self.current.last_utc_s is not None and flown_utc_s > self.current.last_utc_s + MAX_SEARCH_GAP_S:
            self.start_search(None)
        search = self.current
        if is_flying or not _is_before_search(flown_utc_s, search):
            search.last_utc_s = max(flown_utc_s, search.last_utc_s or flown_utc_s)
            search.first_utc_s = min(flown_utc_s, search.first_utc_s or flown_utc_s)
            self._database.put_search(search)
            self.add_flight(flight_key)
        else:
            self._put_entry(FlightIndexRow(flight_key))

    def add_flight(self, flight_key: int) -> None:
        """Make the flight `flight_key` part of the current search, whenever it was flown."""
        if not self.is_current(flight_key):
            self._put_entry(FlightIndexRow(flight_key, self.current.number))

    def start_search(self, requested_utc_s: float | None) -> None:
        """Start an empty search. `requested_utc_s` is when the crew asked for it, or None after a gap."""
        self.current = SearchRow(self.current.number + 1, requested_utc_s)
        self._database.put_search(self.current)
        logger.info("Search %d has started", self.current.number)

    def set_counts(self, flight_key: int, unreviewed_count: int | None, confirmed_count: int | None) -> None:
        """Store the alert counts of a flight that is unloaded, or None for one that is loaded."""
        search_number = self.entries[flight_key].search_number
        self._put_entry(FlightIndexRow(flight_key, search_number, unreviewed_count, confirmed_count))

    def _put_entry(self, entry: FlightIndexRow) -> None:
        if self.entries.get(entry.flight_key) != entry:
            self.entries[entry.flight_key] = entry
            self._database.put_flight_index(entry)


def _is_before_search(flown_utc_s: float, search: SearchRow) -> bool:
    if search.requested_utc_s is not None:
        return flown_utc_s < search.requested_utc_s
    return search.first_utc_s is not None and flown_utc_s < search.first_utc_s - MAX_SEARCH_GAP_S
