"""Console output: results on standard output, progress and notes on standard error."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO, TypeVar, cast

import click
import msgspec
from rich.console import Console
from rich.table import Column, Table

from skytally.common import logging_setup
from skytally.reports.formatting import format_rate_estimate
from skytally.schema.summary import Estimate, MetricsByClass

T = TypeVar("T")

_PIPE_WIDTH = 200
_MAX_UNFILTERED_CLASSES = 9


class _StderrStream:
    """The file of the stderr console. A write error never propagates, so it cannot end a flight.

    While log output is enabled, text goes through the log queue, since log lines can fill a pipe that nobody
    reads. The stream then reports that it is not a terminal, since a live display would erase log lines.
    """

    @property
    def _stream(self) -> TextIO:
        # A live display replaces `sys.stderr` with a proxy that writes back to the console.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)

    @property
    def encoding(self) -> str:
        return self._stream.encoding

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty() and not logging_setup.is_log_output_enabled()

    def write(self, text: str) -> int:
        if logging_setup.is_log_output_enabled():
            logging_setup.enqueue_text(text)
            return len(text)
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # This cannot be logged. Redirect the descriptor, so that the flush at exit does not fail too.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self.fileno())
            os.close(null_descriptor)
        return len(text)

    def flush(self) -> None:
        """Do nothing, because `write` does not buffer."""


def _create_console(stderr: bool) -> Console:
    """Create a console without markup, so that a class or file named "[red]" is printed literally."""
    file = cast(TextIO, _StderrStream()) if stderr and sys.stderr else None
    console = Console(file=file, stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


stdout_console = _create_console(stderr=False)
stderr_console = _create_console(stderr=True)


def print_json(result: object) -> None:
    """Print `result` on standard output as one line of JSON, in ASCII so that any encoding decodes it."""
    text = json.dumps(msgspec.to_builtins(result, str_keys=True), ensure_ascii=False)
    # A path that the locale cannot decode contains surrogates, which stand for its original bytes.
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    value = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity
    click.echo(json.dumps(value, separators=(",", ":")).encode())


def print_note(text: str) -> None:
    """Print `text` on standard error, without wrapping."""
    stderr_console.print(text, soft_wrap=True)


def track_progress(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Yield `items`, with a progress bar if standard error is a terminal."""
    from rich.progress import track  # imported lazily to save memory on the aircraft, which shows no bar

    yield from track(
        items,
        description,
        total,
        console=stderr_console,
        transient=True,
        disable=not stderr_console.is_terminal,
    )


def format_optional_number(value: float | None, digits: int = 2) -> str:
    """Format `value` with `digits` decimals, or as "n/a" if it is None."""
    return "n/a" if value is None else f"{value:.{digits}f}"


def format_estimate_with_interval(estimate: Estimate) -> str:
    """Format `estimate` with its confidence interval, unless that has zero width."""
    if estimate.value is None or estimate.low == estimate.high:
        return format_optional_number(estimate.value)
    low, high = format_optional_number(estimate.low), format_optional_number(estimate.high)
    return f"{estimate.value:.2f} ({low}–{high})"


def build_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a borderless table. Long cells wrap, because truncation would drop digits."""
    columns = (Column(name, overflow="fold") for name in header)
    result = Table(*columns, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        result.add_row(*map(str, row))
    return result


def build_metrics_table(metrics_by_class: MetricsByClass, title: str) -> Table:
    """Build the table of per-class and overall metrics. Recall is first, because a search depends on it.

    With many classes, those that have neither detections nor false negatives are omitted.
    """
    named_metrics = [*metrics_by_class.classes.items()]
    if len(metrics_by_class.classes) > _MAX_UNFILTERED_CLASSES:
        named_metrics = [
            (name, metrics) for name, metrics in named_metrics if metrics.detections or metrics.fn
        ]
    if len(metrics_by_class.classes) > 1:
        named_metrics.append(("overall", metrics_by_class.overall))
    header = ("class", "threshold", "recall", "precision", "FP/frame", "F1", "mean IoU", "TP", "FP", "FN")
    rows = (
        (
            name,
            "" if metrics.threshold is None else f"{metrics.threshold:g}",
            *map(format_estimate_with_interval, (metrics.recall, metrics.precision)),
            format_rate_estimate(metrics.false_positives_per_frame),
            *map(format_estimate_with_interval, (metrics.f1, metrics.mean_iou)),
            metrics.tp,
            metrics.fp,
            metrics.fn,
        )
        for name, metrics in named_metrics
    )
    return build_table(title, header, rows)
