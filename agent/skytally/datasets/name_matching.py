"""Matches the image names in a label file to image paths."""

from collections import defaultdict
from collections.abc import Sequence

from skytally.common.names import normalize_name
from skytally.datasets.builder import normalize_image_name, remove_image_suffix
from skytally.datasets.discovery import IMAGE_DIRECTORY_NAMES

PathComponents = tuple[str, ...]


def match_image_names(names: Sequence[str], image_paths: Sequence[str]) -> dict[int, int]:
    """Map the index of each of `names` that has a match to its index in `image_paths`.

    - Letter case, the extension and leading directories that only one side has are ignored.
    - So is a layout directory in a path: `north/1` matches `north/images/1.jpg`.
    - Differing directories are ignored only if they differ for every name, as after a move. Otherwise
      `monday/0001.jpg` would match `tuesday/0001.jpg`.

    Raises ValueError if a name matches two images, or two names match one image.
    """
    indices_by_suffix: dict[PathComponents, list[int]] = defaultdict(list)
    split_paths = list(map(_split_name, image_paths))
    for index, components in enumerate(split_paths):
        without_layout = (
            *(component for component in components[:-1] if component not in IMAGE_DIRECTORY_NAMES),
            *components[-1:],
        )
        for suffix in {
            variant[start:] for variant in (components, without_layout) for start in range(len(variant))
        }:
            indices_by_suffix[suffix].append(index)

    # For each name: the number of leading directories that match no image, and the remaining suffix.
    suffixes: dict[int, tuple[int, PathComponents]] = {}
    for row, components in enumerate(map(_split_name, names)):
        dropped_count = next(
            (start for start in range(len(components)) if components[start:] in indices_by_suffix), None
        )
        if dropped_count is not None:
            suffixes[row] = dropped_count, components[dropped_count:]
    # A path that is all suffix, such as a bare file name, has no directory that could differ.
    complete_paths = set(split_paths)
    max_dropped_count = min(
        (
            dropped_count
            for dropped_count, suffix in suffixes.values()
            if dropped_count + len(suffix) > 1 and not (dropped_count and suffix in complete_paths)
        ),
        default=0,
    )

    row_by_index: dict[int, int] = {}
    for row, (dropped_count, suffix) in suffixes.items():
        if dropped_count <= max_dropped_count or suffix in complete_paths:
            index = _select_candidate(names[row], indices_by_suffix[suffix], image_paths)
            if (other_row := row_by_index.setdefault(index, row)) != row:
                raise ValueError(f"both {names[other_row]} and {names[row]} could mean {image_paths[index]}")
    return {row: index for index, row in row_by_index.items()}


def _split_name(name: str) -> PathComponents:
    components = remove_image_suffix(normalize_image_name(name)).split("/")
    return tuple(normalize_name(component) for component in components if component not in ("", ".", ".."))


def _select_candidate(name: str, candidates: list[int], image_paths: Sequence[str]) -> int:
    if len(candidates) > 1:
        exact_matches = [index for index in candidates if f"/{image_paths[index]}".endswith(f"/{name}")]
        if len(exact_matches) != 1:
            first, second = (exact_matches or candidates)[:2]
            raise ValueError(f"{name} could be {image_paths[first]} or {image_paths[second]}")
        return exact_matches[0]
    return candidates[0]
