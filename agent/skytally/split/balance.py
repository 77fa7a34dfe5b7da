"""Assign groups to partitions so that each gets its target fraction of the images and of every class.

- No partition is empty, and a class missing from a partition costs more than an imbalance.
- The result is deterministic for the same counts and seed.
"""

import random
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from skytally.metrics.boxes import FloatArray

_RESTART_COUNT = 6
_MAX_ITERATIONS = 20
_MAX_GROUPS_FOR_SWAPS = 60
"""With more groups than this, each is small enough for single moves to reach a balance."""
_EMPTY_PARTITION_COST = 1e6
_MISSING_CLASS_COST = 2.0


def assign_partitions(
    counts: FloatArray, weights: Sequence[float], pinned: Mapping[int, int], seed: int
) -> list[int]:
    """Return the partition index of each group.

    `counts` has a row per group: its image count, then its object count for each class. `weights` are the
    relative partition sizes, and `pinned` maps a group index to a fixed partition index.
    """
    totals = counts.sum(axis=0)
    group_fractions = counts[:, totals > 0] / totals[totals > 0]
    target = np.array(weights)[:, None] / sum(weights)
    rng = random.Random(seed)
    use_swaps = len(counts) <= _MAX_GROUPS_FOR_SWAPS
    searches = [
        _LocalSearch(group_fractions, target, pinned, rng) for _ in range(_RESTART_COUNT if use_swaps else 1)
    ]
    for search in searches:
        for _ in range(_MAX_ITERATIONS):
            if not search.try_moves() and not (use_swaps and search.try_swaps()):
                break
    return min(searches, key=lambda search: search.cost).assignment


class _LocalSearch:
    """One hill-climbing run from a random assignment."""

    def __init__(
        self, group_fractions: FloatArray, target: FloatArray, pinned: Mapping[int, int], rng: random.Random
    ):
        self._group_fractions, self._target = group_fractions, target
        self._unpinned_groups = [group for group in range(len(group_fractions)) if group not in pinned]
        rng.shuffle(self._unpinned_groups)
        initial_assignment = rng.choices(range(len(target)), target[:, 0].tolist(), k=len(group_fractions))
        self.assignment = [pinned.get(group, partition) for group, partition in enumerate(initial_assignment)]
        self._fractions = np.zeros((len(target), group_fractions.shape[1]))
        np.add.at(self._fractions, self.assignment, group_fractions)
        self.cost = self._compute_cost(self._fractions)

    def try_moves(self) -> bool:
        partitions = range(len(self._target))
        return (
            sum(
                self._apply_if_better({group: partition})
                for group in self._unpinned_groups
                for partition in partitions
            )
            > 0
        )

    def try_swaps(self) -> bool:
        pairs = combinations(self._unpinned_groups, 2)
        return (
            sum(self._apply_if_better({a: self.assignment[b], b: self.assignment[a]}) for a, b in pairs) > 0
        )

    def _apply_if_better(self, change: Mapping[int, int]) -> bool:
        """Apply `change`, a map from group to partition, if it lowers the cost. Return whether it did."""
        if all(self.assignment[group] == partition for group, partition in change.items()):
            return False
        fractions = self._fractions.copy()
        for group, partition in change.items():
            fractions[self.assignment[group]] -= self._group_fractions[group]
            fractions[partition] += self._group_fractions[group]
        cost = self._compute_cost(fractions)
        if cost > self.cost - 1e-6:
            return False
        self._fractions, self.cost = fractions, cost
        for group, partition in change.items():
            self.assignment[group] = partition
        return True

    def _compute_cost(self, fractions: FloatArray) -> float:
        missing = fractions < 1e-9
        # Square roots penalize a deficit of a class more than an equal surplus.
        imbalance = ((np.sqrt(np.abs(fractions)) - np.sqrt(self._target)) ** 2).sum()
        return float(
            imbalance + _MISSING_CLASS_COST * missing.sum() + _EMPTY_PARTITION_COST * missing[:, 0].sum()
        )
