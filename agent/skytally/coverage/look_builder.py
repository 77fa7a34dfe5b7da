"""Converts a sortie's track points to looks: their geometry, and how much each adds to the earlier ones."""

import math
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from skytally.coverage.detection import LOOKS_PER_PASS
from skytally.coverage.looks import LOW_Z_SCORE, Look, Optics
from skytally.coverage.raster import Bounds
from skytally.geo.coordinates import LatLon, compute_offset_m, offset_position
from skytally.geo.elevation import ElevationModel
from skytally.geo.error_radius import compute_max_gradient
from skytally.geo.footprint import compute_view_footprint
from skytally.geo.geolocation import MIN_HEIGHT_M, CameraView, build_camera_view, get_height_above_ground_m
from skytally.geo.heights import HeightResolver, compute_laser_target_m
from skytally.metrics.size_recall import compute_input_scale, parse_input_size
from skytally.schema.pose import Pose, PoseErrors
from skytally.schema.records import FlightHeader, TrackPoint

MAX_RELIEF_RATIO = 0.6
"""The limit of the standard deviation of an assumed height, as a fraction of it."""
_MIN_STEP_M = 4.0
"""A smaller displacement of the footprint may be noise in the pose."""
_DEFAULT_FRAME_SIZE = (640, 512)


class LookCounter:
    """Weights a stream of footprints by how far the view has moved, so that hovering adds no looks."""

    def __init__(self) -> None:
        self._anchor: LatLon | None = None
        """The centre of the last footprint that added a look."""
        self._counted_offsets_m: list[complex] = []
        """From `_anchor`, the centres that added a look and whose ground has been in view since."""
        self._frame_count = 0
        self._last_kept: tuple[Bounds, object] | None = None
        self._partial_centre: LatLon | None = None

    def compute_partial_weight(self, bounds: Bounds) -> float:
        """Return the looks, at most 1, that a partial frame with `bounds` adds to the previous one."""
        previous, (centre, step_m) = self._partial_centre, _measure_bounds(bounds)
        self._partial_centre = centre
        return min(1.0, abs(compute_offset_m(previous, centre)) / step_m) if previous else 1.0

    def compute_weight(self, bounds: Bounds, frame_count: int, slot_key: object) -> float | None:
        """Return the looks that a footprint with `bounds` adds, or None if it repeats the previous one."""
        west, south, east, north = bounds
        centre, step_m = _measure_bounds(bounds)
        shift_m = compute_offset_m(self._anchor or centre, centre)
        offsets_m = [offset_m - shift_m for offset_m in self._counted_offsets_m]
        step_count = min(map(abs, offsets_m), default=step_m) / step_m
        self._frame_count += frame_count
        weight = 0.0
        if step_count >= 1:
            weight = min(step_count, self._frame_count, LOOKS_PER_PASS)
            self._anchor, self._frame_count = centre, 0
            self._counted_offsets_m = [
                0j,
                *(offset_m for offset_m in offsets_m if abs(offset_m) < LOOKS_PER_PASS * step_m),
            ]
        elif self._last_kept and self._last_kept[1] == slot_key:
            previous = self._last_kept[0]
            shifts_m = (
                compute_offset_m((previous[1], previous[0]), (south, west)),
                compute_offset_m((previous[3], previous[2]), (north, east)),
            )
            if max(map(abs, shifts_m)) < step_m / 2:
                return None
        self._last_kept = bounds, slot_key
        return weight


def _measure_bounds(bounds: Bounds) -> tuple[LatLon, float]:
    """Return the centre of `bounds`, and the displacement in metres that adds one look."""
    west, south, east, north = bounds
    diagonal_m = compute_offset_m((south, west), (north, east))
    step_m = max(math.sqrt(abs(diagonal_m.real * diagonal_m.imag)) / LOOKS_PER_PASS, _MIN_STEP_M)
    return ((south + north) / 2, (west + east) / 2), step_m


