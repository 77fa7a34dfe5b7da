"""Label Studio JSON export.

- Coordinates are percentages, and a rectangle rotates about its top left corner.
- A task is used only if it has a submitted annotation; predictions are not ground truth.
- Of several annotations, the one marked as ground truth is used, or else the newest.
"""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Raw, Struct

from skytally.common.names import normalize_name
from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    PredictionsAsLabelsError,
    assign_ids_from_names,
    normalize_image_name,
    parse_box_attributes,
    parse_image_size,
    remove_image_suffix,
)
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.formats.shapes import (
    Point,
    compute_bounding_box,
    compute_ellipse_bounds,
    compute_rotated_bounds,
    xywh_to_xyxy,
)
from skytally.datasets.parsing import JsonFile, error_context
from skytally.schema.records import Box


class _RegionValue(Struct):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radiusX: float | None = None
    radiusY: float | None = None
    rotation: float = 0.0
    points: list[Point] | None = None
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    labels: list[str] = []
    choices: list[str] = []
    text: list[str] | str = ""


class _RegionResult(Struct):
    type: str
    id: str | int | None = None
    from_name: str = ""
    value: _RegionValue | None = None
    original_width: float | None = None
    original_height: float | None = None

    def __post_init__(self) -> None:
        self.type = normalize_name(self.type)


class _TaskAnnotation(Struct):
    result: list[_RegionResult]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _LabelStudioTask(Struct):
    data: dict[str, Any] | None = None
    annotations: list[_TaskAnnotation] = []
    predictions: list[Raw] = []
    bbox: Raw = Raw()
    """Only a list of COCO results has this."""


def read_dataset(file: JsonFile, builder: DatasetBuilder) -> Dataset:
    """Read a Label Studio export. Raises PredictionsAsLabelsError if it has only predictions."""
    tasks = file.decode(list[_LabelStudioTask]) if file.is_list else [file.decode(_LabelStudioTask)]
    if any(task.bbox or task.predictions for task in tasks) and not any(task.annotations for task in tasks):
        raise PredictionsAsLabelsError(f"{file.path}: {PREDICTIONS_MESSAGE}")
    images = []
    for index, task in enumerate(tasks, 1):
        with error_context(f"{file.path}, task {index}"):
            if task.data is None:
                raise ValueError("it has no `data`; export from Label Studio as JSON, not as JSON-MIN")
            if annotation := _select_annotation(task.annotations, builder):
                images.append(_parse_image(task.data, annotation.result, builder))
    return builder.build_dataset("Label Studio", assign_ids_from_names(images), {})


def _select_annotation(annotations: list[_TaskAnnotation], builder: DatasetBuilder) -> _TaskAnnotation | None:
    submitted = [annotation for annotation in annotations if not annotation.was_cancelled]
    if not submitted:
        builder.count_note("tasks left out, since they have no submitted annotation")
        return None
    builder.count_note("older annotations of the same task left out, with their boxes", len(submitted) - 1)
    return max(
        reversed(submitted), key=lambda annotation: (annotation.ground_truth, annotation.updated_at or "")
    )


def _parse_image(
    data: dict[str, Any], results: list[_RegionResult], builder: DatasetBuilder
) -> LabelledImage:
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    image_keys = [key for key, value in texts.items() if remove_image_suffix(value) != value]
    key = "image" if "image" in texts else next(iter(image_keys or texts), None)
    if key is None:
        raise ValueError("its `data` names no image")
    fields = {name: value for name, value in data.items() if name != key}
    image = LabelledImage(id="", name=_parse_file_name(texts[key]), fields=fields)
    # A shape, its class and its text can be separate results that share an id.
    regions: dict[object, list[_RegionResult]] = defaultdict(list)
    for index, result in enumerate(results):
        regions[result.id or index].append(result)
        image.size = image.size or parse_image_size(result.original_width, result.original_height)
    image.relative = image.size is None
    for region in regions.values():
        image.boxes += _parse_region(region, image, builder)
    return image


def _parse_file_name(url: str) -> str:
    url_components = urlsplit(normalize_image_name(url))
    if local_file := parse_qs(url_components.query).get("d"):
        return normalize_image_name(local_file[0])
    # An upload gets a random prefix that the user's own copy does not have.
    return re.sub(r"^/data/upload/\d+/(?:[0-9a-f]{8}-)?", "", unquote(url_components.path))


def _parse_region(
    region: list[_RegionResult], image: LabelledImage, builder: DatasetBuilder
) -> list[LabelledBox]:
    values = [result.value for result in region if result.value]
    shapes = [result for result in region if result.type.startswith(("rectangle", "polygon", "ellipse"))]
    if not shapes and region[0].type not in ("choices", "textarea", "relation", "rating", "number"):
        builder.count_note(f"{region[0].type} results left out, since they are not boxes or polygons")
    attributes: dict[str, Any] = {choice: True for value in values for choice in value.choices}
    attributes["text"] = "".join(fragment for value in values for fragment in value.text)
    region_labels = [name for value in values for name in value.labels]
    boxes = []
    for shape in shapes:
        value = shape.value or _RegionValue()
        names = value.rectanglelabels + value.polygonlabels + value.ellipselabels + region_labels
        if len(names) != 1:
            raise ValueError(f"region {shape.id} has {len(names)} classes, and needs one")
        boxes.append(
            builder.create_box(names[0], _parse_coordinates(value, image), **parse_box_attributes(attributes))
        )
    return boxes


def _parse_coordinates(value: _RegionValue, image: LabelledImage) -> Box:
    if image.size is None and value.rotation:
        raise ValueError("a rotated shape needs original_width and original_height")
    scale_x, scale_y = (dimension / 100 for dimension in image.size or (1, 1))
    if value.points:
        return compute_bounding_box((x * scale_x, y * scale_y) for x, y in value.points)
    if value.x is not None and value.y is not None:
        origin = value.x * scale_x, value.y * scale_y
        if value.radiusX is not None and value.radiusY is not None:
            return compute_ellipse_bounds(
                origin, (value.radiusX * scale_x, value.radiusY * scale_y), value.rotation
            )
        if value.width is not None and value.height is not None:
            return compute_rotated_bounds(
                xywh_to_xyxy(*origin, value.width * scale_x, value.height * scale_y), value.rotation, origin
            )
    raise ValueError("a shape lacks its coordinates")
