"""Conversion of annotation shapes to axis-aligned bounding boxes."""

import math
from collections.abc import Iterable, Sequence

from skytally.schema.records import Box

Point = tuple[float, float]


def xywh_to_xyxy(left: float, top: float, width: float, height: float) -> Box:
    return left, top, left + width, top + height


def cxcywh_to_xyxy(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def compute_bounding_box(points: Iterable[Sequence[float]]) -> Box:
    """Return the bounding box of `points`. Raises ValueError unless they are two or more (x, y) pairs."""
    points = list(points)
    if len(points) < 2 or any(len(point) != 2 for point in points):
        raise ValueError("a polygon needs at least two points, each with an x and a y coordinate")
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def group_coordinates(values: Sequence[float]) -> list[Sequence[float]]:
    """Group the flat list x1, y1, x2, y2, ... into points."""
    return [values[start : start + 2] for start in range(0, len(values), 2)]


def compute_rotated_bounds(box: Box, degrees: float, pivot: Point) -> Box:
    """Return the bounding box of `box` rotated clockwise by `degrees` about `pivot`."""
    if not degrees:
        return box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2]]
    return compute_bounding_box(
        (pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in offsets
    )


def compute_ellipse_bounds(centre: Point, radii: Point, degrees: float) -> Box:
    """Return the bounding box of an ellipse rotated by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    radius_x, radius_y = radii
    return cxcywh_to_xyxy(
        *centre,
        2 * math.hypot(radius_x * cos, radius_y * sin),
        2 * math.hypot(radius_x * sin, radius_y * cos),
    )
