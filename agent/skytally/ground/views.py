"""Builds the JSON that the page reads. The caller holds the station state's lock.

No view of a spot check contains the detector's boxes: only the response to its label does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from skytally import __version__
from skytally.geo.flight_map import MAX_TRACK_GAP_S, get_leg, get_time_s
from skytally.geo.geolocation import get_height_above_ground_m
from skytally.ground.annotation_service import SpotCheckKey
from skytally.ground.basemap import Basemap
from skytally.ground.drone_status import DroneStatusTracker
from skytally.ground.flight_state import FlightState
from skytally.ground.position_formats import format_position
from skytally.ground.state import StationState
from skytally.metrics.requirement import get_false_positive_limit, get_validated_rate
from skytally.reports.formatting import describe_origin
from skytally.schema.calibration import Calibration
from skytally.schema.messages import SummaryMessage
from skytally.schema.pose import GeoPosition
from skytally.schema.records import FlightHeader, Label, TrackPoint
from skytally.tracking.missed_objects import MIN_STATION_FIND_ID

MAX_TRACK_POINTS_PER_UPDATE = 5000
MAX_HISTORY_POINTS = 240
MAX_EVENTS = 6
_CHARTED_METRICS = ("recall", "false_positives_per_frame", "precision", "mean_iou")

JsonView = dict[str, Any]


class UpdateCursor(NamedTuple):
    """A page's offsets into the flight changes, alert changes and track points of one station run."""

    flights: int = 0
    alerts: int = 0
    track: int = 0


def build_updates(state: StationState, cursor: UpdateCursor, now_s: float) -> JsonView:
    """Return every drone's status at `now_s`, and the flights, alerts and track changed after `cursor`."""
    registry, flights = state.registry, state.flights
    points = registry.track_points[cursor.track : cursor.track + MAX_TRACK_POINTS_PER_UPDATE]
    return {
        "run": state.view_id,
        "search": _build_search_view(state),
        "flight_keys": list(flights),
        "cursor": UpdateCursor(
            registry.flight_changes.cursor, registry.alert_changes.cursor, cursor.track + len(points)
        ),
        "drones": [_build_drone_view(state, drone, now_s) for drone in state.drones.values()],
        "flights": [
            _build_flight_view(flights[key]) for key in registry.flight_changes.list_changes(cursor.flights)
        ],
        "alerts": [
            build_alert_view(state, key, number)
            for key, number in registry.alert_changes.list_changes(cursor.alerts)
        ],
        "track": [
            (key, get_time_s(point), point.lat_deg, point.lon_deg, point.seen, get_leg(point))
            for key, point in points
        ],
        "max_track_gap_s": MAX_TRACK_GAP_S,
        "refusals": list(state.recent_rejections),
    }


def _build_search_view(state: StationState) -> JsonView:
    searches = state.registry.searches
    return {
        "number": searches.current.number,
        "first_utc_s": searches.current.first_utc_s,
        "flight_count": len(state.registry.list_search_flights()),
        "stored_flight_count": len(searches.entries),
        "archived_unreviewed_count": sum(entry.unreviewed_count or 0 for entry in searches.entries.values()),
    }


def build_settings_view(coordinate_format: str, basemaps: Sequence[Basemap]) -> JsonView:
    """Return the station's settings that the page needs."""
    return {
        "coordinate_format": coordinate_format,
        "basemaps": [
            {"attribution": entry.attribution, "tile_size_px": entry.tile_size_px, "min_zoom": entry.min_zoom}
            for entry in basemaps
        ],
    }


def _format_position(position: GeoPosition | TrackPoint | None) -> dict[str, str] | None:
    return format_position(position.lat_deg, position.lon_deg) if position else None


def build_spot_check_view(flight: FlightState, key: SpotCheckKey) -> JsonView:
    """Return what the page needs in order to label the spot check `key`."""
    assert flight.header is not None
    request = flight.spot_checks[key.frame]
    return key._asdict() | {
        "drone": flight.row.drone,
        "flight_id": flight.row.flight_id,
        "is_reference": request.reference_pass is not None,
        "utc_s": request.utc_s,
        "origin": request.origin and describe_origin(request.origin, with_time=False),
        "size": request.size,
        "height_m": get_height_above_ground_m(request.pose),
        "picture": _build_image_url(flight, request.picture),
        "classes": flight.header.classes,
    }


def build_history(flight: FlightState, class_name: str | None) -> list[JsonView]:
    """Return a subsampled time series of the metrics of `class_name`, or of all classes if it is None."""
    latest, _ = flight.get_metrics_and_verdict()
    summaries = [
        entry for entry in flight.summaries.messages if class_name is None or class_name in entry.classes
    ]
    stride = len(summaries) // MAX_HISTORY_POINTS + 1
    points = (
        _build_history_point(summary, class_name) for summary in (*summaries[::stride], latest) if summary
    )
    return [point for point in points if point]


