"""YOLO: one text file per image, with boxes, polygons or keypoints in normalized coordinates.

- Class names come from a nearby data.yaml or names file. The `download` script is never run.
- An empty file denotes an empty image. So does a missing file, but only if a data.yaml lists the image.
"""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from skytally.common.errors import InputError
from skytally.common.files import read_text
from skytally.common.names import normalize_name
from skytally.datasets.builder import (
    DatasetBuilder,
    MultipleDatasetsError,
    assign_ids_from_names,
    normalize_image_name,
    remove_image_suffix,
)
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.discovery import derive_image_name, find_entry, find_images, list_entries, list_files
from skytally.datasets.formats.yolo_rows import YoloRowReader
from skytally.datasets.parsing import MAX_SETTINGS_BYTES, error_context, read_class_names, read_lines
from skytally.datasets.partitions import PARTITION_BY_DIRECTORY_NAME
from skytally.datasets.tables import has_box_rows, parse_number, require_integer

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "names.txt", "labels.txt", "_classes.txt", "_darknet.labels")
_NON_LABEL_STEMS = ("train", "val", "valid", "test", "trainval", "readme", "license", "notes")


@dataclass(frozen=True)
class _YoloClasses:
    names: dict[int, str]
    has_keypoints: bool = False


def is_names_file(path: Path) -> bool:
    """Return whether `path` is a list of class names."""
    return path.suffix.lower() == ".names" or (path.name.lower() in _NAMES_FILES and not has_box_rows(path))


def is_label_file(path: Path) -> bool:
    """Return whether `path` is a label text file. `test.txt` is an image list unless it contains boxes."""
    if path.suffix.lower() != ".txt" or is_names_file(path):
        return False
    return path.name.lower().partition(".")[0] not in _NON_LABEL_STEMS or has_box_rows(path)


def find_config(directory: Path) -> Path | None:
    """Return the YAML file in `directory` that names classes, preferring `data.yaml`, or None.

    Raises InputError if the choice is ambiguous.
    """
    configs = [path for path in list_entries(directory) if path.suffix.lower() in YAML_SUFFIXES]
    configs = [path for path in configs if path.is_file() and "names" in read_text(path).lower()]
    configs = [path for path in configs if "names" in _load_config(path)]
    default_configs = [path for path in configs if path.stem.lower() == "data"]
    if len(default_configs or configs) > 1:
        raise InputError(
            f"{directory}: both {configs[0].name} and {configs[1].name} name classes; give one of them"
        )
    return next(iter(default_configs or configs), None)


def read_from_config(path: Path, builder: DatasetBuilder) -> Dataset:
    """Read the dataset that the data.yaml at `path` describes, recording each image's partitions."""
    config = _load_config(path)
    classes = _parse_classes(path, config)
    root = _normalize_path(path).parent
    partitions_by_image: dict[Path, list[str]] = {}
    for key, partition in PARTITION_BY_DIRECTORY_NAME.items():
        locations = config.get(key) or []
        for location in locations if isinstance(locations, list) else [locations]:
            if location not in ("null", "~"):
                for image_path in _iter_image_paths(
                    _resolve_partition_path(path, config.get("path"), key, location)
                ):
                    partitions_by_image.setdefault(image_path, []).append(partition)
    if not partitions_by_image:
        return read_label_files(list(filter(is_label_file, list_files(root))), root, builder, path)

    if not (label_files := _find_label_files(partitions_by_image)):
        raise InputError(f"{path}: none of its images has a label file in `labels` or next to it")
    base = Path(os.path.commonpath([root, *partitions_by_image]))
    row_reader = YoloRowReader(list(label_files.values()), classes.names, classes.has_keypoints, builder)
    images = []
    for image_path, partitions in partitions_by_image.items():
        image = LabelledImage(id="", name=image_path.relative_to(base).as_posix(), relative=True)
        image.fields["split"] = "+".join(dict.fromkeys(partitions))
        if label_file := label_files.get(image_path):
            image.boxes = row_reader.read_boxes(label_file)
        else:
            builder.count_note("images with no label file, assumed to be empty")
        images.append(image)
    return builder.build_dataset("YOLO", assign_ids_from_names(images), classes.names, base)


def read_label_files(
    files: list[Path], base: Path, builder: DatasetBuilder, names_file: Path | None = None
) -> Dataset:
    """Read one image from each of `files`, with classes from `names_file` or the nearest names file."""
    classes = _read_classes(names_file) if names_file else _resolve_common_classes(files, base, builder)
    row_reader = YoloRowReader(files, classes.names, classes.has_keypoints, builder)
    images = [
        LabelledImage(
            id="",
            name=derive_image_name(path, base),
            boxes=row_reader.read_boxes(path),
            relative=True,
        )
        for path in files
    ]
    image_directory = _replace_directory_name(base.absolute(), "labels", "images")
    if builder.path not in files:
        builder.count_unlisted_images(image_directory, len(files))
    return builder.build_dataset(
        "YOLO",
        assign_ids_from_names(images),
        classes.names,
        image_directory if image_directory.is_dir() else None,
    )