class LookBuilder:
    """Builds the looks of the flight `header`. With `terrain`, it corrects those that assumed flat ground."""

    def __init__(self, header: FlightHeader, terrain: ElevationModel | None) -> None:
        self._header, self._terrain = header, terrain
        self._heights = HeightResolver(terrain)
        self._first_position: LatLon | None = None
        self.frame_size = parse_input_size(header.pipeline) or _DEFAULT_FRAME_SIZE
        """Stands in for the size that a track point without a view does not state."""

    def build_look(self, point: TrackPoint, has_no_signal: bool) -> Look | None:
        """Return the look of `point`, with no weight, or None if it shows neither ground nor an outage."""
        position, view, lens = (point.lat_deg, point.lon_deg), point.view, self._header.lens
        self._first_position = self._first_position or position
        logged_pose = view.pose if view else Pose(*position, point.height_m)
        pose = self._apply_terrain(logged_pose)
        height_m, hfov_deg = get_height_above_ground_m(pose), pose.hfov_deg or (lens and lens.hfov_deg)
        if height_m is None or height_m < MIN_HEIGHT_M or not (hfov_deg and 0 < hfov_deg < 180):
            return None
        half_width = math.tan(math.radians(hfov_deg) / 2)
        footprint, hidden, optics = point.seen, view.hidden if view else [], None
        relief_m = self._estimate_relief_m(pose, position, height_m, height_m * half_width)
        if view:
            if (camera := self.build_view(pose, view.size)) is None:
                return None
            optics = self.build_optics(camera, view.size)
            if pose is not logged_pose:
                footprint, hidden, _ = compute_view_footprint(camera, view.size, view.region)
        elif footprint:
            scale = compute_input_scale(self._header.pipeline, self.frame_size)
            optics = Optics(self.frame_size[0] / 2 / half_width, scale, None)
            if pose is not logged_pose and point.height_m:
                # Without the camera's direction, the footprint can only be shrunk to the true height.
                ratio = min(1.0, height_m / point.height_m)
                footprint = [
                    offset_position(position, ratio * compute_offset_m(position, v)) for v in footprint
                ]
                relief_m = 0.0
        elif has_no_signal:
            footprint = [offset_position(position, height_m * half_width * 1j**turn) for turn in range(4)]
        if len(footprint) < 3:
            return None
        rings = [footprint, *(ring for ring in hidden if len(ring) > 2)]
        return Look(
            vertices=np.array([position, *(vertex for ring in rings for vertex in ring)]),
            ring_ends=tuple(accumulate(map(len, rings), initial=1))[1:],
            height_m=height_m,
            optics=optics,
            errors=pose.errors or PoseErrors(),
            relief_m=relief_m,
        )

    def build_view(self, pose: Pose | None, frame_size: tuple[int, int]) -> CameraView | None:
        """Return the view of a frame of `frame_size` at `pose`, or None if its geometry is unknown."""
        view = build_camera_view(pose, self._header.lens, frame_size, self._terrain)
        return view if isinstance(view, CameraView) and min(frame_size) > 0 else None

    def build_optics(self, view: CameraView, frame_size: tuple[int, int]) -> Optics:
        """Return the optics of `view`, whose frame has `frame_size`."""
        north, east, down = (view.pixel_to_ray @ (frame_size[0] / 2, frame_size[1] / 2, 1.0)).tolist()
        focal_length_px = math.hypot(north, east, down)
        return Optics(
            focal_length_px,
            compute_input_scale(self._header.pipeline, frame_size),
            (north / focal_length_px, east / focal_length_px, down / focal_length_px),
        )

    def _apply_terrain(self, pose: Pose) -> Pose:
        """Return a copy of `pose` with its height above the terrain, or `pose` if that adds nothing."""
        if self._terrain is None or pose.height_source == "terrain_file":
            return pose
        is_assumed = pose.height_source in (None, "takeoff")
        completed = self._heights.complete_pose(
            replace(pose, height_above_ground_m=None) if is_assumed else pose
        )
        return completed if completed.height_source == "terrain_file" else pose

    def _estimate_relief_m(
        self, pose: Pose, position: LatLon, height_m: float, radius_m: float
    ) -> float | None:
        """Return `Look.relief_m`, which grows with the distance from where the elevation is known."""
        if pose.height_source == "terrain_file":
            return None
        if pose.height_source in (None, "takeoff"):
            radius_m += abs(compute_offset_m(pose.home or self._first_position or position, position))
        elif pose.height_source == "laser" and (target := compute_laser_target_m(pose)):
            radius_m += abs(target[0])
        max_relief_m = compute_max_gradient(pose.max_slope_deg) * radius_m
        return min(max_relief_m / LOW_Z_SCORE, MAX_RELIEF_RATIO * height_m)
