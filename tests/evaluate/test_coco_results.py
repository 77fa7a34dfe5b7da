"""COCO results files against labels: counts, notes and rejected input."""

import cv2
import numpy as np
import pytest

from skytally import api
from skytally.common.errors import InputError
from support.datasets import make_result, make_square, write_coco_labels, write_json

BOX, DISTANT_BOX = make_square(0), make_square(50)


@pytest.fixture
def evaluate(tmp_path):
    def run(images, results, first_id=1, **options):
        labels = write_coco_labels(tmp_path / "labels.json", images, first_id=first_id)
        return api.evaluate(labels, write_json(tmp_path / "results.json", results), **options)

    return run


def get_counts(metrics):
    return metrics.tp, metrics.fp, metrics.fn


def test_detection_in_labelled_empty_frame_is_false_positive(evaluate):
    assert (
        evaluate([{"boxes": [BOX]}, {}], [make_result(1, BOX), make_result(2, BOX)]).overall.precision.value
        == 0.5
    )


def test_annotation_ids_may_start_at_0(evaluate):
    from_0, from_1 = (evaluate([{"boxes": [BOX]}], [make_result(1, BOX)], first_id=first) for first in (0, 1))
    assert from_0 == from_1 and from_0.ap50 == 1


def test_no_detections_give_zero_recall_and_undefined_precision(evaluate):
    overall = evaluate([{"boxes": [BOX]}], [], protocols=["area", "tiou"], slice_by=["pattern:.+"]).overall
    assert (overall.recall.value, overall.precision.value, overall.ap50) == (0, None, 0)


def test_no_labels_give_undefined_recall_and_zero_precision(evaluate):
    overall = evaluate([{}], [make_result(1, BOX)]).overall
    assert (overall.recall.value, overall.precision.value, overall.ap50) == (None, 0, None)


def test_class_without_objects_has_false_positives(evaluate):
    evaluation = evaluate(
        [{"boxes": [BOX]}], [make_result(1, BOX), make_result(1, DISTANT_BOX, category_id=2)]
    )
    assert get_counts(evaluation.classes["boat"]) == (0, 1, 0) and evaluation.overall.precision.value == 0.5


def test_class_without_results_has_false_negatives(evaluate):
    evaluation = evaluate([{"boxes": [BOX, (DISTANT_BOX, {"category_id": 2})]}], [make_result(1, BOX)])
    assert evaluation.overall.recall.value == 0.5


def test_threshold_affects_counts_but_not_ap(evaluate):
    at_score, above_score = (
        evaluate([{"boxes": [BOX]}], [make_result(1, BOX, 0.2)], threshold=t) for t in (0.2, 0.21)
    )
    assert (get_counts(at_score.overall), get_counts(above_score.overall), above_score.ap50) == (
        (1, 0, 0),
        (0, 0, 1),
        1,
    )
    assert at_score.notes == []


def test_default_threshold_excludes_low_score_detection(evaluate):
    evaluation = evaluate(
        [{"boxes": [BOX, DISTANT_BOX]}], [make_result(1, BOX, 0.25), make_result(1, DISTANT_BOX, 0.01)]
    )
    assert (get_counts(evaluation.overall), evaluation.overall.threshold, evaluation.ap50) == (
        (1, 0, 1),
        0.25,
        1,
    )
    assert "counts are at 0.25" in evaluation.notes[0]


def test_results_are_scored_on_referenced_partitions(evaluate):
    images = [{"boxes": [BOX], "split": part} for part in ("train", "val", "val", "test")]
    evaluation = evaluate(images, [make_result(2, BOX)])
    assert get_counts(evaluation.overall) == (1, 0, 1) and "left out train and test" in evaluation.notes[0]
    assert get_counts(evaluate(images, [make_result(2, BOX)], part="all").overall) == (1, 0, 3)


def test_error_in_later_batch_reports_result_index(evaluate):
    with pytest.raises(InputError, match=r"result \[10002\]\.score"):
        evaluate([{}], [make_result(1, BOX)] * 10_002 + [make_result(1, BOX, "high")])


