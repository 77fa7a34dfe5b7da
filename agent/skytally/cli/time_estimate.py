"""Estimates how long a recording will take, and what `--looks` would save."""

MIN_MEASUREMENT_S = 3.0
LONG_RUN_S = 60.0
"""A shorter run is not announced."""
SUGGESTED_LOOK_COUNT = 3
TYPICAL_DWELL_S = 5.0
"""The time for which a ground point is in view at about 15 m/s and 100 m."""


class TimeEstimator:
    """Extrapolates the progress through `frame_count` frames, which span `duration_s` of recording."""

    def __init__(self, frame_count: int, duration_s: float, has_looks: bool) -> None:
        self.remaining_s: float | None = None
        self._frame_count = frame_count
        self._look_frame_count = round(duration_s / TYPICAL_DWELL_S * SUGGESTED_LOOK_COUNT) + 1
        self._has_looks = has_looks
        self._start: tuple[float, int] | None = None
        self._last_number = 0
        self._is_announced = False

    def update_progress(self, frame_number: int, now_s: float) -> str:
        """Record that `frame_number` is done at `now_s`. Return the announcement of a long run, once."""
        # Timing starts and ends where the number changes, which excludes start-up and a frame in progress.
        if frame_number == self._last_number:
            return ""
        self._last_number = frame_number
        self._start = start_s, start_number = self._start or (now_s, frame_number)
        if now_s - start_s < MIN_MEASUREMENT_S:
            return ""
        frame_s = (now_s - start_s) / (frame_number - start_number)
        self.remaining_s = frame_s * max(0, self._frame_count - frame_number)
        if self._is_announced or self.remaining_s < LONG_RUN_S:
            return ""
        self._is_announced = True
        text = f"This will take about {format_time_estimate(self.remaining_s)}."
        if self._has_looks or 2 * self._look_frame_count > self._frame_count:
            return text
        return (
            f"{text} At a typical search speed, --looks {SUGGESTED_LOOK_COUNT} would process "
            f"{self._look_frame_count:,} of the {self._frame_count:,} frames, in about "
            f"{format_time_estimate(frame_s * self._look_frame_count)} plus decoding."
        )


def format_time_estimate(duration_s: float) -> str:
    """Return `duration_s` in seconds, minutes or hours, with no more precision than an estimate has."""
    if duration_s < 90:
        return f"{max(duration_s, 1):.0f} s"
    return f"{duration_s / 60:.0f} min" if duration_s < 90 * 60 else f"{duration_s / 3600:.1f} h"
