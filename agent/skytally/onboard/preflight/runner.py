"""Runs the preflight checks in order."""

from collections.abc import Iterator
from contextlib import ExitStack

from skytally.onboard.model_probe import get_default_model_timeout_s
from skytally.onboard.preflight import autopilot_checks, board_checks, detection_checks
from skytally.onboard.preflight.result import PreflightResult
from skytally.onboard.preflight.terrain_check import check_terrain
from skytally.onboard.run_context import create_autopilot, validate_ids_and_destination
from skytally.onboard.settings import RunSettings


def run_preflight_checks(
    settings: RunSettings,
    min_frames_per_s: float,
    timeout_s: float,
    model_timeout_s: float | None,
    search_height_m: float,
) -> Iterator[PreflightResult]:
    """Yield each check's result as it finishes.

    `timeout_s` applies separately to the first frame, the GPS fix and the link, and `model_timeout_s` to
    loading the model and to each inference. Raises InputError for an invalid drone name, flight ID or upload
    destination.
    """
    validate_ids_and_destination(settings)
    model_timeout_s = model_timeout_s or get_default_model_timeout_s(settings.detector)
    with ExitStack() as exit_stack:
        autopilot = create_autopilot(settings)
        if autopilot:
            autopilot.start()
            exit_stack.callback(autopilot.close)
        camera_result, opened_source = detection_checks.check_camera(settings, timeout_s, exit_stack)
        yield camera_result
        config = detection_checks.try_resolve_config(settings)
        model_result, detector = detection_checks.check_model(settings, config, model_timeout_s)
        yield model_result
        yield detection_checks.check_calibration(config, detector)
        if settings.labels:
            yield detection_checks.check_labels(settings, opened_source, detector, config)
        speed_result, frames_per_s = detection_checks.check_speed(
            detector, opened_source, min_frames_per_s, model_timeout_s
        )
        yield speed_result
        if opened_source and frames_per_s:
            yield detection_checks.check_search_pattern(
                settings, opened_source, frames_per_s, search_height_m
            )
        yield from autopilot_checks.check_autopilot(settings, autopilot, timeout_s)
        if autopilot or settings.terrain:
            yield check_terrain(settings, autopilot)
        yield from board_checks.check_link(settings, timeout_s)
        yield board_checks.check_disk(settings)
        yield board_checks.check_signing_key(settings)
        yield board_checks.check_system_clock(settings, autopilot)
        yield board_checks.check_temperature()
