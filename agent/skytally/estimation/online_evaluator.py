"""Reduces a flight's records to its summary: in flight, at the station and in the audit.

- A summary depends only on the records added so far, not on earlier requests for a summary.
- Only frames that the sampler picked enter an estimate. Frames that the crew selected are counted separately.
- Frames of a reference pass are not frames of the search: they enter only the reference estimates.
- The candidates of a partial frame enter no estimate. Its finds count as alerts.
- A label may be late, duplicated, out of order, corrected or absent. The highest revision applies.
- Memory and the time per frame do not grow with the length of the flight.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from skytally.estimation.accumulator import CountAccumulator
from skytally.estimation.alert_rate import AlertCounter
from skytally.estimation.assessment import Assessment, WindowEstimates
from skytally.estimation.crew_counter import CrewCounter
from skytally.estimation.drift_monitor import DriftMonitor
from skytally.estimation.reference_assessment import ReferenceAssessment
from skytally.estimation.reference_passes import ReferencePasses
from skytally.estimation.score_model import FRAME_COLUMN, PICK_COLUMN, ScoreModel
from skytally.estimation.spot_check import SpotCheck, count_outcomes, match_spot_check
from skytally.metrics.class_mismatch import ClassMismatchDetector
from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Event,
    Find,
    FlightHeader,
    Frame,
    Injection,
    Label,
    ReferencePass,
    ResumeRecord,
    Review,
    SpotCheckRequest,
    SummaryRecord,
)
from skytally.schema.revisions import RevisionMap
from skytally.schema.summary import Metrics, MetricsByClass, Summary

MAX_PENDING_PICKS = 2000
"""A pick can be labelled until this many more have been made: 16 hours at two a minute."""

_PICK_DECODER = msgpack.Decoder(SpotCheckRequest)


@dataclass(slots=True)
class _PendingPick:
    check: SpotCheck
    encoded_pick: bytes
    """The pick as MessagePack, which takes a fifth of the memory."""


class OnlineEvaluator:
    """Evaluates one flight incrementally from its records."""

    def __init__(self, flight: FlightHeader) -> None:
        self.reference_passes = ReferencePasses(flight)
        self._flight = flight
        self._score_model = ScoreModel(flight)
        self._edges = np.array(self._score_model.edges)
        self._is_scored = [name not in flight.unscored for name in flight.classes]
        self._accumulator = CountAccumulator(self._score_model, flight.window_s)
        self._pending: OrderedDict[int, _PendingPick] = OrderedDict()
        self._pick_revisions: RevisionMap[None] = RevisionMap()
        """The label revisions of the pending picks."""
        self._crew_counter = CrewCounter()
        self._alert_counter = AlertCounter(flight.window_s)
        self._drift_monitor = DriftMonitor(flight)
        self._mismatch_detector = ClassMismatchDetector(flight)
        self._corrupt_frames = 0
        self._clock_offset_s = 0.0
        self._has_landed = False
        self._had_missed_objects = False
        self._cached_assessment: tuple[int, Assessment] | None = None

    def add_record(self, record: AnyRecord) -> None:
        """Add the next `record` of the log. Record types that affect no summary are ignored."""
        if isinstance(record, Frame):
            if record.reference_pass is None:
                if record.region is None:
                    self._accumulator.add_frame(record.at_s, record.candidates)
                self.reference_passes.add_search_frame(record)
            self._drift_monitor.add_frame(record)
            self._alert_counter.add_frame(record.at_s, record.pause_s)
            self._clock_offset_s = record.at_s - record.t_s
        elif isinstance(record, SpotCheckRequest) and record.reference_pass is not None:
            self.reference_passes.add_pick(record)
        elif isinstance(record, SpotCheckRequest):
            self._add_pending_pick(record, self._accumulator.add_pick(record.chance))
        elif isinstance(record, Label):
            self._add_label(record)
        elif isinstance(record, ReferencePass):
            self.reference_passes.add_pass(record)
        elif isinstance(record, Injection):
            self.reference_passes.add_injection(record)
        elif isinstance(record, Find):
            self._alert_counter.add_find(record)
        elif isinstance(record, Review):
            self._crew_counter.add_review(record)
        elif isinstance(record, SummaryRecord):  # the window advances while the camera has no signal
            self._accumulator.advance_window(record.t_s + self._clock_offset_s)
            published = record.summary
            self._had_missed_objects |= (
                "missed_objects" in published.failures and published.basis == "spot_checks"
            )
        elif isinstance(record, Event):
            self._corrupt_frames += record.kind == "corrupt_frame"
        elif isinstance(record, ResumeRecord) and self._flight.replayed:  # capture time has no gap
            self.reference_passes.close_passes()
        elif isinstance(record, ResumeRecord):
            if record.gap_s is None:  # the previous leg may be older than the window
                self._accumulator.reset_window()
            else:  # `t_s` and a camera's `at_s` include the gap
                self._accumulator.advance_window(record.t_s)
            self._alert_counter.start_leg()
            self.reference_passes.close_passes()
        elif isinstance(record, EndRecord):
            self._mark_landed()

    def has_pending_pick(self, frame: int) -> bool:
        """Return whether a label for `frame` would count as a spot check or in a reference pass."""
        return frame in self._pending or self.reference_passes.find_by_pick(frame) is not None

    def get_pending_pick(self, frame: int) -> SpotCheckRequest | None:
        """Return the pick of `frame` if it can still be labelled, or else None."""
        if evidence := self.reference_passes.find_by_pick(frame):
            return evidence.picks[frame]
        return _PICK_DECODER.decode(self._pending[frame].encoded_pick) if frame in self._pending else None

    def describe_class_mismatch(self) -> str | None:
        """Describe a mismatch between the labels' and the detector's classes, or return None."""
        return self._mismatch_detector.describe_mismatch()

    def compute_summary(self) -> Summary:
        """Return the metrics, their confidence intervals and the verdict for the records added so far."""
        flight, accumulator = self._flight, self._accumulator
        if self._cached_assessment is None or self._cached_assessment[0] != accumulator.version:
            self._cached_assessment = (
                accumulator.version,
                Assessment(flight, self._score_model, accumulator, self._has_landed),
            )
        assessment, decisions = self._cached_assessment[1], self._crew_counter.review_answers
        scores = self._build_scores(assessment.cumulative, accumulator.cumulative_counts)
        alerts = self._alert_counter.count_cumulative(decisions)
        real_recalls = assessment.cumulative.list_real_recalls()
        reference = ReferenceAssessment(
            self.reference_passes, real_recalls, self._has_landed, assessment.has_excess_false_positives
        )
        result, basis = assessment.decide_verdict(
            reference, alerts, self._alert_counter.count_recent(decisions), self._had_missed_objects
        )
        return Summary(
            flight_id=flight.flight_id,
            frames=scores.frames,
            labelled_frames=scores.labelled_frames,
            overall=scores.overall,
            classes={
                name: reference.extend_metrics(name, metrics) for name, metrics in scores.classes.items()
            },
            verdict=result.verdict,
            reason=result.reason,
            basis=basis,
            reference=reference.status,
            checks_needed=result.checks_needed,
            failures=list(result.failures),
            had_missed_objects=self._had_missed_objects,
            false_alerts_per_minute=alerts.estimate_false_rate(scores.overall.precision),
            max_false_alerts_per_minute=flight.calibration.max_false_alerts_per_minute
            if flight.calibration
            else None,
            capture_duration_s=alerts.duration_s,
            calibrated=flight.calibration is not None,
            simulated=flight.simulated,
            matching=str(flight.matching),
            picked_frames=accumulator.cumulative_counts[PICK_COLUMN],
            corrupt_frames=self._corrupt_frames,
            recent=self._build_scores(
                assessment.recent,
                [
                    a - b
                    for a, b in zip(
                        accumulator.cumulative_counts, accumulator.window_start_counts, strict=True
                    )
                ],
            ),
            crew_chosen=self._crew_counter.counts,
            alternatives=assessment.alternatives,
            warnings=self._drift_monitor.get_warnings(),
        )

    def end_flight(self, reason: str) -> EndRecord:
        """Mark the flight as landed and return its end record. Labels may still be added afterwards."""
        self._mark_landed()
        accumulator = self._accumulator
        rows = [
            [frame, *pending.check.cumulative_counts.tolist(), *pending.check.frame_counts.tolist()]
            for frame, pending in self._pending.items()
        ]
        has_picks = rows or self.reference_passes.has_revisable_picks
        all_pending = has_picks and len(rows) == accumulator.cumulative_counts[PICK_COLUMN]
        count_vectors = (
            [accumulator.cumulative_counts.copy(), accumulator.window_start_counts, *rows]
            if all_pending
            else []
        )
        return EndRecord(
            reason=reason,
            summary=self.compute_summary(),
            ledger=count_vectors,
            reference_passes=self.reference_passes.export_totals(),
        )

    @classmethod
    def _from_end(
        cls, flight: FlightHeader, end: EndRecord, picks: Iterable[SpotCheckRequest]
    ) -> "OnlineEvaluator":
        """Restore the state at landing. Raises ValueError if the counts in `end.ledger` decrease."""
        evaluator, picks = cls(flight), list(picks)
        evaluator.reference_passes.restore_totals(end.reference_passes)
        for reference_pick in picks:
            evaluator.reference_passes.add_pick(reference_pick)
        if end.ledger:
            flight_counts, window_start, *rows = end.ledger
            cumulative_rows, frame_rows = np.reshape(
                [row[1:] for row in rows], (len(rows), 2, len(flight_counts))
            ).swapaxes(0, 1)
            lower_bounds = np.vstack(
                [evaluator._score_model.create_count_vector(), cumulative_rows, window_start]
            )
            if (np.vstack([cumulative_rows - frame_rows, flight_counts, flight_counts]) < lower_bounds).any():
                raise ValueError("end.ledger is invalid: its cumulative counts must not decrease")
            evaluator._accumulator.cumulative_counts, evaluator._accumulator.window_start_counts = (
                flight_counts,
                window_start,
            )
            picks_by_frame = {pick.frame: pick for pick in picks}
            for (frame, *_), cumulative_counts, frame_counts in zip(
                rows, cumulative_rows, frame_rows, strict=True
            ):
                if pick := picks_by_frame.get(frame):
                    evaluator._add_pending_pick(pick, SpotCheck(cumulative_counts, frame_counts, pick.chance))
        evaluator._alert_counter.duration_s = end.summary.capture_duration_s
        evaluator._had_missed_objects = end.summary.had_missed_objects
        evaluator._mark_landed()
        return evaluator

    def _mark_landed(self) -> None:
        self._has_landed = True
        self.reference_passes.close_passes()
        self._accumulator.take_snapshot()

    def _add_pending_pick(self, pick: SpotCheckRequest, check: SpotCheck) -> None:
        self._pending[pick.frame] = _PendingPick(check, msgpack.encode(pick))
        self._pick_revisions.discard_key(pick.frame)
        while self._get_first_pending_number() <= check.pick_number - MAX_PENDING_PICKS:
            self._remove_pending_pick(next(iter(self._pending)))

    def _remove_pending_pick(self, frame: int) -> None:
        del self._pending[frame]
        self._pick_revisions.discard_key(frame)

    def _get_first_pending_number(self) -> int:
        oldest = next(iter(self._pending.values()), None)
        return oldest.check.pick_number if oldest else self._accumulator.cumulative_counts[PICK_COLUMN] + 1

    def _add_label(self, label: Label) -> None:
        pending = self._pending.get(label.frame)
        if evidence := self.reference_passes.find_by_pick(label.frame):
            evidence.add_label(label)
            self._mismatch_detector.add_frame(evidence.picks[label.frame].candidates, label.marks or [])
        elif pending is None:
            self._add_crew_selected_label(label)
        elif self._pick_revisions.add_revision(label.frame, label, None):
            outcome = None
            if label.marks is not None:
                candidates = _PICK_DECODER.decode(pending.encoded_pick).candidates
                outcome = match_spot_check(candidates, label.marks, self._flight, self._edges)
                self._mismatch_detector.add_frame(candidates, label.marks)
            self._accumulator.set_outcome(pending.check, outcome)
            if label.final:
                self._remove_pending_pick(label.frame)
            self._accumulator.compact_blocks(self._get_first_pending_number())

    def _add_crew_selected_label(self, label: Label) -> None:
        if label.marks is None:
            self._crew_counter.add_frame_counts(label, None)
        elif label.candidates is not None:
            outcome = match_spot_check(label.candidates, label.marks, self._flight, self._edges)
            tp, fp, fn = (int(count[self._is_scored].sum()) for count in count_outcomes(outcome))
            self._crew_counter.add_frame_counts(label, (tp, fp, fn))

    def _build_scores(self, estimates: WindowEstimates, count_vector: list[int]) -> MetricsByClass:
        flight = self._flight
        alerts = [
            self._score_model.count_alerts(count_vector, class_id) for class_id in range(len(flight.classes))
        ]
        classes = {
            name: replace(
                estimates.scores.classes.get(name, Metrics()), threshold=threshold, detections=detections
            )
            for name, threshold, detections in zip(flight.classes, flight.thresholds, alerts, strict=True)
        }
        return MetricsByClass(
            frames=count_vector[FRAME_COLUMN],
            labelled_frames=estimates.scores.labelled_frames,
            overall=replace(estimates.scores.overall, detections=sum(alerts)),
            classes=classes,
        )


def compute_summary_after_landing(
    flight: FlightHeader,
    end: EndRecord,
    picks: Iterable[SpotCheckRequest],
    labels: Iterable[Label],
    reviews: Iterable[Review],
    finds: Iterable[Find],
) -> Summary:
    """Return the summary that the full log would give, for a station that has no frame records.

    Pass every pick, label, review and find of the flight. Labels that came from a file in flight are final.
    Raises ValueError if the cumulative counts in `end.ledger` decrease.
    """
    evaluator = OnlineEvaluator._from_end(flight, end, picks)
    records: list[AnyRecord] = [*sorted(finds, key=lambda find: find.find), *labels, *reviews]
    for record in records:
        evaluator.add_record(record)
    summary = evaluator.compute_summary()
    if not end.ledger:
        return replace(end.summary, crew_chosen=summary.crew_chosen)
    return replace(summary, corrupt_frames=end.summary.corrupt_frames, warnings=end.summary.warnings)
