"""Rate limits: bytes per second for MQTT messages, and events per minute for the logs."""

from collections import deque

BURST_S = 0.1
"""Bandwidth that was unused for up to this long can still be spent."""
BYTES_PER_KBIT = 125


class RateLimiter:
    """Limits the mean send rate to `rate_kbit_s` (a token bucket that allows a negative balance).

    A message of any size may be sent while `can_send` is true. The next one waits for its transmission time.
    """

    def __init__(self, rate_kbit_s: float) -> None:
        self._bytes_per_s = rate_kbit_s * BYTES_PER_KBIT
        self._next_send_s = float("-inf")

    def can_send(self, now_s: float) -> bool:
        return now_s >= self._next_send_s

    def record_sent(self, size_bytes: int, now_s: float) -> None:
        self._next_send_s = max(self._next_send_s, now_s - BURST_S) + size_bytes / self._bytes_per_s


class EventRateLimiter:
    """Allows at most `max_per_minute` events in any 60-second window."""

    def __init__(self, max_per_minute: int) -> None:
        self._times_s: deque[float] = deque(maxlen=max_per_minute)

    def try_acquire(self, now_s: float) -> bool:
        """Count an event at `now_s` and return True, or return False if it would exceed the rate limit."""
        if len(self._times_s) == self._times_s.maxlen and now_s - self._times_s[0] <= 60:
            return False
        self._times_s.append(now_s)
        return True
