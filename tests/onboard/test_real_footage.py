"""End-to-end runs on real footage, with real detectors and a real broker."""

import json

import pytest

from support.agent_process import MqttSubscriber
from support.external_services import run_skytally, wait_until


def run_flight(*options, cwd):
    result = run_skytally("run", *options, "--json", cwd=cwd)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_pets09_matches_reference_counts_and_publishes_increasing_totals(data, mosquitto, tmp_path):
    options = ["--source", data / "pets09/vtest.avi", "--labels", data / "pets09/gt/gt.txt"]
    options += ["--model", data / "models/yolov8n.onnx", "--classes", "person", "--threshold", 0.25]
    with MqttSubscriber(mosquitto.port) as subscriber:
        person = run_flight(*options, "--broker", mosquitto.url, cwd=tmp_path)["classes"]["person"]
        wait_until(lambda: subscriber.get_latest_payload("summary")["frames"] == 795)
    assert [person["tp"], person["fp"], person["fn"]] == pytest.approx([4091, 585, 385], rel=0.02)
    true_positive_counts = [
        summary["classes"]["person"]["tp"] for summary in subscriber.get_payloads("summary")
    ]
    assert true_positive_counts == sorted(true_positive_counts)
    assert len(set(true_positive_counts)) > 3
    assert true_positive_counts[-1] == person["tp"]


def test_calibration_applies_to_other_flight_but_not_to_other_pipeline(data, tmp_path):
    dataset_directory = data / "seadronessee"
    labels = json.loads((dataset_directory / "instances.json").read_text())
    images_by_flight = {}
    for image in labels["images"]:
        images_by_flight.setdefault(image["source"]["video"], []).append(image)
    test_images, validation_images = sorted(images_by_flight.values(), key=len)
    validation_ids = {image["id"] for image in validation_images}
    annotations = [entry for entry in labels["annotations"] if entry["image_id"] in validation_ids]
    (tmp_path / "val.json").write_text(
        json.dumps(labels | {"images": validation_images, "annotations": annotations})
    )
    (tmp_path / "other").mkdir()
    for image in test_images:
        (tmp_path / "other" / image["file_name"]).symlink_to(
            dataset_directory / "images" / image["file_name"]
        )

    model_options = ["--model", data / "models/yolox_nano.onnx", "--classes", "boat"]
    label_options = [
        "--labels",
        "val.json",
        "--images",
        dataset_directory / "images",
        "--group-by",
        "source.video",
    ]
    calibration_result = run_skytally(
        "calibrate",
        *model_options,
        *label_options,
        "--target-recall",
        0.3,
        "--out",
        "boat.json",
        cwd=tmp_path,
    )
    assert calibration_result.returncode == 0, calibration_result.stderr
    threshold = json.loads((tmp_path / "boat.json").read_text())["classes"]["boat"]["threshold"]

    flight_options = [
        "--source",
        "other",
        "--labels",
        dataset_directory / "instances.json",
        "--calibration",
        "boat.json",
    ]
    summary = run_flight(*model_options, *flight_options, cwd=tmp_path)
    assert (summary["labelled_frames"], summary["calibrated"]) == (len(test_images), True)
    assert summary["classes"]["boat"]["threshold"] == threshold

    result = run_skytally("run", "--model", data / "models/yolo11n_int8.onnx", *flight_options, cwd=tmp_path)
    assert (result.returncode, "model_sha256" in result.stderr) == (2, True)
    result = run_skytally("run", *model_options, "--nms-iou", 0.5, *flight_options, cwd=tmp_path)
    assert (result.returncode, "nms_iou is 0.5, not 0.7" in result.stderr) == (2, True)


def test_starter_model_scores_real_flight(data, tmp_path):
    options = ["--source", data / "hit-uav/images/20210121", "--labels", data / "hit-uav/labels.json"]
    summary = run_flight("--model", "starter", *options, cwd=tmp_path)
    person = summary["classes"]["person"]
    assert (summary["labelled_frames"], summary["calibrated"], summary["simulated"]) == (363, True, False)
    assert person["tp"] + person["fn"] == 113
    assert summary["classes"]["vehicle"]["tp"] > 0


def test_flight_without_people_is_unknown_despite_early_false_positives_on_cars(data, tmp_path):
    labels = json.loads((data / "hit-uav/labels.json").read_text())
    occupied_ids = {box["image_id"] for box in labels["annotations"] if box["category_id"] == 1}
    labels["images"] = [
        image
        for image in labels["images"]
        if str(image["date_captured"]) in ("20210116", "20210118") and image["id"] not in occupied_ids
    ]
    image_ids = {image["id"] for image in labels["images"]}
    labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] in image_ids]
    (tmp_path / "images").mkdir()
    for image in labels["images"]:
        source_path = data / "hit-uav/images" / image["file_name"]
        image["file_name"] = source_path.name
        (tmp_path / "images" / source_path.name).symlink_to(source_path.resolve())
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    options = ["--source", "images", "--labels", "labels.json", "--classes", "person", "--spot-checks", 30]
    summary = run_flight("--model", "starter", *options, cwd=tmp_path)
    assert (summary["frames"], summary["verdict"], summary["checks_needed"]) == (173, "unknown", None)
    assert summary["classes"]["person"]["precision"]["value"] == 0


def test_simulated_flight_runs_with_defaults_and_is_marked_simulated(tmp_path):
    summary = run_flight("--source", "sim", "--sim-frames", 300, cwd=tmp_path)
    assert (summary["frames"], summary["simulated"], summary["calibrated"]) == (300, True, True)
    assert 15 <= summary["labelled_frames"] <= 45
    for name in ("precision", "recall", "mean_iou"):
        estimate = summary["overall"][name]
        assert 0 <= estimate["low"] <= estimate["value"] <= estimate["high"] <= 1
