import json
import logging

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from skytally import api
from skytally.calibrate.settings import CalibrateSettings
from skytally.common.errors import InputError
from skytally.common.progress import ignore_progress
from skytally.detector import runtime
from skytally.detector.model_file import read_model_file
from skytally.detector.settings import DetectorSettings
from skytally.optimize import benchmark
from skytally.optimize.frame_sample import sample_frames
from skytally.optimize.runner import optimize_model
from skytally.optimize.settings import OptimizeSettings
from skytally.optimize.transforms import ModelTransformer
from support.external_services import run_skytally
from support.graphs import (
    draw_blobs,
    get_blob_box,
    open_detector,
    rewrite_model,
    write_blob_detector,
    write_constant_model,
)

BLOBS = [(8, 8, 0.8), (60, 30, 0.6), (90, 90, 0.4)]


@pytest.fixture(autouse=True)
def short_benchmark_rounds(monkeypatch):
    monkeypatch.setattr(benchmark, "_ROUND_DURATION_S", 0.01)


def write_blob_dataset(directory, frame_count=24, blobs=BLOBS):
    """Write the images of two flights, and their COCO labels."""
    (directory / "images").mkdir()
    images, annotations = [], []
    for number in range(1, frame_count + 1):
        shifted = [(left + number % 20, top, score) for left, top, score in blobs]
        cv2.imwrite(str(directory / "images" / f"{number}.png"), draw_blobs(shifted))
        images.append({"id": number, "file_name": f"{number}.png", "flight": "ab"[2 * number > frame_count]})
        annotations += [{"image_id": number, "category_id": 1, "bbox": [x, y, 16, 16]} for x, y, _ in shifted]
    labels = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "Swimmer"}]}
    (directory / "labels.json").write_text(json.dumps(labels))


def make_settings(directory, model_path, detector_options=None, **overrides):
    options = {"source": str(directory / "images"), "out": directory / "fast.onnx"} | overrides
    detector = DetectorSettings(model=str(model_path), **detector_options or {})
    return OptimizeSettings(detector=detector, **options)


def write_quantization_sensitive_model(path):
    """Write a blob detector that detects nothing in int8: an unused channel of 1e4 dominates each range."""
    model = onnx.load(write_blob_detector(path, channels=1))
    mask, input_name = np.float32([1, 0]), "images"
    layers = [(mask[:, None], [0, 1e4])] + [(np.diag(mask), [0, 1e4])] * 6 + [(mask[None], [0])]
    for index, (weights, bias) in enumerate(layers):
        constants = {f"w{index}": weights[..., None, None], f"b{index}": np.float32(bias)}
        model.graph.initializer.extend(
            numpy_helper.from_array(value, key) for key, value in constants.items()
        )
        model.graph.node.insert(
            2 * index, helper.make_node("Conv", [input_name, *constants], [f"sum{index}"])
        )
        input_name = f"x{index}"
        model.graph.node.insert(2 * index + 1, helper.make_node("Relu", [f"sum{index}"], [input_name]))
    model.graph.node[2 * len(layers)].input[0] = input_name
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("is_labelled", [True, False])
def test_int8_variant_without_detections_is_rejected(tmp_path, is_labelled):
    write_blob_dataset(tmp_path)
    labels = tmp_path / "labels.json" if is_labelled else None
    model_path = write_quantization_sensitive_model(tmp_path / "m.onnx")
    settings = make_settings(tmp_path, model_path, {"class_map": {"swimmer": "person"}}, labels=labels)
    report = optimize_model(settings)
    int8_trials = [trial for trial in report.trials if "int8" in "".join(trial.levers)]
    assert len(int8_trials) >= 2
    assert {trial.rejected for trial in int8_trials} == {"loses 1.000 of AP50"}
    assert report.kept.accuracy.recall == 1
    detections = open_detector(tmp_path / "fast.onnx").detect(draw_blobs(BLOBS))
    assert detections.to_candidates() == [(0, score, *get_blob_box(left, top)) for left, top, score in BLOBS]


def test_lossy_transforms_are_not_tried_on_frames_without_objects(tmp_path):
    write_blob_dataset(tmp_path, blobs=[])
    report = optimize_model(make_settings(tmp_path, write_quantization_sensitive_model(tmp_path / "m.onnx")))
    assert [trial.levers for trial in report.trials] == [[], ["byte input"]]
    assert report.kept.accuracy.recall is None
    assert "the original found 0 in" in report.notes[-1]
    assert report.unproven == ["person"]


