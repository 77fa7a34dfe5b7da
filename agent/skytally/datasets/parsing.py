"""Size-limited parsing of JSON, XML and text files, with errors that name the file and location."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar
from xml.etree import ElementTree

import msgspec
import numpy as np

from skytally.common.errors import InputError
from skytally.common.files import read_bytes, read_text

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_JSON_BYTES = 512 << 20
MAX_TEXT_BYTES = 128 << 20
MAX_SETTINGS_BYTES = 1 << 20
MAX_LINES = 5_000_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_ELEMENTS = 12_000_000
"""JSON objects or XML tags. Counted before parsing, because each takes far more memory than its text."""
MAX_JSON_DEPTH = 100
"""Nested arrays and objects. Checked before decoding: the decoder's own limit varies with the interpreter."""

SCAN_CHUNK_CHARACTERS = 1 << 18
_IGNORED_BYTES = bytes(set(range(256)) - set(b'"[]{}\n'))
_DEPTH_DELTAS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


@contextmanager
def error_context(location: object) -> Iterator[None]:
    """Convert a ValueError raised in the block to an InputError prefixed with `location`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{location}: {error}") from error


class JsonFile:
    """The text of a JSON file, checked against the size and depth limits and decoded on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path, MAX_JSON_BYTES)
        if not self._text or self._text.isspace():
            raise InputError(f"{path}: the file is empty")
        _check_count(path, self._text.count("{"), MAX_ELEMENTS, "objects")
        if line_number := find_excess_nesting(self._text, MAX_JSON_DEPTH):
            raise InputError(
                f"{path}: nested too deeply at line {line_number}: "
                f"more than the limit of {MAX_JSON_DEPTH} levels of arrays and objects"
            )
        self.is_list = re.match(r"\s*\[", self._text) is not None

    def decode(self, target_type: type[T]) -> T:
        """Decode the file as `target_type`. Raises InputError with the location of invalid content."""
        try:
            # Not strict, because tools write 12.0 and "12" for 12.
            return msgspec.json.decode(self._text, type=target_type, strict=False)
        except msgspec.DecodeError as error:
            cause = re.sub(
                r"byte (\d+)", lambda match: f"line {self._get_line_number(int(match[1]))}", str(error)
            )
            raise InputError(f"{self.path}: {cause}") from error

    def _get_line_number(self, byte: int) -> int:
        return self._text.encode().count(b"\n", 0, byte) + 1


def find_excess_nesting(text: str, max_depth: int) -> int | None:
    """Return the number of the first line where JSON `text` nests deeper than `max_depth`, or None.

    Brackets inside strings do not count. The scan is vectorised per chunk, so its memory use is constant.
    """
    depth, line_number, starts_in_string, pending_escape = 0, 1, False, b""
    for start in range(0, len(text), SCAN_CHUNK_CHARACTERS):
        chunk = pending_escape + text[start : start + SCAN_CHUNK_CHARACTERS].encode()
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"")  # each remaining backslash escapes the next byte
            pending_escape = b"\\" if chunk.endswith(b"\\") else b""
            chunk = chunk.replace(b'\\"', b"")
        # Removing two adjacent quotes preserves the quote parity of every other token.
        tokens = chunk.translate(None, _IGNORED_BYTES).replace(b'""', b"")
        if not tokens:
            continue
        codes = np.frombuffer(tokens, np.uint8)
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ starts_in_string
        depths = np.cumsum(_DEPTH_DELTAS.take(codes) * ~in_string, dtype=np.int32) + depth
        if depths.max() > max_depth:
            return line_number + tokens.count(b"\n", 0, int(np.argmax(depths > max_depth)))
        depth, starts_in_string = int(depths[-1]), bool(in_string[-1])
        line_number += tokens.count(b"\n")
    return None


def read_xml(path: Path) -> ElementTree.Element:
    """Parse `path` as XML, or raise InputError. Expat loads no external entities and limits expansion."""
    data = read_bytes(path, MAX_TEXT_BYTES)
    _check_count(path, data.count(b"<"), MAX_ELEMENTS, "tags")
    try:
        return ElementTree.fromstring(data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not well-formed XML: {error}") from error


def get_child_text(element: ElementTree.Element, path: str) -> str:
    """Return the stripped text of the child at the XPath `path`, or "" if there is none."""
    return (element.findtext(path) or "").strip()


def read_lines(path: Path) -> list[str]:
    """Return the lines of `path` with their line endings. Raises InputError if a limit is exceeded."""
    text = read_text(path, MAX_TEXT_BYTES)
    _check_count(path, max(text.count("\n"), text.count("\r")), MAX_LINES, "lines")
    lines = io.StringIO(text, newline="").readlines()
    _check_count(path, max(map(len, lines), default=0), MAX_LINE_CHARACTERS, "characters in a line")
    return lines


def iter_first_lines(path: Path, max_line_count: int) -> Iterator[str]:
    """Yield up to `max_line_count` lines, like `read_lines`, without reading the rest of the file."""
    try:
        if path.stat().st_size <= MAX_TEXT_BYTES:
            with path.open(encoding="utf-8-sig", newline="") as file:
                lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
                for line in islice(lines, max_line_count):
                    if len(line) > MAX_LINE_CHARACTERS:
                        break
                    yield line
                else:
                    return
    except (OSError, UnicodeDecodeError):
        logger.debug("Cannot read the first lines of %s", path, exc_info=True)
    # The file is unreadable or exceeds a limit. A full read raises the InputError with the exact cause.
    read_lines(path)


def _check_count(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"{path}: has {count:,} {unit}, more than the limit of {limit:,}")


def read_class_names(path: Path) -> list[str]:
    """Read one class name per non-blank line of `path`."""
    return [line.strip() for line in read_text(path, MAX_SETTINGS_BYTES).splitlines() if line.strip()]
