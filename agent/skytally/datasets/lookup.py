"""Matches labels to image files, and images or video frames to their labels.

- A missing labelled image is an error: excluding it would hide its false negatives.
- A frame that the labels do not cover is unchecked, unless the user declares it empty.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from skytally.camera.images import list_images
from skytally.camera.recordings import ImageListSource
from skytally.camera.source import FrameSource
from skytally.common.errors import InputError
from skytally.datasets.builder import remove_image_suffix, remove_unlisted_note
from skytally.datasets.class_scope import get_object_classes
from skytally.datasets.dataset import Dataset, ImageSize, LabelledImage
from skytally.datasets.discovery import find_entry, find_images
from skytally.datasets.name_matching import match_image_names
from skytally.datasets.parsing import error_context
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.metrics.requirement import describe_omitted_frames

FALLBACK_IMAGE_SIZE = (1920, 1080)
"""The size of an unreadable frame if neither its label nor an earlier frame has one."""


class ImagesNotFoundError(InputError):
    """None of the labelled images was found."""


def get_image_directory(dataset: Dataset) -> Path:
    """Return the dataset's image directory, else `images` next to the labels, else the label directory."""
    label_directory = dataset.path if dataset.path.is_dir() else dataset.path.parent
    return dataset.image_directory or find_entry(label_directory, "images") or label_directory


def locate_images(dataset: Dataset) -> list[Path]:
    """Return the path of each labelled image, in dataset order.

    Raises ImagesNotFoundError if no image is found, and InputError if some are missing or ambiguous.
    """
    directory, images = get_image_directory(dataset), dataset.images
    if not directory.is_dir():
        hint = "; a video is scored with `skytally run --source VIDEO --labels PATH`" * directory.is_file()
        raise ImagesNotFoundError(f"{directory}: not a directory of images{hint}")
    literal_paths = [directory / image.name for image in images]
    if all(map(os.path.isfile, literal_paths)) and len(set(literal_paths)) == len(literal_paths):
        return literal_paths
    if _all_have_names(images):
        image_paths = find_images(directory)
        matches = _match_by_name(dataset, image_paths)
    else:
        image_paths = list_images(directory)
        matches = _match_by_frame(dataset, image_paths) if image_paths else {}
    if missing := [image for row, image in enumerate(images) if row not in matches]:
        raise (InputError if matches else ImagesNotFoundError)(
            f"{dataset.path}: {len(missing):,} of its {len(images):,} images are not in {directory}, "
            f"such as {missing[0]}; give their directory with --images"
        )
    return [image_paths[matches[row]] for row in range(len(images))]


class FrameLabelIndex:
    """Labels by frame number for a recording. `paths` are its images in order, or None for a video.

    `frame_numbers` are the frames that can be scored; by default, all from 1 to `length`.
    """

    def __init__(
        self,
        dataset: Dataset,
        paths: Sequence[Path] | None,
        length: int | None,
        unlisted_images: UnlistedImages | None = None,
        frame_numbers: Sequence[int] | None = None,
    ) -> None:
        self._unlisted_are_empty = unlisted_images == "empty"
        self.notes: list[str] = []
        self.dataset = dataset
        self._has_known_length = length is not None
        self._empty_after = len(dataset.images) if dataset.open_ended else None
        if paths is None:
            frame_by_row = dict(enumerate(_infer_video_frame_numbers(dataset, length)))
            frame_by_row = {
                row: number for row, number in frame_by_row.items() if number <= (length or number)
            }
        else:
            matches = _match_by_name(dataset, paths) if _all_have_names(dataset.images) else {}
            frame_by_row = {
                row: index + 1 for row, index in (matches or _match_by_frame(dataset, paths)).items()
            }
            self._empty_after = len(frame_by_row) if dataset.open_ended else None
        if not frame_by_row:
            raise InputError(
                f"{dataset.path}: it labels none of the source's frames; it begins with {dataset.images[0]}"
            )
        if unmatched_count := len(dataset.images) - len(frame_by_row):
            self.notes.append(
                f"{dataset.path}: {unmatched_count:,} of its labelled frames are not in the source."
            )
        self._row_by_frame = {number: row for row, number in frame_by_row.items()}
        self._frame_numbers = frame_numbers or range(1, (length or max(self._row_by_frame)) + 1)
        self.omits_empty_frames = not unlisted_images and self.may_omit_empty_frames
        """Whether `may_omit_empty_frames` holds and `unlisted_images` does not resolve it."""
        if self.omits_empty_frames:
            dataset = self._dataset_with_omissions
        if count := dataset.omitted_frame_count:
            self.notes.append(f"{dataset.path}: {describe_omitted_frames(count)}")
        self._images = {number: dataset.images[row] for number, row in self._row_by_frame.items()}

    @property
    def may_omit_empty_frames(self) -> bool:
        """Whether the labels appear to omit frames that have no object, regardless of `unlisted_images`."""
        if self.dataset.open_ended:
            return False
        # With no `length`, any number of unlisted frames may follow the last listed one.
        return not self._has_known_length or self._dataset_with_omissions.omitted_frame_count > 0

    @cached_property
    def _dataset_with_omissions(self) -> Dataset:
        return mark_unlisted_frames(self.dataset, self._row_by_frame, self._frame_numbers)

    def get_frame_labels(self, name: str, frame_number: int, size: ImageSize) -> LabelledImage | None:
        """Return the labels of the 1-based `frame_number`, scaled to `size`, or None if it is unchecked.

        `name` is not used for the lookup. Raises InputError if `size` has the wrong aspect ratio.
        """
        if image := self._images.get(frame_number):
            try:
                return image.scale_to_size(size)
            except InputError as error:
                raise InputError(f"{self.dataset.path}, for {name or 'the video'}: {error}") from error
        if self._empty_after is not None and frame_number > self._empty_after:
            return LabelledImage(id=frame_number, frame=frame_number, size=size)
        if self._unlisted_are_empty:
            return LabelledImage(id=name or frame_number, name=name, frame=frame_number, size=size)
        return None

    def get_unreadable_frame_labels(
        self, frame_number: int, last_frame_size: ImageSize
    ) -> tuple[LabelledImage, ImageSize] | None:
        """Return the labels and size of the unreadable `frame_number`, or None if it has no labelled object.

        The size is the one that the labels state, or else `last_frame_size`.
        """
        image = self._images.get(frame_number)
        if image is None or not get_object_classes(image):
            return None
        size = image.size or last_frame_size
        return image.scale_to_size(size), size


