"""Plan one sortie over the largest gaps, as a QGroundControl .plan for the pilot to review.

- With terrain, altitudes are above sea level and follow the ground along every leg, transits included.
  Without terrain there is no plan, unless the user states that the ground is flat.
- The route ends above the take-off point. It has no return-to-launch item, whose altitude ignores terrain.
- Nothing is sent to an aircraft.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely
from msgspec import Struct
from msgspec.structs import replace
from shapely.affinity import rotate
from shapely.ops import nearest_points

from skytally.common.errors import InputError
from skytally.coverage.result import DEFAULT_ROUTE_LENGTH_M, MIN_PLAN_HEIGHT_M, Gap
from skytally.coverage.sortie import Sortie
from skytally.geo.coordinates import LatLon, compute_offset_m, offset_position
from skytally.geo.elevation import ElevationModel
from skytally.geo.search_limits import SearchLimits, compute_search_limits
from skytally.schema.pose import CameraModel

MAX_DEFAULT_HEIGHT_M = 120.0
MAX_WAYPOINT_COUNT = 450
"""Below the mission storage of small ArduPilot and PX4 boards."""
MAX_SPEED_M_S = 8.0
OVERLAP_FRACTION = 0.2
"""Of adjacent lanes, and at least of consecutive frames."""
MIN_CLEARANCE_M = 25.0
CORRIDOR_HALF_WIDTH_M = 15.0
"""The route clears all ground within this distance by MIN_CLEARANCE_M, or by its height if that is less."""

_SAMPLE_STEP_M = 5.0
_ALTITUDE_TOLERANCE_M = 3.0
_STENCIL_M = np.outer(
    np.linspace(0, CORRIDOR_HALF_WIDTH_M + _SAMPLE_STEP_M, 4),
    np.exp(1j * np.linspace(0, math.tau, 16, False)),
).ravel()
_MAV_FRAME_GLOBAL, _MAV_FRAME_MISSION, _MAV_FRAME_GLOBAL_RELATIVE_ALT = 0, 2, 3
_MAV_CMD_NAV_WAYPOINT, _MAV_CMD_NAV_TAKEOFF, _MAV_CMD_DO_CHANGE_SPEED = 16, 22, 178

Lane = tuple[complex, complex]
"""Its ends, as offsets from the take-off point."""


@dataclass(frozen=True, kw_only=True)
class MissionSettings:
    """The pilot's choices."""

    height_m: float | None = None
    """Above ground. If None, the median height of the last sortie."""
    max_length_m: float = DEFAULT_ROUTE_LENGTH_M
    is_ground_flat: bool = False
    """The user's statement, which permits a plan without terrain."""


class Waypoint(NamedTuple):
    offset_m: complex
    """From the take-off point, north + j × east."""
    altitude_m: float


class Mission(Struct, frozen=True, kw_only=True):
    """A route from `home` over gaps and back."""

    home: LatLon
    home_elevation_m: float | None
    """None if altitudes are relative to the take-off point, and not above sea level."""
    waypoints: list[Waypoint]
    height_m: float
    speed_m_s: float
    lane_spacing_m: float
    gap_numbers: list[int]
    """The gaps that the route completes."""
    partial_gap_number: int | None

    @property
    def length_m(self) -> float:
        """The horizontal length of the route."""
        return _compute_length_m(self.waypoints)


