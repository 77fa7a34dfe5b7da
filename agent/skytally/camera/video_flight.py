"""A source that reads one or more videos as one flight, with their telemetry.

Frame numbers continue from file to file. Capture times include the pauses between files where the files have
start times. Like `video`, this module is imported only when a video is opened.
"""

import logging
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count, groupby, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from skytally.camera.decoder import open_container
from skytally.camera.directory import FileSelection, get_camera_suffix
from skytally.camera.recordings import (
    RecordedSource,
    format_local_time,
    limit_pause_s,
    sanitize_text,
)
from skytally.camera.settings import NO_TELEMETRY, SCREEN_SUFFIX, RecordingSettings
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.camera.telemetry_files import (
    AlignedTelemetry,
    MissingOffsetError,
    align_subtitles,
    find_sidecar,
    open_telemetry_file,
    open_telemetry_option,
)
from skytally.camera.video import VideoFileSource
from skytally.common.errors import InputError
from skytally.schema.pose import Pose
from skytally.schema.records import FrameOrigin
from skytally.telemetry.srt import parse_subtitles, read_track_entries

logger = logging.getLogger(__name__)

_CLOCK_TOLERANCE_S = 1.5
"""Start times may be whole seconds. Files that are this close are one recording that the camera split."""


@dataclass
class _Clip:
    """One readable video of a flight."""

    path: Path
    video: VideoFileSource
    created_at: datetime | None = None
    """The container's creation time, whose time zone differs between cameras."""
    telemetry: AlignedTelemetry | None = None
    start_s: float = 0.0
    """The capture time of its first frame."""
    pause_s: float = 0.0
    number_offset: int = 0
    """The number of frames in the flight before it."""

    @property
    def length(self) -> int:
        return self.video.length or 0

    @property
    def camera_image_size(self) -> tuple[int, int] | None:
        """None for a recording of the controller's screen, which may be padded or show two cameras."""
        return None if get_camera_suffix(self.path) == SCREEN_SUFFIX else self.video.image_size

    def build_origin(self, frame: CapturedFrame) -> FrameOrigin:
        """Return the origin of `frame`, which is numbered and timed from the start of this video."""
        local_time = format_local_time(
            self.telemetry.started_at if self.telemetry else None, frame.captured_s
        )
        return FrameOrigin(
            sanitize_text(self.path.name), frame.number, round(frame.captured_s, 3), local_time
        )


