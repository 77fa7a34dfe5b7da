"""Seeded noise textures for the simulator's surfaces."""

import cv2
import numpy as np
from numpy.typing import NDArray

Texture = NDArray[np.float32]

CROWN_TEXTURE_COUNT = 12
_CROWN_SIZE_PX = 64


def generate_noise(random: np.random.Generator, size_px: int, octaves: dict[int, float]) -> Texture:
    """Return a tileable noise square. `octaves` maps feature size in pixels to standard deviation."""
    total = np.zeros((size_px, size_px), np.float32)
    for feature_px, std_dev in octaves.items():
        grid_size = size_px // feature_px
        coarse = np.pad(random.standard_normal((grid_size, grid_size), np.float32) * std_dev, 2, mode="wrap")
        upsampled = cv2.resize(coarse, None, fx=feature_px, fy=feature_px, interpolation=cv2.INTER_CUBIC)
        total += upsampled[2 * feature_px : -2 * feature_px, 2 * feature_px : -2 * feature_px]
    return total


def generate_crown_texture(random: np.random.Generator) -> Texture:
    """Return a tree crown seen from above, in two channels: intensity offset and alpha."""
    y, x = np.mgrid[-1 : 1 : _CROWN_SIZE_PX * 1j, -1 : 1 : _CROWN_SIZE_PX * 1j]
    edge_distance = 1 - np.hypot(y, x)
    noise = generate_noise(random, _CROWN_SIZE_PX, {16: 0.6, 8: 0.6, 4: 0.5, 2: 0.35})
    alpha = np.clip((edge_distance - 0.2 + 0.11 * noise) * 14, 0, 1) * np.clip(edge_distance * 20, 0, 1)
    intensity_offset = 5 * noise + 3 * np.roll(noise, 9, axis=0) + 16 * (y * 0.5 + edge_distance - 0.4)
    return np.dstack([intensity_offset, alpha]).astype(np.float32)
