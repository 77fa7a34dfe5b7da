"""Audit inputs: trusted public keys, a label file and threshold overrides."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from skytally.common.errors import InputError
from skytally.common.files import read_text
from skytally.common.names import format_names
from skytally.datasets.settings import LabelFormat, UnlistedImages, check_label_format, check_unlisted_images
from skytally.flightlog.keys import (
    MAX_KEY_FILE_BYTES,
    get_default_key_path,
    get_public_key_path,
    read_registered_keys,
)
from skytally.schema.records import FlightHeader

logger = logging.getLogger(__name__)

DEFAULT_THRESHOLD_KEY = ""
"""The key in `AuditSettings.thresholds` that applies to every class without an entry."""
_PUBLIC_KEY_PATTERN = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """The options of an audit. The defaults score the flight as it was recorded."""

    trusted_keys: frozenset[str] = frozenset()
    """Public keys in hexadecimal. If not empty, a log signed with any other key is `altered`."""
    labels_path: Path | None = None
    label_format: LabelFormat | None = None
    unlisted_images: UnlistedImages | None = None
    class_map: Mapping[str, str] = field(default_factory=dict)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """Score thresholds by class name or DEFAULT_THRESHOLD_KEY."""

    def __post_init__(self) -> None:
        check_label_format(self.label_format, has_labels=bool(self.labels_path))
        check_unlisted_images(self.unlisted_images, has_labels=bool(self.labels_path))

    def is_key_trusted(self, header: FlightHeader, public_key: str, station_keys: Collection[str]) -> bool:
        """Return whether `public_key` is a trusted signer of the flight.

        With no `trusted_keys`, accept `station_keys`, this machine's default key, and the key that this
        machine registered for the flight.
        """
        if self.trusted_keys:
            return public_key in self.trusted_keys
        if public_key in station_keys or public_key in read_registered_keys(header):
            return True
        try:
            return public_key in _read_key_file(get_public_key_path(get_default_key_path()))
        except (InputError, RuntimeError):  # RuntimeError: the user has no home directory
            logger.debug("This machine has no readable default public key", exc_info=True)
            return False

    def get_key_rejection_reason(self, header: FlightHeader) -> str:
        """Return why an untrusted key cannot be the signer of `header`, or "" if it is merely unknown."""
        if self.trusted_keys:
            return "which is not trusted"
        if read_registered_keys(header):
            return (
                "but this machine recorded the flight with another key "
                "(for a different flight with the same drone and ID, pass its key to --trust)"
            )
        return ""

    def resolve_thresholds(self, header: FlightHeader) -> list[float]:
        """Return the threshold of each class in `header`, with the overrides applied.

        Raise InputError for an unknown class, or a threshold below the minimum logged score.
        """
        for class_name, threshold in self.thresholds.items():
            if class_name != DEFAULT_THRESHOLD_KEY and class_name not in header.classes:
                raise InputError(
                    f"flight {header.flight_id} has no class {class_name!r}; "
                    f"it has {format_names(header.classes)}"
                )
            if threshold < header.pipeline.floor:
                raise InputError(
                    f"flight {header.flight_id} logged no scores under {header.pipeline.floor:g}, "
                    f"so it cannot be scored at --threshold {threshold:g}"
                )
        return [
            self.thresholds.get(class_name, self.thresholds.get(DEFAULT_THRESHOLD_KEY, logged_threshold))
            for class_name, logged_threshold in zip(header.classes, header.thresholds, strict=True)
        ]


def read_trusted_keys(sources: Iterable[str]) -> frozenset[str]:
    """Collect the keys in `sources`: each is a public key, a key file or a directory of `.pub` files.

    Raise InputError if a source contains no key or an invalid line.
    """
    trusted_keys: set[str] = set()
    for source in sources:
        path = Path(source)
        if _PUBLIC_KEY_PATTERN.fullmatch(source.strip().lower()):
            trusted_keys.add(source.strip().lower())
        else:
            key_paths = sorted(path.glob("[!.]*.[pP][uU][bB]")) if path.is_dir() else [path]
            source_keys = {key for key_path in key_paths for key in _read_key_file(key_path)}
            if not source_keys:
                raise InputError(f"{path}: contains no public key; pass the drone's drone.key.pub")
            trusted_keys |= source_keys
    return frozenset(trusted_keys)


def _read_key_file(path: Path) -> set[str]:
    """Read one key per line, optionally followed by a drone name. `#` starts a comment."""
    public_keys = set()
    for line_number, line in enumerate(read_text(path, MAX_KEY_FILE_BYTES).splitlines(), 1):
        if tokens := line.partition("#")[0].lower().split():
            if not _PUBLIC_KEY_PATTERN.fullmatch(tokens[0]):
                # The value is omitted because the file may be a private key.
                raise InputError(
                    f"{path}, line {line_number}: not a public key, which is 64 hexadecimal digits "
                    "as in the drone's drone.key.pub"
                )
            public_keys.add(tokens[0])
    return public_keys
