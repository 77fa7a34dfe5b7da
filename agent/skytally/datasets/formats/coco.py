"""COCO JSON, including HIT-UAV's key names (`annotation`, `filename`).

`iscrowd`, `ignore` and TinyPerson's `uncertain` define an ignored region. Annotation ids are not used.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from skytally.common.errors import InputError
from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    PredictionsAsLabelsError,
    normalize_image_name,
    parse_box_attributes,
    parse_image_size,
)
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.formats.shapes import compute_bounding_box, group_coordinates, xywh_to_xyxy
from skytally.datasets.parsing import JsonFile, error_context
from skytally.schema.records import Box

_CocoFlag = bool | int | None


class CocoCategory(Struct):
    id: int
    name: str


class _CocoAnnotation(Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: list[float] | None = None
    area: float | None = None
    segmentation: Raw = Raw(b"null")
    iscrowd: _CocoFlag = None
    is_crowd: _CocoFlag = None
    ignore: _CocoFlag = None
    ignored: _CocoFlag = None
    uncertain: _CocoFlag = None
    difficult: _CocoFlag = None
    score: float | None = None
    text: str | None = None
    transcription: str | None = None
    utf8_string: str | None = None
    attributes: Any = None


class _CocoImage(Struct):
    id: int | str
    file_name: str = ""
    filename: str = ""
    width: float | None = None
    height: float | None = None


class _CocoFile(Struct):
    images: list[dict[str, Any]]
    categories: list[CocoCategory]
    annotations: list[_CocoAnnotation] | None = None
    annotation: list[_CocoAnnotation] | None = None


def read_dataset(file: JsonFile, builder: DatasetBuilder) -> Dataset:
    """Read a COCO file. Raises PredictionsAsLabelsError if an annotation has a score."""
    content = file.decode(_CocoFile)
    if content.annotations is None and content.annotation is None:
        raise InputError(f"{file.path}: has no `annotations`, so its images were never labelled")
    classes = {category.id: category.name for category in content.categories}
    if any(classes[category.id] != category.name for category in content.categories):
        raise InputError(f"{file.path}: two categories have the same id")
    images = _parse_images(file, content.images)
    index = 0
    try:
        for index, annotation in enumerate((content.annotations or []) + (content.annotation or [])):
            if annotation.score is not None and annotation.score != 1:
                raise PredictionsAsLabelsError(
                    f"{file.path}, annotations[{index}]: it has a score: {PREDICTIONS_MESSAGE}"
                )
            image = images.get(str(annotation.image_id))
            if image is None:
                raise ValueError(f"image_id {annotation.image_id} is not among the images")
            if annotation.category_id not in classes:
                raise ValueError(f"category_id {annotation.category_id} is not among the categories")
            image.boxes.append(_parse_box(annotation, classes[annotation.category_id], builder))
    except ValueError as error:  # `error_context` per box would double the parsing time
        raise InputError(f"{file.path}, annotations[{index}]: {error}") from error
    return builder.build_dataset("COCO", list(images.values()), classes)


def _parse_images(file: JsonFile, entries: list[dict[str, Any]]) -> dict[str, LabelledImage]:
    images: dict[str, LabelledImage] = {}
    for index, entry in enumerate(entries):
        with error_context(f"{file.path}, images[{index}]"):
            image = msgspec.convert(entry, _CocoImage, strict=False)
            if str(image.id) in images:
                raise ValueError(f"another image has the id {image.id} too")
            name = normalize_image_name(image.file_name or image.filename)
            images[str(image.id)] = LabelledImage(
                id=image.id,
                name=name,
                frame=image.id if not name and isinstance(image.id, int) else None,
                size=parse_image_size(image.width, image.height),
                fields={
                    key: value for key, value in entry.items() if key not in _CocoImage.__struct_fields__
                },
            )
    return images


def _parse_box(annotation: _CocoAnnotation, name: str, builder: DatasetBuilder) -> LabelledBox:
    ignore = bool(
        annotation.iscrowd
        or annotation.is_crowd
        or annotation.ignore
        or annotation.ignored
        or annotation.uncertain
    )
    difficult = bool(annotation.difficult)
    text = annotation.text or annotation.transcription or annotation.utf8_string or ""
    if isinstance(annotation.attributes, dict):
        attributes = parse_box_attributes(annotation.attributes)
        ignore, difficult = ignore or attributes["ignore"], difficult or attributes["difficult"]
        text = text or attributes["text"]
    # Some tools write an area of 0 for every box, which would make them all small.
    return builder.create_box(
        name, _parse_coordinates(annotation), ignore, difficult, annotation.area or None, text
    )


def _parse_coordinates(annotation: _CocoAnnotation) -> Box:
    if annotation.bbox:
        if len(annotation.bbox) != 4:
            raise ValueError(f"its bbox has {len(annotation.bbox)} numbers, not x, y, width and height")
        return xywh_to_xyxy(*annotation.bbox)
    try:
        polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
    except msgspec.DecodeError:
        raise ValueError("it has neither a bbox nor a polygon") from None
    return compute_bounding_box(point for polygon in polygons for point in group_coordinates(polygon))
