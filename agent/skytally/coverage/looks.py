"""Looks, the processed frames that track points carry, and their projection onto grid cells.

A patch holds only geometry, so it stays valid when later evidence changes the recall.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer

from skytally.coverage.detection import (
    PERSON_SIZE_M,
    SizeCurve,
    compute_input_size_px,
    extrapolate_size_factor,
)
from skytally.coverage.raster import CELL_SIZE_M, Cause, Float32Array
from skytally.geo.elevation import ElevationModel
from skytally.geo.error_radius import HEIGHT_ERROR_M, POSITION_ERROR_M, TILT_ERROR_RAD, YAW_ERROR_RAD
from skytally.metrics.boxes import BoolArray, FloatArray, IntArray
from skytally.schema.pose import PoseErrors

MAX_FOOTPRINT_M = 4000.0
"""A wider footprint comes from a faulty pose, and gets no credit."""
TOO_HIGH_FACTOR = 0.7
"""If size lowers recall below this fraction, the cell's cause is `TOO_HIGH`."""
_MASK_SIDE_PX = 90
"""A footprint is drawn with about this many subcells a side, or else one per cell."""
_SUBPIXEL_BITS = 4
LOW_Z_SCORE = 1.645


class Optics(NamedTuple):
    """What determines a person's size in pixels."""

    focal_length_px: float
    input_scale: float
    axis: tuple[float, float, float] | None
    """The optical axis as (north, east, down), or None if the log does not state it."""

    def compute_centre_size_px(self, height_m: float) -> float:
        """Return the size in frame pixels of a person at the image centre on flat ground `height_m` down."""
        down = max(self.axis[2], 0.0) if self.axis else 1.0
        return PERSON_SIZE_M * self.focal_length_px / height_m * math.pow(down, 1.25)


@dataclass(slots=True, kw_only=True)
class Look:
    """One footprint. Without `optics`, it is the ground that a camera without a signal would have seen."""

    vertices: FloatArray
    """Rows of (latitude, longitude): the aircraft, then the footprint, then each hidden polygon."""
    ring_ends: tuple[int, ...]
    """The row after the last of the footprint and of each hidden polygon."""
    height_m: float
    """The height above the ground below the aircraft."""
    optics: Optics | None
    errors: PoseErrors
    relief_m: float | None
    """The standard deviation of the true ground about the assumed flat one. None with a terrain file."""
    weight: float = 0.0
    """The number of looks that this one adds. It is 0 if the view has not moved."""


class Patch(NamedTuple):
    """The cells that some looks include, with one element for each."""

    row: NDArray[np.int32]
    """The northing, in cells."""
    column: NDArray[np.int32]
    size_factor: NDArray[np.float16]
    """That of the best look."""
    low_size_factor: NDArray[np.float16]
    """The same, if the ground is further away than assumed."""
    size_px: NDArray[np.float16]
    """A person's largest size at the model's input, or 0 if they had too few pixels."""
    low_visibility: NDArray[np.float16]
    """A lower bound on the probability that the cell was in view, given the pose's error and the relief."""
    error_m: NDArray[np.float16]
    """The smallest standard deviation of the cell's position in a look that is near the best."""
    look_count: NDArray[np.float16]
    cause: NDArray[np.uint8]
    has_terrain: BoolArray


class _Sightings(NamedTuple):
    """One element for each pair of a look and a cell in its footprint, sorted by cell."""

    look_index: IntArray
    cell_index: IntArray
    x_m: Float32Array
    y_m: Float32Array
    """With `x_m`, the offset of the cell from the aircraft along the grid's axes."""
    margin_m: Float32Array
    """The distance to unseen ground, which is 0 for a hidden cell."""


@cache
def get_transformer(epsg: int) -> Transformer:
    """Return the transformer from (longitude, latitude) to the projection `epsg`."""
    return Transformer.from_crs(4326, epsg, always_xy=True)


