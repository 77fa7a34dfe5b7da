"""Pascal VOC: one XML file per image. Corners are used without a pixel offset, as other tools do."""

from pathlib import Path
from xml.etree.ElementTree import Element

from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    normalize_image_name,
    parse_box_attributes,
    parse_image_size,
)
from skytally.datasets.dataset import LabelledBox, LabelledImage
from skytally.datasets.formats.shapes import compute_bounding_box, group_coordinates
from skytally.datasets.parsing import error_context, get_child_text
from skytally.datasets.tables import parse_number
from skytally.schema.records import Box


def read_image(path: Path, root: Element, builder: DatasetBuilder) -> LabelledImage:
    """Read the labels of one image from the VOC `root` element of `path`."""
    name = normalize_image_name(get_child_text(root, "filename")).rpartition("/")[2]
    with error_context(f"{path}, <size>"):
        size = parse_image_size(
            *(
                parse_number(get_child_text(root, f"size/{dimension}") or "0")
                for dimension in ("width", "height")
            )
        )
    image = LabelledImage(id="", name=name or path.stem, size=size)
    for index, element in enumerate(root.iterfind(".//object"), 1):
        with error_context(f"{path}, <object> {index}"):
            image.boxes.append(_parse_box(element, builder))
        builder.count_note("parts of objects, such as heads, left out", len(element.findall("part")))
    return image


def _parse_box(element: Element, builder: DatasetBuilder) -> LabelledBox:
    attributes = {child.tag: (child.text or "").strip() for child in element}
    attributes |= {
        get_child_text(attribute, "name"): get_child_text(attribute, "value")
        for attribute in element.iterfind("attributes/*")
    }
    if any(parse_number(attributes.get(key) or "1") != 1 for key in ("score", "confidence")):
        raise ValueError(f"it has a score: {PREDICTIONS_MESSAGE}")
    return builder.create_box(
        get_child_text(element, "name"), _parse_coordinates(element), **parse_box_attributes(attributes)
    )


def _parse_coordinates(element: Element) -> Box:
    if element.find("bndbox") is not None:
        x1, y1, x2, y2 = (
            parse_number(get_child_text(element, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        return x1, y1, x2, y2
    if element.find("polygon") is not None:
        return compute_bounding_box(
            group_coordinates([parse_number(value.text or "") for value in element.iterfind("polygon/*")])
        )
    raise ValueError("it has no <bndbox>")
