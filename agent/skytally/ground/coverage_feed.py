"""Collects what has changed in the current search, for the POD grid. Under the lock, it only copies lists."""

from dataclasses import dataclass
from pathlib import Path

from skytally.coverage.live_updates import AlertUpdate, FlightUpdate, LogSource
from skytally.ground.annotations import Alert
from skytally.ground.database_rows import ImportedLog
from skytally.ground.flight_state import FlightState
from skytally.ground.log_importer import LogImporter
from skytally.ground.state import StationState
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import Label

MAX_BATCH_SIZE = 200
"""Of the records that are pickled, or the alerts that are resolved, without yielding to other threads."""


@dataclass
class _FlightCursor:
    """What the grid has of one flight."""

    input_count: int = 0
    late_summary: SummaryMessage | None = None
    log: LogSource | None = None
    log_version: object = None


class CoverageFeed:
    """The changes of the search `view_id` since the previous call. Not thread-safe."""

    def __init__(self, state: StationState, log_importer: LogImporter) -> None:
        self.view_id = state.view_id
        self._state, self._log_importer = state, log_importer
        self._cursors: dict[int, _FlightCursor] = {}
        self._alert_cursor = 0

    def collect_updates(self) -> list[FlightUpdate]:
        """Return the updates of the flights that have a header and have changed. Acquires the lock."""
        state, changed_alerts = self._state, dict[int, list[Alert]]()
        with state.lock:
            flights = state.registry.list_search_flights() if state.view_id == self.view_id else []
            for key, number in state.registry.alert_changes.list_changes(self._alert_cursor):
                changed_alerts.setdefault(key, []).append(state.flights[key].alerts[number])
            self._alert_cursor = state.registry.alert_changes.cursor
        logs, trusted_keys = self._log_importer.list_logs(), state.drone_keys.list_keys(trusted=True)
        updates = []
        for flight in flights:
            copies = [(path, log) for path, log in logs.items() if log.flight_key == flight.row.key]
            updates += self._build_updates(
                flight, changed_alerts.get(flight.row.key, []), copies, trusted_keys
            )
        return updates

    def _build_updates(
        self,
        flight: FlightState,
        alerts: list[Alert],
        log_copies: list[tuple[Path, ImportedLog]],
        trusted_keys: object,
    ) -> list[FlightUpdate]:
        key = flight.row.key
        with self._state.lock:
            if (header := flight.header) is None or key not in self._state.flights:
                return []
            is_new = key not in self._cursors
            cursor = self._cursors.setdefault(key, _FlightCursor())
            alerts = flight.alerts.list_alerts() if is_new else alerts
            records, late_summary = flight.coverage_inputs[cursor.input_count :], flight.get_late_summary()
            last_track_seq = flight.track_points[-1].seq if flight.track_points else 0
            label_count = sum(isinstance(entry, Label) for entry in flight.delivery.list_submitted())
        # A partial or altered copy must not replace what was received in flight.
        whole_copies = [
            (log.is_sealed, path, log.digest)
            for path, log in log_copies
            if log.last_track_seq >= last_track_seq and path.is_dir()
        ]
        log_version = whole_copies and (max(whole_copies), label_count, trusted_keys)
        if not (is_new or records or alerts) and (late_summary, log_version) == (
            cursor.late_summary,
            cursor.log_version,
        ):
            return []
        if log_version != cursor.log_version:
            cursor.log = None
            if whole_copies:
                evidence = self._state.build_evidence(header.drone, header.flight_id, header.utc_s)
                cursor.log = LogSource(*max(whole_copies)[1:], evidence)
        cursor.input_count += len(records)
        cursor.late_summary, cursor.log_version = late_summary, log_version
        return [
            FlightUpdate(
                key,
                header,
                records[start : start + MAX_BATCH_SIZE],
                self._resolve_alerts(flight, alerts[start : start + MAX_BATCH_SIZE]),
                late_summary,
                cursor.log,
            )
            for start in range(0, max(len(records), len(alerts), 1), MAX_BATCH_SIZE)
        ]

    def _resolve_alerts(self, flight: FlightState, alerts: list[Alert]) -> list[AlertUpdate]:
        with self._state.lock:
            decisions = [flight.review_table.resolve_status(alert).decision for alert in alerts]
            return [
                AlertUpdate(alert.number, find, decision, find.reference and decision != "confirmed")
                for alert, decision in zip(alerts, decisions, strict=True)
                if (find := alert.latest_find)
            ]
