"""Creates a flight's frame, spot-check and track records."""

import copy
import time
from collections import OrderedDict

from msgspec.structs import replace

from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.datasets.dataset import ImageSize
from skytally.estimation import drift_monitor
from skytally.estimation.reference_passes import MIN_SUBJECT_FRAMES
from skytally.estimation.sampler import SpotCheckSampler
from skytally.flightlog.reader import find_frame
from skytally.geo.geolocation import CameraView, build_camera_view
from skytally.geo.heights import HeightResolver
from skytally.metrics.boxes import Detections
from skytally.onboard.flight_log import RecordDispatcher
from skytally.onboard.ground_truth import FrameGroundTruth
from skytally.onboard.reference_schedule import ReferenceSchedule
from skytally.onboard.run_context import RunContext
from skytally.onboard.track_recorder import TrackRecorder
from skytally.schema.pose import Pose
from skytally.schema.records import LEG_SPAN, Frame, SpotCheckRequest
from skytally.telemetry.client import AutopilotClient

FRAME_CACHE_SIZE = 300
"""The number of recent frame records in memory. An older frame is read from the log."""
IDLE_TIMEOUT_S = 1.0
"""After this time without a processed frame, the track follows the autopilot and has no footprint."""


class FrameRecorder:
    """Assigns each frame its number, time and pose, records it, and samples it for a spot check."""

    def __init__(
        self,
        context: RunContext,
        dispatcher: RecordDispatcher,
        sampler: SpotCheckSampler | None,
        reference_schedule: ReferenceSchedule,
        autopilot: AutopilotClient | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._log = dispatcher.log
        self._sampler = sampler
        self._reference_schedule = reference_schedule
        self._autopilot = autopilot
        self._is_live = context.source.live
        self._camera_delay_s = (context.settings.camera_delay_ms or 0) / 1000
        self._frame_number_offset: int | None = None if self._is_live else 0
        """Maps a live source's frame numbers to this leg's range. Set by the leg's first frame."""
        self._frame_cache: OrderedDict[int, Frame] = OrderedDict()
        self._processed_s = time.monotonic()
        self._terrain, settings = context.terrain, context.settings
        self._heights = HeightResolver(
            self._terrain,
            settings.takeoff_elevation_m,
            settings.max_slope_deg,
            is_resumed=self._is_live and self._log.leg > 0,
        )
        self.track = TrackRecorder(
            self._log.flight.lens, self._terrain, dispatcher.dispatch_record, is_live=self._is_live
        )
        self._unreported_faults: dict[str, None] = {}
        self._has_restored_takeoff = False

    def build_frame(self, capture: CapturedFrame, detections: Detections) -> Frame:
        """Return the frame record of `capture` and its `detections`."""
        if self._frame_number_offset is None:
            self._frame_number_offset = (
                self._log.leg * LEG_SPAN + 1 - (capture.number - capture.skipped_count)
            )
        brightness, sharpness = drift_monitor.compute_image_statistics(capture.pixels)
        pose = self._complete_pose(self._get_capture_pose(capture))
        view = build_camera_view(pose, self._log.flight.lens, capture.size, self._terrain)
        ground_sample_m = view.compute_ground_sample_m(capture.size) if isinstance(view, CameraView) else None
        return Frame(
            frame=capture.number + self._frame_number_offset,
            at_s=round(capture.captured_s - (self._log.started_s if self._is_live else 0.0), 3),
            size=capture.size,
            candidates=detections.to_candidates(),
            brightness=brightness,
            sharpness=sharpness,
            pose=pose,
            ground_sample_m=ground_sample_m,
            name=capture.name,
            skipped=capture.skipped_count,
            origin=capture.origin,
            pause_s=capture.pause_s,
            region=capture.region,
        )

    def build_view(self, capture: CapturedFrame) -> CameraView | str:
        """Return the view of `capture`, or why it has none. It changes no state: any thread may call it."""
        pose = self._get_capture_pose(capture)
        pose = pose and copy.copy(self._heights).complete_pose(pose)
        return build_camera_view(pose, self._log.flight.lens, capture.size, self._terrain)

    def build_empty_frame(self, corrupt: CorruptFrame, size: ImageSize) -> Frame:
        """Return a frame record without detections for `corrupt`, with the time of the previous frame."""
        time_s = next(reversed(self._frame_cache.values())).at_s if self._frame_cache else 0.0
        return Frame(frame=corrupt.number, at_s=time_s, size=size, candidates=[], name=corrupt.name)

    def record_frame(
        self, frame: Frame, truth: FrameGroundTruth | None, has_image: bool
    ) -> SpotCheckRequest | None:
        """Record `frame`. If it is sampled, also record and return a request to label it.

        The reference schedule picks the frames of a pass. Without a sampler, every other frame is sampled.
        A partial frame is never sampled.
        """
        frame.chance, frame.image_id = 1.0, truth.image_id if truth else None
        is_sampled = self._reference_schedule.assign_frame(frame, self._is_reference_pass_required)
        if frame.region:
            frame.chance = 0.0
            if self._sampler:
                self._sampler.defer_budget(frame.at_s)
        elif frame.reference_pass is None:
            is_sampled = self._sampler is None or self._sampler.sample_frame(frame)
        else:
            frame.chance = float(is_sampled)
        self._dispatcher.dispatch_record(frame)
        if not is_sampled:
            return None
        # If a file labels every frame, the recording has the images. Injection reads its own from the log.
        is_stored = has_image and (self._sampler is not None or frame.reference_pass is not None)
        spot_check = SpotCheckRequest.from_frame(frame, f"check-{frame.frame}.jpg" if is_stored else None)
        self._dispatcher.dispatch_record(spot_check)
        return spot_check

    def restore_frame(self, frame: Frame) -> None:
        """Replay a `frame` of a recording's earlier leg, for the spot-check budget and the take-off point."""
        if self._sampler and frame.reference_pass is None:
            self._sampler.sample_frame(replace(frame))
        if (
            not self._has_restored_takeoff
            and frame.pose
            and None not in (frame.pose.lat_deg, frame.pose.height_m)
        ):
            self._heights.complete_pose(replace(frame.pose, home=None))
            self._has_restored_takeoff = True

    def cache_frame(self, frame: Frame) -> None:
        """Retain a processed `frame` for `get_frame`, and add it to the track."""
        self._frame_cache[frame.frame], self._processed_s = frame, time.monotonic()
        self.track.add_frame(frame)
        self._unreported_faults[self.track.fault] = None
        if len(self._frame_cache) > FRAME_CACHE_SIZE:
            self._frame_cache.popitem(last=False)

    def get_frame(self, frame_number: int) -> Frame | None:
        """Return the record of `frame_number` from the cache or the log, or None if there is none."""
        return self._frame_cache.get(frame_number) or find_frame(self._log.directory, frame_number)

    def record_idle_position(self) -> None:
        """Record the autopilot's position if no frame was processed for `IDLE_TIMEOUT_S`."""
        if self._is_live and (now_s := time.monotonic()) - self._processed_s >= IDLE_TIMEOUT_S:
            self.track.record_position(
                self._complete_pose(self._get_pose(now_s)), now_s - self._log.started_s
            )

    def pop_faults(self) -> list[str]:
        """Return the faults of positions and coverage that are current, or occurred since the last call.

        A recording's are never cleared, so that its final report has all of them.
        """
        faults = self._unreported_faults | dict.fromkeys([*self._heights.faults, self.track.fault])
        if self._is_live:
            self._unreported_faults = {}
        return [fault for fault in faults if fault]

    def _complete_pose(self, pose: Pose | None) -> Pose | None:
        if pose is not None:
            pose = self._heights.complete_pose(pose)
            self._unreported_faults.update(dict.fromkeys(self._heights.faults))
        return pose

    def _is_reference_pass_required(self) -> bool:
        """Return whether the flight has flown no pass of its own that applies to the current conditions."""
        evidence = self._dispatcher.evaluator.reference_passes.select_for_injection()
        if evidence is None or evidence.opening.reused_from:
            return True
        return (
            evidence.get_state(has_landed=False) == "withdrawn" or len(evidence.frames) < MIN_SUBJECT_FRAMES
        )

    def _get_capture_pose(self, capture: CapturedFrame) -> Pose | None:
        return capture.pose or self._get_pose(capture.captured_s - self._camera_delay_s)

    def _get_pose(self, monotonic_s: float) -> Pose | None:
        return self._autopilot.get_pose(monotonic_s) if self._autopilot else None
