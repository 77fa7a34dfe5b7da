"""End-to-end calibration tests, with a small model whose output depends on the image content."""

import json
import shutil
from pathlib import Path

import cv2
import msgspec
import pytest
from playwright.sync_api import sync_playwright
from pytest import approx

from skytally import api
from skytally.calibrate.objective_values import compute_objective_values
from skytally.common.errors import CheckFailedError, InputError
from skytally.detector.calibration_file import read_calibration
from skytally.metrics.requirement import get_false_positive_limit
from skytally.schema.calibration import SizeBin
from skytally.schema.summary import Estimate
from support.datasets import write_json, write_labelled_flights
from support.external_services import omit_overridden, require_program, run_skytally
from support.graphs import write_blob_detector
from support.report_pages import assert_fits_phone

GOLDEN = Path(__file__).parent / "golden" / "format-1.json"
CONSTRAINED_QUANTITIES = ("Recall", "Precision", "False alerts per minute")
BASELINE_FLIGHT = [(1.0, True), (0.8, True), (0.6, True), (0.6, False), (0.4, True), (0.2, False), (0, False)]
FLIGHTS = {
    "mon": BASELINE_FLIGHT,
    "tue": [*BASELINE_FLIGHT, (0.2, True)],
    "wed": [*BASELINE_FLIGHT, (0, True)],
    "forest": [(0.8, False), (0.8, False), (0.6, True), (0.2, True), (0, True)],
}


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    write_labelled_flights(directory, FLIGHTS)
    write_blob_detector(directory / "model.onnx", names=("person", "boat"))
    return directory


def run_calibration(dataset_directory, labels="labels.json", **options):
    defaults = {"group_by": "flight", "aim": api.RecallTarget(0.8)}
    return api.calibrate(dataset_directory / "model.onnx", dataset_directory / labels, **defaults | options)


def run_command(dataset_directory, *arguments):
    inputs = (
        "--model",
        dataset_directory / "model.onnx",
        "--labels",
        dataset_directory / "labels.json",
        "--images",
        dataset_directory / "images",
    )
    return run_skytally(
        "calibrate", *omit_overridden([*inputs, "--group-by", "flight"], arguments), *arguments
    )


def clear_volatile_fields(calibration):
    pipeline = msgspec.structs.replace(calibration.pipeline, model_sha256="")  # depends on the onnx version
    return msgspec.structs.replace(calibration, created="", pipeline=pipeline, image_digests=[])


def test_labelled_people_get_no_threshold_only_if_classes_excludes_them(dataset_directory, tmp_path):
    labels = json.loads((dataset_directory / "labels.json").read_text())
    labels["categories"].append({"id": 3, "name": "swimmer"})
    swimmer = {"id": 999, "image_id": 7, "category_id": 3, "bbox": [5, 5, 9, 9]}
    labels["annotations"].append(swimmer)
    sea_options = (
        "--labels",
        write_json(tmp_path / "sea.json", labels),
        "--best-f",
        1,
        "--out",
        tmp_path / "c.json",
    )

    process = run_command(dataset_directory, *sea_options)
    assert (process.returncode, (tmp_path / "c.json").exists()) == (2, False)
    assert "--map swimmer=person" in " ".join(process.stderr.split())

    process = run_command(dataset_directory, *sea_options, "--classes", "person", "--json")
    coverage_warning = "alerts on person only, and never on these labelled objects: swimmer (1)."
    assert coverage_warning in process.stderr.splitlines()[-1]
    assert coverage_warning in (tmp_path / "c-report.html").read_text(encoding="utf-8")
    assert json.loads(process.stdout)["uncovered"] == {"swimmer": 1}
    assert (
        run_command(dataset_directory, *sea_options, "--map", "swimmer=person")
        .stderr.splitlines()[-1]
        .startswith("Wrote")
    )


