"""Selects the tiles of a live frame that show the ground with the fewest looks.

- The selection depends on geometry and timing only, never on the image or its detections.
- It is one rectangle of the tile grid, so a partial frame has one footprint, like a whole frame.
- Ground with no look is never omitted. That includes ground whose position is unknown.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.geo.elevation import ComplexPoints
from skytally.geo.footprint import compute_view_footprint
from skytally.geo.geolocation import CameraView, ImageSize
from skytally.schema.records import Region

TARGET_LOOK_COUNT = 3
"""If whole frames give each ground point this many looks in one pass, as in a hover, no tile is omitted."""
MAX_VIEW_CHANGE = 0.45
"""If the view moves by more of its size per whole frame, regions can cover less than whole frames do."""
LOOK_TIMEOUT_S = 600.0
"""An older look is not counted, because a person may have walked onto its ground."""
MIN_WHOLE_FRAME_S = 1.0
"""A detector that takes less for a whole frame always gets whole frames."""
MIN_PARTIAL_FRAME_S = 0.5
"""Each partial frame has a track point, so this keeps their rate within the radio link's budget."""
_MIN_YIELD_RATIO = 1.15
"""A region must have this many times the whole frame's ground below the target, per inference."""
_MAX_GROUND_SAMPLE_RATIO = 1.5
"""A look whose ground sample distance is larger than this multiple of the current one is not counted."""
_SAMPLE_GRID = (32, 18)
_RASTER_SIDE_PX = 256


class _Look(NamedTuple):
    time_s: float
    nadir: LatLon
    ground_sample_m: float
    rings_m: list[ComplexPoints]
    """The footprint and then each hidden polygon, as offsets from `nadir`."""


class TileScheduler:
    """Selects a region of each frame, in capture order, and counts it as a look."""

    def __init__(self) -> None:
        self._looks: deque[_Look] = deque()
        self._previous: tuple[float, CameraView] | None = None
        self._view_changes: deque[float] = deque([0.0], maxlen=2)
        """Those of the last two frames, per whole frame. A turn can put a single one in range."""

    def select_region(
        self,
        view: CameraView,
        size: ImageSize,
        windows: Sequence[Region],
        time_s: float,
        whole_frame_s: float,
        *,
        is_whole_required: bool = False,
    ) -> Region | None:
        """Return the region to process of the frame with `view` and `size`, or None for the whole frame.

        `windows` are all of the detector's inference windows, which together take `whole_frame_s`.
        """
        while self._looks and time_s - self._looks[0].time_s > LOOK_TIMEOUT_S:
            self._looks.popleft()
        self._view_changes.append(self._measure_view_speed(view, size, time_s) * whole_frame_s)
        self._previous = time_s, view
        if whole_frame_s < MIN_WHOLE_FRAME_S or not (ground_sample_m := view.compute_ground_sample_m(size)):
            return None
        region = None
        is_in_range = all(1 / TARGET_LOOK_COUNT < change <= MAX_VIEW_CHANGE for change in self._view_changes)
        if is_in_range and not is_whole_required:
            xs, ys = ((np.arange(n) + 0.5) * side / n for n, side in zip(_SAMPLE_GRID, size, strict=True))
            offsets_m, _ = view.geolocate_pixels((xs + 1j * ys[:, None]).ravel())
            look_counts = self._count_looks(view.nadir, offsets_m, ground_sample_m).reshape(len(ys), len(xs))
            min_window_count = len(windows) * MIN_PARTIAL_FRAME_S / whole_frame_s
            region = _find_best_region(look_counts, size, windows, min_window_count)
        seen, hidden, _ = compute_view_footprint(view, size, region)
        if seen:
            rings_m = [np.array([compute_offset_m(view.nadir, v) for v in ring]) for ring in (seen, *hidden)]
            self._looks.append(_Look(time_s, view.nadir, ground_sample_m, rings_m))
        return region

    def _measure_view_speed(self, view: CameraView, size: ImageSize, time_s: float) -> float:
        """Return how fast the ground at the image centre moves, in image widths or heights per second."""
        if self._previous is None or time_s <= self._previous[0]:
            return 0.0
        previous_s, previous_view = self._previous
        x, y, scale = view.compute_homography_from(previous_view) @ (size[0] / 2, size[1] / 2, 1.0)
        if scale <= 0:
            return math.inf
        return float(max(abs(x / scale / size[0] - 0.5), abs(y / scale / size[1] - 0.5))) / (
            time_s - previous_s
        )

    def _count_looks(
        self, nadir: LatLon, offsets_m: ComplexPoints, ground_sample_m: float
    ) -> NDArray[np.int64]:
        """Return the number of looks at each of `offsets_m` from `nadir`. A NaN offset has none."""
        look_counts, is_known = np.zeros(len(offsets_m), np.int64), np.isfinite(offsets_m)
        if not is_known.any():
            return look_counts
        radius_m = float(abs(offsets_m[is_known]).max()) + 1

        def convert_to_raster(points_m: ComplexPoints) -> NDArray[np.int32]:
            points = np.stack([points_m.real, points_m.imag], axis=1)
            return np.asarray((points / radius_m + 1) * _RASTER_SIDE_PX / 2, np.int32)

        columns, rows = convert_to_raster(offsets_m[is_known]).T
        for look in self._looks:
            shift_m = compute_offset_m(nadir, look.nadir)
            is_near = abs(shift_m) < radius_m + abs(look.rings_m[0]).max()
            if is_near and look.ground_sample_m <= _MAX_GROUND_SAMPLE_RATIO * ground_sample_m:
                mask = np.zeros((_RASTER_SIDE_PX, _RASTER_SIDE_PX), np.uint8)
                for index, ring_m in enumerate(look.rings_m):
                    cv2.fillPoly(mask, [convert_to_raster(ring_m + shift_m)], (int(index == 0),))
                look_counts[is_known] += mask[rows, columns]
        return look_counts


