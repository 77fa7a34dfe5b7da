"""CVAT XML, for images and for video.

- Frames are 0-based. A video task covers its start frame to its stop frame at its step.
- A track is linearly interpolated between keyframes, and is absent while it is `outside`.
- An image that still has the draft tag is unchecked and is excluded.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from msgspec import structs

from skytally.common.errors import InputError
from skytally.datasets.builder import (
    DRAFT_TAG,
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    assign_ids_from_names,
    check_box_count,
    check_image_count,
    normalize_image_name,
    parse_box_attributes,
    parse_image_size,
)
from skytally.datasets.dataset import Dataset, ImageSize, LabelledBox, LabelledImage
from skytally.datasets.formats.shapes import (
    compute_bounding_box,
    compute_ellipse_bounds,
    compute_rotated_bounds,
    xywh_to_xyxy,
)
from skytally.datasets.parsing import error_context, get_child_text
from skytally.datasets.tables import parse_flag, parse_number, require_integer
from skytally.schema.records import Box

_AREA_SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")


def read_dataset(path: Path, root: Element, builder: DatasetBuilder) -> Dataset:
    """Read the CVAT export whose root element is `root`. Raises InputError if it has only predictions."""
    area_shapes = [
        shape for shape in root.iterfind("image/*") if shape.tag in _AREA_SHAPE_TAGS
    ] + root.findall("track")
    sources = [shape.get("source") for shape in area_shapes]
    image_elements = root.findall("image")
    if {*sources} == {"auto"} or (image_elements and all(map(_is_draft, image_elements))):
        raise InputError(
            f"{path}: {PREDICTIONS_MESSAGE}; correct them in CVAT and remove any `{DRAFT_TAG}` tag"
        )
    builder.count_note("unedited model-generated shapes", sources.count("auto"))
    if image_elements and root.find("track") is not None:
        raise InputError(f"{path}: has both <image> and <track> elements; export it as one or the other")
    images = (
        _parse_images(path, image_elements, builder)
        if image_elements
        else _parse_video_frames(path, root, builder)
    )
    labels = [
        label for label in root.iterfind("meta/*/labels/label") if get_child_text(label, "type") != "tag"
    ]
    names = [name for label in labels if (name := get_child_text(label, "name")) != DRAFT_TAG]
    return builder.build_dataset("CVAT", images, dict(enumerate(names, 1)))


def _is_draft(image_element: Element) -> bool:
    return any(tag.get("label") == DRAFT_TAG for tag in image_element.iterfind("tag"))


def _parse_images(path: Path, image_elements: list[Element], builder: DatasetBuilder) -> list[LabelledImage]:
    has_subsets = len({image_element.get("subset") for image_element in image_elements}) > 1
    images = []
    for image_element in image_elements:
        if _is_draft(image_element):
            builder.count_note(f"images left out, since they still have the `{DRAFT_TAG}` tag")
            continue
        name = normalize_image_name(image_element.get("name", ""))
        with error_context(f"{path}, <image> {name}"):
            shapes = [shape for shape in image_element if _has_area(shape, builder)]
            fields = {"split": image_element.get("subset"), "task": image_element.get("task_id")}
            image = LabelledImage(
                id="",
                name=f"{image_element.get('subset')}/{name}" if has_subsets else name,
                frame=int(name[6:]) + 1 if re.fullmatch("frame_[0-9]{6}", name) else None,
                size=_parse_size(image_element.get("width"), image_element.get("height")),
                boxes=[_parse_box(shape, shape.get("label", ""), builder) for shape in shapes],
                fields={key: value for key, value in fields.items() if value},
            )
        images.append(image)
    return assign_ids_from_names(images)


def _parse_video_frames(path: Path, root: Element, builder: DatasetBuilder) -> list[LabelledImage]:
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise InputError(f"{path}: contains the tracks of several videos; export each task separately")
    with error_context(f"{path}, <meta>"):
        size = _parse_size(
            *(root.findtext(f"meta//original_size/{dimension}") for dimension in ("width", "height"))
        )
        frame_range = _parse_frame_range(root)
    with error_context(f"{path}, <track>"):
        # A few keyframes can expand to millions of boxes, so check the count before interpolating.
        tracks = (
            sorted(track.findall("*[@frame]"), key=_parse_frame_number) for track in root.iterfind("track")
        )
        steps = (step for shapes in tracks for step in pairwise(shapes))
        spans = (
            _parse_frame_number(end) - _parse_frame_number(start)
            for start, end in steps
            if not parse_flag(start.get("outside"))
        )
        check_box_count(sum(spans) // frame_range.step)
    frames = {frame: LabelledImage(id=frame + 1, frame=frame + 1, size=size) for frame in frame_range}
    for track in root.iterfind("track"):
        with error_context(f"{path}, <track> {track.get('id')}"):
            for frame, box in _interpolate_track(track, frame_range, builder):
                frames[frame].boxes.append(box)
    return list(frames.values())


def _parse_frame_range(root: Element) -> range:
    last_track_frame = max(
        (_parse_frame_number(shape) for shape in root.iterfind("track/*[@frame]")), default=-1
    )
    start = require_integer(parse_number(get_child_text(root, "meta//start_frame") or "0"), "start_frame")
    stop = require_integer(
        parse_number(get_child_text(root, "meta//stop_frame") or str(last_track_frame)), "stop_frame"
    )
    step_match = re.fullmatch(r"step\s*=\s*([1-9][0-9]{0,8})", get_child_text(root, "meta//frame_filter"))
    step = int(step_match[1]) if step_match else 1
    check_image_count((stop - start) // step + 1)
    return range(start, stop + 1, step)


def _parse_frame_number(shape: Element) -> int:
    return require_integer(parse_number(shape.get("frame", "")), "frame")


def _interpolate_track(
    track: Element, frame_range: range, builder: DatasetBuilder
) -> Iterator[tuple[int, LabelledBox]]:
    """Yield the 0-based frame number and box of each frame in which `track` is visible."""
    label = track.get("label", "")
    shapes = sorted((shape for shape in track if _has_area(shape, builder)), key=_parse_frame_number)
    for shape, next_shape in pairwise([*shapes, None]):
        if shape is None or parse_flag(shape.get("outside")):
            continue
        frame, box = _parse_frame_number(shape), _parse_box(shape, label, builder)
        if frame not in frame_range:
            raise ValueError(f"frame {frame} is not one of the task's frames")
        yield frame, box
        if next_shape is None:
            builder.count_note(
                "tracks that stop with no `outside` frame, and end there", frame != frame_range[-1]
            )
            continue
        end, target = _parse_frame_number(next_shape), _parse_coordinates(next_shape)
        for intermediate_frame in range(
            frame + frame_range.step, min(end, frame_range.stop), frame_range.step
        ):
            fraction = (intermediate_frame - frame) / (end - frame)
            x1, y1, x2, y2 = (
                start_value + (end_value - start_value) * fraction
                for start_value, end_value in zip(box.xyxy, target, strict=True)
            )
            yield (
                intermediate_frame,
                structs.replace(box, xyxy=builder.create_box(label, (x1, y1, x2, y2)).xyxy),
            )


def _has_area(shape: Element, builder: DatasetBuilder) -> bool:
    if shape.tag not in (*_AREA_SHAPE_TAGS, "tag", "attribute") and not parse_flag(shape.get("outside")):
        builder.count_note(f"<{shape.tag}> shapes left out, since they are not boxes or polygons")
    return shape.tag in _AREA_SHAPE_TAGS


def _parse_size(width: str | None, height: str | None) -> ImageSize | None:
    return parse_image_size(parse_number(width or "0"), parse_number(height or "0"))


def _parse_box(shape: Element, label: str, builder: DatasetBuilder) -> LabelledBox:
    attributes = {
        attribute.get("name", ""): (attribute.text or "").strip() for attribute in shape.iterfind("attribute")
    }
    return builder.create_box(label, _parse_coordinates(shape), **parse_box_attributes(attributes))


def _parse_coordinates(shape: Element) -> Box:
    def parse_attributes(*keys: str) -> list[float]:
        if missing := [key for key in keys if key not in shape.attrib]:
            raise ValueError(f"a <{shape.tag}> has no {missing[0]}")
        return [parse_number(shape.attrib[key]) for key in keys]

    degrees = parse_number(shape.get("rotation", "0"))
    if shape.tag == "box":
        x1, y1, x2, y2 = parse_attributes("xtl", "ytl", "xbr", "ybr")
        return compute_rotated_bounds((x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        return compute_ellipse_bounds((x, y), (radius_x, radius_y), degrees)
    if shape.tag == "mask":
        return xywh_to_xyxy(*parse_attributes("left", "top", "width", "height"))
    points = shape.get("points", "").strip("; ").split(";")
    return compute_bounding_box([parse_number(value) for value in point.split(",")] for point in points)
