"""Estimates the dependence between looks from the subjects that are tracked through a reference pass."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from skytally.coverage.detection import DEFAULT_DEPENDENCE, LOW_DEPENDENCE
from skytally.geo.elevation import ComplexPoints
from skytally.metrics.boxes import BoolArray

PRIOR_LOG_SD = 0.45
"""Of the log-normal prior around DEFAULT_DEPENDENCE. A few subjects move the estimate only a little."""
MAX_SUBJECT_SHIFT_M = 6.0
_DEPENDENCES = DEFAULT_DEPENDENCE * np.exp(np.linspace(-1.6, 1.2, 29))
_RECALLS = np.linspace(0.03, 0.97, 24)
_LOG_FRAILTIES = np.concatenate([np.linspace(-120, -21, 67), np.linspace(-20, 4, 49)])


class Dependence(NamedTuple):
    """The dependence for the POD, for its lower bound and for its upper bound."""

    value: float
    for_low: float
    for_high: float


class SubjectSightings(NamedTuple):
    """The labelled subjects in one frame."""

    positions_m: ComplexPoints
    is_found: BoolArray


def track_subjects(frames: Iterable[SubjectSightings]) -> list[tuple[int, int]]:
    """Return the numbers of detections and of sightings of each stationary subject in consecutive `frames`.

    Confusing two subjects would make looks seem independent, so an ambiguous match starts a new track.
    """
    counts: list[tuple[int, int]] = []
    previous_m, previous_tracks = np.empty(0, np.complex128), np.empty(0, np.int64)
    for positions_m, is_found in frames:
        distances_m = np.abs(positions_m[:, None] - previous_m)
        tracks = np.arange(len(positions_m))
        for row, row_distances_m in enumerate(distances_m):
            (columns,) = (row_distances_m <= 2 * row_distances_m.min(initial=np.inf)).nonzero()
            if (
                len(columns) == 1
                and row_distances_m[columns[0]] <= MAX_SUBJECT_SHIFT_M
                and distances_m[:, columns[0]].argmin() == row
            ):
                tracks[row] = previous_tracks[columns[0]]
            else:
                tracks[row] = len(counts)
                counts.append((0, 0))
            found_count, sighting_count = counts[tracks[row]]
            counts[tracks[row]] = found_count + int(is_found[row]), sighting_count + 1
        previous_m, previous_tracks = positions_m, tracks
    return counts


def estimate_dependence(counts: Sequence[tuple[int, int]]) -> Dependence:
    """Return the posterior median and 90% interval, given each subject's detections and sightings."""
    log_posterior = -0.5 * (np.log(_DEPENDENCES / DEFAULT_DEPENDENCE) / PRIOR_LOG_SD) ** 2
    if repeated := [entry for entry in counts if entry[1] > 1]:
        # The axes are dependence, single-look recall and frailty. Given the frailty, looks are independent.
        dependence, frailty = _DEPENDENCES[:, None, None], np.exp(_LOG_FRAILTIES)
        weights = np.exp(_LOG_FRAILTIES / dependence - frailty) * np.gradient(_LOG_FRAILTIES)
        weights /= weights.sum(axis=2, keepdims=True)
        miss = np.exp(-frailty * ((1 - _RECALLS[:, None]) ** -dependence - 1))
        log_likelihood = np.zeros((len(_DEPENDENCES), len(_RECALLS)))
        for (found, total), repeat_count in zip(
            *np.unique(repeated, axis=0, return_counts=True), strict=True
        ):
            likelihood = (weights * (1 - miss) ** found * miss ** (total - found)).sum(axis=2)
            log_likelihood += repeat_count * np.log(likelihood + 1e-300)
        log_posterior += np.logaddexp.reduce(log_likelihood, axis=1)
    posterior = np.exp(log_posterior - log_posterior.max())
    cumulative = (np.cumsum(posterior) - posterior / 2) / posterior.sum()
    value, for_low, for_high = np.interp((0.5, 0.95, 0.05), cumulative, _DEPENDENCES).tolist()
    # The crew may be more evenly conspicuous than the missing person, so they never raise the lower bound.
    return Dependence(value, max(for_low, LOW_DEPENDENCE), for_high)
