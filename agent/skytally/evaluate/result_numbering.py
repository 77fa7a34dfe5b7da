"""Determines how a results file without names numbers its images and classes.

COCO uses the labels' ids. Ultralytics and YOLOv5 use a numeric file stem as `image_id`, and Ultralytics
counts classes from 1 although YOLO labels count from 0. Another numbering is used only if the results rule
the labels' own out. If both remain possible and score differently, that is an error.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from skytally.common.errors import InputError
from skytally.common.names import format_names
from skytally.datasets.builder import parse_image_id, remove_image_suffix
from skytally.datasets.dataset import Dataset
from skytally.evaluate.join import build_frame_batch
from skytally.evaluate.settings import ImageIdSource
from skytally.metrics.boxes import Detections, FloatArray, IntArray
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import Matches, match_batch
from skytally.schema.calibration import Matching

NO_IMAGE = -1
_OVERLAP_RULE = Matching("iou", 0.3)
"""Looser than a true positive, so that the imprecise boxes of small objects are evidence too."""
_MIN_SIGN_TEST_Z = 2
"""Four labels to none: boxes rarely coincide with the labels of another image by chance."""
_MIN_AGREEMENT_RATIO = 3


@dataclass(frozen=True)
class ResultNumbering:
    """Compares the possible numberings of the results in `path` with the labels of `dataset`."""

    path: Path
    dataset: Dataset
    detections: Detections
    """The results, whose `class_id` is their `category_id`."""

    def resolve_stem_names(
        self, image_ids: Sequence[int | str], id_index: IntArray, source: ImageIdSource | None
    ) -> list[str] | None:
        """Return the file name of each of `image_ids` if they are file stems, or None if they are label ids.

        `id_index` has each detection's index into `image_ids`. Raises InputError if they could be either.
        """
        images = self.dataset.images
        rows_by_stem: dict[int | str, list[int]] = defaultdict(list)
        for row, image in enumerate(images):
            rows_by_stem[parse_image_id(PurePosixPath(remove_image_suffix(image.name)).name)].append(row)
        stem_rows = [rows_by_stem.get(parse_image_id(str(image_id)), []) for image_id in image_ids]
        row_by_id = {str(image.id): row for row, image in enumerate(images)}
        by_id = np.array([row_by_id.get(str(image_id), NO_IMAGE) for image_id in image_ids], np.int64)
        by_stem = np.array([rows[0] if rows else NO_IMAGE for rows in stem_rows], np.int64)
        if (source or self._detect_image_id_source(by_id[id_index], by_stem[id_index])) == "labels":
            return None
        for image_id, rows in zip(image_ids, stem_rows, strict=True):
            if len(rows) > 1:
                raise InputError(
                    f"{self.path}: image_id {image_id} is the file stem of both {images[rows[0]]} and "
                    f"{images[rows[1]]}; add a `file_name` with its directory to each result"
                )
        return [
            images[rows[0]].name if rows else str(image_id)
            for image_id, rows in zip(image_ids, stem_rows, strict=True)
        ]

    def _detect_image_id_source(self, by_id: IntArray, by_stem: IntArray) -> ImageIdSource:
        """Choose between two assignments of the detections to rows of the dataset."""
        if (by_stem == NO_IMAGE).all() or (by_stem == by_id).all():
            return "labels"
        if (by_id == NO_IMAGE).all():
            return "stems"
        iou_gain = self._compute_label_iou(by_stem) - self._compute_label_iou(by_id)
        stem_count, id_count = int((iou_gain > 0).sum()), int((iou_gain < 0).sum())
        z_score = (stem_count - id_count) / math.sqrt(max(1, stem_count + id_count))
        if abs(z_score) >= _MIN_SIGN_TEST_Z:
            return "stems" if z_score > 0 else "labels"
        ids_are_complete, stems_are_complete = NO_IMAGE not in by_id, NO_IMAGE not in by_stem
        if stems_are_complete and not ids_are_complete:
            if z_score >= 0:
                return "stems"
        elif not stem_count or (ids_are_complete and not stems_are_complete and z_score <= 0):
            return "labels"
        raise InputError(
            f"{self.path}: image_id could be the id in {self.dataset.path.name} or the number in the "
            "file name, which differ "
            f"(labels with a closer detection: {id_count:,} by id, {stem_count:,} by file name); "
            "give --image-ids labels, or --image-ids stems for results from Ultralytics or YOLOv5"
        )

    def resolve_first_class_id(
        self,
        name_by_id: Mapping[int, str],
        image_rows: IntArray,
        has_yolo_labels: bool,
        names_images: bool,
    ) -> int:
        """Return the `category_id` that the results use for the first class of `name_by_id`.

        `image_rows` has each detection's row of the dataset. `names_images` is whether the results identify
        images by name, as Ultralytics does. Raises InputError if the ids are ambiguous or otherwise shifted.
        """
        own_first = get_first_class_id(name_by_id)
        used_ids: list[int] = np.unique(self.detections.class_id).tolist()
        other_first = 1 - own_first
        if own_first not in (0, 1) or not used_ids or used_ids[0] < other_first:
            return own_first
        shifted = shift_class_ids(name_by_id, other_first)
        own_unknown, other_unknown = (len({*used_ids} - {*names}) for names in (name_by_id, shifted))
        is_possible = other_unknown < own_unknown or (
            other_unknown == own_unknown and other_first == 1 and (has_yolo_labels or names_images)
        )
        if not is_possible:
            return own_first
        own_count, other_count = self._count_class_agreements(image_rows, (name_by_id, shifted))
        if own_count > other_count:
            return own_first
        is_identified = other_unknown == 0 < own_unknown or (names_images and other_count > 0)
        if other_first == 1 and is_identified and other_count >= _MIN_AGREEMENT_RATIO * own_count:
            return other_first
        raise InputError(
            f"{self.path}: its category ids ({format_names([str(used_id) for used_id in used_ids])}) may be "
            f"shifted by one against {format_class_ids(name_by_id)}; give --first-class-id {other_first} if "
            f"they are, or --first-class-id {own_first} if not"
        )

    def _match_any_class(self, image_rows: IntArray) -> tuple[FrameBatch, Matches, IntArray]:
        """Match the detections regardless of class. Also return the batch's category ids."""
        selected = np.flatnonzero(image_rows != NO_IMAGE)
        selected = selected[np.argsort(image_rows[selected], kind="stable")]
        detections = self.detections[selected]
        classless = replace(detections, class_id=np.zeros_like(detections.class_id))
        batch = build_frame_batch(self.dataset, classless, image_rows[selected], ["detection"])
        return batch, match_batch(batch, _OVERLAP_RULE, any_class=True), detections.class_id

    def _compute_label_iou(self, image_rows: IntArray) -> FloatArray:
        """Return each label's IoU with its matched detection, or 0."""
        batch, matches, _ = self._match_any_class(image_rows)
        iou = np.zeros(len(batch.truth))
        iou[matches.label_index[matches.is_true_positive]] = matches.iou[matches.is_true_positive]
        return iou

    def _count_class_agreements(
        self, image_rows: IntArray, numberings: Collection[Mapping[int, str]]
    ) -> list[int]:
        """Count, for each of `numberings`, the detections that have the class of their matched label."""
        batch, matches, category_ids = self._match_any_class(image_rows)
        label_classes = batch.truth.class_id[matches.label_index[matches.is_true_positive]].tolist()
        pairs = list(zip(category_ids[matches.is_true_positive].tolist(), label_classes, strict=True))
        return [
            sum(names.get(category_id) == batch.classes[label_class] for category_id, label_class in pairs)
            for names in numberings
        ]


def get_first_class_id(name_by_id: Mapping[int, str]) -> int:
    """Return the lowest id of a class that is not ignored, or 0."""
    return min((category_id for category_id, name in name_by_id.items() if name), default=0)


def shift_class_ids(name_by_id: Mapping[int, str], first_class_id: int) -> dict[int, str]:
    """Shift the ids of `name_by_id` so that its first class has `first_class_id`."""
    offset = first_class_id - get_first_class_id(name_by_id)
    return {category_id + offset: name for category_id, name in name_by_id.items()}


def format_class_ids(name_by_id: Mapping[int, str]) -> str:
    """Format `name_by_id` as `1 = person, 2 = boat`."""
    return format_names([f"{category_id} = {name}" for category_id, name in name_by_id.items() if name])
