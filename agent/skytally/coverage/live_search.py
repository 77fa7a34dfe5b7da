"""The coverage of a search in progress, from the records that a station has received, in any order.

- The result is that of the records in log order: a record whose order matters replays its flight.
- A flight whose log is at the station is read from that log, exactly as the `coverage` command reads it.
- Only segments and tiles whose inputs have changed are computed again.
"""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from shapely.geometry.base import BaseGeometry

from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.common.errors import InputError
from skytally.common.progress import ignore_progress
from skytally.coverage.canopy import CanopyCover
from skytally.coverage.live_grid import LiveGrid
from skytally.coverage.live_updates import FlightUpdate, GridInput, LogSource
from skytally.coverage.log_loader import LogLoader
from skytally.coverage.mission import MissionSettings
from skytally.coverage.result import CoverageResult
from skytally.coverage.runner import check_segment_positions, write_output
from skytally.coverage.segments import Segment
from skytally.coverage.sortie import SearchTrack, Sortie
from skytally.coverage.table import GroundAssessment, assess_ground, build_flown_segments, compute_coverage
from skytally.geo.elevation import ElevationModel
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import EndRecord, Event, Find, FlightHeader, Label, ReferencePass, TrackPoint
from skytally.tracking.flight_contents import FlightContents

logger = logging.getLogger(__name__)


@dataclass
class _LiveSortie(Sortie):
    """A flight with the inputs that it has received. Its alerts are the station's."""

    alerts: dict[int, tuple[Find, str | None]] = field(default_factory=dict)
    records: list[GridInput] = field(default_factory=list)
    late_summary: SummaryMessage | None = None
    log: LogSource | None = None
    notes: list[str] = field(default_factory=list)
    needs_reload: bool = True
    last_track_seq: int = 0
    last_boundary_s: float = -math.inf
    """The flight time of the latest start or end of a reference pass, or of the landing."""

    def iter_alerts(self) -> Iterator[tuple[Find, str | None]]:
        return iter(self.alerts.values())

    def append_record(self, record: GridInput) -> bool:
        """Store `record`, and return whether the grid's result is independent of its late arrival."""
        self.records.append(record)
        match record:
            case TrackPoint():
                self.last_track_seq = max(self.last_track_seq, record.seq)
                return record.seq == self.last_track_seq
            case ReferencePass() | EndRecord():
                self.last_boundary_s = max(self.last_boundary_s, record.t_s)
                return False
            case SummaryMessage():
                return record.t_s > self.last_boundary_s
            case Event():
                return record.kind not in ("blind", "seeing")
        return True


