"""Determine a model's family from its metadata, its tensor names and the outputs of one warm-up run.

The wrong family yields plausible boxes at wrong positions, so an ambiguous model requires --family. An error
suggests only families that pass every check, and never one that merely has the right shapes.
"""

from typing import Any

import numpy as np

from skytally.common.errors import InputError
from skytally.common.files import read_bytes
from skytally.common.names import normalize_name
from skytally.detector.builtin_nms import NmsLimits, read_nms_limits
from skytally.detector.decode import (
    STRIDE_SETS,
    build_anchor_grid,
    get_boxes_and_logits,
    get_boxes_and_scores,
    get_first_output,
)
from skytally.detector.families import FAMILIES, FAMILY_ALIASES, ModelFamily
from skytally.detector.output_checks import filter_by_input_range, find_value_error, has_raw_grid_offsets
from skytally.detector.session import ModelSession, OutputTensors

_DEFAULT_BUILTIN_MIN_SCORE = 0.25
_DETR_COCO_LOGIT_COUNT = 92
_COCO_CLASS_COUNT = 80
_DFL_CHANNEL_COUNT = 64
_SUPER_GRADIENTS_NMS_OUTPUT = "graph2_flat_predictions"  # YOLOv7's columns, but with score and class swapped
# Exports with other preprocessing or columns have the same shapes, such as DAMO-YOLO and decoded YOLOX.
_FAMILIES_WITH_COMMON_SHAPES = ("yolov8-transposed", "yolo-nas")
_EXPORT_ADVICE = "Export it in a layout that docs/models.md lists, with boxes in pixels"


def detect_family(
    session: ModelSession, outputs: OutputTensors, requested_family: str | None, class_name_count: int
) -> ModelFamily:
    """Return `requested_family` if it is consistent with `outputs`, or infer the family if it is None.

    `class_name_count` is the number of class names from the file or the user, 0 if there are none.
    Raises InputError if the family is unknown, inconsistent or ambiguous.
    """
    _check_task(session, outputs)
    signature = session.format_signature()
    compatible = [family for family in FAMILIES.values() if _has_compatible_shapes(family, session, outputs)]
    if not compatible:
        raise session.build_error(f"not a detector of a known family: {signature}. {_EXPORT_ADVICE}")
    if requested_family:
        name = FAMILY_ALIASES.get(normalize_name(requested_family), normalize_name(requested_family))
        if name not in FAMILIES:
            raise InputError(f"--family {requested_family} is unknown: choose from {', '.join(FAMILIES)}")
        if FAMILIES[name] not in compatible:
            raise session.build_error(f"{signature}, which is incompatible with --family {name}")
    else:
        name = _infer_family_name(session, outputs, class_name_count)
        if FAMILIES.get(name) not in compatible or name in _FAMILIES_WITH_COMMON_SHAPES:
            plausible = _select_plausible_families(compatible, session, outputs, class_name_count)
            if name not in plausible:
                raise session.build_error(
                    f"{signature}, and its metadata does not identify the family: "
                    f"specify --family, one of {', '.join(plausible)}"
                )
    family = FAMILIES[name]
    if error := find_value_error(family, session, outputs) or _find_class_count_error(
        family, outputs, class_name_count
    ):
        raise session.build_error(f"{signature}; decoded as {name}, {error}")
    return family


def _select_plausible_families(
    compatible: list[ModelFamily], session: ModelSession, outputs: OutputTensors, class_name_count: int
) -> list[str]:
    """Return the names of the `compatible` families that pass every check. Raises InputError if none does."""
    signature = session.format_signature()
    value_errors = [find_value_error(family, session, outputs) for family in compatible]
    families = [family for family, error in zip(compatible, value_errors, strict=True) if not error]
    cause = (
        "it expects another range of pixel values" if families else ", or ".join(dict.fromkeys(value_errors))
    )
    if not (families := filter_by_input_range(families, session, outputs)):
        raise session.build_error(
            f"not a detector of a known family: {signature}, "
            f"but in the known layouts of that shape {cause}. {_EXPORT_ADVICE}"
        )
    count_errors = {
        family.name: _find_class_count_error(family, outputs, class_name_count) for family in families
    }
    if all(count_errors.values()):
        raise session.build_error(f"{signature}; {next(iter(count_errors.values()))}")
    return [name for name, error in count_errors.items() if not error]


