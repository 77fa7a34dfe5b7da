"""Rejects the settings that have no effect with the opened source, so that none is silently ignored."""

from skytally.camera.drivers import TLS_URL_PREFIXES
from skytally.camera.recordings import RecordedSource
from skytally.camera.source import FrameSource
from skytally.common.errors import InputError
from skytally.datasets.settings import check_label_format, check_unlisted_images
from skytally.onboard.settings import RunSettings

FILE_SETTINGS = ("telemetry", "media", "camera_suffix")
TELEMETRY_SETTINGS = (
    "telemetry_offset_s",
    "coordinate_order",
    "altitude_reference",
    "heading_deg",
    "forward_flight",
    "flight_height_m",
)


def validate_source_settings(settings: RunSettings, source: FrameSource) -> None:
    """Raise InputError for a setting that has no effect with `source`."""
    check_label_format(settings.label_format, has_labels=bool(settings.labels))
    check_unlisted_images(settings.unlisted_images, has_labels=bool(settings.labels))
    if not source.simulated and (settings.paced or settings.crew or settings.sim_frames):
        raise InputError(f"--paced, --crew and --sim-frames require --source sim, got {source.name}")
    for name in ("sim_scenario", "sim_height_m", "sim_origin", "sim_takeoff"):
        if getattr(settings, name) and not source.simulated:
            raise InputError(f"--{name.replace('_', '-')} requires --source sim, got {source.name}")
    if source.simulated and settings.labels:
        raise InputError(f"--labels {settings.labels}: the simulator has its own ground truth; omit --labels")
    if source.live and settings.labels:
        raise InputError(f"--labels {settings.labels} requires a recording, but {source.name} is live")
    if source.live and settings.looks:
        raise InputError(f"--looks {settings.looks} requires a recording, but {source.name} is live")
    if source.live and settings.spot_checks:
        raise InputError(
            f"--spot-checks {settings.spot_checks} requires a recording, but {source.name} is live; "
            "use --checks-per-minute"
        )
    if settings.camera_cert and not source.name.startswith(TLS_URL_PREFIXES):
        raise InputError(f"--camera-cert requires an rtsps:// or https:// source, got {source.name}")
    _validate_reference_settings(settings, source)
    _validate_recording_settings(settings, source)
    if settings.autopilot and not source.live:
        raise InputError(
            f"--autopilot requires a live source, but {source.name} is a recording: "
            "the aircraft's current position does not apply to its frames; give its log as --telemetry"
        )


def _validate_recording_settings(settings: RunSettings, source: FrameSource) -> None:
    is_recording = isinstance(source, RecordedSource)
    has_poses = isinstance(source, RecordedSource) and source.has_poses
    for name in (*FILE_SETTINGS, *TELEMETRY_SETTINGS):
        if getattr(settings, name) is not None and not (is_recording if name in FILE_SETTINGS else has_poses):
            required = "a recording" if name in FILE_SETTINGS else "a recording with telemetry"
            raise InputError(f"--{name.replace('_', '-')} requires {required}, got {source.name}")


def _validate_reference_settings(settings: RunSettings, source: FrameSource) -> None:
    if settings.reference_frames and source.live:
        raise InputError(
            f"--reference-frames requires a recording, but {source.name} is live; "
            "use --reference-position, or start the pass on the station's page"
        )
    if source.length and (
        frames := next((r for r in settings.reference_frames if r[0] > source.length), None)
    ):
        raise InputError(
            f"--reference-frames starts at {frames[0]}, but {source.name} has {source.length} frames"
        )
    has_poses = isinstance(source, RecordedSource) and source.has_poses
    if settings.reference_position and not (settings.hfov_deg or source.lens or has_poses):
        raise InputError("--reference-position requires --hfov-deg, to find the frames that contain it")
    if settings.reference_position and source.live and not (settings.autopilot or source.simulated):
        raise InputError("--reference-position requires --autopilot, to find the frames that contain it")
