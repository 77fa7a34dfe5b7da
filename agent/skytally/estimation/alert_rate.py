"""False alerts per minute, counted in finds, and their test against the crew's capacity.

A rejected find is false and a confirmed one is not. Of the others, a fraction 1 − precision is taken as
false, and all of them may be: a real object stays in view for longer than a false one, so finds are false at
least as often as detections are.
"""

import math
from collections import deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from skytally.metrics.requirement import format_distinct
from skytally.schema.records import Find
from skytally.schema.summary import Estimate

_OVERLOAD_FACTOR = 2.0
"""The alternative hypothesis: false alerts arrive at this multiple of the capacity."""


class AlertCounts(NamedTuple):
    """The detector's finds in `duration_s` seconds, by the crew's answer."""

    duration_s: float
    rejected: int
    undecided: int

    def estimate_false_rate(self, precision: Estimate) -> Estimate:
        """Estimate false alerts per minute. Without a `precision`, every undecided find is taken as false."""
        if self.duration_s <= 0:
            return Estimate()
        true_fractions = (precision.value or 0.0, 1.0 if precision.high is None else precision.high, 0.0)
        counts = (self.rejected + self.undecided * (1 - fraction) for fraction in true_fractions)
        return Estimate(*(round(60 * count / self.duration_s, 4) for count in counts))

    def compute_log_ratio(self, rate: Estimate, capacity_per_minute: float) -> float:
        """Return the Poisson log likelihood ratio for `rate`'s lower bound being over the capacity."""
        excess = (rate.low or 0.0) * math.log(_OVERLOAD_FACTOR) - capacity_per_minute * (_OVERLOAD_FACTOR - 1)
        return excess * self.duration_s / 60


class AlertCounter:
    """Counts the detector's finds over the flight and over its last `window_s` seconds of capture time."""

    def __init__(self, window_s: float) -> None:
        self.duration_s = 0.0
        self._window_s = window_s
        self._last_capture_s: float | None = None
        self._alert_count = 0
        self._last_find_number = 0
        self._manual_finds: set[int] = set()
        self._reference_decisions: dict[int, str] = {}
        """A reference subject is a real object, so its find counts as confirmed."""
        self._recent: deque[tuple[float, int]] = deque()

    def add_frame(self, at_s: float, pause_s: float = 0.0) -> None:
        """Advance the duration and the recent window to capture time `at_s`, less a pause of `pause_s`."""
        if self._last_capture_s is not None:
            self.duration_s += max(0.0, at_s - self._last_capture_s - pause_s)
        self._last_capture_s = at_s
        while self._recent and self._recent[0][0] < self.duration_s - self._window_s:
            self._recent.popleft()

    def start_leg(self) -> None:
        """Leave the time between two legs out of the duration."""
        self._last_capture_s = None

    def add_find(self, find: Find) -> None:
        """Count the first record of a detector's find. New finds come in ascending order of number."""
        if find.reference:
            self._reference_decisions[find.find] = "confirmed"
        if find.find <= self._last_find_number or find.find in self._manual_finds:
            return
        if find.score is None:
            self._manual_finds.add(find.find)
        else:
            self._alert_count += 1
            self._last_find_number = find.find
            self._recent.append((self.duration_s, find.find))

    def count_cumulative(self, decisions: Mapping[int, str]) -> AlertCounts:
        """Count the alerts of the whole flight. `decisions` maps find numbers to review decisions."""
        alert_decisions = [
            decision
            for number, decision in {**decisions, **self._reference_decisions}.items()
            if number <= self._last_find_number and number not in self._manual_finds
        ]
        return _count_decisions(round(self.duration_s, 3), self._alert_count, alert_decisions)

    def count_recent(self, decisions: Mapping[int, str]) -> AlertCounts:
        """Count the alerts of the recent window. `decisions` is as for `count_cumulative`."""
        decisions = {**decisions, **self._reference_decisions}
        alert_decisions = [decisions[number] for _, number in self._recent if number in decisions]
        return _count_decisions(
            min(round(self.duration_s, 3), self._window_s), len(self._recent), alert_decisions
        )


def describe_overload(rate: Estimate, capacity_per_minute: float, period: str, is_significant: bool) -> str:
    """State that `rate` is, or if not `is_significant` may be, over the crew's capacity."""
    assert rate.value is not None and rate.high is not None
    value, capacity = format_distinct(
        rate.value if is_significant else rate.high, capacity_per_minute, min_decimals=1
    )
    if is_significant:
        return f"False alerts come at {value} a minute{period}, over the crew's capacity of {capacity}."
    return f"False alerts may come at up to {value} a minute{period}; the crew's capacity is {capacity}."


def _count_decisions(duration_s: float, alert_count: int, decisions: Collection[str]) -> AlertCounts:
    rejected, confirmed = (
        sum(decision == kind for decision in decisions) for kind in ("rejected", "confirmed")
    )
    return AlertCounts(duration_s, rejected, max(0, alert_count - rejected - confirmed))
