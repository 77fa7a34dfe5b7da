"""Cuts chips of labelled subjects, and composites them into another frame.

A chip is the subject's residual over its inpainted background. Adding it to a frame keeps the subject's own
contrast and blur, and the texture and noise of the new ground, and leaves no seam for a detector to find.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from skytally.camera.source import Image
from skytally.injection.conditions import FloatImage
from skytally.metrics.boxes import compute_intersection
from skytally.schema.records import Box, BoxFit, InjectedTarget, LabelBox
from skytally.schema.reference import ConditionChange

_MARGIN_PX = 2
"""The residual extends this far beyond the labelled box, to include the subject's blurred outline."""
_INPAINT_RADIUS_PX = 3
_MAX_INPAINT_SIDE_PX = 48
"""A larger background is inpainted at this size, so the cost of a chip is bounded."""
_MIN_SIDE_PX = 2
_MIN_ADAPTED_BLUR_RATIO = 1.12
_MAX_ADAPTED_CONTRAST_RATIO = 0.7
"""Smaller changes of blur and contrast than these occur between scenes of one unchanged camera."""
_MAX_COVERED_FRACTION = 0.08
"""Of the frame's area. More targets would change the context in which each one is detected."""
_PLACEMENT_ATTEMPTS = 12

RangeFunction = Callable[[float, float], float | None]
"""Maps a pixel (x, y) to its metres per pixel, up to a constant. None if unknown; NaN if it is not ground."""


@dataclass(frozen=True, slots=True)
class Chip:
    """One sighting of a reference subject."""

    class_id: int
    residual: FloatImage
    xyxy: Box
    """The subject's box within `residual`."""
    source_frame: int
    ground_sample: float | None
    """The value of the source frame's `RangeFunction` at the subject."""
    fit: BoxFit = "exact"


def cut_chips(
    image: Image, frame: int, boxes: Sequence[LabelBox], classes: Sequence[str], get_range: RangeFunction
) -> list[Chip]:
    """Return a chip of every subject in `boxes`, and remove the subjects from `image` in place.

    No subject is left out for being missed, crowded or truncated, as that would overstate recall.
    """
    height, width = image.shape[:2]
    subject_mask = np.zeros((height, width), np.uint8)
    subjects = [box for box in boxes if box.name in classes and not (box.ignore or box.difficult)]
    windows = [_expand_box(box.xyxy, _MARGIN_PX, width, height) for box in subjects]
    for left, top, right, bottom in windows:
        subject_mask[top:bottom, left:right] = 1
    chips, backgrounds = [], []
    for box, (left, top, right, bottom) in zip(subjects, windows, strict=True):
        if min(right - left, bottom - top) <= _MARGIN_PX + _MIN_SIDE_PX:
            continue
        border_px = _INPAINT_RADIUS_PX + max(right - left, bottom - top) // 4
        x1, y1, x2, y2 = _expand_box((left, top, right, bottom), border_px, width, height)
        background = _inpaint_background(image[y1:y2, x1:x2], subject_mask[y1:y2, x1:x2])
        background = background[top - y1 : bottom - y1, left - x1 : right - x1]
        backgrounds.append((image[top:bottom, left:right], background))
        box_x1, box_y1, box_x2, box_y2 = np.clip(box.xyxy, 0, (width, height) * 2).tolist()
        chips.append(
            Chip(
                classes.index(box.name),
                image[top:bottom, left:right].astype(np.float32) - background,
                (box_x1 - left, box_y1 - top, box_x2 - left, box_y2 - top),
                frame,
                get_range((box_x1 + box_x2) / 2, (box_y1 + box_y2) / 2),
                box.fit,
            )
        )
    for window, background in backgrounds:  # last, because the windows of adjacent subjects overlap
        window[:] = background
    return chips


def _expand_box(xyxy: Box, margin_px: int, width: int, height: int) -> tuple[int, int, int, int]:
    """Return the integer window that contains `xyxy` and `margin_px` around it, clipped to the image."""
    x1, y1, x2, y2 = xyxy
    left, right = (min(max(0, x), width) for x in (math.floor(x1) - margin_px, math.ceil(x2) + margin_px))
    top, bottom = (min(max(0, y), height) for y in (math.floor(y1) - margin_px, math.ceil(y2) + margin_px))
    return left, top, right, bottom


