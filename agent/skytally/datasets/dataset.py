"""The format-independent representation of labelled images.

- A listed image was checked, so one without boxes is empty. An unlisted image is unchecked.
- Class names are normalized and mapped. A region that is ignored for every class has the name "".
- Some formats use normalized coordinates, which cannot be scored until `scale_to_size` has been called.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs

from skytally.common.errors import InputError
from skytally.metrics.boxes import FloatArray, GroundTruth, IntArray, compute_area
from skytally.schema.records import LabelBox

ImageSize = tuple[int, int]
"""Width and height."""

ASPECT_RATIO_TOLERANCE = 0.01
"""Relative tolerance of a resized image's aspect ratio, for rounded dimensions."""
MIN_SAMPLE_INTERVALS = 8
"""Fewer equal intervals between listed frames may be coincidence, not a regular sample."""


class LabelledBox(LabelBox, frozen=True, gc=False):
    """A ground-truth box with the optional attributes of label files."""

    area_px: float | None = None
    """COCO's `area`, which is the mask area if there is a mask. It determines the size bucket."""
    text: str = ""
    """The transcription of a sign or marking."""


class LabelledImage(Struct, kw_only=True):
    """The labels of one image or video frame."""

    id: int | str
    """The id in the label file, if any; otherwise the frame number, or the name without its extension."""
    name: str = ""
    """The image's path as written in the label file, with forward slashes. Empty for a frame of a video."""
    frame: int | None = None
    """The 1-based frame number in a video or sequence."""
    size: ImageSize | None = None
    boxes: list[LabelledBox] = []
    relative: bool = False
    """Whether the box coordinates are normalized to the image size instead of in pixels."""
    fields: dict[str, Any] = {}
    """Other metadata of the image, nested as in the label file. See `groups.get_field`."""
    is_unlisted: bool = False
    """The labels do not list it: the user declared it empty."""
    omitted_frames: frozenset[int] = frozenset()
    """Keys of the frames that the labels omit from this image's flight. See `Dataset.mark_omissions`."""

    def __str__(self) -> str:
        return self.name or f"frame {self.frame or self.id}"

    @property
    def label_boxes(self) -> list[LabelBox]:
        return [LabelBox(box.xyxy, box.name, box.ignore, box.difficult) for box in self.pixel_boxes]

    @property
    def pixel_boxes(self) -> list[LabelledBox]:
        """The boxes in pixels. Raises InputError if they are still normalized."""
        if self.relative and self.boxes:
            raise InputError(
                f"{self}: its boxes have normalized coordinates and its size is unknown; give --images"
            )
        return self.boxes

    def scale_to_size(self, size: ImageSize) -> "LabelledImage":
        """Return the labels in pixels of an image of `size`, which may be a resized copy.

        Raises InputError if the aspect ratio of `size` differs from the labelled one.
        """
        if not self.relative and self.size in (None, size):
            return structs.replace(self, size=size)
        width, height = (1, 1) if self.relative or self.size is None else self.size
        scale_x, scale_y = size[0] / width, size[1] / height
        if not self.relative and abs(scale_x / scale_y - 1) > ASPECT_RATIO_TOLERANCE:
            raise InputError(
                f"{self}: labelled at {width}×{height}, but the image is {size[0]}×{size[1]}; "
                "it was cropped or rotated after labelling, or the labels ignore its EXIF orientation tag, "
                "so its boxes do not apply"
            )
        boxes = [_scale_box(box, scale_x, scale_y) for box in self.boxes]
        return structs.replace(self, size=size, boxes=boxes, relative=False)


def _scale_box(box: LabelledBox, scale_x: float, scale_y: float) -> LabelledBox:
    x1, y1, x2, y2 = box.xyxy
    area_px = None if box.area_px is None else box.area_px * scale_x * scale_y
    return structs.replace(
        box, xyxy=(x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y), area_px=area_px
    )


