from pathlib import Path

from skytally.metrics.boxes import Detections
from skytally.optimize.accuracy_gate import AccuracyGate
from skytally.optimize.frame_sample import CachedFrame, FrameSample
from skytally.schema.records import LabelBox

CLASSES = ["person", "car"]
THRESHOLDS = dict.fromkeys(CLASSES, 0.25)


def make_box(index):
    return (20.0 * index, 0.0, 20.0 * index + 10, 10.0)


def make_people(indices, score=0.8):
    return [(0, score, *make_box(index)) for index in indices]


def make_cars(count):
    return [(1, 0.8, *make_box(-1 - index)) for index in range(count)]


def build_gate(baseline, labels=None, labelled_classes=CLASSES):
    """Build a gate for one frame. `baseline` and `labels` are rows of (class_id, score, *xyxy)."""
    label_boxes = [LabelBox(tuple(row[2:]), CLASSES[row[0]]) for row in labels or ()]
    sample = FrameSample([], [CachedFrame(Path(), (1, 1), label_boxes)], labels and labelled_classes, [])
    return AccuracyGate(sample, CLASSES, [Detections.from_candidates(baseline)], THRESHOLDS, max_loss=0.01)


def get_regression(gate, candidate):
    return gate.describe_regression(gate.measure_accuracy([Detections.from_candidates(candidate)]))


def test_loss_is_accepted_up_to_max_loss_and_rejected_above():
    gate = build_gate(make_people(range(200)), make_people(range(200)))
    assert get_regression(gate, make_people(range(198))) == ""
    assert get_regression(gate, make_people(range(197))) == "loses 0.020 of AP50"


def test_lower_scores_reduce_recall_when_ranking_is_unchanged():
    gate = build_gate(make_people(range(50)), make_people(range(50)))
    candidate = make_people(range(45)) + make_people(range(45, 50), 0.2)
    assert get_regression(gate, candidate) == "loses 0.100 of recall"


def test_new_false_positives_reduce_ap50_at_full_recall():
    for labels in (None, make_people(range(50))):
        gate = build_gate(make_people(range(50)), labels)
        candidate = make_people(range(50, 60), 0.9) + make_people(range(50))
        assert get_regression(gate, candidate) == "loses 0.167 of AP50"


def test_class_recall_loss_is_rejected_when_overall_recall_passes():
    labels = make_people(range(100)) + make_cars(900)
    candidate = make_people(range(95)) + make_people(range(95, 100), 0.2) + make_cars(900)
    assert get_regression(build_gate(labels, labels), candidate) == "loses 0.050 of recall on person"


def test_loss_of_rare_class_is_rejected_beside_frequent_class():
    gate = build_gate(make_people(range(15)) + make_cars(2000))
    assert get_regression(gate, make_cars(2000)) == "loses 15 of 15 true positives on person"
    assert get_regression(gate, make_people(range(13)) + make_cars(2000)) == ""


def test_loss_of_all_true_positives_is_rejected_at_low_baseline_recall():
    low_scores = make_people(range(3000), 0.1)
    gate = build_gate(make_people(range(25)) + low_scores[25:], low_scores)
    assert gate.has_enough_true_positives
    assert get_regression(gate, low_scores) == "loses 25 of 25 true positives on person"
    assert get_regression(gate, make_people(range(20)) + low_scores[20:]) == ""


def test_unlabelled_class_is_compared_with_pseudo_labels():
    gate = build_gate(make_people(range(50)) + make_cars(50), make_cars(50), labelled_classes=["car"])
    assert (gate.baseline.overall.objects, gate.unverified_classes) == (50, [])
    assert get_regression(gate, make_people(range(50), 0.2) + make_cars(50)) == ""
    assert get_regression(gate, make_cars(50)) == "loses 50 of 50 true positives on person"


def test_pseudo_label_score_may_cross_threshold_but_not_fall_below_half_of_it():
    gate = build_gate(make_people(range(30), 0.26) + make_people(range(30, 60), 0.24))
    assert get_regression(gate, make_people(range(30, 60), 0.26) + make_people(range(30), 0.24)) == ""
    assert get_regression(gate, make_people(range(60), 0.1)) == "loses 1.000 of recall"
    assert get_regression(gate, []) == "loses 1.000 of AP50"


def test_baseline_false_negatives_do_not_count_towards_minimum_sample_size():
    gate = build_gate(make_people(range(5)), make_people(range(500)))
    assert not gate.has_enough_true_positives
    assert not build_gate([]).has_enough_true_positives
    assert build_gate(make_people(range(20)) + make_cars(3)).unverified_classes == ["car"]
