"""Joins a label file to the frames of a flight log.

An unreadable frame leaves only an event in the log, unless the flight ran with a label file. Its labelled
objects were not detected, so it is reconstructed here as a frame with no candidates.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from skytally.common.errors import InputError
from skytally.datasets.builder import IMAGE_SUFFIX_PATTERN
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.lookup import FALLBACK_IMAGE_SIZE, FrameLabelIndex
from skytally.datasets.orientation import OrientationCheck
from skytally.datasets.settings import UnlistedImages
from skytally.metrics.boxes import Detections
from skytally.schema.records import AnyRecord, Event, Frame, Label, SpotCheckRequest

MAX_NAMED_FRAMES = 5_000_000
_IMAGE_PATH_PREFIX = re.compile(rf".*?(?:{IMAGE_SUFFIX_PATTERN})(?=: )", re.IGNORECASE | re.DOTALL)


class LoggedFrames:
    """The frames, labels and spot checks that a flight log records."""

    def __init__(self, records: Iterable[AnyRecord]) -> None:
        self.image_names: dict[int, str] = {}
        """Image names by frame number, if the source was a directory."""
        self.length = 0
        self.frame_numbers: list[int] = []
        """The numbers of the frames that were decoded."""
        self.labelled_frames: set[int] = set()
        """The frames that have a label in the log."""
        self.unreadable_frames: dict[int, Frame] = {}
        """Unreadable frames by frame number. Each has the `seq` of its `corrupt_frame` event."""
        self.spot_check_images: dict[int, str | None] = {}
        """The stored image of each spot check, by frame."""
        last_frame = Frame(frame=0, at_s=0.0, size=FALLBACK_IMAGE_SIZE, candidates=[])
        for record in records:
            if isinstance(record, Frame):
                last_frame = record
                self.unreadable_frames.pop(last_frame.frame, None)
                self._register_frame(last_frame)
                self.frame_numbers.append(last_frame.frame)
            elif isinstance(record, Label):
                self.labelled_frames.add(record.frame)
            elif isinstance(record, SpotCheckRequest):
                self.spot_check_images[record.frame] = record.picture
            elif isinstance(record, Event) and record.kind == "corrupt_frame":
                self.unreadable_frames[self.length + 1] = frame = _build_unreadable_frame(
                    record, self.length + 1, last_frame
                )
                self._register_frame(frame)
        if not last_frame.name:
            self.image_names.clear()

    def _register_frame(self, frame: Frame) -> None:
        self.length = frame.frame
        if frame.name:
            self.image_names[frame.frame] = frame.name

    def list_image_paths(self) -> list[Path] | None:
        """Return the image paths in frame order, or None for a video. A lost record gets a placeholder."""
        if not self.image_names:
            return None
        if self.length > MAX_NAMED_FRAMES:
            raise InputError(
                f"the flight has {self.length:,} images; the limit for labelling is {MAX_NAMED_FRAMES:,}"
            )
        return [
            Path("/", self.image_names.get(frame_number, "(not logged)"))
            for frame_number in range(1, self.length + 1)
        ]


def _build_unreadable_frame(event: Event, frame_number: int, last_frame: Frame) -> Frame:
    """Build the frame of a `corrupt_frame` event. For an image, its text starts with `"{path}: "`.

    A recording's frame numbers are consecutive, so `frame_number` follows that of the previous frame.
    """
    match = _IMAGE_PATH_PREFIX.match(event.text)
    frame = Frame(
        frame=frame_number,
        at_s=last_frame.at_s,
        size=last_frame.size,
        candidates=[],
        name=match[0] if match else "",
    )
    return replace(frame, seq=event.seq, t_s=event.t_s, utc_s=event.utc_s)


class LoggedLabelIndex(FrameLabelIndex):
    """A `FrameLabelIndex` over the frames of a flight log, including the unreadable ones."""

    def __init__(
        self, dataset: Dataset, logged_frames: LoggedFrames, unlisted_images: UnlistedImages | None = None
    ) -> None:
        super().__init__(
            dataset,
            logged_frames.list_image_paths(),
            logged_frames.length,
            unlisted_images,
            logged_frames.frame_numbers,
        )
        self.unreadable_frames: dict[int, tuple[Frame, LabelledImage]] = {}
        """The unreadable frames that contain objects, with their labels, by `seq`."""
        for frame in logged_frames.unreadable_frames.values():
            if labels := self.get_unreadable_frame_labels(frame.frame, frame.size):
                image, size = labels
                self.unreadable_frames[frame.seq] = replace(frame, size=size), image
        if self.unreadable_frames:
            self.notes.append(
                f"Unreadable frames, whose labelled objects count as missed: {len(self.unreadable_frames):,}."
            )

    def validate_orientation(self, records: Iterable[AnyRecord]) -> None:
        """Raise InputError if the labels ignore the EXIF orientation of logged images that still exist."""
        check = OrientationCheck(self.dataset.path)
        for frame in records:
            if not isinstance(frame, Frame):
                continue
            if not frame.name:  # a video or a camera
                return
            if image := self.get_frame_labels(frame.name, frame.frame, frame.size):
                check.add_image(
                    frame.name, frame.size, image.boxes, Detections.from_candidates(frame.candidates)
                )
        check.validate_images()
