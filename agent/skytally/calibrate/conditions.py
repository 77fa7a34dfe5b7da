"""The operating conditions of the validation flights. A flight warns when it is outside their ranges."""

import math

import numpy as np

from skytally.common.errors import InputError
from skytally.datasets.dataset import Dataset
from skytally.datasets.groups import get_field
from skytally.datasets.tables import parse_number
from skytally.evaluate.inference import DatasetInference
from skytally.metrics.boxes import Detections, FloatArray, compute_area
from skytally.schema.calibration import ValueRange

ALTITUDE_FIELDS = ("altitude_m", "height_m", "altitude", "meta.height_above_takeoff(meter)")
CONDITION_TITLES = {
    "height_m": "Altitude (m)",
    "brightness": "Brightness (mean grey level)",
    "sharpness": "Sharpness (mean difference between adjacent pixels)",
    "size_px": "Size of alerts (px)",
    "score": "Score of alerts",
}
_PERCENTILES = (1, 99)


def compute_frame_conditions(
    dataset: Dataset, inference: DatasetInference, altitude_field: str | None
) -> dict[str, ValueRange]:
    """Return the 1st to 99th percentile ranges of altitude, brightness and sharpness.

    Raises InputError if `altitude_field` is set and no image has a number in it.
    """
    heights_m = _read_heights_m(dataset, altitude_field)
    return _compute_ranges(height_m=heights_m, brightness=inference.brightness, sharpness=inference.sharpness)


def compute_alert_conditions(alerts: Detections) -> dict[str, ValueRange]:
    """Return the 1st to 99th percentile ranges of the score and size in pixels of `alerts`."""
    return _compute_ranges(score=alerts.score, size_px=np.sqrt(compute_area(alerts.xyxy)))


def _compute_ranges(**samples: FloatArray) -> dict[str, ValueRange]:
    percentiles = {
        name: np.percentile(values, _PERCENTILES) for name, values in samples.items() if len(values)
    }
    return {name: ValueRange(*bounds.round(4).tolist()) for name, bounds in percentiles.items()}


def _read_heights_m(dataset: Dataset, altitude_field: str | None) -> FloatArray:
    for key in [altitude_field] if altitude_field else ALTITUDE_FIELDS:
        values = np.array([_parse_number_or_nan(get_field(image, key)) for image in dataset.images])
        finite_values: FloatArray = values[np.isfinite(values)]
        if len(finite_values):
            return finite_values
    if altitude_field:
        raise InputError(f"{dataset.path}: no image has a number in the altitude field {altitude_field!r}")
    return np.array([])


def _parse_number_or_nan(value: object) -> float:
    try:
        return parse_number(str(value))
    except ValueError:
        return math.nan
