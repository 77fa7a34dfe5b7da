"""Selects the fewest frames that show each ground point `look_count` times.

Frames lie on an axis of cumulative view change, on which a ground point is in view for an interval of length
1. It is therefore seen N times if no N consecutive steps between selected frames sum to more than 1.
"""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

FrameT = TypeVar("FrameT")

USABLE_VIEW_FRACTION = 0.95
"""The margin for an object that is cut by the image's edge, and for the error of a view change."""
KEY_FRAME_STEP_FACTOR = 1.25
"""A step may be this much longer than the mean to reach a key frame. Later steps compensate."""
BLUR_RATIO = 0.75
"""A frame is blurred if its sharpness is below this fraction of that of an earlier candidate."""
_CUT_CHANGE = 2.0
"""Stands in for an infinite view change."""
_MIN_STEP_FACTOR = 0.4
"""A sharp frame replaces a blurred one only if its step is at least this fraction of the mean."""


class _Candidate(NamedTuple):
    position: float
    sharpness: float


class LookScheduler(Generic[FrameT]):
    """Selects among candidate frames in capture order, and retains at most two undecided ones.

    After a cut, the first `look_count` candidates are all selected, because no earlier look counts.
    """

    def __init__(self, look_count: int, *, follows_cut: bool = False) -> None:
        self.mean_step = USABLE_VIEW_FRACTION / look_count
        self._look_count = look_count
        self._position = 0.0
        self._selected_positions: deque[float] = deque([-_CUT_CHANGE] * follows_cut, maxlen=look_count)
        self._pending: list[tuple[_Candidate, FrameT]] = []
        """The latest candidate, preceded by a sharper one if it is blurred."""

    def can_reach(self, view_change: float, is_key_frame: bool) -> bool:
        """Return whether a candidate `view_change` after the latest needs no other frame before it."""
        positions = [*self._selected_positions, *(candidate.position for candidate, _ in self._pending)]
        return self._position + view_change <= self._compute_limit(positions, 0.0, is_key_frame)

    def add_candidate(
        self, frame: FrameT, view_change: float, sharpness: float, *, is_key_frame: bool, is_required: bool
    ) -> list[FrameT]:
        """Add `frame`, which is `view_change` after the latest candidate, and return those now selected."""
        self._position += min(view_change, _CUT_CHANGE)
        selected = []
        while self._pending and self._is_past_limit(view_change, is_key_frame):
            selected.append(self._select_first_pending())
        is_required = is_required or self._is_past_limit(view_change, is_key_frame)
        self._pending = [
            (candidate, pending_frame)
            for candidate, pending_frame in self._pending
            if sharpness < BLUR_RATIO * candidate.sharpness
            and candidate.position - self._selected_positions[-1] >= _MIN_STEP_FACTOR * self.mean_step
        ][:1]
        self._pending.append((_Candidate(self._position, sharpness), frame))
        return selected + self.flush_candidates() if is_required else selected

    def flush_candidates(self) -> list[FrameT]:
        """Select every undecided candidate, as at the end of a recording."""
        return [self._select_first_pending() for _ in range(len(self._pending))]

    def _select_first_pending(self) -> FrameT:
        candidate, frame = self._pending.pop(0)
        self._selected_positions.append(candidate.position)
        return frame

    def _is_past_limit(self, view_change: float, is_key_frame: bool) -> bool:
        positions = list(self._selected_positions)
        return not positions or self._position > self._compute_limit(positions, view_change, is_key_frame)

    def _compute_limit(self, positions: list[float], spacing: float, is_key_frame: bool) -> float:
        """Return the furthest position of the next look that leaves room for later ones `spacing` apart."""
        limit = positions[-1] + self.mean_step * (KEY_FRAME_STEP_FACTOR if is_key_frame else 1.0)
        spacing = min(spacing, self.mean_step)
        for remaining_count, position in zip(range(self._look_count)[::-1], positions[::-1], strict=False):
            limit = min(limit, position + USABLE_VIEW_FRACTION - remaining_count * spacing)
        return limit
