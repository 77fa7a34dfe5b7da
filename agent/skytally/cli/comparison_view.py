"""Print a comparison of two detectors: each one's metrics, their differences, and what those show."""

from collections.abc import Iterator

from skytally.cli.evaluate_view import print_evaluation
from skytally.cli.output import build_table, format_optional_number, stdout_console
from skytally.evaluate.comparison import Comparison, MetricDifferences
from skytally.metrics.paired_difference import Difference

_HEADER = ("class", "metric", "baseline", "candidate", "difference", "95% interval", "resampled by", "better")
_UNIT_NAMES = {"flight": "flight", "stretch": "block", None: ""}


def print_comparison(comparison: Comparison) -> None:
    """Print the evaluation of each detector, then the differences."""
    for role, evaluation in (("Baseline", comparison.baseline), ("Candidate", comparison.candidate)):
        stdout_console.rule(role, align="left", characters="-")
        print_evaluation(evaluation)
        stdout_console.print()
    classes = {
        name: differences
        for name, differences in comparison.classes.items()
        if differences.objects or len(comparison.classes) == 1 or differences.false_positives_per_frame.value
    }
    rows = [*classes.items(), *([("overall", comparison.overall)] if len(comparison.classes) > 1 else [])]
    stdout_console.rule("Comparison", align="left", characters="-")
    stdout_console.print(
        f"{comparison.candidate.detections} (candidate) minus {comparison.baseline.detections} (baseline), "
        "paired on the same frames\n"
        "Unclear: the interval includes 0 or is undefined, which does not show that the two are equal",
        style="bold",
        soft_wrap=True,
    )
    stdout_console.print(build_table("", _HEADER, (row for entry in rows for row in _format_rows(*entry))))
    stdout_console.print("\nLabelled objects that only one of them detects", style="bold")
    counts = ((name, entry.objects, entry.only_baseline, entry.only_candidate) for name, entry in rows)
    stdout_console.print(build_table("", ("class", "objects", "only baseline", "only candidate"), counts))


def _format_rows(class_name: str, differences: MetricDifferences) -> Iterator[tuple[str, ...]]:
    for metric_name, difference, is_cost in (
        ("recall", differences.recall, False),
        ("FP/frame", differences.false_positives_per_frame, True),
        ("precision", differences.precision, False),
        ("F1", differences.f1, False),
        ("AP50", differences.ap50, False),
    ):
        digits = 5 if is_cost else 3  # at 10 frames a second, 0.001 is an alert every 100 s
        value, low, high = (
            "n/a" if number is None else f"{number:+.{digits}f}"
            for number in (difference.value, difference.low, difference.high)
        )
        yield (
            class_name,
            metric_name,
            format_optional_number(difference.baseline, digits),
            format_optional_number(difference.candidate, digits),
            value,
            "n/a" if difference.low is None else f"{low} to {high}",
            _UNIT_NAMES[difference.resampled_by],
            _select_better_detector(difference, is_cost),
        )


def _select_better_detector(difference: Difference, is_cost: bool) -> str:
    if difference.low is None or difference.high is None or difference.low <= 0 <= difference.high:
        return "unclear"
    return "candidate" if (difference.low > 0) != is_cost else "baseline"
