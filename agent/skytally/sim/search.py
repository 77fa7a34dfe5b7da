"""The `search` scenario: a slow reference pass over the crew, then the lanes over nearly empty ground."""

import math
from dataclasses import replace
from random import Random

from skytally.sim.entities import EASY_TERRAIN, Target
from skytally.sim.route import LANE_SPACING_M, SPEED_M_S, CameraPose, Route
from skytally.sim.world import SEARCH_AREA_ROWS, CellBuilder, Road, World

REFERENCE_PASS_DURATION_S = 12.0
HARD_TERRAIN_START_FRACTION = 0.8
"""Of the flight's duration."""

_CREW_CELL = (0, -1)
CREW_POSITION_M = (LANE_SPACING_M / 2, -14.0)
"""The crew stands south of this position, so the aircraft loses sight of them before the pass ends."""

_CREW_OFFSETS_M = [(east_m, north_m) for east_m in (-5.4, -1.8, 1.8, 5.4) for north_m in (-4, -8)]
CREW_COUNT = len(_CREW_OFFSETS_M)
_PASS_SPEED_M_S = 2.2
_PASS_END_ROUTE_TIME_S = -1.8
"""The time on the lanes' route at which the crew is near the bottom edge of the image."""
_SWEEP_AMPLITUDE_M = 11.0
_SWEEP_PERIOD_S = 8.0
_LANES_PER_PERSON = 2


class SearchRoute(Route):
    """Flies slowly over the crew while sweeping sideways, so that they cross the whole image."""

    def compute_planned_pose(self, time_s: float) -> CameraPose:
        pose = super().compute_planned_pose(_compute_route_time_s(time_s))
        if time_s >= REFERENCE_PASS_DURATION_S:
            return pose
        sweep_m = _SWEEP_AMPLITUDE_M * math.sin(math.tau * time_s / _SWEEP_PERIOD_S)
        return replace(pose, east_m=pose.east_m + sweep_m)


class SearchWorld(World):
    """The crew stands south of the first lane. Every second lane has one person, and there is no vehicle."""

    def __init__(self, seed: int, duration_s: float) -> None:
        super().__init__(seed, _compute_route_time_s(HARD_TERRAIN_START_FRACTION * duration_s))

    def populate_cell(self, builder: CellBuilder, road: Road, column: int, row: int) -> None:
        person_row = self.create_random("person", column).choice(SEARCH_AREA_ROWS)
        if (column, row) == _CREW_CELL:
            for target in _generate_crew(self.create_random("crew")):
                builder.reserve_circle((target.east_m, target.north_m), radius_m=2.5)
                builder.cell.targets.append(target)
        elif column > 0 and column % _LANES_PER_PERSON == 1 and row == person_row:
            builder.add_person(can_walk=False)


def _compute_route_time_s(time_s: float) -> float:
    """Convert flight time to the time at which the lanes' route, at constant speed, is at the same point."""
    since_pass_s = time_s - REFERENCE_PASS_DURATION_S
    return _PASS_END_ROUTE_TIME_S + since_pass_s * (_PASS_SPEED_M_S / SPEED_M_S if since_pass_s < 0 else 1)


def _generate_crew(random: Random) -> list[Target]:
    """Return CREW_COUNT people who stand in two rows beside the reference position."""
    return [
        Target(
            identity=f"crew {index}",
            class_name="person",
            east_m=CREW_POSITION_M[0] + east_m,
            north_m=CREW_POSITION_M[1] + north_m,
            heading_rad=random.uniform(0, math.tau),
            intensity=random.uniform(*EASY_TERRAIN.person_intensity),
            shape_factor=random.random(),
        )
        for index, (east_m, north_m) in enumerate(_CREW_OFFSETS_M)
    ]
