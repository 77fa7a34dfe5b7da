"""VisDrone: one text file per image. Class 0 is an ignored region, and a score of 0 an ignored box."""

from collections.abc import Sequence
from pathlib import Path

from skytally.datasets.builder import PREDICTIONS_MESSAGE, DatasetBuilder, assign_ids_from_names
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.discovery import derive_image_name, find_entry
from skytally.datasets.formats.shapes import xywh_to_xyxy
from skytally.datasets.parsing import error_context
from skytally.datasets.tables import iter_numeric_rows

COLUMN_COUNT = 8
VIDEO_COLUMN_COUNT = 10
"""A video's rows begin with a frame number and an identity. `mot` reads them."""
_NAMES = "ignored pedestrian people bicycle car van truck tricycle awning-tricycle bus motor others"
CLASSES = dict(enumerate(_NAMES.split()))
SCORED_CLASSES = {class_id: name for class_id, name in CLASSES.items() if name != "others"}


def read_dataset(files: list[Path], base: Path, builder: DatasetBuilder) -> Dataset:
    """Read one image from each of `files`, named by its path relative to `base`."""
    images = []
    for path in files:
        image = LabelledImage(id="", name=derive_image_name(path, base))
        for location, row in iter_numeric_rows(path):
            with error_context(location):
                image.boxes.append(parse_box(row, builder))
        images.append(image)
    directory = find_entry(base, "images") or find_entry(base.absolute().parent, "images")
    return builder.build_dataset("VisDrone", assign_ids_from_names(images), SCORED_CLASSES, directory)


def parse_box(row: Sequence[float], builder: DatasetBuilder) -> LabelledBox:
    """Parse one VisDrone `row`. Raises ValueError if it is invalid or has a detection score."""
    if len(row) != COLUMN_COUNT:
        raise ValueError(f"{len(row)} numbers, where a VisDrone row has {COLUMN_COUNT}")
    score, category = row[4:6]
    if score not in (0, 1):
        raise ValueError(f"it has a score: {PREDICTIONS_MESSAGE}")
    if category not in CLASSES:
        raise ValueError(f"{category:g} is not a VisDrone class (0 to {max(CLASSES)})")
    return builder.create_box(CLASSES[int(category)], xywh_to_xyxy(*row[:4]), ignore=not score)
