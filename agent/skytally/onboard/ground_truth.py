"""Ground truth from a label file or the simulator, which labels spot checks instead of the crew.

Every labelled object that is not detected is a false negative. That includes objects in unreadable frames,
and objects of a class that the detector lacks, unless the user or a calibration selected the classes.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from skytally.camera.source import CapturedFrame, CorruptFrame, FrameSource
from skytally.datasets.class_scope import compute_class_scope
from skytally.datasets.dataset import ImageSize
from skytally.datasets.lookup import (
    FALLBACK_IMAGE_SIZE,
    get_reader_notes,
    read_source_labels,
)
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.detector.detector import Detector
from skytally.schema.records import LabelBox


@dataclass(frozen=True, slots=True)
class FrameGroundTruth:
    """The ground truth of one frame."""

    boxes: list[LabelBox] | None
    """None if the frame is unlabelled; empty if it is labelled and has no object."""
    image_id: int | str | None = None


class GroundTruthProvider(Protocol):
    """Looks up the ground truth of a source's frames."""

    name: str
    unscored_classes: list[str]
    undetectable_classes: list[str]
    """Labelled classes that the detector lacks but that are scored."""
    omits_empty_frames: bool
    category_ids: dict[str, int]
    notes: list[str]

    def get_frame_truth(self, capture: CapturedFrame) -> FrameGroundTruth: ...

    def get_corrupt_frame_truth(self, corrupt: CorruptFrame) -> tuple[FrameGroundTruth, ImageSize] | None:
        """Return an unreadable frame's ground truth and the size to record, or None if it has no object."""


@dataclass
class SimulatedGroundTruth:
    """Provides the ground truth that the simulator attaches to each frame."""

    name: str = "simulator"
    unscored_classes: list[str] = field(default_factory=list)
    undetectable_classes: list[str] = field(default_factory=list)
    omits_empty_frames: bool = False
    category_ids: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def get_frame_truth(self, capture: CapturedFrame) -> FrameGroundTruth:
        return FrameGroundTruth(capture.truth)

    def get_corrupt_frame_truth(self, corrupt: CorruptFrame) -> None:
        """Return None: the simulator produces no corrupt frames."""


class FileGroundTruth:
    """Provides a recording's ground truth from the label file `path`. Raises InputError if it is invalid."""

    def __init__(
        self,
        path: Path,
        source: FrameSource,
        detector: Detector,
        has_selected_classes: bool,
        unlisted_images: UnlistedImages | None = None,
        label_format: LabelFormat | None = None,
    ) -> None:
        self._label_index = read_source_labels(
            path, source, detector.class_map, unlisted_images, label_format
        )
        dataset = self._label_index.dataset
        self._last_frame_size = min(
            (image.size for image in dataset.images if image.size), default=FALLBACK_IMAGE_SIZE
        )
        self.name = path.name
        self.category_ids = dataset.category_ids
        self.omits_empty_frames = self._label_index.omits_empty_frames
        scope = compute_class_scope(dataset, detector.classes, classes_selected=has_selected_classes)
        self.unscored_classes, self.undetectable_classes = scope.unscored, scope.undetected
        self.notes = [*get_reader_notes(dataset, unlisted_images), *self._label_index.notes, *scope.notes]

    def get_frame_truth(self, capture: CapturedFrame) -> FrameGroundTruth:
        height, width = capture.pixels.shape[:2]
        self._last_frame_size = width, height
        entry = self._label_index.get_frame_labels(capture.name, capture.number, self._last_frame_size)
        return FrameGroundTruth(list(entry.label_boxes), entry.id) if entry else FrameGroundTruth(None)

    def get_corrupt_frame_truth(self, corrupt: CorruptFrame) -> tuple[FrameGroundTruth, ImageSize] | None:
        labels = self._label_index.get_unreadable_frame_labels(corrupt.number, self._last_frame_size)
        if labels is None:
            return None
        image, size = labels
        return FrameGroundTruth(image.label_boxes, image.id), size
