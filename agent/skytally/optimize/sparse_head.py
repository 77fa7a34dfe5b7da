"""The "sparse head" transform for YOLOv8 and its successors.

The new head scores only the selected classes, and decodes only the cells that reach the minimum score.

- The minimum score is a graph input, not a constant, so any threshold remains possible.
- The box branch also runs only on those cells and their receptive fields.
- An end-to-end or `nms=True` export loses its fixed-length output, so it can no longer overflow.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from skytally.detector.session import MIN_SCORE_INPUT, Array
from skytally.metrics.boxes import IntArray
from skytally.optimize.detection_head import HeadLevel, are_tensors_close, find_head_levels
from skytally.optimize.graph import (
    NCHW_TO_NHWC,
    Graph,
    TransformNotApplicableError,
    get_attributes,
    make_value_info,
    to_int64,
)

_OUTPUT_NAME = "candidates"
_SAME_PADDING_3X3 = {"group": 1, "strides": [1, 1], "dilations": [1, 1], "pads": [1, 1, 1, 1]}
_DISTANCES_TO_XYWH = np.array([[-0.5, 0, 1, 0], [0, -0.5, 0, 1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]], np.float32)


def build_sparse_head(
    graph: Graph, class_count: int, class_indices: IntArray, feed: dict[str, Array]
) -> Graph:
    """Return a copy of `graph` with a sparse head for `class_indices` of its `class_count` classes.

    The output has the shape [1, 4 + len(class_indices), candidates]: box centre, box size and scores. Raises
    TransformNotApplicableError if it does not reproduce the original's dense output on `feed`.
    """
    levels = find_head_levels(graph)
    dense_shape = (1, 4 + class_count, sum(level.cell_count for level in levels))
    dense_names = [name for name, shape in graph.infer_shapes().items() if shape == dense_shape]
    if dense_names and all(len(level.convolutions) == 2 for level in levels):
        ((expected,),) = graph.compute_tensors(dense_names[-1:], [feed])
        for is_box_first in (True, False):
            branches = [level.convolutions[:: 1 if is_box_first else -1] for level in levels]
            widths = {tuple(len(graph.constants[node.input[1]]) for node in pair) for pair in branches}
            if all(box_width % 4 == 0 and score_width == class_count for box_width, score_width in widths):
                sparse = _replace_head(graph, levels, branches, class_indices)
                unfiltered_feed = feed | {MIN_SCORE_INPUT: np.zeros(1, np.float32)}
                ((actual,),) = sparse.compute_tensors([_OUTPUT_NAME], [unfiltered_feed])
                if _matches_dense_output(expected[0], actual[0], class_indices):
                    return sparse
    raise TransformNotApplicableError("the detection head does not have the YOLOv8 layout")


def _matches_dense_output(dense: Array, sparse: Array, class_indices: IntArray) -> bool:
    """Compare boxes and scores. The boxes of `dense` may be centre and size, or corners."""
    corners = np.concatenate([sparse[:2] - sparse[2:4] / 2, sparse[:2] + sparse[2:4] / 2])
    boxes_match = are_tensors_close(dense[:4], sparse[:4]) or are_tensors_close(dense[:4], corners)
    return boxes_match and are_tensors_close(dense[4 + class_indices], sparse[4:])


def _replace_head(
    graph: Graph, levels: list[HeadLevel], branches: list[list[NodeProto]], class_indices: IntArray
) -> Graph:
    """Build the sparse graph. `branches` holds each level's final box and score convolutions, in order."""
    input_height = graph.infer_shapes()[graph.image_input][2]
    graph = graph.copy()
    graph.inputs.append(make_value_info(MIN_SCORE_INPUT, np.float32, [1]))
    level_outputs = []
    for level, (box_node, score_node) in zip(levels, branches, strict=True):
        weights, bias = graph.get_weights_and_bias(score_node)
        score_features = _flatten_cells(graph, score_node.input[0], level)
        logits = _add_linear(graph, score_features, weights[class_indices], bias[class_indices])
        scores = graph.add_node("Sigmoid", logits)
        mask = _add_min_score_mask(graph, scores)
        cell_indices = _add_nonzero_indices(graph, mask)
        box_features = _add_masked_features(graph, box_node.input[0], level, mask)
        distances = _add_linear(graph, box_features, *graph.get_weights_and_bias(box_node))
        stride = input_height // level.row_count
        boxes = _add_box_decoder(graph, distances, box_node, level, cell_indices, stride)
        masked_scores = graph.add_node("Gather", scores, cell_indices)
        level_outputs.append(graph.add_node("Concat", boxes, masked_scores, axis=1))
    candidates = graph.add_node("Transpose", graph.add_node("Concat", *level_outputs, axis=0), perm=[1, 0])
    graph.outputs = [graph.add_node("Unsqueeze", candidates, to_int64(0), output_name=_OUTPUT_NAME)]
    return graph.eliminate_dead_nodes()


def _add_min_score_mask(graph: Graph, scores: str) -> str:
    """Add a mask that is 1 for each cell where any class reaches the minimum score, and 0 elsewhere.

    The comparison is "not less than", so that a NaN propagates to the output, where the detector rejects it.
    """
    is_selected = graph.add_node("Not", graph.add_node("Less", scores, MIN_SCORE_INPUT))
    class_mask = graph.add_node("Cast", is_selected, to=TensorProto.FLOAT)
    return graph.add_node("Sign", graph.add_node("ReduceSum", class_mask, to_int64(1), keepdims=0))


