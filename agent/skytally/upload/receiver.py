"""The receiving side of an upload: one protocol for a directory, an S3 bucket and the station.

- The manifest is stored first and never replaced, so a name identifies one flight permanently.
- Only data that matches the manifest is stored, and each file is written atomically.
- A flight is marked verified after every file has been read back from storage.
"""

import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import msgspec

from skytally.common.errors import CheckFailedError, InputError
from skytally.common.files import sync_directory, write_atomic
from skytally.flightlog.directory import MANIFEST_FILE, MAX_LOG_FILE_BYTES, VERIFIED_FILE
from skytally.upload.manifest import FileDigest, Manifest, get_log_file_sizes

logger = logging.getLogger(__name__)


class ConflictError(CheckFailedError):
    """The destination already uses the flight's name for other data."""


class UnreachableError(CheckFailedError):
    """The destination accepts no data at present, so the remaining flights are not attempted."""


class UploadStatus(msgspec.Struct, frozen=True):
    """A destination's status for one flight."""

    manifest_sha256: str
    missing: list[str]
    verified: bool


class Destination(Protocol):
    """The three steps of an upload."""

    @property
    def name(self) -> str:
        """The destination's identifier for receipts and messages. It contains no secret."""

    def offer_manifest(self, flight_name: str, manifest: Manifest) -> UploadStatus:
        """Reserve `flight_name` and list the missing files. Raise ConflictError if the name is taken."""

    def put_file(self, flight_name: str, file_name: str, data: bytes) -> None:
        """Store one file. Raise InputError if `data` does not match the manifest."""

    def verify_flight(self, flight_name: str) -> UploadStatus:
        """Read every file back, and mark the flight verified if all match the manifest."""


class ObjectStore(Protocol):
    """Storage for the files of flights. A storage failure raises UnreachableError."""

    name: str

    def reserve_name(self, flight_name: str, manifest_json: bytes) -> None:
        """Store the manifest, unless `flight_name` is already in use."""

    def get_file_sizes(self, flight_name: str) -> dict[str, int]:
        """Return the size in bytes of each stored file, by file name."""

    def read_file(self, flight_name: str, file_name: str) -> bytes | None:
        """Return the file's data, or None if it does not exist."""

    def write_file(self, flight_name: str, file_name: str, data: bytes) -> None:
        """Create or replace the file atomically."""

    def delete_file(self, flight_name: str, file_name: str) -> None:
        """Delete the file if it exists."""


class UploadReceiver:
    """A Destination backed by `store`. It calls `check_preempted` before reading each file back."""

    def __init__(self, store: ObjectStore, check_preempted: Callable[[], None] = lambda: None) -> None:
        self.name = store.name
        self._store = store
        self._check_preempted = check_preempted
        self._cached_manifest: tuple[str, Manifest] | None = None

    def offer_manifest(self, flight_name: str, manifest: Manifest) -> UploadStatus:
        manifest_json = manifest.encode()
        self._store.reserve_name(flight_name, manifest_json)
        if self._store.read_file(flight_name, MANIFEST_FILE) != manifest_json:
            raise ConflictError(
                f"the destination has other data named {flight_name}; rename this flight's directory"
            )
        self._cached_manifest = flight_name, manifest
        stored_sizes = self._store.get_file_sizes(flight_name)
        missing = [name for name, size in manifest.file_sizes.items() if stored_sizes.get(name) != size]
        if missing and VERIFIED_FILE in stored_sizes:
            logger.warning("%s: verified flight %s has lost %d files", self.name, flight_name, len(missing))
            self._store.delete_file(flight_name, VERIFIED_FILE)
        return UploadStatus(manifest.digest, missing, verified=VERIFIED_FILE in stored_sizes and not missing)

    def put_file(self, flight_name: str, file_name: str, data: bytes) -> None:
        if self._load_manifest(flight_name).files.get(file_name) != FileDigest.from_bytes(data):
            raise InputError(f"{file_name[:100]} does not match the manifest of {flight_name}")
        self._store.write_file(flight_name, file_name, data)

    def verify_flight(self, flight_name: str) -> UploadStatus:
        self._cached_manifest = None  # read the manifest back too
        manifest = self._load_manifest(flight_name)
        invalid_names = []
        for file_name, expected_digest in manifest.files.items():
            self._check_preempted()
            data = self._store.read_file(flight_name, file_name)
            if data is None or FileDigest.from_bytes(data) != expected_digest:
                invalid_names.append(file_name)
        status = UploadStatus(manifest.digest, invalid_names, verified=not invalid_names)
        if invalid_names:
            logger.warning(
                "%s: %d files of %s failed verification", self.name, len(invalid_names), flight_name
            )
            self._store.delete_file(flight_name, VERIFIED_FILE)
        else:
            self._store.write_file(flight_name, VERIFIED_FILE, msgspec.json.encode(status))
            logger.info("%s: verified flight %s", self.name, flight_name)
        return status

    def _load_manifest(self, flight_name: str) -> Manifest:
        if self._cached_manifest and self._cached_manifest[0] == flight_name:
            return self._cached_manifest[1]
        data = self._store.read_file(flight_name, MANIFEST_FILE)
        if data is None:
            raise InputError(f"{flight_name} has no manifest; offer one first")
        self._cached_manifest = flight_name, Manifest.decode(data)
        return self._cached_manifest[1]


class DirectoryStore:
    """An ObjectStore in the directory `root`: a USB drive, a network share or the station's own disk."""

    def __init__(self, root: Path) -> None:
        self.name = str(root.resolve())
        self._root = root

    def reserve_name(self, flight_name: str, manifest_json: bytes) -> None:
        # Renaming a directory fails if the name is in use, even on a file system without hard links.
        temporary_directory = self._root / f".{secrets.token_hex(8)}"
        flight_directory = self._root / flight_name
        with self._translate_errors():
            if (flight_directory / MANIFEST_FILE).exists():
                return
            try:
                write_atomic(temporary_directory / MANIFEST_FILE, manifest_json)
                temporary_directory.rename(flight_directory)
                sync_directory(self._root)
            except OSError:
                if not flight_directory.exists():
                    raise
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)

    def get_file_sizes(self, flight_name: str) -> dict[str, int]:
        with self._translate_errors():
            sizes = get_log_file_sizes(self._root / flight_name)
            if (marker_path := self._root / flight_name / VERIFIED_FILE).exists():
                sizes[VERIFIED_FILE] = marker_path.stat().st_size
            return sizes

    def read_file(self, flight_name: str, file_name: str) -> bytes | None:
        path = self._root / flight_name / file_name
        with self._translate_errors():
            if not path.is_file():
                return None
            with path.open("rb") as file:
                if hasattr(os, "posix_fadvise"):  # verify the data on disk, not the page cache
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                return file.read(MAX_LOG_FILE_BYTES + 1)

    def write_file(self, flight_name: str, file_name: str, data: bytes) -> None:
        with self._translate_errors():
            write_atomic(self._root / flight_name / file_name, data)

    def delete_file(self, flight_name: str, file_name: str) -> None:
        with self._translate_errors():
            (self._root / flight_name / file_name).unlink(missing_ok=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, InputError) as error:
            cause = error.__cause__ if isinstance(error, InputError) else error
            reason = getattr(cause, "strerror", error)
            raise UnreachableError(f"cannot write {self._root}: {reason}") from error
