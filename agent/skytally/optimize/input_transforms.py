"""Transforms of the image input: its size ("camera shape") and its type and layout ("byte input")."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from skytally.detector.decode import STRIDE_SETS, build_anchor_grid
from skytally.detector.families import Normalization
from skytally.detector.session import Array
from skytally.optimize.graph import (
    NHWC_TO_NCHW,
    Graph,
    Shape,
    TransformNotApplicableError,
    get_group_count,
    to_int64,
)

_STRIDES = (1, 2, 4, 8, 16, 32, 64)
_ANCHOR_COUNTS = (1, 3)
_SHAPE_OPERANDS = (("Reshape", 1), ("Expand", 1), ("Resize", 3))  # operator type and input index
_CELL_TABLE_OP_TYPES = ("Add", "Sub", "Mul", "Div", "Concat")


def resize_graph_input(graph: Graph, height: int, width: int) -> Graph:
    """Return a copy of `graph`, exported for a padded square, for an input of `height` × `width` pixels.

    The image keeps its scale; only padding is removed. Convolutions accept any size, so only shape operands
    and the constants that hold a value per grid cell change.

    Raises TransformNotApplicableError if no feature map has the input's size divided by a known stride.
    """
    shapes = graph.infer_shapes()
    _, channel_count, old_height, old_width = shapes[graph.image_input]
    resizer = _GridResizer((old_height, old_width), (height, width))
    graph = graph.copy()
    graph.set_image_input(np.float32, (1, channel_count, height, width))
    for node in graph.nodes:
        for index, name in enumerate(node.input):
            if (value := graph.constants.get(name)) is None:
                continue
            if (node.op_type, index) in _SHAPE_OPERANDS:
                new_shape = resizer.resize_shape(shapes.get(node.output[0]) or value.tolist())
                node.input[index] = graph.add_constant(np.where(value > 0, to_int64(*new_shape), value))
            elif node.op_type in _CELL_TABLE_OP_TYPES:
                node.input[index] = graph.add_constant(resizer.crop_cell_table(value))
    if not any(shape[-2:] in resizer.grids for name, shape in shapes.items() if name != graph.image_input):
        raise TransformNotApplicableError("the size of no feature map is proportional to the input size")
    return graph


class _GridResizer:
    """Maps the feature grids of one input size to those of a smaller one. Sizes are (height, width)."""

    def __init__(self, old_size: tuple[int, int], new_size: tuple[int, int]) -> None:
        (old_height, old_width), (new_height, new_width) = old_size, new_size
        self.grids: dict[Shape, Shape] = {
            (old_height // stride, old_width // stride): (new_height // stride, new_width // stride)
            for stride in _STRIDES
            if not any(length % stride for length in (*old_size, *new_size))
        }
        self._retained_cells: dict[int, Array] = {}
        """Indices of the cells that remain, keyed by the old length of the flattened grid."""
        for strides in (*STRIDE_SETS, *((stride,) for stride in _STRIDES if stride >= 4)):
            column, row, stride = build_anchor_grid(*old_size, strides).T
            is_inside = (column * stride < new_width) & (row * stride < new_height)
            self._retained_cells[len(row)] = np.flatnonzero(is_inside)

    def resize_shape(self, shape: Sequence[int]) -> list[int]:
        """Return `shape` with its grid dimensions resized.

        Only the last matching axis changes: the channel axis precedes it and may equal the cell count.
        """
        sizes = list(shape)
        for axis in reversed(range(1, len(sizes))):
            if axis > 2 and (new_grid := self.grids.get(tuple(sizes[axis - 1 : axis + 1]))):
                return [*sizes[: axis - 1], *new_grid, *sizes[axis + 1 :]]
            for anchor_count in _ANCHOR_COUNTS:
                cell_count, remainder = divmod(sizes[axis], anchor_count)
                if not remainder and cell_count in self._retained_cells:
                    sizes[axis] = anchor_count * len(self._retained_cells[cell_count])
                    return sizes
        return sizes

    def crop_cell_table(self, constant: Array) -> Array:
        """Crop `constant` to the new grid if it holds a value per cell; otherwise return it unchanged."""
        is_per_channel = constant.ndim == 4 and constant.shape[2:] == (1, 1)
        for axis in reversed(range(constant.ndim)):
            if axis and (new_grid := self.grids.get(constant.shape[axis - 1 : axis + 1])):
                return constant.take(range(new_grid[0]), axis - 1).take(range(new_grid[1]), axis)
            if constant.shape[axis] in self._retained_cells and not is_per_channel:
                return constant.take(self._retained_cells[constant.shape[axis]], axis)
        return constant


def convert_input_to_uint8(graph: Graph, normalization: Normalization) -> Graph:
    """Return a copy of `graph` that takes uint8 NHWC images in BGR order and applies `normalization` itself.

    Where possible, the channel order and the gains are folded into the weights of the first convolution.
    """
    _, channel_count, height, width = graph.infer_shapes()[graph.image_input]
    gains, offsets = np.array(normalization.compute_gains_and_offsets(channel_count), np.float32).T[
        ..., None, None
    ]
    channel_order = np.arange(channel_count)[:: -1 if normalization.channel_order == "RGB" else 1]

    graph = graph.copy()
    graph.set_image_input(np.uint8, (1, height, width, channel_count))
    consumers, nodes, graph.nodes = graph.get_consumers()[graph.image_input], graph.nodes, []
    transposed = graph.add_node("Transpose", graph.image_input, perm=NHWC_TO_NCHW)
    float_image = graph.add_node("Cast", transposed, to=TensorProto.FLOAT)
    normalized = float_image
    if channel_order[0]:
        normalized = graph.add_node("Gather", normalized, channel_order, axis=1)
    if (gains != 1).any():
        normalized = graph.add_node("Mul", normalized, gains)
    if offsets.any():
        normalized = graph.add_node("Add", normalized, offsets)
    for node in consumers:
        # An offset cannot be folded: it would also apply to the convolution's zero padding.
        if graph.is_convolution(node) and get_group_count(node) == 1 and not offsets.any():
            weights, bias = graph.get_weights_and_bias(node)
            graph.set_weights_and_bias(node, (weights * gains)[:, channel_order], bias)
            node.input[0] = float_image
        else:
            node.input[:] = [normalized if name == graph.image_input else name for name in node.input]
    graph.nodes += nodes
    return graph.eliminate_dead_nodes()


def find_unnormalized_image(graph: Graph) -> str | None:
    """Return the name of the float32 NCHW copy of the uint8 image input; None if the input is not uint8."""
    if (
        next(info for info in graph.inputs if info.name == graph.image_input).type.tensor_type.elem_type
        != TensorProto.UINT8
    ):
        return None
    consumers = graph.get_consumers()
    (transpose,) = consumers[graph.image_input]
    (cast,) = consumers[transpose.output[0]]
    return str(cast.output[0])
