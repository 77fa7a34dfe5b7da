"""Runs one injection: compares a search frame with a reference pass, adds its chips, and detects them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from skytally.camera.images import decode_jpeg, encode_jpeg
from skytally.camera.source import Image
from skytally.common.pixels import Pixels, copy_to_array
from skytally.estimation.injection_totals import match_targets
from skytally.injection.compositor import composite_chips, compute_range_ratio
from skytally.injection.conditions import crop_measurement_window, measure_conditions
from skytally.injection.library import ImageReader, TargetLibrary, build_range_function
from skytally.metrics.boxes import Detections, compute_intersection
from skytally.schema.records import Box, FlightHeader, Frame, Injection, ReferenceFrame
from skytally.schema.reference import ConditionChange

TARGETS_PER_FRAME = 24
CONTROL_PERIOD = 3
"""One injection in this many is a control, until a pass has MAX_CONTROL_FRAMES of them."""
MAX_CONTROL_FRAMES = 12
EXAMPLE_PERIOD = 60
"""An example image is stored for the first search frame with targets, and then for one in this many."""
_EXAMPLE_WIDTH_PX = 640
_EXAMPLE_JPEG_QUALITY = 70
_FOUND_COLOR_BGR, _MISSED_COLOR_BGR = (0, 210, 255), (255, 80, 255)


@dataclass(frozen=True)
class InjectionJob:
    """A search frame, and the reference pass whose subjects are to be injected into it."""

    frame: Frame
    image: Pixels
    pass_number: int
    reference_frames: Sequence[ReferenceFrame]
    read_image: ImageReader


@dataclass(frozen=True)
class InjectionResult:
    """The record of an injection, and the JPEG data of its `picture` if it has one."""

    record: Injection
    example_jpeg: bytes | None = None


class TargetInjector:
    """Runs jobs, each with at most one call of `detect`. Not thread-safe.

    `stored_quality` is the JPEG quality of the reference images.
    """

    def __init__(
        self, header: FlightHeader, detect: Callable[[Image], Detections], stored_quality: int, seed: int
    ) -> None:
        self._header = header
        self._detect = detect
        self._stored_quality = stored_quality
        self._generator = random.Random(seed)
        self._library: TargetLibrary | None = None
        self._pass_number = self._search_count = self._control_count = 0

    def run_job(self, job: InjectionJob) -> InjectionResult | None:
        """Run `job`, or a control in its place. Return None if no image of the pass can be read."""
        if self._library is None or job.pass_number != self._pass_number:
            self._library = TargetLibrary(self._header, job.read_image, self._generator)
            self._pass_number, self._search_count, self._control_count = job.pass_number, 0, 0
        library = self._library
        library.update_frames(job.reference_frames)
        if not library.frames:
            return None
        is_control_due = self._search_count > self._control_count * (CONTROL_PERIOD - 1)
        if (
            is_control_due
            and self._control_count < MAX_CONTROL_FRAMES
            and (result := self._run_control(library))
        ):
            return result
        occupied = Detections.from_candidates(job.frame.candidates).filter_by_threshold(
            self._header.thresholds
        )
        image = copy_to_array(job.image)
        change = self._compare_conditions(library, job.frame, image)
        record = self._inject_targets(library, job.frame, image, occupied.xyxy.tolist(), change)
        self._search_count += bool(record.targets)
        if not record.targets or self._search_count % EXAMPLE_PERIOD != 1:
            return InjectionResult(record)
        record.picture = f"injected-{record.frame}.jpg"
        return InjectionResult(record, self._encode_example(image, record))

    def _run_control(self, library: TargetLibrary) -> InjectionResult | None:
        """Inject into one of the pass's own frames, which measures the compositor's bias."""
        frame = self._generator.choice(list(library.frames.values()))
        if (image := library.load_image(frame)) is None:
            return None
        self._control_count += 1
        occupied = [*(box.xyxy for box in frame.marks or ()), *(row[2:] for row in frame.candidates)]
        return InjectionResult(self._inject_targets(library, frame, image, occupied, None))

    def _compare_conditions(self, library: TargetLibrary, frame: Frame, image: Image) -> ConditionChange:
        # Compression alters blur and noise, so the window is compressed as the reference images were.
        window = decode_jpeg(encode_jpeg(crop_measurement_window(image), self._stored_quality))
        assert window is not None
        width, height = frame.size
        centre_range = build_range_function(frame.pose, self._header.lens, frame.size)(width / 2, height / 2)
        ratio = compute_range_ratio(centre_range, library.compute_ground_sample())
        return library.comparator.compare_search_frame(*measure_conditions(image, window), ratio)

    def _inject_targets(
        self,
        library: TargetLibrary,
        frame: Frame | ReferenceFrame,
        image: Image,
        occupied: Sequence[Box],
        change: ConditionChange | None,
    ) -> Injection:
        """Add targets to `image` in place, and detect them."""
        targets = composite_chips(
            image,
            library.draw_chips(TARGETS_PER_FRAME),
            occupied,
            build_range_function(frame.pose, self._header.lens, frame.size),
            change or ConditionChange(),
            self._generator,
        )
        record = Injection(
            reference_pass=self._pass_number,
            frame=frame.frame,
            size=frame.size,
            pose=frame.pose,
            change=change,
            targets=targets,
        )
        if targets:
            detections = self._detect(image).filter_by_threshold(self._header.thresholds)
            reach_px = self._header.matching.limit if self._header.matching.by == "centre" else 0.0
            windows = np.array([target.xyxy for target in targets]) + reach_px * np.array([-1, -1, 1, 1])
            is_near_target = compute_intersection(detections.xyxy[:, None], windows).any(axis=1)
            record.candidates = detections[np.flatnonzero(is_near_target)].to_candidates()
        return record

    def _encode_example(self, composite: Image, record: Injection) -> bytes:
        """Outline the targets and caption the image, so that it cannot be mistaken for a real frame."""
        scale = min(1.0, _EXAMPLE_WIDTH_PX / composite.shape[1])
        example = cv2.resize(composite, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        if example.ndim == 2:
            example = cv2.cvtColor(example, cv2.COLOR_GRAY2BGR)
        for target, is_found in zip(record.targets, match_targets(record, self._header), strict=True):
            x1, y1, x2, y2 = (round(value * scale) for value in target.xyxy)
            color = _FOUND_COLOR_BGR if is_found else _MISSED_COLOR_BGR
            cv2.rectangle(example, (x1 - 5, y1 - 5), (x2 + 5, y2 + 5), color, 1)
        example = cv2.copyMakeBorder(example, 24, 0, 0, 0, cv2.BORDER_CONSTANT)
        for text, left_px, color in (
            ("SYNTHETIC TARGETS", 6, (255, 255, 255)),
            ("found", 180, _FOUND_COLOR_BGR),
            ("missed", 240, _MISSED_COLOR_BGR),
        ):
            cv2.putText(example, text, (left_px, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
        return encode_jpeg(np.asarray(example, np.uint8), _EXAMPLE_JPEG_QUALITY)
