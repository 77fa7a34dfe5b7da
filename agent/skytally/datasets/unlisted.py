"""Images that exist and that the labels do not list: which flight each belongs to, and how it is scored.

An unlisted image belongs to a labelled flight if `group_by` assigns it, or if it shares a directory with
listed images. Other flights' images are never scored and never count as omitted. `Dataset.mark_omissions`
implements the omission rule.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from skytally.camera.images import list_images
from skytally.common.errors import InputError
from skytally.common.names import normalize_name
from skytally.datasets.builder import (
    UNCHECKED_NOTE,
    UNLISTED_NOTE_PREFIX,
    parse_image_id,
    remove_image_suffix,
    remove_unlisted_note,
)
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.discovery import find_images
from skytally.datasets.groups import flatten_fields, get_key_values
from skytally.datasets.lookup import get_image_directory, get_trailing_number, locate_images
from skytally.datasets.settings import UnlistedImages

logger = logging.getLogger(__name__)

_EMPTY_NAME = re.compile(r"(?<![a-z])(empty|background|negative|neg|bg)s?(?![a-z])", re.IGNORECASE)
_FORMATS_WITH_IMAGE_LIST = ("COCO", "CVAT", "Label Studio")
_MIN_SERIES_LENGTH = 5
_MIN_BLOCK_LENGTH = 100
_MAX_CLASS_FRACTION = 0.9
_MIN_EMPTY_COUNT = 10
_MIN_EMPTY_FRACTION = 0.25
_MAX_DISTANT_FRACTION = 0.1


@dataclass(slots=True)
class _ImageEntry:
    """One image. `row` indexes `Dataset.images`, and is negative for an unlisted image."""

    path: PurePath
    image: LabelledImage
    row: int
    flights: tuple[str, ...] = ()
    """Empty for an image of another flight; several where the flight is ambiguous."""


def find_listed_paths(dataset: Dataset) -> list[Path]:
    """Return the absolute path of each listed image, or [] if they cannot all be located."""
    try:
        return [Path(os.path.normpath(path.absolute())) for path in locate_images(dataset)]
    except InputError:
        logger.debug("Cannot locate the images of %s", dataset.path, exc_info=True)
        return []


def resolve_unlisted_files(
    dataset: Dataset, mode: UnlistedImages | None, group_by: str | None, excluded: Collection[Path] = ()
) -> Dataset:
    """Compare `dataset` with its image directory. `excluded` are files that another label set lists.

    Call it before selecting flights or partitions. Returns `dataset` if its images cannot be located.
    """
    if not (paths := find_listed_paths(dataset)):
        return dataset
    root, listed_files = Path(os.path.normpath(get_image_directory(dataset).absolute())), {*paths, *excluded}
    if all(image.name for image in dataset.images):
        # Names that resolve outside `root`, as in a split, add their directories to the search.
        external_directories = {path.parent for path in paths if not path.is_relative_to(root)}
        files = {file for directory in (root, *external_directories) for file in find_images(directory)}
        unlisted = _name_files(dataset, paths, sorted(files - listed_files), root)
    else:
        unlisted = _number_files(dataset, paths, list_images(root), listed_files)
    dataset = replace(dataset, notes=remove_unlisted_note(dataset.notes), unlisted_file_count=len(unlisted))
    return resolve_unlisted(dataset, paths, unlisted, "empty" if dataset.open_ended else mode, group_by, root)


def resolve_unlisted(
    dataset: Dataset,
    listed_paths: Sequence[PurePath],
    unlisted: Sequence[tuple[PurePath, LabelledImage]],
    mode: UnlistedImages | None,
    group_by: str | None,
    root: PurePath,
) -> Dataset:
    """Add the labelled flights' `unlisted` images as empty if `mode` is `empty`; if None, mark omissions."""
    if not unlisted:
        return dataset
    entries = [_ImageEntry(path, dataset.images[row], row) for row, path in enumerate(listed_paths)] + [
        _ImageEntry(path, image, -1 - index) for index, (path, image) in enumerate(unlisted)
    ]
    _assign_declared_flights(dataset, entries, group_by)
    declared_rows = {entry.row for entry in entries if entry.flights}
    _exclude_other_flights(entries)
    entries.sort(key=lambda entry: (entry.path.parent.parts, _get_natural_key(entry.path.name)))
    for directory, group in groupby(entries, key=lambda entry: entry.path.parent):
        pending = [entry for entry in group if entry.flights or entry.row not in declared_rows]
        _infer_flights(dataset, pending, is_root=directory == root)
    all_flights = tuple(dict.fromkeys(entry.flights[0] for entry in entries if entry.row >= 0))
    for entry in entries:
        if not entry.flights and _is_named_empty(entry.path, root):
            entry.flights = all_flights

    labelled_flight_count = sum(entry.row < 0 and bool(entry.flights) for entry in entries)
    outcome = f"{UNLISTED_NOTE_PREFIX}, scored as empty" if mode == "empty" else UNCHECKED_NOTE
    other_outcome = f"{UNLISTED_NOTE_PREFIX}, assumed to be of other flights and not scored"
    counts = {outcome: labelled_flight_count, other_outcome: len(unlisted) - labelled_flight_count}
    notes = [f"{dataset.path}: {description}: {count:,}" for description, count in counts.items() if count]
    dataset = replace(dataset, notes=dataset.notes + notes)
    if mode == "empty":
        return _add_empty_images(dataset, entries, group_by)
    if mode == "unchecked":
        return dataset
    sequences: dict[str, list[int]] = defaultdict(list)
    for entry in entries:
        for flight in entry.flights:
            sequences[flight].append(entry.row)
    return dataset.mark_omissions(sequences.values())


