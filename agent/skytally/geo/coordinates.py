"""Conversion between WGS 84 positions and offsets on the local tangent plane.

An offset is a complex number, north + j × east, in metres. The approximation suits a search area: its error
grows with the square of the distance from the origin.
"""

import math

_WGS84_SEMI_MAJOR_AXIS_M = 6_378_137.0
_WGS84_ECCENTRICITY_SQUARED = 0.00669437999

LatLon = tuple[float, float]
PolygonRings = list[list[LatLon]]
"""A closed anticlockwise exterior ring, followed by the rings of its holes."""


def compute_offset_m(origin: LatLon, point: LatLon) -> complex:
    """Return the offset from `origin` to `point`, as north + j × east in metres."""
    north_m, east_m = compute_metres_per_degree(origin[0])
    return complex((point[0] - origin[0]) * north_m, math.remainder(point[1] - origin[1], 360) * east_m)


def offset_position(origin: LatLon, displacement_m: complex) -> LatLon:
    """Return `origin` plus `displacement_m` (north + j × east), rounded to 1e-7°, about a centimetre."""
    north_m, east_m = compute_metres_per_degree(origin[0])
    lat_deg, lon_deg = origin[0] + displacement_m.real / north_m, origin[1] + displacement_m.imag / east_m
    return round(lat_deg, 7), round(math.remainder(lon_deg, 360), 7)


def compute_metres_per_degree(lat_deg: float) -> tuple[float, float]:
    """Return the lengths of a degree of latitude and of a degree of longitude at `lat_deg`."""
    denominator = 1 - _WGS84_ECCENTRICITY_SQUARED * math.sin(math.radians(lat_deg)) ** 2
    prime_vertical_m = math.radians(_WGS84_SEMI_MAJOR_AXIS_M) / math.sqrt(denominator)
    meridional_m = prime_vertical_m * (1 - _WGS84_ECCENTRICITY_SQUARED) / denominator
    return meridional_m, prime_vertical_m * math.cos(math.radians(lat_deg))
