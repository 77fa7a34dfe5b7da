"""Merges several people's marks of one frame, so that no answer can remove an object that another marked."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from skytally.metrics.matcher import UNMATCHED, match_frame
from skytally.schema.records import FlightHeader, Label, LabelBox


def find_same_objects(
    header: FlightHeader, known: Sequence[LabelBox], added: Sequence[LabelBox]
) -> list[int]:
    """Return, for each of the `added` boxes, the index of the `known` box of the same object, or UNMATCHED.

    The pairs are one to one and by position. An ignored box pairs only with an identical one.
    """
    known_rows, added_rows = (
        [
            row
            for row, box in enumerate(boxes)
            if box.name in header.classes and not (box.ignore or box.difficult)
        ]
        for boxes in (known, added)
    )
    indices = [known.index(box) if box in known else UNMATCHED for box in added]
    known_rows = [row for row in known_rows if row not in indices]
    added_rows = [row for row in added_rows if indices[row] == UNMATCHED]
    candidates = [(header.classes.index(known[row].name), 1.0, *known[row].xyxy) for row in known_rows]
    frame = match_frame(header, candidates, [replace(added[row], fit="point") for row in added_rows])
    for known_row, column in zip(known_rows, frame.matches.label_index.tolist(), strict=True):
        if column != UNMATCHED:
            indices[added_rows[column]] = known_row
    return indices


def merge_labels(header: FlightHeader, frame: int, labels: Iterable[Label]) -> Label:
    """Return the union of the objects in `labels`. Its `marks` is None if there are no `labels`.

    An object keeps the box of the first label that has it, and is a bystander if any label says so.
    """
    merged = Label(frame=frame, marks=None)
    for label in labels:
        boxes = merged.marks = merged.marks or []
        added = label.marks or []
        for row, index in enumerate(find_same_objects(header, boxes, added)):
            if index == UNMATCHED:
                boxes.append(added[row])
            if row in label.bystanders:
                merged.bystanders = sorted(
                    {*merged.bystanders, len(boxes) - 1 if index == UNMATCHED else index}
                )
    return merged
