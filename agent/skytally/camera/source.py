"""The protocol of a frame source, and the items that it yields."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from skytally.common.pixels import Image as Image
from skytally.common.pixels import Pixels, convert_to_array
from skytally.schema.pose import CameraModel, Pose
from skytally.schema.records import FrameOrigin, LabelBox
from skytally.tracking.camera_motion import CameraMotion


@dataclass(frozen=True, slots=True)
class CapturedFrame:
    """A decoded frame."""

    pixels: Pixels
    """Slice or resize these in code that runs on every frame: `image` converts a whole video frame."""
    number: int
    """The 1-based position in the source. Corrupt and skipped frames also consume numbers."""
    captured_s: float
    """`time.monotonic` at capture for a live source; the offset from the start for a recording."""
    name: str = ""
    """The file's path, if the source is a list of images."""
    skipped_count: int = 0
    """The number of frames that the source skipped since the previous one that it yielded."""
    pose: Pose | None = None
    """Set by a source that knows its own pose: the simulator, or a recording with telemetry."""
    truth: list[LabelBox] | None = None
    """The ground-truth boxes, set by the simulator."""
    origin: FrameOrigin | None = None
    """Set by a recording."""
    pause_s: float = 0.0
    """The part of the time since the previous frame in which the camera was not recording."""
    windows: Sequence[tuple[int, int, int, int]] | None = None
    """The subset of `Detector.list_windows` to run. None runs all of them."""
    region: tuple[int, int, int, int] | None = None
    """Set with `windows`: the rectangle that their tiles cover."""
    motion: CameraMotion | None = None
    """The motion since the previous frame, if it was measured in order to skip frames."""

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def image(self) -> Image:
        """The full-resolution array. A video frame is converted on each access."""
        return convert_to_array(self.pixels)


@dataclass(frozen=True, slots=True)
class CorruptFrame:
    """A frame that could not be decoded. It does not end the flight."""

    number: int
    reason: str
    """Starts with "{path}: ". Readers of flight logs parse the file name from this stored prefix."""
    name: str = ""
    """The file's path, if the source is a list of images."""


@dataclass(frozen=True, slots=True)
class NoSignal:
    """An outage of a live source, which yields this several times per second until it has a new frame."""

    reason: str
    since_s: float
    """`time.monotonic` at the last valid frame."""


class FrameSource(Protocol):
    """An iterable of frames: a live camera, a recording or the simulator."""

    name: str
    """Safe to log and publish: it contains no password."""
    live: bool
    """A live source yields its latest frame and never blocks for long. A recording yields every frame."""
    simulated: bool
    length: int | None
    """The frame count that a recording declares; None if unknown."""
    lens: CameraModel | None

    def __iter__(self) -> Iterator[CapturedFrame | CorruptFrame | NoSignal]: ...

    def close(self) -> None: ...


class SeekableSource(FrameSource, Protocol):
    """A recording or an unpaced simulation: a source that can read any of its frames."""

    @property
    def times_s(self) -> NDArray[np.float64]:
        """Each frame's capture time, indexed by frame number - 1."""

    @property
    def key_frame_numbers(self) -> NDArray[np.int64]:
        """The ascending numbers at which decoding can start."""

    def get_pose(self, number: int) -> Pose | None:
        """Return the pose of frame `number` without decoding it."""

    def read_frames(self, numbers: Iterable[int]) -> Iterator[CapturedFrame | CorruptFrame]:
        """Yield the frames with the strictly ascending `numbers`, reading each number only when it is due."""
