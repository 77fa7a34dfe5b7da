"""Each family's test model outputs one boat in that family's layout. All must decode to the same box."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from skytally.common.errors import InputError
from skytally.detector.families import FAMILIES
from skytally.detector.preprocess import InputBuffer
from support.graphs import draw_blobs, get_blob_box, open_detector, write_blob_detector, write_constant_model

NAMES = {0: "person", 1: "car", 2: "Boat"}
CELL_COUNT = 8 * 8 + 4 * 4 + 2 * 2
BLANK_IMAGE = np.zeros((64, 128, 3), np.uint8)
EXPECTED_BOX, SCORE = [32, 16, 64, 48], 0.75
SIZES_INPUT = [("orig_target_sizes", np.int64, [1, 2])]
MASK_INPUT = [("pixel_mask", np.int64, [1, "h", "w"])]


def make_rows(row_count, row, index=0, fill_value=0.0):
    values = np.full((row_count, len(row)), fill_value)
    values[index] = row
    return values


def make_logits(row, background_row):
    return np.vstack([[row], [background_row] * 4]).astype(float)


NORMALIZED_BOX = [0.375, 0.5, 0.25, 0.5]
BOXES = make_rows(5, NORMALIZED_BOX)
SIGMOID_LOGITS = make_logits([-20, -20, np.log(3)], [-20] * 3)
DEIM_OUTPUTS = {
    "labels": np.array([2, 0]),
    "boxes": make_rows(2, [16, 16, 32, 48]),
    "scores": np.array([SCORE, 0.001]),
}
CASES = {
    "yolov8": ({"output0": make_rows(CELL_COUNT, [24, 32, 16, 16, 0, 0, SCORE]).T}, {}),
    "yolo-one-to-one": ({"output0": make_rows(CELL_COUNT, [24, 32, 16, 16, 0, 0, SCORE]).T}, None),
    "yolov8-transposed": ({"output0": make_rows(CELL_COUNT, [24, 32, 16, 16, 0, 0, SCORE])}, {}),
    "yolov9-dual": (
        {
            "output0": make_rows(CELL_COUNT, [40, 32, 16, 16, 0.9, 0, 0]).T,
            "2731": make_rows(CELL_COUNT, [24, 32, 16, 16, 0, 0, SCORE]).T,
            "raw_level": np.zeros((64 + 3, 8, 8)),
        },
        {},
    ),
    "yolo-nas": (
        {"913": make_rows(CELL_COUNT, [16, 24, 32, 40]), "904": make_rows(CELL_COUNT, [0, 0, SCORE])},
        {},
    ),
    "yolov7-end2end": ({"output": [[0, 16, 24, 32, 40, 2, SCORE]]}, {"has_batch_axis": False}),
    "yolo-end2end": ({"output0": make_rows(30, [16, 24, 32, 40, SCORE, 2])}, {"end2end": True}),
    "yolo-nms": ({"output0": make_rows(30, [16, 24, 32, 40, SCORE, 2])}, {"args": {"nms": True}}),
    "yolov5": ({"output0": make_rows(3 * CELL_COUNT, [24, 32, 16, 16, 0.875, 0, 0, SCORE / 0.875])}, {}),
    # The cell in row 1 and column 2 of the finest grid.
    "yolox": ({"output": make_rows(CELL_COUNT, [1, 1, np.log(2), np.log(2), SCORE, 0, 0, 1], index=10)}, {}),
    "yolox-decoded": ({"output": make_rows(CELL_COUNT, [24, 16, 16, 16, SCORE, 0, 0, 1])}, None),
    "ultralytics-rtdetr": (
        {"output0": make_rows(30, [*NORMALIZED_BOX, 0, 0, SCORE])},
        {"description": "RT-DETR-l model"},
    ),
    "ultralytics-rtdetr-rows": (
        {"output0": make_rows(30, [*NORMALIZED_BOX, SCORE, 2])},
        {"head": "RTDETRDecoder"},
    ),
    "deim": (DEIM_OUTPUTS, {"extra": SIZES_INPUT}),
    "deim-imagenet": (DEIM_OUTPUTS, {"extra": SIZES_INPUT, "tensor": "backbone.dinov3"}),
    "rf-detr": ({"dets": BOXES, "labels": SIGMOID_LOGITS}, {}),
    "hf-rtdetr": ({"logits": SIGMOID_LOGITS, "pred_boxes": BOXES}, {"tensor": "enc_score_head"}),
    "detr": (
        {"logits": make_logits([-20, -20, np.log(3), 0], [0, 0, 0, 20]), "pred_boxes": BOXES},
        {"tensor": "class_labels_classifier", "extra": MASK_INPUT},
    ),
}


def build_detector(directory, family, **overrides):
    outputs, metadata = CASES[family]
    path = write_constant_model(
        directory / "model.onnx", outputs, **{"names": NAMES} | (metadata or {}) | overrides
    )
    return open_detector(path, family=family if metadata is None else None)


def test_every_family_has_test_case():
    assert set(CASES) == set(FAMILIES)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("family", CASES)
def test_family_is_detected_and_decoded(tmp_path, family, dtype, channels):
    detector = build_detector(tmp_path, family, dtype=dtype, shape=(1, channels, 64, 64))
    detections = detector.detect(BLANK_IMAGE)
    assert detector.pipeline.family == family
    assert [detector.classes[class_id] for class_id in detections.class_id] == ["boat"]
    assert detections.xyxy[0] == pytest.approx(EXPECTED_BOX, abs=0.11)
    assert detections.score[0] == pytest.approx(SCORE, abs=0.001)


@pytest.mark.parametrize("family", CASES)
def test_dynamic_input_matches_static_input(tmp_path, family):
    square = np.zeros((128, 128, 3), np.uint8)
    static = build_detector(tmp_path, family).detect(square)
    dynamic = build_detector(tmp_path, family, shape=("batch", 3, "h", "w"), imgsz=[64, 64]).detect(square)
    assert len(static) == 1
    assert dynamic.to_candidates() == static.to_candidates()


@pytest.mark.parametrize("shape", [(1, 64, 64, 3), (1, 64, 64, 1), (4, 3, 64, 64), (2, 64, 64, 3)])
@pytest.mark.parametrize("family", CASES)
def test_nhwc_input_and_fixed_batch_are_decoded(tmp_path, family, shape):
    expected = build_detector(tmp_path, family).detect(BLANK_IMAGE).to_candidates()
    extra = [
        (name, dtype, [shape[0], *sizes[1:]])
        for name, dtype, sizes in (CASES[family][1] or {}).get("extra", [])
    ]
    detector = build_detector(tmp_path, family, shape=shape, extra=extra)
    assert detector.detect(BLANK_IMAGE).to_candidates() == expected
    assert any("fixed batch" in note for note in detector.notes) == (shape[0] > 1)


def preprocess_image(detector, image):
    return InputBuffer(detector.session, detector.family).load_image(image)[0][0]


RGB = np.array([0.8, 0.4, 0.2])
IMAGENET_RGB = (RGB - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


@pytest.mark.parametrize(
    ("family", "values", "rows", "padding"),
    [
        ("yolov8", RGB, (16, 48), 114 / 255),
        ("yolo-end2end", RGB, (16, 48), 114 / 255),
        ("yolov5", RGB, (16, 48), 114 / 255),
        ("yolox", [51, 102, 204], (0, 32), 114),
        ("ultralytics-rtdetr", RGB, (0, 64), 0),
        ("deim", RGB, (0, 64), 0),
        ("hf-rtdetr", RGB, (0, 64), 0),
        ("deim-imagenet", IMAGENET_RGB, (0, 64), 0),
        ("rf-detr", IMAGENET_RGB, (0, 64), 0),
        ("detr", IMAGENET_RGB, (0, 64), 0),
    ],
)
def test_family_determines_channel_order_normalization_and_resizing(tmp_path, family, values, rows, padding):
    expected = np.full((3, 64, 64), padding, np.float32)
    expected[:, slice(*rows)] = np.array(values)[:, None, None]
    image = np.full((64, 128, 3), (51, 102, 204), np.uint8)
    assert preprocess_image(build_detector(tmp_path, family), image) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "size", "expected"),
    [
        ("yolov8", (1080, 1920), (384, 640)),
        ("detr", (600, 800), (800, 1067)),
        ("detr", (500, 2000), (333, 1333)),
    ],
)
def test_dynamic_input_follows_frame_aspect_ratio(tmp_path, family, size, expected):
    detector = build_detector(tmp_path, family, shape=(1, 3, "h", "w"))
    assert preprocess_image(detector, np.zeros((*size, 3), np.uint8)).shape[1:] == expected


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("grayscale", [True, False])
def test_grayscale_and_color_images_work_with_either_model(tmp_path, channels, grayscale):
    image = draw_blobs([(40, 60, 0.8)])
    detections = open_detector(write_blob_detector(tmp_path / "m.onnx", channels=channels)).detect(
        image[..., 0].copy() if grayscale else image
    )
    assert detections.to_candidates() == [(0, 0.8, *get_blob_box(40, 60))]


class SingleImageReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"images": np.float32(draw_blobs([(8, 8, 1)]).transpose(2, 0, 1)[None] / 255)}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("mode", ["dynamic", "QDQ", "QOperator"])
def test_int8_models_are_decoded(tmp_path, mode):
    original, int8 = write_blob_detector(tmp_path / "m.onnx"), tmp_path / "int8.onnx"
    options = {"op_types_to_quantize": ["Conv"], "weight_type": quantization.QuantType.QUInt8}
    if mode == "dynamic":
        quantization.quantize_dynamic(original, int8, **options)
    else:
        options |= {
            "activation_type": quantization.QuantType.QUInt8,
            "quant_format": quantization.QuantFormat[mode],
        }
        quantization.quantize_static(original, int8, SingleImageReader(), **options)
    assert any("QuantizeLinear" in node.op_type for node in onnx.load(int8).graph.node)
    detections = open_detector(int8).detect(draw_blobs([(40, 60, 0.8)]))
    assert detections.xyxy.tolist() == [list(get_blob_box(40, 60))]
    assert detections.score[0] == pytest.approx(0.8, abs=0.01)


def test_builtin_min_score_sets_pipeline_floor_and_adds_note(tmp_path):
    detector = build_detector(tmp_path, "yolo-nms")
    assert detector.pipeline.floor == 0.25
    assert "no lower threshold exists" in detector.notes[0]


@pytest.mark.parametrize(
    ("outputs", "choices"),
    [
        (CASES["yolo-end2end"][0], "yolo-end2end, yolo-nms"),
        (CASES["yolox-decoded"][0], "yolox-decoded"),
        (CASES["hf-rtdetr"][0], "detr, hf-rtdetr"),
    ],
)
def test_ambiguous_model_error_lists_compatible_families(tmp_path, outputs, choices):
    with pytest.raises(InputError, match=f"specify --family, one of .*{choices}"):
        open_detector(write_constant_model(tmp_path / "m.onnx", outputs, names=NAMES))


@pytest.mark.parametrize(("row_count", "family"), [(3 * CELL_COUNT, "yolov5"), (CELL_COUNT, "yolox")])
def test_single_class_six_column_output_is_not_detected_as_top_k(tmp_path, row_count, family):
    path = write_constant_model(
        tmp_path / "m.onnx", {"output": np.zeros((row_count, 6))}, names={0: "person"}
    )
    assert open_detector(path).pipeline.family == family


@pytest.mark.parametrize(
    ("family", "message"), [("deim", "incompatible with --family deim"), ("ssd", "unknown")]
)
def test_incompatible_or_unknown_family_is_rejected(tmp_path, family, message):
    with pytest.raises(InputError, match=message):
        open_detector(write_blob_detector(tmp_path / "m.onnx"), family=family)


def test_full_top_k_output_is_reported(tmp_path):
    rows = [[4 * n, 20, 4 * n + 3, 30, 0.9 - n / 100, 0] for n in range(10)]
    path = write_constant_model(tmp_path / "m.onnx", {"output0": rows}, names=NAMES, end2end=True)
    detector = open_detector(path)
    assert detector.get_warning(0.5) == ""
    assert len(detector.detect(BLANK_IMAGE)) == 10
    assert "boxes scoring up to 0.81 were lost" in detector.get_warning(0.5)
    assert detector.get_warning(0.85) == ""


# Golden values. Calibration files and flight logs store these strings, and a calibration is rejected when
# its string differs from the detector's. Never update them to follow a change in the source.
STORED_PREPROCESSING = {
    # family: (static input, dynamic input)
    "yolov8": ("RGB, 0-1, centred letterbox to 64×64", "RGB, 0-1, centred letterbox within 64×64"),
    "yolo-one-to-one": ("RGB, 0-1, centred letterbox to 64×64", "RGB, 0-1, centred letterbox within 64×64"),
    "yolo-end2end": ("RGB, 0-1, centred letterbox to 64×64", "RGB, 0-1, centred letterbox within 64×64"),
    **dict.fromkeys(
        ("yolov8-transposed", "yolov9-dual", "yolo-nas", "yolov7-end2end"),
        ("RGB, 0-1, centred letterbox to 64×64", "RGB, 0-1, centred letterbox within 64×64"),
    ),
    "yolo-nms": ("RGB, 0-1, centred letterbox to 64×64", "RGB, 0-1, centred letterbox within 64×64"),
    "yolov5": ("RGB, 0-1, centred letterbox to 64×64", "RGB, 0-1, centred letterbox within 64×64"),
    "yolox": ("BGR, 0-255, top-left letterbox to 64×64", "BGR, 0-255, top-left letterbox within 64×64"),
    "yolox-decoded": (
        "BGR, 0-255, top-left letterbox to 64×64",
        "BGR, 0-255, top-left letterbox within 64×64",
    ),
    "ultralytics-rtdetr": ("RGB, 0-1, stretch to 64×64", "RGB, 0-1, stretch to 64×64"),
    "ultralytics-rtdetr-rows": ("RGB, 0-1, stretch to 64×64", "RGB, 0-1, stretch to 64×64"),
    "deim": ("RGB, 0-1, stretch to 64×64", "RGB, 0-1, stretch to 64×64"),
    "deim-imagenet": (
        "RGB, ImageNet mean and std, stretch to 64×64",
        "RGB, ImageNet mean and std, stretch to 64×64",
    ),
    "rf-detr": (
        "RGB, ImageNet mean and std, stretch to 64×64",
        "RGB, ImageNet mean and std, stretch to 64×64",
    ),
    "detr": ("RGB, ImageNet mean and std, stretch to 64×64", "RGB, ImageNet mean and std, short side 800"),
    "hf-rtdetr": ("RGB, 0-1, stretch to 64×64", "RGB, 0-1, stretch to 64×64"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_preprocessing_identity_matches_stored_value(tmp_path, family):
    static = build_detector(tmp_path, family).pipeline
    dynamic = build_detector(tmp_path, family, shape=(1, 3, "h", "w"), imgsz=[64, 64]).pipeline
    assert static.family == family
    assert (static.preprocessing, dynamic.preprocessing) == STORED_PREPROCESSING[family]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("yolov8", "grey, 0-1, centred letterbox to 96×64"),
        ("yolox-decoded", "grey, 0-255, top-left letterbox to 96×64"),
        ("rf-detr", "grey, ImageNet mean and std, stretch to 96×64"),
    ],
)
def test_preprocessing_identity_of_wide_grayscale_input_matches_stored_value(tmp_path, family, expected):
    assert build_detector(tmp_path, family, shape=(1, 1, 64, 96)).pipeline.preprocessing == expected
