"""Paired comparison of two models or results files."""

import json

import pytest

from skytally import api
from skytally.common.errors import InputError
from support.datasets import make_result, make_square, write_coco_labels, write_json, write_labelled_flights
from support.external_services import run_skytally
from support.graphs import write_blob_detector

FLIGHT = [(0.9, True), (0.8, False), (0.6, True), (0.3, True), (0, False)]


def write_results(path, image_ids):
    return write_json(path, [make_result(image_id, make_square(0)) for image_id in image_ids])


def test_consistent_gain_is_resolved_although_separate_intervals_overlap(tmp_path):
    images = [{"boxes": [make_square(0)], "flight": index // 50} for index in range(250)]
    labels = write_coco_labels(tmp_path / "labels.json", images)
    results = [
        write_results(
            tmp_path / f"{gain}.json",
            [1 + index for index in range(250) if index % 50 < 5 + 8 * (index // 50) + gain],
        )
        for gain in (0, 5)
    ]
    comparison = api.compare(labels, results, threshold=0.1, group_by="flight")
    person = comparison.classes["person"]
    assert (person.objects, person.only_baseline, person.only_candidate) == (250, 0, 25)
    assert (person.recall.value, person.recall.resampled_by) == (pytest.approx(0.1), "flight")
    assert 0.05 < person.recall.low < 0.1 < person.recall.high < 0.15
    assert comparison.baseline.overall.recall.high > comparison.candidate.overall.recall.value
    assert (person.ap50.baseline, person.ap50.candidate) == (
        comparison.baseline.ap50,
        comparison.candidate.ap50,
    )
    assert person.ap50.low > 0


@pytest.mark.parametrize("subject_count", [0, 1])
def test_empty_search_compares_false_positives_and_gives_no_recall_interval(tmp_path, subject_count):
    images = [{"flight": index // 100} for index in range(400)]
    images[0]["boxes"] = [make_square(0)] * subject_count
    labels = write_coco_labels(tmp_path / "labels.json", images)
    results = write_results(tmp_path / "a.json", [1]), write_results(tmp_path / "b.json", range(1, 401, 10))
    overall = api.compare(labels, results, threshold=0.1, group_by="flight").overall
    assert (overall.recall.value, overall.recall.low) == (0 if subject_count else None, None)
    rate = overall.false_positives_per_frame
    assert (rate.value, rate.resampled_by) == (pytest.approx(39 / 400), "flight")
    assert rate.low > 0


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    labels = write_labelled_flights(directory, dict.fromkeys("abc", FLIGHT))
    write_blob_detector(directory / "a.onnx")
    write_blob_detector(directory / "b.onnx", channels=1)
    return directory, ("evaluate", "--labels", labels, "--model", "a.onnx", "--model", "b.onnx")


def test_command_compares_two_models_each_at_its_threshold(model_directory):
    directory, arguments = model_directory
    arguments = (*arguments, "--threshold", 0.5, "--threshold=0.2", "--group-by", "flight")
    output = json.loads(run_skytally(*arguments, "--json", cwd=directory).stdout)
    sides = [
        (output[role]["detections"], output[role]["overall"]["tp"]) for role in ("baseline", "candidate")
    ]
    assert sides == [("a.onnx", 6), ("b.onnx", 9)]
    assert (output["flights"], output["classes"]["person"]["recall"]["value"]) == (3, pytest.approx(1 / 3))
    text = run_skytally(*arguments, cwd=directory).stdout
    assert "b.onnx (candidate) minus a.onnx (baseline)" in text
    assert "person recall 0.667 1.000 +0.333 -0.220 to +0.887 flight unclear" in " ".join(text.split())


def test_models_with_different_label_mappings_are_rejected(tmp_path):
    labels = write_labelled_flights(tmp_path, {"a": FLIGHT})
    models = (
        write_blob_detector(tmp_path / "a.onnx"),
        write_blob_detector(tmp_path / "b.onnx", aliases={"person": "swimmer"}),
    )
    with pytest.raises(InputError, match="cannot be compared"):
        api.compare(labels, models=models)
