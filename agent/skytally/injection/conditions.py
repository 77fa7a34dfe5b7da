"""Measures imaging conditions, and compares those of search frames with those of a reference pass.

The measures depend on the scene as well as on the camera, so only medians of several frames are compared.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.camera.source import Image
from skytally.schema.reference import ConditionChange

FloatImage = NDArray[Any]

_WINDOW_WIDTH_PX, _WINDOW_HEIGHT_PX = 640, 512
"""Blur and noise are measured at full resolution in a central window, so their cost is bounded."""
_JPEG_BLOCK_PX = 16
_THUMBNAIL_SIZE = (160, 128)
_NOISE_KERNEL = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) * (math.sqrt(math.pi / 2) / 6)
"""Immerkær's operator, scaled so that its mean absolute response is the noise's standard deviation."""
_FLOOR = 1.0
"""In grey levels. It is added to both terms of a ratio: less noise or contrast than this has no effect."""
_FLAT_GRADIENT_ENERGIES = (4.0, 0.5)
"""Per pixel, before and after the known blur. With them, an image without edges reads as sharp."""
_REBLUR_SIGMA_PX = 2.0
_MAX_BLUR_VARIANCE_PX2 = 36.0
_MAX_GREY_SATURATION, _MIN_COLOUR_SATURATION = 2.0, 12.0
_MAX_INVERTED_Z_SCORE = -5.0
_SMOOTHING_FRAMES = 3


class ImageConditions(NamedTuple):
    """The conditions of one frame, or their median over several."""

    blur_x_px2: float
    blur_y_px2: float
    """The variance of the blur of the strongest edges, plus an offset that cancels in a difference."""
    contrast: float
    """A robust standard deviation of the intensity, which a few small objects do not affect."""
    noise: float
    saturation: float


def crop_measurement_window(image: Image) -> Image:
    """Return the central window of `image`, aligned to the JPEG block grid."""
    top, left = (
        max(0, size_px - window_px) // 2 // _JPEG_BLOCK_PX * _JPEG_BLOCK_PX
        for size_px, window_px in zip(image.shape, (_WINDOW_HEIGHT_PX, _WINDOW_WIDTH_PX), strict=False)
    )
    return image[top : top + _WINDOW_HEIGHT_PX, left : left + _WINDOW_WIDTH_PX]


def measure_conditions(image: Image, window: Image) -> tuple[ImageConditions, FloatImage]:
    """Return the conditions of `image`, whose measurement window is `window`, and its noise residual."""
    grey = _convert_to_grey(window)
    local_noise = cv2.resize(
        np.abs(cv2.filter2D(grey, -1, _NOISE_KERNEL)), (16, 16), interpolation=cv2.INTER_AREA
    )
    thumbnail = np.asarray(cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_NEAREST), np.uint8)
    conditions = ImageConditions(
        *_measure_blur(grey),
        contrast=float(np.ptp(np.percentile(cv2.blur(_convert_to_grey(thumbnail), (3, 3)), (3, 97)))) / 4,
        noise=float(np.percentile(local_noise, 25)),  # the flattest blocks contain the least texture
        saturation=float(np.ptp(thumbnail, axis=2).mean()) if thumbnail.ndim == 3 else 0.0,
    )
    grey -= cv2.blur(grey, (5, 5))
    return conditions, np.clip(grey, -1, 1, out=grey)


def _convert_to_grey(image: Image) -> FloatImage:
    return (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image).astype(np.float32)


def _measure_blur(grey: FloatImage) -> tuple[float, float]:
    """Estimate the blur variance along x and y from how much a known blur weakens the gradients.

    Over a step edge of blur σ, the sum of the gradient's fourth power is proportional to 1 / σ³.
    """
    denoised = cv2.GaussianBlur(grey, (0, 0), 1.0)
    reblurred = cv2.GaussianBlur(denoised, (0, 0), _REBLUR_SIGMA_PX)
    variances = []
    for dx, dy in ((1, 0), (0, 1)):
        before, after = (
            _compute_gradient_energy(pixels, dx, dy) + floor
            for pixels, floor in zip((denoised, reblurred), _FLAT_GRADIENT_ENERGIES, strict=True)
        )
        excess = max((before / after) ** (2 / 3) - 1, _REBLUR_SIGMA_PX**2 / _MAX_BLUR_VARIANCE_PX2)
        variances.append(_REBLUR_SIGMA_PX**2 / excess)
    return variances[0], variances[1]


def _compute_gradient_energy(grey: FloatImage, dx: int, dy: int) -> float:
    """Return the mean fourth power of the gradient of `grey` in the direction (`dx`, `dy`)."""
    gradient = cv2.Sobel(grey, -1, dx, dy, ksize=1)
    return cv2.norm(np.square(gradient, out=gradient), cv2.NORM_L2SQR) / grey.size


def _compute_median(measurements: Sequence[ImageConditions]) -> ImageConditions:
    return ImageConditions(*np.median(measurements, axis=0).tolist())


class ConditionComparator:
    """Compares the most recent search frames with the frames of one reference pass.

    No statistic of a thermal scene reveals the palette's polarity reliably. The sensor's fixed-pattern noise
    does: it is the same in every frame, and its sign follows the palette.
    """

    def __init__(self) -> None:
        self._reference: dict[int, ImageConditions] = {}
        self._fixed_pattern: FloatImage | None = None
        self._recent: deque[ImageConditions] = deque(maxlen=_SMOOTHING_FRAMES)

    def add_reference_frame(
        self, frame: int, conditions: ImageConditions, noise_residual: FloatImage
    ) -> None:
        """Add reference frame number `frame`, or replace its `conditions`."""
        self._reference[frame] = conditions
        if self._fixed_pattern is None or self._fixed_pattern.shape != noise_residual.shape:
            self._fixed_pattern = np.zeros_like(noise_residual)
        self._fixed_pattern += noise_residual

    def compare_search_frame(
        self, conditions: ImageConditions, noise_residual: FloatImage, ground_sample_ratio: float
    ) -> ConditionChange:
        """Add a search frame, and return the change from the reference frames, of which there must be one."""
        self._recent.append(conditions)
        reference, current = _compute_median(list(self._reference.values())), _compute_median(self._recent)
        blur_x_px, blur_y_px = (
            round(math.sqrt(max(0.0, after - before)), 2)
            for before, after in zip(reference[:2], current[:2], strict=True)
        )
        blur_ratios = (
            math.sqrt(after / before) for before, after in zip(reference[:2], current[:2], strict=True)
        )
        min_saturation, max_saturation = sorted((reference.saturation, current.saturation))
        return ConditionChange(
            extra_blur_px=(blur_x_px, blur_y_px),
            blur_ratio=round(max(blur_ratios, key=lambda ratio: abs(math.log(ratio))), 2),
            contrast_ratio=round((current.contrast + _FLOOR) / (reference.contrast + _FLOOR), 2),
            noise_ratio=round((current.noise + _FLOOR) / (reference.noise + _FLOOR), 2),
            is_inverted=self._correlate_fixed_pattern(noise_residual) < _MAX_INVERTED_Z_SCORE,
            is_recoloured=min_saturation < _MAX_GREY_SATURATION and max_saturation > _MIN_COLOUR_SATURATION,
            ground_sample_ratio=round(ground_sample_ratio, 2),
        )

    def _correlate_fixed_pattern(self, noise_residual: FloatImage) -> float:
        """Return the z-score of the correlation of `noise_residual` with the reference frames' mean."""
        pattern = self._fixed_pattern
        if pattern is None or pattern.shape != noise_residual.shape:
            return 0.0
        scale = cv2.norm(pattern) * float(noise_residual.std())
        return float((pattern * noise_residual).sum()) / scale if scale else 0.0
