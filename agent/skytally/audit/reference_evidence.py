"""Separate a flight's reference subjects from its finds, and locate its injected targets on the ground."""

from collections.abc import Iterator

from msgspec import Struct

from skytally.estimation.injection_totals import compute_ground_cells
from skytally.schema.records import AnyRecord, Find, FlightHeader, Injection, Review
from skytally.tracking.flight_contents import FlightContents

GROUND_CELL_SIZE_M = 50.0
MIN_LOW_CELL_TARGETS = 5
"""A cell with fewer injected targets is not reported as having a low recall."""


class InjectedGroundCell(Struct, frozen=True, kw_only=True):
    """The injected targets of one class in the square of ground around a position. Field names are public."""

    name: str
    lat_deg: float
    lon_deg: float
    found: int
    total: int
    is_low: bool
    """There are enough targets, and the fraction found is under the class's required recall."""


class ReferenceEvidence:
    """Collects the reference subjects and the injections from a flight's records."""

    def __init__(self) -> None:
        self._subjects = FlightContents()
        self._injections: list[Injection] = []

    def add_record(self, record: AnyRecord) -> None:
        match record:
            case Find(reference=True) | Review():
                self._subjects.apply_record(record)
            case Injection() if record.change and record.targets:
                self._injections.append(record)

    def get_subject_numbers(self) -> set[int]:
        """Return the find numbers of the reference subjects."""
        return set(filter(self._subjects.is_reference_subject, self._subjects.finds))

    def iter_ground_cells(self, header: FlightHeader) -> Iterator[InjectedGroundCell]:
        """Yield the cells in the order flown, matched with the thresholds of `header`."""
        calibrated_classes = header.calibration.classes if header.calibration else {}
        for cell in compute_ground_cells(self._injections, header, GROUND_CELL_SIZE_M):
            found, total = cell.counts.found, cell.counts.total
            validated = calibrated_classes.get(cell.class_name)
            required_recall = validated.required_recall if validated else 0.0
            yield InjectedGroundCell(
                name=cell.class_name,
                lat_deg=round(cell.lat_deg, 6),
                lon_deg=round(cell.lon_deg, 6),
                found=found,
                total=total,
                is_low=total >= MIN_LOW_CELL_TARGETS and found < required_recall * total,
            )