class VideoFlightSource(RecordedSource):
    """A source that yields the frames of the videos in `selection`, in order of their start times if known.

    An unreadable video becomes one corrupt frame. Raises InputError if none is readable, or for telemetry
    that is invalid or ambiguous.
    """

    def __init__(self, name: Path, selection: FileSelection, settings: RecordingSettings) -> None:
        self.name = sanitize_text(name)
        self.is_card = name.is_dir()
        self._settings = settings
        self._clips: list[_Clip] = []
        self._is_closed = False
        self._errors: list[tuple[Path, str]] = []
        self._names_by_limitation: dict[str, list[str]] = defaultdict(list)
        for path in selection.paths:
            try:
                self._clips.append(_Clip(path, VideoFileSource(path)))
            except InputError as error:
                logger.debug("Cannot open a video of the flight", exc_info=True)
                self._errors.append((path, str(error)))
        if not self._clips:
            raise InputError(self._errors[0][1])
        if settings.telemetry_offset_s is not None and len(self._clips) > 1 and not settings.telemetry:
            raise InputError(f"--telemetry-offset-s applies to one video or to --telemetry, got {self.name}")
        self.length = self._frame_count = sum(clip.length for clip in self._clips) + len(self._errors)
        if settings.telemetry != NO_TELEMETRY or len(self._clips) > 1:
            for clip in self._clips:
                self._read_metadata(clip)
        start_times = self._sort_clips()
        self._schedule_clips(start_times)
        if settings.telemetry not in (None, NO_TELEMETRY):
            self._attach_flight_telemetry(start_times)
        self.has_poses = any(clip.telemetry for clip in self._clips)
        self.notes = [
            *selection.notes,
            *(f"{error}. It is not searched." for _, error in self._errors),
            *self._list_notes(),
        ]

    def __iter__(self) -> Iterator[CapturedFrame | CorruptFrame]:
        return self.read_frames(count(1))

    @property
    def times_s(self) -> NDArray[np.float64]:
        """Each frame's capture time, indexed by frame number - 1. Frames lost at a file's end share one."""
        return np.concatenate(
            [
                clip.start_s + np.pad(clip.video.times_s, (0, clip.length - len(clip.video.times_s)), "edge")
                for clip in self._clips
            ]
        )

    @property
    def key_frame_numbers(self) -> NDArray[np.int64]:
        """The ascending numbers at which decoding can start."""
        return np.concatenate([clip.video.key_frame_numbers + clip.number_offset for clip in self._clips])

    def get_pose(self, number: int) -> Pose | None:
        """Return the pose of frame `number` without decoding it. A .tlog retains only recent poses."""
        clip = next(clip for clip in reversed(self._clips) if clip.number_offset < number)
        times_s = clip.video.times_s
        return self._get_clip_pose(clip, float(times_s[min(number - clip.number_offset, len(times_s)) - 1]))

    def read_frames(self, numbers: Iterable[int]) -> Iterator[CapturedFrame | CorruptFrame]:
        """Yield the frames with the strictly ascending `numbers`, as `VideoFileSource.read_frames` does."""
        offsets = [clip.number_offset for clip in self._clips]
        offsets.append(self._frame_count - len(self._errors) if self._errors else sys.maxsize)
        previous_index = previous_number = 0
        for index, clip_numbers in groupby(numbers, lambda number: bisect_left(offsets, number) - 1):
            if index == len(self._clips):
                for number in takewhile(lambda number: number <= self._frame_count, clip_numbers):
                    path, error = self._errors[number - offsets[-1] - 1]
                    yield CorruptFrame(number, error, sanitize_text(path))
                return
            clip, number_offset = self._clips[index], offsets[index]
            pause_s = sum(passed.pause_s for passed in self._clips[previous_index + 1 : index + 1])
            for item in clip.video.read_frames(number - number_offset for number in clip_numbers):
                number = number_offset + item.number
                if isinstance(item, CorruptFrame):
                    yield replace(item, number=number)
                else:
                    yield replace(
                        item,
                        number=number,
                        captured_s=clip.start_s + item.captured_s,
                        skipped_count=number - previous_number - 1,
                        pose=self._get_clip_pose(clip, item.captured_s),
                        origin=clip.build_origin(item),
                        pause_s=pause_s,
                    )
                    previous_index, pause_s = index, 0.0
                previous_number = number
            if self._is_closed or offsets[index + 1] == sys.maxsize:
                return

    def _get_clip_pose(self, clip: _Clip, offset_s: float) -> Pose | None:
        if clip.telemetry:
            return clip.telemetry.get_pose(offset_s)
        return Pose(no_position="the video has no telemetry") if self.has_poses else None

    def close(self) -> None:
        self._is_closed = True
        for clip in self._clips:
            clip.video.close()

    def _read_metadata(self, clip: _Clip) -> None:
        """Set the creation time of `clip`, and its own telemetry unless an option overrides it."""
        settings, duration_s, subtitles = self._settings, clip.video.duration_s, None
        if settings.telemetry is None and (sidecar := find_sidecar(clip.path)):
            try:
                clip.telemetry = open_telemetry_file(sidecar, duration_s, clip.camera_image_size, settings)
                if clip.telemetry is None:
                    self._add_limitations(sidecar, ["it has no position in a known layout, and is not used"])
            except MissingOffsetError as error:
                logger.debug("Cannot align %s", sanitize_text(sidecar), exc_info=True)
                self._add_limitations(
                    sidecar, [f"not used, because {str(error).removeprefix(f'{sidecar}: ')}"]
                )
        with open_container(str(clip.path.absolute()), {}) as container:
            clip.created_at = _parse_creation_time(container.metadata.get("creation_time", ""))
            if settings.telemetry is None and clip.telemetry is None:
                entries, name = read_track_entries(container), clip.video.name
                subtitles = parse_subtitles(entries, name, clip.camera_image_size, settings.assumptions)
        if subtitles:
            clip.telemetry = align_subtitles(subtitles, duration_s, settings)
        if clip.telemetry:
            self._add_limitations(clip.path, clip.telemetry.limitations)

    def _sort_clips(self) -> list[datetime]:
        """Sort the clips by the first clock that times them all, and return its times; none without one."""
        clocks = (
            [clip.telemetry.started_at if clip.telemetry else None for clip in self._clips],
            [clip.created_at for clip in self._clips],
            [_parse_name_time(clip.path) for clip in self._clips],
        )
        known_times = ([time for time in times if time] for times in clocks)
        start_times = next((times for times in known_times if len(set(times)) == len(self._clips)), [])
        if start_times:
            order = sorted(range(len(start_times)), key=start_times.__getitem__)
            self._clips = [self._clips[index] for index in order]
        return sorted(start_times)

    def _schedule_clips(self, start_times: list[datetime]) -> None:
        """Set each clip's first frame number and capture time, and the pause before it."""
        for index, (previous, clip) in enumerate(zip(self._clips, self._clips[1:], strict=False)):
            pause_s = 0.0
            if start_times:
                pause_s = (start_times[index + 1] - start_times[index]).total_seconds()
                pause_s -= previous.video.duration_s
            if pause_s < -_CLOCK_TOLERANCE_S:
                self._add_limitations(
                    clip.path, [f"it overlaps {previous.path.name} in time, and follows it"]
                )
            clip.pause_s = round(limit_pause_s(pause_s), 3) if pause_s > _CLOCK_TOLERANCE_S else 0.0
            if clip.pause_s < pause_s - _CLOCK_TOLERANCE_S:
                self._add_limitations(
                    clip.path, [f"it starts {pause_s / 3600:.1f} h after the previous video"]
                )
            clip.number_offset = previous.number_offset + previous.length
            clip.start_s = previous.start_s + previous.video.duration_s + clip.pause_s

    def _attach_flight_telemetry(self, start_times: list[datetime]) -> None:
        """Give each clip its part of the file that `--telemetry` names."""
        first, last = self._clips[0], self._clips[-1]
        if len(self._clips) > 1 and not start_times:
            raise InputError(
                f"{self.name}: the videos have no start times, so one --telemetry file cannot be aligned "
                "with them; run each video with its own --telemetry-offset-s"
            )
        offsets_s = (
            [(time - start_times[0]).total_seconds() for time in start_times] if start_times else [0.0]
        )
        duration_s = offsets_s[-1] + last.video.duration_s
        telemetry = open_telemetry_option(duration_s, first.camera_image_size, self._settings)
        self._add_limitations(Path(self._settings.telemetry or ""), telemetry.limitations)
        for clip, offset_s in zip(self._clips, offsets_s, strict=True):
            clip.telemetry = telemetry.advance_start(offset_s)

    def _add_limitations(self, path: Path, limitations: list[str]) -> None:
        for limitation in limitations:
            self._names_by_limitation[limitation].append(path.name)

    def _list_notes(self) -> list[str]:
        """Return one note for each limitation, however many files share it."""
        for clip in self._clips:
            is_expected = self.has_poses or clip.path.name.upper().startswith("DJI_")
            if is_expected and not clip.telemetry and self._settings.telemetry is None:
                advice = "copy its .SRT file beside it or give --telemetry"
                self._add_limitations(clip.path, [f"none was found, so finds get no position; {advice}"])
        return [
            sanitize_text(
                f"Telemetry of {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {text}."
            )
            for text, names in self._names_by_limitation.items()
        ]


def _parse_creation_time(text: str) -> datetime | None:
    return _parse_time(text[:19], "%Y-%m-%dT%H:%M:%S")


def _parse_name_time(path: Path) -> datetime | None:
    """Return the start time in a name such as DJI_20230628182818_0001_T.MP4."""
    return _parse_time(path.stem.upper()[:19], "DJI_%Y%m%d%H%M%S_")


def _parse_time(text: str, pattern: str) -> datetime | None:
    try:
        return datetime.strptime(text, pattern)
    except ValueError:
        logger.debug("%r is not a time in the format %s", text, pattern)
        return None
