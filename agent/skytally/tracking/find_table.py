"""The last reported state of each find, in a fixed number of slots with least-recently-used eviction.

A find is reported again only for a significantly better crop or position, because each record costs radio
bandwidth.
"""

from itertools import count

import numpy as np
from msgspec.structs import replace

from skytally.metrics.boxes import IntArray
from skytally.schema.records import Find
from skytally.tracking.observations import Observations

MIN_CROP_QUALITY_GAIN = 0.1
MAX_RADIUS_RATIO = 0.7
"""A position is better if its error radius is less than this fraction of the reported radius."""
MIN_MOVE_INTERVAL_S = 2.0
"""The minimum time between position updates of an object that has left its reported error circle."""


class FindTable:
    """Allocates up to `capacity` slots to finds and decides when a find is reported again."""

    def __init__(self, capacity: int) -> None:
        self.slot_by_find_id: dict[int, int] = {}
        self.find_by_slot: dict[int, Find] = {}
        """The reported record itself, not a copy, so it includes the image name that the caller sets."""
        self.observation_counts = np.zeros(capacity, np.int64)
        self._position_m = np.zeros(capacity, np.complex128)
        self._crop_quality, self._error_radius_m, self._position_reported_s = np.zeros((3, capacity))
        self._access_counter = count(1)
        self._last_access = np.zeros(capacity, np.int64)

    def allocate_slot(self) -> int:
        """Return a free slot, evicting the least recently observed find if the table is full."""
        slot = int(self._last_access.argmin())
        if evicted := self.find_by_slot.pop(slot, None):
            del self.slot_by_find_id[evicted.find]
        return slot

    def store_find(
        self, slot: int, find: Find, crop_quality: float, error_circle: tuple[complex, float], time_s: float
    ) -> None:
        """Store `find` as reported at `time_s`. `error_circle` is its centre and radius, in metres."""
        self.slot_by_find_id[find.find], self.find_by_slot[slot] = slot, find
        self.observation_counts[slot] = find.sightings
        self._position_m[slot], self._error_radius_m[slot] = error_circle
        self._crop_quality[slot], self._position_reported_s[slot] = crop_quality, time_s
        self._last_access[slot] = next(self._access_counter)

    def record_observations(
        self, slots: IntArray, observations: Observations, rows: IntArray, time_s: float
    ) -> list[Find]:
        """Count `rows[i]` as an observation of `slots[i]`, and return the finds to report again."""
        self.observation_counts[slots] += 1
        self._last_access[slots] = next(self._access_counter)
        radius_m, reported_radius_m = observations.error_radius_m[rows], self._error_radius_m[slots]
        distance_m = np.abs(observations.position_m[rows] - self._position_m[slots])
        has_moved = distance_m > np.maximum(radius_m, reported_radius_m)
        is_move_due = time_s - self._position_reported_s[slots] >= MIN_MOVE_INTERVAL_S
        has_better_position = (radius_m < MAX_RADIUS_RATIO * reported_radius_m) | (has_moved & is_move_due)
        has_better_crop = observations.crop_quality[rows] >= self._crop_quality[slots] + MIN_CROP_QUALITY_GAIN
        return [
            self._revise_find(
                slots.item(index),
                observations,
                rows.item(index),
                time_s,
                update_crop=has_better_crop.item(index),
                update_position=has_better_position.item(index),
            )
            for index in np.flatnonzero(has_better_crop | has_better_position)
        ]

    def _revise_find(
        self,
        slot: int,
        observations: Observations,
        row: int,
        time_s: float,
        *,
        update_crop: bool,
        update_position: bool,
    ) -> Find:
        """Return a new record for `slot`. The previous record is already logged, so it is not modified."""
        previous = self.find_by_slot[slot]
        observed = observations.build_find(row, previous.find, self.observation_counts.item(slot))
        if update_crop:
            self._crop_quality[slot] = observations.crop_quality[row]
            revised = observed
        else:
            revised = replace(previous, sightings=observed.sightings, seq=0, t_s=0.0, utc_s=0.0)
        if update_position:
            self._position_m[slot] = observations.position_m[row]
            self._error_radius_m[slot] = observations.error_radius_m[row]
            self._position_reported_s[slot] = time_s
        revised.reference = previous.reference
        position_source = observed if update_position else previous
        revised.place, revised.no_place = position_source.place, position_source.no_place
        self.find_by_slot[slot] = revised
        return revised
