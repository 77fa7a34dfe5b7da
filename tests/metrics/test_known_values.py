"""Metrics of small examples with independently derived expected values."""

import numpy as np
import pytest
from pytest import approx

from skytally.metrics.average_precision import compute_coco_metrics
from skytally.metrics.boxes import compute_iou
from skytally.metrics.confusion import compute_confusion_matrix, compute_frame_level_metrics
from skytally.metrics.counts import MatchCounts, PrCurve, count_matches
from skytally.metrics.matcher import match_batch, match_detections
from skytally.schema.calibration import Matching
from skytally.schema.records import LabelBox
from support.datasets import make_frame, make_frame_batch, make_square

BOX, DISJOINT_BOX = make_square(0), make_square(50)
SCORES = np.array([95, 91, 88, 84, 80, 74, 69, 62, 55, 48, 44, 39, 33, 28, 22, 18, 12, 9, 5, 3]) / 100
IS_TRUE_POSITIVE = np.array([1, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 0, 0, 1, 0, 0, 0, 0], bool)


def count_frame(detected, labelled, matching=Matching(), class_id=0):  # noqa: B008
    detections, truth = make_frame(detected, labelled)
    return count_matches(detections, truth, match_detections(detections, truth, matching), class_id)


def build_frame_metrics(tp, fp, fn, tn):
    kinds = [make_frame([(BOX, 0.9)], [BOX]), make_frame([(BOX, 0.9)]), make_frame([], [BOX]), make_frame()]
    batch = make_frame_batch(
        *(
            kind
            for kind, repeat_count in zip(kinds, (tp, fp, fn, tn), strict=True)
            for _ in range(repeat_count)
        )
    )
    return compute_frame_level_metrics(batch, match_batch(batch, Matching()))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [((8, 2, 4, 6), (0.8, 0.6667, 0.7273, 0.7)), ((3, 1, 1, 2), (0.75, 0.75, 0.75, 0.7143))],
)
def test_precision_recall_f1_and_accuracy(cells, expected):
    frames, boxes = build_frame_metrics(*cells), MatchCounts(*cells[:3])
    assert (frames.tp, frames.fp, frames.fn, frames.tn) == cells
    assert (frames.precision, frames.recall, frames.f1, frames.accuracy) == approx(expected, abs=5e-5)
    assert (boxes.precision, boxes.recall, boxes.f1) == approx(expected[:3], abs=5e-5)


def test_detector_without_alerts_has_baseline_accuracy():
    frames = build_frame_metrics(0, 0, 4, 396)
    assert (frames.accuracy, frames.always_empty_accuracy) == (0.99, 0.99)
    assert (frames.recall, frames.precision) == (0, None)


def test_unmatched_alert_in_positive_frame_counts_as_tp_by_luck():
    batch = make_frame_batch(make_frame([(DISJOINT_BOX, 0.9)], [BOX]))
    frames = compute_frame_level_metrics(batch, match_batch(batch, Matching()))
    assert (frames.tp, frames.tp_by_luck) == (1, 1)


def test_map_is_mean_over_classes():
    def build_ranked_frames(tp_count, fp_count, class_id, name):
        fp_frames = [make_frame([(BOX, 0.9, class_id)])] * fp_count
        return fp_frames + [make_frame([(BOX, 0.5, class_id)], [LabelBox(BOX, name)])] * tp_count

    batch = make_frame_batch(*build_ranked_frames(3, 2, 0, "person"), *build_ranked_frames(4, 1, 1, "boat"))
    coco = compute_coco_metrics(batch)
    assert [metrics.ap50 for metrics in (*coco.classes.values(), coco.overall)] == approx([0.6, 0.8, 0.7])


def test_ap50_95_averages_ten_iou_thresholds():
    coco = compute_coco_metrics(make_frame_batch(make_frame([((0, 0, 100, 72), 0.9)], [(0, 0, 100, 100)])))
    assert (coco.overall.ap50, coco.overall.ap75, coco.overall.ap50_95) == approx((1, 0, 0.5))


