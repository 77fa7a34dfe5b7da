"""Style a flight's finds, track and covered ground as map features.

A team may walk to a marker on its title alone. The title therefore states if the log was altered, the flight
was simulated, the crew rejected the find, or the position is the aircraft's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.clock import format_utc
from skytally.export.result import ExportResult
from skytally.export.tables import ORIGIN_COLUMNS, get_origin_values
from skytally.geo.flight_map import CoverageUnion, FindLocation, build_flight_map
from skytally.reports.formatting import (
    describe_origin,
    describe_position,
    describe_score,
    format_verdict,
    get_advice,
)
from skytally.reports.geo_formats import MapFeature

_TRACK_COLOUR = "#1f5fd0"
_OPEN_FIND_COLOUR = "#ff8c00"
_REVIEW_COLOURS = {"confirmed": "#d7191c", "rejected": "#808080"}
_VERDICT_COLOURS = {"ok": "#2a9d4b", "unknown": "#e0b400", "degraded": "#b3141c"}
_FALSE_ALERTS_COLOUR = "#7a3db8"
"""For ground whose only failure is false alerts: it is neither missed nor cleared."""
_ASSUMED_FLAT_TEXT = "The camera saw this ground if it is flat; in hills the outline can be far off."
_NOT_CLEARED_TEXT = "That does not show that nobody is there."


def build_map_features(flight: VerifiedFlight) -> Iterator[MapFeature]:
    """Read `flight`, and yield its finds, its track and its coverage."""
    header, verdict, failures = flight.load_records().header, flight.verdict, flight.failures
    log_warning = (
        "ALTERED LOG: " if flight.integrity == "altered" else "UNTRUSTED LOG: " * (not flight.is_key_trusted)
    )
    title_prefix = log_warning + "SIMULATED " * header.simulated
    properties = {"flight_id": header.flight_id, "drone": header.drone, "simulated": header.simulated}
    flight_text = f"Flight {header.flight_id} of {header.drone}."
    flight_map = build_flight_map(flight.track, (history.latest for history in flight.finds.values()))
    for find_number in flight.finds:
        location = flight_map.find_locations.get(find_number)
        yield from _build_find_features(flight, find_number, location, title_prefix, flight_text, properties)
    if flight_map.track_lines:
        yield MapFeature(
            kind="track",
            title=f"{title_prefix}Track of {header.flight_id}",
            description=flight_text,
            colour=_TRACK_COLOUR,
            lines=flight_map.track_lines,
            has_utc_times=not header.replayed,
            properties=properties,
        )
    coverage = CoverageUnion(point for _, point in flight.track).build_coverage()
    for polygons, is_flat in ((coverage.on_terrain, False), (coverage.assumed_flat, True)):
        if not polygons:
            continue
        qualifiers = f"detector {format_verdict(verdict, failures)}" + ", ground assumed flat" * is_flat
        caveat = _ASSUMED_FLAT_TEXT if is_flat else "The camera saw this ground."
        yield MapFeature(
            kind="covered",
            title=f"{title_prefix}Seen by {header.flight_id} ({qualifiers})",
            description=f"{flight_text} {caveat} {_NOT_CLEARED_TEXT} {get_advice(failures)}".rstrip(),
            colour=_FALSE_ALERTS_COLOUR if failures == ["false_alerts"] else _VERDICT_COLOURS[verdict],
            polygons=polygons,
            properties=properties | {"verdict": verdict, "failures": failures, "assumed_flat": is_flat},
        )


def count_map_features(features: Sequence[MapFeature], result: ExportResult) -> None:
    """Record the numbers of finds and tracks of `features` in `result`."""
    finds = [feature for feature in features if feature.kind == "find"]
    result.written["finds"] = sum(find.point is not None for find in finds)
    result.written["tracks"] = sum(feature.kind == "track" for feature in features)
    if unlocated_count := len(finds) - result.written["finds"]:
        result.left_out["finds with no position, which `--format csv --table finds` lists"] = unlocated_count


def _build_find_features(
    flight: VerifiedFlight,
    find_number: int,
    location: FindLocation | None,
    title_prefix: str,
    flight_text: str,
    flight_properties: dict[str, Any],
) -> Iterator[MapFeature]:
    """Yield the marker of `find_number`, and its error circle if it has an error radius."""
    history, decision = flight.finds[find_number], flight.get_decision(find_number)
    find = history.latest
    point, radius_m = location or (None, None)
    qualifiers = [decision, "aircraft's position" if location and radius_m is None else None]
    title = f"{title_prefix}{find.name} {find.find}" + "".join(f" ({text})" for text in qualifiers if text)
    origin = history.first.origin
    timestamp = None if origin else format_utc(history.first.utc_s)
    time_text = f"first seen in {describe_origin(origin)}" if origin else timestamp
    position_text = describe_position(find)
    properties = flight_properties | {
        "find": find.find,
        "name": find.name,
        "score": find.score,
        "review": decision,
        "utc": timestamp,
        "frame": find.frame,
        "sightings": find.sightings,
        "radius_m": radius_m,
    }
    if origin:
        properties |= zip(ORIGIN_COLUMNS, get_origin_values(origin), strict=True)
    colour = _REVIEW_COLOURS.get(decision or "", _OPEN_FIND_COLOUR)
    yield MapFeature(
        kind="find",
        title=title,
        description=f"{describe_score(find)}, {time_text}. {position_text} {flight_text}",
        colour=colour,
        point=point,
        properties=properties,
    )
    if location and (circle := location.build_error_circle()):
        yield MapFeature(
            kind="radius",
            title=f"{title}, ±{radius_m:.0f} m",
            description=position_text,
            colour=colour,
            polygons=[circle],
            properties=properties,
        )
