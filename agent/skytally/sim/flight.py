"""The simulated flight as a frame source.

A frame is a pure function of the flight's parameters and the frame number. The agent receives the image, the
noisy measured pose and the ground-truth boxes; identities, true positions and true coverage are for tests.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from skytally.camera.source import CapturedFrame, Image
from skytally.common.errors import InputError
from skytally.schema.pose import CameraModel, Pose
from skytally.sim.pinhole import DEFAULT_CAMERA, CameraSettings, PinholeCamera
from skytally.sim.route import DEFAULT_PLAN, FlightPlan, Route
from skytally.sim.scene import SceneRenderer, VisibleTarget
from skytally.sim.search import CREW_POSITION_M, SearchRoute, SearchWorld
from skytally.sim.site import FLAT_SITE, Coordinates, LatLon, Site
from skytally.sim.surface import FlatSurface, Surface, TerrainSurface, drape_points
from skytally.sim.survey import SurveyArea, SurveyWorld
from skytally.sim.world import World

FRAMES_PER_S = round(DEFAULT_CAMERA.frames_per_s)
DEFAULT_FRAME_COUNT = 900
"""One lane over easy terrain and one over hard terrain."""
_DEFAULT_DURATIONS_S = {"dense": DEFAULT_FRAME_COUNT / FRAMES_PER_S, "search": 120.0}
_MIN_DEPRESSION_DEG = 15.0
"""Of the image's top edge. It bounds the ground in view, which is rendered at a fixed resolution."""
_MAX_ROUTE_SAMPLE_COUNT = 4000


@dataclass(frozen=True, slots=True)
class SurveyPerson:
    """The ground truth of one person in a survey, whether or not any frame contains them."""

    identity: str
    lat_deg: float
    lon_deg: float
    is_obscured: bool
    """Under a tree crown. Occlusion by terrain depends on the view: see `SimulatedFlight.count_views`."""


