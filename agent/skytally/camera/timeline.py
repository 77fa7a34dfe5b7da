"""Assign frame numbers to a video's packets from their timestamps, so that a lost frame keeps its number.

A gap in an otherwise constant frame rate is lost frames. An irregular or changing rate is not.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_GAP_FRAMES = 100_000
"""About an hour. A longer gap is a clock jump or a corrupt header, not lost frames."""

_NEIGHBOR_COUNT = 12
"""The number of intervals on each side of a gap that define the frame rate there."""
_INTERVAL_TOLERANCE = 0.25
_MAX_GAP_FRACTION = 0.2
"""If more of the intervals are long, the frame rate is variable."""
_MAX_REORDERED_FRAMES = 8


@dataclass(frozen=True)
class Timeline:
    """The frames of a video, including lost ones."""

    packet_numbers: NDArray[np.int64]
    """The 1-based frame number of each packet, in file order; 0 if the packet is never displayed."""
    times_s: NDArray[np.float64]
    """Each frame's offset from the first frame, indexed by frame number - 1."""


def build_timeline(
    pts_s: NDArray[np.float64],
    segments: NDArray[np.int64],
    default_interval_s: float,
    *,
    may_have_gaps: bool,
    is_truncated: bool,
) -> Timeline:
    """Number the packets with the presentation times `pts_s`, which are NaN for undisplayed packets.

    `segments` increments wherever the clock restarts, as in concatenated recordings. `may_have_gaps` is
    False if the container lists every frame. `is_truncated` is True if it declares frames after the last.
    """
    order = np.lexsort((pts_s, segments))
    order = order[~np.isnan(pts_s[order])]
    intervals_s = np.diff(pts_s[order])
    intervals_s[np.diff(segments[order]) != 0] = default_interval_s
    lost_counts = _count_lost_frames(intervals_s) if may_have_gaps else np.zeros(len(intervals_s), np.int64)
    if not is_truncated and (np.diff(order) < 0).any():
        # A cut without re-encoding omits B-frames that are stored after it but displayed before the end.
        tail_counts = lost_counts[-3:]
        tail_counts[tail_counts <= _MAX_REORDERED_FRAMES] = 0
    numbers = np.cumsum(np.append(1, 1 + lost_counts))
    packet_numbers = np.zeros(len(pts_s), np.int64)
    packet_numbers[order] = numbers
    times_s = np.interp(np.arange(1, numbers[-1] + 1), numbers, np.cumsum(np.append(0.0, intervals_s)))
    return Timeline(packet_numbers, times_s)


def _count_lost_frames(intervals_s: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return the number of frames that are missing in each of the consecutive `intervals_s`."""
    lost_counts = np.zeros(len(intervals_s), np.int64)
    if len(intervals_s) < 3:
        return lost_counts
    windows_s = np.lib.stride_tricks.sliding_window_view(
        np.pad(intervals_s, _NEIGHBOR_COUNT, mode="symmetric"), 2 * _NEIGHBOR_COUNT + 1
    )
    long_count = 0
    for index in np.flatnonzero(intervals_s > 1.5 * windows_s.min(axis=1)):
        window_s = np.sort(windows_s[index])
        median_s = window_s[_NEIGHBOR_COUNT]
        tolerance_s = _INTERVAL_TOLERANCE * median_s
        if intervals_s[index] <= 1.5 * median_s:
            continue
        long_count += 1
        if window_s[0] > median_s - tolerance_s:  # otherwise it is jitter: short intervals offset long ones
            # The mean over the file, because Matroska rounds each timestamp to 1 ms.
            frame_interval_s = intervals_s[np.abs(intervals_s - median_s) < tolerance_s].mean()
            lost_counts[index] = round(intervals_s[index] / frame_interval_s) - 1
    lost_counts[(lost_counts > MAX_GAP_FRAMES) | (long_count > _MAX_GAP_FRACTION * len(intervals_s))] = 0
    return lost_counts
