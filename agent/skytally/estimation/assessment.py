"""Computes the label-dependent fields of a summary: the metrics and the verdict."""

import math

from msgspec.structs import replace

from skytally.common.names import format_names
from skytally.estimation.accumulator import CountAccumulator, WindowStatistics
from skytally.estimation.alert_rate import AlertCounts, describe_overload
from skytally.estimation.confidence_intervals import estimate_alternatives, estimate_metrics
from skytally.estimation.count_estimates import Z_95, estimate_counts, pool_classes
from skytally.estimation.expected_recall import Proportion
from skytally.estimation.reference_assessment import ReferenceAssessment
from skytally.estimation.score_model import FRAME_COLUMN, PICK_COLUMN, ScoreModel
from skytally.estimation.sequential_test import ClassRequirement, ProportionEvidence, SequentialTest
from skytally.estimation.sufficient_statistics import ClassStatistics, LabelledSums
from skytally.metrics.jackknife import compute_wilson_bound
from skytally.metrics.requirement import (
    VerdictResult,
    check_requirements,
    combine_failures,
    describe_omitted_frames,
    get_false_positive_limit,
    withhold_false_positives,
)
from skytally.schema.calibration import Calibration
from skytally.schema.records import FlightHeader
from skytally.schema.summary import Failure, Metrics, MetricsByClass, ThresholdAlternative, VerdictBasis

_DESIGN_EFFECT_SHRINKAGE = 2
"""At this many true and as many false positives, half of the observed excess design effect is applied."""
_FRAMES_PER_INDEPENDENT_LOOK = 5
"""When every frame is labelled, this many consecutive ones count as one look at a subject."""


class WindowEstimates:
    """The metrics of one window. Classes that the labels do not cover are excluded."""

    def __init__(self, flight: FlightHeader, window: WindowStatistics, omitted_frame_count: int) -> None:
        rows = zip(flight.classes, window.sums.tolist(), strict=True)
        self.statistics = {
            name: ClassStatistics.from_row(row) for name, row in rows if name not in flight.unscored
        }
        self.estimates = {name: estimate_counts(statistics) for name, statistics in self.statistics.items()}
        unlabelled_count = next(
            (round(entry.unlabelled.frame_count) for entry in self.statistics.values()), 0
        )
        frame_count = window.labelled_frames + unlabelled_count
        overall = (
            estimate_metrics(pool_classes(list(self.estimates.values())), frame_count)
            if self.estimates
            else Metrics()
        )
        scores = MetricsByClass(
            frames=frame_count,
            labelled_frames=window.labelled_frames,
            overall=overall,
            classes={
                name: estimate_metrics(estimates, frame_count) for name, estimates in self.estimates.items()
            },
        )
        self.scores = withhold_false_positives(scores) if omitted_frame_count else scores

    def build_recall_evidence(self, name: str, required: float) -> ProportionEvidence:
        """Build the evidence for testing the recall of class `name` against `required`."""
        counts, recall = self.estimates[name], self.scores.classes[name].recall
        object_count = counts.true_positives.value + counts.false_negatives.value
        return ProportionEvidence(recall, recall, required, counts.labelled.frames_with_objects, object_count)

    def bound_recall_by_frames(self, name: str) -> Metrics:
        """Return the metrics of class `name`, with a lower recall bound that takes a frame as one trial."""
        metrics, frame_count = self.scores.classes[name], self.estimates[name].labelled.frames_with_objects
        if metrics.recall.value is None:
            return metrics
        low = compute_wilson_bound(metrics.recall.value, frame_count, -1)
        return replace(metrics, recall=replace(metrics.recall, low=low))

    def list_real_recalls(self) -> dict[str, Proportion]:
        """Return the recall of each class that has a labelled subject, with a trial per independent look."""
        labelled_fraction = self.scores.labelled_frames / max(1, self.scores.frames)
        frames_per_look = 1 + (_FRAMES_PER_INDEPENDENT_LOOK - 1) * labelled_fraction
        return {
            name: Proportion(recall, frame_count / frames_per_look)
            for name, counts in self.estimates.items()
            if (recall := self.scores.classes[name].recall.value) is not None
            and (frame_count := counts.labelled.frames_with_objects)
        }

    def build_false_positive_evidence(self, name: str, limit: float) -> ProportionEvidence:
        """Build the evidence for testing the false positives per frame of class `name` against `limit`.

        Detections are counted in every frame, so the limit is equivalent to a minimum precision.
        """
        counts, metrics = self.estimates[name], self.scores.classes[name]
        allowed_count, alert_count = limit * self.scores.frames, max(counts.alerts, 1e-9)
        cluster_size = max(1.0, counts.labelled.fp_squared / max(1.0, counts.labelled.fp))
        return ProportionEvidence(
            metrics.false_positives_per_frame,
            metrics.precision,
            1 - allowed_count / alert_count if counts.alerts else 0.0,
            self.statistics[name].true_positives.check_count,
            counts.alerts,
            _compute_effective_alert_count(counts.labelled),
            tolerance=Z_95 * math.sqrt(cluster_size * allowed_count) / alert_count,
        )


