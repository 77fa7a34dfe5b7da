"""File discovery that ignores letter case, follows symbolic links and skips hidden files."""

import logging
import os
from pathlib import Path

from skytally.camera.images import is_image_path
from skytally.common.errors import InputError
from skytally.common.names import normalize_name

logger = logging.getLogger(__name__)

MAX_FILES = 2_000_000
LABEL_DIRECTORY_NAMES = ("labels", "annotations", "labeltxt")
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "img1")
"""These directory names belong to a format's layout and do not identify an image."""


def list_files(directory: Path) -> list[Path]:
    """Return the non-hidden files under `directory`, recursively and sorted.

    Raises InputError if a directory is unreadable or there are more than MAX_FILES files.
    """

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    files: list[Path] = []
    for parent, directories, names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        directories[:] = [
            name for name in directories if not _is_hidden(name) and not _is_symlink_cycle(Path(parent, name))
        ]
        files += (Path(parent, name) for name in names if not _is_hidden(name))
        if len(files) > MAX_FILES:
            raise InputError(f"{directory}: contains more than the limit of {MAX_FILES:,} files")
    return sorted(files)


def find_images(directory: Path) -> list[Path]:
    """Return the image files under `directory`, recursively, or [] if it is not a directory."""
    return list(filter(is_image_path, list_files(directory))) if directory.is_dir() else []


def derive_image_name(label_file: Path, base: Path) -> str:
    """Return the image name that the path of `label_file`, relative to `base`, implies."""
    *directories, stem = label_file.relative_to(base).with_suffix("").parts
    return "/".join([*(name for name in directories if name.lower() not in LABEL_DIRECTORY_NAMES), stem])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_symlink_cycle(directory: Path) -> bool:
    return directory.is_symlink() and any(
        ancestor.resolve().is_relative_to(directory.resolve()) for ancestor in directory.parents
    )


def find_entry(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` that matches `name` case-insensitively, or None."""
    if (directory / name).exists():
        return directory / name
    return next(
        (path for path in list_entries(directory) if normalize_name(path.name) == normalize_name(name)), None
    )


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted non-hidden entries of `directory`, or [] if it cannot be listed."""
    try:
        return sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError:
        # Callers also probe ancestors and optional directories, which may be missing or unreadable.
        logger.debug("Cannot list %s", directory, exc_info=True)
        return []
