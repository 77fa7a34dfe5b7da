"""Load detections from a model, a results file or a flight log, with their thresholds and matching rule."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from skytally.common.errors import InputError
from skytally.common.progress import ProgressCallback
from skytally.datasets.dataset import Dataset
from skytally.datasets.lookup import locate_images
from skytally.datasets.partitions import get_partition_rows, select_partitions, validate_unpartitioned
from skytally.datasets.reader import read_labels, read_merged_labels
from skytally.datasets.unlisted import resolve_unlisted_files
from skytally.detector.calibration_file import (
    ResolvedPipeline,
    check_pipeline,
    resolve_pipeline,
)
from skytally.evaluate.coco_results import read_coco_results
from skytally.evaluate.grouping import FlightSet
from skytally.evaluate.join import DetectionSet
from skytally.evaluate.settings import EvaluateSettings, ImageIdSource
from skytally.schema.calibration import Calibration, Matching


@dataclass(frozen=True, kw_only=True)
class EvaluationInput:
    """The detections to evaluate, and the scoring parameters that their source provides."""

    detection_set: DetectionSet
    class_map: dict[str, str]
    calibration: Calibration | None
    thresholds: dict[str, float]
    """The threshold of each class. Empty unless a calibration or a flight provides them."""
    matching: Matching | None
    flight_id: str | None = None
    no_verdict_reason: str = ""
    """Why a flight log must not yield a verdict, or "" if it may."""


def load_inputs(settings: EvaluateSettings, progress: ProgressCallback) -> EvaluationInput:
    """Load the labels, detections and calibration of `settings`. Raises InputError if options conflict."""
    if bool(settings.detections) == bool(settings.detector.model):
        raise InputError("give either --detections (COCO results or a flight directory) or --model")
    is_results_file = settings.detections and not settings.detections.is_dir()
    if (settings.image_ids or settings.first_class_id is not None) and not is_results_file:
        raise InputError("--image-ids and --first-class-id need a results file as --detections")
    if settings.image_ids not in (None, *get_args(ImageIdSource)):
        raise InputError(f"image_ids must be 'labels' or 'stems', got {settings.image_ids!r}")
    pipeline = resolve_pipeline(settings.detector, settings.calibration, settings.threshold)
    if settings.detections is None:
        return _load_from_model(settings, pipeline, progress)
    if settings.detections.is_dir():
        return _load_from_log(settings, pipeline, progress)

    calibration, class_map = pipeline.calibration, dict(pipeline.detector.class_map)
    dataset = _read_image_sizes(_load_labels(settings, class_map), progress)
    detection_set = read_coco_results(
        settings.detections,
        dataset,
        settings.detector.names,
        class_map,
        settings.unlisted_images,
        settings.group_by,
        image_ids=settings.image_ids,
        first_class_id=settings.first_class_id,
    )
    if not settings.part and not settings.flights:
        detection_set = _select_partitions_with_results(detection_set)
    if calibration:
        detection_set.notes.append("A results file names no model, so the calibration is assumed to apply.")
    return _build_input(detection_set, class_map, calibration)


def _load_labels(settings: EvaluateSettings, class_map: dict[str, str]) -> Dataset:
    """Read the selected partition, with images in id order, which is how COCO AP breaks score ties."""
    read_dataset = read_labels if settings.detections else read_merged_labels
    dataset = read_dataset(settings.labels, settings.images, class_map, settings.label_format)
    dataset = replace(
        dataset, images=sorted(dataset.images, key=lambda image: (isinstance(image.id, str), image.id))
    )
    if not (settings.detections and settings.detections.is_dir()):  # a flight log lists its own frames
        dataset = resolve_unlisted_files(dataset, settings.unlisted_images, settings.group_by)
    partitions = get_partition_rows(dataset)
    if settings.part not in (None, "all", *partitions):
        raise InputError(f"{dataset.path}: has no {settings.part} partition among others; omit --part")
    if settings.part in partitions:
        dataset = select_partitions(dataset, [settings.part])
    elif settings.detector.model and not settings.part and not settings.flights:
        held_out = "val" if "val" in partitions else "test"  # the model was fitted to `train`
        dataset = (
            select_partitions(dataset, [held_out])
            if partitions
            else validate_unpartitioned(dataset, "give --flights or --part all")
        )
    return dataset


def _select_partitions_with_results(detection_set: DetectionSet) -> DetectionSet:
    """Keep only the partitions that have results: a training tool runs inference on one partition."""
    batch, partitions = detection_set.batch, get_partition_rows(detection_set.dataset)
    if not (
        selected := [
            partition
            for partition, indices in partitions.items()
            if np.isin(batch.detection_frame, indices).any()
        ]
    ):
        return detection_set
    frame_mask = np.isin(
        np.arange(batch.frame_count), [index for partition in selected for index in partitions[partition]]
    )
    return replace(
        detection_set,
        dataset=select_partitions(detection_set.dataset, selected),
        batch=batch.select_frames(frame_mask),
    )


def _build_input(
    detection_set: DetectionSet, class_map: dict[str, str], calibration: Calibration | None
) -> EvaluationInput:
    return EvaluationInput(
        detection_set=detection_set,
        class_map=class_map,
        calibration=calibration,
        thresholds={name: entry.threshold for name, entry in calibration.classes.items()}
        if calibration
        else {},
        matching=calibration.matching if calibration else None,
    )


def _load_from_model(
    settings: EvaluateSettings, pipeline: ResolvedPipeline, progress: ProgressCallback
) -> EvaluationInput:
    from skytally.evaluate.inference import open_detector, run_inference  # ONNX Runtime is slow to load

    detector, calibration = open_detector(pipeline.detector), pipeline.calibration
    if calibration:
        check_pipeline(calibration, detector)
    dataset = _load_labels(settings, detector.class_map)
    if settings.flights and settings.group_by:
        dataset = FlightSet.from_dataset(dataset, settings.group_by).select_flights(settings.flights).dataset
    inference = run_inference(detector, dataset, progress)
    detection_set = DetectionSet(
        dataset=dataset,
        batch=inference.batch,
        classes=detector.classes,
        source=detector.name,
        notes=[*detector.notes, *inference.notes],
        min_score=detector.pipeline.floor,
    )
    return _build_input(detection_set, detector.class_map, calibration)


def _load_from_log(
    settings: EvaluateSettings, pipeline: ResolvedPipeline, progress: ProgressCallback
) -> EvaluationInput:
    from skytally.audit.log_verifier import LogVerifier
    from skytally.audit.settings import AuditSettings, read_trusted_keys
    from skytally.evaluate.log_detections import read_log_detections

    assert settings.detections
    verifier = LogVerifier(
        settings.detections, AuditSettings(trusted_keys=read_trusted_keys(settings.trust)), None
    )
    header, calibration = verifier.header, pipeline.calibration
    if calibration and (differences := header.pipeline.describe_differences(calibration.pipeline)):
        raise InputError(
            f"{settings.calibration}: does not match the logged pipeline: {'; '.join(differences)}"
        )
    user_class_map = settings.detector.class_map
    logged_class_map = header.calibration.class_map if header.calibration and not calibration else {}
    class_map = {**header.class_map, **logged_class_map, **pipeline.detector.class_map}
    dataset = _load_labels(settings, class_map)
    detection_set = read_log_detections(verifier, dataset, user_class_map, progress, settings.unlisted_images)
    inputs = replace(
        _build_input(detection_set, class_map, calibration),
        flight_id=header.flight_id,
        no_verdict_reason=verifier.no_verdict_reason,
    )
    if calibration:
        return inputs
    uses_logged_thresholds = settings.threshold is None and detection_set.classes == header.classes
    return replace(
        inputs,
        calibration=header.calibration if uses_logged_thresholds else None,
        thresholds=dict(zip(detection_set.classes, header.thresholds, strict=True)),
        matching=header.matching,
    )


def _read_image_sizes(dataset: Dataset, progress: ProgressCallback) -> Dataset:
    """Decode the images to get their sizes, if any label has normalized coordinates."""
    if not any(image.relative and image.boxes for image in dataset.images):
        return dataset
    from skytally.camera.images import read_image

    entries = zip(dataset.images, locate_images(dataset), strict=True)
    sized_images = []
    for image, path in progress(entries, len(dataset.images), "Reading image sizes"):
        height, width = read_image(path).shape[:2]
        sized_images.append(image.scale_to_size((width, height)))
    return replace(dataset, images=sized_images)
