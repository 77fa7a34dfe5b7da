"""Read one flight for an export or its coverage: only verified records, in a single verification pass."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from skytally.audit.log_verifier import LogVerifier, read_verified_image
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import LateAnnotationMerger, StationEvidenceSource
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog.reader import read_flight_header
from skytally.geo.flight_map import SegmentedPoint, TrackSegmenter
from skytally.schema.messages import StationEvidence
from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Frame,
    Label,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)
from skytally.schema.summary import Failure, Summary, Verdict
from skytally.tracking.flight_contents import FlightContents


class VerifiedFlight(FlightContents):
    """A flight's records and state. The attributes are filled by `iter_records`, which can run only once.

    They describe the search only: they omit the picks, labels and subjects of reference passes.
    """

    def __init__(
        self, directory: Path, settings: AuditSettings, evidence_source: StationEvidenceSource | None
    ) -> None:
        super().__init__()
        self._directory = directory
        self._evidence = (
            evidence_source.fetch_evidence(read_flight_header(directory))
            if evidence_source
            else StationEvidence()
        )
        self._verifier = LogVerifier(directory, settings, self._evidence)
        self.header = self._verifier.header
        self.track: list[SegmentedPoint] = []
        self.verdict: Verdict = "unknown"
        """The drone's last verdict; recomputed with late labels, "unknown" if altered or untrusted."""
        self.failures: list[Failure] = []
        self.has_late_labels = False
        self.late_summary: Summary | None = None
        """The last summary, recomputed with the labels that the station received after landing."""
        self.reference_frames: set[int] = set()
        self.reference_subject_count = 0
        self._segmenter = TrackSegmenter()

    @property
    def integrity(self) -> str:
        """The integrity state of the records read so far."""
        return self._verifier.integrity

    @property
    def is_key_trusted(self) -> bool:
        """Whether the signing key is trusted. False until all records are read."""
        return self._verifier.is_key_trusted

    @property
    def no_verdict_reason(self) -> str:
        """Why the log is no evidence, or "" if it is. Valid once all records are read."""
        return self._verifier.no_verdict_reason

    def iter_records(self, skip_frames: bool = False) -> Iterator[AnyRecord]:
        """Yield the log's records, then the annotations that the station received after landing.

        `skip_frames` omits most frame records, which halves the time. Late labels then change no summary.
        """
        yield self.header
        merger = LateAnnotationMerger(self.header, self._evidence)
        # Only a late label changes the verdict, and only the station's labels can be late.
        evaluator = OnlineEvaluator(self.header) if self._evidence.labels and not skip_frames else None
        frame_numbers = {label.frame for label in self._evidence.labels} if skip_frames else None
        for record in self._verifier.iter_verified_records(frame_numbers):
            merger.add_record(record)
            if evaluator:
                evaluator.add_record(record)
            self.apply_record(record)
            yield record
        late_records = list(merger.build_late_records())
        self.has_late_labels = any(isinstance(record, Label) for record in late_records)
        for late_record in late_records:
            self.apply_record(late_record)
            yield late_record
        for find_number in list(filter(self.is_reference_subject, self.finds)):
            del self.finds[find_number]
            self.reference_subject_count += 1
        if self._verifier.no_verdict_reason:
            self.verdict, self.failures = "unknown", []
        elif evaluator and self.has_late_labels:
            evaluator.end_flight("")  # a truncated log has no end record
            for late_record in late_records:
                evaluator.add_record(late_record)
            self.late_summary = summary = evaluator.compute_summary()
            self.verdict, self.failures = summary.verdict, summary.failures

    def load_records(self) -> "VerifiedFlight":
        """Consume `iter_records` to fill the attributes, and return this flight."""
        deque(self.iter_records(), maxlen=0)
        return self

    def read_image(self, name: str | None) -> bytes | None:
        """Return the JPEG called `name`, or None if it is missing or fails verification."""
        record = self.images.get(name or "")
        return read_verified_image(self._directory, record) if record else None

    def is_labelled(self, frame_number: int) -> bool:
        """Return whether the frame has a label other than "can't tell"."""
        return frame_number in self.labels and self.labels[frame_number].marks is not None

    def apply_record(self, record: AnyRecord) -> None:
        """Apply `record`, unless it is a spot check without an image, or belongs to a reference pass."""
        match record:
            case Frame() | SpotCheckRequest() if record.reference_pass is not None:
                self.reference_frames.add(record.frame)
            case Label() if record.frame in self.reference_frames:
                pass
            case SpotCheckRequest() if not record.picture:
                pass
            case SummaryRecord() | EndRecord():
                self.verdict, self.failures = record.summary.verdict, record.summary.failures
            case TrackPoint():
                self.track.append(self._segmenter.assign_segment(record))
            case _:
                super().apply_record(record)
