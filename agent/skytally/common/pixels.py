"""The pixels of a frame, either as an array or as a video decoder's planes that are converted on demand.

Most frames are read only at the model's input size. Scaling the planes first converts a ninth of the pixels
of a 1080p frame, and the planes take half the memory of the converted frame.
"""

from dataclasses import dataclass
from typing import TypeAlias, cast

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
"""Height × width × 3 in BGR order, or height × width for grayscale."""

_STRIP_HEIGHT_PX = 128  # keeps the intermediate arrays in the CPU cache


@dataclass(frozen=True, slots=True)
class YuvImage:
    """An 8-bit YUV 4:2:0 image of even width and height. Like an Image, it has a shape and can be sliced."""

    planes: tuple[Image, ...]
    """Y, U and V."""
    matrix: NDArray[np.float64]
    """The 3 × 4 affine transform from YUV to BGR."""

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width = self.planes[0].shape
        return height, width, 3

    def __getitem__(self, region: tuple[slice, slice]) -> Image:
        """Convert the rows and columns of `region` to BGR. Only the rows may have a step."""
        luma, *chroma_planes = self.planes
        rows = np.arange(len(luma))[region[0]]
        left, right, _ = region[1].indices(luma.shape[1])
        image = np.empty((len(rows), right - left, 3), np.uint8)
        for top in range(0, len(rows), _STRIP_HEIGHT_PX):
            strip = slice(top, top + _STRIP_HEIGHT_PX)
            channels = [luma[rows[strip], left:right]]
            for plane in chroma_planes:
                # Multiplying by 0x0101 repeats each byte, several times faster than `np.repeat`.
                samples = plane[rows[strip] // 2, left // 2 : (right + 1) // 2].astype(np.uint16) * 0x0101
                channels.append(samples.view(np.uint8)[:, left % 2 :][:, : right - left])
            cv2.transform(cv2.merge(channels), self.matrix, image[strip])
        return image


Pixels: TypeAlias = Image | YuvImage


def convert_to_array(pixels: Pixels) -> Image:
    """Return all of `pixels` as an array. An array is returned without a copy."""
    return pixels[:, :] if isinstance(pixels, YuvImage) else pixels


def copy_to_array(pixels: Pixels) -> Image:
    """Return all of `pixels` as a new array, which the caller may modify."""
    return pixels[:, :] if isinstance(pixels, YuvImage) else pixels.copy()


def resize_image(pixels: Pixels, size: tuple[int, int]) -> Image:
    """Resize `pixels` to `size` (width, height) with bilinear interpolation, as in training.

    At a scale of exactly 1/3, as from 1920 to 640, nearest-neighbor sampling gives the same pixels faster.
    """
    if pixels.shape[1::-1] == size:
        return convert_to_array(pixels)
    is_one_third = pixels.shape[1::-1] == (3 * size[0], 3 * size[1])
    interpolation = cv2.INTER_NEAREST_EXACT if is_one_third else cv2.INTER_LINEAR
    if not isinstance(pixels, YuvImage):
        return cast(Image, cv2.resize(pixels, size, interpolation=interpolation))
    planes = [cv2.resize(plane, size, interpolation=interpolation) for plane in pixels.planes]
    return cast(Image, cv2.transform(cv2.merge(planes), pixels.matrix))