class SimulatedFlight:
    """A source of the frames `first_number` to `frames`, inclusive, of the flight that `seed` selects.

    With `paced`, frames are produced in real time and a slow consumer skips some, as with a live camera.
    `scenario` is "dense", with targets in most frames, "search", or a `SurveyArea`; it sets the default of
    `frames`. Raises InputError if `frames` is less than 1, the camera sees too near the horizon, or the
    flight does not fit the terrain of `site`.
    """

    name = "sim"
    simulated = True

    def __init__(
        self,
        seed: int = 0,
        frames: int | None = None,
        paced: bool = False,
        first_number: int = 1,
        scenario: str | SurveyArea = "dense",
        *,
        site: Site = FLAT_SITE,
        plan: FlightPlan = DEFAULT_PLAN,
        camera: CameraSettings = DEFAULT_CAMERA,
    ) -> None:
        _validate_view(plan, camera)
        plan, default_duration_s = _fit_plan(plan, scenario)
        frames = math.ceil(default_duration_s * camera.frames_per_s) if frames is None else frames
        if frames < 1:
            raise InputError(f"a simulated flight needs at least 1 frame, got frames={frames}")
        self.live = paced
        self.length: int | None = frames
        self.lens: CameraModel | None = CameraModel(camera.hfov_deg, plan.camera_pitch_deg)
        self.site, self._plan, self._camera = site, plan, camera
        self._frame_numbers = range(first_number, frames + 1)
        duration_s = frames / camera.frames_per_s
        self._route, self._surface = _create_route_and_surface(seed, scenario, site, plan, duration_s)
        takeoff_m = site.convert_to_world(*site.home_deg or site.origin_deg)
        site.get_mapped_elevation_m(*takeoff_m)  # raises outside the raster
        self._takeoff_elevation_m = self._surface.compute_elevation_m(*takeoff_m)
        self._world = _create_world(seed, scenario, duration_s)
        self._renderer = SceneRenderer(seed, self._world, site, self._surface, camera)
        self._latest_sightings: dict[int, list[VisibleTarget]] = {}
        self._closed = threading.Event()

    @property
    def reference_position(self) -> LatLon:
        """The position beside the crew of the `search` scenario."""
        return self.site.convert_to_lat_lon(*CREW_POSITION_M)

    def __iter__(self) -> Iterator[CapturedFrame]:
        if self.live:
            yield from self._iterate_paced()
        else:
            yield from self.read_frames(self._frame_numbers)

    @property
    def times_s(self) -> NDArray[np.float64]:
        """Each frame's capture time, indexed by frame number - 1."""
        return np.arange(self._frame_numbers[-1]) / self._camera.frames_per_s

    @property
    def key_frame_numbers(self) -> NDArray[np.int64]:
        """All frame numbers: no frame depends on another."""
        return np.arange(1, self._frame_numbers.stop)

    def get_pose(self, number: int) -> Pose:
        """Return the measured pose of frame `number`."""
        return self._measure_pose(self._compute_frame_time_s(number))

    def read_frames(self, numbers: Iterable[int]) -> Iterator[CapturedFrame]:
        """Yield the frames with the ascending `numbers`, up to the end of the flight."""
        for number in numbers:
            if self._closed.is_set() or number >= self._frame_numbers.stop:
                return
            yield self.capture(number)

    def close(self) -> None:
        """Stop the iteration. Safe to call from any thread."""
        self._closed.set()

    def capture(self, number: int) -> CapturedFrame:
        """Render frame `number` (1-based), with its measured pose and ground-truth boxes."""
        image, targets = self._render_frame(number)
        self._latest_sightings = {number: targets}
        time_s = self._compute_frame_time_s(number)
        pose = self._measure_pose(time_s)
        return CapturedFrame(image, number, time_s, pose=pose, truth=[target.mark for target in targets])

    def sightings(self, number: int) -> list[VisibleTarget]:
        """Return the targets in frame `number` with their true positions, in the order of its `truth`."""
        targets = self._latest_sightings.get(number)
        return self._render_frame(number)[1] if targets is None else targets

    def list_people(self) -> list[SurveyPerson]:
        """Return every person of a survey. The other scenarios are unbounded, and return an empty list."""
        if not isinstance(world := self._world, SurveyWorld):
            return []
        return [
            SurveyPerson(
                person.identity,
                *self.site.convert_to_lat_lon(person.east_m, person.north_m),
                world.is_obscured(person),
            )
            for person in world.people
        ]

    def count_views(
        self,
        points_m: Coordinates,
        frame_numbers: Iterable[int] | None = None,
        max_range_ratio: float = math.inf,
    ) -> NDArray[np.int_]:
        """Return the number of frames in whose image each ground point lies without terrain in between.

        `points_m` has rows of metres east and north of the site's origin. The default is every frame.
        A view does not count if its horizontal range exceeds `max_range_ratio` × the height above ground.
        """
        ground_m = drape_points(self._surface, np.column_stack([points_m, np.zeros(len(points_m))]))
        view_counts = np.zeros(len(points_m), int)
        for number in self._frame_numbers if frame_numbers is None else frame_numbers:
            camera = PinholeCamera(
                self._route.compute_true_pose(self._compute_frame_time_s(number)), self._camera
            )
            indices = np.flatnonzero(camera.is_in_frustum(ground_m, radius_m=0))
            height_m = camera.position_m[2] - self._surface.get_elevations_m(camera.position_m[None])
            ranges_m = np.linalg.norm(points_m[indices] - camera.position_m[:2], axis=1)
            indices = indices[ranges_m <= max_range_ratio * height_m]
            view_counts[indices] += self._surface.is_in_sight(camera.position_m, ground_m[indices])
        return view_counts

    def _measure_pose(self, time_s: float) -> Pose:
        pose = self._route.compute_measured_pose(time_s).to_geodetic(self.site, self._takeoff_elevation_m)
        if not self._plan.has_rangefinder:
            return pose
        true_pose = self._route.compute_true_pose(time_s)
        height_m = true_pose.altitude_m - self._surface.compute_elevation_m(
            true_pose.east_m, true_pose.north_m
        )
        measured_m = round(height_m + self._route.rangefinder_error_m(time_s), 2)
        return msgspec.structs.replace(pose, height_above_ground_m=measured_m, height_source="rangefinder")

    def _render_frame(self, number: int) -> tuple[Image, list[VisibleTarget]]:
        time_s = self._compute_frame_time_s(number)
        return self._renderer.render_frame(self._route.compute_true_pose(time_s), time_s, number)

    def _iterate_paced(self) -> Iterator[CapturedFrame]:
        """Wait until the next frame is due, then yield the latest frame that is due."""
        next_number = self._frame_numbers.start
        start_s = time.monotonic() - self._compute_frame_time_s(next_number)
        while next_number in self._frame_numbers:
            if self._closed.wait(start_s + self._compute_frame_time_s(next_number) - time.monotonic()):
                return
            latest_number = int((time.monotonic() - start_s) * self._camera.frames_per_s) + 1
            number = min(max(latest_number, next_number), self._frame_numbers[-1])
            taken_s = start_s + self._compute_frame_time_s(number)
            yield replace(self.capture(number), captured_s=taken_s, skipped_count=number - next_number)
            next_number = number + 1

    def _compute_frame_time_s(self, number: int) -> float:
        return (number - 1) / self._camera.frames_per_s


