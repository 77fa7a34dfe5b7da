"""A digital elevation model: elevation lookup and ray intersection, all vectorized.

- The surface is the bilinear interpolation of the samples. Its elevation is NaN in a void and outside it.
- Horizontal offsets and gradients are complex numbers, north + j × east. Rays are (north, east, down).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skytally.geo.coordinates import LatLon, compute_metres_per_degree
from skytally.metrics.boxes import BoolArray, FloatArray

ComplexPoints = NDArray[np.complex128]

MIN_ELEVATION_M, MAX_ELEVATION_M = -500.0, 9000.0
"""The range of land elevations. A lower sample, such as SRTM's -32768, is a void."""
RAY_DISTANCES_M = np.concatenate([[0.0], np.geomspace(2.0, 3000.0, 127)])
"""Where a ray is sampled. The step is 6% of the distance, similar to the error of the camera's direction."""

_EDGE_TOLERANCE_CELLS = 1e-6


@dataclass(frozen=True, eq=False)
class ElevationGrid:
    """Elevations in metres at regular steps of latitude and longitude, in rows from north to south."""

    samples: NDArray[Any]
    """At least 2 × 2 and C-contiguous. It may be memory-mapped: a lookup reads only what it needs."""
    north_deg: float
    west_deg: float
    """With `north_deg`, the position of the first sample."""
    lat_step_deg: float
    lon_step_deg: float

    @property
    def spacing_m(self) -> float:
        """The distance between rows."""
        return self.lat_step_deg * compute_metres_per_degree(self.north_deg)[0]

    @property
    def error_m(self) -> float:
        """The assumed standard deviation of an elevation: 8.4 m at 3 arcseconds, 3.5 m at 1, 1.8 m at 1/3."""
        return 1.0 + 0.08 * self.spacing_m

    @property
    def bounds_deg(self) -> tuple[float, float, float, float]:
        """South, west, north and east."""
        row_count, column_count = self.samples.shape
        south_deg = self.north_deg - (row_count - 1) * self.lat_step_deg
        east_deg = self.west_deg + (column_count - 1) * self.lon_step_deg
        return south_deg, self.west_deg, self.north_deg, east_deg

    def interpolate_elevations_m(self, lat_deg: FloatArray, lon_deg: FloatArray) -> FloatArray:
        """Return the elevation at each position, or NaN outside the grid and beside a void sample."""
        row_count, column_count = self.samples.shape
        rows = (self.north_deg - lat_deg) / self.lat_step_deg
        columns = ((lon_deg - self.west_deg + 90) % 360 - 90) / self.lon_step_deg
        is_valid = (abs(rows - (row_count - 1) / 2) <= (row_count - 1) / 2 + _EDGE_TOLERANCE_CELLS) & (
            abs(columns - (column_count - 1) / 2) <= (column_count - 1) / 2 + _EDGE_TOLERANCE_CELLS
        )
        top = np.minimum(np.where(is_valid, rows, 0).astype(np.intp), row_count - 2)
        left = np.minimum(np.where(is_valid, columns, 0).astype(np.intp), column_count - 2)
        indices = np.add.outer((0, 1, column_count, column_count + 1), top * column_count + left)
        corners_m = self.samples.ravel()[indices].astype(np.float64)
        is_valid &= corners_m.min(axis=0) >= MIN_ELEVATION_M
        north_m, south_m = corners_m[::2] + (corners_m[1::2] - corners_m[::2]) * (columns - left)
        elevations_m: FloatArray = np.where(is_valid, north_m + (south_m - north_m) * (rows - top), np.nan)
        return elevations_m


