"""A flight's manifest (its files and their digests) and its upload receipt (its verified copies)."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from skytally.common.errors import InputError
from skytally.common.files import compute_sha256, read_bytes, write_atomic
from skytally.flightlog.directory import MAX_LOG_FILE_BYTES, RECEIPT_FILE, is_log_file, list_log_files
from skytally.schema.checkpoint import Hex32

logger = logging.getLogger(__name__)

MAX_FILE_COUNT = 100_000
MAX_MANIFEST_BYTES = 24 << 20
_LEGACY_SAME_DISK_SUFFIX = ", on the same disk"
"""Marks a same-disk key of `holders` in a receipt from version 0.2.0. It is stored data: never reword it."""


class FileDigest(Struct, frozen=True):
    """The size and SHA-256 of one file."""

    size_bytes: Annotated[int, Meta(ge=0, le=MAX_LOG_FILE_BYTES)]
    sha256: Hex32

    @classmethod
    def from_bytes(cls, data: bytes) -> "FileDigest":
        return cls(len(data), compute_sha256(data))


class Manifest(Struct, frozen=True):
    """A flight's files, by relative path. Two flights are identical if their manifests are equal."""

    files: Annotated[dict[str, FileDigest], Meta(min_length=1, max_length=MAX_FILE_COUNT)]
    format: Literal[1] = 1

    def __post_init__(self) -> None:
        for name in self.files:
            if not is_log_file(name):
                raise ValueError(f"files: {name[:100]!r} is not a segment, image or header backup name")

    @property
    def file_sizes(self) -> dict[str, int]:
        return {name: digest.size_bytes for name, digest in self.files.items()}

    @property
    def digest(self) -> str:
        """The hexadecimal SHA-256 of the canonical JSON."""
        return compute_sha256(self.encode())

    def encode(self) -> bytes:
        """Return the canonical JSON. Destinations compare these bytes, so they must never change."""
        return msgspec.json.encode(self, order="sorted")

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        """Parse the JSON `data`. Raise InputError if it is not a valid manifest."""
        try:
            return msgspec.json.decode(data, type=cls)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not a flight's manifest: {error}") from error


@dataclass(frozen=True)
class VerifiedCopy:
    """A copy of a flight that its destination has read back and found to match the manifest."""

    verified_utc_s: float
    same_disk: bool
    """True if it shares the flight's disk, as the mount point of an unmounted drive does."""


@dataclass(frozen=True)
class UploadReceipt:
    """A flight's verified copies, by destination name.

    It is first written with no copies when an upload starts, which prevents the flight from being resumed.
    """

    manifest: Manifest
    copies: dict[str, VerifiedCopy]

    @property
    def has_copy_on_other_disk(self) -> bool:
        return any(not copy.same_disk for copy in self.copies.values())


class _StoredReceipt(Struct, frozen=True):
    """The JSON form of an UploadReceipt. Both dictionaries map a destination name to `verified_utc_s`.

    Version 0.2.0 ignores unknown fields, and deletes a flight if any key of `holders` lacks the legacy
    suffix. Same-disk copies are therefore never written to `holders`, so that a downgrade is safe.
    """

    manifest: Manifest
    holders: dict[str, float] = {}
    same_disk_holders: dict[str, float] = {}


def get_log_file_sizes(directory: Path) -> dict[str, int]:
    """Return the size in bytes of each log file in `directory`, by relative path."""
    return {name: (directory / name).stat().st_size for name in list_log_files(directory)}


def read_receipt(directory: Path) -> UploadReceipt | None:
    """Return the receipt in `directory`, or None if it is missing, invalid or out of date."""
    path = directory / RECEIPT_FILE
    try:
        if not path.exists():
            return None
        stored = msgspec.json.decode(read_bytes(path, MAX_MANIFEST_BYTES), type=_StoredReceipt)
        file_sizes = get_log_file_sizes(directory)
    except (InputError, OSError, ValueError, RecursionError):
        logger.warning("%s: ignoring a receipt that cannot be read", path, exc_info=True)
        return None
    if stored.manifest.file_sizes != file_sizes:
        logger.info("%s: ignoring the receipt, because the flight's files have changed", path)
        return None
    copies = {}
    same_disk_holders = dict(stored.same_disk_holders)
    for name, verified_utc_s in stored.holders.items():
        if name.endswith(_LEGACY_SAME_DISK_SUFFIX):
            same_disk_holders[name.removesuffix(_LEGACY_SAME_DISK_SUFFIX)] = verified_utc_s
        else:
            copies[name] = VerifiedCopy(verified_utc_s, same_disk=False)
    copies |= {name: VerifiedCopy(utc_s, same_disk=True) for name, utc_s in same_disk_holders.items()}
    return UploadReceipt(stored.manifest, copies)


def write_receipt(directory: Path, receipt: UploadReceipt) -> None:
    """Write `receipt` atomically to `directory`. Raise InputError if that fails."""
    stored = _StoredReceipt(
        receipt.manifest,
        holders={name: copy.verified_utc_s for name, copy in receipt.copies.items() if not copy.same_disk},
        same_disk_holders={
            name: copy.verified_utc_s for name, copy in receipt.copies.items() if copy.same_disk
        },
    )
    write_atomic(directory / RECEIPT_FILE, msgspec.json.encode(stored))
