import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from skytally.estimation.drift_monitor import compute_image_statistics
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.schema.calibration import ValueRange
from skytally.schema.pose import Pose
from skytally.schema.records import Frame
from support.replays import SYNTHETIC_FLIGHT

PERSON = replace(
    SYNTHETIC_FLIGHT.calibration.classes["person"],
    conditions={"score": ValueRange(0.55, 0.9), "size_px": ValueRange(10, 30)},
)
RANGES = {"height_m": ValueRange(60, 130), "brightness": ValueRange(90, 160), "sharpness": ValueRange(2, 5)}
FLIGHT = replace(
    SYNTHETIC_FLIGHT,
    calibration=replace(SYNTHETIC_FLIGHT.calibration, classes={"person": PERSON}, conditions=RANGES),
)
IN_RANGE_FRAME = Frame(
    frame=1,
    at_s=0,
    size=(640, 512),
    candidates=[(0, 0.7, 0, 0, 20, 20), (0, 0.2, 0, 0, 2, 2)],
    brightness=120,
    sharpness=3,
    pose=Pose(height_m=80),
)


def summarize_frames(frames):
    evaluator = OnlineEvaluator(FLIGHT)
    for index, frame in enumerate(frames):
        evaluator.add_record(replace(frame, frame=index + 1, at_s=index))
    return evaluator.compute_summary()


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"pose": Pose(height_m=200)}, "The aircraft is higher than on the validation flights (60 to 130 m)"),
        ({"brightness": 20}, "darker"),
        ({"sharpness": 0.5}, "more blurred"),
        ({"candidates": [(0, 0.99, 0, 0, 20, 20)]}, "Scores of person alerts are higher"),
        ({"candidates": [(0, 0.7, 0, 0, 4, 4)]}, "Boxes of person alerts are smaller"),
    ],
)
def test_drift_warning_lasts_until_conditions_return(change, expected_text):
    drifted = [IN_RANGE_FRAME] * 300 + [replace(IN_RANGE_FRAME, **change)] * 60
    summary = summarize_frames(drifted)
    assert len(summary.warnings) == 1 and expected_text in summary.warnings[0]
    assert summary.verdict == "unknown"
    assert summarize_frames(drifted + [IN_RANGE_FRAME] * 80).warnings == []


def test_frames_before_long_gap_do_not_suppress_warning():
    evaluator = OnlineEvaluator(FLIGHT)
    for at_s in range(30):
        evaluator.add_record(replace(IN_RANGE_FRAME, at_s=at_s))
    for at_s in range(3000, 3015):
        evaluator.add_record(replace(IN_RANGE_FRAME, at_s=at_s, brightness=20))
    assert "darker" in evaluator.compute_summary().warnings[0]


def test_isolated_outliers_and_missing_values_give_no_warning():
    assert (
        summarize_frames(([IN_RANGE_FRAME] * 9 + [replace(IN_RANGE_FRAME, brightness=255)]) * 10).warnings
        == []
    )
    assert summarize_frames([replace(IN_RANGE_FRAME, pose=None, brightness=None)] * 50).warnings == []


def test_blur_lowers_sharpness_and_preserves_brightness():
    image = np.random.default_rng(0).integers(0, 200, (240, 320, 3), np.uint8)
    (brightness, sharpness), (blurred_brightness, blurred_sharpness) = (
        compute_image_statistics(image),
        compute_image_statistics(cv2.blur(image, (5, 5))),
    )
    assert brightness == pytest.approx(100, abs=3) == blurred_brightness
    assert blurred_sharpness < sharpness / 5
