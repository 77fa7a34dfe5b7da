"""Read a model's class names, and map its class indices to the classes that the user selected.

Classes are identified by name, never by index, because indices differ between models and datasets.
"""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from skytally.common.names import format_names, normalize_name
from skytally.detector.decode import get_first_output
from skytally.detector.families import ModelFamily
from skytally.detector.family_detection import count_output_classes
from skytally.detector.session import ModelSession, OutputTensors
from skytally.metrics.boxes import IntArray

MAX_CLASSES = 10_000
UNSELECTED = -1
COCO_KEYWORD = "coco"

_COCO_NAMES_BY_ID = """,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,
fire hydrant,,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,
backpack,umbrella,,,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,
skateboard,surfboard,tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,
broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,
remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,
hair drier,toothbrush"""

COCO_91 = [name.strip() for name in _COCO_NAMES_BY_ID.split(",")]
"""COCO class names indexed by category id, as in DETR and RF-DETR. Unused ids have empty names."""
COCO_80 = [name for name in COCO_91 if name]


class _RfDetrMetadata(msgspec.Struct):
    class_id_to_name: dict[int, str] = {}


@dataclass(frozen=True)
class ClassMapping:
    """The mapping from a model's class indices to the class ids that a detector reports."""

    selected_names: list[str]
    """The reported class names, indexed by class id."""
    model_indices: IntArray
    """The model's class indices that map to a selected class."""
    class_ids: IntArray
    """For each of the model's class indices, an index into `selected_names`, or UNSELECTED."""
    renamed: dict[str, str]
    has_merged_classes: bool
    """Whether two model classes map to one name, so that an object can be reported twice under it."""


def expand_class_names(names: Sequence[str]) -> list[str]:
    """Normalize the `names` of the settings. The single name `coco` stands for COCO's 80 classes."""
    normalized = [normalize_name(name) for name in names]
    return COCO_80 if normalized == [COCO_KEYWORD] else normalized


def read_class_names(session: ModelSession) -> list[str]:
    """Return the class names in the model's metadata, by class index. An unused index has an empty name.

    Raises InputError if the metadata is invalid.
    """
    declared: Any = session.parse_metadata("names") or []
    try:
        if not declared and (text := session.metadata.get("rfdetr_inference")):
            declared = msgspec.json.decode(text, type=_RfDetrMetadata).class_id_to_name
        indexed = dict(enumerate(declared)) if isinstance(declared, list | tuple) else declared
        names = msgspec.convert(indexed, dict[int, str | int], strict=False)
    except msgspec.DecodeError as error:
        raise session.build_error(f"its class names cannot be parsed ({error}): specify --names") from error
    if invalid_indices := [index for index in names if not 0 <= index < MAX_CLASSES]:
        raise session.build_error(
            f"class index {invalid_indices[0]} must be at least 0 and below the limit of {MAX_CLASSES}"
        )
    return [normalize_name(str(names.get(index, ""))) for index in range(max(names, default=-1) + 1)]


def read_class_aliases(session: ModelSession) -> dict[str, str]:
    """Return the class map in the model's `aliases` metadata. Raises InputError if it is invalid."""
    try:
        aliases = msgspec.convert(session.parse_metadata("aliases") or {}, dict[str, str])
    except msgspec.ValidationError as error:
        raise session.build_error(f"its `aliases` metadata is not a map of names: {error}") from error
    return normalize_class_map(aliases)


def normalize_class_map(class_map: Mapping[str, str]) -> dict[str, str]:
    return {normalize_name(old_name): normalize_name(new_name) for old_name, new_name in class_map.items()}


def infer_coco_names(session: ModelSession, family: ModelFamily, outputs: OutputTensors) -> list[str]:
    """Return the COCO class names if the model has as many classes as COCO, else raise InputError."""
    class_count = count_output_classes(family, outputs)
    if class_count is None:
        # A top-k output has no class axis, but its hundreds of low-score rows span most class indices.
        # Indexed rows exist only for detected objects, so a blank image gives none.
        class_indices = outputs["labels"] if "labels" in outputs else get_first_output(outputs)[:, 5]
        if len(COCO_80) / 2 <= class_indices.max(initial=0) < len(COCO_80):
            return COCO_80
    for names in (COCO_80, COCO_91):
        if class_count == len(names):
            return names
    subject = "its classes" if class_count is None else f"its {class_count} classes"
    raise session.build_error(
        f"it does not name {subject}: specify --names, in class index order, or --names {COCO_KEYWORD}"
    )


def build_class_mapping(
    session: ModelSession, names: Sequence[str], class_map: Mapping[str, str], requested_names: Sequence[str]
) -> ClassMapping:
    """Rename the model's `names` by `class_map`, and select `requested_names` (all classes if empty).

    An optimized model offers only the classes that its accuracy check covered.
    Raises InputError if a requested class is unavailable, or if no class has a name.
    """
    mapped_names = [class_map.get(name, name) for name in names]
    name_pairs = list(zip(names, mapped_names, strict=True))
    optimization = session.file.optimization
    validated = set(optimization.classes if optimization and optimization.classes else names)
    available = list(dict.fromkeys(new for old, new in name_pairs if old and old in validated))
    requested = {
        name if name in available else class_map.get(name, name)
        for name in map(normalize_name, requested_names)
    }
    if missing := sorted(requested - set(available)):
        similar = difflib.get_close_matches(missing[0], available, n=1, cutoff=0.7)
        hint = (
            f"did you mean {similar[0]!r}?"
            if similar
            else f"it has {format_names(available)}. --map renames a class"
        )
        raise session.build_error(f"it has no class {missing[0]!r}; {hint}")
    selected_names = [name for name in available if not requested or name in requested]
    if not selected_names:
        raise session.build_error("all its class names are empty: specify --names")
    id_by_name = {name: class_id for class_id, name in enumerate(selected_names)}
    class_ids = np.array([id_by_name.get(name, UNSELECTED) for name in mapped_names], np.int64)
    nonempty_names = [name for name in mapped_names if name]
    return ClassMapping(
        selected_names,
        np.flatnonzero(class_ids != UNSELECTED),
        class_ids,
        renamed={old: new for old, new in name_pairs if old != new},
        has_merged_classes=len(set(nonempty_names)) < len(nonempty_names),
    )
