"""Run setup: resolves the settings, and opens the source, the detector and the ground truth.

Everything is validated before the first frame, so that invalid input never creates a flight log.
"""

import dataclasses
import logging
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from skytally import __version__
from skytally.camera.factory import open_source
from skytally.camera.recordings import RecordedSource
from skytally.camera.source import FrameSource
from skytally.common.errors import InputError
from skytally.common.heap import trim_heap
from skytally.common.names import validate_id
from skytally.detector.calibration_file import ResolvedPipeline, check_pipeline, resolve_pipeline
from skytally.detector.detector import Detector
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.estimation.sampler import SpotCheckSampler
from skytally.geo.elevation import ElevationModel
from skytally.metrics.matcher import resolve_matching
from skytally.onboard import system
from skytally.onboard.ground_truth import FileGroundTruth, GroundTruthProvider, SimulatedGroundTruth
from skytally.onboard.recording_progress import compute_input_digest
from skytally.onboard.reference_reuse import ReusedPass, load_reference_pass
from skytally.onboard.settings import LAST_REFERENCE, SIMULATOR_SOURCE, RunSettings
from skytally.onboard.source_checks import FILE_SETTINGS, TELEMETRY_SETTINGS, validate_source_settings
from skytally.schema.calibration import Matching
from skytally.schema.pose import CameraModel
from skytally.schema.records import ESTIMATOR_VERSION, LOG_FORMAT, FlightHeader
from skytally.telemetry.client import AutopilotClient
from skytally.telemetry.vehicle_state import VehicleState
from skytally.terrain.loader import open_terrain

logger = logging.getLogger(__name__)

DEFAULT_SPOT_CHECK_COUNT = 30
MIN_RESUMED_RUN_S = 300.0


@dataclass(frozen=True)
class RunContext:
    """The components that all flights of one run share."""

    settings: RunSettings
    source: FrameSource
    detector: Detector
    ground_truth: GroundTruthProvider | None
    header: FlightHeader
    """The first record of each flight, with an empty flight ID."""
    reused_pass: ReusedPass | None = None
    """The pass of the flight directory that `--reuse-reference` names."""
    terrain: ElevationModel | None = None

    @property
    def notes(self) -> list[str]:
        """Start-up warnings for the user."""
        notes = [*self.detector.notes, *(self.ground_truth.notes if self.ground_truth else ())]
        if isinstance(self.source, RecordedSource):
            notes += self.source.notes
        if self.settings.autopilot and self.settings.hfov_deg and self.settings.mount_pitch_deg is None:
            notes.append("Without --mount-pitch-deg or a gimbal, finds get only the aircraft's position.")
        return notes

    def should_suspend_log(self, leg: int, processing_s: float) -> bool:
        """Return whether a stop after `processing_s` of `leg` leaves the log unsealed, to be resumed."""
        if not isinstance(self.source, RecordedSource):
            return False
        return self.source.is_card or bool(self.settings.looks or leg) or processing_s >= MIN_RESUMED_RUN_S

    def create_sampler(self, leg: int) -> SpotCheckSampler | None:
        """Return the spot-check sampler for `leg`, or None if a label file labels every frame."""
        settings = self.settings
        if settings.labels and settings.spot_checks is None:
            return None
        frame_count = None if self.source.live else self.source.length
        if frame_count:
            reference_count = sum(
                len(r[: max(0, frame_count + 1 - r.start)]) for r in settings.reference_frames
            )
            frame_count = max(1, frame_count - reference_count)
        return SpotCheckSampler(
            self.header,
            settings.seed + leg * self.source.live,  # a recording's sampler replays its earlier legs
            check_count=(settings.spot_checks or DEFAULT_SPOT_CHECK_COUNT) if frame_count else None,
            frame_count=frame_count,
            is_sparse=settings.looks is not None,
            checks_per_minute=None if frame_count else settings.checks_per_minute,
        )


@dataclass(frozen=True)
class ResolvedDetectorConfig(ResolvedPipeline):
    """A pipeline with exactly one of a calibration and a threshold, and the flight's matching rule."""

    matching: Matching


