import gc
import random
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from skytally.estimation import accumulator, online_evaluator
from skytally.estimation.online_evaluator import OnlineEvaluator, compute_summary_after_landing
from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.counts import MatchCounts, count_matches
from skytally.metrics.matcher import match_detections
from skytally.schema.records import (
    EndRecord,
    Event,
    Frame,
    Label,
    LabelBox,
    ResumeRecord,
    Review,
    SpotCheckRequest,
    SummaryRecord,
)
from skytally.schema.summary import CrewCounts, Estimate, Health
from support.replays import SYNTHETIC_FLIGHT, generate_scenes

BOX = (0.0, 0.0, 20.0, 40.0)
DISJOINT_BOX = (100.0, 0.0, 120.0, 40.0)
PERSON = LabelBox(BOX, "person")
CANDIDATE = (0, 0.9, *BOX)
TWO_CLASSES = replace(SYNTHETIC_FLIGHT, classes=["person", "car"], thresholds=[0.5, 0.4])


def generate_records(scenes, stride=1, final=False):
    """Yield one frame per second, with a pick and its label on one frame in `stride`."""
    for index, (frame_candidates, label_boxes) in enumerate(scenes, start=1):
        yield Frame(frame=index, at_s=index, t_s=index, size=(640, 512), candidates=frame_candidates)
        if index % stride == 0:
            yield SpotCheckRequest(
                frame=index, chance=1 / stride, at_s=index, size=(640, 512), candidates=frame_candidates
            )
            yield Label(frame=index, marks=label_boxes, final=final)


def evaluate_records(records, flight=SYNTHETIC_FLIGHT) -> OnlineEvaluator:
    evaluator = OnlineEvaluator(flight)
    for record in records:
        evaluator.add_record(record)
    return evaluator


def compute_final_summary(records, flight=SYNTHETIC_FLIGHT):
    return evaluate_records(records, flight).end_flight("landed").summary


def compute_exact_counts(scenes, flight, thresholds):
    """Return each class's counts, computed directly by the matcher."""
    totals = [MatchCounts()] * len(flight.classes)
    for frame_candidates, label_boxes in scenes:
        alerts, truth = (
            Detections.from_candidates(frame_candidates).filter_by_threshold(thresholds),
            GroundTruth.from_label_boxes(label_boxes, flight.classes),
        )
        matches = match_detections(alerts, truth, flight.matching)
        totals = [total + count_matches(alerts, truth, matches, k) for k, total in enumerate(totals)]
    return totals


def assert_exact(metrics, counts):
    assert (metrics.tp, metrics.fp, metrics.fn) == (counts.tp, counts.fp, counts.fn)
    for name in ("precision", "recall", "f1", "mean_iou"):
        estimate = getattr(metrics, name)
        assert estimate.low == estimate.value == estimate.high == pytest.approx(getattr(counts, name))


boxes = st.builds(
    lambda x, w: (10.0 * x, 0.0, 10.0 * x + w, 40.0), st.integers(0, 6), st.sampled_from([18, 20, 60])
)
candidates = st.builds(lambda k, s, box: (k, s / 10, *box), st.integers(0, 1), st.integers(1, 10), boxes)
label_boxes = st.builds(
    LabelBox, boxes, st.sampled_from(["person", "car", "dog"]), st.sampled_from([False] * 5 + [True])
)
sorted_candidates = st.lists(candidates, max_size=5).map(
    lambda frame_candidates: sorted(frame_candidates, key=lambda c: -c[1])
)
flights = st.lists(st.tuples(sorted_candidates, st.lists(label_boxes, max_size=4)), min_size=1, max_size=12)


