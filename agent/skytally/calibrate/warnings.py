"""Warnings that qualify the metrics of a calibration."""

from collections.abc import Iterator
from contextlib import closing

import msgspec
import numpy as np

from skytally.calibrate.settings import CalibrateSettings
from skytally.calibrate.study import ScoredPartition
from skytally.common.files import compute_sha256
from skytally.common.names import format_names
from skytally.evaluate.cache import PERSISTENT_KEY_PREFIX, KeyValueCache
from skytally.metrics.jackknife import MIN_FLIGHTS
from skytally.metrics.requirement import describe_omitted_frames, get_false_positive_limit
from skytally.schema.calibration import Calibration

MIN_OBJECT_COUNT = 30
_MIN_MEDIAN_FRAME_COUNT = 3
_FLOOR_TOLERANCE = 0.01
_MAX_FLOOR_RATIO = 2


def collect_warnings(
    settings: CalibrateSettings,
    calibration: Calibration,
    validation: ScoredPartition,
    test: ScoredPartition | None,
    absent_classes: list[str],
) -> list[str]:
    """Return the distinct warnings for `calibration`, and record its thresholds as tested on `test`.

    `absent_classes` are the requested classes that have no labelled object in `validation`.
    """
    notes = []
    for partition in filter(None, (validation, test)):
        notes += [*partition.flights.dataset.notes, *partition.inference.notes]
    if test and (omitted_count := test.result.omitted_frames):
        notes.append(
            f"Test flights: {describe_omitted_frames(omitted_count)} "
            "Their false-positive counts cover the listed images only."
        )
    if absent_classes:
        notes.append(
            f"The validation flights contain no {format_names(absent_classes, 6)}: "
            "no threshold, so no alert in flight."
        )
    notes += _check_score_floor(settings, calibration, validation)
    notes += _check_flight_counts(validation)
    for partition in filter(None, (validation, test)):
        notes += [*_check_object_counts(partition), *_check_flight_recalls(calibration, partition)]
    notes += _check_requirement_settings(settings, calibration)
    if test is None:
        notes.append("No test flight was given. These metrics come from the validation flights.")
    elif (threshold_count := _record_tested_thresholds(calibration, test)) > 1:
        notes.append(
            f"These test flights have now been scored at {threshold_count} sets of thresholds "
            "for this pipeline. "
            "Selecting among them by the test metrics would make them validation flights."
        )
    return list(dict.fromkeys(notes))


def _check_score_floor(
    settings: CalibrateSettings, calibration: Calibration, validation: ScoredPartition
) -> Iterator[str]:
    """Warn of a threshold that the score floor may have determined instead of the objective.

    It is within _FLOOR_TOLERANCE of the floor, or is the lowest candidate score and at most twice the floor.
    """
    floor, batch = calibration.pipeline.floor, validation.inference.batch
    for name, entry in calibration.classes.items():
        scores = batch.detections.score[batch.detections.class_id == batch.classes.index(name)]
        accepts_all = entry.threshold <= min(scores.min(), _MAX_FLOOR_RATIO * floor)
        if accepts_all or entry.threshold <= floor + _FLOOR_TOLERANCE:
            yield (
                f"{name}: the threshold of {entry.threshold:g} is at the score floor of {floor:g}. "
                "Nearly every candidate is an alert, and lower scores were not considered. "
                f"{format_floor_advice(settings, floor)}"
            )


def format_floor_advice(settings: CalibrateSettings, floor: float) -> str:
    """Say how to obtain candidates that score below the pipeline's `floor`."""
    if floor > settings.detector.floor:
        return "The model itself drops them: export it without NMS, or with a lower score threshold."
    return "A lower --floor includes them." if floor else "Use tiles or a better model."


def _check_flight_counts(validation: ScoredPartition) -> Iterator[str]:
    result = validation.result
    flight_counts = {
        name: sum(
            1 for scores in result.flights.values() if scores.classes[name].tp + scores.classes[name].fn
        )
        for name in result.scores.classes
    }
    if sparse_classes := [
        f"{name} ({count})" for name, count in flight_counts.items() if count < MIN_FLIGHTS
    ]:
        yield (
            f"Too few flights to resample by flight, which requires {MIN_FLIGHTS} that contain the class: "
            f"{format_names(sparse_classes)}. Their confidence intervals are resampled from "
            "blocks of frames, "
            "and exclude the variance between flights."
        )
    if single_flight_classes := [name for name, count in flight_counts.items() if count < 2]:
        yield (
            f"Too few flights to leave one out for {format_names(single_flight_classes)}: "
            "thresholds may not generalize."
        )
    if (
        len(result.flights) >= MIN_FLIGHTS
        and np.median(np.bincount(validation.flights.flight_indices)) < _MIN_MEDIAN_FRAME_COUNT
    ):
        yield (
            "Most flights have one or two frames. "
            "If --group-by identifies frames, every confidence interval is too narrow."
        )


def _check_object_counts(partition: ScoredPartition) -> Iterator[str]:
    object_counts = {
        name: metrics.tp + metrics.fn for name, metrics in partition.result.scores.classes.items()
    }
    if rare_classes := [
        f"{name} ({count})" for name, count in object_counts.items() if count < MIN_OBJECT_COUNT
    ]:
        yield (
            f"The {partition.role} metrics are based on fewer than {MIN_OBJECT_COUNT} labelled objects: "
            f"{format_names(rare_classes)}."
        )


def _check_flight_recalls(calibration: Calibration, partition: ScoredPartition) -> Iterator[str]:
    """Warn of flights with low recall, which the flight with the most objects can mask in pooled recall."""
    for name, entry in calibration.classes.items():
        recalls = {flight: scores.classes[name].recall for flight, scores in partition.result.flights.items()}
        failing_flights = [
            f"{flight} ({recall.value:.2f})"
            for flight, recall in recalls.items()
            if recall.high is not None and recall.high < entry.required_recall
        ]
        if failing_flights and len(recalls) > 1:
            yield (
                f"{name}: recall is below the requirement on {partition.role} flight "
                f"{format_names(failing_flights)}."
            )


def _check_requirement_settings(settings: CalibrateSettings, calibration: Calibration) -> Iterator[str]:
    for name, entry in calibration.classes.items():
        for metric, requested, required in (
            ("recall", settings.require_recall, entry.required_recall),
            ("precision", settings.require_precision, entry.required_precision),
        ):
            if requested is not None and required > round(requested, 4):
                yield f"{name}: the required {metric} is raised to {required:.3f}, half the validated value."
        if (recall := entry.recall.value) is not None and entry.required_recall > recall:
            yield f"{name}: the required recall is above the validated {recall:.3f}."
        rate = entry.false_positives_per_frame.value
        if rate is not None and get_false_positive_limit(calibration, name) < rate:
            yield f"{name}: the false-positive limit is below the validated {rate:.3g} per frame."


def _record_tested_thresholds(calibration: Calibration, test: ScoredPartition) -> int:
    """Record the thresholds of `calibration` in the cache, keyed by pipeline and test images.

    Return the largest number of distinct thresholds that this machine has tested for one class.
    """
    test_digest = compute_sha256(msgspec.json.encode((calibration.pipeline, sorted(test.inference.digests))))
    counts = []
    with closing(KeyValueCache()) as cache:
        for name, entry in calibration.classes.items():
            key = f"{PERSISTENT_KEY_PREFIX}{test_digest} {name}"
            thresholds = {*cache.get(key).split(), repr(entry.threshold).encode()}
            cache.put(key, b" ".join(thresholds))
            counts.append(len(thresholds))
    return max(counts)
