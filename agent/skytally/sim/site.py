"""The simulated world's position on the earth, and the elevation data under it.

World coordinates are metres east and north of the site's origin, and metres above sea level. The geodesy and
the interpolation deliberately share no code with `skytally.geo`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.common.errors import InputError

Coordinates = NDArray[np.float64]
"""Points whose last axis holds two or three coordinates, or the values of one coordinate."""
LatLon = tuple[float, float]

ORIGIN_DEG = (47.2150, 14.5650)
STEEP_SLOPE_DEG = 30.0
_SLOPE_WINDOW_M = 300.0
_DEFAULT_CORNER_M = (-40.0, -80.0)
"""East and north of the steep position, which is thus between the first two lanes."""
_VOID_CLEARANCE_M = 1500.0
_MAX_SLOPE_GRID_SIZE = 1201
_MIN_ELEVATION_M = -500


@dataclass(frozen=True, eq=False)
class ElevationRaster:
    """Elevation samples in rows from north to south and columns from west to east."""

    elevations_m: NDArray[Any]
    """A void is NaN or below -500 m. The array may be memory-mapped, and is never copied whole."""
    north_west_deg: LatLon
    """The position of sample [0, 0]."""
    spacing_deg: LatLon
    """Between rows and between columns; both are positive."""

    def contains(self, position_deg: LatLon) -> bool:
        """Return whether `position_deg` is within the outermost samples."""
        indices = self._compute_indices(*np.array(position_deg)[:, None])
        return all(0 <= i[0] <= count - 1 for i, count in zip(indices, self.elevations_m.shape, strict=True))

    def interpolate_grid(self, lats_deg: Coordinates, lons_deg: Coordinates) -> NDArray[np.float32]:
        """Return the bicubic elevation at each of `lats_deg` × `lons_deg`. Edge samples repeat outwards."""
        rows, columns = self._compute_indices(lats_deg, lons_deg)
        top, left = np.clip(
            [rows.min() - 1, columns.min() - 1], 0, np.array(self.elevations_m.shape) - 1
        ).astype(int)
        bottom, right = np.maximum([rows.max(), columns.max()], 0).astype(int) + 3
        window_m = _mask_voids(self.elevations_m[top:bottom, left:right])
        return _interpolate_rows(_interpolate_rows(window_m, rows - top).T, columns - left).T

    def find_steep_position(self) -> LatLon:
        """Return the position whose mean slope is nearest `STEEP_SLOPE_DEG`, away from edges and voids."""
        spacing_m = np.multiply(self.spacing_deg, _compute_metres_per_degree(self.north_west_deg[0]))
        min_stride = math.ceil(max(self.elevations_m.shape) / _MAX_SLOPE_GRID_SIZE)
        stride = max(min_stride, round(_SLOPE_WINDOW_M / 5 / spacing_m.max()))
        elevations_m, spacing_m = _mask_voids(self.elevations_m[::stride, ::stride]), spacing_m * stride
        is_valid = np.isfinite(elevations_m).astype(np.uint8)
        window = np.maximum(_SLOPE_WINDOW_M // spacing_m[::-1], 1).astype(int).tolist()
        smoothed_m = np.pad(cv2.blur(np.nan_to_num(elevations_m), window), 1, mode="edge")
        slopes = np.hypot(*np.gradient(smoothed_m, *spacing_m.tolist()))[1:-1, 1:-1]
        clearances = cv2.distanceTransform(np.pad(is_valid, 1), cv2.DIST_C, 3)[1:-1, 1:-1]
        is_clear = clearances >= min(_VOID_CLEARANCE_M / spacing_m.min(), clearances.max())
        deviations = np.where(is_clear, np.abs(slopes - math.tan(math.radians(STEEP_SLOPE_DEG))), np.inf)
        row, column = (int(index) * stride for index in np.unravel_index(deviations.argmin(), slopes.shape))
        lat_deg, lon_deg = np.add(self.north_west_deg, np.multiply((-row, column), self.spacing_deg)).tolist()
        return lat_deg, lon_deg

    def _compute_indices(
        self, lats_deg: Coordinates, lons_deg: Coordinates
    ) -> tuple[Coordinates, Coordinates]:
        north_deg, west_deg = self.north_west_deg
        return (north_deg - lats_deg) / self.spacing_deg[0], (lons_deg - west_deg) / self.spacing_deg[1]


@dataclass(frozen=True)
class Site:
    """The location of a flight. Without `raster`, the ground is a plane at elevation 0."""

    origin_deg: LatLon = ORIGIN_DEG
    """The south-west corner of the search area."""
    raster: ElevationRaster | None = None
    takeoff_deg: LatLon | None = None
    """None: the origin. Over flat ground, poses then have no `home`."""

    @cached_property
    def _metres_per_degree(self) -> tuple[int, int]:
        return _compute_metres_per_degree(self.origin_deg[0])

    @property
    def home_deg(self) -> LatLon | None:
        """The take-off position that the autopilot reports."""
        return self.takeoff_deg or (self.origin_deg if self.raster else None)

    def convert_to_lat_lon(self, east_m: float, north_m: float) -> LatLon:
        """Convert world coordinates to latitude and longitude in degrees."""
        (lat_deg, lon_deg), (lat_m, lon_m) = self.origin_deg, self._metres_per_degree
        return lat_deg + north_m / lat_m, lon_deg + east_m / lon_m

    def convert_to_world(self, lat_deg: float, lon_deg: float) -> tuple[float, float]:
        """Convert latitude and longitude to metres east and north."""
        lat_m, lon_m = self._metres_per_degree
        return (lon_deg - self.origin_deg[1]) * lon_m, (lat_deg - self.origin_deg[0]) * lat_m

    def sample_raster(self, easts_m: Coordinates, norths_m: Coordinates) -> NDArray[np.float32]:
        """Return the raster's elevation at each of `norths_m` × `easts_m`. Raise InputError at a void."""
        assert self.raster is not None
        (lat_deg, lon_deg), (lat_m, lon_m) = self.origin_deg, self._metres_per_degree
        elevations_m = self.raster.interpolate_grid(lat_deg + norths_m / lat_m, lon_deg + easts_m / lon_m)
        if (is_void := np.isnan(elevations_m)).any():
            row, column = np.unravel_index(is_void.argmax(), is_void.shape)
            lat_deg, lon_deg = self.convert_to_lat_lon(easts_m[column], norths_m[row])
            raise InputError(
                f"the terrain has a void at {lat_deg:.5f},{lon_deg:.5f}, near the simulated flight; "
                "choose another --sim-origin"
            )
        return elevations_m

    def get_mapped_elevation_m(self, east_m: float, north_m: float) -> float:
        """Return the raster's elevation at one point. Raise InputError outside the raster or at a void."""
        if self.raster is None:
            return 0.0
        lat_deg, lon_deg = self.convert_to_lat_lon(east_m, north_m)
        if not self.raster.contains((lat_deg, lon_deg)):
            raise InputError(
                f"the simulated flight reaches {lat_deg:.5f},{lon_deg:.5f}, outside the terrain; "
                "choose another --sim-origin or --sim-takeoff, or fewer --sim-frames"
            )
        return float(self.sample_raster(np.array([east_m]), np.array([north_m]))[0, 0])


