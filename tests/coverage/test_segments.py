"""Reading segments from map files."""

import io
import json
import zipfile

import pyproj
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.common.errors import InputError
from skytally.coverage.segment_formats import MAX_FILE_BYTES
from skytally.coverage.segments import parse_segments, read_segments
from skytally.geo.coordinates import offset_position

SQUARE_M = [(0, 0), (200, 0), (200, 200), (0, 200), (0, 0)]
HOLE_M = [(50, 50), (150, 50), (150, 150), (50, 150), (50, 50)]
BOW_TIE_M = [(0, 0), (200, 200), (200, 0), (0, 200), (0, 0)]


def make_ring(vertices_m=SQUARE_M, origin=(36.5, -118.3)):
    """Return (longitude, latitude) vertices for (east, north) offsets from `origin`."""
    return [offset_position(origin, complex(north_m, east_m))[::-1] for east_m, north_m in vertices_m]


def make_feature(coordinates, geometry_type="Polygon", **properties):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "properties": properties or {"title": "A"}, "geometry": geometry}


def encode_geojson(*features, encoding="utf-8", **members):
    return json.dumps({"type": "FeatureCollection", "features": features} | members).encode(encoding)


def encode_kml(ring, separator=","):
    coordinates = "\n\t".join(f"{lon}{separator}{lat}{separator}0" for lon, lat in ring)
    return f"""<?xml version="1.0"?><kml xmlns="http://earth.google.com/kml/2.1"><Folder><name>Day 1</name>
    <Placemark><name>IPP</name><Point><coordinates>8,47</coordinates></Point></Placemark>
    <Placemark><name>A</name><MultiGeometry><Polygon><outerBoundaryIs><LinearRing>
    <coordinates>{coordinates}</coordinates></LinearRing></outerBoundaryIs></Polygon></MultiGeometry>
    </Placemark></Folder></kml>""".encode()


def encode_kmz(document):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("doc.kml", document)
    return buffer.getvalue()


def encode_gpx(*lines):
    parts = ("".join(f'<trkpt lat="{lat}" lon="{lon}"/>' for lon, lat in line) for line in lines)
    track = "".join(f"<trkseg>{part}</trkseg>" for part in parts)
    return f'<gpx xmlns="http://www.topografix.com/GPX/1/1"><trk><name>A</name>{track}</trk></gpx>'.encode()


def get_areas_m2(data):
    return {segment.name: segment.area_m2 for segment in parse_segments(data, "map").segments}


RING = make_ring()
UTM_RING = list(pyproj.Transformer.from_crs(4326, 32611, always_xy=True).itransform(RING))
SQUARE_FILES = {
    "geojson": encode_geojson(make_feature([RING])),
    "utf-16": encode_geojson(make_feature([RING]), encoding="utf-16"),
    "byte order mark": encode_geojson(make_feature([RING], Name="A"), encoding="utf-8-sig"),
    "single feature": json.dumps(make_feature([RING])).encode(),
    "unclosed clockwise ring": encode_geojson(make_feature([RING[:0:-1]])),
    "elevation and time": encode_geojson(make_feature([[(*vertex, None, 0) for vertex in RING]])),
    "closed line": encode_geojson(make_feature(RING, "LineString")),
    "repeated feature": encode_geojson(make_feature([RING]), make_feature([RING])),
    "declared projection": encode_geojson(
        make_feature([UTM_RING]), crs={"properties": {"name": "urn:ogc:def:crs:EPSG::32611"}}
    ),
    "antimeridian": encode_geojson(make_feature([make_ring(origin=(-16.8, 179.999))])),
    "kml": encode_kml(RING),
    "kml with spaces": encode_kml(RING, ", "),
    "kmz": encode_kmz(encode_kml(RING)),
    "gpx": encode_gpx(RING),
    "gpx in parts that nearly close": encode_gpx(RING[:2], RING[2:4] + make_ring([(0, 10)])),
}


@pytest.mark.parametrize("variant", SQUARE_FILES)
def test_square_has_the_same_area_in_every_format(variant):
    assert get_areas_m2(SQUARE_FILES[variant]) == {"A": pytest.approx(40_000, rel=1e-3)}