@pytest.mark.parametrize(
    ("threshold", "alerts", "precision", "recall"),
    [(0.7, 6, 0.83, 0.5), (0.5, 9, 0.78, 0.7), (0.3, 13, 0.69, 0.9), (0.74, 6, 0.83, 0.5)],
)
def test_threshold_sweep(threshold, alerts, precision, recall):
    batch = make_frame_batch(
        *(
            make_frame([(BOX, s)], [BOX] * int(is_true))
            for s, is_true in zip(SCORES, IS_TRUE_POSITIVE, strict=True)
        )
    )
    filtered = batch.filter_by_threshold([threshold, threshold])
    matched = count_matches(filtered.detections, filtered.truth, match_batch(filtered, Matching()), 0)
    for counts in (matched, PrCurve.from_scores(SCORES, IS_TRUE_POSITIVE, 10, 20).get_counts(threshold)):
        assert counts.tp + counts.fp == alerts
        assert (counts.precision, counts.recall) == approx((precision, recall), abs=0.005)


def test_duplicate_detection_is_false_positive():
    assert count_frame([(BOX, 0.9), (make_square(1), 0.8)], [BOX]) == MatchCounts(1, 1, 0, 1.0)


def test_small_offset_box_matches_by_centre_but_not_by_iou():
    near = make_square(2, 2)
    assert compute_iou(np.array(near, float), np.array(BOX, float)) == approx(0.47, abs=0.005)
    assert count_frame([(near, 0.9)], [BOX]).tp == 0
    assert count_frame([(near, 0.9)], [BOX], Matching("centre", 3)).tp == 1
    assert count_frame([(near, 0.9)], [BOX], Matching("centre", 2.8)).tp == 0


def test_objects_are_scored_in_their_size_buckets():
    large = make_square(100, 100, 200)
    averages = compute_coco_metrics(
        make_frame_batch(make_frame([(BOX, 0.8), (large, 0.9)], [BOX, large]))
    ).overall
    assert (averages.ap_small, averages.ap_medium, averages.ap_large) == (1, None, 1)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.2, 0.25, 1])
def test_confusion_matrix_agrees_with_counts_at_every_threshold(threshold):
    batch = make_frame_batch(make_frame([(BOX, 0.2)], [BOX])).filter_by_threshold([threshold, threshold])
    matrix = compute_confusion_matrix(batch, match_batch(batch, Matching()), Matching()).matrix
    assert matrix[0] == ([1, 0, 0] if threshold <= 0.2 else [0, 0, 1])


def test_misclassification_appears_off_diagonal():
    batch = make_frame_batch(make_frame([(BOX, 0.9, 1), (make_square(80), 0.9, 1)], [BOX, DISJOINT_BOX]))
    result = compute_confusion_matrix(batch, match_batch(batch, Matching()), Matching())
    assert result.matrix == [[0, 1, 1], [0, 0, 0], [0, 1, 0]]
    person, boat = result.errors.values()
    assert (person.error, person.missed, person.taken_for_another, boat.error) == (1, 0.5, 0.5, None)


@pytest.mark.parametrize("matching", [Matching(), Matching("centre", 5)])
@pytest.mark.parametrize("name", ["", "person"])
def test_detections_in_ignored_region_are_not_counted(name, matching):
    region = LabelBox(make_square(0, 0, 100), name, ignore=True)
    assert count_frame([(BOX, 0.9), (DISJOINT_BOX, 0.8)], [region], matching) == MatchCounts()
    assert count_frame([(BOX, 0.9)], [region, BOX], matching).tp == 1


def test_crowd_region_of_other_class_does_not_ignore_detection():
    assert count_frame([(BOX, 0.9)], [LabelBox(make_square(0, 0, 100), "boat", ignore=True)]).fp == 1


def test_difficult_object_ignores_one_detection():
    difficult = LabelBox(BOX, "person", difficult=True)
    assert count_frame([], [difficult]) == MatchCounts()
    assert count_frame([(BOX, 0.9), (BOX, 0.8)], [difficult]) == MatchCounts(fp=1)
