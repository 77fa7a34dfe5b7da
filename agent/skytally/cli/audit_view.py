"""Print audit results to the terminal."""

from skytally.audit.fleet import FleetAudit
from skytally.audit.result import AuditResult
from skytally.cli.output import (
    build_metrics_table,
    build_table,
    format_estimate_with_interval,
    format_optional_number,
    stdout_console,
)
from skytally.cli.reference_view import render_injection_regions, render_reference_pass
from skytally.reports.formatting import (
    describe_false_alerts,
    format_rate,
    format_rate_estimate,
    format_verdict,
    get_advice,
)


def print_flight_audit(audit: AuditResult) -> None:
    """Print one flight's integrity, metrics and verdict."""
    qualifiers = (", simulated" if audit.simulated else "") + ("" if audit.calibrated else ", uncalibrated")
    stdout_console.print(
        f"Flight {audit.flight_id} of {audit.drone}, {audit.began_utc}{qualifiers}", style="bold"
    )
    headline, *details = audit.statement
    stdout_console.print(
        headline,
        style="green" if audit.passed else "red",
        soft_wrap=True,
    )
    for line in (*(f"  {finding}" for finding in audit.findings), *details, *audit.notes, ""):
        stdout_console.print(line, soft_wrap=True)
    title = f"{audit.frames:,} frames, {audit.labelled_frames:,} labelled, {audit.matching}"
    stdout_console.print(build_metrics_table(audit, title))
    if audit.last_position:
        stdout_console.print(f"\nLast known position: {audit.last_position}.", style="bold", soft_wrap=True)
    offline_text = "" if audit.offline_s is None else f", offline for {audit.offline_s:g} s"
    outage_text = f"No camera signal for {audit.blind_s:g} s{offline_text}"
    stdout_console.print(f"\nFinds: {audit.finds:,}. {outage_text}, of {audit.duration_s:.1f} s.")
    stdout_console.print(describe_false_alerts(audit))
    for text in (*render_reference_pass(audit), *render_injection_regions(audit)):
        stdout_console.print(text, soft_wrap=True)
    if audit.low_recall_cells_text:
        stdout_console.print(audit.low_recall_cells_text, style="yellow", soft_wrap=True)
    actual = audit.actual_summary
    lines = [f"Warning: {warning}" for warning in audit.warnings]
    if audit.rescored:
        lines.append(f"What-if verdict, at thresholds that were not flown: {audit.verdict}. {audit.reason}")
    lines.append(f"Verdict{' as flown' if audit.rescored else ''}: {actual.verdict}. {actual.reason}")
    for line in lines:
        stdout_console.print(line, soft_wrap=True)
    if actual.failures:
        stdout_console.print(get_advice(actual.failures), style="red", soft_wrap=True)


def print_fleet_audit(fleet: FleetAudit) -> None:
    """Print the counts of flights, a table of the flights, a table per grouping, and the messages."""
    stdout_console.print(" ".join(fleet.statement) + "\n", style="bold", soft_wrap=True)
    counted_directories = {audit.folder for audit in fleet.distinct_flights}
    what_if_text = ", what-if at thresholds that were not flown" if fleet.is_rescored else ""
    flight_rows = [
        (
            audit.flight_id
            + (" (simulated)" if audit.simulated else "")
            + ("" if audit.folder in counted_directories else " (copy)"),
            audit.drone,
            audit.integrity_text,
            audit.verdict_text,
            *([format_verdict(audit.verdict, audit.failures)] if fleet.is_rescored else []),
            *(_format_metrics(audit) if audit.has_usable_metrics else ()),
        )
        for audit in fleet.flights
    ]
    verdict_columns = ("verdict as flown", "what-if verdict") if fleet.is_rescored else ("verdict",)
    columns = ("flight", "drone", "log", *verdict_columns, "recall", "precision", "FP/frame", "weakest class")
    title = "Flights, with what-if metrics" if fleet.is_rescored else "Flights"
    stdout_console.print(build_table(title, columns, flight_rows))
    for grouping_key, groups in fleet.groupings.items():
        group_columns = (
            grouping_key,
            "flights",
            "passed",
            "degraded",
            "unknown",
            "recall",
            "precision",
            "FP/frame",
        )
        rows = [
            (
                *(group.name, group.flights, group.passed, group.degraded, group.unknown),
                _format_median_and_min(group.median_recall, group.lowest_recall),
                _format_median_and_min(group.median_precision, group.lowest_precision),
                f"{format_rate(group.median_false_positives_per_frame)}, "
                f"{format_rate(group.highest_false_positives_per_frame)}",
            )
            for group in groups
        ]
        title = f"\nBy {grouping_key}{what_if_text}: median, and worst flight"
        stdout_console.print(build_table(title, group_columns, rows))
    for message in fleet.error_messages:
        stdout_console.print(message, style="red", soft_wrap=True)
    for message in fleet.warning_messages:
        stdout_console.print(message, style="yellow", soft_wrap=True)


def _format_metrics(audit: AuditResult) -> tuple[str, ...]:
    overall = audit.overall
    rate = format_rate_estimate(overall.false_positives_per_frame)
    return (
        format_estimate_with_interval(overall.recall),
        format_estimate_with_interval(overall.precision),
        rate,
        audit.weakest_class_text,
    )


def _format_median_and_min(median: float | None, minimum: float | None) -> str:
    return f"{format_optional_number(median)}, {format_optional_number(minimum)}"
