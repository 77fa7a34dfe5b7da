"""Size-limited file reads and atomic file writes. Errors name the file."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skytally.common.errors import InputError

MAX_FILE_BYTES = 1 << 30


def get_cache_directory() -> Path:
    """Return Skytally's cache directory, under `XDG_CACHE_HOME` or `~/.cache`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skytally"


def read_bytes(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Read `path`. Raise `InputError` if it is unreadable or larger than `limit_bytes`."""
    try:
        if path.stat().st_size > limit_bytes:
            raise InputError(f"{path}: larger than the limit of {limit_bytes >> 20} MB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """Read `path` as UTF-8 with an optional BOM. Raise `InputError` as `read_bytes`, or if not UTF-8."""
    try:
        return read_bytes(path, limit_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def compute_sha256(data: bytes) -> str:
    """Return the SHA-256 digest of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def sync_directory(directory: Path) -> None:
    """Fsync `directory`, so that its new entries survive a power loss. Windows has no equivalent."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` atomically and durably if the block succeeds.

    Parent directories are created and a symbolic link is followed. Raise `InputError` if `path` is not a
    regular file, or on any `OSError`, including one from the block.
    """
    try:
        if path.exists() and not path.is_file():  # a rename would destroy a device or a pipe
            raise InputError(f"cannot write {path}: it is a directory, device or pipe; give a file name")
        path = path.resolve() if path.is_symlink() else path
        temporary_path = path.with_name(f".{os.getpid()}.{path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
            sync_directory(path.parent)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_atomic(path: Path, data: bytes) -> None:
    """Replace the contents of `path` with `data` atomically. Raise `InputError` on failure."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
