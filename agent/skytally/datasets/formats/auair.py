"""AU-AIR JSON: one entry per image, with its boxes and the aircraft's telemetry, which become fields."""

from typing import Any

import msgspec
from msgspec import Struct, field

from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    assign_ids_from_names,
    normalize_image_name,
    parse_image_size,
)
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.formats.shapes import xywh_to_xyxy
from skytally.datasets.parsing import JsonFile, error_context


class _AuAirBox(Struct, gc=False):
    left: float
    top: float
    width: float
    height: float
    class_id: int = field(name="class")
    score: float = 1


class _AuAirImage(Struct):
    image_name: str
    bbox: list[_AuAirBox]
    image_width: float | None = None
    published_image_width: float | None = field(default=None, name="image_width:")
    """The published annotations have a colon in this key."""
    image_height: float | None = None


class _AuAirFile(Struct):
    categories: list[str]
    annotations: list[dict[str, Any]]


def read_dataset(file: JsonFile, builder: DatasetBuilder) -> Dataset:
    """Read an AU-AIR `file`. Raises InputError for an invalid entry."""
    content = file.decode(_AuAirFile)
    names = dict(enumerate(content.categories))
    known_keys = {struct_field.encode_name for struct_field in msgspec.structs.fields(_AuAirImage)}
    images: dict[str, LabelledImage] = {}
    for index, raw_entry in enumerate(content.annotations):
        with error_context(f"{file.path}, annotations[{index}]"):
            entry = msgspec.convert(raw_entry, _AuAirImage, strict=False)
            name = normalize_image_name(entry.image_name)
            if name in images:
                raise ValueError(f"{name} is listed twice")
            images[name] = LabelledImage(
                id="",
                name=name,
                size=parse_image_size(entry.image_width or entry.published_image_width, entry.image_height),
                boxes=[_parse_box(box, names, builder) for box in entry.bbox],
                fields={key: value for key, value in raw_entry.items() if key not in known_keys},
            )
    return builder.build_dataset("AU-AIR", assign_ids_from_names(list(images.values())), names)


def _parse_box(box: _AuAirBox, names: dict[int, str], builder: DatasetBuilder) -> LabelledBox:
    if box.score != 1:
        raise ValueError(f"it has a score: {PREDICTIONS_MESSAGE}")
    if box.class_id not in names:
        raise ValueError(
            f"class {box.class_id} has no name; `categories` lists {len(names)}, counting from 0"
        )
    return builder.create_box(names[box.class_id], xywh_to_xyxy(box.left, box.top, box.width, box.height))
