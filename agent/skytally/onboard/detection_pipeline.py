"""Runs the source and the detector on background threads, so that the agent still reports if they hang."""

import logging
import time
from collections.abc import Iterable

from skytally.camera.live import LiveCamera
from skytally.camera.source import CapturedFrame, CorruptFrame, FrameSource, NoSignal
from skytally.detector.detector import Detector
from skytally.detector.pool import InferencePool, InferenceResult

logger = logging.getLogger(__name__)

RESTART_DELAY_S = 1.0
SHUTDOWN_TIMEOUT_S = 1.0

SourceItem = CapturedFrame | CorruptFrame | NoSignal
PipelineResult = InferenceResult[SourceItem]


class DetectionPipeline:
    """An inference pool that restarts after each failure, for as long as it is polled.

    `items` are those of `source` to process.
    """

    def __init__(self, source: FrameSource, items: Iterable[SourceItem], detector: Detector) -> None:
        self._source = source
        self._items = items
        self._detector = detector
        self._pool = InferencePool(detector, items, source.live)
        self._restart_at_s: float | None = None

    def poll_result(self, timeout_s: float) -> PipelineResult | None:
        """Return the next result, or None after `timeout_s`. An exception is returned, not raised."""
        if self._restart_at_s is not None:
            if time.monotonic() < self._restart_at_s or not self._pool.stop(0):
                time.sleep(timeout_s)
                return None
            self._pool, self._restart_at_s = (
                InferencePool(self._detector, self._items, self._source.live),
                None,
            )
        result = self._pool.get_result(timeout_s)
        if isinstance(result, Exception):
            self._pool.stop(0)
            self._restart_at_s = time.monotonic() + RESTART_DELAY_S
        return result

    def get_camera_outage(self) -> NoSignal | None:
        """Query the camera directly for an outage: a slow detector can delay results by seconds."""
        return self._source.get_outage() if isinstance(self._source, LiveCamera) else None

    def close(self) -> None:
        if not self._pool.stop(SHUTDOWN_TIMEOUT_S):
            logger.debug("The inference threads did not stop within %g s", SHUTDOWN_TIMEOUT_S)
