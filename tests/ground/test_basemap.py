"""Offline base maps and coordinate formats."""

import gzip
import random
import re
import sqlite3
from contextlib import ExitStack, closing

import cv2
import numpy as np
import pytest
from pmtiles.tile import Compression, TileType
from pmtiles.writer import write

from skytally.common.errors import InputError
from skytally.ground.basemap import Basemap
from skytally.ground.position_formats import format_position
from support.drones import PageClient, make_station

QUADRANT_TILE = cv2.imencode(".png", np.kron([[10, 20], [30, 40]], np.ones((128, 128))).astype(np.uint8))[1]


def write_mbtiles(path, tile=QUADRANT_TILE, **metadata):
    """Write `tile` as the north-western tile of zoom level 1."""
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE metadata (name, value)")
        connection.executemany("INSERT INTO metadata VALUES (?, ?)", metadata.items())
        connection.execute("CREATE TABLE tiles (zoom_level, tile_column, tile_row, tile_data)")
        connection.execute("INSERT INTO tiles VALUES (1, 0, 1, ?)", [bytes(tile)])


def write_pmtiles(path, tile_type=TileType.PNG, **metadata):
    with write(path) as writer:
        writer.write_tile(1, bytes(QUADRANT_TILE))
        writer.finalize({"tile_type": tile_type, "tile_compression": Compression.NONE}, metadata)


def write_truncated_pmtiles(path):
    write_pmtiles(path)
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize("write_file", [write_mbtiles, write_pmtiles])
def test_tiles_beyond_last_level_are_enlarged_and_attribution_is_text(tmp_path, write_file):
    path = tmp_path / "carte #1?.tiles"
    write_file(path, attribution='<a href="https://example.org">&copy; Survey</a>')
    with make_station(tmp_path / "station", basemaps=(path,)) as station:
        page = PageClient(station.url)
        assert page.get_updates()["settings"]["basemaps"] == [
            {"attribution": "© Survey", "tile_size_px": 256, "min_zoom": 1}
        ]
        for tile, expected in {"2/1/0": 20, "2/0/1": 30, "21/800000/800000": 40}.items():
            png = page.http.get(f"/api/tiles/0/{tile}").content
            assert cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)[128, 128] == expected
        statuses = [
            page.http.get(f"/api/tiles/{tile}").status_code for tile in ("0/1/0/1", "0/1/9/0", "1/1/0/0")
        ]
        assert statuses == [204, 204, 404]


@pytest.mark.parametrize(
    ("write_file", "expected_cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text(""), "neither an MBTiles nor a PMTiles"),
        (lambda path: write_mbtiles(path, format="pbf"), "vector tiles"),
        (lambda path: write_mbtiles(path, gzip.compress(b"layer")), "vector tiles"),
        (lambda path: write_mbtiles(path, b"text"), "not a PNG, JPEG or WebP"),
        (lambda path: write_pmtiles(path, TileType.MVT), "vector tiles"),
        (write_truncated_pmtiles, "truncated"),
    ],
)
def test_unusable_file_raises_error_with_cause(tmp_path, write_file, expected_cause):
    write_file(tmp_path / "area")
    with ExitStack() as stack, pytest.raises(InputError, match=f"area: .*{expected_cause}"):
        Basemap(tmp_path / "area", stack)


def test_position_formats_match_reference_values():
    assert format_position(38.889467, -77.035239) == {
        "dd": "38.88947, -77.03524",
        "ddm": "38°53.368′N 77°02.114′W",
        "utm": "18S 0323483E 4306479N",
        "mgrs": "18S UJ 23483 06479",
    }
    assert format_position(-9.9999999, 181)["ddm"] == "10°00.000′S 179°00.000′W"
    assert format_position(60, 4)["utm"].startswith("32V")
    assert format_position(90, 0)["utm"] == "Z AH 00000 00000"


def test_utm_and_mgrs_libraries_agree_within_one_metre():
    rng = random.Random(0)
    for _ in range(200):
        texts = format_position(rng.uniform(-79, 83), rng.uniform(-180, 180))
        utm, mgrs = (np.array(re.findall(r"\d{5,}", texts[name]), int) for name in ("utm", "mgrs"))
        assert np.abs((utm - mgrs + 1) % 100_000 - 1).max() <= 1
