"""Grouping of labelled images by flight, or into slices by a field."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from skytally.common.errors import InputError
from skytally.common.names import format_names, normalize_name
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.groups import get_groups, get_key_values
from skytally.datasets.tables import parse_number
from skytally.metrics.boxes import BoolArray, IntArray

MAX_FLIGHTS = 1000
MISSING_VALUE_SLICE = "(not given)"
MAX_SLICES = 200
_MAX_UNBINNED_VALUES = 12
_BIN_COUNT = 5
_DIGEST_OFFSET_PX = 0.25  # labels lie on whole and half pixels, where rounding would be unstable


@dataclass(frozen=True)
class FlightSet:
    """A dataset in which each image is assigned to a flight."""

    dataset: Dataset
    image_flight_names: list[str]
    """The flight name of each image."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, group_by: str) -> "FlightSet":
        """Group `dataset` by the key `group_by`. Raises InputError above `MAX_FLIGHTS` flights."""
        flights = cls(dataset, get_groups(dataset, group_by))
        if len(flights.names) > MAX_FLIGHTS:
            raise InputError(
                f"{dataset.path}: --group-by {group_by} gives {len(flights.names):,} flights, more than the "
                f"limit of {MAX_FLIGHTS:,}; the key must identify a flight, not a frame"
            )
        return flights

    def __str__(self) -> str:
        return format_names(self.names, max_count=4)

    @cached_property
    def names(self) -> list[str]:
        return sorted(set(self.image_flight_names))

    @cached_property
    def flight_indices(self) -> IntArray:
        """The flight of each image, as an index into `names`."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        return np.array([index_by_name[name] for name in self.image_flight_names], np.int64)

    def find_shared_names(self, other_names: Collection[str]) -> list[str]:
        """Return the names of these flights that are in `other_names`, ignoring case."""
        normalized_names = {normalize_name(name) for name in other_names}
        return [name for name in self.names if normalize_name(name) in normalized_names]

    def compute_image_digests(self) -> list[str]:
        """Return a digest of each image that has objects, sorted, so that any prefix is a random sample."""
        return sorted({_compute_image_digest(image) for image in self.dataset.images if image.boxes})

    def select_flights(self, requested: Sequence[str]) -> "FlightSet":
        """Return the `requested` flights, or all if it is empty. Raises InputError for an unknown name."""
        if missing := [name for name in requested if not self.find_shared_names([name])]:
            raise InputError(
                f"{self.dataset.path}: has no flight {missing[0]!r}; it has {format_names(self.names)}"
            )
        return (
            self.exclude_flights(set(self.names) - set(self.find_shared_names(requested)))
            if requested
            else self
        )

    def exclude_flights(self, names: Collection[str]) -> "FlightSet":
        """Return the flights that are not in `names`."""
        indices = [index for index, name in enumerate(self.image_flight_names) if name not in names]
        return FlightSet(
            self.dataset.select_images(indices), [self.image_flight_names[index] for index in indices]
        )


def _compute_image_digest(image: LabelledImage) -> str:
    """Hash the name of `image` and the corner of its boxes' extent, which a change of format preserves."""
    corner = np.min([box.xyxy[:2] for box in image.boxes], axis=0)
    identity = PurePosixPath(image.name).stem or image.frame, np.floor(corner + _DIGEST_OFFSET_PX).tolist()
    return hashlib.blake2s(repr(identity).encode(), digest_size=6).hexdigest()


def compute_slice_masks(dataset: Dataset, key: str) -> dict[str, BoolArray]:
    """Return an image mask for each value of the field `key`. Every image is in exactly one slice.

    A numeric field with many values is divided into quantile bins. Raises InputError above `MAX_SLICES`.
    """
    values = get_key_values(dataset, key)
    slice_by_value = _assign_slice_names(sorted({value for value in values if value is not None}), values)
    slice_names = list(
        dict.fromkeys([*slice_by_value.values(), *([MISSING_VALUE_SLICE] if None in values else [])])
    )
    if len(slice_names) > MAX_SLICES:
        raise InputError(
            f"--slice-by {key} gives {len(slice_names):,} slices, more than the limit of {MAX_SLICES}"
        )
    image_slices = np.array(
        [MISSING_VALUE_SLICE if value is None else slice_by_value[value] for value in values], object
    )
    return {name: image_slices == name for name in slice_names}


def _assign_slice_names(distinct_values: list[str], values: list[str | None]) -> dict[str, str]:
    """Map each of `distinct_values` to its slice name, in display order."""
    try:
        numbers = dict(
            sorted(((text, parse_number(text)) for text in distinct_values), key=lambda entry: entry[1])
        )
    except ValueError:
        return dict(zip(distinct_values, distinct_values, strict=True))
    if len(numbers) <= _MAX_UNBINNED_VALUES:
        return dict(zip(numbers, numbers, strict=True))
    edges = np.quantile([numbers[value] for value in values if value], np.arange(1, _BIN_COUNT) / _BIN_COUNT)
    bins: dict[int, list[str]] = {}
    for text, value in numbers.items():
        bins.setdefault(int(np.searchsorted(edges, value)), []).append(text)
    return {text: f"{texts[0]} to {texts[-1]}" for texts in bins.values() for text in texts}
