"""Accumulates a flight's count vectors and spot checks in bounded memory.

- Labelled checks are processed in blocks. The block boundaries depend only on which checks are labelled, not
  on the order in which labels arrive.
- A block that no label can still change is compacted: only its sums are kept.
- The recent window advances in slices and spans 95% to 100% of its nominal length.
- No result depends on when, or whether, statistics are requested.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from skytally.estimation.score_model import FRAME_COLUMN, PICK_COLUMN, ScoreModel
from skytally.estimation.spot_check import SpotCheck
from skytally.estimation.sufficient_statistics import compute_statistics
from skytally.metrics.boxes import FloatArray, IntArray
from skytally.schema.records import Candidate

BLOCK_SIZE = 56
"""Labelled checks per block. The last block takes the remainder, so it has up to twice as many."""
_SLICES_PER_WINDOW = 20
_MAX_LAG_FRACTION = 0.02
"""Between picks, estimates are recomputed at each slice and when the frame count grows by this fraction."""
_get_pick_number = attrgetter("pick_number")


class WindowStatistics(NamedTuple):
    """The number of labelled frames in a window, and its rows from `compute_statistics`."""

    labelled_frames: int
    sums: FloatArray


class CountAccumulator:
    """Maintains the sufficient statistics of the flight and of its last `window_s` seconds."""

    def __init__(self, score_model: ScoreModel, window_s: float) -> None:
        self._score_model = score_model
        self._slice_s = window_s / _SLICES_PER_WINDOW
        self._slices: deque[tuple[float, list[int]]] = deque()
        self._labelled: list[SpotCheck] = []
        self._origin = np.array(score_model.create_count_vector())
        self._compacted_check_count = 0
        self._block_sums = [compute_statistics(score_model, self._origin, [], self._origin)]
        """Cumulative sums: of the compacted blocks, then including each further block computed so far."""
        self.cumulative_counts = score_model.create_count_vector()
        self.window_start_counts = score_model.create_count_vector()
        """`cumulative_counts` at the start of the recent window."""
        self._previous_counts = score_model.create_count_vector()
        self._snapshot_counts = score_model.create_count_vector()
        self.version = 0
        """Incremented whenever the statistics may have changed."""

    def add_frame(self, at_s: float, candidates: Sequence[Candidate]) -> None:
        """Add the `candidates` of a frame captured at `at_s`."""
        slice_index = at_s // self._slice_s
        if not self._slices or slice_index > self._slices[-1][0]:
            self._slices.append((slice_index, self.cumulative_counts.copy()))
            self.advance_window(at_s)
        self._previous_counts = self.cumulative_counts.copy()
        self._score_model.add_frame(candidates, self.cumulative_counts)
        if self.cumulative_counts[FRAME_COLUMN] > self._snapshot_counts[FRAME_COLUMN] * (
            1 + _MAX_LAG_FRACTION
        ):
            self.take_snapshot()

    def advance_window(self, now_s: float) -> None:
        """Advance the recent window to `now_s`, whether or not frames arrive."""
        slices = self._slices
        while slices and slices[0][0] + _SLICES_PER_WINDOW <= now_s // self._slice_s:
            slices.popleft()
            self.window_start_counts = slices[0][1] if slices else self.cumulative_counts.copy()
            self.take_snapshot()

    def reset_window(self) -> None:
        self._slices.clear()
        self.window_start_counts = self.cumulative_counts.copy()
        self.take_snapshot()

    def take_snapshot(self) -> None:
        """Include every frame added so far in subsequent statistics."""
        self._snapshot_counts = self.cumulative_counts.copy()
        self.version += 1

    def add_pick(self, inclusion_probability: float) -> SpotCheck:
        """Record that the last frame was sampled with `inclusion_probability`, and return its spot check."""
        self.cumulative_counts[PICK_COLUMN] += 1
        self.take_snapshot()
        cumulative_counts = np.array(self.cumulative_counts)
        return SpotCheck(cumulative_counts, cumulative_counts - self._previous_counts, inclusion_probability)

    def set_outcome(self, check: SpotCheck, outcome: FloatArray | None) -> None:
        """Set or replace the `outcome` of `check`. None withdraws its label."""
        index = bisect_left(self._labelled, check.pick_number, key=_get_pick_number)
        self._labelled[index : index + (check.outcome is not None)] = [] if outcome is None else [check]
        check.outcome = outcome
        del self._block_sums[index // BLOCK_SIZE + 1 :]
        self.version += 1

    def compact_blocks(self, first_pending: int) -> None:
        """Compact the blocks that end before both the recent window and pick number `first_pending`."""
        while self._count_closed_blocks() and self._get_last_check(0).pick_number < min(
            first_pending, self.window_start_counts[PICK_COLUMN] + 1
        ):
            self._sum_blocks(1)
            self._origin = self._get_last_check(0).cumulative_counts
            self._compacted_check_count += BLOCK_SIZE
            del self._block_sums[0], self._labelled[:BLOCK_SIZE]

    @property
    def window_count(self) -> float:
        """The flight's length in windows."""
        return self._snapshot_counts[FRAME_COLUMN] / max(
            1, self._snapshot_counts[FRAME_COLUMN] - self.window_start_counts[FRAME_COLUMN]
        )

    def compute_cumulative(self) -> WindowStatistics:
        """Compute the statistics of the whole flight."""
        closed_count = self._count_closed_blocks()
        tail = self._compute_tail(self._get_block_start(closed_count), closed_count * BLOCK_SIZE)
        return WindowStatistics(
            self._compacted_check_count + len(self._labelled), self._sum_blocks(closed_count) + tail
        )

    def compute_recent(self) -> WindowStatistics:
        """Compute the statistics of the recent window."""
        window_start, closed_count = np.array(self.window_start_counts), self._count_closed_blocks()
        first_index = bisect_right(self._labelled, window_start[PICK_COLUMN], key=_get_pick_number)
        if len(self._labelled) - first_index < 2 * BLOCK_SIZE:
            return WindowStatistics(
                len(self._labelled) - first_index, self._compute_tail(window_start, first_index)
            )
        next_block = first_index // BLOCK_SIZE + 1
        head = self._labelled[first_index : next_block * BLOCK_SIZE]
        sums = compute_statistics(self._score_model, window_start, head, head[-1].cumulative_counts)
        sums += self._sum_blocks(closed_count) - self._sum_blocks(next_block)
        sums += self._compute_tail(self._get_block_start(closed_count), closed_count * BLOCK_SIZE)
        return WindowStatistics(len(self._labelled) - first_index, sums)

    def _compute_tail(self, start: IntArray, first_index: int) -> FloatArray:
        return compute_statistics(
            self._score_model, start, self._labelled[first_index:], np.array(self._snapshot_counts)
        )

    def _count_closed_blocks(self) -> int:
        return max(0, len(self._labelled) // BLOCK_SIZE - 1)

    def _get_last_check(self, block_index: int) -> SpotCheck:
        return self._labelled[(block_index + 1) * BLOCK_SIZE - 1]

    def _get_block_start(self, block_index: int) -> IntArray:
        return self._get_last_check(block_index - 1).cumulative_counts if block_index else self._origin

    def _sum_blocks(self, block_count: int) -> FloatArray:
        """Return the summed statistics of the compacted blocks and the next `block_count` blocks."""
        for block_index in range(len(self._block_sums) - 1, block_count):
            checks = self._labelled[block_index * BLOCK_SIZE : (block_index + 1) * BLOCK_SIZE]
            sums = compute_statistics(
                self._score_model, self._get_block_start(block_index), checks, checks[-1].cumulative_counts
            )
            self._block_sums.append(self._block_sums[-1] + sums)
        return self._block_sums[block_count]
