"""What the user states about the search camera, where the autopilot's messages cannot show it."""

from dataclasses import dataclass
from typing import Literal

GimbalFrame = Literal["earth", "heading", "airframe"]
"""The zero of a gimbal's angles: north and the horizon, the heading and the horizon, or the airframe."""
GimbalFrameSetting = Literal["earth", "heading", "airframe", "earth-if-locked"]

NO_CAMERA_ID = 0
GIMBAL_COMPONENT_IDS = (154, 171, 172, 173, 174, 175)
"""The component IDs of MAVLink gimbals. An autopilot numbers its own mounts 1 to 6, in the same order."""
CAMERA_COMPONENT_IDS = range(100, 106)

UNKNOWN_LATENCY_ERROR_S = 0.3
"""The RMS latency of a camera that was not measured. Its 90% radius covers about 0.5 s."""
KNOWN_LATENCY_ERROR_S = 0.05
"""The jitter of a measured latency."""


@dataclass(frozen=True, kw_only=True)
class CameraSettings:
    """Each field but `latency_error_s`, the RMS error of an exposure time, is the option of that name."""

    latency_error_s: float = 0.0
    gimbal_id: int | None = None
    gimbal_frame: GimbalFrameSetting | None = None
    camera_id: int | None = None
    hfov_deg: float | None = None
    max_zoom: float | None = None
