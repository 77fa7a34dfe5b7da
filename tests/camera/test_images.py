import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.camera.images import compute_crop_region, convert_to_image, encode_jpeg, list_images, read_image
from skytally.common.errors import InputError
from support.camera_server import add_exif, make_numbered_image

JPEG = encode_jpeg(make_numbered_image(1), 90)


@pytest.fixture(scope="module")
def decode_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("images") / "ภาพ 사진.jpg"

    def write_and_read(data):
        path.write_bytes(data)
        return read_image(path)

    return write_and_read


def test_exif_orientation_rotates_size_and_pixels(decode_file):
    image = decode_file(add_exif(JPEG, orientation=6))
    assert image.shape == (320, 240, 3)
    assert image[:, :16].min() > 190  # the stripe along the bottom is now on the left


@given(length=st.integers(0, len(JPEG)))
def test_truncated_jpeg_with_complete_thumbnail_is_rejected(decode_file, length):
    complete = add_exif(JPEG, 1, thumbnail=encode_jpeg(np.zeros((8, 8), np.uint8), 50))
    with pytest.raises(InputError, match="ภาพ 사진"):
        decode_file(complete[:length])


def test_jpeg_with_zero_filled_end_is_rejected(decode_file):
    with pytest.raises(InputError, match="truncated"):
        decode_file(JPEG[:-5000] + bytes(5000))


def test_jpeg_without_end_marker_is_accepted_only_if_nearly_complete(decode_file):
    assert np.array_equal(decode_file(JPEG[:-2]), decode_file(JPEG))
    assert np.array_equal(decode_file(JPEG[:-4])[:, :-16], decode_file(JPEG)[:, :-16])
    with pytest.raises(InputError, match="truncated"):
        decode_file(JPEG[:-40])


@pytest.mark.parametrize("camera", ["H20T", "XT2", "XTS"])
def test_dji_thermal_still_is_decoded(data, camera):
    assert read_image(data / "dji" / "stills" / f"DJI_{camera}.jpg").shape == (512, 640, 3)


def test_data_after_jpeg_end_marker_is_ignored(decode_file):
    assert np.array_equal(decode_file(JPEG + b"a thermal camera's raw data"), decode_file(JPEG))


def test_progressive_jpeg_is_accepted_only_if_complete(decode_file):
    data = cv2.imencode(".jpg", make_numbered_image(1), [cv2.IMWRITE_JPEG_PROGRESSIVE, 1])[1].tobytes()
    assert decode_file(data).shape == (240, 320, 3)
    with pytest.raises(InputError, match="truncated"):
        decode_file(data[: len(data) * 3 // 4])


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=4))
def test_corrupt_header_yields_image_or_input_error(decode_file, mutations):
    data = bytearray(JPEG)
    for offset, byte in mutations:
        data[offset] = byte
    try:
        assert decode_file(data).dtype == np.uint8
    except InputError as error:
        assert "ภาพ" in str(error)


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.full((4, 4), 7, np.uint8), 7),
        (np.full((4, 4, 4), (1, 2, 3, 255), np.uint8), [1, 2, 3]),
        (np.full((4, 4, 3), (256, 512, 65535), np.uint16), [1, 2, 255]),
    ],
)
def test_decoded_image_is_8_bit_grayscale_or_bgr(decode_file, pixels, expected):
    assert decode_file(cv2.imencode(".png", pixels)[1].tobytes())[0, 0].tolist() == expected


def test_16_bit_thermal_frame_keeps_contrast_despite_dead_pixels(decode_file):
    counts = np.random.default_rng(0).integers(29_000, 29_200, (256, 320)).astype(np.uint16)
    counts[0, 0], counts[4, 4] = 0, 65535
    counts[100:106, 100:104] = 29_260
    image = decode_file(cv2.imencode(".tiff", counts)[1].tobytes())
    background = image[10:90]
    assert background.max() - background.min() > 150
    assert image[100:106, 100:104].min() > background.max() + 30


def test_uniform_thermal_frame_does_not_divide_by_zero():
    assert np.ptp(convert_to_image(np.full((8, 8, 1), 30_000, np.uint16))) == 0


def test_list_images_sorts_naturally_and_skips_other_files(tmp_path):
    image_names = ["2.jpg", "10.JPG", "a2.png", "a2_1.png", "A10.png", "ภาพ2.jpg", "ภาพ10.jpg"]
    for name in (*image_names, ".DS_Store", "._2.jpg", "Thumbs.db", "2.txt"):
        (tmp_path / name).touch()
    (tmp_path / "directory.jpg").mkdir()
    assert [path.name for path in list_images(tmp_path)] == image_names


@pytest.mark.parametrize(
    ("xyxy", "square", "expected"),
    [
        ((95, 45, 105, 55), False, (64, 14, 136, 86)),
        ((0, 90, 10, 100), False, (0, 28, 72, 100)),
        ((70, 40, 130, 60), False, (25, 0, 175, 100)),
        ((70, 40, 130, 60), True, (50, 0, 150, 100)),
    ],
)
def test_crop_region_surrounds_box_and_stays_inside_image(xyxy, square, expected):
    assert compute_crop_region(np.zeros((100, 200), np.uint8), xyxy, square=square) == expected