def rasterize_looks(
    looks: Sequence[Look], curve: SizeCurve, epsg: int, terrain: ElevationModel | None
) -> Patch | None:
    """Project `looks`, which must be near each other, onto the cells of `epsg`. None if they include none."""
    # One more point, north of the first, gives the angle between true north and grid north.
    lat_deg, lon_deg = np.vstack([*(look.vertices for look in looks), looks[0].vertices[0] + (1e-4, 0)]).T
    points = np.stack(get_transformer(epsg).transform(lon_deg, lat_deg), axis=1) / CELL_SIZE_M
    if not np.isfinite(points).all():
        return None
    row, column, sightings = _list_sightings(looks, points)
    if not len(row):
        return None
    north = complex(*(points[-1] - points[0]))
    parameters = np.array([_list_parameters(look, north / abs(north)) for look in looks], np.float32)
    look_index, cell_index, x_m, y_m, margin_m = sightings
    height_m, focal_px, axis_x, axis_y, axis_down, weight, *errors = parameters.T.take(look_index, axis=1)
    position_error_m, height_error_ratio, relief_ratio, yaw_error_rad, tilt_error_rad = errors

    drop_m = normal_m = height_m
    if terrain:
        nadir_m = terrain.get_elevations_m(*np.array([look.vertices[0] for look in looks]).T)[look_index]
        elevation_m, slope_x, slope_y = _sample_surface(terrain, epsg, row, column)[:, cell_index]
        drop_m = (height_m + nadir_m - elevation_m).astype(np.float32)
        normal_m = (drop_m + slope_x * x_m + slope_y * y_m) / np.sqrt(1 + slope_x**2 + slope_y**2)
        is_known = np.isfinite(normal_m)
        drop_m, normal_m = (
            np.where(is_known, drop_m, height_m),
            np.where(is_known, normal_m.clip(0), height_m),
        )

    ground_range_m2 = x_m**2 + y_m**2
    slant_range_m2 = ground_range_m2 + drop_m**2
    depth_m = x_m * axis_x + y_m * axis_y + drop_m * axis_down
    depth_m = np.where(np.isnan(depth_m), np.sqrt(slant_range_m2), depth_m).clip(1)
    # A lying person's size varies with the square root of normal / depth. A standing one's does not fall.
    frame_size_px = PERSON_SIZE_M * focal_px / depth_m * np.sqrt(np.sqrt(normal_m / depth_m))
    input_scale = min((look.optics.input_scale for look in looks if look.optics), default=1.0)
    is_seen = (margin_m > 0) & (focal_px > 0)
    size_px = compute_input_size_px(frame_size_px * is_seen, input_scale)
    low_size_px = frame_size_px / (1 + LOW_Z_SCORE * np.hypot(height_error_ratio, relief_ratio))
    size_factor = curve.compute_factor(size_px)
    low_size_factor = curve.compute_factor(compute_input_size_px(low_size_px, input_scale))
    variance_m2 = (
        position_error_m**2
        + (tilt_error_rad * slant_range_m2 / height_m) ** 2
        + (height_error_ratio**2 + yaw_error_rad**2 / 2) * ground_range_m2
    )
    error_m = np.sqrt(variance_m2).clip(max=MAX_FOOTPRINT_M)
    # The logistic function is the normal distribution to within 0.01, and tanh(x / 2) is twice it less 1.
    visibility = 1 / (1 + np.exp(-1.702 * margin_m / error_m))
    low_visibility = np.tanh(0.851 * margin_m / np.sqrt(variance_m2 + relief_ratio**2 * ground_range_m2))
    cause = np.where(size_factor < TOO_HIGH_FACTOR, Cause.TOO_HIGH, Cause.POOR_DETECTION)
    cause = np.where(focal_px > 0, np.where(is_seen, cause, Cause.HIDDEN_BY_TERRAIN), Cause.NO_CAMERA_SIGNAL)
    cell_starts = np.flatnonzero(np.diff(cell_index, prepend=-1))

    def reduce_maximum(values: NDArray[Any]) -> NDArray[Any]:
        return np.maximum.reduceat(values, cell_starts)

    best_factor, best_size_px = reduce_maximum(size_factor), reduce_maximum(size_px)
    relative_factor = size_factor / best_factor.clip(1e-6)[cell_index]
    if not best_factor.all():  # a recall that was measured on the day may still apply
        relative_size = size_px / best_size_px.clip(1e-6)[cell_index]
        relative_factor += extrapolate_size_factor(relative_size) * (best_factor == 0)[cell_index]
    visibility *= relative_factor
    return Patch(
        row.astype(np.int32),
        column.astype(np.int32),
        best_factor.astype(np.float16),
        reduce_maximum(np.minimum(low_size_factor, size_factor)).astype(np.float16),
        best_size_px.clip(max=1e4).astype(np.float16),
        reduce_maximum(low_visibility * relative_factor).astype(np.float16),
        np.minimum.reduceat(np.where(relative_factor > 0.5, error_m, MAX_FOOTPRINT_M), cell_starts).astype(
            np.float16
        ),
        np.add.reduceat(weight * visibility, cell_starts).astype(np.float16),
        reduce_maximum(cause).astype(np.uint8),
        reduce_maximum(is_seen & np.array([look.relief_m is None for look in looks])[look_index]),
    )