def test_caltopo_export_yields_its_polygons_without_the_marker(data):
    segment_file = read_segments(data / "maps/caltopo-segments.json")
    transformer = pyproj.Transformer.from_crs(4326, 5070, always_xy=True)  # an equal-area projection
    assert [segment.name for segment in segment_file.segments] == ["RegA", "RegB"]
    for segment in segment_file.segments:
        projected = type(segment.geometry)(transformer.itransform(segment.geometry.exterior.coords))
        assert segment.area_m2 == pytest.approx(projected.area, rel=1e-3)


def test_holes_are_subtracted_and_parts_are_added():
    polygons = [[RING, make_ring(HOLE_M)], [make_ring(origin=(36.51, -118.3))]]
    areas_m2 = get_areas_m2(encode_geojson(make_feature(polygons, "MultiPolygon")))
    assert areas_m2 == {"A": pytest.approx(70_000, rel=1e-3)}


def test_mixed_map_gets_unique_names_and_a_note_for_each_change():
    looped_ring = make_ring([(0, 0), (205, 0), (200, -5), (200, 200), (0, 200)])
    segment_file = parse_segments(
        encode_geojson(
            {"type": "Feature", "geometry": None, "properties": {"class": "Folder", "title": "Day 1"}},
            make_feature([RING]),
            make_feature([looped_ring]),
            make_feature([make_ring(HOLE_M)], title=" "),
            make_feature(RING[:4], "LineString", title="Trail"),
            make_feature(RING, "LineString", **{"title": "Team 1", "class": "AppTrack"}),
        ),
        "map",
    )
    assert [segment.name for segment in segment_file.segments] == ["A", "A (2)", "Segment 3"]
    assert segment_file.notes == [
        "map: feature 3 ('A') repeats a name, and is listed as 'A (2)'.",
        "map: feature 3 ('A') crosses itself slightly; its loops are included.",
        "map: not segments: feature 5 ('Trail'), a line whose ends are 200 m apart, "
        "feature 6 ('Team 1'), a recorded track.",
    ]


@pytest.mark.parametrize(
    ("rings", "message"),
    [
        ([make_ring(BOW_TIE_M)], "crosses itself"),
        ([[vertex[::-1] for vertex in RING]], "seem to be swapped"),
        ([UTM_RING], "projected"),
        ([[(float("nan"), 1), *RING]], "finite"),
        ([RING[:2]], "distinct vertices, got 2"),
        ([[(8, 47), (8, 47.001), (8, 47.002)]], "encloses no area"),
        ([[*RING[:2], (0, 0)]], "stray vertex"),
        ([RING, make_ring(origin=(36.51, -118.3))], "hole lies outside"),
        ([[("east", 1), *RING]], "invalid geometry"),
        (RING, "invalid geometry"),
        ([], "no coordinates"),
    ],
)
def test_invalid_polygon_error_names_the_feature(rings, message):
    with pytest.raises(InputError, match=rf"^map: feature 2 \('B'\): .*{message}"):
        parse_segments(encode_geojson(make_feature([RING]), make_feature(rings, title="B")), "map")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"name,lat,lon", "unrecognized format"),
        (b"[" * 200_000, "not valid JSON"),
        (b"<html/>", "got <html>"),
        (encode_kml(RING)[:-9], "not well-formed"),
        (encode_kml(RING, ";"), r"feature 2 \('A'\): a position must be"),
        (encode_kmz(encode_kml(RING))[:-30], "not a readable KMZ"),
        (encode_gpx(RING[:4]), r"feature 1 \('A'\), a line whose ends are 200 m apart"),
    ],
    ids=range(8),
)
def test_invalid_file_error_names_the_cause(content, message):
    with pytest.raises(InputError, match=f"^map: .*{message}"):
        parse_segments(content, "map")


def test_kmz_that_expands_past_the_limit_is_rejected():
    with pytest.raises(InputError, match="limit of 32 MB"):
        parse_segments(encode_kmz(bytes(MAX_FILE_BYTES + 1)), "map")


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), max_size=8))
def test_any_ring_gives_a_valid_segment_or_an_error_that_names_it(vertices_m):
    try:
        [segment] = parse_segments(encode_geojson(make_feature([make_ring(vertices_m)])), "map").segments
    except InputError as error:
        assert str(error).startswith("map: feature 1 ('A'): ")
    else:
        assert segment.geometry.is_valid and 1 <= segment.area_m2 <= 90_100
