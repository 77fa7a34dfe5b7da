"""Split a large frame into overlapping tiles to detect small objects, and merge the tiles' detections.

- Two boxes from different windows are one object if they match within the intersection of the windows. So
  the fragments of a person across a tile border merge, and two adjacent people do not.
- An object is represented by its highest-scoring box. Only an edge truncated by a tile border is extended,
  to its position in another window.
- A box is extended only by boxes with at least MIN_MERGE_SCORE_RATIO of its score, and the detector lowers
  its minimum score by that ratio. So the merged result is independent of the minimum score and threshold.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from skytally.common.errors import InputError
from skytally.common.pixels import Pixels
from skytally.metrics.boxes import BoolArray, Detections, FloatArray, compute_intersection, compute_iou
from skytally.schema.calibration import Tiling

TileWindow = tuple[int, int, int, int]
"""A tile or the full frame, as xyxy in frame pixels."""

MAX_TILES = 2000
"""100 megapixels need 1,600 tiles of 320 pixels. The merge's memory is quadratic in the tile count."""
MIN_MERGE_SCORE_RATIO = 0.5
_MIN_OVERLAP_RATIO = 0.8
"""The fitted layout reduces the overlap down to this ratio of the setting, if that saves a row or column."""
_MIN_MERGE_IOU = 0.5
_BORDER_TOLERANCE_PX = 3.0
_OUTWARD_SIGNS = np.array([-1.0, -1.0, 1.0, 1.0])


def compute_windows(
    tiling: Tiling, width: int, height: int, tile_size: tuple[int, int] | None = None
) -> list[TileWindow]:
    """Return the inference windows of a `width` × `height` frame. Raises InputError above MAX_TILES.

    Every tile has `tile_size` (width, height; by default a square of `tiling.size_px`), unless the frame is
    smaller. The last of each row and column ends at the frame border.
    """
    tile_width, tile_height = tile_size or (tiling.size_px, tiling.size_px)
    lefts = _compute_tile_offsets(tiling, tile_width, width)
    tops = _compute_tile_offsets(tiling, tile_height, height)
    if (tile_count := len(tops) * len(lefts)) > MAX_TILES:
        raise InputError(
            f"a frame of {width}×{height} would take {tile_count} tiles, and the limit is "
            f"{MAX_TILES}: specify a larger --tile-px or a smaller --tile-overlap"
        )
    tiles = [
        (left, top, min(width, left + tile_width), min(height, top + tile_height))
        for top in tops
        for left in lefts
    ]
    return [*tiles, (0, 0, width, height)] if tiling.whole_frame and len(tiles) > 1 else tiles


