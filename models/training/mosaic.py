"""Sample training mosaics from tiles around people, vehicles, hard negatives and random background.

Tiles concentrate the computation on the objects. Combining them into mosaics prevents the network from
relying on the padded border of a small image, which is absent from most of a full frame.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Generic, TypeVar

import augment
import copy_paste
import cv2
import numpy as np
from dataset import BICYCLE, IGNORED, PERSON, SIMULATED_DAY, VEHICLE, TrainingFrame

MOSAIC_PX = 384
T = TypeVar("T")
FramePoint = tuple[TrainingFrame, tuple[float, float]]


@dataclass(frozen=True)
class Mosaic:
    """One training image, with intensities from 0 to 1, and its boxes."""

    image: np.ndarray
    xyxy: np.ndarray
    class_ids: np.ndarray
    is_target: np.ndarray
    """False for a box that is IGNORED or mostly outside its tile: it is neither object nor background."""


class DayBalancedSampler(Generic[T]):
    """Samples (frame, item) pairs. A day's weight is its item count ** 0.35, so that no day dominates."""

    def __init__(self, items: Iterable[tuple[TrainingFrame, T]]) -> None:
        items_by_day = defaultdict(list)
        for frame, item in items:
            items_by_day[frame.day].append((frame, item))
        self._day_groups = list(items_by_day.values())
        self._weights = [len(group) ** 0.35 for group in self._day_groups]

    def draw_sample(self, rng: Random) -> tuple[TrainingFrame, T]:
        return rng.choice(rng.choices(self._day_groups, self._weights)[0])


class MosaicSampler:
    """Generates augmented mosaics. The training loop replaces `hard_negatives` after each round."""

    def __init__(self, frames: list[TrainingFrame]) -> None:
        self._real_frames = [frame for frame in frames if frame.day != SIMULATED_DAY]
        self._simulated_frames = [frame for frame in frames if frame.day == SIMULATED_DAY]
        self._object_centres = {
            class_id: DayBalancedSampler(_iter_box_centres(self._real_frames, class_id))
            for class_id in (PERSON, VEHICLE, BICYCLE)
        }
        self._person_cutouts = DayBalancedSampler(_extract_person_cutouts(self._real_frames))
        clutter_points = [(frame, xy) for frame in self._real_frames for xy in _find_clutter_points(frame)]
        self._clutter_points = DayBalancedSampler(clutter_points)
        self._clutter_cutouts = DayBalancedSampler(_extract_clutter_cutouts(clutter_points))
        self._noise = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        self.hard_negatives = self._clutter_points

    def sample_mosaic(self, rng: Random) -> Mosaic:
        image = np.empty((MOSAIC_PX, MOSAIC_PX), np.float32)
        tile_labels = []
        for left, top, right, bottom in _sample_tile_layout(rng):
            tile = self._sample_tile((right - left, bottom - top), rng)
            image[top:bottom, left:right] = augment.apply_photometric_jitter(tile.image, rng, self._noise)
            boxes = tile.xyxy + np.array([left, top, left, top])
            clipped = np.clip(boxes, (left, top, left, top), (right, bottom, right, bottom))
            is_target = (_compute_areas(clipped) > 0.45 * _compute_areas(boxes)) & (tile.class_ids != IGNORED)
            tile_labels.append((clipped, tile.class_ids, is_target))
        return Mosaic(image, *(np.concatenate(column) for column in zip(*tile_labels, strict=True)))

    def _sample_tile(self, size: tuple[int, int], rng: Random) -> augment.TrainingTile:
        if self._simulated_frames and rng.random() < 0.07:
            return augment.crop_random_tile(*self._sample_simulated_point(rng), size, rng)
        tile = augment.crop_random_tile(*self._sample_real_point(size, rng), size, rng)
        if rng.random() < 0.15:
            augment.invert_intensity(tile)
        if PERSON not in tile.class_ids and rng.random() < 0.3:
            _paste_group(tile, lambda: self._person_cutouts.draw_sample(rng)[1], rng)
        if rng.random() < 0.15:
            _paste_group(tile, lambda: self._clutter_cutouts.draw_sample(rng)[1], rng)
        if rng.random() < 0.15:
            _paste_group(tile, lambda: copy_paste.generate_distractor(rng), rng)
        return tile

    def _sample_real_point(self, size: tuple[int, int], rng: Random) -> FramePoint:
        if min(size) >= 120 and rng.random() < 0.5:
            return self._object_centres[VEHICLE].draw_sample(rng)
        samplers = (
            self._object_centres[PERSON],
            self._object_centres[BICYCLE],
            self._clutter_points,
            self.hard_negatives,
            None,
        )
        sampler = rng.choices(samplers, (0.40, 0.04, 0.14, 0.22, 0.20))[0]
        return (
            sampler.draw_sample(rng) if sampler else _sample_uniform_point(rng.choice(self._real_frames), rng)
        )

    def _sample_simulated_point(self, rng: Random) -> FramePoint:
        frame = rng.choice(self._simulated_frames)
        centres = list(_iter_box_centres([frame], rng.choice((PERSON, VEHICLE))))
        return rng.choice(centres) if centres and rng.random() < 0.7 else _sample_uniform_point(frame, rng)


