"""What a station sends to a `LiveSearch`. This module has no heavy imports, because the station loads it."""

from pathlib import Path
from typing import NamedTuple

from skytally.schema.messages import StationEvidence, SummaryMessage
from skytally.schema.records import AnyRecord, Find, FlightHeader

GridInput = AnyRecord | SummaryMessage


class AlertUpdate(NamedTuple):
    """An alert as the crew sees it."""

    number: int
    find: Find
    decision: str | None
    is_reference_subject: bool


class LogSource(NamedTuple):
    """A flight's log at the station. It is read again whenever a field changes."""

    directory: Path
    digest: str
    evidence: StationEvidence


class FlightUpdate(NamedTuple):
    """The new records and changed alerts of one flight, and its current sources of evidence."""

    flight_key: int
    header: FlightHeader
    records: list[GridInput]
    alerts: list[AlertUpdate]
    late_summary: SummaryMessage | None = None
    """The station's summary with the labels that the drone's last one lacks."""
    log: LogSource | None = None
