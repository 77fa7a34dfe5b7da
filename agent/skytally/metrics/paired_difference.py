"""Paired jackknife 95% confidence intervals for the difference between two detectors on the same frames.

Each replicate omits the same unit (a flight, or a block of frames) for both detectors. The variance includes
one pseudo-observation in favour of each detector, as in Bonett and Price's interval for paired proportions,
so that agreement on a few objects does not give an interval of zero width.
"""

import math
from typing import Literal

import numpy as np
from msgspec import Struct

from skytally.metrics.boxes import FloatArray, IntArray
from skytally.metrics.jackknife import MIN_FLIGHTS, compute_t_quantile, count_degrees_of_freedom

ResamplingUnit = Literal["flight", "stretch"]


class Difference(Struct, frozen=True):
    """One metric of two detectors. Field names are JSON keys; an undefined value or bound is None."""

    baseline: float | None = None
    candidate: float | None = None
    value: float | None = None
    """`candidate` minus `baseline`."""
    low: float | None = None
    high: float | None = None
    resampled_by: ResamplingUnit | None = None


def estimate_ratio_difference(
    numerators: FloatArray, denominators: FloatArray, flight_by_block: IntArray, is_proportion: bool = True
) -> Difference:
    """Estimate the difference between two ratios of sums. Both arrays are (baseline, candidate) × block.

    The unit is the flight if at least MIN_FLIGHTS have a denominator above 0, and otherwise the block.
    """
    unit: ResamplingUnit = "stretch"
    if len(np.unique(flight_by_block[denominators.any(axis=0)])) >= MIN_FLIGHTS:
        unit = "flight"
        numerators, denominators = (
            np.array([np.bincount(flight_by_block, row) for row in terms])
            for terms in (numerators, denominators)
        )
    has_data = denominators.any(axis=0)
    numerators, denominators = numerators[:, has_data], denominators[:, has_data]
    numerator_sums, denominator_sums = numerators.sum(axis=1), denominators.sum(axis=1)
    with np.errstate(invalid="ignore"):
        values = numerator_sums / denominator_sums
        replicates = (numerator_sums[:, None] - numerators) / (denominator_sums[:, None] - denominators)
    return estimate_difference(values, replicates, denominators.mean(axis=0), unit, is_proportion)


def estimate_difference(
    values: FloatArray,
    replicates: FloatArray,
    unit_sizes: FloatArray,
    unit: ResamplingUnit,
    is_proportion: bool = True,
) -> Difference:
    """Estimate the difference between `values` (baseline, candidate), in which NaN means undefined.

    `replicates` has a column of both values for each omitted unit, and `unit_sizes` the number of
    observations in that unit. There is no interval unless two units have observations.
    """
    baseline, candidate = (None if math.isnan(value) else value for value in values.tolist())
    if baseline is None or candidate is None:
        return Difference(baseline, candidate)
    difference, unit_sizes = candidate - baseline, unit_sizes[unit_sizes > 0]
    if len(unit_sizes) < 2 or np.isnan(replicates).any():
        return Difference(baseline, candidate, difference, resampled_by=unit)
    variance = (replicates.shape[1] - 1) * float((replicates[1] - replicates[0]).var())
    # If each detector always succeeds or always fails, all boxes of a unit may show a single object.
    is_degenerate = is_proportion and {baseline, candidate} <= {0, 1}
    sample_size = len(unit_sizes) if is_degenerate else float(unit_sizes.sum())
    half_width = compute_t_quantile(count_degrees_of_freedom(unit_sizes)) * math.sqrt(
        variance + 2 / (sample_size + 2) ** 2
    )
    limit = 1.0 if is_proportion else math.inf
    low, high = max(-limit, difference - half_width), min(limit, difference + half_width)
    return Difference(baseline, candidate, difference, low, high, unit)
