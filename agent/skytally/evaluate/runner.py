"""Compute every metric from labels and detections.

- Counts, the confusion matrix and frame-level metrics come from one matching, so they are consistent.
- If no option, calibration or flight sets a threshold, `DEFAULT_THRESHOLD` applies, with a note.
- Objects of a class that the detector lacks are false negatives, unless an option, a calibration or a flight
  selects other classes.
- Labels that omit empty frames give no metric that depends on false positives.
"""

from dataclasses import dataclass
from typing import get_args

import numpy as np
from msgspec import structs

from skytally.common.errors import InputError
from skytally.common.names import format_names
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.datasets.settings import check_unlisted_images
from skytally.evaluate.area_protocols import score_protocol
from skytally.evaluate.grouping import FlightSet, compute_slice_masks
from skytally.evaluate.inputs import EvaluationInput, load_inputs
from skytally.evaluate.join import (
    check_classes_agree,
    check_undetectable_classes,
    choose_classes,
    count_undetectable_objects,
)
from skytally.evaluate.result import (
    Evaluation,
    FrameLevelMetricsByClass,
    MetricsWithAp,
    ProtocolMetrics,
    SliceMetrics,
)
from skytally.evaluate.settings import DEFAULT_THRESHOLD, EvaluateSettings, ProtocolName
from skytally.metrics import jackknife
from skytally.metrics.average_precision import ApMetrics, CocoMetrics, compute_coco_metrics
from skytally.metrics.boxes import BoolArray, IntArray
from skytally.metrics.confusion import compute_confusion_matrix, compute_frame_level_metrics
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import Matches, match_batch
from skytally.metrics.requirement import (
    VerdictResult,
    check_requirements,
    describe_omitted_frames,
    withhold_false_positives,
)
from skytally.schema.calibration import Matching
from skytally.schema.summary import Metrics, MetricsByClass


@dataclass(frozen=True)
class _ScoredFrames:
    """A batch of frames, matched once at fixed thresholds, and its metrics."""

    alerts: FrameBatch
    matches: Matches
    scores: MetricsByClass
    coco: CocoMetrics

    @classmethod
    def from_batch(
        cls,
        batch: FrameBatch,
        flight_indices: IntArray,
        thresholds: list[float],
        matching: Matching,
        max_detections: int,
        omits_empty_frames: bool,
    ) -> "_ScoredFrames":
        alerts = batch.filter_by_threshold(thresholds)
        matches = match_batch(alerts, matching)
        scores = jackknife.compute_jackknife_metrics(alerts, matches, thresholds, flight_indices)
        coco = compute_coco_metrics(batch, max_detections)
        if omits_empty_frames:
            scores, coco = withhold_false_positives(scores), _withhold_average_precision(coco)
        return cls(alerts, matches, scores, coco)

    def to_slice_metrics(self) -> SliceMetrics:
        classes = {
            name: _add_average_precision(metrics, self.coco.classes[name])
            for name, metrics in self.scores.classes.items()
        }
        overall = _add_average_precision(self.scores.overall, self.coco.overall)
        return SliceMetrics(
            frames=self.alerts.frame_count,
            labelled_frames=self.alerts.frame_count,
            overall=overall,
            classes=classes,
        )


@dataclass(frozen=True)
class EvaluatedFrames:
    """An evaluation with the data that it was computed from."""

    evaluation: Evaluation
    batch: FrameBatch
    """The scored classes, with the detections of every score."""
    flights: FlightSet
    thresholds: dict[str, float]
    matching: Matching


def evaluate(settings: EvaluateSettings, progress: ProgressCallback = ignore_progress) -> Evaluation:
    """Load the labels and detections of `settings` and score them. Raises InputError for invalid input."""
    return evaluate_frames(settings, progress).evaluation


