"""Keeps the current search's coverage up to date while a page asks for it.

The grid is derived from the station's records and is never stored, so a restart cannot leave it out of step.
"""

import logging
import threading
import time
from typing import Any, NamedTuple

from skytally.common.errors import InputError
from skytally.ground.coverage_feed import CoverageFeed
from skytally.ground.coverage_process import CoverageProcess, CoverageSnapshot
from skytally.ground.database_rows import SearchPlan
from skytally.ground.log_importer import LogImporter
from skytally.ground.search_plan import SearchPlanStore
from skytally.ground.settings import StationSettings
from skytally.ground.state import StationState

logger = logging.getLogger(__name__)

RETRY_INTERVAL_S = 5.0
MIN_INTERVAL_S = 0.02
"""Between updates, so that a download can acquire the lock."""


class CoverageStatus(NamedTuple):
    """The latest result of the search `view_id`."""

    view_id: str = ""
    revision: int = 0
    snapshot: CoverageSnapshot | None = None
    """None while the search has neither a position nor a segment, or the computation fails."""
    fault_message: str = ""
    collected_s: float = 0.0
    """The result includes every record that had arrived by this monotonic time."""


class CoverageService:
    """Feeds a worker process from its own thread. The process starts when there is something to compute."""

    def __init__(self, state: StationState, log_importer: LogImporter, settings: StationSettings) -> None:
        self.plans = SearchPlanStore(state)
        self.status = CoverageStatus(collected_s=time.monotonic())
        self._state, self._log_importer, self._settings = state, log_importer, settings
        self._process: CoverageProcess | None = None
        self._feed = CoverageFeed(state, log_importer)
        self._computed_plan: SearchPlan | None = None
        """None if the process has changed since the last snapshot."""
        self._lock = threading.Lock()
        """Guards the process, the feed and the computed plan."""
        self._wake_event, self._stop_event = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="coverage", daemon=True)

    def start(self) -> None:
        """Start the thread. Raises `InputError` if the terrain or canopy file is invalid."""
        if self._settings.terrain or self._settings.canopy:
            self._get_process()
        self._thread.start()

    def close(self) -> None:
        self._stop_event.set()
        self._wake_event.set()
        while self._thread.is_alive():
            if process := self._process:
                process.kill()
            self._thread.join(0.05)
        with self._lock:
            self._discard_process()

    def request_update(self) -> None:
        """Make `status` current, without waiting for it."""
        self._wake_event.set()

    def build_output(self, suffix: str, mission_options: dict[str, Any]) -> bytes:
        """Return the file that `coverage --out` writes for `suffix`. Raises `InputError` if it cannot."""
        with self._lock:
            try:
                plan = self._send_updates()
                content: bytes = self._get_process().call_method(
                    "build_output", suffix, plan, mission_options
                )
            except OSError as error:
                self._discard_process()
                raise InputError(f"the POD computation failed: {error}") from error
        return content

    def _run(self) -> None:
        while self._wake_event.wait() and not self._stop_event.is_set():
            self._wake_event.clear()
            with self._lock:
                self._update_status()
            if self._stop_event.wait(RETRY_INTERVAL_S if self.status.fault_message else MIN_INTERVAL_S):
                return

    def _update_status(self) -> None:
        previous, collected_s = self.status, time.monotonic()
        snapshot, fault_message = previous.snapshot, ""
        try:
            plan = self._send_updates()
            if self._process is None:
                snapshot = None
            elif plan is not self._computed_plan:
                snapshot, self._computed_plan = self._process.call_method("compute_snapshot", plan), plan
        except Exception as error:  # The thread must neither stop nor leave an old result on the page.
            snapshot, fault_message = None, f"POD cannot be computed: {error}."
            if fault_message != previous.fault_message and not self._stop_event.is_set():
                logger.warning("Cannot compute the coverage", exc_info=True)
            if not isinstance(error, InputError):
                self._discard_process()
        revision = previous.revision + (snapshot != previous.snapshot)
        self.status = CoverageStatus(self._feed.view_id, revision, snapshot, fault_message, collected_s)

    def _send_updates(self) -> SearchPlan:
        """Send the search's changes to the process, if there is any ground to assess. Return the plan."""
        if self._feed.view_id != self._state.view_id:
            self._discard_process()
        plan = self.plans.get_plan()
        if self._process or plan.segments or self._state.registry.track_points:
            process = self._get_process()
            for update in self._feed.collect_updates():
                self._computed_plan = None
                process.call_method("apply_update", update)
        return plan

    def _get_process(self) -> CoverageProcess:
        if self._process is None:
            settings, self._process = self._settings, CoverageProcess()
            try:
                self._process.call_method(
                    "open_rasters", settings.terrain, settings.canopy, settings.canopy_units
                )
            except InputError:
                self._discard_process()
                raise
        return self._process

    def _discard_process(self) -> None:
        if self._process:
            self._process.close()
        self._process, self._computed_plan = None, None
        self._feed = CoverageFeed(self._state, self._log_importer)
