"""Check whether a model's output values are plausible for a family whose shapes they have.

Many layouts share a shape, and the wrong decoder usually detects nothing without failing. A detector returns
boxes and low scores for any image, so the outputs for a blank image are enough to refute most wrong families.
"""

import numpy as np

from skytally.detector import decode
from skytally.detector.families import BYTE_RANGE, UNIT_RANGE, ModelFamily
from skytally.detector.session import Array, ModelSession, OutputTensors

MAX_SCORE = 1.01  # an 8-bit sigmoid can exceed 1 by one quantization step
_MAX_RAW_OFFSET_CELLS = 16
_MAX_NORMALIZED_COORDINATE = 3  # a box may extend far beyond the image border
_MIN_VALID_BOX_FRACTION = 0.25
_MIN_CONDITIONAL_SCORE_SUM = 0.05
_PROBE_BLOCK_PX = 16
_SATURATED_SCORE_RANGE = (1e-9, 1 - 1e-6)
_MIN_SATURATION_INCREASE = 0.3
_MIN_BYTE_RANGE_RESPONSE_RATIO = 3


def find_value_error(family: ModelFamily, session: ModelSession, outputs: OutputTensors) -> str:
    """Describe a value in the warm-up `outputs` that `family` cannot produce, or return "".

    NaN and infinity refute no particular family: the detector rejects them on every frame.
    """
    if not all(np.isfinite(output).all() for output in outputs.values()):
        return ""
    options = decode.DecodeOptions(
        np.zeros(1, np.int64), -np.inf, session.width, session.height, session.batch_size
    )
    try:
        with np.errstate(all="ignore"):
            detections = family.decode(outputs, options)
    except decode.OutputLayoutError as error:
        return str(error)
    if family.has_top_k_output:
        detections = detections[detections.score > 0]  # some exports pad with a score of -1
    if len(invalid := detections.score[(detections.score > MAX_SCORE) | (detections.score < 1 - MAX_SCORE)]):
        return f"it returned a score of {invalid[0]:.3g}, outside [0, 1]"
    return _find_box_error(detections.xyxy, session) or _find_column_error(family, outputs)


def has_raw_grid_offsets(tensor: Array) -> bool:
    """Return whether the first two columns of `tensor` are offsets from a grid cell instead of pixels."""
    offsets = np.abs(tensor[tensor[:, :4].any(axis=1), :2])
    return not offsets.size or bool(np.median(offsets) < _MAX_RAW_OFFSET_CELLS)


def _find_box_error(xyxy: Array, session: ModelSession) -> str:
    xyxy = xyxy[xyxy.any(axis=1)]  # a row of zeros is padding
    if not len(xyxy):
        return ""
    if xyxy.max() < _MAX_NORMALIZED_COORDINATE:
        return f"all its box coordinates are below {_MAX_NORMALIZED_COORDINATE}, not boxes in pixels"
    clipped = np.clip(xyxy, 0, (session.width, session.height) * 2)
    if (clipped[:, 2:] > clipped[:, :2]).all(axis=1).mean() < _MIN_VALID_BOX_FRACTION:
        return "most of its boxes are inverted or outside the image"
    return ""


def _find_column_error(family: ModelFamily, outputs: OutputTensors) -> str:
    tensor = decode.get_first_output(outputs)
    if family.layout == "rows" and (tensor[:, 5] % 1).any():
        return "its class indices are not integers"
    if family.layout not in ("transposed", "objectness") or not tensor[:, 4].any():
        return ""
    if family.name == "yolox":
        if not has_raw_grid_offsets(tensor):
            return "its boxes are in pixels, not offsets from a grid cell"
    elif tensor[:, :2].min() < 0 and has_raw_grid_offsets(tensor):
        return "its boxes are offsets from a grid cell, not in pixels"
    # Class scores that are conditional on objectness sum to about 1 on any image.
    if family.layout == "objectness" and tensor[tensor[:, 4].argmax(), 5:].sum() < _MIN_CONDITIONAL_SCORE_SUM:
        return "its fifth column is a class score, not objectness"
    return ""


def filter_by_input_range(
    families: list[ModelFamily], session: ModelSession, blank_outputs: OutputTensors
) -> list[ModelFamily]:
    """Remove from `families` those whose pixel range, 0-1 or 0-255, the model evidently does not expect.

    Runs a test pattern in both ranges, if a family has a layout that exports of both ranges share.
    """
    ambiguous = [
        family for family in families if family.layout in ("transposed", "objectness", "boxes_and_scores")
    ]
    if not ambiguous or session.has_uint8_input:
        return families
    shape = session.get_input_shape(session.height, session.width)
    row_blocks, column_blocks = np.indices((session.height, session.width)) // _PROBE_BLOCK_PX
    blocks = np.random.default_rng(0).random((session.channel_count, session.height, session.width))
    pattern = blocks[:, row_blocks, column_blocks]
    pattern = (np.moveaxis(pattern, 0, -1) if session.has_channels_last else pattern).reshape(shape)
    probe_outputs = [session.run((pattern * scale).astype(session.dtype)) for scale in (1, 255)]
    blank, unit, byte = (
        _get_anchor_scores(ambiguous[0], outputs) for outputs in (blank_outputs, *probe_outputs)
    )

    low, high = _SATURATED_SCORE_RANGE
    unit_saturation, byte_saturation = (
        1 - np.mean((scores > low) & (scores < high)) for scores in (unit, byte)
    )
    unit_response, byte_response = (
        np.median(np.abs(np.log(np.clip(scores[:, 0], low, 1) / np.clip(blank[:, 0], low, 1))))
        for scores in (unit, byte)
    )
    if byte_saturation - unit_saturation > _MIN_SATURATION_INCREASE:
        excluded = BYTE_RANGE  # inputs 255 times too large saturate the sigmoids
    elif byte_response > max(1, _MIN_BYTE_RANGE_RESPONSE_RATIO * unit_response):
        excluded = UNIT_RANGE  # inputs 255 times too small look like a black image
    else:
        return families
    return [family for family in families if family not in ambiguous or family.normalization != excluded]


def _get_anchor_scores(family: ModelFamily, outputs: OutputTensors) -> Array:
    """Return the sigmoid outputs, with a row for each anchor."""
    if family.layout == "boxes_and_scores":
        return decode.get_boxes_and_scores(outputs)[1].astype(np.float64)
    return decode.get_first_output(outputs)[:, 4:].astype(np.float64)