def _validate_view(plan: FlightPlan, camera: CameraSettings) -> None:
    half_vfov_deg = math.degrees(math.atan(camera.image_size[1] / 2 / camera.focal_length_px))
    max_pitch_deg = -_MIN_DEPRESSION_DEG - half_vfov_deg
    if not -90 <= plan.camera_pitch_deg <= max_pitch_deg:
        raise InputError(
            f"camera_pitch_deg must be in [-90, {max_pitch_deg:.1f}] for hfov_deg={camera.hfov_deg:g}, "
            f"got {plan.camera_pitch_deg:g}"
        )


def _fit_plan(plan: FlightPlan, scenario: str | SurveyArea) -> tuple[FlightPlan, float]:
    """Return `plan` positioned for `scenario`, and the scenario's default duration in seconds."""
    if isinstance(scenario, SurveyArea):
        return scenario.fit_plan(plan)
    # The first frame is centred on the same ground at any height, as the reference pass requires.
    start_offset_m = plan.start_offset_m + (DEFAULT_PLAN.look_ahead_m - plan.look_ahead_m)
    return replace(plan, start_offset_m=start_offset_m), _DEFAULT_DURATIONS_S[scenario]


def _create_route_and_surface(
    seed: int, scenario: str | SurveyArea, site: Site, plan: FlightPlan, duration_s: float
) -> tuple[Route, Surface]:
    route_class = SearchRoute if scenario == "search" else Route
    route = route_class(seed, plan, site.get_mapped_elevation_m)
    if site.raster is None:
        return route, FlatSurface()
    times_s = np.linspace(0, duration_s, min(math.ceil(2 * duration_s) + 1, _MAX_ROUTE_SAMPLE_COUNT))
    route_m = [(pose.east_m, pose.north_m) for pose in map(route.compute_planned_pose, times_s.tolist())]
    surface = TerrainSurface(seed, site, np.array(route_m))
    max_elevation_m = max(site.get_mapped_elevation_m(*point_m) for point_m in route_m)  # validates the route
    return route if plan.follows_terrain else route_class(seed, plan, lambda *_: max_elevation_m), surface


def _create_world(seed: int, scenario: str | SurveyArea, duration_s: float) -> World:
    if isinstance(scenario, SurveyArea):
        return SurveyWorld(seed, scenario)
    return SearchWorld(seed, duration_s) if scenario == "search" else World(seed, hard_from_s=duration_s / 2)
