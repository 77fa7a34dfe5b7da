"""Real networks re-exported in other layouts: each is decoded like the original, or rejected."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from skytally.camera.images import read_image
from skytally.common.errors import InputError
from skytally.detector.decode import build_anchor_grid
from skytally.detector.families import FAMILIES
from support.graphs import (
    draw_blobs,
    get_blob_box,
    get_real_model_path,
    open_detector,
    rewrite_model,
    write_blob_detector,
    write_constant_model,
)

TRANSPOSE = make_node("Transpose", ["head"], ["rows"], perm=[0, 2, 1])
TO_CORNERS = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
CONSTANTS = {"to_corners": TO_CORNERS, **{f"i{value}": np.array([value]) for value in (0, 1, 2, 4, 5, 999)}}


def slice_columns(source, start, stop, name):
    return make_node("Slice", [source, f"i{start}", f"i{stop}", "i2"], [name])


BOXES_AND_SCORES = [
    TRANSPOSE,
    slice_columns("rows", 0, 4, "cxcywh"),
    slice_columns("rows", 4, 999, "scores"),
    make_node("MatMul", ["cxcywh", "to_corners"], ["boxes"]),
]
YOLOX_GRID = np.float32(build_anchor_grid(416, 416))
DECODE_YOLOX = [
    slice_columns("head", 0, 2, "offsets"),
    slice_columns("head", 2, 4, "log_sizes"),
    slice_columns("head", 4, 999, "all_scores"),
    make_node("Add", ["offsets", "cells"], ["centers"]),
    make_node("Exp", ["log_sizes"], ["sizes"]),
    make_node("Concat", ["centers", "sizes"], ["in_cells"], axis=2),
    make_node("Mul", ["in_cells", "strides"], ["cxcywh"]),
    make_node("Concat", ["cxcywh", "all_scores"], ["decoded"], axis=2),
    make_node("MatMul", ["cxcywh", "to_corners"], ["boxes"]),
    slice_columns("head", 4, 5, "scores"),
]
YOLOX_CONSTANTS = CONSTANTS | {"cells": YOLOX_GRID[:, :2], "strides": YOLOX_GRID[:, 2:]}


def get_load_error(path, **settings):
    with pytest.raises(InputError) as error:
        open_detector(path, **settings)
    return str(error.value).removeprefix(str(path))


@pytest.mark.parametrize(
    ("family", "rewrite"),
    [
        ("yolov8-transposed", {"nodes": [TRANSPOSE], "output_names": ["rows"]}),
        (
            "yolo-nas",
            {"nodes": BOXES_AND_SCORES, "output_names": ["boxes", "scores"], "constants": CONSTANTS},
        ),
        ("yolov8", {"channels_last": True}),
    ],
)
def test_real_yolov8_in_another_layout_gives_same_detections(data, tmp_path, family, rewrite):
    original_path = get_real_model_path(data, "yolov8n")
    image = read_image(min((data / "visdrone" / "images").iterdir()))
    expected = open_detector(original_path, floor=0.25).detect(image)
    detector = open_detector(rewrite_model(original_path, tmp_path / "m.onnx", **rewrite), floor=0.25)
    actual = detector.detect(image)
    assert detector.pipeline.family == family
    assert len(expected) > 3
    assert actual.class_id.tolist() == expected.class_id.tolist()
    assert actual.xyxy == pytest.approx(expected.xyxy, abs=0.11)


def test_no_other_family_accepts_real_transposed_export(data, tmp_path):
    path = rewrite_model(get_real_model_path(data, "yolov8n"), tmp_path / "m.onnx", [TRANSPOSE], ["rows"])
    assert "outside the image" in get_load_error(path, family="ultralytics-rtdetr")
    assert "not objectness" in get_load_error(path, family="yolov5", names=tuple(map(str, range(79))))


def test_only_family_with_model_input_range_is_suggested(data, tmp_path):
    source_path = get_real_model_path(data, "yolox_nano")
    path = rewrite_model(source_path, tmp_path / "m.onnx", DECODE_YOLOX, ["decoded"], YOLOX_CONSTANTS)
    assert get_load_error(path, names=("coco",)).endswith("specify --family, one of yolox-decoded")
    assert get_load_error(path).endswith("specify --family, one of yolox-decoded")


def test_boxes_and_scores_model_with_byte_range_input_is_rejected(data, tmp_path):
    source_path = get_real_model_path(data, "yolox_nano")
    path = rewrite_model(source_path, tmp_path / "m.onnx", DECODE_YOLOX, ["scores", "boxes"], YOLOX_CONSTANTS)
    assert "another range of pixel values" in get_load_error(path, names=("person",))


@pytest.mark.parametrize(
    "name", ["plain", "transposed", "nhwc", "batch2", "boxes_and_scores", "yolov7_end2end"]
)
def test_reported_layout_detects_one_person(data, name):
    directory = data / "cases" / "model-layouts"
    detector = open_detector(directory / f"{name}.onnx", names=("person", "car"), floor=0.5)
    assert detector.detect(read_image(directory / "a.png")).to_candidates() == [(0, 0.9, 27, 22, 37, 42)]


def tile_rows(row, row_count=84):
    return np.tile(np.float32(row), (row_count, 1))


UNKNOWN_LAYOUTS = {
    "per-level heads": {"cls_8": np.zeros((64, 2)), "cls_16": np.zeros((16, 2)), "dis_8": np.zeros((64, 32))},
    "center boxes and scores": {"boxes": tile_rows([32, 32, 10, 20]), "scores": tile_rows([0.9, 0])},
    "normalized boxes and scores": {"scores": tile_rows([0.9, 0]), "boxes": tile_rows([0.1, 0.1, 0.3, 0.4])},
    "boxes and logits": {"boxes": tile_rows([10, 10, 20, 30]), "scores": tile_rows([-7, -9])},
    "class before score": {
        "output": tile_rows([10, 10, 20, 30, 1, 0.9], 30) * [2, 1, 0.5, 1, 1, 1] + [0, 0, 0, 0, 1, 0]
    },
    "keypoint rows": {"output": tile_rows([10, 10, 20, 30, 0.9, 0, 15, 15, 1], 30)},
    "detection output": {"output": np.zeros((1, 100, 7))},
}


@pytest.mark.parametrize("layout", UNKNOWN_LAYOUTS)
def test_unknown_layout_error_lists_shapes_and_suggests_no_family(tmp_path, layout):
    outputs = UNKNOWN_LAYOUTS[layout]
    path = write_constant_model(tmp_path / "m.onnx", outputs)
    message = get_load_error(path, names=("person", "car"))
    assert all(f"{name} {[1, *output.shape]}" in message for name, output in outputs.items())
    assert "images [1, 3, 64, 64]" in message
    assert "--family" not in message
    assert not set(re.findall(r"[\w-]+", message)) & set(FAMILIES)


@pytest.mark.parametrize("mask_name", ["masks", "4245"])
def test_rf_detr_segmentation_export_is_rejected(tmp_path, mask_name):
    outputs = {"dets": np.full((5, 4), 0.5), "labels": np.zeros((5, 2)), mask_name: np.zeros((5, 16, 16))}
    path = write_constant_model(tmp_path / "m.onnx", outputs, names={0: "person"})
    assert "segmentation masks" in get_load_error(path, family="rf-detr")


@pytest.mark.parametrize("order", [("boxes", "scores"), ("scores", "boxes")])
def test_four_class_scores_are_not_decoded_as_boxes(tmp_path, order):
    outputs = {"boxes": tile_rows([10, 10, 20, 30]), "scores": tile_rows([0, 0, 0.5, 0])}
    path = write_constant_model(tmp_path / "m.onnx", {name: outputs[name] for name in order})
    detections = open_detector(path, names=tuple("abcd")).detect(draw_blobs([], (64, 64)))
    assert detections.to_candidates() == [(2, 0.5, 10, 10, 20, 30)]


def test_indexed_rows_of_other_batch_elements_are_dropped(tmp_path):
    rows = [[0, 10, 10, 20, 30, 0, 0.5], [1, 10, 10, 20, 30, 0, 0.5]]
    path = write_constant_model(tmp_path / "m.onnx", {"output": rows}, (2, 3, 64, 64), has_batch_axis=False)
    assert len(open_detector(path, names=("person",)).detect(draw_blobs([]))) == 1


def write_yolov7_end2end(directory, column_order=("class", "score"), use_constant_nodes=False):
    """Write the blob detector with the postprocessing of YOLOv7: at most 2 boxes scoring over 0.35."""
    limits = {"max_boxes": np.array([2]), "iou": np.float32([0.5]), "min_score": np.float32([0.35])}
    limit_nodes = [
        make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        for name, value in limits.items()
    ]
    nodes = [
        *BOXES_AND_SCORES,
        *(limit_nodes if use_constant_nodes else []),
        make_node("Transpose", ["scores"], ["by_class"], perm=[0, 2, 1]),
        make_node("NonMaxSuppression", ["boxes", "by_class", *limits], ["selected"]),
        make_node("Gather", ["selected", "batch_and_anchor"], ["indices"], axis=1),
        make_node("GatherND", ["boxes", "indices"], ["xyxy"]),
        make_node("GatherND", ["scores", "indices"], ["score"]),
        make_node("Cast", ["selected"], ["float_indices"], to=TensorProto.FLOAT),
        make_node("Gather", ["float_indices", "i0"], ["batch"], axis=1),
        make_node("Gather", ["float_indices", "i1"], ["class"], axis=1),
        make_node("Concat", ["batch", "xyxy", *column_order], ["output"], axis=1),
    ]
    constants = CONSTANTS | {"batch_and_anchor": np.array([0, 2])} | ({} if use_constant_nodes else limits)
    source_path = write_blob_detector(directory / "blobs.onnx")
    model = onnx.load(source_path)
    model.graph.node[-2].output[0] = model.graph.node[-1].input[1] = "blob_scores"
    model.graph.initializer[3].name = model.graph.node[-1].input[0] = "blob_boxes"
    onnx.save(model, source_path)
    return rewrite_model(source_path, directory / "m.onnx", nodes, ["output"], constants)


@pytest.mark.parametrize("use_constant_nodes", [False, True])
def test_yolov7_end2end_reports_limits_of_its_nms_node(tmp_path, use_constant_nodes):
    detector = open_detector(
        write_yolov7_end2end(tmp_path, use_constant_nodes=use_constant_nodes), names=("person",)
    )
    assert detector.pipeline.floor == 0.35
    assert len(detector.detect(draw_blobs([]))) == 0
    assert detector.detect(draw_blobs([(40, 60, 0.8)])).to_candidates() == [(0, 0.8, *get_blob_box(40, 60))]
    assert detector.get_warning(0.5) == ""
    assert len(detector.detect(draw_blobs([(8, 8, 0.8), (48, 48, 0.6), (88, 88, 0.6)]))) == 2
    assert "up to 0.60 were lost" in detector.get_warning(0.5)


def test_indexed_rows_with_score_before_class_raise_instead_of_detecting_nothing(tmp_path):
    path = write_yolov7_end2end(tmp_path, column_order=("score", "class"))
    with pytest.raises(InputError, match="class indices are not integers"):
        open_detector(path, names=("person",)).detect(draw_blobs([(40, 60, 0.8)]))
