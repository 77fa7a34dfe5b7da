"""Read a still's position, camera angles, focal length and capture time from its EXIF and XMP metadata.

XMP properties are matched by local name, without an XML parser: the namespace differs between cameras, and a
Zenmuse XT S writes malformed XML. DJI's absolute altitude is never used: it can be over 100 m wrong.
"""

import logging
import math
import re
import warnings
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from skytally.telemetry.recorded_track import Sample, compute_equivalent_width_mm, is_valid_fix

logger = logging.getLogger(__name__)

_XMP_PROPERTY = re.compile(r"""[\s<][\w-]+:(\w+)(?:\s*=\s*["']|>)\s*([^"'<]*)""")
_ROLL_DEG_BY_ORIENTATION = {1: 0.0, 3: 180.0, 6: -90.0, 8: 90.0}
"""The roll of the displayed image relative to the sensor. The other orientations are mirrored."""
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_SENSOR_WIDTH_MM_BY_CAMERA = {("DJI", model, (640, 512)): 10.88 for model in ("FLIR", "XT2", "XT S")}
"""The Zenmuse XT series has 17 µm pixels, and writes neither a 35 mm equivalent nor a sensor size."""
_MODELS_WITHOUT_GIMBAL_YAW = re.compile(r"FC7\d03")
"""The Mavic Mini and the Mini 2, which write a gimbal yaw of 0."""

Tags = dict[int, Any]


@dataclass(frozen=True, slots=True)
class Geotag:
    """The metadata of one still."""

    sample: Sample = Sample()  # noqa: RUF009 (immutable)
    taken_at: datetime | None = None
    """The camera's local time."""


def read_geotag(path: Path) -> Geotag:
    """Return the metadata of the image at `path`. Values that are missing or unreadable are unknown."""
    try:
        if not path.is_file():  # opening a pipe would block
            return Geotag()
        # Pillow warns of large images and of corrupt tags, but no pixel is decoded here.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
                tags, gps = {**exif, **exif.get_ifd(IFD.Exif)}, dict(exif.get_ifd(IFD.GPSInfo))
                size, packet = image.size, image.info.get("xmp") or b""
    except Exception:  # Pillow's format plugins raise many types for a corrupt file
        logger.debug("Cannot read the metadata of %s", path, exc_info=True)
        return Geotag()
    xmp_text = packet.decode(errors="replace") if isinstance(packet, bytes) else str(packet)
    xmp = {name: value.strip() for name, value in _XMP_PROPERTY.findall(xmp_text)}
    return Geotag(_build_sample(tags, gps, xmp, size), _parse_capture_time(tags))


def _build_sample(tags: Tags, gps: Tags, xmp: dict[str, str], size: tuple[int, int]) -> Sample:
    lat_deg = _parse_coordinate(gps.get(GPS.GPSLatitude), gps.get(GPS.GPSLatitudeRef), "NS")
    lon_deg = _parse_coordinate(gps.get(GPS.GPSLongitude), gps.get(GPS.GPSLongitudeRef), "EW")
    if not is_valid_fix(lat_deg, lon_deg):
        lat_deg = _parse_number(xmp.get("GpsLatitude"))
        lon_deg = _parse_number(xmp.get("GpsLongitude", xmp.get("GpsLongtitude")))
    is_void = _parse_text(gps.get(GPS.GPSStatus)) == "V" or xmp.get("GpsStatus") == "Invalid"
    if is_void or not is_valid_fix(lat_deg, lon_deg):
        return Sample()
    altitude_m = _parse_number(gps.get(GPS.GPSAltitude))
    if gps.get(GPS.GPSAltitudeRef) in (1, b"\x01"):
        altitude_m = -altitude_m
    is_barometric = "AbsoluteAltitude" in xmp or _parse_text(tags.get(Base.Make)) in ("DJI", "Hasselblad")
    yaw_deg, pitch_deg, roll_deg = _parse_camera_angles(tags, gps, xmp)
    display_roll_deg = _ROLL_DEG_BY_ORIENTATION.get(tags.get(Base.Orientation) or 1)
    focal_length, focal_length_error = _compute_focal_length(tags, size)
    if display_roll_deg is None:
        focal_length = math.nan
    elif display_roll_deg:
        roll_deg = math.remainder(display_roll_deg + (0.0 if math.isnan(roll_deg) else roll_deg), 360)
        focal_length *= size[0] / size[1] if abs(display_roll_deg) == 90 else 1
    has_range = xmp.get("LRFStatus") == "Normal" and not math.isnan(pitch_deg)
    return Sample(
        lat_deg=lat_deg,
        lon_deg=lon_deg,
        height_m=_parse_number(xmp.get("RelativeAltitude")),
        altitude_m=math.nan if is_barometric else altitude_m,
        aircraft_yaw_deg=_parse_number(xmp.get("FlightYawDegree")),
        yaw_deg=yaw_deg,
        pitch_deg=pitch_deg,
        roll_deg=roll_deg,
        focal_length=focal_length,
        focal_length_error=focal_length_error,
        laser_range_m=_parse_number(xmp.get("LRFTargetDistance")) if has_range else math.nan,
    )