@dataclass(frozen=True, slots=True)
class BoxTable:
    """The boxes of all images as column arrays, ordered by image and then as in the label file."""

    image_index: IntArray
    """The index into `Dataset.images` of each box."""
    truth: GroundTruth
    area_px: FloatArray
    text: list[str]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A set of labelled images with their classes."""

    path: Path
    format: str
    images: list[LabelledImage]
    classes: list[str]
    """The classes that the images were checked for, whether or not they occur."""
    categories: dict[int, str] = field(default_factory=dict)
    """The label file's class ids. Several have the same name after a merge, and an ignored class has ""."""
    image_directory: Path | None = None
    """The image directory, if the caller specified it or the format's layout implies it."""
    open_ended: bool = False
    """Whether it covers a sequence of unknown length, so that frames after the last listed one are empty."""
    unlisted_file_count: int = 0
    """Files in the image directory that it does not list, of any flight. 0 until they are compared."""
    notes: list[str] = field(default_factory=list)
    """One sentence for each exclusion or assumption that the reader made. Commands print them."""

    @property
    def category_ids(self) -> dict[str, int]:
        """The first category id of each class name."""
        return {name: category_id for category_id, name in reversed(self.categories.items()) if name}

    @property
    def omitted_frame_count(self) -> int:
        """The number of omitted frames. If nonzero, no metric that depends on false positives is defined."""
        return len(frozenset().union(*{image.omitted_frames for image in self.images}))

    def mark_omissions(self, flights: Iterable[Sequence[int]]) -> "Dataset":
        """Mark the flights whose labels may omit most of their empty frames.

        Each of `flights` has an entry per frame, in order: an index into `images`, or a unique negative key
        for an unlisted frame. A flight is marked if more of its frames are unlisted than are listed without
        any box, unless the listed frames are a regular sample. The result is preserved by `select_images`.
        """
        sparse_flights = [
            frames
            for frames in flights
            if sum(row < 0 for row in frames) > sum(row >= 0 and not self.images[row].boxes for row in frames)
        ]
        if not sparse_flights or self._is_regular_sample(sparse_flights):
            return self
        images = list(self.images)
        for frames in sparse_flights:
            omitted = frozenset(row for row in frames if row < 0)
            for row in frames:
                if row >= 0:
                    images[row] = structs.replace(images[row], omitted_frames=omitted)
        return replace(self, images=images)

    def _is_regular_sample(self, flights: list[Sequence[int]]) -> bool:
        """Whether every nth frame is listed, from end to end of each flight.

        False if all listed frames hold the same classes: their content may have selected them.
        """
        intervals: list[int] = []
        margins: list[int] = []
        for frames in flights:
            indices = [index for index, row in enumerate(frames) if row >= 0]
            intervals += [second - first for first, second in pairwise(indices)]
            margins += [indices[0], len(frames) - 1 - indices[-1]] if indices else []
        listed = (self.images[row] for frames in flights for row in frames if row >= 0)
        return (
            len(intervals) >= MIN_SAMPLE_INTERVALS
            and min(intervals) >= max(2, max(intervals) - 1)
            and max(margins) <= max(intervals)
            and len({frozenset(box.name for box in image.boxes) for image in listed}) > 1
        )

    def is_class_checked(self, name: str) -> bool:
        """Return whether class `name` was checked for. Labels with no classes cover every class."""
        return name in self.classes or not self.classes

    def select_images(self, rows: Iterable[int]) -> "Dataset":
        """Return a dataset of the images at the indices `rows`."""
        return replace(self, images=[self.images[row] for row in rows])

    def to_box_table(self, classes: Sequence[str] | None = None) -> BoxTable:
        """Return the boxes of `classes` (default: all) as a table. Class ids index `classes`."""
        classes = self.classes if classes is None else classes
        selected_names = {"", *classes}
        boxes_by_image = [
            [box for box in image.pixel_boxes if box.name in selected_names] for image in self.images
        ]
        boxes = [box for image_boxes in boxes_by_image for box in image_boxes]
        truth = GroundTruth.from_label_boxes(boxes, classes)
        declared_areas = np.array([box.area_px for box in boxes], np.float64)
        return BoxTable(
            image_index=np.repeat(
                np.arange(len(boxes_by_image), dtype=np.int64),
                [len(image_boxes) for image_boxes in boxes_by_image],
            ),
            truth=truth,
            area_px=np.where(np.isnan(declared_areas), compute_area(truth.xyxy), declared_areas),
            text=[box.text for box in boxes],
        )