class LiveSearch:
    """The flights of one search. Call `load_changes` between `apply_update` and any result."""

    def __init__(self, terrain: ElevationModel | None, canopy: CanopyCover | None) -> None:
        self.grid = LiveGrid(terrain, canopy)
        self._terrain = terrain
        self._sorties: dict[int, _LiveSortie] = {}
        self._assessments: dict[Hashable, GroundAssessment] = {}

    def apply_update(self, update: FlightUpdate) -> None:
        """Add what the station has received of one flight since its previous update."""
        sortie = self._sorties.setdefault(
            update.flight_key, _LiveSortie(str(update.flight_key), update.header, FlightContents())
        )
        for number, find, decision, is_reference_subject in update.alerts:
            sortie.alerts[number] = find, decision
            if is_reference_subject:
                del sortie.alerts[number]
        sortie.needs_reload |= update.log != sortie.log
        sortie.needs_reload |= update.log is None and update.late_summary != sortie.late_summary
        sortie.log, sortie.late_summary = update.log, update.late_summary
        for record in sorted(update.records, key=_get_log_order):  # a drone sends its newest records first
            is_in_order = sortie.append_record(record)
            if sortie.log is None:
                sortie.needs_reload |= not is_in_order
                if not sortie.needs_reload:
                    self._add_record(sortie, record)

    def load_changes(self) -> None:
        """Bring the grid up to date with every update."""
        for sortie in self._sorties.values():
            if sortie.needs_reload:
                self.grid.remove_sortie(sortie.key)
                sortie.notes, sortie.no_pod_reason, sortie.track = [], "", SearchTrack()
                try:
                    self._load_sortie(sortie)
                except (InputError, OSError, ArithmeticError, LookupError, ValueError) as error:
                    logger.warning("No POD for flight %s", sortie.header.flight_id, exc_info=True)
                    self.grid.remove_sortie(sortie.key)
                    sortie.no_pod_reason = f"Its records cannot be used: {error}"
                sortie.needs_reload = False
        self.grid.update_digests()

    def compute_result(
        self, segments: Sequence[Segment], min_pod: float
    ) -> tuple[CoverageResult, Sequence[Segment]]:
        """Return the table and the gaps below `min_pod`, and their segments: `segments`, or the area flown.

        Raise InputError if the searched part of a segment is too large.
        """
        sorties = self._list_sorties()
        notes = [note for sortie in sorties for note in sortie.notes]
        try:
            notes += check_segment_positions(segments, sorties)
        except InputError as error:
            logger.debug("A segment's coordinates seem to be swapped", exc_info=True)
            notes.append(f"The {error}.")
        segments = segments or build_flown_segments(sorties)
        previous, self._assessments = self._assessments, {}

        def assess_changed_ground(
            segment: Segment, searched_area: BaseGeometry, sortie_key: str | None, gap_pod: float | None
        ) -> GroundAssessment:
            overlap = searched_area.intersection(segment.geometry)
            inputs = overlap.area and (overlap.bounds, self.grid.compute_digest(overlap.bounds, sortie_key))
            key = segment, sortie_key, gap_pod, inputs
            assessment = previous.get(key) or assess_ground(
                self.grid, segment, searched_area, sortie_key, gap_pod
            )
            return self._assessments.setdefault(key, assessment)

        result = compute_coverage(self.grid, segments, sorties, min_pod, notes, assess_changed_ground)
        return result, segments

    def build_output(
        self, suffix: str, segments: Sequence[Segment], min_pod: float, mission: MissionSettings
    ) -> bytes:
        """Return the file that `coverage --out` writes for `suffix`. Raise InputError as it does."""
        result, segments = self.compute_result(segments, min_pod)
        sorties = self._list_sorties()
        with TemporaryDirectory() as directory:
            path = Path(directory, "output")
            write_output(path, suffix, result, self.grid, segments, sorties, self._terrain, mission)
            return path.read_bytes()

    def _list_sorties(self) -> list[_LiveSortie]:
        return sorted(
            self._sorties.values(),
            key=lambda sortie: (sortie.header.utc_s, sortie.header.drone, sortie.header.flight_id),
        )

    def _add_record(self, sortie: _LiveSortie, record: GridInput) -> None:
        self.grid.add_record(sortie.key, record)
        if isinstance(record, TrackPoint):
            sortie.track.add_point(record)

    def _load_sortie(self, sortie: _LiveSortie) -> None:
        if sortie.log:
            sortie.key = str(sortie.log.directory)
            loader = LogLoader(AuditSettings(), StationEvidenceSource(sortie.log.evidence), ignore_progress)
            (loaded,), sortie.notes = loader.load_flights([sortie.log.directory], self.grid)
            sortie.key, sortie.track, sortie.no_pod_reason = loaded.key, loaded.track, loaded.no_pod_reason
            return
        for record in (sortie.header, *sorted(sortie.records, key=_get_log_order), sortie.late_summary):
            if record:
                self._add_record(sortie, record)


def _get_log_order(record: GridInput) -> tuple[float, int]:
    """Return a sort key. A label that is not in the log yet has no sequence number, and comes last."""
    if isinstance(record, SummaryMessage | FlightHeader):
        return record.t_s, 0
    return (math.inf if isinstance(record, Label) and not record.seq else record.t_s), record.seq
