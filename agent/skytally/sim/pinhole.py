"""The simulator's pinhole camera.

It deliberately shares no code with `skytally.geo`, so that each is an independent check of the other.
Pixel coordinates have their origin at the image's top left corner, as boxes do.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skytally.common.errors import InputError
from skytally.sim.route import CAMERA_MODEL, CameraPose
from skytally.sim.site import Coordinates


@dataclass(frozen=True, kw_only=True)
class CameraSettings:
    """The camera's mode. Raises InputError for a value out of range."""

    image_size: tuple[int, int] = (640, 512)
    """Width and height in pixels."""
    hfov_deg: float = CAMERA_MODEL.hfov_deg
    frames_per_s: float = 30

    def __post_init__(self) -> None:
        if min(*self.image_size, self.frames_per_s) <= 0 or not 0 < self.hfov_deg < 180:
            raise InputError(
                f"image_size and frames_per_s must be positive and hfov_deg in (0, 180), got {self}"
            )

    @property
    def focal_length_px(self) -> float:
        return self.image_size[0] / 2 / math.tan(math.radians(self.hfov_deg) / 2)


DEFAULT_CAMERA = CameraSettings()


class PinholeCamera:
    """The projection between world coordinates and pixels at one camera pose."""

    def __init__(self, pose: CameraPose, settings: CameraSettings) -> None:
        yaw, pitch, roll = map(
            math.radians, (pose.camera.yaw_deg, pose.camera.pitch_deg, pose.camera.roll_deg)
        )
        forward = np.array(
            [math.sin(yaw) * math.cos(pitch), math.cos(yaw) * math.cos(pitch), math.sin(pitch)]
        )
        unrolled_right = np.array([math.cos(yaw), -math.sin(yaw), 0])
        unrolled_down = np.cross(forward, unrolled_right)
        right = unrolled_right * math.cos(roll) + unrolled_down * math.sin(roll)
        down = unrolled_down * math.cos(roll) - unrolled_right * math.sin(roll)
        self.image_size, self._focal_length_px = settings.image_size, settings.focal_length_px
        self._centre_px = np.array(self.image_size) / 2
        intrinsics = np.diag([self._focal_length_px, self._focal_length_px, 1])
        intrinsics[:2, 2] = self._centre_px
        self.position_m = np.array([pose.east_m, pose.north_m, pose.altitude_m])
        self._projection = intrinsics @ np.array([right, down, forward])

    def project_points(self, points_m: Coordinates) -> tuple[Coordinates, Coordinates]:
        """Return the pixel of each world point, and the scale at its depth in pixels per metre."""
        homogeneous = (points_m - self.position_m) @ self._projection.T
        return homogeneous[..., :2] / homogeneous[..., 2:], self._focal_length_px / homogeneous[..., 2]

    def is_in_frustum(self, points_m: Coordinates, radius_m: float) -> NDArray[np.bool_]:
        """Return whether a sphere of `radius_m` around each world point may be visible in the image."""
        pixels, px_per_m = self.project_points(points_m)
        outside_px = (np.abs(pixels - self._centre_px) - self._centre_px).max(axis=-1)
        return np.asarray((px_per_m > 0) & (outside_px < radius_m * px_per_m))

    def compute_ray_directions(self, pixels: Coordinates) -> Coordinates:
        """Return the unit vector in world coordinates through each of `pixels`, which has shape (n, 2)."""
        directions = np.column_stack([pixels, np.ones(len(pixels))]) @ np.linalg.inv(self._projection).T
        return np.asarray(directions / np.linalg.norm(directions, axis=1, keepdims=True))

    def compute_ground_homography(self) -> Coordinates:
        """Return the homography from pixels to metres east and north on the ground plane."""
        ground_to_pixel = np.column_stack([self._projection[:, :2], -self._projection @ self.position_m])
        return np.asarray(np.linalg.inv(ground_to_pixel))

    def compute_footprint(self) -> Coordinates:
        """Return the four image corners on the ground plane, in metres east and north."""
        width, height = self.image_size
        corners_px = np.array([[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]], np.float64)
        corners = corners_px @ self.compute_ground_homography().T
        return np.asarray(corners[:, :2] / corners[:, 2:])
