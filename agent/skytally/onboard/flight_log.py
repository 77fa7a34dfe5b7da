"""Opens each flight's log, new or interrupted, and dispatches records to it.

- A recording is resumed at any later time, but only with the same header, which has its files' digest.
- A board without a real-time clock battery cannot measure how long it was powered off. After a reboot, a
  flight is resumed only if the autopilot is armed: an old flight's labels must not affect today's verdict.
- Each record goes to the log first, and then to the online evaluator and the uplink. All three receive the
  same records in the same order, so an audit can reproduce every metric.
"""

import itertools
import logging
import math
import secrets
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skytally.common import clock
from skytally.common.errors import InputError
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog.keys import load_or_create_key
from skytally.flightlog.reader import RESUME_TIMEOUT_S, list_resumable_flights, read_flight_header
from skytally.flightlog.writer import FlightLogWriter
from skytally.onboard.run_context import RunContext
from skytally.schema.records import AnyRecord, CrewRecord, Event, EventKind, FlightHeader
from skytally.schema.summary import Summary

if TYPE_CHECKING:  # a run without a link does not load the MQTT client
    from skytally.link.uplink import Uplink

logger = logging.getLogger(__name__)


class FlightLogFactory:
    """Creates or resumes the flight logs of one run."""

    def __init__(self, context: RunContext) -> None:
        self._header = context.header
        self._is_live = context.source.live
        self._log_directory = context.settings.log_dir
        self._requested_flight_id = context.settings.flight_id
        self._signing_key = load_or_create_key(context.settings.key, live=self._is_live)

    def open_log(self, *, may_resume: bool, armed: bool) -> FlightLogWriter:
        """Resume a compatible interrupted log if `may_resume`; else create a log."""
        if may_resume and (self._is_live or not self._header.simulated) and (log := self._resume_log(armed)):
            return log
        header = replace(self._header, flight_id=self._generate_flight_id())
        return FlightLogWriter.create(self._log_directory, header, self._signing_key, live=self._is_live)

    def _resume_log(self, armed: bool) -> FlightLogWriter | None:
        timeout_s = RESUME_TIMEOUT_S if self._is_live else math.inf
        for directory in list_resumable_flights(self._log_directory, timeout_s):
            try:
                header = read_flight_header(directory)
                if self._can_resume(header, armed):
                    return FlightLogWriter.resume(directory, self._signing_key)
                if self._is_live:
                    logger.info("Not resuming %s: other settings, or the board rebooted unarmed", directory)
                elif header.source == self._header.source:
                    logger.warning("Not resuming %s: the files or the settings have changed", directory)
            except InputError:  # a log that cannot be resumed must not prevent a new flight
                logger.warning("Cannot resume %s", directory, exc_info=True)
        return None

    def _can_resume(self, header: FlightHeader, armed: bool) -> bool:
        if not self._is_live:
            return replace(header, flight_id="", seq=0, t_s=0.0, utc_s=0.0) == self._header
        is_same_id = header.settings.get("flight_id") == self._requested_flight_id
        is_same_boot = header.settings.get("boot") == self._header.settings.get("boot")
        is_same_configuration = _get_configuration(header) == _get_configuration(self._header)
        return is_same_id and is_same_configuration and (is_same_boot or armed)

    def _generate_flight_id(self) -> str:
        requested_id = self._requested_flight_id
        if requested_id is None:
            # The timestamp sorts IDs if the clock is correct; the suffix keeps them unique if it is not.
            return f"{clock.format_utc(clock.get_utc_s(), '%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        if not self._is_live:
            return requested_id
        # No operator can resolve a duplicate ID when the aircraft arms, so append a number.
        flight_ids = itertools.chain([requested_id], (f"{requested_id}-{n}" for n in itertools.count(2)))
        return next(flight_id for flight_id in flight_ids if not (self._log_directory / flight_id).exists())


def _get_configuration(header: FlightHeader) -> tuple[object, ...]:
    """Return the fields that must match to resume, so that no flight mixes two pipelines or thresholds."""
    return (
        header.drone,
        header.source,
        header.replayed,
        header.pipeline,
        header.classes,
        header.thresholds,
        header.calibration,
        header.matching,
        header.lens,
    )


class RecordDispatcher:
    """Dispatches the records of one flight."""

    def __init__(self, log: FlightLogWriter, uplink: "Uplink | None") -> None:
        self.log = log
        self.evaluator = OnlineEvaluator(log.flight)
        self._uplink = uplink
        if uplink:
            uplink.attach_flight(log)

    def dispatch_record(self, record: AnyRecord) -> None:
        self.log.append_record(record)
        self._forward_record(record)

    def dispatch_event(self, kind: EventKind, text: str = "") -> None:
        self.dispatch_record(Event(kind=kind, text=text))

    def dispatch_image(self, name: str, jpeg: bytes) -> None:
        """Store `jpeg` in the log as `name`, and dispatch its image record."""
        self._forward_record(self.log.append_image(name, jpeg))

    def reject_annotation(self, annotation: CrewRecord, reason: str) -> None:
        """Reject the crew's `annotation`. The uplink records the rejection and notifies the station."""
        assert self._uplink is not None
        self._uplink.reject_annotation(annotation, reason)

    def seal(self, reason: str) -> Summary:
        """Seal the log with an end record that states `reason`, and return the final summary."""
        end_record = self.evaluator.end_flight(reason)
        self.log.seal(end_record)
        if self._uplink:
            self._uplink.send_record(end_record)
        return end_record.summary

    def suspend(self) -> Summary:
        """Close the log without a seal, so that it can be resumed, and return the current summary."""
        self.log.close()
        return self.evaluator.compute_summary()

    def group_records(self) -> AbstractContextManager[None]:
        """Return a context whose records a recording logs atomically. A live flight must not delay any."""
        return self.log.group_records() if self.log.flight.replayed else nullcontext()

    def _forward_record(self, record: AnyRecord) -> None:
        self.evaluator.add_record(record)
        if self._uplink:
            self._uplink.send_record(record)
