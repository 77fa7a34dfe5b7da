"""Copy-paste augmentation: composite people and clutter onto other backgrounds.

The training days show people on bare sports grounds, and cluttered streets with almost no people. Without
this augmentation the network learns the background instead of the object. People are therefore pasted into
the streets, some with a winter coat that is colder than the road. Clutter is pasted in the same way, so that
compositing artefacts do not predict the class.
"""

from dataclasses import dataclass
from random import Random

import cv2
import numpy as np
from augment import LABEL_MARGIN_PX, TrainingTile
from dataset import PERSON, TrainingFrame

PADDING_PX = 2


@dataclass(frozen=True)
class ObjectCutout:
    """An object separated from its background, with PADDING_PX around its box."""

    relative_intensity: np.ndarray
    """Intensity minus that of the background, normalized to [-1, 1]."""
    is_person: bool


def extract_cutout(frame: TrainingFrame, xyxy: np.ndarray, *, is_person: bool) -> ObjectCutout | None:
    """Segment the object in `xyxy` by intensity. Return None unless it is isolated on uniform background."""
    x1, y1, x2, y2 = np.rint(xyxy).astype(int) + np.array([-PADDING_PX, -PADDING_PX, PADDING_PX, PADDING_PX])
    if min(x1, y1) < 0 or x2 > frame.image.shape[1] or y2 > frame.image.shape[0]:
        return None
    patch = frame.image[y1:y2, x1:x2].astype(np.float32)
    border = np.concatenate([patch[0], patch[-1], patch[:, 0], patch[:, -1]])
    difference = patch - np.median(border)
    contrast, noise_std = np.abs(difference).max(), border.std()
    if contrast < 30 or np.abs(border - np.median(border)).max() > 0.35 * contrast:
        return None
    difference -= np.clip(difference, -noise_std, noise_std)
    return ObjectCutout(difference / (contrast - noise_std), is_person)


def generate_distractor(rng: Random) -> ObjectCutout:
    """Draw an untextured ellipse of a person's size, which imitates a manhole cover or a post."""
    if rng.random() < 0.7:
        radius_px = rng.uniform(1.5, 7)
        axes_px = radius_px, radius_px * rng.uniform(0.6, 1)
    else:
        axes_px = rng.uniform(7, 15), rng.uniform(0.8, 1.8)
    canvas = np.zeros((128, 128), np.float32)
    ellipse = (64, 64), (8 * axes_px[0], 8 * axes_px[1]), rng.uniform(0, 180)
    cv2.ellipse(canvas, ellipse, rng.choice((1, 1, -1)), cv2.FILLED)
    downscaled = cv2.resize(canvas, (32, 32), interpolation=cv2.INTER_AREA)
    return ObjectCutout(cv2.GaussianBlur(downscaled, (5, 5), rng.uniform(0.5, 1.1)), is_person=False)


def paste_cutout(tile: TrainingTile, cutout: ObjectCutout, x: int, y: int, rng: Random) -> None:
    """Composite `cutout` onto `tile` with its top-left corner at (`x`, `y`), and label it if it is a person.

    Do nothing if the region leaves the tile, overlaps a box or is nearly saturated, or if the person would
    be smaller than 14 pixels.
    """
    scale = rng.uniform(0.7, 1.1)
    foreground = cv2.resize(cutout.relative_intensity, None, fx=scale, fy=scale)[:, :: rng.choice((-1, 1))]
    height, width = foreground.shape
    region = tile.image[max(y, 0) : y + height, max(x, 0) : x + width]
    if region.shape != foreground.shape or (cutout.is_person and max(height, width) < 14):
        return
    inset = PADDING_PX * scale - LABEL_MARGIN_PX * (1 - scale)
    box = np.array([x + inset, y + inset, x + width - inset, y + height - inset])
    overlap_px = np.minimum(tile.xyxy[:, 2:], box[2:]) - np.maximum(tile.xyxy[:, :2], box[:2])
    mean_intensity = float(region.mean())
    if mean_intensity > 215 or (overlap_px > 4).all(axis=1).any():
        return
    alpha = np.clip(np.abs(foreground) * 2.5, 0, 1)
    if cutout.is_person and rng.random() < 0.5:
        # The reduction is smaller on a cold background, where even a coat is warmer than the ground.
        foreground = foreground - alpha * _generate_coat_mask(height, width, rng) * min(
            mean_intensity / 150, 1
        )
    contrast = rng.triangular(40, max(255 - mean_intensity, 60))
    region[:] = np.clip(region + alpha * (mean_intensity - region) + foreground * contrast, 0, 255)
    if cutout.is_person:
        tile.xyxy, tile.class_ids = np.vstack([tile.xyxy, box]), np.append(tile.class_ids, PERSON)


def _generate_coat_mask(height: int, width: int, rng: Random) -> np.ndarray:
    """Return each pixel's reduction in intensity: a Gaussian on the torso, which spares the face and legs."""
    y = (np.linspace(0, 1, height)[:, None] - rng.uniform(0.33, 0.52)) / rng.uniform(0.07, 0.13)
    x = (np.linspace(0, 1, width) - rng.uniform(0.35, 0.65)) / rng.uniform(0.12, 0.3)
    return np.exp(-0.5 * (y**2 + x**2)) * rng.uniform(0.8, 1.9)
