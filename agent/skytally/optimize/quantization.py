"""Quantization arithmetic: uint8 parameters for activations, and int8 rounding of weights.

Activations:
- No outlier is clipped from a range: over water or grass, the rare large activation is the person. For the
  same reason, each range has headroom above the observed maximum.
- Zero is always exactly representable, because padding requires it.
- Over uniform terrain most values round in the same direction. That mean error is measured, and the next
  layer's bias compensates for it.

Weights:
- The rounding error of each weight is propagated to the weights not yet rounded, according to the covariance
  of their inputs (Frantar et al. 2022, GPTQ). The remaining mean error is subtracted from the bias.
- An x86 processor without VNNI adds adjacent products in 16 bits. The sum of each pair of weights is bounded
  so that this addition cannot saturate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skytally.detector.session import Array
from skytally.optimize.activation_statistics import ActivationRange
from skytally.optimize.graph import TransformNotApplicableError

# The headroom is capped because a wide range already has a coarse step, and widening it costs more accuracy.
_HEADROOM_FRACTION, _MAX_HEADROOM = 1 / 3, 2.0
# A channel that is nearly inactive on the sampled frames may be active on others.
_CHANNEL_MARGIN, _MIN_CHANNEL_FRACTION = 1.25, 0.25
_MAX_WEIGHT = 127
_MAX_BIAS = 2**30
_DAMPING = 0.02


@dataclass(frozen=True)
class QuantizedTensor:
    """A channels-last uint8 tensor that represents (value - zero_point) × scale + mean_error.

    `scale`, `zero_point` and `mean_error` have one element per channel.
    """

    name: str
    scale: Array
    zero_point: Array
    mean_error: Array

    @property
    def is_per_tensor(self) -> bool:
        """Whether all channels have the same scale and zero point."""
        return bool(np.ptp(self.scale) == 0 and np.ptp(self.zero_point) == 0)

    @property
    def parameters(self) -> tuple[Array, Array]:
        """The scale and zero point as operator inputs: scalars if `is_per_tensor`, otherwise vectors."""
        channels = 0 if self.is_per_tensor else slice(None)
        return self.scale.astype(np.float32)[channels], self.zero_point.astype(np.uint8)[channels]

    def slice_channels(self, name: str, channels: slice) -> "QuantizedTensor":
        return QuantizedTensor(
            name, self.scale[channels], self.zero_point[channels], self.mean_error[channels]
        )

    def fake_quantize(self, values: Array) -> Array:
        """Quantize and then dequantize `values`, which have one column per channel."""
        quantized = np.rint(values / self.scale).clip(-self.zero_point, 255 - self.zero_point)
        dequantized: Array = quantized * self.scale
        return dequantized

    def with_mean_error(self, exact: Array, actual: Array) -> "QuantizedTensor":
        """Return a copy with the mean error of quantizing `actual`, relative to the `exact` values."""
        return replace(self, mean_error=(exact - self.fake_quantize(actual)).mean(axis=0))


def concatenate_channels(name: str, tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Return the quantization parameters of the tensor `name`, which concatenates `tensors` by channel."""
    return QuantizedTensor(
        name, *np.hstack([(tensor.scale, tensor.zero_point, tensor.mean_error) for tensor in tensors])
    )


def choose_quantization(
    observed: ActivationRange, lower_bound: float = -np.inf, per_channel: bool = False, headroom: bool = True
) -> QuantizedTensor:
    """Choose uint8 parameters that cover the `observed` range from `lower_bound` up, for an unnamed tensor.

    With `per_channel`, each channel has its own scale; the zero point is always shared. Raises
    TransformNotApplicableError if the range is not finite.
    """
    low, high = min(max(observed.low.min(), lower_bound), 0.0), max(observed.high.max(), 1e-6)
    if not np.isfinite([low, high]).all():
        raise TransformNotApplicableError(f"an activation range is not finite: [{low}, {high}]")
    highs = np.full(len(observed.high), high)
    if per_channel:
        highs = (observed.high * _CHANNEL_MARGIN).clip(high * _MIN_CHANNEL_FRACTION, high)
    if headroom:
        highs += np.minimum(highs * _HEADROOM_FRACTION, _MAX_HEADROOM)
    zero_point = min(254, np.ceil(255 * low / (low - highs.min())))
    scale = np.maximum(highs / (255 - zero_point), -low / max(zero_point, 1))
    tensor = QuantizedTensor("", scale, np.full_like(scale, zero_point), np.zeros_like(scale))
    return tensor.with_mean_error(observed.samples, observed.samples)


class QuantizedWeights(NamedTuple):
    """The int8 weights and int32 bias of a convolution, both in units of `scale`."""

    values: Array
    scale: Array
    """One element per output channel."""
    bias: Array


def quantize_weights(
    weights: Array, bias: Array, input_mean: Array, covariance: Array | None
) -> QuantizedWeights:
    """Round the OIHW `weights` of a convolution to int8, minimizing the change in its output.

    `input_mean` must broadcast against `weights`. `covariance` is that of the input windows; if it is None,
    each weight is rounded to the nearest integer.
    """
    output_count, channel_count, height, width = weights.shape
    rows = weights.transpose(0, 2, 3, 1).reshape(output_count, -1)
    pair_stride = 1 if channel_count % 2 else 2
    pair_sums = (rows[:, 1:] + rows[:, :-1])[:, ::pair_stride]
    scale = np.abs(np.hstack([rows, pair_sums])).max(axis=1) / _MAX_WEIGHT
    scale = np.maximum(scale, np.abs(bias) / _MAX_BIAS + 1e-20)
    scaled = rows / scale[:, None]
    values = np.round(scaled) if covariance is None else _round_with_feedback(scaled, covariance, pair_stride)
    values = values.reshape(output_count, height, width, channel_count).transpose(0, 3, 1, 2)
    mean_error = ((values * scale[:, None, None, None] - weights) * input_mean).sum(axis=(1, 2, 3))
    quantized_bias = np.round((bias - mean_error) / scale).astype(np.int32)
    return QuantizedWeights(values.astype(np.int8), scale.astype(np.float32), quantized_bias)


def _round_with_feedback(weights: Array, covariance: Array, pair_stride: int) -> Array:
    """Round the columns of `weights` in order, compensating each for the errors of the previous ones."""
    size = len(covariance)
    damped = covariance + np.eye(size) * (_DAMPING * covariance.trace() / size + 1e-9)
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    columns = np.ascontiguousarray(weights.T, np.float32)
    quantized, errors = np.zeros_like(columns), np.zeros_like(columns)
    for index, column in enumerate(columns):
        rounded = np.rint(column + feedback[index, :index] @ errors[:index])
        if index and (index - 1) % pair_stride == 0:
            previous = quantized[index - 1]
            rounded = np.minimum(np.maximum(rounded, -_MAX_WEIGHT - previous), _MAX_WEIGHT - previous)
        quantized[index] = np.minimum(np.maximum(rounded, -_MAX_WEIGHT), _MAX_WEIGHT)
        errors[index] = column - quantized[index]
    return quantized.T
