"""Run `audit` on one flight, or on a fleet in local processes or on a Dask cluster.

In a fleet, a flight that cannot be audited is reported and does not stop the others.
"""

import logging
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import quote

from skytally.audit.auditor import FlightAuditor
from skytally.audit.fleet import AuditFailure, FleetAudit, aggregate_audits
from skytally.audit.log_verifier import reject_invalid_records
from skytally.audit.result import AuditResult
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.common.errors import InputError
from skytally.common.files import write_atomic
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.flightlog.directory import check_readable, is_flight_directory
from skytally.flightlog.reader import read_flight_header
from skytally.schema.messages import StationEvidence

logger = logging.getLogger(__name__)

DASK_CONNECT_TIMEOUT_S = 10
_DEFAULT_SETTINGS = AuditSettings()

_AuditTask = tuple[Path, AuditSettings, StationEvidence | None, str | None]
"""The arguments of `_run_auditor`."""
_TaskResult = tuple[AuditResult | AuditFailure, str]
"""A flight's result, and its HTML report if one was requested."""


def audit_flight(
    directory: Path,
    settings: AuditSettings = _DEFAULT_SETTINGS,
    evidence: StationEvidence | None = None,
    report_path: Path | None = None,
) -> AuditResult:
    """Audit the flight in `directory`, and write its HTML report to `report_path` if that is set.

    Raise InputError if the log is unreadable or inconsistent, or `settings` do not fit the flight.
    """
    if report_path is None:
        return _run_auditor(directory, settings, evidence, list_url=None)[0]
    _check_report_path(report_path)
    audit, html = audit_with_report(directory, settings, evidence)
    write_atomic(report_path, html.encode())
    return audit


def audit_with_report(
    directory: Path, settings: AuditSettings, evidence: StationEvidence | None, list_url: str = ""
) -> tuple[AuditResult, str]:
    """Audit like `audit_flight`, and return the result and the report's HTML, which links to `list_url`."""
    return _run_auditor(directory, settings, evidence, list_url)


def audit_fleet(
    directories: Sequence[Path],
    settings: AuditSettings,
    evidence_source: StationEvidenceSource | None = None,
    report_path: Path | None = None,
    *,
    process_count: int | None = None,
    dask_address: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> FleetAudit:
    """Audit `directories` on the scheduler at `dask_address`, or else in `process_count` local processes.

    `process_count` defaults to the CPU count. For a `report_path` of NAME.html, each flight's report is
    written to the directory NAME-flights. Raise InputError if the station or scheduler is unreachable.
    """
    list_url = None
    if report_path:
        _check_report_path(report_path)
        list_url = f"../{quote(report_path.name, errors='surrogateescape')}"
    tasks = [
        (directory.absolute(), settings, _fetch_evidence(evidence_source, directory), list_url)
        for directory in directories
    ]
    if dask_address:
        results = _run_on_cluster(dask_address, tasks)
    else:
        results = _run_locally(process_count or os.cpu_count() or 1, tasks)
    tracked_results = progress(results, len(tasks), "Auditing")
    if report_path:
        return _write_fleet_reports(tracked_results, report_path)
    return aggregate_audits(result for result, _ in tracked_results)


def _write_fleet_reports(task_results: Iterable[_TaskResult], report_path: Path) -> FleetAudit:
    """Write each flight's report as it arrives, then the fleet's report, which links to them."""
    from skytally.audit.report import render_fleet_report  # Jinja is optional

    results, report_urls = [], {}
    for number, (result, html) in enumerate(task_results, 1):
        results.append(result)
        if html:  # The number separates flights whose directories have the same name.
            url = f"{report_path.stem}-flights/{number}-{Path(result.folder).name[:50]}.html"
            write_atomic(report_path.parent / url, html.encode())
            report_urls[result.folder] = url
    fleet = aggregate_audits(results)
    write_atomic(report_path, render_fleet_report(fleet, report_urls).encode())
    return fleet


def _run_auditor(
    directory: Path, settings: AuditSettings, evidence: StationEvidence | None, list_url: str | None
) -> tuple[AuditResult, str]:
    """Return the audit, and unless `list_url` is None the report."""
    check_readable(directory)
    with reject_invalid_records(directory):
        auditor = FlightAuditor(directory, settings, evidence, collect_report_data=list_url is not None)
        audit = auditor.run_audit()
        logger.info("Audited %s: integrity=%s, passed=%s", directory, audit.integrity, audit.passed)
        if auditor.report_data is None:
            return audit, ""
        from skytally.audit.report import render_flight_report  # Jinja is optional

        return audit, render_flight_report(audit, auditor.report_data, auditor.outages, list_url or "")


def _check_report_path(path: Path) -> None:
    if is_flight_directory(path.parent) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"{path}: a report in a flight directory must end in .html, so that it cannot overwrite the log"
        )


def _fetch_evidence(evidence_source: StationEvidenceSource | None, directory: Path) -> StationEvidence | None:
    """Query the station from the parent process, so that its token is never sent to a worker."""
    try:
        check_readable(directory)
        header = read_flight_header(directory)
    except InputError:  # the flight's audit task reports the same error
        logger.debug("Cannot read the header of %s", directory, exc_info=True)
        return None
    return evidence_source.fetch_evidence(header) if evidence_source else None


def _run_task(task: _AuditTask) -> _TaskResult:
    try:
        return _run_auditor(*task)
    except InputError as error:
        logger.info("Cannot audit %s", task[0], exc_info=True)
        return AuditFailure(str(task[0]), str(error)), ""


def _run_locally(process_count: int, tasks: list[_AuditTask]) -> Iterator[_TaskResult]:
    process_count = min(process_count, len(tasks))
    if process_count == 1:
        yield from map(_run_task, tasks)
    else:
        with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(_run_task, tasks)


def _run_on_cluster(address: str, tasks: list[_AuditTask]) -> Iterator[_TaskResult]:
    from distributed import Client

    try:
        client = Client(address, timeout=DASK_CONNECT_TIMEOUT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address}: {error}") from error
    with client:
        for future in client.map(_run_task, tasks, pure=False):
            yield future.result()
