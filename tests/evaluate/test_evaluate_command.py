"""`skytally evaluate` on results files, models and flight logs."""

import json

import pytest
from msgspec import structs, to_builtins

from skytally import api
from skytally.common.errors import InputError
from skytally.schema.records import Frame
from support.datasets import make_result, make_square, write_coco_labels, write_json, write_labelled_flights
from support.external_services import run_skytally
from support.flights import CALIBRATION, PERSON_CALIBRATION, FlightBuilder
from support.graphs import write_blob_detector

FLIGHT = [(0.9, True), (0.8, False), (0.6, True), (0.3, True), (0, True), (0, False)]


def get_counts(metrics):
    return metrics.tp, metrics.fp, metrics.fn


@pytest.fixture
def input_options(tmp_path):
    labels = write_coco_labels(
        tmp_path / "labels.json", [{"boxes": [make_square(0)], "night": True}, {}], ["[red]ผู้คน"]
    )
    results = write_json(
        tmp_path / "results.json", [make_result(1, make_square(2, 2)), make_result(2, make_square(0))]
    )
    return "--labels", labels, "--detections", results


def test_json_output_uses_shared_schema(input_options):
    process = run_skytally("evaluate", *input_options, "--threshold", 0.5, "--match-centre-px", 3, "--json")
    output = json.loads(process.stdout)
    metrics = output["classes"]["[red]ผู้คน"]
    assert (output["flight_id"], output["frames"], output["labelled_frames"], output["verdict"]) == (
        None,
        2,
        2,
        "unknown",
    )
    assert (metrics["threshold"], metrics["detections"], metrics["precision"]["value"]) == (0.5, 2, 0.5)
    assert (output["matching"], output["ap50"], metrics["ap50_95"]) == ("centres within 3 px", 0, 0)


def test_tables_name_metrics_and_list_recall_first(input_options):
    text = run_skytally("evaluate", *input_options, "--slice-by", "night", "--protocol", "DetEval").stdout
    for expected_text in (
        "[red]ผู้คน",
        "IoU ≥ 0.5",
        "average precision",
        "always-empty",
        "background",
        "By night",
        "DetEval",
    ):
        assert expected_text in text
    assert text.index("recall") < text.index("precision") < text.index("accuracy")


def test_malformed_file_gives_one_error_with_line_number(input_options):
    input_options[3].write_text('[\n{"image_id": 1,,}]')
    process = run_skytally("evaluate", *input_options, "--json")
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert "results.json" in process.stderr and "line 2" in process.stderr


