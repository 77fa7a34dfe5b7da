"""Derives the TAK markers from the station's state, and schedules their transmission.

- A marker is a function of the stored state alone, so a restarted station sends the same UIDs.
- A team may walk to a marker on its callsign alone. The callsign therefore states if the flight is simulated,
  if the find is unreviewed, and if the position is the aircraft's.
- Finds are atoms (`a-`), not spot markers, because ATAK ignores the stale time of a spot marker.
"""

import heapq
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from skytally.common.clock import format_utc, get_utc_s
from skytally.ground.annotations import Alert
from skytally.ground.flight_state import FlightState
from skytally.ground.search_index import MAX_SEARCH_GAP_S
from skytally.ground.state import StationState
from skytally.reports.formatting import describe_origin, describe_position, describe_score
from skytally.tracking.missed_objects import compute_station_find_id

AIRCRAFT_TYPE = "a-f-A-C"
"""Friendly civil aircraft."""
UNCONFIRMED_TYPE = "a-u-G"
"""Unknown, on the ground: a yellow quatrefoil."""
CONFIRMED_TYPE = "a-n-G"
"""Neutral, on the ground: a green square."""

AIRCRAFT_STALE_S = 20
SIMULATED_STALE_S = 300
UNCONFIRMED_STALE_S = 3600
CONFIRMED_STALE_S = 12 * 3600
"""Long, because a team that walks to the find may leave the network's range."""

MIN_REPEAT_INTERVAL_S = 5.0
MAX_REPEAT_INTERVAL_S = 60.0
MAX_WITHDRAWAL_INTERVAL_S = 600.0


class Marker(NamedTuple):
    """The contents of one Cursor on Target event."""

    uid: str
    cot_type: str
    callsign: str
    remarks: str
    lat_deg: float
    lon_deg: float
    radius_m: float | None
    """The 90% error radius, if it is known."""
    stale_s: int
    is_simulated: bool
    is_withdrawn: bool = False


@dataclass
class _ScheduleEntry:
    marker: Marker
    changed_s: float
    due_s: float


class MarkerSchedule:
    """The markers of the current search, and when each is due. Times are from `time.monotonic`.

    Every marker and withdrawal is repeated at doubling intervals, for lost datagrams and for devices that
    join later. There is no queue: only the latest version of a marker is sent, however slow the server is.
    """

    def __init__(self, state: StationState) -> None:
        self._state = state
        self._entries: dict[str, _ScheduleEntry] = {}
        """By UID."""
        self._find_uids: dict[int, dict[int, str]] = {}
        """By flight key and alert number."""
        self._aircraft_uids: set[str] = set()
        self._flight_versions: dict[int, tuple[float | None, bool]] = {}
        """By flight key: the properties on which all its markers depend."""
        self._alert_cursor = 0

    def update_markers(self, now_s: float) -> None:
        """Apply the changes of the state. Holds its lock for a time proportional to the changed alerts."""
        with self._state.lock:
            self._update_finds(now_s)
            aircraft = {marker.uid: marker for marker in _iter_aircraft_markers(self._state, now_s)}
        for uid in self._aircraft_uids - aircraft.keys():
            del self._entries[uid]  # The last position goes stale on the devices.
        self._aircraft_uids = set(aircraft)
        for marker in aircraft.values():
            self._put_marker(marker, now_s)

    def mark_all_due(self, now_s: float) -> None:
        for entry in self._entries.values():
            entry.due_s = now_s

    def take_due_markers(self, now_s: float, max_count: int) -> list[Marker]:
        """Return and reschedule up to `max_count` due markers: the latest changes, then confirmed finds."""
        entries = heapq.nlargest(
            max_count,
            (entry for entry in self._entries.values() if entry.due_s <= now_s),
            key=lambda entry: (entry.changed_s, not entry.marker.is_withdrawn, entry.marker.stale_s),
        )
        for entry in entries:
            max_interval_s = min(MAX_REPEAT_INTERVAL_S, entry.marker.stale_s / 4)
            if entry.marker.is_withdrawn:
                max_interval_s = MAX_WITHDRAWAL_INTERVAL_S
            entry.due_s = now_s + min(max(now_s - entry.changed_s, MIN_REPEAT_INTERVAL_S), max_interval_s)
        return [entry.marker for entry in entries]

    def _update_finds(self, now_s: float) -> None:
        registry = self._state.registry
        # An idle station's last search stays current indefinitely, but its finds are no longer news.
        is_active = get_utc_s() - (registry.searches.current.last_utc_s or get_utc_s()) <= MAX_SEARCH_GAP_S
        flights = {flight.row.key: flight for flight in registry.list_search_flights() if is_active}
        versions = {key: (flight.row.start_utc_s, flight.header is None) for key, flight in flights.items()}
        for key in self._find_uids.keys() - flights.keys():
            for uid in self._find_uids.pop(key).values():
                self._withdraw_marker(uid, now_s)
        changes = set(registry.alert_changes.list_changes(self._alert_cursor))
        for key, flight in flights.items():
            if versions[key] != self._flight_versions.get(key):
                changes.update((key, alert.number) for alert in flight.alerts.list_alerts())
        self._alert_cursor, self._flight_versions = registry.alert_changes.cursor, versions
        for key, number in sorted(changes):
            if key in flights:
                self._update_find(flights[key], flights[key].alerts[number], now_s)

    def _update_find(self, flight: FlightState, alert: Alert, now_s: float) -> None:
        radio_name = self._state.registry.radio_names.get_name(flight.row.key, alert.find_numbers)
        marker = _build_find_marker(flight, alert, radio_name)
        uids = self._find_uids.setdefault(flight.row.key, {})
        previous_uid = uids.pop(alert.number, None)
        if previous_uid and (marker is None or marker.uid != previous_uid):
            self._withdraw_marker(previous_uid, now_s)
        if marker:
            uids[alert.number] = marker.uid
            self._put_marker(marker, now_s)

    def _withdraw_marker(self, uid: str, now_s: float) -> None:
        self._put_marker(self._entries[uid].marker._replace(is_withdrawn=True), now_s)

    def _put_marker(self, marker: Marker, now_s: float) -> None:
        if marker.uid not in self._entries or self._entries[marker.uid].marker != marker:
            self._entries[marker.uid] = _ScheduleEntry(marker, now_s, now_s)


