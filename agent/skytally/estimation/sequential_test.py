"""The sequential test behind the verdict: recall and the false-positive rate against their requirements.

- The evidence is a likelihood ratio, mixed over alternatives that are better or worse than required. By
  Ville's inequality it reaches 1/α with probability at most α, so it may be tested after every label.
- `degraded` needs one requirement shown to fail, over the flight or in the recent window. Its significance
  level is divided among all requirements and all windows.
- `ok` needs every requirement shown to be met, and recent spot checks that still support each one.
- A requirement is shown to be met or to fail only if its confidence interval agrees.
- The test is a function of the current labels: it does not depend on earlier verdicts.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from skytally.estimation.count_estimates import Z_95
from skytally.metrics.requirement import VerdictResult, combine_failures, format_distinct
from skytally.schema.summary import Estimate, Failure

SIGNIFICANCE_LEVEL = 0.05
MIN_FRAMES = 4
"""Fewer frames than this cannot show how correlated the boxes within one frame are."""

Direction = Literal[1, -1]
"""Better (1) or worse (-1) than required."""

_ALTERNATIVES = {1: ((0.6, 0.7), (1.35, 0.3)), -1: ((-0.6, 0.1), (-1.8, 0.9))}
"""By direction: the log-odds shift and mixture weight of a slight and of a gross deviation. A healthy
detector is a margin above its requirement; one that fails tends to fail by far more."""
_VILLE_SLACK = 12
"""Ville's bound is loose by more than this factor, as measured on flights exactly at their requirement: the
ratio moves a whole frame at a time and so overshoots, and a conservative interval must also agree."""
_WINDOW_ALPHA_FRACTION = 1 / 3
_FRAMES_PER_EXTRA_TRIAL = 10
"""With this many frames, the boxes of one frame may count as two independent trials."""
_TYPICAL_CHECK_COUNT = 30
_MAX_CHECKS_NEEDED = 999


class ProportionEvidence(NamedTuple):
    """A requirement tested as a proportion of boxes, over the flight or over the recent window."""

    metric: Estimate
    """What is reported: recall, or false positives per frame."""
    proportion: Estimate
    """What is tested: recall, or precision."""
    required: float
    """The value of `proportion` at which `metric` is exactly at its limit. At most 0 if always met."""
    frame_count: float
    """Labelled frames that contribute to the proportion."""
    box_count: float
    """The proportion's denominator over all frames."""
    min_trials: float = 0.0
    """A lower bound on the effective sample size, where frames are sampled in proportion to their boxes."""
    tolerance: float = 0.0
    """How far under `required` the proportion may fall through the sampling error of `box_count` alone."""

    @property
    def is_known(self) -> bool:
        return self.required <= 0 or self.proportion.value is not None

    @property
    def is_below_required(self) -> bool:
        return self.proportion.value is not None and self.proportion.value < self.required

    def excludes_required(self, direction: Direction) -> bool:
        """Return whether the whole confidence interval lies on that side of the requirement."""
        low, high = self.proportion.low, self.proportion.high
        if low is None or high is None:
            return False
        return low >= self.required if direction > 0 else high < self.required

    def compute_log_ratio(self, direction: Direction) -> float:
        """Return the log likelihood ratio for being better or worse than required."""
        if direction < 0 and self.tolerance:
            return self._replace(required=self.required - self.tolerance, tolerance=0.0).compute_log_ratio(-1)
        if self.required <= 0:
            return direction * math.inf
        if self.frame_count < MIN_FRAMES or not self.excludes_required(direction):
            return 0.0
        trial_count = self._compute_effective_trials()
        gains = zip(self._compute_gains(direction), _ALTERNATIVES[direction], strict=True)
        slight, gross = (trial_count * gain + math.log(weight) for gain, (_, weight) in gains)
        return max(slight, gross) + math.log1p(math.exp(-abs(slight - gross)))

    def estimate_check_multiple(self, log_threshold: float) -> float:
        """Estimate the further spot checks that reach `log_threshold`, as a multiple of those so far."""
        gain = max(self._compute_gains(-1 if self.is_below_required else 1))
        log_ratio = gain * self._compute_effective_trials()
        multiple = (log_threshold + math.log(2)) / log_ratio - 1 if log_ratio > 0 else math.inf
        return max(multiple, MIN_FRAMES / self.frame_count - 1)

    def _compute_gains(self, direction: Direction) -> list[float]:
        """Return each alternative's log likelihood ratio per trial."""
        value = self.proportion.value
        assert value is not None
        shifts = (shift for shift, _ in _ALTERNATIVES[direction])
        return [shift * value - math.log1p(self.required * math.expm1(shift)) for shift in shifts]

    def _compute_effective_trials(self) -> float:
        """Return the effective sample size, derived from the confidence bound that faces the requirement."""
        value, low, high = self.proportion.value, self.proportion.low, self.proportion.high
        assert value is not None and low is not None and high is not None
        bound = high if self.is_below_required else low
        sampling_variance = (bound - value) ** 2 / max(Z_95**2 * bound * (1 - bound), 1e-9)
        # The boxes of one frame may be fully correlated, and the flight so far is a sample of the whole.
        max_trials = self.frame_count * (1 + self.frame_count / _FRAMES_PER_EXTRA_TRIAL)
        trial_count = 1 / (sampling_variance + 2 / self.box_count)
        return min(max_trials, max(trial_count, self.min_trials if self.is_below_required else 0.0))


