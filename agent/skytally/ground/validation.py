"""Range checks on received records. An invalid record is rejected before any metric is computed from it."""

from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import astuple

from skytally.common.files import compute_sha256
from skytally.link.protocol import InvalidMessageError
from skytally.schema.pose import Pose
from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Find,
    FlightHeader,
    GroundView,
    ImageRecord,
    Injection,
    Label,
    ReferenceCommand,
    ReferencePass,
    SpotCheckRequest,
    TrackPoint,
)
from skytally.schema.reference import REGION_GRID_SIZE, InjectionTotals
from skytally.schema.summary import Summary
from skytally.tracking.missed_objects import MIN_STATION_FIND_ID

MAX_COUNT = 1 << 53
MAX_MAGNITUDE = 10_000_000
"""The limit for values in pixels, metres or degrees."""
MIN_PROBABILITY = 1e-12
MAX_VERTEX_COUNT = 2000
"""The limit for a footprint, and for its hidden polygons together."""


def validate_seq(seq: int) -> None:
    """Raise `InvalidMessageError` unless `seq` is a valid sequence number."""
    _check_range("record sequence number", [seq], 1, MAX_COUNT - 1)


def validate_record(record: AnyRecord, jpeg: bytes) -> None:
    """Raise `InvalidMessageError` if a field of `record` is out of range, or `jpeg` has the wrong hash."""
    if isinstance(record, Find | SpotCheckRequest) and record.origin:
        _check_range("origin offset_s", [record.origin.offset_s or 0], 0, MAX_MAGNITUDE)
    match record:
        case ImageRecord():
            if not jpeg or compute_sha256(jpeg) != record.sha256:
                raise InvalidMessageError(f"image {record.name[:40]!r} does not match its SHA-256 hash")
        case FlightHeader():
            _validate_header(record)
        case Find():
            _check_range("find number", [record.find], 0, MIN_STATION_FIND_ID - 1)
            if record.place:
                _check_positions("find", [(record.place.lat_deg, record.place.lon_deg)])
        case TrackPoint():
            _check_positions("track", [(record.lat_deg, record.lon_deg), *record.seen])
            _check_magnitudes("track at_s and height_m", [[record.at_s or 0, record.height_m or 0]])
            _check_range("track vertex count", [len(record.seen)], 0, MAX_VERTEX_COUNT)
            if record.view:
                _validate_ground_view(record.view)
        case SpotCheckRequest():
            _check_range("pick chance", [record.chance], MIN_PROBABILITY, 1)
            _check_range("pick size", record.size, 1, MAX_MAGNITUDE)
            _check_magnitudes("pick candidates", record.candidates)
            _validate_pose(record.pose or Pose())
            _check_positions("pick subject_position", filter(None, [record.subject_position]))
        case ReferenceCommand():
            _check_positions("reference position", filter(None, [record.position]))
        case ReferencePass():
            _validate_reference_pass(record)
        case Injection():
            _check_range("injection size", record.size, 1, MAX_MAGNITUDE)
            _check_magnitudes("injection candidates", record.candidates)
            _check_magnitudes("injection targets", (target.xyxy for target in record.targets))
            _validate_pose(record.pose or Pose())
        case Label():
            _check_magnitudes("label candidates", record.candidates or ())
            _check_magnitudes("label marks", (box.xyxy for box in record.marks or ()))
            _check_range("label bystanders", record.bystanders, 0, len(record.marks or ()) - 1)
        case EndRecord():
            _check_range("summary ratio", _get_ratios(record.summary), 0, 1)
            _check_range("summary rate", _get_rates(record.summary), 0, MAX_COUNT)
            for row in record.ledger:
                _check_range("end ledger", row, 0, MAX_COUNT)
            for totals in record.reference_passes:
                _validate_reference_pass(totals.opening)
                _validate_injection_totals(totals.injections)


def _validate_reference_pass(record: ReferencePass) -> None:
    _check_range("reference pass number", [record.number], 1, MAX_COUNT - 1)
    for frame in record.frames:
        _check_range("reference frame size", frame.size, 1, MAX_MAGNITUDE)
        _check_magnitudes("reference frame candidates", frame.candidates)
        _check_magnitudes("reference frame marks", (box.xyxy for box in frame.marks or ()))
        _validate_pose(frame.pose or Pose())


