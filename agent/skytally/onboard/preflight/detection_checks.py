"""Checks of the camera, the model, its calibration, the labels, the frame rate and the search pattern."""

import itertools
import math
import time
from contextlib import ExitStack

from skytally.camera.source import CapturedFrame, FrameSource
from skytally.common.errors import InputError, SkytallyError
from skytally.detector.detector import Detector
from skytally.detector.runtime import list_installed_providers
from skytally.geo.search_limits import compute_search_limits
from skytally.onboard.model_probe import ModelTimeoutError, load_detector, measure_frame_rate
from skytally.onboard.preflight.result import DEVICE_BUSY_REMEDY, PreflightResult, report_error
from skytally.onboard.run_context import (
    ResolvedDetectorConfig,
    build_camera_model,
    get_class_thresholds,
    load_ground_truth,
    open_frame_source,
    resolve_detector_config,
    resolve_model_settings,
)
from skytally.onboard.settings import RunSettings
from skytally.onboard.source_checks import validate_source_settings

_MODEL_TIMEOUT_REMEDY = "The model or its provider hangs: try another. If it is slow, raise --model-wait-s."

_OpenedSource = tuple[FrameSource, CapturedFrame]
"""A working source and its first frame."""
_ConfigOrError = ResolvedDetectorConfig | InputError


def check_camera(
    settings: RunSettings, timeout_s: float, exit_stack: ExitStack
) -> tuple[PreflightResult, _OpenedSource | None]:
    try:
        source = open_frame_source(settings)
        exit_stack.callback(source.close)
        validate_source_settings(settings, source)
    except InputError as error:
        return report_error("camera", error, "Correct the setting."), None
    deadline_s, reason = time.monotonic() + timeout_s, f"{source.name} has no frames"
    for item in source:
        if isinstance(item, CapturedFrame):
            height, width = item.image.shape[:2]
            finding = f"{width}×{height} from {source.name}"
            if _is_camera(source):
                return PreflightResult("camera", "go", finding), (source, item)
            finding, remedy = f"{finding}, which is not a camera", "For a flight, set --source to a camera."
            return PreflightResult("camera", "caution", finding, remedy), (source, item)
        reason = item.reason
        if time.monotonic() > deadline_s:
            break
    remedy = f"Check its cable, power and lens cap. {DEVICE_BUSY_REMEDY}"
    return PreflightResult("camera", "no-go", reason, remedy), None


def _is_camera(source: FrameSource) -> bool:
    return source.live and not source.simulated


def try_resolve_config(settings: RunSettings) -> _ConfigOrError:
    """Return the detector configuration, or the error that the calibration check will report."""
    try:
        return resolve_detector_config(settings)
    except InputError as error:
        return error


def check_model(
    settings: RunSettings, config: _ConfigOrError, timeout_s: float
) -> tuple[PreflightResult, Detector | None]:
    try:
        detector = load_detector(
            resolve_model_settings(settings) if isinstance(config, InputError) else config.detector, timeout_s
        )
    except ModelTimeoutError as error:
        return report_error("model", error, _MODEL_TIMEOUT_REMEDY), None
    except InputError as error:
        return report_error("model", error, "Correct the model or its settings."), None
    finding = f"{detector.name} on {detector.provider}"
    if (settings.detector.provider, detector.provider) == (
        "auto",
        "cpu",
    ) and "cuda" in list_installed_providers():
        finding = " ".join([f"{finding}, not on the GPU.", *detector.notes])
        remedy = "Fix the GPU libraries, or give --provider cpu."
        return PreflightResult("model", "no-go", finding, remedy), detector
    if detector.notes:
        return PreflightResult("model", "caution", " ".join([f"{finding}.", *detector.notes])), detector
    return PreflightResult("model", "go", finding), detector