def test_zero_based_frame_numbers_are_rejected(tmp_path):
    (tmp_path / "gt.txt").write_text("1,1,1,1,10,10,1,-1,-1,-1\n")
    with pytest.raises(InputError, match="count from 0"):
        api.evaluate(
            tmp_path / "gt.txt", write_json(tmp_path / "r.json", [make_result(0, BOX), make_result(1, BOX)])
        )


def test_single_name_is_accepted_for_sequence(evaluate):
    evaluation = evaluate([{"night": True}], [], classes="Person", slice_by="night", protocols="area")
    assert [*evaluation.classes, *evaluation.slices, *evaluation.protocols] == ["person", "night", "area"]


def test_detections_on_crowd_and_dont_care_boxes_are_ignored(tmp_path):
    boxes = [(make_square(0, 0, 40), {"iscrowd": 1}), (make_square(45, 0, 40), {"category_id": 2})]
    labels = write_coco_labels(tmp_path / "labels.json", [{"boxes": boxes}], classes=("Person", "DontCare"))
    results = write_json(tmp_path / "results.json", [make_result(1, BOX), make_result(1, DISTANT_BOX)])
    assert get_counts(api.evaluate(labels, results).overall) == (0, 0, 0)


def test_excluded_results_are_counted_in_notes(evaluate):
    evaluation = evaluate(
        [{"boxes": [BOX]}], [make_result(1, BOX), make_result(9, BOX), make_result(1, BOX, category_id=7)]
    )
    assert get_counts(evaluation.overall) == (1, 0, 0)
    assert "1 of its images are not labelled" in evaluation.notes[0] and "category 7" in evaluation.notes[1]


def test_names_take_precedence_over_ids(evaluate):
    full_coco_file = {
        "images": [{"id": 1, "file_name": "D:\\flight\\2.PNG"}],
        "categories": [{"id": 2, "name": "Swimmer"}],
        "annotations": [make_result(1, BOX, category_id=2)],
    }
    evaluation = evaluate([{}, {"boxes": [BOX]}], full_coco_file, class_map={"swimmer": "person"})
    assert get_counts(evaluation.classes["person"]) == (1, 0, 0)


def test_image_id_may_be_file_name(evaluate):
    images = [{"file_name": "day/first.png"}, {"file_name": "day/second.png", "boxes": [BOX]}]
    assert get_counts(evaluate(images, [make_result("second", BOX)]).overall) == (1, 0, 0)


def test_shifted_class_ids_are_rejected_unless_names_are_set(evaluate):
    images = [{"boxes": [BOX, (DISTANT_BOX, {"category_id": 2})]}] * 6
    results = [
        make_result(n, box, category_id=k) for n in range(1, 7) for k, box in enumerate((BOX, DISTANT_BOX))
    ]
    with pytest.raises(InputError, match="shifted"):
        evaluate(images, results)
    assert evaluate(images, results, model=api.DetectorSettings(model="", names=("person", "boat"))).ap50 == 1


def test_detection_after_last_sequence_object_is_false_positive(tmp_path):
    (tmp_path / "gt.txt").write_text("1,1,1,1,10,10,1,-1,-1,-1\n")
    results = write_json(tmp_path / "results.json", [make_result(1, BOX), make_result(4, BOX)])
    evaluation = api.evaluate(tmp_path / "gt.txt", results)
    assert (evaluation.frames, get_counts(evaluation.overall)) == (4, (1, 1, 0))


def test_yolo_labels_use_image_sizes(tmp_path):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    cv2.imwrite(str(tmp_path / "images" / "a.png"), np.zeros((50, 100), np.uint8))
    (tmp_path / "labels" / "a.txt").write_text("0 0.05 0.1 0.1 0.2\n")
    (tmp_path / "classes.txt").write_text("person\n")
    results = write_json(tmp_path / "results.json", [make_result("a", BOX, category_id=0)])
    assert api.evaluate(tmp_path / "classes.txt", results).overall.mean_iou.value == pytest.approx(1)


