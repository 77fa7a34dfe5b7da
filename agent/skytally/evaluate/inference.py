"""Run the on-board detection pipeline on labelled images, through the cache.

- Every class of the model is cached, so changing `--classes` needs no inference and a class mismatch is
  detectable.
- An unreadable image is an error: skipping it would hide its false negatives.
"""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from skytally.camera.recordings import ImageListSource
from skytally.camera.source import CorruptFrame
from skytally.common.errors import InputError
from skytally.common.progress import ProgressCallback
from skytally.datasets.dataset import Dataset
from skytally.datasets.lookup import locate_images
from skytally.datasets.orientation import OrientationCheck
from skytally.detector.detector import Detector
from skytally.detector.pool import detect_all
from skytally.detector.settings import DetectorSettings
from skytally.evaluate.cache import CachedInference, InferenceCache, KeyValueCache
from skytally.evaluate.join import build_frame_batch
from skytally.metrics.boxes import FloatArray
from skytally.metrics.frame_batch import FrameBatch, concatenate_detections

logger = logging.getLogger(__name__)

_OVERFLOW_WARNING_SCORE = 0.1
"""A model with a fixed output size always drops low scores. Dropping one above this causes a warning."""


@dataclass(frozen=True, kw_only=True)
class DatasetInference:
    """Inference results. Each list and array, except `notes`, has one entry per image of the dataset."""

    batch: FrameBatch
    paths: list[Path]
    digests: list[str]
    image_sizes: list[tuple[int, int]]
    brightness: FloatArray
    sharpness: FloatArray
    notes: list[str]


def open_detector(settings: DetectorSettings) -> Detector:
    """Open the detector of `settings` with every class enabled."""
    return Detector(replace(settings, classes=()))


def run_inference(detector: Detector, dataset: Dataset, progress: ProgressCallback) -> DatasetInference:
    """Run `detector` on the uncached images of `dataset`. Raises InputError for an unreadable image."""
    paths = locate_images(dataset)
    with closing(KeyValueCache()) as store:
        cache = InferenceCache(store, detector)
        digests = [cache.compute_digest(path) for path in progress(paths, len(paths), "Reading images")]
        outputs = {digest: output for digest in digests if (output := cache.get(digest))}
        uncached_paths = {
            digest: path for digest, path in zip(digests, paths, strict=True) if digest not in outputs
        }
        logger.debug("Running inference on %d images; %d are cached", len(uncached_paths), len(outputs))
        outputs |= _detect_and_cache(detector, uncached_paths, cache, progress)

    image_outputs = [outputs[digest] for digest in digests]
    sized_images = [
        image.scale_to_size(output.size) for image, output in zip(dataset.images, image_outputs, strict=True)
    ]
    orientation_check = OrientationCheck(dataset.path)
    for path, image, output in zip(paths, sized_images, image_outputs, strict=True):
        orientation_check.add_image(path, output.size, image.boxes, output.detections)
    orientation_check.validate_images()
    detections, image_indices = concatenate_detections([output.detections for output in image_outputs])
    return DatasetInference(
        batch=build_frame_batch(
            replace(dataset, images=sized_images), detections, image_indices, detector.classes
        ),
        paths=paths,
        digests=digests,
        image_sizes=[output.size for output in image_outputs],
        brightness=np.array([output.brightness for output in image_outputs]),
        sharpness=np.array([output.sharpness for output in image_outputs]),
        notes=[*store.notes, *sorted({output.overflow_warning for output in image_outputs} - {""})[-1:]],
    )


def _detect_and_cache(
    detector: Detector, path_by_digest: dict[str, Path], cache: InferenceCache, progress: ProgressCallback
) -> dict[str, CachedInference]:
    digests = list(path_by_digest)
    outputs = {}
    with closing(detect_all(detector, ImageListSource(list(path_by_digest.values())))) as results:
        for frame, detections in progress(results, len(path_by_digest), "Detecting"):
            if isinstance(frame, CorruptFrame):
                raise InputError(frame.reason)
            assert detections is not None
            digest = digests[frame.number - 1]
            outputs[digest] = CachedInference.from_detections(
                frame.image, detections, detector.get_warning(_OVERFLOW_WARNING_SCORE)
            )
            cache.put(digest, outputs[digest])
    return outputs
