"""Formats WGS 84 positions in the notations that search teams read out, each to about 1 m."""

import threading
from functools import cache, lru_cache

from mgrs import MGRS
from pyproj import Transformer

_MGRS_LOCK = threading.Lock()
"""The GeoTrans library behind `mgrs` keeps its projection parameters in global variables."""


@lru_cache(maxsize=8192)
def format_position(lat_deg: float, lon_deg: float) -> dict[str, str]:
    """Return the position in each of `settings.COORDINATE_FORMATS`. Near the poles `utm` is in MGRS."""
    if abs(lon_deg) > 180:
        lon_deg = (lon_deg + 180) % 360 - 180
    with _MGRS_LOCK:
        reference: str = MGRS().toMGRS(lat_deg, lon_deg)
    zone, square, easting, northing = reference[:-12], reference[-12:-10], reference[-10:-5], reference[-5:]
    mgrs_text = f"{zone.strip()} {square} {easting} {northing}"
    return {
        "dd": f"{lat_deg:.5f}, {lon_deg:.5f}",
        "ddm": f"{_format_minutes(lat_deg, 'NS')} {_format_minutes(lon_deg, 'EW')}",
        "utm": _format_utm(lat_deg, lon_deg, zone) if zone[0].isdigit() else mgrs_text,
        "mgrs": mgrs_text,
    }


def _format_minutes(angle_deg: float, hemispheres: str) -> str:
    degrees, milliminutes = divmod(round(abs(angle_deg) * 60_000), 60_000)
    return f"{degrees}°{milliminutes / 1000:06.3f}′{hemispheres[angle_deg < 0]}"


def _format_utm(lat_deg: float, lon_deg: float, zone: str) -> str:
    """`zone` is the MGRS zone number and latitude band, which include the Norway and Svalbard exceptions."""
    epsg_code = (32600 if zone[-1] >= "N" else 32700) + int(zone[:-1])
    easting_m, northing_m = _get_transformer(epsg_code).transform(lon_deg, lat_deg)
    return f"{zone} {int(easting_m):07d}E {int(northing_m):07d}N"  # truncated, as in MGRS


@cache
def _get_transformer(epsg_code: int) -> Transformer:
    return Transformer.from_crs(4326, epsg_code, always_xy=True)
