"""Geolocation: the ground position of a pixel, for a pinhole camera over terrain or assumed flat ground.

- Ground offsets are complex numbers, north + j × east, in metres. Pixels are x + j × y.
- A pixel that cannot be geolocated gets the aircraft's position and the reason, never an extrapolated
  position. The reasons are stored in the flight log and shown to the crew.
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from skytally.geo.coordinates import LatLon, compute_offset_m, offset_position
from skytally.geo.elevation import ComplexPoints as ComplexPoints
from skytally.geo.elevation import ElevationModel, find_first_crossings
from skytally.geo.error_radius import (
    UNKNOWN_TAKEOFF_DISTANCE_M,
    RayErrors,
    add_bias_to_radii_m,
    compute_depth_bounds_m,
    compute_ground_error_m,
    compute_level_radii_m,
)
from skytally.metrics.boxes import FloatArray
from skytally.schema.pose import Attitude, CameraModel, GeoPosition, Pose
from skytally.schema.records import Region

MIN_HEIGHT_M = 2.0
MAX_BAROMETER_DRIFT_M = 5.0
"""An aircraft that is further below its take-off point is flying."""
MIN_DEPRESSION_DEG = 10.0
"""At a smaller depression angle, a tilt error of 1° moves the position by more than half the height."""
MAX_COVERAGE_RANGE_RATIO = 3.0
"""Ground range divided by height. Further ground has too low a resolution to count as searched."""
MIN_CROPPING_ERROR_DEG = 5.0
"""An added error of yaw or tilt that is this large, as that of any assumed angle is, shrinks a footprint."""
UNKNOWN_YAW_ERROR_DEG = 45.0
"""With this added error, as that of a heading from the track, the camera may face any way."""

_MIN_DOWN = math.sin(math.radians(MIN_DEPRESSION_DEG))
_CIRCLE_VERTEX_COUNT = 12
_RANGE_LIMIT_NORMALS = np.array(
    [(-math.cos(angle), -math.sin(angle), MAX_COVERAGE_RANGE_RATIO) for angle in np.arange(8) * math.tau / 8]
)
"""An octagon approximates the circle of maximum range."""

ImageSize = tuple[int, int]
"""Width and height in pixels."""


@dataclass(frozen=True, slots=True)
class CameraView:
    """A camera whose position, orientation and field of view are known."""

    nadir: LatLon
    """The ground position directly below the camera."""
    height_m: float
    """The height above the ground at `nadir`."""
    pixel_to_ray: FloatArray
    """The matrix that maps a pixel (x, y, 1) to a direction (north, east, down)."""
    pose: Pose
    terrain: ElevationModel | None = None
    """If None, the ground is assumed flat, and error radii allow for slopes."""

    def compute_rays(self, pixels: ComplexPoints) -> FloatArray:
        """Return the direction of each of `pixels`, as a 3 × n array of unit vectors."""
        matrix = self.pixel_to_ray
        rays = matrix[:, :1] * pixels.real + matrix[:, 1:2] * pixels.imag + matrix[:, 2:]
        unit_rays: FloatArray = rays / np.sqrt((rays * rays).sum(axis=0))
        return unit_rays

    def geolocate_pixels(self, pixels: ComplexPoints) -> tuple[ComplexPoints, FloatArray]:
        """Return each pixel's ground offset from `nadir` and its 90% error radius, both in metres.

        Both are NaN for a ray that may miss the terrain or, over assumed flat ground, that is less than
        `MIN_DEPRESSION_DEG` below the horizon. A ray over a void is treated as one over flat ground.
        """
        if not len(pixels):
            return pixels, np.empty(0)
        rays = self.compute_rays(pixels)
        if self.terrain is None or self.pose.altitude_m is None:
            return self._intersect_flat_ground(rays)
        clearances_m = self.terrain.compute_clearances_m(self.nadir, self.pose.altitude_m, rays)
        distances_m, is_unknown = find_first_crossings(clearances_m)
        is_hit = np.isfinite(distances_m)
        distances_m = np.where(is_hit & (distances_m > 0), distances_m, 1.0)
        offsets_m = (rays[0] + 1j * rays[1]) * distances_m
        gradients = self.terrain.compute_gradients(self.nadir, offsets_m)
        errors = RayErrors(rays, distances_m, self.pose.errors, gradients)
        radii_m = np.maximum(errors.compute_planar_radii_m(), errors.compute_profile_radii_m(clearances_m))
        is_withheld = ~(is_hit & np.isfinite(radii_m))
        offsets_m[is_withheld], radii_m[is_withheld] = complex(np.nan, np.nan), np.nan
        if is_unknown.any():
            offsets_m[is_unknown], radii_m[is_unknown] = self._intersect_flat_ground(rays[:, is_unknown])
        return offsets_m, radii_m

    def compute_ground_sample_m(self, image_size: ImageSize) -> float | None:
        """Return the width of the centre pixel where it meets the ground, or None if it does not."""
        axis = self.pixel_to_ray @ (image_size[0] / 2, image_size[1] / 2, 1.0)
        focal_length_px = math.hypot(*axis.tolist())
        ray, distance_m = axis / focal_length_px, math.nan
        if self.terrain and self.pose.altitude_m is not None:
            distance_m = self.terrain.intersect_rays(self.nadir, self.pose.altitude_m, ray[:, None]).item()
        if math.isnan(distance_m) and ray[2] >= _MIN_DOWN:
            distance_m = self.height_m / ray.item(2)
        return round(distance_m / focal_length_px, 4) if math.isfinite(distance_m) else None

    def build_position(self, nadir_offset_m: complex, radius_m: float) -> GeoPosition:
        """Convert one result of `geolocate_pixels` to a position: the aircraft's, if `radius_m` is NaN."""
        if math.isnan(radius_m):
            return GeoPosition(*self.nadir, None, "the line of sight is too near the horizon")
        return GeoPosition(*offset_position(self.nadir, nadir_offset_m), round(radius_m, 1))

    def crop_to_region(self, image_size: ImageSize, region: Region | None) -> "tuple[CameraView, ImageSize]":
        """Return the view and the size of `region` of the image. None is the whole image."""
        left, top, right, bottom = region or (0, 0, *image_size)
        translation = np.array([[1, 0, left], [0, 1, top], [0, 0, 1]])
        return replace(self, pixel_to_ray=self.pixel_to_ray @ translation), (right - left, bottom - top)

    def compute_homography_from(self, previous: "CameraView") -> FloatArray:
        """Return the homography that maps a ground point's pixel in `previous` to its pixel in this view."""
        baseline_m = compute_offset_m(self.nadir, previous.nadir)
        # The ground is one plane in both views, so a change in the terrain below is not a climb.
        if self.pose.height_m is None or previous.pose.height_m is None:
            descent_m = previous.height_m - self.height_m
        else:
            descent_m = previous.pose.height_m - self.pose.height_m
        height_ratio = max(self.height_m + descent_m, MIN_HEIGHT_M) / self.height_m
        north, east = baseline_m.real / self.height_m, baseline_m.imag / self.height_m
        ray_transfer = np.array([[height_ratio, 0, north], [0, height_ratio, east], [0, 0, 1]])
        homography: FloatArray = np.linalg.solve(self.pixel_to_ray, ray_transfer @ previous.pixel_to_ray)
        return homography

    def _intersect_flat_ground(self, rays: FloatArray) -> tuple[ComplexPoints, FloatArray]:
        """Return the offsets of `rays` at `height_m` below the camera, and radii that allow for slopes."""
        pose, height_m = self.pose, self.height_m
        down = np.where(rays[2] >= _MIN_DOWN, rays[2], np.nan)
        offset_ratios = (rays[0] + 1j * rays[1]) * (1 / down)
        ground_error_m = pose.ground_error_m or 0.0
        if pose.height_above_ground_m is None:
            ground_error_m = compute_ground_error_m(height_m, UNKNOWN_TAKEOFF_DISTANCE_M, pose.max_slope_deg)
        reach_ratios = abs(offset_ratios)
        min_m, max_m = compute_depth_bounds_m(reach_ratios, height_m, ground_error_m, pose.max_slope_deg)
        relief_radii_m = np.maximum(height_m - min_m, max_m - height_m) * reach_ratios
        sensor_radii_m = compute_level_radii_m(reach_ratios, max_m, pose.errors)
        return offset_ratios * height_m, add_bias_to_radii_m(sensor_radii_m, relief_radii_m)