@given(flights, st.booleans())
def test_metrics_are_exact_with_every_frame_labelled(scenes, final):
    summary = compute_final_summary(generate_records(scenes, final=final), TWO_CLASSES)
    person, car = compute_exact_counts(scenes, TWO_CLASSES, TWO_CLASSES.thresholds)
    assert_exact(summary.classes["person"], person)
    assert_exact(summary.classes["car"], car)
    assert_exact(summary.overall, person + car)
    for alternative in summary.alternatives["person"]:
        counts, _ = compute_exact_counts(scenes, TWO_CLASSES, [alternative.threshold, 1.0])
        assert (alternative.precision, alternative.recall) == pytest.approx(
            (counts.precision, counts.recall), abs=1e-4
        )
        assert alternative.detections == sum(
            c[0] == 0 and c[1] >= alternative.threshold
            for frame_candidates, _ in scenes
            for c in frame_candidates
        )


@given(flights, st.integers(2, 4))
def test_estimates_lie_within_ordered_bounds(scenes, stride):
    summary = compute_final_summary(generate_records(scenes, stride), replace(TWO_CLASSES, window_s=6))
    for scores in (summary, summary.recent):
        for metrics in (scores.overall, *scores.classes.values()):
            for estimate in (metrics.precision, metrics.recall, metrics.f1, metrics.mean_iou):
                assert estimate == Estimate() or 0 <= estimate.low <= estimate.value <= estimate.high <= 1
    for alternatives in summary.alternatives.values():
        recalls = [alternative.recall or 0 for alternative in alternatives]
        assert recalls == sorted(recalls, reverse=True)


def test_labelled_empty_frame_differs_from_unlabelled_frame():
    scenes = [([CANDIDATE], [PERSON]), ([CANDIDATE], [])]
    assert compute_final_summary(generate_records(scenes)).overall.precision == Estimate(0.5, 0.5, 0.5)
    unlabelled = compute_final_summary(list(generate_records(scenes))[:-1]).overall.precision
    assert (unlabelled.low, unlabelled.high) == (0.5, 1)


def test_with_no_detections_recall_is_zero_and_precision_is_undefined():
    overall = compute_final_summary(generate_records([([], [])] * 396 + [([], [PERSON])] * 4)).overall
    assert (overall.recall, overall.precision) == (Estimate(0, 0, 0), Estimate())


def test_precision_and_f1_are_zero_without_a_labelled_true_positive():
    summary = compute_final_summary(generate_records([([CANDIDATE], [])] * 300, stride=10))
    assert summary.overall.precision.value == summary.overall.f1.value == 0
    assert summary.overall.precision.high > 0
    assert (
        summary.overall.false_positives_per_frame.value == summary.overall.false_positives_per_frame.high == 1
    )


def test_false_positive_rate_is_exact_with_every_frame_labelled():
    summary = compute_final_summary(
        generate_records([([CANDIDATE], [])] + [([], [])] * 1998 + [([CANDIDATE], [PERSON])])
    )
    assert summary.overall.false_positives_per_frame == Estimate(0.0005, 0.0005, 0.0005)


@pytest.mark.parametrize(("true_positives", "verdict"), [(100, "ok"), (68, "unknown"), (67, "degraded")])
def test_fully_labelled_flight_is_judged_on_its_counts(true_positives, verdict):
    scenes = [([CANDIDATE] if index < true_positives else [], [PERSON]) for index in range(100)]
    class_calibration = replace(SYNTHETIC_FLIGHT.calibration.classes["person"], required_recall=0.68)
    flight = replace(
        SYNTHETIC_FLIGHT,
        calibration=replace(SYNTHETIC_FLIGHT.calibration, classes={"person": class_calibration}),
    )
    assert compute_final_summary(generate_records(scenes), flight).verdict == verdict


def test_both_failures_are_named():
    summary = compute_final_summary(
        generate_records([([(0, 0.9, *DISJOINT_BOX)], [PERSON])] * 200, stride=10)
    )
    assert summary.failures == ["missed_objects", "false_alerts"]
    assert summary.reason.startswith("Recall for person") and "false-positive rate" in summary.reason


