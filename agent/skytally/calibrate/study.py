"""A calibration together with its validation and test results."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct, structs

from skytally.calibrate.conditions import compute_frame_conditions
from skytally.calibrate.settings import CalibrateSettings
from skytally.calibrate.threshold_selection import ClassCandidates, LeaveOneOutResult
from skytally.common.names import format_names
from skytally.evaluate.grouping import FlightSet
from skytally.evaluate.inference import DatasetInference
from skytally.evaluate.join import count_undetectable_objects
from skytally.metrics import jackknife
from skytally.metrics.confusion import ConfusionMatrix, compute_confusion_matrix
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import Matches, match_batch
from skytally.metrics.requirement import VerdictResult, check_requirements, withhold_false_positives
from skytally.schema.calibration import Calibration, Matching, ValueRange
from skytally.schema.summary import MetricsByClass, Verdict


class PartitionMetrics(Struct, frozen=True, kw_only=True):
    """The metrics of a set of flights at the selected thresholds."""

    scores: MetricsByClass
    flights: dict[str, MetricsByClass]
    confusion: ConfusionMatrix
    conditions: dict[str, ValueRange]
    omitted_frames: int
    """If it is not 0, the labels omit empty frames, and metrics that depend on false positives are None."""


@dataclass(frozen=True, kw_only=True)
class ScoredPartition:
    """The validation or test flights, with their detections matched at the selected thresholds."""

    role: str
    """`validation` or `test`."""
    flights: FlightSet
    inference: DatasetInference
    alerts: FrameBatch
    matching: Matching
    matches: Matches
    result: PartitionMetrics


@dataclass(frozen=True, kw_only=True)
class Study:
    """The result of `calibrate`: the calibration and the evidence for it."""

    settings: CalibrateSettings
    model: str
    calibration: Calibration
    training: FlightSet | None
    validation: ScoredPartition
    test: ScoredPartition | None
    candidates: dict[str, ClassCandidates]
    """Validation candidates only: a curve of the test flights would encourage tuning on them."""
    leave_one_out_results: dict[str, dict[str, LeaveOneOutResult]]
    """By class, then by flight."""
    notes: list[str]

    @property
    def partitions(self) -> list[ScoredPartition]:
        return [self.validation, self.test] if self.test else [self.validation]

    @property
    def uncovered(self) -> dict[str, int]:
        """The number of labelled objects of each class that has no threshold."""
        object_counts: Counter[str] = Counter()
        for partition in self.partitions:
            object_counts.update(
                count_undetectable_objects(partition.inference.batch, list(self.calibration.classes))
            )
        return dict(object_counts.most_common())

    @property
    def coverage_warning(self) -> str:
        """A warning that lists the labelled classes without a threshold, or "" if there are none.

        It is printed last, so that a calibration for boats is not mistaken for one that covers swimmers.
        """
        if not (descriptions := [f"{name} ({count:,})" for name, count in self.uncovered.items()]):
            return ""
        return (
            f"This calibration alerts on {format_names(self.calibration.classes)} only, "
            f"and never on these labelled objects: {format_names(descriptions)}."
        )

    @property
    def outcome(self) -> tuple[Verdict, str] | None:
        """The verdict on the test flights and its reason, or None without test flights."""
        return self.test_verdict[:2] if self.test_verdict else None

    @property
    def test_verdict(self) -> VerdictResult | None:
        """The verdict on the test flights, or None if there are none."""
        if not self.test:
            return None
        return check_requirements(self.test.result.scores, self.calibration, self.test.result.omitted_frames)

    def as_json(self) -> dict[str, object]:
        """Return the validation metrics in the schema that all commands share, then the other results."""
        outcome = self.test_verdict or VerdictResult("unknown", "No test flight was given.")
        return structs.asdict(self.validation.result.scores) | {
            "verdict": outcome.verdict,
            "reason": outcome.reason,
            "failures": list(outcome.failures),
            "calibration": self.calibration,
            "validation": self.validation.result,
            "test": self.test and self.test.result,
            "leave_one_flight_out": self.leave_one_out_results,
            "uncovered": self.uncovered,
            "notes": self.notes,
        }


def score_partition(
    role: str,
    flights: FlightSet,
    inference: DatasetInference,
    thresholds: Mapping[str, float],
    settings: CalibrateSettings,
) -> ScoredPartition:
    """Match `inference` at `thresholds`, and compute the pooled and per-flight metrics of `flights`."""
    threshold_values, flight_indices, matching = (
        list(thresholds.values()),
        flights.flight_indices,
        settings.matching,
    )
    alerts = inference.batch.select_classes(list(thresholds)).filter_by_threshold(threshold_values)
    matches = match_batch(alerts, matching)
    flight_metrics = {}
    for flight_index, name in enumerate(flights.names):
        frame_mask = flight_indices == flight_index
        flight_alerts = alerts.select_frames(frame_mask)
        flight_metrics[name] = jackknife.compute_jackknife_metrics(
            flight_alerts, match_batch(flight_alerts, matching), threshold_values, flight_indices[frame_mask]
        )
    pooled_metrics = jackknife.compute_jackknife_metrics(alerts, matches, threshold_values, flight_indices)
    if omitted_count := flights.dataset.omitted_frame_count:
        pooled_metrics = withhold_false_positives(pooled_metrics)
        flight_metrics = {name: withhold_false_positives(metrics) for name, metrics in flight_metrics.items()}
    result = PartitionMetrics(
        scores=pooled_metrics,
        omitted_frames=omitted_count,
        flights=flight_metrics,
        confusion=compute_confusion_matrix(alerts, matches, matching),
        conditions=compute_frame_conditions(flights.dataset, inference, settings.altitude_field),
    )
    return ScoredPartition(
        role=role,
        flights=flights,
        inference=inference,
        alerts=alerts,
        matching=matching,
        matches=matches,
        result=result,
    )
