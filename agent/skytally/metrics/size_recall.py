"""Recall as a function of object size: the square root of a box's area, in pixels at the model's input."""

import math
import re

import numpy as np

from skytally.metrics.boxes import BoolArray, FloatArray
from skytally.schema.calibration import Pipeline, SizeBin

MAX_BIN_COUNT = 8
MIN_OBJECTS_PER_BIN = 30
DETR_SHORT_SIDE_PX, DETR_MAX_LONG_SIDE_PX = 800, 1333


def parse_input_size(pipeline: Pipeline) -> tuple[int, int] | None:
    """Return the width and height of the model's input, or None if `pipeline` resizes by the short side."""
    match = re.search(r"([1-9]\d{0,5})×([1-9]\d{0,5})$", pipeline.preprocessing)
    return (int(match[1]), int(match[2])) if match else None


def compute_input_scale(pipeline: Pipeline, frame_size: tuple[int, int]) -> float:
    """Return the model input's pixels per pixel of a frame of `frame_size`. With tiling, that of a tile."""
    width, height = frame_size
    if pipeline.tiling:
        width, height = min(width, pipeline.tiling.size_px), min(height, pipeline.tiling.size_px)
    input_size = parse_input_size(pipeline)
    if input_size is None:
        return min(DETR_SHORT_SIDE_PX / min(width, height), DETR_MAX_LONG_SIDE_PX / max(width, height))
    scales = input_size[0] / width, input_size[1] / height
    return math.sqrt(math.prod(scales)) if "stretch" in pipeline.preprocessing else min(scales)


def bin_recall_by_size(sizes_px: FloatArray, is_found: BoolArray) -> list[SizeBin]:
    """Return equally populated bins of the objects with `sizes_px`, in ascending order of size."""
    bin_count = min(MAX_BIN_COUNT, max(1, len(sizes_px) // MIN_OBJECTS_PER_BIN))
    return [
        SizeBin(round(float(np.median(sizes_px[rows])), 2), int(is_found[rows].sum()), len(rows))
        for rows in np.array_split(np.argsort(sizes_px, kind="stable"), bin_count)
        if len(rows)
    ]
