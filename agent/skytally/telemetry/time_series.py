"""Recent samples of one quantity, interpolated to any recent time."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

MAX_ATTITUDE_AGE_S = 1.0
_MAX_SAMPLES = 2000  # 40 s at the 50 Hz that PX4 sends to a companion computer, more than any inference takes

T = TypeVar("T")


class TimeSeries(Generic[T]):
    """Recent samples of one quantity. `max_age_s` limits both interpolation gaps and extrapolation.

    By default, each sample is held until the next.
    """

    def __init__(
        self,
        max_age_s: float,
        interpolate: Callable[[T, T, float], T] = lambda start, _end, _fraction: start,
        extrapolate: Callable[[T, float], T] = lambda value, _elapsed_s: value,
    ) -> None:
        self._max_age_s, self._interpolate, self._extrapolate = max_age_s, interpolate, extrapolate
        self._samples: deque[tuple[float, T]] = deque(maxlen=_MAX_SAMPLES)

    @property
    def latest_time_s(self) -> float:
        return self._samples[-1][0] if self._samples else -math.inf

    def add_sample(self, time_s: float, value: T) -> None:
        """Append a sample. `time_s` must not be earlier than `latest_time_s`."""
        self._samples.append((time_s, value))

    def get_value(self, time_s: float) -> T | None:
        """Return the value at `time_s`, or None if there is no sample in the preceding `max_age_s`."""
        index = bisect_right(self._samples, time_s, key=lambda sample: sample[0])
        if index == 0:
            return None
        start_s, start = self._samples[index - 1]
        if index < len(self._samples):
            end_s, end = self._samples[index]
            if end_s - start_s <= self._max_age_s:
                return self._interpolate(start, end, (time_s - start_s) / (end_s - start_s))
        return self._extrapolate(start, time_s - start_s) if time_s - start_s <= self._max_age_s else None
