"""Load flight logs into a coverage grid: each flight once, and only if its log passes verification."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skytally.audit.log_verifier import reject_invalid_records
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.progress import ProgressCallback
from skytally.coverage.grid import CoverageGrid
from skytally.coverage.sortie import Sortie
from skytally.flightlog.directory import find_flights
from skytally.flightlog.reader import read_flight_header
from skytally.schema.records import SummaryRecord, TrackPoint
from skytally.schema.summary import Health

logger = logging.getLogger(__name__)

_INTEGRITY_NOTES = {
    "unsealed": "is still flying or ended abruptly: its last records may be missing.",
    "damaged": "has a damaged log: only its intact records count. `skytally audit` lists the damage.",
}


@dataclass(frozen=True)
class _LoadedFlight:
    sortie: Sortie
    integrity: str
    last_seq: int


@dataclass(frozen=True)
class LogLoader:
    """Reads flights as `audit` does, with the late labels and reviews of `evidence_source`."""

    settings: AuditSettings
    evidence_source: StationEvidenceSource | None
    progress: ProgressCallback

    def load_flights(self, paths: Sequence[Path], grid: CoverageGrid) -> tuple[list[Sortie], list[str]]:
        """Add the flights in `paths` to `grid`. Return them by start time, and notes for the user.

        Raise InputError if a path has no flight, or a log is unreadable or inconsistent.
        """
        copies: dict[tuple[float, str, str], list[Path]] = {}
        for directory in find_flights(paths):
            header = read_flight_header(directory)
            copies.setdefault((header.utc_s, header.drone, header.flight_id), []).append(directory)
        directories = [self._select_copy(copies[identity]) for identity in sorted(copies)]
        flights = [
            self._load_flight(directory, grid)
            for directory in self.progress(directories, len(directories), "Reading flights")
        ]
        notes = [
            f"{flight_id} was given {len(paths)} times, and counts once."
            for (_, _, flight_id), paths in copies.items()
            if len(paths) > 1
        ]
        for flight in flights:
            flight_id = flight.sortie.header.flight_id
            if note := _INTEGRITY_NOTES.get(flight.integrity):
                notes.append(f"{flight_id} {note}")
            if not flight.sortie.track.has_footprint:
                notes.append(f"{flight_id} logged no camera footprint, so it covered no ground.")
        return [flight.sortie for flight in flights], notes

    def _select_copy(self, directories: list[Path]) -> Path:
        """Return the most complete verified copy of one flight."""

        def rank_copy(directory: Path) -> tuple[bool, bool, int]:
            flight = self._load_flight(directory, None)
            return not flight.sortie.no_pod_reason, flight.integrity == "sealed", flight.last_seq

        return directories[0] if len(directories) == 1 else max(directories, key=rank_copy)

    def _load_flight(self, directory: Path, grid: CoverageGrid | None) -> _LoadedFlight:
        with reject_invalid_records(directory):
            flight = VerifiedFlight(directory, self.settings, self.evidence_source)
            sortie, last_seq, last_t_s = Sortie(str(directory), flight.header, flight), 0, 0.0
            for record in flight.iter_records(skip_frames=True):
                last_seq, last_t_s = max(last_seq, record.seq), max(last_t_s, record.t_s)
                if grid is not None:
                    grid.add_record(sortie.key, record)
                if isinstance(record, TrackPoint):
                    sortie.track.add_point(record)
                    flight.track.clear()  # a second copy, which only the map exports need
            sortie.no_pod_reason = flight.no_verdict_reason
            if grid is not None and sortie.no_pod_reason:
                grid.remove_sortie(sortie.key)
            elif grid is not None and flight.has_late_labels:
                rescored_flight = VerifiedFlight(
                    directory, self.settings, self.evidence_source
                ).load_records()
                if summary := rescored_flight.late_summary:
                    grid.add_record(sortie.key, SummaryRecord(summary=summary, t_s=last_t_s, health=Health()))
        logger.info(
            "Read %s: integrity=%s, no_pod_reason=%r", directory, flight.integrity, sortie.no_pod_reason
        )
        return _LoadedFlight(sortie, flight.integrity, last_seq)
