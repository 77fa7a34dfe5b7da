"""Compute a calibration from labelled flights.

- Thresholds are fixed before inference on any test image, and the test flights do not affect the calibration.
- A class that is absent from the validation flights gets no threshold.
- Labelled people are left without a threshold only if `--classes` says so.
- The required recall is at least half of the validated recall: with a requirement near zero, a failed
  detector would still pass.
- No threshold is chosen from labels that omit empty frames.
"""

import logging
import math
from collections import Counter

import numpy as np

from skytally.calibrate.conditions import compute_alert_conditions
from skytally.calibrate.objectives import AlertBudget
from skytally.calibrate.partitions import check_image_leakage, read_flights
from skytally.calibrate.settings import CalibrateSettings
from skytally.calibrate.study import ScoredPartition, Study, score_partition
from skytally.calibrate.threshold_selection import (
    ClassCandidates,
    choose_threshold,
    cross_validate_threshold,
    describe_unmet_objective,
)
from skytally.calibrate.warnings import collect_warnings, format_floor_advice
from skytally.common import clock
from skytally.common.errors import CheckFailedError, InputError
from skytally.common.names import format_names, is_person_class
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.datasets.settings import check_unlisted_images
from skytally.detector.detector import Detector
from skytally.evaluate.grouping import FlightSet
from skytally.evaluate.inference import DatasetInference, open_detector, run_inference
from skytally.evaluate.join import check_classes_agree, check_undetectable_classes, choose_classes
from skytally.metrics import platt_scaling
from skytally.metrics.boxes import compute_area
from skytally.metrics.matcher import match_batch
from skytally.metrics.requirement import (
    compute_equivalent_rate,
    compute_false_positive_limit,
    compute_required_ratio,
    describe_omitted_frames,
)
from skytally.metrics.size_recall import bin_recall_by_size, compute_input_scale
from skytally.schema.calibration import Calibration, ClassCalibration, Pipeline, SizeBin
from skytally.schema.summary import Metrics

logger = logging.getLogger(__name__)

MAX_IMAGE_DIGESTS = 64
"""This sample detects 5% of the validation images with 96% probability. Each flight transmits it."""


