"""The twelve COCO AP and AR metrics, computed from files, equal those of pycocotools within 1e-6."""

import json
import random

import pytest
from msgspec import structs
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from skytally import api
from support.datasets import write_json


def compute_reference_metrics(labels, detections):
    truth = COCO(str(labels))
    results = json.loads(detections.read_text())
    results = results["annotations"] if isinstance(results, dict) else results
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    ap50_95, ap50, ap75, *other_metrics = (
        None if value == -1 else value for value in evaluator.stats.tolist()
    )
    return [ap50, ap75, ap50_95, *other_metrics]


def assert_matches_reference(labels, detections):
    evaluation = api.evaluate(labels, detections)
    assert list(structs.astuple(evaluation.coco.overall)) == pytest.approx(
        compute_reference_metrics(labels, detections), abs=1e-6
    )
    return evaluation


@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [
        ("hit-uav/baseline/labels.json", "hit-uav/baseline/detections.json", (0.188237, 0.445991)),
        (
            "labels/coco/sampled_gts_bbox_area.json",
            "labels/coco/sampled_bbox_results.json",
            (0.503647, 0.696973),
        ),
    ],
)
def test_reference_datasets_match_pycocotools(data, labels, detections, expected):
    evaluation = assert_matches_reference(data / labels, data / detections)
    assert (evaluation.ap50_95, evaluation.ap50) == pytest.approx(expected, abs=1e-6)


def make_random_dataset(rng):
    """Generate score and IoU ties, crowds, empty frames, sizes on range boundaries and unsorted image ids."""
    step = rng.choice([1, 0.1, 0.37])

    def make_box():
        sides = [rng.choice([4, 8, 16, 32, 32, 64, 96, 96, 120]) for _ in "wh"]
        return [round(rng.randrange(40) * step, 2) for _ in "xy"] + sides

    def perturb_box(bbox):
        x, y, width, height = bbox
        shifted_x = round(x + rng.choice([0, 0, 1, 2, 4]) * step, 2)
        return [
            shifted_x,
            y,
            width * rng.choice([1, 1, 0.5, 0.75]),
            round(height * rng.choice([1, 1, 0.6, 0.9]), 2),
        ]

    ids = rng.sample(range(1, 100), 8)
    annotations, results = [], [{"image_id": ids[0], "category_id": 1, "bbox": make_box(), "score": 0.5}]
    for image_id in ids:
        for _ in range(rng.choice([0, 3, 12])):
            bbox, keys = make_box(), {"image_id": image_id, "category_id": rng.randint(1, 3)}
            size = {"area": bbox[2] * bbox[3] * rng.choice([1, 0.6]), "iscrowd": int(rng.random() < 0.15)}
            annotations.append({"id": len(annotations) + 1, "bbox": bbox} | keys | size)
            results += [
                keys | {"bbox": perturb_box(bbox), "score": rng.randint(1, 9) / 10}
                for _ in range(rng.randint(0, 2))
            ]
        for _ in range(rng.choice([0, 0, 4, 4, 4, 130])):
            keys = {"image_id": image_id, "category_id": rng.choice([1] * 9 + [4])}
            results.append(keys | {"bbox": make_box(), "score": rng.randint(1, 9) / 10})
    rng.shuffle(results)
    labels = {
        "info": {},
        "images": [{"id": image_id, "file_name": f"{image_id}.jpg"} for image_id in ids],
        "categories": [{"id": number, "name": f"class {number}"} for number in (3, 1, 2, 4)],
        "annotations": annotations,
    }
    return labels, results


@pytest.mark.parametrize("seed", range(20))
def test_random_datasets_match_pycocotools(tmp_path, seed):
    labels, results = make_random_dataset(random.Random(seed))
    assert_matches_reference(
        write_json(tmp_path / "labels.json", labels), write_json(tmp_path / "results.json", results)
    )
