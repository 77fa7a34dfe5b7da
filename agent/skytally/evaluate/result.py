"""Evaluation results, which extend the schema that `run`, `audit` and MQTT share.

Field names are JSON keys. An undefined metric is None.
"""

from msgspec import Struct

from skytally.metrics.average_precision import CocoMetrics
from skytally.metrics.confusion import ConfusionMatrix, FrameLevelMetrics
from skytally.metrics.jackknife import JackknifeMetrics
from skytally.metrics.protocols import ProtocolScore
from skytally.schema.summary import Failure, Verdict


class MetricsWithAp(JackknifeMetrics, frozen=True, kw_only=True):
    """Counts and ratios at the threshold, and average precision (AP) over all scores."""

    ap50: float | None
    ap50_95: float | None


class SliceMetrics(Struct, frozen=True, kw_only=True):
    """The metrics of a subset of the frames."""

    frames: int
    labelled_frames: int
    overall: MetricsWithAp
    classes: dict[str, MetricsWithAp]


class FrameLevelMetricsByClass(Struct, frozen=True):
    """Confusion counts in which each frame is one sample."""

    overall: FrameLevelMetrics
    classes: dict[str, FrameLevelMetrics]


class ProtocolMetrics(Struct, frozen=True):
    """The scores of one area-based protocol."""

    name: str
    overall: ProtocolScore
    classes: dict[str, ProtocolScore]


class Evaluation(SliceMetrics, frozen=True, kw_only=True):
    """The result of `evaluate`."""

    flight_id: str | None
    verdict: Verdict
    """Against a calibration's required recall and false-positive limit; `unknown` without one."""
    reason: str
    failures: list[Failure]
    omitted_frames: int
    """If it is not 0, the labels omit empty frames, and metrics that depend on false positives are None."""
    ap50: float | None
    ap50_95: float | None
    labels: str
    detections: str
    matching: str
    coco: CocoMetrics
    confusion: ConfusionMatrix
    frame_level: FrameLevelMetricsByClass | None
    slices: dict[str, dict[str, SliceMetrics]]
    """By key, then by the key's value."""
    protocols: dict[str, ProtocolMetrics]
    notes: list[str]
