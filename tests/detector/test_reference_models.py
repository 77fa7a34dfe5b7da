"""Six real model exports, loaded with no family or class name settings."""

import cv2
import pytest

from skytally.datasets.reader import read_labels
from skytally.metrics.boxes import GroundTruth
from skytally.metrics.matcher import match_detections
from skytally.schema.calibration import Matching
from support.graphs import get_real_model_path, open_detector

FRAME_NUMBER = 790


@pytest.fixture(scope="module")
def pedestrian_frame(data):
    video = cv2.VideoCapture(str(data / "pets09" / "vtest.avi"))
    for _ in range(FRAME_NUMBER):
        video.grab()
    (labelled,) = (
        image for image in read_labels(data / "pets09/gt/gt.txt").images if image.frame == FRAME_NUMBER
    )
    return video.retrieve()[1], GroundTruth.from_label_boxes(labelled.label_boxes, ["person"])


@pytest.mark.parametrize(
    ("name", "family", "min_true_positives", "has_class_names"),
    [
        ("yolov8n", "yolov8", 6, True),
        ("yolo11n_int8", "yolov8", 6, True),
        ("yolo26n_int8", "yolo-end2end", 6, True),
        ("yolov5n_fp16", "yolov5", 6, True),
        ("yolox_nano", "yolox", 7, False),
        ("deimv2_atto", "deim", 5, False),
    ],
)
def test_reference_model_detects_pedestrians(
    data, pedestrian_frame, name, family, min_true_positives, has_class_names
):
    image, truth = pedestrian_frame
    detector = open_detector(get_real_model_path(data, name), classes=("Person",))
    matches = match_detections(detector.detect(image).filter_by_threshold([0.25]), truth, Matching())
    assert detector.pipeline.family == family
    assert matches.is_true_positive.sum() >= min_true_positives
    assert any("COCO names are assumed" in note for note in detector.notes) != has_class_names