def test_command_writes_calibration_that_run_reproduces(dataset_directory, tmp_path):
    out = tmp_path / "new" / "blobs.json"
    process = run_command(
        dataset_directory, "--target-recall", 0.8, "--test-flights", "Forest", "--out", out, "--json"
    )
    output = json.loads(process.stdout)
    person, tested = output["classes"]["person"], output["test"]["scores"]["classes"]["person"]
    assert (person["threshold"], person["tp"], person["fp"], person["fn"]) == (0.4, 12, 3, 2)
    assert (output["verdict"], person["resampled_by"], tested["resampled_by"]) == (
        "degraded",
        "flight",
        "stretch",
    )
    assert output["leave_one_flight_out"]["person"]["tue"]["recall"] == 0.8
    assert sorted(map(str, out.parent.iterdir())) == sorted(output["files"].values())

    flight = (
        "--source",
        dataset_directory / "images" / "forest",
        "--labels",
        dataset_directory / "labels.json",
        "--log-dir",
        tmp_path,
    )
    flight_summary = json.loads(
        run_skytally(
            "run", *flight, "--model", dataset_directory / "model.onnx", "--calibration", out, "--json"
        ).stdout
    )
    for key in ("threshold", "tp", "fp", "fn"):
        assert flight_summary["classes"]["person"][key] == tested[key]


def test_format_1_is_read_and_written_unchanged(dataset_directory):
    golden = read_calibration(GOLDEN)
    person = golden.classes["person"]
    assert (golden.format, golden.flights, person.threshold, person.objects) == (
        1,
        ["mon", "tue", "wed"],
        0.4,
        14,
    )
    assert (person.required_recall, person.required_precision) == approx((12 / 14 - 0.15, 0.65), abs=1e-4)
    written = run_calibration(dataset_directory, test_flights=["forest"], margin=golden.margin).calibration
    entry = written.classes["person"]
    assert (entry.false_positives_per_frame.value, entry.max_false_positives_per_frame) == approx(
        (3 / 23, 6 / 23)
    )
    assert get_false_positive_limit(golden, "person") == approx(6 / 23)
    assert entry.recall_by_size == [SizeBin(size_px=16.0, found=12, total=14)]
    entry = msgspec.structs.replace(
        entry, false_positives_per_frame=Estimate(), max_false_positives_per_frame=None, recall_by_size=[]
    )
    assert clear_volatile_fields(
        msgspec.structs.replace(written, classes={"person": entry})
    ) == clear_volatile_fields(golden)


@pytest.mark.parametrize(
    ("options", "expected_limit"),
    [
        (("--false-positive-factor", 3), 9 / 23),
        (("--require-precision", 0.5), 12 / 23),
        (("--max-false-positives-per-frame", 0.25), 0.25),
    ],
)
def test_false_positive_limit_follows_options(dataset_directory, tmp_path, options, expected_limit):
    out = tmp_path / "c.json"
    process = run_command(
        dataset_directory,
        "--target-recall",
        0.8,
        "--test-flights",
        "forest",
        *options,
        "--out",
        out,
        "--json",
    )
    assert read_calibration(out).classes["person"].max_false_positives_per_frame == approx(expected_limit)
    output = json.loads(process.stdout)
    assert output["failures"] == ["missed_objects", *["false_alerts"] * (expected_limit < 2 / 5)]
    assert output["leave_one_flight_out"]["person"]["tue"]["false_positives_per_frame"] == 1 / 8


def test_alert_budget_is_stored_as_crew_capacity(dataset_directory):
    assert (
        run_calibration(dataset_directory, aim=api.AlertBudget(12, 1)).calibration.max_false_alerts_per_minute
        == 12
    )
    assert run_calibration(dataset_directory).calibration.max_false_alerts_per_minute is None


def test_crew_capacity_is_migrated_from_version_0_2_file():
    assert (
        read_calibration(GOLDEN.with_name("format-1-alert-budget.json")).max_false_alerts_per_minute == 12.5
    )
    assert read_calibration(GOLDEN).max_false_alerts_per_minute is None


