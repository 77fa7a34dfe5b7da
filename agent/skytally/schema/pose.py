"""The aircraft's position and attitude, the camera model, and geolocated positions.

Yaw is clockwise from true north, pitch is positive nose up, roll is positive right side down, applied
in that order. A camera at pitch -90 points straight down, with the top of its image towards its yaw.
"""

from typing import Literal

from msgspec import Struct

HeightSource = Literal["terrain_file", "terrain_report", "rangefinder", "laser", "takeoff"]
"""The origin of a height above ground. The last two assume flat ground at a laser's target or at take-off."""


class Attitude(Struct, frozen=True, array_like=True, gc=False):
    """Euler angles, serialized as an array in this field order."""

    yaw_deg: float
    pitch_deg: float = 0.0
    roll_deg: float = 0.0


class PoseErrors(Struct, frozen=True, array_like=True, gc=False):
    """Standard deviations that add, in quadrature, to those of the aircraft's own instruments."""

    position_m: float = 0.0
    height_m: float = 0.0
    yaw_deg: float = 0.0
    tilt_deg: float = 0.0


class Pose(Struct, frozen=True, omit_defaults=True, gc=False):
    """The aircraft's position and attitude at one instant. An unknown value is None, never 0."""

    lat_deg: float | None = None
    lon_deg: float | None = None
    height_m: float | None = None
    """The height above the take-off point."""
    aircraft: Attitude | None = None
    gimbal: Attitude | None = None
    """The camera's attitude in the earth frame, if a gimbal reports it."""
    gimbal_silent: bool = False
    """The camera's attitude is unknown: the gimbal timed out, or there is none and no mount pitch is set."""
    no_position: str = ""
    """The reason why `lat_deg` and `lon_deg` are None."""
    altitude_m: float | None = None
    """The altitude above mean sea level."""
    height_above_ground_m: float | None = None
    """The height above the ground directly below the aircraft."""
    height_source: HeightSource | None = None
    home: tuple[float, float] | None = None
    """The latitude and longitude of the take-off point."""
    hfov_deg: float | None = None
    """The field of view that the camera reports at its current zoom. It overrides `CameraModel.hfov_deg`."""
    errors: PoseErrors | None = None
    ground_error_m: float | None = None
    """Without a terrain file: how far the ground below may be from where `height_above_ground_m` puts it."""
    max_slope_deg: float | None = None
    """The steepest slope that error radii allow for without an elevation model. None: the default."""
    laser_range_m: float | None = None
    """The measured distance to the ground at the image's centre."""


class CameraModel(Struct, frozen=True):
    """A pinhole camera with square pixels."""

    hfov_deg: float
    mount_pitch_deg: float = -90.0
    """The pitch relative to the airframe, facing forward. Used when no gimbal reports."""


class GeoPosition(Struct, frozen=True, omit_defaults=True):
    """The geolocated position of an object."""

    lat_deg: float
    lon_deg: float
    radius_m: float | None
    """The 90% error radius. None when this is the aircraft's own position."""
    aircraft_because: str = ""
    """The reason why geolocation fell back to the aircraft's own position."""
