"""Unequal-probability sampling of the frames that the crew is asked to label.

- Each frame is decided on arrival, without lookahead.
- Every frame has a positive inclusion probability, whatever the detector's output.
- The target probability depends on earlier frames and the available budget, never on earlier random draws.
- Segments with more detections get more checks, and so do the frames with most detections within a segment.
"""

import random
from typing import NamedTuple

from skytally.estimation.score_model import ScoreModel
from skytally.schema.records import FlightHeader, Frame

UNIFORM_FRACTION = 0.12
"""The fraction of the budget allocated uniformly: frames without detections may still contain people."""

_EMPTY_FRAME_WEIGHT = 0.08
"""The weight of a frame with no candidate. All weights are in units of one alert."""
_FIRST_ALERT_WEIGHT = 0.9
"""The extra weight of a frame's first alert: alerts in one frame are correlated, so later ones add less."""
_OBJECT_WEIGHT = 0.25
"""The weight of an object that is only expected from the scores."""
_VANISHED_WEIGHT = 1.5
"""Objects that vanish abruptly are the only observable sign of a failing detector."""
_SEGMENT_EXPONENT = 0.55
"""Adjacent frames are correlated, so a segment with twice the weight needs fewer than twice the checks."""
_CONTRAST_EXPONENT = 1.7
"""Within a segment, the frame with the highest weight is the most informative."""
_MIN_CONTRAST_FACTOR = 0.5
"""A frame with less weight than its neighbours may be a detector failure, so its factor is bounded below."""
_MIN_LOCAL_MEAN = 0.8
"""The minimum local mean that a frame's weight is compared with. Without it, transient alerts over empty
ground would take most checks of a video and dominate the estimate for persistent ones."""
_SMOOTHING_FRAMES = 8
_TYPICAL_WEIGHT = 2.9
"""The weight of a segment with about five alerts per frame."""
_RESERVE_LIMITS = (0.5, 2.0)
"""Limits on the assumed ratio of the remaining frames' mean weight to the mean so far."""
_SEGMENT_FRACTION = 0.15
"""The current segment is assumed to continue for up to this fraction of a recording."""
_INITIAL_STRIDE = 30
"""The assumed number of source frames per processed one, until it has been observed."""
_MAX_JITTER = 0.25
_LIVE_HORIZON_CHECKS = 5
_LIVE_MEMORY_CHECKS = 20
_STEP_LIMITS_S = (0.001, 5.0)
"""Limits on the interval that one frame represents, so that a long signal loss is not credited to it."""


