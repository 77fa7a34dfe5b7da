"""Objectives for threshold selection. Of equally good thresholds, the highest is selected."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from skytally.metrics.boxes import BoolArray, FloatArray
from skytally.metrics.counts import PrCurve

DEFAULT_RECALL = 0.9
_TOLERANCE = 1e-12  # 0.7 × 10 objects must not round up to more than 7


@dataclass(frozen=True)
class OperatingPoint:
    index: int
    """The index in the curve. If the objective is not met, that of the nearest point."""
    reached: bool = True


class Objective(ABC):
    """A criterion for selecting a threshold.

    Its `str` is stored as the calibration's `objective` and parsed by a migration, so it must not change.
    """

    @abstractmethod
    def choose_operating_point(self, curve: PrCurve, class_count: int) -> OperatingPoint:
        """Select a point on a `curve` that has a true positive; `class_count` classes share the objective."""

    def format_cost(self, curve: PrCurve, index: int) -> str:
        """Describe the false-positive cost of the point at `index` of `curve`."""
        return f"{curve.fp[index]:,} false positives ({curve.fp[index] / curve.frame_count:.3g} per frame)"


@dataclass(frozen=True)
class RecallTarget(Objective):
    """The highest threshold whose recall is at least `recall`."""

    recall: float = DEFAULT_RECALL

    def choose_operating_point(self, curve: PrCurve, class_count: int) -> OperatingPoint:
        feasible = (curve.recall >= self.recall - _TOLERANCE) & (curve.tp > 0)
        return (
            OperatingPoint(int(feasible.argmax()))
            if feasible.any()
            else OperatingPoint(int(curve.tp.argmax()), reached=False)
        )

    def __str__(self) -> str:
        return f"recall of at least {self.recall:g}"


@dataclass(frozen=True)
class PrecisionFloor(Objective):
    """The highest recall at a precision of at least `precision`."""

    precision: float

    def choose_operating_point(self, curve: PrCurve, class_count: int) -> OperatingPoint:
        return _maximize_recall(
            curve, curve.precision >= self.precision - _TOLERANCE, proximity=curve.precision
        )

    def __str__(self) -> str:
        return f"the best recall at a precision of at least {self.precision:g}"


@dataclass(frozen=True)
class BestF(Objective):
    """The highest F-beta score. A `beta` above 1 favours recall."""

    beta: float = 1.0

    def choose_operating_point(self, curve: PrCurve, class_count: int) -> OperatingPoint:
        return OperatingPoint(int(curve.compute_f_score(self.beta).argmax()))

    def __str__(self) -> str:
        return f"the best F{self.beta:g}"


@dataclass(frozen=True)
class LeastCost(Objective):
    """The lowest total cost, at `miss` per false negative and `false_alarm` per false positive."""

    miss: float
    false_alarm: float = 1.0

    def choose_operating_point(self, curve: PrCurve, class_count: int) -> OperatingPoint:
        saving = self.miss * curve.tp - self.false_alarm * curve.fp
        index = int(np.where(curve.tp > 0, saving, -np.inf).argmax())
        return OperatingPoint(index, reached=bool(saving[index] > 0))

    def __str__(self) -> str:
        return (
            f"the least cost, below that of never alerting, at {self.miss:g} a miss "
            f"and {self.false_alarm:g} a false alarm"
        )


@dataclass(frozen=True)
class AlertBudget(Objective):
    """The highest recall within `false_alerts_per_minute`, at a frame rate of `frames_per_s`.

    Every false positive counts as an alert. In flight, detections at one location merge, so this is an upper
    bound on the alerts that the crew receives.
    """

    false_alerts_per_minute: float
    frames_per_s: float

    def choose_operating_point(self, curve: PrCurve, class_count: int) -> OperatingPoint:
        rate = self._compute_alerts_per_minute(curve)
        return _maximize_recall(
            curve, rate <= self.false_alerts_per_minute / class_count + _TOLERANCE, proximity=-rate
        )

    def format_cost(self, curve: PrCurve, index: int) -> str:
        return f"{self._compute_alerts_per_minute(curve)[index]:.3g} false alerts a minute"

    def _compute_alerts_per_minute(self, curve: PrCurve) -> FloatArray:
        return curve.fp / curve.frame_count * self.frames_per_s * 60

    def __str__(self) -> str:
        return (
            f"the best recall within {self.false_alerts_per_minute:g} false alerts a minute "
            f"at {self.frames_per_s:g} frames a second, shared equally by the classes with that aim"
        )


def _maximize_recall(curve: PrCurve, feasible: BoolArray, proximity: FloatArray) -> OperatingPoint:
    """Select the feasible point of highest recall, or failing that the point of highest `proximity`."""
    has_true_positive = curve.tp > 0
    reached = bool((feasible & has_true_positive).any())
    if not reached:
        feasible = proximity == proximity[has_true_positive].max()
    return OperatingPoint(int(np.where(feasible, curve.tp, -1).argmax()), reached)
