"""A source that reads stills as one flight, with their capture times and geotags."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from skytally.camera.directory import FileSelection
from skytally.camera.recordings import (
    MAX_PAUSE_S,
    NOMINAL_FRAMES_PER_S,
    ImageListSource,
    format_local_time,
    limit_pause_s,
    sanitize_text,
)
from skytally.camera.settings import NO_TELEMETRY, RecordingSettings
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.camera.telemetry_files import AlignedTelemetry, open_telemetry_option
from skytally.common.errors import InputError
from skytally.schema.pose import Pose
from skytally.schema.records import FrameOrigin
from skytally.telemetry.geotags import Geotag, read_geotag
from skytally.telemetry.recorded_track import RecordedTrack, build_sample_table

MAX_STILL_INTERVAL_S = 30.0
"""A longer interval between two stills is a pause in the search."""
_MIN_INTERVAL_S = 0.001
"""Separates stills whose capture times are the same whole second."""


class StillFlightSource(ImageListSource):
    """A source that yields the images in `selection`, sorted by time if all have one and a position.

    Raises InputError if `settings.telemetry` is invalid, or cannot be aligned with them.
    """

    def __init__(self, selection: FileSelection, settings: RecordingSettings) -> None:
        stills = [(path, read_geotag(path)) for path in selection.paths]
        positioned_count = sum(not math.isnan(tag.sample.lat_deg) for _, tag in stills)
        has_times = all(tag.taken_at for _, tag in stills)
        has_log = settings.telemetry not in (None, NO_TELEMETRY)
        if has_times and (has_log or positioned_count == len(stills)):
            stills.sort(key=lambda still: format_local_time(still[1].taken_at))
        super().__init__([path for path, _ in stills])
        self._geotags = [tag for _, tag in stills]
        self._intervals_s = [0.0, *_compute_intervals_s(self._geotags)]
        self._times_s = list(accumulate(self._intervals_s))
        self._telemetry: AlignedTelemetry | None = None
        self._telemetry_times_s = self._times_s
        if has_log:
            if not (has_times and str(settings.telemetry).lower().endswith(".tlog")):
                raise InputError(
                    f"--telemetry {settings.telemetry}: stills need a .tlog and EXIF capture times"
                )
            times = [tag.taken_at for tag in self._geotags if tag.taken_at]
            self._telemetry_times_s = [(time - times[0]).total_seconds() for time in times]
            self._telemetry = open_telemetry_option(self._telemetry_times_s[-1], None, settings)
        elif settings.telemetry is None and positioned_count:
            self._telemetry = self._build_geotag_telemetry(settings, len(stills) - positioned_count)
        self.has_poses = self._telemetry is not None
        limitations = self._telemetry.limitations if self._telemetry else []
        if self._telemetry and MAX_PAUSE_S in self._intervals_s:
            limitations.append("some stills are over an hour apart, but all are read as one flight")
        self.notes = [*selection.notes, *(f"Metadata of {self.name}: {text}." for text in limitations)]

    @property
    def times_s(self) -> NDArray[np.float64]:
        """Each still's capture time, indexed by frame number - 1."""
        return np.array(self._times_s)

    @property
    def key_frame_numbers(self) -> NDArray[np.int64]:
        """All frame numbers: no still depends on another."""
        return np.arange(1, len(self.paths) + 1)

    def get_pose(self, number: int) -> Pose | None:
        """Return the pose of still `number` without decoding it."""
        return self._telemetry.get_pose(self._telemetry_times_s[number - 1]) if self._telemetry else None

    def read_frames(self, numbers: Iterable[int]) -> Iterator[CapturedFrame | CorruptFrame]:
        """Yield the stills with the ascending `numbers`, up to the last."""
        previous_number = 0
        for item in super().read_frames(numbers):
            if isinstance(item, CorruptFrame):
                yield item
                continue
            index = item.number - 1
            pause_s = sum(
                interval_s - 1 / NOMINAL_FRAMES_PER_S
                for interval_s in self._intervals_s[previous_number : item.number]
                if interval_s > MAX_STILL_INTERVAL_S
            )
            local_time = format_local_time(self._geotags[index].taken_at)
            yield replace(
                item,
                captured_s=self._times_s[index],
                pose=self.get_pose(item.number),
                origin=FrameOrigin(sanitize_text(self.paths[index].name), local_time=local_time),
                pause_s=round(float(pause_s), 3),
            )
            previous_number = item.number

    def _build_geotag_telemetry(self, settings: RecordingSettings, untagged_count: int) -> AlignedTelemetry:
        table = build_sample_table(tag.sample for tag in self._geotags)
        table.time_s = self._times_s
        track = RecordedTrack(table, settings.assumptions, is_synchronized=True)
        limitations = track.list_limitations()
        if untagged_count:
            limitations.append(f"{untagged_count:,} of the {len(table):,} stills have no GPS position")
        return AlignedTelemetry(track, 0.0, limitations=limitations)


def _compute_intervals_s(geotags: Sequence[Geotag]) -> Iterator[float]:
    """Yield the time between each two consecutive stills; the nominal one if unknown or running backwards."""
    has_clock = len({tag.taken_at for tag in geotags}) > 1
    for first, second in pairwise(tag.taken_at for tag in geotags):
        if has_clock and first and second and first <= second:
            yield max(limit_pause_s((second - first).total_seconds()), _MIN_INTERVAL_S)
        else:
            yield 1 / NOMINAL_FRAMES_PER_S
