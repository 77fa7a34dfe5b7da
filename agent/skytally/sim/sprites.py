"""Draws people and trees as alpha-blended sprites."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.camera.source import Image
from skytally.sim.entities import Target, transform_to_world
from skytally.sim.pinhole import PinholeCamera
from skytally.sim.site import Coordinates
from skytally.sim.textures import Texture

_SUPERSAMPLING = 4
_STRIDE_M = 1.4

# One row per body segment. Columns 0-5: its start and end, as metres right, forward and up. 6: its thickness
# in metres. 7: its intensity offset (a coat is cooler than legs and face). 8: its end's swing amplitude.
_BODY_SEGMENTS = np.array(
    [
        (-0.10, 0, 0.90, -0.13, 0, 0.08, 0.19, -6, 0.34),
        (0.10, 0, 0.90, 0.13, 0, 0.08, 0.19, -6, -0.34),
        (-0.21, 0, 1.40, -0.29, 0.05, 0.88, 0.13, -12, -0.24),
        (0.21, 0, 1.40, 0.29, 0.05, 0.88, 0.13, -12, 0.24),
        (0.00, 0, 0.98, 0.00, 0.02, 1.30, 0.40, -14, 0),
        (-0.14, 0, 1.38, 0.14, 0, 1.38, 0.22, -4, 0),
        (0.00, 0.03, 1.58, 0.00, 0.04, 1.64, 0.22, 14, 0),
    ]
)
_JOINTS_M = _BODY_SEGMENTS[:, :6].reshape(-1, 2, 3)
_THICKNESSES_M, _INTENSITY_OFFSETS, _SWING_AMPLITUDES_M = _BODY_SEGMENTS[:, 6:].T


def draw_person(
    image: Image, camera: PinholeCamera, person: Target, position_m: Coordinates, time_s: float
) -> Coordinates:
    """Draw `person` as posed at `time_s` and return the top left and bottom right pixels of the body."""
    joints_m = transform_to_world(_compute_joints(person, time_s), position_m, person.heading_rad)
    joints_px, px_per_m = camera.project_points(joints_m)
    thicknesses_px = _THICKNESSES_M * px_per_m[:, 0]
    radii_px = thicknesses_px[:, None, None] / 2
    bounds = np.array([(joints_px - radii_px).min(axis=(0, 1)), (joints_px + radii_px).max(axis=(0, 1))])
    top_left = np.floor(bounds[0]).astype(int)
    width, height = (np.ceil(bounds[1]).astype(int) - top_left).tolist()
    supersampled = np.zeros((height * _SUPERSAMPLING, width * _SUPERSAMPLING, 2), np.float32)
    segments = ((joints_px - top_left) * _SUPERSAMPLING).astype(int).tolist()
    for (start, end), thickness_px, offset in zip(segments, thicknesses_px, _INTENSITY_OFFSETS, strict=True):
        cv2.line(
            supersampled, start, end, (person.intensity + offset, 1), round(thickness_px * _SUPERSAMPLING)
        )
    premultiplied, alpha = cv2.split(cv2.resize(supersampled, (width, height), interpolation=cv2.INTER_AREA))
    _composite_sprite(image, top_left[0], top_left[1], premultiplied, alpha)
    return bounds


def draw_tree(
    image: Image,
    visibility_mask: Image,
    centre_px: Coordinates,
    radius_px: float,
    intensity: float,
    texture: Texture,
) -> None:
    """Draw a tree crown into `image` and attenuate `visibility_mask` (255 = unoccluded) by its alpha."""
    size_px = math.ceil(2 * radius_px) + 1
    left, top = math.floor(centre_px[0] - radius_px), math.floor(centre_px[1] - radius_px)
    scale = 2 * radius_px / len(texture)
    affine = np.array(
        [[scale, 0, centre_px[0] - radius_px - left], [0, scale, centre_px[1] - radius_px - top]]
    )
    offset, alpha = (cv2.warpAffine(channel, affine, (size_px, size_px)) for channel in cv2.split(texture))
    _composite_sprite(image, left, top, (offset + intensity) * alpha, alpha)
    _composite_sprite(visibility_mask, left, top, alpha * 0, alpha)


def _compute_joints(person: Target, time_s: float) -> Coordinates:
    """Return the ends of each body segment in the body frame, with shape (segment count, 2, 3)."""
    joints_m = _JOINTS_M.copy()
    gait_phase_rad = math.tau * (person.compute_displacement_m(time_s) / _STRIDE_M + person.shape_factor)
    joints_m[:, 1, 1] += _SWING_AMPLITUDES_M * math.sin(gait_phase_rad)
    joints_m *= 0.92 + 0.16 * person.shape_factor
    if person.is_lying:
        return np.asarray(joints_m[..., [1, 2, 0]] * (1, 0.9, 0.4) + (0, -0.8, 0.15))
    return joints_m


def _composite_sprite(
    image: Image, left: int, top: int, premultiplied: NDArray[Any], alpha: NDArray[Any]
) -> None:
    """Blend a sprite over `image` in place. `premultiplied` is its intensity multiplied by `alpha`."""
    height, width = alpha.shape
    x1, y1, x2, y2 = (
        max(left, 0),
        max(top, 0),
        min(left + width, image.shape[1]),
        min(top + height, image.shape[0]),
    )
    if x1 < x2 and y1 < y2:
        region = np.s_[y1 - top : y2 - top, x1 - left : x2 - left]
        background = image[y1:y2, x1:x2]
        background[:] = cv2.convertScaleAbs(background * (1 - alpha[region]) + premultiplied[region])
