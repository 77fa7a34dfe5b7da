"""Decides which search frames are injected, and runs the jobs on a background thread.

- Frames are selected by count, without regard to their content.
- The jobs take at most `fraction` of the detector's inferences.
- With a live source the caller never waits: a frame is skipped while the previous job is still running. With
  a recording it waits for that job when the next is due, so that a seeded run is reproducible.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from skytally.injection.injector import InjectionJob, InjectionResult

MIN_LIVE_INTERVAL_S = 4.0
"""Closer frames show the same ground, and each record costs radio bandwidth."""
_MAX_CREDIT = 2.0
_LIVE_SHUTDOWN_TIMEOUT_S = 0.2


class InjectionSchedule:
    """Runs `run_job` for `fraction` of the frames. All methods must be called from one thread."""

    def __init__(
        self, run_job: Callable[[InjectionJob], InjectionResult | None], fraction: float, is_live: bool
    ) -> None:
        self._run_job = run_job
        self._fraction = fraction
        self._is_live = is_live
        self._credit = 0.0
        self._next_job_s = float("-inf")
        self._executor = ThreadPoolExecutor(1, "injection")
        self._running: Future[InjectionResult | None] | None = None

    def count_frame(self, at_s: float, area_fraction: float = 1.0) -> bool:
        """Count inference on `area_fraction` of a real frame at `at_s`, and return whether a job is due."""
        self._credit = min(self._credit + self._fraction * area_fraction, _MAX_CREDIT)
        return self._credit >= 1 - 1e-9 and at_s >= self._next_job_s

    def collect_result(self, is_job_due: bool) -> InjectionResult | None:
        """Return the result of the last job, once, if it is ready. Raises the job's exception."""
        running = self._running
        if running is None or not (running.done() if self._is_live else is_job_due):
            return None
        self._running = None
        return running.result()

    def submit_job(self, job: InjectionJob) -> None:
        """Start `job`, unless the result of the previous one has not been collected."""
        if self._running is None:
            self._credit -= 1
            self._next_job_s = job.frame.at_s + MIN_LIVE_INTERVAL_S if self._is_live else float("-inf")
            self._running = self._executor.submit(self._run_job, job)

    def close(self) -> None:
        """Let the thread exit. A live job that is still running after a short timeout is abandoned."""
        if self._running:
            wait([self._running], _LIVE_SHUTDOWN_TIMEOUT_S if self._is_live else None)
        self._executor.shutdown(wait=False)
