"""Load the real and simulated frames on which the starter is trained. The test day is never loaded."""

import csv
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from skytally.sim.flight import SimulatedFlight

SPLIT_PATH = Path(__file__).parents[2] / "calibration" / "split.csv"
SIMULATED_DAY = "simulated"
SIMULATION_SEEDS = range(1000, 1030)
"""Distinct from the seeds that a user is likely to choose."""

PERSON, VEHICLE, BICYCLE, IGNORED = range(4)
CLASS_ID_BY_CATEGORY = {
    "Person": PERSON,
    "Car": VEHICLE,
    "OtherVehicle": VEHICLE,
    "Bicycle": BICYCLE,
    "DontCare": IGNORED,
}


@dataclass(frozen=True)
class TrainingFrame:
    """A greyscale image with its ground-truth boxes."""

    image: np.ndarray
    xyxy: np.ndarray
    class_ids: np.ndarray
    day: str
    altitude_m: float
    is_nadir: bool
    """Whether the camera points nearly straight down, so that any rotation of the image is realistic."""


def read_split_days(partition: str) -> list[str]:
    """Return the days that split.csv assigns to `partition`, such as "training" or "validation"."""
    with SPLIT_PATH.open(encoding="utf-8") as file:
        return [row["day"] for row in csv.DictReader(file) if row["use"] == partition]


def load_real_frames(dataset_directory: Path, days: list[str]) -> list[TrainingFrame]:
    """Load the HIT-UAV frames that were captured on `days`."""
    coco = json.loads((dataset_directory / "labels.json").read_text(encoding="utf-8"))
    class_ids = {category["id"]: CLASS_ID_BY_CATEGORY[category["name"]] for category in coco["categories"]}
    rows_by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        rows_by_image[annotation["image_id"]].append(
            (x, y, x + width, y + height, class_ids[annotation["category_id"]])
        )
    return [
        _build_frame(
            cv2.imread(str(dataset_directory / "images" / entry["file_name"]), cv2.IMREAD_GRAYSCALE),
            rows_by_image[entry["id"]],
            day=entry["date_captured"],
            altitude_m=entry["altitude_m"],
            is_nadir=entry["camera_angle_deg"] >= 80,
        )
        for entry in coco["images"]
        if entry["date_captured"] in days
    ]


def render_simulated_frames() -> list[TrainingFrame]:
    """Render frames of easy terrain only, so that the simulator's hard terrain stays out of distribution."""
    frames = []
    for seed in SIMULATION_SEEDS:
        flight = SimulatedFlight(seed, frames=100_000)
        for capture in map(flight.capture, range(1, 1200, 60)):
            class_ids = {"person": PERSON, "vehicle": VEHICLE}
            rows = [(*box.xyxy, IGNORED if box.difficult else class_ids[box.name]) for box in capture.truth]
            # Simulated objects have about the size of HIT-UAV objects at this altitude.
            frames.append(_build_frame(capture.image, rows, day=SIMULATED_DAY, altitude_m=85, is_nadir=False))
    return frames


def _build_frame(
    image: np.ndarray, rows: list[tuple], *, day: str, altitude_m: float, is_nadir: bool
) -> TrainingFrame:
    """Build a frame from `rows` of (x1, y1, x2, y2, class_id)."""
    table = np.array(rows, np.float32).reshape(-1, 5)
    return TrainingFrame(image, table[:, :4], table[:, 4].astype(int), day, altitude_m, is_nadir)
