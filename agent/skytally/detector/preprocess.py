"""Resize, pad and normalize an image to a model's input tensor, and map boxes back to the image.

Boxes are mapped with the scale and padding actually applied, after rounding, so the inverse is pixel-exact.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from skytally.camera.source import Image
from skytally.common.pixels import Pixels, resize_image
from skytally.detector.families import (
    DYNAMIC_SIZE_IDENTITY,
    GRAYSCALE_IDENTITY,
    SHORT_SIDE_800,
    STATIC_SIZE_IDENTITY,
    STRETCH,
    TOP_LEFT_LETTERBOX,
    ModelFamily,
)
from skytally.detector.session import Array, ModelSession
from skytally.metrics.boxes import FloatArray
from skytally.metrics.size_recall import DETR_MAX_LONG_SIDE_PX, DETR_SHORT_SIDE_PX

PAD_VALUE = 114

# The workers already occupy every core; OpenCV's own threads would only busy-wait.
cv2.setNumThreads(1)


@dataclass(frozen=True, slots=True)
class LetterboxTransform:
    """The scale and padding from an image to the model's input. Sizes are (width, height) in pixels."""

    image_size: tuple[int, int]
    input_size: tuple[int, int]
    resized_size: tuple[int, int]
    pad_left: int = 0
    pad_top: int = 0

    def map_boxes_to_image(self, xyxy: FloatArray) -> FloatArray:
        """Convert `xyxy` from input pixels to image pixels, clipped to the image."""
        limits = np.array(self.image_size * 2, np.float64)
        mapped = (xyxy - (self.pad_left, self.pad_top) * 2) * (limits / (self.resized_size * 2))
        clipped: FloatArray = np.minimum(np.maximum(mapped, 0.0), limits)
        return clipped


def format_preprocessing_identity(session: ModelSession, family: ModelFamily) -> str:
    """Return the pipeline's `preprocessing` string, such as "RGB, 0-1, stretch to 640×640".

    STORED VALUE: calibrations are matched by this exact string, so its format must never change.
    """
    color = GRAYSCALE_IDENTITY if session.channel_count == 1 else family.normalization.channel_order
    size = f"{session.width}×{session.height}"
    if family.resize_mode == SHORT_SIDE_800:
        resizing = SHORT_SIDE_800 if session.has_dynamic_size else f"{STRETCH} {STATIC_SIZE_IDENTITY} {size}"
    elif session.has_dynamic_size and family.resize_mode != STRETCH:
        resizing = f"{family.resize_mode} {DYNAMIC_SIZE_IDENTITY} {size}"
    else:
        resizing = f"{family.resize_mode} {STATIC_SIZE_IDENTITY} {size}"
    return f"{color}, {family.normalization.identity}, {resizing}"


def get_stride_px(session: ModelSession) -> int:
    """Return the model's largest stride. A convolutional model's input size must be a multiple of it."""
    declared = session.metadata.get("stride", "")
    return max(32, int(declared)) if declared.isdecimal() and len(declared) < 4 else 32


def compute_transform(
    session: ModelSession, family: ModelFamily, width: int, height: int
) -> LetterboxTransform:
    """Compute the transform from an image of `width` × `height` pixels to the model's input."""
    image_size, input_size = (width, height), (session.width, session.height)
    if family.resize_mode == SHORT_SIDE_800 and session.has_dynamic_size:
        scale = min(DETR_SHORT_SIDE_PX / min(image_size), DETR_MAX_LONG_SIDE_PX / max(image_size))
        resized_size = _scale_size(width, height, scale)
        return LetterboxTransform(image_size, resized_size, resized_size)
    if family.resize_mode in (STRETCH, SHORT_SIDE_800):
        return LetterboxTransform(image_size, input_size, input_size)
    resized_size = _scale_size(width, height, min(session.width / width, session.height / height))
    resized_width, resized_height = resized_size
    if session.has_dynamic_size:
        stride = get_stride_px(session)
        input_size = (resized_width + -resized_width % stride, resized_height + -resized_height % stride)
    if family.resize_mode == TOP_LEFT_LETTERBOX:
        return LetterboxTransform(image_size, input_size, resized_size)
    pad_left, pad_top = (input_size[0] - resized_width) // 2, (input_size[1] - resized_height) // 2
    return LetterboxTransform(image_size, input_size, resized_size, pad_left, pad_top)


def _scale_size(width: int, height: int, scale: float) -> tuple[int, int]:
    return max(1, round(width * scale)), max(1, round(height * scale))


class InputBuffer:
    """An input tensor that is reused across frames, so that its padding is written only once."""

    def __init__(self, session: ModelSession, family: ModelFamily) -> None:
        self._session = session
        self._family = family
        self._gains_and_offsets = family.normalization.compute_gains_and_offsets(session.channel_count)
        self._transform: LetterboxTransform | None = None
        self._tensor: Array = np.empty(0)

    def load_image(self, image: Pixels) -> tuple[Array, LetterboxTransform]:
        """Preprocess `image` and return the tensor and its transform. The next call overwrites the tensor."""
        height, width = image.shape[:2]
        transform = self._transform
        if transform is None or transform.image_size != (width, height):
            transform = self._transform = compute_transform(self._session, self._family, width, height)
            self._fill_padding(transform)
        resized: Any = resize_image(image, transform.resized_size)
        if self._session.channel_count == 1 and resized.ndim == 3:
            resized = cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY)
        rows = slice(transform.pad_top, transform.pad_top + transform.resized_size[1])
        columns = slice(transform.pad_left, transform.pad_left + transform.resized_size[0])
        if self._session.has_uint8_input:
            self._tensor[0, rows, columns] = np.atleast_3d(resized)
        else:
            self._write_normalized_planes(resized, self._get_planes()[:, rows, columns])
        return self._tensor, transform

    def _get_planes(self) -> Array:
        """Return a channels × height × width view of the tensor."""
        planes: Array = self._tensor[0]
        return planes.transpose(2, 0, 1) if self._session.has_channels_last else planes

    def _fill_padding(self, transform: LetterboxTransform) -> None:
        shape = self._session.get_input_shape(transform.input_size[1], transform.input_size[0])
        if self._tensor.shape != shape:
            self._tensor = np.empty(shape, self._session.dtype)
        if self._session.has_uint8_input:
            self._tensor[:] = PAD_VALUE
        else:
            for plane, (gain, offset) in zip(self._get_planes(), self._gains_and_offsets, strict=True):
                plane[:] = PAD_VALUE * gain + offset

    def _write_normalized_planes(self, image: Image, destination: Array) -> None:
        planes = list(cv2.split(image)) if image.ndim == 3 else [image] * len(destination)
        if self._family.normalization.channel_order == "RGB":
            planes.reverse()
        for plane, target, (gain, offset) in zip(planes, destination, self._gains_and_offsets, strict=True):
            np.multiply(plane, np.float32(gain), out=target, dtype=np.float32)
            if offset:
                target += offset
