"""Decode the features of a GeoJSON, KML, KMZ or GPX file. The format is detected from the content.

Coordinates are returned as written, (longitude, latitude); `segments` validates them.
"""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import msgspec
import pyproj

from skytally.common.errors import InputError
from skytally.datasets.parsing import error_context, get_child_text

MAX_FILE_BYTES = 32 << 20
"""The limit of a file, and of the KML inside a KMZ."""
MAX_NAME_LENGTH = 120

_NAME_PROPERTIES = ("title", "name", "segment", "label", "letter", "number", "id")
"""In order of precedence. CalTopo writes `title`, and `letter` and `number` for an assignment."""
_CALTOPO_TRACK_CLASSES = ("AppTrack", "LiveTrack")
_SUPPORTED_FORMATS = "GeoJSON, KML, KMZ or GPX"

Vertices = list[tuple[float, float]]


@dataclass
class FileFeature:
    """One feature of a map file. A marker or a folder has neither `polygons` nor `lines`."""

    number: int
    """The index in the file, starting at 1."""
    name: str
    polygons: list[list[Vertices]] = field(default_factory=list)
    """Each polygon's exterior ring, followed by the rings of its holes."""
    lines: list[Vertices] = field(default_factory=list)
    is_recorded_track: bool = False
    """The lines were recorded by a GPS receiver, not drawn."""

    def __post_init__(self) -> None:
        printable_name = "".join(character if character.isprintable() else " " for character in self.name)
        self.name = " ".join(printable_name.split())[:MAX_NAME_LENGTH]

    def __str__(self) -> str:
        return f"feature {self.number} ({self.name!r})" if self.name else f"feature {self.number} (unnamed)"


def decode_features(data: bytes, file_name: str) -> list[FileFeature]:
    """Return the features in `data`. Raise InputError that names `file_name` and any invalid feature."""
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{file_name}: larger than the limit of {MAX_FILE_BYTES >> 20} MB")
    first_character = data.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]  # skips a byte order mark
    if data.startswith(b"PK"):
        return _decode_xml(_read_kmz(data, file_name), file_name)
    if first_character == b"<":
        return _decode_xml([data.lstrip()], file_name)
    if first_character in (b"{", b"["):
        return _decode_geojson(data, file_name)
    cause = "unrecognized format" if first_character else "the file is empty"
    raise InputError(f"{file_name}: {cause}; export the segments as {_SUPPORTED_FORMATS}")


def _decode_geojson(data: bytes, file_name: str) -> list[FileFeature]:
    try:
        document = json.loads(data)
    except UnicodeDecodeError as error:
        raise InputError(f"{file_name}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file_name}: not valid JSON: {error}") from error
    root = document if isinstance(document, dict) else {"features": document}
    entries = root.get("features", [root] if "type" in root else None)
    if not isinstance(entries, list):
        raise InputError(f"{file_name}: not GeoJSON: expected a list named 'features'")
    transformer = _create_transformer(root["crs"], file_name) if root.get("crs") else None
    features = []
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise InputError(f"{file_name}: feature {number} must be a JSON object, got {entry!r:.40}")
        properties = entry.get("properties")
        values = {key.lower(): value for key, value in properties.items()} if type(properties) is dict else {}
        names = (str(values[key]).strip() for key in _NAME_PROPERTIES if values.get(key) is not None)
        feature = FileFeature(number, next(filter(None, names), ""))
        feature.is_recorded_track = values.get("class") in _CALTOPO_TRACK_CLASSES
        geometry = entry if {"coordinates", "geometries"} & entry.keys() else entry.get("geometry")
        try:
            _add_geometry(feature, msgspec.convert(geometry, _Geometry | None), transformer)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file_name}: {feature}: invalid geometry: {error}") from error
        features.append(feature)
    return features


def _create_transformer(crs_member: Any, file_name: str) -> pyproj.Transformer:
    """Return the transformer to WGS 84 for the `crs` member that QGIS and ArcGIS write."""
    try:
        return pyproj.Transformer.from_crs(crs_member["properties"]["name"], "EPSG:4326", always_xy=True)
    except (pyproj.exceptions.ProjError, LookupError, TypeError) as error:
        raise InputError(
            f"{file_name}: unknown coordinate system {crs_member!r:.120}; export in WGS 84 (EPSG:4326)"
        ) from error


class _Geometry(msgspec.Struct):
    type: str
    coordinates: Any = None
    geometries: list["_Geometry"] = []


