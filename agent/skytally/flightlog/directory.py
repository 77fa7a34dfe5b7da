"""A flight directory: its file names, its lock, and the discovery of flights.

A file with any other name is not part of the log.
"""

import os
import re
import sys
import time
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path

from skytally.common.errors import InputError

if sys.platform != "win32":
    import fcntl


HEADER_BACKUP_FILE = "flight.spare"
"""A copy of the first batch, without which the other batches cannot be scored."""
IMAGES_DIRECTORY = "pictures"
RECEIPT_FILE = "receipt.json"
"""On the drone: the upload destinations that hold a verified copy of this flight."""
MANIFEST_FILE = "manifest.json"
"""At an upload destination: the list of this flight's files. It is written first."""
VERIFIED_FILE = "verified.json"
"""At an upload destination: written once all files have arrived and have been read back."""

MAX_LOG_FILE_BYTES = 32 << 20
_FILE_SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information")
_SEGMENT_PATTERN = r"[0-9]{6}\.log"
_IMAGE_PATTERN = r"[a-z0-9][a-z0-9-]{0,80}\.jpg"
_LOG_FILE_PATTERN = re.compile(
    f"{_SEGMENT_PATTERN}|{re.escape(HEADER_BACKUP_FILE)}|{IMAGES_DIRECTORY}/{_IMAGE_PATTERN}"
)


def is_log_file(name: str) -> bool:
    """Return whether `name`, a POSIX path relative to the flight directory, is part of the log."""
    return _LOG_FILE_PATTERN.fullmatch(name) is not None


def get_segment_path(directory: Path, segment_number: int) -> Path:
    return directory / f"{segment_number:06}.log"


def get_image_path(directory: Path, name: str) -> Path:
    """Return the path of the image `name`. Raise InputError if it is invalid, to prevent path traversal."""
    if not re.fullmatch(_IMAGE_PATTERN, name):
        raise InputError(f"{directory}: an image name must match {_IMAGE_PATTERN}, got {name[:100]!r}")
    return directory / IMAGES_DIRECTORY / name


def list_segments(directory: Path) -> list[Path]:
    """List the segment files in `directory`, in log order."""
    return sorted(path for path in directory.glob("*.log") if is_log_file(path.name) and path.is_file())


def list_log_files(directory: Path) -> list[str]:
    """List the relative paths of the images, the header backup and the segments, in that order."""
    image_names = [
        f"{IMAGES_DIRECTORY}/{path.name}" for path in sorted(directory.glob(f"{IMAGES_DIRECTORY}/*"))
    ]
    names = [*image_names, HEADER_BACKUP_FILE, *(path.name for path in list_segments(directory))]
    return [name for name in names if is_log_file(name) and (directory / name).is_file()]


def is_flight_directory(directory: Path) -> bool:
    """Return whether `directory` contains a header backup or a segment."""
    return (directory / HEADER_BACKUP_FILE).is_file() or bool(list_segments(directory))


def is_upload_incomplete(directory: Path) -> bool:
    """Return whether `directory` is the destination of an upload that has not finished."""
    return (directory / MANIFEST_FILE).exists() and not (directory / VERIFIED_FILE).exists()


def has_upload_started(directory: Path) -> bool:
    """Return whether an upload from or to `directory` has started."""
    return (directory / RECEIPT_FILE).exists() or (directory / MANIFEST_FILE).exists()


def list_flights(log_directory: Path) -> list[Path]:
    """List the readable flight directories in `log_directory` by name, except incomplete uploads."""
    directories = filterfalse(_is_access_denied, _list_subdirectories(log_directory))
    return [
        directory
        for directory in directories
        if is_flight_directory(directory) and not is_upload_incomplete(directory)
    ]


def list_skipped_directories(log_directory: Path) -> list[Path]:
    """List what the flight listing omits: denied directories, incomplete uploads, logs with no segment."""
    directories = sorted({*_list_subdirectories(log_directory)} - {*list_flights(log_directory)})
    return [
        path
        for path in directories
        if _is_access_denied(path) or list_log_files(path) or has_upload_started(path)
    ]


def check_readable(directory: Path) -> None:
    """Raise InputError if access to `directory` or its images is denied, or its upload is incomplete."""
    for path in (directory, directory / IMAGES_DIRECTORY):
        if _is_access_denied(path):
            raise InputError(f"{path}: Permission denied")
    if is_upload_incomplete(directory):
        raise InputError(f"{directory}: the upload of this flight has not finished")


def find_flights(paths: Iterable[Path]) -> list[Path]:
    """Expand `paths`, each a flight directory or a directory of flights, to distinct flight directories.

    Raise InputError for a path that is unreadable or contains no flight.
    """
    by_resolved_path: dict[Path, Path] = {}
    for path in paths:
        check_readable(path)
        directories = [path] if is_flight_directory(path) else list_flights(path)
        if not directories and not path.exists():
            raise InputError(f"{path}: no such directory")
        if not directories:
            raise InputError(f"{path}: neither a flight directory nor a directory of flights")
        by_resolved_path |= {directory.resolve(): directory for directory in directories}
    return list(by_resolved_path.values())


def _list_subdirectories(log_directory: Path) -> list[Path]:
    paths = log_directory.glob("[!.]*")
    return sorted(path for path in paths if path.name not in _FILE_SYSTEM_DIRECTORIES and path.is_dir())


def _is_access_denied(directory: Path) -> bool:
    try:
        os.scandir(directory).close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


_EXCLUSIVE_LOCK_ATTEMPTS = 20
_LOCK_RETRY_DELAY_S = 0.01


class FlightLock:
    """An advisory lock on a flight directory: exclusive for an agent, shared for uploads.

    The constructor raises BlockingIOError if a conflicting lock is held. The operating system releases the
    lock when the process dies. On Windows, where no aircraft runs, this does nothing: only the rule that an
    existing flight is never overwritten keeps two agents apart.
    """

    def __init__(self, directory: Path, *, exclusive: bool) -> None:
        self._descriptor: int | None = None
        if sys.platform == "win32":
            return
        self._descriptor = os.open(directory, os.O_RDONLY)
        # Testing for a writer takes the shared lock briefly, so an exclusive lock is retried.
        for remaining_attempts in reversed(range(_EXCLUSIVE_LOCK_ATTEMPTS if exclusive else 1)):
            try:
                fcntl.flock(self._descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                return
            except OSError:
                if not remaining_attempts:
                    self.close()
                    raise
                time.sleep(_LOCK_RETRY_DELAY_S)

    def close(self) -> None:
        """Release the lock. This is idempotent."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_write_locked(directory: Path) -> bool:
    """Return whether an agent holds the exclusive lock on the flight in `directory`."""
    try:
        FlightLock(directory, exclusive=False).close()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
