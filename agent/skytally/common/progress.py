"""The progress callback of long-running jobs, which keeps them independent of the terminal."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

T = TypeVar("T")


class ProgressCallback(Protocol):
    """Iterate over `items` while reporting progress. `total` is their count, or None if unknown."""

    def __call__(self, items: Iterable[T], total: int | None, description: str, /) -> Iterator[T]: ...


def ignore_progress(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    """Iterate over `items` without reporting progress."""
    return iter(items)