def _add_geometry(
    feature: FileFeature, geometry: _Geometry | None, transformer: pyproj.Transformer | None
) -> None:
    """Add the polygons and lines of `geometry` to `feature`. Raise ValueError if it is malformed."""

    def convert_positions(positions: list[list[Any]]) -> Vertices:
        # CalTopo appends an elevation and a time, either of which may be null.
        pairs = msgspec.convert([position[:2] for position in positions], Vertices, strict=False)
        return [transformer.transform(*pair) for pair in pairs] if transformer else pairs

    if geometry is None:
        return
    parts = geometry.coordinates if geometry.type.startswith("Multi") else [geometry.coordinates]
    match geometry.type.removeprefix("Multi"):
        case "Polygon":
            polygons = msgspec.convert(parts, list[list[list[list[Any]]]])
            feature.polygons += [list(map(convert_positions, rings)) for rings in polygons] or [[]]
        case "LineString":
            feature.lines += map(convert_positions, msgspec.convert(parts, list[list[list[Any]]]))
        case "GeometryCollection":
            for member in geometry.geometries:
                _add_geometry(feature, member, transformer)
        case "Point":
            pass
        case _:
            raise ValueError(f"type must be a GeoJSON geometry such as Polygon, got {geometry.type!r:.40}")


def _read_kmz(data: bytes, file_name: str) -> list[bytes]:
    """Return the KML documents in the ZIP archive `data`, without the resource forks that macOS adds."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [
                member
                for member in archive.infolist()
                if member.filename.lower().endswith(".kml") and not member.filename.startswith("__MACOSX")
            ]
            if sum(member.file_size for member in members) > MAX_FILE_BYTES:
                raise InputError(
                    f"{file_name}: its KML is larger than the limit of {MAX_FILE_BYTES >> 20} MB"
                )
            documents = [archive.open(member).read(MAX_FILE_BYTES) for member in members]
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{file_name}: not a readable KMZ archive: {error}") from error
    if not documents:
        raise InputError(f"{file_name}: the archive has no .kml file; export as {_SUPPORTED_FORMATS}")
    return documents


def _decode_xml(documents: list[bytes], file_name: str) -> list[FileFeature]:
    features: list[FileFeature] = []
    for document in documents:
        try:
            root = ElementTree.fromstring(document)  # expat loads no external entities and limits expansion
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise InputError(f"{file_name}: not well-formed XML: {error}") from error
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]  # each version has its own namespace
        if root.tag not in ("kml", "Document", "Folder", "gpx"):
            raise InputError(f"{file_name}: the root element must be <kml> or <gpx>, got <{root.tag:.40}>")
        for element in root.iter():
            if element.tag in ("Placemark", "wpt", "rte", "trk"):
                feature = FileFeature(len(features) + 1, get_child_text(element, "name"))
                with error_context(f"{file_name}: {feature}"):
                    (_add_gpx_lines if root.tag == "gpx" else _add_kml_geometry)(feature, element)
                features.append(feature)
    return features


def _add_kml_geometry(feature: FileFeature, placemark: Element) -> None:
    for polygon in placemark.iter("Polygon"):
        exterior = polygon.findtext("outerBoundaryIs//coordinates") or ""
        holes = [element.text or "" for element in polygon.iterfind("innerBoundaryIs//coordinates")]
        feature.polygons.append([list(_parse_kml_coordinates(text)) for text in (exterior, *holes)])
    for line in (*placemark.iter("LineString"), *placemark.iterfind("LinearRing")):
        feature.lines.append(list(_parse_kml_coordinates(get_child_text(line, "coordinates"))))


def _parse_kml_coordinates(text: str) -> Iterator[tuple[float, float]]:
    """Yield the positions in `text`. Like Google Earth, accept white space around a comma."""
    for position in re.sub(" ?, ?", ",", " ".join(text.split())).split():
        values = position.split(",")
        if len(values) not in (2, 3):
            raise ValueError(f"a position must be longitude,latitude[,altitude], got {position!r:.60}")
        yield float(values[0]), float(values[1])


def _add_gpx_lines(feature: FileFeature, element: Element) -> None:
    """Add a route or track. Track segments are joined, unless each one is a closed ring."""
    point_lists = [element.findall("rtept"), *(part.findall("trkpt") for part in element.iterfind("trkseg"))]
    lines = [
        [(float(point.get("lon", "")), float(point.get("lat", ""))) for point in points]
        for points in point_lists
        if points
    ]
    are_rings = all(line[0] == line[-1] for line in lines)
    feature.lines = lines if are_rings else [[vertex for line in lines for vertex in line]]
    feature.is_recorded_track = len({time.text for time in element.iterfind("trkseg/trkpt/time")}) > 1
