"""Read the limits of a NonMaxSuppression node from the bytes of an ONNX file.

A YOLOv7 end-to-end export has no metadata, so its score threshold exists only as a constant in the graph.
The `onnx` package is too large for the aircraft; the field numbers below are those of onnx.proto.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_TENSOR = 5
_TENSOR_FLOAT_DATA, _TENSOR_NAME, _TENSOR_RAW_DATA = 4, 8, 9
_NMS_OP_TYPE = b"NonMaxSuppression"
_MAX_BOXES_INPUT, _MIN_SCORE_INPUT = 2, 4
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_Message = defaultdict[int, list[memoryview]]


@dataclass(frozen=True)
class NmsLimits:
    min_score: float = 0.0
    max_box_count: int | None = None


def read_nms_limits(data: bytes) -> NmsLimits:
    """Return the constant limits of the first NMS node in `data`, a model that ONNX Runtime has loaded."""
    graph = _parse_message(_parse_message(memoryview(data))[_MODEL_GRAPH][0])
    nodes = [_parse_message(node) for node in graph[_GRAPH_NODE]]
    nms = next((node for node in nodes if bytes(node[_NODE_OP_TYPE][0]) == _NMS_OP_TYPE), None)
    if nms is None:
        return NmsLimits()
    tensors = {
        bytes(tensor[_TENSOR_NAME][0]): tensor for tensor in map(_parse_message, graph[_GRAPH_INITIALIZER])
    }
    for node in nodes:
        if bytes(node[_NODE_OP_TYPE][0]) == b"Constant":
            for tensor_data in _parse_message(node[_NODE_ATTRIBUTE][0])[_ATTRIBUTE_TENSOR]:
                tensors[bytes(node[_NODE_OUTPUT][0])] = _parse_message(tensor_data)
    values = {
        index: b"".join(tensor[_TENSOR_RAW_DATA] + tensor[_TENSOR_FLOAT_DATA])
        for index, name in enumerate(nms[_NODE_INPUT])
        if (tensor := tensors.get(bytes(name)))
    }
    min_score = np.frombuffer(values.get(_MIN_SCORE_INPUT, b""), "<f4").max(initial=0)
    max_box_count = int.from_bytes(values.get(_MAX_BOXES_INPUT, b""), "little")
    return NmsLimits(round(float(min_score), 6), max_box_count or None)


def _parse_message(data: memoryview) -> _Message:
    """Return the length-delimited fields of a protobuf message, by field number."""
    fields: _Message = defaultdict(list)
    offset = 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        field_number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            size, offset = _read_varint(data, offset)
            fields[field_number].append(data[offset : offset + size])
            offset += size
        elif wire_type == _VARINT:
            _, offset = _read_varint(data, offset)
        else:
            offset += _FIXED_SIZES[wire_type]
    return fields


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and the offset after it."""
    value = shift = 0
    while True:
        byte = data[offset]
        value |= (byte & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
        if byte < 0x80:
            return value, offset
