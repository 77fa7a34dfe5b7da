"""Flatten a flight into the tables that CSV and Parquet share.

- `frames` lists every processed frame, so a frame with no detection differs from one never processed.
- `labels` has one row with no class for a frame labelled as empty, and no row for an unlabelled frame.
- The frames, labels and subjects of reference passes are not part of the search, so no table has them.
- An unknown value is None, never 0.
"""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from skytally.audit.verified_flight import VerifiedFlight
from skytally.reports.formatting import describe_position_limitation
from skytally.schema.pose import Pose
from skytally.schema.records import Frame, FrameOrigin, Label
from skytally.tracking.flight_contents import FindHistory

Row = tuple[Any, ...]


def _define_columns(**column_types: type) -> dict[str, type]:
    return {"flight_id": str, **column_types}


_BOX_COLUMNS = dict.fromkeys(("x1", "y1", "x2", "y2"), float)
_POSITION_COLUMNS = dict.fromkeys(("lat_deg", "lon_deg"), float)
ORIGIN_COLUMNS = {"file": str, "file_frame": int, "offset_s": float, "local_time": str}
TABLE_COLUMNS = {
    "detections": _define_columns(
        frame=int, picture=str, at_s=float, utc=datetime, **{"class": str}, score=float, alert=bool,
        **_BOX_COLUMNS,
    ),
    "frames": _define_columns(
        frame=int, picture=str, at_s=float, utc=datetime, width=int, height=int, candidates=int, alerts=int,
        skipped=int, chance=float, brightness=float, sharpness=float, **_POSITION_COLUMNS, height_m=float,
        **ORIGIN_COLUMNS,
        altitude_m=float, height_above_ground_m=float, height_source=str, ground_sample_m=float,
    ),
    "labels": _define_columns(
        frame=int, labelled_by=str, **{"class": str}, ignored=bool, difficult=bool, **_BOX_COLUMNS
    ),
    "finds": _define_columns(
        find=int, utc=datetime, **{"class": str}, score=float, review=str, frame=int, sightings=int,
        **_POSITION_COLUMNS, radius_m=float, position_note=str, **ORIGIN_COLUMNS,
    ),
    "flights": _define_columns(
        drone=str, began=datetime, model=str, model_sha256=str, calibrated=bool, simulated=bool,
        verdict=str, integrity=str, failures=str,
    ),
}  # fmt: skip
"""The type of each column, by table and column name. The names are public."""


def iter_rows(flight: VerifiedFlight) -> Iterator[tuple[str, Row]]:
    """Yield the table name and the values of every row, in one pass over the log."""
    for table, values in _iter_rows_without_id(flight):
        yield table, (flight.header.flight_id, *values)


def get_origin_values(origin: FrameOrigin | None) -> Row:
    """Return the values of ORIGIN_COLUMNS, which are all None for a live source."""
    return (origin.file, origin.frame, origin.offset_s, origin.local_time or None) if origin else (None,) * 4


def _iter_rows_without_id(flight: VerifiedFlight) -> Iterator[tuple[str, Row]]:
    header = flight.header
    for record in flight.iter_records():
        if isinstance(record, Frame) and record.reference_pass is None and record.region is None:
            yield from _iter_frame_rows(record, header.classes, header.thresholds)
    for _, label in sorted(flight.labels.items()):
        yield from (("labels", row) for row in _iter_label_rows(label))
    for find_number, history in flight.finds.items():
        yield "finds", _build_find_row(history, flight.get_decision(find_number))
    provenance = (header.drone, _to_datetime(header.utc_s), header.model, header.pipeline.model_sha256)
    outcome = (flight.verdict, flight.integrity, " ".join(flight.failures) or None)
    yield "flights", (*provenance, header.calibration is not None, header.simulated, *outcome)


def _iter_frame_rows(frame: Frame, classes: list[str], thresholds: list[float]) -> Iterator[tuple[str, Row]]:
    """Yield the `detections` rows of `frame`, then its `frames` row."""
    frame_columns = (frame.frame, frame.name or None, frame.at_s, _to_datetime(frame.utc_s))
    detection_count = 0
    for class_id, score, *xyxy in frame.candidates:
        meets_threshold = score >= thresholds[class_id]
        detection_count += meets_threshold
        yield "detections", (*frame_columns, classes[class_id], score, meets_threshold, *xyxy)
    pose = frame.pose or Pose()
    counts = (len(frame.candidates), detection_count, frame.skipped)
    conditions = (frame.chance, frame.brightness, frame.sharpness, pose.lat_deg, pose.lon_deg, pose.height_m)
    heights = (pose.altitude_m, pose.height_above_ground_m, pose.height_source, frame.ground_sample_m)
    yield (
        "frames",
        (*frame_columns, *frame.size, *counts, *conditions, *get_origin_values(frame.origin), *heights),
    )


def _iter_label_rows(label: Label) -> Iterator[Row]:
    if label.marks == []:
        yield (label.frame, label.by, *[None] * 7)
    for box in label.marks or ():
        yield label.frame, label.by, box.name or None, box.ignore, box.difficult, *box.xyxy


def _build_find_row(history: FindHistory, decision: str | None) -> Row:
    find, position = history.latest, history.latest.place
    return (
        find.find,
        None if history.first.origin else _to_datetime(history.first.utc_s),
        find.name,
        find.score,
        decision,
        find.frame,
        find.sightings,
        *((position.lat_deg, position.lon_deg, position.radius_m) if position else (None, None, None)),
        describe_position_limitation(find) or None,
        *get_origin_values(history.first.origin),
    )


def _to_datetime(utc_s: float) -> datetime:
    return datetime.fromtimestamp(utc_s, timezone.utc)
