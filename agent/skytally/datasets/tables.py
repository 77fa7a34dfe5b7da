"""Parsing of delimited text, including spreadsheet exports.

- Cells are separated by commas, semicolons, tabs or pipes. A title may precede the header.
- A comma in a number is a decimal comma. It is an error if it could also be a thousands separator.
"""

import csv
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from skytally.common.errors import InputError
from skytally.datasets.parsing import error_context, iter_first_lines, read_lines

MAX_HEADER_SEARCH_ROWS = 20
_MAX_ROW_SEARCH_LINES = 1000
_DELIMITERS = ",;\t|"
IMAGE_COLUMN_NAMES = "filename imagename imagepath imagefile filepath image file path picture img imageid"
_THOUSANDS_SEPARATOR = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL_COMMA = re.compile(r"(?<![\d,])(?:\d+,(?:\d{1,2}|\d{4,})|(?:0|\d{4,}),\d{3})(?![\d,])")
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # a spreadsheet's #DIV/0! is not a comment
_STARTS_AS_NUMBER = re.compile(r"""["']?[-+]?[.,]?\d""")


def parse_number(text: str) -> float:
    """Parse `text` as a finite number with a decimal point or comma, or raise ValueError."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text.strip()[:40]!r} is not a number")
    return value


def require_integer(value: float, field_name: str) -> int:
    """Return `value` as an int, or raise a ValueError that names `field_name`."""
    if not value.is_integer():
        raise ValueError(f"{field_name} {value:g} is not an integer")
    return int(value)


def parse_flag(flag: object) -> bool:
    """Parse `flag` as a boolean such as `1`, `yes` or `false`, or raise ValueError."""
    text = str(flag).strip().lower()
    if text in ("1", "1.0", "true", "yes", "y"):
        return True
    if text in ("", "0", "0.0", "false", "no", "n", "none", "unspecified"):
        return False
    raise ValueError(f"{text[:40]!r} is neither yes nor no")


def _starts_with_number(line: str) -> bool:
    return _STARTS_AS_NUMBER.match(line.strip()) is not None


def split_cells(line: str) -> list[str]:
    """Split a numeric row into cells. Commas are delimiters only if there is no other delimiter."""
    line = line.strip().rstrip(",; \t")
    if ";" in line:
        cells = line.split(";")
    elif re.search(r"[\d.]\s+[-+\d.]", line):
        cells = line.split()
    else:
        cells = line.split(",")
    return [cell.strip(' \t"') for cell in cells]


def find_first_numeric_row(path: Path) -> str:
    """Return the first all-numeric line near the start of `path`, or ""."""
    lines = iter_first_lines(path, _MAX_ROW_SEARCH_LINES)
    return next((line.strip() for line in lines if all(map(_starts_with_number, split_cells(line)))), "")


def has_header(path: Path) -> bool:
    """Return whether a line near the start of `path` has five or more cells, all non-numeric."""
    lines = iter_first_lines(path, MAX_HEADER_SEARCH_ROWS)
    rows = (
        list(filter(None, re.split("[,;\t|]", line.strip()))) for line in lines if not _COMMENT.match(line)
    )
    return any(len(cells) >= 5 and not any(map(_starts_with_number, cells)) for cells in rows)


def has_box_rows(path: Path) -> bool:
    """Return whether the first numeric row of `path` has enough cells for a class and a box."""
    return len(split_cells(find_first_numeric_row(path))) >= 5


def iter_numeric_rows(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's location and numbers, skipping blank lines, comments and a leading title.

    Raises InputError for a malformed row, or if `path` has a title but no rows.
    """
    title_locations: list[str] = []
    has_rows = False
    for line_number, line in enumerate(map(str.strip, read_lines(path)), 1):
        if not line.strip(",; \t") or _COMMENT.match(line):
            continue
        location = f"{path}, line {line_number}"
        # A line with four numbers is a malformed row, and must not be skipped as a title.
        if (
            not has_rows
            and not _starts_with_number(line)
            and sum(map(_starts_with_number, split_cells(line))) < 4
        ):
            title_locations.append(location)
            continue
        has_rows = True
        with error_context(location):
            row = [parse_number(cell) for cell in split_cells(line)]
        yield location, row
    if title_locations and not has_rows:
        raise InputError(f"{title_locations[0]}: not a row of numbers")