def calibrate(settings: CalibrateSettings, progress: ProgressCallback = ignore_progress) -> Study:
    """Select and test a threshold for each class. No output file is written: see `outputs.save_study`.

    Raises CheckFailedError if a class cannot meet its objective, and InputError for invalid input.
    """
    _check_settings(settings)
    detector = open_detector(settings.detector)
    partitions = read_flights(settings, detector.class_map)
    validation, test = partitions["validation"], partitions.get("test")
    if omitted_count := validation.dataset.omitted_frame_count:
        raise InputError(
            f"{settings.labels}: no threshold was chosen. {describe_omitted_frames(omitted_count)}"
        )
    classes = choose_classes(
        validation.dataset, detector.classes, settings.detector.classes, detector.class_map
    )
    if unknown_classes := [name for name in settings.class_objectives if name not in classes]:
        raise InputError(
            f"an objective is set for {unknown_classes[0]!r}, but the classes are {format_names(classes)}"
        )
    if not settings.detector.classes:
        _check_people_are_detectable(validation, classes)
    validation_inference = run_inference(detector, validation.dataset, progress)
    check_classes_agree(validation_inference.batch, classes, settings.matching, validation.dataset)

    candidates = _collect_candidates(validation, validation_inference, classes, settings)
    class_counts = Counter(map(settings.get_objective, candidates))
    objectives = {
        name: (settings.get_objective(name), class_counts[settings.get_objective(name)])
        for name in candidates
    }
    curves = {name: class_candidates.compute_curve() for name, class_candidates in candidates.items()}
    if failures := [
        f"{name}: {reason}."
        for name in curves
        if (reason := describe_unmet_objective(curves[name], *objectives[name]))
    ]:
        advice = "Relax the objective, exclude a class with --classes, or use --tile-px for small objects."
        if floor := detector.pipeline.floor:
            advice += f" Scores below the floor of {floor:g} were not considered. "
            advice += format_floor_advice(settings, floor)
        raise CheckFailedError(
            "\n".join(["the objective cannot be met on the validation flights.", *failures, advice])
        )
    thresholds = {name: choose_threshold(curves[name], *objectives[name]) for name in curves}
    logger.debug("Thresholds selected on %d validation flights: %s", len(validation.names), thresholds)
    scored_validation = score_partition("validation", validation, validation_inference, thresholds, settings)
    calibration = _build_calibration(settings, detector, scored_validation, candidates)

    scored_test, notes = (
        None,
        [*detector.notes, *check_undetectable_classes(validation_inference.batch, detector.classes)],
    )
    if test:
        choose_classes(
            test.dataset, list(thresholds), (), {}
        )  # raises if the labels have none of these classes
        test_inference = run_inference(detector, test.dataset, progress)
        notes += check_image_leakage(validation_inference, test_inference, progress)
        notes += check_undetectable_classes(
            test_inference.batch, [*detector.classes, *validation.dataset.classes]
        )
        scored_test = score_partition("test", test, test_inference, thresholds, settings)
    requested_classes = classes if settings.detector.classes else detector.classes
    absent_classes = [name for name in requested_classes if name not in thresholds]
    return Study(
        settings=settings,
        model=detector.name,
        calibration=calibration,
        training=partitions.get("training"),
        validation=scored_validation,
        test=scored_test,
        candidates=candidates,
        leave_one_out_results={
            name: cross_validate_threshold(candidates[name], validation.names, *objectives[name])
            for name in curves
        },
        notes=notes + collect_warnings(settings, calibration, scored_validation, scored_test, absent_classes),
    )


def _check_settings(settings: CalibrateSettings) -> None:
    check_unlisted_images(settings.unlisted_images)
    if not 0 <= settings.margin <= 1:
        raise InputError(f"margin must be between 0 and 1, got {settings.margin:g}")
    if not 1 <= (factor := settings.false_positive_factor) < math.inf:
        raise InputError(f"false_positive_factor must be finite and at least 1, got {factor:g}")
    if (limit := settings.max_false_positives_per_frame) is not None:
        if not 0 <= limit < math.inf:
            raise InputError(f"max_false_positives_per_frame must be finite and at least 0, got {limit:g}")
        if settings.require_precision is not None:
            raise InputError("give --max-false-positives-per-frame or --require-precision, not both")


def _check_people_are_detectable(validation: FlightSet, classes: list[str]) -> None:
    """Raise InputError if `validation` has labelled people of a class that is not in `classes`."""
    labelled = {box.name for image in validation.dataset.images for box in image.boxes if not box.ignore}
    if names := sorted(filter(is_person_class, labelled.difference(classes))):
        raise InputError(
            f"{validation.dataset.path}: the detector has no class for the people labelled "
            f"{format_names(names)}, so a flight would never alert on them. Name the detector's class, "
            f"as in --map {names[0]}=person, or exclude them with --classes {','.join(classes)}"
        )


def _compute_limit(settings: CalibrateSettings, metrics: Metrics, frame_count: int) -> float:
    """Return the false-positive limit per frame of a class with these validation `metrics`."""
    if settings.max_false_positives_per_frame is not None:
        return settings.max_false_positives_per_frame
    if settings.require_precision is not None:
        validated_precision = metrics.tp / (metrics.tp + metrics.fp)
        precision = compute_required_ratio(validated_precision, settings.margin, settings.require_precision)
        return compute_equivalent_rate(precision, metrics.tp, frame_count)
    return compute_false_positive_limit(metrics.fp / frame_count, settings.false_positive_factor, frame_count)


