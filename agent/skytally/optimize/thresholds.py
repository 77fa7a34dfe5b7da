"""Select the score thresholds at which a candidate model's accuracy is checked.

A variant can keep its recall at one threshold and lose it at another, so the check uses the threshold that
will be flown. For each class, that is the first of:

1. the threshold that an option or a calibration of the original gives;
2. with labels, the threshold that the default objective of `calibrate` selects on the sampled frames;
3. every value of SWEEP_THRESHOLDS, because the threshold is unknown.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from skytally.calibrate.objectives import RecallTarget
from skytally.calibrate.threshold_selection import ClassCandidates, choose_threshold
from skytally.common.names import format_names
from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.matcher import match_batch
from skytally.optimize.accuracy_gate import PSEUDO_LABEL_THRESHOLD_FACTOR
from skytally.optimize.frame_sample import FrameSample
from skytally.schema.calibration import Matching

SWEEP_THRESHOLDS = (0.25, 0.1, 0.5)


@dataclass(frozen=True)
class CheckedThresholds:
    operating_points: list[dict[str, float]]
    """Thresholds by class. A candidate must pass at each entry; the report's metrics are for the first."""
    notes: list[str]


def select_thresholds(
    known_thresholds: Mapping[str, float],
    classes: list[str],
    min_score: float,
    sample: FrameSample,
    baseline_detections: Sequence[Detections],
) -> CheckedThresholds:
    """Complete `known_thresholds` for all `classes`. The original reports no score below `min_score`."""
    notes = []
    missing_classes = [name for name in sample.labelled_classes or [] if name not in known_thresholds]
    if estimated := _estimate_thresholds(missing_classes, classes, sample, baseline_detections):
        notes.append(
            f"No threshold was given for {format_names(list(estimated))}, so accuracy is checked at the one "
            f"nearest to {RecallTarget()} in these frames. Give --threshold or --calibration to change it."
        )
    fixed = {name: max(value, min_score) for name, value in {**known_thresholds, **estimated}.items()}
    # A pseudo-label counts as detected below its threshold, where the original must still report scores.
    min_threshold = min(1.0, min_score / PSEUDO_LABEL_THRESHOLD_FACTOR)
    sweep = list(dict.fromkeys(max(value, min_threshold) for value in SWEEP_THRESHOLDS))
    if unknown_classes := [name for name in classes if name not in fixed]:
        notes.append(
            f"The flight threshold of {format_names(unknown_classes)} is unknown, so accuracy is checked at "
            f"{', '.join(f'{value:g}' for value in sorted(sweep))} only. Give --threshold or --calibration."
        )
    sweep = sweep if unknown_classes else sweep[:1]
    return CheckedThresholds([{name: fixed.get(name, value) for name in classes} for value in sweep], notes)


def _estimate_thresholds(
    class_names: list[str], classes: list[str], sample: FrameSample, detections: Sequence[Detections]
) -> dict[str, float]:
    """Return the default objective's threshold for each of `class_names` that has a true positive."""
    truths = (GroundTruth.from_label_boxes(frame.label_boxes, classes) for frame in sample.validation_frames)
    batch = FrameBatch.from_frames(classes, list(zip(detections, truths, strict=True)))
    matches, flight_indices = match_batch(batch, Matching()), np.zeros(batch.frame_count, np.int64)
    curves = {
        name: ClassCandidates.from_matches(batch, matches, name, flight_indices).compute_curve()
        for name in class_names
    }
    return {
        name: choose_threshold(curve, RecallTarget(), 1) for name, curve in curves.items() if curve.tp.any()
    }