def normalize_column_name(column_name: str) -> str:
    """Return `column_name` case-folded and without punctuation or spaces."""
    return re.sub(r"[\W_]+", "", column_name.casefold())


@dataclass(frozen=True)
class CsvTable:
    """A delimited text file with a recognized header."""

    path: Path
    header: list[str]
    columns: dict[str, int]
    """The column index of each recognized role."""
    rows: list[tuple[str, list[str]]]
    """Each row's location (file and line) and its cells, padded to the header's length."""
    has_decimal_comma: bool

    def parse_cell(self, cell: str) -> float:
        """Parse `cell` as a number. Raises ValueError if its separator is ambiguous in this table."""
        separator_match = _THOUSANDS_SEPARATOR.fullmatch(cell)
        if separator_match and (separator_match[1] == ",") != self.has_decimal_comma:
            raise ValueError(f"{cell} could be a decimal or thousands; save without thousands separators")
        return parse_number(cell)


def read_table(
    path: Path, aliases: Mapping[str, str], is_header: Callable[[set[str]], bool], expected_columns: str
) -> CsvTable:
    """Read `path`, taking as the header the first row whose recognized roles satisfy `is_header`.

    `aliases` maps each role to its space-separated column names, in order of preference. Raises an InputError
    that quotes `expected_columns` if no header is found.
    """
    lines = read_lines(path)
    for delimiter in _DELIMITERS:
        rows = _iter_rows(path, lines, delimiter)
        for _, header in islice(rows, MAX_HEADER_SEARCH_ROWS):
            columns = _match_columns(header, aliases)
            if sum(map(bool, header)) > 1 and is_header(set(columns)):
                _check_unique_columns(path, header, columns)
                body = [_pad_row(*row, len(header)) for row in rows if row[1] != header]
                return _build_table(path, header, columns, body)
    raise InputError(f"{path}: no header in its first {MAX_HEADER_SEARCH_ROWS} rows names {expected_columns}")


def read_headerless_table(path: Path, roles: Sequence[str]) -> CsvTable:
    """Read `path`, whose columns have `roles`. Raises InputError if its rows do not fit them."""
    lines = read_lines(path)
    for delimiter in _DELIMITERS:
        first_rows = islice(_iter_rows(path, lines, delimiter), MAX_HEADER_SEARCH_ROWS)
        if any(len(cells) >= len(roles) for _, cells in first_rows):
            body = [_pad_row(*row, len(roles)) for row in _iter_rows(path, lines, delimiter)]
            return _build_table(path, list(roles), {role: index for index, role in enumerate(roles)}, body)
    raise InputError(f"{path}: none of its first rows has the {len(roles)} cells {', '.join(roles)}")


def _build_table(
    path: Path, header: list[str], columns: dict[str, int], rows: list[tuple[str, list[str]]]
) -> CsvTable:
    has_decimal_comma = any(_DECIMAL_COMMA.fullmatch(cell) for _, cells in rows for cell in cells)
    return CsvTable(path, header, columns, rows, has_decimal_comma)


def _iter_rows(path: Path, lines: list[str], delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            location = f"{path}, line {reader.line_num}"
            if any(cell.strip() for cell in cells):
                yield location, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _match_columns(header: list[str], aliases: Mapping[str, str]) -> dict[str, int]:
    keys = [normalize_column_name(column_name) for column_name in header]
    matches = {role: [name for name in names.split() if name in keys] for role, names in aliases.items()}
    return {role: keys.index(names[0]) for role, names in matches.items() if names}


def _check_unique_columns(path: Path, header: list[str], columns: dict[str, int]) -> None:
    keys = [normalize_column_name(column_name) for column_name in header]
    for index in columns.values():
        if keys.count(keys[index]) > 1:
            raise InputError(f"{path}: two columns are named {header[index]}")


def _pad_row(location: str, cells: list[str], column_count: int) -> tuple[str, list[str]]:
    if any(cells[column_count:]):
        raise InputError(f"{location}: {len(cells)} cells in a table of {column_count} columns")
    if any(cell.count("\n") > 2 for cell in cells):
        raise InputError(f"{location}: an unclosed quotation mark merges the preceding rows into one cell")
    return location, cells[:column_count] + [""] * (column_count - len(cells))
