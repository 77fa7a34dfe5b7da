import cv2
import numpy as np
import pytest

from skytally.camera.images import convert_to_image, read_image

COUNTS = np.random.default_rng(0).normal(29_500, 60, (256, 320)).astype(np.uint16)
COUNTS[200:206, 100:104] = 29_700
CELSIUS = COUNTS.astype(np.float32) / 100 - 273.15


def compute_max_difference(first, second):
    return np.abs(first.astype(int) - second).max()


@pytest.mark.parametrize(
    "pixels",
    [
        CELSIUS,
        COUNTS / 100,
        COUNTS.astype(np.float32) / 65535,
        COUNTS - 22_000,
        (COUNTS.astype(np.int32) - 32_768).astype(np.int16),
        np.dstack([COUNTS] * 3),
        np.dstack([COUNTS] * 3 + [np.full_like(COUNTS, 65535)]),
    ],
    ids=["celsius", "kelvin", "normalized", "14-bit", "signed", "rgb", "rgba"],
)
def test_image_is_independent_of_storage_format(tmp_path, pixels):
    cv2.imwrite(str(tmp_path / "raw.tif"), pixels)
    image = read_image(tmp_path / "raw.tif")
    assert image.shape == COUNTS.shape
    assert compute_max_difference(image, convert_to_image(COUNTS)) <= 1


@pytest.mark.parametrize("region", [np.s_[:1], np.s_[:8], np.s_[:160], np.s_[:, :12]], ids=str)
@pytest.mark.parametrize(
    ("scene", "fill_value"),
    [
        *((COUNTS, value) for value in (0, 29_000, 30_000, 65535)),
        *((CELSIUS, value) for value in (0, -9999, np.nan, np.inf, 3.4e38, -3.4e38)),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_no_data_or_saturated_region_does_not_change_scene(scene, fill_value, region):
    pixels = scene.copy()
    pixels[region] = fill_value
    expected = convert_to_image(scene)
    expected[region] = np.median(expected)
    assert compute_max_difference(convert_to_image(pixels), expected) <= 6


def test_no_data_saturated_and_telemetry_rows_together_do_not_change_scene():
    pixels = COUNTS.copy()
    pixels[:40], pixels[40:80] = 0, 65535
    pixels[80:88] = np.random.default_rng(1).integers(0, 65535, (8, 320))
    assert compute_max_difference(convert_to_image(pixels)[88:], convert_to_image(COUNTS)[88:]) <= 6


def test_irregular_no_data_is_replaced_but_saturated_object_is_white():
    pixels = COUNTS.copy()
    pixels[np.tril_indices(100)], pixels[150:190, 150:190] = 0, 65535
    image = convert_to_image(pixels)
    assert (image[90, 0], image[170, 170]) == (pytest.approx(104, abs=3), 255)


def test_small_object_on_uniform_background_stays_visible():
    pixels = np.full((256, 320), 0.4, np.float32)
    pixels[100:106, 100:104] = 0.41
    image = convert_to_image(pixels)
    assert image[100, 100] - image[0, 0] > 150


def test_frame_without_finite_values_is_black():
    assert not convert_to_image(np.full((8, 8), np.nan, np.float32)).any()
