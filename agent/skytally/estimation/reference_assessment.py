"""Combines a reference pass with the spot checks: the three recall estimates, and the verdict on them.

- Real subjects in spot checks are pooled into the expected recall, and a verdict that they decide stands.
- `ok` needs a lower confidence bound to meet the requirement, and no contrary evidence from real subjects.
- A withdrawn estimate never gives `ok`. It gives `degraded` if it is too low even with the adapted chips.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import asdict, astuple

from skytally.common.names import format_names
from skytally.estimation.count_estimates import Z_95
from skytally.estimation.expected_recall import (
    Proportion,
    compute_ground_factor,
    estimate_expected_recall,
    estimate_injected_recall,
    estimate_reference_recall,
)
from skytally.estimation.injection_totals import get_target_samples, list_withdrawal_causes
from skytally.estimation.reference_passes import MIN_SUBJECT_FRAMES, PassEvidence, ReferencePasses
from skytally.metrics.requirement import VerdictResult, format_distinct
from skytally.schema.reference import Condition, ReferenceState, ReferenceStatus
from skytally.schema.summary import ClassMetrics, Estimate, Metrics

OK_Z_SCORE = 1.0
"""Most of the variance is the allowance for other ground, which no pass reduces: 1.96 would preclude `ok`."""
MIN_OK_SAMPLE_SIZE = 8.0
"""The pass's own effective sample size for `ok`: two subjects in 17 looks, and never one subject."""
DEGRADED_Z_SCORE = 0.3
"""A missed warning is the worse error, so `degraded` needs less evidence than `ok`."""
_PRIMARY_CLASS = "person"
_ADVICE: dict[ReferenceState, str] = {
    "none": "Fly a reference pass over people whose presence is known, and label its frames.",
    "flying": "A reference pass is in progress.",
    "unlabelled": f"Label the reference pass: at least {MIN_SUBJECT_FRAMES} frames must show its subjects.",
    "measuring": "Too little of the search has been compared with the reference pass.",
    "valid": "",
    "withdrawn": "The {} changed since the reference pass, so its estimate is withdrawn. Fly a new one.",
}
_EXCESS_FALSE_POSITIVES_ADVICE = (
    "The detector is confused by this ground, so the reference pass's estimate is withdrawn. "
    "People may be missed here."
)


class ClassRecall(NamedTuple):
    """The estimates of one class. `expected` and `recent` are set even if the estimate is withdrawn."""

    reference: Proportion
    injected: Proportion | None
    ground_factor: float
    expected: Proportion | None
    recent: Proportion | None
    """As `expected`, for the last few injected frames of a flight in progress."""
    is_contradicted: bool


