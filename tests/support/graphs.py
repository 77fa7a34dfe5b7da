"""Builders of small ONNX detectors for tests.

- The blob detector computes its output from the image, for end-to-end tests.
- The constant model returns fixed outputs, for tests of output decoding.
- The small YOLO has the architecture of a real network, for tests of graph transforms.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from skytally.detector.detector import Detector
from skytally.detector.settings import DetectorSettings

BLOB_PX = 16
BACKGROUND_INTENSITY = 20


def write_onnx_model(path, nodes, inputs, outputs, constants, metadata):
    """Write an ONNX model with the given graph and metadata, and return `path`."""
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def draw_blobs(blobs, size=(128, 128)):
    """Return a dark image of `size` (width, height), with a square for each (left, top, score) in `blobs`."""
    image = np.full((size[1], size[0], 3), BACKGROUND_INTENSITY, np.uint8)
    for left, top, score in blobs:
        image[top : top + BLOB_PX, left : left + BLOB_PX] = round(255 * score)
    return image


def get_blob_box(left, top):
    """Return the xyxy box of the blob whose top-left corner is at (`left`, `top`)."""
    return (left, top, left + BLOB_PX, top + BLOB_PX)


def write_blob_detector(path, size=(128, 128), names=("person",), channels=3, **metadata):
    """Write a model in the YOLOv8 layout that locates bright 16-pixel squares exactly, and return `path`.

    A square's score is its intensity divided by 255; scores up to 0.15 are not reported. Images must have
    the model's `size` (width, height), a dark background, and squares at least 16 pixels apart. Only the
    first class of `names` is ever detected.
    """
    width, height = size
    rows, columns = np.indices((height - BLOB_PX + 1, width - BLOB_PX + 1)).reshape(2, -1)
    box_sizes = np.full_like(rows, BLOB_PX)
    constants = {
        "window": np.full((1, channels, BLOB_PX, BLOB_PX), 1 / channels / BLOB_PX**2, np.float32),
        "dark": np.float32(0.15),
        "flat": np.array([1, 1, -1]),
        "boxes": np.float32([[columns + BLOB_PX / 2, rows + BLOB_PX / 2, box_sizes, box_sizes]]),
        "others": np.zeros((1, len(names) - 1, len(rows)), np.float32),
    }
    nodes = [
        helper.make_node("Conv", ["images", "window"], ["mean"]),
        helper.make_node("MaxPool", ["mean"], ["across"], kernel_shape=[1, 15], pads=[0, 7, 0, 7]),
        helper.make_node("MaxPool", ["across"], ["best"], kernel_shape=[15, 1], pads=[7, 0, 7, 0]),
        helper.make_node("GreaterOrEqual", ["mean", "best"], ["peak"]),
        helper.make_node("Greater", ["mean", "dark"], ["bright"]),
        helper.make_node("And", ["peak", "bright"], ["found"]),
        helper.make_node("Cast", ["found"], ["gate"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["mean", "gate"], ["map"]),
        helper.make_node("Reshape", ["map", "flat"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores", "others"], ["output0"], axis=1),
    ]
    inputs = [_make_value_info("images", np.float32, [1, channels, height, width])]
    outputs = [_make_value_info("output0", np.float32, [1, 4 + len(names), len(rows)])]
    return write_onnx_model(
        path, nodes, inputs, outputs, constants, {"names": dict(enumerate(names))} | metadata
    )


def write_constant_model(
    path,
    outputs,
    shape=(1, 3, 64, 64),
    dtype=np.float32,
    extra=(),
    tensor="",
    has_batch_axis=True,
    **metadata,
):
    """Write a model that always returns `outputs`, and return `path`.

    With `has_batch_axis`, each output is repeated along a new first axis, to the input's batch size.
    `shape` and `dtype` describe the image input. `extra` lists further inputs as (name, dtype, shape).
    `tensor` is the prefix of the initializer names, from which some model families are identified.
    """
    batch_size = shape[0] if isinstance(shape[0], int) else 1
    arrays = {
        name: np.asarray([value] * batch_size if has_batch_axis else value) for name, value in outputs.items()
    }
    arrays = {
        name: array.astype(dtype) if array.dtype.kind == "f" else array for name, array in arrays.items()
    }
    input_specs = [("images", dtype, shape), *extra]
    return write_onnx_model(
        path,
        [helper.make_node("Identity", [f"{tensor}.{name}"], [name]) for name in arrays],
        [_make_value_info(*spec) for spec in input_specs],
        [_make_value_info(name, array.dtype, array.shape) for name, array in arrays.items()],
        {f"{tensor}.{name}": array for name, array in arrays.items()},
        metadata,
    )


def rewrite_model(source_path, path, nodes=(), output_names=(), constants=None, channels_last=False):
    """Write the model at `source_path` to `path` without metadata, and return `path`.

    `nodes` are appended; they read the original output as "head". `output_names` replace the outputs.
    `channels_last` converts the input to NHWC.
    """
    model = onnx.load(source_path)
    graph = model.graph
    del model.metadata_props[:]
    if nodes:
        graph.node.extend([helper.make_node("Identity", [graph.output[0].name], ["head"]), *nodes])
        graph.initializer.extend(
            numpy_helper.from_array(value, name) for name, value in (constants or {}).items()
        )
        del graph.output[:]
        graph.output.extend(map(helper.make_empty_tensor_value_info, output_names))
    if channels_last:
        image = graph.input[0]
        batch_size, channel_count, height, width = (
            axis.dim_value for axis in image.type.tensor_type.shape.dim
        )
        graph.node.insert(0, helper.make_node("Transpose", ["nhwc"], [image.name], perm=[0, 3, 1, 2]))
        image.CopyFrom(_make_value_info("nhwc", np.float32, [batch_size, height, width, channel_count]))
    onnx.save(model, path)
    return path


def _make_value_info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def write_small_yolo(path, size_px=128, names=("person", "car", "boat"), channels=3, concatenated_head=False):
    """Write a model with random weights and the layer types of YOLOv8, and return `path`.

    It has SiLU, splits, residual connections, pooling, upsampling and the YOLOv8 head. `concatenated_head`
    selects the older export, which concatenates each level's boxes and scores before flattening them.
    """
    rng, nodes, constants = np.random.default_rng(1), [], {}

    def add_node(op_type, *inputs, output_count=1, **attributes):
        input_names = []
        for value in inputs:
            if not isinstance(value, str):
                constants[f"c{len(constants)}"] = value
            input_names.append(value if isinstance(value, str) else f"c{len(constants) - 1}")
        output_names = [f"t{len(nodes)}_{index}" for index in range(output_count)]
        nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return output_names if output_count > 1 else output_names[0]

    def add_conv(x, in_channels, out_channels, kernel=3, stride=1, bias=0.0, silu=True):
        weights = rng.normal(0, 1.6 / kernel / in_channels**0.5, (out_channels, in_channels, kernel, kernel))
        biases = rng.normal(bias, 0.1, out_channels)
        attributes = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "dilations": [1, 1], "group": 1}
        y = add_node("Conv", x, np.float32(weights), np.float32(biases), **attributes)
        return add_node("Mul", y, add_node("Sigmoid", y)) if silu else y

    def flatten_levels(levels, channel_count):
        flattened = (add_node("Reshape", level, np.array([1, channel_count, -1])) for level in levels)
        return add_node("Concat", *flattened, axis=2)

    x = add_conv(add_conv(add_conv("images", channels, 8, stride=2), 8, 8, stride=2), 8, 16, stride=2)
    left, right = add_node("Split", add_conv(x, 16, 16, 1), np.array([8, 8]), output_count=2, axis=1)
    residual = add_node("Add", right, add_conv(right, 8, 8))
    fine = add_conv(add_node("Concat", left, right, residual, axis=1), 24, 16, 1)
    middle = add_conv(fine, 16, 16, stride=2)
    coarse = add_conv(middle, 16, 16, stride=2)
    pooled = add_node("MaxPool", coarse, kernel_shape=[3, 3], pads=[1] * 4)
    coarse = add_conv(add_node("Concat", coarse, pooled, axis=1), 32, 16)
    upsampled = add_node("Resize", coarse, "", np.float32([1, 1, 2, 2]))
    middle = add_conv(add_node("Concat", upsampled, middle, axis=1), 32, 16, 1)

    bin_count, class_count, levels = 4, len(names), (fine, middle, coarse)
    box_features = [add_conv(add_conv(level, 16, 16), 16, 16) for level in levels]
    box_logits = [add_conv(features, 16, 4 * bin_count, 1, silu=False) for features in box_features]
    logits = [
        add_conv(add_conv(level, 16, 16), 16, class_count, 1, bias=-2.0, silu=False) for level in levels
    ]
    if concatenated_head:
        level_outputs = [add_node("Concat", *pair, axis=1) for pair in zip(box_logits, logits, strict=True)]
        flattened = flatten_levels(level_outputs, 4 * bin_count + class_count)
        split_sizes = np.array([4 * bin_count, class_count])
        box_logits, logits = add_node("Split", flattened, split_sizes, output_count=2, axis=1)
    else:
        box_logits, logits = flatten_levels(box_logits, 4 * bin_count), flatten_levels(logits, class_count)

    cells = np.float32(
        [
            (x + 0.5, y + 0.5, stride)
            for stride in (8, 16, 32)
            for y, x in np.ndindex(size_px // stride, size_px // stride)
        ]
    ).T[None]
    cell_count = cells.shape[2]
    box_logits = add_node("Reshape", box_logits, np.array([1, 4, bin_count, cell_count]))
    probabilities = add_node("Softmax", add_node("Transpose", box_logits, perm=[0, 2, 1, 3]), axis=1)
    distances = add_node("Conv", probabilities, np.arange(bin_count, dtype=np.float32).reshape(1, -1, 1, 1))
    distances = add_node("Reshape", distances, np.array([1, 4, cell_count]))
    left_top, right_bottom = add_node("Split", distances, np.array([2, 2]), output_count=2, axis=1)
    offsets = add_node("Mul", add_node("Sub", right_bottom, left_top), np.float32(0.5))
    centres, sizes = add_node("Add", cells[:, :2], offsets), add_node("Add", left_top, right_bottom)
    boxes = add_node("Mul", add_node("Concat", centres, sizes, axis=1), cells[:, 2])
    output_name = add_node("Concat", boxes, add_node("Sigmoid", logits), axis=1)
    inputs = [_make_value_info("images", np.float32, [1, channels, size_px, size_px])]
    outputs = [_make_value_info(output_name, np.float32, [1, 4 + class_count, cell_count])]
    return write_onnx_model(path, nodes, inputs, outputs, constants, {"names": dict(enumerate(names))})


def get_real_model_path(data_directory, name):
    """Return the path of the pretrained model `name`. Skip the test if ONNX Runtime is too old for it."""
    if name == "yolo26n_int8" and tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24):
        pytest.skip("yolo26n_int8 uses signed ConvInteger, which needs ONNX Runtime 1.24")
    return data_directory / "models" / f"{name}.onnx"


def open_detector(path, **settings) -> Detector:
    return Detector(DetectorSettings(model=str(path), **settings))
