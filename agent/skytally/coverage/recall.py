"""The single-frame recall that a sortie's evidence supports at each moment of the flight.

- The summaries give the flight's level. Injected targets and labelled spot checks move it for the time
  around them.
- Evidence against the detector only lowers recall: a withdrawn estimate never restores the validated one.
- Everything used here crosses the radio link, so the station needs no log.
"""

import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np

from skytally.estimation.expected_recall import VARIANCE_MODEL, Proportion
from skytally.estimation.injection_totals import list_changed_conditions, match_targets
from skytally.metrics.boxes import BoolArray, FloatArray
from skytally.metrics.matcher import match_frame
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import FlightHeader, Injection, LabelBox, SpotCheckRequest
from skytally.schema.reference import ReferenceState
from skytally.schema.summary import Estimate, Summary

ASSUMED_LOW_RATIO = 0.4
"""The lower bound of a validated recall, for another day: days of one dataset differ by this much."""
PENALTY = 0.5
"""Multiplies a recall that the evidence contradicts without measuring it."""
MAX_MEASURED_WIDTH = 0.6
"""Spot checks measure recall once its interval is at most this wide. At half of it, they override a pass."""
MAX_SUMMARY_GAP_S = 30.0
"""After this long without a summary, as in a link outage, the state of the detector is unknown."""
LOCAL_WINDOW_S = 8.0
"""The standard deviation of the Gaussian window in which targets count as local evidence."""
_PRIOR_TRIALS = 6.0
"""The weight of the flight's level against local evidence."""
_SUBJECT_VARIANCE = 0.02
"""Of a detection's variance: the missing person is not one of those who were labelled."""
_LABEL_FRAME_CORRELATION, _MAX_LABELLED_FRAMES_PER_S = 0.3, 0.5
"""Consecutive labelled frames show the same people."""


@dataclass(frozen=True, slots=True)
class _Evidence:
    """One class's estimates in a summary."""

    real: Estimate
    real_count: int
    reference: Estimate
    expected: Estimate


_NO_EVIDENCE = _Evidence(Estimate(), 0, Estimate(), Estimate())


@dataclass(slots=True)
class _Period:
    """Consecutive summaries with one state, and the evidence in the last of them."""

    start_s: float
    end_s: float
    state: ReferenceState
    failures: frozenset[str]
    pass_count: int
    """The number of reference passes that had begun."""
    evidence: _Evidence


class _Level(NamedTuple):
    """A recall and its interval, before the adjustment for local evidence."""

    value: float
    low: float
    high: float
    ceiling: float
    """The most that local evidence may raise `value` to."""
    is_measured: bool


class Trial(NamedTuple):
    """How many of the `total` targets in one frame were found."""

    at_s: float
    found: int
    total: int


