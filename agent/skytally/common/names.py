"""Normalization, validation and formatting of user-supplied names."""

import re
import unicodedata
from collections.abc import Collection
from itertools import islice

from skytally.common.errors import InputError

MAX_ID_BYTES = 120
_PERSON_WORDS = re.compile(r"person|people|pedestrian|human|swimmer|floater|hiker|victim|survivor|casualty")
_UNSAFE_IN_ID = re.compile(r'[/\\+#:*?"<>|\x00-\x1f\x7f]|^[. $]|[. ]$')


def normalize_name(name: str) -> str:
    """Return the canonical form of a class name (stripped, case-folded, NFC): `Person ` is `person`."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def is_person_class(name: str) -> bool:
    """Return whether the normalized class `name` is one that datasets use for people."""
    return _PERSON_WORDS.search(name) is not None


def format_names(names: Collection[str], max_count: int = 12) -> str:
    """Join `names` for a message, truncating a long list: `a, b and 78 more`."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(islice(names, max_count)) + suffix if names else "none"


def validate_id(name: str, field_name: str) -> str:
    """Return the drone or flight ID `name` if it is a portable directory name and a single MQTT topic level.

    Otherwise raise `InputError`, whose message starts with the second argument.
    """
    if not name or not name.isprintable() or len(name.encode()) > MAX_ID_BYTES or _UNSAFE_IN_ID.search(name):
        raise InputError(
            f"{field_name} {name[:MAX_ID_BYTES]!r} cannot be used: give 1 to {MAX_ID_BYTES} bytes without "
            '/ \\ + # : * ? " < > |, that do not start or end with a dot or space, or start with $'
        )
    return name


def escape_spreadsheet_formula(text: str) -> str:
    """Escape `text` against CSV formula injection, including the full-width forms of the operators."""
    normalized = unicodedata.normalize("NFKC", text).lstrip()
    return f"'{text}" if normalized.startswith(("=", "+", "-", "@")) else text
