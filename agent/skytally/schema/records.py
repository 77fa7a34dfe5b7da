"""The record types of the flight log, as stored and transmitted.

- Boxes are corners (xyxy) in the pixels of the frame as decoded.
- A class index is an index into `FlightHeader.classes`.
- Records are immutable once logged: a correction is a new record.
- An agent restarted in the air begins a new leg. Record, frame and find numbers of leg k start above
  k × LEG_SPAN, so a number that was transmitted but never reached the disk is not reused.
"""

from typing import Literal

from msgspec import Struct

from skytally.schema.calibration import Calibration, Matching, Pipeline
from skytally.schema.pose import CameraModel, GeoPosition, Pose
from skytally.schema.reference import ConditionChange, InjectionTotals
from skytally.schema.summary import Health, Summary

LOG_FORMAT = 1
ESTIMATOR_VERSION = 2
"""Increment when the same records give a different summary, including its `reason` and `warnings` text."""
LEG_SPAN = 100_000_000

Box = tuple[float, float, float, float]
Candidate = tuple[int, float, float, float, float, float]
"""Class index, score, x1, y1, x2, y2."""
Region = tuple[int, int, int, int]
"""A rectangle of a frame, as xyxy in pixels."""


def compute_area_fraction(region: Region | None, size: tuple[int, int]) -> float:
    """Return the fraction of a frame of `size` that `region` covers. None is the whole frame."""
    return (region[2] - region[0]) * (region[3] - region[1]) / (size[0] * size[1]) if region else 1.0


