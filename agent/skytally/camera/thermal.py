"""Convert raw thermal data to 8 bits.

Every step is invariant to scale and offset, so counts, kelvin and degrees Celsius give the same image.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from skytally.camera.source import Image

_Values = NDArray[np.float32]

_BACKGROUND_INTENSITY_RANGE = (16, 192)
_SAMPLE_STEP_PX = 4
_MIN_FILL_FRACTION = 0.002
_MAX_FILL_FRACTION = 0.95
"""A more frequent value is the uniform background of a synthetic scene."""
_MIN_FILL_DISTANCE_STEPS = 8
_OUTLIER_DISTANCE_SPANS = 3


def stretch_thermal_contrast(raw_values: NDArray[Any]) -> Image:
    """Map the 1st to 99th percentile of the scene in `raw_values` to _BACKGROUND_INTENSITY_RANGE.

    A raw thermal frame uses a small fraction of its range. No-data values, saturated rows and a fire are
    excluded from the percentiles, so that they do not compress the contrast. A person covers less than 1%
    of the frame, so the intensities above the background range are reserved for objects warmer than all of
    the background. No-data pixels get the scene's median, because a black or white band causes false
    positives and hides nearby objects.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # a no-data value may be the largest float
        values = raw_values.astype(np.float32)
        sample = np.sort(values[::_SAMPLE_STEP_PX, ::_SAMPLE_STEP_PX], axis=None)
        sample = sample[np.isfinite(sample)]
        if not sample.size:
            return np.zeros(values.shape, np.uint8)
        sample, fill_values = _split_fill_values(sample)
        scene = _remove_outliers(sample)
        low, median, high = _get_percentiles(scene, 1, 50, 99)
        _replace_no_data(values, fill_values, (scene[0], scene[-1]), median)
        min_intensity, max_intensity = _BACKGROUND_INTENSITY_RANGE
        values -= low
        values *= (max_intensity - min_intensity) / (high - low or float(scene[-1]) - low or 1)
        values += min_intensity
        return cast(Image, np.clip(values, 0, 255, out=values).astype(np.uint8))


def _split_fill_values(sorted_values: _Values) -> tuple[_Values, _Values]:
    """Return `sorted_values` without their fill values, and the distinct fill values.

    A fill value, such as 0, -9999 or 65535, is frequent but far from all others: a sensor's noise spreads
    any real surface over adjacent values. Fill may cover most of the frame.
    """
    steps = np.diff(sorted_values)
    boundaries = np.flatnonzero(steps)
    if not boundaries.size:
        return sorted_values, sorted_values[:0]
    counts = np.diff(boundaries, prepend=-1, append=len(sorted_values) - 1)
    steps = steps[boundaries]
    is_far = np.concatenate([[True], steps > _MIN_FILL_DISTANCE_STEPS * np.median(steps), [True]])
    fractions = counts / len(sorted_values)
    is_fill = is_far[:-1] & is_far[1:] & (fractions > _MIN_FILL_FRACTION) & (fractions < _MAX_FILL_FRACTION)
    return sorted_values[np.repeat(~is_fill, counts)], sorted_values[np.cumsum(counts)[is_fill] - 1]


def _replace_no_data(
    values: _Values, fill_values: _Values, scene_range: tuple[float, float], replacement: float
) -> None:
    """Set non-finite values, low fill values, and constant rows and columns outside `scene_range`.

    Any other high value is kept, because it may be an object that saturates the sensor.
    """
    for lines in (values, values.T):
        outside = np.flatnonzero((lines[:, 0] < scene_range[0]) | (lines[:, 0] > scene_range[1]))
        lines[outside[(lines[outside] == lines[outside, :1]).all(axis=1)]] = replacement
    values[~np.isfinite(values)] = replacement
    for fill_value in fill_values[fill_values < scene_range[0]]:
        values[values == fill_value] = replacement


def _remove_outliers(sorted_values: _Values) -> _Values:
    """Remove the values far outside the central 80%, such as rows of telemetry or a fire."""
    low, high = _get_percentiles(sorted_values, 10, 90)
    margin = _OUTLIER_DISTANCE_SPANS * (high - low) or np.inf
    return sorted_values[(sorted_values >= low - margin) & (sorted_values <= high + margin)]


def _get_percentiles(sorted_values: _Values, *percentiles: int) -> list[float]:
    return [float(sorted_values[round((len(sorted_values) - 1) * rank / 100)]) for rank in percentiles]