def _name_files(
    dataset: Dataset, paths: list[Path], files: list[Path], root: Path
) -> list[tuple[PurePath, LabelledImage]]:
    """Give each of `files` a name and an id in the style of the listed images of its directory."""
    examples = {path.parent: (path, image) for path, image in zip(paths, dataset.images, strict=True)}
    used_ids = {str(image.id) for image in dataset.images}
    unlisted: list[tuple[PurePath, LabelledImage]] = []
    for file in files:
        name = Path(os.path.relpath(file, root)).as_posix()
        image_id: int | str = name
        if file.parent in examples:
            path, example = examples[file.parent]
            has_suffix = remove_image_suffix(example.name) != example.name
            name = PurePosixPath(example.name).with_name(file.name if has_suffix else file.stem).as_posix()
            is_stem_id = (
                example.id == parse_image_id(path.stem) and str(parse_image_id(file.stem)) not in used_ids
            )
            image_id = parse_image_id(file.stem) if is_stem_id else name
        used_ids.add(str(image_id))
        unlisted.append((file, LabelledImage(id=image_id, name=name)))
    return unlisted


def _number_files(
    dataset: Dataset, paths: list[Path], files: list[Path], listed_files: Collection[Path]
) -> list[tuple[PurePath, LabelledImage]]:
    """Number the unlisted `files` as `locate_images` does: by position, or by the numbers in their names."""
    frames: Sequence[int] = range(1, len(files) + 1)
    if len(files) < max(image.frame or 0 for image in dataset.images):
        offset = (dataset.images[0].frame or 0) - (get_trailing_number(paths[0].name) or 0)
        frames = [(get_trailing_number(file.name) or 0) + offset for file in files]
    pairs = zip(files, frames, strict=True)
    return [(file, LabelledImage(id=frame, frame=frame)) for file, frame in pairs if file not in listed_files]


def _get_natural_key(name: str) -> list[str]:
    return [
        token.zfill(20) if token.isdecimal() else token
        for token in re.split("([0-9]+)", normalize_name(name))
    ]


def _get_series(path: PurePath) -> tuple[PurePath, str]:
    """Return the directory, and the file name without its frame number and extension."""
    return path.parent, normalize_name(remove_image_suffix(path.name)).rstrip("0123456789")


def _is_named_empty(path: PurePath, root: PurePath) -> bool:
    return bool(_EMPTY_NAME.search(path.relative_to(root).as_posix() if root in path.parents else path.name))


def _assign_declared_flights(dataset: Dataset, entries: list[_ImageEntry], group_by: str | None) -> None:
    """Set the flights that `group_by` states. Without it, each directory of listed images is a flight."""
    if not group_by:
        for entry in entries[: len(dataset.images)]:
            entry.flights = (entry.path.parent.as_posix(),)
        return
    flights = get_key_values(replace(dataset, images=[entry.image for entry in entries]), group_by)
    for entry, flight in zip(entries, flights, strict=True):
        entry.flights = (flight or "",) if flight or entry.row >= 0 else ()


def _exclude_other_flights(entries: list[_ImageEntry]) -> None:
    listed_flights = {entry.flights for entry in entries if entry.row >= 0}
    for entry in entries:
        if entry.flights not in listed_flights:
            entry.flights = ()


def _infer_flights(dataset: Dataset, entries: list[_ImageEntry], is_root: bool) -> None:
    """Set the flights of one directory's unlisted `entries`, which are in name order."""
    if not (listed := [entry for entry in entries if entry.row >= 0]):
        return
    other_series = _find_other_series(entries, listed)
    entries = [entry for entry in entries if entry.flights or _get_series(entry.path) not in other_series]
    if is_root and _is_complete_block(dataset, entries, listed):
        return
    series_flights: dict[tuple[PurePath, str], set[str]] = defaultdict(set)
    for entry in listed:
        series_flights[_get_series(entry.path)].update(entry.flights)
    runs = [list(run) for _, run in groupby(entries, key=lambda entry: bool(entry.flights))]
    for index, run in enumerate(runs):
        if run[0].flights:
            continue
        before = runs[index - 1][-1].flights if index else ()
        after = runs[index + 1][0].flights if index + 1 < len(runs) else ()
        for entry in run:
            candidates = series_flights.get(_get_series(entry.path), set())
            entry.flights = tuple(sorted(candidates if len(candidates) == 1 else {*before, *after}))


