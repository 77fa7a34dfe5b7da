"""Drift detection without labels: warns when a flight leaves the conditions of the validation flights.

A warning means that the detector is untested in these conditions. It does not measure accuracy and never
affects the verdict.
"""

import math
from collections.abc import Callable

import numpy as np

from skytally.common.pixels import Pixels
from skytally.geo.geolocation import get_height_above_ground_m
from skytally.schema.calibration import ValueRange
from skytally.schema.records import FlightHeader, Frame

_MIN_SAMPLES = 10
_MAX_FRAME_OUTLIER_FRACTION = 0.5
_MAX_ALERT_OUTLIER_FRACTION = 0.25
"""The fraction of values out of range that triggers a warning. In validation, 1% lay beyond each bound."""
_SLICES_PER_WINDOW = 8
"""Only the current and previous time slices count, so a warning is raised and cleared within a window."""

_WARNING_TEXT = {
    "height_m": ("The aircraft is lower", "The aircraft is higher", " m"),
    "brightness": ("The picture is darker", "The picture is brighter", ""),
    "sharpness": ("The picture is more blurred", "The picture is sharper or noisier", ""),
    "score": ("Scores of {} alerts are lower", "Scores of {} alerts are higher", ""),
    "size_px": ("Boxes of {} alerts are smaller", "Boxes of {} alerts are larger", " px"),
}
_FRAME_CONDITIONS: dict[str, Callable[[Frame], float | None]] = {
    "height_m": lambda frame: get_height_above_ground_m(frame.pose),
    "brightness": lambda frame: frame.brightness,
    "sharpness": lambda frame: frame.sharpness,
}


class _RangeCounter:
    """Counts the values below, within and above a validated range, in two consecutive time slices."""

    def __init__(
        self, key: str, value_range: ValueRange, max_outlier_fraction: float, class_name: str = ""
    ) -> None:
        self._low, self._high = value_range.low, value_range.high
        self._max_outlier_fraction = max_outlier_fraction
        *templates, unit = _WARNING_TEXT[key]
        self._warnings = [
            f"{template.format(class_name)} than on the validation flights "
            f"({self._low:.3g} to {self._high:.3g}{unit}), so the validated figures may not hold."
            for template in templates
        ]
        self._previous, self._current = [0, 0, 0], [0, 0, 0]

    def add_value(self, value: float | None) -> None:
        if value is not None:
            self._current[(value >= self._low) + (value > self._high)] += 1

    def start_slice(self, is_consecutive: bool) -> None:
        """Start a time slice. After a gap in the frames, discard the old counts as they are stale."""
        self._previous, self._current = self._current if is_consecutive else [0, 0, 0], [0, 0, 0]

    def get_warning(self) -> str | None:
        under, within, over = (a + b for a, b in zip(self._previous, self._current, strict=True))
        total = under + within + over
        if total < _MIN_SAMPLES or max(under, over) <= self._max_outlier_fraction * total:
            return None
        return self._warnings[over > under]


class DriftMonitor:
    """Compares frame conditions and alert statistics with the calibration's validated ranges."""

    def __init__(self, flight: FlightHeader) -> None:
        calibration = flight.calibration
        self._thresholds = flight.thresholds
        self._min_threshold = min(flight.thresholds)
        self._slice_s = flight.window_s / _SLICES_PER_WINDOW
        self._slice_index = 0.0
        self._frame_counters = _build_counters(
            calibration.conditions if calibration else {}, _MAX_FRAME_OUTLIER_FRACTION
        )
        validated = calibration.classes if calibration else {}
        self._alert_counters = [
            _build_counters(
                validated[class_name].conditions if class_name in validated else {},
                _MAX_ALERT_OUTLIER_FRACTION,
                class_name,
            )
            for class_name in flight.classes
        ]
        self._counters = [
            counter
            for counters in (self._frame_counters, *self._alert_counters)
            for counter in counters.values()
        ]

    def add_frame(self, frame: Frame) -> None:
        if not self._counters:
            return
        if (slice_index := frame.at_s // self._slice_s) != self._slice_index:
            for counter in self._counters:
                counter.start_slice(is_consecutive=slice_index == self._slice_index + 1)
            self._slice_index = slice_index
        for key, counter in self._frame_counters.items():
            counter.add_value(_FRAME_CONDITIONS[key](frame) if key in _FRAME_CONDITIONS else None)
        # The conditions above are those of the whole image, whereas a partial frame's alerts are not.
        for class_id, score, x1, y1, x2, y2 in () if frame.region else frame.candidates:
            if score < self._min_threshold:
                break
            if score >= self._thresholds[class_id]:
                for key, counter in self._alert_counters[class_id].items():
                    counter.add_value(score if key == "score" else math.sqrt(abs((x2 - x1) * (y2 - y1))))

    def get_warnings(self) -> list[str]:
        return [warning for counter in self._counters if (warning := counter.get_warning())]


def _build_counters(
    ranges: dict[str, ValueRange], max_outlier_fraction: float, class_name: str = ""
) -> dict[str, _RangeCounter]:
    return {
        key: _RangeCounter(key, value_range, max_outlier_fraction, class_name)
        for key, value_range in ranges.items()
        if key in _WARNING_TEXT
    }


_SAMPLED_ROWS = 24


def compute_image_statistics(image: Pixels) -> tuple[float, float]:
    """Return the brightness and sharpness of `image`, sampled on evenly spaced rows to suit every frame.

    Brightness is the mean intensity; sharpness is the mean absolute horizontal gradient.
    """
    rows = image[:: max(1, image.shape[0] // _SAMPLED_ROWS), :]
    grey = np.ascontiguousarray(rows[..., 1] if rows.ndim == 3 else rows)  # green approximates luminance
    left, right = grey[:, :-1], grey[:, 1:]
    gradients = np.maximum(left, right) - np.minimum(left, right)
    intensity_sum, gradient_sum = (int(values.sum(dtype=np.uint32)) for values in (grey, gradients))
    return round(intensity_sum / grey.size, 1), round(gradient_sum / max(1, gradients.size), 2)
