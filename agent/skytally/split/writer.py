"""Write a split as one directory that training tools, `calibrate` and `split --check` can read.

- Each partition is a COCO file that keeps every image field and adds `split` and `group`.
- If the images are available, `images` contains links to them, and YOLO files are written as well.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from skytally.datasets.dataset import Dataset, ImageSize
from skytally.datasets.groups import LAYOUT_DIRECTORY_NAMES
from skytally.datasets.lookup import get_image_directory
from skytally.datasets.writer import (
    add_missing_categories,
    atomic_directory,
    ensure_parent_directory,
    write_coco,
    write_yolo_config,
    write_yolo_labels,
)


def write_split(
    dataset: Dataset,
    partition_names: Sequence[str],
    groups: Sequence[str],
    paths: Sequence[Path],
    sizes: Sequence[ImageSize],
    output_directory: Path,
) -> list[str]:
    """Write the split to the new directory `output_directory`, and return notes for the user.

    `partition_names` and `groups` have an entry per image. `paths` and `sizes` are empty without images.
    """
    dataset = add_missing_categories(
        _normalize_images(dataset, paths, sizes)
    )  # gives every partition the same ids
    with atomic_directory(output_directory) as directory:
        for config_name, partitions in _plan_partition_files(partition_names).items():
            for partition, (stem, indices) in partitions.items():
                images = [dataset.images[index] for index in indices]
                extra_fields = ({"split": partition, "group": groups[index]} for index in indices)
                images = [
                    structs.replace(image, fields=image.fields | extra)
                    for image, extra in zip(images, extra_fields, strict=True)
                ]
                write_coco(
                    replace(dataset, images=images), directory / f"{stem}.json", f"{stem}, split by group"
                )
                if paths:
                    lines = "".join(f"./images/{image.name}\n" for image in images)
                    (directory / f"{stem}.txt").write_text(lines, encoding="utf-8")
            if paths:
                list_files = {partition: f"{stem}.txt" for partition, (stem, _) in partitions.items()}
                write_yolo_config(directory / f"{config_name}.yaml", list_files, dataset.classes)
        # Creating a symbolic link on Windows requires a privilege that few users have.
        link_or_copy = os.symlink if os.name == "posix" else shutil.copyfile
        for image, path in zip(dataset.images, paths, strict=False):
            link_or_copy(path.resolve(), ensure_parent_directory(directory / "images" / image.name))
        return write_yolo_labels(dataset, directory) if paths else []


def _plan_partition_files(partition_names: Sequence[str]) -> dict[str, dict[str, tuple[str, list[int]]]]:
    """Return the file stem and image indices of each partition, for the holdout split or for each fold."""

    def select_indices(*selected_names: str) -> list[int]:
        return [index for index, name in enumerate(partition_names) if name in selected_names]

    folds = sorted({name for name in partition_names if name.startswith("fold")})
    holdout = {
        partition: (partition, select_indices(partition))
        for partition in ("train", "val", "test")
        if partition in partition_names
    }
    return {
        fold: {
            "train": (f"{fold}_train", select_indices(*(other for other in folds if other != fold))),
            "val": (f"{fold}_val", select_indices(fold)),
            **holdout,
        }
        for fold in folds
    } or {"data": holdout}


def _normalize_images(dataset: Dataset, paths: Sequence[Path], sizes: Sequence[ImageSize]) -> Dataset:
    """Return `dataset` with integer ids, as COCO requires, and the names and sizes of the output images."""
    images = dataset.images
    if not all(isinstance(image.id, int) for image in images):
        images = [structs.replace(image, id=image_id) for image_id, image in enumerate(images, 1)]
    if paths:
        entries = zip(images, sizes, _shorten_image_names(get_image_directory(dataset), paths), strict=True)
        images = [structs.replace(image.scale_to_size(size), name=name) for image, size, name in entries]
    return replace(dataset, images=images)


def _shorten_image_names(directory: Path, paths: Sequence[Path]) -> list[str]:
    """Return unique relative names for `paths`, without layout directories where possible.

    A stale `train` component would mislead, and a second `images` breaks YOLO's label lookup.
    """
    absolute_paths = [Path(os.path.normpath(path.absolute())) for path in (directory, *paths)]
    base = os.path.commonpath(absolute_paths)
    components = [path.relative_to(base).parts for path in absolute_paths[1:]]
    short_names = [
        "/".join(component for component in path if component.lower() not in LAYOUT_DIRECTORY_NAMES)
        for path in components
    ]
    if len(set(short_names)) == len(short_names):
        return short_names
    return [
        "/".join(f"{component}_" if component == "images" else component for component in path)
        for path in components
    ]
