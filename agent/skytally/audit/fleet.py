"""Aggregate the audits of many flights by drone, model and date.

A group reports the median and the worst value of each metric, because a mean would mask one bad flight.
Copies of one flight count once, as the copy with the worst verdict and then the worst integrity.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import median

from msgspec import Struct

from skytally.audit.log_verifier import INTEGRITY_BY_SEVERITY, Integrity
from skytally.audit.result import AuditResult


class AuditFailure(Struct, frozen=True):
    """A flight directory that could not be audited."""

    folder: str
    error: str


class FleetGroup(Struct, frozen=True, kw_only=True):
    """Flight counts and metrics of one drone, model or date. Altered and untrusted logs add no metrics."""

    name: str
    flights: int
    passed: int
    degraded: int
    missed_objects: int
    false_alerts: int
    """Degraded flights by failure. A flight with both counts in each."""
    unknown: int
    median_recall: float | None
    lowest_recall: float | None
    median_precision: float | None
    lowest_precision: float | None
    median_false_positives_per_frame: float | None
    highest_false_positives_per_frame: float | None


class FleetAudit(Struct, frozen=True, kw_only=True):
    """The output of `audit --json` for several flights; field names are public."""

    integrity: Integrity
    """The most severe integrity state of any flight."""
    passed: bool
    flights: list[AuditResult]
    unaudited: list[AuditFailure]
    by_drone: list[FleetGroup]
    by_model: list[FleetGroup]
    by_date: list[FleetGroup]

    @property
    def distinct_flights(self) -> list[AuditResult]:
        """One copy of each audited flight, in chronological order."""
        return _select_distinct_flights(self.flights)

    @property
    def flight_count(self) -> int:
        """The number of distinct flights, including those that could not be audited."""
        return len(self.distinct_flights) + len(self.unaudited)

    @property
    def is_rescored(self) -> bool:
        """Whether any metrics and group counts are a what-if, at thresholds that were not flown."""
        return any(audit.rescored for audit in self.flights)

    @property
    def statement(self) -> list[str]:
        """Sentences that count the flights as they were flown, with the most serious result first."""
        audits, total = self.distinct_flights, self.flight_count
        failure_counts = Counter(failure for audit in audits for failure in audit.actual_failures)
        verdict_counts = Counter(audit.actual_summary.verdict for audit in audits)
        failed_keys = {_get_flight_key(audit) for audit in self.flights if not audit.passed}
        failed_count = len(failed_keys) + len(self.unaudited)
        unknown_count = verdict_counts["unknown"] + len(self.unaudited)
        problem_counts = {
            "The detector missed people on {} flights.": failure_counts["missed_objects"],
            "{} logs did not pass the audit.": failed_count,
            "The detector gave too many false alerts on {} flights.": failure_counts["false_alerts"],
            "The detector could not be judged on {} flights.": unknown_count,
        }
        return [
            *(text.format(f"{count} of {total}") for text, count in problem_counts.items() if count),
            f"The detector was ok on {verdict_counts['ok']} of {total} flights, and {total - failed_count} "
            f"of {total} logs are sealed with a trusted key and agree with their metrics.",
        ]

    @property
    def error_messages(self) -> list[str]:
        """The reasons why flights did not pass."""
        messages = [
            f"{audit.folder}: {reason}"
            for audit in self.flights
            for reason in filter(None, (*audit.findings[:3], audit.disagreement))
        ]
        messages += [
            f"{audit.folder}: last known position: {audit.last_position}."
            for audit in self.flights
            if audit.last_position
        ]
        if untrusted_count := sum(
            not audit.key_trusted and audit.integrity != "altered" for audit in self.flights
        ):
            messages.append(f"Logs that anyone could have signed (verify with --trust): {untrusted_count:,}.")
        return messages + [f"Not audited: {failure.error}" for failure in self.unaudited]

    @property
    def warning_messages(self) -> list[str]:
        """Warnings about logs that passed on their counts only, and about drones with several keys."""
        passed_audits = [audit for audit in self.distinct_flights if audit.passed]
        messages = []
        if log_count := sum(audit.has_only_counts_verified for audit in passed_audits):
            messages.append(
                f"Logs of another estimator, of which only the counts could be checked: {log_count:,}. "
                "Their ratios and verdicts here are recomputed, and may differ from what the crew saw."
            )
        for drone in sorted({audit.drone for audit in self.flights if not audit.key_trusted}):
            if (key_count := len({audit.key for audit in self.flights if audit.drone == drone})) > 1:
                messages.append(f"The flights of {drone} are signed with {key_count} different keys.")
        return messages

    @property
    def groupings(self) -> dict[str, list[FleetGroup]]:
        """The groups, by the name of their grouping key."""
        return {"drone": self.by_drone, "model": self.by_model, "date": self.by_date}


def aggregate_audits(results: Iterable[AuditResult | AuditFailure]) -> FleetAudit:
    """Combine per-flight `results`. A flight that could not be audited counts as damaged."""
    results = list(results)
    audits = [result for result in results if isinstance(result, AuditResult)]
    audits.sort(key=lambda audit: (audit.began_utc, audit.folder))
    failures = [result for result in results if isinstance(result, AuditFailure)]
    failures.sort(key=lambda failure: failure.folder)
    states: list[Integrity] = ["damaged" if failures else "sealed", *(audit.integrity for audit in audits)]
    distinct = _select_distinct_flights(audits)
    return FleetAudit(
        integrity=max(states, key=INTEGRITY_BY_SEVERITY.index),
        passed=not failures and all(audit.passed for audit in audits),
        flights=audits,
        unaudited=failures,
        by_drone=_group_audits(distinct, lambda audit: audit.drone),
        by_model=_group_audits(distinct, lambda audit: f"{audit.model} ({audit.model_sha256[:8]})"),
        by_date=_group_audits(distinct, lambda audit: audit.began_utc[:10]),
    )


def _get_flight_key(audit: AuditResult) -> tuple[str, str, str]:
    return audit.began_utc, audit.drone, audit.flight_id


def _select_distinct_flights(audits: Iterable[AuditResult]) -> list[AuditResult]:
    """Return the worst copy of each flight. The verdict ranks first: a bad copy must not mask `degraded`."""

    def get_severity(audit: AuditResult) -> tuple[int, ...]:
        failures, integrity_rank = audit.actual_failures, INTEGRITY_BY_SEVERITY.index(audit.integrity)
        return "missed_objects" in failures, len(failures), integrity_rank, not audit.passed

    worst_copies = {_get_flight_key(audit): audit for audit in sorted(audits, key=get_severity)}
    return sorted(worst_copies.values(), key=_get_flight_key)


def _group_audits(
    audits: list[AuditResult], get_group_name: Callable[[AuditResult], str]
) -> list[FleetGroup]:
    """Group `audits` by name, keeping simulated flights separate from real ones."""
    groups = defaultdict(list)
    for audit in audits:
        groups[get_group_name(audit) + (", simulated" if audit.simulated else "")].append(audit)
    return [_summarize_group(name, members) for name, members in sorted(groups.items())]


def _summarize_group(name: str, audits: list[AuditResult]) -> FleetGroup:
    overall = [audit.overall for audit in audits if audit.has_usable_metrics]
    recalls = [metrics.recall.value for metrics in overall if metrics.recall.value is not None]
    precisions = [metrics.precision.value for metrics in overall if metrics.precision.value is not None]
    rates = [rate for metrics in overall if (rate := metrics.false_positives_per_frame.value) is not None]
    return FleetGroup(
        name=name,
        flights=len(audits),
        passed=sum(audit.passed for audit in audits),
        degraded=sum(audit.verdict == "degraded" for audit in audits),
        missed_objects=sum("missed_objects" in audit.failures for audit in audits),
        false_alerts=sum("false_alerts" in audit.failures for audit in audits),
        unknown=sum(audit.verdict == "unknown" for audit in audits),
        median_recall=median(recalls) if recalls else None,
        lowest_recall=min(recalls, default=None),
        median_precision=median(precisions) if precisions else None,
        lowest_precision=min(precisions, default=None),
        median_false_positives_per_frame=median(rates) if rates else None,
        highest_false_positives_per_frame=max(rates, default=None),
    )
