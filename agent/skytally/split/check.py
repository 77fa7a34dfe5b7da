"""Leakage check of a split: a group, a source image or a near-duplicate in two partitions is a leak.

The absence of leaks is reported only for the checks that ran. If no check can run, that is an error.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from skytally.common.errors import InputError
from skytally.common.names import normalize_name
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.datasets.builder import MultipleDatasetsError
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.groups import get_groups
from skytally.datasets.partitions import PARTITION_BY_DIRECTORY_NAME, parse_partition_name
from skytally.datasets.reader import EMPTY_CLASS_MAP, read_labels
from skytally.datasets.settings import LabelFormat
from skytally.split.near_duplicates import SimilarityIndex
from skytally.split.partition_summary import (
    IMAGES_NOT_COMPARED_NOTE,
    PartitionSummary,
    check_featureless_images,
    check_group_sizes,
    check_missing_classes,
    locate_optional_images,
    summarize_partitions,
)

_ROBOFLOW_NAME = re.compile(r"([^/]+?)\.rf\.[^/]+$", re.IGNORECASE)
"""Roboflow names every augmented copy of an image `SOURCE.rf.HASH`."""


class NearDuplicate(Struct):
    """An image and its near-duplicate in another partition. The field names are JSON keys."""

    picture: str
    part: str
    other: str
    other_part: str
    likeness: float


class LeakageReport(Struct):
    """The result of `check_split`. The field names are JSON keys."""

    leak: bool
    parts: dict[str, PartitionSummary]
    shared_groups: dict[str, dict[str, int]] | None
    """The image count by partition of each group that is in several. None without a grouping key."""
    shared_sources: dict[str, dict[str, int]]
    """The image count by partition of each Roboflow source image that has copies in several."""
    near_duplicates: list[NearDuplicate] | None
    """Each image with a near-duplicate in another partition, most similar first. None if not compared."""
    notes: list[str]


@dataclass
class _ImageTable:
    """One row per image and partition. `groups` and `paths` are either complete or empty."""

    images: list[LabelledImage] = field(default_factory=list)
    partition_names: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)


def read_split_datasets(
    paths: Sequence[Path],
    image_directory: Path | None,
    class_map: Mapping[str, str] = EMPTY_CLASS_MAP,
    label_format: LabelFormat | None = None,
) -> list[Dataset]:
    """Read one dataset that records each image's partition, or one dataset per partition."""
    if len(paths) == 1:
        try:
            return [read_labels(paths[0], image_directory, class_map, label_format)]
        except MultipleDatasetsError as error:
            paths = error.paths
    return [read_labels(path, image_directory, class_map, label_format) for path in paths]


