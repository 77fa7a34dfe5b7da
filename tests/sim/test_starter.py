"""Tests of the installed starter detector and calibration on real and simulated frames."""

import csv
import json

import pytest

from skytally.detector import starter
from skytally.detector.calibration_file import check_pipeline, read_calibration
from skytally.detector.detector import Detector
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.metrics.requirement import get_false_positive_limit
from skytally.sim.flight import SimulatedFlight
from support.external_services import ROOT, run_skytally
from support.simulated import HALVES, evaluate_halves


@pytest.fixture(scope="module")
def detector():
    return Detector(DetectorSettings(model=STARTER, workers=1, threads=1))


@pytest.fixture(scope="module")
def calibration():
    return read_calibration(starter.get_calibration_path())


def read_split_days(use):
    with (ROOT / "calibration/split.csv").open(encoding="utf-8") as file:
        return [row["day"] for row in csv.DictReader(file) if row["use"] == use]


def test_installed_files_equal_repository_files():
    stale_message = "an editable install holds a copy: install again"
    assert starter.get_model_path().read_bytes() == (ROOT / "models/starter.onnx").read_bytes(), stale_message
    assert starter.get_calibration_path().read_bytes() == (ROOT / "calibration/starter.json").read_bytes(), (
        stale_message
    )


def test_model_is_small_and_has_metadata(detector):
    assert starter.get_model_path().stat().st_size <= 3_000_000
    assert (detector.classes, detector.family.name) == (["person", "vehicle"], "yolov8")
    assert detector.class_map == {"car": "vehicle", "othervehicle": "vehicle"}
    for expected_text in ("HIT-UAV", "CC BY 4.0", "not for searching"):
        assert expected_text in detector.session.metadata["description"]


def test_calibration_matches_model_and_validation_days(detector, calibration):
    check_pipeline(calibration, detector)
    assert calibration.flights == read_split_days("validation")
    assert list(calibration.classes) == detector.classes


def test_easy_ground_yields_few_candidates(detector):
    flight = SimulatedFlight()
    assert max(len(detector.detect(flight.capture(number).image)) for number in HALVES["easy"][::5]) < 50


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_easy_half_meets_requirements_and_hard_half_fails_recall(calibration, seed):
    halves = evaluate_halves(seed)
    for name, validated in calibration.classes.items():
        assert halves["easy"][name]["recall"] > validated.required_recall + 0.1
        assert halves["easy"][name]["precision"] > validated.required_precision + 0.1
        assert halves["easy"][name]["false positives per frame"] < get_false_positive_limit(calibration, name)
    assert 0 < halves["hard"]["person"]["recall"] < calibration.classes["person"].required_recall - 0.2


def test_validation_days_reproduce_documented_ap_and_calibration_metrics(data, calibration):
    process = run_skytally(
        *("evaluate", "--model", "starter", "--calibration", starter.get_calibration_path(), "--json"),
        *("--labels", data / "hit-uav/labels.json", "--images", data / "hit-uav/images"),
        *("--group-by", "date_captured", "--flights", ",".join(read_split_days("validation"))),
    )
    assert process.returncode == 0, process.stderr
    classes = json.loads(process.stdout)["classes"]
    assert classes["person"]["ap50"] >= 0.70
    for name, validated in calibration.classes.items():
        assert classes[name]["recall"]["value"] == pytest.approx(validated.recall.value, abs=0.01)
        assert classes[name]["precision"]["value"] == pytest.approx(validated.precision.value, abs=0.01)