def _add_nonzero_indices(graph: Graph, mask: str) -> str:
    return graph.add_node("Squeeze", graph.add_node("NonZero", mask), to_int64(0))


def _flatten_cells(graph: Graph, feature_map: str, level: HeadLevel) -> str:
    """Add nodes that reshape the NCHW `feature_map` to [cells, channels]."""
    channels_last = graph.add_node("Transpose", feature_map, perm=NCHW_TO_NHWC)
    return graph.add_node("Reshape", channels_last, to_int64(level.cell_count, -1))


def _add_linear(graph: Graph, rows: str, weights: Array, bias: Array) -> str:
    """Add a convolution as a matrix product. Each of `rows` is one flattened input window."""
    matrix = np.ascontiguousarray(weights.transpose(2, 3, 1, 0).reshape(-1, len(weights)))
    return graph.add_node("Add", graph.add_node("MatMul", rows, matrix), bias)


def _add_masked_features(graph: Graph, feature_map: str, level: HeadLevel, mask: str) -> str:
    """Add nodes that compute one row of `feature_map` for each cell of `mask`.

    Layers that only this branch reads are evaluated, recursively, only on the cells that it needs.
    """
    cell_indices = _add_nonzero_indices(graph, mask)
    if (node := _find_exclusive_convolution(graph, feature_map)) is None:
        return graph.add_node("Gather", _flatten_cells(graph, feature_map, level), cell_indices)
    neighbour_indices, in_bounds = (
        graph.add_node("Gather", table, cell_indices) for table in _build_neighbour_tables(level)
    )
    if _find_exclusive_convolution(graph, node.input[0]):
        mask_2d = graph.add_node("Reshape", mask, to_int64(1, 1, level.row_count, level.column_count))
        dilated_2d = graph.add_node("MaxPool", mask_2d, kernel_shape=[3, 3], pads=[1] * 4)
        dilated_mask = graph.add_node("Reshape", dilated_2d, to_int64(-1))
        rows = _add_masked_features(graph, node.input[0], level, dilated_mask)
        integer_mask = graph.add_node("Cast", dilated_mask, to=TensorProto.INT32)
        row_indices = graph.add_node("CumSum", integer_mask, np.int64(0), exclusive=1)
        neighbour_indices = graph.add_node("Gather", row_indices, neighbour_indices)
    else:
        rows = _flatten_cells(graph, node.input[0], level)
    weights, bias = graph.get_weights_and_bias(node)
    windows = graph.add_node("Mul", graph.add_node("Gather", rows, neighbour_indices), in_bounds)
    flat_windows = graph.add_node("Reshape", windows, to_int64(-1, weights[0].size))
    preactivation = _add_linear(graph, flat_windows, weights, bias)
    return graph.add_node("Mul", preactivation, graph.add_node("Sigmoid", preactivation))


def _find_exclusive_convolution(graph: Graph, name: str) -> NodeProto | None:
    """Return the 3×3, stride-1 convolution whose SiLU is the tensor `name`, if `name` has one consumer."""
    producers = graph.get_producers()
    product = producers[name]
    factors = {
        producers[factor].op_type: producers[factor] for factor in product.input if factor in producers
    }
    is_silu = product.op_type == "Mul" and set(factors) == {"Conv", "Sigmoid"}
    if not is_silu or len(graph.get_consumers()[name]) > 1:
        return None
    node = factors["Conv"]
    is_supported = (
        all(get_attributes(node).get(key) == value for key, value in _SAME_PADDING_3X3.items())
        and graph.is_convolution(node)
        and graph.constants[node.input[1]].shape[2:] == (3, 3)
    )
    return node if is_supported else None


def _build_neighbour_tables(level: HeadLevel) -> tuple[Array, Array]:
    """Return the indices of each cell's 3×3 neighbourhood, and a mask of those that are inside the grid.

    An out-of-bounds neighbour has the index of the centre cell.
    """
    indices = np.arange(level.cell_count, dtype=np.int32)
    padded = np.pad(indices.reshape(level.row_count, -1), 1, constant_values=-1)
    neighbours = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).reshape(-1, 9)
    in_bounds = (neighbours >= 0).astype(np.float32)[..., None]
    return np.where(neighbours < 0, indices[:, None], neighbours), in_bounds


def _add_box_decoder(
    graph: Graph, distances: str, box_node: NodeProto, level: HeadLevel, cell_indices: str, stride: int
) -> str:
    """Add nodes that convert the `distances` to a box's edges, in cells, to its centre and size in pixels."""
    if (bin_count := len(graph.constants[box_node.input[1]]) // 4) > 1:
        logits = graph.add_node("Reshape", distances, to_int64(-1, bin_count))
        probabilities = graph.add_node("Softmax", logits, axis=1)
        expectations = graph.add_node(
            "MatMul", probabilities, np.arange(bin_count, dtype=np.float32)[:, None]
        )
        distances = graph.add_node("Reshape", expectations, to_int64(-1, 4))
    row, column = np.indices((level.row_count, level.column_count), np.float32).reshape(2, -1) + 0.5
    cell_centres = np.stack([column, row, 0 * row, 0 * row], axis=1) * stride
    relative_boxes = graph.add_node("MatMul", distances, _DISTANCES_TO_XYWH * stride)
    return graph.add_node("Add", relative_boxes, graph.add_node("Gather", cell_centres, cell_indices))