class SystematicSampler:
    """Systematic sampling: pick a frame at each unit step of the cumulative probability, from a random start.

    Picks therefore neither cluster nor leave long gaps. Each step has random jitter, so that picks cannot
    alias with a periodic pattern in the frames.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._distance_to_pick = self._random.random()
        self._step_remaining = 0.0
        self._jitter = 0.0

    def draw_sample(self, target_probability: float) -> tuple[float, bool]:
        """Return the inclusion probability (`target_probability` plus jitter) and whether to pick."""
        if self._step_remaining <= 0:
            self._step_remaining += 1
            self._jitter = self._random.uniform(-_MAX_JITTER, _MAX_JITTER)
        self._step_remaining -= target_probability
        inclusion_probability = target_probability * (1 + self._jitter * (1 - target_probability))
        self._distance_to_pick -= inclusion_probability
        is_picked = self._distance_to_pick < 0
        self._distance_to_pick += is_picked
        return inclusion_probability, is_picked


class SpotCheckSampler:
    """Selects frames for spot checks.

    For a recording, pass the total number of checks and of frames. For a live source, pass
    `checks_per_minute`. If `is_sparse`, only some of a recording's frames are processed.
    """

    def __init__(
        self,
        flight: FlightHeader,
        seed: int,
        *,
        check_count: int | None = None,
        frame_count: int | None = None,
        checks_per_minute: float | None = None,
        is_sparse: bool = False,
    ) -> None:
        self.budget_fraction = 1.0
        """The fraction of the budget that the link and the crew can currently handle."""
        self._weigher = _FrameWeigher(flight)
        self._budget = (
            _FixedBudget(check_count, frame_count)
            if check_count and frame_count
            else _RateBudget(checks_per_minute or 0.0)
        )
        self._source_frame_count = frame_count if is_sparse else None
        self._systematic_sampler = SystematicSampler(seed)

    def sample_frame(self, frame: Frame) -> bool:
        """Store the inclusion probability in `frame.chance`, and return whether `frame` is picked."""
        inclusion_probability, is_picked = self._systematic_sampler.draw_sample(
            self.compute_target_probability(frame)
        )
        frame.chance = float(f"{inclusion_probability:.4g}")
        return is_picked

    def defer_budget(self, at_s: float) -> None:
        """Pass the budget of a live partial frame captured at `at_s` to the next whole frame."""
        if isinstance(self._budget, _RateBudget):
            self._budget.accrue_time(at_s)

    def compute_target_probability(self, frame: Frame) -> float:
        """Add `frame` and return its target inclusion probability, which is independent of the seed."""
        if self._source_frame_count and isinstance(self._budget, _FixedBudget):
            self._budget.extrapolate_frame_count(frame, self._source_frame_count)
        return (
            self._budget.allocate_probability(frame.at_s, self._weigher.compute_weights(frame))
            * self.budget_fraction
        )


class _FrameWeights(NamedTuple):
    """Sampling weights per class: of the current frame, and their moving average."""

    current: list[float]
    smoothed: list[float]


class _FrameWeigher:
    """Weights each frame by how informative its label would be for each class."""

    def __init__(self, flight: FlightHeader) -> None:
        self._score_model = ScoreModel(flight)
        self._scored_class_ids = [
            class_id for class_id, name in enumerate(flight.classes) if name not in flight.unscored
        ]
        self._frames_seen = 0
        self._local_means = [0.0] * len(self._scored_class_ids)
        self._smoothed = [0.0] * len(self._scored_class_ids)

    def compute_weights(self, frame: Frame) -> _FrameWeights:
        score_model, weights = self._score_model, []
        count_vector = score_model.create_count_vector()
        score_model.add_frame(frame.candidates, count_vector)
        self._frames_seen += 1
        smoothing_factor = 1 / min(self._frames_seen, _SMOOTHING_FRAMES)
        for index, class_id in enumerate(self._scored_class_ids):
            alerts, (objects, vanished) = (
                score_model.count_alerts(count_vector, class_id),
                score_model.estimate_objects(count_vector, class_id),
            )
            raw_weight = _EMPTY_FRAME_WEIGHT + alerts + _FIRST_ALERT_WEIGHT * (alerts > 0)
            raw_weight += _OBJECT_WEIGHT * objects + _VANISHED_WEIGHT * vanished
            self._local_means[index] += smoothing_factor * (raw_weight - self._local_means[index])
            local_mean = self._local_means[index]
            contrast = raw_weight / max(local_mean, min(raw_weight, _MIN_LOCAL_MEAN))
            weights.append(
                local_mean**_SEGMENT_EXPONENT * max(contrast**_CONTRAST_EXPONENT, _MIN_CONTRAST_FACTOR)
            )
        self._smoothed = _update_means(self._smoothed, weights, smoothing_factor)
        return _FrameWeights(weights, self._smoothed)


class _FixedBudget:
    """Allocates about `check_count` checks over a recording of `frame_count` frames."""

    def __init__(self, check_count: int, frame_count: int) -> None:
        self._check_count = check_count
        self._remaining_checks = float(check_count)
        self._frame_count = frame_count
        self._uniform_probability = min(1.0, check_count / frame_count)
        self._frames_seen = 0
        self._means: list[float] = []
        self._source_frames_seen = 0

    def extrapolate_frame_count(self, frame: Frame, source_frame_count: int) -> None:
        """Assume that the source's frames after `frame` are skipped at the same rate as those up to it."""
        self._source_frames_seen += 1 + frame.skipped
        remaining_count = max(0, source_frame_count - self._source_frames_seen)
        # The first frame says nothing about the rate. Too low a probability would give its label all weight.
        stride = (self._source_frames_seen - 1) / self._frames_seen if self._frames_seen else _INITIAL_STRIDE
        self._frame_count = self._frames_seen + 1 + round(remaining_count / stride)
        self._uniform_probability = min(1.0, self._check_count / self._frame_count)

    def allocate_probability(self, at_s: float, weights: _FrameWeights) -> float:
        self._frames_seen += 1
        remaining_frames = self._frame_count - self._frames_seen
        if remaining_frames < 0 or self._uniform_probability == 1:
            # A video's header can understate its length by any amount, so the rate decays beyond it.
            return min(1.0, self._check_count / max(self._frame_count, self._frames_seen))
        self._means = _update_means(self._means or weights.current, weights.current, 1 / self._frames_seen)
        # Early frames predict later ones poorly: a start with few detections must not exhaust the budget.
        prior_weight = self._frame_count / (self._frame_count + self._frames_seen)
        reserve = min(
            max((_TYPICAL_WEIGHT / max(self._means)) ** prior_weight, _RESERVE_LIMITS[0]), _RESERVE_LIMITS[1]
        )
        reserve **= min(1.0, 2 * remaining_frames / self._frame_count)  # release the reserve gradually
        mean_weights = [mean * reserve for mean in self._means]
        segment_frames = remaining_frames / (1 + remaining_frames / (_SEGMENT_FRACTION * self._frame_count))
        relative_weight, remaining_weight = (
            _compute_relative_weight(weights.current, mean_weights),
            segment_frames * _compute_relative_weight(weights.smoothed, mean_weights)
            + remaining_frames
            - segment_frames,
        )
        inclusion_probability = min(
            1.0,
            max(
                self._remaining_checks * relative_weight / (relative_weight + remaining_weight),
                UNIFORM_FRACTION * self._uniform_probability,
                self._remaining_checks - remaining_frames,
            ),
        )
        self._remaining_checks -= inclusion_probability
        return inclusion_probability


