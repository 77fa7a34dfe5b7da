"""The lawnmower search pattern: the aircraft's true pose and the pose that its sensors measure.

Lanes run alternately along and against the plan's heading, each to the right of the previous one. Every value
is a closed-form function of time, so any instant can be computed without simulating the earlier ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from skytally.common.errors import InputError
from skytally.schema.pose import Attitude, CameraModel, Pose
from skytally.sim.site import FLAT_SITE, Site

CAMERA_MODEL = CameraModel(hfov_deg=33.0, mount_pitch_deg=-60.0)
SPEED_M_S = 15.0
LANE_SPACING_M = 40.0
LANE_LENGTH_M = 160.0
MIN_HEIGHT_M = 20.0
"""Clears the trees, the buildings and the relief that the elevation raster lacks."""

_MAX_BANK_DEG = 25.0

_NoiseParameters = tuple[float, float]
"""A standard deviation and a period in seconds."""


@dataclass(frozen=True, kw_only=True)
class FlightPlan:
    """The geometry of one sortie. Raises InputError for a value out of range."""

    height_m: float = 70.0
    """Above the mapped ground below the aircraft, or above its highest point if not `follows_terrain`."""
    follows_terrain: bool = True
    speed_m_s: float = SPEED_M_S
    lane_spacing_m: float = LANE_SPACING_M
    lane_length_m: float = LANE_LENGTH_M
    heading_deg: float = 0.0
    """Of the first lane."""
    corner_m: tuple[float, float] = (0.0, 0.0)
    """East and north. The first lane starts half a lane spacing to the right of this point."""
    start_offset_m: float = -21.0
    """The distance along the first lane at time 0."""
    camera_pitch_deg: float = CAMERA_MODEL.mount_pitch_deg
    has_rangefinder: bool = False
    """Whether poses include the measured height above ground."""
    sortie_index: int = 0
    """Selects the turbulence and the sensor error, but not the world."""

    def __post_init__(self) -> None:
        if self.height_m < MIN_HEIGHT_M:
            raise InputError(
                f"a flight plan's height_m must be at least {MIN_HEIGHT_M:g}, got {self.height_m}"
            )
        for name in ("speed_m_s", "lane_spacing_m", "lane_length_m"):
            if getattr(self, name) <= 0:
                raise InputError(f"a flight plan's {name} must be positive, got {getattr(self, name)}")

    @property
    def look_ahead_m(self) -> float:
        """The distance ahead of the aircraft at which the optical axis meets level ground."""
        return self.height_m / math.tan(math.radians(-self.camera_pitch_deg))

    @property
    def lane_and_turn_m(self) -> float:
        return self.lane_length_m + math.pi * (self.lane_spacing_m / 2)


DEFAULT_PLAN = FlightPlan()


@dataclass(frozen=True, slots=True)
class CameraPose:
    """The camera's position in world coordinates, and the attitudes of the aircraft and the camera."""

    east_m: float
    north_m: float
    altitude_m: float
    aircraft: Attitude
    camera: Attitude

    def to_geodetic(self, site: Site = FLAT_SITE, takeoff_elevation_m: float = 0.0) -> Pose:
        """Convert to the pose that an autopilot reports, rounded to the resolution of real telemetry."""
        lat_deg, lon_deg = site.convert_to_lat_lon(self.east_m, self.north_m)
        return Pose(
            lat_deg=round(lat_deg, 7),
            lon_deg=round(lon_deg, 7),
            height_m=round(self.altitude_m - takeoff_elevation_m, 2),
            home=site.home_deg,
            aircraft=_round_attitude(self.aircraft),
            gimbal=_round_attitude(self.camera),
        )


def compute_pass_time_s(east_m: float, north_m: float) -> float:
    """Return the flight time at which a ground point crosses the image's centre row, in `DEFAULT_PLAN`.

    A point beyond the end of a lane is clamped to that end.
    """
    lane_index = math.floor(east_m / LANE_SPACING_M)
    along_m = min(max(LANE_LENGTH_M - north_m if lane_index % 2 else north_m, 0), LANE_LENGTH_M)
    plan = DEFAULT_PLAN
    return (lane_index * plan.lane_and_turn_m + along_m - plan.look_ahead_m - plan.start_offset_m) / SPEED_M_S


class SmoothNoise:
    """Smooth noise: a sum of sinusoids with standard deviation `std_dev` and periods near `period_s`."""

    def __init__(self, random: Random, std_dev: float, period_s: float) -> None:
        self._sinusoids = [
            (math.tau / period_s * random.uniform(0.4, 2), random.uniform(0, math.tau)) for _ in range(4)
        ]
        self._amplitude = std_dev * math.sqrt(2 / len(self._sinusoids))

    def __call__(self, time_s: float) -> float:
        return self._amplitude * sum(math.sin(rate * time_s + phase) for rate, phase in self._sinusoids)