def _build_history_point(summary: SummaryMessage, class_name: str | None) -> JsonView | None:
    metrics = summary.overall if class_name is None else summary.classes.get(class_name)
    if metrics is None:
        return None
    time_s = summary.t_s if summary.recording_s is UNSET else summary.recording_s
    return {"t_s": time_s} | {key: getattr(metrics, key) for key in _CHARTED_METRICS}


def _build_drone_view(state: StationState, drone: DroneStatusTracker, now_s: float) -> JsonView:
    status, flight = drone.status, state.find_flight(drone.status)
    point = flight.track_points[-1] if flight and flight.track_points else None
    return {
        "name": status.drone,
        "link": drone.get_link_state(now_s),
        "age_s": drone.get_age_s(now_s),
        "has_namesake": drone.has_name_conflict(now_s),
        "state": status.state,
        "health": status.health,
        "unsent": status.unsent,
        "flight": flight.row.key if flight else None,
        "position": point
        and {"lat_deg": point.lat_deg, "lon_deg": point.lon_deg, "texts": _format_position(point)},
    }


def _build_flight_view(flight: FlightState) -> JsonView:
    summary, verdict_details = flight.get_metrics_and_verdict()
    reference = verdict_details.reference if verdict_details else None
    submissions, open_checks = flight.delivery.submissions.values(), flight.count_open_spot_checks()
    latest_label = next(
        (entry.annotation for entry in reversed(submissions) if isinstance(entry.annotation, Label)), None
    )
    return {
        "key": flight.row.key,
        "drone": flight.row.drone,
        "flight_id": flight.row.flight_id,
        "about": _build_header_view(flight.header) if flight.header else None,
        "ended": flight.end is not None,
        "figures": summary,
        "judgement": verdict_details,
        "injection_example": _build_image_url(flight, reference.example_picture if reference else None),
        "checks_waiting": open_checks.unanswered,
        "checks_to_redo": open_checks.redo,
        "answers_unlogged": len(flight.delivery.list_pending()),
        "counts_late_answers": flight.can_score_late_annotations(),
        "declined": [entry.rejection_reason for entry in submissions if entry.rejection_reason][-MAX_EVENTS:],
        "labelled_by": latest_label.by if latest_label else None,
        "events": sorted(flight.events, key=lambda event: event.seq)[-MAX_EVENTS:],
    }


def _build_header_view(header: FlightHeader) -> JsonView:
    return {
        "model": header.model,
        "other_version": None if header.version == __version__ else header.version,
        "simulated": header.simulated,
        "classes": header.classes,
        "matching": str(header.matching),
        "validated": _get_validated_metrics(header.calibration) if header.calibration else None,
    }


def _get_validated_metrics(calibration: Calibration) -> JsonView:
    """Return each class's calibration, with the false-positive rate and limit derived where it has none."""
    return {
        name: replace(
            entry,
            false_positives_per_frame=get_validated_rate(calibration, name),
            max_false_positives_per_frame=get_false_positive_limit(calibration, name),
        )
        for name, entry in calibration.classes.items()
    }


def build_alert_view(state: StationState, flight_key: int, number: int) -> JsonView:
    """Return the alert `number` of the flight `flight_key`, with its review status."""
    flight = state.flights[flight_key]
    alert = flight.alerts[number]
    find, status = alert.latest_find, flight.review_table.resolve_status(alert)
    review, position_change = status.review, status.get_position_change(find.place)
    crop_urls = (_build_image_url(flight, name) for name in alert.list_crop_names())
    request = flight.spot_checks.get(find.frame) if alert.by_crew else None
    source_frame = request and {
        "picture": _build_image_url(flight, request.picture),
        "size": request.size,
        "xyxy": find.xyxy,
    }
    return {
        "flight": flight.row.key,
        "number": alert.number,
        "radio_name": state.registry.radio_names.get_name(flight_key, alert.find_numbers),
        "logged_as": find.find if find.find < MIN_STATION_FIND_ID else None,
        "drone": flight.row.drone,
        "name": find.name,
        "score": find.score,
        "by_crew": alert.by_crew,
        "is_reference_subject": flight.is_reference_subject(find.find) and status.decision != "confirmed",
        "is_marked": alert.is_marked,
        "mark_state": alert.mark_state,
        "utc_s": alert.first_utc_s,
        "origin": alert.first_origin and describe_origin(alert.first_origin, with_time=False),
        "place": find.place,
        "position_texts": _format_position(find.place),
        "no_place": find.no_place,
        "picture": next(filter(None, crop_urls), None),
        "within": source_frame,
        "answer": review.answer if review else None,
        "answered_by": review.by if review else None,
        "review": {
            "version": status.version,
            "utc_s": review.utc_s if review else None,
            "objections": status.objections,
            "is_marked_after_rejection": status.is_marked_after_rejection,
            "position_change": position_change
            and position_change._asdict() | {"previous_texts": _format_position(position_change.previous)},
        },
    }


def _build_image_url(flight: FlightState, image_name: str | None) -> str | None:
    """Return the image's URL, if received. Its hash keeps browser caches valid across station directories."""
    image = flight.images.get(image_name or "")
    return f"/api/pictures/{flight.row.key}/{image.seq}?sha256={image.sha256[:16]}" if image else None
