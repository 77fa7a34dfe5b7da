"""Camera faults are told from a change of scene, on real thermal frames."""

import cv2
import numpy as np
import pytest

from skytally.estimation.injection_totals import list_changed_conditions
from skytally.injection.conditions import ConditionComparator, crop_measurement_window, measure_conditions

FAULTS = {
    "none": (lambda image: image, []),
    "defocus": (lambda image: cv2.GaussianBlur(image, (0, 0), 2), ["blur"]),
    "vertical motion blur": (lambda image: cv2.blur(image, (1, 9)), ["blur"]),
    "noise": (
        lambda image: np.clip(np.random.default_rng(0).normal(image, 6), 0, 255).astype(np.uint8),
        ["noise"],
    ),
    "low contrast": (lambda image: image // 4 + 90, ["contrast"]),
    "inverted": (lambda image: 255 - image, ["palette"]),
    "false colour": (lambda image: cv2.applyColorMap(image, cv2.COLORMAP_INFERNO), ["palette"]),
}


def measure_frame(image):
    return measure_conditions(image, crop_measurement_window(image))


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_after_the_pass_changes_its_own_condition(data, fault):
    apply_fault, expected = FAULTS[fault]
    paths = sorted((data / "hit-uav/images/20210118").iterdir())
    comparator = ConditionComparator()
    for frame, path in enumerate(paths[:20:2]):
        comparator.add_reference_frame(frame, *measure_frame(cv2.imread(str(path), 0)))
    for path in paths[60::25]:
        change = comparator.compare_search_frame(*measure_frame(apply_fault(cv2.imread(str(path), 0))), 1.0)
    assert list_changed_conditions(change) == expected


@pytest.mark.parametrize("shape", [(8, 8), (2160, 3840, 3)])
def test_featureless_frames_are_unchanged(shape):
    comparator = ConditionComparator()
    comparator.add_reference_frame(1, *measure_frame(np.full(shape, 20, np.uint8)))
    change = comparator.compare_search_frame(*measure_frame(np.full(shape, 200, np.uint8)), 1.0)
    assert list_changed_conditions(change) == []
