"""Sources that read image files. They yield every frame in order, marking unreadable ones."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count, takewhile
from pathlib import Path

from skytally.camera.images import read_image
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.common.errors import InputError
from skytally.schema.pose import CameraModel

logger = logging.getLogger(__name__)

NOMINAL_FRAMES_PER_S = 1.0
"""The frame rate of image files that have no capture times."""
MAX_PAUSE_S = 3600.0
"""A longer pause between two files is another day's flight or a reset clock, and is shortened to this."""


class RecordedSource:
    """The attributes that all recordings share."""

    name: str
    length: int | None
    live = False
    simulated = False
    lens: CameraModel | None = None
    notes: Sequence[str] = ()
    """Warnings for the user about files and metadata that are not used."""
    has_poses = False
    """Whether telemetry was found for any frame."""
    is_card = False
    """Whether the source is a directory of videos."""


class ImageListSource(RecordedSource):
    """A source that yields the image files at `paths`, in that order."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self.name = sanitize_text(self.paths[0].parent) if self.paths else ""
        self.length = len(self.paths)

    def __iter__(self) -> Iterator[CapturedFrame | CorruptFrame]:
        return self.read_frames(count(1))

    def read_frames(self, numbers: Iterable[int]) -> Iterator[CapturedFrame | CorruptFrame]:
        """Yield the images with the ascending `numbers`, up to the last."""
        for number in takewhile(lambda number: number <= len(self.paths), numbers):
            path = self.paths[number - 1]
            try:
                image = read_image(path)
            except InputError as error:
                reason = sanitize_text(str(error))
                logger.debug("Cannot read frame %d", number, exc_info=True)
                yield CorruptFrame(number, reason, sanitize_text(path))
            else:
                yield CapturedFrame(image, number, (number - 1) / NOMINAL_FRAMES_PER_S, sanitize_text(path))

    def close(self) -> None:
        """Do nothing: no file stays open between frames."""


def limit_pause_s(pause_s: float) -> float:
    """Return the capture time that a pause of `pause_s` between two files takes."""
    return min(pause_s, MAX_PAUSE_S)


def format_local_time(time: datetime | None, elapsed_s: float = 0.0) -> str:
    """Return `time` plus `elapsed_s` for `FrameOrigin.local_time`, or "" if `time` is None."""
    return (time + timedelta(seconds=elapsed_s)).isoformat(timespec="milliseconds") if time else ""


def sanitize_text(text: Path | str) -> str:
    """Replace the bytes of a file system name that are not valid UTF-8, so that `text` can be logged."""
    return os.fsencode(text).decode(errors="replace")
