"""Compute what a threshold achieves on a set of flights, in the terms of the objective that selected it."""

from dataclasses import dataclass

from skytally.calibrate.objectives import AlertBudget, BestF, LeastCost, PrecisionFloor, RecallTarget
from skytally.calibrate.study import ScoredPartition, Study
from skytally.metrics.counts import compute_ratio

_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ObjectiveValue:
    """One quantity that an objective constrains or optimizes."""

    name: str
    value: float | None
    target_text: str
    is_violated: bool = False


def compute_objective_values(
    study: Study, partition: ScoredPartition, class_name: str
) -> list[ObjectiveValue]:
    """Return the quantities of the objective of `class_name` on `partition`.

    A quantity that depends on false positives is None if the labels omit empty frames.
    """
    scores = partition.result.scores
    metrics, has_false_positives = scores.classes[class_name], not partition.result.omitted_frames
    tp, fp, fn = metrics.tp, metrics.fp, metrics.fn

    def divide_false_positive_term(numerator: float, denominator: float) -> float | None:
        return compute_ratio(numerator, denominator) if has_false_positives else None

    recall = compute_ratio(tp, tp + fn)
    maximized_recall = ObjectiveValue("Recall", recall, "maximum")
    match objective := study.settings.get_objective(class_name):
        case RecallTarget():
            return [_check_minimum("Recall", recall, objective.recall)]
        case PrecisionFloor():
            precision = divide_false_positive_term(tp, tp + fp)
            return [_check_minimum("Precision", precision, objective.precision), maximized_recall]
        case BestF(beta=beta):
            f_score = divide_false_positive_term((1 + beta**2) * tp, beta**2 * (tp + fn) + tp + fp)
            return [ObjectiveValue(f"F{beta:g}", f_score, "maximum")]
        case LeastCost():
            cost = divide_false_positive_term(objective.miss * fn + objective.false_alarm * fp, scores.frames)
            no_alert_cost = compute_ratio(objective.miss * (tp + fn), scores.frames)
            is_violated = bool(cost and cost >= (no_alert_cost or 0))
            return [
                ObjectiveValue("Cost per frame", cost, "minimum", is_violated),
                ObjectiveValue("Cost per frame of never alerting", no_alert_cost, ""),
            ]
        case AlertBudget():
            objectives = list(map(study.settings.get_objective, study.candidates))
            budget = objective.false_alerts_per_minute / objectives.count(objective)
            rate = divide_false_positive_term(fp * objective.frames_per_s * 60, scores.frames)
            is_violated = rate is not None and rate > budget + _TOLERANCE
            return [
                ObjectiveValue("False alerts per minute", rate, f"≤ {budget:.3g}", is_violated),
                maximized_recall,
            ]
    return [ObjectiveValue("Recall", recall, "")]


def _check_minimum(name: str, value: float | None, minimum: float) -> ObjectiveValue:
    return ObjectiveValue(name, value, f"≥ {minimum:g}", value is not None and value < minimum - _TOLERANCE)
