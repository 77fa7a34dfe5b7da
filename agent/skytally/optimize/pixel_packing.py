"""Rewrite the first convolution to read four adjacent pixels as the channels of one.

ONNX Runtime's fast int8 kernels need a multiple of four input channels, and an image has one or three. In
channels-last order, packing the input and unpacking the output are reshapes, and the result is identical.
"""

from typing import Any

import numpy as np

from skytally.optimize.quantization import QuantizedWeights

_PACKED_PIXEL_COUNT = 4


def can_pack_pixels(attributes: dict[str, Any], input_width: int, output_width: int) -> bool:
    """Return whether a convolution with `attributes` has a whole number of outputs per packed pixel."""
    stride = attributes.get("strides", [1, 1])[1]
    return (
        (attributes.get("group", 1), attributes.get("dilations", [1, 1])) == (1, [1, 1])
        and "pads" in attributes
        and _PACKED_PIXEL_COUNT % stride == input_width % _PACKED_PIXEL_COUNT == 0
        and output_width * stride == input_width
    )


def pack_convolution(
    weights: QuantizedWeights, attributes: dict[str, Any]
) -> tuple[QuantizedWeights, dict[str, Any]]:
    """Return the weights and attributes of the convolution that is equivalent on packed pixels."""
    output_count, channel_count, height, width = weights.values.shape
    row_stride, stride = attributes.get("strides", [1, 1])
    top, left, bottom, _ = attributes["pads"]
    packed_left = -(-left // _PACKED_PIXEL_COUNT)
    # The column at which each output pixel's kernel starts, within the packed kernel.
    offsets = np.arange(0, _PACKED_PIXEL_COUNT, stride) + packed_left * _PACKED_PIXEL_COUNT - left
    packed_width = -(-int(offsets[-1] + width) // _PACKED_PIXEL_COUNT)
    kernels = np.zeros(
        (len(offsets), output_count, height, packed_width * _PACKED_PIXEL_COUNT, channel_count), np.int8
    )
    for kernel, offset in zip(kernels, offsets, strict=True):
        kernel[:, :, offset : offset + width] = weights.values.transpose(0, 2, 3, 1)
    values = kernels.reshape(len(offsets) * output_count, height, packed_width, -1).transpose(0, 3, 1, 2)
    packed = QuantizedWeights(
        values, np.tile(weights.scale, len(offsets)), np.tile(weights.bias, len(offsets))
    )
    pads = [top, packed_left, bottom, packed_width - 1 - packed_left]
    return packed, {"strides": [row_stride, 1], "pads": pads}
