"""LabelMe: one JSON file per image. Polygons with the same label and `group_id` form one object."""

import math
from typing import Any

from msgspec import Struct

from skytally.common.names import normalize_name
from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    normalize_image_name,
    parse_box_attributes,
    parse_image_size,
)
from skytally.datasets.dataset import LabelledImage
from skytally.datasets.formats.shapes import Point, compute_bounding_box, compute_ellipse_bounds
from skytally.datasets.parsing import JsonFile, error_context
from skytally.schema.records import Box

_AREA_SHAPE_TYPES = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle")
_NON_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")


class _LabelMeShape(Struct):
    label: str
    points: list[Point]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    difficult: bool | None = None
    score: float | None = None


class _LabelMeFile(Struct, rename="camel"):
    shapes: list[_LabelMeShape]
    image_path: str = ""
    image_width: float | None = None
    image_height: float | None = None
    flags: dict[str, Any] | None = None


def read_image(file: JsonFile, builder: DatasetBuilder) -> LabelledImage:
    """Read the labels of one image from a LabelMe `file`."""
    content = file.decode(_LabelMeFile)
    with error_context(file.path):
        size = parse_image_size(content.image_width, content.image_height)
    name = normalize_image_name(content.image_path).rpartition("/")[2] or file.path.stem
    image = LabelledImage(id="", name=name, size=size, fields=content.flags or {})
    for index, shape in _merge_shapes(content.shapes, builder):
        with error_context(f"{file.path}, shapes[{index}]"):
            if shape.score not in (None, 1):
                raise ValueError(f"it has a score: {PREDICTIONS_MESSAGE}")
            flags = {"difficult": shape.difficult} | (shape.flags or {})
            image.boxes.append(
                builder.create_box(shape.label, _parse_coordinates(shape), **parse_box_attributes(flags))
            )
    return image


def _merge_shapes(shapes: list[_LabelMeShape], builder: DatasetBuilder) -> list[tuple[int, _LabelMeShape]]:
    """Return each object's first shape index and merged shape, excluding shapes without area."""
    objects: dict[object, tuple[int, _LabelMeShape]] = {}
    for index, shape in enumerate(shapes):
        shape_type = shape.shape_type = normalize_name(shape.shape_type or "polygon")
        key = (
            (shape.label, shape.group_id) if shape_type == "polygon" and shape.group_id is not None else index
        )
        if shape_type in _NON_AREA_SHAPE_TYPES:
            builder.count_note(f"{shape_type} shapes left out, since they have no area")
        elif key in objects:
            objects[key][1].points += shape.points
            builder.count_note("polygons joined to another of the same group_id")
        else:
            objects[key] = index, shape
    return list(objects.values())


def _parse_coordinates(shape: _LabelMeShape) -> Box:
    if shape.shape_type not in _AREA_SHAPE_TYPES:
        raise ValueError(f"the shape_type {shape.shape_type!r} is not known")
    if shape.shape_type != "circle":
        return compute_bounding_box(shape.points)
    if len(shape.points) != 2:
        raise ValueError("a circle needs its centre and one point on its circumference")
    radius = math.dist(*shape.points)
    return compute_ellipse_bounds(shape.points[0], (radius, radius), 0)
