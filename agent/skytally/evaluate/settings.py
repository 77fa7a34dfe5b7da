"""Evaluation settings, in a separate module so that command-line parsing imports little."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.detector.settings import DetectorSettings
from skytally.schema.calibration import Matching

ProtocolName = Literal["area", "deteval", "tiou", "cleval"]
ImageIdSource = Literal["labels", "stems"]
PartitionName = Literal["train", "val", "test", "all"]

DEFAULT_THRESHOLD = 0.25
"""Results files include scores too low to use in flight; counting them would bias recall upward."""


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    labels: Path
    detections: Path | None = None
    """A COCO results file or a flight directory. If None, `detector` runs on the images."""
    detector: DetectorSettings = field(default_factory=lambda: DetectorSettings(model=""))
    """Its `classes`, `class_map` and `names` also apply to `detections`."""
    trust: tuple[str, ...] = ()
    """The public keys or key files that may have signed a flight. By default, this machine's keys."""
    images: Path | None = None
    label_format: LabelFormat | None = None
    unlisted_images: UnlistedImages | None = None
    image_ids: ImageIdSource | None = None
    """What the `image_id` of a results file is: the labels' id, or the file stem. Detected by default."""
    first_class_id: int | None = None
    """The `category_id` of the first class in a results file without class names. Detected by default."""
    threshold: float | None = None
    calibration: Path | None = None
    matching: Matching | None = None
    """By default the calibration's or the flight's, else IoU 0.5."""
    group_by: str | None = None
    """The key that identifies an image's flight, so that confidence intervals are resampled by flight."""
    flights: tuple[str, ...] = ()
    part: PartitionName | None = None
    """The partition to score. The default is `val` for a model, and the partitions that results refer to."""
    slice_by: tuple[str, ...] = ()
    protocols: tuple[ProtocolName, ...] = ()
    max_detections: int = 100
    """The limit per class and frame, for AP and AR only. COCO uses 100."""