def test_graph_with_control_flow_skips_transforms_but_gets_tuned_workers(tmp_path, caplog):
    caplog.set_level(logging.INFO, "skytally.optimize")
    write_blob_dataset(tmp_path)
    model = onnx.load(write_blob_detector(tmp_path / "m.onnx"))
    model.graph.node[-1].output[0] = "table"
    output = helper.make_tensor_value_info("same", onnx.TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Identity", ["table"], ["same"])], "branch", [], [output])
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    model.graph.node.append(
        helper.make_node("If", ["always"], ["output0"], then_branch=branch, else_branch=branch)
    )
    onnx.save(model, tmp_path / "m.onnx")
    report = optimize_model(make_settings(tmp_path, tmp_path / "m.onnx"))
    assert report.skipped == {"rewriting": "the graph has branches or loops"}
    assert "Skipped transform 'rewriting': the graph has branches or loops" in caplog.messages
    optimized = open_detector(tmp_path / "fast.onnx")
    assert (optimized.workers, optimized.threads) == (report.workers, report.threads)
    assert len(optimized.detect(draw_blobs(BLOBS))) == 3


def test_threshold_is_raised_above_built_in_min_score_of_export(tmp_path):
    write_blob_dataset(tmp_path)
    rows = np.float32([[8, 8, 24, 24, 0.9, 0], [30, 30, 40, 40, 0.3, 0], [0] * 6])
    model_path = write_constant_model(
        tmp_path / "m.onnx", {"output0": rows}, names=["person"], args={"nms": True}
    )
    report = optimize_model(make_settings(tmp_path, model_path))
    assert (report.threshold, report.kept.accuracy.objects) == (0.5, report.checked_on_frames)
    assert open_detector(tmp_path / "fast.onnx").pipeline.floor == 0.25


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("threshold", [0.7]),
        ("calibration", [0.6]),
        ("objective", [0.8]),
        ("labels", [0.4]),
        ("none", [0.25, 0.1, 0.5]),
    ],
)
def test_accuracy_is_checked_at_flight_threshold(tmp_path, source, expected):
    write_blob_dataset(tmp_path)
    model_path, labels = (
        write_blob_detector(tmp_path / "m.onnx", names=("swimmer",)),
        tmp_path / "labels.json",
    )
    inputs = {"labels": labels, "images": tmp_path / "images", "group_by": "flight"}
    overrides = {
        "labels": None if source == "none" else labels,
        "threshold": 0.7 if source == "threshold" else None,
    }
    if source == "calibration":
        overrides["calibration"] = tmp_path / "m.json"
        api.calibrate(model_path, **inputs, aim=api.RecallTarget(0.6), out=tmp_path / "m.json")
    settings = make_settings(tmp_path, model_path, **overrides)
    calibration_settings = CalibrateSettings(
        detector=settings.detector, **inputs, objective=api.RecallTarget(0.3)
    )
    report = optimize_model(
        settings, calibration_settings=calibration_settings if source == "objective" else None
    )
    assert report.thresholds == {"swimmer": expected}
    found_per_frame = sum(score >= expected[0] for _, _, score in BLOBS)
    assert report.trials[0].accuracy.found == found_per_frame * report.checked_on_frames


def test_variant_that_loses_only_low_scores_is_rejected_if_threshold_is_unknown(tmp_path):
    write_blob_dataset(tmp_path, blobs=[(8, 8, 0.8), (60, 30, 0.2)])
    settings = make_settings(tmp_path, write_blob_detector(tmp_path / "m.onnx"))
    original = open_detector(tmp_path / "m.onnx")
    sample = sample_frames(settings, original, tmp_path, ignore_progress)
    candidate = ModelTransformer(original, sample).build_original_candidate()
    candidate.model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32(0.22), "dark"))
    rejections = []
    for known_thresholds in ({"person": 0.25}, {}):
        runner = benchmark.CandidateBenchmark(
            settings, original, known_thresholds, sample, tmp_path, ignore_progress
        )
        runner.run_trial(candidate, "cpu")
        rejections.append(runner.trials[-1].rejected)
    assert rejections == ["", "loses 0.495 of AP50 at threshold 0.1"]


def test_nhwc_model_is_rewritten(tmp_path):
    write_blob_dataset(tmp_path)
    model_path = rewrite_model(
        write_blob_detector(tmp_path / "nchw.onnx"), tmp_path / "m.onnx", channels_last=True
    )
    report = optimize_model(make_settings(tmp_path, model_path, {"names": ("person",), "family": "yolov8"}))
    assert (report.trials[1].levers, report.trials[1].rejected) == (["byte input"], "")
    assert len(open_detector(tmp_path / "fast.onnx").detect(draw_blobs(BLOBS))) == 3


