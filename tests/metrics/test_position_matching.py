"""Labels that the crew drew or tapped, in the matcher and in the estimates."""

import pytest
from msgspec.structs import replace

from skytally.estimation.injection_totals import match_targets
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.metrics.matcher import match_frame
from skytally.schema.records import Frame, InjectedTarget, Injection, Label, LabelBox, SpotCheckRequest
from support.flights import make_header
from support.imprecise_labels import LABEL_STYLES, score_labels

HEADER = make_header()
PERSON, LOOSE_BOX = (100.0, 100.0, 109.0, 113.0), (96.0, 96.0, 113.0, 117.0)
DETECTION = (0, 0.9, *PERSON)


@pytest.mark.parametrize(
    ("xyxy", "fit", "is_true_positive", "has_iou"),
    [
        (LOOSE_BOX, "exact", False, False),
        (LOOSE_BOX, "loose", True, False),
        (LOOSE_BOX, "tight", True, False),
        (PERSON, "loose", True, False),
        ((100, 100, 110, 114), "tight", True, True),
        ((104, 108, 110, 114), "point", True, False),
        ((100, 95, 124, 119), "point", True, False),
        ((110, 100, 122, 112), "point", False, False),
        ((90, 90, 200, 200), "loose", False, False),
        ((103, 104, 107, 109), "loose", False, False),
    ],
)
def test_fit_determines_match_and_iou(xyxy, fit, is_true_positive, has_iou):
    frame = match_frame(HEADER, [DETECTION], [LabelBox(xyxy, "person", fit=fit)])
    assert (frame.matches.is_true_positive.item(), frame.has_iou.item()) == (is_true_positive, has_iou)


def test_detection_matches_only_nearest_of_two_taps():
    neighbour, nearest = (LabelBox((x - 9, 98, x + 9, 116), "person", fit="point") for x in (112, 105))
    assert match_frame(HEADER, [DETECTION], [nearest, neighbour]).list_false_negatives() == [neighbour]
    assert match_frame(HEADER, [], [nearest]).list_false_negatives() == [nearest]


@pytest.mark.parametrize("unlabelled_frame_count", [0, 5])
def test_mean_iou_is_undefined_until_tight_box_and_ignores_taps(unlabelled_frame_count):
    evaluator = OnlineEvaluator(HEADER)
    frames = [
        Frame(frame=number, at_s=number, size=(320, 240), candidates=[DETECTION], chance=0.5)
        for number in range(1, 3 + unlabelled_frame_count)
    ]
    for frame in frames:
        evaluator.add_record(frame)
        evaluator.add_record(SpotCheckRequest.from_frame(frame, None))
    evaluator.add_record(Label(frame=1, marks=[LabelBox(LOOSE_BOX, "person", fit="point")]))
    metrics = evaluator.compute_summary().overall
    assert (metrics.tp, metrics.fp, metrics.fn, metrics.mean_iou.value) == (1, 0, 0, None)
    evaluator.add_record(Label(frame=2, marks=[LabelBox((100, 100, 110, 113), "person", fit="tight")]))
    assert evaluator.compute_summary().overall.mean_iou.value == pytest.approx(0.9)


def test_injected_chip_of_loose_label_matches_by_position():
    target = InjectedTarget(0, LOOSE_BOX, 1, "loose")
    injection = Injection(
        reference_pass=1, frame=2, size=(320, 240), targets=[target], candidates=[DETECTION]
    )
    assert match_targets(injection, HEADER).tolist() == [True]
    assert match_targets(replace(injection, targets=[replace(target, fit="exact")]), HEADER).tolist() == [
        False
    ]


@pytest.mark.parametrize("style", LABEL_STYLES.values(), ids=LABEL_STYLES)
def test_jittered_labels_change_recall_by_under_two_points(style):
    people = [LabelBox((x, 100.0, x + 9, 113.0), "person") for x in range(20, 170, 30)]
    scenes = [([(0, 0.9, *box.xyxy) for box in people[:3]], people)] * 60
    assert score_labels(HEADER, scenes, style)[0] == pytest.approx(0.6, abs=0.02)
