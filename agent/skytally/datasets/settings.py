"""Label settings, in a separate module so that command-line parsing imports few dependencies."""

from typing import Literal, get_args

from skytally.common.errors import InputError

LabelFormat = Literal[
    "coco",
    "yolo",
    "yolo-pose",
    "yolo-polygon",
    "voc",
    "cvat",
    "label-studio",
    "labelme",
    "createml",
    "auair",
    "mot",
    "visdrone",
    "dota",
    "csv",
    "retinanet",
]
"""`yolo-pose` and `yolo-polygon` state what a YOLO row with more than five numbers contains."""

UnlistedImages = Literal["empty", "unchecked"]
"""`empty`: unlisted images contain no objects. `unchecked`: the listed images are an unbiased sample."""


def check_label_format(label_format: str | None, has_labels: bool = True) -> None:
    """Raise InputError if `label_format` is not a `LabelFormat`, or has no labels to apply to."""
    if label_format not in (None, *get_args(LabelFormat)):
        raise InputError(
            f"label_format must be one of {', '.join(get_args(LabelFormat))}, got {label_format!r}"
        )
    if label_format and not has_labels:
        raise InputError("--label-format needs --labels")


def check_unlisted_images(mode: str | None, has_labels: bool = True) -> None:
    """Raise InputError if `mode` is not a valid `unlisted_images` value, or has no labels to apply to."""
    if mode not in (None, *get_args(UnlistedImages)):
        raise InputError(f"unlisted_images must be 'empty' or 'unchecked', got {mode!r}")
    if mode and not has_labels:
        raise InputError("--unlisted-images needs --labels")