def _compute_effective_alert_count(labelled: LabelledSums) -> float:
    """Return the number of labelled alerts divided by the design effect of their clustering in frames."""
    tp, fp = labelled.tp, labelled.fp
    if not (tp and fp):
        return tp + fp
    dispersion = (
        fp**2 * labelled.tp_squared - 2 * tp * fp * labelled.tp_fp_product + tp**2 * labelled.fp_squared
    )
    excess = max(0.0, dispersion / (tp * fp * (tp + fp)) - 1)
    # Shrink the design effect towards 1, as it is unreliable for small counts.
    shrinkage = 1 / (1 + (_DESIGN_EFFECT_SHRINKAGE / min(tp, fp)) ** 2)
    return (tp + fp) / (1 + excess * shrinkage)


class Assessment:
    """The estimates and the verdict for the current labels in `accumulator`."""

    def __init__(
        self, flight: FlightHeader, score_model: ScoreModel, accumulator: CountAccumulator, has_landed: bool
    ) -> None:
        self._flight, self._has_landed = flight, has_landed
        cumulative = accumulator.compute_cumulative()
        omitted_count = (
            accumulator.cumulative_counts[PICK_COLUMN] - cumulative.labelled_frames
            if flight.marks_none_empty
            else 0
        )
        self._omitted_frame_count = omitted_count
        self.cumulative = WindowEstimates(flight, cumulative, omitted_count)
        self.recent = (
            WindowEstimates(flight, accumulator.compute_recent(), omitted_count)
            if accumulator.window_start_counts[FRAME_COLUMN]
            else self.cumulative
        )
        self.alternatives = self._estimate_alternatives(score_model)
        self._test: SequentialTest | None = None
        validated = flight.calibration.classes if flight.calibration else {}
        if flight.calibration and (
            names := [name for name in self.cumulative.estimates if name in validated]
        ):
            self._test = SequentialTest(
                self._build_requirements(flight.calibration, names), accumulator.window_count, flight.window_s
            )
            self._result = self._decide_label_verdict(flight.calibration, names, self._test)
        elif validated:
            self._result = VerdictResult(
                "unknown", f"The labels say nothing of {format_names(flight.unscored)}."
            )
        else:
            reason = "This flight is uncalibrated, so there is no requirement to hold it to."
            self._result = VerdictResult("unknown", reason)

    @property
    def has_excess_false_positives(self) -> bool:
        """Whether the spot checks show the false-positive rate to be over its limit."""
        return "false_alerts" in self._result.failures

    def decide_verdict(
        self,
        reference: ReferenceAssessment,
        cumulative: AlertCounts,
        recent: AlertCounts,
        had_missed_objects: bool,
    ) -> tuple[VerdictResult, VerdictBasis | None]:
        """Return the verdict on the spot checks, the `reference` pass and the alert counts, and its basis."""
        result, basis = self._apply_reference_pass(reference)
        if result.verdict == "ok" and (objection := self._find_objection(reference, had_missed_objects)):
            result = VerdictResult("unknown", objection)
        return self._apply_alert_capacity(result, cumulative, recent), basis

    def _find_objection(self, reference: ReferenceAssessment, had_missed_objects: bool) -> str | None:
        """Describe evidence that rules out `ok` on any basis, or return None."""
        assert self._flight.calibration is not None
        validated = self._flight.calibration.classes
        if unscored := [name for name in self._flight.unscored if name in validated]:
            return f"The labelled classes pass; nothing is known of {format_names(unscored)}."
        if had_missed_objects:
            return (
                "Recall is met overall, but it was too low earlier in the flight: search that ground again."
            )
        required = {
            name: validated[name].required_recall for name in self.recent.estimates if name in validated
        }
        is_fully_labelled = (
            self._has_landed and self.recent.scores.labelled_frames == self.recent.scores.frames
        )
        for name, limit in required.items():
            if not is_fully_labelled and self.recent.build_recall_evidence(name, limit).is_below_required:
                return f"Recall for {name} looks worse than required in the latest spot checks."
        return reference.describe_recent_decline(required)

    def _apply_reference_pass(
        self, reference: ReferenceAssessment
    ) -> tuple[VerdictResult, VerdictBasis | None]:
        """Decide by `reference` the recall requirements that the spot checks leave undecided."""
        result, test, calibration = self._result, self._test, self._flight.calibration
        real_recalls = self.cumulative.list_real_recalls()
        basis: VerdictBasis | None = "spot_checks" if real_recalls else None
        is_decided = result.verdict == "ok" or "missed_objects" in result.failures
        if test is None or calibration is None or is_decided:
            return result, basis
        label_count = self.cumulative.scores.labelled_frames
        names = [name for name in self._flight.classes if name in calibration.classes]
        unscored = [name for name in names if name in self._flight.unscored]
        required = {name: calibration.classes[name].required_recall for name in names if name not in unscored}
        proven = {name for name in required if test.is_recall_met(name, label_count)}
        if failure := reference.describe_failure({n: required[n] for n in required if n not in proven}):
            failed: list[tuple[Failure, str]] = [(kind, result.reason) for kind in result.failures]
            return combine_failures([("missed_objects", failure), *failed]), "reference_pass"
        recall_result = reference.decide_recall(required, proven)
        if recall_result is None:
            if result.verdict == "unknown" and required.keys() - real_recalls and reference.status.advice:
                result = result._replace(reason=f"{result.reason} {reference.status.advice}")
            return result, basis
        if result.verdict == "degraded" or self._omitted_frame_count:
            return result, "reference_pass"
        if recall_result.verdict == "ok" and unscored:
            reason = f"{recall_result.reason} Nothing is known of {format_names(unscored)}."
            recall_result = VerdictResult("unknown", reason)
        elif recall_result.verdict == "ok":
            false_positive_test = test.select_requirements(lambda entry: entry.failure == "false_alerts")
            recall_result = false_positive_test.check_undecided(label_count) or recall_result
        return recall_result, "reference_pass"

    def _apply_alert_capacity(
        self, result: VerdictResult, cumulative: AlertCounts, recent: AlertCounts
    ) -> VerdictResult:
        """Combine `result` with the test of false alerts against the crew's capacity."""
        test, calibration = self._test, self._flight.calibration
        capacity = calibration.max_false_alerts_per_minute if calibration else None
        if test is None or capacity is None or "false_alerts" in result.failures:
            return result
        periods = [(cumulative, self.cumulative, "", test.log_threshold)]
        if not self._has_landed and recent.duration_s < cumulative.duration_s:
            periods.append((recent, self.recent, test.recent_period, test.recent_log_threshold))
        for counts, window_estimates, period, log_threshold in periods:
            rate = counts.estimate_false_rate(window_estimates.scores.overall.precision)
            if counts.compute_log_ratio(rate, capacity) >= log_threshold:
                failed: list[tuple[Failure, str]] = [(kind, result.reason) for kind in result.failures]
                return combine_failures(
                    [*failed, ("false_alerts", describe_overload(rate, capacity, period, True))]
                )
            if result.verdict == "ok" and (rate.high or 0.0) > capacity:
                result = VerdictResult("unknown", describe_overload(rate, capacity, period, False))
        return result

    def _estimate_alternatives(self, score_model: ScoreModel) -> dict[str, list[ThresholdAlternative]]:
        cumulative, flight = self.cumulative, self._flight
        alternatives = {
            name: estimate_alternatives(
                cumulative.statistics[name],
                cumulative.estimates[name],
                edges,
                flight.pipeline.floor,
                cumulative.scores.frames,
            )
            for name, edges in zip(flight.classes, score_model.edges, strict=True)
            if name in cumulative.estimates and cumulative.scores.labelled_frames
        }
        if self._omitted_frame_count:
            return {
                name: [replace(row, precision=None, false_positives_per_frame=None) for row in rows]
                for name, rows in alternatives.items()
            }
        return alternatives

    def _build_requirements(self, calibration: Calibration, names: list[str]) -> list[ClassRequirement]:
        requirements, periods = [], (self.cumulative, self.recent)
        for name in names:
            required = calibration.classes[name].required_recall
            evidence = (period.build_recall_evidence(name, required) for period in periods)
            requirements.append(ClassRequirement("missed_objects", name, required, *evidence))
            if not self._omitted_frame_count:
                limit = get_false_positive_limit(calibration, name)
                evidence = (period.build_false_positive_evidence(name, limit) for period in periods)
                requirements.append(ClassRequirement("false_alerts", name, limit, *evidence))
        return requirements

    def _decide_label_verdict(
        self, calibration: Calibration, names: list[str], test: SequentialTest
    ) -> VerdictResult:
        scores = self.cumulative.scores
        if self._has_landed and scores.labelled_frames == scores.frames > 0:
            classes = {name: self.cumulative.bound_recall_by_frames(name) for name in names}
            result = check_requirements(replace(scores, classes=classes), calibration)
            # A failure in the last window alone is shown by the sequential test.
            failed = [(kind, reason) for kind, reason in test.find_failures() if kind not in result.failures]
            if failed:
                result = combine_failures([*((kind, result.reason) for kind in result.failures), *failed])
        else:
            result = test.decide_verdict(scores.labelled_frames)
        if self._omitted_frame_count and result.verdict != "degraded":
            return VerdictResult("unknown", describe_omitted_frames(self._omitted_frame_count))
        return result
