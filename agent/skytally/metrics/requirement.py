"""What a calibration requires of a detector, and the check of fully labelled frames against it.

Recall and the false-positive rate are judged. Precision is not: it falls with prevalence, so a healthy
detector has a precision near 0 on a real search.
"""

from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from skytally.metrics.jackknife import compute_wilson_bound
from skytally.schema.calibration import Calibration
from skytally.schema.summary import Estimate, Failure, Metrics, MetricsByClass, Verdict

MIN_REQUIRED_FRACTION = 0.5
"""Of the validated value. With a requirement near zero, a detector that had stopped working would pass."""
_RULE_OF_THREE = 3
"""With no event in n frames, the 95% upper bound of the rate is 3/n."""

_ScoresT = TypeVar("_ScoresT", bound=MetricsByClass)


class VerdictResult(NamedTuple):
    """A verdict, its reason, the estimated further spot checks to decide it, and the failed requirements."""

    verdict: Verdict
    reason: str
    checks_needed: int | None = None
    failures: tuple[Failure, ...] = ()


def compute_required_ratio(validated: float, margin: float, explicit: float | None = None) -> float:
    """Return `explicit`, or else `validated` less `margin`; never under half of `validated`."""
    requested = validated - margin if explicit is None else explicit
    return max(round(requested, 4), MIN_REQUIRED_FRACTION * validated)


def compute_equivalent_rate(precision: float, true_positives: float, frame_count: int) -> float:
    """Return the false positives per frame that give `precision` on the validation frames."""
    return true_positives * (1 / precision - 1) / frame_count


def compute_false_positive_limit(validated_rate: float, factor: float, frame_count: int) -> float:
    """Return the default limit per frame. It is above 0 even if validation had no false positive."""
    return max(factor * validated_rate, _RULE_OF_THREE / frame_count)


def get_false_positive_limit(calibration: Calibration, name: str) -> float:
    """Return the limit on false positives per frame that `calibration` sets for class `name`.

    A file that states no limit gets the default one, or the equivalent of an explicit required precision.
    """
    entry = calibration.classes[name]
    if entry.max_false_positives_per_frame is not None:
        return entry.max_false_positives_per_frame
    precision, frame_count = entry.precision.value or 1.0, max(1, calibration.frames)
    true_positives = (entry.recall.value or 0.0) * entry.objects
    is_explicit = abs(entry.required_precision - compute_required_ratio(precision, calibration.margin)) > 1e-4
    if is_explicit and entry.required_precision > 0:
        return compute_equivalent_rate(entry.required_precision, true_positives, frame_count)
    validated_rate = compute_equivalent_rate(precision, true_positives, frame_count)
    return compute_false_positive_limit(validated_rate, calibration.false_positive_factor, frame_count)


def check_requirements(
    scores: MetricsByClass, calibration: Calibration, omitted_frame_count: int = 0
) -> VerdictResult:
    """Judge fully labelled frames: the one rule of `calibrate`, `evaluate` and a fully labelled flight.

    The exact values decide `degraded`. `ok` also needs recall's lower confidence bound to meet the
    requirement, so a small sample cannot give it. `omitted_frame_count` is the number of frames left
    out by labels that omit empty frames; if it is not 0, false positives are not judged and there is no `ok`.
    """
    failures_and_reasons: list[tuple[Failure, str]] = []
    unproven: list[str] = []
    for name, metrics in scores.classes.items():
        recall, required = metrics.recall.value, calibration.classes[name].required_recall
        if recall is None:
            unproven.append(f"No {name} is labelled here, so its recall is unknown.")
        elif recall < required:
            value_text, required_text = format_distinct(recall, required)
            failures_and_reasons.append(
                ("missed_objects", f"Recall for {name} is {value_text}, under the required {required_text}.")
            )
        elif (low := _get_recall_lower_bound(metrics)) < required:
            low_text, required_text = format_distinct(low, required)
            unproven.append(
                f"Recall for {name} is {recall:.2f} on {metrics.tp + metrics.fn:,} labelled objects, but on "
                f"similar frames it may be as low as {low_text}, under the required {required_text}."
            )
        rate, limit = metrics.false_positives_per_frame.value, get_false_positive_limit(calibration, name)
        if not omitted_frame_count and rate is not None and rate > limit:
            value_text, limit_text = format_distinct(rate, limit)
            reason = f"The false-positive rate for {name} is {value_text} per frame, "
            reason += f"over the limit of {limit_text}."
            failures_and_reasons.append(("false_alerts", reason))
    if omitted_frame_count:
        unproven.append(describe_omitted_frames(omitted_frame_count))
    if failures_and_reasons:
        return combine_failures(failures_and_reasons)
    if unproven:
        return VerdictResult("unknown", " ".join(unproven))
    names = ", ".join(scores.classes)
    return VerdictResult(
        "ok", f"Recall and false positives meet their requirements on these frames for {names}."
    )


def combine_failures(failures_and_reasons: list[tuple[Failure, str]]) -> VerdictResult:
    """Build a `degraded` result from (failure, reason) pairs. Missed objects come first."""
    ordered = sorted(failures_and_reasons, key=lambda pair: pair[0] != "missed_objects")
    failures = tuple(dict.fromkeys(failure for failure, _ in ordered))
    return VerdictResult("degraded", " ".join(reason for _, reason in ordered), failures=failures)


def withhold_false_positives(scores: _ScoresT) -> _ScoresT:
    """Return `scores` without the metrics that labels omitting empty frames would bias upward."""

    def withhold_metrics(metrics: Metrics) -> Metrics:
        return replace(metrics, precision=Estimate(), false_positives_per_frame=Estimate(), f1=Estimate())

    classes = {name: withhold_metrics(metrics) for name, metrics in scores.classes.items()}
    return replace(scores, overall=withhold_metrics(scores.overall), classes=classes)


def describe_omitted_frames(count: int) -> str:
    """Explain why labels that leave out `count` frames give no false-positive rate, and give the fix."""
    return (
        f"The labels leave out {count:,} images and mark few or none as empty, so false positives cannot be "
        "counted. If the unlisted images are empty, give --unlisted-images empty; if the listed ones were "
        "chosen without regard to their content, give --unlisted-images unchecked."
    )


def format_distinct(*values: float, min_decimals: int = 2) -> list[str]:
    """Format `values` with the fewest decimals that keep unequal values and zero apart."""
    for decimals in range(min_decimals, 7):
        if len({f"{value:.{decimals}f}" for value in (0.0, *values)}) == len({0.0, *values}):
            break
    return [f"{value:.{decimals}f}" for value in values]


def _get_recall_lower_bound(metrics: Metrics) -> float:
    object_count = metrics.tp + metrics.fn
    return min(metrics.recall.low or 0.0, compute_wilson_bound(metrics.tp / object_count, object_count, -1))


def get_validated_rate(calibration: Calibration, class_name: str) -> Estimate:
    """Return the validated false positives per frame of `class_name`.

    If the calibration lacks it, derive it from precision and recall, with no confidence interval.
    """
    entry = calibration.classes[class_name]
    precision, recall = entry.precision.value, entry.recall.value
    if entry.false_positives_per_frame.value is not None or not (precision and recall and calibration.frames):
        return entry.false_positives_per_frame
    return Estimate(compute_equivalent_rate(precision, recall * entry.objects, calibration.frames))
