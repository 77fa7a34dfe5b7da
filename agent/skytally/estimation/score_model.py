"""Expected object counts from the detector's scores alone.

- Candidates are counted in score bins. The bin edges are the flight's threshold and the alternative
  thresholds that a summary reports.
- Probabilities are integer thousandths, so sums over a flight are exact and identical on every machine.
- Without a calibration, a score is used as a probability.

A count vector is a flat list of these counts. Count vectors are additive: the difference between two
cumulative ones is the count vector of the frames between them.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from skytally.metrics.boxes import FloatArray, IntArray
from skytally.metrics.platt_scaling import calibrate_scores
from skytally.schema.calibration import PlattParameters
from skytally.schema.records import Candidate, FlightHeader

THRESHOLD_OFFSETS = (-0.2, -0.1, 0.0, 0.1, 0.2)
BIN_COUNT = len(THRESHOLD_OFFSETS) + 1
THRESHOLD_BIN = THRESHOLD_OFFSETS.index(0.0) + 1
"""The first bin whose scores reach the threshold."""

_VANISHED_OFFSET = 2 * BIN_COUNT
_COLUMNS_PER_CLASS = _VANISHED_OFFSET + 1
FRAME_COLUMN, PICK_COLUMN = -2, -1
"""A count vector holds, per class: candidates by bin, their summed probabilities by bin, and the vanished
objects (expected from recent frames but absent). Its last two columns count frames and picks."""

_PROBABILITY_SCALE = 1000
_SCORE_STEPS = 200
_PROBABILITY_MARGIN = 20
"""In thousandths. Keeps every probability strictly between 0 and 1."""
_SMOOTHING_FRAMES = 15
_HALF_EMPTY_SUM = _PROBABILITY_SCALE // 5
"""The summed probability, in thousandths, at which a frame counts as half empty."""


class ScoreModel:
    """Converts the candidates of consecutive frames to count vectors."""

    def __init__(self, flight: FlightHeader) -> None:
        calibrated = flight.calibration.classes if flight.calibration else {}
        fits = [
            calibrated[name].reliability if name in calibrated else PlattParameters()
            for name in flight.classes
        ]
        self.edges = [
            [round(t + offset, 6) if offset else t for offset in THRESHOLD_OFFSETS] for t in flight.thresholds
        ]
        self.unseen_per_object = [fit.unseen_per_object for fit in fits]
        self._probabilities = [_tabulate_probabilities(fit) for fit in fits]
        self._smoothed_sums: dict[int, int] = {}

    def create_count_vector(self) -> list[int]:
        """Return a count vector of zeros."""
        return [0] * (len(self.edges) * _COLUMNS_PER_CLASS + 2)

    def add_frame(self, candidates: Sequence[Candidate], count_vector: list[int]) -> None:
        """Add the next frame's `candidates` to `count_vector`, in place."""
        edges, probabilities, smoothed_sums = self.edges, self._probabilities, self._smoothed_sums
        frame_sums = dict.fromkeys(smoothed_sums, 0)
        count_vector[FRAME_COLUMN] += 1
        for class_id, score, _, _, _, _ in candidates:
            scaled_probability = probabilities[class_id][int(score * _SCORE_STEPS) if 0 <= score < 1 else -1]
            column = class_id * _COLUMNS_PER_CLASS + bisect_right(edges[class_id], score)
            count_vector[column] += 1
            count_vector[column + BIN_COUNT] += scaled_probability
            frame_sums[class_id] = frame_sums.get(class_id, 0) + scaled_probability
        # An empty frame after frames with objects may be empty ground or a detector failure.
        for class_id, current in frame_sums.items():
            previous = smoothed_sums.pop(class_id, 0)
            count_vector[class_id * _COLUMNS_PER_CLASS + _VANISHED_OFFSET] += (
                previous * _HALF_EMPTY_SUM**2 // (_HALF_EMPTY_SUM**2 + current**2)
            )
            if updated := previous + (current - previous) // _SMOOTHING_FRAMES:
                smoothed_sums[class_id] = updated

    def count_alerts(self, count_vector: Sequence[int], class_id: int) -> int:
        """Return the number of candidates of `class_id` that reach its threshold."""
        start = class_id * _COLUMNS_PER_CLASS
        return sum(count_vector[start + THRESHOLD_BIN : start + BIN_COUNT])

    def estimate_objects(self, count_vector: Sequence[int], class_id: int) -> tuple[float, float]:
        """Return the expected number of objects of `class_id`, detected or not, and of vanished objects."""
        start = class_id * _COLUMNS_PER_CLASS
        expected = (1 + self.unseen_per_object[class_id]) * sum(
            count_vector[start + BIN_COUNT : start + _VANISHED_OFFSET]
        )
        return expected / _PROBABILITY_SCALE, count_vector[start + _VANISHED_OFFSET] / _PROBABILITY_SCALE


def unpack_count_vectors(count_vectors: IntArray) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return class × vector arrays: candidates by bin, expected true positives by bin, vanished objects."""
    table = count_vectors[:, :FRAME_COLUMN].reshape(len(count_vectors), -1, _COLUMNS_PER_CLASS).swapaxes(0, 1)
    return (
        table[..., :BIN_COUNT],
        table[..., BIN_COUNT:_VANISHED_OFFSET] / _PROBABILITY_SCALE,
        table[..., _VANISHED_OFFSET] / _PROBABILITY_SCALE,
    )


def _tabulate_probabilities(fit: PlattParameters) -> list[int]:
    """Return the calibrated probability, in thousandths, at the midpoint of each score step."""
    midpoints = (np.arange(_SCORE_STEPS) + 0.5) / _SCORE_STEPS
    probabilities: list[int] = (
        np.rint(1 + calibrate_scores(fit, midpoints) * (_PROBABILITY_SCALE - _PROBABILITY_MARGIN))
        .astype(int)
        .tolist()
    )
    return probabilities