@pytest.mark.parametrize(
    ("results", "expected_message"),
    [
        ([make_result(1, BOX), make_result(1, BOX, 87)], r"result \[1\]: its score is not between 0 and 1"),
        ([make_result(1, (20, 20, 10, 30))], "negative width"),
        ([make_result(1, (0, 0, 1e30, 1))], "limit"),
        ([make_result(1, (0.1, 0.1, 0.3, 0.3))], "in pixels"),
        ([make_result(1, BOX) | {"bbox": [1, 2, 3]}], r"\[0\]\.bbox"),
        ([{"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5]}], "`score`"),
        ([make_result(5, BOX)], "none of its images"),
        ([make_result(1, BOX, category_id=0)], "1 = person, 2 = boat"),
        ({"results": []}, "`annotations`"),
    ],
)
def test_invalid_results_error_names_file_and_cause(evaluate, results, expected_message):
    with pytest.raises(InputError, match=rf"results\.json.*{expected_message}"):
        evaluate([{"boxes": [BOX]}], results)


def test_slices_partition_frames_including_missing_values(evaluate):
    images = [{"night": True, "boxes": [BOX]}, {"night": False, "boxes": [BOX]}, {"boxes": [BOX]}]
    slices = evaluate(images, [make_result(1, BOX)], slice_by=["night"]).slices["night"]
    recalls = {value: metrics.overall.recall.value for value, metrics in slices.items()}
    assert recalls == {"false": 0, "true": 1, "(not given)": 0}


def test_numeric_field_is_sliced_into_ranges(evaluate):
    slices = evaluate([{"altitude_m": 5 * n} for n in range(1, 26)], [], slice_by=["altitude_m"]).slices
    frames = {value: metrics.frames for value, metrics in slices["altitude_m"].items()}
    assert list(frames.items()) == [(f"{low} to {low + 20}", 5) for low in range(5, 125, 25)]


def test_flight_selection_sets_frames_and_resampling_unit(evaluate):
    images = [{"day": day, "boxes": [BOX]} for day in "ABC"]
    assert evaluate(images, [make_result(2, BOX)], group_by="day").overall.resampled_by == "flight"
    single_flight = evaluate(images, [make_result(2, BOX)], group_by="day", flights=["b"]).overall
    assert (get_counts(single_flight), single_flight.resampled_by) == ((1, 0, 0), "stretch")


def test_max_detections_causes_note_and_does_not_affect_counts(evaluate):
    boxes = [make_square(12 * index) for index in range(120)]
    evaluation = evaluate([{"boxes": boxes}], [make_result(1, box) for box in boxes], threshold=0.5)
    assert evaluation.overall.tp == 120 and "exclude 20 detections" in evaluation.notes[0]


def test_cleval_requires_text_labels(evaluate):
    sign = [{"boxes": [((0, 0, 60, 10), {"attributes": {"text": "RESCUE"}})]}]
    score = evaluate(sign, [make_result(1, (0, 0, 30, 10))], protocols=["cleval"]).protocols["cleval"].overall
    assert (score.recall, score.precision) == (0.5, 1)
    with pytest.raises(InputError, match="no label has a `text`"):
        evaluate([{"boxes": [BOX]}], [], protocols=["cleval"])


def test_undetectable_class_has_false_negatives_unless_excluded(evaluate):
    images = [{"boxes": [BOX, (DISTANT_BOX, {"category_id": 2})]}]
    boats = {"annotations": [make_result(1, DISTANT_BOX)], "categories": [{"id": 1, "name": "boat"}]}
    evaluation = evaluate(images, boats)
    assert evaluation.overall.recall.value == 0.5 and "false negatives: person (1)" in evaluation.notes[0]
    assert evaluate(images, boats, classes="boat").overall.recall.value == 1


def test_too_many_overlapping_pairs_are_rejected(evaluate, monkeypatch):
    monkeypatch.setattr("skytally.metrics.matcher.MAX_PAIRS", 99)
    with pytest.raises(InputError, match="limit of 99 pairs"):
        evaluate([{"boxes": [BOX] * 10}], [make_result(1, BOX)] * 10)
