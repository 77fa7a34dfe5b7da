"""The MQTT messages under `skytally/<drone>/`. docs/mqtt.md has an example of each.

Every payload carries its version. A reader ignores unknown keys, except in an annotation (a label or review).
Users also write those by hand, and a misspelt key must not be decoded as an empty frame.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from skytally.schema.checkpoint import Checkpoint
from skytally.schema.records import AnyRecord, Box, BoxFit, Label, Review
from skytally.schema.reference import ReferenceState, ReferenceStatus
from skytally.schema.summary import Estimate, Failure, Health, Metrics, Verdict, VerdictBasis

WIRE_VERSION = 1
MAX_LABEL_BOXES = 2000

Count = Annotated[int, Meta(ge=0, lt=1 << 53)]
Latitude = Annotated[float, Meta(ge=-90, le=90)]
Longitude = Annotated[float, Meta(ge=-180, le=180)]
Name = Annotated[str, Meta(max_length=120)]


class VersionedMessage(Struct, kw_only=True):
    """The base of all messages."""

    version: int = WIRE_VERSION


class RecallEstimates(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One class's estimates from the reference pass. See `ClassMetrics` for the fields."""

    reference_recall: Estimate = Estimate()
    injected_recall: Estimate = Estimate()
    expected_recall: Estimate = Estimate()


class VerdictDetails(Struct, kw_only=True, omit_defaults=True):
    """The verdict and its supporting details. They change rarely, so they are sent with the status."""

    verdict: Verdict
    reason: str
    failures: list[Failure] = []
    checks_needed: int | None = None
    warnings: list[str] = []
    recent_precision: Estimate = Estimate()
    recent_false_positives_per_frame: Estimate = Estimate()
    recent_recall: Estimate = Estimate()
    false_alerts_per_minute: Estimate = Estimate()
    max_false_alerts_per_minute: float | None = None
    basis: VerdictBasis | None = None
    reference: ReferenceStatus | None = None
    """None if no reference pass has been flown."""
    classes: dict[str, RecallEstimates] = {}
    """The classes with the most subjects in the reference pass."""


class StatusMessage(VersionedMessage, kw_only=True):
    """The drone's heartbeat."""

    drone: str
    state: Literal["flying", "idle", "stopped", "lost"]
    """`stopped` is a clean stop. `lost` is the MQTT last will, which is advisory: nothing relies on it."""
    run: Name
    """A random ID of this run of the agent process."""
    beat: Count = 0
    """The heartbeat sequence number within this run."""
    utc_s: float | None = None
    as_of: tuple[str, float] | None = None
    """A station's run ID and a lower bound on its clock at sending, so a replayed status is seen as stale."""
    flight_id: str | None = None
    began_utc_s: float | None = None
    """The timestamp of the flight's first record. It distinguishes two flights that have the same ID."""
    health: Health | None = None
    judgement: VerdictDetails | None = None
    unsent: Count = 0
    """The number of records and images in memory that no station has acknowledged."""


class CompactMetrics(Metrics, frozen=True, kw_only=True):
    """These fields are omitted when they exceed the bandwidth: the last value sent stays valid.

    The recall estimates are sent only for a class with reference subjects. `expected_recall` applies only
    while the message's `reference_state` is "valid". `precision` is omitted only if there is such a state.
    """

    precision: Estimate | UnsetType = UNSET  # type: ignore[assignment]
    f1: Estimate | UnsetType = UNSET  # type: ignore[assignment]
    mean_iou: Estimate | UnsetType = UNSET  # type: ignore[assignment]
    reference_recall: Estimate | UnsetType = UNSET
    injected_recall: Estimate | UnsetType = UNSET
    expected_recall: Estimate | UnsetType = UNSET


class FlightMessage(VersionedMessage, kw_only=True):
    """The base of the drone's messages that the station stores under a flight."""

    flight_id: str
    began_utc_s: float | None = None
    """As in `StatusMessage`. None refers to the most recently received flight with `flight_id`."""


class SummaryMessage(FlightMessage, kw_only=True):
    """The compact summary that is published once a second."""

    drone: str
    t_s: float
    recording_s: float | UnsetType = UNSET
    """The capture time so far. Sent only for a recording, whose `t_s` is processing time."""
    frames: Count
    labelled_frames: Count
    verdict: Verdict
    failures: list[Failure] = []
    basis: VerdictBasis | UnsetType = UNSET
    """Sent with `reference_state`. Without a reference pass, the only basis is the spot checks."""
    reference_state: ReferenceState | UnsetType = UNSET
    """Omitted if no reference pass has been flown."""
    overall: CompactMetrics
    classes: dict[str, CompactMetrics]
    health: Health


