"""Selection of the validation, test and training partitions, and the leakage checks between them.

- No flight may be in two partitions.
- If the labels contain several partitions, each role uses its own, unless the user lists its flights.
- A test image that is a copy of a validation image is rejected, whatever its name and flight.
- So is a test partition in which more than `MAX_NEAR_DUPLICATE_FRACTION` of the images are near-duplicates of
  validation images, as adjacent frames are. Fewer only cause a warning, because every flight may start at the
  same launch site.
"""

from collections.abc import Sequence
from contextlib import closing
from itertools import combinations

import msgspec

from skytally import __version__
from skytally.calibrate.settings import CalibrateSettings
from skytally.common.errors import InputError
from skytally.common.files import compute_sha256
from skytally.common.names import format_names
from skytally.common.progress import ProgressCallback
from skytally.datasets.dataset import Dataset
from skytally.datasets.partitions import get_partition_rows, select_partitions, validate_unpartitioned
from skytally.datasets.reader import read_merged_labels
from skytally.datasets.unlisted import find_listed_paths, resolve_unlisted_files
from skytally.evaluate.cache import KeyValueCache
from skytally.evaluate.grouping import FlightSet
from skytally.evaluate.inference import DatasetInference
from skytally.split.near_duplicates import SimilarityIndex

MAX_NEAR_DUPLICATE_FRACTION = 0.05

IndexPairs = list[tuple[int, int]]
"""Pairs of a test image index and a validation image index."""


def read_flights(settings: CalibrateSettings, class_map: dict[str, str]) -> dict[str, FlightSet]:
    """Read the `validation` flights, and the `test` and `training` flights if `settings` identifies them.

    Raises InputError if a flight is in two partitions or no validation flight remains.
    """

    def select_partition(dataset: Dataset, partition_name: str, flights: Sequence[str] = ()) -> FlightSet:
        if not flights and (available := get_partition_rows(dataset)):
            if partition_name not in available:
                raise InputError(
                    f"{dataset.path}: has {' and '.join(available)} images, "
                    f"but no {partition_name} partition; "
                    "name the flights with --flights and --test-flights"
                )
            dataset = select_partitions(dataset, [partition_name])
        elif not flights and partition_name != "train":
            dataset = validate_unpartitioned(dataset, "name the flights with --flights and --test-flights")
        return FlightSet.from_dataset(dataset, settings.group_by).select_flights(flights)

    main_dataset = read_merged_labels(settings.labels, settings.images, class_map, settings.label_format)
    test_dataset = training_dataset = None
    if settings.test_labels:
        test_dataset = read_merged_labels(
            settings.test_labels, settings.test_images or settings.images, class_map, settings.label_format
        )
    if settings.train_labels:
        training_dataset = read_merged_labels(
            settings.train_labels, settings.images, class_map, settings.label_format
        )

    def select_flight_sets(main_dataset: Dataset, test_dataset: Dataset | None) -> dict[str, FlightSet]:
        partitions = {"validation": select_partition(main_dataset, "val", settings.flights)}
        if test_dataset:
            partitions["test"] = select_partition(test_dataset, "test", settings.test_flights)
        elif settings.test_flights:
            partitions["test"] = select_partition(main_dataset, "test", settings.test_flights)
            if not settings.flights:
                partitions["validation"] = partitions["validation"].exclude_flights(partitions["test"].names)
        if training_dataset:
            partitions["training"] = select_partition(training_dataset, "train")
        elif "train" in get_partition_rows(main_dataset):
            partitions["training"] = select_partition(main_dataset, "train")
        return partitions

    # Partitions may share a directory, where the images of one are not omissions of another.
    listed_partitions = select_flight_sets(main_dataset, test_dataset).values()
    listed_paths = {
        path
        for partition in listed_partitions
        if partition.names
        for path in find_listed_paths(partition.dataset)
    }

    def resolve_unlisted_images(dataset: Dataset) -> Dataset:
        return resolve_unlisted_files(dataset, settings.unlisted_images, settings.group_by, listed_paths)

    partitions = select_flight_sets(
        resolve_unlisted_images(main_dataset), resolve_unlisted_images(test_dataset) if test_dataset else None
    )
    if not partitions["validation"].names:
        raise InputError(f"{settings.labels}: every flight is a test flight, so no validation flight remains")

    for first, second in combinations(partitions, 2):
        if shared := partitions[first].find_shared_names(partitions[second].names):
            raise InputError(
                f"the {first} and {second} sets overlap: flight {format_names(shared)} is in both. "
                "A flight must be in exactly one partition; `skytally split` makes such sets"
            )
    return partitions


def check_image_leakage(
    validation: DatasetInference, test: DatasetInference, progress: ProgressCallback
) -> list[str]:
    """Compare the images of `validation` and `test`, and return warnings.

    Raises InputError for a copy, or for more near-duplicates than `MAX_NEAR_DUPLICATE_FRACTION`.
    """

    def describe_pairs(pairs: IndexPairs, relation: str) -> str:
        test_index, validation_index = pairs[0]
        return (
            f"{len(pairs):,} of {len(test.paths):,} test images {relation}, "
            f"such as {test.paths[test_index].name} and {validation.paths[validation_index].name}"
        )

    validation_indices = {digest: test_index for test_index, digest in enumerate(validation.digests)}
    if copies := [
        (test_index, validation_indices[digest])
        for test_index, digest in enumerate(test.digests)
        if digest in validation_indices
    ]:
        raise InputError(f"the validation and test sets overlap: {describe_pairs(copies, 'are copies')}")
    if not (duplicates := _find_near_duplicate_pairs(validation, test, progress)):
        return []
    description = describe_pairs(duplicates, "are near-duplicates of a validation image")
    if len(duplicates) > MAX_NEAR_DUPLICATE_FRACTION * len(test.paths):
        raise InputError(
            f"the validation and test sets overlap: {description}. Test on other flights or terrain"
        )
    return [f"{description}."]


def _find_near_duplicate_pairs(
    validation: DatasetInference, test: DatasetInference, progress: ProgressCallback
) -> IndexPairs:
    key = "twins " + compute_sha256(msgspec.json.encode((__version__, validation.digests, test.digests)))
    with closing(KeyValueCache()) as cache:
        if cached := cache.get(key):
            return msgspec.json.decode(cached, type=IndexPairs)
        test_count = len(test.paths)
        partition_names = ["test"] * test_count + ["validation"] * len(validation.paths)
        matches = SimilarityIndex(test.paths + validation.paths, progress).find_near_duplicates(
            partition_names
        )
        pairs = [(pair.index, pair.other_index - test_count) for pair in matches if pair.index < test_count]
        cache.put(key, msgspec.json.encode(pairs))
    return pairs
