"""Settings of `skytally optimize`. The field names match the command's option names."""

from dataclasses import dataclass
from pathlib import Path

from skytally.datasets.settings import LabelFormat
from skytally.detector.settings import DetectorSettings


@dataclass(frozen=True, kw_only=True)
class OptimizeSettings:
    detector: DetectorSettings
    source: str
    out: Path
    labels: Path | None = None
    label_format: LabelFormat | None = None
    frames: int = 240
    """Maximum number of frames to sample from `source`."""
    threshold: float | None = None
    """The score threshold that will be flown, for every class."""
    calibration: Path | None = None
    """A calibration of the original model, whose thresholds will be flown."""
    max_loss: float = 0.01
    """Maximum absolute decrease in AP50, and in recall."""
