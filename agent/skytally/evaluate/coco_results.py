"""Detections from a COCO results file: a bare list, or a full COCO file whose annotations have scores.

- A labelled image without a result counts as processed, with no detections.
- Results for images or classes that the labels lack are excluded and counted in a note, unless the images are
  declared empty.
- Classes are matched by name if the file or the user provides one, and otherwise by the labels' ids.
- `result_numbering` detects ids that are file stems, or that count from another number than the labels'.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated

import numpy as np
from msgspec import DecodeError, Meta, Raw, Struct, json

from skytally.common.errors import InputError
from skytally.common.names import format_names, normalize_name
from skytally.datasets.builder import MAX_CLASSES, MAX_COORDINATE_PX, MAX_IMAGES, normalize_image_name
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.formats.coco import CocoCategory
from skytally.datasets.name_matching import match_image_names
from skytally.datasets.parsing import JsonFile, error_context
from skytally.datasets.settings import UnlistedImages
from skytally.datasets.unlisted import resolve_unlisted
from skytally.evaluate.join import DetectionSet, build_frame_batch
from skytally.evaluate.result_numbering import (
    NO_IMAGE,
    ResultNumbering,
    format_class_ids,
    get_first_class_id,
    shift_class_ids,
)
from skytally.evaluate.settings import ImageIdSource
from skytally.metrics.boxes import Detections, FloatArray, IntArray

_NUMBERED_FORMATS = ("COCO", "YOLO", "MOT", "VisDrone", "AU-AIR")
_MAX_CATEGORY_ID = 2**31
_DECODE_BATCH_SIZE = 10_000


class _CocoResult(Struct, gc=False):
    image_id: int | str
    category_id: Annotated[int, Meta(ge=-_MAX_CATEGORY_ID, le=_MAX_CATEGORY_ID)]
    bbox: tuple[float, float, float, float]
    score: float
    category_name: str = ""
    file_name: str = ""


_BATCH_DECODER = json.Decoder(list[_CocoResult], strict=False)


class _CocoResultImage(Struct):
    id: int | str
    file_name: str = ""


class _CocoResultFile(Struct):
    annotations: list[Raw]
    images: list[_CocoResultImage] = []
    categories: list[CocoCategory] = []


@dataclass(frozen=True)
class _ResultColumns:
    """Results as columns. `image_keys` and `categories` list the distinct (id, name) pairs."""

    bbox: FloatArray
    score: FloatArray
    image_index: IntArray
    category_index: IntArray
    image_keys: list[tuple[int | str, str]]
    categories: list[tuple[int, str]]


def read_coco_results(
    path: Path,
    dataset: Dataset,
    names: Sequence[str],
    class_map: Mapping[str, str],
    unlisted_images: UnlistedImages | None = None,
    group_by: str | None = None,
    *,
    image_ids: ImageIdSource | None = None,
    first_class_id: int | None = None,
) -> DetectionSet:
    """Join the results at `path` with the labels of `dataset`.

    `names`, if not empty, are the detector's classes in order. `image_ids` and `first_class_id` state the
    numbering, which is otherwise detected. Raises InputError if the file is invalid or ambiguous, or shares
    no image or class with `dataset`.
    """
    results, images, categories = _decode_results(path)
    notes: list[str] = []
    xyxy = _validate_and_convert_boxes(path, results)
    dataset = _append_empty_frames(dataset, results)
    category_ids = np.array([category_id for category_id, _ in results.categories], np.int64)
    detections = Detections(xyxy, results.score, category_ids[results.category_index])
    if not any(image.file_name for image in images) and not any(name for _, name in results.image_keys):
        result_ids = [key for key, _ in results.image_keys]
        numbering = ResultNumbering(path, dataset, detections)
        if stem_names := numbering.resolve_stem_names(result_ids, results.image_index, image_ids):
            results = replace(results, image_keys=list(zip(result_ids, stem_names, strict=True)))
            if all(isinstance(key, int) for key in result_ids):
                notes.append(f"{path}: its image ids are read as the numbers in the file names.")
    dataset_indices, unlisted = _match_result_images(path, results, images, dataset)
    if unlisted:
        resolved = _resolve_unlisted_results(dataset, unlisted, unlisted_images, group_by)
        # The note below counts the images that stay unscored.
        dataset = resolved if unlisted_images == "empty" else replace(resolved, notes=dataset.notes)
        dataset_indices, unlisted = _match_result_images(path, results, images, dataset)
    if unlisted:
        notes.append(
            f"{path}: {len(unlisted):,} of its images are not labelled and are excluded, "
            f"such as {unlisted[0].name or unlisted[0].id!r}."
        )
    image_indices = dataset_indices[results.image_index]

    declared_names = dict(enumerate(names)) or {category.id: category.name for category in categories}
    declared_names = declared_names or {category_id: name for category_id, name in results.categories if name}
    name_by_id = {
        category_id: class_map.get(normalize_name(name), normalize_name(name))
        for category_id, name in declared_names.items()
    }
    # A bare list declares no classes, so objects of a class without results are false negatives.
    detector_classes = list(name_by_id.values()) if names or categories else dataset.classes
    if not declared_names:
        name_by_id = dataset.categories
    if names or not declared_names:
        own_first_id = get_first_class_id(name_by_id)
        if first_class_id is None:
            names_images = not images and any(
                name or isinstance(key, str) for key, name in results.image_keys
            )
            first_class_id = ResultNumbering(path, dataset, detections).resolve_first_class_id(
                name_by_id, image_indices, dataset.format == "YOLO" and not names, names_images
            )
        name_by_id = shift_class_ids(name_by_id, first_class_id)
        if name_by_id and (
            first_class_id != own_first_id or not (names or dataset.format in _NUMBERED_FORMATS)
        ):
            notes.append(f"{path}: its class ids are read as {format_class_ids(name_by_id)}.")
    result_classes = [
        name_by_id.get(category_id) or f"category {category_id}" for category_id, _ in results.categories
    ]
    classes = list(dict.fromkeys([*detector_classes, *result_classes]))
    class_id = np.array([classes.index(name) for name in result_classes], np.int64)[results.category_index]

    is_labelled_class = np.array([dataset.is_class_checked(name) for name in classes], np.bool_)[class_id]
    if not is_labelled_class.all():
        unknown_classes = format_names(
            [name for name in dict.fromkeys(result_classes) if name not in dataset.classes]
        )
        if not is_labelled_class.any():
            raise InputError(
                f"{path}: its classes ({unknown_classes}) "
                f"are not the labels' ({format_class_ids(dataset.categories)}); "
                "give the detector's classes with --names, or --first-class-id or --map"
            )
        notes.append(
            f"{path}: {(~is_labelled_class).sum():,} detections are of classes "
            f"that are not labelled: {unknown_classes}."
        )
    has_image = image_indices != NO_IMAGE
    batch = build_frame_batch(
        dataset, replace(detections, class_id=class_id)[has_image], image_indices[has_image], classes
    )
    return DetectionSet(dataset=dataset, batch=batch, classes=classes, source=path.name, notes=notes)


def _decode_results(path: Path) -> tuple[_ResultColumns, list[_CocoResultImage], list[CocoCategory]]:
    """Decode `path` in batches: as objects, all results would need six times the size of the file."""
    file = JsonFile(path)
    content = _CocoResultFile(file.decode(list[Raw])) if file.is_list else file.decode(_CocoResultFile)
    count = len(content.annotations)
    bbox, score, (image_index, category_index) = (
        np.empty((count, 4)),
        np.empty(count),
        np.empty((2, count), np.int64),
    )
    image_keys: dict[tuple[int | str, str], int] = {}
    categories: dict[tuple[int, str], int] = {}
    for start in range(0, count, _DECODE_BATCH_SIZE):
        batch_slice = slice(start, start + _DECODE_BATCH_SIZE)
        batch = _decode_batch(path, content.annotations[batch_slice], start)
        bbox[batch_slice] = np.fromiter(
            chain.from_iterable(result.bbox for result in batch), np.float64
        ).reshape(-1, 4)
        score[batch_slice] = [result.score for result in batch]
        image_index[batch_slice] = [
            image_keys.setdefault((result.image_id, result.file_name), len(image_keys)) for result in batch
        ]
        category_index[batch_slice] = [
            categories.setdefault((result.category_id, result.category_name), len(categories))
            for result in batch
        ]
    if len(categories) > MAX_CLASSES:
        raise InputError(f"{path}: has {len(categories):,} classes, more than the limit of {MAX_CLASSES:,}")
    results = _ResultColumns(bbox, score, image_index, category_index, list(image_keys), list(categories))
    return results, content.images, content.categories


def _decode_batch(path: Path, entries: list[Raw], start: int) -> list[_CocoResult]:
    try:
        return _BATCH_DECODER.decode(b"[" + b",".join(entries) + b"]")
    except (DecodeError, RecursionError) as error:
        cause = re.sub(r"\$\[(\d+)", lambda match: f"result [{start + int(match[1])}", str(error))
        raise InputError(f"{path}: {cause}") from error


def _validate_and_convert_boxes(path: Path, results: _ResultColumns) -> FloatArray:
    """Validate the scores and boxes of `results`, and return the boxes as corners."""
    boxes, score = results.bbox, results.score
    checks = {
        "its score is not between 0 and 1": ~((score >= 0) & (score <= 1)),
        f"its bbox is not within the limit of {MAX_COORDINATE_PX:,.0f} px": ~(
            np.abs(boxes) <= MAX_COORDINATE_PX
        ).all(axis=1),
        "its bbox has a negative width or height": (boxes[:, 2:] < 0).any(axis=1),
    }
    for cause, is_invalid in checks.items():
        if is_invalid.any():
            index = is_invalid.argmax()
            raise InputError(
                f"{path}, result [{index}]: {cause} (score {score[index]:g}, bbox {boxes[index].tolist()})"
            )
    if len(boxes) and boxes.max() <= 1 and boxes.any():
        raise InputError(
            f"{path}: every bbox is within 0 to 1, but COCO results give x, y, w and h in pixels"
        )
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _append_empty_frames(dataset: Dataset, results: _ResultColumns) -> Dataset:
    """Extend a sequence past its last label, so that later detections are false positives."""
    if not dataset.open_ended:
        return dataset
    frames = (key for key, _ in results.image_keys if isinstance(key, int))
    last = max((frame for frame in frames if frame <= MAX_IMAGES), default=0)
    tail = [LabelledImage(id=frame, frame=frame) for frame in range(len(dataset.images) + 1, last + 1)]
    return replace(dataset, images=dataset.images + tail)


def _match_result_images(
    path: Path, results: _ResultColumns, images: list[_CocoResultImage], dataset: Dataset
) -> tuple[IntArray, list[LabelledImage]]:
    """Return the index in `dataset` of each of `results.image_keys`, and the images that `dataset` lacks."""
    ids = [key for key, _ in results.image_keys]
    file_names = {str(image.id): image.file_name for image in images if image.file_name}
    file_names |= {str(key): name for key, name in results.image_keys if name}
    index_by_id = {str(image.id): index for index, image in enumerate(dataset.images)}
    labelled_names = [image.name for image in dataset.images]
    # Two files may number the same images differently, so a name takes precedence over an id.
    name_by_key = {
        key: file_names.get(str(key), str(key))
        for key in ids
        if _is_matched_by_name(key, file_names, index_by_id)
    }
    name_by_key = name_by_key if all(labelled_names) else {}
    index_by_key = {key: index_by_id.get(str(key), NO_IMAGE) for key in ids} | dict.fromkeys(
        name_by_key, NO_IMAGE
    )
    if keys := list(name_by_key):
        with error_context(path):
            matches = match_image_names(
                labelled_names, [normalize_image_name(name) for name in name_by_key.values()]
            )
        index_by_key |= {keys[position]: index for index, position in matches.items()}
    if unmatched_keys := [key for key, index in index_by_key.items() if index == NO_IMAGE]:
        example = f"such as {name_by_key.get(unmatched_keys[0], unmatched_keys[0])!r}"
        if len(unmatched_keys) == len(index_by_key):
            raise InputError(
                f"{path}: none of its images ({example}) is in {dataset.path}, "
                f"whose first image has the id {dataset.images[0].id!r}"
            )
        if unmatched_keys == [0] and not name_by_key and dataset.images[0].frame == 1:
            raise InputError(f"{path}: its frames count from 0, but those of {dataset.path} from 1")
    unlisted = [
        LabelledImage(id=key, name=normalize_image_name(name_by_key.get(key, ""))) for key in unmatched_keys
    ]
    return np.array([index_by_key[key] for key in ids], np.int64), unlisted


def _resolve_unlisted_results(
    dataset: Dataset,
    unlisted: list[LabelledImage],
    mode: UnlistedImages | None,
    group_by: str | None,
) -> Dataset:
    """Apply `mode` to `unlisted` images, whose results prove they exist without an image directory."""
    has_names = all(image.name for image in unlisted)
    if len(unlisted) <= dataset.unlisted_file_count and (has_names or mode != "empty"):
        return dataset  # the image directory accounts for them
    if mode == "empty" and not has_names:
        # Bare ids cannot be matched to the added files, whose detections would be lost. Score the ids.
        images = [image for image in dataset.images if not image.is_unlisted or image.id != image.name]
        note = "Unlisted images with no result are not counted, which overstates the false-positive rate."
        dataset = replace(dataset, images=images, notes=[*dataset.notes, note])
    # Directories distinguish flights only if both files use the same path depth.
    keeps_directories = len({image.name.count("/") for image in (*dataset.images, *unlisted)}) == 1

    def get_path(image: LabelledImage) -> PurePath:
        name = PurePosixPath(image.name if has_names else str(image.id))
        return name if keeps_directories else PurePosixPath(name.name)

    listed_paths = [get_path(image) for image in dataset.images]
    pairs = [(get_path(image), image) for image in unlisted]
    return resolve_unlisted(dataset, listed_paths, pairs, mode, group_by, PurePosixPath())


def _is_matched_by_name(key: int | str, file_names: dict[str, str], index_by_id: dict[str, int]) -> bool:
    return str(key) in file_names or (isinstance(key, str) and key not in index_by_id)