class _PoseNoise:
    """Smooth noise on each of a pose's six degrees of freedom."""

    def __init__(
        self,
        random: Random,
        *,
        position_m: _NoiseParameters,
        height_m: _NoiseParameters,
        yaw_deg: _NoiseParameters,
        tilt_deg: _NoiseParameters,
    ) -> None:
        axes = (position_m, position_m, height_m, yaw_deg, tilt_deg, tilt_deg)
        self._signals = [SmoothNoise(random, *parameters) for parameters in axes]

    def perturb_pose(self, pose: CameraPose, time_s: float) -> CameraPose:
        east, north, up, yaw, pitch, roll = (signal(time_s) for signal in self._signals)
        aircraft, camera = (
            Attitude((attitude.yaw_deg + yaw) % 360, attitude.pitch_deg + pitch, attitude.roll_deg + roll)
            for attitude in (pose.aircraft, pose.camera)
        )
        return CameraPose(pose.east_m + east, pose.north_m + north, pose.altitude_m + up, aircraft, camera)


class Route:
    """The trajectory of `plan` with seeded turbulence and sensor error.

    `get_base_elevation_m` maps metres east and north to the elevation above which the plan's height is flown.
    """

    def __init__(
        self,
        seed: int,
        plan: FlightPlan = DEFAULT_PLAN,
        get_base_elevation_m: Callable[[float, float], float] = FLAT_SITE.get_mapped_elevation_m,
    ) -> None:
        self._plan, self._get_base_elevation_m = plan, get_base_elevation_m
        sortie_suffix = f" {plan.sortie_index}" if plan.sortie_index else ""
        random = Random(f"route {seed}{sortie_suffix}")  # frozen: another string gives different flights
        self._turbulence = _PoseNoise(
            random, position_m=(0.4, 9), height_m=(0.6, 12), yaw_deg=(0.7, 6), tilt_deg=(0.3, 3)
        )
        # Sensor error is mostly slow drift, so averaging many observations does not remove it.
        self._sensor_error = _PoseNoise(
            random, position_m=(1.2, 40), height_m=(0.7, 30), yaw_deg=(1.5, 20), tilt_deg=(0.5, 5)
        )
        self.rangefinder_error_m = SmoothNoise(random, 0.3, 2)

    def compute_planned_pose(self, time_s: float) -> CameraPose:
        """Return the pose at `time_s` without turbulence, over ground at elevation 0."""
        return _compute_lane_pose(self._plan, time_s)

    def compute_true_pose(self, time_s: float) -> CameraPose:
        """Return the pose from which the frame at `time_s` is rendered."""
        pose = self.compute_planned_pose(time_s)
        altitude_m = pose.altitude_m + self._get_base_elevation_m(pose.east_m, pose.north_m)
        return self._turbulence.perturb_pose(replace(pose, altitude_m=altitude_m), time_s)

    def compute_measured_pose(self, time_s: float) -> CameraPose:
        """Return the true pose at `time_s` plus sensor error."""
        return self._sensor_error.perturb_pose(self.compute_true_pose(time_s), time_s)


def _compute_lane_pose(plan: FlightPlan, time_s: float) -> CameraPose:
    distance_m, turn_radius_m = plan.start_offset_m + plan.speed_m_s * time_s, plan.lane_spacing_m / 2
    lane_index = max(math.floor(distance_m / plan.lane_and_turn_m), 0)
    along_m = distance_m - lane_index * plan.lane_and_turn_m
    turn_rad = max(along_m - plan.lane_length_m, 0) / turn_radius_m
    right_m = (lane_index + 0.5) * plan.lane_spacing_m + turn_radius_m * (1 - math.cos(turn_rad))
    forward_m = min(along_m, plan.lane_length_m) + turn_radius_m * math.sin(turn_rad)
    yaw_deg, roll_deg = math.degrees(turn_rad), _MAX_BANK_DEG * math.sin(turn_rad)
    if lane_index % 2:
        forward_m, yaw_deg, roll_deg = plan.lane_length_m - forward_m, 180 - yaw_deg, -roll_deg
    cos, sin = math.cos(math.radians(plan.heading_deg)), math.sin(math.radians(plan.heading_deg))
    east_m = plan.corner_m[0] + right_m * cos + forward_m * sin
    north_m = plan.corner_m[1] - right_m * sin + forward_m * cos
    yaw_deg += plan.heading_deg
    aircraft, camera = Attitude(yaw_deg, -8.0, roll_deg), Attitude(yaw_deg, plan.camera_pitch_deg)
    return CameraPose(east_m, north_m, plan.height_m, aircraft, camera)


def _round_attitude(attitude: Attitude) -> Attitude:
    return Attitude(round(attitude.yaw_deg, 2), round(attitude.pitch_deg, 2), round(attitude.roll_deg, 2))
