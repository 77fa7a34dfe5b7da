"""The detection model: how recall falls with object size, and how repeated looks combine.

Looks combine through a gamma frailty (a Clayton copula): a person has one conspicuousness, which all looks
share. Each look adds a hazard, and the total converts back to a probability. docs/pod-method.md explains it.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skytally.coverage.raster import Float32Array
from skytally.schema.calibration import ClassCalibration, ValueRange

PERSON_SIZE_M = 1.0
"""The square root of the area of a person's box, seen from above."""
MIN_SIZE_PX = 4.0
"""A person with fewer pixels, in the frame or at the model's input, gets no credit."""
MAX_POD = 0.99
DEFAULT_DEPENDENCE = 3.0
"""The frailty's variance. Doubling the looks multiplies the miss probability by about 2^(-1/dependence)."""
LOW_DEPENDENCE = 2 * DEFAULT_DEPENDENCE
"""The smallest dependence that the lower bound uses, within a sortie and between sorties."""
LOOKS_PER_PASS = 6.0
"""The most looks that one pass over a cell is worth, whatever the frame rate."""

_MIN_SUBJECT_FACTOR = 0.3
"""Bounds the factor by which a recall that was measured on small subjects is scaled to other sizes."""
_UNCALIBRATED_RAMP_PX = (8.0, 16.0)
_EXTRAPOLATION_RATIO = 0.6
"""Recall falls to 0 at this fraction of the smallest validated size."""
_OVERSIZE_RATIOS, _OVERSIZE_FACTOR = (2.0, 4.0), 0.5
"""Between these multiples of the largest validated size, recall falls by the factor."""
_SHARPNESS_RATIOS = (0.25, 0.5)
"""Of the lowest validated sharpness. An assumed recall rises from 0 to 1 between them. The same picture at
twice the resolution has half the sharpness."""


@dataclass(frozen=True)
class SizeCurve:
    """Recall against size at the model's input, relative to the recall at the best size."""

    sizes_px: list[float]
    factors: list[float]
    mean_factor: float
    """The mean factor of the validation objects, to which the validated recall refers."""

    @classmethod
    def from_calibration(cls, validated: ClassCalibration | None) -> "SizeCurve":
        """Build the curve of `validated`. Without recall by size, its smaller half gets partial credit."""
        bins = [entry for entry in (validated.recall_by_size if validated else ()) if entry.total > 0]
        if any(entry.found > 0 for entry in bins):
            sizes_px, totals = [entry.size_px for entry in bins], [entry.total for entry in bins]
            recalls = _fit_non_decreasing([entry.found for entry in bins], totals)
            factors = [recall / recalls[-1] for recall in recalls]
            oversize_px = (sizes_px[-1] * ratio for ratio in _OVERSIZE_RATIOS)
            return cls(
                [_EXTRAPOLATION_RATIO * sizes_px[0], *sizes_px, *oversize_px],
                [0.0, *factors, 1.0, _OVERSIZE_FACTOR],
                float(np.average(factors, weights=totals)),
            )
        if validated and (alerts := validated.conditions.get("size_px")) and 0 < alerts.low <= alerts.high:
            median_px = math.sqrt(alerts.low * alerts.high)
            oversize_px = (alerts.high * ratio for ratio in _OVERSIZE_RATIOS)
            return cls([0.9 * alerts.low, median_px, *oversize_px], [0.0, 1.0, 1.0, _OVERSIZE_FACTOR], 1.0)
        return cls(list(_UNCALIBRATED_RAMP_PX), [0.0, 1.0], 1.0)

    def compute_factor(self, size_px: Float32Array) -> Float32Array:
        """Return the factor for objects of `size_px` at the model's input. It is 0 for a size of 0."""
        return np.interp(size_px, self.sizes_px, self.factors).astype(np.float32)

    def compute_subject_factor(self, size_px: float) -> float:
        """Return the factor of the subjects on which recall was measured. A `size_px` of 0 means unknown."""
        factor = float(np.interp(size_px, self.sizes_px, self.factors))
        return max(_MIN_SUBJECT_FACTOR, factor) if size_px else 1.0


def compute_input_size_px(frame_size_px: Float32Array, input_scale: float) -> Float32Array:
    """Return `frame_size_px` after resizing by `input_scale`, or 0 where either is under MIN_SIZE_PX."""
    has_enough_pixels = frame_size_px * min(1.0, input_scale) >= MIN_SIZE_PX
    return np.where(has_enough_pixels, frame_size_px * input_scale, 0).astype(np.float32)


def extrapolate_size_factor(size_ratio: NDArray[np.floating]) -> Float32Array:
    """Return the factor that a recall measured at one size supports by itself, at `size_ratio` times it."""
    ratios = _EXTRAPOLATION_RATIO, 1.0, _OVERSIZE_RATIOS[0]
    return np.asarray(np.interp(size_ratio, ratios, (0.0, 1.0, 1.0), right=0.0), np.float32)


def compute_sharpness_factors(sharpness: float | None, validated: ValueRange | None) -> tuple[float, float]:
    """Return the factors of an assumed and of a measured recall, in quarters, for a frame's `sharpness`.

    A blank frame gets no credit. Validation does not support a frame with far less detail than its own.
    """
    if sharpness is None or (validated and sharpness >= _SHARPNESS_RATIOS[1] * validated.low):
        return 1.0, 1.0
    if sharpness == 0:
        return 0.0, 0.0
    if validated is None:
        return 1.0, 1.0
    return math.floor(4 * np.interp(sharpness / validated.low, _SHARPNESS_RATIOS, (0, 1))) / 4, 1.0


def convert_to_hazard(probability: Float32Array, dependence: float) -> Float32Array:
    """Return the hazard of a look that detects with `probability`. The hazards of looks add."""
    hazard: Float32Array = np.expm1(np.log1p(-np.minimum(probability, MAX_POD)) * np.float32(-dependence))
    return hazard


def convert_to_probability(hazard: Float32Array, dependence: float) -> Float32Array:
    """Return the probability that at least one look detects, from their total `hazard`."""
    probability: Float32Array = np.minimum(-np.expm1(np.log1p(hazard) / np.float32(-dependence)), MAX_POD)
    return probability


def _fit_non_decreasing(found_counts: list[int], totals: list[int]) -> list[float]:
    """Return the isotonic regression of the ratios `found_counts` / `totals`, by the max-min formula."""
    found, total = np.cumsum([0, *found_counts]), np.cumsum([0, *totals])
    return [
        max(
            float(((found[index + 1 :] - found[start]) / (total[index + 1 :] - total[start])).min())
            for start in range(index + 1)
        )
        for index in range(len(totals))
    ]