def read_source_labels(
    path: Path,
    source: FrameSource,
    class_map: Mapping[str, str],
    unlisted_images: UnlistedImages | None,
    label_format: LabelFormat | None = None,
) -> FrameLabelIndex:
    """Read the label file `path` and join it to the frames of `source`. Raises InputError if invalid."""
    # Deferred: it imports every label parser, which a live flight never needs.
    from skytally.datasets.reader import read_labels

    image_paths = source.paths if isinstance(source, ImageListSource) else None
    dataset = read_labels(path, image_paths[0].parent if image_paths else None, class_map, label_format)
    return FrameLabelIndex(dataset, image_paths, source.length, unlisted_images)


def get_reader_notes(dataset: Dataset, unlisted_images: UnlistedImages | None) -> list[str]:
    """Return the notes of `dataset`, without the count of unlisted images if they are declared empty."""
    return remove_unlisted_note(dataset.notes) if unlisted_images == "empty" else dataset.notes


def mark_unlisted_frames(
    dataset: Dataset, row_by_frame: Mapping[int, int], frame_numbers: Iterable[int]
) -> Dataset:
    """Apply `Dataset.mark_omissions` to one flight, whose 1-based `frame_numbers` are in ascending order."""
    return dataset.mark_omissions([[row_by_frame.get(number, -number) for number in frame_numbers]])


def _all_have_names(images: Sequence[LabelledImage]) -> bool:
    return all(image.name for image in images)


def _match_by_name(dataset: Dataset, image_paths: Sequence[Path]) -> dict[int, int]:
    """Map dataset rows to indices into `image_paths` by name."""
    with error_context(dataset.path):
        return match_image_names(
            [image.name for image in dataset.images], [path.absolute().as_posix() for path in image_paths]
        )


def _match_by_frame(dataset: Dataset, image_paths: Sequence[Path]) -> dict[int, int]:
    """Map dataset rows to indices into `image_paths` by frame number.

    The images are the sequence's frames in order. If there are too few, their names supply the numbers.
    """
    rows = {image.frame: row for row, image in enumerate(dataset.images) if image.frame}
    frame_numbers = [get_trailing_number(path.name) for path in image_paths]
    if len(image_paths) >= max(rows, default=0):
        return {row: frame - 1 for frame, row in rows.items()}
    if len(set(frame_numbers)) < len(frame_numbers) or not any(number in rows for number in frame_numbers):
        raise InputError(
            f"{dataset.path}: it labels up to frame {max(rows)}, but there are {len(image_paths)} images, "
            "and their names do not contain frame numbers"
        )
    offset = 0 in frame_numbers
    frames = {index: number + offset for index, number in enumerate(frame_numbers) if number is not None}
    return {rows[frame]: index for index, frame in frames.items() if frame in rows}


def _infer_video_frame_numbers(dataset: Dataset, length: int | None) -> list[int]:
    """Return each image's video frame number. Extracted frames are numbered by their file names."""
    if all(declared_frames := [image.frame or 0 for image in dataset.images]):
        return declared_frames
    frame_numbers = [
        number for image in dataset.images if (number := get_trailing_number(image.name)) is not None
    ]
    if len(set(frame_numbers)) < len(dataset.images):
        raise InputError(
            f"{dataset.path}: it labels images, not a video's frames; give their directory as source"
        )
    first, last = min(frame_numbers), max(frame_numbers)
    # Names 1 to 80 on a longer video are ambiguous: they could be every tenth frame, renumbered.
    if length is None or first > 1 or (last - first + 1 == len(frame_numbers) < length - 1):
        raise InputError(
            f"{dataset.path}: its images are numbered {first} to {last}, which does not show which of "
            "the video's frames they are; give their directory as source, or labels in MOT format"
        )
    return [number + 1 - first for number in frame_numbers]


def get_trailing_number(name: str) -> int | None:
    """Return the integer at the end of the stem of `name`, or None."""
    match = re.search(r"([0-9]{1,9})$", remove_image_suffix(name))
    return int(match[1]) if match else None
