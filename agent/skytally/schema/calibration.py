"""The calibration file: thresholds, their validation metrics, and the pipeline that they belong to."""

from typing import Literal

from msgspec import Struct

from skytally.schema.summary import Estimate

TileLayout = Literal["stepped", "fitted"]
"""`stepped`: square tiles at a fixed step. `fitted`: evenly spaced tiles shaped like the model's input."""


class Tiling(Struct, frozen=True):
    """Tiled inference, at the scale at which a square of `size_px` fits the model's original input."""

    size_px: int
    overlap: float = 0.2
    """The fraction of a tile that overlaps its neighbour."""
    whole_frame: bool = True
    """Whether the full frame is also run through the model."""
    layout: TileLayout = "stepped"
    """The default is the layout of the files that lack this field."""


class Pipeline(Struct, frozen=True, kw_only=True):
    """Every setting that determines an image's boxes and scores. A threshold is valid for one pipeline."""

    model_sha256: str
    family: str
    preprocessing: str
    """Channel order, normalization, resize mode and input size. The text is compared, so it is frozen."""
    nms_iou: float | None
    """None for a model that needs no non-maximum suppression."""
    floor: float
    """The minimum score. Candidates below it are dropped; the rest are logged, whatever the threshold."""
    tiling: Tiling | None = None
    class_map: dict[str, str] = {}
    """Model class name to reported class name, for classes that were renamed or merged."""

    def describe_differences(self, other: "Pipeline") -> list[str]:
        """Return one description for each field whose value differs from that of `other`."""
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in self.__struct_fields__)
        return [
            f"{name} is {actual}, not {expected}" for name, actual, expected in pairs if actual != expected
        ]


CALIBRATION_FORMAT = 1
DEFAULT_FALSE_POSITIVE_FACTOR = 2.0


class Matching(Struct, frozen=True):
    """The true-positive criterion: IoU of at least `limit`, or centres within `limit` pixels."""

    by: Literal["iou", "centre"] = "iou"
    limit: float = 0.5

    def __str__(self) -> str:
        return f"IoU ≥ {self.limit:g}" if self.by == "iou" else f"centres within {self.limit:g} px"


class ValueRange(Struct, frozen=True):
    """The range of a statistic that contains nearly all of its validation values."""

    low: float
    high: float


class PlattParameters(Struct, frozen=True):
    """Platt scaling: P(true positive) = sigmoid(slope × logit(score) + bias)."""

    slope: float = 1.0
    bias: float = 0.0
    unseen_per_object: float = 0.1
    """The ratio of ground-truth objects that no candidate matched to those that a candidate matched."""


class SizeBin(Struct, frozen=True):
    """The validation objects of similar size, and how many of them were found."""

    size_px: float
    """The median square root of their area, in pixels at the model's input."""
    found: int
    total: int


class ClassCalibration(Struct, frozen=True, kw_only=True):
    """One class's threshold, its validation metrics, and the requirements that a flight must meet."""

    threshold: float
    precision: Estimate
    false_positives_per_frame: Estimate = Estimate()
    recall: Estimate
    mean_iou: Estimate
    required_precision: float
    """Not a requirement. It only derives the limit where `max_false_positives_per_frame` is absent."""
    max_false_positives_per_frame: float | None = None
    """Read it with `get_false_positive_limit`, which derives it where it is absent."""
    required_recall: float
    reliability: PlattParameters
    """The Platt scaling that converts a score to a probability."""
    objects: int
    """The number of ground-truth objects of this class in the validation flights."""
    conditions: dict[str, ValueRange] = {}
    """Ranges of `score` and `size_px` (the square root of the area) of detections at the threshold."""
    recall_by_size: list[SizeBin] = []
    """In ascending order of size. Empty in a file from before version 0.4."""


class Calibration(Struct, frozen=True, kw_only=True):
    """The contents of a calibration file."""

    format: int = CALIBRATION_FORMAT
    created: str
    pipeline: Pipeline
    matching: Matching
    class_map: dict[str, str] = {}
    """The class mapping that was applied to detections and labels. Flights inherit it."""
    objective: str
    """A description of the objective that selected the thresholds."""
    margin: float
    """Unless set explicitly, required recall = max(validation recall - margin, validation recall / 2)."""
    false_positive_factor: float = DEFAULT_FALSE_POSITIVE_FACTOR
    """Unless set explicitly, the false-positive limit is the validation rate times this factor."""
    max_false_alerts_per_minute: float | None = None
    """The crew's capacity, for all classes together."""
    flights: list[str]
    """The names of the validation flights."""
    frames: int
    image_digests: list[str] = []
    """A sample of `FlightSet.compute_image_digests`, by which `evaluate` recognizes validation images."""
    classes: dict[str, ClassCalibration]
    conditions: dict[str, ValueRange] = {}
    """Ranges of `height_m`, `brightness` and `sharpness` of the validation frames, for drift detection."""
