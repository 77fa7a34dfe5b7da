"""The survey scenario: stationary people at uniformly random positions in a bounded area.

The world depends only on the seed and the area, never on the flight plan, so that several sorties can search
the same world.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

from skytally.common.errors import InputError
from skytally.sim.entities import EASY_TERRAIN, HARD_TERRAIN, Target, TerrainType, Tree
from skytally.sim.route import FlightPlan
from skytally.sim.world import CELL_SIZE_M, CellBuilder, Road, World

_PERSON_CLEARANCE_M = 2.5
_PERSON_RADIUS_M = 0.5
_CANOPY_RADIUS_M = 3.2


@dataclass(frozen=True, kw_only=True)
class SurveyArea:
    """A rectangle whose south-west corner is the site's origin, and its population."""

    size_m: tuple[float, float] = (240.0, 240.0)
    """East and north."""
    person_count: int = 50
    canopy_fraction: float = 0.0
    """The probability that a person is directly under a tree."""
    hard_fraction: float = 0.0
    """The eastern fraction of the area that has the hard terrain type."""

    def __post_init__(self) -> None:
        if min(self.size_m) <= 0:
            raise InputError(f"a survey area's size_m must be positive, got {self.size_m}")

    def fit_plan(self, plan: FlightPlan) -> tuple[FlightPlan, float]:
        """Return `plan` with its lanes across the whole area, and the duration of those lanes in seconds."""
        width_m, length_m = self.size_m
        cos, sin = math.cos(math.radians(plan.heading_deg)), math.sin(math.radians(plan.heading_deg))
        across_m = abs(width_m * cos) + abs(length_m * sin)
        lane_count = math.ceil(round(across_m / plan.lane_spacing_m, 6))
        lane_length_m = abs(width_m * sin) + abs(length_m * cos) + 2 * plan.look_ahead_m
        right_m, forward_m = -lane_count * plan.lane_spacing_m / 2, -lane_length_m / 2
        corner_m = (
            width_m / 2 + right_m * cos + forward_m * sin,
            length_m / 2 - right_m * sin + forward_m * cos,
        )
        plan = replace(plan, lane_length_m=lane_length_m, corner_m=corner_m, start_offset_m=0.0)
        return plan, (lane_count * plan.lane_and_turn_m - math.pi * plan.lane_spacing_m / 2) / plan.speed_m_s


class SurveyWorld(World):
    """The people of `area`, and no other target."""

    def __init__(self, seed: int, area: SurveyArea) -> None:
        super().__init__(seed, hard_from_s=math.inf)
        self._area = area
        self.people = [self._generate_person(index) for index in range(area.person_count)]

    def select_terrain(self, column: int, row: int) -> TerrainType:
        hard_from_m = self._area.size_m[0] * (1 - self._area.hard_fraction)
        is_hard = self._area.hard_fraction > 0 and (column + 0.5) * CELL_SIZE_M >= hard_from_m
        return HARD_TERRAIN if is_hard else EASY_TERRAIN

    def populate_cell(self, builder: CellBuilder, road: Road, column: int, row: int) -> None:
        for person in self.people:
            person_column, person_row = _get_cell_index(person.east_m, person.north_m)
            if max(abs(person_column - column), abs(person_row - row)) <= 1:
                builder.reserve_circle((person.east_m, person.north_m), _PERSON_CLEARANCE_M)
            if (person_column, person_row) != (column, row):
                continue
            builder.cell.targets.append(person)
            random = self.create_random("canopy", person.identity)
            if random.random() < self._area.canopy_fraction:
                intensity = random.uniform(*self.select_terrain(column, row).tree_intensity)
                builder.cell.trees.append(
                    Tree(person.east_m, person.north_m, 2.0, _CANOPY_RADIUS_M, intensity, 0)
                )

    def is_obscured(self, person: Target) -> bool:
        """Return whether a tree crown overlaps `person` when seen from directly above."""
        column, row = _get_cell_index(person.east_m, person.north_m)
        return any(
            math.hypot(tree.east_m - person.east_m, tree.north_m - person.north_m)
            < tree.radius_m + _PERSON_RADIUS_M
            for index in product(range(column - 1, column + 2), range(row - 1, row + 2))
            for tree in self.get_cell(*index).trees
        )

    def _generate_person(self, index: int) -> Target:
        random = self.create_random("survey person", index)
        east_m, north_m = (random.uniform(0, extent_m) for extent_m in self._area.size_m)
        terrain = self.select_terrain(*_get_cell_index(east_m, north_m))
        return Target(
            identity=f"person {index}",
            class_name="person",
            east_m=east_m,
            north_m=north_m,
            heading_rad=random.uniform(0, math.tau),
            intensity=random.uniform(*terrain.person_intensity),
            shape_factor=random.random(),
            is_lying=random.random() < terrain.lying_probability,
        )


def _get_cell_index(east_m: float, north_m: float) -> tuple[int, int]:
    return int(east_m // CELL_SIZE_M), int(north_m // CELL_SIZE_M)
