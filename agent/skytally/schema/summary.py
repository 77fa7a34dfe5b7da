"""Metrics and health, as `run`, `evaluate`, `audit` and MQTT report them. An undefined value is None."""

from typing import Literal

from msgspec import Struct

from skytally.schema.reference import ReferenceStatus

Verdict = Literal["ok", "degraded", "unknown"]
Failure = Literal["missed_objects", "false_alerts"]
"""Why a verdict is `degraded`: recall is too low, or false positives or false alerts are too frequent."""
VerdictBasis = Literal["spot_checks", "reference_pass"]
"""The evidence for recall: real subjects in labelled search frames, or a reference pass and injection."""


class Estimate(Struct, frozen=True):
    """A ratio or rate with its 95% confidence interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class Metrics(Struct, frozen=True, kw_only=True):
    """Detection metrics. `tp`, `fp` and `fn` cover the labelled frames; ratios are estimated for all."""

    threshold: float | None = None
    detections: int = 0
    tp: int = 0
    fp: int = 0
    fn: int = 0
    precision: Estimate = Estimate()
    false_positives_per_frame: Estimate = Estimate()
    recall: Estimate = Estimate()
    f1: Estimate = Estimate()
    mean_iou: Estimate = Estimate()


class ClassMetrics(Metrics, frozen=True, kw_only=True):
    """A class's cumulative metrics in flight, with the recall estimates that need nobody in the search."""

    reference_recall: Estimate = Estimate()
    """The recall on the subjects of the reference pass."""
    injected_recall: Estimate = Estimate()
    """The recall on chips of those subjects in search frames. They are synthetic targets."""
    expected_recall: Estimate = Estimate()
    """The recall to expect for an unobscured subject on the searched ground. Undefined if withdrawn."""


class MetricsByClass(Struct, frozen=True, kw_only=True):
    """Overall and per-class metrics over a range of frames."""

    frames: int
    labelled_frames: int
    overall: Metrics
    classes: dict[str, Metrics]


class CrewCounts(Struct, frozen=True, kw_only=True):
    """Counts from frames and finds that the crew selected. Not a random sample, so no estimate uses them."""

    frames: int = 0
    tp: int = 0
    fp: int = 0
    fn: int = 0
    confirmed: int = 0
    rejected: int = 0
    unsure: int = 0


class ThresholdAlternative(Struct, frozen=True):
    """The metrics that another threshold would have given on this flight."""

    threshold: float
    detections: int
    precision: float | None
    recall: float | None
    false_positives_per_frame: float | None = None


class Summary(MetricsByClass, frozen=True, kw_only=True):
    """A flight's cumulative metrics and its verdict."""

    classes: dict[str, ClassMetrics]  # type: ignore[assignment]
    flight_id: str
    verdict: Verdict
    reason: str
    basis: VerdictBasis | None = None
    """None while there is no evidence for recall."""
    reference: ReferenceStatus = ReferenceStatus()
    checks_needed: int | None = None
    """While the verdict is `unknown`: the estimated number of further spot checks to decide it, if finite."""
    failures: list[Failure] = []
    had_missed_objects: bool = False
    """Whether spot checks made an earlier logged summary `degraded` for recall. That rules out `ok`."""
    false_alerts_per_minute: Estimate = Estimate()
    """Counted in finds, so an object that is detected in many frames counts once."""
    max_false_alerts_per_minute: float | None = None
    """The crew's capacity, if the calibration states one."""
    capture_duration_s: float = 0.0
    """The capture time that the frames span, summed over the legs."""
    calibrated: bool
    simulated: bool
    matching: str
    """A description of the true-positive criterion."""
    picked_frames: int
    """The number of frames that were sampled for a spot check."""
    corrupt_frames: int = 0
    recent: MetricsByClass
    """The metrics of the recent window only."""
    crew_chosen: CrewCounts
    alternatives: dict[str, list[ThresholdAlternative]] = {}
    warnings: list[str] = []
    """Signs of drift from the validation conditions. They are not measurements of accuracy."""


class Health(Struct, frozen=True, kw_only=True):
    """The state of the aircraft's components, so that a failure is distinguishable from zero detections."""

    camera: Literal["starting", "seeing", "blind", "ended"] = "starting"
    """`seeing`: frames are arriving. `blind`: no camera signal. `ended`: a recording is exhausted."""
    camera_fault: str = ""
    detector: Literal["starting", "running", "stopped"] = "starting"
    autopilot: Literal["none", "silent", "no fix", "fix"] = "none"
    """`none`: not configured. `silent`: no telemetry is arriving. Otherwise, the state of the GPS fix."""
    disk: Literal["ok", "low", "stalled", "failing"] = "ok"
    faults: list[str] = []
    """Other faults to show to the crew, one sentence each."""
    frames_per_s: float = 0.0
    frame_age_ms: int | None = None
    skipped_frames: int = 0
    blind_s: float = 0.0
    """The total time without a camera signal."""
    refused_messages: int = 0
    """The number of incoming MQTT messages that were rejected."""
    temperature_c: float | None = None
    throttled: bool | None = None
    free_disk_mb: int | None = None