@pytest.mark.parametrize(
    ("file_fields", "class_fields"),
    [
        ({"false_positive_factor": 0.5}, {}),
        ({"max_false_alerts_per_minute": -1}, {}),
        ({"frames": 0}, {}),
        ({}, {"max_false_positives_per_frame": -1}),
        ({}, {"false_positives_per_frame": {"value": -1}}),
    ],
)
def test_invalid_false_positive_fields_are_rejected(tmp_path, file_fields, class_fields):
    content = json.loads(GOLDEN.read_text()) | file_fields
    content["classes"]["person"] |= class_fields
    with pytest.raises(InputError, match=f"{next(iter(file_fields | class_fields))} must be at least"):
        read_calibration(write_json(tmp_path / "c.json", content))


def test_test_flights_do_not_affect_calibration(dataset_directory):
    untested_study = run_calibration(dataset_directory, flights=["mon", "tue", "wed"])
    assert clear_volatile_fields(untested_study.calibration) == clear_volatile_fields(
        run_calibration(dataset_directory, test_flights=["forest"]).calibration
    )
    assert untested_study.outcome is None and any("No test flight" in note for note in untested_study.notes)


def test_second_threshold_on_same_test_flights_causes_warning(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    objectives = [api.RecallTarget(recall) for recall in (0.8, 0.8, 0.4)]
    notes = [
        " ".join(run_calibration(dataset_directory, test_flights=["forest"], aim=objective).notes)
        for objective in objectives
    ]
    assert ["have now been scored at 2" in text for text in notes] == [False, False, True]


def test_class_absent_from_validation_gets_no_threshold(dataset_directory):
    study = run_calibration(dataset_directory, flights=["mon"])
    assert list(study.calibration.classes) == ["person"] and any("no boat" in note for note in study.notes)
    with pytest.raises(InputError, match="contain no labelled boat"):
        run_calibration(dataset_directory, classes=["boat"])


def test_too_few_flights_cause_warnings(dataset_directory):
    one, two, three = (
        " ".join(run_calibration(dataset_directory, flights=list(FLIGHTS)[:n]).notes) for n in (1, 2, 3)
    )
    assert ["to resample by flight" in notes for notes in (one, two, three)] == [True, True, False]
    assert ["to leave one out" in notes for notes in (one, two, three)] == [True, False, False]


def test_low_recall_flight_masked_by_pooled_recall_is_reported(dataset_directory):
    write_labelled_flights(
        dataset_directory, {"busy": [(0.8, True)] * 40, "snow": [(0, True)] * 8}, name="uneven.json"
    )
    assert any(
        "validation flight snow (0.00)" in note
        for note in run_calibration(dataset_directory, "uneven.json").notes
    )


def test_unmet_objective_exits_1_and_keeps_existing_file(dataset_directory, tmp_path):
    out = tmp_path / "blobs.json"
    out.write_text(old := GOLDEN.read_text())
    process = run_command(dataset_directory, "--target-recall", 0.99, "--out", out)
    assert (process.returncode, process.stdout, out.read_text(), len(list(tmp_path.iterdir()))) == (
        1,
        "",
        old,
        1,
    )
    assert "recall 0.882" in process.stderr and "8 false positives" in process.stderr
    assert (
        run_calibration(dataset_directory, aim=api.RecallTarget(0.882))
        .calibration.classes["person"]
        .threshold
        == 0.2
    )
    with pytest.raises(CheckFailedError):
        run_calibration(dataset_directory, aim=api.RecallTarget(0.883))


def test_class_objective_overrides_default_and_requirement_is_clamped(dataset_directory, tmp_path):
    objectives = ("--target-recall", 0.99, "--min-precision", "Person=1")
    process = run_command(
        dataset_directory,
        *objectives,
        "--flights",
        "mon",
        "--require-recall",
        0.1,
        "--out",
        tmp_path / "c.json",
    )
    person = read_calibration(tmp_path / "c.json").classes["person"]
    assert (person.threshold, person.recall.value, person.required_recall) == (0.8, 0.5, 0.25)
    assert "precision of at least 1" in process.stdout and "raised to 0.250" in process.stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--target-recall", 0.9, "--best-f", 2), "two objectives"),
        (("--target-recall", "0,9"), "decimals with a point"),
        (("--false-alerts-per-minute", 2), "needs --frames-per-s"),
    ],
)
def test_invalid_objective_options_exit_2(dataset_directory, tmp_path, options, expected_message):
    process = run_command(dataset_directory, *options, "--out", tmp_path / "c.json")
    assert process.returncode == 2 and expected_message in process.stderr


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (
            {"flights": ["mon", "tue"], "test_flights": ["TUE"]},
            "validation and test sets overlap: flight tue",
        ),
        ({"test_labels": "labels.json"}, "validation and test sets overlap"),
        ({"train_labels": "labels.json"}, "validation and training sets overlap"),
        ({"test_flights": list(FLIGHTS)}, "no validation flight remains"),
        ({"test_flights": ["thu"]}, "has no flight 'thu'; it has forest, mon"),
        ({"aim": {"persn": api.BestF()}}, "an objective is set for 'persn'"),
        ({"aim": api.BestF(), "out": "labels.json"}, "is one of the inputs"),
    ],
)
def test_overlapping_partitions_and_invalid_options_are_rejected(
    dataset_directory, monkeypatch, options, expected_message
):
    monkeypatch.chdir(dataset_directory)
    with pytest.raises(InputError, match=expected_message):
        run_calibration(dataset_directory, **options)