def plan_mission(
    gaps: Sequence[Gap], sorties: Sequence[Sortie], terrain: ElevationModel | None, settings: MissionSettings
) -> Mission:
    """Return a route over `gaps`, in order, until it reaches its length limit or MAX_WAYPOINT_COUNT.

    The camera and the take-off point are those of the last of `sorties` that has a view, preferring a real
    one. Raise InputError if there is nothing to fly, or no safe altitude can be computed.
    """
    if not gaps:
        raise InputError("cannot write a plan: there is no gap; raise --min-pod, or omit the .plan output")
    if terrain is None and not settings.is_ground_flat:
        raise InputError(
            "a plan needs --terrain to keep its height above the ground; "
            "pass --flat-ground only if no ground on the route is higher than the take-off point"
        )
    candidates = [sortie for sortie in sorties if sortie.track.heights_m and not sortie.no_pod_reason]
    sortie = max(reversed(candidates), key=lambda candidate: not candidate.header.simulated, default=None)
    if sortie is None or sortie.track.home is None:
        raise InputError("cannot write a plan: no verified flight has logged its camera's view of the ground")
    home, height_m = sortie.track.home, settings.height_m or _get_flown_height_m(sortie)
    limits = _compute_limits(sortie, height_m)
    lane_spacing_m = (1 - OVERLAP_FRACTION) * limits.max_lane_spacing_m
    router = _Router(home, terrain, height_m, settings.max_length_m)
    gap_numbers, partial_gap_number = [], None
    for gap in gaps:
        lanes, is_whole_gap = _build_lanes(gap, home, lane_spacing_m, settings.max_length_m)
        flown_count = router.add_lanes(lanes)
        if flown_count and gap.cause == "too_high" and settings.height_m is None:
            raise InputError(
                f"gap {gap.number} was flown too high to detect a person; "
                f"pass a --plan-height-m below the {height_m:.0f} m of flight {sortie.header.flight_id}"
            )
        if is_whole_gap and flown_count == len(lanes):
            gap_numbers.append(gap.number)
        elif flown_count:
            partial_gap_number = gap.number
            break
    if not gap_numbers and partial_gap_number is None:
        raise InputError(
            f"no gap can be flown within {settings.max_length_m:,.0f} m and {MAX_WAYPOINT_COUNT} waypoints "
            f"from the take-off point {home[0]:.5f}, {home[1]:.5f}; raise --plan-length-m"
        )
    return Mission(
        home=home,
        home_elevation_m=float(terrain.get_elevations_m(*home)) if terrain else None,
        waypoints=router.build_route(),
        height_m=height_m,
        speed_m_s=min(MAX_SPEED_M_S, (1 - OVERLAP_FRACTION) * limits.max_ground_speed_m_s),
        lane_spacing_m=lane_spacing_m,
        gap_numbers=gap_numbers,
        partial_gap_number=partial_gap_number,
    )


def describe_mission(mission: Mission, gap_count: int) -> str:
    """Return what the pilot must know of `mission`, which was planned for `gap_count` gaps."""
    datum = (
        "the take-off point, with the ground ASSUMED FLAT"
        if mission.home_elevation_m is None
        else "the terrain or more, as altitudes above sea level"
    )
    partial_text = f" and part of gap {mission.partial_gap_number}" if mission.partial_gap_number else ""
    return (
        f"The plan flies {len(mission.gap_numbers)} of {gap_count} gaps{partial_text}: "
        f"{mission.length_m / 1000:.1f} km at {mission.speed_m_s:.1f} m/s, in lanes "
        f"{mission.lane_spacing_m:.0f} m apart, {mission.height_m:.0f} m above {datum}. It starts and ends "
        f"above {mission.home[0]:.5f}, {mission.home[1]:.5f}. "
        "The pilot must check it for trees, wires, airspace, battery and the failsafe altitude."
    )