class ElevationModel:
    """One or more grids. Where they overlap, the finest one that has a value applies."""

    def __init__(self, grids: Iterable[ElevationGrid]) -> None:
        self.grids = sorted(grids, key=lambda grid: grid.spacing_m)
        self._bounds_deg = [grid.bounds_deg for grid in self.grids]

    def get_elevations_m(self, lat_deg: ArrayLike, lon_deg: ArrayLike) -> FloatArray:
        """Return the elevations at the broadcast `lat_deg` and `lon_deg`, or NaN where there is none."""
        lats_deg, lons_deg = np.asarray(lat_deg, np.float64), np.asarray(lon_deg, np.float64)
        grids = self.grids if len(self.grids) == 1 else self._select_grids(lats_deg, lons_deg)
        elevations_m = (grids or self.grids)[0].interpolate_elevations_m(lats_deg, lons_deg)
        for grid in grids[1:]:
            if (is_missing := np.isnan(elevations_m)).any():
                fallback_m = grid.interpolate_elevations_m(lats_deg, lons_deg)
                elevations_m = np.where(is_missing, fallback_m, elevations_m)
        return elevations_m

    def get_offset_elevations_m(self, origin: LatLon, offsets_m: ComplexPoints) -> FloatArray:
        """Return the elevation at each of `offsets_m` from `origin`, or NaN where there is none."""
        north_m, east_m = compute_metres_per_degree(origin[0])
        lat_deg, lon_deg = origin[0] + offsets_m.real / north_m, origin[1] + offsets_m.imag / east_m
        return self.get_elevations_m(lat_deg, lon_deg)

    def find_sample(self, position: LatLon) -> tuple[float, float] | None:
        """Return the elevation at `position` and its standard deviation in metres, or None if it has none."""
        lat_deg, lon_deg = np.array(position[:1]), np.array(position[1:])
        for grid in self._select_grids(lat_deg, lon_deg):
            if not np.isnan(elevation_m := grid.interpolate_elevations_m(lat_deg, lon_deg).item()):
                return elevation_m, grid.error_m
        return None

    def contains_position(self, position: LatLon) -> bool:
        """Return whether `position` is within the bounds of a grid, even if in a void."""
        return bool(self._select_grids(np.array(position[:1]), np.array(position[1:])))

    def compute_gradients(self, origin: LatLon, offsets_m: ComplexPoints) -> ComplexPoints:
        """Return the rise per metre northwards + j × that eastwards at `offsets_m`; 0 where it is unknown."""
        step_m = 5.0
        stencil_m = np.add.outer(step_m * np.array([1, -1, 1j, -1j]), offsets_m)
        north_m, south_m, east_m, west_m = self.get_offset_elevations_m(origin, stencil_m)
        gradients: ComplexPoints = (north_m - south_m + 1j * (east_m - west_m)) / (2 * step_m)
        gradients[np.isnan(gradients)] = 0
        return gradients

    def compute_clearances_m(self, origin: LatLon, altitude_m: float, rays: FloatArray) -> FloatArray:
        """Return the height above ground of each of the 3 × n unit `rays`, at each of `RAY_DISTANCES_M`."""
        north, east, down = rays[..., None]
        elevations_m = self.get_offset_elevations_m(origin, (north + 1j * east) * RAY_DISTANCES_M)
        clearances_m: FloatArray = altitude_m - down * RAY_DISTANCES_M - elevations_m
        return clearances_m

    def intersect_rays(self, origin: LatLon, altitude_m: float, rays: FloatArray) -> FloatArray:
        """Return the distance along each of the 3 × n unit `rays` to its first intersection with the ground.

        It is infinite if there is none within 3 km, and NaN if the ray first crosses unknown ground.
        """
        distances_m, is_unknown = find_first_crossings(self.compute_clearances_m(origin, altitude_m, rays))
        return np.where(is_unknown, np.nan, distances_m)

    def _select_grids(self, lat_deg: FloatArray, lon_deg: FloatArray) -> list[ElevationGrid]:
        """Return the grids that intersect the bounding box of the positions, finest first."""
        min_lat_deg, max_lat_deg, min_lon_deg, max_lon_deg = (
            float(function.reduce(values, axis=None, initial=np.nan))
            for values in (lat_deg, lon_deg)
            for function in (np.fmin, np.fmax)
        )
        return [
            grid
            for grid, (south_deg, west_deg, north_deg, east_deg) in zip(
                self.grids, self._bounds_deg, strict=True
            )
            if min_lat_deg <= north_deg
            and max_lat_deg >= south_deg
            and (max_lon_deg - west_deg) % 360 <= east_deg - west_deg + max_lon_deg - min_lon_deg
        ]


def find_first_crossings(clearances_m: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Return the distance at which each row of `clearances_m` first stops being positive, or infinity.

    The columns correspond to `RAY_DISTANCES_M`. The mask marks the rows that reach a NaN first; their
    distance is that of the last known clearance.
    """
    is_clear = clearances_m > 0
    rows, after = np.arange(len(clearances_m)), is_clear.argmin(axis=1)
    before = np.maximum(after - 1, 0)
    before_m, after_m = clearances_m[rows, before], clearances_m[rows, after]
    fractions = np.fmax(before_m / np.maximum(before_m - after_m, 1e-9), 0)
    distances_m = RAY_DISTANCES_M[before] + fractions * (RAY_DISTANCES_M[after] - RAY_DISTANCES_M[before])
    return np.where(is_clear[rows, after], np.inf, distances_m), np.isnan(after_m)