def _inpaint_background(context: Image, mask: Image) -> Image:
    height, width = mask.shape
    scale = min(1.0, _MAX_INPAINT_SIDE_PX / max(height, width))
    size = (max(2, round(width * scale)), max(2, round(height * scale)))
    small_mask = cv2.resize(mask * 255, size, interpolation=cv2.INTER_AREA)
    small_context = cv2.resize(context, size, interpolation=cv2.INTER_AREA)
    background = cv2.inpaint(small_context, small_mask, _INPAINT_RADIUS_PX, cv2.INPAINT_NS)
    return np.asarray(cv2.resize(background, (width, height)), np.uint8)


def adapt_chip(chip: Chip, scale: float, change: ConditionChange) -> Chip:
    """Resize `chip` by `scale`, and degrade it by `change`. It is never sharpened or given more contrast."""
    residual, (x1, y1, x2, y2) = chip.residual, chip.xyxy
    height, width = residual.shape[:2]
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    if size != (width, height):
        residual = cv2.resize(residual, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    padding_px = 0
    if change.blur_ratio >= _MIN_ADAPTED_BLUR_RATIO:
        padding_px = math.ceil(2 * max(change.extra_blur_px))
        sigma_x, sigma_y = (max(sigma_px, 0.01) for sigma_px in change.extra_blur_px)
        padded = cv2.copyMakeBorder(residual, *(padding_px,) * 4, cv2.BORDER_CONSTANT)
        residual = cv2.GaussianBlur(padded, (0, 0), sigma_x, sigmaY=sigma_y)
    gain = change.contrast_ratio if change.contrast_ratio <= _MAX_ADAPTED_CONTRAST_RATIO else 1.0
    x1, x2 = (x * size[0] / width + padding_px for x in (x1, x2))
    y1, y2 = (y * size[1] / height + padding_px for y in (y1, y2))
    return replace(chip, residual=residual * (-gain if change.is_inverted else gain), xyxy=(x1, y1, x2, y2))


def composite_chips(
    image: Image,
    chips: Sequence[Chip],
    occupied: Sequence[Box],
    get_range: RangeFunction,
    change: ConditionChange,
    generator: random.Random,
) -> list[InjectedTarget]:
    """Add as many of `chips` as fit to `image` in place, and return their boxes.

    Each is scaled for range and added at a uniformly random position on the ground, apart from the others
    and from the `occupied` boxes.
    """
    targets, windows = [], list(occupied)
    height, width = image.shape[:2]
    free_area_px = _MAX_COVERED_FRACTION * width * height
    for source_chip in chips:
        for _ in range(_PLACEMENT_ATTEMPTS):
            x, y = generator.random(), generator.random()
            scale = compute_range_ratio(source_chip.ground_sample, get_range(x * width, y * height))
            chip_height, chip_width = (side_px * scale for side_px in source_chip.residual.shape[:2])
            if not (chip_width < width and chip_height < height):  # also true of NaN
                continue
            chip = adapt_chip(source_chip, scale, change)
            chip_height, chip_width = chip.residual.shape[:2]
            left, top = int(x * (width - chip_width)), int(y * (height - chip_height))
            window = (left, top, left + chip_width, top + chip_height)
            overlaps = compute_intersection(np.array(windows).reshape(-1, 4), np.array(window))
            if chip_width > width or chip_height > height or overlaps.any():
                continue
            _add_residual(image[top : window[3], left : window[2]], chip.residual)
            windows.append(_expand_box(window, min(chip_width, chip_height) // 2, width, height))
            x1, y1, x2, y2 = (round(a + b, 1) for a, b in zip(chip.xyxy, (left, top) * 2, strict=True))
            targets.append(InjectedTarget(chip.class_id, (x1, y1, x2, y2), chip.source_frame, chip.fit))
            free_area_px -= chip_width * chip_height
            break
        if free_area_px <= 0:
            break
    return targets


def compute_range_ratio(numerator: float | None, denominator: float | None) -> float:
    """Return the ratio of two values of a `RangeFunction`, or 1 if `numerator` or `denominator` is None."""
    if numerator is None or denominator is None or math.isnan(numerator):
        return 1.0
    return numerator / denominator


def _add_residual(pixels: Image, residual: FloatImage) -> None:
    """Add `residual` to `pixels` in place. Either may be grey or colour."""
    if residual.ndim != pixels.ndim:
        residual = residual[..., None] if pixels.ndim == 3 else residual.mean(axis=2)
    pixels[...] = np.clip(np.rint(pixels + residual), 0, 255)
