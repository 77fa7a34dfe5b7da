"""Geometric and photometric augmentation, simulating other altitudes, headings, exposures and lenses."""

import math
from dataclasses import dataclass
from random import Random

import cv2
import numpy as np
from dataset import PERSON, TrainingFrame

LINEAR_TONE_CURVE = np.linspace(0, 1, 256, dtype=np.float32)
LABEL_MARGIN_PX = 1.2
"""A person's box has this margin regardless of its size, so the margin must not scale with the image."""


@dataclass
class TrainingTile:
    """An augmented crop of a frame, with boxes in the crop's coordinates."""

    image: np.ndarray
    xyxy: np.ndarray
    class_ids: np.ndarray


def crop_random_tile(
    frame: TrainingFrame, point: tuple[float, float], size: tuple[int, int], rng: Random
) -> TrainingTile:
    """Crop a randomly scaled and rotated tile of `size` (width, height) that contains `point` of `frame`.

    The boxes are not clipped to the tile.
    """
    scale = math.sqrt(frame.altitude_m / 100) * math.exp(rng.uniform(-0.38, 0.38))
    linear = _sample_linear_transform(frame, rng) * scale
    half_tile = np.array(size) / 2
    shift = half_tile * (rng.uniform(-0.7, 0.7), rng.uniform(-0.7, 0.7))
    inverse = np.linalg.inv(linear)
    half_frame = np.array(frame.image.shape[::-1]) / 2
    half_extent = np.minimum(np.abs(inverse) @ half_tile * 0.95, half_frame)
    centre = np.clip(point + inverse @ shift, half_extent, 2 * half_frame - half_extent)
    offset = half_tile - linear @ centre
    # The origin of box coordinates is a pixel's corner; OpenCV's is the pixel's centre.
    affine = np.column_stack([linear, offset + linear.sum(axis=1) / 2 - 0.5])
    image = cv2.warpAffine(frame.image, affine, size, flags=cv2.INTER_LINEAR, borderValue=114)

    centres = (frame.xyxy[:, :2] + frame.xyxy[:, 2:]) / 2 @ linear.T + offset
    half_sizes = np.sqrt(((frame.xyxy[:, 2:] - frame.xyxy[:, :2]) / 2) ** 2 @ (linear**2).T)
    half_sizes[frame.class_ids == PERSON] += LABEL_MARGIN_PX * (1 - scale)
    is_visible = (np.abs(centres - half_tile) < half_tile + half_sizes).all(axis=1)
    return TrainingTile(
        image,
        np.hstack([centres - half_sizes, centres + half_sizes])[is_visible],
        frame.class_ids[is_visible],
    )


def _sample_linear_transform(frame: TrainingFrame, rng: Random) -> np.ndarray:
    """Return a 2×2 matrix with a random rotation, horizontal flip and aspect ratio change."""
    angle = math.radians(rng.uniform(-14, 14)) if rng.random() < 0.6 else 0.0
    if frame.is_nadir:
        angle += rng.randrange(4) * math.pi / 2
    aspect_factor = math.exp(rng.uniform(-0.1, 0.1))
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin], [sin, cos]]) * (rng.choice((-1, 1)) * aspect_factor, 1 / aspect_factor)


def invert_intensity(tile: TrainingTile) -> None:
    """Invert `tile` unless it has a person. Cold cars turn warm, and drains and shadows become clutter."""
    if PERSON not in tile.class_ids:
        tile.image = 255 - tile.image


def apply_photometric_jitter(image: np.ndarray, rng: Random, noise: np.ndarray) -> np.ndarray:
    """Randomize the sharpness, tone curve and sensor noise of the uint8 `image`; return it as 0 to 1 floats.

    `noise` is an array of standard normal values that is larger than `image`.
    """
    filter_draw = rng.random()
    if filter_draw < 0.25:
        image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.4, 1.0))
    elif filter_draw < 0.5:
        sharpening = rng.uniform(0.3, 1.3)
        image = cv2.addWeighted(image, 1 + sharpening, cv2.GaussianBlur(image, (5, 5), 1.2), -sharpening, 0)
    curve = LINEAR_TONE_CURVE ** math.exp(rng.uniform(-0.55, 0.45))
    curve = (curve - 0.5) * math.exp(rng.uniform(-0.35, 0.35)) + 0.5 + rng.uniform(-0.1, 0.12)
    intensities = cv2.LUT(image, np.clip(curve, 0, 1))
    if rng.random() < 0.5:
        height, width = image.shape
        top, left = rng.randrange(len(noise) - height), rng.randrange(len(noise) - width)
        intensities += noise[top : top + height, left : left + width] * rng.uniform(0, 0.02)
    return intensities
