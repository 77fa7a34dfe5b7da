"""Print an evaluation as tables. Each heading names its metrics in full, and recall comes first."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec import structs
from rich.table import Table

from skytally.cli.output import (
    build_metrics_table,
    build_table,
    format_estimate_with_interval,
    format_optional_number,
    stdout_console,
)
from skytally.evaluate.result import (
    Evaluation,
    FrameLevelMetricsByClass,
    MetricsWithAp,
    ProtocolMetrics,
    SliceMetrics,
)
from skytally.reports.formatting import format_rate_estimate
from skytally.schema.summary import MetricsByClass

T = TypeVar("T")

_MAX_MATRIX_CLASSES = 10


def print_evaluation(evaluation: Evaluation) -> None:
    """Print every table of `evaluation`, then its verdict."""
    title = f"{evaluation.detections} against {evaluation.labels}"
    stdout_console.print(f"{title}: {evaluation.labelled_frames:,} labelled frames", soft_wrap=True)
    for heading, section_table in _build_sections(evaluation):
        stdout_console.print(f"\n{heading}", style="bold", soft_wrap=True)
        stdout_console.print(section_table)
    stdout_console.print(f"\nVerdict: {evaluation.verdict}. {evaluation.reason}", soft_wrap=True)


def _build_sections(evaluation: Evaluation) -> Iterator[tuple[str, Table]]:
    class_names = [name for name, metrics in evaluation.classes.items() if metrics.detections or metrics.fn]
    class_names = class_names if len(evaluation.classes) >= _MAX_MATRIX_CLASSES else list(evaluation.classes)
    yield _build_object_section(evaluation, class_names)
    yield from _build_coco_sections(evaluation, class_names)
    if evaluation.frame_level:
        yield _build_frame_section(evaluation.frame_level, class_names)
    yield from _build_confusion_sections(evaluation, class_names)
    for key, slices in evaluation.slices.items():
        yield _build_slice_section(key, slices, class_names)
    for metrics in evaluation.protocols.values():
        yield _build_protocol_section(metrics, class_names)


def _select_rows(classes: Mapping[str, T], overall: T, class_names: list[str]) -> list[tuple[str, T]]:
    rows = [(name, classes[name]) for name in class_names if name in classes]
    return rows if len(classes) == 1 and rows else [*rows, ("overall", overall)]


def _build_object_section(evaluation: Evaluation, class_names: list[str]) -> tuple[str, Table]:
    frame_count = evaluation.labelled_frames
    scores = MetricsByClass(
        frames=frame_count,
        labelled_frames=frame_count,
        overall=evaluation.overall,
        classes={**evaluation.classes},
    )
    block_resampled = [name for name in class_names if evaluation.classes[name].resampled_by == "stretch"]
    resampling = "by flight"
    if block_resampled:
        resampling = "by blocks of frames, which excludes the variance between flights"
        if len(block_resampled) < len(class_names):
            resampling = f"by flight, but for {', '.join(block_resampled)} {resampling}"
    heading = f"Objects at the threshold, matched one to one at {evaluation.matching}"
    return f"{heading}\n95% confidence intervals, resampled {resampling}", build_metrics_table(scores, "")


def _build_coco_sections(evaluation: Evaluation, class_names: list[str]) -> Iterator[tuple[str, Table]]:
    coco, limit = evaluation.coco, evaluation.coco.max_detections
    rows = [
        (name, *(format_optional_number(value, 3) for value in structs.astuple(ap_metrics)))
        for name, ap_metrics in _select_rows(coco.classes, coco.overall, class_names)
    ]
    sizes = ("small", "medium", "large")
    yield (
        "COCO average precision (AP), over all scores; sizes split at 32 and 96 px and use IoU 0.50 to 0.95",
        build_table("", ("class", "AP50", "AP75", "AP50-95", *sizes), (row[:7] for row in rows)),
    )
    yield (
        f"COCO average recall (AR), at IoU 0.50 to 0.95, with the top 1, 10 and {limit} detections a frame",
        build_table("", ("class", "AR1", "AR10", f"AR{limit}", *sizes), ((row[0], *row[7:]) for row in rows)),
    )


def _build_frame_section(frame_level: FrameLevelMetricsByClass, class_names: list[str]) -> tuple[str, Table]:
    header = (
        "class",
        "recall",
        "precision",
        "TP",
        "unmatched TP",
        "FP",
        "FN",
        "TN",
        "accuracy",
        "always-empty",
    )
    rows = (
        (
            name,
            *map(format_optional_number, (counts.recall, counts.precision)),
            *(counts.tp, counts.tp_by_luck, counts.fp, counts.fn, counts.tn),
            *map(format_optional_number, (counts.accuracy, counts.always_empty_accuracy)),
        )
        for name, counts in _select_rows(frame_level.classes, frame_level.overall, class_names)
    )
    heading = (
        "Frame level: a frame with an alert is positive. Unmatched TP: no alert matched an object\n"
        "Always-empty: the accuracy of a detector that never alerts"
    )
    return heading, build_table("", header, rows)


def _build_confusion_sections(evaluation: Evaluation, class_names: list[str]) -> Iterator[tuple[str, Table]]:
    confusion = evaluation.confusion
    names = [*confusion.classes, "background"]
    indices = [*map(names.index, class_names), len(confusion.classes)]
    if len(class_names) <= _MAX_MATRIX_CLASSES:
        rows = [[names[row], *(str(confusion.matrix[row][column]) for column in indices)] for row in indices]
        rows[-1][-1] = ""
        header = ("labelled", *(names[column] for column in indices))
        yield "Confusion matrix: a column for each detected class", build_table("", header, rows)
    errors = (
        (name, *map(format_optional_number, structs.astuple(confusion.errors[name]))) for name in class_names
    )
    yield (
        "Per-class error: the fraction of labels not detected as their class (the full matrix is in --json)",
        build_table("", ("class", "error", "undetected", "misclassified"), errors),
    )


def _build_slice_section(
    key: str, slices: dict[str, SliceMetrics], class_names: list[str]
) -> tuple[str, Table]:
    def format_cells(metrics: MetricsWithAp) -> tuple[object, ...]:
        ratios = (
            format_estimate_with_interval(metrics.recall),
            format_estimate_with_interval(metrics.precision),
            format_rate_estimate(metrics.false_positives_per_frame),
            format_optional_number(metrics.ap50, 3),
        )
        return metrics.tp + metrics.fn, *ratios, metrics.resampled_by

    rows = (
        (name, value, slice_metrics.frames, *format_cells(slice_metrics.classes[name]))
        for name in class_names
        for value, slice_metrics in slices.items()
    )
    return f"By {key}", build_table(
        "",
        ("class", key, "frames", "objects", "recall", "precision", "FP/frame", "AP50", "resampled by"),
        rows,
    )


def _build_protocol_section(metrics: ProtocolMetrics, class_names: list[str]) -> tuple[str, Table]:
    rows = (
        (
            name,
            *(format_optional_number(value, 3) for value in (score.recall, score.precision, score.f1)),
            score.one_to_one,
            score.splits,
            score.merges,
        )
        for name, score in _select_rows(metrics.classes, metrics.overall, class_names)
    )
    header = ("class", "recall", "precision", "F1", "one to one", "splits", "merges")
    return f"{metrics.name}, at the threshold", build_table("", header, rows)
