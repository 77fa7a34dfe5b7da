"""The intervals of a reference pass allow for few subjects and for repeated looks."""

import numpy as np
import pytest
from msgspec.structs import replace

from skytally.estimation.expected_recall import (
    SubjectCounts,
    TargetSample,
    compute_ground_factor,
    count_subjects,
    estimate_expected_recall,
)
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.schema.records import Frame, Injection, LabelBox, ReferenceFrame, ReferencePass
from skytally.schema.reference import ConditionChange
from support.flights import CALIBRATION, make_header


def make_found_frames(subject_count, step_px, name="person", class_id=0):
    frames = []
    for index in range(20):
        boxes = [(40 * k, step_px * index, 40 * k + 10, step_px * index + 10) for k in range(subject_count)]
        marks, candidates = [LabelBox(box, name) for box in boxes], [(class_id, 0.99, *box) for box in boxes]
        frames.append(ReferenceFrame(frame=index, size=(640, 512), candidates=candidates, marks=marks))
    return frames


def test_one_subject_or_a_hover_gives_a_wider_interval_than_five_subjects_in_motion():
    moving, single, hovering = (
        count_subjects(make_found_frames(*case), make_header())["person"]
        for case in ((5, 20), (1, 20), (5, 0))
    )
    assert (moving, hovering) == (SubjectCounts(100, 100, 100, 5, 20), SubjectCounts(100, 100, 5, 5, 20))
    lows = [
        estimate_expected_recall(counts, 1.0, 1000).to_estimate().low for counts in (moving, single, hovering)
    ]
    assert lows == pytest.approx([0.61, 0.37, 0.36], abs=0.01)


@pytest.mark.parametrize("subject_count", [1, 3, 8])
@pytest.mark.parametrize("true_recall", [0.4, 0.7, 0.9])
def test_lower_bound_is_safe_when_subjects_differ(subject_count, true_recall):
    generator, concentration = np.random.default_rng(0), 5  # a correlation of 1/6 within a subject
    recalls = generator.beta(
        concentration * true_recall, concentration * (1 - true_recall), (500, subject_count)
    )
    sightings = 20 * subject_count
    lows = [
        estimate_expected_recall(SubjectCounts(found, sightings, sightings, subject_count, 20), 1.0, 50)
        .to_estimate()
        .low
        for found in generator.binomial(20, recalls).sum(axis=1).tolist()
    ]
    assert np.mean(np.array(lows) > true_recall) <= 0.05


def test_compositor_bias_cancels_in_the_ground_factor():
    subjects = SubjectCounts(60, 100, 100, 5, 20)
    control = TargetSample(9000, 10_000, 400)
    assert compute_ground_factor(subjects, control, control) == 1
    assert compute_ground_factor(subjects, TargetSample(7200, 10_000, 400), control) == pytest.approx(
        0.8, abs=0.02
    )
    assert compute_ground_factor(subjects, TargetSample(10_000, 10_000, 400), control) == 1


@pytest.mark.parametrize(
    ("subject_class", "unscored", "verdict"),
    [("person", [], "ok"), ("vehicle", [], "unknown"), ("vehicle", ["person"], "unknown")],
)
def test_ok_needs_people_in_the_pass_and_names_the_other_classes(subject_class, unscored, verdict):
    classes = ["person", "vehicle"]
    calibration = replace(CALIBRATION, classes=dict.fromkeys(classes, CALIBRATION.classes["person"]))
    evaluator = OnlineEvaluator(
        make_header(classes=classes, thresholds=[0.5, 0.5], calibration=calibration, unscored=unscored)
    )
    frames = make_found_frames(8, 20, subject_class, classes.index(subject_class))
    evaluator.add_record(ReferencePass(number=1, action="reuse", frames=frames))
    evaluator.add_record(Frame(frame=1, at_s=0, size=(640, 512), candidates=[]))
    evaluator.add_record(Injection(reference_pass=1, frame=1, size=(640, 512), change=ConditionChange()))
    summary = evaluator.compute_summary()
    assert summary.verdict == verdict
    assert ("Recall for vehicle is not established" in summary.reason) == (verdict == "ok")
