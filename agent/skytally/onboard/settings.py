"""The user's settings for `skytally run` and `skytally preflight`."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from skytally.camera.settings import Media, RecordingSettings
from skytally.common.errors import InputError
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.detector.settings import DetectorSettings
from skytally.link.settings import LinkSettings
from skytally.telemetry.assumptions import AltitudeReference, CoordinateOrder, PoseAssumptions
from skytally.telemetry.settings import (
    KNOWN_LATENCY_ERROR_S,
    UNKNOWN_LATENCY_ERROR_S,
    CameraSettings,
    GimbalFrameSetting,
)

SIMULATOR_SOURCE = "sim"
SIMULATOR_SCENARIOS = ("dense", "search")
LAST_REFERENCE = "last"
DEFAULT_INJECTION_FRACTION = 0.045


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Each field name must equal the parameter name of its Click option, which also documents it."""

    source: str
    detector: DetectorSettings
    calibration: Path | None = None
    threshold: float | None = None
    match_iou: float | None = None
    match_centre_px: float | None = None

    looks: int | None = None
    labels: Path | None = None
    label_format: LabelFormat | None = None
    unlisted_images: UnlistedImages | None = None
    spot_checks: int | None = None
    checks_per_minute: float = 2.0
    window_s: float = 300.0
    seed: int = 0
    paced: bool = False
    crew: bool = False
    """Whether the crew labels a simulated flight's spot checks, instead of the simulator."""
    sim_frames: int | None = None
    sim_scenario: str | None = None
    sim_height_m: float | None = None
    sim_origin: tuple[float, float] | None = None
    sim_takeoff: tuple[float, float] | None = None

    reference_position: tuple[float, float] | None = None
    reference_frames: tuple[range, ...] = ()
    reuse_reference: str | None = None
    injection_fraction: float = DEFAULT_INJECTION_FRACTION

    drone: str | None = None
    flight_id: str | None = None
    log_dir: Path = Path("flights")
    key: Path | None = None
    link: LinkSettings | None = None
    autopilot: str | None = None
    hfov_deg: float | None = None
    mount_pitch_deg: float | None = None
    camera_delay_ms: float | None = None
    camera_cert: Path | None = None
    gimbal_id: int | None = None
    gimbal_frame: GimbalFrameSetting | None = None
    camera_id: int | None = None
    max_zoom: float | None = None
    mavlink_key: str | None = field(default=None, repr=False)
    terrain: Path | None = None
    takeoff_elevation_m: float | None = None
    max_slope_deg: float | None = None
    telemetry: str | None = None
    telemetry_offset_s: float | None = None
    coordinate_order: CoordinateOrder | None = None
    altitude_reference: AltitudeReference | None = None
    heading_deg: float | None = None
    forward_flight: bool | None = None
    flight_height_m: float | None = None
    media: Media | None = None
    camera_suffix: str | None = None
    upload_to: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @property
    def ca_file(self) -> Path | None:
        """The link's CA file. Uploads also use it, because the station has one certificate."""
        return self.link.ca_file if self.link else None

    @property
    def camera_settings(self) -> CameraSettings:
        """The settings that interpret MAVLink messages. Raises InputError if they are contradictory."""
        if self.mount_pitch_deg is not None and (self.gimbal_id or self.gimbal_frame):
            raise InputError(
                "--mount-pitch-deg declares a fixed camera: omit it, or omit --gimbal-id and --gimbal-frame"
            )
        latency_error_s = UNKNOWN_LATENCY_ERROR_S if self.camera_delay_ms is None else KNOWN_LATENCY_ERROR_S
        return CameraSettings(
            latency_error_s=latency_error_s if self.autopilot else 0.0,
            gimbal_id=self.gimbal_id,
            gimbal_frame=self.gimbal_frame,
            camera_id=self.camera_id,
            hfov_deg=self.hfov_deg,
            max_zoom=self.max_zoom,
        )

    @property
    def recording(self) -> RecordingSettings:
        """The settings that select a recording's files and complete its telemetry."""
        assumptions = PoseAssumptions(
            **{item.name: getattr(self, item.name) for item in fields(PoseAssumptions)}
        )
        return RecordingSettings(
            telemetry=self.telemetry,
            telemetry_offset_s=self.telemetry_offset_s,
            media=self.media,
            camera_suffix=self.camera_suffix,
            prefers_stills=self.labels is not None,
            assumptions=assumptions,
        )
