"""The "int8" transform in standard ONNX operators, which OpenVINO fuses into its own int8 kernels.

Each activation is quantized where it is computed, so that the convolution, its SiLU and the rounding fuse.
Tensors that are concatenated share one range. ONNX Runtime runs the same graph correctly, but in float32.
"""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import NodeProto

from skytally.optimize.activation_statistics import ActivationRange, ActivationStatistics
from skytally.optimize.graph import Graph, get_group_count
from skytally.optimize.quantization import QuantizedTensor, choose_quantization, quantize_weights

_COPYING_OP_TYPES = ("Concat", "Split", "Slice", "MaxPool", "Resize")


def build_qdq_graph(float_graph: Graph, statistics: ActivationStatistics, outputs: Collection[str]) -> Graph:
    """Return a copy of `float_graph` in which the convolutions that produce `outputs` are quantized."""
    graph = float_graph.copy()
    producers = graph.get_producers()
    inputs = [node.input[0] for node in graph.nodes if node.output[0] in outputs]
    quantizations = _choose_shared_quantizations(inputs, producers, statistics.ranges)
    nodes, graph.nodes = graph.nodes, []
    dequantized_names: dict[str, str] = {}
    for node in nodes:
        if node.output[0] in outputs:
            _quantize_convolution(graph, node, statistics)
        node.input[:] = [dequantized_names.get(input_name, input_name) for input_name in node.input]
        graph.nodes.append(node)
        for name in quantizations.keys() & node.output:
            parameters = quantizations[name].parameters
            quantized_name = graph.add_node("QuantizeLinear", name, *parameters)
            dequantized_names[name] = graph.add_node("DequantizeLinear", quantized_name, *parameters)
    return graph.eliminate_dead_nodes()


def _choose_shared_quantizations(
    names: list[str], producers: Mapping[str, NodeProto], ranges: Mapping[str, ActivationRange]
) -> dict[str, QuantizedTensor]:
    """Return the quantization of each tensor whose values are copied into one of the tensors `names`."""

    def find_origins(name: str) -> set[str]:
        if (node := producers.get(name)) is None or node.op_type not in _COPYING_OP_TYPES:
            return {name}
        return set().union(*map(find_origins, node.input if node.op_type == "Concat" else node.input[:1]))

    groups: list[set[str]] = []
    for name in names:
        origins = find_origins(name)
        group = origins if origins <= ranges.keys() else {name}
        overlapping = [other for other in groups if other & group]
        groups = [*(other for other in groups if not other & group), group.union(*overlapping)]
    quantizations: dict[str, QuantizedTensor] = {}
    for group in groups:
        columns = zip(
            *((ranges[name].low, ranges[name].high, ranges[name].samples) for name in group), strict=True
        )
        quantizations |= dict.fromkeys(group, choose_quantization(ActivationRange(*map(np.hstack, columns))))
    return quantizations


def _quantize_convolution(graph: Graph, node: NodeProto, statistics: ActivationStatistics) -> None:
    """Replace the weights of `node` with dequantized int8 weights, and its bias with the corrected one."""
    weights, bias = graph.get_weights_and_bias(node)
    group_count = get_group_count(node)
    input_mean = statistics.ranges[node.input[0]].samples.mean(axis=0).reshape(group_count, -1, 1, 1)
    input_mean = np.repeat(input_mean, len(weights) // group_count, axis=0)
    quantized = quantize_weights(weights, bias, input_mean, statistics.covariances.get(node.output[0]))
    zero_points = np.zeros(len(weights), np.int8)
    node.input[1:] = [
        graph.add_node("DequantizeLinear", quantized.values, quantized.scale, zero_points, axis=0),
        graph.add_constant((quantized.bias * quantized.scale).astype(np.float32)),
    ]
