"""The only reader of the wall clock.

On a board without an RTC battery, the wall clock starts in the past and jumps at the first time
synchronization, so it is only used for timestamps. Ordering and durations come from `time.monotonic`.
"""

import time
from datetime import datetime, timezone


def get_utc_s() -> float:
    """Return the Unix time in seconds, rounded to milliseconds."""
    return round(time.time(), 3)  # noqa: TID251


def format_utc(seconds: float, pattern: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    """Format the Unix time `seconds` in UTC with the `strftime` format `pattern`."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime(pattern)
