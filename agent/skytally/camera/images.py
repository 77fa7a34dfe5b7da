"""Read, crop and encode images, and convert pixels to this package's output format: 8-bit grayscale or BGR.

- EXIF orientation is applied, so an image's size and pixels come from the same decode.
- A truncated JPEG is an error. OpenCV would fill the missing rows with gray, hiding any object in them.
  Only the last few blocks may be missing, as they are in the files that a DJI Zenmuse XT S writes.
"""

import logging
import re
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.camera.source import Image
from skytally.camera.thermal import stretch_thermal_contrast
from skytally.common import files
from skytally.common.errors import InputError
from skytally.common.pixels import Pixels
from skytally.schema.records import Box

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".rjpg", ".mpo"}
    | {".png", ".bmp", ".tif", ".tiff", ".webp", ".jp2", ".pgm", ".ppm", ".pnm"}
)
MAX_IMAGE_BYTES = 256 << 20
CROP_SIZE_PX = 192
"""The longer side of an encoded crop."""

# STORED VALUE. Flight logs hold these errors as the text of `corrupt_frame` events, and readers parse the
# file name from the "{path}: " prefix. `read_bytes` uses the same prefix.
_IMAGE_ERROR_FORMAT = "{path}: {reason}"

_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff]")
_MIN_CROP_REGION_PX = 72
_CROP_REGION_TO_BOX_RATIO = 2.5
_JPEG_SEQUENTIAL_FRAMES = frozenset({b"\xff\xc0", b"\xff\xc1"})
_JPEG_BLOCK_HEIGHT_PX = 16
_JPEG_MISSING_INTENSITY = 128
_MAX_MISSING_AREA_PX = 2048
_MAX_MISSING_FRACTION = 0.005
_CHANNEL_SAMPLE_STEP_PX = 8
_MAX_GRAY16_CHANNEL_DIFFERENCE = 16
"""The rounding error of a conversion from YUV, which a color image exceeds."""


def list_images(directory: Path) -> list[Path]:
    """Return the image files directly in `directory`, in natural order. Raises InputError if unreadable."""
    try:
        paths = [path for path in directory.iterdir() if is_image_path(path) and not path.is_dir()]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}") from error
    return sorted(paths, key=get_natural_sort_key)


def is_image_path(path: Path) -> bool:
    """Return whether `path` has an image suffix and is not a hidden file, such as `._1.jpg`."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Return a key that compares digit runs as integers, so that 2 sorts before 10."""
    tokens = re.split(r"(\d+)", path.stem.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path.name


def read_image(path: Path) -> Image:
    """Decode the image at `path`. Raises InputError, starting with "{path}: ", if it cannot be read."""
    data = files.read_bytes(path, MAX_IMAGE_BYTES)
    if data.startswith(_JPEG_START) and (data := _terminate_jpeg(data)) == b"":
        raise InputError(_IMAGE_ERROR_FORMAT.format(path=path, reason="the JPEG is truncated"))
    pixels = _decode_image(data, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        reason = "not an image, or a corrupt or oversized one"
        raise InputError(_IMAGE_ERROR_FORMAT.format(path=path, reason=reason))
    return convert_to_image(pixels)


def _decode_image(data: bytes, flags: int) -> NDArray[Any] | None:
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        logger.debug("OpenCV rejected an image of %d bytes", len(data), exc_info=True)
        return None


def encode_jpeg(image: Image, quality: int) -> bytes:
    """Encode `image` as a JPEG of `quality` (0 to 100). Raises ValueError if the encoder fails."""
    encoded, data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    if not encoded:
        raise ValueError(f"an image of shape {image.shape} cannot be encoded as JPEG")
    return data.tobytes()


def decode_jpeg(jpeg: bytes | None) -> Image | None:
    """Decode `jpeg` to BGR. Return None if it is missing or corrupt."""
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) if jpeg else None
    return None if image is None else np.asarray(image, np.uint8)


def compute_crop_region(image: Pixels, xyxy: Box, *, square: bool) -> tuple[int, int, int, int]:
    """Return the pixel corners of a square region around the box `xyxy`, shifted to lie inside `image`.

    A region that exceeds `image` is clipped on each axis separately, or, with `square`, on both equally.
    """
    image_height, image_width = image.shape[:2]
    x1, y1, x2, y2 = xyxy
    side_px = int(max(_CROP_REGION_TO_BOX_RATIO * max(x2 - x1, y2 - y1), _MIN_CROP_REGION_PX))
    width, height = min(side_px, image_width), min(side_px, image_height)
    if square:
        width = height = min(width, height)
    left = int(min(max((x1 + x2 - width) / 2, 0), image_width - width))
    top = int(min(max((y1 + y2 - height) / 2, 0), image_height - height))
    return left, top, left + width, top + height


def convert_to_image(pixels: NDArray[Any]) -> Image:
    """Convert `pixels` to 8-bit grayscale or BGR, dropping an alpha channel."""
    if pixels.ndim == 3 and pixels.shape[2] != 3:
        pixels = np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] > 3 else pixels[..., 0])
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.ndim == 3:
        sample = pixels[::_CHANNEL_SAMPLE_STEP_PX, ::_CHANNEL_SAMPLE_STEP_PX]
        if pixels.dtype == np.uint16 and np.ptp(sample, axis=2).max() > _MAX_GRAY16_CHANNEL_DIFFERENCE:
            return cast(Image, (pixels >> 8).astype(np.uint8))
        if pixels.dtype == np.uint16 or np.array_equal(sample[..., 0], sample[..., 2], equal_nan=True):
            pixels = pixels[..., 1]  # raw thermal data, repeated in each channel
    return stretch_thermal_contrast(pixels)


def _terminate_jpeg(data: bytes) -> bytes:
    """Return `data` with an end marker after its main scan, or no bytes if it is truncated."""
    offset, is_sequential = len(_JPEG_START), False
    # Headers are skipped by their length: a thumbnail has its own scan and end marker.
    while (marker := _JPEG_MARKER.search(data, offset)) and marker[0] != _JPEG_SCAN:
        is_sequential |= marker[0] in _JPEG_SEQUENTIAL_FRAMES
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
    if marker and data.rfind(_JPEG_END, marker.end()) >= 0:
        return data
    data = data.rstrip(b"\0") + _JPEG_END  # zero padding would decode as blocks
    return data if marker and is_sequential and _is_nearly_complete(data) else b""


def _is_nearly_complete(jpeg: bytes) -> bool:
    """Return whether at most a few blocks at the end of the last row of the sequential `jpeg` are missing."""
    pixels = _decode_image(jpeg, cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        return False
    is_decoded = pixels[-1, ::-1] != _JPEG_MISSING_INTENSITY
    max_area_px = min(_MAX_MISSING_AREA_PX, _MAX_MISSING_FRACTION * pixels.size)
    return bool(is_decoded.any() and is_decoded.argmax() * _JPEG_BLOCK_HEIGHT_PX <= max_area_px)