def _check_task(session: ModelSession, outputs: OutputTensors) -> None:
    """Raise InputError if the metadata or an output shows a task other than detection."""
    if (task := session.metadata.get("task", "detect")) != "detect":
        raise session.build_error(f"not a detector: it was exported for the task {task[:40]!r}")
    query_counts = {
        len(outputs[name]) for name in ("dets", "pred_boxes") if name in outputs and outputs[name].ndim
    }
    for name, output in outputs.items():
        is_map_per_query = output.ndim == 3 and len(output) in query_counts
        if is_map_per_query or "mask" in name.lower() or "keypoint" in name.lower():
            raise session.build_error(
                f"not a detector: its output {name} {list(session.output_shapes[name])} holds segmentation "
                "masks or keypoints. Export a detection model"
            )


def _find_class_count_error(family: ModelFamily, outputs: OutputTensors, class_name_count: int) -> str:
    class_count = count_output_classes(family, outputs)
    max_unnamed_count = 1 if family.name == "rf-detr" else 0  # RF-DETR is trained with an unused last class
    if (
        class_count is None
        or not class_name_count
        or 0 <= class_count - class_name_count <= max_unnamed_count
    ):
        return ""
    return f"it has {class_count} classes, but {class_name_count} are named (check --names)"


def count_output_classes(family: ModelFamily, outputs: OutputTensors) -> int | None:
    """Return the size of the class axis of `outputs`, or None for a top-k layout, which has no such axis."""
    match family.layout:
        case "columns" | "multi_head":
            return len(get_first_output(outputs)) - 4
        case "queries" | "transposed" | "objectness":
            return int(get_first_output(outputs).shape[1]) - (5 if family.layout == "objectness" else 4)
        case "boxes_and_scores":
            return int(get_boxes_and_scores(outputs)[1].shape[1])
        case "logits" | "background_logits":
            return int(get_boxes_and_logits(outputs)[1].shape[1]) - (family.layout == "background_logits")
    return None


def get_builtin_limits(session: ModelSession, family: ModelFamily) -> NmsLimits:
    """Return the limits beyond which the model's own graph discards detections."""
    if family.layout == "indexed_rows":
        return read_nms_limits(read_bytes(session.file.path))
    if not family.has_top_k_output:
        return NmsLimits()
    row_count = next(iter(session.output_shapes.values()))[1]
    if family.name != "yolo-nms":
        return NmsLimits(max_box_count=row_count)
    declared = _read_export_arguments(session).get("conf")
    if isinstance(declared, float) and 0 <= declared <= 1:
        return NmsLimits(declared, row_count)
    return NmsLimits(_DEFAULT_BUILTIN_MIN_SCORE, row_count)


def _read_export_arguments(session: ModelSession) -> dict[str, Any]:
    arguments = session.parse_metadata("args")
    return arguments if isinstance(arguments, dict) else {}


def _has_compatible_shapes(family: ModelFamily, session: ModelSession, outputs: OutputTensors) -> bool:
    """Return whether the decoder of `family` accepts the names and shapes of `outputs`."""
    if session.has_indexed_rows or family.layout == "indexed_rows":
        is_yolov7 = session.has_indexed_rows and _SUPER_GRADIENTS_NMS_OUTPUT not in outputs
        return is_yolov7 and family.layout == "indexed_rows"
    shapes = {name: output.shape for name, output in outputs.items()}
    match family.layout, shapes:
        case "separate", {"boxes": (box_count, 4), "scores": (score_count,), "labels": (label_count,)}:
            return bool(box_count == score_count == label_count)
        case _, {"dets": (box_count, 4), "labels": (query_count, _)}:
            return family.name == "rf-detr" and box_count == query_count
        case "logits" | "background_logits", {"pred_boxes": (box_count, 4), "logits": (query_count, _)}:
            return bool(box_count == query_count)
    main_shape, *other_shapes = shapes.values()
    if len(main_shape) != 2:
        return False
    row_count, column_count = map(int, main_shape)
    if family.layout == "boxes_and_scores":
        has_same_rows = [shape[:-1] for shape in other_shapes] == [(row_count,)]
        return (
            has_same_rows
            and 4 in (column_count, other_shapes[0][1])
            and row_count > 0
            and "logits" not in shapes
        )
    if (main_shape in other_shapes) != (family.layout == "multi_head"):
        return False
    # Older exports append the raw grid of each pyramid level: per anchor (YOLOv5) or per cell (YOLOv9).
    level_channel_count = _DFL_CHANNEL_COUNT + row_count - 4
    if not all(
        shape == main_shape or len(shape) == 4 or (len(shape) == 3 and shape[0] == level_channel_count)
        for shape in other_shapes
    ):
        return False
    if family.name == "yolox":
        return column_count > 5 and row_count == len(build_anchor_grid(session.height, session.width))
    return {
        "columns": row_count > 4 and (column_count > 6 or session.file.optimization is not None),
        "multi_head": row_count > 4 and column_count > 6,
        "transposed": column_count > 4 and _is_cell_count(session, row_count),
        "objectness": column_count > 5,
        "rows": column_count == 6,
        "queries": column_count > 4,
    }.get(family.layout, False)