class TransferMessage(FlightMessage, kw_only=True):
    """The base of the messages that a `RecordAck` acknowledges."""

    run: Name | None = None
    """The sender's run ID. Agents with one name share their topics, so the ack is addressed to it."""


class RecordMessage(TransferMessage, kw_only=True):
    """One record of the flight log."""

    record: AnyRecord


class ChunkHeader(TransferMessage, kw_only=True):
    """The first line of a chunk. The full payload is a `RecordMessage`, a newline, and an image's JPEG."""

    seq: Count
    offset: Count
    """The byte offset of this chunk in the payload."""
    size_bytes: Count
    """The size of the full payload."""


class CheckpointMessage(FlightMessage, kw_only=True):
    """A signed checkpoint (`head`), sent in flight for the station to store."""

    head: Checkpoint


class StationEvidence(VersionedMessage, kw_only=True):
    """The checkpoints and annotations that a station holds for a flight. An audit fetches them over HTTP."""

    heads: list[Checkpoint] = []
    labels: list[Label] = []
    """All submitted labels, oldest first. Those whose `id` is not in the log arrived after landing."""
    reviews: list[Review] = []
    trusted_keys: list[str] | None = None
    """The public keys that the station trusts for the drone. None from a station that records no keys."""
    radio_names: dict[int, str] = {}
    """The name that the crew's page shows for each find, by the drone's or the station's find number."""


class Ping(VersionedMessage, kw_only=True):
    """A request for a `StatusAck`, to test whether a station is reachable."""

    run: Name


class StatusAck(VersionedMessage, kw_only=True):
    """The station's reply to a status. Anything sent before that status and still unacknowledged is lost."""

    run: str
    beat: Count
    """The heartbeat sequence number of the acknowledged status."""
    station: Name
    """A random ID of this run of the station process."""
    clock_s: float
    """The station's monotonic clock."""
    waiting: Count = 0
    """The number of this flight's spot checks that are pending at the station."""


class RecordAck(VersionedMessage, kw_only=True):
    """The station's acknowledgement of records and chunks."""

    flight_id: str
    run: Name | None = None
    """The run ID in the acknowledged messages. Any other run of the agent ignores this ack."""
    stored: list[Count] = []
    """Sequence numbers of the records that are on the station's disk, with the content that was sent."""
    rejected: list[Count] = []
    """Sequence numbers of the records that were not stored, and that a retransmission would not help."""
    partial: dict[int, Count] = {}
    """The length in bytes of the received prefix of each incomplete payload, by sequence number."""


class AnnotationAck(VersionedMessage, kw_only=True):
    """The drone's acknowledgement of annotations."""

    flight_id: str
    logged: list[str] = []
    """The IDs of annotations that are on the drone's disk."""
    declined: dict[str, str] = {}
    """The reason for each rejected annotation, by ID."""


class AnnotationMessage(VersionedMessage, kw_only=True, forbid_unknown_fields=True):
    """The base of the crew's messages."""

    flight_id: str
    began_utc_s: float | UnsetType = UNSET
    """Selects one of several flights with `flight_id`. The agents of the others ignore the annotation."""
    id: Name = ""
    """The idempotency key: an annotation with an ID is acknowledged, and its duplicates are ignored."""
    revision: Count = 0
    by: Name = ""
    """The annotator."""


class BoxInput(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A submitted ground-truth box, before validation. See `LabelBox` for the fields."""

    xyxy: Box
    name: Name = ""
    ignore: bool = False
    difficult: bool = False
    fit: BoxFit = "exact"


BoxInputList = Annotated[list[BoxInput], Meta(max_length=MAX_LABEL_BOXES)]


class LabelMessage(AnnotationMessage, kw_only=True):
    """A submitted label for one frame."""

    frame: Annotated[int, Meta(ge=1, lt=1 << 53)]
    marks: BoxInputList | None
    """The ground-truth boxes. Empty: the frame contains no object. None: the annotator could not decide."""
    bystanders: Annotated[list[Count], Meta(max_length=MAX_LABEL_BOXES)] | UnsetType = UNSET
    """In a pick of a reference pass: the indices of the `marks` that are not its subjects."""


class ReviewMessage(AnnotationMessage, kw_only=True):
    """A submitted decision on one find."""

    find: Count
    answer: Literal["confirmed", "rejected", "unsure"]


class ReferenceMessage(AnnotationMessage, kw_only=True):
    """A submitted command to start or end a reference pass. `revision` has no effect."""

    action: Literal["start", "end"]
    position: tuple[Latitude, Longitude] | None = None
    """Where the subjects stand. Only frames that contain this position then belong to the pass."""
