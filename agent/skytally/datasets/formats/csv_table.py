"""CSV with a header: one row per box, with its image or frame and its class.

A row with no class and no box declares a checked, empty image. Other columns become fields of the image if
all its rows agree. They must agree on the flight or video: every memory card has a `DJI_0001.JPG`, and one
flight's boxes must not be assigned to another flight's image.
"""

from pathlib import Path

from skytally.common.names import normalize_name
from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    assign_ids_from_names,
    normalize_image_name,
    parse_box_attributes,
    parse_image_size,
    remove_image_suffix,
)
from skytally.datasets.dataset import Dataset, ImageSize, LabelledBox, LabelledImage
from skytally.datasets.discovery import find_entry
from skytally.datasets.formats.shapes import (
    compute_bounding_box,
    cxcywh_to_xyxy,
    group_coordinates,
    xywh_to_xyxy,
)
from skytally.datasets.parsing import error_context
from skytally.datasets.tables import (
    IMAGE_COLUMN_NAMES,
    CsvTable,
    normalize_column_name,
    read_table,
    require_integer,
)
from skytally.schema.records import Box

_COLUMN_ALIASES = {
    "image": IMAGE_COLUMN_NAMES,
    "frame": "frame framenumber frameno",
    "class": "classname labelname categoryname class label category name",
    "x1": "xmin x1 xtl left bboxx x",
    "y1": "ymin y1 ytl top bboxy y",
    "x2": "xmax x2 xbr right",
    "y2": "ymax y2 ybr bottom",
    **{corner: corner for corner in ("x3", "y3", "x4", "y4")},
    "cx": "cx xcenter xcentre centerx centrex",
    "cy": "cy ycenter ycentre centery centrey",
    "w": "bboxwidth boxwidth w width",
    "h": "bboxheight boxheight h height",
    "image width": "imagewidth imgwidth width",
    "image height": "imageheight imgheight height",
    "score": "score confidence conf",
    "ignore": "ignore ignored",
    "crowd": "iscrowd crowd",
    "uncertain": "uncertain",
    "difficult": "difficult",
    "text": "text transcription",
}
_FOUR_CORNERS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_SOURCE_COLUMN_NAMES = (
    "flight",
    "flightid",
    "flightname",
    "video",
    "videoid",
    "videoname",
    "folder",
    "frame",
)
_BOX_LAYOUTS = (_FOUR_CORNERS, ("x1", "y1", "x2", "y2"), ("cx", "cy", "w", "h"), ("x1", "y1", "w", "h"))
_EXPECTED_COLUMNS = "an image or frame, a class and a box, as in filename,class,xmin,ymin,xmax,ymax"


def read_dataset(path: Path, builder: DatasetBuilder) -> Dataset:
    """Read the CSV file `path`. Raises InputError for a missing header or an invalid row."""
    table = read_table(path, _COLUMN_ALIASES, _has_required_columns, _EXPECTED_COLUMNS)
    return build_from_table(table, "CSV", builder)


def build_from_table(table: CsvTable, format_name: str, builder: DatasetBuilder) -> Dataset:
    """Build a dataset from `table`, whose roles are keys of `_COLUMN_ALIASES`."""
    layout = next(layout for layout in _BOX_LAYOUTS if {*layout} <= {*table.columns})
    box_columns = {table.columns[role] for role in layout}
    columns = {
        role: column for role, column in table.columns.items() if role in layout or column not in box_columns
    }
    field_columns = {
        column: name for column, name in enumerate(table.header) if name and column not in columns.values()
    }
    source_columns = {
        column: name
        for column, name in enumerate(table.header)
        if normalize_column_name(name) in _SOURCE_COLUMN_NAMES
    }
    images: dict[object, LabelledImage] = {}
    first_rows: dict[object, list[str]] = {}
    previous_has_suffix = False
    for location, cells in table.rows:
        row = {role: cells[column] for role, column in columns.items()}
        with error_context(location):
            image = _parse_image(row, table)
            image.fields = fields = {name: cells[column] for column, name in field_columns.items()}
            image = images.setdefault(image.name or image.frame, image)
            _check_same_source(
                image, first_rows.setdefault(image.name or image.frame, cells), cells, source_columns
            )
            image.fields = {
                name: text for name, text in image.fields.items() if _is_same_value(fields[name], text)
            }
            if row["class"] or any(row[role] for role in layout):
                image.boxes.append(_parse_box(row, layout, table, builder))
            elif previous_has_suffix and remove_image_suffix(image.name) == image.name:
                raise ValueError(f"{image.name[:40]!r} is not an image's name, as those above it are")
            previous_has_suffix = remove_image_suffix(image.name) != image.name
    image_list = list(images.values())
    _detect_normalized_coordinates(image_list, builder)
    if "image" in columns:
        image_list = assign_ids_from_names(image_list)
        builder.count_unlisted_images(find_entry(table.path.parent, "images"), len(image_list))
    return builder.build_dataset(format_name, image_list, {})


