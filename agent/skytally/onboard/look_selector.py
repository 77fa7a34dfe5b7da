"""Reads only the frames of a recording that `--looks` needs.

Probes are decoded at key frames where possible, and offered to the scheduler. If two consecutive probes are
too far apart, or their view change is unknown, a second reader decodes every frame between them. Both
readers only move forward, so no frame is decoded more than twice.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from skytally.camera.source import CapturedFrame, CorruptFrame, SeekableSource
from skytally.onboard.reference_schedule import MAX_PICKS, MIN_AUTOMATIC_PICKS, project_position
from skytally.onboard.run_context import RunContext
from skytally.onboard.view_meter import Probe, ViewMeter
from skytally.tracking.look_scheduler import KEY_FRAME_STEP_FACTOR, LookScheduler
from skytally.tracking.registration import Registration, build_camera_motion

MAX_PROBE_INTERVAL_S = 1.1
"""Without measured camera angles, a swing of the gimbal that returns within this time can go unnoticed."""
MAX_MEASURED_PROBE_INTERVAL_S = 2.2
"""The limit with measured camera angles."""
SEQUENTIAL_PROBE_INTERVAL_S = 0.25
"""Applies between key frames, where every frame is decoded anyway."""
_MAX_PROBE_CHANGE = 0.45
"""Frames with less overlap rarely register."""
_PROBES_PER_STEP = 4


@dataclass(slots=True)
class _Candidate:
    capture: CapturedFrame
    ordinal: int
    """The number of candidates up to and including this one."""


class _FrameReader:
    """Reads frames of `source` by strictly ascending number. It opens a decoder at the first read."""

    def __init__(self, source: SeekableSource) -> None:
        self._requested_numbers: deque[int] = deque()
        self._frames = source.read_frames(iter(self._requested_numbers.popleft, None))

    def read_frame(self, number: int) -> CapturedFrame | CorruptFrame | None:
        """Return frame `number`, or None if the recording ends before it."""
        self._requested_numbers.append(number)
        return next(self._frames, None)


class LookSelector:
    """Iterates once over the frames of `source`, from `first_number`, that give `look_count` looks.

    The first and the last frame are always selected, and so is each frame next to an unreadable one.
    """

    def __init__(
        self, context: RunContext, source: SeekableSource, look_count: int, first_number: int = 1
    ) -> None:
        self._settings = context.settings
        self._meter = ViewMeter(context, source, look_count)
        self._scheduler: LookScheduler[_Candidate] = LookScheduler(look_count, follows_cut=first_number > 1)
        self._reference_factor = max(1.0, MIN_AUTOMATIC_PICKS / look_count)
        self._reader, self._gap_reader = _FrameReader(source), _FrameReader(source)
        self._times_s, self._key_numbers = source.times_s, source.key_frame_numbers
        self._has_only_key_frames = len(self._key_numbers) >= len(self._times_s)
        self._number = self._yielded_number = first_number - 1
        self._previous: Probe | None = None
        self._change_per_frame = math.inf
        self._candidate_count = 0
        self._registrations: deque[Registration | None] = deque()
        """One for each candidate after the last yielded one, relative to its predecessor."""
        self._pauses_s: deque[tuple[int, float]] = deque()
        """The pauses that no yielded frame has reported, with the number of the probe after each."""

    def __iter__(self) -> Iterator[CapturedFrame | CorruptFrame]:
        while item := self._reader.read_frame(self._select_next_number()):
            if isinstance(item, CorruptFrame):
                yield from self._read_gap(item.number)
                yield from self._add_item(item)
                continue
            self._pauses_s.append((item.number, item.pause_s))
            probe = self._meter.create_probe(item)
            is_key_frame = self._is_key_frame(item.number)
            change, registration = self._measure_change(probe)
            if item.number > self._number + 1 and not self._scheduler.can_reach(change, is_key_frame):
                yield from self._read_gap(item.number)
                change, registration = self._measure_change(probe)
            yield from self._add_probe(probe, change, registration, is_key_frame)
        yield from map(self._build_frame, self._scheduler.flush_candidates())

    def _select_next_number(self) -> int:
        """Return the number of the next probe: a key frame if one is near enough, at the current speed."""
        number, last_number = self._number, len(self._times_s)
        if self._previous is None or number >= last_number:
            return number + 1
        for frames in self._settings.reference_frames:
            if number in frames:
                return min(number + max(1, len(frames) // MAX_PICKS), last_number)
            if number < frames.start:
                last_number = min(last_number, frames.start)

        def find_last_number(interval_s: float, view_change: float) -> int:
            timed_number = int(self._times_s.searchsorted(self._times_s[number - 1] + interval_s, "right"))
            return min(timed_number, number + int(view_change / self._change_per_frame), last_number)

        step = min(self._scheduler.mean_step, _MAX_PROBE_CHANGE)
        sequential_number = find_last_number(SEQUENTIAL_PROBE_INTERVAL_S, step / _PROBES_PER_STEP)
        max_number = find_last_number(
            MAX_MEASURED_PROBE_INTERVAL_S if self._previous.has_measured_view else MAX_PROBE_INTERVAL_S,
            min(step * KEY_FRAME_STEP_FACTOR, _MAX_PROBE_CHANGE),
        )
        # Dense key frames leave a choice of sharp ones; sparse ones save all decoding up to the next.
        index = int(self._key_numbers.searchsorted(sequential_number, "right")) - 1
        for key_number in self._key_numbers[index : index + 2].tolist():
            if number < key_number <= max_number and (
                key_number <= sequential_number or self._can_reach_number(key_number)
            ):
                return int(key_number)
        return max(sequential_number, number + 1)

    def _can_reach_number(self, number: int) -> bool:
        change = (number - self._number) * self._change_per_frame
        return self._scheduler.can_reach(change, self._is_key_frame(number))

    def _is_key_frame(self, number: int) -> bool:
        """Return whether frame `number` is cheaper to decode than its neighbours."""
        return not self._has_only_key_frames and number in self._key_numbers

    def _measure_change(self, probe: Probe) -> tuple[float, Registration | None]:
        if self._previous is None:
            return math.inf, None
        change, registration = self._meter.measure_change(self._previous, probe)
        position, view = self._settings.reference_position, probe.view
        if position and view and project_position(view, probe.capture.size, position) is not None:
            change *= self._reference_factor
        return change, registration

    def _read_gap(self, end_number: int) -> Iterator[CapturedFrame | CorruptFrame]:
        """Offer every frame after the latest probe and before `end_number` to the scheduler."""
        for number in range(self._number + 1, end_number):
            if item := self._gap_reader.read_frame(number):
                yield from self._add_item(item)

    def _add_item(self, item: CapturedFrame | CorruptFrame) -> Iterator[CapturedFrame | CorruptFrame]:
        if isinstance(item, CapturedFrame):
            probe = self._meter.create_probe(item)
            yield from self._add_probe(probe, *self._measure_change(probe), is_key_frame=False)
            return
        yield from map(self._build_frame, self._scheduler.flush_candidates())
        self._previous, self._number, self._yielded_number = None, item.number, item.number
        yield item

    def _add_probe(
        self, probe: Probe, change: float, registration: Registration | None, is_key_frame: bool
    ) -> Iterator[CapturedFrame]:
        number = probe.capture.number
        self._change_per_frame = max(change / (number - self._number), 1e-6)
        self._previous, self._number = probe, number
        self._registrations.append(registration)
        self._candidate_count += 1
        selected = self._scheduler.add_candidate(
            _Candidate(probe.capture, self._candidate_count),
            change,
            probe.sharpness,
            is_key_frame=is_key_frame,
            is_required=any(number in frames for frames in self._settings.reference_frames),
        )
        while selected:  # releases each frame's memory as soon as the consumer does
            yield self._build_frame(selected.pop(0))

    def _build_frame(self, candidate: _Candidate) -> CapturedFrame:
        """Return the frame of `candidate`, with the skipped frames, pause and motion since the last one."""
        capture, pause_s = candidate.capture, 0.0
        while self._pauses_s and self._pauses_s[0][0] <= capture.number:
            pause_s += self._pauses_s.popleft()[1]
        step_count = len(self._registrations) - (self._candidate_count - candidate.ordinal)
        steps = [self._registrations.popleft() for _ in range(step_count)]
        skipped_count, self._yielded_number = capture.number - self._yielded_number - 1, capture.number
        motion = build_camera_motion(steps, capture.size)
        return replace(capture, skipped_count=skipped_count, pause_s=pause_s, motion=motion)
