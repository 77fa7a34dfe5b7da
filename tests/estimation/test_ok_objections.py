"""Evidence that rules out `ok` although the flight's cumulative recall meets its requirement."""

import pytest
from msgspec.structs import replace

from skytally.estimation.expected_recall import Proportion
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.estimation.reference_assessment import ClassRecall, ReferenceAssessment
from skytally.schema.records import Frame, Label, LabelBox, SpotCheckRequest, SummaryRecord
from skytally.schema.reference import ReferenceStatus
from skytally.schema.summary import Health
from support.replays import SYNTHETIC_FLIGHT

BOXES = [(30.0 * index, 0.0, 30.0 * index + 20, 40.0) for index in range(5)]
FOUND, MISSED, EMPTY = (1, 1), (0, 1), (0, 0)


def fly_scenes(scenes, pick_interval):
    """Fly a frame per second. A scene is (detections, people). A summary is logged every 50 frames."""
    evaluator = OnlineEvaluator(SYNTHETIC_FLIGHT)
    for number, (detection_count, person_count) in enumerate(scenes, start=1):
        candidates = [(0, 0.9, *box) for box in BOXES[:detection_count]]
        frame = Frame(frame=number, at_s=number, t_s=number, size=(640, 512), candidates=candidates)
        evaluator.add_record(frame)
        if number % pick_interval == 0:
            evaluator.add_record(SpotCheckRequest.from_frame(replace(frame, chance=1 / pick_interval), None))
            evaluator.add_record(
                Label(frame=number, marks=[LabelBox(box, "person") for box in BOXES[:person_count]])
            )
        if number % 50 == 0:
            evaluator.add_record(
                SummaryRecord(t_s=number, summary=evaluator.compute_summary(), health=Health())
            )
    return evaluator


def install_reference_pass(monkeypatch, expected, recent):
    """Give every summary a valid reference pass with these expected recalls, over the flight and lately."""

    class FixedAssessment(ReferenceAssessment):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            overall = Proportion(expected, 40)
            self.status = ReferenceStatus(state="valid")
            self._classes = {
                "person": ClassRecall(overall, overall, 1.0, overall, Proportion(recent, 30), False)
            }

    monkeypatch.setattr("skytally.estimation.online_evaluator.ReferenceAssessment", FixedAssessment)


@pytest.mark.parametrize(("middle", "verdict"), [(FOUND, "ok"), (MISSED, "unknown")])
def test_earlier_recall_failure_rules_out_ok(middle, verdict):
    summary = fly_scenes([FOUND] * 1200 + [middle] * 300 + [FOUND] * 1200, 10).end_flight("landed").summary
    assert summary.overall.recall.low > SYNTHETIC_FLIGHT.calibration.classes["person"].required_recall
    assert (summary.verdict, summary.had_missed_objects) == (verdict, middle == MISSED)


@pytest.mark.parametrize(("last", "verdict"), [(EMPTY, "ok"), (MISSED, "unknown")])
def test_reference_pass_does_not_override_recent_false_negatives(monkeypatch, last, verdict):
    install_reference_pass(monkeypatch, 0.95, 0.95)
    assert fly_scenes([FOUND] * 400 + [EMPTY] * 370 + [last] * 30, 10).compute_summary().verdict == verdict


@pytest.mark.parametrize(("recent", "verdict"), [(0.9, "ok"), (0.05, "unknown")])
def test_spot_checks_do_not_override_injection_on_the_latest_ground(monkeypatch, recent, verdict):
    install_reference_pass(monkeypatch, 0.8, recent)
    assert fly_scenes([FOUND] * 500 + [EMPTY] * 250, 10).compute_summary().verdict == verdict


@pytest.mark.parametrize(("frame_count", "verdict"), [(8, "unknown"), (30, "ok")])
def test_a_few_crowded_frames_do_not_earn_ok(frame_count, verdict):
    assert fly_scenes([(5, 5)] * frame_count, 1).end_flight("landed").summary.verdict == verdict