@pytest.fixture(scope="module")
def recorded_flight(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flight")
    labels, model = (
        write_labelled_flights(directory, {"a": FLIGHT, "b": FLIGHT[:2]}),
        write_blob_detector(directory / "model.onnx"),
    )
    source = ("--source", directory / "images" / "a", "--labels", labels)
    log_options = ("--log-dir", directory, "--flight-id", "f1")
    process = run_skytally("run", *source, "--model", model, "--threshold", 0.5, *log_options, "--json")
    assert process.returncode == 0, process.stderr
    return labels, model, directory / "f1", json.loads(process.stdout)["overall"]


def test_online_log_export_and_model_counts_agree(recorded_flight, tmp_path):
    labels, model, log, online_metrics = recorded_flight
    assert run_skytally("export", log, "--format", "coco", "--out", tmp_path / "results.json").returncode == 0
    options = {"threshold": 0.5, "group_by": "flight", "flights": ["a"]}
    evaluations = [
        api.evaluate(labels, log),
        api.evaluate(labels, tmp_path / "results.json", **options),
        api.evaluate(labels, model=model, **options),
    ]
    assert {get_counts(evaluation.classes["person"]) for evaluation in evaluations} == {
        (online_metrics["tp"], online_metrics["fp"], online_metrics["fn"])
    }
    assert get_counts(evaluations[0].overall) == (2, 1, 2) and evaluations[0].flight_id == "f1"
    assert evaluations[0].ap50 == evaluations[2].ap50


def test_log_is_scored_at_any_threshold_above_min_score(recorded_flight):
    labels, _, log, _ = recorded_flight
    assert get_counts(api.evaluate(labels, log, threshold=0.2).overall) == (3, 1, 1)
    with pytest.raises(InputError, match=r"kept no score below 0\.01"):
        api.evaluate(labels, log, threshold=0.001)


def test_calibration_gives_verdict_except_on_its_validation_flights(recorded_flight, tmp_path):
    labels, model, _, _ = recorded_flight
    out = tmp_path / "calibration.json"
    api.calibrate(model, labels, group_by="flight", flights=["b"], out=out)

    def run_evaluation(flight, **overrides):
        return api.evaluate(
            labels, **{"model": model} | overrides, calibration=out, group_by="flight", flights=[flight]
        )

    assert (run_evaluation("a").verdict, run_evaluation("b").verdict) == ("degraded", "unknown")
    assert "Recall for person is 0.25," in run_evaluation("a").reason
    with pytest.raises(InputError, match="nms_iou"):
        run_evaluation("a", model=api.DetectorSettings(model=str(model), nms_iou=0.3))
    with pytest.raises(InputError, match="are valid for IoU"):
        run_evaluation("a", matching=api.Matching("centre", 9))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "either --detections"),
        ({"model": "m.onnx", "detections": "r.json"}, "either --detections"),
        ({"model": "m.onnx", "threshold": 0.5, "calibration": "c.json"}, "not both"),
        ({"model": "m.onnx", "flights": ["a"]}, "needs --group-by"),
        ({"model": "m.onnx", "threshold": float("nan")}, "between 0 and 1"),
    ],
)
def test_conflicting_options_are_rejected(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        api.evaluate("labels.json", **options)


def test_missing_log_frame_is_reported_and_does_not_shift_labels(tmp_path):
    builder = FlightBuilder.create(tmp_path)
    for number in (1, 3):
        detections = [(0, 0.9, *make_square(20 * number))]
        builder.add_record(
            Frame(frame=number, at_s=number, size=(128, 128), candidates=detections, name=f"{number}.png")
        )
    (tmp_path / "gt.txt").write_text("".join(f"{n},1,{20 * n + 1},1,10,10,1,-1,-1,-1\n" for n in (1, 2, 3)))
    evaluation = api.evaluate(tmp_path / "gt.txt", builder.seal_log())
    assert get_counts(evaluation.overall) == (2, 0, 0) and "1 frames are missing" in " ".join(
        evaluation.notes
    )


def test_labels_without_calibrated_class_give_unknown_verdict(tmp_path):
    two_class_calibration = structs.replace(
        CALIBRATION, classes={"person": PERSON_CALIBRATION, "boat": PERSON_CALIBRATION}
    )
    calibration = write_json(tmp_path / "calibration.json", to_builtins(two_class_calibration))
    labels = write_coco_labels(tmp_path / "labels.json", [{"boxes": [make_square(0)]}] * 40, ["boat"])
    results = write_json(tmp_path / "results.json", [make_result(n, make_square(0)) for n in range(1, 41)])
    assert api.evaluate(labels, results, calibration=calibration).verdict == "unknown"
    assert api.evaluate(labels, results, calibration=calibration, classes=["boat"]).verdict == "ok"


def test_validation_images_give_unknown_verdict_without_group_by(tmp_path):
    frames = [(0.9, True)] * 40
    validation = write_labelled_flights(tmp_path / "validation", {"a": frames})
    later = write_labelled_flights(tmp_path / "later", {"b": frames})
    model, out = write_blob_detector(tmp_path / "model.onnx"), tmp_path / "calibration.json"
    api.calibrate(model, validation, group_by="flight", margin=0.3, out=out)
    evaluation = api.evaluate(validation, model=model, calibration=out)
    assert evaluation.verdict == "unknown"
    assert evaluation.reason.endswith("But the labels include images that chose the thresholds.")
    assert api.evaluate(later, model=model, calibration=out).verdict == "ok"


def test_labels_that_omit_empty_images_give_unknown_verdict(tmp_path):
    def run_evaluation(images, detections):
        labels = write_coco_labels(tmp_path / "labels.json", images, ["person"])
        results = write_json(tmp_path / "results.json", [make_result(n, make_square(0)) for n in detections])
        return api.evaluate(labels, results, calibration=calibration).verdict

    calibration, person = (
        write_json(tmp_path / "c.json", to_builtins(CALIBRATION)),
        {"boxes": [make_square(0)]},
    )
    people, matched_ids = [person] * 40, list(range(1, 41))
    assert run_evaluation(people, matched_ids) == run_evaluation([*people, {}], [*matched_ids, 42]) == "ok"
    assert (
        run_evaluation(people, [*matched_ids, 42])
        == run_evaluation([*people, {}], [*matched_ids, 42, 43])
        == "unknown"
    )
    assert run_evaluation([person], [1]) == "unknown"  # one object does not bound recall


@pytest.mark.parametrize("with_labels", [True, False])
def test_objects_in_unreadable_frames_are_false_negatives(tmp_path, with_labels):
    labels = write_labelled_flights(tmp_path, {"a": [(0.9, True)] * 5})
    for number in (0, 2, 4):
        (tmp_path / f"images/a/{number}.png").write_bytes(b"invalid")
    source = ("--source", tmp_path / "images/a", *(("--labels", labels) if with_labels else ()))
    model = ("--model", write_blob_detector(tmp_path / "model.onnx"), "--threshold", 0.5)
    assert run_skytally("run", *source, *model, "--log-dir", tmp_path, "--flight-id", "f").returncode == 0
    evaluation = api.evaluate(labels, tmp_path / "f")
    assert (get_counts(evaluation.overall), evaluation.frames) == ((2, 0, 3), 5)
    assert "missing from the log" not in " ".join(evaluation.notes)


def test_labels_without_objects_make_every_detection_false_positive(recorded_flight, tmp_path):
    labels, model, log, _ = recorded_flight
    rows = "".join(f"a/{number}.png,,,,,\n" for number in range(len(FLIGHT)))
    (empty := tmp_path / "empty.csv").write_text(f"filename,class,x,y,w,h\n{rows}")
    for source in ({"detections": log}, {"model": model, "images": labels.parent / "images"}):
        overall = api.evaluate(empty, threshold=0.5, **source).overall
        assert (get_counts(overall), overall.recall.value) == ((0, 3, 0), None)
