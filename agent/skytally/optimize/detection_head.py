"""Locate a graph's detection head, and prune its unselected classes (the "fewer classes" transform).

A head is identified by its final convolutions, which every exporter preserves, and not by the box decoding
after them, which changes between exporter versions. The output of a rewritten head is compared with the
original's on a real frame.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from skytally.detector.session import Array
from skytally.metrics.boxes import IntArray
from skytally.optimize.graph import Graph, TransformNotApplicableError, get_group_count

_SIZE_OPERAND_OP_TYPES = ("Reshape", "Split", "Slice")


@dataclass(frozen=True)
class HeadLevel:
    """One feature pyramid level of a detection head."""

    row_count: int
    column_count: int
    convolutions: list[NodeProto]
    """The final convolutions of this level, in topological order."""

    @property
    def cell_count(self) -> int:
        return self.row_count * self.column_count


def find_final_convolutions(graph: Graph) -> list[NodeProto]:
    """Return the convolutions that have no other convolution downstream, in topological order.

    The convolution that computes the expectation of a box distribution (DFL) counts as decoding.
    """
    producers = graph.get_producers()
    decoder_tensors, convolutions = set(graph.outputs), []
    upstream_tensors: set[str] = set()
    for node in reversed(graph.nodes):
        if upstream_tensors.intersection(node.output):
            upstream_tensors.update(node.input)
        elif decoder_tensors.intersection(node.output):
            if graph.is_convolution(node) and not _follows_softmax(node, producers):
                convolutions.append(node)
                upstream_tensors.update(node.input)
            else:
                decoder_tensors.update(node.input)
    return convolutions[::-1]


def _follows_softmax(node: NodeProto, producers: dict[str, NodeProto]) -> bool:
    producer = producers.get(node.input[0])
    if producer and producer.op_type == "Transpose":
        return _follows_softmax(producer, producers)
    return producer is not None and producer.op_type == "Softmax"


def find_head_levels(graph: Graph) -> list[HeadLevel]:
    """Return the levels of the detection head, highest resolution first.

    Raises TransformNotApplicableError unless the head ends in ungrouped 1×1 convolutions of static shape.
    """
    shapes, nodes_by_grid = graph.infer_shapes(), defaultdict(list)
    for node in find_final_convolutions(graph):
        is_pointwise = graph.constants[node.input[1]].shape[2:] == (1, 1) and get_group_count(node) == 1
        if not is_pointwise or node.output[0] not in shapes:
            raise TransformNotApplicableError("the detection head does not end in 1×1 convolutions")
        nodes_by_grid[shapes[node.output[0]][2:]].append(node)
    if not nodes_by_grid:
        raise TransformNotApplicableError("the model has no convolutional head")
    return [
        HeadLevel(row_count, column_count, nodes)
        for (row_count, column_count), nodes in sorted(nodes_by_grid.items(), reverse=True)
    ]


def prune_classes(graph: Graph, class_count: int, class_indices: IntArray, feed: dict[str, Array]) -> Graph:
    """Return a copy of a YOLOv5 or YOLOX `graph` that scores only `class_indices` of `class_count` classes.

    Each output row holds a box, an objectness score and the class scores. Raises TransformNotApplicableError
    if the new output on `feed` differs from the corresponding columns of the original's.
    """
    pruned = graph.copy()
    pruned.outputs = graph.outputs[:1]
    columns = np.concatenate([np.arange(5), 5 + class_indices])
    head_nodes = [node for level in find_head_levels(pruned) for node in level.convolutions]
    for node in head_nodes:
        weights, bias = pruned.get_weights_and_bias(node)
        if len(weights) == class_count:
            pruned.set_weights_and_bias(node, weights[class_indices], bias[class_indices])
        elif len(weights) % (5 + class_count) == 0:
            channels = np.arange(len(weights)).reshape(-1, 5 + class_count)[:, columns].ravel()
            pruned.set_weights_and_bias(node, weights[channels], bias[channels])

    decoder_tensors = {node.output[0] for node in head_nodes}
    for node in pruned.nodes:
        if not decoder_tensors.intersection(node.input):
            continue
        decoder_tensors.update(node.output)
        for index, name in enumerate(node.input):
            if node.op_type in _SIZE_OPERAND_OP_TYPES and name in pruned.constants:
                sizes = pruned.constants[name].copy()
                # Only the first match: with 75 classes, the column count (80) equals a grid's row count.
                first_match = np.flatnonzero(np.isin(sizes, (class_count + 1, class_count + 5)))[:1]
                sizes[first_match] -= class_count - len(class_indices)
                node.input[index] = pruned.add_constant(sizes)

    ((expected,),) = graph.compute_tensors(pruned.outputs, [feed])
    ((actual,),) = pruned.compute_tensors(pruned.outputs, [feed])
    if not are_tensors_close(expected[..., columns], actual):
        raise TransformNotApplicableError("the detection head does not have its family's standard layout")
    return pruned


def are_tensors_close(expected: Array, actual: Array) -> bool:
    return expected.shape == actual.shape and np.allclose(expected, actual, rtol=1e-3, atol=1e-2)