def _parse_camera_angles(tags: Tags, gps: Tags, xmp: dict[str, str]) -> tuple[float, float, float]:
    """Return the camera's yaw, pitch and roll in degrees, from DJI's, Autel's or Parrot's properties."""
    yaw_deg, pitch_deg, roll_deg = (
        _parse_number(xmp.get(f"Gimbal{axis}Degree", xmp.get(f"Camera{axis}Degree")))
        for axis in ("Yaw", "Pitch", "Roll")
    )
    if yaw_deg == pitch_deg == roll_deg == 0:  # the placeholder of a camera that does not record them
        return math.nan, math.nan, math.nan
    if yaw_deg == 0 and _MODELS_WITHOUT_GIMBAL_YAW.fullmatch(_parse_text(tags.get(Base.Model))):
        yaw_deg = math.nan
    if math.isnan(yaw_deg) and _parse_text(gps.get(GPS.GPSImgDirectionRef)) == "T":
        yaw_deg = _parse_number(gps.get(GPS.GPSImgDirection))
    return yaw_deg, pitch_deg, roll_deg


def _compute_focal_length(tags: Tags, size: tuple[int, int]) -> tuple[float, float]:
    """Return the `focal_length` and `focal_length_error` of a Sample for a stored image of `size` pixels.

    The result is ambiguous after a crop, and with digital zoom, which only some cameras include in the
    35 mm equivalent.
    """
    width, height, equivalent_mm, focal_length_mm, pixels_per_unit, zoom = (
        value if (value := _parse_number(tags.get(tag))) > 0 else math.nan
        for tag in (
            Base.ExifImageWidth,
            Base.ExifImageHeight,
            Base.FocalLengthIn35mmFilm,
            Base.FocalLength,
            Base.FocalPlaneXResolution,
            Base.DigitalZoomRatio,
        )
    )
    camera = (_parse_text(tags.get(Base.Make)), _parse_text(tags.get(Base.Model)), size)
    if equivalent_mm > 0:
        focal_length = equivalent_mm / compute_equivalent_width_mm(size)
    elif camera in _SENSOR_WIDTH_MM_BY_CAMERA:
        focal_length = focal_length_mm / _SENSOR_WIDTH_MM_BY_CAMERA[camera]
    else:
        unit_mm = _MM_PER_RESOLUTION_UNIT.get(tags.get(Base.FocalPlaneResolutionUnit, 2), math.nan)
        focal_length = focal_length_mm * pixels_per_unit / unit_mm / width
    is_cropped = abs(width / height * size[1] / size[0] - 1) > 0.02
    if zoom > 1.01:
        return focal_length * zoom, math.nan
    return focal_length, math.nan if is_cropped else 0.0


def _parse_coordinate(parts: Any, reference: Any, hemispheres: str) -> float:
    """Convert degrees, minutes and seconds to degrees. NaN unless `reference` is one of `hemispheres`."""
    hemisphere = _parse_text(reference)[:1].upper()
    if not isinstance(parts, tuple) or not hemisphere or hemisphere not in hemispheres:
        return math.nan
    degrees = sum(abs(_parse_number(part)) / 60**index for index, part in enumerate(parts))
    return float(degrees if hemisphere == hemispheres[0] else -degrees)


def _parse_capture_time(tags: Tags) -> datetime | None:
    text, fraction = _parse_text(tags.get(Base.DateTimeOriginal)), tags.get(Base.SubsecTimeOriginal)
    try:
        time = datetime.strptime(text[:19].replace("-", ":"), "%Y:%m:%d %H:%M:%S") if text else None
        return time and time + timedelta(seconds=float(f"0.{_parse_text(fraction)}"))
    except ValueError:
        logger.debug("Ignored the invalid capture time %r", text)
        return None


def _parse_text(value: Any) -> str:
    return value.strip("\0 ") if isinstance(value, str) else ""


def _parse_number(value: Any) -> float:
    """Return `value` as a finite float, or NaN."""
    if isinstance(value, str):
        return float(value) if re.fullmatch(r"[-+]?\d{1,9}(\.\d*)?", value) else math.nan
    number = float(value) if hasattr(value, "__float__") else math.nan
    return number if math.isfinite(number) else math.nan