FLAT_SITE = Site()


def select_site(
    rasters: Sequence[ElevationRaster], origin_deg: LatLon | None, takeoff_deg: LatLon | None
) -> Site:
    """Return the site on the first of `rasters` that contains `origin_deg`, or a flat one if there are none.

    The default origin is on a steep part of the first raster. Raises InputError if none contains the origin.
    """
    if not rasters:
        return Site(origin_deg or ORIGIN_DEG, None, takeoff_deg)
    origin_deg = origin_deg or Site(rasters[0].find_steep_position()).convert_to_lat_lon(*_DEFAULT_CORNER_M)
    if raster := next((raster for raster in rasters if raster.contains(origin_deg)), None):
        return Site(origin_deg, raster, takeoff_deg)
    lat_deg, lon_deg = rasters[0].find_steep_position()
    raise InputError(
        f"--sim-origin {origin_deg[0]},{origin_deg[1]} is outside the terrain; "
        f"give a position in it, such as {lat_deg:.4f},{lon_deg:.4f}"
    )


def _mask_voids(samples_m: NDArray[Any]) -> NDArray[np.float32]:
    return np.where(samples_m >= _MIN_ELEVATION_M, samples_m.astype(np.float32), np.float32(np.nan))


def _compute_metres_per_degree(lat_deg: float) -> tuple[int, int]:
    """Return the lengths of a degree of latitude and of longitude on WGS 84, from their Fourier series."""
    lat_rad = math.radians(lat_deg)
    return (
        round(111_132.954 - 559.822 * math.cos(2 * lat_rad) + 1.175 * math.cos(4 * lat_rad)),
        round(111_412.84 * math.cos(lat_rad) - 93.5 * math.cos(3 * lat_rad)),
    )


def _interpolate_rows(values: NDArray[np.float32], rows: Coordinates) -> NDArray[np.float32]:
    """Return the Catmull-Rom spline through the rows of `values` at the fractional indices `rows`."""
    indices = np.floor(rows).astype(int)
    t = (rows - indices).astype(np.float32)[:, None]
    a, b, c, d = (values[np.clip(indices + offset, 0, len(values) - 1)] for offset in (-1, 0, 1, 2))
    return np.asarray(b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a))))