def open_run_context(settings: RunSettings, exit_stack: ExitStack) -> RunContext:
    """Open the components that `settings` selects; `exit_stack` closes them. Raise InputError if invalid."""
    validate_ids_and_destination(settings)
    config = resolve_detector_config(settings)
    terrain = open_terrain(settings.terrain) if settings.terrain else None
    source = open_frame_source(settings)
    exit_stack.callback(source.close)
    if source.simulated:
        from skytally.onboard.simulation import apply_simulator_defaults

        settings = apply_simulator_defaults(settings, source)
    validate_source_settings(settings, source)
    detector = Detector(config.detector)
    thresholds = get_class_thresholds(config, detector)
    ground_truth = load_ground_truth(settings, source, detector, config)
    trim_heap()
    undetectable_classes = ground_truth.undetectable_classes if ground_truth else []
    header = FlightHeader(
        format=LOG_FORMAT,
        flight_id="",
        drone=get_drone_name(settings),
        version=__version__,
        estimator_version=ESTIMATOR_VERSION,
        source=source.name,
        simulated=source.simulated,
        replayed=not source.live,
        model=detector.name,
        provider=detector.provider,
        pipeline=detector.pipeline,
        classes=[*detector.classes, *undetectable_classes],
        thresholds=thresholds + thresholds[:1] * len(undetectable_classes),
        calibration=config.calibration,
        matching=config.matching,
        window_s=settings.window_s,
        lens=build_camera_model(settings) or source.lens,
        class_map=detector.class_map,
        unscored=ground_truth.unscored_classes if ground_truth else [],
        marks_none_empty=ground_truth.omits_empty_frames if ground_truth else False,
        category_ids=ground_truth.category_ids if ground_truth else {},
        settings=_get_loggable_settings(settings) | _get_resume_identity(settings, source),
    )
    logger.debug("Run configured: classes=%s, thresholds=%s", header.classes, header.thresholds)
    reused_pass = None
    if settings.reuse_reference not in (None, LAST_REFERENCE):
        reused_pass = load_reference_pass(Path(str(settings.reuse_reference)), header)
    return RunContext(settings, source, detector, ground_truth, header, reused_pass, terrain)


def get_drone_name(settings: RunSettings) -> str:
    """Return `--drone`, or the host name by default."""
    return socket.gethostname() if settings.drone is None else settings.drone


def validate_ids_and_destination(settings: RunSettings) -> None:
    """Raise InputError for an invalid `--drone`, `--flight-id` or `--upload-to`.

    These settings are first used at take-off or after landing, too late to correct them.
    """
    validate_id(get_drone_name(settings), "the drone's name")
    if settings.flight_id is not None:
        validate_id(settings.flight_id, "the flight ID")
    if settings.upload_to is not None:
        from skytally.upload.runner import open_destination

        open_destination(settings.upload_to, settings.token, settings.ca_file)


def open_frame_source(settings: RunSettings) -> FrameSource:
    """Open the camera, recording or simulator that `--source` names."""
    if settings.source != SIMULATOR_SOURCE:
        return open_source(settings.source, settings.camera_cert, settings.recording)
    from skytally.onboard.simulation import open_simulator

    return open_simulator(settings)


def create_autopilot(settings: RunSettings) -> AutopilotClient | None:
    """Return an unstarted client for `--autopilot`, or None if the option is unset."""
    if not settings.autopilot:
        return None
    vehicle = VehicleState(settings.mount_pitch_deg is not None, settings.camera_settings)
    return AutopilotClient(settings.autopilot, vehicle, settings.mavlink_key)


def build_camera_model(settings: RunSettings) -> CameraModel | None:
    """Return the camera model from `--hfov-deg` and `--mount-pitch-deg`, or None without `--hfov-deg`."""
    if settings.hfov_deg is None:
        return None
    camera_model, pitch_deg = CameraModel(settings.hfov_deg), settings.mount_pitch_deg
    return camera_model if pitch_deg is None else replace(camera_model, mount_pitch_deg=pitch_deg)