def _validate_injection_totals(totals: InjectionTotals) -> None:
    frame_counts = [totals.compared_frames, *totals.changed_frames.values(), *totals.search_frames.values()]
    _check_range("injection frame count", frame_counts, 0, MAX_COUNT)
    _check_range("injection region count", map(len, totals.regions.values()), 0, REGION_GRID_SIZE**2)
    for counts in chain(totals.control.values(), *totals.regions.values(), *totals.recent.values()):
        _check_range("injection total", [counts.total], 0, MAX_COUNT)
        _check_range("injection found", [counts.found], 0, counts.total)


def _validate_header(header: FlightHeader) -> None:
    if len(header.classes) != len(header.thresholds):
        raise InvalidMessageError(
            f"flight needs one threshold per class, got {len(header.thresholds)} for {len(header.classes)}"
        )
    _check_range("flight thresholds", header.thresholds, 0, 1)
    if header.lens and not 1 <= header.lens.hfov_deg < 180:
        raise InvalidMessageError(
            f"flight field of view must be in [1, 180) degrees, got {header.lens.hfov_deg}"
        )
    fits = [entry.reliability for entry in header.calibration.classes.values()] if header.calibration else []
    _check_magnitudes(
        "calibration reliability", ((fit.slope, fit.bias, fit.unseen_per_object) for fit in fits)
    )


def _validate_ground_view(view: GroundView) -> None:
    _check_range("track frame and frame_count", [view.frame, view.frame_count], 0, MAX_COUNT)
    _check_range("track size", view.size, 1, MAX_MAGNITUDE)
    if view.region:
        for (start, end), length in zip((view.region[::2], view.region[1::2]), view.size, strict=True):
            _check_range("track region start", [start], 0, length - 1)
            _check_range("track region end", [end], start + 1, length)
    _check_range("track hidden polygon's vertex count", map(len, view.hidden), 3, MAX_VERTEX_COUNT)
    _check_range("track hidden vertex count", [sum(map(len, view.hidden))], 0, MAX_VERTEX_COUNT)
    _check_positions("track hidden", chain.from_iterable(view.hidden))
    _validate_pose(view.pose)


def _validate_pose(pose: Pose) -> None:
    _check_positions("pose", [(pose.lat_deg or 0, pose.lon_deg or 0), pose.home or (0, 0)])
    for name in ("height_m", "altitude_m", "height_above_ground_m", "laser_range_m"):
        _check_magnitudes(f"pose {name}", [[getattr(pose, name) or 0]])
    _check_range("pose errors", astuple(pose.errors) if pose.errors else (), 0, MAX_MAGNITUDE)
    _check_range("pose ground_error_m", [pose.ground_error_m or 0], 0, MAX_MAGNITUDE)
    _check_range("pose max_slope_deg", [pose.max_slope_deg or 0], 0, 89)
    _check_range("pose hfov_deg", [] if pose.hfov_deg is None else [pose.hfov_deg], 0.01, 179)
    _check_magnitudes("pose attitude", map(astuple, filter(None, (pose.aircraft, pose.gimbal))))


def _check_positions(subject: str, positions: Iterable[tuple[float, float]]) -> None:
    for lat_deg, lon_deg in positions:
        _check_range(f"{subject} lat_deg", [lat_deg], -90, 90)
        _check_range(f"{subject} lon_deg", [lon_deg], -360, 360)


def _check_magnitudes(field_name: str, rows: Iterable[Iterable[float]]) -> None:
    for row in rows:
        _check_range(field_name, row, -MAX_MAGNITUDE, MAX_MAGNITUDE)


def _check_range(field_name: str, values: Iterable[float], min_value: float, max_value: float) -> None:
    for value in values:
        if not min_value <= value <= max_value:
            raise InvalidMessageError(
                f"{field_name} must be in [{min_value}, {max_value}], got {str(value)[:40]}"
            )


def _get_ratios(summary: Summary) -> Iterator[float]:
    estimates = []
    for metrics in (summary.overall, summary.recent.overall, *summary.classes.values()):
        estimates += [metrics.precision, metrics.recall, metrics.f1, metrics.mean_iou]
    for metrics in summary.classes.values():
        estimates += [metrics.reference_recall, metrics.injected_recall, metrics.expected_recall]
    return (ratio for estimate in estimates for ratio in astuple(estimate) if ratio is not None)


def _get_rates(summary: Summary) -> Iterator[float]:
    groups = (summary.overall, summary.recent.overall, *summary.classes.values())
    for estimate in (summary.false_alerts_per_minute, *(group.false_positives_per_frame for group in groups)):
        yield from (rate for rate in astuple(estimate) if rate is not None)
