"""Property tests of the matcher and the box operations."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from skytally.common.errors import InputError
from skytally.metrics import frame_batch as batch_module
from skytally.metrics.boxes import Detections, compute_area, compute_centre, compute_intersection, compute_iou
from skytally.metrics.confusion import compute_confusion_matrix
from skytally.metrics.counts import count_matches
from skytally.metrics.matcher import match_batch, match_detections, match_frame, resolve_matching
from skytally.schema.calibration import Matching
from skytally.schema.records import LabelBox
from support.datasets import CLASSES, make_frame, make_frame_batch, make_square

# A coarse grid, so that overlaps, ties and boxes with no area are common.
corner, side = st.integers(0, 6).map(lambda step: 2 * step), st.sampled_from([0, 4, 8, 10, 12])
boxes = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), corner, corner, side, side)
label_boxes = st.one_of(
    st.builds(LabelBox, boxes, st.sampled_from(CLASSES)),
    st.builds(LabelBox, boxes, st.sampled_from(CLASSES), st.booleans(), st.booleans()),
    st.builds(LabelBox, boxes, st.just(""), st.just(True)),
)
scores = st.sampled_from([0.1, 0.3, 0.5, 0.9])
frames = st.builds(
    make_frame,
    st.lists(st.tuples(boxes, scores, st.integers(0, 1)), max_size=8),
    st.lists(label_boxes, max_size=6),
)
rules = st.sampled_from([Matching(), Matching("iou", 0.1), Matching("centre", 4)])


@given(frames, rules)
def test_matches_are_one_to_one_within_class_and_limit(labelled_frame, rule):
    detections, truth = labelled_frame
    matches = match_detections(detections, truth, rule)
    true_positives, labels = (
        detections[matches.is_true_positive],
        truth[matches.label_index[matches.is_true_positive]],
    )
    assert len(set(matches.label_index[matches.is_true_positive])) == len(true_positives)
    assert (true_positives.class_id == labels.class_id).all() and not labels.ignore.any()
    assert len(true_positives) + matches.mask_false_negatives(truth).sum() == (~truth.ignore).sum()
    assert not (matches.is_true_positive & matches.is_false_positive).any()
    if rule.by == "iou":
        assert (compute_iou(true_positives.xyxy, labels.xyxy) >= rule.limit).all()
    else:
        assert (
            np.linalg.norm(compute_centre(true_positives.xyxy) - compute_centre(labels.xyxy), axis=1)
            <= rule.limit
        ).all()


@given(frames, rules)
def test_no_false_positive_matches_a_false_negative(labelled_frame, rule):
    detections, truth = labelled_frame
    matches = match_detections(detections, truth, rule)
    assert not match_detections(
        detections[matches.is_false_positive], truth[matches.mask_false_negatives(truth)], rule
    ).is_true_positive.any()


@given(frames, rules, scores)
def test_filtering_after_matching_equals_matching_after_filtering(labelled_frame, rule, threshold):
    detections: Detections = labelled_frame[0]
    truth = labelled_frame[1]
    filtered_labels = match_detections(detections, truth, rule).label_index[detections.score >= threshold]
    assert (
        filtered_labels.tolist()
        == match_detections(detections.filter_by_threshold([threshold] * 2), truth, rule).label_index.tolist()
    )


@given(st.lists(frames, max_size=4), rules)
def test_batch_matching_equals_per_frame_matching(labelled_frames, rule):
    batched = match_batch(make_frame_batch(*labelled_frames), rule)
    separate = [match_detections(*labelled_frame, rule) for labelled_frame in labelled_frames]
    assert batched.is_true_positive.tolist() == [
        flag for matches in separate for flag in matches.is_true_positive
    ]
    assert batched.is_false_positive.tolist() == [
        flag for matches in separate for flag in matches.is_false_positive
    ]


def test_chunked_pairing_loses_no_match(monkeypatch):
    monkeypatch.setattr(batch_module, "_PAIRS_PER_CHUNK", 7)
    row = [make_square(20 * index) for index in range(9)]
    batch = make_frame_batch(*[make_frame([(box, 0.5) for box in row], row), make_frame()] * 3)
    assert match_batch(batch, Matching()).label_index.tolist() == list(range(27))


@given(frames, st.integers(-500, 500), st.sampled_from([0.25, 2, 16]))
def test_matches_are_invariant_to_translation_and_scale(labelled_frame, shift, scale):
    detections, truth = labelled_frame
    moved = [replace(side, xyxy=side.xyxy * scale + shift) for side in labelled_frame]
    assert (
        match_detections(*moved, Matching()).label_index.tolist()
        == match_detections(detections, truth, Matching()).label_index.tolist()
    )


@given(st.lists(frames, max_size=3), rules)
def test_confusion_matrix_sums_equal_counts(labelled_frames, rule):
    batch = make_frame_batch(*labelled_frames)
    matches = match_batch(batch, rule)
    matrix = np.array(compute_confusion_matrix(batch, matches, rule).matrix)
    for class_id in range(2):
        counts = count_matches(batch.detections, batch.truth, matches, class_id)
        sums = matrix[class_id, class_id], matrix[:, class_id].sum(), matrix[class_id].sum()
        assert sums == (counts.tp, counts.tp + counts.fp, counts.tp + counts.fn)


@given(boxes, boxes)
def test_overlaps_equal_pixel_counts(first, second):
    masks = np.zeros((2, 24, 24), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, (first, second), strict=True):
        mask[y1:y2, x1:x2] = True
    a, b = np.array([first, second], float)
    overlap, union = masks.all(axis=0).sum(), masks.any(axis=0).sum()
    assert (compute_area(a), compute_intersection(a, b)) == (masks[0].sum(), overlap)
    assert compute_iou(a, b) == compute_iou(b, a) == approx(overlap / union if union else 0)


@given(frames)
def test_detections_round_trip_through_candidates(labelled_frame):
    candidates = labelled_frame[0].to_candidates()
    assert Detections.from_candidates(candidates).to_candidates() == candidates


@given(st.lists(frames, min_size=1, max_size=4), st.data())
def test_batch_subset_has_counts_of_selected_frames_and_classes(labelled_frames, data):
    mask = np.array(
        data.draw(st.lists(st.booleans(), min_size=len(labelled_frames), max_size=len(labelled_frames)))
    )
    subset = make_frame_batch(*labelled_frames).select_frames(mask).select_classes(["boat"])
    separate = make_frame_batch(
        *(labelled_frame for labelled_frame, keep in zip(labelled_frames, mask, strict=True) if keep)
    )
    assert subset.frame_count == separate.frame_count
    assert count_matches(
        subset.detections, subset.truth, match_batch(subset, Matching()), 0
    ) == count_matches(separate.detections, separate.truth, match_batch(separate, Matching()), 1)


def test_matching_rule_that_differs_from_calibration_is_rejected():
    assert resolve_matching(None, None, Matching("centre", 8)) == Matching("centre", 8)
    with pytest.raises(InputError, match="centres within 8 px"):
        resolve_matching(0.5, None, Matching("centre", 8))
    with pytest.raises(InputError, match="not both"):
        resolve_matching(0.5, 8)


def test_match_frame_excludes_unknown_classes_and_low_scores():
    header = SimpleNamespace(classes=["person"], thresholds=[0.5], matching=Matching())
    boat, person = LabelBox((0, 0, 10, 10), "boat"), LabelBox((20, 20, 30, 30), "person")
    candidates = [(0, 0.4, *person.xyxy)]
    assert match_frame(header, candidates, [boat, person]).list_false_negatives() == [person]
    assert match_frame(header, candidates, [boat, person], thresholds=[0.3]).list_false_negatives() == []
