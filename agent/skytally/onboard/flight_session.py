"""One flight in progress: converts frames and the crew's annotations into records. Not thread-safe."""

import logging

from skytally.camera.images import decode_jpeg, encode_jpeg
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.common.pixels import Pixels
from skytally.datasets.orientation import OrientationCheck
from skytally.flightlog.reader import read_records
from skytally.metrics.boxes import Detections
from skytally.onboard.flight_log import RecordDispatcher
from skytally.onboard.frame_recorder import FrameRecorder
from skytally.onboard.frame_selection import read_logged_frames
from skytally.onboard.ground_truth import FrameGroundTruth
from skytally.onboard.injection_runner import InjectionRunner
from skytally.onboard.recording_progress import RecordingProgress
from skytally.onboard.reference_schedule import ReferenceSchedule
from skytally.onboard.reporters import FindReporter, FlightStatusReporter
from skytally.onboard.run_context import RunContext
from skytally.onboard.tile_selector import TileSelector
from skytally.schema.records import Event, Find, Frame, Label, ReferenceCommand, Review, SpotCheckRequest
from skytally.schema.summary import Health, Summary
from skytally.telemetry.client import AutopilotClient
from skytally.tracking.flight_contents import FindHistory
from skytally.tracking.image_tracker import SPARSE_TRACK_TIMEOUT_S, TRACK_TIMEOUT_S

logger = logging.getLogger(__name__)

SPOT_CHECK_JPEG_QUALITY = 85  # at a lower quality, block artefacts hide a 10-pixel person


