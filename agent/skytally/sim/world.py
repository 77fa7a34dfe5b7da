"""Procedural generation of the world, one grid cell at a time.

A cell depends only on the seed, its grid index and its terrain type. The world therefore has no size limit,
and a cell that was evicted from the cache is regenerated identically. There are no targets outside the
search area, so the frames of the turns are empty.

The seed strings and the order of the random draws are frozen: changing either changes every flight.
"""

import math
from collections.abc import Callable
from random import Random
from typing import Generic, TypeVar

import numpy as np

from skytally.sim.entities import (
    EASY_TERRAIN,
    HARD_TERRAIN,
    Building,
    GroundPatch,
    Target,
    TerrainCell,
    TerrainType,
    Tree,
)
from skytally.sim.route import LANE_LENGTH_M, LANE_SPACING_M, compute_pass_time_s
from skytally.sim.site import Coordinates
from skytally.sim.textures import CROWN_TEXTURE_COUNT

CELL_SIZE_M = LANE_SPACING_M
SEARCH_AREA_ROWS = range(round(LANE_LENGTH_M / CELL_SIZE_M))

_MAX_PLACEMENT_ATTEMPTS = 30

_Value = TypeVar("_Value")


class CellCache(Generic[_Value]):
    """The results of `generate(column, row)` near the camera's view, so its size follows the view's."""

    def __init__(self, generate: Callable[[int, int], _Value]) -> None:
        self._generate = generate
        self._values: dict[tuple[int, int], _Value] = {}

    def __call__(self, column: int, row: int) -> _Value:
        if (value := self._values.get((column, row))) is None:
            value = self._values[column, row] = self._generate(column, row)
        return value

    def evict_distant(self, columns: range, rows: range, margin: int) -> None:
        """Drop the values that are more than `margin` cells outside `columns` × `rows`."""
        columns, rows = (range(span.start - margin, span.stop + margin) for span in (columns, rows))
        self._values = {(x, y): value for (x, y), value in self._values.items() if x in columns and y in rows}


