"""Decode a model's output tensors to candidates, and apply non-maximum suppression (NMS).

- Boxes are xyxy, in pixels of the model's input.
- Each class is decoded independently, so its candidates do not depend on which other classes are selected.
- Only boxes whose score reaches `min_score` are decoded.
- A NaN score passes the score filter, so that the detector can reject the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from skytally.detector.session import Array, OutputTensors
from skytally.metrics.boxes import Detections, FloatArray, IntArray

STRIDES = (8, 16, 32)
STRIDE_SETS = (STRIDES, (4, *STRIDES), (*STRIDES, 64))
_MAX_EXPONENT = 30


class OutputLayoutError(ValueError):
    """The output values contradict the layout that the decoder assumes."""


@dataclass(frozen=True, slots=True)
class DecodeOptions:
    class_indices: IntArray
    """The model's class indices to decode."""
    min_score: float
    input_width: int
    input_height: int
    batch_size: int


OutputDecoder = Callable[[OutputTensors, DecodeOptions], Detections]


def get_first_output(outputs: OutputTensors) -> Array:
    return next(iter(outputs.values()))


def decode_yolov8(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode a (4 + classes) × anchors tensor: cx, cy, w, h in pixels, then the class scores."""
    return _decode_columns(get_first_output(outputs), options)


def decode_transposed_yolov8(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode the transpose of the YOLOv8 layout: anchors × (4 + classes)."""
    return _decode_columns(get_first_output(outputs).T, options)


def decode_yolov9_main_head(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode the last of several heads in the YOLOv8 layout. The earlier, auxiliary ones serve training."""
    return _decode_columns([output for output in outputs.values() if output.ndim == 2][-1], options)


def decode_boxes_and_scores(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode two outputs: anchors × 4 (xyxy in pixels), and anchors × classes."""
    boxes, class_scores = get_boxes_and_scores(outputs)
    anchors, scores, class_indices = _filter_by_score(class_scores.T[options.class_indices], options)
    return Detections(boxes[anchors].astype(np.float64), scores, class_indices)


def decode_yolov5(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode an anchors × (5 + classes) tensor: cx, cy, w, h in pixels, objectness, then the class scores."""
    _, boxes, scores, class_indices = _filter_with_objectness(get_first_output(outputs), options)
    return Detections(_convert_to_xyxy(boxes), scores, class_indices)


def decode_yolox(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode the YOLOv5 layout with raw boxes: offsets from the grid cell and log sizes, in strides."""
    anchors, boxes, scores, class_indices = _filter_with_objectness(get_first_output(outputs), options)
    cells = build_anchor_grid(options.input_height, options.input_width)[anchors]
    centers, sizes = boxes[:, :2] + cells[:, :2], np.exp(np.minimum(boxes[:, 2:], _MAX_EXPONENT))
    return Detections(_convert_to_xyxy(np.hstack([centers, sizes]) * cells[:, 2:]), scores, class_indices)


def decode_xyxy_rows(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode top-k rows of x1, y1, x2, y2 in pixels, score and class index."""
    tensor = get_first_output(outputs)
    return _filter_top_k(tensor[:, :4], tensor[:, 4], tensor[:, 5], options)


def decode_indexed_rows(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode rows of batch index, x1, y1, x2, y2 in pixels, class index and score.

    Raises OutputLayoutError if an index is invalid. The output for a blank image has no rows, so the
    column order cannot be verified when the model is loaded.
    """
    tensor = get_first_output(outputs)
    if (tensor[:, [0, 5]] % 1 > 0).any():
        raise OutputLayoutError("its batch or class indices are not integers")
    if ((tensor[:, 0] < 0) | (tensor[:, 0] >= options.batch_size)).any():
        raise OutputLayoutError(f"its first column is not a batch index below {options.batch_size}")
    tensor = tensor[~(tensor[:, 0] > 0)]
    return _filter_top_k(tensor[:, 1:5], tensor[:, 6], tensor[:, 5], options)


def decode_cxcywh_rows(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode top-k rows of normalized cx, cy, w, h, score and class index."""
    tensor = get_first_output(outputs)
    return _filter_top_k(_denormalize_boxes(tensor[:, :4], options), tensor[:, 4], tensor[:, 5], options)


def decode_separate_outputs(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode top-k results in the three outputs `boxes` (xyxy in pixels), `scores` and `labels`."""
    return _filter_top_k(outputs["boxes"], outputs["scores"], outputs["labels"], options)


def decode_query_scores(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode a queries × (4 + classes) tensor: normalized cx, cy, w, h, then the class scores."""
    tensor = get_first_output(outputs)
    return _decode_queries(tensor[:, :4], tensor[:, 4:], options)


def decode_sigmoid_logits(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode per-query boxes and logits, with a sigmoid for each class."""
    boxes, logits = get_boxes_and_logits(outputs)
    return _decode_queries(boxes, 0.5 + 0.5 * np.tanh(logits.astype(np.float64) / 2), options)


def decode_softmax_logits(outputs: OutputTensors, options: DecodeOptions) -> Detections:
    """Decode per-query boxes and logits, with a softmax over the classes."""
    boxes, logits = get_boxes_and_logits(outputs)
    exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return _decode_queries(boxes, exponentials / exponentials.sum(axis=1, keepdims=True), options)


def get_boxes_and_logits(outputs: OutputTensors) -> tuple[Array, Array]:
    if "dets" in outputs:
        return outputs["dets"], outputs["labels"]
    return outputs["pred_boxes"], outputs["logits"]


def get_boxes_and_scores(outputs: OutputTensors) -> tuple[Array, Array]:
    """Return the boxes and the class scores of two outputs, whose names and order differ between exports."""
    first, second = outputs.values()
    # With four classes the shapes are equal; only pixel coordinates exceed 1.
    is_swapped = second.max() > first.max() if first.shape == second.shape else first.shape[1] != 4
    return (second, first) if is_swapped else (first, second)


@lru_cache(maxsize=8)
def build_anchor_grid(height: int, width: int, strides: tuple[int, ...] = STRIDES) -> IntArray:
    """Return the column, row and stride of each cell of a `height` × `width` input, in YOLO anchor order."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-height // stride), -(-width // stride))).reshape(2, -1)
        levels.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    return np.concatenate(levels)


def apply_nms(detections: Detections, iou_threshold: float) -> Detections:
    """Apply greedy per-class non-maximum suppression, with no limit on the input or output count.

    Only a higher-scoring box suppresses another, so lowering `min_score` never changes the boxes above it.
    """
    if len(detections) < 2:
        return detections
    xyxy = detections.xyxy
    xywh = np.concatenate([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]], axis=1)
    kept_rows = []
    for class_id in set(detections.class_id.tolist()):
        rows = np.flatnonzero(detections.class_id == class_id)
        kept = cv2.dnn.NMSBoxes(xywh[rows].tolist(), detections.score[rows].tolist(), 0.0, iou_threshold)
        kept_rows.append(rows[np.asarray(kept, np.int64).ravel()])
    return detections[np.sort(np.concatenate(kept_rows))]


def _decode_columns(tensor: Array, options: DecodeOptions) -> Detections:
    anchors, scores, class_indices = _filter_by_score(tensor[4 + options.class_indices], options)
    return Detections(_convert_to_xyxy(tensor[:4, anchors].T), scores, class_indices)


def _filter_by_score(scores: Array, options: DecodeOptions) -> tuple[IntArray, FloatArray, IntArray]:
    """Return the anchor, score and class index of each entry of `scores` that reaches `min_score`.

    `scores` has a row for each of `options.class_indices` and a column for each anchor.
    """
    scores = scores.astype(np.float32, copy=False)
    rows, anchors = np.divmod(np.flatnonzero(~(scores < options.min_score)), max(1, scores.shape[1]))
    return anchors, scores[rows, anchors].astype(np.float64), options.class_indices[rows]


def _filter_with_objectness(
    tensor: Array, options: DecodeOptions
) -> tuple[IntArray, FloatArray, FloatArray, IntArray]:
    """Return the anchor, box, score and class index wherever objectness × class score reaches `min_score`."""
    anchors = np.flatnonzero(~(tensor[:, 4].astype(np.float32) < options.min_score))
    rows = tensor[anchors].astype(np.float64)
    kept, scores, class_indices = _filter_by_score(rows[:, 5 + options.class_indices].T * rows[:, 4], options)
    return anchors[kept], rows[kept, :4], scores, class_indices


def _decode_queries(boxes: Array, class_scores: Array, options: DecodeOptions) -> Detections:
    queries, scores, class_indices = _filter_by_score(class_scores.T[options.class_indices], options)
    return Detections(_denormalize_boxes(boxes[queries], options), scores, class_indices)


def _filter_top_k(xyxy: Array, scores: Array, class_indices: Array, options: DecodeOptions) -> Detections:
    """Filter top-k rows by score only: the detector needs all classes to check whether the output is full."""
    scores = np.where(np.isfinite(class_indices), scores.astype(np.float64), np.nan)
    kept = ~((scores < options.min_score) | (scores == 0))  # rows with a score of 0 are padding
    return Detections(
        xyxy[kept].astype(np.float64), scores[kept], np.nan_to_num(class_indices[kept]).astype(np.int64)
    )


def _denormalize_boxes(normalized_cxcywh: Array, options: DecodeOptions) -> FloatArray:
    width, height = options.input_width, options.input_height
    return _convert_to_xyxy(normalized_cxcywh) * (width, height, width, height)


def _convert_to_xyxy(cxcywh: Array) -> FloatArray:
    boxes = cxcywh.astype(np.float64)
    centers, half_sizes = boxes[:, :2], boxes[:, 2:] / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)
