"""Builders of small label sets, results files and labelled flights, for offline evaluation tests."""

import json

import cv2
import numpy as np

from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.frame_batch import FrameBatch
from skytally.schema.records import LabelBox
from support import graphs

CLASSES = ("person", "boat")


def make_square(left, top=0, side=10):
    return (left, top, left + side, top + side)


def make_frame(detections=(), labels=()):
    """Build one frame's detections and ground truth.

    `detections` contains (box, score) or (box, score, class index); `labels` contains boxes or label records.
    """
    candidates = [
        (class_index[0] if class_index else 0, score, *box) for box, score, *class_index in detections
    ]
    label_boxes = [label if isinstance(label, LabelBox) else LabelBox(label, "person") for label in labels]
    return Detections.from_candidates(candidates), GroundTruth.from_label_boxes(label_boxes, CLASSES)


def make_frame_batch(*frames):
    return FrameBatch.from_frames(CLASSES, frames)


def to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_coco_labels(path, image_specs, classes=CLASSES, first_id=1):
    """Write COCO labels. Each of `image_specs` has fields and `boxes`: corners, or (corners, extra keys)."""
    images, annotations = [], []
    for identifier, image_spec in enumerate(image_specs, 1):
        fields = {key: value for key, value in image_spec.items() if key != "boxes"}
        images.append(
            {"id": identifier, "file_name": f"{identifier}.png", "width": 128, "height": 128} | fields
        )
        for entry in image_spec.get("boxes", ()):
            box, extra_fields = entry if len(entry) == 2 else (entry, {})
            annotation = {"id": len(annotations) + first_id, "image_id": identifier, "category_id": 1}
            annotations.append(annotation | {"bbox": to_xywh(box)} | extra_fields)
    categories = [{"id": identifier, "name": name} for identifier, name in enumerate(classes, 1)]
    return write_json(path, {"images": images, "annotations": annotations, "categories": categories})


def make_result(image_id, box, score=0.9, category_id=1, **extra_fields):
    return {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": to_xywh(box),
        "score": score,
        **extra_fields,
    }


def write_labelled_flights(directory, flights, classes=CLASSES, name="labels.json"):
    """Write images for the blob test model, and their labels. Each flight is a list of (score, is_labelled).

    Each entry gets one image. A score of 0 is an object that the model cannot detect.
    """
    image_specs = []
    for flight, blobs in flights.items():
        (directory / "images" / flight).mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(list(flight.encode()))
        for index, (score, is_labelled) in enumerate(blobs):
            left, top = rng.integers(0, 110, 2).tolist()
            background = rng.integers(0, 30, (128, 128, 1), np.uint8).repeat(3, axis=2)
            blob = graphs.draw_blobs([(left, top, score)])
            image = np.where(blob > graphs.BACKGROUND_INTENSITY, blob, background)
            cv2.imencode(".png", image)[1].tofile(directory / "images" / flight / f"{index}.png")
            boxes = [graphs.get_blob_box(left, top)] if is_labelled else []
            fields = {"file_name": f"{flight}/{index}.png", "flight": flight, "altitude_m": 40 + index}
            image_specs.append(fields | {"boxes": boxes})
    return write_coco_labels(directory / name, image_specs, classes)