class World:
    """An unbounded grid of cells. Those that the camera passes before `hard_from_s` have easy terrain."""

    def __init__(self, seed: int, hard_from_s: float) -> None:
        self._seed = seed
        self._hard_from_s = hard_from_s
        self.get_cell = CellCache(self._generate_cell)

    def select_terrain(self, column: int, row: int) -> TerrainType:
        """Return the terrain type of the cell at (`column`, `row`)."""
        pass_time_s = compute_pass_time_s((column + 0.5) * CELL_SIZE_M, (row + 0.5) * CELL_SIZE_M)
        # Even the shortest flight starts over easy terrain.
        return HARD_TERRAIN if pass_time_s >= max(self._hard_from_s, 1.0) else EASY_TERRAIN

    def _generate_cell(self, column: int, row: int) -> TerrainCell:
        corners_m = np.array(
            [self._generate_corner(column + x, row + y) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
        )
        terrain = self.select_terrain(column, row)
        builder = CellBuilder(self.create_random("plot", column, row), column, row, corners_m, terrain)
        road = Road(self.create_random("track", column), column)
        builder.add_road(road)
        self.populate_cell(builder, road, column, row)
        builder.add_scenery()
        return builder.cell

    def populate_cell(self, builder: "CellBuilder", road: "Road", column: int, row: int) -> None:
        """Add the targets of the cell at (`column`, `row`) to `builder`."""
        if column >= 0 and row in SEARCH_AREA_ROWS:
            builder.add_targets(road)

    def _generate_corner(self, column: int, row: int) -> tuple[float, float]:
        """Return a randomly displaced grid vertex, which is the same for the four cells that share it."""
        random = self.create_random("corner", column, row)
        return column * CELL_SIZE_M + random.uniform(-9, 9), row * CELL_SIZE_M + random.uniform(-9, 9)

    def create_random(self, *key: object) -> Random:
        return Random(f"{self._seed} {key}")


class Road:
    """The sinusoidal paved or dirt road along one lane."""

    def __init__(self, random: Random, column: int) -> None:
        self._mean_east_m = (column + 0.5) * CELL_SIZE_M + random.uniform(-4, 4)
        self._phase_rad = random.uniform(0, math.tau)
        self.is_paved = random.random() < 0.6
        self.half_width_m = 2.8 if self.is_paved else 1.7
        self.intensity = random.uniform(135, 160) if self.is_paved else random.uniform(115, 130)

    def compute_east_m(self, north_m: float) -> float:
        """Return the east coordinate of the centre line at `north_m`."""
        return self._mean_east_m + 7 * math.sin(north_m / 21 + self._phase_rad)

    def compute_heading_rad(self, north_m: float) -> float:
        return math.atan(self.compute_east_m(north_m + 0.5) - self.compute_east_m(north_m - 0.5))

    def sample_centre_line(self, south_m: float, point_count: int) -> list[tuple[float, float]]:
        """Return `point_count` points (east, north) across the cell whose southern edge is at `south_m`."""
        northings_m = np.linspace(south_m, south_m + CELL_SIZE_M, point_count)
        return [(self.compute_east_m(north_m), north_m) for north_m in northings_m]

    def build_band(self, south_m: float, left_m: float, right_m: float) -> Coordinates:
        """Return the polygon between the offsets `left_m` and `right_m` from the centre line, in one cell."""
        centre_line = np.array(self.sample_centre_line(south_m, 21))
        return np.vstack([centre_line + np.array([left_m, 0]), centre_line[::-1] + np.array([right_m, 0])])


class CellBuilder:
    """Populates one cell with a road, targets and scenery, avoiding collisions between them."""

    def __init__(
        self, random: Random, column: int, row: int, corners_m: Coordinates, terrain: TerrainType
    ) -> None:
        self._random, self._terrain = random, terrain
        self._cell_id, self._is_first_cell = f"{column}.{row}", (column, row) == (0, 0)
        self._west_m, self._south_m = column * CELL_SIZE_M, row * CELL_SIZE_M
        self._occupied_circles: list[tuple[float, float, float]] = []
        """East, north and radius, in metres."""
        self._base_intensity = random.uniform(*terrain.ground_intensity)
        base = GroundPatch(corners_m, self._base_intensity, random.uniform(*terrain.roughness))
        has_furrows = random.random() < terrain.furrow_probability
        furrows = _generate_furrows(corners_m, random) if has_furrows else np.empty((0, 2, 2))
        self.cell = TerrainCell(base, furrows)

    def add_road(self, road: Road) -> None:
        half_width_m = road.half_width_m
        if road.is_paved:
            bands = [
                (-half_width_m - 0.8, half_width_m + 0.8, -45),
                (-half_width_m - 0.3, half_width_m + 0.3, 14),
                (-half_width_m, half_width_m, 0),
            ]
        else:
            bands = [(-half_width_m, half_width_m, -8), (-1.1, -0.5, 8), (0.5, 1.1, 8), (-0.25, 0.25, -20)]
        for left_m, right_m, intensity_offset in bands:
            polygon = road.build_band(self._south_m, left_m, right_m)
            patch = GroundPatch(polygon, road.intensity + intensity_offset, 0.35 if road.is_paved else 0.8)
            (self.cell.paving if road.is_paved else self.cell.soil).append(patch)
        self._occupied_circles += [
            (east_m, north_m, half_width_m) for east_m, north_m in road.sample_centre_line(self._south_m, 11)
        ]

    def add_targets(self, road: Road) -> None:
        """Add vehicles along `road` and people off it. Some cells stay empty, but never the first."""
        random = self._random
        if not self._is_first_cell and random.random() < 0.15:
            return
        for offset_m in random.sample((5, 20, 35), random.randint(1 + self._is_first_cell, 3)):
            self._add_vehicle(road, self._south_m + offset_m, can_move=offset_m == 20)
        for _ in range(random.randint(3, 5)):
            self.add_person()

    def add_scenery(self) -> None:
        random = self._random
        for _ in range(random.randint(4, 9)):
            intensity = self._base_intensity + random.uniform(-16, 14)
            polygon = self._generate_blob(self._sample_position(), random.uniform(1.5, 6))
            self.cell.soil.insert(0, GroundPatch(polygon, intensity))
        if random.random() < self._terrain.building_probability:
            self._add_building()
        for _ in range(random.randint(*self._terrain.rock_count)):
            self._add_rock()
        for _ in range(random.randint(*self._terrain.tree_cluster_count)):
            self._add_tree_cluster()

    def _add_vehicle(self, road: Road, north_m: float, can_move: bool) -> None:
        random, terrain = self._random, self._terrain
        is_moving = can_move and random.random() < 0.6
        side_sign = random.choice((-1, 1))
        lateral_m = 0.5 if is_moving else road.half_width_m + random.uniform(0.4, 2)
        east_m = road.compute_east_m(north_m) + side_sign * lateral_m
        heading_noise_rad = 0 if is_moving else random.gauss(0, 0.3)
        heading_rad = road.compute_heading_rad(north_m) + (side_sign < 0) * math.pi + heading_noise_rad
        is_warm = is_moving or random.random() < 0.7
        intensity = random.uniform(
            *terrain.warm_vehicle_intensity if is_warm else terrain.cold_vehicle_intensity
        )
        speed_m_s = 3.0 * is_moving
        self._add_target("vehicle", (east_m, north_m), heading_rad, intensity, speed_m_s, motion_window_s=2.2)
        self._occupied_circles.append((east_m, north_m, 3.5))

    def reserve_circle(self, centre_m: tuple[float, float], radius_m: float) -> None:
        """Exclude a circle from the positions of the scenery."""
        self._occupied_circles.append((*centre_m, radius_m))

    def add_person(self, can_walk: bool = True) -> None:
        random, terrain = self._random, self._terrain
        is_walking = can_walk and random.random() < 0.4
        if position_m := self._reserve_position(radius_m=4.0 if is_walking else 2.5, margin_m=4):
            intensity = random.uniform(*terrain.person_intensity)
            can_lie = terrain.lying_probability > 0 and not is_walking
            is_lying = can_lie and random.random() < terrain.lying_probability
            speed_m_s = random.uniform(0.8, 1.3) * is_walking
            heading_rad = random.uniform(0, math.tau)
            self._add_target(
                "person",
                position_m,
                heading_rad,
                intensity,
                speed_m_s,
                motion_window_s=2.8,
                is_lying=is_lying,
            )

    def _add_target(
        self,
        class_name: str,
        position_m: tuple[float, float],
        heading_rad: float,
        intensity: float,
        speed_m_s: float,
        *,
        motion_window_s: float,
        is_lying: bool = False,
    ) -> None:
        target = Target(
            identity=f"{class_name} {self._cell_id}.{len(self.cell.targets)}",
            class_name=class_name,
            east_m=position_m[0],
            north_m=position_m[1],
            heading_rad=heading_rad,
            intensity=intensity,
            shape_factor=self._random.random(),
            is_lying=is_lying,
            speed_m_s=speed_m_s,
            pass_time_s=compute_pass_time_s(*position_m),
            motion_window_s=motion_window_s,
        )
        self.cell.targets.append(target)

    def _add_building(self) -> None:
        random = self._random
        if position_m := self._reserve_position(radius_m=7.5, margin_m=6):
            size_m = (random.uniform(5.5, 7.5), random.uniform(8, 12), random.uniform(2.5, 4))
            self.cell.buildings.append(
                Building(*position_m, random.uniform(0, math.pi), size_m, random.uniform(55, 140))
            )
            yard = GroundPatch(self._generate_blob(position_m, 9), self._base_intensity + 22, 0.6)
            self.cell.soil.append(yard)

    def _add_rock(self) -> None:
        random = self._random
        if position_m := self._reserve_position(radius_m=0.6, margin_m=self._terrain.rock_margin_m):
            radius_m = random.uniform(*self._terrain.rock_radius_m)
            intensity = self._base_intensity + random.uniform(*self._terrain.rock_intensity_offset)
            polygon = self._generate_blob(position_m, radius_m)
            shadow = GroundPatch(polygon + radius_m * 0.3, self._base_intensity - 22)
            self.cell.rocks += [shadow, GroundPatch(polygon, intensity)]

    def _add_tree_cluster(self) -> None:
        random = self._random
        east_m, north_m = self._sample_position()
        mean_intensity = random.uniform(*self._terrain.tree_intensity)
        for _ in range(random.randint(2, 6)):
            east_m, north_m = east_m + random.uniform(-4, 4), north_m + random.uniform(-4, 4)
            radius_m = random.uniform(*self._terrain.tree_radius_m)
            clearance_m = -1.5 if self._terrain.trees_occlude_targets else radius_m + 1
            if self._is_unoccupied(east_m, north_m, clearance_m, margin_m=1):
                intensity = mean_intensity + random.uniform(-9, 9)
                texture_index = random.randrange(CROWN_TEXTURE_COUNT)
                self.cell.trees.append(
                    Tree(east_m, north_m, 1.5 * radius_m, radius_m, intensity, texture_index)
                )

    def _reserve_position(self, radius_m: float, margin_m: float) -> tuple[float, float] | None:
        """Reserve an unoccupied circle by rejection sampling. Return its centre, or None on failure."""
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            position_m = self._sample_position()
            if self._is_unoccupied(*position_m, radius_m, margin_m):
                self.reserve_circle(position_m, radius_m)
                return position_m
        return None

    def _is_unoccupied(self, east_m: float, north_m: float, radius_m: float, margin_m: float) -> bool:
        """Return whether a circle overlaps no other and has its centre at least `margin_m` into the cell."""
        offsets_m = (east_m - self._west_m, north_m - self._south_m)
        return all(margin_m <= offset_m <= CELL_SIZE_M - margin_m for offset_m in offsets_m) and all(
            math.hypot(east_m - x, north_m - y) > radius_m + other_radius_m
            for x, y, other_radius_m in self._occupied_circles
        )

    def _sample_position(self) -> tuple[float, float]:
        random = self._random
        return self._west_m + random.uniform(0, CELL_SIZE_M), self._south_m + random.uniform(0, CELL_SIZE_M)

    def _generate_blob(self, centre_m: tuple[float, float], radius_m: float) -> Coordinates:
        """Return an irregular, randomly rotated elliptical polygon."""
        angles = np.linspace(0, math.tau, 9, endpoint=False)
        radii_m = radius_m * np.array([self._random.uniform(0.7, 1.15) for _ in angles])
        rotation = np.exp(1j * self._random.uniform(0, math.pi))
        vertices = radii_m * (np.cos(angles) + 0.65j * np.sin(angles)) * rotation
        return np.column_stack([vertices.real + centre_m[0], vertices.imag + centre_m[1]])


def _generate_furrows(corners_m: Coordinates, random: Random) -> Coordinates:
    """Return line segments between two opposite edges of a field, with shape (count, 2, 2)."""
    first, second, third, fourth = np.roll(corners_m, random.randrange(2), axis=0)
    fractions = np.linspace(0.03, 0.97, random.randint(24, 48))[:, None]
    return np.stack([first + (second - first) * fractions, fourth + (third - fourth) * fractions], axis=1)
