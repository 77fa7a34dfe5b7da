"""Chips keep their subject's appearance and box, and are placed apart, on the ground and to scale."""

import math
import random

import numpy as np
import pytest

from skytally.injection.compositor import adapt_chip, composite_chips, cut_chips
from skytally.metrics.boxes import compute_intersection
from skytally.schema.records import LabelBox
from skytally.schema.reference import ConditionChange


def cut_square(boxes=((20, 30, 30, 40),)):
    image = np.full((100, 100), 50, np.uint8)
    image[30:40, 20:30] = 150
    ground = image.copy()
    return cut_chips(
        ground, 7, [LabelBox(box, "person") for box in boxes], ["person"], lambda x, y: 1.0
    ), ground


def composite_squares(image, count, get_range=lambda x, y: None, occupied=()):
    (chip,), _ = cut_square()
    composite = image.copy()
    return composite, composite_chips(
        composite, [chip] * count, occupied, get_range, ConditionChange(), random.Random(0)
    )


@pytest.mark.parametrize("shape", [(300, 400), (300, 400, 3)])
def test_chip_adds_its_contrast_inside_its_box_and_nothing_outside(shape):
    image = np.full(shape, 90, np.uint8)
    composite, targets = composite_squares(image, 20)
    expected = image.copy()
    for x1, y1, x2, y2 in (map(int, target.xyxy) for target in targets):
        expected[y1:y2, x1:x2] = 190
    assert (len(targets), {target.source_frame for target in targets}) == (20, {7})
    assert np.abs(composite.astype(int) - expected).max() <= 1
    assert (image == 90).all()


def test_ground_without_subjects_is_returned():
    assert np.ptp(cut_square()[1]) <= 1


def test_truncated_and_overlapping_subjects_are_kept_and_boxes_outside_the_image_are_not():
    chips, _ = cut_square([(20, 30, 30, 40), (25, 32, 35, 42), (-5, 95, 6, 105), (200, 200, 210, 210)])
    assert [(x2 - x1, y2 - y1) for x1, y1, x2, y2 in (chip.xyxy for chip in chips)] == [
        (10, 10),
        (10, 10),
        (6, 5),
    ]


def test_targets_are_scaled_for_range_and_avoid_the_sky_and_occupied_boxes():
    occupied = (0, 0, 100, 300)
    _, targets = composite_squares(
        np.zeros((300, 400), np.uint8), 20, lambda x, y: 2.0 if y > 150 else math.nan, [occupied]
    )
    boxes = np.array([target.xyxy for target in targets])
    assert boxes[:, 2:] - boxes[:, :2] == pytest.approx(5)
    assert boxes[:, 1].min() > 140
    assert not compute_intersection(boxes, np.array(occupied)).any()


def test_chip_is_degraded_by_the_change_and_never_improved():
    (chip,), _ = cut_square()
    change = ConditionChange(extra_blur_px=(4, 0), blur_ratio=3, contrast_ratio=0.5, is_inverted=True)
    degraded = adapt_chip(chip, 1, change).residual
    assert degraded.sum() == pytest.approx(-0.5 * chip.residual.sum(), rel=0.01)
    assert ((degraded < -2).any(axis=1).sum(), degraded.min() > -45) == (10, True)
    assert (
        adapt_chip(chip, 1, ConditionChange(blur_ratio=0.5, contrast_ratio=3)).residual == chip.residual
    ).all()
