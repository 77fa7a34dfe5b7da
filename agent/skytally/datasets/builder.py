"""The validation, limits and notes that all label readers share.

- Everything that a reader excludes is counted and reported in a note.
- A class such as `DontCare` becomes a region that is ignored for every class.
- Model predictions are never accepted as ground truth.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skytally.camera.images import IMAGE_SUFFIXES
from skytally.common.errors import InputError
from skytally.common.names import format_names, normalize_name
from skytally.datasets.dataset import Dataset, ImageSize, LabelledBox, LabelledImage
from skytally.datasets.discovery import find_images
from skytally.datasets.settings import LabelFormat
from skytally.datasets.tables import normalize_column_name, parse_flag
from skytally.schema.records import Box

MAX_IMAGES = 1_000_000
MAX_BOXES = 5_000_000
MAX_CLASSES = 10_000
MAX_COORDINATE_PX = 1e6
DRAFT_TAG = "unchecked-draft"
PREDICTIONS_MESSAGE = "these are a model's detections, not checked labels, so they cannot be scored as truth"

UNLISTED_NOTE_PREFIX = "unlisted images"
UNCHECKED_NOTE = f"{UNLISTED_NOTE_PREFIX}, left out as unchecked"
_IGNORED_CLASSES = {
    "dontcare",
    "donotcare",
    "ignore",
    "ignored",
    "ignoreregion",
    "ignoredregion",
    "ignoredregions",
}
_REGION_FLAGS = ("iscrowd", "crowd", "ignore", "ignored", "uncertain")
_TEXT_KEYS = ("text", "transcription", "utf8string")
IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_IMAGE_SUFFIX = re.compile(f"({IMAGE_SUFFIX_PATTERN})$", re.IGNORECASE)


class MultipleDatasetsError(InputError):
    """A directory contains more than one complete label set, such as the partitions of a split."""

    def __init__(self, directory: Path, paths: list[Path]) -> None:
        names = format_names([path.relative_to(directory).as_posix() for path in paths], 4)
        super().__init__(f"{directory}: contains {len(paths)} label sets ({names}); give one of them")
        self.paths = paths
        self.notes: list[str] = []
        """Notes on the other files in the directory that were excluded."""


class PredictionsAsLabelsError(InputError):
    """A file contains detections or pre-annotations where ground truth is required."""


class DatasetBuilder:
    """Creates validated boxes and collects notes while one label set is read, then builds its `Dataset`."""

    def __init__(
        self,
        path: Path,
        class_map: Mapping[str, str],
        image_directory: Path | None,
        label_format: LabelFormat | None = None,
    ) -> None:
        self.path = path
        self.label_format = label_format
        """The format, if the user specified one."""
        self.image_directory = image_directory
        """The image directory, if the user specified one."""
        self.class_map = {
            normalize_name(source_name): normalize_name(target_name)
            for source_name, target_name in class_map.items()
        }
        self.notes: list[str] = []
        self._note_counts: Counter[str] = Counter()
        self._class_names: dict[str, str] = {}
        self._box_count = 0

    def resolve_class_name(self, raw_name: str) -> str:
        """Return the normalized, mapped name of `raw_name`, or "" for an ignored class.

        Raises ValueError if the name is empty, has a control character or exceeds MAX_CLASSES.
        """
        if raw_name not in self._class_names:
            name = self.class_map.get(normalize_name(raw_name), normalize_name(raw_name))
            if len(self._class_names) >= MAX_CLASSES:
                raise ValueError(f"more than the limit of {MAX_CLASSES:,} classes")
            if not name:
                raise ValueError("a class has no name")
            if min(name) < " ":
                raise ValueError(f"the class {name[:40]!r} has a control character in its name")
            self._class_names[raw_name] = "" if normalize_column_name(name) in _IGNORED_CLASSES else name
        return self._class_names[raw_name]

    def create_box(
        self,
        raw_name: str,
        xyxy: Box,
        ignore: bool = False,
        difficult: bool = False,
        area_px: float | None = None,
        text: str = "",
    ) -> LabelledBox:
        """Create a box of class `raw_name`. Raises ValueError if it is invalid or exceeds a limit."""
        x1, y1, x2, y2 = xyxy
        if not (
            -MAX_COORDINATE_PX <= x1 < x2 <= MAX_COORDINATE_PX
            and -MAX_COORDINATE_PX <= y1 < y2 <= MAX_COORDINATE_PX
        ):
            self._check_degenerate_box(xyxy)
        self._box_count += 1
        check_box_count(self._box_count)
        name = self.resolve_class_name(raw_name)
        # ICDAR marks unreadable text, which is not scored, with ###.
        ignore = ignore or not name or text == "###"
        return LabelledBox(xyxy, name, ignore, difficult and not ignore, area_px=area_px, text=text)

    def _check_degenerate_box(self, xyxy: Box) -> None:
        if not all(abs(value) <= MAX_COORDINATE_PX for value in xyxy):
            raise ValueError(f"the box {xyxy} lies beyond the limit of {MAX_COORDINATE_PX:,.0f} px")
        if xyxy[2] < xyxy[0] or xyxy[3] < xyxy[1]:
            raise ValueError(f"the box {xyxy} has a negative width or height")
        self.count_note("boxes with no area, which no detection can overlap")

    def count_note(self, description: str, increment: int = 1) -> None:
        """Add `increment` to the count that the dataset's notes report under `description`."""
        self._note_counts[description] += increment

    def count_unlisted_images(self, directory: Path | None, labelled_count: int) -> None:
        """Count the images in `directory` in excess of `labelled_count`.

        Tools write no labels for an empty image, so its false positives would otherwise be silently omitted.
        """
        if directory := self.image_directory or directory:
            self.count_note(UNCHECKED_NOTE, max(0, len(find_images(directory)) - labelled_count))

    def build_dataset(
        self,
        format_name: str,
        images: list[LabelledImage],
        declared_classes: Mapping[int, str],
        directory: Path | None = None,
        open_ended: bool = False,
    ) -> Dataset:
        """Build the dataset. Classes that occur but are not in `declared_classes` get the following ids.

        Raises InputError if `images` is empty.
        """
        if not images:
            reasons = "".join(f"; {description}: {count}" for description, count in self._note_counts.items())
            raise InputError(f"{self.path}: contains no labelled image{reasons}")
        check_image_count(len(images))
        categories = {
            category_id: self.resolve_class_name(name) for category_id, name in declared_classes.items()
        }
        used_names = {box.name for image in images for box in image.boxes if not box.ignore}
        categories |= enumerate(sorted(used_names - {*categories.values()}), max(categories, default=0) + 1)
        count_notes = [f"{description}: {count}" for description, count in self._note_counts.items() if count]
        return Dataset(
            path=self.path,
            format=format_name,
            images=images,
            classes=[name for name in dict.fromkeys(categories.values()) if name],
            categories=categories,
            image_directory=self.image_directory or directory,
            open_ended=open_ended,
            notes=[f"{self.path}: {note}" for note in self.notes + count_notes],
        )


