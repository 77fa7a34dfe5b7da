"""The target library of one reference pass: its imaging conditions and the chips of its subjects.

Everything is derived from the images as the log stores them, so a restarted agent or a later flight builds
the same library.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from skytally.camera.images import decode_jpeg
from skytally.camera.source import Image
from skytally.geo.geolocation import CameraView, ImageSize, build_camera_view, get_height_above_ground_m
from skytally.injection.compositor import Chip, RangeFunction, cut_chips
from skytally.injection.conditions import ConditionComparator, crop_measurement_window, measure_conditions
from skytally.schema.pose import CameraModel, Pose
from skytally.schema.records import FlightHeader, LabelBox, ReferenceFrame

MAX_CHIP_BYTES_PER_FRAME = 400_000
"""Beyond this, a frame contributes a random subset of its subjects. A 20-pixel thermal chip takes 7 kB."""

ImageReader = Callable[[str], bytes | None]
"""Returns the JPEG data of a stored image by name, or None if it is unavailable."""


def build_range_function(pose: Pose | None, lens: CameraModel | None, size: ImageSize) -> RangeFunction:
    """Return the slant range divided by the image width. Without a camera view, use the height instead."""
    view = build_camera_view(pose, lens, size)
    if not isinstance(view, CameraView):
        height_m = get_height_above_ground_m(pose)
        return lambda x, y: height_m / size[0] if height_m and height_m > 0 else None

    def get_range(x: float, y: float) -> float:
        offsets_m, _ = view.geolocate_pixels(np.array([complex(x, y)]))
        return math.hypot(abs(offsets_m.item()), view.height_m) / size[0]

    return get_range


class TargetLibrary:
    """Holds the chips and conditions of one pass, whose images `read_image` returns. Not thread-safe."""

    def __init__(self, header: FlightHeader, read_image: ImageReader, generator: random.Random) -> None:
        self.comparator = ConditionComparator()
        self.frames: dict[int, ReferenceFrame] = {}
        """The frames whose images could be read, by frame number."""
        self._header = header
        self._read_image = read_image
        self._generator = generator
        self._chips_by_frame: dict[int, list[Chip]] = {}
        self._draw_queues: dict[int, list[Chip]] = {}

    def update_frames(self, frames: Sequence[ReferenceFrame]) -> None:
        """Cut the chips and measure the conditions of each of `frames` that is new or has a new label."""
        for frame in frames:
            previous = self.frames.get(frame.frame)
            if (previous and previous.marks == frame.marks) or (image := self.load_image(frame)) is None:
                continue
            get_range = build_range_function(frame.pose, self._header.lens, frame.size)
            # Over featureless ground, the subjects themselves would supply the contrast and the edges. They
            # are removed by their labels or, until there are labels, by their detections.
            classes, boxes = self._header.classes, frame.marks
            if boxes is None:
                boxes = [LabelBox(row[2:], classes[row[0]]) for row in frame.candidates]
            chips = cut_chips(image, frame.frame, boxes, classes, get_range)
            conditions = measure_conditions(image, crop_measurement_window(image))
            del image  # before the next one is decoded
            self.comparator.add_reference_frame(frame.frame, *conditions)
            self.frames[frame.frame] = frame
            self._chips_by_frame[frame.frame] = self._limit_memory(chips) if frame.marks else []
            self._draw_queues.clear()

    def load_image(self, frame: ReferenceFrame) -> Image | None:
        """Decode the stored image of `frame`. Return None if it is missing or corrupt."""
        return decode_jpeg(self._read_image(frame.picture)) if frame.picture else None

    def compute_ground_sample(self) -> float | None:
        """Return the median value of the frames' range functions at the image centre, if any is known."""
        values = (
            build_range_function(frame.pose, self._header.lens, frame.size)(*(np.array(frame.size) / 2))
            for frame in self.frames.values()
        )
        known = [value for value in values if value is not None and not math.isnan(value)]
        return float(np.median(known)) if known else None

    def draw_chips(self, count: int) -> list[Chip]:
        """Return `count` chips, or none if there is none. Classes alternate; each chip is used in turn."""
        chips = [chip for frame_chips in self._chips_by_frame.values() for chip in frame_chips]
        drawn = []
        for class_id in itertools.islice(itertools.cycle(sorted({chip.class_id for chip in chips})), count):
            if not (queue := self._draw_queues.setdefault(class_id, [])):
                queue.extend(chip for chip in chips if chip.class_id == class_id)
                self._generator.shuffle(queue)
            drawn.append(queue.pop())
        return drawn

    def _limit_memory(self, chips: list[Chip]) -> list[Chip]:
        total_bytes = sum(chip.residual.nbytes for chip in chips)
        if total_bytes <= MAX_CHIP_BYTES_PER_FRAME:
            return chips
        return self._generator.sample(chips, max(1, len(chips) * MAX_CHIP_BYTES_PER_FRAME // total_bytes))
