"""The agent's main loop. One thread creates every record; all blocking work runs on other threads.

- The loop reports health once a second, even if other components have stopped.
- A live flight continues after a camera, detector, disk or link failure, and each is reported to the crew.
- If the loop itself fails during a live flight, the log is left unsealed, so that a restart resumes it.
- So is the log of a recording that is stopped on request.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from skytally.camera.source import CapturedFrame, CorruptFrame, NoSignal
from skytally.common.errors import InputError, format_error
from skytally.detector.pool import EndOfStream
from skytally.link.settings import MAX_INBOX_SIZE
from skytally.onboard import system
from skytally.onboard.arming import ArmingStateMachine
from skytally.onboard.detection_pipeline import DetectionPipeline, PipelineResult
from skytally.onboard.flight_log import FlightLogFactory, RecordDispatcher
from skytally.onboard.flight_session import FlightSession
from skytally.onboard.frame_selection import select_frames
from skytally.onboard.health import HealthMonitor, log_health_changes
from skytally.onboard.maintenance import MaintenanceWorker
from skytally.onboard.run_context import RunContext
from skytally.onboard.tile_selector import TiledLiveSource, TileSelector
from skytally.schema.records import Label, ReferenceCommand, Review
from skytally.schema.summary import Health, Summary
from skytally.telemetry.client import AutopilotClient
from skytally.tracking.flight_contents import FindHistory

if TYPE_CHECKING:  # a run without a link does not load the MQTT client
    from skytally.link.uplink import Uplink

logger = logging.getLogger(__name__)

REPORT_INTERVAL_S = 1.0
END_REASON_STOPPED = "stopped on request"
_POLL_TIMEOUT_S = 0.05
_MAX_INBOX_RECORDS_PER_ITERATION = 20  # so that a flood cannot starve frames, reports or a stop request

ReportCallback = Callable[[Summary | None, Health], None]
"""Receives each periodic report. The summary is None between flights."""


@dataclass(frozen=True)
class FlightResult:
    """The outcome of one completed flight."""

    directory: Path
    summary: Summary
    health: Health
    """The health at the end of the flight."""
    duration_s: float
    """For a recording, the capture time of its last frame."""
    processing_s: float
    end_reason: str
    """The reason in the log's end record."""
    log_fault: str
    """Why the log on disk is incomplete; empty if it is complete."""
    corrupt_frame_reasons: list[str]
    recording_finds: list[FindHistory]
    is_resumable: bool
    """The log is unsealed, and the same command continues it."""