def test_labels_that_omit_empty_frames_give_recall_only():
    log_records = generate_records([([CANDIDATE], [PERSON]), ([CANDIDATE], [])] * 50)
    omitting = [record for record in log_records if not (isinstance(record, Label) and not record.marks)]
    summary = compute_final_summary(omitting, replace(SYNTHETIC_FLIGHT, marks_none_empty=True))
    for metrics in (summary.overall, summary.classes["person"], summary.recent.overall):
        assert metrics.precision == metrics.f1 == metrics.false_positives_per_frame == Estimate()
        assert metrics.recall.value > 0.9
    assert {(row.precision, row.false_positives_per_frame) for row in summary.alternatives["person"]} == {
        (None, None)
    }
    assert summary.verdict == "unknown" and "--unlisted-images empty" in summary.reason


def test_recall_upper_bound_is_one_without_labelled_false_negative():
    below_threshold = (0, 0.4, *DISJOINT_BOX)
    scenes = ([([CANDIDATE, below_threshold], [PERSON])] * 29 + [([CANDIDATE], [PERSON])]) * 20
    assert compute_final_summary(generate_records(scenes, stride=30)).overall.recall.high == 1


def test_metrics_are_undefined_without_labels():
    summary = compute_final_summary(
        record
        for record in generate_records(generate_scenes(0, 50, lambda _: 0.8))
        if isinstance(record, Frame)
    )
    assert summary.overall.detections > 0
    assert summary.overall.precision == summary.overall.recall == Estimate()
    assert (summary.verdict, summary.alternatives) == ("unknown", {})


def test_unscored_class_has_no_ratios():
    flight = replace(TWO_CLASSES, unscored=["car"])
    summary = compute_final_summary(
        generate_records([([CANDIDATE, (1, 0.9, *DISJOINT_BOX)], [PERSON])]), flight
    )
    assert (summary.classes["car"].detections, summary.classes["car"].precision) == (1, Estimate())
    assert summary.overall.precision.value == 1


def test_verdict_is_unknown_with_one_calibrated_class_unscored():
    class_calibration = SYNTHETIC_FLIGHT.calibration.classes["person"]
    calibration = replace(
        SYNTHETIC_FLIGHT.calibration, classes={"person": class_calibration, "car": class_calibration}
    )
    flight = replace(TWO_CLASSES, calibration=calibration, unscored=["car"])
    summary = compute_final_summary(generate_records([([CANDIDATE], [PERSON])] * 20), flight)
    assert summary.verdict == "unknown" and summary.reason.endswith("; nothing is known of car.")


def test_verdict_is_unknown_with_every_class_unscored():
    summary = compute_final_summary(
        generate_records([([CANDIDATE], [PERSON])]), replace(SYNTHETIC_FLIGHT, unscored=["person"])
    )
    assert (summary.overall.detections, summary.overall.recall) == (1, Estimate())
    assert (summary.verdict, summary.reason) == ("unknown", "The labels say nothing of person.")


def test_predicted_alerts_in_ignored_regions_are_not_false_positives():
    scene = [CANDIDATE, (0, 0.9, *DISJOINT_BOX)], [PERSON, LabelBox(DISJOINT_BOX, ignore=True)]
    assert compute_final_summary(generate_records([scene] * 300, stride=10)).overall.precision.value > 0.95


@settings(max_examples=12)
@given(st.randoms(use_true_random=False, note_method_calls=False), st.sampled_from([2, 5]))
def test_late_duplicate_and_corrected_labels_give_same_summary(generator, stride):
    flight = replace(SYNTHETIC_FLIGHT, window_s=200)
    timely = list(generate_records(generate_scenes(1, 300, lambda _: 0.7), stride))
    correct = [replace(record, revision=2) for record in timely if isinstance(record, Label)]
    superseded = [
        replace(label, revision=1, marks=label_boxes)
        for label, label_boxes in zip(correct, [[], None] * 20, strict=False)
    ]
    annotations = [*correct, *correct[::3], *superseded]
    random.Random(generator.random()).shuffle(annotations)

    evaluator = evaluate_records((record for record in timely if not isinstance(record, Label)), flight)
    for index, annotation in enumerate(annotations):
        evaluator.add_record(annotation)
        if index % 40 == 0:
            evaluator.compute_summary()
    assert evaluator.end_flight("landed").summary == compute_final_summary(timely, flight)