def _is_same_value(first: str, second: str) -> bool:
    return first == second or normalize_name(first) == normalize_name(second)


def _check_same_source(
    image: LabelledImage, first: list[str], cells: list[str], source_columns: dict[int, str]
) -> None:
    for column, column_name in source_columns.items():
        if first[column] and cells[column] and not _is_same_value(first[column], cells[column]):
            raise ValueError(
                f"{image} has {column_name} {cells[column][:40]!r} here and {first[column][:40]!r} above; "
                "put the directory in each image's name, or use one file per video with only `frame`"
            )


def _has_required_columns(roles: set[str]) -> bool:
    return (
        "class" in roles
        and bool(roles & {"image", "frame"})
        and any({*layout} <= roles for layout in _BOX_LAYOUTS)
    )


def _parse_image(row: dict[str, str], table: CsvTable) -> LabelledImage:
    size = parse_image_size(
        *(table.parse_cell(row.get(dimension) or "0") for dimension in ("image width", "image height"))
    )
    if size and row.get("x2") and _is_box_size(size, row, table):
        size = None
    if "image" not in row:
        frame = require_integer(table.parse_cell(row["frame"]), "frame")
        if frame < 1:
            raise ValueError(f"frame {frame}, but frames count from 1")
        return LabelledImage(id=frame, frame=frame, size=size)
    if not row["image"]:
        raise ValueError("it names no image")
    return LabelledImage(id="", name=normalize_image_name(row["image"]), size=size)


def _is_box_size(size: ImageSize, row: dict[str, str], table: CsvTable) -> bool:
    """Return whether the `width` and `height` columns are the size of the box, not of the image."""
    spans = (
        table.parse_cell(row.get(f"{axis}2", "0")) - table.parse_cell(row.get(f"{axis}1", "0"))
        for axis in "xy"
    )
    return all(abs(span - dimension) <= 1 for span, dimension in zip(spans, size, strict=True))


def _parse_box(
    row: dict[str, str], layout: tuple[str, ...], table: CsvTable, builder: DatasetBuilder
) -> LabelledBox:
    if table.parse_cell(row.get("score") or "1") != 1:
        raise ValueError(f"it has a score: {PREDICTIONS_MESSAGE}")
    return builder.create_box(
        row["class"],
        _convert_to_xyxy([table.parse_cell(row[role]) for role in layout], layout),
        **parse_box_attributes(row),
    )


def _convert_to_xyxy(numbers: list[float], layout: tuple[str, ...]) -> Box:
    if layout == _FOUR_CORNERS:
        return compute_bounding_box(group_coordinates(numbers))
    a, b, c, d = numbers
    return (
        (a, b, c, d) if "x2" in layout else (cxcywh_to_xyxy if "cx" in layout else xywh_to_xyxy)(a, b, c, d)
    )


def _detect_normalized_coordinates(images: list[LabelledImage], builder: DatasetBuilder) -> None:
    """Mark `images` as normalized if no coordinate exceeds 1: real boxes never all fit in one pixel."""
    max_coordinates = [max(box.xyxy) for image in images for box in image.boxes]
    if max_coordinates and max(max_coordinates) < 1.01:
        builder.notes.append("no coordinate is above 1, so the coordinates are read as normalized")
        for index, image in enumerate(images):
            image.relative = True
            images[index] = image.scale_to_size(image.size) if image.size else image
