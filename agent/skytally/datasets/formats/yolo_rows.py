"""The rows of YOLO label files: a class, and then a box, a polygon, or a box with keypoints.

Polygon and keypoint rows look alike. Unless `kpt_shape` or the user states the layout, all the rows of the
label set decide it together, and a set that fits both layouts is an error.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from skytally.common.errors import InputError
from skytally.datasets.builder import PREDICTIONS_MESSAGE, DatasetBuilder
from skytally.datasets.dataset import LabelledBox
from skytally.datasets.formats.shapes import compute_bounding_box, cxcywh_to_xyxy, group_coordinates
from skytally.datasets.parsing import error_context
from skytally.datasets.tables import iter_numeric_rows, require_integer

_COORDINATE_MARGIN = 0.5
"""Normalized coordinates further than this outside [0, 1] are assumed to be pixels and rejected."""
_KEYPOINT_BOX_MARGIN = 0.05
"""How far a box with keypoints may extend beyond the image, in normalized coordinates."""
_OBB_TOLERANCE = 0.02
"""The rounding error of an oriented box's corners, relative to its diagonal."""


class YoloRowReader:
    """Reads the boxes of the label `files` of one set, whose class ids are the keys of `names`."""

    def __init__(
        self, files: Sequence[Path], names: dict[int, str], has_kpt_shape: bool, builder: DatasetBuilder
    ) -> None:
        self._files, self._names, self._has_kpt_shape, self._builder = files, names, has_kpt_shape, builder

    def read_boxes(self, path: Path) -> list[LabelledBox]:
        """Return the normalized boxes of `path`. Raises InputError for an invalid or ambiguous row."""
        boxes = []
        for location, row in iter_numeric_rows(path):
            with error_context(location):
                boxes.append(self._parse_box(row))
        return boxes

    def _parse_box(self, row: list[float]) -> LabelledBox:
        class_id, coordinates = require_integer(row[0], "class"), row[1:]
        if len(coordinates) == 5:
            raise ValueError(f"a sixth number is a score: {PREDICTIONS_MESSAGE}")
        if len(coordinates) > 5 and self._has_keypoints:
            coordinates = coordinates[:4]
        if len(coordinates) < 4 or len(coordinates) % 2:
            raise ValueError(
                f"{len(row)} numbers, where YOLO has a class and then a box, a polygon's points, "
                "or a box and keypoints (--label-format yolo-pose)"
            )
        if class_id not in self._names:
            raise ValueError(f"class {class_id} has no name; {len(self._names)} are named, counting from 0")
        if not all(-_COORDINATE_MARGIN <= value <= 1 + _COORDINATE_MARGIN for value in coordinates):
            raise ValueError(
                "YOLO coordinates must be normalized to [0, 1], "
                f"got {min(coordinates):g} to {max(coordinates):g}"
            )
        return self._builder.create_box(
            self._names[class_id],
            cxcywh_to_xyxy(*coordinates)
            if len(coordinates) == 4
            else compute_bounding_box(group_coordinates(coordinates)),
        )

    @cached_property
    def _has_keypoints(self) -> bool:
        if self._builder.label_format in ("yolo-pose", "yolo-polygon"):
            return self._builder.label_format == "yolo-pose"
        return self._has_kpt_shape or _detect_keypoints(
            (location, row[1:])
            for path in self._files
            for location, row in iter_numeric_rows(path)
            if len(row) > 6
        )


def _detect_keypoints(rows: Iterator[tuple[str, list[float]]]) -> bool:
    """Return whether `rows` (location, numbers after the class) have keypoints rather than polygons.

    Keypoint rows have equal lengths and begin with a box in the image, and most have their points near it.
    Raises InputError if they fit both layouts.
    """
    first_location, length = "", 0
    row_count = keypoint_row_count = 0
    for location, values in rows:
        first_location, length = first_location or location, length or len(values)
        has_flags = len(values) % 3 == 1 and {*values[6::3]} <= {0, 1, 2}
        if has_flags and (len(values) % 2 or 2 in values[6::3]):
            return True  # a polygon has an even number of coordinates, and none is 2
        if len(values) != length or len(values) % 2 or not _is_box_in_image(values[:4]):
            return False
        row_count += 1
        keypoint_row_count += has_flags or (_are_points_near_box(values) and not _is_oriented_box(values))
    if 2 * keypoint_row_count <= row_count:
        return False
    raise InputError(
        f"{first_location}: its {length} coordinates could be a polygon, or a box followed by keypoints; "
        "give --label-format yolo-polygon or --label-format yolo-pose, or add kpt_shape to data.yaml"
    )


def _is_box_in_image(cxcywh: Sequence[float]) -> bool:
    return all(-_KEYPOINT_BOX_MARGIN <= edge <= 1 + _KEYPOINT_BOX_MARGIN for edge in cxcywh_to_xyxy(*cxcywh))


def _are_points_near_box(values: Sequence[float]) -> bool:
    """Return whether the points after the box lie within twice its size. (0, 0) is an unlabelled point."""
    centre_x, centre_y, width, height = values[:4]
    return all(
        (abs(x - centre_x) <= width and abs(y - centre_y) <= height) or max(x, y) <= 0
        for x, y in group_coordinates(values[4:])
    )


def _is_oriented_box(values: Sequence[float]) -> bool:
    """Return whether `values` are four points whose diagonals bisect each other, as in YOLO-OBB."""
    if len(values) != 8:
        return False
    x1, y1, x2, y2, x3, y3, x4, y4 = values
    return math.hypot(x1 + x3 - x2 - x4, y1 + y3 - y2 - y4) <= _OBB_TOLERANCE * math.hypot(x3 - x1, y3 - y1)