def _find_other_series(entries: list[_ImageEntry], listed: list[_ImageEntry]) -> set[tuple[PurePath, str]]:
    """Return the entirely unlisted name series that are other flights, as `day2_` is beside `day1_`."""
    lengths = Counter(_get_series(entry.path) for entry in entries)
    listed_series = {_get_series(entry.path) for entry in listed}
    unlisted_series = lengths.keys() - listed_series
    flights = {normalize_name(entry.flights[0]) for entry in listed}
    if all(_has_token(_get_series(entry.path)[1], normalize_name(entry.flights[0])) for entry in listed):
        return {
            series
            for series in unlisted_series
            if not any(_has_token(series[1], flight) for flight in flights)
        }
    name_patterns = {
        re.sub("[0-9]+", "0", series[1]) for series in listed_series if lengths[series] >= _MIN_SERIES_LENGTH
    }
    return {
        series
        for series in unlisted_series
        if lengths[series] >= _MIN_SERIES_LENGTH and re.sub("[0-9]+", "0", series[1]) in name_patterns
    }


def _has_token(text: str, token: str) -> bool:
    return bool(token and re.search(rf"(?<![^\W_]){re.escape(token)}(?![^\W_])", text))


def _is_complete_block(dataset: Dataset, entries: list[_ImageEntry], listed: list[_ImageEntry]) -> bool:
    """Whether the listed images are complete flights in a directory that several flights share.

    One pass over a person also gives consecutive images, so the content must show that it did not select
    them: many are empty, or the block is long and no class is in nearly all of it.
    """
    blocks = [flights for flights, _ in groupby(entry.flights for entry in entries) if flights]
    directory_name = normalize_name(listed[0].path.parent.name)
    values = (normalize_name(str(value)) for _, value in flatten_fields(listed[0].image.fields))
    if len(blocks) > len(set(blocks)) or (directory_name and directory_name in values):
        return False
    if _are_unlisted_few_and_distant(entries, listed):
        return True
    non_empty_images = [entry.image for entry in listed if entry.image.boxes]
    if len(listed) - len(non_empty_images) >= max(_MIN_EMPTY_COUNT, _MIN_EMPTY_FRACTION * len(listed)):
        return True
    counts = Counter(name for image in non_empty_images for name in {box.name for box in image.boxes})
    return (
        dataset.format in _FORMATS_WITH_IMAGE_LIST
        and len(non_empty_images) >= _MIN_BLOCK_LENGTH
        and max(counts.values()) < _MAX_CLASS_FRACTION * len(non_empty_images)
    )


def _are_unlisted_few_and_distant(entries: list[_ImageEntry], listed: list[_ImageEntry]) -> bool:
    """Whether the unlisted images are few, and numbered further from the listed block than it is long."""
    unlisted = [entry for entry in entries if entry.row < 0]
    first, last, *numbers = (
        get_trailing_number(e.path.name) or 0 for e in (listed[0], listed[-1], *unlisted)
    )
    return len(unlisted) <= _MAX_DISTANT_FRACTION * len(listed) and all(
        max(first - number, number - last) > max(last - first, len(listed)) for number in numbers
    )


def _add_empty_images(dataset: Dataset, entries: list[_ImageEntry], group_by: str | None) -> Dataset:
    """Insert each unlisted image after its predecessor, with the fields that are common to its flight."""
    fields_by_flight: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if entry.row >= 0:
            image_fields = dict(flatten_fields(entry.image.fields))
            common_fields = fields_by_flight.get(entry.flights[0], image_fields)
            fields_by_flight[entry.flights[0]] = {
                key: value for key, value in image_fields.items() if common_fields.get(key) == value
            }
    inserted: dict[int, list[LabelledImage]] = defaultdict(list)
    previous_row = -1
    for entry in entries:
        if entry.row >= 0:
            previous_row = entry.row
        elif group_by and len(entry.flights) > 1:
            raise InputError(
                f"{dataset.path}: the unlisted image {entry.image} could belong to flight {entry.flights[0]} "
                f"or {entry.flights[1]}. List it in the labels, or give a --group-by that covers it: "
                "`folder`, `pattern:REGEX` or a CSV file"
            )
        elif entry.flights:
            entry.image.fields = dict(fields_by_flight[entry.flights[0]])
            entry.image.is_unlisted = True
            inserted[previous_row].append(entry.image)
    images = inserted[-1] + [
        output_image for row, image in enumerate(dataset.images) for output_image in (image, *inserted[row])
    ]
    return replace(dataset, images=images)
