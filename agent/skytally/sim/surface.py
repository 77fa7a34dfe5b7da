"""The true ground surface of a site with elevation data, and ray casting against it.

The surface is the raster plus seeded relief that the raster lacks, so that an agent which reads the same
file has a realistic elevation error.
"""

import math
from random import Random

import numpy as np
from numpy.typing import NDArray

from skytally.common.errors import InputError
from skytally.sim.site import Coordinates, Site

MAX_RANGE_M = 700.0
"""The visibility over terrain: more distant ground is not rendered and does not count as seen."""

_RELIEF_STD_DEV_M = {500.0: 2.0, 180.0: 2.0, 70.0: 1.0, 28.0: 0.35, 12.0: 0.1}
"""By wavelength in metres; 3 m in total."""
_WAVES_PER_OCTAVE = 6
_GRID_SPACING_M = 2.0
_MAX_GRID_SIZE = 4_000_000
_MIN_STEP_M = 3.0
"""Along a ray. A crest that is thinner than this may be missed."""
_SIGHT_LINE_OFFSET_M = 0.3
"""A line of sight ends this far above its point, so that the point's own ground does not occlude it."""


class TerrainSurface:
    """The true elevation within `MAX_RANGE_M` of the points (east, north) of `route_m`.

    It depends only on `seed` and `site`. Raises InputError for a void, or if the route is too extensive.
    """

    def __init__(self, seed: int, site: Site, route_m: Coordinates) -> None:
        self._site = site
        random = Random(f"relief {seed}")
        waves = [
            (
                std_dev_m * math.sqrt(2 / _WAVES_PER_OCTAVE),
                math.tau / wavelength_m * random.uniform(0.7, 1.4),
                random.uniform(0, math.tau),
                random.uniform(0, math.tau),
            )
            for wavelength_m, std_dev_m in _RELIEF_STD_DEV_M.items()
            for _ in range(_WAVES_PER_OCTAVE)
        ]
        self._waves = np.array(waves).T
        first_indices = np.floor((route_m.min(axis=0) - MAX_RANGE_M) / _GRID_SPACING_M)
        counts = np.ceil((route_m.max(axis=0) + MAX_RANGE_M) / _GRID_SPACING_M) - first_indices + 1
        if counts.prod() > _MAX_GRID_SIZE:
            area_km2, max_km2 = np.array([counts.prod(), _MAX_GRID_SIZE]) * (_GRID_SPACING_M / 1000) ** 2
            raise InputError(
                f"a simulated flight can have at most {max_km2:.0f} km² of terrain within sight, "
                f"got {area_km2:.1f} km²; give fewer --sim-frames"
            )
        self._south_west_m = first_indices * _GRID_SPACING_M
        easts_m, norths_m = (self._south_west_m[i] + np.arange(counts[i]) * _GRID_SPACING_M for i in (0, 1))
        self._grid_m = np.ascontiguousarray(self._compute_grid(easts_m, norths_m))
        max_rises_m = (np.abs(np.diff(self._grid_m, axis=axis)).max() for axis in (0, 1))
        self._max_slope = math.hypot(*max_rises_m) / _GRID_SPACING_M

    def compute_elevation_m(self, east_m: float, north_m: float) -> float:
        """Return the true elevation of one point, which may be far from the route."""
        return float(self._compute_grid(np.array([east_m]), np.array([north_m]))[0, 0])

    def get_elevations_m(self, points_m: Coordinates) -> Coordinates:
        """Return the true elevation below each of `points_m`, whose first columns are east and north."""
        row_count, column_count = self._grid_m.shape
        x = np.clip((points_m[:, 0] - self._south_west_m[0]) / _GRID_SPACING_M, 0, column_count - 1.001)
        y = np.clip((points_m[:, 1] - self._south_west_m[1]) / _GRID_SPACING_M, 0, row_count - 1.001)
        columns, rows = x.astype(int), y.astype(int)
        indices, x, y = rows * column_count + columns, x - columns, y - rows
        south_m, north_m = (
            self._grid_m.take(west) * (1 - x) + self._grid_m.take(west + 1) * x
            for west in (indices, indices + column_count)
        )
        return np.asarray(south_m * (1 - y) + north_m * y)

    def cast_rays(self, origin_m: Coordinates, directions: Coordinates) -> Coordinates:
        """Return the range at which each unit vector first meets the ground, or inf beyond `MAX_RANGE_M`."""
        hit_ranges_m = np.full(len(directions), np.inf)
        # No ray can lose clearance faster than this, so a step of clearance / rate cannot cross the ground.
        closing_rates = np.maximum(self._max_slope * np.hypot(*directions.T[:2]) - directions[:, 2], 1e-6)
        active, ranges_m = np.arange(len(directions)), np.zeros(len(directions))
        clearances_m = ranges_m + origin_m[2] - self.get_elevations_m(origin_m[None])
        while len(active):
            steps_m = np.maximum(clearances_m / closing_rates[active], _MIN_STEP_M)
            next_ranges_m = np.minimum(ranges_m + steps_m, MAX_RANGE_M)
            points_m = origin_m + directions[active] * next_ranges_m[:, None]
            next_clearances_m = points_m[:, 2] - self.get_elevations_m(points_m)
            is_hit = next_clearances_m <= 0
            fractions = clearances_m[is_hit] / (clearances_m - next_clearances_m)[is_hit]
            hit_ranges_m[active[is_hit]] = ranges_m[is_hit] + (next_ranges_m - ranges_m)[is_hit] * fractions
            is_active = ~is_hit & (next_ranges_m < MAX_RANGE_M)
            active, ranges_m = active[is_active], next_ranges_m[is_active]
            clearances_m = next_clearances_m[is_active]
        return hit_ranges_m

    def is_in_sight(self, origin_m: Coordinates, points_m: Coordinates) -> NDArray[np.bool_]:
        """Return whether each of `points_m` is within `MAX_RANGE_M` of `origin_m` and not behind terrain."""
        offsets_m = points_m + np.array([0, 0, _SIGHT_LINE_OFFSET_M]) - origin_m
        ranges_m = np.linalg.norm(offsets_m, axis=1)
        is_visible = ranges_m <= MAX_RANGE_M
        sample_count = math.ceil(ranges_m[is_visible].max(initial=1) / _MIN_STEP_M)
        fractions = np.arange(sample_count)[:, None, None] / sample_count
        samples_m = (origin_m + fractions * offsets_m[is_visible]).reshape(-1, 3)
        is_above_ground = samples_m[:, 2] > self.get_elevations_m(samples_m)
        is_visible[is_visible] = is_above_ground.reshape(sample_count, -1).all(axis=0)
        return np.asarray(is_visible)

    def _compute_grid(self, easts_m: Coordinates, norths_m: Coordinates) -> NDArray[np.float32]:
        """Return the true elevation at each of `norths_m` × `easts_m`."""
        amplitudes_m, wavenumbers, bearings_rad, phases_rad = self._waves
        # A plane wave is separable: cos(a + b) is the real part of exp(ja) × exp(jb).
        north_factors = np.exp(1j * (np.outer(norths_m, wavenumbers * np.cos(bearings_rad)) + phases_rad))
        east_factors = np.exp(1j * np.outer(wavenumbers * np.sin(bearings_rad), easts_m))
        relief_m = (north_factors * amplitudes_m).astype(np.complex64) @ east_factors.astype(np.complex64)
        return np.asarray(self._site.sample_raster(easts_m, norths_m) + relief_m.real)


class FlatSurface:
    """The plane at elevation 0, which occludes nothing."""

    def compute_elevation_m(self, east_m: float, north_m: float) -> float:
        return 0.0

    def get_elevations_m(self, points_m: Coordinates) -> Coordinates:
        return np.zeros(len(points_m))

    def is_in_sight(self, origin_m: Coordinates, points_m: Coordinates) -> NDArray[np.bool_]:
        return np.ones(len(points_m), bool)


Surface = TerrainSurface | FlatSurface


def drape_points(surface: Surface, points_m: Coordinates) -> Coordinates:
    """Return `points_m` (east, north, height above ground) in world coordinates."""
    return np.column_stack([points_m[:, :2], points_m[:, 2] + surface.get_elevations_m(points_m)])
