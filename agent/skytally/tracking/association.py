"""Data association: gated, greedy nearest-neighbour assignment, and re-identification by ground position.

Assignment is one-to-one, so two objects in the same frame are never merged into one find.
"""

import numpy as np

from skytally.geo.geolocation import ComplexPoints
from skytally.metrics.boxes import BoolArray, FloatArray, IntArray
from skytally.tracking.observations import Observations

UNASSIGNED = -1

MERGE_RADIUS_FRACTION = 0.5
"""An observation joins a find only within this fraction of the larger of their two error radii.

A team that searches the find's circle then also covers the observation. The gate is narrow because a
duplicate alert is cheap, whereas a person merged into a nearby false positive may never be searched for.
"""
MAX_MERGE_DISTANCE_M = 10.0
"""The limit for distant, oblique views, whose error radius would include unrelated objects."""
MAX_MERGE_RADIUS_M = 25.0
"""With a larger error radius, equal positions from different viewpoints are usually different objects."""
MAX_VIEWPOINT_SHIFT_M = 5.0
"""Views from this close together share the error of the ground's elevation, so they match at any radius."""


def find_gated_pairs(
    points: ComplexPoints, centres: ComplexPoints, gate_radii: FloatArray
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the point index, centre index and distance of every pair within the centre's gate radius.

    A sort-and-sweep along the real axis avoids comparing all pairs.
    """
    order = points.real.argsort()
    sorted_real = points.real[order]
    starts = sorted_real.searchsorted(centres.real - gate_radii)
    counts = sorted_real.searchsorted(centres.real + gate_radii, "right") - starts
    centre_indices = np.arange(len(centres)).repeat(counts)
    point_indices = order[
        np.arange(len(centre_indices)) + (starts + counts - counts.cumsum())[centre_indices]
    ]
    distances = np.abs(points[point_indices] - centres[centre_indices])
    is_in_gate = distances <= gate_radii[centre_indices]
    return point_indices[is_in_gate], centre_indices[is_in_gate], distances[is_in_gate]


def assign_nearest(
    rows: IntArray, slots: IntArray, distances: FloatArray, is_allowed: BoolArray, row_count: int
) -> IntArray:
    """Return the slot assigned to each of `row_count` rows, or UNASSIGNED.

    The four arrays describe candidate pairs. Allowed pairs are accepted greedily, by increasing distance.
    """
    order = distances.argsort(kind="stable")
    order = order[is_allowed[order]]
    assignment = [UNASSIGNED] * row_count
    assigned_slots: set[int] = set()
    for row, slot in zip(rows[order].tolist(), slots[order].tolist(), strict=True):
        if assignment[row] == UNASSIGNED and slot not in assigned_slots:
            assignment[row] = slot
            assigned_slots.add(slot)
    return np.array(assignment, np.int64)


class GeoIndex:
    """The last ground position of each find, by `FindTable` slot, to re-identify it on a later pass."""

    def __init__(self, capacity: int) -> None:
        self._class_id = np.zeros(capacity, np.int64)
        self._position_m, self._nadir_m = np.full((2, capacity), np.nan, np.complex128)
        self._error_radius_m = np.zeros(capacity)
        self.is_rejected = np.zeros(capacity, np.bool_)
        """Rejected finds match nothing, so that a person beside a false positive raises a new alert."""

    def update_positions(
        self,
        slots: IntArray,
        class_id: IntArray,
        position_m: ComplexPoints,
        error_radius_m: FloatArray,
        nadir_m: complex = np.nan,
    ) -> None:
        """Store one observation per slot, made from above `nadir_m`. A NaN in `position_m` is skipped."""
        self._class_id[slots] = class_id
        is_geolocated = ~np.isnan(position_m)
        slots = slots[is_geolocated]
        self._position_m[slots], self._nadir_m[slots] = position_m[is_geolocated], nadir_m
        self._error_radius_m[slots] = error_radius_m[is_geolocated]

    def clear_slot(self, slot: int) -> None:
        self._position_m[slot], self.is_rejected[slot] = np.nan, False

    def match_observations(
        self, observations: Observations, rows: IntArray, excluded_slots: IntArray
    ) -> IntArray:
        """Return, for each of `rows`, the slot of a nearby find of the same class, or UNASSIGNED."""
        position_m = observations.position_m[rows]
        north_m = position_m.real[~np.isnan(position_m)]
        if not len(north_m):
            return np.full(len(rows), UNASSIGNED)
        min_north_m, max_north_m = north_m.min() - MAX_MERGE_DISTANCE_M, north_m.max() + MAX_MERGE_DISTANCE_M
        stored_north_m = self._position_m.real
        is_candidate = (stored_north_m >= min_north_m) & (stored_north_m <= max_north_m)
        is_candidate[excluded_slots] = False
        (slots,) = (is_candidate & ~self.is_rejected).nonzero()
        row_indices, slot_indices, distances_m = find_gated_pairs(
            position_m, self._position_m[slots], np.full(len(slots), MAX_MERGE_DISTANCE_M)
        )
        pair_rows, pair_slots = rows[row_indices], slots[slot_indices]
        radius_m = np.maximum(observations.error_radius_m[pair_rows], self._error_radius_m[pair_slots])
        is_same_viewpoint = abs(self._nadir_m[pair_slots] - observations.nadir_m) <= MAX_VIEWPOINT_SHIFT_M
        is_comparable = is_same_viewpoint | (radius_m <= MAX_MERGE_RADIUS_M)
        is_in_gate = is_comparable & (distances_m <= MERGE_RADIUS_FRACTION * radius_m)
        is_same_class = observations.class_id[pair_rows] == self._class_id[pair_slots]
        return assign_nearest(row_indices, pair_slots, distances_m, is_in_gate & is_same_class, len(rows))
