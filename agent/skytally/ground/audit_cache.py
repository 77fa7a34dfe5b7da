"""Audits the station's uploaded flights on a background thread, and caches the results.

A result is served only while the log's files and the station's evidence (checkpoints, annotations and trusted
keys) are those that it was computed from. A request reads file metadata and headers, but verifies nothing.
"""

import logging
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import msgspec

from skytally.audit.fleet import AuditFailure
from skytally.audit.result import AuditResult
from skytally.audit.runner import audit_flight
from skytally.common.errors import InputError
from skytally.common.files import compute_sha256
from skytally.flightlog.directory import (
    IMAGES_DIRECTORY,
    check_readable,
    is_upload_incomplete,
    list_flights,
    list_skipped_directories,
)
from skytally.flightlog.reader import read_flight_header
from skytally.schema.messages import StationEvidence
from skytally.schema.records import FlightHeader

logger = logging.getLogger(__name__)

AUDIT_WAIT_TIMEOUT_S = 2.0
"""How long a request waits for queued audits before it lists them as pending."""
FLIGHTS_PER_PAGE = 50
MAX_OTHER_ENTRIES = 3 * FLIGHTS_PER_PAGE
"""The cached audits of other pages, which other browsers may be waiting for."""

EvidenceGetter = Callable[[FlightHeader], StationEvidence]


class ArchiveStatus(NamedTuple):
    """The flights of one page of the archive. Each is in exactly one list."""

    results: list[AuditResult | AuditFailure]
    pending_names: list[str]
    uploading_names: list[str]
    page_count: int


class _CacheEntry(NamedTuple):
    input_digest: str
    future: Future[AuditResult | AuditFailure]


class AuditCache:
    """The audits of the flights in `directory`. Thread-safe."""

    def __init__(self, directory: Path, get_evidence: EvidenceGetter) -> None:
        self._directory = directory
        self._get_evidence = get_evidence
        self._entries: dict[Path, _CacheEntry] = {}
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="audit")

    def close(self) -> None:
        """Cancel the queued audits, without waiting for the running one."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def get_status(self, page_index: int = 0) -> ArchiveStatus:
        """Queue an audit of each new or changed flight on one page, and return the current results."""
        directories = {*list_flights(self._directory), *list_skipped_directories(self._directory)}
        status, entries = ArchiveStatus([], [], [], math.ceil(len(directories) / FLIGHTS_PER_PAGE)), {}
        # With default flight IDs, the newest come first.
        page = sorted(directories, reverse=True)[page_index * FLIGHTS_PER_PAGE :][:FLIGHTS_PER_PAGE]
        with self._lock:
            for directory in page:
                try:
                    if is_upload_incomplete(directory):
                        status.uploading_names.append(directory.name)
                    else:
                        entries[directory] = self._get_or_queue_entry(directory)
                except (InputError, OSError) as error:
                    logger.debug("Cannot read the uploaded flight %s", directory, exc_info=True)
                    status.results.append(build_failure(directory, error))
            retained = [item for item in self._entries.items() if item[0] not in entries][-MAX_OTHER_ENTRIES:]
            self._entries = dict(retained) | entries
        completed_futures, _ = wait([entry.future for entry in entries.values()], AUDIT_WAIT_TIMEOUT_S)
        for directory, (_, future) in entries.items():
            if future in completed_futures and not future.cancelled():
                status.results.append(future.result())
            else:
                status.pending_names.append(directory.name)
        return status

    def _get_or_queue_entry(self, directory: Path) -> _CacheEntry:
        check_readable(directory)
        file_metadata = _read_file_metadata(directory)
        evidence = self._get_evidence(read_flight_header(directory))
        input_digest = compute_sha256(repr(file_metadata).encode() + msgspec.json.encode(evidence))
        if entry := self._entries.get(directory):
            if entry.input_digest == input_digest:
                return entry
            entry.future.cancel()
        return _CacheEntry(input_digest, self._executor.submit(_run_audit, directory, evidence))


def build_failure(directory: Path, error: Exception) -> AuditFailure:
    """Describe `error` without the station's file system path."""
    return AuditFailure(directory.name, str(error).replace(str(directory), directory.name))


def _read_file_metadata(directory: Path) -> list[tuple[str, int, int, int]]:
    """Return each file's name, size, mtime and ctime. The ctime reveals a write that restores the mtime."""
    metadata = []
    for path in filter(Path.is_dir, (directory, directory / IMAGES_DIRECTORY)):
        with os.scandir(path) as entries:
            stats = {entry.name: entry.stat() for entry in entries if entry.is_file()}
        metadata += [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    return sorted(metadata)


def _run_audit(directory: Path, evidence: StationEvidence) -> AuditResult | AuditFailure:
    try:
        audit = audit_flight(directory, evidence=evidence)
    except Exception as error:  # One log must not hide the others.
        logger.warning("Cannot audit the uploaded flight %s", directory, exc_info=True)
        return build_failure(directory, error)
    return msgspec.structs.replace(audit, folder=Path(audit.folder).name)
