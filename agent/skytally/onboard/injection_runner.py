"""Connects target injection to a flight: supplies its jobs, and records their results."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from skytally.common.pixels import Pixels
from skytally.estimation.reference_passes import is_on_ground
from skytally.injection.injector import InjectionJob, TargetInjector
from skytally.injection.schedule import InjectionSchedule
from skytally.onboard.flight_log import RecordDispatcher
from skytally.onboard.reference_reuse import ReusedPass, find_last_reference_pass
from skytally.onboard.run_context import RunContext
from skytally.onboard.settings import LAST_REFERENCE
from skytally.schema.records import Frame, ReferencePass, compute_area_fraction

logger = logging.getLogger(__name__)


class InjectionRunner:
    """Injects the reference subjects into some search frames. `stored_quality` is that of stored images."""

    def __init__(
        self,
        context: RunContext,
        dispatcher: RecordDispatcher,
        pass_numbers: Iterator[int],
        stored_quality: int,
    ) -> None:
        settings, header = context.settings, dispatcher.log.flight
        injector = TargetInjector(
            header, context.detector.detect, stored_quality, settings.seed + dispatcher.log.leg
        )
        self._dispatcher = dispatcher
        self._schedule = InjectionSchedule(injector.run_job, settings.injection_fraction, context.source.live)
        self._reused: ReusedPass | None = None
        self._last_error = ""
        self._pass_numbers = pass_numbers
        self._reuse_lookup: Future[ReusedPass | None] | None = None
        if context.reused_pass:
            self._reuse_pass(context.reused_pass)
        elif settings.reuse_reference == LAST_REFERENCE:  # reading earlier logs must not delay an alert
            executor = ThreadPoolExecutor(1, "reference")
            self._reuse_lookup = executor.submit(find_last_reference_pass, settings.log_dir, header)
            executor.shutdown(wait=not context.source.live)

    def _reuse_pass(self, reused: ReusedPass | None) -> None:
        """Record `reused` as a pass of this flight, unless the flight already has one."""
        if reused is None:
            self._dispatcher.dispatch_event("note", "No recent flight has a reference pass to reuse.")
            return
        self._reused = reused
        if self._dispatcher.evaluator.reference_passes.select_for_estimate(has_landed=False) is None:
            logger.info("Reusing the reference pass of flight %s", reused.flight_id)
            self._dispatcher.dispatch_record(
                ReferencePass(
                    number=next(self._pass_numbers),
                    action="reuse",
                    reused_from=reused.flight_id,
                    frames=reused.frames,
                )
            )

    def process_frame(self, frame: Frame, image: Pixels) -> None:
        """Record a finished job, and start one on `frame` if due. Call after its finds are reported."""
        if self._reuse_lookup and self._reuse_lookup.done():
            lookup, self._reuse_lookup = self._reuse_lookup, None
            self._reuse_pass(lookup.result())
        is_due = self._schedule.count_frame(frame.at_s, compute_area_fraction(frame.region, frame.size))
        self._record_result(is_due)
        if not is_due or frame.region or frame.reference_pass is not None or is_on_ground(frame):
            return
        if (evidence := self._dispatcher.evaluator.reference_passes.select_for_injection()) is None:
            return
        read_image = partial(self._read_reference_image, evidence.opening.reused_from)
        frames = list(evidence.frames.values())
        self._schedule.submit_job(InjectionJob(frame, image, evidence.opening.number, frames, read_image))

    def close(self) -> None:
        """Record the last job, and let the background thread exit."""
        self._schedule.close()
        self._record_result(is_due=True)

    def _read_reference_image(self, reused_from: str, name: str) -> bytes | None:
        """Return an image of this flight or of flight `reused_from`, which a restarted agent may lack."""
        if not reused_from:
            return self._dispatcher.log.read_image(name)
        reused = self._reused
        return reused.jpegs.get(name) if reused and reused.flight_id == reused_from else None

    def _record_result(self, is_due: bool) -> None:
        try:
            result = self._schedule.collect_result(is_due)
        except Exception as error:  # a failed injection must not stop the search
            if repr(error) != self._last_error:
                self._last_error = repr(error)
                logger.exception("Target injection failed")
                self._dispatcher.dispatch_event("fault", f"Target injection failed: {error}")
            return
        if result:
            self._dispatcher.dispatch_record(result.record)
            if result.record.picture and result.example_jpeg:
                self._dispatcher.dispatch_image(result.record.picture, result.example_jpeg)