def _compute_tile_offsets(tiling: Tiling, tile_px: int, length_px: int) -> list[int]:
    last_offset = max(0, length_px - tile_px)
    if tiling.layout == "stepped":
        return [*range(0, last_offset, max(1, tile_px - math.floor(tile_px * tiling.overlap))), last_offset]
    step_count = math.ceil(last_offset / (tile_px * _get_max_step_fraction(tiling)))
    return [index * last_offset // max(1, step_count) for index in range(step_count + 1)]


def _get_max_step_fraction(tiling: Tiling) -> float:
    return 1 - _MIN_OVERLAP_RATIO * tiling.overlap


def compute_min_tile_px(tiling: Tiling, tile_px: int, length_px: int) -> float:
    """Return the shortest tile that covers `length_px` with as many tiles as `tile_px` does."""
    if tiling.layout == "stepped":
        return min(tile_px, length_px)
    step_count = len(_compute_tile_offsets(tiling, tile_px, length_px)) - 1
    return length_px / (1 + step_count * _get_max_step_fraction(tiling))


def crop_window(image: Pixels, window: TileWindow) -> Pixels:
    """Return the pixels of `window`. A full video frame is left unconverted, so that it is scaled first."""
    left, top, right, bottom = window
    return image if (bottom - top, right - left) == image.shape[:2] else image[top:bottom, left:right]


def merge_detections(
    window_detections: Sequence[Detections], tile_windows: Sequence[TileWindow]
) -> Detections:
    """Merge the detections of `tile_windows`, each in its window's pixels, into one set in frame pixels."""
    bounds = np.array(tile_windows, np.float64)
    window_indices = np.repeat(np.arange(len(bounds)), [len(batch) for batch in window_detections])
    detections = Detections(
        np.concatenate([batch.xyxy for batch in window_detections]) + bounds[window_indices][:, [0, 1, 0, 1]],
        np.concatenate([batch.score for batch in window_detections]),
        np.concatenate([batch.class_id for batch in window_detections]),
    )
    order = np.argsort(-detections.score, kind="stable")
    detections, window_indices = detections[order], window_indices[order]

    frame_bounds = np.concatenate([bounds[:, :2].min(axis=0), bounds[:, 2:].max(axis=0)])
    row_bounds = bounds[window_indices]
    truncated = (np.abs(detections.xyxy - row_bounds) <= _BORDER_TOLERANCE_PX) & (row_bounds != frame_bounds)
    # Windows and truncated edges are expanded slightly, so that tiles with no overlap also intersect.
    expanded_bounds = bounds + _OUTWARD_SIGNS * _BORDER_TOLERANCE_PX
    expanded_xyxy = np.where(truncated, expanded_bounds[window_indices], detections.xyxy)
    expanded = Detections(expanded_xyxy, detections.score, detections.class_id)
    rows_by_window = [np.flatnonzero(window_indices == index) for index in range(len(bounds))]
    matches = _find_cross_window_matches(expanded, rows_by_window, expanded_bounds)
    return _merge_matches(detections, truncated, window_indices.tolist(), matches)


def _find_cross_window_matches(
    detections: Detections, rows_by_window: Sequence[np.ndarray], bounds: FloatArray
) -> dict[int, list[int]]:
    """Map each row of `detections` to the rows from other windows that could be the same object."""
    matches = defaultdict(list)
    for first, second in zip(
        *np.nonzero(np.triu(compute_intersection(bounds[:, None], bounds), 1)), strict=True
    ):
        first_rows, second_rows = rows_by_window[first], rows_by_window[second]
        if not len(first_rows) or not len(second_rows):
            continue
        lower = np.tile(np.maximum(bounds[first, :2], bounds[second, :2]), 2)
        upper = np.tile(np.minimum(bounds[first, 2:], bounds[second, 2:]), 2)
        first_boxes, second_boxes = detections[first_rows], detections[second_rows]
        ious = compute_iou(first_boxes.xyxy.clip(lower, upper)[:, None], second_boxes.xyxy.clip(lower, upper))
        rows, columns = np.nonzero(
            (ious >= _MIN_MERGE_IOU) & (first_boxes.class_id[:, None] == second_boxes.class_id)
        )
        for first_row, second_row in zip(
            first_rows[rows].tolist(), second_rows[columns].tolist(), strict=True
        ):
            matches[first_row].append(second_row)
            matches[second_row].append(first_row)
    return matches


def _merge_matches(
    detections: Detections, truncated: BoolArray, window_indices: list[int], matches: dict[int, list[int]]
) -> Detections:
    """Merge `matches` greedily, in descending score order.

    Each box is extended by at most one fragment per window. Past the first box's own matches, the search
    follows only matches that involve a truncated fragment, so that it does not chain adjacent objects.
    """
    xyxy = detections.xyxy.copy()
    suppressed = np.zeros(len(detections), np.bool_)
    for root in sorted(matches):
        if suppressed[root]:
            continue
        fragments, used_windows = [root], {window_indices[root]}
        for fragment in fragments:
            is_complete = fragment != root and not truncated[fragment].any()
            for row in sorted(matches[fragment]):
                if is_complete and not truncated[row].any():
                    continue
                if row > root and not suppressed[row] and window_indices[row] not in used_windows:
                    suppressed[row] = True
                    if detections.score[row] >= MIN_MERGE_SCORE_RATIO * detections.score[root]:
                        used_windows.add(window_indices[row])
                        fragments.append(row)
        enclosing_box = (detections.xyxy[fragments] * _OUTWARD_SIGNS).max(axis=0) * _OUTWARD_SIGNS
        xyxy[root] = np.where(truncated[root], enclosing_box, xyxy[root])
    return Detections(xyxy, detections.score, detections.class_id)[~suppressed]