def test_label_can_be_withdrawn():
    log_records = list(generate_records([([CANDIDATE], [PERSON])] * 2))
    summary = compute_final_summary([*log_records, Label(frame=2, marks=None, revision=1)])
    assert summary == compute_final_summary(log_records[:-1])
    assert (summary.picked_frames, summary.labelled_frames) == (2, 1)


def test_computing_summary_does_not_affect_later_summaries(monkeypatch):
    monkeypatch.setattr(accumulator, "BLOCK_SIZE", 4)
    flight, log_records = (
        replace(SYNTHETIC_FLIGHT, window_s=40),
        list(generate_records(generate_scenes(2, 150, lambda _: 0.7), 3, final=True)),
    )
    evaluator = OnlineEvaluator(flight)
    for index, record in enumerate(log_records, start=1):
        evaluator.add_record(record)
        summary = evaluator.compute_summary()
        if index % 41 == 0:
            assert summary == evaluate_records(log_records[:index], flight).compute_summary()


@pytest.mark.parametrize("final", [False, True])
def test_recent_window_spans_latest_frames_across_blocks(monkeypatch, final):
    monkeypatch.setattr(accumulator, "BLOCK_SIZE", 8)
    scenes = generate_scenes(3, 250, lambda progress: 1 - progress)
    summary = compute_final_summary(
        generate_records(scenes, final=final), replace(SYNTHETIC_FLIGHT, window_s=60)
    )
    assert 57 <= summary.recent.frames == summary.recent.labelled_frames <= 60
    assert_exact(
        summary.recent.overall,
        *compute_exact_counts(scenes[-summary.recent.frames :], SYNTHETIC_FLIGHT, [0.5]),
    )
    assert_exact(summary.overall, *compute_exact_counts(scenes, SYNTHETIC_FLIGHT, [0.5]))


@pytest.mark.parametrize("interruption", ["no signal", "restarted"])
def test_recent_window_empties_without_frames(interruption):
    evaluator = evaluate_records(generate_records([([CANDIDATE], [PERSON])] * 100, stride=2))
    assert evaluator.compute_summary().verdict == "ok"
    summary_record = SummaryRecord(t_s=401, summary=evaluator.compute_summary(), health=Health())
    evaluator.add_record(summary_record if interruption == "no signal" else ResumeRecord(leg=1, gap_s=None))
    summary = evaluator.compute_summary()
    assert (summary.verdict, summary.recent.frames, summary.labelled_frames) == ("unknown", 0, 50)


@pytest.mark.parametrize(("gap_s", "expected_frames"), [(5, 100), (260, 26), (500, 0)])
def test_recent_window_spans_a_restart_of_known_duration(gap_s, expected_frames):
    flight = replace(SYNTHETIC_FLIGHT, window_s=300)
    evaluator = evaluate_records(generate_records([([CANDIDATE], [PERSON])] * 100, stride=2), flight)
    evaluator.add_record(ResumeRecord(t_s=100 + gap_s, leg=1, gap_s=gap_s))
    assert evaluator.compute_summary().recent.frames == expected_frames


def test_crew_selected_frames_are_counted_separately():
    log_records = list(generate_records(generate_scenes(4, 60, lambda _: 0.8), stride=5))
    crew_records = [
        Label(frame=1, marks=[PERSON, LabelBox(DISJOINT_BOX, "person")], candidates=[CANDIDATE], revision=1),
        Label(frame=1, marks=[], candidates=[CANDIDATE]),
        Label(frame=2, marks=[], candidates=[CANDIDATE]),
        Label(frame=2, marks=None),
        Label(frame=999, marks=[PERSON]),
        Review(find=1, answer="confirmed"),
        Review(find=1, answer="rejected", revision=1),
        Review(find=2, answer="unsure"),
        Review(find=2, answer="unsure"),
    ]
    expected = CrewCounts(frames=1, tp=1, fn=1, rejected=1, unsure=1)
    assert compute_final_summary([*log_records, *crew_records]) == replace(
        compute_final_summary(log_records), crew_chosen=expected
    )