def test_copies_and_near_duplicates_in_test_flights_are_rejected(dataset_directory):
    test_labels = write_labelled_flights(dataset_directory, {"copied": BASELINE_FLIGHT}, name="copied.json")
    original, copy = dataset_directory / "images/mon/0.png", dataset_directory / "images/copied/0.png"
    shutil.copy(original, copy)
    with pytest.raises(InputError, match="1 of 7 test images are copies"):
        run_calibration(dataset_directory, test_labels=test_labels)
    cv2.imwrite(str(copy), cv2.imread(str(original)) // 2)
    for _ in ("compared", "cached"):
        with pytest.raises(InputError, match="1 of 7 test images are near-duplicates"):
            run_calibration(dataset_directory, test_labels=test_labels)


def test_report_is_self_contained_and_escapes_names(tmp_path):
    name, flight = "<img src=x>|คน", "<b>ป่า&"
    write_labelled_flights(
        tmp_path, {"mon": BASELINE_FLIGHT, "tue": BASELINE_FLIGHT, flight: FLIGHTS["forest"]}, classes=[name]
    )
    write_blob_detector(tmp_path / "model.onnx", names=(name,))
    run_calibration(tmp_path, test_flights=[flight], out=tmp_path / "c.json")

    card = (tmp_path / "c-data-card.md").read_text(encoding="utf-8")
    assert "| &lt;b&gt;ป่า&amp; | test | 5 | 3 |" in card and "<img" not in card and str(tmp_path) not in card
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "c-report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert f"{name}: recall went from 1.00 on validation to 0.33" in page.inner_text(".banner.bad")
        assert (page.locator(".plot").count(), page.locator("img").count()) == (3, 0)
        assert (
            page.locator(".crop .false-negative").count() == 2
            and page.locator(".crop .false-positive").count() == 4
        )
        assert flight in page.inner_text("main") and "Confusion matrix" in page.inner_text("main")
        assert [text.strip() for text in page.locator("#objective td").all_inner_texts()[2:]] == [
            "1.000",
            "0.333",
        ]
        assert_fits_phone(page)


@pytest.mark.parametrize(
    ("objective", "expected_name", "compute_expected"),
    [
        (api.RecallTarget(0.8), "Recall", lambda tp, fp, fn, frames: tp / (tp + fn)),
        (api.PrecisionFloor(0.7), "Precision", lambda tp, fp, fn, frames: tp / (tp + fp)),
        (api.BestF(2), "F2", lambda tp, fp, fn, frames: 5 * tp / (5 * tp + 4 * fn + fp)),
        (api.LeastCost(10), "Cost per frame", lambda tp, fp, fn, frames: (10 * fn + fp) / frames),
        (api.AlertBudget(20, 2), "False alerts per minute", lambda tp, fp, fn, frames: 120 * fp / frames),
    ],
)
def test_objective_value_is_reported_for_validation_and_test(
    dataset_directory, objective, expected_name, compute_expected
):
    study = run_calibration(dataset_directory, aim=objective, test_flights=["forest"])
    for partition in (study.validation, study.test):
        scores = partition.result.scores
        metrics, achieved = scores.classes["person"], compute_objective_values(study, partition, "person")[0]
        expected_value = compute_expected(metrics.tp, metrics.fp, metrics.fn, scores.frames)
        assert (achieved.name, achieved.value) == (expected_name, approx(expected_value))
        assert achieved.is_violated == (partition is study.test and expected_name in CONSTRAINED_QUANTITIES)


def test_real_test_flight_counts_match_between_calibrate_and_run(data, tmp_path):
    data_directory, model, out = (
        data / "seadronessee",
        data / "models" / "yolo11n_int8.onnx",
        tmp_path / "boat.json",
    )
    labels, test_flight = data_directory / "instances.json", "DJI_0001_d3.mov"
    study = api.calibrate(
        model, labels, group_by="source.video", test_flights=[test_flight], classes=["boat"], out=out
    )
    (tmp_path / "frames").mkdir()
    for path in study.test.inference.paths:
        shutil.copy(path, tmp_path / "frames")
    flight = ("--source", tmp_path / "frames", "--labels", labels, "--log-dir", tmp_path)
    flight_summary = json.loads(
        run_skytally("run", *flight, "--model", model, "--calibration", out, "--json").stdout
    )
    boat, tested = flight_summary["classes"]["boat"], study.test.result.scores.classes["boat"]
    assert study.calibration.classes["boat"].recall.value >= 0.9
    assert (boat["tp"], boat["fp"], boat["fn"]) == (
        tested.tp,
        tested.fp,
        tested.fn,
    ) and tested.tp + tested.fn == 23


def write_partitioned_labels(dataset_directory, tmp_path, get_partition):
    labels = json.loads((dataset_directory / "labels.json").read_text())
    for image in labels["images"]:
        image["split"] = get_partition(image)
    return write_json(tmp_path / "parts.json", labels)


def test_partitioned_labels_default_to_val(dataset_directory, tmp_path):
    partition_by_flight = {"mon": "Train", "tue": "valid", "wed": "valid", "forest": "test"}
    labels, images = (
        write_partitioned_labels(
            dataset_directory, tmp_path, lambda image: partition_by_flight[image["flight"]]
        ),
        dataset_directory / "images",
    )
    study = run_calibration(dataset_directory, labels, images=images)
    assert (study.calibration.flights, study.training.names, study.test) == (["tue", "wed"], ["mon"], None)
    assert run_calibration(
        dataset_directory, labels, images=images, test_labels=labels
    ).test.flights.names == ["forest"]
    with pytest.raises(InputError, match="validation and training sets overlap"):
        run_calibration(dataset_directory, labels, images=images, flights=["mon"])
    frame_counts = [
        api.evaluate(labels, model=dataset_directory / "model.onnx", images=images, part=partition).frames
        for partition in (None, "test", "all")
    ]
    assert frame_counts == [16, 5, 28]


def test_partitions_split_by_frame_are_rejected(dataset_directory, tmp_path):
    labels = write_partitioned_labels(
        dataset_directory, tmp_path, lambda image: "val" if image["id"] % 2 else "train"
    )
    with pytest.raises(InputError, match="validation and training sets overlap"):
        run_calibration(dataset_directory, labels, images=dataset_directory / "images")


def test_training_images_in_ambiguous_partitions_cause_error_or_warning(dataset_directory, tmp_path):
    def evaluate(labels, **options):
        return api.evaluate(
            labels, model=dataset_directory / "model.onnx", images=dataset_directory / "images", **options
        )

    labels = write_partitioned_labels(
        dataset_directory, tmp_path, lambda image: "train" if image["flight"] == "mon" else "holdout"
    )
    with pytest.raises(InputError, match=r"others in no part.*name the flights"):
        run_calibration(dataset_directory, labels, images=dataset_directory / "images")
    with pytest.raises(InputError, match=r"others in no part.*--part all"):
        evaluate(labels)
    assert evaluate(labels, part="all").frames == sum(map(len, FLIGHTS.values()))
    assert run_calibration(
        dataset_directory, labels, images=dataset_directory / "images", flights=["tue"]
    ).calibration.flights == ["tue"]

    labels = write_partitioned_labels(dataset_directory, tmp_path, lambda _image: "train+val")
    for result in (
        run_calibration(dataset_directory, labels, images=dataset_directory / "images"),
        evaluate(labels),
    ):
        assert any("marked `train`" in note for note in result.notes)


def test_few_true_positives_give_unknown_test_verdict(dataset_directory):
    outcome = run_calibration(dataset_directory, test_flights=["mon"]).test_verdict
    assert outcome.verdict == "unknown" and "may be as low as" in outcome.reason


def test_symlink_output_path_is_rejected(dataset_directory, tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "elsewhere.json")
    with pytest.raises(InputError, match="not a regular file"):
        run_calibration(dataset_directory, out=tmp_path / "link.json")


def test_only_calibration_file_is_overwritten(dataset_directory, tmp_path):
    train = Path(shutil.copy(dataset_directory / "labels.json", tmp_path / "train.json"))
    with pytest.raises(InputError, match="is not a calibration file"):
        run_calibration(dataset_directory, out=train)
    assert train.read_bytes() == (dataset_directory / "labels.json").read_bytes()
    old = Path(shutil.copy(GOLDEN, tmp_path / "old.json"))
    assert run_calibration(dataset_directory, out=old, flights=["mon"]).calibration == read_calibration(old)


def test_per_flight_label_files_match_single_label_file(dataset_directory, tmp_path):
    for flight, blobs in FLIGHTS.items():
        write_labelled_flights(tmp_path, {flight: blobs}, name=f"{flight}.json")
    joined = run_calibration(dataset_directory, tmp_path, group_by="folder").calibration
    assert (joined.flights, joined.frames) == (sorted(FLIGHTS), sum(map(len, FLIGHTS.values())))
    assert (
        joined.classes["person"].recall
        == run_calibration(dataset_directory).calibration.classes["person"].recall
    )


def test_class_absent_from_labels_causes_no_alert_warning(dataset_directory, tmp_path):
    labels = write_labelled_flights(tmp_path, {"mon": BASELINE_FLIGHT}, classes=["person"])
    assert any(
        "no boat: no threshold, so no alert" in note
        for note in run_calibration(dataset_directory, labels).notes
    )


@pytest.mark.parametrize(("floor", "is_at_floor"), [(0.01, False), (0.195, True), (0.15, True)])
def test_threshold_at_score_floor_adds_note(dataset_directory, floor, is_at_floor):
    model = api.DetectorSettings(model=str(dataset_directory / "model.onnx"), floor=floor)
    study = api.calibrate(
        model, dataset_directory / "labels.json", group_by="flight", flights=["tue"], aim=api.RecallTarget(1)
    )
    assert study.calibration.classes["person"].threshold == 0.2
    assert any(f"at the score floor of {floor:g}" in note for note in study.notes) == is_at_floor
