"""Object sizes at the model's input, and recall by size."""

import numpy as np
import pytest
from msgspec.structs import replace

from skytally.metrics.size_recall import bin_recall_by_size, compute_input_scale
from skytally.schema.calibration import SizeBin, Tiling
from support.flights import PIPELINE


@pytest.mark.parametrize(
    ("resizing", "tiling", "expected"),
    [
        ("centred letterbox to 640×640", None, 1 / 3),
        ("stretch to 480×1080", None, 0.5),
        ("short side 800", None, 1333 / 1920),
        ("centred letterbox to 640×640", Tiling(320), 2.0),
    ],
)
def test_input_scale_of_a_1080p_frame(resizing, tiling, expected):
    pipeline = replace(PIPELINE, preprocessing=f"RGB, 0-1, {resizing}", tiling=tiling)
    assert compute_input_scale(pipeline, (1920, 1080)) == pytest.approx(expected)


def test_bins_are_equally_populated_and_ascending():
    sizes_px = np.arange(62.0, 0.0, -1.0)
    assert bin_recall_by_size(sizes_px, sizes_px > 21) == [SizeBin(16.0, 10, 31), SizeBin(47.0, 31, 31)]
    assert bin_recall_by_size(sizes_px[:3], sizes_px[:3] > 0) == [SizeBin(61.0, 3, 3)]