class FrameOrigin(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a frame is in the files of a recording."""

    file: str
    """The name of the video or the still, without its directory."""
    frame: int | None = None
    """The frame number in the video, starting at 1. None for a still."""
    offset_s: float | None = None
    """The playback position in the video. None for a still."""
    local_time: str = ""
    """The camera's clock, in ISO 8601 without a time zone. Empty if the file has none."""


class Record(Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base of all records. The log writer sets these fields. Each subclass must declare its `tag`."""

    seq: int = 0
    t_s: float = 0.0
    """Monotonic seconds since the flight began. For a recording, this is processing time."""
    utc_s: float = 0.0


class FlightHeader(Record, kw_only=True, tag="flight"):
    """The first record: everything that is needed to decode and evaluate the rest."""

    format: int
    flight_id: str
    drone: str
    version: str
    source: str
    simulated: bool
    model: str
    provider: str
    pipeline: Pipeline
    classes: list[str]
    thresholds: list[float]
    """The score threshold of each class, by class index."""
    calibration: Calibration | None
    matching: Matching
    window_s: float
    """The duration of the recent window."""
    lens: CameraModel | None = None
    """The camera model, if its field of view is known."""
    class_map: dict[str, str] = {}
    """The class mapping that was applied to detections and labels."""
    unscored: list[str] = []
    """Classes that the label file does not cover. They are detected and logged, but not evaluated."""
    marks_none_empty: bool = False
    """The label file lists no empty frame, so the frames that it omits may be the empty ones."""
    category_ids: dict[str, int] = {}
    """The label file's own ids, where one stood in for the crew."""
    settings: dict[str, str] = {}
    estimator_version: int = 1
    """The ESTIMATOR_VERSION that computed the logged summaries. A header that omits it has version 1."""
    replayed: bool = False
    """The frames were not processed live, so `at_s` times the flight, and `t_s` and `utc_s` do not."""


class ResumeRecord(Record, kw_only=True, tag="resume"):
    """The first record of every leg but the first."""

    leg: int
    gap_s: float | None
    """The time for which the agent was not running; None if no clock could measure it."""


class Frame(Record, kw_only=True, gc=False, tag="frame"):
    """The detector's output for one frame."""

    frame: int
    """The frame number, starting at 1."""
    at_s: float
    """The capture time: `t_s` at capture for a camera, the playback position for a recording."""
    size: tuple[int, int]
    """Width and height."""
    candidates: list[Candidate]
    """In descending order of score, down to the pipeline's minimum score."""
    chance: float = 0.0
    """The inclusion probability: that of this frame being sampled for a spot check."""
    brightness: float | None = None
    sharpness: float | None = None
    pose: Pose | None = None
    name: str = ""
    """The name of the image file, if the frame came from one."""
    image_id: int | str | None = None
    """The image's ID in the label file, if it has one."""
    skipped: int = 0
    """The number of camera frames that were skipped since the previous record."""
    reference_pass: int | None = None
    """The number of the reference pass that the frame belongs to. It is then not a frame of the search."""
    subject_position: tuple[float, float] | None = None
    """The latitude and longitude of that pass's subjects, if known."""
    ground_sample_m: float | None = None
    """The ground sample distance: the width of the centre pixel where it meets the ground."""
    origin: FrameOrigin | None = None
    pause_s: float = 0.0
    """The part of the time since the previous frame in which the camera was not recording."""
    region: Region | None = None
    """Set for a partial frame: the rectangle whose tiles were processed. No estimate includes the frame."""


class ImageRecord(Record, kw_only=True, tag="picture"):
    """A JPEG file stored beside the log. `sha256` binds it to the hash chain."""

    name: str
    sha256: str
    size_bytes: int
    shed: bool = False
    """The image was dropped for lack of disk capacity, so only its hash is stored."""


class SpotCheckRequest(Record, kw_only=True, tag="pick"):
    """A request to label a sampled frame (a spot check). It directly follows that frame's record."""

    frame: int
    chance: float
    """The frame's inclusion probability. Estimates weight its label by the inverse."""
    at_s: float
    size: tuple[int, int]
    candidates: list[Candidate]
    pose: Pose | None = None
    picture: str | None = None
    """The file name of the frame's image, if one was stored."""
    reference_pass: int | None = None
    """Set for a pick of a reference pass. It is not a spot check: no metric of the search includes it."""
    subject_position: tuple[float, float] | None = None
    origin: FrameOrigin | None = None

    @classmethod
    def from_frame(cls, frame: "Frame | SpotCheckRequest", image_name: str | None) -> "SpotCheckRequest":
        """Return a request that copies the fields of `frame` and refers to the named image file."""
        copied_fields = {name: getattr(frame, name) for name in cls.__struct_fields__ if name != "picture"}
        return cls(**copied_fields, picture=image_name)


BoxFit = Literal["exact", "tight", "loose", "point"]
"""How closely a label's box follows its object. All but `exact` match a detection by position.

- `exact`: from a label file or the simulator. The flight's matching rule applies.
- `tight`: drawn large enough on screen for its IoU to count.
- `loose`: drawn around the object, with unreliable edges.
- `point`: a tap. The box is the uncertainty of its position, not the object's extent.
"""


class LabelBox(Struct, frozen=True, omit_defaults=True):
    """One ground-truth box of a label."""

    xyxy: Box
    name: str = ""
    """The class name. An ignore region with an empty name applies to every class."""
    ignore: bool = False
    difficult: bool = False
    """One object that is never a false negative, whereas `ignore` is a region with any number of objects."""
    fit: BoxFit = "exact"


class Label(Record, kw_only=True, tag="label"):
    """The ground truth of one frame. The highest `revision` wins; on a tie, the last one logged."""

    frame: int
    marks: list[LabelBox] | None
    """The ground-truth boxes. Empty: the frame contains no object. None: the annotator could not decide."""
    id: str = ""
    revision: int = 0
    by: str = ""
    """The annotator."""
    final: bool = False
    """From a file or the simulator: no revision follows, so the evaluator keeps no state for one."""
    candidates: list[Candidate] | None = None
    """The frame's candidates, if the crew selected the frame and it was not sampled."""
    bystanders: list[int] = []
    """In a pick of a reference pass: the indices of the `marks` that are not its subjects."""


class Find(Record, kw_only=True, tag="find"):
    """One tracked object. The first record with a `find` number alerts the crew; later ones update it."""

    find: int
    name: str
    """The class name."""
    score: float | None
    """None for a false negative that the crew labelled."""
    frame: int
    xyxy: Box
    sightings: int = 1
    """The number of observations that were associated with this object."""
    place: GeoPosition | None = None
    """The geolocated position."""
    no_place: str = ""
    """The reason why `place` is None."""
    picture: str | None = None
    """The file name of the object's crop, if one was stored."""
    reference: bool = False
    """The object is a subject of a reference pass, so this record is not an alert."""
    origin: FrameOrigin | None = None
    """That of `frame`, in a recording."""


class Review(Record, kw_only=True, tag="review"):
    """The crew's decision on a find. Revisions are ordered as for a label."""

    find: int
    answer: Literal["confirmed", "rejected", "unsure"]
    id: str = ""
    revision: int = 0
    by: str = ""
    """The annotator."""


class ReferenceCommand(Record, kw_only=True, tag="reference"):
    """The crew's command to start or end a reference pass."""

    action: Literal["start", "end"]
    position: tuple[float, float] | None = None
    """The latitude and longitude of the subjects, if the crew gave them."""
    id: str = ""
    by: str = ""


class ReferenceFrame(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pick of a reference pass, with its current label."""

    frame: int
    size: tuple[int, int]
    candidates: list[Candidate]
    """Those at or above their threshold."""
    marks: list[LabelBox] | None = None
    """None until it is labelled, and if the annotator could not decide."""
    pose: Pose | None = None
    picture: str | None = None


class ReferencePass(Record, kw_only=True, tag="reference_pass"):
    """The start or the end of a reference pass, or the reuse of one from an earlier flight."""

    number: int
    action: Literal["start", "end", "reuse"]
    reused_from: str = ""
    """The ID of the flight that flew a reused pass. Its log has the images that `frames` names."""
    frames: list[ReferenceFrame] = []
    """The labelled frames of a reused pass."""


class InjectedTarget(Struct, frozen=True, array_like=True):
    """A chip that was composited into a frame."""

    class_id: int
    xyxy: Box
    source_frame: int
    """The reference frame that the chip was cut from."""
    fit: BoxFit = "exact"
    """That of the label which the chip was cut by."""


class Injection(Record, kw_only=True, tag="injection"):
    """The detector's output for a copy of a frame with injected targets. Nothing in it is a real object."""

    reference_pass: int
    frame: int
    size: tuple[int, int]
    pose: Pose | None = None
    change: ConditionChange | None = None
    """None for a control, whose frame is one of the pass's own instead of a frame of the search."""
    targets: list[InjectedTarget] = []
    """Empty while the pass has no labelled subject: only the conditions are compared."""
    candidates: list[Candidate] = []
    """Those at or above their threshold that are near a target."""
    picture: str | None = None
    """The file name of an annotated image of the injected frame, if one was stored."""


class ReferencePassTotals(Struct, frozen=True):
    """What a station needs to know of a reference pass, apart from its picks and their labels."""

    opening: ReferencePass
    injections: InjectionTotals


class GroundView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The processed frame whose footprint a track point carries."""

    frame: int
    frame_count: int
    """The number of frames that were processed since the previous track point, including this one."""
    size: tuple[int, int]
    pose: Pose
    region: Region | None = None
    """As in `Frame.region`. The footprint is then that of the region, and `frame_count` is 1."""
    hidden: list[list[tuple[float, float]]] = []
    """Polygons within the footprint that the terrain hides from the camera."""
    reference_pass: int | None = None
    sharpness: float | None = None
    """As in `Frame.sharpness`."""


class TrackPoint(Record, kw_only=True, tag="track"):
    """The aircraft's position, logged at least once a second, and the last processed frame's footprint."""

    lat_deg: float
    lon_deg: float
    height_m: float | None = None
    seen: list[tuple[float, float]] = []
    """The ground footprint, as (latitude, longitude) vertices. Empty without a camera signal or geometry."""
    at_s: float | None = None
    """The capture time, as in `Frame.at_s`. If None, `t_s` applies."""
    view: GroundView | None = None
    """None if no frame was processed since the previous track point."""


EventKind = Literal[
    "blind",
    "seeing",
    "corrupt_frame",
    "link_down",
    "link_up",
    "refused_message",
    "autopilot",
    "disk",
    "fault",
    "verdict",
    "note",
]
"""`blind`: the camera signal was lost. `seeing`: it returned. `refused_message`: a message was rejected."""


class Event(Record, kw_only=True, tag="event"):
    """A state change or a fault. `text` is for display."""

    kind: EventKind
    text: str = ""


class SummaryRecord(Record, kw_only=True, tag="tally"):
    """A published summary: the evaluator's result over all records before this one."""

    summary: Summary
    health: Health


class EndRecord(Record, kw_only=True, tag="end"):
    """The last record of a flight that ended cleanly."""

    reason: str
    summary: Summary
    ledger: list[list[int]] = []
    """Cumulative candidate count vectors, with which a station can evaluate labels that arrive after landing.

    The rows are the counts at the end, the counts at the start of the recent window, and then, for each spot
    check, its frame number, the cumulative counts through that frame and that frame's own counts.
    """
    reference_passes: list[ReferencePassTotals] = []
    """The counterpart of `ledger` for the reference passes."""


CrewRecord = Label | Review | ReferenceCommand
"""The records that the crew submits. Each is acknowledged by its `id`."""

AnyRecord = (
    FlightHeader
    | ResumeRecord
    | Frame
    | ImageRecord
    | SpotCheckRequest
    | Label
    | Find
    | Review
    | ReferenceCommand
    | ReferencePass
    | Injection
    | TrackPoint
    | Event
    | SummaryRecord
    | EndRecord
)