class _RateBudget:
    """Allocates `checks_per_minute`, with a credit of a few checks that can be saved or borrowed."""

    def __init__(self, checks_per_minute: float) -> None:
        self._checks_per_s = checks_per_minute / 60
        self._last_s: float | None = None
        self._memory_checks = 0.0
        self._credit = 0.0
        self._accrued_s = 0.0
        self._means: list[float] = []

    def accrue_time(self, at_s: float) -> None:
        """Add the interval up to `at_s` to that which the next allocation represents."""
        step_s = 0.0 if self._last_s is None else at_s - self._last_s
        self._last_s = at_s
        self._accrued_s += min(max(step_s, _STEP_LIMITS_S[0]), _STEP_LIMITS_S[1])

    def allocate_probability(self, at_s: float, weights: _FrameWeights) -> float:
        self.accrue_time(at_s)
        uniform_probability, self._accrued_s = self._checks_per_s * self._accrued_s, 0.0
        self._memory_checks = min(self._memory_checks + uniform_probability, _LIVE_MEMORY_CHECKS)
        self._means = _update_means(
            self._means or weights.current,
            weights.current,
            min(1.0, uniform_probability / self._memory_checks),
        )
        credit_factor = 1 + self._credit / _LIVE_HORIZON_CHECKS
        inclusion_probability = min(
            1.0,
            uniform_probability
            * max(UNIFORM_FRACTION, credit_factor * _compute_relative_weight(weights.current, self._means)),
        )
        self._credit = min(self._credit + uniform_probability - inclusion_probability, _LIVE_HORIZON_CHECKS)
        return inclusion_probability


def _update_means(means: list[float], values: list[float], smoothing_factor: float) -> list[float]:
    return [mean + smoothing_factor * (value - mean) for mean, value in zip(means, values, strict=True)]


def _compute_relative_weight(weights: list[float], mean_weights: list[float]) -> float:
    """Return a frame's weight relative to `mean_weights`: 1 for an average frame.

    Classes are normalized separately, so that a frequent class does not dominate a rare one.
    """
    mean_ratio = sum(weight / mean for weight, mean in zip(weights, mean_weights, strict=True)) / len(weights)
    return UNIFORM_FRACTION + (1 - UNIFORM_FRACTION) * mean_ratio