def _compute_crew_capacity(settings: CalibrateSettings, classes: list[str]) -> float | None:
    """Sum the distinct alert budgets: classes with the same budget share it."""
    budgets = {
        objective for objective in map(settings.get_objective, classes) if isinstance(objective, AlertBudget)
    }
    return sum(budget.false_alerts_per_minute for budget in budgets) if budgets else None


def _collect_candidates(
    validation: FlightSet, inference: DatasetInference, classes: list[str], settings: CalibrateSettings
) -> dict[str, ClassCandidates]:
    batch = inference.batch.select_classes(classes)
    present_classes = [
        name for name, object_count in zip(classes, batch.count_objects(), strict=True) if object_count
    ]
    if not present_classes:
        raise InputError(
            f"{settings.labels}: the validation flights ({format_names(validation.names)}) contain no "
            "labelled "
            f"{format_names(classes)}, so no threshold can be chosen"
        )
    matches, flight_indices = match_batch(batch, settings.matching), validation.flight_indices
    return {
        name: ClassCandidates.from_matches(batch, matches, name, flight_indices) for name in present_classes
    }


def _compute_recall_by_size(
    validation: ScoredPartition, pipeline: Pipeline, class_index: int
) -> list[SizeBin]:
    """Bin the labelled objects of `class_index` by their size at the model's input."""
    batch, truth = validation.alerts, validation.alerts.truth
    scales = np.array([compute_input_scale(pipeline, size) for size in validation.inference.image_sizes])
    sizes_px = np.sqrt(compute_area(truth.xyxy)) * scales[batch.truth_frame]
    is_included = (truth.class_id == class_index) & ~truth.ignore
    is_found = ~validation.matches.mask_false_negatives(truth)
    return bin_recall_by_size(sizes_px[is_included], is_found[is_included])


def _build_calibration(
    settings: CalibrateSettings,
    detector: Detector,
    validation: ScoredPartition,
    candidates: dict[str, ClassCandidates],
) -> Calibration:
    classes, alerts = {}, validation.alerts.detections
    for class_index, (name, metrics) in enumerate(validation.result.scores.classes.items()):
        threshold, recall, precision = metrics.threshold, metrics.recall.value, metrics.precision.value
        assert threshold is not None and recall and precision  # a selected threshold has a true positive
        object_count = metrics.tp + metrics.fn
        classes[name] = ClassCalibration(
            threshold=threshold,
            precision=metrics.precision,
            false_positives_per_frame=metrics.false_positives_per_frame,
            recall=metrics.recall,
            mean_iou=metrics.mean_iou,
            required_precision=compute_required_ratio(precision, settings.margin, settings.require_precision),
            max_false_positives_per_frame=_compute_limit(settings, metrics, validation.alerts.frame_count),
            required_recall=compute_required_ratio(recall, settings.margin, settings.require_recall),
            reliability=platt_scaling.fit_platt_scaling(
                candidates[name].score, candidates[name].is_true_positive, object_count
            ),
            objects=object_count,
            conditions=compute_alert_conditions(alerts[alerts.class_id == class_index]),
            recall_by_size=_compute_recall_by_size(validation, detector.pipeline, class_index),
        )
    descriptions = {name: str(settings.get_objective(name)) for name in classes}
    distinct = set(descriptions.values())
    return Calibration(
        created=clock.format_utc(clock.get_utc_s()),
        pipeline=detector.pipeline,
        matching=settings.matching,
        class_map=dict(detector.class_map),
        objective=distinct.pop() if len(distinct) == 1 else "; ".join(map(": ".join, descriptions.items())),
        margin=settings.margin,
        false_positive_factor=settings.false_positive_factor,
        max_false_alerts_per_minute=_compute_crew_capacity(settings, list(classes)),
        flights=validation.flights.names,
        frames=validation.alerts.frame_count,
        image_digests=validation.flights.compute_image_digests()[:MAX_IMAGE_DIGESTS],
        classes=classes,
        conditions=validation.result.conditions,
    )