def evaluate_frames(settings: EvaluateSettings, progress: ProgressCallback) -> EvaluatedFrames:
    """Run `evaluate`, and also return the frames that it scored."""
    if settings.flights and not settings.group_by:
        raise InputError("--flights needs --group-by, the key that identifies an image's flight")
    if settings.threshold is not None and not 0 <= settings.threshold <= 1:
        raise InputError(f"threshold must be between 0 and 1, got {settings.threshold:g}")
    if unknown := [name for name in settings.protocols if name not in get_args(ProtocolName)]:
        raise InputError(
            f"unknown protocol {unknown[0]!r}; the protocols are {format_names(get_args(ProtocolName))}"
        )
    check_unlisted_images(settings.unlisted_images)
    inputs = load_inputs(settings, progress)
    detection_set, matching = inputs.detection_set, _resolve_matching(settings, inputs)
    flights, batch = _select_flights(settings, inputs)
    classes, thresholds = _resolve_class_thresholds(settings, inputs)
    check_classes_agree(batch, classes, matching, detection_set.dataset)
    notes = [
        *detection_set.dataset.notes,
        *detection_set.notes,
        *check_undetectable_classes(batch, detection_set.classes, classes),
    ]
    batch = batch.select_classes(classes)
    omitted_count = flights.dataset.omitted_frame_count
    scoring_arguments = thresholds, matching, settings.max_detections, omitted_count > 0

    def score_slice(frame_mask: BoolArray) -> SliceMetrics:
        return _ScoredFrames.from_batch(
            batch.select_frames(frame_mask), flights.flight_indices[frame_mask], *scoring_arguments
        ).to_slice_metrics()

    scored_frames = _ScoredFrames.from_batch(batch, flights.flight_indices, *scoring_arguments)
    alerts, matches = scored_frames.alerts, scored_frames.matches
    result = _check_verdict(scored_frames.scores, settings, inputs, flights)
    protocols: dict[str, ProtocolMetrics] = {
        name: score_protocol(name, alerts, progress) for name in settings.protocols
    }
    frame_level = None
    if omitted_count:
        protocols = {name: _withhold_protocol_precision(metrics) for name, metrics in protocols.items()}
        if not inputs.flight_id:  # for a flight log, the label index adds this note
            notes.append(describe_omitted_frames(omitted_count))
        notes.append("FP and the confusion matrix count the listed images only.")
    else:
        class_counts = {
            name: compute_frame_level_metrics(alerts, matches, class_index)
            for class_index, name in enumerate(classes)
        }
        frame_level = FrameLevelMetricsByClass(compute_frame_level_metrics(alerts, matches), class_counts)
    evaluation = Evaluation(
        **structs.asdict(
            structs.replace(
                scored_frames.to_slice_metrics(),
                frames=alerts.frame_count + detection_set.unlabelled_frame_count,
            )
        ),
        flight_id=inputs.flight_id,
        verdict=result.verdict,
        reason=result.reason,
        failures=list(result.failures),
        omitted_frames=omitted_count,
        ap50=scored_frames.coco.overall.ap50,
        ap50_95=scored_frames.coco.overall.ap50_95,
        labels=f"{settings.labels.name} ({detection_set.dataset.format})",
        detections=detection_set.source,
        matching=str(matching),
        coco=scored_frames.coco,
        confusion=compute_confusion_matrix(alerts, matches, matching),
        frame_level=frame_level,
        slices={
            key: {
                value: score_slice(frame_mask)
                for value, frame_mask in compute_slice_masks(flights.dataset, key).items()
            }
            for key in progress(settings.slice_by, len(settings.slice_by), "Slicing")
        },
        protocols=protocols,
        notes=notes + _collect_warnings(settings, inputs, scored_frames, classes),
    )
    return EvaluatedFrames(evaluation, batch, flights, dict(zip(classes, thresholds, strict=True)), matching)


def _withhold_average_precision(coco: CocoMetrics) -> CocoMetrics:
    fields = dict.fromkeys(("ap50", "ap75", "ap50_95", "ap_small", "ap_medium", "ap_large"))
    classes = {name: structs.replace(averages, **fields) for name, averages in coco.classes.items()}
    return structs.replace(coco, overall=structs.replace(coco.overall, **fields), classes=classes)


def _withhold_protocol_precision(metrics: ProtocolMetrics) -> ProtocolMetrics:
    classes = {
        name: structs.replace(score, precision=None, f1=None) for name, score in metrics.classes.items()
    }
    return ProtocolMetrics(metrics.name, structs.replace(metrics.overall, precision=None, f1=None), classes)


def _add_average_precision(metrics: Metrics, ap_metrics: ApMetrics) -> MetricsWithAp:
    return MetricsWithAp(**structs.asdict(metrics), ap50=ap_metrics.ap50, ap50_95=ap_metrics.ap50_95)