def _paste_group(
    tile: augment.TrainingTile, sample_cutout: Callable[[], copy_paste.ObjectCutout], rng: Random
) -> None:
    """Paste one to three cutouts close to each other."""
    height, width = tile.image.shape
    x, y = rng.randrange(width - 16), rng.randrange(height - 16)
    for _ in range(rng.choice((1, 1, 2, 3))):
        copy_paste.paste_cutout(tile, sample_cutout(), x, y, rng)
        x, y = x + rng.randint(-22, 22), y + rng.randint(-18, 18)


def _sample_tile_layout(rng: Random) -> Iterator[tuple[int, int, int, int]]:
    """Yield the xyxy rectangles of a random partition of the mosaic into two or three rows of tiles."""

    def sample_boundaries() -> list[int]:
        if rng.random() < 0.2:
            return [0, rng.randint(150, 234), MOSAIC_PX]
        return [0, rng.randint(96, 160), rng.randint(224, 288), MOSAIC_PX]

    for top, bottom in pairwise(sample_boundaries()):
        for left, right in pairwise(sample_boundaries()):
            yield left, top, right, bottom


def _compute_areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2] - xyxy[:, 0]) * (xyxy[:, 3] - xyxy[:, 1])


def _sample_uniform_point(frame: TrainingFrame, rng: Random) -> FramePoint:
    height, width = frame.image.shape
    return frame, (rng.uniform(0, width), rng.uniform(0, height))


def _iter_box_centres(frames: list[TrainingFrame], class_id: int) -> Iterator[FramePoint]:
    for frame in frames:
        for x1, y1, x2, y2 in frame.xyxy[frame.class_ids == class_id].tolist():
            yield frame, ((x1 + x2) / 2, (y1 + y2) / 2)


def _extract_person_cutouts(
    frames: list[TrainingFrame],
) -> Iterator[tuple[TrainingFrame, copy_paste.ObjectCutout]]:
    for frame in frames:
        for box in frame.xyxy[frame.class_ids == PERSON]:
            if cutout := copy_paste.extract_cutout(frame, box, is_person=True):
                yield frame, cutout


def _find_clutter_points(frame: TrainingFrame) -> Iterator[tuple[float, float]]:
    """Yield the centres of up to ten small high-contrast blobs outside the PERSON and IGNORED boxes."""
    image = frame.image.astype(np.float32)
    blob_response = np.abs(cv2.GaussianBlur(image, (0, 0), 2) - cv2.blur(image, (21, 21)))
    for x1, y1, x2, y2 in frame.xyxy[np.isin(frame.class_ids, (PERSON, IGNORED))].astype(int):
        blob_response[max(y1 - 10, 0) : y2 + 10, max(x1 - 10, 0) : x2 + 10] = 0
    for _ in range(10):
        _, contrast, _, (x, y) = cv2.minMaxLoc(blob_response)
        if contrast < 25:
            return
        yield x, y
        cv2.circle(blob_response, (x, y), 32, 0, -1)


def _extract_clutter_cutouts(
    points: list[FramePoint],
) -> Iterator[tuple[TrainingFrame, copy_paste.ObjectCutout]]:
    for frame, (x, y) in points:
        if cutout := copy_paste.extract_cutout(
            frame, np.array([x - 9, y - 9, x + 9, y + 9]), is_person=False
        ):
            yield frame, cutout
