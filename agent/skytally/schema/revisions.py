"""The rule that selects the effective label of a frame, or the effective review of a find.

- The highest revision wins; among equal revisions, the last one logged.
- Log order is `seq`, so arrival order is irrelevant: the link sends the newest record first.
- An annotation with `seq` 0 is not in the log. It follows every logged one, in the order of addition.
- Annotations with the same non-empty `id` are copies of one annotation. A logged copy determines its order.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from skytally.schema.records import Label, Review

V = TypeVar("V")


def get_precedence(annotation: Label | Review) -> tuple[int, float]:
    """Return a sort key that is highest for the effective annotation."""
    return annotation.revision, annotation.seq or math.inf


@dataclass(slots=True)
class _RevisionEntry(Generic[V]):
    annotation_id: str
    seq: int
    precedence: tuple[int, float]
    value: V


class RevisionMap(Mapping[int, V]):
    """Maps a frame or find number to the value of its effective annotation."""

    def __init__(self) -> None:
        self._entries: dict[int, list[_RevisionEntry[V]]] = {}
        """The entries of the highest revision, in ascending precedence.

        All are kept, because an unlogged annotation can lose its tie when its logged copy arrives.
        """

    def __getitem__(self, key: int) -> V:
        return self._entries[key][-1].value

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def add_revision(self, key: int, annotation: Label | Review, value: V) -> bool:
        """Add `annotation` with its `value` under `key`. Return whether `value` became the effective one."""
        entry = _RevisionEntry(annotation.id, annotation.seq, get_precedence(annotation), value)
        entries = self._entries.get(key)
        if entries is None or annotation.revision > entries[-1].precedence[0]:
            self._entries[key] = [entry]
            return True
        if annotation.revision < entries[-1].precedence[0]:
            return False
        if copy := next((other for other in entries if other.annotation_id == annotation.id), None):
            is_superseded = entry.seq <= copy.seq if annotation.id else entry.precedence < copy.precedence
            if is_superseded:
                return False
            entries.remove(copy)
        entries.append(entry)
        entries.sort(key=lambda other: other.precedence)  # stable, so the order of addition breaks ties
        return entries[-1] is entry

    def discard_key(self, key: int) -> None:
        """Remove every revision under `key`, if there is any."""
        self._entries.pop(key, None)
