"""Restricts the frames of a live source to the tiles that `TileScheduler` selects.

A frame stays whole unless the detector is skipping camera frames and the view has measured angles. It also
stays whole for a reference pass, and often enough for the spot checks and injection, which use no other.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from skytally.camera.source import CapturedFrame, FrameSource
from skytally.geo.geolocation import CameraView
from skytally.geo.view_change import has_measured_attitude
from skytally.onboard.detection_pipeline import SourceItem
from skytally.onboard.run_context import RunContext
from skytally.tracking.tile_scheduler import TileScheduler, list_region_windows

MAX_WHOLE_FRAME_INTERVAL_S = 15.0
"""The first frame that is captured this long after the last whole frame is whole."""
_WHOLE_FRAMES_PER_CHECK = 2
_TIMING_FRAME_COUNT = 12


class TileSelector:
    """Selects the tiles of one flight's frames. The detector's threads call it, one at a time.

    `build_view` returns a frame's view or the reason why it has none. `is_reference_view` returns whether a
    frame with that view and size may belong to a reference pass.
    """

    def __init__(
        self,
        context: RunContext,
        build_view: Callable[[CapturedFrame], CameraView | str],
        is_reference_view: Callable[[CameraView, tuple[int, int]], bool],
    ) -> None:
        self._detector = context.detector
        self._build_view = build_view
        self._is_reference_view = is_reference_view
        self._injection_fraction = context.settings.injection_fraction
        check_interval_s = 60 / rate if (rate := context.settings.checks_per_minute) else math.inf
        self._whole_interval_s = min(MAX_WHOLE_FRAME_INTERVAL_S, check_interval_s / _WHOLE_FRAMES_PER_CHECK)
        self._scheduler = TileScheduler()
        self._last_whole_s = -math.inf
        self._recent_frames: deque[tuple[float, float]] = deque(maxlen=_TIMING_FRAME_COUNT)
        """The capture time of each, and the fraction of the windows that it ran."""

    def select_tiles(self, item: SourceItem) -> SourceItem:
        """Return `item`, with `windows` and `region` set if only a part of it is to be processed."""
        if not isinstance(item, CapturedFrame):
            self._recent_frames.clear()  # an outage is not processing time
            return item
        windows, time_s, region = self._detector.list_windows(*item.size), item.captured_s, None
        whole_frame_s = self._estimate_whole_frame_s(time_s)
        view = self._build_view(item) if len(windows) > 1 and item.skipped_count else None
        if isinstance(view, CameraView) and has_measured_attitude(view):
            elapsed_s = time_s - self._last_whole_s
            is_whole_required = (
                elapsed_s >= self._whole_interval_s
                or elapsed_s * self._injection_fraction >= whole_frame_s
                or self._is_reference_view(view, item.size)
            )
            region = self._scheduler.select_region(
                view, item.size, windows, time_s, whole_frame_s, is_whole_required=is_whole_required
            )
        if region is None:
            self._last_whole_s = time_s
            self._recent_frames.append((time_s, 1.0))
            return item
        selected_windows = list_region_windows(windows, region, item.size)
        self._recent_frames.append((time_s, len(selected_windows) / len(windows)))
        return replace(item, windows=selected_windows, region=region)

    def _estimate_whole_frame_s(self, time_s: float) -> float:
        """Return the mean interval between whole frames that the detector sustains; 0 until it is known."""
        if len(self._recent_frames) <= self._detector.workers:
            return 0.0
        return (time_s - self._recent_frames[0][0]) / sum(fraction for _, fraction in self._recent_frames)


@dataclass(frozen=True)
class TiledLiveSource:
    """Passes each item of `source` through the current flight's selector, if `get_selector` returns one."""

    source: FrameSource
    get_selector: Callable[[], TileSelector | None]

    def __iter__(self) -> Iterator[SourceItem]:
        return map(self._select_tiles, self.source)

    def _select_tiles(self, item: SourceItem) -> SourceItem:
        selector = self.get_selector()
        return selector.select_tiles(item) if selector else item
