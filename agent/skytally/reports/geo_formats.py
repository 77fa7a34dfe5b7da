"""Write styled map features as GeoJSON, KML or GPX.

Heights are omitted: the log's are relative to the take-off point, and these formats expect sea level.
"""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element

import msgspec

from skytally.common.clock import format_utc
from skytally.geo.coordinates import LatLon, PolygonRings
from skytally.reports.xml_writer import add_element, write_xml
from skytally.schema.records import TrackPoint


@dataclass(frozen=True, kw_only=True)
class MapFeature:
    """A feature with one of `point`, `lines` and `polygons`; a find without a position has none."""

    kind: str
    title: str
    description: str
    colour: str
    point: LatLon | None = None
    lines: list[list[TrackPoint]] = field(default_factory=list)
    has_utc_times: bool = True
    """False if the `utc_s` of the points in `lines` is the time at which a recording was processed."""
    polygons: list[PolygonRings] = field(default_factory=list)
    properties: dict[str, Any] = field(default_factory=dict)
    folders: tuple[str, ...] = ()
    """The nested KML folders that contain the feature, outermost first."""
    image_path: str | None = None
    """The path of the feature's image within a KMZ archive."""


def write_geojson(features: Sequence[MapFeature], path: Path) -> None:
    """Write `features` with simplestyle properties, which CalTopo and most viewers read."""
    entries = [
        {
            "type": "Feature",
            "geometry": geometry,
            "properties": {"kind": feature.kind, "title": feature.title, "description": feature.description}
            | dict.fromkeys(
                ["marker-color"] if feature.kind == "find" else ["stroke", "fill"], feature.colour
            )
            | feature.properties,
        }
        for feature in features
        for geometry in _build_geometries(feature)
    ]
    path.write_bytes(msgspec.json.encode({"type": "FeatureCollection", "features": entries}) + b"\n")


def _build_geometries(feature: MapFeature) -> list[dict[str, Any] | None]:
    """Return single-part geometries, because not every viewer imports multi-part ones; [None] if none."""
    shapes: list[tuple[str, object]] = [("Point", feature.point[::-1])] if feature.point else []
    shapes += (("LineString", [point[::-1] for point in _get_coordinates(line)]) for line in feature.lines)
    shapes += (
        ("Polygon", [[point[::-1] for point in ring] for ring in polygon]) for polygon in feature.polygons
    )
    return [{"type": shape_type, "coordinates": coordinates} for shape_type, coordinates in shapes] or [None]


def write_kml(features: Sequence[MapFeature], destination: Path | IO[bytes]) -> None:
    """Write one placemark per feature, within its folders."""
    root = Element("kml", xmlns="http://www.opengis.net/kml/2.2")
    containers: dict[tuple[str, ...], Element] = {(): add_element(root, "Document")}
    for feature in features:
        for depth, name in enumerate(feature.folders, 1):
            if (key := feature.folders[:depth]) not in containers:
                containers[key] = add_element(containers[key[:-1]], "Folder")
                add_element(containers[key], "name", name)
        placemark = add_element(containers[feature.folders], "Placemark")
        add_element(placemark, "name", feature.title)
        image_html = f'<img src="{feature.image_path}"/><br/>' if feature.image_path else ""
        add_element(
            placemark, "description", image_html + html.escape(feature.description)
        )  # rendered as HTML
        style = add_element(placemark, "Style")
        bgr = feature.colour[5:] + feature.colour[3:5] + feature.colour[1:3]
        for style_tag, opacity in (("IconStyle", "ff"), ("LineStyle", "ff"), ("PolyStyle", "40")):
            add_element(add_element(style, style_tag), "color", opacity + bgr)
        is_multipart = len(feature.lines) + len(feature.polygons) > 1
        container = add_element(placemark, "MultiGeometry") if is_multipart else placemark
        if feature.point:
            _add_kml_coordinates(add_element(container, "Point"), [feature.point])
        for line in feature.lines:
            line_element = add_element(container, "LineString")
            add_element(line_element, "tessellate", 1)
            _add_kml_coordinates(line_element, _get_coordinates(line))
        for polygon in feature.polygons:
            polygon_element = add_element(container, "Polygon")
            for ring_index, ring in enumerate(polygon):
                boundary = add_element(
                    polygon_element, "innerBoundaryIs" if ring_index else "outerBoundaryIs"
                )
                _add_kml_coordinates(add_element(boundary, "LinearRing"), ring)
    write_xml(root, destination)


def _add_kml_coordinates(parent: Element, points: Iterable[LatLon]) -> None:
    add_element(parent, "coordinates", " ".join(f"{lon:.7f},{lat:.7f}" for lat, lon in points))


def write_gpx(features: Sequence[MapFeature], path: Path) -> None:
    """Write waypoints and then tracks, the order that GPX requires. GPX has no polygons."""
    root = Element("gpx", version="1.1", creator="Skytally", xmlns="http://www.topografix.com/GPX/1/1")
    for feature in features:
        if feature.point:
            _add_gpx_metadata(_add_gpx_point(root, "wpt", feature.point, feature.properties["utc"]), feature)
    for feature in (feature for feature in features if feature.lines):
        track = add_element(root, "trk")
        _add_gpx_metadata(track, feature)
        for line in feature.lines:
            segment = add_element(track, "trkseg")
            for record, point in zip(line, _get_coordinates(line), strict=True):
                _add_gpx_point(
                    segment, "trkpt", point, format_utc(record.utc_s) if feature.has_utc_times else None
                )
    write_xml(root, path)


def _add_gpx_point(parent: Element, tag: str, point: LatLon, timestamp: str | None) -> Element:
    element = add_element(parent, tag, lat=f"{point[0]:.7f}", lon=f"{point[1]:.7f}")
    if timestamp:
        add_element(element, "time", timestamp)
    return element


def _add_gpx_metadata(element: Element, feature: MapFeature) -> None:
    add_element(element, "name", feature.title)
    add_element(element, "desc", feature.description)


def _get_coordinates(line: Iterable[TrackPoint]) -> list[LatLon]:
    return [(point.lat_deg, point.lon_deg) for point in line]
