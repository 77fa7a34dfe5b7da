"""Open a destination, upload finished flights to it, and write a receipt for each one that it verifies.

- A flight in progress has priority on the radio and the disk: the upload stops between two files, and a
  later run resumes it.
- A failure that is specific to one flight does not stop the others.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from msgspec import Struct

from skytally.common import clock
from skytally.common.errors import CheckFailedError, InputError, SkytallyError
from skytally.common.files import read_bytes
from skytally.common.names import format_names, validate_id
from skytally.flightlog.directory import (
    MAX_LOG_FILE_BYTES,
    FlightLock,
    has_upload_started,
    is_write_locked,
    list_flights,
    list_log_files,
)
from skytally.flightlog.reader import RESUME_TIMEOUT_S, read_log_tail
from skytally.upload.manifest import (
    FileDigest,
    Manifest,
    UploadReceipt,
    VerifiedCopy,
    read_receipt,
    write_receipt,
)
from skytally.upload.receiver import Destination, DirectoryStore, UnreachableError, UploadReceiver
from skytally.upload.station_client import StationClient

logger = logging.getLogger(__name__)

_LOCK_POLL_INTERVAL_S = 0.25
_MAX_TRANSFER_ATTEMPTS = 2


class _UploadPreemptedError(Exception):
    """A flight is in progress, or the caller has asked the upload to stop."""


class UploadResult(Struct, frozen=True):
    """The result for one flight. The fields are keys of `skytally upload --json`."""

    flight: str
    state: Literal["uploaded", "already there", "waiting", "failed"]
    reason: str = ""
    sent_bytes: int = 0

    @property
    def is_complete(self) -> bool:
        """Whether the destination holds a verified copy."""
        return self.state in ("uploaded", "already there")


def upload_flights(
    log_directory: Path,
    location: str,
    token: str | None = None,
    should_yield: Callable[[], bool] = lambda: False,
    *,
    ca_file: Path | None = None,
) -> list[UploadResult]:
    """Upload every finished flight in `log_directory`. See FlightUploader for the other parameters."""
    return FlightUploader(list_flights(log_directory), location, token, should_yield, ca_file=ca_file).run()


class FlightUploader:
    """Uploads a list of flights to one destination."""

    def __init__(
        self,
        flight_directories: Sequence[Path],
        location: str,
        token: str | None = None,
        should_yield: Callable[[], bool] = lambda: False,
        *,
        ca_file: Path | None = None,
        include_unsealed: bool = False,
        recheck: bool = False,
    ) -> None:
        """Prepare an upload to `location`: a station URL, S3 URL or directory. Raise InputError if invalid.

        `token` and `ca_file` are for a station. `should_yield` is polled between files, and stops the upload
        by returning True. `include_unsealed` uploads an unsealed flight before its resume timeout expires.
        `recheck` makes the destination verify flights that it has verified before.
        """
        self._flight_directories = [directory.resolve() for directory in flight_directories]
        self._log_directories = {directory.parent for directory in self._flight_directories}
        self._should_yield = should_yield
        self._include_unsealed = include_unsealed
        self._recheck = recheck
        self._next_lock_poll_s = 0.0
        self._destination: Destination = open_destination(location, token, ca_file, self._check_preempted)
        path = Path(self._destination.name)
        if path in self._log_directories or any(map(path.is_relative_to, self._flight_directories)):
            raise InputError(f"{location}: the destination must be outside the flights' own directories")

    def run(self, on_result: Callable[[UploadResult], None] = lambda _: None) -> list[UploadResult]:
        """Upload each flight and pass its result to `on_result`. A failure is a result, not an exception."""
        results: list[UploadResult] = []
        abort_result: UploadResult | None = None
        for directory in self._flight_directories:
            try:
                if abort_result:
                    result = UploadResult(directory.name, abort_result.state, abort_result.reason)
                else:
                    result = self._upload_flight(directory)
            except (_UploadPreemptedError, BlockingIOError):
                logger.info("%s: upload paused, because a flight is in progress", directory)
                result = abort_result = UploadResult(directory.name, "waiting", "a flight is in progress")
            except (SkytallyError, OSError) as error:
                # An unreachable destination is routine in the field, and the message names the cause.
                logger.warning("%s: upload failed: %s", directory, error)
                logger.debug("%s: traceback of the failed upload", directory, exc_info=True)
                result = UploadResult(directory.name, "failed", str(error))
                if isinstance(error, UnreachableError):
                    abort_result = result
            on_result(result)
            results.append(result)
        return results

    def _upload_flight(self, directory: Path) -> UploadResult:
        flight_name = validate_id(directory.name, "the directory name")
        destination_name = self._destination.name
        self._check_preempted()
        with closing(FlightLock(directory, exclusive=False)):
            if not (self._include_unsealed or has_upload_started(directory) or _is_flight_final(directory)):
                reason = f"it has no seal, and its agent has {RESUME_TIMEOUT_S / 60:.0f} minutes to resume it"
                return UploadResult(flight_name, "waiting", reason)
            receipt = read_receipt(directory) or UploadReceipt(self._build_manifest(directory), {})
            manifest = receipt.manifest
            status = self._destination.offer_manifest(flight_name, manifest)
            same_disk = _is_on_same_disk(destination_name, directory)
            reason = "the copy is on the same disk; is the drive not mounted?" if same_disk else ""
            other_copies = dict(receipt.copies)
            previous_copy = other_copies.pop(destination_name, None)
            if (
                status.verified
                and previous_copy
                and previous_copy.same_disk == same_disk
                and not self._recheck
            ):
                return UploadResult(flight_name, "already there", reason)
            # The receipt must not list this destination until it has verified the files.
            _try_write_receipt(directory, UploadReceipt(manifest, other_copies))
            sent_bytes = self._transfer_files(directory, manifest, status.missing)
            copies = other_copies | {destination_name: VerifiedCopy(clock.get_utc_s(), same_disk)}
            if error := _try_write_receipt(directory, UploadReceipt(manifest, copies)):
                reason = f"no receipt was written: {error}"
            logger.info(
                "%s: uploaded to %s, sent_bytes=%d, same_disk=%s",
                directory,
                destination_name,
                sent_bytes,
                same_disk,
            )
            return UploadResult(
                flight_name, "uploaded" if sent_bytes else "already there", reason, sent_bytes
            )

    def _transfer_files(self, directory: Path, manifest: Manifest, missing_names: list[str]) -> int:
        """Send `missing_names`, resend what fails verification, and return the number of bytes sent."""
        sent_bytes = 0
        for _ in range(_MAX_TRANSFER_ATTEMPTS):
            for name in missing_names:
                if name in manifest.files:  # the destination must not be able to request any other file
                    data = self._read_file(directory / name)
                    self._destination.put_file(directory.name, name, data)
                    sent_bytes += len(data)
            status = self._destination.verify_flight(directory.name)
            if status.verified and status.manifest_sha256 == manifest.digest:
                return sent_bytes
            missing_names = status.missing
        raise CheckFailedError(
            f"{self._destination.name}: verification failed after {_MAX_TRANSFER_ATTEMPTS} attempts; "
            f"files that differ from the manifest: {format_names(missing_names, 3)}"
        )

    def _build_manifest(self, directory: Path) -> Manifest:
        return Manifest(
            {
                name: FileDigest.from_bytes(self._read_file(directory / name))
                for name in list_log_files(directory)
            }
        )

    def _read_file(self, path: Path) -> bytes:
        self._check_preempted()
        return read_bytes(path, MAX_LOG_FILE_BYTES)

    def _check_preempted(self) -> None:
        """Raise _UploadPreemptedError if the caller requests it or an agent is writing a sibling flight."""
        if self._should_yield():
            raise _UploadPreemptedError
        if time.monotonic() >= self._next_lock_poll_s:
            if any(
                is_write_locked(directory)
                for parent in self._log_directories
                for directory in list_flights(parent)
            ):
                raise _UploadPreemptedError
            self._next_lock_poll_s = time.monotonic() + _LOCK_POLL_INTERVAL_S


def _is_flight_final(directory: Path) -> bool:
    tail = read_log_tail(directory)
    return tail is None or tail.is_final


def _is_on_same_disk(destination_name: str, flight_directory: Path) -> bool:
    path = Path(destination_name)
    return path.is_absolute() and path.stat().st_dev == flight_directory.stat().st_dev


def _try_write_receipt(directory: Path, receipt: UploadReceipt) -> InputError | None:
    """Write `receipt`, or return the error: a flight on a read-only card must still be uploaded."""
    try:
        write_receipt(directory, receipt)
    except InputError as error:
        logger.warning("%s: cannot write the upload receipt", directory, exc_info=True)
        return error
    return None


_DESTINATION_FORMS = "http(s)://HOST:PORT, s3://BUCKET/PREFIX or a directory"


def open_destination(
    location: str,
    token: str | None = None,
    ca_file: Path | None = None,
    check_preempted: Callable[[], None] = lambda: None,
) -> Destination:
    """Create the Destination for `location`, a station URL, S3 URL or directory, without connecting to it.

    Raise InputError if `location` is invalid, or the station's `token` or the S3 credentials are missing.
    The message omits `location`, which may contain a password.
    """
    scheme, separator, remainder = location.strip().partition("://")
    if not separator:
        # Parsed as a directory, `station:8080` would get receipts for copies that never left the aircraft.
        if not scheme or ":" in location[2:].partition("/")[0] or scheme.lower().startswith("s3:"):
            raise InputError(f"give the destination as {_DESTINATION_FORMS}")
        return UploadReceiver(DirectoryStore(Path(location).expanduser()), check_preempted)
    if scheme.lower() in ("http", "https"):
        client = StationClient(location.strip(), token, ca_file)
        if not token:
            raise InputError(f"{client.name} needs the token that it shows: give --token or SKYTALLY_TOKEN")
        return client
    bucket, _, prefix = remainder.partition("/")
    if scheme.lower() != "s3" or not bucket or "@" in bucket:
        raise InputError(f"cannot upload to {scheme}://: give {_DESTINATION_FORMS}")
    from skytally.upload.s3_store import S3Store  # boto3 is an optional dependency

    return UploadReceiver(S3Store(bucket, prefix.strip("/")), check_preempted)