def _resolve_matching(settings: EvaluateSettings, inputs: EvaluationInput) -> Matching:
    if settings.matching and inputs.calibration and settings.matching != inputs.calibration.matching:
        raise InputError(
            f"the calibration's metrics are valid for {inputs.calibration.matching}, "
            f"not for {settings.matching}; give --threshold to score without it"
        )
    return settings.matching or inputs.matching or Matching()


def _select_flights(settings: EvaluateSettings, inputs: EvaluationInput) -> tuple[FlightSet, FrameBatch]:
    dataset, batch = inputs.detection_set.dataset, inputs.detection_set.batch
    if not settings.group_by:
        return FlightSet(dataset, [""] * batch.frame_count), batch
    all_flights = FlightSet.from_dataset(dataset, settings.group_by)
    selected = all_flights.select_flights(settings.flights)
    return selected, batch.select_frames(np.isin(all_flights.image_flight_names, selected.names))


def _resolve_class_thresholds(
    settings: EvaluateSettings, inputs: EvaluationInput
) -> tuple[list[str], list[float]]:
    """Return the classes to score and the threshold of each."""
    detection_set, requested = inputs.detection_set, settings.detector.classes
    classes = choose_classes(detection_set.dataset, detection_set.classes, requested, inputs.class_map)
    if not requested and not inputs.thresholds:
        classes += count_undetectable_objects(detection_set.batch, detection_set.classes)
    if settings.threshold is not None:
        if settings.threshold < detection_set.min_score:
            raise InputError(
                f"{detection_set.source} kept no score below {detection_set.min_score:g}, "
                f"so it cannot be scored at --threshold {settings.threshold:g}"
            )
        return classes, [settings.threshold] * len(classes)
    if not inputs.thresholds:
        return classes, [max(DEFAULT_THRESHOLD, detection_set.min_score)] * len(classes)
    calibrated = [name for name in classes if name in inputs.thresholds]
    if not calibrated or (requested and calibrated != classes):
        missing = format_names([name for name in classes if name not in calibrated])
        raise InputError(f"the calibration has no threshold for {missing}; give --threshold instead")
    return calibrated, [inputs.thresholds[name] for name in calibrated]


def _check_verdict(
    scores: MetricsByClass, settings: EvaluateSettings, inputs: EvaluationInput, flights: FlightSet
) -> VerdictResult:
    if inputs.no_verdict_reason:
        return VerdictResult("unknown", inputs.no_verdict_reason)
    calibration = inputs.calibration
    if calibration is None:
        return VerdictResult("unknown", "There is no calibration to compare these metrics with.")
    result = check_requirements(scores, calibration, flights.dataset.omitted_frame_count)
    if result.verdict != "ok":
        return result
    reason = result.reason
    if validation_flights := flights.find_shared_names(calibration.flights):
        return VerdictResult(
            "unknown",
            f"{reason} But flight {format_names(validation_flights)} was used to choose the thresholds.",
        )
    if not set(calibration.image_digests).isdisjoint(flights.compute_image_digests()):
        return VerdictResult("unknown", f"{reason} But the labels include images that chose the thresholds.")
    unlabelled = [name for name in calibration.classes if name not in scores.classes]
    if unlabelled and not settings.detector.classes:
        return VerdictResult("unknown", f"{reason} But {format_names(unlabelled)} was not evaluated.")
    if not (settings.group_by or calibration.image_digests):
        reason += " With --group-by, it is also checked that these flights did not choose the thresholds."
    return VerdictResult("ok", reason)


def _collect_warnings(
    settings: EvaluateSettings, inputs: EvaluationInput, scored_frames: _ScoredFrames, classes: list[str]
) -> list[str]:
    notes, detection_set = [], inputs.detection_set
    if settings.threshold is None and not inputs.thresholds:
        notes.append(
            f"With no --threshold or --calibration, counts are at "
            f"{scored_frames.scores.overall.threshold:g}. AP and AR use every score."
        )
    shared = choose_classes(
        detection_set.dataset, detection_set.classes, settings.detector.classes, inputs.class_map
    )
    if uncalibrated := [name for name in shared if name not in classes]:
        notes.append(
            f"The calibration has no threshold for {format_names(uncalibrated)}: no metric counts them."
        )
    if excess_count := scored_frames.coco.detections_over_limit:
        notes.append(
            f"AP and AR exclude {excess_count:,} detections beyond the top "
            f"{scored_frames.coco.max_detections} per class and frame, as COCO does; "
            "--max-detections raises the limit."
        )
    return notes