def build_plan_document(mission: Mission, description: str = "") -> dict[str, Any]:
    """Return `mission` in QGroundControl's plan format, for a multirotor with a generic autopilot."""
    frame = _MAV_FRAME_GLOBAL_RELATIVE_ALT if mission.home_elevation_m is None else _MAV_FRAME_GLOBAL
    commands: list[tuple[int, int, list[float | None]]] = [
        (
            _MAV_CMD_NAV_WAYPOINT if index else _MAV_CMD_NAV_TAKEOFF,
            frame,
            [0, 0, 0, None, *offset_position(mission.home, offset_m), math.ceil(altitude_m * 10) / 10],
        )
        for index, (offset_m, altitude_m) in enumerate(mission.waypoints)
    ]
    speed_m_s = round(mission.speed_m_s, 2)
    commands.insert(1, (_MAV_CMD_DO_CHANGE_SPEED, _MAV_FRAME_MISSION, [1, speed_m_s, -1, 0, 0, 0, 0]))
    return {
        "fileType": "Plan",
        "version": 1,
        "groundStation": "Skytally",
        "description": description,  # QGroundControl ignores an unknown key
        "geoFence": {"version": 2, "circles": [], "polygons": []},
        "rallyPoints": {"version": 2, "points": []},
        "mission": {
            "version": 2,
            "firmwareType": 0,
            "vehicleType": 2,
            "cruiseSpeed": speed_m_s,
            "hoverSpeed": speed_m_s,
            "plannedHomePosition": [*mission.home, round(mission.home_elevation_m or 0, 1)],
            "items": [
                {
                    "type": "SimpleItem",
                    "doJumpId": number,
                    "command": command,
                    "frame": item_frame,
                    "params": parameters,
                    "autoContinue": True,
                }
                for number, (command, item_frame, parameters) in enumerate(commands, 1)
            ],
        },
    }


def _get_flown_height_m(sortie: Sortie) -> float:
    height_m = statistics.median(sortie.track.heights_m)
    if not MIN_PLAN_HEIGHT_M <= height_m <= MAX_DEFAULT_HEIGHT_M:
        raise InputError(
            f"flight {sortie.header.flight_id} flew at {height_m:.0f} m, and a plan repeats only "
            f"{MIN_PLAN_HEIGHT_M:g} to {MAX_DEFAULT_HEIGHT_M:g} m; pass --plan-height-m"
        )
    return height_m


def _compute_limits(sortie: Sortie, height_m: float) -> SearchLimits:
    """Return the limits of the camera of `sortie` at its last zoom, and its median frame rate."""
    view, lens, frame_rates = sortie.track.last_view, sortie.header.lens, sortie.track.frame_rates
    if view and frame_rates and (hfov_deg := view.pose.hfov_deg or (lens and lens.hfov_deg)):
        camera_model = replace(lens, hfov_deg=hfov_deg) if lens else CameraModel(hfov_deg)
        if limits := compute_search_limits(camera_model, view.size, height_m, statistics.median(frame_rates)):
            return limits
    raise InputError(f"cannot write a plan: flight {sortie.header.flight_id} has no footprint or frame rate")


def _build_lanes(gap: Gap, home: LatLon, max_spacing_m: float, max_route_m: float) -> tuple[list[Lane], bool]:
    """Return parallel lanes along the long axis of `gap`, and whether they span all of it.

    Of a gap too large for a route of `max_route_m`, only the part nearest to `home` is kept.
    """

    def project_ring(ring: list[LatLon]) -> list[tuple[float, float]]:
        return [
            (offset_m.real, offset_m.imag) for offset_m in (compute_offset_m(home, point) for point in ring)
        ]

    parts = [
        shapely.Polygon(project_ring(shell), [*map(project_ring, holes)]) for shell, *holes in gap.polygons
    ]
    area = shapely.union_all([part.buffer(0) for part in parts])
    is_whole_gap = area.area <= max_spacing_m * max_route_m
    if not is_whole_gap:
        nearest_point = nearest_points(area, shapely.Point(0, 0))[0]
        area = area.intersection(nearest_point.buffer(max_route_m / 10))
    corners = shapely.get_coordinates(shapely.oriented_envelope(area)) @ (1, 1j)
    long_side = max(np.diff(corners), key=abs)
    direction = complex(long_side / abs(long_side))
    aligned_area = rotate(area, -np.angle(direction), (0, 0), use_radians=True)
    start_m, left_m, end_m, right_m = aligned_area.bounds
    edges_m = np.linspace(left_m, right_m, math.ceil((right_m - left_m) / max_spacing_m) + 1).tolist()
    lanes = []
    for low_m, high_m in pairwise(edges_m):
        if (strip := aligned_area.intersection(shapely.box(start_m, low_m, end_m, high_m))).is_empty:
            continue
        first_m, _, last_m, _ = strip.bounds
        centre_m = (low_m + high_m) / 2
        lanes.append((complex(first_m, centre_m) * direction, complex(last_m, centre_m) * direction))
    return lanes, is_whole_gap


