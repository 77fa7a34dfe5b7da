"""Calibration settings, in a separate module so that command-line parsing imports little."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from skytally.calibrate.objectives import Objective, RecallTarget
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.detector.settings import DetectorSettings
from skytally.schema.calibration import DEFAULT_FALSE_POSITIVE_FACTOR, Matching

DEFAULT_MARGIN = 0.12


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings:
    detector: DetectorSettings
    labels: Path
    group_by: str
    """The key that identifies an image's flight: a field, a directory, a file-name pattern or a CSV file."""
    images: Path | None = None
    label_format: LabelFormat | None = None
    unlisted_images: UnlistedImages | None = None
    flights: tuple[str, ...] = ()
    """The validation flights. If empty, all flights that are not in `test_flights`."""
    test_flights: tuple[str, ...] = ()
    """Flights of `test_labels` if it is set, otherwise of `labels`."""
    test_labels: Path | None = None
    test_images: Path | None = None
    train_labels: Path | None = None
    """The model's training labels, read only to reject an overlap."""
    objective: Objective = field(default_factory=RecallTarget)
    class_objectives: Mapping[str, Objective] = field(default_factory=dict)
    """Per-class overrides of `objective`."""
    matching: Matching = field(default_factory=Matching)
    margin: float = DEFAULT_MARGIN
    require_recall: float | None = None
    require_precision: float | None = None
    """Stored as the false-positive rate that gives this precision on the validation flights."""
    false_positive_factor: float = DEFAULT_FALSE_POSITIVE_FACTOR
    max_false_positives_per_frame: float | None = None
    altitude_field: str | None = None

    def get_objective(self, class_name: str) -> Objective:
        return self.class_objectives.get(class_name, self.objective)
