"""The train, val and test partitions within one dataset, as in a YOLO `data.yaml`.

A `split` field or the directory names declare them. An image in two partitions has `train+val`.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from skytally.common.errors import InputError
from skytally.datasets.dataset import Dataset

PARTITION_BY_DIRECTORY_NAME = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def parse_partition_name(name: str) -> str:
    """Return the partition that a word of `name` denotes, or "": `train` for `instances_train2017.json`."""
    words = re.findall("[a-z]+", name.lower())
    return next(
        (
            PARTITION_BY_DIRECTORY_NAME[word]
            for word in reversed(words)
            if word in PARTITION_BY_DIRECTORY_NAME
        ),
        "",
    )


def get_partition_rows(dataset: Dataset) -> dict[str, list[int]]:
    """Return the rows of each partition, or {} if an image has no partition or all have the same."""
    declared = _get_declared_partitions(dataset)
    if len(set(declared)) < 2 or any("" in partitions for partitions in declared):
        return {}
    rows = {
        partition: [row for row, partitions in enumerate(declared) if partition in partitions]
        for partition in ("train", "val", "test")
    }
    return {partition: partition_rows for partition, partition_rows in rows.items() if partition_rows}


def _get_declared_partitions(dataset: Dataset) -> list[frozenset[str]]:
    """Return the partitions of each image; "" stands for none."""
    texts = [str(image.fields.get("split") or image.name.rpartition("/")[0]) for image in dataset.images]
    partitions_by_text = {text: frozenset(map(parse_partition_name, text.split("+"))) for text in set(texts)}
    return [partitions_by_text[text] for text in texts]


def validate_unpartitioned(dataset: Dataset, suggested_fix: str) -> Dataset:
    """Validate a dataset with no selectable partitions for scoring a model, and warn if it is `train`.

    Raises InputError, ending in `suggested_fix`, if some images are in `train` or `val` and others in no
    partition.
    """
    declared = {partition for partitions in _get_declared_partitions(dataset) for partition in partitions}
    if "" in declared and (seen_partitions := sorted(declared & {"train", "val"})):
        raise InputError(
            f"{dataset.path}: some images are in {' or '.join(seen_partitions)} and others in no partition, "
            f"so the model's training images are unknown; {suggested_fix}"
        )
    note = (
        f"{dataset.path}: its images are marked `train`. "
        "The metrics of a model that was trained on them are biased upward."
    )
    return replace(dataset, notes=dataset.notes + [note] * ("train" in declared))


def select_partitions(dataset: Dataset, selected: Collection[str]) -> Dataset:
    """Return the images of the `selected` partitions, with a note that names the excluded ones."""
    partitions = get_partition_rows(dataset)
    rows = sorted({row for partition in selected for row in partitions[partition]})
    if not (excluded := [partition for partition in partitions if partition not in selected]):
        return replace(
            dataset, notes=[*dataset.notes, f"{dataset.path}: used {', '.join(partitions)} together."]
        )
    note = f"{dataset.path}: used its {' and '.join(selected)} images, and left out {' and '.join(excluded)}."
    return replace(dataset.select_images(rows), notes=[*dataset.notes, note])
