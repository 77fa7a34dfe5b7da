"""Partition summaries, warnings and image lookup, shared by split creation and the leakage check."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.lookup import ImagesNotFoundError, locate_images
from skytally.split.near_duplicates import SimilarityIndex

logger = logging.getLogger(__name__)

IMAGES_NOT_COMPARED_NOTE = (
    "Images were not compared (see --images), so a copy in another group is not detected."
)
_PARTITION_ORDER = ("train", "val", "test")


class PartitionSummary(Struct):
    """The contents of one partition. The field names are JSON keys."""

    pictures: int
    groups: list[str]
    objects: dict[str, int]
    """The object count of each class, excluding ignored boxes."""


def count_objects(images: Sequence[LabelledImage]) -> Counter[str]:
    """Count the boxes in `images` by class, excluding ignored and difficult boxes."""
    return Counter(box.name for image in images for box in image.boxes if not (box.ignore or box.difficult))


def summarize_partitions(
    images: Sequence[LabelledImage],
    partition_names: Sequence[str],
    groups: Sequence[str],
    classes: Sequence[str],
) -> dict[str, PartitionSummary]:
    """Summarize each partition. `partition_names` and `groups` (unless empty) have an entry per image."""
    summaries = {}
    for name in sorted(set(partition_names), key=_get_sort_key):
        indices = [index for index, partition in enumerate(partition_names) if partition == name]
        objects = count_objects([images[index] for index in indices])
        members = sorted({groups[index] for index in indices}) if groups else []
        summaries[name] = PartitionSummary(
            len(indices), members, {class_name: objects[class_name] for class_name in classes}
        )
    return summaries


def _get_sort_key(name: str) -> tuple[int, int, str]:
    return (_PARTITION_ORDER.index(name) if name in _PARTITION_ORDER else -1), len(name), name


def check_missing_classes(summaries: dict[str, PartitionSummary]) -> list[str]:
    """Return a warning for each partition that lacks a class present in another."""
    present = {name for summary in summaries.values() for name, count in summary.objects.items() if count}
    missing = {
        partition: sorted(name for name in present if not summary.objects[name])
        for partition, summary in summaries.items()
    }
    return [f"No {', '.join(names)} in {partition}." for partition, names in missing.items() if names]


def check_group_sizes(groups: Sequence[str], key: str) -> list[str]:
    """Return a warning if grouping by `key` gives fewer than two images per group on average."""
    if len(set(groups)) * 2 <= len(groups):
        return []
    return [f"`{key}` leaves most images in a group of their own, which keeps no flight together."]


def locate_optional_images(dataset: Dataset, required: bool) -> list[Path]:
    """Return the image paths of `dataset`, or [] if no image exists and `required` is false.

    Raises InputError if only some images are missing.
    """
    try:
        return locate_images(dataset)
    except ImagesNotFoundError:
        if required:
            raise
        logger.debug("No images found for %s; using its labels only", dataset.path, exc_info=True)
        return []


def check_featureless_images(similarity_index: SimilarityIndex) -> list[str]:
    """Return a warning if some images have too little texture to be compared."""
    count = int(similarity_index.is_featureless.sum())
    return [f"{count:,} images have too little texture to be compared."] if count else []