@pytest.mark.filterwarnings("ignore:Duplicate provider")
def test_explicit_provider_is_stored_in_model_metadata(tmp_path, monkeypatch):
    monkeypatch.setitem(runtime.PROVIDERS, "cuda", runtime.PROVIDERS["cpu"])
    write_blob_dataset(tmp_path)
    optimize_model(make_settings(tmp_path, write_blob_detector(tmp_path / "m.onnx"), {"provider": "cuda"}))
    assert read_model_file(tmp_path / "fast.onnx").optimization.provider == "cuda"


def test_optimized_model_rejects_unselected_classes_and_second_optimization(tmp_path):
    write_blob_dataset(tmp_path)
    model_path = write_blob_detector(tmp_path / "m.onnx", names=("person", "boat"))
    optimize_model(make_settings(tmp_path, model_path, {"classes": ("person",)}))
    with pytest.raises(InputError, match="no class 'boat'"):
        open_detector(tmp_path / "fast.onnx", classes=("boat",))
    with pytest.raises(InputError, match="already optimised"):
        optimize_model(make_settings(tmp_path, tmp_path / "fast.onnx", out=tmp_path / "faster.onnx"))


def test_quantization_and_validation_frames_are_disjoint_and_span_source(tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(250):
        cv2.imwrite(str(tmp_path / "images" / f"{index}.png"), np.full((256, 256), index, np.uint8))
    model_path = write_blob_detector(tmp_path / "m.onnx")
    settings = make_settings(tmp_path, model_path, frames=48)
    sample = sample_frames(settings, open_detector(model_path), tmp_path, ignore_progress)
    quantization, validation = (
        {int(frame.load_image().max()) for frame in frames}
        for frames in (sample.quantization_frames, sample.validation_frames)
    )
    assert len(quantization) + len(validation) == len(quantization | validation) == 48
    assert min(validation) < 30 and max(validation) > 240 and max(quantization) > 150
    frame = sample.validation_frames[0]
    assert (frame.load_image().shape[:2], frame.original_size) == ((128, 128), (256, 256))


@pytest.mark.parametrize(
    ("frame_count", "file_names", "expected_error"),
    [
        (1, {}, "too few frames"),
        (4, {"out": "m.onnx"}, "is the original"),
        (4, {"out": "labels.json"}, "name of an ONNX file"),
        (4, {"labels": "labels.json"}, "no class is in both"),
    ],
)
def test_invalid_input_raises_without_writing_files(tmp_path, frame_count, file_names, expected_error):
    write_blob_dataset(tmp_path, frame_count)
    model_path = write_blob_detector(tmp_path / "m.onnx")
    contents_before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    overrides = {key: tmp_path / name for key, name in file_names.items()}
    with pytest.raises(InputError, match=expected_error):
        optimize_model(make_settings(tmp_path, model_path, **overrides))
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == contents_before


def test_command_writes_calibration_that_only_optimized_model_accepts(tmp_path):
    write_blob_dataset(tmp_path)
    write_blob_detector(tmp_path / "m.onnx")
    source = ["--source", "images", "--labels", "labels.json"]
    arguments = ["optimize", "--model", "m.onnx", *source, "--map", "swimmer=person", "--out", "fast.onnx"]

    rejected = run_skytally(*arguments, "--target-recall", 0.9, cwd=tmp_path)
    assert (rejected.returncode, (tmp_path / "fast.onnx").exists()) == (2, False)
    assert "give --group-by" in rejected.stderr

    completed = run_skytally(
        *arguments, "--group-by", "flight", "--target-recall", 0.9, "--json", cwd=tmp_path
    )
    assert json.loads(completed.stdout)["calibration"]["files"]["calibration"] == "fast.json"
    optimized_run = run_skytally(
        "run", "--model", "fast.onnx", "--calibration", "fast.json", *source, "--json", cwd=tmp_path
    )
    assert json.loads(optimized_run.stdout)["classes"]["person"]["tp"] == 72
    original_run = run_skytally(
        "run", "--model", "m.onnx", "--calibration", "fast.json", *source, cwd=tmp_path
    )
    assert original_run.returncode == 2
    assert "model_sha256" in original_run.stderr


def test_real_model_passes_accuracy_gate_in_int8_on_real_video(tmp_path, data):
    pets, model_path = data / "pets09", data / "models" / "yolov8n.onnx"
    options = {"source": str(pets / "vtest.avi"), "labels": pets / "gt" / "gt.txt", "frames": 30}
    # 30 frames cannot resolve the default max_loss of 0.01: one person changes recall by nearly that much.
    settings = make_settings(tmp_path, model_path, {"classes": ("person",)}, max_loss=0.05, **options)
    report = optimize_model(settings)
    passed = [trial.levers for trial in report.trials if not trial.rejected]
    assert ["640×480", "sparse head", "byte input", "int8 from layer 3"] in passed
    assert report.kept.accuracy.recall > 0.85
