"""Convert any export to a float32 graph with a static input shape and folded constants.

Float16 and int8 models are converted back to float32. A CPU runs float16 no faster than float32. An int8
model was either calibrated on other images, or is quantized dynamically on every frame, which is slower than
float32.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from skytally.detector.runtime import fold_constants, format_runtime_error
from skytally.detector.session import Array, ModelSession
from skytally.optimize.graph import NCHW_TO_NHWC, Graph, Shape, TransformNotApplicableError, get_attributes

_MIN_OPSET = 13  # from this version on, each operator that the transforms add has a single signature


def load_float_graph(network: ModelSession, height: int, width: int, require_lossless: bool) -> Graph:
    """Load the model file of `network` as a float32 graph for an input of `height` × `width` pixels.

    Raises TransformNotApplicableError if the graph has control flow or cannot be converted, or if the model
    is int8 and a lossless conversion is required: dequantization changes the outputs.
    """
    if network.batch_size > 1:
        raise TransformNotApplicableError(f"the batch size is {network.batch_size}; export the model with 1")
    try:
        model = onnx.load(network.file.path)
        if require_lossless and any("QuantizeLinear" in node.op_type for node in model.graph.node):
            raise TransformNotApplicableError(
                "the model is int8, and the frames have too few objects to verify a float32 version of it"
            )
        if any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
            raise TransformNotApplicableError("the graph has branches or loops")
        if any(opset.domain == "" and opset.version < _MIN_OPSET for opset in model.opset_import):
            model = onnx.version_converter.convert_version(model, _MIN_OPSET)
        graph = Graph.from_model(model, network.input_name)
        _convert_float16_to_float32(graph)
        graph.set_image_input(np.float32, network.get_input_shape(height, width))
        _remove_quantization(graph)
        if network.has_channels_last:
            _convert_input_to_nchw(graph, (1, network.channel_count, height, width))
        with tempfile.TemporaryDirectory() as directory:
            folded_path = Path(directory, "folded.onnx")
            fold_constants(graph.to_model().SerializeToString(), folded_path)
            return Graph.from_model(onnx.load(folded_path), network.input_name)
    except TransformNotApplicableError:
        raise
    except Exception as error:  # the exceptions of onnx and ONNX Runtime have no common base class
        raise TransformNotApplicableError(
            f"the graph cannot be rewritten: {format_runtime_error(error)}"
        ) from error


def _convert_input_to_nchw(graph: Graph, shape: Shape) -> None:
    """Give the NHWC `graph` an NCHW input of `shape`, which every transform assumes, in place."""
    graph.set_image_input(np.float32, shape)
    nodes, graph.nodes = graph.nodes, []
    transposed = graph.add_node("Transpose", graph.image_input, perm=NCHW_TO_NHWC)
    for node in nodes:
        node.input[:] = [transposed if name == graph.image_input else name for name in node.input]
    graph.nodes += nodes


def _convert_float16_to_float32(graph: Graph) -> None:
    for node in graph.nodes:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            if attribute.t.data_type == TensorProto.FLOAT16:
                values = numpy_helper.to_array(attribute.t).astype(np.float32)
                attribute.t.CopyFrom(numpy_helper.from_array(values))
    for name, value in graph.constants.items():
        graph.constants[name] = value.astype(np.float32) if value.dtype == np.float16 else value


def _remove_quantization(graph: Graph) -> None:
    """Replace static (QDQ) and dynamic quantization in `graph` with float32 operators, in place."""
    producers, consumers = graph.get_producers(), graph.get_consumers()
    nodes, graph.nodes = graph.nodes, []
    replaced_tensors: set[str] = set()
    for node in nodes:
        producer = producers.get(node.input[0]) if node.input else None
        if replaced_tensors.intersection(node.output):
            continue
        if node.op_type == "DequantizeLinear" and node.input[0] in graph.constants:
            graph.constants[node.output[0]] = _dequantize_constant(graph, node)
        elif node.op_type == "DequantizeLinear" and producer and producer.op_type == "QuantizeLinear":
            # The pair also clips, and exporters rely on that instead of a ReLU.
            scale, zero_point = (graph.constants[name] for name in node.input[1:])
            limits = np.iinfo(zero_point.dtype)
            low, high = (
                np.float32((limit - int(zero_point.item())) * scale.item())
                for limit in (limits.min, limits.max)
            )
            graph.add_node("Clip", producer.input[0], low, high, output_name=node.output[0])
        elif node.op_type in ("ConvInteger", "MatMulInteger") and producer and len(producer.output) == 3:
            # DynamicQuantizeLinear -> integer operator -> Cast -> Mul by (input scale × weight scale).
            (cast,) = consumers[node.output[0]]
            (rescale,) = consumers[cast.output[0]]
            scale_product = producers[next(name for name in rescale.input if name != cast.output[0])]
            (scale,) = (graph.constants[name] for name in scale_product.input if name in graph.constants)
            axis = 0 if node.op_type == "ConvInteger" else -1
            weights = _dequantize_array(
                graph.constants[node.input[1]], scale, graph.constants[node.input[3]], axis
            )
            op_type = node.op_type.removesuffix("Integer")
            graph.add_node(
                op_type, producer.input[0], weights, output_name=rescale.output[0], **get_attributes(node)
            )
            replaced_tensors.update(rescale.output)
        else:
            graph.nodes.append(node)


def _dequantize_constant(graph: Graph, node: NodeProto) -> Array:
    """Evaluate a DequantizeLinear `node` whose inputs are all constants."""
    quantized, scale, *zero_point = (graph.constants[name] for name in node.input if name)
    axis = get_attributes(node).get("axis", 1)
    return _dequantize_array(quantized, scale, zero_point[0] if zero_point else np.zeros(1), axis)


def _dequantize_array(quantized: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    shape = [-1 if index == axis % quantized.ndim else 1 for index in range(quantized.ndim)]
    values: Array = (quantized.astype(np.float64) - zero_point.reshape(shape)) * scale.reshape(shape)
    return values.astype(np.float32)
