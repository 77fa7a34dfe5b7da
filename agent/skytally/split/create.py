"""Holdout and K-fold splits by group.

- A group is never divided. Groups that share near-duplicates, as when one video has two names, form one
  cluster, which is not divided either.
- The result depends on the groups, their counts and the seed, but not on the order of the label file.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import Struct

from skytally.common.errors import CheckFailedError, InputError
from skytally.common.names import format_names, normalize_name
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.datasets.dataset import Dataset
from skytally.datasets.groups import get_groups
from skytally.datasets.partitions import PARTITION_BY_DIRECTORY_NAME
from skytally.datasets.writer import check_output_directory
from skytally.split.balance import assign_partitions
from skytally.split.near_duplicates import SimilarityIndex
from skytally.split.partition_summary import (
    IMAGES_NOT_COMPARED_NOTE,
    PartitionSummary,
    check_featureless_images,
    check_group_sizes,
    check_missing_classes,
    count_objects,
    locate_optional_images,
    summarize_partitions,
)
from skytally.split.writer import write_split


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    group_by: str
    shares: Sequence[float] = (70, 15, 15)
    """Relative sizes of train, val and test. A partition whose size is 0 or omitted is not created."""
    folds: int | None = None
    pinned: Mapping[str, str] = field(default_factory=dict)
    """The fixed partition of a group. With `folds`, `test` excludes a group from every fold."""
    seed: int = 0
    compare_images: bool = True


class SplitResult(Struct):
    """A summary of a new split. The field names are JSON keys."""

    group_by: str
    seed: int
    parts: dict[str, PartitionSummary]
    out: str | None
    notes: list[str]


def create_split(
    dataset: Dataset,
    settings: SplitSettings,
    output_directory: Path | None,
    require_images: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> SplitResult:
    """Split `dataset` by group, and write the split to `output_directory` unless it is None.

    Raises InputError for invalid settings, too few groups, or absent images with `require_images`. Raises
    CheckFailedError if near-duplicates make a split without leakage impossible.
    """
    if output_directory:
        check_output_directory(output_directory)
    groups = get_groups(dataset, settings.group_by)
    notes = dataset.notes + check_group_sizes(groups, settings.group_by)
    paths = locate_optional_images(dataset, require_images)
    similarity_index = (
        SimilarityIndex(paths, progress) if paths and (output_directory or settings.compare_images) else None
    )
    cluster_by_group = {group: group for group in groups}
    if similarity_index and settings.compare_images:
        notes += check_featureless_images(similarity_index) + _merge_near_duplicate_groups(
            cluster_by_group, groups, similarity_index, dataset
        )
    else:
        notes.append(IMAGES_NOT_COMPARED_NOTE)

    partition_by_cluster = _assign_clusters(dataset, groups, cluster_by_group, settings)
    partition_names = [partition_by_cluster[cluster_by_group[group]] for group in groups]
    summaries = summarize_partitions(dataset.images, partition_names, groups, dataset.classes)
    notes += check_missing_classes(summaries)
    if "val" in summaries and len(summaries["val"].groups) == 1:
        notes.append("One group in val cannot show how a threshold generalizes across flights; see --shares.")
    if output_directory:
        notes += write_split(
            dataset,
            partition_names,
            groups,
            paths,
            similarity_index.sizes if similarity_index else [],
            output_directory,
        )
    return SplitResult(
        settings.group_by,
        settings.seed,
        summaries,
        str(output_directory) if output_directory else None,
        notes,
    )


def _merge_near_duplicate_groups(
    cluster_by_group: dict[str, str],
    groups: Sequence[str],
    similarity_index: SimilarityIndex,
    dataset: Dataset,
) -> list[str]:
    """Merge the clusters of groups that share near-duplicates, in place, and return notes.

    The search repeats until it finds none, because it returns only the best match of each image.
    """
    notes = []
    while pairs := similarity_index.find_near_duplicates([cluster_by_group[group] for group in groups]):
        for pair in pairs:
            target, source = sorted(
                (cluster_by_group[groups[pair.index]], cluster_by_group[groups[pair.other_index]])
            )
            if target != source:
                cluster_by_group |= {
                    group: target for group, cluster in cluster_by_group.items() if cluster == source
                }
                notes.append(
                    f"{groups[pair.index]} and {groups[pair.other_index]} stay together: "
                    f"{dataset.images[pair.index]} and {dataset.images[pair.other_index]} "
                    "are near-duplicates."
                )
    return notes[:10] + [f"So do {len(notes) - 10:,} more pairs of groups."] * (len(notes) > 10)


def _assign_clusters(
    dataset: Dataset, groups: Sequence[str], cluster_by_group: Mapping[str, str], settings: SplitSettings
) -> dict[str, str]:
    """Return the partition name of each cluster."""
    weights = _resolve_partition_weights(settings)
    pinned = _resolve_pinned_clusters(
        cluster_by_group, settings, [*weights, *["test"] * bool(settings.folds)]
    )
    cluster_images = defaultdict(list)
    for image, group in zip(dataset.images, groups, strict=True):
        cluster_images[cluster_by_group[group]].append(image)
    clusters = sorted(
        cluster for cluster in cluster_images if cluster not in pinned or pinned[cluster] in weights
    )
    empty_partitions = set(weights) - set(pinned.values())
    if (unpinned_count := len(cluster_images) - len(pinned)) < len(empty_partitions):
        raise _build_too_few_groups_error(
            dataset,
            settings,
            len(cluster_by_group),
            unpinned_count,
            len(empty_partitions),
            has_merged_groups=len(cluster_images) < len(cluster_by_group),
        )
    object_counts = [count_objects(cluster_images[cluster]) for cluster in clusters]
    counts = [
        [len(cluster_images[cluster]), *(class_counts[name] for name in dataset.classes)]
        for cluster, class_counts in zip(clusters, object_counts, strict=True)
    ]
    partition_names = list(weights)
    pinned_indices = {
        index: partition_names.index(pinned[cluster])
        for index, cluster in enumerate(clusters)
        if cluster in pinned
    }
    assignment = assign_partitions(
        np.array(counts, np.float64), list(weights.values()), pinned_indices, settings.seed
    )
    return pinned | {
        cluster: partition_names[partition] for cluster, partition in zip(clusters, assignment, strict=True)
    }


def _resolve_partition_weights(settings: SplitSettings) -> dict[str, float]:
    if settings.folds:
        return {f"fold{number}": 1 for number in range(1, settings.folds + 1)}
    weights = dict(zip(("train", "val", "test"), settings.shares, strict=False))
    valid_weights = {name: weight for name, weight in weights.items() if 0 < weight < np.inf}
    if (
        len(settings.shares) > 3
        or len(valid_weights) < 2
        or len(valid_weights) < sum(map(bool, settings.shares))
    ):
        raise InputError(
            "--shares must give the sizes of train, val and test, as in 70,15,15 or 80,20, "
            f"got {','.join(f'{weight:g}' for weight in settings.shares)}"
        )
    return valid_weights


def _resolve_pinned_clusters(
    cluster_by_group: Mapping[str, str], settings: SplitSettings, partition_names: Sequence[str]
) -> dict[str, str]:
    cluster_by_key = {normalize_name(group): cluster for group, cluster in cluster_by_group.items()}
    pinned: dict[str, str] = {}
    for group, requested in settings.pinned.items():
        partition = PARTITION_BY_DIRECTORY_NAME.get(normalize_name(requested), normalize_name(requested))
        if normalize_name(group) not in cluster_by_key:
            raise InputError(
                f"--assign: no group is called {group}; the groups are {format_names(cluster_by_group)}"
            )
        if partition not in partition_names:
            raise InputError(
                f"--assign: {requested} is not one of the partitions {', '.join(partition_names)}"
            )
        if pinned.setdefault(cluster_by_key[normalize_name(group)], partition) != partition:
            raise CheckFailedError(f"--assign would leak: {group} has near-duplicates in another partition")
    return pinned


def _build_too_few_groups_error(
    dataset: Dataset,
    settings: SplitSettings,
    group_count: int,
    unpinned_count: int,
    partition_count: int,
    has_merged_groups: bool,
) -> Exception:
    if has_merged_groups:
        return CheckFailedError(
            f"{dataset.path}: its {group_count} groups share near-duplicates, which leaves {unpinned_count} "
            f"to fill {partition_count} partitions "
            "without a leak. If the camera is intentionally stationary, give --no-compare"
        )
    return InputError(
        f"{dataset.path}: `{settings.group_by}` leaves too few groups ({unpinned_count}) "
        f"for {partition_count} partitions, and a group "
        "is never divided; label more flights, or request fewer partitions, as in --shares 80,20"
    )