def get_height_above_ground_m(pose: Pose | None) -> float | None:
    """Return the height above ground of `pose`. That of an earlier release has only one above take-off."""
    if pose is None:
        return None
    return pose.height_m if pose.height_above_ground_m is None else pose.height_above_ground_m


def build_camera_view(
    pose: Pose | None,
    camera_model: CameraModel | None,
    image_size: ImageSize,
    terrain: ElevationModel | None = None,
) -> CameraView | str:
    """Return the camera view at `pose`, or the reason why pixels cannot be geolocated.

    `terrain` applies only if it is the source of the pose's height above ground.
    """
    if pose is None:
        return "no autopilot or GPS receiver is connected"
    if pose.lat_deg is None or pose.lon_deg is None:
        return pose.no_position or "no position"
    if (height_m := get_height_above_ground_m(pose)) is None:
        return "the height is unknown"
    if height_m < MIN_HEIGHT_M:
        reference = "its take-off point" if pose.height_source in (None, "takeoff") else "the ground"
        return f"the aircraft is not above {reference}"
    if not (hfov_deg := pose.hfov_deg or (camera_model.hfov_deg if camera_model else None)):
        return "the camera's field of view is not set"
    if pose.gimbal:
        rotation = _build_rotation_matrix(pose.gimbal)
    elif camera_model and pose.aircraft and not pose.gimbal_silent:
        mount_rotation = _build_rotation_matrix(Attitude(0.0, camera_model.mount_pitch_deg))
        rotation = _build_rotation_matrix(pose.aircraft) @ mount_rotation
    else:
        return "the camera's direction is unknown"
    width, height = image_size
    focal_length_px = width / 2 / math.tan(math.radians(hfov_deg) / 2)
    pixel_to_body = np.array([[0, 0, focal_length_px], [1, 0, -width / 2], [0, 1, -height / 2]])
    terrain = terrain if pose.height_source == "terrain_file" else None
    return CameraView((pose.lat_deg, pose.lon_deg), height_m, rotation @ pixel_to_body, pose, terrain)