def _infer_family_name(session: ModelSession, outputs: OutputTensors, class_name_count: int) -> str:
    """Return the name of the family that the model identifies unambiguously, or ""."""
    markers = session.file.family_markers
    if session.has_indexed_rows:
        return "yolov7-end2end"
    if _has_compatible_shapes(FAMILIES["yolov9-dual"], session, outputs) and _is_cell_count(
        session, get_first_output(outputs).shape[1]
    ):
        return "yolov9-dual"
    if _has_compatible_shapes(FAMILIES["yolo-nas"], session, outputs) and "dets" not in outputs:
        return "yolo-nas"
    if "scores" in outputs:
        return "deim-imagenet" if "dinov3" in markers else "deim"
    if "dets" in outputs or "rfdetr_inference" in session.metadata:
        return "rf-detr"
    if "logits" in outputs:
        if "enc_score_head" in markers:
            return "hf-rtdetr"
        # Conditional and Deformable DETR have the same classifier name, but use a sigmoid.
        is_original_detr = (
            markers == {"class_labels_classifier"} or outputs["logits"].shape[-1] == _DETR_COCO_LOGIT_COUNT
        )
        return "detr" if is_original_detr else ""
    return _infer_from_ultralytics_metadata(session, outputs, class_name_count) or _infer_from_anchor_count(
        session, outputs, class_name_count
    )


def _infer_from_ultralytics_metadata(
    session: ModelSession, outputs: OutputTensors, class_name_count: int
) -> str:
    tensor = get_first_output(outputs)
    description = " ".join(session.metadata.get(key, "") for key in ("head", "description")).lower()
    if "rtdetr" in description.replace("-", ""):
        # With two classes both layouts have six columns; only a column of class indices is all integers.
        is_top_k = tensor.shape[1] == 6 and (class_name_count != 2 or bool(np.all(tensor[:, 5] % 1 == 0)))
        return "ultralytics-rtdetr-rows" if is_top_k else "ultralytics-rtdetr"
    if tensor.shape[1] == 6 and _read_export_arguments(session).get("nms"):
        return "yolo-nms"
    if tensor.shape[1] == 6 and (session.metadata.get("end2end") == "True" or "v10" in description):
        return "yolo-end2end"
    return "yolov8" if "names" in session.metadata and len(tensor) == 4 + class_name_count else ""


def _infer_from_anchor_count(session: ModelSession, outputs: OutputTensors, class_name_count: int) -> str:
    """Identify a YOLO family by its one or three results per grid cell, which no top-k output has."""
    tensor = get_first_output(outputs)
    row_count, column_count = tensor.shape
    if _is_cell_count(session, column_count) and (
        row_count <= column_count or not _is_cell_count(session, row_count)
    ):
        return "yolov8"
    if _is_cell_count(session, row_count) and column_count == 4 + (class_name_count or _COCO_CLASS_COUNT):
        return "yolov8-transposed"
    if _is_cell_count(session, row_count / 3):
        return "yolov5"
    # A decoded YOLOX output is indistinguishable from those of families with other preprocessing.
    return "yolox" if has_raw_grid_offsets(tensor) else ""


def _is_cell_count(session: ModelSession, count: float) -> bool:
    return any(
        count == len(build_anchor_grid(session.height, session.width, strides)) for strides in STRIDE_SETS
    )
