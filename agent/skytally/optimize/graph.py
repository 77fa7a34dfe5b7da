"""A mutable representation of an ONNX graph, shared by all graph transforms.

- Nodes are in topological order, and every constant is a numpy array.
- A transform modifies a copy. If it does not apply, it raises TransformNotApplicableError, and the caller
  continues without it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from skytally.detector.runtime import create_cpu_session, format_runtime_error
from skytally.detector.session import Array

Shape = tuple[int, ...]
NCHW_TO_NHWC, NHWC_TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_IR_VERSION = 9  # the newest that every supported ONNX Runtime reads
# Shape inference never needs the values of a larger constant, and copying one is expensive.
_MAX_SHAPE_CONSTANT_SIZE = 1024
_TENSOR_IDS = count()


class TransformNotApplicableError(Exception):
    """A transform does not apply to the graph. The message gives the reason."""


@dataclass
class Graph:
    """An ONNX graph as Python lists and dictionaries."""

    nodes: list[NodeProto]
    constants: dict[str, Array]
    inputs: list[ValueInfoProto]
    outputs: list[str]
    opsets: dict[str, int]
    image_input: str
    """Name of the graph input that receives the image."""

    @classmethod
    def from_model(cls, model: onnx.ModelProto, image_input: str) -> "Graph":
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        return cls(
            _copy_protos(model.graph.node),
            constants,
            _copy_protos(info for info in model.graph.input if info.name not in constants),
            [output.name for output in model.graph.output],
            {opset.domain: opset.version for opset in model.opset_import},
            image_input,
        )

    def copy(self) -> "Graph":
        """Return a graph with its own nodes. The constant arrays are shared: do not modify them in place."""
        return replace(
            self, nodes=_copy_protos(self.nodes), constants=dict(self.constants), inputs=list(self.inputs)
        )

    def add_constant(self, value: Any) -> str:
        """Store `value` as a constant and return its generated name."""
        name = f"skytally/constant_{next(_TENSOR_IDS)}"
        self.constants[name] = np.asarray(value)
        return name

    def add_node(
        self, op_type: str, *inputs: Any, output_name: str = "", domain: str = "", **attributes: Any
    ) -> str:
        """Append a node and return its output's name. An input that is not a string becomes a constant."""
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_name = output_name or f"skytally/{op_type}_{next(_TENSOR_IDS)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], domain=domain, **attributes))
        return output_name

    def set_image_input(self, dtype: Any, shape: Sequence[int]) -> None:
        image_info = make_value_info(self.image_input, dtype, shape)
        self.inputs = [image_info if info.name == self.image_input else info for info in self.inputs]

    def get_producers(self) -> dict[str, NodeProto]:
        """Map each tensor name to the node that computes it."""
        return {name: node for node in self.nodes for name in node.output}

    def get_consumers(self) -> dict[str, list[NodeProto]]:
        """Map each tensor name to the nodes that read it. An unread tensor maps to an empty list."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                consumers[name].append(node)
        return consumers

    def is_convolution(self, node: NodeProto) -> bool:
        """Return whether `node` is a two-dimensional convolution with constant weights and bias."""
        if node.op_type != "Conv" or not all(name in self.constants for name in node.input[1:] if name):
            return False
        return self.constants[node.input[1]].ndim == 4

    def get_weights_and_bias(self, convolution: NodeProto) -> tuple[Array, Array]:
        """Return the parameters of `convolution`. An absent bias is returned as zeros."""
        weights, *bias = (self.constants[name] for name in convolution.input[1:] if name)
        return weights, bias[0] if bias else np.zeros(len(weights), np.float32)

    def set_weights_and_bias(self, convolution: NodeProto, weights: Array, bias: Array) -> None:
        convolution.input[1:] = [self.add_constant(array.astype(np.float32)) for array in (weights, bias)]

    def eliminate_dead_nodes(self) -> "Graph":
        """Return a graph without the nodes and constants that the outputs do not depend on."""
        live_tensors, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if live_tensors.intersection(node.output):
                live_tensors.update(node.input)
                nodes.append(node)
        constants = {name: value for name, value in self.constants.items() if name in live_tensors}
        return replace(self, nodes=nodes[::-1], constants=constants)

    def to_model(self, metadata: Mapping[str, str] | None = None) -> onnx.ModelProto:
        """Build an ONNX model, with `metadata` as its properties and without dead nodes."""
        live = self.eliminate_dead_nodes()
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        initializers = [numpy_helper.from_array(value, name) for name, value in live.constants.items()]
        domains = {"", *(node.domain for node in live.nodes)}
        model = helper.make_model(
            helper.make_graph(live.nodes, "detector", self.inputs, outputs, initializers),
            opset_imports=[helper.make_opsetid(name, self.opsets.get(name, 1)) for name in sorted(domains)],
            ir_version=_IR_VERSION,
            producer_name="skytally",
        )
        helper.set_model_props(model, dict(metadata or {}))
        return model

    def infer_shapes(self) -> dict[str, Shape]:
        """Return the shape of every tensor whose shape is static."""
        weights = {
            name: value for name, value in self.constants.items() if value.size > _MAX_SHAPE_CONSTANT_SIZE
        }
        weight_inputs = [make_value_info(name, value.dtype, value.shape) for name, value in weights.items()]
        without_weights = replace(
            self,
            constants={name: value for name, value in self.constants.items() if name not in weights},
            inputs=self.inputs + weight_inputs,
        )
        inferred = onnx.shape_inference.infer_shapes(without_weights.to_model()).graph
        return {
            info.name: shape
            for info in (*inferred.input, *inferred.value_info, *inferred.output)
            if info.name not in weights
            and (shape := tuple(dimension.dim_value for dimension in info.type.tensor_type.shape.dim))
            and all(shape)
        }

    def compute_tensors(
        self, names: Sequence[str], feeds: Iterable[dict[str, Array]]
    ) -> Iterator[list[Array]]:
        """Run the graph on the CPU and yield the values of the tensors `names` for each of `feeds`.

        Raises TransformNotApplicableError if ONNX Runtime cannot load or run the graph.
        """
        try:
            session = create_cpu_session(replace(self, outputs=list(names)).to_model().SerializeToString())
            for feed in feeds:
                yield session.run(None, feed)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise TransformNotApplicableError(
                f"the rewritten graph does not run: {format_runtime_error(error)}"
            ) from error


def _copy_protos(protos: Iterable[Any]) -> list[Any]:
    """Deep-copy `protos`: a reference to a submessage would keep its entire model in memory."""
    return [deepcopy(proto) for proto in protos]


def update_metadata(model: onnx.ModelProto, entries: dict[str, str]) -> None:
    """Add `entries` to the metadata of `model`, replacing existing values of the same keys."""
    helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | entries)


def make_value_info(name: str, dtype: Any, shape: Sequence[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_group_count(convolution: NodeProto) -> int:
    return int(get_attributes(convolution).get("group", 1))


def to_int64(*values: int) -> Array:
    return np.array(values, np.int64)
