import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from skytally.camera.exif import read_orientation
from skytally.camera.images import encode_jpeg, read_image
from skytally.common.errors import InputError
from skytally.datasets.orientation import OrientationCheck
from skytally.metrics.boxes import Detections
from skytally.schema.records import LabelBox
from support.camera_server import add_exif
from support.external_services import run_skytally
from support.graphs import draw_blobs, write_blob_detector

STORED_SIZE = (160, 96)
STORED_BOX = (16, 64, 40, 80)


def write_tagged_image(path, orientation):
    """Write an image with a white STORED_BOX. Return its displayed size and the box as it is displayed."""
    pixels = np.zeros(STORED_SIZE[::-1], np.uint8)
    pixels[64:80, 16:40] = 255
    path.write_bytes(add_exif(encode_jpeg(pixels, 95), orientation))
    image = read_image(path)
    left, top, width, height = cv2.boundingRect((image > 128).astype(np.uint8))
    return image.shape[::-1], (left, top, left + width, top + height)


def check_labels(path, size, label_boxes, detected_box):
    """Check one image for each of `label_boxes`."""
    check = OrientationCheck(Path("labels.json"))
    for box in label_boxes:
        check.add_image(
            path, size, [LabelBox(box, "person")], Detections.from_candidates([(0, 0.6, *detected_box)])
        )
    check.validate_images()


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_labels_on_stored_pixels_are_rejected_for_each_orientation(tmp_path, orientation, is_normalized):
    path = tmp_path / "a.jpg"
    size, displayed_box = write_tagged_image(path, orientation)
    scale = np.divide(size * 2, STORED_SIZE * 2) if is_normalized else np.ones(4)
    check_labels(path, size, [displayed_box], displayed_box)
    with pytest.raises(InputError, match=rf"a\.jpg.*EXIF orientation tag \({orientation}\)"):
        check_labels(path, size, [tuple(scale * STORED_BOX)], displayed_box)


def test_missed_object_and_isolated_coincidence_are_not_errors(tmp_path):
    path = tmp_path / "a.jpg"
    size, displayed_box = write_tagged_image(path, 3)
    check_labels(path, size, [(70, 40, 90, 56)], displayed_box)
    check_labels(path, size, [STORED_BOX, displayed_box, displayed_box], displayed_box)


@pytest.mark.parametrize("content", [b"", b"II*\0", b"\xff\xd8Exif\0\0MM\0*\xff\xff\xff\xff", None])
def test_missing_or_corrupt_exif_reads_as_upright(tmp_path, content):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    assert read_orientation(tmp_path / "a.jpg") == 1


def test_each_command_names_orientation_tag(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "a.jpg").write_bytes(add_exif(encode_jpeg(draw_blobs([(16, 32, 0.9)]), 100), 3))
    labels = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 128, "height": 128}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [16, 32, 16, 16]}],
        "categories": [{"id": 1, "name": "person"}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    write_blob_detector(tmp_path / "blobs.onnx")
    model = "--model blobs.onnx --threshold 0.5"
    run_skytally(*f"run --source images {model} --flight-id one".split(), cwd=tmp_path)
    for command in (
        f"run --source images {model}",
        f"evaluate {model}",
        "evaluate --detections flights/one",
        "audit flights/one",
    ):
        result = run_skytally(*command.split(), "--labels", "labels.json", cwd=tmp_path)
        assert (result.returncode, "EXIF orientation tag (3)" in result.stderr) == (2, True), result.stderr