class _Router:
    """Extends a route lane by lane, while the return to the take-off point stays within the limits."""

    def __init__(
        self, home: LatLon, terrain: ElevationModel | None, height_m: float, max_length_m: float
    ) -> None:
        self._home, self._terrain, self._height_m, self._max_length_m = home, terrain, height_m, max_length_m
        self._waypoints = self._build_leg(0j, 0j)[:1]

    def add_lanes(self, lanes: list[Lane]) -> int:
        """Add `lanes`, from the nearer side, until a limit is reached. Return the number added."""
        position_m = self._waypoints[-1].offset_m
        if min(abs(end - position_m) for end in lanes[-1]) < min(abs(end - position_m) for end in lanes[0]):
            lanes = lanes[::-1]
        for index, lane in enumerate(lanes):
            position_m = self._waypoints[-1].offset_m
            start_m, end_m = lane if abs(lane[0] - position_m) <= abs(lane[1] - position_m) else lane[::-1]
            added_length_m = abs(start_m - position_m) + abs(end_m - start_m) + abs(end_m)
            if _compute_length_m(self._waypoints) + added_length_m > self._max_length_m:
                return index
            added = [*self._build_leg(position_m, start_m)[1:], *self._build_leg(start_m, end_m)[1:]]
            if len(self._waypoints) + len(added) + len(self._build_leg(end_m, 0j)) > MAX_WAYPOINT_COUNT:
                return index
            self._waypoints += added
        return len(lanes)

    def build_route(self) -> list[Waypoint]:
        """Return the waypoints so far, and the return leg."""
        return self._waypoints + self._build_leg(self._waypoints[-1].offset_m, 0j)[1:]

    def _build_leg(self, start_m: complex, end_m: complex) -> list[Waypoint]:
        """Return waypoints, ends included, between which a straight flight keeps the height and clearance."""
        if self._terrain is None:
            return [Waypoint(start_m, self._height_m), Waypoint(end_m, self._height_m)]
        offsets_m = np.linspace(start_m, end_m, int(abs(end_m - start_m) / _SAMPLE_STEP_M) + 2)
        elevations_m = self._terrain.get_offset_elevations_m(self._home, np.add.outer(offsets_m, _STENCIL_M))
        if (is_unknown := np.isnan(elevations_m).any(axis=1)).any():
            lat_deg, lon_deg = offset_position(self._home, offsets_m[is_unknown].item(0))
            raise InputError(
                f"cannot write a plan: --terrain has no elevation near {lat_deg:.5f}, {lon_deg:.5f}, "
                "which is on the route; pass terrain that covers the gaps and the take-off point"
            )
        min_altitudes_m = np.maximum(
            elevations_m[:, 0] + self._height_m,
            elevations_m.max(axis=1) + min(MIN_CLEARANCE_M, self._height_m),
        )
        # The long steps make the simplification's perpendicular distance a vertical one.
        index_scale = 1e6
        profile = shapely.linestrings(np.arange(len(offsets_m)) * index_scale, min_altitudes_m)
        vertices = shapely.get_coordinates(
            shapely.simplify(profile, _ALTITUDE_TOLERANCE_M, preserve_topology=False)
        )
        return [
            Waypoint(offsets_m.item(round(scaled_index / index_scale)), altitude_m + _ALTITUDE_TOLERANCE_M)
            for scaled_index, altitude_m in vertices.tolist()
        ]


def _compute_length_m(waypoints: Sequence[Waypoint]) -> float:
    return sum(abs(end.offset_m - start.offset_m) for start, end in pairwise(waypoints))