class ClassRequirement(NamedTuple):
    """One class's minimum recall (`missed_objects`) or maximum false positives per frame (`false_alerts`)."""

    failure: Failure
    class_name: str
    limit: float
    cumulative: ProportionEvidence
    recent: ProportionEvidence

    @property
    def subject(self) -> str:
        """What a labelled frame must contain to contribute to this requirement."""
        return self.class_name if self.failure == "missed_objects" else f"{self.class_name} alert"

    @property
    def metric_name(self) -> str:
        name = "Recall" if self.failure == "missed_objects" else "The false-positive rate"
        return f"{name} for {self.class_name}"

    def describe_result(
        self, evidence: ProportionEvidence, direction: Direction, period: str, qualifier: str = ""
    ) -> str:
        """State the metric, its interval, and that it is on `direction`'s side of the limit."""
        metric = evidence.metric
        assert metric.value is not None and metric.low is not None and metric.high is not None
        value, low, high, limit = format_distinct(metric.value, metric.low, metric.high, self.limit)
        interval = "" if low == high else f" ({low} to {high})"
        if self.failure == "missed_objects":
            unit, relation = "", f"{'over' if direction > 0 else 'under'} the required {limit}"
        else:
            unit, relation = " per frame", f"{'under' if direction > 0 else 'over'} the limit of {limit}"
        return f"{self.metric_name} is {value}{unit}{interval}{period}, {qualifier}{relation}."

    def describe_undecided(self, evidence: ProportionEvidence, period: str) -> str:
        """Say why the test is undecided: the interval contains the limit, or it rests on too few frames."""
        direction: Direction = -1 if evidence.is_below_required else 1
        if not evidence.excludes_required(direction):
            return self.describe_result(evidence, direction, period, "not yet surely ")
        return (
            f"{self.metric_name} looks {'better' if direction > 0 else 'worse'} than required{period}, "
            f"but the {evidence.frame_count:.0f} checked frames that held any {self.subject} "
            "are not yet enough for a verdict."
        )


