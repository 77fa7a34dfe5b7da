"""Assigns each image to a group, such as a flight or an area.

A key is a field such as `source.video`, `folder`, `pattern:REGEX`, or a CSV file of images and groups.

- An image without a group is an error: in a group of its own, it could leak across partitions.
- Groups that differ only in letter case or surrounding whitespace are the same group.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from skytally.common.errors import InputError
from skytally.common.names import format_names, normalize_name
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.discovery import IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES
from skytally.datasets.lookup import locate_images
from skytally.datasets.name_matching import match_image_names
from skytally.datasets.parsing import error_context
from skytally.datasets.partitions import PARTITION_BY_DIRECTORY_NAME
from skytally.datasets.tables import IMAGE_COLUMN_NAMES, normalize_column_name, read_table

_KEY_SYNTAX = "a field such as source.video, `folder`, `pattern:REGEX` on the image's name, or a CSV file."
LAYOUT_DIRECTORY_NAMES = {"/", *LABEL_DIRECTORY_NAMES, *IMAGE_DIRECTORY_NAMES, *PARTITION_BY_DIRECTORY_NAME}
_GROUP_COLUMN_NAMES = "flight flightid flightname group area sequence video site day"
_MAX_FIELD_DEPTH = 20
_CSV_KEY = re.compile(r"(.+\.(?:csv|tsv|txt))(?::(.+))?", re.IGNORECASE)


def get_groups(dataset: Dataset, key: str, column_names: str = _GROUP_COLUMN_NAMES) -> list[str]:
    """Return the group of each image under `key`. `column_names` lists the accepted CSV column names.

    Raises InputError if `key` is invalid or an image has no group.
    """
    values = get_key_values(dataset, key, column_names)
    if ungrouped := [image for image, value in zip(dataset.images, values, strict=True) if value is None]:
        raise InputError(
            f"{dataset.path}: `{key}` has no value for {len(ungrouped):,} of {len(values):,} images, "
            f"such as {ungrouped[0]}" + ", or its rows disagree" * (dataset.format == "CSV")
        )
    return [value for value in values if value is not None]


def get_key_values(dataset: Dataset, key: str, column_names: str = _GROUP_COLUMN_NAMES) -> list[str | None]:
    """Return the value of `key` for each image, or None for an image that has none."""
    spellings: dict[str, str] = {}
    return [
        spellings.setdefault(normalize_name(text), text) if text else None
        for text in _resolve_key(dataset, key.strip(), column_names)
    ]


def get_field(image: LabelledImage, key: str) -> Any:
    """Return the field at the dotted, case-insensitive path `key`, or None if `image` lacks it."""
    if key in image.fields:
        return image.fields[key]
    return next(
        (
            value
            for name, value in flatten_fields(image.fields)
            if normalize_name(name) == normalize_name(key)
        ),
        None,
    )


def flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and value of each leaf of the nested `fields`."""
    for name, value in fields.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_FIELD_DEPTH:
            yield from flatten_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _resolve_key(dataset: Dataset, key: str, headings: str) -> list[str]:
    values = [get_field(image, key) for image in dataset.images]
    if any(value is not None for value in values):
        return [_format_value(value) for value in values]
    kind, _, pattern = key.partition(":")
    if kind.lower() in ("pattern", "regex"):
        return _group_by_pattern(dataset, pattern)
    if key.lower() == "folder":
        return _group_by_directory(dataset)
    if csv_match := _CSV_KEY.fullmatch(key):
        return _group_by_csv(dataset, Path(csv_match[1]), csv_match[2], headings)
    field_names = sorted(
        {name for image in dataset.images[:1000] for name, _ in flatten_fields(image.fields)}
    )
    suggestions = difflib.get_close_matches(key, field_names, n=1) or [
        candidate for candidate in field_names if candidate.endswith(f".{key}")
    ]
    hint = (
        f"did you mean `{suggestions[0]}`?"
        if suggestions
        else f"available fields: {format_names(field_names, 20)}."
    )
    raise InputError(f"{dataset.path}: no image has the field `{key}`; {hint} A key is {_KEY_SYNTAX}")


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def _group_by_pattern(dataset: Dataset, pattern: str) -> list[str]:
    try:
        compiled = re.compile(pattern, re.IGNORECASE)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"pattern:{pattern} is not a regular expression: {error}") from error
    # Try the base name first: a pattern that starts with ^ usually refers to it.
    names = ((image.name, PurePosixPath(image.name).name) for image in dataset.images)
    matches = (
        compiled.search(name if "/" in pattern else base_name) or compiled.search(name)
        for name, base_name in names
    )
    return ["/".join(filter(None, match.groups() or [match[0]])) if match else "" for match in matches]


def _group_by_directory(dataset: Dataset) -> list[str]:
    """Group by directory, ignoring layout names: a flight's frames in `train` and `val` are one flight."""
    names = [PurePosixPath(image.name) for image in dataset.images]
    if dataset.image_directory and not any(name.parent.name for name in names):
        names = [
            PurePosixPath(path.relative_to(dataset.image_directory).as_posix())
            for path in locate_images(dataset)
        ]
    return [
        "/".join(
            component for component in name.parent.parts if component.lower() not in LAYOUT_DIRECTORY_NAMES
        )
        for name in names
    ]


def _group_by_csv(dataset: Dataset, path: Path, column: str | None, headings: str) -> list[str]:
    aliases = {
        "image": IMAGE_COLUMN_NAMES + " name",
        "group": normalize_column_name(column or "") or headings,
    }
    expected_columns = f"an image and its group, as in filename,{column or headings.split()[0]}"
    table = read_table(
        path,
        aliases,
        lambda matches: "image" in matches and ("group" in matches or not column),
        expected_columns,
    )
    image_column = table.columns["image"]
    other_columns = [
        index for index, column_name in enumerate(table.header) if column_name and index != image_column
    ]
    if "group" not in table.columns and len(other_columns) > 1:
        raise InputError(f"{path}: specify the group column, as in {path}:{table.header[other_columns[0]]}")
    group_column = table.columns.get("group", other_columns[0])
    group_by_image: dict[str, str] = {}
    for location, cells in table.rows:
        if normalize_name(
            group_by_image.setdefault(cells[image_column], cells[group_column])
        ) != normalize_name(cells[group_column]):
            raise InputError(
                f"{location}: {cells[image_column]} is already in {group_by_image[cells[image_column]]}"
            )
    groups = list(group_by_image.values())
    with error_context(path):
        matches = match_image_names(
            [image.name or str(image.id) for image in dataset.images], list(group_by_image)
        )
    return [groups[matches[row]] if row in matches else "" for row in range(len(dataset.images))]
