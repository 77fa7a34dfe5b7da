"""When to repeat a request to the autopilot or a camera. The caller supplies the time."""

from collections import Counter
from collections.abc import Hashable

RETRY_INTERVAL_S = 3.0


class RequestSchedule:
    """Tracks requests and their responses by an arbitrary key."""

    def __init__(self) -> None:
        self._latest_activity_s: dict[Hashable, float] = {}
        self._attempt_counts = Counter[Hashable]()
        self._answered_keys: set[Hashable] = set()

    def record_response(self, key: Hashable, now_s: float) -> None:
        self._answered_keys.add(key)
        self._latest_activity_s[key] = now_s

    def is_answered(self, key: Hashable) -> bool:
        return key in self._answered_keys

    def claim_request(
        self, key: Hashable, now_s: float, max_attempts: float, interval_s: float = RETRY_INTERVAL_S
    ) -> bool:
        """Return whether to request `key` at `now_s`, and count that attempt.

        A request is due at first, and after `interval_s` without a response. One that was never answered
        ends after `max_attempts`, because the vehicle probably lacks that feature.
        """
        attempt_count = self._attempt_counts[key]
        if attempt_count and now_s - self._latest_activity_s[key] < interval_s:
            return False
        if attempt_count >= max_attempts and key not in self._answered_keys:
            return False
        self._attempt_counts[key] += 1
        self._latest_activity_s[key] = now_s
        return True
