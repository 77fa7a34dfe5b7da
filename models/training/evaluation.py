"""Run the network on full frames, to mine hard negatives and to compute the validation AP50."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import torch
from dataset import IGNORED, PERSON, VEHICLE, TrainingFrame
from mosaic import FramePoint
from network import InferenceModel
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

EXPORTED_CLASS_IDS = {"person": PERSON, "vehicle": VEHICLE}


@torch.inference_mode()
def _detect_objects(
    model: InferenceModel, frame: TrainingFrame, min_score: float
) -> Iterator[tuple[int, list[float]]]:
    """Yield each detection's class ID and its [centre x, centre y, width, height, score]."""
    rows = model(torch.from_numpy(frame.image)[None, None] / 255)[0].T.numpy()
    for class_id in EXPORTED_CLASS_IDS.values():
        for row in rows[rows[:, 4 + class_id] >= min_score][:, [0, 1, 2, 3, 4 + class_id]].tolist():
            yield class_id, row


def find_false_positives(model: InferenceModel, frames: list[TrainingFrame]) -> Iterator[FramePoint]:
    """Yield the centre of each detection that is outside every box of its class and every IGNORED box."""
    for frame in frames:
        for class_id, (x, y, *_) in _detect_objects(model, frame, min_score=0.15):
            boxes = frame.xyxy[np.isin(frame.class_ids, (class_id, IGNORED))]
            if not ((boxes[:, :2] <= (x, y)) & (boxes[:, 2:] >= (x, y))).all(axis=1).any():
                yield frame, (x, y)


def compute_ap50(model: InferenceModel, frames: list[TrainingFrame]) -> dict[str, float]:
    """Return the AP50 of each class, for monitoring. Published metrics come from `skytally evaluate`."""
    detections = [
        (image_id, x - width / 2, y - height / 2, width, height, score, class_id)
        for image_id, frame in enumerate(frames)
        for class_id, (x, y, width, height, score) in _detect_objects(model, frame, min_score=0.02)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        labels = _build_coco_labels(frames)
        evaluator = COCOeval(labels, labels.loadRes(np.array(detections)), "bbox")
        evaluator.params.iouThrs, evaluator.params.areaRng = np.array([0.5]), [[0, 1e10]]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"][0, :, :, 0, -1].mean(axis=0)
    return {name: round(float(precision[class_id]), 3) for name, class_id in EXPORTED_CLASS_IDS.items()}


def _build_coco_labels(frames: list[TrainingFrame]) -> COCO:
    """Convert the boxes of `frames` to COCO. An IGNORED box becomes a crowd region of every class."""
    annotations = [
        {
            "image_id": image_id,
            "category_id": class_id,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "iscrowd": box_class_id == IGNORED,
        }
        for image_id, frame in enumerate(frames)
        for (x1, y1, x2, y2), box_class_id in zip(frame.xyxy.tolist(), frame.class_ids.tolist(), strict=True)
        for class_id in EXPORTED_CLASS_IDS.values()
        if box_class_id in (class_id, IGNORED)
    ]
    labels = COCO()
    labels.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(frames))],
        "categories": [{"id": class_id} for class_id in EXPORTED_CLASS_IDS.values()],
        "annotations": [{"id": index, "area": 1, **fields} for index, fields in enumerate(annotations, 1)],
    }
    labels.createIndex()
    return labels
