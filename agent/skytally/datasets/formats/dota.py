"""DOTA: one text file per image. A row is four corners in pixels, a class name and a `difficult` flag."""

import re
from pathlib import Path

from skytally.datasets.builder import PREDICTIONS_MESSAGE, DatasetBuilder, assign_ids_from_names
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.discovery import derive_image_name, find_entry
from skytally.datasets.formats.shapes import compute_bounding_box, group_coordinates
from skytally.datasets.parsing import error_context, iter_first_lines, read_lines
from skytally.datasets.tables import MAX_HEADER_SEARCH_ROWS, parse_number

DIRECTORY_NAME = "labelTxt"
MAX_PROBED_FILES = 200
_NUMBER = r"[-+]?\d[\d.,e+-]*"
_ROW = re.compile(rf"\s*({_NUMBER}\s+){{8}}(?!(nan|inf)\b)[^\W\d]", re.IGNORECASE)
_HEADER = re.compile(r"#|[a-z ]+:", re.IGNORECASE)
"""A comment, or metadata such as `imagesource:GoogleEarth` and `gsd:0.146`."""
_DIFFICULT_FLAGS = (0, 1, 2)
"""The development kit's tiling script writes 2 for a truncated object."""


def has_rows(path: Path) -> bool:
    """Return whether a line near the start of `path` has eight numbers and then a name."""
    return any(map(_ROW.match, iter_first_lines(path, MAX_HEADER_SEARCH_ROWS)))


def has_partition_directories(directory: Path) -> bool:
    """Return whether `directory` is a Roboflow DOTA export, which has a data.yaml but no YOLO labels."""
    return any(directory.glob(f"*/{DIRECTORY_NAME}")) and not any(directory.glob("*/labels"))


def read_dataset(files: list[Path], base: Path, builder: DatasetBuilder) -> Dataset:
    """Read one image from each of `files`, named by its path relative to `base`."""
    images = []
    for path in files:
        image = LabelledImage(id="", name=derive_image_name(path, base))
        for line_number, line in enumerate(map(str.strip, read_lines(path)), 1):
            if line and not _HEADER.match(line):
                with error_context(f"{path}, line {line_number}"):
                    image.boxes.append(_parse_box(line.split(), builder))
        images.append(image)
    directory = find_entry(base, "images") or find_entry(base.absolute().parent, "images")
    if builder.path not in files:
        builder.count_unlisted_images(directory, len(files))
    return builder.build_dataset("DOTA", assign_ids_from_names(images), {}, directory)


def _parse_box(cells: list[str], builder: DatasetBuilder) -> LabelledBox:
    if len(cells) < 9:
        raise ValueError(
            f"{len(cells)} cells, where DOTA has eight coordinates, a class and a difficult flag"
        )
    corners = group_coordinates([parse_number(cell) for cell in cells[:8]])
    name_words = cells[8:]
    flag = parse_number(name_words.pop()) if len(cells) > 9 and re.fullmatch(_NUMBER, cells[-1]) else 0
    if flag not in _DIFFICULT_FLAGS:
        raise ValueError(f"{flag:g} is a score, not a difficult flag of 0, 1 or 2: {PREDICTIONS_MESSAGE}")
    return builder.create_box(" ".join(name_words), compute_bounding_box(corners), difficult=bool(flag))
