"""Writes labels as COCO or YOLO, into a directory that is created atomically.

- COCO is lossless: reading it back gives the same labels.
- YOLO cannot represent ignored regions. They are excluded and counted in a note.
"""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import yaml

from skytally.common.errors import InputError
from skytally.datasets.builder import remove_image_suffix
from skytally.datasets.dataset import Dataset, ImageSize, LabelledBox, LabelledImage

IGNORED_CLASS_NAME = "ignored"
_DECIMAL_DIGITS = 4


def check_output_directory(path: Path) -> None:
    """Raise InputError if `path` exists and is not an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.glob("*"))):
        raise InputError(f"{path}: already exists; give a new or an empty directory")


def check_regular_file(path: Path) -> None:
    """Raise InputError if `path` is a link, pipe, device or directory, which a rename would replace."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise InputError(f"{path}: is not a regular file; give --out a regular file's path")


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path` if the block succeeds.

    Nothing is overwritten. Raises InputError if `path` is in use or cannot be written.
    """
    check_output_directory(path)
    target = path.resolve()
    temporary_directory = target.parent / f".{os.getpid()}.{target.name}"
    try:
        temporary_directory.mkdir(parents=True)
        try:
            yield temporary_directory
            if target.exists():
                target.rmdir()
            temporary_directory.rename(target)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def ensure_parent_directory(path: Path) -> Path:
    """Create the parent directory of `path` and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def xyxy_to_xywh(xyxy: Sequence[float]) -> list[float]:
    """Convert corner coordinates to COCO's rounded [x, y, width, height]."""
    x1, y1, x2, y2 = xyxy
    return [round(value, _DECIMAL_DIGITS) for value in (x1, y1, x2 - x1, y2 - y1)]


def add_missing_categories(dataset: Dataset) -> Dataset:
    """Return `dataset` with category ids added for classes that occur only as ignored regions."""
    used_names = {box.name for image in dataset.images for box in image.boxes}
    extra_categories = enumerate(
        sorted(used_names - {*dataset.categories.values()}), max(dataset.categories, default=0) + 1
    )
    return replace(dataset, categories=dataset.categories | dict(extra_categories))


def write_coco(dataset: Dataset, path: Path, description: str) -> None:
    """Write `dataset` to `path` as COCO JSON. Image ids must be integers and boxes in pixels."""
    class_ids = {
        name: numeric_id for numeric_id, name in reversed(add_missing_categories(dataset).categories.items())
    }
    boxes = [(image, box) for image in dataset.images for box in image.pixel_boxes]
    content = {
        "info": {"description": description},
        "images": [_build_coco_image(image) for image in dataset.images],
        "categories": [
            {"id": class_ids[name], "name": name or IGNORED_CLASS_NAME}
            for name in sorted(class_ids, key=class_ids.__getitem__)
        ],
        "annotations": [
            {
                "id": numeric_id,
                "image_id": image.id,
                "category_id": class_ids[box.name],
                **_build_coco_annotation(box),
            }
            for numeric_id, (image, box) in enumerate(boxes, 1)
        ],
    }
    path.write_bytes(msgspec.json.encode(content))


def _build_coco_image(image: LabelledImage) -> dict[str, Any]:
    standard_fields = {"id": image.id, "file_name": image.name} | dict(
        zip(("width", "height"), image.size or (), strict=False)
    )
    return standard_fields | {
        name: value for name, value in image.fields.items() if name not in standard_fields
    }


def _build_coco_annotation(box: LabelledBox) -> dict[str, Any]:
    bbox = xyxy_to_xywh(box.xyxy)
    area_px = round(bbox[2] * bbox[3], _DECIMAL_DIGITS) if box.area_px is None else box.area_px
    extras = {"difficult": int(box.difficult), "text": box.text}
    return {"bbox": bbox, "area": area_px, "iscrowd": int(box.ignore)} | {
        key: value for key, value in extras.items() if value
    }


def write_yolo_labels(dataset: Dataset, directory: Path) -> list[str]:
    """Write one file per image under `directory`/labels and return notes. Image sizes must be known."""
    class_ids = {name: class_id for class_id, name in enumerate(dataset.classes)}
    excluded_count = 0
    for image in dataset.images:
        assert image.size
        path = ensure_parent_directory(directory / "labels" / f"{remove_image_suffix(image.name)}.txt")
        if path.exists():
            raise InputError(
                f"{image}: another image differs only in its extension, which YOLO cannot distinguish"
            )
        formatted_boxes = [
            (box, _format_yolo_box(box, image.size)) for box in image.pixel_boxes if not box.ignore
        ]
        rows = [f"{class_ids[box.name]} {text}\n" for box, text in formatted_boxes if text]
        path.write_text("".join(rows))
        excluded_count += len(image.boxes) - len(rows)
    note = f"YOLO cannot store ignored regions or boxes outside the image: {excluded_count:,} are left out."
    return [note] if excluded_count else []


def _format_yolo_box(box: LabelledBox, size: ImageSize) -> str:
    """Format `box` as normalized coordinates, or return "" if it is outside the image.

    The box is clipped, because trainers discard an image that has an out-of-bounds box.
    """
    x1, y1, x2, y2 = (
        min(max(value / dimension, 0), 1) for value, dimension in zip(box.xyxy, size * 2, strict=True)
    )
    coordinates = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    return " ".join(f"{coordinate:.7f}" for coordinate in coordinates) if x2 > x1 and y2 > y1 else ""


def write_yolo_config(path: Path, partitions: Mapping[str, str], classes: Sequence[str]) -> None:
    """Write a `data.yaml` with the image path of each of `partitions` and the class names."""
    content = {**partitions, "nc": len(classes), "names": dict(enumerate(classes))}
    path.write_text(yaml.safe_dump(content, allow_unicode=True, sort_keys=False), encoding="utf-8")