def test_summary_after_landing_equals_summary_of_full_log():
    flight = replace(SYNTHETIC_FLIGHT, window_s=100)
    log_records = [
        *generate_records(generate_scenes(5, 400, lambda _: 0.6), stride=9),
        Event(kind="corrupt_frame"),
    ]
    picks, labels = (
        [record for record in log_records if isinstance(record, kind)] for kind in (SpotCheckRequest, Label)
    )
    review = Review(find=1, answer="confirmed")
    evaluator = evaluate_records((record for record in log_records if record not in labels[20:]), flight)
    end = msgspec.json.decode(msgspec.json.encode(evaluator.end_flight("landed")), type=EndRecord)
    assert compute_summary_after_landing(flight, end, picks, labels[:20], [], []) == end.summary

    for annotation in (*labels[20:], review):
        evaluator.add_record(annotation)
    assert (
        compute_summary_after_landing(flight, end, picks, labels, [review], []) == evaluator.compute_summary()
    )
    assert evaluator.compute_summary().labelled_frames == len(labels)


@pytest.mark.parametrize(("row", "column"), [(1, -2), (2, 4), (5, 4), (5, -2), (-1, 4)])
def test_decreasing_cumulative_counts_are_rejected(row, column):
    log_records = list(generate_records(generate_scenes(5, 100, lambda _: 0.6), stride=9))
    picks, labels = (
        [record for record in log_records if isinstance(record, kind)] for kind in (SpotCheckRequest, Label)
    )
    end = evaluate_records(log_records).end_flight("landed")
    end.ledger[row][column] += 1000
    with pytest.raises(ValueError, match="cumulative counts must not decrease"):
        compute_summary_after_landing(SYNTHETIC_FLIGHT, end, picks, labels, [], [])


def test_labels_from_file_are_final_after_landing():
    end = evaluate_records(generate_records([([CANDIDATE], [PERSON])] * 9, final=True)).end_flight("landed")
    assert (
        compute_summary_after_landing(SYNTHETIC_FLIGHT, end, [], [Label(frame=1, marks=[])], [], [])
        == end.summary
    )


def test_pick_is_pending_until_final_label():
    frame, pick, label = generate_records([([CANDIDATE], [PERSON])])
    evaluator = evaluate_records([frame, pick, label])
    assert evaluator.has_pending_pick(1) and evaluator.get_pending_pick(1) == pick
    evaluator.add_record(replace(label, final=True))
    assert not evaluator.has_pending_pick(1) and evaluator.get_pending_pick(1) is None


@pytest.mark.parametrize("final", [False, True])
def test_memory_is_bounded(monkeypatch, final):
    monkeypatch.setattr(online_evaluator, "MAX_PENDING_PICKS", 20)
    monkeypatch.setattr(accumulator, "BLOCK_SIZE", 8)
    evaluator, sizes = OnlineEvaluator(replace(SYNTHETIC_FLIGHT, window_s=50)), {}
    tracemalloc.start()
    for record in generate_records([([CANDIDATE], [PERSON])] * 4000, stride=5, final=final):
        evaluator.add_record(record)
        if record.frame in (1000, 4000):
            gc.collect()
            sizes[record.frame] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert sizes[4000] - sizes[1000] < 30_000
    assert evaluator.compute_summary().overall.tp == 800


def test_class_mismatch_is_reported_only_for_overlapping_boxes():
    shifted = evaluate_records(generate_records([([(1, 0.9, *BOX)], [PERSON])] * 6), TWO_CLASSES)
    assert "'person' is detected as 'car'" in shifted.describe_class_mismatch()
    assert (
        evaluate_records(
            generate_records([([(1, 0.9, *DISJOINT_BOX)], [PERSON])] * 6), TWO_CLASSES
        ).describe_class_mismatch()
        is None
    )


def test_false_positives_on_a_few_objects_of_another_class_are_no_class_mismatch():
    cars = [LabelBox((100.0 * index, 0.0, 100.0 * index + 20, 40.0), "car") for index in range(4)]
    assert evaluate_records(generate_records([([CANDIDATE], cars)] * 20)).describe_class_mismatch() is None
