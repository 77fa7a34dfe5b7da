"""The objects of the simulated world and the parameters of its two terrain types.

An `intensity` is the 8-bit grey value that the camera renders for a surface; white is hot. Headings are
radians clockwise from north.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from skytally.sim.site import Coordinates

UniformRange = tuple[float, float]
"""The lower and upper bounds of a uniform distribution."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """A person or a vehicle. A moving target moves for `motion_window_s` before and after `pass_time_s`."""

    identity: str
    class_name: str
    east_m: float
    north_m: float
    heading_rad: float
    intensity: float
    shape_factor: float
    """In [0, 1). Selects the size and shape."""
    is_lying: bool = False
    speed_m_s: float = 0.0
    pass_time_s: float = 0.0
    motion_window_s: float = 0.0

    def compute_displacement_m(self, time_s: float) -> float:
        """Return the signed distance along the heading from the position at `pass_time_s`."""
        elapsed_s = min(max(time_s - self.pass_time_s, -self.motion_window_s), self.motion_window_s)
        return self.speed_m_s * elapsed_s

    def compute_position_m(self, time_s: float) -> tuple[float, float, float]:
        """Return the position at `time_s` in metres east, north and above the ground."""
        displacement_m = self.compute_displacement_m(time_s)
        return (
            self.east_m + displacement_m * math.sin(self.heading_rad),
            self.north_m + displacement_m * math.cos(self.heading_rad),
            0.0,
        )


@dataclass(frozen=True, slots=True)
class Building:
    east_m: float
    north_m: float
    heading_rad: float
    size_m: tuple[float, float, float]
    """Width, length, and height to the eaves."""
    intensity: float


@dataclass(frozen=True, slots=True)
class Tree:
    east_m: float
    north_m: float
    height_m: float
    radius_m: float
    intensity: float
    texture_index: int


@dataclass(frozen=True, slots=True)
class GroundPatch:
    """A polygon on the ground plane: a field, a rock, bare soil or a road surface."""

    polygon: Coordinates
    intensity: float
    roughness: float = 1.0
    """The gain of the noise texture."""


@dataclass(slots=True)
class TerrainCell:
    """One square grid cell and its contents, which may extend into adjacent cells but no further."""

    base: GroundPatch
    furrows: Coordinates
    soil: list[GroundPatch] = field(default_factory=list)
    """Rendered with distorted edges, whereas `paving` and `rocks` have sharp edges."""
    paving: list[GroundPatch] = field(default_factory=list)
    rocks: list[GroundPatch] = field(default_factory=list)
    buildings: list[Building] = field(default_factory=list)
    trees: list[Tree] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)


def transform_to_world(points_m: Coordinates, position_m: Coordinates, heading_rad: float) -> Coordinates:
    """Transform `points_m` from an object's body frame (right, forward, up) to world coordinates."""
    cos, sin = math.cos(heading_rad), math.sin(heading_rad)
    return np.asarray(points_m @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) + position_m)


@dataclass(frozen=True, kw_only=True)
class TerrainType:
    """The distributions from which a cell's contents are drawn."""

    ground_intensity: UniformRange
    roughness: UniformRange
    furrow_probability: float
    building_probability: float

    person_intensity: UniformRange
    lying_probability: float
    """For a person who is not walking."""
    warm_vehicle_intensity: UniformRange
    cold_vehicle_intensity: UniformRange

    rock_count: tuple[int, int]
    rock_radius_m: UniformRange
    rock_intensity_offset: UniformRange
    rock_margin_m: float
    """The minimum distance from the cell's edges, because the camera also sees into the adjacent lanes."""

    tree_cluster_count: tuple[int, int]
    tree_radius_m: UniformRange
    tree_intensity: UniformRange
    trees_occlude_targets: bool


EASY_TERRAIN = TerrainType(
    ground_intensity=(88, 118),
    roughness=(0.7, 1.2),
    furrow_probability=0.5,
    building_probability=0.55,
    person_intensity=(215, 250),
    lying_probability=0,
    warm_vehicle_intensity=(175, 215),
    cold_vehicle_intensity=(38, 55),
    rock_count=(0, 3),
    rock_radius_m=(0.6, 1.3),
    rock_intensity_offset=(20, 55),
    rock_margin_m=0,
    tree_cluster_count=(2, 4),
    tree_radius_m=(1.0, 2.6),
    tree_intensity=(100, 135),
    trees_occlude_targets=False,
)
"""Cool, open farmland. The starter detector is trained on it, so a change here changes its training set."""

HARD_TERRAIN = TerrainType(
    ground_intensity=(152, 166),
    roughness=(1.5, 2),
    furrow_probability=0,
    building_probability=0,
    person_intensity=(172, 190),
    lying_probability=0.7,
    warm_vehicle_intensity=(155, 170),
    cold_vehicle_intensity=(140, 155),
    rock_count=(24, 32),
    rock_radius_m=(0.25, 0.7),
    rock_intensity_offset=(50, 100),
    rock_margin_m=9,
    tree_cluster_count=(6, 8),
    tree_radius_m=(1.6, 3.4),
    tree_intensity=(115, 145),
    trees_occlude_targets=True,
)
"""Sunlit woodland near body temperature, with hot boulders the size of a person."""
