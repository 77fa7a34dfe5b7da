"""Class selection, box geometry, NMS and pipeline identity."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.common.errors import InputError
from skytally.common.pixels import resize_image
from skytally.detector.preprocess import InputBuffer
from support.graphs import draw_blobs, get_blob_box, open_detector, write_blob_detector, write_constant_model

BLANK_IMAGE = np.zeros((64, 64, 3), np.uint8)


def build_yolov8_model(path, rows, **metadata):
    tensor = np.zeros((84, len(rows[0])))
    tensor[: len(rows)] = rows
    return write_constant_model(path, {"output0": tensor.T}, **metadata)


@pytest.fixture
def swimmer_model(tmp_path):
    rows = [[20, 20, 10, 10, 0.9, 0.6, 0], [40, 40, 10, 10, 0, 0, 0.5]]
    return build_yolov8_model(tmp_path / "m.onnx", rows, names={0: "Swimmer", 1: "person", 2: "เรือ"})


def detect_names_and_scores(detector):
    detections = detector.detect(BLANK_IMAGE)
    return [(detector.classes[index], score) for index, score, *_ in detections.to_candidates()]


def test_classes_are_selected_by_case_insensitive_name(swimmer_model):
    assert detect_names_and_scores(open_detector(swimmer_model)) == [
        ("swimmer", 0.9),
        ("person", 0.6),
        ("เรือ", 0.5),
    ]
    assert detect_names_and_scores(open_detector(swimmer_model, classes=("เรือ", "PERSON"))) == [
        ("person", 0.6),
        ("เรือ", 0.5),
    ]


def test_merged_classes_yield_one_box_per_object(swimmer_model):
    detector = open_detector(swimmer_model, class_map={"swimmer": "person"}, classes=("person",))
    assert detect_names_and_scores(detector) == [("person", 0.9)]
    assert detector.pipeline.class_map == {"swimmer": "person"}


def test_unknown_class_error_suggests_similar_name(swimmer_model):
    with pytest.raises(InputError, match="no class 'persons'; did you mean 'person'"):
        open_detector(swimmer_model, classes=("persons",))


def test_one_based_class_ids_map_to_correct_names(tmp_path):
    outputs = {"dets": [[0.5, 0.5, 0.2, 0.2]], "labels": [[-20.0, 0.0, -20.0]]}
    metadata = '{"class_id_to_name": {"1": "person", "2": "boat"}}'
    detector = open_detector(write_constant_model(tmp_path / "m.onnx", outputs, rfdetr_inference=metadata))
    assert detector.classes == ["person", "boat"]
    assert detect_names_and_scores(detector) == [("person", 0.5)]


def test_unnamed_classes_default_to_coco_or_use_names_setting(tmp_path):
    coco = open_detector(build_yolov8_model(tmp_path / "coco.onnx", [[20, 20, 10, 10, *np.eye(80)[8] / 2]]))
    assert detect_names_and_scores(coco) == [("boat", 0.5)]
    assert coco.notes == ["coco.onnx has no class names; the COCO names are assumed."]
    custom_path = build_yolov8_model(tmp_path / "own.onnx", [[20, 20, 10, 10, 0, 0.5]])
    assert detect_names_and_scores(open_detector(custom_path, names=("dog", "Kayak"))) == [("kayak", 0.5)]


@pytest.fixture(scope="module")
def input_buffers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    deim_outputs = {"labels": np.array([0]), "boxes": np.zeros((1, 4)), "scores": np.zeros(1)}
    models = [
        ({"output0": np.zeros((5, 8400))}, (1, 3, 640, 640)),
        ({"output0": np.zeros((5, 8400))}, (1, 3, "h", "w")),
        ({"output0": np.zeros((8400, 6))}, (1, 3, 640, 640)),
        (deim_outputs, (1, 3, 320, 480)),
    ]
    paths = [
        write_constant_model(directory / f"{index}.onnx", outputs, shape, names={0: "person"})
        for index, (outputs, shape) in enumerate(models)
    ]
    return [InputBuffer(detector.session, detector.family) for detector in map(open_detector, paths)]


def assert_boxes_round_trip(input_buffer, width, height):
    tensor, transform = input_buffer.load_image(np.zeros((height, width), np.uint8))
    left, top, content_width, content_height = cv2.boundingRect(np.uint8(tensor[0, 0] == 0))
    content_box = np.array([[left, top, left + content_width, top + content_height]], float)
    inner_box = content_box + np.array([content_width, content_height, -content_width, -content_height]) / 4
    assert transform.map_boxes_to_image(content_box)[0] == pytest.approx([0, 0, width, height])
    assert transform.map_boxes_to_image(inner_box)[0] == pytest.approx(
        np.array([width, height] * 2) * [0.25, 0.25, 0.75, 0.75]
    )


def test_boxes_of_3775_by_1571_frame_round_trip_exactly(input_buffers):
    for input_buffer in input_buffers:
        assert_boxes_round_trip(input_buffer, 3775, 1571)


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 3))
def test_boxes_of_any_frame_size_round_trip_exactly(input_buffers, width, height, buffer_index):
    assert_boxes_round_trip(input_buffers[buffer_index], width, height)


def test_one_third_resize_equals_bilinear_resize():
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    assert (resize_image(frame, (640, 360)) == cv2.resize(frame, (640, 360))).all()


def test_nms_removes_duplicate_box_and_keeps_adjacent_box(tmp_path):
    rows = [[20, 20, 20, 20, 0.8], [21, 20, 20, 20, 0.9], [32, 20, 20, 20, 0.7]]
    path = build_yolov8_model(tmp_path / "m.onnx", rows, names={0: "person"})
    assert open_detector(path).detect(BLANK_IMAGE).score.tolist() == [0.9, 0.7]
    assert open_detector(path, nms_iou=0.2).detect(BLANK_IMAGE).score.tolist() == [0.9]


def test_detection_count_is_unlimited(tmp_path):
    blobs = [(left, top, 0.5) for left in range(0, 640, 32) for top in range(0, 640, 32)]
    detector = open_detector(write_blob_detector(tmp_path / "m.onnx", size=(640, 640)))
    assert len(detector.detect(draw_blobs(blobs, (640, 640)))) == 400


def test_score_equal_to_min_score_is_kept(tmp_path):
    detector = open_detector(write_blob_detector(tmp_path / "m.onnx"), floor=0.6)
    assert detector.detect(draw_blobs([(8, 8, 0.6), (60, 60, 0.59)])).to_candidates() == [
        (0, 0.6, *get_blob_box(8, 8))
    ]


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"nms_iou": 0.5}, "nms_iou is 0.5, not 0.7"),
        ({"floor": 0.1}, "floor is 0.1, not 0.01"),
        (
            {"tile_px": 128},
            "tiling is Tiling(size_px=128, overlap=0.2, whole_frame=True, layout='fitted'), not None",
        ),
        ({"class_map": {"person": "swimmer"}}, "class_map is {'person': 'swimmer'}, not {}"),
        ({"workers": 1, "classes": ("person",)}, None),
    ],
)
def test_pipeline_differences_list_only_settings_that_affect_scores(tmp_path, settings, difference):
    path = write_blob_detector(tmp_path / "m.onnx")
    differences = open_detector(path, **settings).pipeline.describe_differences(open_detector(path).pipeline)
    assert differences == ([difference] if difference else [])
