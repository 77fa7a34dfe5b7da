"""Audit one flight in a single pass over its log, in memory that does not grow with the log's length."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import asdict, replace

from skytally import __version__
from skytally.audit.label_overlay import LabelOverlay
from skytally.audit.log_verifier import LogVerifier
from skytally.audit.reference_evidence import ReferenceEvidence
from skytally.audit.report_data import CaptureClock, OutageTracker, PositionTracker, ReportData
from skytally.audit.result import AuditResult
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import LateAnnotationMerger
from skytally.audit.summary_verifier import SummaryVerifier
from skytally.common import clock
from skytally.common.errors import InputError
from skytally.common.names import format_names
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog.directory import is_write_locked
from skytally.reports.formatting import describe_skipped_frames
from skytally.schema.messages import StationEvidence
from skytally.schema.records import AnyRecord, Find, FlightHeader, Frame, Label, SummaryRecord
from skytally.schema.summary import Summary


class FlightAuditor:
    """Feeds each verified record to the summary check, the evaluators and the report data."""

    def __init__(
        self,
        directory: Path,
        settings: AuditSettings,
        evidence: StationEvidence | None,
        collect_report_data: bool,
    ) -> None:
        self._settings = settings
        self._has_evidence = evidence is not None
        self._log_verifier = LogVerifier(directory, settings, evidence)
        header = self._log_verifier.header
        self._annotation_merger = LateAnnotationMerger(header, evidence or StationEvidence())
        self._overlay = (
            LabelOverlay(
                settings.labels_path,
                settings.class_map,
                directory,
                header,
                settings.unlisted_images,
                settings.label_format,
            )
            if settings.labels_path
            else None
        )
        self._scoring_header = self._build_scoring_header(header)
        self._summary_verifier = SummaryVerifier(header)
        self._overlay_evaluator = (
            OnlineEvaluator(replace(self._scoring_header, thresholds=header.thresholds))
            if self._overlay
            else None
        )
        is_rescored = self._scoring_header.thresholds != header.thresholds
        self._what_if_evaluator = OnlineEvaluator(self._scoring_header) if is_rescored else None
        self._clock = CaptureClock(header)
        self._position_tracker = PositionTracker()
        self._find_numbers: set[int] = set()
        self._skipped_frame_count = 0
        self._reference_evidence = ReferenceEvidence()
        self.outages = OutageTracker(header)
        self.report_data = ReportData(directory, self._scoring_header) if collect_report_data else None

    def run_audit(self) -> AuditResult:
        """Read the log and return the result. Raise InputError if the label file's classes look shifted."""
        log_verifier, summary_verifier = self._log_verifier, self._summary_verifier
        rescoring_evaluators = list(filter(None, (self._overlay_evaluator, self._what_if_evaluator)))
        needs_merged_records = rescoring_evaluators or self.report_data
        for record in log_verifier.iter_verified_records():
            # Another estimator version may have used records of types that this version skips.
            has_all_inputs = summary_verifier.has_current_estimator or not log_verifier.unknown_record_count
            summary_verifier.add_record(record, log_verifier.has_all_records and has_all_inputs)
            self._annotation_merger.add_record(record)
            timed_record = self._clock.retime_record(record)
            self.outages.add_record(timed_record)
            self._position_tracker.add_record(timed_record)
            self._reference_evidence.add_record(record)
            if isinstance(record, Find):
                self._find_numbers.add(record.find)
            elif isinstance(record, Frame):
                self._skipped_frame_count += record.skipped
            if needs_merged_records:
                self._score_record(record, rescoring_evaluators)
        self.outages.close_intervals()
        if log_verifier.matched_checkpoint_count:  # a station received them in flight
            self.outages.has_link = True
        actual_evaluator = self._overlay_evaluator or summary_verifier.evaluator
        evaluators = list(filter(None, (actual_evaluator, self._what_if_evaluator)))
        late_records = list(self._annotation_merger.build_late_records())
        for evaluator in evaluators:
            evaluator.end_flight("")  # a truncated log has no end record
        for late_record in late_records:
            self._score_record(late_record, evaluators)
            self._reference_evidence.add_record(late_record)
        if self.report_data:
            self.report_data.radio_names = self._annotation_merger.map_radio_names()
        self._find_numbers.update(record.find for record in late_records if isinstance(record, Find))
        if self._overlay and (cause := evaluators[-1].describe_class_mismatch()):
            raise InputError(f"{self._settings.labels_path}: {cause}")
        station_label_count = sum(isinstance(record, Label) for record in late_records)
        return self._build_result(actual_evaluator, station_label_count)

    def _build_scoring_header(self, header: FlightHeader) -> FlightHeader:
        """Return `header` with the threshold overrides and the label file's class scope applied."""
        scoring_header = replace(header, thresholds=self._settings.resolve_thresholds(header))
        if (overlay := self._overlay) is None:
            return scoring_header
        unscored_classes = overlay.unscored_classes
        if not overlay.covers_all_frames:
            unscored_classes = sorted({*unscored_classes, *header.unscored})
        # --unlisted-images describes the overlay's file, so it clears the header's flag only if the flight
        # used the same file.
        is_same_file = Path(header.settings.get("labels", "")).name == overlay.file_name
        is_declared = self._settings.unlisted_images and is_same_file
        omits_empty_frames = overlay.omits_empty_frames or (header.marks_none_empty and not is_declared)
        return replace(scoring_header, unscored=unscored_classes, marks_none_empty=omits_empty_frames)

    def _score_record(self, record: AnyRecord, evaluators: list[OnlineEvaluator]) -> None:
        """Apply the label overlay to `record`, and pass the result to `evaluators` and the report data."""
        merged_records: Iterable[AnyRecord] = (
            self._overlay.merge_labels(record) if self._overlay else (record,)
        )
        for merged_record in merged_records:
            for evaluator in evaluators:
                if isinstance(merged_record, SummaryRecord) and evaluator is self._what_if_evaluator:
                    # A verdict depends on earlier ones, which must be those at the same thresholds.
                    evaluator.add_record(replace(merged_record, summary=evaluator.compute_summary()))
                else:
                    evaluator.add_record(merged_record)
            if self.report_data:
                self.report_data.apply_record(self._clock.retime_record(merged_record))

    def _build_result(self, actual_evaluator: OnlineEvaluator, station_label_count: int) -> AuditResult:
        log_verifier, summary_verifier, outages = self._log_verifier, self._summary_verifier, self.outages
        header, mismatch = log_verifier.header, summary_verifier.first_mismatch
        reason = log_verifier.no_verdict_reason
        summary = actual_summary = _withhold_verdict(actual_evaluator.compute_summary(), reason)
        if self._what_if_evaluator:
            summary = _withhold_verdict(self._what_if_evaluator.compute_summary(), reason)
        last_published = summary_verifier.last_published
        do_estimates_match = not (summary_verifier.has_different_estimates or mismatch)
        subject_numbers = self._reference_evidence.get_subject_numbers()
        return AuditResult(
            **asdict(summary),
            duration_s=outages.duration_s,
            integrity=log_verifier.integrity,
            passed=log_verifier.integrity == "sealed" and log_verifier.is_key_trusted and not mismatch,
            findings=log_verifier.findings,
            key=log_verifier.public_key_hex,
            key_trusted=log_verifier.is_key_trusted,
            witnessed_heads=log_verifier.matched_checkpoint_count if self._has_evidence else None,
            unknown_records=log_verifier.unknown_record_count,
            published_summaries=summary_verifier.published_count,
            recomputed_summaries=summary_verifier.compared_count,
            figures_agree=not mismatch if summary_verifier.compared_count else None,
            estimates_agree=do_estimates_match if summary_verifier.compared_count else None,
            disagreement=mismatch,
            as_flown=last_published and _withhold_verdict(last_published, reason),
            late_labels=station_label_count + (self._overlay.labelled_frame_count if self._overlay else 0),
            rescored=self._what_if_evaluator is not None,
            at_flown_thresholds=actual_summary if self._what_if_evaluator else None,
            notes=[*self._build_log_notes(), *self._build_scoring_notes(station_label_count, summary)],
            folder=log_verifier.directory.as_posix().encode(errors="replace").decode(),
            drone=header.drone,
            model=header.model,
            model_sha256=header.pipeline.model_sha256,
            flown_with=header.version,
            began_utc=clock.format_utc(header.utc_s),
            blind_s=outages.no_signal.total_s,
            offline_s=outages.link_down.total_s if outages.has_link else None,
            restarts=len(outages.restarts),
            finds=len(self._find_numbers - subject_numbers),
            last_position=self._position_tracker.get_last_position(outages.duration_s),
            reference_finds=len(subject_numbers),
            injected_ground_cells=list(self._reference_evidence.iter_ground_cells(self._scoring_header)),
        )

    def _build_log_notes(self) -> list[str]:
        """Describe conditions of the log that are not integrity findings."""
        verifier, notes = self._log_verifier, []
        header, directory = verifier.header, verifier.directory
        if is_write_locked(directory):
            notes.append("An agent is still writing this flight.")
        if (name := directory.resolve().name) != header.flight_id:
            notes.append(f"The directory is named {name!r}, but it contains flight {header.flight_id!r}.")
        if unsigned_images := sorted(verifier.unsigned_images):
            notes.append(
                f"No signed record describes {format_names(unsigned_images, 3)}: do not use as evidence."
            )
        downtime_intervals_s = self.outages.agent_stopped.intervals_s
        for restart, (stopped_s, _) in zip(self.outages.restarts, downtime_intervals_s, strict=True):
            downtime = "an unknown time" if restart.gap_s is None else f"{restart.gap_s:.1f} s"
            notes.append(
                f"The agent stopped {stopped_s:.1f} s into the flight, and resumed after {downtime}."
            )
        if look_count := header.settings.get("looks"):
            notes.append(describe_skipped_frames(look_count, self._skipped_frame_count))
        if header.version != __version__ and not verifier.has_all_records:
            notes.append(
                f"Skytally {header.version} wrote the log. It may read records that {__version__} cannot."
            )
        if verifier.unknown_record_count:
            notes.append(
                f"Records of unknown types, verified and skipped: {verifier.unknown_record_count:,}."
            )
        if verifier.dropped_image_count:
            notes.append(f"Images that the drone could not store: {verifier.dropped_image_count:,}.")
        return notes

    def _build_scoring_notes(self, station_label_count: int, summary: Summary) -> list[str]:
        """Describe how the audit's thresholds and labels differ from those in the log."""
        notes = []
        if self._what_if_evaluator:
            notes.append("The metrics use other thresholds than the flight did; the finds are as logged.")
        threshold_pairs = zip(
            self._scoring_header.thresholds, self._log_verifier.header.thresholds, strict=True
        )
        if summary.reference.injected_frames and any(audited < flown for audited, flown in threshold_pairs):
            notes.append("Injected recall is understated: injections log no score under the flown threshold.")
        if station_label_count:
            notes.append(
                f"Labels from the station that are not in the log, and count here: {station_label_count:,}."
            )
        if overlay := self._overlay:
            if overlay.covers_all_frames:
                notes.append(f"{overlay.file_name} labels every frame, so the metrics are exact counts.")
            else:
                notes.append(
                    f"Frames that {overlay.file_name} labels: {overlay.labelled_frame_count:,}. "
                    "Only the spot-check frames among them enter the estimates."
                )
            notes += overlay.notes
        return notes


def _withhold_verdict(summary: Summary, reason: str) -> Summary:
    """Replace the verdict of `summary` with `unknown`, unless `reason` is empty."""
    if not reason:
        return summary
    return replace(summary, verdict="unknown", reason=reason, checks_needed=None, failures=[])
