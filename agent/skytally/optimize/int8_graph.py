"""The "int8" transform: static quantization, emitted directly as ONNX Runtime's channels-last operators.

ONNX Runtime's own quantizer leaves transposes and requantization between convolutions. In this graph:
- Each channel of a tensor keeps its own scale, which the next convolution folds into its weights.
  Concatenation, pooling and upsampling therefore only copy uint8 values.
- A convolution whose output is split becomes several convolutions, each with its own range.
- The input range of a SiLU is clipped where the SiLU is approximately zero, which halves the step size.
- A 1×1 convolution is a matrix product, whose float output reaches the SiLU without being requantized.
- A quantized first convolution reads the camera's uint8 pixels directly.
- The final convolutions of the head, and any operator without a quantized form, stay in float32.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import NodeProto

from skytally.detector.session import Array
from skytally.optimize.activation_statistics import ActivationStatistics
from skytally.optimize.graph import (
    NCHW_TO_NHWC,
    NHWC_TO_NCHW,
    Graph,
    TransformNotApplicableError,
    get_attributes,
    get_group_count,
    to_int64,
)
from skytally.optimize.input_transforms import find_unnormalized_image
from skytally.optimize.pixel_packing import can_pack_pixels, pack_convolution
from skytally.optimize.quantization import (
    QuantizedTensor,
    QuantizedWeights,
    choose_quantization,
    concatenate_channels,
    quantize_weights,
)

_CONTRIB_DOMAIN = "com.microsoft"
_SILU_MIN_INPUT, _SILU_MIN_OUTPUT = -6.5, -0.2785


class GraphQuantizer:
    """Builds int8 variants of a float32 graph. The convolutions that produce `head_outputs` stay float32."""

    def __init__(self, graph: Graph, statistics: ActivationStatistics, head_outputs: Collection[str]) -> None:
        self.graph, self.statistics, self.shapes = graph, statistics, graph.infer_shapes()
        self._weight_cache: dict[tuple[str, int | None, bytes], QuantizedWeights] = {}
        """Weight quantization is slow, and most layers are identical in every variant."""
        convolution_outputs = [node.output[0] for node in graph.nodes if graph.is_convolution(node)]
        self._quantizable_outputs = [name for name in convolution_outputs if name not in head_outputs]
        self.layer_count = len(self._quantizable_outputs)
        sigmoid_inputs = {node.input[0] for node in graph.nodes if node.op_type == "Sigmoid"}
        self.has_silu = bool(sigmoid_inputs.intersection(self._quantizable_outputs))

    def select_layers(self, float_layer_count: int) -> set[str]:
        """Return the outputs of all convolutions but the first `float_layer_count` and those of the head.

        Raises TransformNotApplicableError if there are none.
        """
        if not (selected_outputs := set(self._quantizable_outputs[float_layer_count:])):
            raise TransformNotApplicableError(
                f"the model has {self.layer_count} convolutions outside its head, "
                f"and the first {float_layer_count} stay in float32"
            )
        return selected_outputs

    def build_int8_graph(self, float_layer_count: int, float_silu: bool) -> Graph:
        """Quantize the convolutions of `select_layers(float_layer_count)`.

        `float_silu` computes SiLU in float32 instead of uint8; which is faster depends on the processor.
        """
        selected_outputs = self.select_layers(float_layer_count)
        builder = _Int8GraphBuilder(self, float_silu)
        for node in self.graph.nodes:
            if node.output[0] in selected_outputs:
                builder.add_quantized_convolution(node)
            elif not builder.has_tensor(node.output[0]) and not builder.try_add_quantized_node(node):
                builder.add_float_node(node)
        for name in self.graph.outputs:
            builder.ensure_float(name)
        return builder.graph.eliminate_dead_nodes()

    def get_quantized_weights(
        self, node: NodeProto, source: QuantizedTensor, output_channels: slice
    ) -> QuantizedWeights:
        """Return the int8 weights of `output_channels` of the convolution `node`, whose input is `source`.

        The operator must read `source` with scale 1 and the zero point of its first channel: the remaining
        quantization parameters are folded into the weights and bias.
        """
        offset = source.zero_point[0] - source.zero_point + source.mean_error / source.scale
        cache_key = (node.output[0], output_channels.start, source.scale.tobytes() + offset.tobytes())
        if cache_key in self._weight_cache:
            return self._weight_cache[cache_key]
        weights, bias = (array[output_channels] for array in self.graph.get_weights_and_bias(node))
        group_count = get_group_count(node)

        def broadcast_to_weights(per_channel: Array) -> Array:
            per_group = per_channel.reshape(group_count, -1)
            return np.repeat(per_group, len(weights) // group_count, axis=0)[..., None, None]

        weights = weights * broadcast_to_weights(source.scale)
        bias = bias + (weights * broadcast_to_weights(offset)).sum(axis=(1, 2, 3))
        input_mean = self.statistics.ranges[node.input[0]].samples.mean(axis=0) / source.scale - offset
        if (covariance := self.statistics.covariances.get(node.output[0])) is not None:
            window_scale = np.tile(source.scale, weights[0, 0].size)
            covariance = covariance / window_scale / window_scale[:, None]
        quantized = quantize_weights(weights, bias, broadcast_to_weights(input_mean), covariance)
        self._weight_cache[cache_key] = quantized
        return quantized


class _Int8GraphBuilder:
    """Emits one int8 variant node by node, and inserts conversions between float32 and uint8 on demand.

    Tensors are identified by their names in the float32 graph.
    """

    def __init__(self, quantizer: GraphQuantizer, float_silu: bool) -> None:
        float_graph = quantizer.graph
        self.graph = replace(float_graph.copy(), nodes=[])
        self._quantizer, self._float_silu = quantizer, float_silu
        self._ranges, self._shapes = quantizer.statistics.ranges, quantizer.shapes
        self._consumers = float_graph.get_consumers()
        self._pixel_tensor = find_unnormalized_image(float_graph)
        self._quantized: dict[str, QuantizedTensor] = {}
        self._unquantized_nhwc: dict[str, str] = {}
        """The channels-last float32 tensors from which some of `_quantized` were computed."""
        self._float_names = {"", *float_graph.constants, *(info.name for info in float_graph.inputs)}

    def has_tensor(self, name: str) -> bool:
        return name in self._quantized or name in self._float_names

    def add_float_node(self, node: NodeProto) -> None:
        for name in node.input:
            self.ensure_float(name)
        self.graph.nodes.append(node)
        self._float_names.update(node.output)

    def ensure_float(self, name: str) -> None:
        """Dequantize the tensor `name`, unless the graph already has it as channels-first float32."""
        if name not in self._float_names:
            tensor = self._quantized[name]
            channels_first = self.graph.add_node("Transpose", tensor.name, perm=NHWC_TO_NCHW)
            self.graph.add_node("DequantizeLinear", channels_first, *tensor.parameters, output_name=name)
            self._float_names.add(name)

    def _quantize_from_float(self, name: str) -> QuantizedTensor:
        # Only the first quantized tensor has per-channel scales. ONNX Runtime may fuse a later
        # QuantizeLinear with the preceding nodes into an operator that accepts a single scale.
        tensor = choose_quantization(self._ranges[name], per_channel=not self._quantized)
        self.ensure_float(name)
        channels_first = self.graph.add_node("QuantizeLinear", name, *tensor.parameters)
        return replace(tensor, name=self.graph.add_node("Transpose", channels_first, perm=NCHW_TO_NHWC))

    def _ensure_quantized(self, name: str) -> QuantizedTensor:
        if name == self._pixel_tensor:
            zeros = np.zeros(self._shapes[name][1])
            return QuantizedTensor(self.graph.image_input, zeros + 1, zeros, zeros)
        if name not in self._quantized:
            self._quantized[name] = self._quantize_from_float(name)
        return self._quantized[name]

    def _add_contrib_node(self, op_type: str, *inputs: object, **attributes: Any) -> str:
        return self.graph.add_node(op_type, *inputs, domain=_CONTRIB_DOMAIN, **attributes)

    def try_add_quantized_node(self, node: NodeProto) -> bool:
        """Add the uint8 equivalent of `node`. Return False, and add nothing, if it has none."""
        attributes, output = get_attributes(node), node.output[0]
        if not node.input or (source := self._quantized.get(node.input[0])) is None:
            return False
        inputs = [self._quantized[name] for name in node.input if name in self._quantized]
        is_to_nhwc = attributes.get("perm") == NCHW_TO_NHWC
        match node.op_type:
            case "Concat" if attributes["axis"] in (1, -3) and len(inputs) == len(node.input):
                name = self.graph.add_node("Concat", *(tensor.name for tensor in inputs), axis=3)
                self._quantized[output] = concatenate_channels(name, inputs)
            case "Add" if (
                len(inputs) == 2 and all(tensor.is_per_tensor for tensor in inputs) and output in self._ranges
            ):
                total = choose_quantization(self._ranges[output])
                operands = [operand for tensor in inputs for operand in (tensor.name, *tensor.parameters)]
                name = self._add_contrib_node("QLinearAdd", *operands, *total.parameters)
                mean_error = inputs[0].mean_error + inputs[1].mean_error
                self._quantized[output] = replace(total, name=name, mean_error=mean_error)
            case "MaxPool" if len(node.output) == 1:
                attributes.pop("storage_order", None)
                name = self._add_contrib_node("NhwcMaxPool", source.name, **attributes)
                self._quantized[output] = replace(source, name=name)
            case "Resize" if self._is_nearest_2x_upsampling(node):
                name = source.name
                for axis, length in ((2, self._shapes[output][3]), (1, self._shapes[output][2])):
                    name = self.graph.add_node("Gather", name, np.arange(length) // 2, axis=axis)
                self._quantized[output] = replace(source, name=name)
            case "Split" if channel_slices := self._get_channel_slices(node):
                for split_output, channels in zip(node.output, channel_slices, strict=True):
                    bounds = to_int64(channels.start), to_int64(channels.stop)
                    name = self.graph.add_node("Slice", source.name, *bounds, to_int64(3))
                    self._quantized[split_output] = source.slice_channels(name, channels)
            case "Transpose" if is_to_nhwc and node.input[0] in self._unquantized_nhwc:
                self.graph.add_node("Identity", self._unquantized_nhwc[node.input[0]], output_name=output)
                self._float_names.add(output)
            case "Transpose" if is_to_nhwc and source.is_per_tensor:
                self.graph.add_node("DequantizeLinear", source.name, *source.parameters, output_name=output)
                self._float_names.add(output)
            case _:
                return False
        return True

    def _is_nearest_2x_upsampling(self, node: NodeProto) -> bool:
        input_shape, output_shape = self._shapes.get(node.input[0]), self._shapes.get(node.output[0])
        return (
            get_attributes(node).get("mode", b"nearest") == b"nearest"
            and input_shape is not None
            and output_shape == (*input_shape[:2], 2 * input_shape[2], 2 * input_shape[3])
        )

    def _get_channel_slices(self, node: NodeProto) -> list[slice]:
        """Return the channels of each output if `node` is a Split by channel, otherwise an empty list."""
        is_channel_split = node.op_type == "Split" and get_attributes(node).get("axis") == 1
        if not is_channel_split or node.output[0] not in self._shapes:
            return []
        boundaries = np.cumsum([0, *(self._shapes[name][1] for name in node.output)]).tolist()
        return [slice(start, stop) for start, stop in pairwise(boundaries)]

    def _fuse_activation(self, name: str) -> tuple[str, str]:
        """Return the type and output name of the activation that is the only consumer of the tensor `name`.

        Return ("", `name`) if there is no activation that can be fused into the convolution.
        """
        consumers = self._consumers[name]
        op_types = [consumer.op_type for consumer in consumers]
        if (
            op_types == ["Sigmoid", "Mul"]
            and self._consumers[consumers[0].output[0]] == [consumers[1]]
            and consumers[1].output[0] in self._ranges
        ):
            self._float_names.add(consumers[0].output[0])  # skip the Sigmoid: only the fused Mul reads it
            return "SiLU", consumers[1].output[0]
        if op_types in (["Relu"], ["Clip"]) and consumers[0].output[0] in self._ranges:
            observed = self._ranges[consumers[0].output[0]]
            if observed.low.min() <= 0 <= observed.high.max():  # then uint8 saturation does the clipping
                return op_types[0], consumers[0].output[0]
        return "", name

    def add_quantized_convolution(self, node: NodeProto) -> None:
        """Add the convolution `node` in int8, fused with a following activation and channel split."""
        attributes, source = get_attributes(node), self._ensure_quantized(node.input[0])
        is_padded = any(attributes.get("pads", ())) or attributes.get("auto_pad", b"NOTSET") != b"NOTSET"
        if is_padded and np.ptp(source.zero_point):
            source = self._quantize_from_float(node.input[0])  # padding uses one zero point for all channels
        activation, fused_output = self._fuse_activation(node.output[0])
        consumers, is_ungrouped = self._consumers[fused_output], get_group_count(node) == 1
        channel_slices = (
            self._get_channel_slices(consumers[0]) if len(consumers) == 1 and is_ungrouped else []
        )
        allows_matmul = is_ungrouped and not is_padded and max(attributes.get("strides", [1])) == 1
        output_names = consumers[0].output if channel_slices else [fused_output]

        for name, channels in zip(output_names, channel_slices or [slice(None)], strict=True):
            weights = self._quantizer.get_quantized_weights(node, source, channels)
            preactivation_range = self._ranges[node.output[0]][channels]
            output_range = self._ranges[fused_output][channels]
            if activation != "SiLU":
                output = choose_quantization(output_range, headroom=activation != "Clip")
                self._quantized[name] = self._add_qlinear_conv(node, source, weights, output)
                continue
            silu_low = np.full_like(output_range.low, _SILU_MIN_OUTPUT)
            output = choose_quantization(replace(output_range, low=silu_low))
            if self._float_silu and allows_matmul and weights.values.shape[2:] == (1, 1):
                self._add_float_silu(name, self._add_integer_matmul(source, weights), output)
                continue
            preactivation = self._add_qlinear_conv(
                node, source, weights, choose_quantization(preactivation_range, _SILU_MIN_INPUT)
            )
            samples = preactivation_range.samples
            output = output.with_mean_error(
                _compute_silu(samples), _compute_silu(preactivation.fake_quantize(samples))
            )
            if self._float_silu:
                dequantized = self._add_contrib_node(
                    "DequantizeLinear", preactivation.name, *preactivation.parameters
                )
                self._add_float_silu(name, dequantized, output)
            else:
                self._add_quantized_silu(name, preactivation, output)
        if channel_slices:
            self._float_names.add(fused_output)  # skip its producer: only the fused Split reads it

    def _add_qlinear_conv(
        self, node: NodeProto, source: QuantizedTensor, weights: QuantizedWeights, output: QuantizedTensor
    ) -> QuantizedTensor:
        attributes, name, channel_count = get_attributes(node), source.name, len(weights.values)
        is_packed = name == self.graph.image_input and can_pack_pixels(
            attributes, self._shapes[node.input[0]][3], self._shapes[node.output[0]][3]
        )
        if is_packed:
            weights, attributes = pack_convolution(weights, attributes)
            name = self.graph.add_node("Reshape", name, to_int64(0, 0, -1, weights.values.shape[1]))
        source_operands = (name, np.float32(1), np.uint8(source.zero_point[0]))
        weight_operands = (weights.values, weights.scale, np.zeros(len(weights.values), np.int8))
        operands = (*source_operands, *weight_operands, *output.parameters, weights.bias)
        name = self._add_contrib_node("QLinearConv", *operands, channels_last=1, **attributes)
        if is_packed:
            name = self.graph.add_node("Reshape", name, to_int64(0, 0, -1, channel_count))
        return replace(output, name=name)

    def _add_integer_matmul(self, source: QuantizedTensor, weights: QuantizedWeights) -> str:
        """Add a 1×1 convolution as an integer matrix product with a float32 output."""
        factors, scales = (source.name, weights.values[:, :, 0, 0].T), (np.float32(1), weights.scale)
        zero_points = (np.uint8(source.zero_point[0]), np.int8(0))
        bias = np.float32(weights.bias * weights.scale)
        return self._add_contrib_node("MatMulIntegerToFloat", *factors, *scales, *zero_points, bias)

    def _add_float_silu(self, name: str, preactivation: str, output: QuantizedTensor) -> None:
        # QuickGelu is x × sigmoid(alpha × x), which is SiLU for alpha = 1.
        silu = self._unquantized_nhwc[name] = self._add_contrib_node("QuickGelu", preactivation, alpha=1.0)
        quantized_name = self._add_contrib_node("QuantizeLinear", silu, *output.parameters)
        self._quantized[name] = replace(output, name=quantized_name)

    def _add_quantized_silu(self, name: str, preactivation: QuantizedTensor, output: QuantizedTensor) -> None:
        operands = (preactivation.name, *preactivation.parameters)
        sigmoid_parameters = (np.float32(1 / 255), np.uint8(0))
        sigmoid = self._add_contrib_node("QLinearSigmoid", *operands, *sigmoid_parameters)
        product = self._add_contrib_node(
            "QLinearMul", *operands, sigmoid, *sigmoid_parameters, *output.parameters
        )
        self._quantized[name] = replace(output, name=product)


def _compute_silu(values: Array) -> Array:
    silu: Array = values * (1 + np.tanh(values / 2)) / 2
    return silu