def resolve_detector_config(settings: RunSettings) -> ResolvedDetectorConfig:
    """Merge `settings` with its calibration. Raise InputError unless exactly one source sets thresholds."""
    pipeline = resolve_pipeline(resolve_model_settings(settings), settings.calibration, settings.threshold)
    calibration = pipeline.calibration
    if calibration is None and pipeline.threshold is None:
        raise InputError(
            "no threshold: give --calibration (from `skytally calibrate`), or --threshold to run uncalibrated"
        )
    matching = resolve_matching(
        settings.match_iou, settings.match_centre_px, calibration.matching if calibration else None
    )
    return ResolvedDetectorConfig(pipeline.detector, calibration, pipeline.threshold, matching)


def get_class_thresholds(config: ResolvedDetectorConfig, detector: Detector) -> list[float]:
    """Return one threshold per class of `detector`. Raise InputError if `config` is incompatible with it."""
    if config.calibration is None:
        assert config.threshold is not None
        if config.threshold < detector.pipeline.floor:
            raise InputError(
                f"--threshold must be at least {detector.pipeline.floor:g}, the minimum score that "
                f"{detector.name} outputs, got {config.threshold:g}"
            )
        return [config.threshold] * len(detector.classes)

    check_pipeline(config.calibration, detector)
    calibrated_classes = config.calibration.classes
    if missing_classes := [name for name in detector.classes if name not in calibrated_classes]:
        raise InputError(
            f"the calibration has no threshold for {', '.join(missing_classes)}; "
            f"only for {', '.join(calibrated_classes)}"
        )
    return [calibrated_classes[name].threshold for name in detector.classes]


def resolve_model_settings(settings: RunSettings) -> DetectorSettings:
    """Return detector settings that name a model. Only the simulator defaults to the starter model."""
    if settings.detector.model:
        return settings.detector
    if settings.source == SIMULATOR_SOURCE:
        return dataclasses.replace(settings.detector, model=STARTER)
    raise InputError("give --model: an ONNX file, or `starter` for the bundled thermal-image model")


def load_ground_truth(
    settings: RunSettings, source: FrameSource, detector: Detector, config: ResolvedDetectorConfig
) -> GroundTruthProvider | None:
    """Return the ground truth from `--labels` or the simulator, or None if the crew labels the frames."""
    if settings.labels:
        has_selected_classes = bool(config.detector.classes)
        return FileGroundTruth(
            settings.labels,
            source,
            detector,
            has_selected_classes,
            settings.unlisted_images,
            settings.label_format,
        )
    return SimulatedGroundTruth() if source.simulated and not settings.crew else None


def _get_resume_identity(settings: RunSettings, source: FrameSource) -> dict[str, str]:
    """Return the header settings that decide whether a later run may resume the flight."""
    if source.live:
        return {"boot": system.read_boot_id()}
    return {} if source.simulated else {"input_digest": compute_input_digest(settings)}


def _get_loggable_settings(settings: RunSettings) -> dict[str, str]:
    """Return the header's `settings`. This is an allowlist, so that a new secret setting is never logged.

    The keys are part of the log format.
    """
    values = {
        "calibration": settings.calibration,
        "looks": settings.looks,
        "labels": settings.labels,
        "unlisted_images": settings.unlisted_images,
        "spot_checks": settings.spot_checks,
        "checks_per_minute": settings.checks_per_minute,
        "seed": settings.seed,
        "reference_position": settings.reference_position,
        "reference_frames": ",".join(f"{r[0]}-{r[-1]}" for r in settings.reference_frames) or None,
        "injection_fraction": settings.injection_fraction,
        "flight_id": settings.flight_id,
        "autopilot": settings.autopilot,
        "link": "mqtt" if settings.link else "none",
        "mount_pitch_deg": settings.mount_pitch_deg,
        "camera_delay_ms": settings.camera_delay_ms,
        "gimbal_id": settings.gimbal_id,
        "gimbal_frame": settings.gimbal_frame,
        "camera_id": settings.camera_id,
        "max_zoom": settings.max_zoom,
        "terrain": settings.terrain,
        "takeoff_elevation_m": settings.takeoff_elevation_m,
        "max_slope_deg": settings.max_slope_deg,
        **{name: getattr(settings, name) for name in (*FILE_SETTINGS, *TELEMETRY_SETTINGS)},
    }
    return {key: str(value) for key, value in values.items() if value is not None}