class Agent:
    """Starts and ends flights, and routes detections and annotations to the current flight session."""

    def __init__(
        self,
        context: RunContext,
        maintenance: MaintenanceWorker,
        uplink: "Uplink | None",
        autopilot: AutopilotClient | None,
        thread_failures: Sequence[str],
        on_report: ReportCallback,
        show_note: Callable[[str], None] = logger.info,
    ) -> None:
        now_s = time.monotonic()
        self._context = context
        self._maintenance = maintenance
        self._uplink = uplink
        self._autopilot = autopilot
        self._thread_failures = thread_failures
        self._on_report = on_report
        self._show_note = show_note
        self._log_factory = FlightLogFactory(context)
        self._monitor = HealthMonitor(context.source.live, now_s, is_sparse=bool(context.settings.looks))
        self._arming = ArmingStateMachine(autopilot, now_s)
        self._session: FlightSession | None = None
        self._next_report_s = now_s + REPORT_INTERVAL_S
        self._previous_health = Health()
        self._flight_results: list[FlightResult] = []
        if not context.source.live:
            self._apply_arming_transitions()  # the log determines the frame at which a recording resumes
        items = (
            select_frames(context, self._session.progress.frame_number)
            if self._session
            else TiledLiveSource(context.source, self._get_tile_selector)
        )
        self._pipeline = DetectionPipeline(context.source, items, context.detector)

    def run(self, is_stop_requested: Callable[[], bool]) -> list[FlightResult]:
        """Process frames until the source ends or `is_stop_requested` returns True; return each flight."""
        try:
            self._apply_arming_transitions()
            system.notify_systemd("READY=1")
            end_reason = self._run_loop(is_stop_requested)
            system.notify_systemd("STOPPING=1")
            self._end_flight(end_reason)
        except Exception as error:
            self._abort_flight(error)
            raise
        finally:
            self._pipeline.close()
        return self._flight_results

    def _get_tile_selector(self) -> TileSelector | None:
        session = self._session  # read once: the detector's threads call this
        return session.tile_selector if session and self._context.source.live else None

    def _run_loop(self, is_stop_requested: Callable[[], bool]) -> str:
        """Run the main loop, and return the reason why it ended."""
        while not is_stop_requested():
            result = self._pipeline.poll_result(_POLL_TIMEOUT_S)
            if isinstance(result, EndOfStream):
                self._validate_recording()
                return "the source ended"
            self._apply_arming_transitions()
            if result is not None:
                self._handle_result(result)
            elif outage := self._pipeline.get_camera_outage():
                self._handle_camera_outage(outage)
            del result  # releases the frame's memory during the next poll
            self._process_inbox(_MAX_INBOX_RECORDS_PER_ITERATION)
            if time.monotonic() >= self._next_report_s:
                self._publish_report()
        return END_REASON_STOPPED

    def _apply_arming_transitions(self) -> None:
        while transition := self._arming.poll_transition(time.monotonic()):
            if transition == "begin":
                self._begin_flight()
            else:
                self._end_flight("disarmed")

    def _begin_flight(self) -> None:
        self._maintenance.on_flight_begin()
        armed = bool(self._autopilot and self._autopilot.armed)
        log = self._log_factory.open_log(may_resume=not self._arming.has_observed_disarmed, armed=armed)
        logger.info(
            "Flight %s %s: leg=%d, armed=%s, directory=%s",
            log.flight.flight_id,
            "resumed" if log.leg else "started",
            log.leg,
            armed,
            log.directory,
        )
        self._session = FlightSession(self._context, RecordDispatcher(log, self._uplink), self._autopilot)
        if frame_number := self._session.progress.frame_number:
            self._show_note(f"Resuming flight {log.flight.flight_id} after frame {frame_number:,}.")
        self._monitor.begin_flight(time.monotonic(), self._session.progress.skipped_count)
        if outage := self._monitor.camera_outage:
            self._session.dispatcher.dispatch_event("blind", outage.reason)

    def _end_flight(self, reason: str) -> None:
        if self._session is None:
            return
        self._process_inbox(MAX_INBOX_SIZE)
        self._session.close()
        health = self._collect_health()
        self._session.record_status(health)
        session, self._session = self._session, None
        dispatcher = session.dispatcher
        log = dispatcher.log
        processing_s = time.monotonic() - log.started_s
        duration_s = session.last_capture_s if log.flight.replayed else processing_s
        is_resumable = reason == END_REASON_STOPPED and self._context.should_suspend_log(
            log.leg, processing_s
        )
        summary = dispatcher.suspend() if is_resumable else dispatcher.seal(reason)
        is_written = log.disk_state != "failing" if is_resumable else log.is_sealed
        log_fault = log.fault_message if log.dropped_record_count or not is_written else ""
        logger.info(
            "Flight %s ended (%s): duration_s=%.1f, frames=%d, verdict=%s",
            summary.flight_id,
            reason,
            duration_s,
            summary.frames,
            summary.verdict,
        )
        if log_fault:
            logger.error("The log of flight %s is incomplete: %s", summary.flight_id, log_fault)
        self._flight_results.append(
            FlightResult(
                log.directory,
                summary,
                health,
                duration_s,
                processing_s,
                reason,
                log_fault,
                session.corrupt_frame_reasons,
                session.list_recording_finds(),
                is_resumable,
            )
        )
        self._maintenance.on_flight_end()

    def _abort_flight(self, error: Exception) -> None:
        """Record `error` and close the log. A live flight's log stays unsealed, so that it can be resumed."""
        if self._session is None:
            return
        dispatcher, message = self._session.dispatcher, format_error(error)
        logger.error("Flight %s aborted: %s", dispatcher.log.flight.flight_id, message, exc_info=error)
        dispatcher.dispatch_event("fault", f"The agent stopped: {message}")
        if self._context.source.live:
            dispatcher.log.close()
        else:
            dispatcher.seal(f"stopped by an error: {message}")

    def _handle_result(self, result: PipelineResult) -> None:
        if isinstance(result, Exception):
            self._handle_detector_error(result)
            return
        assert not isinstance(result, EndOfStream)
        item, detections = result
        session, outage, now_s = self._session, self._monitor.camera_outage, time.monotonic()
        if isinstance(item, CapturedFrame) and detections is not None:
            self._monitor.record_frame(item, now_s)
            if session and outage and not self._monitor.camera_outage:
                session.dispatcher.dispatch_event("seeing", f"after {item.captured_s - outage.since_s:.1f} s")
            if session:
                with session.dispatcher.group_records():
                    session.process_frame(item, detections)
        elif isinstance(item, NoSignal):
            self._monitor.last_result_s = now_s
            self._handle_camera_outage(item)
        elif isinstance(item, CorruptFrame) and session:
            with session.dispatcher.group_records():
                session.process_corrupt_frame(item)

    def _handle_detector_error(self, error: Exception) -> None:
        """Record `error` as a fault if the source is live; raise it if the source is a recording."""
        if not self._context.source.live:
            raise error
        message = format_error(error)
        if message != self._monitor.detector_error:  # the same error can recur at every retry
            logger.error("Detection failed and will be retried: %s", message, exc_info=error)
        self._monitor.detector_error = message

    def _handle_camera_outage(self, outage: NoSignal) -> None:
        previous_outage, self._monitor.camera_outage = self._monitor.camera_outage, outage
        if not previous_outage:
            self._next_report_s = time.monotonic()
            if self._session:
                self._session.dispatcher.dispatch_event("blind", outage.reason)

    def _process_inbox(self, max_records: int) -> None:
        """Apply up to `max_records` annotations and link events. Between flights, discard them."""
        for _ in range(max_records):
            if not self._uplink or self._uplink.inbox.empty():
                return
            record = self._uplink.inbox.get()
            if self._session is None:
                logger.debug("Discarded a %s record: no flight is in progress", type(record).__name__)
            elif isinstance(record, Label):
                self._session.apply_label(record)
            elif isinstance(record, Review):
                self._session.apply_review(record)
            elif isinstance(record, ReferenceCommand):
                self._session.apply_reference_command(record)
            else:
                self._session.dispatcher.dispatch_record(record)

    def _publish_report(self) -> None:
        now_s = time.monotonic()
        self._next_report_s = now_s + REPORT_INTERVAL_S
        health = self._collect_health()
        summary = self._session.record_status(health) if self._session else None
        if self._uplink:
            self._uplink.update_health(health)
            if self._session and self._session.sampler:
                self._session.sampler.budget_fraction = self._uplink.sampling_factor
        if health.disk != "ok":
            self._maintenance.request_cleanup()
        if not self._monitor.get_detector_fault(now_s) and not self._thread_failures:
            system.notify_systemd("WATCHDOG=1")
        self._on_report(summary, health)

    def _collect_health(self) -> Health:
        """Combine the state of every component into one report, and log its changes."""
        pipeline_health = self._monitor.sample_health(time.monotonic())
        log = self._session.dispatcher.log if self._session else None
        autopilot, detector = self._autopilot, self._context.detector
        faults = [
            *pipeline_health.faults,
            *self._thread_failures,
            detector.fallback_warning,
            detector.get_warning(min(self._context.header.thresholds)),
            log and log.fault_message,
            autopilot and autopilot.fault,
            *(self._session.pop_position_faults() if self._session else ()),
            not log and self._maintenance.upload_fault,
        ]
        health = replace(
            pipeline_health,
            autopilot=autopilot.state if autopilot else "none",
            disk=log.disk_state if log else "ok",
            faults=[fault for fault in faults if fault],
            refused_messages=self._uplink.rejected_message_count if self._uplink else 0,
            temperature_c=system.read_temperature_c(),
            throttled=system.is_throttled(),
            free_disk_mb=system.get_free_disk_mb(self._context.settings.log_dir),
        )
        log_health_changes(self._previous_health, health)
        self._previous_health = health
        return health

    def _validate_label_classes(self) -> None:
        """Raise InputError if the classes in `--labels` are mismatched, which invalidates every metric.

        A mismatch in the crew's labels never stops a flight.
        """
        labels_path = self._context.settings.labels
        if (
            labels_path
            and self._session
            and (cause := self._session.dispatcher.evaluator.describe_class_mismatch())
        ):
            raise InputError(f"{labels_path}: {cause}")

    def _validate_recording(self) -> None:
        """Raise InputError if the finished recording had mismatched labels or no readable frame."""
        self._validate_label_classes()
        if self._session and self._session.orientation_check:
            self._session.orientation_check.validate_images()
        if not (self._monitor.has_received_frame or (self._session and self._session.progress.recent_frames)):
            raise InputError(f"{self._context.source.name}: no frame could be read")
