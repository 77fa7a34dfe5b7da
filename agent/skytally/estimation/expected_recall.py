"""Estimates the recall to expect on the searched ground, from a reference pass and its injections.

expected recall = reference recall × min(1, recall on chips in search frames / recall on chips in controls)

The controls are the pass's own frames, so the compositor's bias cancels in the ratio. Each interval is a
Wilson interval whose effective sample size comes from a sum of variance components.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from skytally.estimation.confidence_intervals import round_estimate
from skytally.metrics.boxes import FloatArray, compute_iou
from skytally.metrics.jackknife import compute_uncorrected_bound, compute_wilson_bound
from skytally.metrics.matcher import match_frame
from skytally.schema.records import FlightHeader, ReferenceFrame
from skytally.schema.summary import Estimate

_SAME_LOOK_IOU = 0.3
"""A sighting that overlaps an earlier one by more than this repeats it, as when the aircraft hovers."""


class VarianceModel(NamedTuple):
    """The fractions of a detection's variance that are shared, so that more sightings do not reduce them."""

    subject: float = 0.15
    """Shared by the sightings of one subject."""
    ground: float = 0.08
    """Shared by the whole pass: how the missing person and their surroundings differ from the crew's."""
    frame: float = 0.1
    """Shared by the targets in one injected frame."""


VARIANCE_MODEL = VarianceModel()


class SubjectCounts(NamedTuple):
    """The labelled subjects of one class in a reference pass."""

    found: int
    sightings: int
    looks: int
    """The sightings at distinct positions in the image."""
    subjects: int
    """The most sightings in one frame, which is a lower bound on the number of distinct subjects."""
    frames: int
    """The frames with a sighting."""


class TargetSample(NamedTuple):
    """How many of the `total` targets in `frames` injected frames the detector found."""

    found: int
    total: int
    frames: int

    def compute_variance(self, model: VarianceModel) -> float:
        """Return the variance of the sample's recall, relative to that of one target."""
        return model.frame / self.frames + (1 - model.frame) / self.total


class Proportion(NamedTuple):
    """An estimated proportion and its effective sample size."""

    value: float
    sample_size: float

    def compute_bound(self, z_score: float) -> float:
        """Return the uncorrected Wilson bound at `z_score` standard errors, which may be negative."""
        return compute_uncorrected_bound(self.value, self.sample_size, z_score)

    def to_estimate(self) -> Estimate:
        """Return the value with its continuity-corrected 95% interval."""
        low, high = (compute_wilson_bound(self.value, self.sample_size, side) for side in (-1, 1))
        return round_estimate(self.value, min(low, self.value), max(high, self.value))

    def pool_with(self, other: "Proportion") -> "Proportion":
        sample_size = self.sample_size + other.sample_size
        successes = self.value * self.sample_size + other.value * other.sample_size
        return Proportion(successes / sample_size, sample_size)


def count_subjects(frames: Iterable[ReferenceFrame], flight: FlightHeader) -> dict[str, SubjectCounts]:
    """Match the labelled ones of `frames`, and return the counts of each class that has a subject."""
    counts: dict[str, SubjectCounts] = {}
    looks: dict[str, FloatArray] = {}
    for frame in frames:
        matched = match_frame(flight, frame.candidates, frame.marks or ())
        truth, is_missed = matched.truth, matched.matches.mask_false_negatives(matched.truth)
        for class_id in sorted(set(truth.class_id[~truth.ignore].tolist())):
            name, rows = flight.classes[class_id], (truth.class_id == class_id) & ~truth.ignore
            boxes, earlier = truth.xyxy[rows], looks.get(name, np.empty((0, 4)))
            is_repeat = (compute_iou(boxes[:, None], earlier) > _SAME_LOOK_IOU).any(axis=1)
            looks[name] = np.vstack([earlier, boxes[~is_repeat]])
            previous = counts.get(name, SubjectCounts(0, 0, 0, 0, 0))
            counts[name] = SubjectCounts(
                previous.found + len(boxes) - int(is_missed[rows].sum()),
                previous.sightings + len(boxes),
                len(looks[name]),
                max(previous.subjects, len(boxes)),
                previous.frames + 1,
            )
    return counts


def estimate_reference_recall(subjects: SubjectCounts, model: VarianceModel = VARIANCE_MODEL) -> Proportion:
    """Estimate the recall on subjects like those of the pass, over the pass's ground."""
    variance = model.subject / subjects.subjects + (1 - model.subject) / subjects.looks
    return Proportion(subjects.found / subjects.sightings, 1 / variance)


def estimate_injected_recall(
    subjects: SubjectCounts, search: TargetSample, model: VarianceModel = VARIANCE_MODEL
) -> Proportion:
    """Estimate the recall on chips of `subjects` from the `search` targets, of which there must be one."""
    variance = model.subject / subjects.subjects + search.compute_variance(model)
    return Proportion(search.found / search.total, 1 / variance)


def compute_ground_factor(
    subjects: SubjectCounts,
    search: TargetSample,
    control: TargetSample,
    model: VarianceModel = VARIANCE_MODEL,
) -> float:
    """Return the factor, at most 1, by which the searched ground lowers recall.

    Only the loss beyond one standard error counts: a cap at 1 would otherwise turn noise into a bias. Until
    there are controls, the subjects' recall in their own positions stands in for them.
    """
    if not search.total:
        return 1.0
    if not control.total:
        control = TargetSample(subjects.found, subjects.sightings, subjects.frames)
    search_recall, control_recall = search.found / search.total, control.found / control.total
    variance = sum(
        sample.found / sample.total * (1 - sample.found / sample.total) * sample.compute_variance(model)
        for sample in (search, control)
    )
    return min(1.0, (search_recall + math.sqrt(variance)) / control_recall) if control_recall else 1.0


def estimate_expected_recall(
    subjects: SubjectCounts, ground_factor: float, frame_count: int, model: VarianceModel = VARIANCE_MODEL
) -> Proportion:
    """Estimate the recall on the searched ground, of which `frame_count` frames were injected."""
    reference = estimate_reference_recall(subjects, model)
    variance = 1 / reference.sample_size + model.ground + model.frame / (1 + frame_count)
    return Proportion(reference.value * ground_factor, 1 / variance)