def build_fallback_position(pose: Pose | None, reason: str) -> GeoPosition | None:
    """Return the aircraft's position, annotated with `reason`, or None if `pose` has no position."""
    if pose is None or pose.lat_deg is None or pose.lon_deg is None:
        return None
    return GeoPosition(pose.lat_deg, pose.lon_deg, None, reason)


def compute_footprint(
    pose: Pose | None, camera_model: CameraModel | None, image_size: ImageSize
) -> list[LatLon]:
    """Return the flat ground in the image, clipped to `MAX_COVERAGE_RANGE_RATIO`. Empty if unknown."""
    view = build_camera_view(pose, camera_model, image_size)
    return compute_flat_footprint(view, image_size) if isinstance(view, CameraView) else []


def compute_flat_footprint(view: CameraView, image_size: ImageSize) -> list[LatLon]:
    """Return the footprint of `view` as `compute_footprint` does, ignoring its terrain."""
    corners = _clip_cone(compute_coverage_cone(view, image_size), _RANGE_LIMIT_NORMALS)
    return [
        offset_position(view.nadir, complex(north, east) * view.height_m / down)
        for north, east, down in corners.tolist()
    ]


def compute_coverage_cone(view: CameraView, image_size: ImageSize) -> FloatArray:
    """Return the n × 3 corner rays of the convex cone of directions that count as covered. It may be empty.

    These are the image's corners, unless the camera's direction is uncertain by `MIN_CROPPING_ERROR_DEG`.
    The cone then has only the directions that are in the image at both ends of one standard deviation or,
    from `UNKNOWN_YAW_ERROR_DEG`, at every yaw.
    """
    width, height = image_size
    corners: FloatArray = (
        np.array([[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]]) @ view.pixel_to_ray.T
    )
    errors = view.pose.errors
    if errors is None or max(errors.yaw_deg, errors.tilt_deg) < MIN_CROPPING_ERROR_DEG:
        return corners
    yaw_deg, tilt_deg = (e if e >= MIN_CROPPING_ERROR_DEG else 0.0 for e in (errors.yaw_deg, errors.tilt_deg))
    normals = np.cross(corners, np.roll(corners, -1, axis=0))
    pitch_axis = view.pixel_to_ray[:, 0] * math.radians(min(tilt_deg, 90.0))
    normals = np.vstack([normals @ cv2.Rodrigues(sign * pitch_axis)[0] for sign in (-1, 1)])
    if yaw_deg < UNKNOWN_YAW_ERROR_DEG:
        turns = [_build_rotation_matrix(Attitude(sign * yaw_deg)) for sign in (-1, 0, 1)]
        return _clip_cone(corners, np.vstack([normals @ turn for turn in turns]))
    # The widest circular cone about the nadir that is inside every edge of the image.
    sine = (normals[:, 2] / np.linalg.norm(normals, axis=1)).min()
    if sine <= 0:
        return np.empty((0, 3))
    horizontal = sine * np.exp(1j * np.arange(_CIRCLE_VERTEX_COUNT) * math.tau / _CIRCLE_VERTEX_COUNT)
    return np.column_stack(
        [horizontal.real, horizontal.imag, np.full(len(horizontal), math.sqrt(1 - sine**2))]
    )


def _build_rotation_matrix(attitude: Attitude) -> FloatArray:
    """Return the rotation from the body frame (forward, right, down) to (north, east, down)."""
    angles = [math.radians(angle) for angle in (attitude.yaw_deg, attitude.pitch_deg, attitude.roll_deg)]
    (cy, cp, cr), (sy, sp, sr) = map(math.cos, angles), map(math.sin, angles)
    return np.array(
        [
            [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
            [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
            [-sp, cp * sr, cp * cr],
        ]
    )


def _clip_cone(corners: FloatArray, normals: FloatArray) -> FloatArray:
    """Return the corner rays of the part of the cone `corners` on the positive side of all `normals`."""
    for normal in normals[(corners @ normals.T <= 0).any(axis=0)]:
        margins, rays, clipped = (corners @ normal).tolist(), list(corners), []
        for index, margin in enumerate(margins):
            next_index = (index + 1) % len(rays)
            if margin > 0:
                clipped.append(rays[index])
            if (margin > 0) != (margins[next_index] > 0):
                fraction = margin / (margin - margins[next_index])
                clipped.append(rays[index] + (rays[next_index] - rays[index]) * fraction)
        corners = np.reshape(clipped, (-1, 3))
    return corners
