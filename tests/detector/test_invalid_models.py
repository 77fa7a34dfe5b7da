import numpy as np
import onnx
import pytest
from onnx import helper

from skytally.common.errors import InputError
from support.external_services import run_skytally
from support.graphs import (
    draw_blobs,
    open_detector,
    write_blob_detector,
    write_constant_model,
    write_onnx_model,
)

YOLOV8_OUTPUTS = {"output0": np.zeros((5, 84))}
PERSON_NAMES = {0: "person"}


def write_file(path, data):
    path.write_bytes(data)
    return path


def build_text_model(path):
    tokens = [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [1, 8]) for name in ("ids", "out")]
    return write_onnx_model(
        path, [helper.make_node("Identity", ["ids"], ["out"])], tokens[:1], tokens[1:], {}, {}
    )


INVALID_MODELS = {
    "No such file": lambda path: path,
    "Is a directory": lambda path: path.mkdir() or path,
    "not an ONNX model": lambda path: write_file(path, b""),
    "not an ONNX model that": lambda path: write_file(path, b"version https://git-lfs.github.com/spec/v1\n"),
    "not an ONNX model that can": lambda path: write_file(
        path, write_blob_detector(path).read_bytes()[:5000]
    ),
    "export the model to ONNX": lambda path: write_file(path.with_suffix(".pt"), b"PK"),
    "not one image": build_text_model,
    "not a detector of a known family": lambda path: write_constant_model(path, {"logits": np.zeros(1000)}),
    "task 'segment'": lambda path: write_constant_model(
        path, YOLOV8_OUTPUTS, names=PERSON_NAMES, task="segment"
    ),
    "batch of 1": lambda path: write_constant_model(path, YOLOV8_OUTPUTS, shape=(65, 3, 64, 64)),
    "1 or 3 channels": lambda path: write_constant_model(path, YOLOV8_OUTPUTS, shape=(1, 4, 64, 64)),
    "limit of 8192": lambda path: write_constant_model(
        path, YOLOV8_OUTPUTS, shape=(1, 3, "h", "w"), imgsz=10**6
    ),
    "`imgsz` metadata": lambda path: write_constant_model(path, YOLOV8_OUTPUTS, imgsz="'big'"),
    "`names` metadata": lambda path: write_constant_model(path, YOLOV8_OUTPUTS, names="dict(a=1)"),
    "limit of 10000": lambda path: write_constant_model(path, YOLOV8_OUTPUTS, names={10**9: "person"}),
    "1 classes, but 2 are named": lambda path: write_constant_model(
        path, YOLOV8_OUTPUTS, names={0: "a", 1: "b"}
    ),
    "boxes in pixels": lambda path: write_constant_model(
        path, {"output0": np.full((5, 84), 0.5)}, names=PERSON_NAMES
    ),
    "specify --names": lambda path: write_constant_model(path, YOLOV8_OUTPUTS),
    "metadata is invalid": lambda path: write_constant_model(
        path, YOLOV8_OUTPUTS, names=PERSON_NAMES, skytally="{"
    ),
    "in format 9": lambda path: write_constant_model(
        path, YOLOV8_OUTPUTS, skytally='{"format": 9, "family": "yolov8"}'
    ),
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_invalid_model_error_names_path_and_cause(tmp_path, message):
    path = INVALID_MODELS[message](tmp_path / "model.onnx")
    with pytest.raises(InputError, match=message) as error:
        open_detector(path)
    assert str(error.value).startswith(str(path))


def test_command_reports_invalid_model_in_one_line(tmp_path):
    model = write_file(tmp_path / "model.onnx", b"not a model")
    result = run_skytally("optimize", "--model", model, "--source", tmp_path, "--out", tmp_path / "fast.onnx")
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert "model.onnx: not an ONNX model" in result.stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([8, 8, 24, 24, np.nan, 0], "NaN"),
        ([8, 8, np.inf, 24, 0.5, 0], "NaN or infinity"),
        ([8, 8, 24, 24, 0.5, np.nan], "NaN"),
        ([8, 8, 24, 24, 7, 0], "score of 7"),
        ([8, 8, 24, 24, 0.5, 3], "class index 3, outside"),
    ],
)
def test_invalid_output_row_raises_instead_of_returning_no_detections(tmp_path, row, message):
    path = write_constant_model(
        tmp_path / "m.onnx", {"output0": np.float32([row, [0] * 6])}, names=PERSON_NAMES, end2end=True
    )
    with pytest.raises(InputError, match=message):
        open_detector(path).detect(draw_blobs([]))


def test_all_nan_output_raises_instead_of_returning_no_detections(tmp_path):
    path = write_constant_model(
        tmp_path / "m.onnx", {"output0": np.full((5, 84), np.nan)}, names=PERSON_NAMES
    )
    with pytest.raises(InputError, match="NaN"):
        open_detector(path).detect(draw_blobs([]))


def test_external_data_is_hashed_and_required(tmp_path):
    path, weights = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(onnx.load(write_blob_detector(path)), path, save_as_external_data=True, location=weights.name)
    original_digest = open_detector(path).pipeline.model_sha256
    weights.write_bytes(b"\x01" + weights.read_bytes()[1:])
    assert open_detector(path).pipeline.model_sha256 != original_digest
    weights.unlink()
    with pytest.raises(InputError, match=r"its weights are in 'm\.data'"):
        open_detector(path)