def list_region_windows(windows: Sequence[Region], region: Region, size: ImageSize) -> list[Region]:
    """Return the tiles of `windows` inside `region`, and the full frame of `size` if `windows` has it."""
    left, top, right, bottom = region
    return [
        window
        for window in windows
        if window == (0, 0, *size)
        or (left <= window[0] and top <= window[1] and window[2] <= right and window[3] <= bottom)
    ]


def _find_best_region(
    look_counts: NDArray[np.int64], size: ImageSize, windows: Sequence[Region], min_window_count: float
) -> Region | None:
    """Return the rectangle of tiles with the most samples below the target per inference, or None for all.

    `look_counts` is a grid of samples over the image. The rectangle contains every sample with no look.
    """
    tiles = [window for window in windows if window != (0, 0, *size)]
    x_spans, x_tile_counts, x_masks = _list_spans([tile[::2] for tile in tiles], size[0], _SAMPLE_GRID[0])
    y_spans, y_tile_counts, y_masks = _list_spans([tile[1::2] for tile in tiles], size[1], _SAMPLE_GRID[1])
    window_counts = np.outer(y_tile_counts, x_tile_counts) + len(windows) - len(tiles)
    is_below_target = look_counts < TARGET_LOOK_COUNT
    yields = y_masks @ is_below_target @ x_masks.T / window_counts
    yields[window_counts < min_window_count] = 0
    # The margin of one sample covers the ground between samples, and a small error of the pose.
    is_required = cv2.dilate((look_counts == 0).astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    yields[y_masks @ is_required @ x_masks.T < is_required.sum() - 1e-6] = 0
    if yields.max() <= _MIN_YIELD_RATIO * is_below_target.sum() / len(windows):
        return None
    (top, bottom), (left, right) = list(product(y_spans, x_spans))[int(yields.argmax())]
    return left, top, right, bottom


def _list_spans(
    tile_spans: Sequence[tuple[int, ...]], length_px: int, sample_count: int
) -> tuple[list[tuple[int, int]], list[int], NDArray[np.float64]]:
    """Return the span, tile count and sample weights of each run of consecutive `tile_spans` along an axis.

    A weight is the fraction of the sample's interval that is inside the span.
    """
    distinct = sorted(set(tile_spans))
    runs = list(combinations_with_replacement(range(len(distinct)), 2))
    spans = [(distinct[first][0], distinct[last][1]) for first, last in runs]
    starts, ends = np.array(spans).T[:, :, None] * sample_count / length_px - np.arange(sample_count)
    return spans, [last - first + 1 for first, last in runs], ends.clip(0, 1) - starts.clip(0, 1)
