"""Write unlabelled spot checks for a labelling tool, with the detector's boxes as pre-annotations.

- Frames are ordered by decreasing uncertainty, in the file and by name: the first are the most informative.
- Pre-annotations are tagged as model output, so the label readers reject them until a person submits them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.errors import InputError
from skytally.datasets.builder import DRAFT_TAG
from skytally.datasets.writer import ensure_parent_directory
from skytally.export.result import ExportResult
from skytally.export.training_sets import UNVERIFIED_IMAGE_REASON, build_image_fields
from skytally.metrics.boxes import Detections
from skytally.metrics.platt_scaling import calibrate_scores
from skytally.reports.xml_writer import add_element, write_xml
from skytally.schema.calibration import PlattParameters
from skytally.schema.records import Box, FlightHeader, SpotCheckRequest


@dataclass(frozen=True, slots=True)
class _PreannotatedImage:
    file_name: str
    header: FlightHeader
    spot_check: SpotCheckRequest

    @property
    def boxes(self) -> list[tuple[str, float, Box]]:
        """The class name, score and corners of each detection that meets its threshold."""
        detections = Detections.from_candidates(self.spot_check.candidates).filter_by_threshold(
            self.header.thresholds
        )
        return [(self.header.classes[row[0]], row[1], row[2:]) for row in detections.to_candidates()]


def write_cvat(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> None:
    """Write a CVAT task in `directory`. Raise InputError if there is no unlabelled image."""
    images = _copy_unlabelled_images(flights, directory, result)
    labels = [{"name": name, "type": "rectangle", "attributes": []} for name in _list_classes(images)]
    labels.append({"name": DRAFT_TAG, "type": "tag", "attributes": []})
    root = Element("annotations")
    add_element(root, "version", "1.1")
    labels_element = add_element(add_element(add_element(root, "meta"), "task"), "labels")
    for label in labels:
        label_element = add_element(labels_element, "label")
        add_element(label_element, "name", label["name"])
        add_element(label_element, "type", label["type"])
    for index, image in enumerate(images):
        width, height = image.spot_check.size
        image_element = add_element(root, "image", id=index, name=image.file_name, width=width, height=height)
        add_element(image_element, "tag", label=DRAFT_TAG, source="auto")
        for class_name, _, (x1, y1, x2, y2) in image.boxes:
            corners = {"xtl": x1, "ytl": y1, "xbr": x2, "ybr": y2}
            add_element(
                image_element, "box", label=class_name, source="auto", occluded=0, **corners, z_order=0
            )
    write_xml(root, directory / "annotations.xml")
    (directory / "cvat_labels.json").write_bytes(msgspec.json.encode(labels))


def write_label_studio(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> None:
    """Write Label Studio tasks in `directory`. Raise InputError if there is no unlabelled image."""
    images = _copy_unlabelled_images(flights, directory, result)
    (directory / "tasks.json").write_bytes(msgspec.json.encode(list(map(_build_label_studio_task, images))))
    view = Element("View")
    add_element(view, "Image", name="image", value="$image", zoom="true")
    labels_element = add_element(view, "RectangleLabels", name="label", toName="image")
    for class_name in _list_classes(images):
        add_element(labels_element, "Label", value=class_name)
    write_xml(view, directory / "interface.xml", xml_declaration=False)
    # Label Studio serves a file only from a storage, which must be a subdirectory of the document root.
    document_root = Path(result.out).absolute()
    result.notes.append(
        "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={document_root}. Create a project with interface.xml, add "
        f"{document_root / 'images'} as a Local Files source storage without syncing it, "
        "and import tasks.json."
    )


def _build_label_studio_task(image: _PreannotatedImage) -> dict[str, Any]:
    width, height = image.spot_check.size
    regions = [
        {
            "id": f"draft{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "score": score,
            "value": {
                "x": 100 * x1 / width,
                "y": 100 * y1 / height,
                "width": 100 * (x2 - x1) / width,
                "height": 100 * (y2 - y1) / height,
                "rotation": 0,
                "rectanglelabels": [class_name],
            },
        }
        for index, (class_name, score, (x1, y1, x2, y2)) in enumerate(image.boxes)
    ]
    image_url = f"/data/local-files/?d=images/{quote(image.file_name)}"
    return {
        "data": {"image": image_url, **build_image_fields(image.header, image.spot_check)},
        "predictions": [{"model_version": f"{image.header.model}, model-made", "result": regions}],
    }


def _copy_unlabelled_images(
    flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult
) -> list[_PreannotatedImage]:
    """Copy the unlabelled spot-check images into `directory`, in order of decreasing uncertainty."""
    unlabelled = [
        (flight, spot_check)
        for flight in map(VerifiedFlight.load_records, flights)
        for frame_number, spot_check in flight.spot_checks.items()
        if not flight.is_labelled(frame_number)
    ]
    unlabelled.sort(key=lambda entry: -_compute_count_variance(entry[0].header, entry[1]))
    images: list[_PreannotatedImage] = []
    for flight, spot_check in unlabelled:
        if jpeg := flight.read_image(spot_check.picture):
            file_name = f"{len(images) + 1:06}_{flight.header.flight_id}_{spot_check.frame:06}.jpg"
            ensure_parent_directory(directory / "images" / file_name).write_bytes(jpeg)
            images.append(_PreannotatedImage(file_name, flight.header, spot_check))
        else:
            result.left_out[UNVERIFIED_IMAGE_REASON] += 1
    if not images:
        raise InputError("no stored frame is unlabelled; export labelled ones with --format coco-set or yolo")
    box_count = sum(len(image.boxes) for image in images)
    result.written.update({"pictures": len(images), "model-made boxes": box_count})
    return images


def _compute_count_variance(header: FlightHeader, spot_check: SpotCheckRequest) -> float:
    """Return the variance of the frame's object count, from each candidate's calibrated probability."""
    detections = Detections.from_candidates(spot_check.candidates)
    class_calibrations = header.calibration.classes if header.calibration else {}
    variance = 0.0
    for class_id in np.unique(detections.class_id).tolist():
        name = header.classes[class_id]
        parameters = class_calibrations[name].reliability if name in class_calibrations else PlattParameters()
        probabilities = calibrate_scores(parameters, detections.score[detections.class_id == class_id])
        variance += float((probabilities * (1 - probabilities)).sum())
    return variance


def _list_classes(images: Iterable[_PreannotatedImage]) -> list[str]:
    return list(dict.fromkeys(name for image in images for name in image.header.classes))
