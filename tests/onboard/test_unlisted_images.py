"""A label file that omits empty images hides the false positives in those images."""

import json

import pytest

from support.datasets import write_labelled_flights
from support.external_services import run_skytally
from support.graphs import write_blob_detector


@pytest.mark.parametrize(("lists_empty_images", "expected_verdict"), [(True, "degraded"), (False, "unknown")])
def test_no_command_passes_detector_with_false_positives_on_empty_images(
    tmp_path, lists_empty_images, expected_verdict
):
    def run_json_command(*command):
        return json.loads(run_skytally(*command, "--json", cwd=tmp_path).stdout)

    day_frames = [(0.9, number % 5 > 0) for number in range(300)]
    coco = json.loads(write_labelled_flights(tmp_path, {"day": day_frames}, ["person"]).read_text())
    boxes = {box["image_id"] - 1: "person,{},{},{},{}".format(*box["bbox"]) for box in coco["annotations"]}
    rows = [f"{n}.png,{boxes.get(n, ',,,,')}" for n in range(300) if n in boxes or lists_empty_images]
    (tmp_path / "day.csv").write_text("\n".join(["filename,class,x,y,w,h", *rows]))
    validation_labels = write_labelled_flights(tmp_path, {"trial": [(0.8, True)] * 20}, ["person"])
    model_options = ["--model", write_blob_detector(tmp_path / "blobs.onnx")]
    run_json_command(
        "calibrate", *model_options, "--labels", validation_labels, "--group-by", "flight", "--out", "c.json"
    )

    options = [*model_options, "--calibration", "c.json", "--labels", "day.csv"]
    results = [
        run_json_command("run", *options, "--source", "images/day", "--flight-id", "day"),
        run_json_command("audit", "flights/day"),
        run_json_command("audit", "flights/day", "--labels", "day.csv"),
        run_json_command("evaluate", *options, "--images", "images/day"),
        run_json_command("evaluate", "--labels", "day.csv", "--detections", "flights/day"),
    ]
    assert [result["verdict"] for result in results] == [expected_verdict] * 5
    assert lists_empty_images or all("leave out 60 images" in result["reason"] for result in results)
    assert results[1]["figures_agree"]