class RecallTimeline:
    """The evidence of the flight `header` for the recall of `class_name`, which is one of its classes."""

    def __init__(self, header: FlightHeader, class_name: str) -> None:
        self._header, self._class_name = header, class_name
        self._validated = header.calibration.classes.get(class_name) if header.calibration else None
        self._periods: list[_Period] = []
        self._pass_count = 0
        self.injected: dict[int, tuple[int, int]] = {}
        """The found and total injected targets, by frame number."""
        self._injected_counts = 0, 0
        """The sums of `injected`, as of the last call of `compute_recall`."""
        self._changed_conditions_s: list[float] = []
        self._labelled: dict[int, Trial] = {}

    def add_summary(self, t_s: float, summary: Summary | SummaryMessage) -> None:
        """Add `summary`, published at flight time `t_s`. One that arrives out of order is ignored."""
        last = self._periods[-1] if self._periods else None
        if last and t_s < last.end_s - 1:
            return
        evidence = last.evidence if last else _NO_EVIDENCE
        if metrics := summary.classes.get(self._class_name):
            evidence = _Evidence(
                metrics.recall,
                metrics.tp + metrics.fn,
                # A message omits what did not fit, and a withdrawn estimate is undefined.
                _select_defined(metrics.reference_recall, evidence.reference),
                _select_defined(metrics.expected_recall, evidence.expected),
            )
        state = summary.reference.state if isinstance(summary, Summary) else summary.reference_state or "none"
        status = state, frozenset(summary.failures), self._pass_count
        if (
            last
            and t_s - last.end_s <= MAX_SUMMARY_GAP_S
            and (last.state, last.failures, last.pass_count) == status
        ):
            last.end_s, last.evidence = max(t_s, last.end_s), evidence
        else:
            self._periods.append(_Period(t_s, t_s, *status, evidence))

    def start_reference_pass(self) -> None:
        """Count a new pass. Its estimate does not apply to the ground that was searched before it."""
        self._pass_count += 1

    def add_injection(self, injection: Injection) -> None:
        """Add the conditions and the targets of `injection`, unless it is a control."""
        if injection.change is None:
            return
        if list_changed_conditions(injection.change):
            insort(self._changed_conditions_s, injection.t_s)
        class_id = self._header.classes.index(self._class_name)
        if targets := [target for target in injection.targets if target.class_id == class_id]:
            is_found = match_targets(msgspec.structs.replace(injection, targets=targets), self._header)
            self.injected[injection.frame] = int(is_found.sum()), len(targets)

    def set_label(self, spot_check: SpotCheckRequest, boxes: list[LabelBox]) -> None:
        """Set or replace the labelled `boxes` of `spot_check`, a frame of the search."""
        self._labelled.pop(spot_check.frame, None)
        if total := sum(box.name == self._class_name and not (box.ignore or box.difficult) for box in boxes):
            missed = match_frame(self._header, spot_check.candidates, boxes).list_false_negatives()
            found = total - sum(box.name == self._class_name for box in missed)
            self._labelled[spot_check.frame] = Trial(spot_check.at_s, found, total)

    def compute_recall(
        self, spans_s: list[tuple[float, float, float]], at_s: FloatArray, injected: list[Trial]
    ) -> tuple[FloatArray, BoolArray]:
        """Return the rows value, low and high with a column for each time slot, and which are measured.

        `spans_s` has each slot's first and last flight time, and that until which a verdict applies to it.
        `at_s` has its capture time. `injected` is the attribute of that name, with capture times.
        """
        self._injected_counts = sum(trial.found for trial in injected), sum(trial.total for trial in injected)
        levels = [self._compute_level(*span_s) for span_s in spans_s]
        value, low, high, ceiling, is_measured = np.array(levels, np.float64).reshape(-1, 5).T
        ratio = _compute_local_ratio(at_s, injected, VARIANCE_MODEL.frame, np.inf)
        ratio *= _compute_local_ratio(
            at_s, list(self._labelled.values()), _LABEL_FRAME_CORRELATION, _MAX_LABELLED_FRAMES_PER_S
        )
        local = np.minimum(value * ratio, ceiling)
        high = np.clip(high + np.minimum(local - value, 0), local, 1)
        return np.stack([local, low * np.minimum(ratio, 1), high]), is_measured > 0

    def _compute_level(self, start_s: float, end_s: float, verdict_end_s: float) -> _Level:
        """Return the recall of the ground that was searched between flight times `start_s` and `end_s`."""
        periods, get_start_s = self._periods, attrgetter("start_s")
        if not periods:
            return self._assume_level(_NO_EVIDENCE)
        first = max(0, bisect_right(periods, start_s, key=get_start_s) - 1)
        is_monitored = (
            max(start_s - periods[first].end_s, periods[first].start_s - end_s) <= MAX_SUMMARY_GAP_S
        )
        last = max(first + 1, bisect_right(periods, verdict_end_s, key=get_start_s))
        nearby = periods[first : last + (not is_monitored)]
        changes_s = self._changed_conditions_s
        is_withdrawn = any(period.state == "withdrawn" for period in nearby) or (
            bisect_left(changes_s, start_s) < bisect_right(changes_s, end_s)
        )
        final = periods[-1].evidence
        evidence = replace(nearby[-1].evidence, real=final.real, real_count=final.real_count)
        level = self._measure_level(evidence, None if is_withdrawn else self._find_pass_evidence(first))
        if is_withdrawn:
            value = PENALTY * min(level.value, self._assume_level(evidence, level.value).value)
            return _Level(value, 0.0, level.high, value, False)
        level = self._apply_failures(level, {failure for period in nearby for failure in period.failures})
        return level if is_monitored else level._replace(low=PENALTY * level.low, is_measured=False)

    def _apply_failures(self, level: _Level, failures: set[str]) -> _Level:
        """Return `level`, lowered for the `failures` of a `degraded` verdict that it does not reflect."""
        if "missed_objects" in failures and self._validated:
            required = self._validated.required_recall
            if level.is_measured and level.value < required:
                return level
            value = min(level.value, required if level.is_measured else PENALTY * required)
            return level._replace(value=value, low=PENALTY * min(level.low, value), ceiling=value)
        return level._replace(low=PENALTY * level.low) if failures and not level.is_measured else level

    def _find_pass_evidence(self, index: int) -> _Evidence | None:
        """Return the latest evidence from a reference pass that covers the period at `index`."""
        own, evidence = self._periods[index], None
        if own.state == "measuring" and own.evidence.expected.value is not None:
            return None  # injection has stopped
        for later_index in range(index, len(self._periods)):
            period = self._periods[later_index]
            if period.pass_count != own.pass_count or (evidence and period.state != "valid"):
                break
            if period.state == "valid" and period.evidence.expected.value is not None:
                evidence = period.evidence
        return evidence

    def _measure_level(self, evidence: _Evidence, from_pass: _Evidence | None) -> _Level:
        """Return the level from the spot checks in `evidence`, or else `from_pass`, or else validation."""
        real = evidence.real
        if real.value is not None and real.low is not None and real.high is not None and evidence.real_count:
            bounds = Proportion(real.value, 1 / (1 / evidence.real_count + _SUBJECT_VARIANCE)).to_estimate()
            low, high = min(real.low, bounds.low or 0.0), max(real.high, bounds.high or 1.0)
            if high - low <= (MAX_MEASURED_WIDTH / 2 if from_pass else MAX_MEASURED_WIDTH):
                return _Level(real.value, low, high, high, True)
        if from_pass and (value := from_pass.expected.value) is not None:
            ceiling = max(value, from_pass.reference.value or 0.0)
            # Compositing biases injected recall low, and a conspicuous crew biases the pass's estimate high.
            found, total = self._injected_counts
            injected = min(value, (found + _PRIOR_TRIALS * value) / (total + _PRIOR_TRIALS))
            low, high = min(from_pass.expected.low or 0.0, injected), from_pass.expected.high or 1.0
            return _Level(math.sqrt(value * injected), low, high, ceiling, True)
        return self._assume_level(evidence)

    def _assume_level(self, evidence: _Evidence, default: float = 0.0) -> _Level:
        """Return the validated recall, or else `default`, lowered to the worst of today's `evidence`."""
        validated = self._validated.recall if self._validated else Estimate(default)
        value = validated.value or 0.0
        if evidence.real.value is not None:
            pooled = Proportion(evidence.real.value, evidence.real_count).pool_with(Proportion(value, 2.0))
            value = min(value, pooled.value)
        for estimate in (evidence.reference, evidence.expected):
            value = value if estimate.value is None else min(value, estimate.value)
        low = ASSUMED_LOW_RATIO * min(value, validated.low or 0.0)
        return _Level(value, low, validated.high or 1.0, value, False)


