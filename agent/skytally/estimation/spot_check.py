"""A spot check, and the outcome of matching its candidates to its label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skytally.estimation.score_model import BIN_COUNT, PICK_COLUMN, THRESHOLD_BIN
from skytally.metrics.boxes import FloatArray, IntArray
from skytally.metrics.matcher import match_frame
from skytally.schema.records import Candidate, FlightHeader, LabelBox

TP_COLUMNS = slice(0, BIN_COUNT)
FP_COLUMNS = slice(BIN_COUNT, 2 * BIN_COUNT)
OBJECT_COLUMN, IOU_SUM_COLUMN, IOU_COUNT_COLUMN, OUTCOME_WIDTH = range(2 * BIN_COUNT, 2 * BIN_COUNT + 4)
"""The columns of an outcome, which has one row per class. True and false positives are by score bin."""

_IOU_STEP = 2.0**-32
"""IoU is quantized to this step, so sums are exact and independent of their order."""


@dataclass(slots=True)
class SpotCheck:
    """A sampled frame: its position in the flight, its inclusion probability and its outcome."""

    cumulative_counts: IntArray
    """The count vector of the flight up to and including this frame."""
    frame_counts: IntArray
    """The count vector of this frame alone."""
    inclusion_probability: float
    outcome: FloatArray | None = None
    """None until it is labelled, and when the crew cannot tell."""

    @property
    def pick_number(self) -> int:
        """The position among the flight's picks, from 1."""
        return int(self.cumulative_counts[PICK_COLUMN])


def match_spot_check(
    candidates: Sequence[Candidate], label_boxes: Sequence[LabelBox], flight: FlightHeader, edges: FloatArray
) -> FloatArray:
    """Match one frame and return its outcome. `edges` holds each class's score bin edges."""
    frame = match_frame(flight, candidates, label_boxes, thresholds=edges[:, 0])
    detections, truth, matches = frame.detections, frame.truth, frame.matches
    bin_index = (detections.score[:, None] >= edges[detections.class_id]).sum(axis=1)
    iou = np.rint(matches.iou / _IOU_STEP) * _IOU_STEP
    outcome = np.zeros((len(flight.classes), OUTCOME_WIDTH))
    np.add.at(outcome, (detections.class_id, TP_COLUMNS.start + bin_index), matches.is_true_positive)
    np.add.at(outcome, (detections.class_id, FP_COLUMNS.start + bin_index), matches.is_false_positive)
    has_iou = frame.has_iou & (bin_index >= THRESHOLD_BIN)
    np.add.at(outcome[:, IOU_SUM_COLUMN], detections.class_id, iou * has_iou)
    np.add.at(outcome[:, IOU_COUNT_COLUMN], detections.class_id, has_iou)
    np.add.at(outcome[:, OBJECT_COLUMN], truth.class_id[~truth.ignore], 1)
    return outcome


def count_outcomes(outcomes: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the true positives, false positives and false negatives at the flight's thresholds."""
    true_positives = outcomes[..., TP_COLUMNS][..., THRESHOLD_BIN:].sum(-1)
    return (
        true_positives,
        outcomes[..., FP_COLUMNS][..., THRESHOLD_BIN:].sum(-1),
        outcomes[..., OBJECT_COLUMN] - true_positives,
    )
