"""Free space on the aircraft's disk by deleting uploaded flights.

A flight is deleted only if its receipt shows a verified copy of all its files on another disk. The oldest
flights are deleted first, and only until the free-space target is met.
"""

import logging
import shutil
from contextlib import closing
from pathlib import Path

from skytally.common.errors import InputError
from skytally.flightlog.directory import FlightLock, list_flights
from skytally.flightlog.reader import read_flight_header
from skytally.upload.manifest import read_receipt

logger = logging.getLogger(__name__)

TARGET_FREE_BYTES = 500 << 20
"""Well above the free space at which the flight log starts to drop images."""
_PENDING_DELETION_PREFIX = ".uploaded-"


def free_disk_space(log_directory: Path, target_free_bytes: int = TARGET_FREE_BYTES) -> list[Path]:
    """Delete uploaded flights in `log_directory` until `target_free_bytes` are free, and return their paths.

    A disk error is logged, not raised: the flight log reports a failing disk to the crew.
    """
    deleted_directories: list[Path] = []
    try:
        for directory in log_directory.glob(f"{_PENDING_DELETION_PREFIX}*"):
            _resume_deletion(directory)
        if shutil.disk_usage(log_directory).free >= target_free_bytes:
            return deleted_directories
        for directory in sorted(list_flights(log_directory), key=_read_start_utc_s):
            if shutil.disk_usage(log_directory).free < target_free_bytes and _delete_if_backed_up(directory):
                deleted_directories.append(directory)
    except FileNotFoundError:  # the first flight creates the directory
        logger.debug("%s: no log directory to free space in", log_directory)
    except OSError:
        logger.warning("%s: cannot free disk space", log_directory, exc_info=True)
    return deleted_directories


def _resume_deletion(directory: Path) -> None:
    try:
        shutil.rmtree(directory)
    except OSError:
        logger.warning("%s: cannot complete an interrupted deletion", directory, exc_info=True)
    else:
        logger.info("%s: completed an interrupted deletion", directory)


def _read_start_utc_s(directory: Path) -> float:
    try:
        return read_flight_header(directory).utc_s
    except InputError:
        logger.debug("%s: no readable header; sorted as the oldest flight", directory, exc_info=True)
        return 0.0


def _delete_if_backed_up(directory: Path) -> bool:
    """Delete the flight in `directory` if another disk has a verified copy, and return whether it did."""
    try:
        with closing(FlightLock(directory, exclusive=True)):
            receipt = read_receipt(directory)
            if not receipt or not receipt.has_copy_on_other_disk or directory.is_symlink():
                return False
            # Rename first, so that a power loss cannot leave a partial flight that looks tampered with.
            shutil.rmtree(directory.rename(directory.with_name(_PENDING_DELETION_PREFIX + directory.name)))
    except BlockingIOError:  # an agent or an upload is using the flight
        return False
    except OSError:
        logger.warning("%s: cannot delete the flight", directory, exc_info=True)
        return False
    destination_names = ", ".join(name for name, copy in receipt.copies.items() if not copy.same_disk)
    logger.info(
        "%s: deleted the flight to free disk space; verified copies: %s", directory, destination_names
    )
    return True
