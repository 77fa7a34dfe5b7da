"""Sample frames from the entire source, and split them into a quantization set and a validation set.

- The quantization frames form a few contiguous runs, so that few validation frames are adjacent to one.
- Frames are cached on disk at the model's input resolution, so that a board with little memory can use
  hundreds of them.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from skytally.camera.factory import open_source
from skytally.camera.source import CapturedFrame, FrameSource, Image, NoSignal
from skytally.common.errors import InputError
from skytally.common.pixels import Pixels, convert_to_array, resize_image
from skytally.common.progress import ProgressCallback
from skytally.datasets.lookup import FrameLabelIndex, read_source_labels
from skytally.detector.detector import Detector
from skytally.detector.preprocess import compute_transform
from skytally.evaluate.join import choose_classes
from skytally.optimize.settings import OptimizeSettings
from skytally.schema.records import LabelBox

logger = logging.getLogger(__name__)

T = TypeVar("T")
_ImageWithBoxes = tuple[Pixels, list[LabelBox]]

_LIVE_DURATION_S = 60.0
_MAX_NO_SIGNAL_COUNT = 40  # about ten seconds
_MAX_CACHE_BYTES = 500 << 20  # also bounds the run time, because a large frame has many tiles
_MIN_CACHED_FRAMES = 8
_MAX_QUANTIZATION_RUNS, _QUANTIZATION_FRACTION = 4, 1 / 6


@dataclass(frozen=True)
class CachedFrame:
    """A sampled frame, stored as a .npy file and possibly downscaled."""

    path: Path
    original_size: tuple[int, int]
    """Width and height before downscaling. `label_boxes` are in these coordinates."""
    label_boxes: list[LabelBox]

    def load_image(self) -> Image:
        image: Image = np.load(self.path)
        return image


@dataclass(frozen=True)
class FrameSample:
    """Frames that set the int8 ranges, and disjoint frames on which accuracy and speed are measured."""

    quantization_frames: list[CachedFrame]
    validation_frames: list[CachedFrame]
    labelled_classes: list[str] | None
    """The detector's classes that the labels cover, or None without labels."""
    notes: list[str]


def sample_frames(
    settings: OptimizeSettings, detector: Detector, cache_directory: Path, progress: ProgressCallback
) -> FrameSample:
    """Cache up to `settings.frames` evenly spaced frames of `settings.source` in `cache_directory`.

    With `settings.labels`, only labelled frames are sampled. Raises InputError if the source loses its
    signal, has fewer than two usable frames, or is live and has a label file.
    """
    with closing(open_source(settings.source)) as source:
        label_index, labelled_classes, notes = None, None, []
        if settings.labels:
            if source.live:
                raise InputError(
                    f"{settings.labels}: a label file cannot be matched to a live source; "
                    "omit --labels, or give a recording as --source"
                )
            label_index = read_source_labels(
                settings.labels, source, detector.class_map, "unchecked", settings.label_format
            )
            dataset = label_index.dataset
            labelled_classes = choose_classes(dataset, detector.classes, (), {})
            notes = [*dataset.notes, *label_index.notes]
            if label_index.may_omit_empty_frames:
                notes.append(
                    f"{dataset.path}: it may omit empty frames, which raises AP50. "
                    "Use AP50 only to compare the two models."
                )
        images = _read_usable_images(source, label_index, progress)
        frames = _cache_evenly_spaced(images, settings.frames, detector, cache_directory)
    if len(frames) < 2:
        raise InputError(
            f"{source.name}: too few frames: got {len(frames)}, and need at least 2, "
            "one for quantization and one for validation"
        )
    run_count = min(_MAX_QUANTIZATION_RUNS, 1 + len(frames) // 24)
    sample = FrameSample([], [], labelled_classes, notes)
    for index, frame in enumerate(frames):
        is_in_run = index * run_count / len(frames) % 1 < _QUANTIZATION_FRACTION
        (sample.quantization_frames if is_in_run else sample.validation_frames).append(frame)
    logger.info(
        "Sampled %d frames for quantization and %d for validation",
        len(sample.quantization_frames),
        len(sample.validation_frames),
    )
    return sample


def select_evenly_spaced(items: Sequence[T], max_count: int) -> list[T]:
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def _read_usable_images(
    source: FrameSource, label_index: FrameLabelIndex | None, progress: ProgressCallback
) -> Iterator[_ImageWithBoxes]:
    """Yield each decodable image of `source` with its boxes. With `label_index`, skip unlabelled images."""
    start_s, no_signal_count = None, 0
    for item in progress(source, source.length, "Reading frames"):
        no_signal_count = no_signal_count + 1 if isinstance(item, NoSignal) else 0
        if isinstance(item, NoSignal) and no_signal_count > _MAX_NO_SIGNAL_COUNT:
            raise InputError(f"{source.name}: {item.reason}")
        if not isinstance(item, CapturedFrame):
            logger.debug("Skipped a source item without an image: %s", type(item).__name__)
            continue
        start_s = item.captured_s if start_s is None else start_s
        if source.live and item.captured_s - start_s > _LIVE_DURATION_S:
            return
        if label_index is None:
            yield item.pixels, []
        elif label := label_index.get_frame_labels(item.name, item.number, item.size):
            yield item.pixels, label.label_boxes


def _cache_evenly_spaced(
    images: Iterator[_ImageWithBoxes], max_count: int, detector: Detector, cache_directory: Path
) -> list[CachedFrame]:
    """Select up to `max_count` evenly spaced frames from a stream of unknown length.

    Whenever the cache holds twice `max_count` frames, every second one is deleted and the stride doubles.
    """
    frames: list[CachedFrame] = []
    stride = 1
    for index, (image, label_boxes) in enumerate(images):
        if index % stride:
            continue
        frames.append(CachedFrame(cache_directory / f"{index}.npy", _get_image_size(image), label_boxes))
        downscaled = _downscale_to_input(image, detector)
        np.save(frames[-1].path, downscaled)
        max_count = min(max_count, max(_MIN_CACHED_FRAMES, _MAX_CACHE_BYTES // downscaled.nbytes))
        if len(frames) >= 2 * max_count:
            for frame in frames[1::2]:
                frame.path.unlink()
            frames, stride = frames[::2], stride * 2
    return select_evenly_spaced(frames, max_count)


def _get_image_size(image: Pixels) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def _downscale_to_input(image: Pixels, detector: Detector) -> Image:
    """Resize `image` as `detector` would. Never upscale, and keep the full resolution for tiling."""
    width, height = compute_transform(detector.session, detector.family, *_get_image_size(image)).resized_size
    if detector.pipeline.tiling or width * height >= image.shape[0] * image.shape[1]:
        return convert_to_array(image)
    return resize_image(image, (width, height))