def check_split(
    datasets: Sequence[Dataset],
    split_by: str | None,
    group_by: str | None,
    *,
    compare_images: bool = True,
    require_images: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> LeakageReport:
    """Check `datasets` for groups and near-duplicate images that are in several partitions.

    `split_by` and `group_by` are the keys of an image's partition and group. Raises InputError if there is
    only one partition or no check can run.
    """
    table = _build_image_table(datasets, split_by, group_by, compare_images, require_images or not group_by)
    if len(set(table.partition_names)) < 2:
        raise InputError(
            f"{datasets[0].path}: every image is in `{table.partition_names[0]}`, "
            f"so there is no split to check"
        )
    shared_sources = _find_shared_keys(map(_parse_source_name, table.images), table.partition_names)
    if not table.groups and not table.paths and not shared_sources:
        raise InputError("there is nothing to check: give --group-by, or enable image comparison")
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    summaries = summarize_partitions(table.images, table.partition_names, table.groups, classes)
    notes = [note for dataset in datasets for note in dataset.notes]
    notes += check_missing_classes(summaries)

    shared_groups = _find_shared_keys(table.groups, table.partition_names) if group_by else None
    if group_by:
        notes += check_group_sizes(table.groups, group_by)
    else:
        notes.append(
            "Groups were not checked, so leaks between distant frames are not detected; give --group-by."
        )
    duplicates = None
    if table.paths:
        similarity_index = SimilarityIndex(table.paths, progress)
        if similarity_index.is_featureless.all() and not group_by and not shared_sources:
            raise InputError(
                f"{datasets[0].path}: no image has enough texture to be compared; give --group-by"
            )
        duplicates = _list_near_duplicates(table, similarity_index)
        notes += check_featureless_images(similarity_index)
    else:
        notes.append(IMAGES_NOT_COMPARED_NOTE)
    has_leak = bool(shared_groups or shared_sources or duplicates)
    return LeakageReport(has_leak, summaries, shared_groups, shared_sources, duplicates, notes)


def _build_image_table(
    datasets: Sequence[Dataset],
    split_by: str | None,
    group_by: str | None,
    compare_images: bool,
    require_images: bool,
) -> _ImageTable:
    table = _ImageTable()
    spellings: dict[str, str] = {}
    for dataset, name in zip(datasets, _infer_partition_names(datasets), strict=True):
        partition_names = (
            _read_partition_names(dataset, split_by)
            if split_by or len(datasets) == 1
            else [name] * len(dataset.images)
        )
        # A data.yaml can list one image in several partitions.
        memberships = [
            (index, partition)
            for index, joined_names in enumerate(partition_names)
            for partition in joined_names.split("+")
        ]
        table.images += (dataset.images[index] for index, _ in memberships)
        table.partition_names += (
            PARTITION_BY_DIRECTORY_NAME.get(partition.lower(), partition) for _, partition in memberships
        )
        if group_by:
            groups = get_groups(dataset, group_by)
            table.groups += (
                spellings.setdefault(normalize_name(groups[index]), groups[index]) for index, _ in memberships
            )
        if compare_images and (paths := locate_optional_images(dataset, require_images or bool(table.paths))):
            table.paths += (paths[index] for index, _ in memberships)
    if 0 < len(table.paths) < len(table.images):
        raise InputError(f"{datasets[0].path}: its images were not found; give their directory with --images")
    return table


def _infer_partition_names(datasets: Sequence[Dataset]) -> list[str]:
    """Infer `train` from `instances_train2017.json` or `train/labels.json`; use paths if names collide."""
    names = [parse_partition_name(f"{dataset.path.parent.name}/{dataset.path.name}") for dataset in datasets]
    return (
        names if all(names) and len(set(names)) == len(names) else [str(dataset.path) for dataset in datasets]
    )


def _read_partition_names(dataset: Dataset, split_by: str | None) -> list[str]:
    if split_by is None and "split" in dataset.images[0].fields:
        return get_groups(dataset, "split")
    directory_partitions = [parse_partition_name(image.name.rpartition("/")[0]) for image in dataset.images]
    if split_by in (None, "folder") and all(directory_partitions):
        return directory_partitions
    if split_by is None:
        raise InputError(
            f"{dataset.path}: give --split-by KEY to identify each image's partition, or --labels for each"
        )
    return get_groups(dataset, split_by, column_names="split part subset set fold")


def _parse_source_name(image: LabelledImage) -> str | None:
    """Return the name of the image that Roboflow derived `image` from, or None."""
    match = _ROBOFLOW_NAME.search(image.name)
    return match[1] if match else None


def _find_shared_keys(
    keys: Iterable[str | None], partition_names: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Return the image count by partition of each of `keys` (one per image) that is in several."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for key, partition in zip(keys, partition_names, strict=True):
        if key is not None:
            counts[key][partition] += 1
    return {
        key: dict(image_counts.most_common())
        for key, image_counts in sorted(counts.items())
        if len(image_counts) > 1
    }


def _list_near_duplicates(table: _ImageTable, similarity_index: SimilarityIndex) -> list[NearDuplicate]:
    def describe_image(index: int) -> tuple[str, str]:
        return str(table.images[index]), table.partition_names[index]

    pairs = sorted(
        similarity_index.find_near_duplicates(table.partition_names), key=lambda pair: -pair.similarity
    )
    return [
        NearDuplicate(*describe_image(pair.index), *describe_image(pair.other_index), pair.similarity)
        for pair in pairs
    ]
