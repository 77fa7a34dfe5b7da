"""Results files that number images by file stem, or classes from another id than the labels."""

import json

import cv2
import numpy as np
import pytest

from skytally import api
from skytally.common.errors import InputError
from support.datasets import make_result, make_square, write_coco_labels, write_json
from support.external_services import run_skytally

BOXES = [make_square(20 * index) for index in range(5)]
BOX = BOXES[0]


def get_counts(metrics):
    return metrics.tp, metrics.fp, metrics.fn


@pytest.fixture
def evaluate_stems(tmp_path):
    """Score results against images with ids from 1, the given file stems, and `boxes` (default: one each)."""

    def run(stems, results, boxes=None, **options):
        images = [
            {"file_name": f"{stem}.jpg", "boxes": boxes[index] if boxes else [BOXES[index]]}
            for index, stem in enumerate(stems)
        ]
        labels = write_coco_labels(tmp_path / "labels.json", images)
        return get_counts(api.evaluate(labels, write_json(tmp_path / "r.json", results), **options).overall)

    return run


@pytest.fixture
def evaluate_yolo(tmp_path):
    """Score results against one YOLO image, a.png, whose only label is a person at BOX."""

    def run(classes, results, **options):
        cv2.imwrite(str(tmp_path / "a.png"), np.zeros((100, 100), np.uint8))
        (tmp_path / "a.txt").write_text(f"{classes.index('person')} 0.05 0.05 0.1 0.1\n")
        (tmp_path / "classes.txt").write_text("\n".join(classes))
        results_path = write_json(tmp_path / "r.json", results)
        return get_counts(api.evaluate(tmp_path / "classes.txt", results_path, **options).classes["person"])

    return run


@pytest.mark.parametrize(
    "stems", [("0", "1", "2", "3"), ("0003", "0001", "0004", "0002"), ("a/7", "b/c/8", "9", "10")]
)
def test_numbering_by_stem_and_by_id_give_same_counts(evaluate_stems, stems):
    by_stem = [
        make_result(int(stem.rpartition("/")[2]), box) for stem, box in zip(stems, BOXES, strict=False)
    ]
    by_id = [make_result(image_id, box) for image_id, box in enumerate(BOXES[:4], 1)]
    assert evaluate_stems(stems, by_stem) == evaluate_stems(stems, by_id) == (4, 0, 0)


def test_single_object_under_ambiguous_ids_needs_option(evaluate_stems):
    arguments = ("2", "1"), [make_result(2, BOX)], [[BOX], []]
    with pytest.raises(InputError, match=r"0 by id, 1 by file name.*--image-ids stems"):
        evaluate_stems(*arguments)
    assert evaluate_stems(*arguments, image_ids="stems") == (1, 0, 0)
    assert evaluate_stems(*arguments, image_ids="labels") == (0, 1, 1)


def test_false_positives_of_empty_search_are_all_counted_under_stem_ids(evaluate_stems):
    results = [make_result(stem, BOX) for stem in (0, 1, 2)]
    assert evaluate_stems("012", results, [[], [], []]) == (0, 3, 0)


def test_stem_of_two_images_is_rejected(evaluate_stems):
    with pytest.raises(InputError, match=r"image_id 7 is the file stem of both a/7\.jpg and b/7\.jpg"):
        evaluate_stems(("a/7", "b/7"), [make_result(7, BOX)])


def test_bare_file_names_match_images_at_any_depth(evaluate_stems):
    results = [make_result(name, BOXES[index], file_name=f"{name}.jpg") for index, name in enumerate("xyz")]
    assert evaluate_stems(("a/x", "a/b/y", "z"), results) == (3, 0, 0)


@pytest.mark.parametrize("classes", [["person"], ["car", "person"], ["person", "car"]])
@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("has_names", [False, True])
def test_class_ids_may_count_from_0_or_1_with_yolo_labels(evaluate_yolo, classes, first_id, has_names):
    results = [make_result("a", BOX, category_id=first_id + classes.index("person"), file_name="a.png")]
    model = api.DetectorSettings(model="", names=tuple(classes) if has_names else ())
    assert evaluate_yolo(classes, results, model=model) == (1, 0, 0)


def test_false_positive_of_ambiguous_class_needs_option(evaluate_yolo):
    arguments = ["person", "car"], [make_result("a", BOXES[3], category_id=1)]
    with pytest.raises(InputError, match="shifted by one against 0 = person, 1 = car; give --first-class-id"):
        evaluate_yolo(*arguments)
    assert evaluate_yolo(*arguments, first_class_id=1) == (0, 1, 1)
    assert evaluate_yolo(*arguments, first_class_id=0) == (0, 0, 1)


def test_misclassified_object_does_not_shift_ids_that_include_0(evaluate_yolo):
    results = [make_result("a", BOX, category_id=1), make_result("a", BOXES[3], category_id=0)]
    assert evaluate_yolo(["person", "car"], results) == (0, 1, 1)


def test_command_accepts_numbering_and_label_format(tmp_path):
    images = [{"file_name": "2.jpg", "boxes": [BOX]}, {"file_name": "1.jpg"}]
    process = run_skytally(
        *("evaluate", "--labels", write_coco_labels(tmp_path / "labels.txt", images), "--label-format=coco"),
        *("--detections", write_json(tmp_path / "r.json", [make_result(2, BOX, category_id=0)])),
        *("--image-ids=stems", "--first-class-id=0", "--json"),
    )
    assert json.loads(process.stdout)["classes"]["person"]["tp"] == 1