def remove_unlisted_note(notes: list[str]) -> list[str]:
    """Drop the reader's count of unlisted images, for a caller that reports them flight by flight."""
    return [note for note in notes if UNCHECKED_NOTE not in note]


def check_box_count(count: int) -> None:
    """Raise ValueError if `count` exceeds MAX_BOXES."""
    if count > MAX_BOXES:
        raise ValueError(f"more than the limit of {MAX_BOXES:,} boxes")


def check_image_count(count: int) -> None:
    """Raise ValueError if `count` exceeds MAX_IMAGES."""
    if count > MAX_IMAGES:
        raise ValueError(f"{count:,} images are more than the limit of {MAX_IMAGES:,}")


def parse_box_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a labelling tool's free-form `attributes` to keyword arguments of `create_box`."""
    normalized = {normalize_column_name(key): value for key, value in attributes.items()}
    return {
        "ignore": any(parse_flag(normalized.get(flag)) for flag in _REGION_FLAGS),
        "difficult": parse_flag(normalized.get("difficult")),
        "text": next((str(normalized[key]) for key in _TEXT_KEYS if normalized.get(key)), ""),
    }


def parse_image_size(width: float | None, height: float | None) -> ImageSize | None:
    """Return the size in pixels, or None if a dimension is missing or 0, which tools write for unknown."""
    if not width or not height:
        return None
    if not (1 <= width <= MAX_COORDINATE_PX and 1 <= height <= MAX_COORDINATE_PX):
        raise ValueError(
            f"image size must be 1 to {MAX_COORDINATE_PX:,.0f} px per side, got {width:g}×{height:g}"
        )
    return round(width), round(height)


def normalize_image_name(raw_name: str) -> str:
    """Normalize an image path from a label file to forward slashes, without a leading `./`."""
    return raw_name.strip().replace("\\", "/").removeprefix("./")


def remove_image_suffix(name: str) -> str:
    """Remove an image file extension from `name`, if it has one."""
    return _IMAGE_SUFFIX.sub("", name)


def parse_image_id(stem: str) -> int | str:
    """Return `stem` as an integer if it is numeric, else unchanged."""
    return int(stem) if re.fullmatch("[0-9]{1,18}", stem) else stem


def assign_ids_from_names(images: list[LabelledImage]) -> list[LabelledImage]:
    """Set each image's id to its stem, as detectors' COCO output does, or to its name if stems collide."""
    stems = [remove_image_suffix(image.name).rpartition("/")[2] for image in images]
    ids = [parse_image_id(stem) for stem in stems]
    are_unique = len(set(ids)) == len(ids)
    for image, stem_id in zip(images, ids, strict=True):
        image.id = stem_id if are_unique else image.name
    return images
