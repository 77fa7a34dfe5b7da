"""Write detections or records to one file: COCO results, JSON Lines or CSV."""

import csv
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import msgspec

from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.names import escape_spreadsheet_formula
from skytally.datasets.writer import xyxy_to_xywh
from skytally.export.result import ExportResult
from skytally.export.tables import TABLE_COLUMNS, iter_rows
from skytally.schema.records import Frame


def write_coco_results(flight: VerifiedFlight, path: Path, result: ExportResult) -> None:
    """Write every logged candidate, including those below the threshold, as average precision requires.

    If the flight ran with a label file, use that file's IDs and omit whatever has none: a generated ID could
    collide with another of its images or classes.
    """
    header = flight.header
    category_ids = header.category_ids or {name: number for number, name in enumerate(header.classes, 1)}
    with path.open("wb") as file:
        file.write(b"[")
        for frame in (record for record in flight.iter_records() if isinstance(record, Frame)):
            if frame.region:
                result.left_out["frames of which only some tiles were processed"] += 1
                continue
            image_id = frame.image_id if header.category_ids else frame.frame
            if image_id is None:
                result.left_out["frames that the flight's label file does not cover"] += 1
                continue
            for class_id, score, *xyxy in frame.candidates:
                category_id = category_ids.get(header.classes[class_id])
                if category_id is None:
                    result.left_out["detections of classes that the flight's label file lacks"] += 1
                    continue
                entry = {
                    "image_id": image_id,
                    "category_id": category_id,
                    "bbox": xyxy_to_xywh(xyxy),
                    "score": score,
                }
                file.write((b",\n" if result.written["detections"] else b"") + msgspec.json.encode(entry))
                result.written["detections"] += 1
        file.write(b"]\n")


def write_jsonl(flights: Iterable[VerifiedFlight], path: Path, result: ExportResult) -> None:
    """Write every record of `flights`, one per line."""
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        for flight in flights:
            for record in flight.iter_records():
                file.write(encoder.encode(record) + b"\n")
                result.written["records"] += 1


def write_csv(flights: Iterable[VerifiedFlight], path: Path, result: ExportResult, table: str) -> None:
    """Write the rows of `table`, a key of TABLE_COLUMNS."""
    # Without the byte-order mark, Excel decodes non-ASCII names incorrectly.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(TABLE_COLUMNS[table])
        for flight in flights:
            for row in (row for row_table, row in iter_rows(flight) if row_table == table):
                writer.writerow(map(_format_cell, row))
                result.written[table] += 1


def _format_cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if isinstance(value, bool):
        return str(value).lower()
    return escape_spreadsheet_formula(value) if isinstance(value, str) else value
