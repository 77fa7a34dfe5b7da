"""MOTChallenge text: frame, identity, left, top, width, height, flag, then class or world position.

- Frames are 1-based. The file covers every frame of its sequence, including those with no row.
- Pixels are 1-based too, except in CVAT exports, which are identified by their `labels.txt`.
- A flag of 0 defines an ignored region. The class is `person` unless a row of 8 or 9 columns has another.
- VisDrone video files have the same first six columns, followed by VisDrone's columns.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from skytally.common.errors import InputError
from skytally.common.files import read_text
from skytally.datasets.builder import PREDICTIONS_MESSAGE, DatasetBuilder, check_image_count, parse_image_size
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.discovery import find_entry
from skytally.datasets.formats import visdrone
from skytally.datasets.formats.shapes import xywh_to_xyxy
from skytally.datasets.parsing import MAX_SETTINGS_BYTES, error_context, read_class_names
from skytally.datasets.tables import iter_numeric_rows, parse_number, require_integer

STANDARD_COLUMN_COUNTS = (9, 10)
# MOT16 and later. The benchmark's distractor classes become ignored `person` regions.
_CLASSES = dict.fromkeys((-1, 0, 1, 2, 7, 8, 12, 13), "person")
_CLASSES |= {
    3: "car",
    4: "bicycle",
    5: "motorbike",
    6: "vehicle",
    9: "occluder",
    10: "occluder",
    11: "occluder",
}
_DISTRACTOR_CLASS_IDS = (2, 7, 8, 12, 13)


def is_sequence(path: Path) -> bool:
    """Return whether the name of `path` or a nearby `seqinfo.ini` identifies it as a MOT file."""
    return path.stem.lower() == "gt" or find_entry(_get_sequence_directory(path), "seqinfo.ini") is not None


def read_dataset(path: Path, builder: DatasetBuilder) -> Dataset:
    """Read the MOT file `path` and its `seqinfo.ini`. Raises InputError for an invalid row."""
    rows = list(iter_numeric_rows(path))
    for location, row in rows:
        if not 6 <= len(row) <= 10 or len(row) != len(rows[0][1]):
            raise InputError(f"{location}: {len(row)} numbers, where MOT has 6 to 10, as many in every row")
    names_file = find_entry(path.parent, "labels.txt")
    names = dict(enumerate(read_class_names(names_file), 1)) if names_file and names_file != path else {}
    is_visdrone = (
        builder.label_format == "visdrone"
        if builder.label_format
        else _has_visdrone_columns(path, [row for _, row in rows])
    )

    sequence_directory = _get_sequence_directory(path)
    info = _read_sequence_info(sequence_directory)
    with error_context(f"{sequence_directory / 'seqinfo.ini'}"):
        length = require_integer(parse_number(info.get("seqlength", "0")), "seqLength")
        check_image_count(length)
        size = parse_image_size(
            parse_number(info.get("imwidth", "0")), parse_number(info.get("imheight", "0"))
        )
    boxes: dict[int, list[LabelledBox]] = {}
    for location, row in rows:
        with error_context(location):
            box = visdrone.parse_box(row[2:], builder) if is_visdrone else _parse_box(row, names, builder)
            boxes.setdefault(_parse_frame_number(row[0], length), []).append(box)

    fields = {
        "sequence": info.get("name") or (sequence_directory.name if path.stem.lower() == "gt" else path.stem)
    }
    images = [
        LabelledImage(id=frame, frame=frame, size=size, boxes=boxes.get(frame, []), fields=fields)
        for frame in range(1, (length or max(boxes, default=0)) + 1)
    ]
    declared = visdrone.SCORED_CLASSES if is_visdrone else names or {1: "person"}
    directory = find_entry(sequence_directory, info.get("imdir", "img1").lower())
    return builder.build_dataset("MOT", images, declared, directory, open_ended=not length)


def _get_sequence_directory(path: Path) -> Path:
    directory = path.absolute().parent
    return directory.parent if directory.name.lower() == "gt" else directory


def _read_sequence_info(sequence_directory: Path) -> dict[str, str]:
    path = find_entry(sequence_directory, "seqinfo.ini")
    text = read_text(path, MAX_SETTINGS_BYTES) if path else ""
    settings = (re.match(r"(\w+)\s*[=:](.*)", line.strip()) for line in text.splitlines())
    return {setting[1].lower(): setting[2].strip() for setting in settings if setting}


def _has_visdrone_columns(path: Path, rows: list[list[float]]) -> bool:
    """Return whether `rows` are VisDrone's. In MOT, columns 8 to 10 are -1 or a position in metres.

    Raises InputError if they could be either: tools also fill MOT's unused columns with 0 or 1.
    """
    if not rows or not all(
        len(row) == visdrone.VIDEO_COLUMN_COUNT and row[7] in visdrone.CLASSES and {*row[8:]} <= {0, 1, 2}
        for row in rows
    ):
        return False
    if any(row[7] > 1 for row in rows):
        return True
    if is_sequence(path):
        return False
    raise InputError(
        f"{path}: column 8 could be a MOT world position or a VisDrone class; "
        "give --label-format mot or --label-format visdrone"
    )


def _parse_frame_number(raw_value: float, length: int) -> int:
    frame = require_integer(raw_value, "frame")
    if frame < 1:
        raise ValueError(f"frame {frame}, but MOT counts frames from 1")
    if length and frame > length:
        raise ValueError(f"frame {frame}, but seqinfo.ini has seqLength={length}")
    check_image_count(frame)
    return frame


def _parse_box(row: Sequence[float], names: dict[int, str], builder: DatasetBuilder) -> LabelledBox:
    flag = row[6] if len(row) > 6 else 1
    if flag not in (-1, 0, 1):
        raise ValueError(f"it has a score: {PREDICTIONS_MESSAGE}")
    class_id = require_integer(row[7], "class") if len(row) in (8, 9) else -1
    has_custom_name = bool(names) and class_id != -1
    name = (names if has_custom_name else _CLASSES).get(class_id)
    if name is None:
        raise ValueError(f"class {class_id} has no name; list the classes in labels.txt beside this file")
    origin_px = 0 if names else 1
    xyxy = xywh_to_xyxy(row[2] - origin_px, row[3] - origin_px, row[4], row[5])
    return builder.create_box(
        name, xyxy, ignore=not flag or (not has_custom_name and class_id in _DISTRACTOR_CLASS_IDS)
    )