def _select_defined(estimate: object, previous: Estimate) -> Estimate:
    return estimate if isinstance(estimate, Estimate) and estimate.value is not None else previous


def _compute_local_ratio(
    at_s: FloatArray, trials: list[Trial], frame_correlation: float, max_frames_per_s: float
) -> FloatArray:
    """Return the recall of `trials` around each of `at_s`, relative to that of all `trials`."""
    ratio = np.ones(len(at_s))
    if not any(trial.found for trial in trials):
        return ratio
    times_s, found, total = np.array(sorted(trials), np.float64).T
    expected = total * found.sum() / total.sum()
    # Targets in one frame, and frames in quick succession, are worth fewer independent trials.
    frames_per_s = (np.searchsorted(times_s, times_s + 2.0) - np.searchsorted(times_s, times_s - 2.0)) / 4.0
    weights = np.minimum(1, max_frames_per_s / frames_per_s) / (1 + frame_correlation * (total - 1))
    starts, ends = (np.searchsorted(times_s, at_s + sign * 3 * LOCAL_WINDOW_S) for sign in (-1, 1))
    prior = _PRIOR_TRIALS * found.sum() / total.sum()
    for index in np.flatnonzero(ends > starts).tolist():
        rows = slice(starts[index], ends[index])
        window = weights[rows] * np.exp(-0.5 * ((times_s[rows] - at_s[index]) / LOCAL_WINDOW_S) ** 2)
        ratio[index] = (window @ found[rows] + prior) / (window @ expected[rows] + prior)
    return ratio