def _load_config(path: Path) -> dict[str, Any]:
    import yaml  # deferred: it takes 2 MB, and other formats do not need it

    try:
        # Every value stays text, so a class may be named `no` or `007`.
        content = yaml.load(read_text(path, MAX_SETTINGS_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply to describe a dataset") from error
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _parse_classes(path: Path, config: dict[str, Any]) -> _YoloClasses:
    names = config.get("names")
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(f"{path}: `names` must list the classes")
    with error_context(f"{path}, names"):
        names_by_id = {require_integer(parse_number(key), "class"): name for key, name in names.items()}
    return _YoloClasses(names_by_id, has_keypoints="kpt_shape" in config)


def _read_classes(path: Path) -> _YoloClasses:
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    return (
        _parse_classes(path, _load_config(path))
        if is_yaml
        else _YoloClasses(dict(enumerate(read_class_names(path))))
    )


def _resolve_common_classes(files: list[Path], base: Path, builder: DatasetBuilder) -> _YoloClasses:
    """Return the classes common to all `files`, or raise MultipleDatasetsError if directories differ.

    LabelImg assigns ids per directory in order of first use, so class 0 may differ between flights.
    """
    directories = sorted({path.parent for path in files}) or [base]
    find_classes = cache(_find_classes)
    first, *others = (
        _find_nearest_classes(directory, base, find_classes, builder) for directory in directories
    )
    if all(other == first for other in others):
        return first
    if any(inner.is_relative_to(outer) for outer, inner in pairwise(directories)):
        raise InputError(f"{base}: nested directories assign different class ids")
    raise MultipleDatasetsError(builder.path, directories)


def _find_classes(directory: Path) -> _YoloClasses | None:
    path = next(filter(is_names_file, list_entries(directory)), None) or find_config(directory)
    return _read_classes(path) if path else None


def _find_nearest_classes(
    directory: Path, base: Path, find_classes: Callable[[Path], _YoloClasses | None], builder: DatasetBuilder
) -> _YoloClasses:
    inner_directories = [
        location for location in (directory, *directory.parents) if location.is_relative_to(base)
    ]
    if classes := next(
        filter(None, map(find_classes, (*inner_directories, *base.absolute().parents[:2]))), None
    ):
        return classes
    if mapped_names := {int(old_name): old_name for old_name in builder.class_map if old_name.isdecimal()}:
        return _YoloClasses(mapped_names)
    raise InputError(
        f"{builder.path}: YOLO labels need class names: put a classes.txt or data.yaml beside them, "
        "or give --map 0=person,1=car"
    )


def _resolve_partition_path(path: Path, root: object, partition: str, location: object) -> Path:
    if not isinstance(location, str) or not isinstance(root, str | None) or "\0" in f"{root}{location}":
        raise InputError(f"{path}: `path` and `{partition}` must be paths")
    if resolved_path := _find_relocated_path(
        path.parent, Path(normalize_image_name(root or "."), normalize_image_name(location))
    ):
        return resolved_path
    raise InputError(f"{path}: `{partition}` is {location}, which does not exist")


def _find_relocated_path(directory: Path, raw_path: Path) -> Path | None:
    """Find `raw_path`, which may be from another machine, by trying ever shorter suffixes in any case."""
    for start in range(max(1, len(raw_path.parts))):
        candidate = _normalize_path(directory)
        for name in raw_path.parts[start:]:
            candidate = _normalize_path(find_entry(candidate, name) or candidate / name)
        if candidate.exists() or _replace_directory_name(candidate, "images", "labels").is_dir():
            return candidate
    return None


def _normalize_path(path: Path) -> Path:
    """Make `path` absolute and remove `..`. Links are not resolved: labels are next to the link."""
    return Path(os.path.normpath(path.absolute()))


def _iter_image_paths(location: Path) -> Iterator[Path]:
    """Yield the images of a directory or list file. An image with only a label file has no suffix."""
    if location.is_file():
        raw_paths = [Path(name) for name in map(normalize_image_name, read_lines(location)) if name]
        resolved_directories = {
            directory: _find_relocated_path(location.parent, directory)
            for directory in {path.parent for path in raw_paths}
        }
        yield from (
            _normalize_path((resolved_directories[path.parent] or location.parent / path.parent) / path.name)
            for path in raw_paths
        )
        return
    image_paths = find_images(location)
    yield from image_paths
    stems = {normalize_name(str(path.with_suffix(""))) for path in image_paths}
    labels = _replace_directory_name(location, "images", "labels")
    for path in filter(is_label_file, list_files(labels) if labels.is_dir() else []):
        if normalize_name(str(stem := location / path.relative_to(labels).with_suffix(""))) not in stems:
            yield stem


def _replace_directory_name(path: Path, old_name: str, new_name: str) -> Path:
    """Replace the last directory named `old_name` in `path`: YOLO's `images` and `labels` are parallel."""
    for parent in (path, *path.parents):
        if parent.name.lower() == old_name:
            return (find_entry(parent.parent, new_name) or parent.with_name(new_name)) / path.relative_to(
                parent
            )
    return path


def _find_label_files(image_paths: Collection[Path]) -> dict[Path, Path]:
    """Map each image to its label file, if any, in `labels` or next to it, ignoring letter case."""
    text_files = {
        (directory, normalize_name(path.stem)): path
        for directory in {image_path.parent for image_path in image_paths}
        for path in (
            *list_entries(directory),
            *list_entries(_replace_directory_name(directory, "images", "labels")),
        )
        if path.suffix.lower() == ".txt"
    }
    keys = {
        image_path: (image_path.parent, normalize_name(remove_image_suffix(image_path.name)))
        for image_path in image_paths
    }
    return {image_path: text_files[key] for image_path, key in keys.items() if key in text_files}
