"""Keras RetinaNet CSV: rows of `path,x1,y1,x2,y2,class` with no header. `path,,,,,` is an empty image."""

import re
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

from skytally.common.errors import InputError
from skytally.datasets.builder import IMAGE_SUFFIX_PATTERN, DatasetBuilder, remove_image_suffix
from skytally.datasets.dataset import Dataset
from skytally.datasets.formats.csv_table import build_from_table
from skytally.datasets.parsing import iter_first_lines
from skytally.datasets.tables import MAX_HEADER_SEARCH_ROWS, read_headerless_table

_ROLES = ("image", "x1", "y1", "x2", "y2", "class")
_NAME_AND_DELIMITER = re.compile(rf'(?:{IMAGE_SUFFIX_PATTERN})"? *([,;\t|])', re.IGNORECASE)


def has_rows(path: Path) -> bool:
    """Return whether a line near the start of `path` has an image name and five more cells."""
    return any(
        (match := _NAME_AND_DELIMITER.search(line)) and line.count(match[1], match.end()) >= len(_ROLES) - 2
        for line in iter_first_lines(path, MAX_HEADER_SEARCH_ROWS)
    )


def read_dataset(path: Path, builder: DatasetBuilder) -> Dataset:
    """Read the RetinaNet file `path`. Raises InputError for an invalid row, or an ambiguous column order."""
    table = read_headerless_table(path, _ROLES)
    rows = list(dropwhile(lambda row: _is_title(row[1]), table.rows))
    class_names = [cells[-1] for _, cells in rows if cells[-1]]
    if (
        not builder.label_format
        and class_names
        and all(re.fullmatch(r"[\d.,]+", name) for name in class_names)
    ):
        raise InputError(
            f"{path}: it has no header, and any of its numeric columns could be the class; add a header, "
            "or give --label-format retinanet for path,x1,y1,x2,y2,class"
        )
    return build_from_table(replace(table, rows=rows), "RetinaNet", builder)


def _is_title(cells: list[str]) -> bool:
    return remove_image_suffix(cells[0]) == cells[0] and not all(cells[1:5])
