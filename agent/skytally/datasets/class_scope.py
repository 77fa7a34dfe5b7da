"""Compares the classes of a label file with those of the detector.

- A class that the file lacks was never checked for, so its detections are not false positives.
- Labels of a class that the detector lacks are false negatives, unless the user selected the classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from skytally.common.errors import InputError
from skytally.common.names import format_names
from skytally.datasets.dataset import Dataset, LabelledImage


@dataclass(frozen=True)
class ClassScope:
    """The classes that only one of the label file and the detector has."""

    unscored: list[str]
    """Detector classes that the label file lacks."""
    undetected: list[str]
    """Labelled classes that the detector lacks and that are scored as false negatives."""
    notes: list[str]


def compute_class_scope(
    dataset: Dataset, detector_classes: Sequence[str], *, classes_selected: bool
) -> ClassScope:
    """Compare `dataset` with `detector_classes`. Raises InputError if they have no class in common."""
    unscored = [name for name in detector_classes if not dataset.is_class_checked(name)]
    if len(unscored) == len(detector_classes):
        raise InputError(
            f"{dataset.path}: its classes ({format_names(dataset.classes)}) are not the detector's "
            f"({format_names(detector_classes)}); pair them with --map, as in --map swimmer=person"
        )
    notes = [f"{dataset.path.name} has no class {format_names(unscored)}: logged, and not scored."] * bool(
        unscored
    )
    occurring_classes = {name for image in dataset.images for name in get_object_classes(image)}
    if undetected_classes := [
        name for name in dataset.classes if name in occurring_classes and name not in detector_classes
    ]:
        consequence = "are left out" if classes_selected else "count as missed"
        notes.append(
            f"Labels of {format_names(undetected_classes)} {consequence}, as the detector has no such class; "
            "--map renames a class."
        )
    return ClassScope(unscored, [] if classes_selected else undetected_classes, notes)


def get_object_classes(image: LabelledImage) -> set[str]:
    """Return the classes of the boxes in `image` that are neither ignored nor difficult."""
    return {box.name for box in image.boxes if not (box.ignore or box.difficult)}