def _build_find_marker(flight: FlightState, alert: Alert, radio_name: str) -> Marker | None:
    """Return the marker of `alert`, or None if it has no position or is a reference subject."""
    find, row = alert.latest_find, flight.row
    decision = flight.review_table.resolve_status(alert).decision
    is_confirmed = decision == "confirmed"
    if find.place is None or (flight.is_reference_subject(find.find) and not is_confirmed):
        return None
    qualifiers = (decision or "unreviewed") + ", aircraft's position" * (find.place.radius_m is None)
    origin = alert.first_origin
    time_text = f"first seen in {describe_origin(origin)}" if origin else format_utc(alert.first_utc_s)
    is_simulated = bool(flight.header and flight.header.simulated)
    stale_s = CONFIRMED_STALE_S if is_confirmed else UNCONFIRMED_STALE_S
    return Marker(
        uid=_compute_uid("find", row.drone, row.flight_id, row.start_utc_s, _get_stable_number(alert)),
        cot_type=CONFIRMED_TYPE if is_confirmed else UNCONFIRMED_TYPE,
        callsign=f"{_get_callsign_prefix(flight)}{radio_name} {find.name} ({qualifiers})",
        remarks=f"{describe_score(find)}, {time_text}. {describe_position(find)} {_describe_flight(flight)}",
        lat_deg=find.place.lat_deg,
        lon_deg=find.place.lon_deg,
        radius_m=find.place.radius_m,
        stale_s=SIMULATED_STALE_S if is_simulated else stale_s,
        is_simulated=is_simulated,
        is_withdrawn=decision == "rejected",
    )


def _get_stable_number(alert: Alert) -> int:
    """Return a number that survives a restart, which `alert.number` of a crew's mark does not."""
    first_find = alert.histories[alert.number].first
    return compute_station_find_id(first_find) if first_find.score is None else alert.number


def _iter_aircraft_markers(state: StationState, now_s: float) -> Iterator[Marker]:
    """Yield a marker for each connected drone that is flying and has a recent position."""
    for flight in state.iter_live_flights(now_s):
        header = flight.header
        if not (header and flight.track_points) or header.replayed or flight.end:
            continue
        point = flight.track_points[-1]
        # Both times are the drone's, whose clock may differ from the station's.
        status_utc_s = state.drones[flight.row.drone].status.utc_s
        if status_utc_s is None or status_utc_s - point.utc_s > AIRCRAFT_STALE_S:
            continue
        height_text = "" if point.height_m is None else f"{point.height_m:.0f} m above take-off. "
        yield Marker(
            uid=_compute_uid("aircraft", header.drone, header.simulated),
            cot_type=AIRCRAFT_TYPE,
            callsign=_get_callsign_prefix(flight) + header.drone,
            remarks=height_text + _describe_flight(flight),
            lat_deg=point.lat_deg,
            lon_deg=point.lon_deg,
            radius_m=None,
            stale_s=AIRCRAFT_STALE_S,
            is_simulated=header.simulated,
        )


def _get_callsign_prefix(flight: FlightState) -> str:
    """Return the simulation warning. After an outage, finds arrive before the header that settles it."""
    return "SIMULATED " * flight.header.simulated if flight.header else "POSSIBLY SIMULATED "


def _describe_flight(flight: FlightState) -> str:
    return f"{_get_callsign_prefix(flight)}Flight {flight.row.flight_id} of {flight.row.drone}."


def _compute_uid(kind: str, *identity: object) -> str:
    """Return an ASCII UID for `identity`. No drone name or flight ID contains the separator."""
    return f"skytally-{kind}-{uuid.uuid5(uuid.NAMESPACE_URL, '/'.join(map(str, identity)))}"