class FlightSession:
    """Coordinates the frame recorder and the reporters of one flight, and so sets the order of records."""

    def __init__(
        self, context: RunContext, dispatcher: RecordDispatcher, autopilot: AutopilotClient | None
    ) -> None:
        self.dispatcher = dispatcher
        self.sampler = context.create_sampler(dispatcher.log.leg)
        self._ground_truth = context.ground_truth
        self._reference_schedule = schedule = ReferenceSchedule(
            context.settings, dispatcher.log.flight, dispatcher.log.leg, dispatcher.dispatch_record
        )
        self._frame_recorder = FrameRecorder(context, dispatcher, self.sampler, schedule, autopilot)
        self.tile_selector = TileSelector(context, self._frame_recorder.build_view, schedule.may_include_view)
        labels_path = context.settings.labels
        self.orientation_check = OrientationCheck(labels_path) if labels_path else None
        self._find_reporter = FindReporter(dispatcher, autopilot, context.terrain)
        self._status_reporter = FlightStatusReporter(dispatcher, autopilot)
        self._was_last_frame_corrupt = False
        self.last_capture_s = 0.0
        self.corrupt_frame_reasons: list[str] = []
        """The reason for each unreadable image, and for the first of a video's consecutive lost frames."""
        self.progress = RecordingProgress(
            SPARSE_TRACK_TIMEOUT_S if context.settings.looks else TRACK_TIMEOUT_S
        )
        """How far the earlier legs of a recording got."""
        if dispatcher.log.leg:
            self._replay_previous_legs()
            self._restore_recent_frames(context)
        self._injection = InjectionRunner(context, dispatcher, schedule.pass_numbers, SPOT_CHECK_JPEG_QUALITY)

    def process_frame(self, capture: CapturedFrame, detections: Detections) -> None:
        """Record `capture` with its `detections`, its finds, and its spot check if it is sampled."""
        self._was_last_frame_corrupt = False
        frame = self._frame_recorder.build_frame(capture, detections)
        self.last_capture_s = frame.at_s
        truth = self._ground_truth.get_frame_truth(capture) if self._ground_truth else None
        if self.orientation_check and truth and truth.boxes:
            self.orientation_check.add_image(capture.name, frame.size, truth.boxes, detections)
        spot_check = self._frame_recorder.record_frame(frame, truth, has_image=True)
        self._find_reporter.report_detections(frame, capture, truth.boxes if truth else None)
        # Encoding a full frame is slow, so it must follow the finds.
        if spot_check and spot_check.picture:
            jpeg = encode_jpeg(capture.image, SPOT_CHECK_JPEG_QUALITY)
            self.dispatcher.dispatch_image(spot_check.picture, jpeg)
        if spot_check and truth:
            self._apply_ground_truth(spot_check, truth, capture.pixels)
        self._frame_recorder.cache_frame(frame)
        self._injection.process_frame(frame, capture.pixels)

    def process_corrupt_frame(self, corrupt: CorruptFrame) -> None:
        """Record an unreadable frame. Its labelled objects, if any, count as false negatives."""
        if corrupt.name or not self._was_last_frame_corrupt:
            logger.warning("Frame %d is unreadable: %s", corrupt.number, corrupt.reason)
            self.corrupt_frame_reasons.append(corrupt.reason)
        self._was_last_frame_corrupt = True
        self.dispatcher.dispatch_event("corrupt_frame", corrupt.reason)
        if self._ground_truth and (truth_and_size := self._ground_truth.get_corrupt_frame_truth(corrupt)):
            truth, size = truth_and_size
            frame = self._frame_recorder.build_empty_frame(corrupt, size)
            if spot_check := self._frame_recorder.record_frame(frame, truth, has_image=False):
                self._apply_ground_truth(spot_check, truth, None)

    def apply_label(self, label: Label) -> None:
        """Record the crew's `label` of a sampled or manually chosen frame; reject it if there is no frame."""
        spot_check = self.dispatcher.evaluator.get_pending_pick(label.frame)
        frame = spot_check or self._frame_recorder.get_frame(label.frame)
        if frame is None:
            self.dispatcher.reject_annotation(label, f"this flight has no frame {label.frame}")
            return
        # Without candidates, no count includes the label. Its undetected objects still become finds.
        is_partial = isinstance(frame, Frame) and frame.region is not None
        label.candidates = None if spot_check or is_partial else frame.candidates
        self.dispatcher.dispatch_record(label)
        if spot_check and spot_check.reference_pass is not None:
            self._find_reporter.report_reference_subjects(spot_check, label)
        if label.marks:
            image_name = spot_check.picture if spot_check else None
            image = decode_jpeg(self.dispatcher.log.read_image(image_name)) if image_name else None
            self._find_reporter.report_false_negatives(
                spot_check or SpotCheckRequest.from_frame(frame, None), label, image
            )

    def apply_review(self, review: Review) -> None:
        """Record the crew's `review` of a find; reject it if there is no such find."""
        if not self._find_reporter.is_valid_find_id(review.find):
            self.dispatcher.reject_annotation(review, f"this flight has no find {review.find}")
            return
        self.dispatcher.dispatch_record(review)
        self._find_reporter.apply_review(review)

    def apply_reference_command(self, command: ReferenceCommand) -> None:
        """Start or end a pass on the crew's `command`. Reject a position that cannot be projected."""
        if command.position and self.dispatcher.log.flight.lens is None:
            self.dispatcher.reject_annotation(command, "a position needs the agent's --hfov-deg; omit it")
            return
        self.dispatcher.dispatch_record(command)
        self._reference_schedule.apply_command(command)

    def list_recording_finds(self) -> list[FindHistory]:
        """Return the finds of a recording, without reference subjects. Empty for a live source."""
        histories = self._find_reporter.recording_finds.finds.values()
        return [history for history in histories if not history.latest.reference]

    def close(self) -> None:
        """Record the last track point and injection, and end any reference pass. Call before sealing."""
        self._frame_recorder.track.flush_frame()
        self._reference_schedule.end_pass()
        self._injection.close()

    def pop_position_faults(self) -> list[str]:
        """Return what has degraded positions or coverage since the last call, one sentence each."""
        return self._frame_recorder.pop_faults()

    def record_status(self, health: Health) -> Summary:
        """Record `health` and the current summary, and return it. Call once a second."""
        self._frame_recorder.record_idle_position()
        return self._status_reporter.report_status(health)

    def _replay_previous_legs(self) -> None:
        """Restore the evaluator's and the find tracker's state from a resumed log."""
        for record in read_records(self.dispatcher.log.directory):
            self.dispatcher.evaluator.add_record(record)
            if isinstance(record, Find):
                self._find_reporter.restore_find(record)
            elif isinstance(record, Review):
                self._find_reporter.apply_review(record)
            elif self.dispatcher.log.flight.replayed:
                self.progress.add_record(record)
                if isinstance(record, Frame):
                    self._frame_recorder.restore_frame(record)
                    self.last_capture_s, self._was_last_frame_corrupt = record.at_s, False
                elif isinstance(record, Event) and record.kind == "corrupt_frame":
                    if not self._was_last_frame_corrupt:
                        self.corrupt_frame_reasons.append(record.text)
                    self._was_last_frame_corrupt = True

    def _restore_recent_frames(self, context: RunContext) -> None:
        """Decode a resumed recording's last frames again, to continue their image tracks and the track."""
        frame_by_number = {frame.frame: frame for frame in self.progress.recent_frames}
        for capture in read_logged_frames(context, list(frame_by_number)):
            frame = frame_by_number[capture.number]
            self._find_reporter.restore_tracks(frame, capture)
            if frame.frame > self.progress.track_frame_number:
                self._frame_recorder.cache_frame(frame)

    def _apply_ground_truth(
        self, spot_check: SpotCheckRequest, truth: FrameGroundTruth, image: Pixels | None
    ) -> None:
        """Label `spot_check` with `truth`, as the crew otherwise would."""
        assert self._ground_truth is not None
        label = Label(frame=spot_check.frame, marks=truth.boxes, by=self._ground_truth.name, final=True)
        self.dispatcher.dispatch_record(label)
        if self.sampler and label.marks:
            self._find_reporter.report_false_negatives(spot_check, label, image)