def check_calibration(config: _ConfigOrError, detector: Detector | None) -> PreflightResult:
    remedy = "Run `skytally calibrate` on this model."
    if isinstance(config, InputError):
        return report_error("calibration", config, remedy)
    if detector is None:
        return PreflightResult("calibration", "no-go", "not checked", "Fix the model first.")
    try:
        thresholds = get_class_thresholds(config, detector)
    except InputError as error:
        return report_error("calibration", error, remedy)
    if config.calibration is None:
        finding = f"none: the threshold {thresholds[0]:g} was not validated, so the verdict has no baseline"
        return PreflightResult("calibration", "caution", finding, remedy)
    thresholds_text = ", ".join(
        f"{name} {threshold:g}" for name, threshold in zip(detector.classes, thresholds, strict=True)
    )
    return PreflightResult("calibration", "go", f"matches this pipeline: {thresholds_text}")


def check_labels(
    settings: RunSettings,
    opened_source: _OpenedSource | None,
    detector: Detector | None,
    config: _ConfigOrError,
) -> PreflightResult:
    if opened_source is None or detector is None or isinstance(config, InputError):
        remedy = "Fix the camera, model and calibration first."
        return PreflightResult("labels", "no-go", "not checked", remedy)
    source, first_frame = opened_source
    try:
        ground_truth = load_ground_truth(settings, source, detector, config)
        assert ground_truth is not None
        ground_truth.get_frame_truth(first_frame)
    except InputError as error:
        return report_error("labels", error, "Set --labels to the labels of this recording.")
    if ground_truth.notes:
        return PreflightResult("labels", "caution", " ".join(ground_truth.notes))
    return PreflightResult("labels", "go", f"{ground_truth.name} matches the recording and the model")


def check_speed(
    detector: Detector | None, opened_source: _OpenedSource | None, min_frames_per_s: float, timeout_s: float
) -> tuple[PreflightResult, float | None]:
    """Return the result, and the frames per second if they could be measured."""
    if detector is None or opened_source is None:
        return PreflightResult("speed", "no-go", "not measured", "Fix the camera and the model first."), None
    source, first_frame = opened_source
    # A recording may be too short to measure, so its first frame is repeated.
    frames = source if _is_camera(source) else itertools.repeat(first_frame)
    try:
        frames_per_s = measure_frame_rate(detector, frames, timeout_s)
    except ModelTimeoutError as error:
        return report_error("speed", error, _MODEL_TIMEOUT_REMEDY), None
    except SkytallyError as error:
        return report_error("speed", error, "The model does not work on this camera's frames."), None
    finding = f"{frames_per_s:.1f} frames/s"
    if frames_per_s < min_frames_per_s:
        remedy = "Run `skytally optimize`, use a smaller model, or check the camera's frame rate."
        finding += f", below the minimum {min_frames_per_s:g}"
        return PreflightResult("speed", "no-go", finding, remedy), frames_per_s
    if detector.input_shape_warning:
        finding += f", but {detector.input_shape_warning}"
        return PreflightResult("speed", "caution", finding), frames_per_s
    return PreflightResult("speed", "go", finding), frames_per_s


def check_search_pattern(
    settings: RunSettings, opened_source: _OpenedSource, frames_per_s: float, height_m: float
) -> PreflightResult:
    """State the ground speed and lane spacing that leave no gap at `height_m` above level ground."""
    source, first_frame = opened_source
    camera_model = build_camera_model(settings) or source.lens
    if camera_model is None:
        return PreflightResult("pattern", "caution", "the field of view is unknown", "Set --hfov-deg.")
    height_px, width_px = first_frame.image.shape[:2]
    limits = compute_search_limits(camera_model, (width_px, height_px), height_m, frames_per_s)
    view_text = f"at {height_m:g} m above level ground, camera pitch {camera_model.mount_pitch_deg:g}°"
    if limits is None:
        remedy = "Point the camera further down, and set --mount-pitch-deg to match."
        return PreflightResult("pattern", "caution", f"no ground is near enough {view_text}", remedy)
    speed_m_s, spacing_m = (math.floor(limit * 10) / 10 for limit in limits)
    finding = f"no gap up to {speed_m_s:g} m/s ground speed and {spacing_m:g} m lane spacing, {view_text}"
    return PreflightResult("pattern", "go", finding)