class SequentialTest:
    """The test of `requirements` on a flight that is `window_count` windows of `window_s` seconds long."""

    def __init__(
        self, requirements: Sequence[ClassRequirement], window_count: float, window_s: float
    ) -> None:
        self._requirements = requirements
        self._window_count = window_count
        duration = f"{window_s / 60:.0f} minutes" if window_s >= 120 else f"{window_s:g} s"
        self.recent_period = f" in the last {duration}"
        self.log_threshold = math.log(len(requirements) / SIGNIFICANCE_LEVEL / _VILLE_SLACK)
        """The log likelihood ratio that shows a failure over the flight."""
        self.recent_log_threshold = self.log_threshold + math.log(
            max(window_count, 1) / _WINDOW_ALPHA_FRACTION
        )
        """Each window is one more opportunity for a type I error, so each later one needs more evidence."""

    def find_failures(self) -> list[tuple[Failure, str]]:
        """Return (failure, reason) for each kind of failure that is shown, from its strongest evidence."""
        reasons: dict[Failure, str] = {}
        periods = [("", self.log_threshold, [entry.cumulative for entry in self._requirements])]
        if self._window_count > 1:
            periods.append(
                (
                    self.recent_period,
                    self.recent_log_threshold,
                    [entry.recent for entry in self._requirements],
                )
            )
        for period, log_threshold, evidence in periods:
            log_ratios = [entry.compute_log_ratio(-1) for entry in evidence]
            for index in sorted(range(len(evidence)), key=lambda index: -log_ratios[index]):
                if log_ratios[index] >= log_threshold:
                    requirement = self._requirements[index]
                    reasons.setdefault(
                        requirement.failure, requirement.describe_result(evidence[index], -1, period)
                    )
        return list(reasons.items())

    def decide_verdict(self, labelled_frame_count: int) -> VerdictResult:
        """Return the verdict after `labelled_frame_count` labelled spot checks."""
        if not labelled_frame_count:
            return VerdictResult("unknown", "No spot check has been answered yet.", _TYPICAL_CHECK_COUNT)
        if failures := self.find_failures():
            return combine_failures(failures)
        return self.check_undecided(labelled_frame_count) or self._describe_pass()

    def check_undecided(self, labelled_frame_count: int) -> VerdictResult | None:
        """Return `unknown` unless every requirement is shown to be met and is supported by recent checks."""
        return self._check_cumulative(labelled_frame_count) or self._check_recent()

    def select_requirements(self, is_selected: Callable[[ClassRequirement], bool]) -> "SequentialTest":
        """Return a test of the requirements that satisfy `is_selected`, with this test's thresholds."""
        test = copy.copy(self)
        test._requirements = list(filter(is_selected, self._requirements))
        return test

    def is_recall_met(self, class_name: str, labelled_frame_count: int) -> bool:
        """Return whether the spot checks alone show that the recall of `class_name` is as required."""
        key = ("missed_objects", class_name)
        test = self.select_requirements(lambda entry: (entry.failure, entry.class_name) == key)
        return test.check_undecided(labelled_frame_count) is None

    def _check_cumulative(self, check_count: int) -> VerdictResult | None:
        """Return `unknown` unless every requirement is shown to be met over the flight."""
        for entry in self._requirements:
            if not entry.cumulative.is_known:
                reason = (
                    f"{entry.metric_name} is not known, as no checked frame has held any {entry.subject}."
                )
                if entry.failure == "missed_objects":
                    return VerdictResult(
                        "unknown", f"{reason} More spot checks of empty ground cannot settle it."
                    )
                return VerdictResult("unknown", reason, MIN_FRAMES)
        pass_threshold = math.log(1 / SIGNIFICANCE_LEVEL)
        undecided = [
            entry for entry in self._requirements if entry.cumulative.compute_log_ratio(1) < pass_threshold
        ]
        if not undecided:
            return None
        # One requirement is enough to fail, but all must pass.
        if failing := [entry for entry in undecided if entry.cumulative.is_below_required]:
            log_threshold = self.log_threshold
            requirement = min(
                failing, key=lambda entry: entry.cumulative.estimate_check_multiple(log_threshold)
            )
        else:
            log_threshold = pass_threshold
            requirement = max(
                undecided, key=lambda entry: entry.cumulative.estimate_check_multiple(log_threshold)
            )
        checks_needed = requirement.cumulative.estimate_check_multiple(log_threshold) * check_count
        reason = requirement.describe_undecided(requirement.cumulative, "")
        return VerdictResult("unknown", reason, _round_check_count(checks_needed))

    def _check_recent(self) -> VerdictResult | None:
        """Return `unknown` unless the recent window supports every requirement."""
        period = self.recent_period
        for entry in self._requirements:
            if not entry.recent.is_known:
                reason = (
                    f"{entry.metric_name} is met over the flight, "
                    f"but no check{period} has held any {entry.subject}."
                )
                return VerdictResult(
                    "unknown", reason, None if entry.failure == "missed_objects" else MIN_FRAMES
                )
            if entry.recent.is_below_required:
                checks_needed = (
                    entry.recent.estimate_check_multiple(self.log_threshold) * entry.recent.frame_count
                )
                return VerdictResult(
                    "unknown",
                    entry.describe_undecided(entry.recent, period),
                    _round_check_count(checks_needed),
                )
        return None

    def _describe_pass(self) -> VerdictResult:
        """Return `ok`, stating the recall with the smallest margin."""
        recalls = [entry for entry in self._requirements if entry.failure == "missed_objects"]
        tightest = min(recalls, key=lambda entry: (entry.cumulative.metric.low or 0.0) - entry.limit)
        if tightest.cumulative.metric.value is None:  # a required recall of 0 is met without a label
            return VerdictResult("unknown", f"No checked frame has held any {tightest.subject}.")
        return VerdictResult("ok", tightest.describe_result(tightest.cumulative, 1, ""))


def _round_check_count(check_count: float) -> int:
    """Round to one significant digit, within 1 and `_MAX_CHECKS_NEEDED`."""
    count = math.ceil(min(max(check_count, 1), _MAX_CHECKS_NEEDED))
    return count if count < 10 else min(_MAX_CHECKS_NEEDED, int(float(f"{count:.1g}")))
