"""Decides which frames belong to a reference pass, and which of those are picked for labelling.

Neither decision depends on the detector's output. A pass starts on the crew's command, at a frame of
`--reference-frames`, or when `--reference-position` comes into view in level flight.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from skytally.estimation.reference_passes import is_on_ground
from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.geo.geolocation import (
    MAX_COVERAGE_RANGE_RATIO,
    CameraView,
    build_camera_view,
    get_height_above_ground_m,
)
from skytally.onboard.settings import RunSettings
from skytally.schema.records import LEG_SPAN, FlightHeader, Frame, ReferenceCommand, ReferencePass

MAX_PICKS = 30
MIN_AUTOMATIC_PICKS = 20
"""A pass that a position started ends when the position leaves the view after this many picks."""
RETURN_TIMEOUT_S = 45.0
"""With fewer picks, it ends if the aircraft has not turned and come back within this time."""
PASS_TIMEOUT_S = 180.0
"""A pass that the crew forgets to end must not suspend the spot checks of the whole search."""
PICK_INTERVAL_S = 2.0
MIN_PICK_DISPLACEMENT = 0.06
"""In image widths. A frame is picked early if the subjects are this far from where earlier picks had them."""
_MIN_SEARCH_HEIGHT_M = 15.0
_LEVEL_FLIGHT_S = 2.0
_MAX_LEVEL_HEIGHT_CHANGE_M = 1.5


@dataclass
class _OpenPass:
    number: int
    position: LatLon | None
    """If set, only frames that contain it belong to the pass."""
    is_automatic: bool = False
    frame_range: range | None = None
    started_s: float | None = None
    last_pick_s: float = -math.inf
    pick_pixels: list[complex] = field(default_factory=list)


class ReferenceSchedule:
    """Runs the reference passes of one leg, and passes the record of each start and end to `on_record`."""

    def __init__(
        self,
        settings: RunSettings,
        header: FlightHeader,
        leg: int,
        on_record: Callable[[ReferencePass], None],
    ) -> None:
        self.pass_numbers = itertools.count(leg * LEG_SPAN + 1)
        self._frame_ranges, self._position = settings.reference_frames, settings.reference_position
        self._lens = header.lens
        self._on_record = on_record
        self._open: _OpenPass | None = None
        self._take_off_position: LatLon | None = None
        self._heights: deque[tuple[float, float, float]] = deque()
        """The capture time, the height above take-off and the height above ground of recent frames."""
        self._has_left_position = True

    def apply_command(self, command: ReferenceCommand) -> None:
        """End the pass in progress, if any, and start another if `command` is a start."""
        self.end_pass()
        if command.action == "start":
            self._start_pass(command.position or self._position)

    def end_pass(self) -> None:
        if self._open:
            self._on_record(ReferencePass(number=self._open.number, action="end"))
            self._open, self._has_left_position = None, False

    def may_include_view(self, view: CameraView, size: tuple[int, int]) -> bool:
        """Return whether a frame with `view` and `size` may belong to a pass. Any thread may call it."""
        if self._open or self._frame_ranges:
            return True
        return self._position is not None and project_position(view, size, self._position) is not None

    def assign_frame(self, frame: Frame, is_pass_required: Callable[[], bool]) -> bool:
        """Set `frame.reference_pass` if it belongs to a pass, and return whether it is picked.

        `is_pass_required` returns whether the flight lacks a pass that applies to the current conditions.
        """
        self._observe_pose(frame)
        if self._open and self._is_finished(self._open, frame):
            self.end_pass()
        if self._open is None:
            self._start_scheduled_pass(frame, is_pass_required)
        if (current := self._open) is None or frame.region:  # a region was selected before the pass began
            return False
        current.started_s = frame.at_s if current.started_s is None else current.started_s
        pixel = self._project_position(frame, current.position)
        if current.position and pixel is None:
            return False
        frame.reference_pass = current.number
        frame.subject_position = current.position or self._position or self._take_off_position
        if not self._is_pick_due(current, frame, pixel):
            return False
        current.last_pick_s = frame.at_s
        current.pick_pixels.append(pixel or 0j)
        return True

    def _start_pass(self, position: LatLon | None, *, is_automatic: bool = False) -> _OpenPass:
        self._open = _OpenPass(next(self.pass_numbers), position, is_automatic)
        self._on_record(ReferencePass(number=self._open.number, action="start"))
        return self._open

    def _start_scheduled_pass(self, frame: Frame, is_pass_required: Callable[[], bool]) -> None:
        if frame_range := next((entry for entry in self._frame_ranges if frame.frame in entry), None):
            self._start_pass(None).frame_range = frame_range
        elif self._position and not self._frame_ranges:
            if self._project_position(frame, self._position) is None:
                self._has_left_position = True
            elif self._has_left_position and self._is_level(frame) and is_pass_required():
                self._start_pass(self._position, is_automatic=True)

    def _is_finished(self, current: _OpenPass, frame: Frame) -> bool:
        if current.frame_range:
            return frame.frame not in current.frame_range
        if current.started_s is not None and frame.at_s - current.started_s > PASS_TIMEOUT_S:
            return True
        if not current.is_automatic or self._project_position(frame, current.position) is not None:
            return False
        return (
            len(current.pick_pixels) >= MIN_AUTOMATIC_PICKS
            or frame.at_s - current.last_pick_s > RETURN_TIMEOUT_S
        )

    def _is_pick_due(self, current: _OpenPass, frame: Frame, pixel: complex | None) -> bool:
        pick_count = len(current.pick_pixels)
        if frames := current.frame_range:
            return (frame.frame - frames.start) * MAX_PICKS >= pick_count * len(
                frames
            ) and pick_count < MAX_PICKS
        if pick_count >= MAX_PICKS or (current.is_automatic and not self._is_level(frame)):
            return False
        if frame.at_s - current.last_pick_s >= PICK_INTERVAL_S:
            return True
        min_distance_px = MIN_PICK_DISPLACEMENT * frame.size[0]
        return pixel is not None and all(
            abs(pixel - other) >= min_distance_px for other in current.pick_pixels
        )

    def _observe_pose(self, frame: Frame) -> None:
        pose = frame.pose
        if pose is None or (height_m := get_height_above_ground_m(pose)) is None:
            return
        if pose.home:
            self._take_off_position = pose.home
        elif is_on_ground(frame) and pose.lat_deg is not None and pose.lon_deg is not None:
            self._take_off_position = (pose.lat_deg, pose.lon_deg)
        self._heights.append((frame.at_s, height_m if pose.height_m is None else pose.height_m, height_m))
        while len(self._heights) > 1 and self._heights[1][0] <= frame.at_s - _LEVEL_FLIGHT_S:
            self._heights.popleft()

    def _is_level(self, frame: Frame) -> bool:
        """Return whether the aircraft is at a search height, and holds its altitude or follows the ground."""
        height_m = get_height_above_ground_m(frame.pose)
        if height_m is None or height_m < _MIN_SEARCH_HEIGHT_M:
            return False
        (_, *earlier_m), (_, *latest_m) = self._heights[0], self._heights[-1]
        changes_m = (abs(latest - earlier) for earlier, latest in zip(earlier_m, latest_m, strict=True))
        return min(changes_m) <= _MAX_LEVEL_HEIGHT_CHANGE_M

    def _project_position(self, frame: Frame, position: LatLon | None) -> complex | None:
        """Return the pixel of `position` in `frame`, or None if it is not in view or too distant."""
        if position is None:
            return None
        view = build_camera_view(frame.pose, self._lens, frame.size)
        return project_position(view, frame.size, position) if isinstance(view, CameraView) else None


def project_position(view: CameraView, size: tuple[int, int], position: LatLon) -> complex | None:
    """Return the pixel of `position` in a frame of `size`, or None if it is not in `view` or too distant."""
    offset_m = compute_offset_m(view.nadir, position)
    x, y, depth = np.linalg.solve(view.pixel_to_ray, [offset_m.real, offset_m.imag, view.height_m])
    if depth <= 0 or abs(offset_m) > MAX_COVERAGE_RANGE_RATIO * view.height_m:
        return None
    pixel = complex(x / depth, y / depth)
    return pixel if 0 <= pixel.real < size[0] and 0 <= pixel.imag < size[1] else None
