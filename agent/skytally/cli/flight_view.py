"""Terminal output of a run: live metrics during a flight, and the final results.

Writing to a terminal can block, as when an SSH session loses its connection. The flight never waits for it.
"""

import heapq
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import msgspec
import numpy as np
from rich.console import Group
from rich.live import Live
from rich.text import Text

from skytally.camera.source import SeekableSource
from skytally.cli.output import (
    build_metrics_table,
    format_estimate_with_interval,
    print_json,
    print_note,
    stderr_console,
    stdout_console,
)
from skytally.cli.reference_view import render_reference_pass
from skytally.cli.time_estimate import TYPICAL_DWELL_S, TimeEstimator, format_time_estimate
from skytally.onboard.agent import END_REASON_STOPPED, FlightResult, ReportCallback
from skytally.onboard.run_context import RunContext
from skytally.reports.formatting import (
    describe_false_alerts,
    describe_origin,
    describe_skipped_frames,
    format_duration,
    format_find_position,
    format_verdict,
    get_advice,
)
from skytally.schema.summary import Health, Summary

_REPORTS_PER_PROGRESS_LINE = 10  # applies when standard error is a file or the systemd journal
_MAX_LISTED_REASONS = 20
_MAX_LISTED_FINDS = 20
_VERDICT_STYLES = {"ok": "bold green", "degraded": "bold red", "unknown": "bold yellow"}