def _list_sightings(looks: Sequence[Look], points: FloatArray) -> tuple[IntArray, IntArray, _Sightings]:
    """Return the row and column of each distinct cell of `looks`, whose vertices are `points`, in cells."""
    starts = np.cumsum([0, *(len(look.vertices) for look in looks)])
    selections = [
        _select_cells(points[start:end], look.ring_ends)
        for look, (start, end) in zip(looks, pairwise(starts.tolist()), strict=True)
    ]
    row, column, margin_m = map(np.concatenate, zip(*selections, strict=True))
    keys = (row << 32) + column
    order = np.argsort(keys, kind="stable")
    is_first = np.diff(keys[order], prepend=np.iinfo(np.int64).min // 2) > 0
    look_index = np.repeat(np.arange(len(looks)), [len(selection[0]) for selection in selections])[order]
    row, column, (camera_x, camera_y) = row[order], column[order], points[starts[:-1]].T - 0.5
    x_m = ((column - camera_x[look_index]) * CELL_SIZE_M).astype(np.float32)
    y_m = ((row - camera_y[look_index]) * CELL_SIZE_M).astype(np.float32)
    sightings = _Sightings(look_index, np.cumsum(is_first) - 1, x_m, y_m, margin_m[order])
    return row[is_first], column[is_first], sightings


def _list_parameters(look: Look, north: complex) -> list[float]:
    """Return the values of `look` that its cells need. `north` is true north as a unit vector, x + j × y."""
    optics, errors = look.optics, look.errors
    axis_north, axis_east, axis_down = optics.axis if optics and optics.axis else (0.0, 0.0, math.nan)
    axis = north * complex(axis_north, -axis_east)
    return [
        look.height_m,
        optics.focal_length_px if optics else 0.0,
        axis.real,
        axis.imag,
        axis_down,
        look.weight,
        math.hypot(POSITION_ERROR_M, errors.position_m),
        math.hypot(HEIGHT_ERROR_M, errors.height_m) / look.height_m,
        (look.relief_m or 0.0) / look.height_m,
        math.hypot(YAW_ERROR_RAD, math.radians(errors.yaw_deg)),
        math.hypot(TILT_ERROR_RAD, math.radians(errors.tilt_deg)),
    ]


def _select_cells(points: FloatArray, ring_ends: tuple[int, ...]) -> tuple[IntArray, IntArray, Float32Array]:
    """Return the row, column and margin of each cell in the footprint of a look with vertices `points`."""
    xs, ys = points[1 : ring_ends[0]].T.tolist()
    left, bottom = math.floor(min(xs)) - 1, math.floor(min(ys)) - 1
    column_count, row_count = math.ceil(max(xs)) + 1 - left, math.ceil(max(ys)) + 1 - bottom
    if max(column_count, row_count) * CELL_SIZE_M > MAX_FOOTPRINT_M:
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
    scale = _MASK_SIDE_PX // max(column_count, row_count) | 1  # odd, so that a subcell is at the centre
    centres = slice(scale // 2, None, scale)
    subcells = (
        (((points - (left, bottom)) * scale - 0.5) * 2**_SUBPIXEL_BITS).clip(-1e6, 1e6).astype(np.int32)
    )
    mask = np.zeros((row_count * scale, column_count * scale), np.uint8)
    cv2.fillPoly(mask, [subcells[1 : ring_ends[0]]], (1,), shift=_SUBPIXEL_BITS)
    # fillPoly includes every subcell on the outline, although the centres of half of them are outside.
    cv2.polylines(mask, [subcells[1 : ring_ends[0]]], True, (0,), shift=_SUBPIXEL_BITS)
    rows, columns = mask[centres, centres].nonzero()
    for start, end in pairwise(ring_ends):
        cv2.fillPoly(mask, [subcells[start:end]], (0,), shift=_SUBPIXEL_BITS)
    distance = np.asarray(cv2.distanceTransform(mask, cv2.DIST_L2, 3)[centres, centres], np.float32)
    return rows + bottom, columns + left, distance[rows, columns] * np.float32(CELL_SIZE_M / scale)


def _sample_surface(terrain: ElevationModel, epsg: int, row: IntArray, column: IntArray) -> Float32Array:
    """Return the rows elevation, slope along x and slope along y, with a column for each cell."""
    x_m, y_m = (column + 0.5) * CELL_SIZE_M, (row + 0.5) * CELL_SIZE_M
    stencil_x, stencil_y = np.array([[0.0], [1.0], [0.0]]), np.array([[0.0], [0.0], [1.0]])
    # The projection is affine to within a metre over a patch, so three points define it.
    positions = get_transformer(epsg).transform(x_m[0] + stencil_x, y_m[0] + stencil_y, direction="INVERSE")
    dx_m, dy_m = x_m - x_m[0] + CELL_SIZE_M * stencil_x, y_m - y_m[0] + CELL_SIZE_M * stencil_y
    lon_deg, lat_deg = (deg[0] + (deg[1] - deg[0]) * dx_m + (deg[2] - deg[0]) * dy_m for deg in positions)
    surface = terrain.get_elevations_m(lat_deg, lon_deg)
    surface[1:] = (surface[1:] - surface[0]) / CELL_SIZE_M
    return surface.astype(np.float32)