class ReferenceAssessment:
    """The estimates of the selected one of `passes`. `real` is the recall in spot checks, where known.

    `has_excess_false_positives` withdraws the estimate: on ground that confuses the detector, chips of the
    reference subjects can stand out while real people do not.
    """

    def __init__(
        self,
        passes: ReferencePasses,
        real: Mapping[str, Proportion],
        has_landed: bool,
        has_excess_false_positives: bool = False,
    ) -> None:
        self._real, self._has_landed = real, has_landed
        evidence = passes.select_for_estimate(has_landed)
        if evidence is None:
            self._classes: dict[str, ClassRecall] = {}
            self.status = ReferenceStatus(advice=_ADVICE["none"])
            return
        self._classes = {name: self._estimate_class(evidence, name) for name in evidence.subjects}
        state, totals = evidence.get_state(has_landed), evidence.injections
        causes: list[Condition] = list_withdrawal_causes(totals, has_landed)
        advice = _ADVICE[state].format(" and ".join(cause.replace("_", " ") for cause in causes))
        if state == "valid" and has_excess_false_positives:
            state, advice = "withdrawn", _EXCESS_FALSE_POSITIVES_ADVICE
        self.status = ReferenceStatus(
            state=state,
            advice=advice,
            is_flying=passes.is_flying,
            number=evidence.opening.number,
            reused_from=evidence.opening.reused_from,
            picked_frames=len(evidence.frames),
            labelled_frames=sum(frame.marks is not None for frame in evidence.frames.values()),
            subjects={name: counts.subjects for name, counts in evidence.subjects.items()},
            injected_frames=max(totals.search_frames.values(), default=0),
            changed_conditions=causes,
            disagreements={
                name: f"Recall for {name} is {real[name].value:.2f} in spot checks, which disagrees with "
                f"{entry.reference.value * entry.ground_factor:.2f} from the reference pass and injection."
                for name, entry in self._classes.items()
                if entry.is_contradicted and state == "valid"
            },
            regions={name: list(regions) for name, regions in totals.regions.items()},
            example_picture=totals.example_picture,
        )

    def extend_metrics(self, name: str, metrics: Metrics) -> ClassMetrics:
        """Return the `metrics` of class `name` with its reference, injected and expected recall."""
        entry = self._classes.get(name)
        proportions = (entry.reference, entry.injected, self._get_expected(name)) if entry else (None,) * 3
        reference, injected, expected = (
            proportion.to_estimate() if proportion else Estimate() for proportion in proportions
        )
        return ClassMetrics(
            **asdict(metrics), reference_recall=reference, injected_recall=injected, expected_recall=expected
        )

    def describe_failure(self, required: Mapping[str, float]) -> str | None:
        """Describe the first class whose expected recall is under its `required` recall, if any is."""
        for name, limit in required.items():
            entry = self._classes.get(name)
            if entry is None or entry.expected is None or self.status.state == "flying":
                continue
            if self.status.state == "withdrawn":
                if entry.expected.compute_bound(DEGRADED_Z_SCORE) < limit:
                    return (
                        f"Recall for {name} is probably under the required {limit:.2f}: the reference pass "
                        f"and injection suggest no more than about {entry.expected.value:.2f}. "
                        f"{self.status.advice}"
                    )
                continue
            for proportion, period in ((entry.expected, ""), (entry.recent, " on the latest ground")):
                if proportion and proportion.compute_bound(DEGRADED_Z_SCORE) < limit:
                    qualifier = "" if (proportion.to_estimate().high or 1.0) < limit else "probably "
                    return _describe_recall(name, proportion, period, f"{qualifier}under", limit)
        return None

    def decide_recall(self, required: Mapping[str, float], proven: Collection[str]) -> VerdictResult | None:
        """Return `ok` or `unknown` for the `required` recalls, or None if the pass gives no estimate.

        Spot checks have already shown the `proven` classes to meet theirs. A search is for people: if they
        are a class, other classes need only show no sign of failure.
        """
        essential = [_PRIMARY_CLASS] if _PRIMARY_CLASS in required else list(required)
        if not any(map(self._get_expected, essential)):
            return None
        unproven = []
        for name, limit in required.items():
            if name in proven:
                continue
            if reason := self._describe_low_estimate(name, limit):
                return VerdictResult("unknown", reason)
            expected = self._get_expected(name)
            is_sufficient = expected and self._classes[name].reference.sample_size >= MIN_OK_SAMPLE_SIZE
            if expected and is_sufficient and expected.compute_bound(-OK_Z_SCORE) >= limit:
                continue
            if name not in essential:
                unproven.append(name)
            elif expected:
                reason = _describe_recall(name, expected, "", "not surely over", limit)
                return VerdictResult("unknown", f"{reason} A pass over more people would narrow it.")
            else:
                return VerdictResult("unknown", f"The reference pass has too few labelled {name} subjects.")
        name, expected = next((name, entry) for name in essential if (entry := self._get_expected(name)))
        relation = "over" if (expected.to_estimate().low or 0.0) >= required[name] else "probably over"
        reason = _describe_recall(name, expected, "", relation, required[name])
        return VerdictResult(
            "ok", f"{reason} Recall for {format_names(unproven)} is not established." if unproven else reason
        )

    def describe_recent_decline(self, required: Mapping[str, float]) -> str | None:
        """Describe the first class whose recall on the latest ground is probably under its `required` one."""
        for name, limit in required.items():
            recent = self._classes[name].recent if name in self._classes else None
            if recent and recent.compute_bound(DEGRADED_Z_SCORE) < limit:
                return f"Injection on the latest ground suggests too low a recall for {name}."
        return None

    def _get_expected(self, name: str) -> Proportion | None:
        entry = self._classes.get(name)
        return entry.expected if entry and self.status.state == "valid" else None

    def _describe_low_estimate(self, name: str, limit: float) -> str | None:
        """Describe a point estimate of class `name` that is under `limit`, if there is one."""
        if (real := self._real.get(name)) and real.value < limit:
            value_text, limit_text = format_distinct(real.value, limit)
            return (
                f"Recall for {name} is {value_text} on the few real subjects in spot checks, under the "
                f"required {limit_text}, so the reference pass cannot settle it."
            )
        entry = self._classes.get(name)
        periods = ((entry.expected, ""), (entry.recent, " on the latest ground")) if entry else ()
        for proportion, period in periods:
            if proportion and proportion.value < limit:
                return _describe_recall(name, proportion, period, "not yet surely under", limit)
        return None

    def _estimate_class(self, evidence: PassEvidence, name: str) -> ClassRecall:
        subjects, real = evidence.subjects[name], self._real.get(name)
        search, latest, control = get_target_samples(evidence.injections, name)
        ground_factor = compute_ground_factor(subjects, search, control)
        expected = recent = None
        is_contradicted = False
        if subjects.frames >= MIN_SUBJECT_FRAMES:
            expected = estimate_expected_recall(subjects, ground_factor, search.frames)
            if latest.frames < search.frames and not self._has_landed:
                recent_factor = compute_ground_factor(subjects, latest, control)
                recent = estimate_expected_recall(subjects, recent_factor, latest.frames)
            if real:
                is_contradicted = _are_inconsistent(expected, real)
                expected = expected.pool_with(real)
        return ClassRecall(
            estimate_reference_recall(subjects),
            estimate_injected_recall(subjects, search) if search.total else None,
            ground_factor,
            expected,
            recent,
            is_contradicted,
        )


def _are_inconsistent(first: Proportion, second: Proportion) -> bool:
    """Return whether the two-proportion z-test rejects equality at the 5% level."""
    pooled = first.pool_with(second).value
    variance = pooled * (1 - pooled) * (1 / first.sample_size + 1 / second.sample_size)
    return (first.value - second.value) ** 2 > Z_95**2 * variance


def _describe_recall(name: str, proportion: Proportion, period: str, relation: str, limit: float) -> str:
    value, low, high, required = format_distinct(*astuple(proportion.to_estimate()), limit)
    return (
        f"From the reference pass, expected recall for {name} is {value} ({low} to {high}){period}, "
        f"{relation} the required {required}."
    )