class FlightView:
    """A `RunObserver` that renders reports on a background thread. Use as a context manager."""

    def __init__(self) -> None:
        self._live_display = Live(
            console=stderr_console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._render_executor = ThreadPoolExecutor(1, "terminal")
        self._pending_render: Future[None] | None = None
        self._report_counter = itertools.count(1)
        self._verdict_text = "unknown"
        self._total_frame_count: int | None = None
        self._look_count: int | None = None
        self._time_estimator: TimeEstimator | None = None
        self._run_metadata: dict[str, object] = {}

    def __enter__(self) -> "FlightView":
        return self

    def __exit__(self, *_: object) -> None:
        self._render_executor.shutdown()
        self._live_display.stop()

    def begin_run(self, context: RunContext) -> ReportCallback:
        """Print the model, source and notes of `context`, and return the callback for reports."""
        header = context.header
        self._total_frame_count = None if context.source.live else context.source.length
        self._look_count = context.settings.looks
        if self._total_frame_count:
            intervals_s = np.diff(cast(SeekableSource, context.source).times_s)
            duration_s = float(intervals_s.clip(max=TYPICAL_DWELL_S).sum())  # without the pauses
            self._time_estimator = TimeEstimator(self._total_frame_count, duration_s, bool(self._look_count))
        self._run_metadata = {
            "drone": header.drone,
            "model": header.model,
            "provider": header.provider,
            "notes": context.notes,
        }
        print_note(f"{header.model} on {header.provider}, from {header.source}")
        for text in context.notes:
            print_note(text)
        if stderr_console.is_terminal:
            self._live_display.start()
        return self._submit_report

    def show_note(self, text: str) -> None:
        print_note(text)

    def print_flights_json(self, flights: Sequence[FlightResult]) -> None:
        """Print one JSON object with the last flight's summary and the directories of all `flights`."""
        result = self._run_metadata | {"flights": [str(flight.directory) for flight in flights]}
        if flights:
            last_flight = flights[-1]
            result = msgspec.to_builtins(last_flight.summary) | result
            result |= {"ended": last_flight.end_reason, "duration_s": round(last_flight.duration_s, 3)}
            result["processing_s"] = round(last_flight.processing_s, 3)
            result["resumable"] = last_flight.is_resumable
            result["health"] = last_flight.health
            result["corrupt_frame_reasons"] = last_flight.corrupt_frame_reasons
        print_json(result)

    def print_flights(self, flights: Sequence[FlightResult]) -> None:
        """Print each flight's metrics, coverage warnings and log directory."""
        for flight in flights:
            stdout_console.print(render_summary(flight.summary))
            for line in _iter_find_lines(flight):
                stdout_console.print(Text(line), soft_wrap=True)
            for warning in self._iter_coverage_warnings(flight):
                stdout_console.print(Text(warning, "yellow"), soft_wrap=True)
            stdout_console.print(f"Log: {flight.directory}", soft_wrap=True)
        if not flights:
            stdout_console.print("No flight: the aircraft was never armed.")

    def _iter_coverage_warnings(self, flight: FlightResult) -> Iterator[str]:
        """Yield what was not searched, so that zero detections are not mistaken for an empty area."""
        yield from flight.corrupt_frame_reasons[:_MAX_LISTED_REASONS]
        if len(flight.corrupt_frame_reasons) > _MAX_LISTED_REASONS:
            yield "--json lists the other unreadable frames."
        if self._look_count:
            yield describe_skipped_frames(self._look_count, flight.health.skipped_frames)
        if self._total_frame_count and flight.end_reason == END_REASON_STOPPED:
            frames_text = (
                f"{self._count_frames(flight.summary, flight.health)} of {self._total_frame_count} frames"
            )
            yield f"Stopped after {frames_text}: the metrics do not cover the remaining frames."
        if flight.is_resumable:
            yield "Run the same command again to continue. The log is unsealed until then."
        if flight.health.blind_s:
            yield f"The camera was blind for {flight.health.blind_s:g} s: that ground was not searched."
        yield from flight.health.faults

    def _submit_report(self, summary: Summary | None, health: Health) -> None:
        """Render a report in the background; skip it if the previous one is still being rendered."""
        if self._pending_render:
            if not self._pending_render.done():
                return
            self._pending_render.result()  # re-raises an exception from the render thread
        self._pending_render = self._render_executor.submit(self._render_report, summary, health)

    def _render_report(self, summary: Summary | None, health: Health) -> None:
        if summary and (estimator := self._time_estimator) and health.detector == "running":
            frame_count = self._count_frames(summary, health)
            if text := estimator.update_progress(frame_count, time.monotonic()):
                print_note(text)
        line = self._format_progress(summary, health)
        if summary and (verdict := format_verdict(summary.verdict, summary.failures)) != self._verdict_text:
            self._verdict_text = verdict
            change = f"At frame {summary.frames}, {summary.verdict.upper()}: {summary.reason}"
            print_note(f"{change} {get_advice(summary.failures)}".rstrip())
        if stderr_console.is_terminal:
            content = Group(Text(line), render_summary(summary)) if summary else Text(line)
            self._live_display.update(content, refresh=True)
        elif next(self._report_counter) % _REPORTS_PER_PROGRESS_LINE == 0:
            if summary:
                line += (
                    f", recall {format_estimate_with_interval(summary.overall.recall)}, {self._verdict_text}"
                )
            print_note(line)

    def _count_frames(self, summary: Summary, health: Health) -> int:
        """Return the number of searched frames, including those that `--looks` skipped."""
        return summary.frames + (health.skipped_frames if self._look_count else 0)

    def _format_progress(self, summary: Summary | None, health: Health) -> str:
        total_text = f" of {self._total_frame_count}" if self._total_frame_count else ""
        fields = [
            f"frame {self._count_frames(summary, health)}{total_text}" if summary else "waiting for arming",
            f"{health.frames_per_s:.1f} frames/s",
        ]
        if self._time_estimator and (remaining_s := self._time_estimator.remaining_s):
            fields.append(f"about {format_time_estimate(remaining_s)} left")
        if health.camera == "blind":
            fields.append(f"CAMERA BLIND ({health.camera_fault})")
        return ", ".join([*fields, *health.faults])


def _iter_find_lines(flight: FlightResult) -> Iterator[str]:
    """Yield a recording's duration and its highest-scoring finds in order of time, with file and position."""
    if not (finds := flight.recording_finds):
        return
    yield f"Finds in {format_duration(flight.duration_s)} of recording: {len(finds):,}"
    listed = heapq.nlargest(_MAX_LISTED_FINDS, finds, key=lambda history: history.latest.score or 1.0)
    for history in sorted(listed, key=lambda history: history.first.frame):
        find, origin = history.latest, history.first.origin
        assert origin is not None
        score_text = "missed" if find.score is None else f"{find.score:.2f}"
        origin_text = describe_origin(origin, with_time=False)
        yield f"  {find.name} {find.find} ({score_text}): {origin_text}: {format_find_position(find)}"
    if len(finds) > len(listed):
        yield f"  and {len(finds) - len(listed):,} with lower scores; `skytally export` writes them all."


def render_summary(summary: Summary) -> Group:
    """Return the metrics table, verdict and warnings of `summary` as one renderable."""
    tag_conditions = (("SIMULATED", summary.simulated), ("UNCALIBRATED", not summary.calibrated))
    tags = [tag for tag, applies in tag_conditions if applies]
    title = (
        f"Flight {' '.join([summary.flight_id, *tags])}: "
        f"{summary.labelled_frames} of {summary.frames} frames labelled, {summary.matching}, 95% intervals"
    )
    counts_text = ", ".join(
        f"{name} {metrics.detections}" for name, metrics in summary.classes.items() if metrics.detections
    )
    detections_text = f"Detections in all frames: {counts_text or 'none'}"
    lines = [
        Text(detections_text if summary.frames else "No frame was searched."),
        Text(describe_false_alerts(summary)),
        *render_reference_pass(summary),
        Text.assemble((summary.verdict.upper(), _VERDICT_STYLES[summary.verdict]), f": {summary.reason}"),
    ]
    if summary.failures:
        lines.append(Text(get_advice(summary.failures), _VERDICT_STYLES["degraded"]))
    lines += [Text(warning, "yellow") for warning in summary.warnings]
    if summary.corrupt_frames:
        lines.append(
            Text(f"Frames that could not be read, and were not searched: {summary.corrupt_frames}", "yellow")
        )
    return Group(Text(title), build_metrics_table(summary, ""), *lines)
