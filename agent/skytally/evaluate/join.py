"""Join labels and detections by class name, and select the classes to score.

A labelled class is never dropped without a warning: overall recall would omit its false negatives.
"""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skytally.common.errors import InputError
from skytally.common.names import format_names, normalize_name
from skytally.datasets.dataset import Dataset
from skytally.metrics.boxes import Detections, IntArray
from skytally.metrics.class_mismatch import count_class_overlaps, describe_class_mismatch
from skytally.metrics.frame_batch import FrameBatch
from skytally.schema.calibration import Matching


@dataclass(frozen=True, kw_only=True)
class DetectionSet:
    """A detector's output on labelled images. `batch` has one frame per image of `dataset`."""

    dataset: Dataset
    batch: FrameBatch
    classes: list[str]
    """The classes that the detector can report."""
    source: str
    notes: list[str]
    min_score: float = 0.0
    """Detections below this score were discarded."""
    unlabelled_frame_count: int = 0


def build_frame_batch(
    dataset: Dataset, detections: Detections, image_indices: IntArray, detector_classes: Sequence[str]
) -> FrameBatch:
    """Join `detections` with the labels of `dataset`.

    `image_indices` gives each detection's image, and `detector_classes` names the detections' class ids.
    """
    classes = list(dict.fromkeys([*dataset.classes, *detector_classes]))
    class_indices = np.array([classes.index(name) for name in detector_classes], np.int64)
    order = np.argsort(image_indices, kind="stable")
    columns = dataset.to_box_table(classes)
    return FrameBatch(
        classes=classes,
        frame_count=len(dataset.images),
        detections=replace(detections, class_id=class_indices[detections.class_id])[order],
        detection_frame=image_indices[order],
        truth=columns.truth,
        truth_frame=columns.image_index,
        truth_area_px=columns.area_px,
        truth_text=columns.text,
    )


def choose_classes(
    dataset: Dataset, detector_classes: Sequence[str], requested: Sequence[str], class_map: Mapping[str, str]
) -> list[str]:
    """Return the `requested` classes or, by default, all that are in both `dataset` and `detector_classes`.

    Raises InputError if either lacks a requested class, or if they have no class in common.
    """
    shared = [name for name in dataset.classes or detector_classes if name in detector_classes]
    selected = [
        name if name in shared else class_map.get(name, name) for name in map(normalize_name, requested)
    ]
    for name in selected:
        if not dataset.is_class_checked(name):
            raise InputError(
                f"{dataset.path}: the labels have no class {name!r}; {_suggest_class(name, dataset.classes)}"
            )
        if name not in detector_classes:
            raise InputError(f"the detector has no class {name!r}; {_suggest_class(name, detector_classes)}")
    if not shared:
        raise InputError(
            f"{dataset.path}: no class is in both the labels ({format_names(dataset.classes)}) "
            "and the detector "
            f"({format_names(detector_classes)}); --map renames a class, as in swimmer=person"
        )
    return [name for name in shared if not selected or name in selected]


def count_undetectable_objects(batch: FrameBatch, detector_classes: Sequence[str]) -> dict[str, int]:
    """Count the labelled objects of each class that is not in `detector_classes`."""
    counts = zip(batch.classes, batch.count_objects().tolist(), strict=True)
    return {name: count for name, count in counts if count and name not in detector_classes}


def check_undetectable_classes(
    batch: FrameBatch, detector_classes: Sequence[str], scored_classes: Sequence[str] = ()
) -> list[str]:
    """Return a warning if `batch` has labelled objects of classes that are not in `detector_classes`."""
    if not (counts := count_undetectable_objects(batch, detector_classes)):
        return []
    consequence = (
        "so they are false negatives" if counts.keys() & scored_classes else "and no metric counts them"
    )
    descriptions = [f"{name} ({count:,})" for name, count in counts.items()]
    return [
        f"The detector has no class for these labelled objects, {consequence}: {format_names(descriptions)}. "
        "--map renames a class, as in swimmer=person."
    ]


def check_classes_agree(
    batch: FrameBatch, scored_classes: Sequence[str], matching: Matching, dataset: Dataset
) -> None:
    """Raise InputError if the class ids of the detections appear to disagree with those of the labels."""
    if cause := describe_class_mismatch(count_class_overlaps(batch, set(scored_classes), matching)):
        raise InputError(f"{dataset.path}: {cause}")


def _suggest_class(name: str, names: Sequence[str]) -> str:
    close_matches = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
    return (
        f"did you mean {close_matches[0]!r}?"
        if close_matches
        else f"the classes are {format_names(names)}. --map renames a class"
    )
