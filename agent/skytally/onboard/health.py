"""Derives camera and detector health from the pipeline's results, and logs changes of health.

The caller supplies every time, from `time.monotonic`.
"""

import logging

from skytally.camera.source import CapturedFrame, NoSignal
from skytally.schema.records import compute_area_fraction
from skytally.schema.summary import Health

logger = logging.getLogger(__name__)

MIN_STALL_TIMEOUT_S = 3.0
STALL_INTERVAL_FACTOR = 4
"""The detector counts as stopped after this many result intervals, or MIN_STALL_TIMEOUT_S if longer."""
FIRST_RESULT_TIMEOUT_S = 120.0  # TensorRT builds its engine on the first frame
SECOND_RESULT_TIMEOUT_S = 30.0  # no interval has been measured yet


class HealthMonitor:
    """Tracks the frame rate, frame age, camera outages and detector stalls.

    If `is_sparse`, results are irregular, because many frames may be decoded and skipped between two.
    """

    def __init__(self, is_live: bool, now_s: float, *, is_sparse: bool = False) -> None:
        self.last_result_s = now_s
        """When the pipeline last returned a frame or an outage."""
        self.has_received_frame = False
        self.camera_outage: NoSignal | None = None
        self.detector_error = ""
        """The detector's last error message. The next processed frame clears it."""
        self._is_live = is_live
        self._stall_timeout_s = FIRST_RESULT_TIMEOUT_S
        self._min_stall_timeout_s = SECOND_RESULT_TIMEOUT_S if is_sparse else MIN_STALL_TIMEOUT_S
        self._last_sample_s = now_s
        self._frames_since_sample = 0.0
        self._frame_age_s: float | None = None
        self._skipped_frame_count = 0
        self._past_outages_s = 0.0
        self._flight_start_s = now_s

    def begin_flight(self, now_s: float, skipped_count: int = 0) -> None:
        """Reset the per-flight totals. `skipped_count` is that of a resumed recording's earlier legs."""
        self._skipped_frame_count, self._past_outages_s, self._flight_start_s = skipped_count, 0.0, now_s

    def record_frame(self, capture: CapturedFrame, now_s: float) -> None:
        """Record that the detector finished `capture` at `now_s`."""
        # A frame that was captured before the outage began does not end it.
        if self.camera_outage and capture.captured_s > self.camera_outage.since_s:
            self._past_outages_s += self._get_outage_duration_s(capture.captured_s)
            self.camera_outage = None
        if self.has_received_frame:
            # The cap keeps one long stall from inflating the timeout.
            interval_s = min(now_s - self.last_result_s, self._stall_timeout_s)
            # A partial frame does not shorten it, because a whole frame may follow.
            min_timeout_s = self._stall_timeout_s if capture.region else self._min_stall_timeout_s
            self._stall_timeout_s = max(min_timeout_s, STALL_INTERVAL_FACTOR * interval_s)
        else:
            self._stall_timeout_s = SECOND_RESULT_TIMEOUT_S
        self.detector_error, self.has_received_frame, self.last_result_s = "", True, now_s
        self._frames_since_sample += compute_area_fraction(capture.region, capture.size)
        self._skipped_frame_count += capture.skipped_count
        self._frame_age_s = now_s - capture.captured_s if self._is_live else None

    def get_detector_fault(self, now_s: float) -> str:
        """Return why the detector counts as stopped, or an empty string if it does not."""
        if self.detector_error:
            return f"The detector failed: {self.detector_error}"
        is_stalled = now_s - self.last_result_s > self._stall_timeout_s
        return "The detector has stopped giving results." if is_stalled else ""

    def sample_health(self, now_s: float) -> Health:
        """Return the camera's and detector's health. The frame rate covers the time since the last call."""
        frames_per_s = self._frames_since_sample / max(now_s - self._last_sample_s, 1e-3)
        self._frames_since_sample, self._last_sample_s = 0, now_s
        fault, outage = self.get_detector_fault(now_s), self.camera_outage
        return Health(
            camera="blind" if outage else "seeing" if self.has_received_frame else "starting",
            camera_fault=outage.reason if outage else "",
            detector="stopped" if fault else "running" if self.has_received_frame else "starting",
            faults=[fault] if fault else [],
            frames_per_s=round(frames_per_s, 1),
            frame_age_ms=None if outage or self._frame_age_s is None else round(1000 * self._frame_age_s),
            skipped_frames=self._skipped_frame_count,
            blind_s=round(self._past_outages_s + self._get_outage_duration_s(now_s), 1),
        )

    def _get_outage_duration_s(self, end_s: float) -> float:
        """Return the duration of the current outage within this flight, up to `end_s`."""
        if self.camera_outage is None:
            return 0.0
        return max(0.0, end_s - max(self.camera_outage.since_s, self._flight_start_s))


def log_health_changes(previous: Health, current: Health) -> None:
    """Log each fault that appears in `current` as a warning, and each recovery as information."""
    if current.camera == "blind" and previous.camera != "blind":
        logger.warning("No camera signal: %s", current.camera_fault)
    elif previous.camera == "blind" and current.camera != "blind":
        logger.info("Camera signal restored")
    if current.disk != previous.disk:
        level = logging.INFO if current.disk == "ok" else logging.WARNING
        logger.log(level, "Disk state changed from %s to %s", previous.disk, current.disk)
    if current.throttled and not previous.throttled:
        logger.warning("The board is throttling: temperature_c=%s", current.temperature_c)
    for fault in current.faults:
        if fault not in previous.faults:
            logger.warning("Fault: %s", fault)
    for fault in previous.faults:
        if fault not in current.faults:
            logger.info("Fault cleared: %s", fault)
