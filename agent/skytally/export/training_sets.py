"""Write labelled spot checks as a COCO or YOLO dataset, with one image directory per flight.

- A frame is included only if it is labelled. "Can't tell" is not a label.
- A class is included only if it was labelled on every flight. Otherwise its unlabelled objects would be
  trained on as background.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.clock import format_utc
from skytally.common.errors import InputError
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.writer import ensure_parent_directory, write_coco, write_yolo_config, write_yolo_labels
from skytally.export.result import ExportResult
from skytally.geo.geolocation import get_height_above_ground_m
from skytally.schema.records import FlightHeader, SpotCheckRequest

UNVERIFIED_IMAGE_REASON = "frames whose picture is missing or altered"


def write_coco_set(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> None:
    """Write `images/` and `labels.json` in `directory`. Raise InputError if the dataset would be empty."""
    dataset = _collect_dataset(flights, directory, result)
    write_coco(dataset, directory / "labels.json", "Frames that were checked in flight")


def write_yolo_set(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> None:
    """Write a YOLO dataset in `directory`. Raise InputError if it would be empty."""
    dataset = _collect_dataset(flights, directory, result)
    result.notes += write_yolo_labels(dataset, directory)
    # Without a `val` entry, a trainer rejects the dataset until `skytally split` has split it by flight.
    write_yolo_config(directory / "data.yaml", {"train": "images"}, dataset.classes)


def build_image_fields(header: FlightHeader, spot_check: SpotCheckRequest) -> dict[str, Any]:
    """Return the metadata that is exported with the image of `spot_check`."""
    fields: dict[str, Any] = {
        "flight": header.flight_id,
        "drone": header.drone,
        "simulated": header.simulated,
        "frame": spot_check.frame,
        "at_s": spot_check.at_s,
        "utc": format_utc(spot_check.utc_s),
        "chance": spot_check.chance,
    }
    height_m = get_height_above_ground_m(spot_check.pose)
    return fields if height_m is None else fields | {"altitude_m": height_m}


def _collect_dataset(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> Dataset:
    """Copy the labelled images into `directory`, and return their labels for the common classes."""
    images: list[LabelledImage] = []
    classes_by_flight: list[list[str]] = []
    for flight in flights:
        header = flight.load_records().header
        if flight_images := list(_copy_labelled_images(flight, directory, result)):
            images += flight_images
            classes_by_flight.append([name for name in header.classes if name not in header.unscored])
    if not images:
        raise InputError("no labelled frame has a stored image; a flight stores those of its spot checks")
    classes = [name for name in classes_by_flight[0] if all(name in names for names in classes_by_flight)]
    if not classes:
        raise InputError("no class was labelled on every one of these flights; export them separately")
    for image_id, image in enumerate(images, 1):
        image.id = image_id
        for box in image.boxes:
            if box.name and box.name not in classes:
                result.left_out[f"boxes of {box.name}, which was not checked for on every flight"] += 1
        image.boxes = [box for box in image.boxes if not box.name or box.name in classes]
    result.written.update(pictures=len(images), boxes=sum(len(image.boxes) for image in images))
    return Dataset(
        path=directory, format="", images=images, classes=classes, categories=dict(enumerate(classes, 1))
    )


def _copy_labelled_images(
    flight: VerifiedFlight, directory: Path, result: ExportResult
) -> Iterator[LabelledImage]:
    for frame_number, label in sorted(flight.labels.items()):
        spot_check = flight.spot_checks.get(frame_number)
        if label.marks is None:
            result.left_out["frames of which nobody could tell"] += 1
        elif any(box.fit == "point" for box in label.marks):
            result.left_out["frames with an object that was tapped, and so has no box"] += 1
        elif spot_check is None:
            result.left_out["checked frames whose picture the flight did not store"] += 1
        elif (jpeg := flight.read_image(spot_check.picture)) is None:
            result.left_out[UNVERIFIED_IMAGE_REASON] += 1
        else:
            flight_id = flight.header.flight_id
            name = f"{flight_id}/{flight_id}_{frame_number:06}.jpg"
            ensure_parent_directory(directory / "images" / name).write_bytes(jpeg)
            boxes = [LabelledBox(box.xyxy, box.name, box.ignore, box.difficult) for box in label.marks]
            fields = build_image_fields(flight.header, spot_check) | {"labelled_by": label.by}
            yield LabelledImage(id=0, name=name, size=spot_check.size, boxes=boxes, fields=fields)
