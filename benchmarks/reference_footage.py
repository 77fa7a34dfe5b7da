"""The real footage, camera faults and detection cache of the `reference_recall` benchmark."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from skytally.camera.source import Image
from skytally.datasets.reader import read_labels
from skytally.detector.detector import Detector
from skytally.detector.settings import DetectorSettings
from skytally.metrics.boxes import Detections
from skytally.schema.records import LabelBox

THERMAL_DAYS = ("20210116", "20210118", "20210121", "20210120", "20210123")
"""The starter was trained on the last two. Its other training days have no empty ground."""
FOOTAGE_NAMES = (*THERMAL_DAYS, "pets09", "seadronessee")
MAX_OCCUPIED_FRAMES = 110
MAX_EMPTY_FRAMES = 40
_SEA_SIZE = (960, 540)


def _add_noise(image: Image) -> Image:
    noise = np.random.default_rng(int(image.sum())).normal(0, 12, image.shape[:2]).astype(np.float32)
    return np.clip(image + noise.reshape(noise.shape + (1,) * (image.ndim - 2)), 0, 255).astype(np.uint8)


FAULTS: dict[str, Callable[[Image], Image]] = {
    "none": lambda image: image,
    "defocus": lambda image: cv2.GaussianBlur(image, (0, 0), 2),
    "motion blur": lambda image: cv2.blur(image, (9, 1)),
    "noise": _add_noise,
    "low contrast": lambda image: cv2.convertScaleAbs(image, alpha=0.3, beta=0.7 * image.mean()),
    "inverted": lambda image: 255 - image,
}


@dataclass(frozen=True)
class Scene:
    """A frame and its ground truth."""

    image: Image
    boxes: list[LabelBox]


@dataclass(frozen=True)
class Footage:
    """One flight's frames with and without subjects, in capture order, and the detector for them."""

    occupied: list[Scene]
    empty: list[Scene]
    detector: DetectorSettings
    threshold: float

    def apply_fault(self, fault: str) -> "Footage":
        occupied, empty = (
            [replace(scene, image=FAULTS[fault](scene.image)) for scene in scenes]
            for scenes in (self.occupied, self.empty)
        )
        return replace(self, occupied=occupied, empty=empty)


class CachingDetector(Detector):
    """A detector that stores each result in `cache_directory`, keyed by the model and the pixels."""

    def __init__(self, settings: DetectorSettings, cache_directory: Path) -> None:
        super().__init__(settings)
        self._directory = cache_directory / f"{self.pipeline.model_sha256[:12]}-{'-'.join(self.classes)}"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._results_by_identity: dict[int, tuple[Image, Detections]] = {}

    def preload_scenes(self, scenes: list[Scene]) -> None:
        """Keep the results of `scenes` in memory, so that their pixels are not hashed again."""
        self._results_by_identity |= {id(s.image): (s.image, self.detect(s.image)) for s in scenes}

    def detect(self, image: Image) -> Detections:
        if entry := self._results_by_identity.get(id(image)):
            return entry[1]
        path = self._directory / hashlib.sha1(image.tobytes()).hexdigest()
        if not path.exists():
            path.write_text(json.dumps(super().detect(image).to_candidates()))
        return Detections.from_candidates(json.loads(path.read_text()))


@cache
def load_footage(data_directory: Path, name: str) -> Footage:
    """Load the footage called `name`, which is one of FOOTAGE_NAMES."""
    if name in THERMAL_DAYS:
        return _load_thermal_day(data_directory / "hit-uav", name)
    model = str(data_directory / "models/yolox_nano.onnx")
    detector = DetectorSettings(model=model, classes=("person",), workers=1, threads=1)
    if name == "pets09":
        return Footage(*_load_pets(data_directory / "pets09"), detector, 0.25)
    return Footage(*_load_sea(data_directory / "seadronessee"), detector, 0.02)


def _subsample(items: list, max_count: int) -> list:
    return [items[round(index)] for index in np.linspace(0, len(items) - 1, min(max_count, len(items)))]


def _load_thermal_day(directory: Path, day: str) -> Footage:
    entries = defaultdict(list)
    for entry in read_labels(directory / "labels.json").images:
        if entry.name.startswith(day):
            boxes = [box for box in entry.label_boxes if box.name == "person"]
            entries[bool(boxes)].append((entry, boxes))
    occupied, empty = (
        [
            Scene(cv2.imread(str(directory / "images" / entry.name), 0), boxes)
            for entry, boxes in _subsample(entries[is_occupied], max_count)
        ]
        for is_occupied, max_count in ((True, MAX_OCCUPIED_FRAMES), (False, MAX_EMPTY_FRAMES))
    )
    detector = DetectorSettings(model="starter", classes=("person",), workers=1, threads=1)
    return Footage(occupied, empty, detector, 0.2949)


def _load_pets(directory: Path) -> tuple[list[Scene], list[Scene]]:
    """PETS has no empty frame, so each one is the temporal median of a different subset of the frames."""
    labels = {entry.frame: entry.label_boxes for entry in read_labels(directory / "gt/gt.txt").images}
    capture, occupied = cv2.VideoCapture(str(directory / "vtest.avi")), []
    for number in range(1, len(labels) + 1):
        image = capture.read()[1]
        if number % 10 == 0:
            occupied.append(Scene(image, [LabelBox(b.xyxy, "person", b.ignore) for b in labels[number]]))
    medians = (np.sort([scene.image for scene in occupied[start::7][:11]], axis=0)[5] for start in range(7))
    return occupied, [Scene(image, []) for image in medians]


def _load_sea(directory: Path) -> tuple[list[Scene], list[Scene]]:
    """Load the 1080p flight at half size. It has no empty frame, so every fourth one is also inpainted."""
    dataset = read_labels(directory / "instances.json", class_map={"swimmer": "person"})
    occupied, empty = [], []
    for index, entry in enumerate(sorted(dataset.images, key=lambda entry: entry.name)):
        if entry.size != (1920, 1080):
            continue
        image = cv2.imread(str(directory / "images" / entry.name), cv2.IMREAD_REDUCED_COLOR_2)
        boxes = [box for box in entry.scale_to_size(_SEA_SIZE).label_boxes if box.name == "person"]
        if boxes:
            occupied.append(Scene(image, boxes))
        if index % 4 == 0:
            mask = np.zeros(image.shape[:2], np.uint8)
            for x1, y1, x2, y2 in (map(round, box.xyxy) for box in boxes):
                cv2.rectangle(mask, (x1 - 2, y1 - 2), (x2 + 2, y2 + 2), 1, cv2.FILLED)
            empty.append(Scene(cv2.inpaint(image, mask, 3, cv2.INPAINT_TELEA), []))
    return occupied, empty
