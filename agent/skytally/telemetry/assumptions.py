"""The user's values for what a recording's metadata omits or leaves ambiguous."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from skytally.telemetry.settings import CameraSettings

CoordinateOrder = Literal["lat-lon", "lon-lat"]
AltitudeReference = Literal["takeoff", "sea-level"]


@dataclass(frozen=True, kw_only=True)
class PoseAssumptions:
    """Each field has the name of its option, which documents it."""

    coordinate_order: CoordinateOrder | None = None
    altitude_reference: AltitudeReference | None = None
    hfov_deg: float | None = None
    """The field of view at the widest zoom in the recording."""
    mount_pitch_deg: float | None = None
    heading_deg: float | None = None
    forward_flight: bool | None = None
    flight_height_m: float | None = None
    takeoff_elevation_m: float | None = None
    terrain: Path | None = None
    camera_settings: CameraSettings | None = None
    """The gimbal and zoom options, for a MAVLink log."""
