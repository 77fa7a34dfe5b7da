"""Reads offline raster base maps from MBTiles and PMTiles files, and serves their tiles.

A tile that a file lacks is enlarged from its nearest ancestor, so the map works at every zoom level, also
where a file has its highest levels for only a part of its area.
"""

import html
import logging
import re
import sqlite3
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
from msgspec import Meta, Struct
from pmtiles.reader import MmapSource, Reader, all_tiles
from pmtiles.tile import Compression, TileType
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from skytally.common.errors import InputError
from skytally.ground.endpoints import build_endpoint
from skytally.schema.messages import Count

logger = logging.getLogger(__name__)

MAX_ZOOM = 24
_MAX_ATTRIBUTION_LENGTH = 300
_VECTOR_MESSAGE = "it has vector tiles; export the map as raster tiles (PNG, JPEG or WebP)"
_READ_ERRORS = (OSError, sqlite3.Error, zlib.error, EOFError, LookupError, TypeError, ValueError, cv2.error)


class _MbtilesReader:
    """An MBTiles 1.3 file. Zoom levels come from its tiles, because the metadata is optional."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        uri = f"{path.resolve().as_uri()}?immutable=1"  # needs no write access, even in WAL mode
        self._connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
        stack.callback(self._connection.close)
        self.metadata: dict[str, Any] = dict(self._connection.execute("SELECT name, value FROM metadata"))
        if self.metadata.get("format") in ("pbf", "mvt"):
            raise ValueError(_VECTOR_MESSAGE)
        query = "SELECT zoom_level, tile_data FROM tiles ORDER BY zoom_level LIMIT 1"
        row = self._connection.execute(query).fetchone()
        self.min_zoom: int = row[0] if row else 0
        self.first_tile: bytes | None = row[1] if row else None

    def read_tile(self, zoom: int, x: int, y: int) -> bytes | None:
        query = "SELECT tile_data FROM tiles WHERE zoom_level = ? AND tile_column = ? AND tile_row = ?"
        row = self._connection.execute(query, (zoom, x, 2**zoom - 1 - y)).fetchone()  # rows run north
        return row[0] if row else None


class _PmtilesReader:
    """A PMTiles version 3 file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            source = MmapSource(file)
        if source(7, 1) != b"\x03":
            raise ValueError("it is not PMTiles version 3; upgrade it with `pmtiles convert`")
        self._reader = Reader(source)
        header = self._reader.header()
        if header["tile_type"].name in (TileType.MVT.name, "MLT"):
            raise ValueError(_VECTOR_MESSAGE)
        if header["tile_compression"] not in (Compression.NONE, Compression.UNKNOWN):
            raise ValueError(f"its tiles have {header['tile_compression'].name} compression, expected none")
        expected_bytes = header["tile_data_offset"] + header["tile_data_length"]
        if (size_bytes := path.stat().st_size) < expected_bytes:
            raise ValueError(f"it is truncated to {size_bytes:,} of {expected_bytes:,} bytes; copy it again")
        self.metadata: dict[str, Any] = dict(self._reader.metadata())
        self.min_zoom = header["min_zoom"]
        self.first_tile: bytes | None = next((tile for _, tile in all_tiles(source)), None)

    def read_tile(self, zoom: int, x: int, y: int) -> bytes | None:
        tile: bytes | None = self._reader.get(zoom, x, y)
        return tile


class Basemap:
    """The raster tiles in `path`, open until `stack` closes. Thread-safe.

    Opening and reading raise `InputError` if the file is missing, corrupt or has vector tiles.
    """

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._reader: _MbtilesReader | _PmtilesReader
        with self._convert_errors():
            with path.open("rb") as file:
                signature = file.read(16)
            if signature.startswith(b"SQLite format 3"):
                self._reader = _MbtilesReader(path, stack)
            elif signature.startswith(b"PM"):
                self._reader = _PmtilesReader(path)
            else:
                raise ValueError("it is neither an MBTiles nor a PMTiles file")
            if not self._reader.first_tile:
                raise ValueError("it has no tiles")
            self.tile_size_px = len(_decode_tile(self._reader.first_tile))
            self.min_zoom = int(self._reader.min_zoom)
        markup = str(self._reader.metadata.get("attribution") or "")
        self.attribution = html.unescape(re.sub(r"<[^<>]*>", "", markup))[:_MAX_ATTRIBUTION_LENGTH]
        """Plain text. The formats allow HTML, which the page must not interpret."""

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except _READ_ERRORS as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            raise InputError(f"cannot use the base map {self._path}: {cause}") from error

    def render_tile(self, zoom: int, x: int, y: int) -> bytes | None:
        """Return the XYZ tile as PNG, or None if neither it nor an ancestor is in the file."""
        with self._convert_errors():
            for level_count in range(zoom + 1 if max(x, y) < 2**zoom else 0):
                with self._lock:
                    tile = self._reader.read_tile(zoom - level_count, x >> level_count, y >> level_count)
                if tile:
                    factor = 2**level_count
                    image = _enlarge_cell(_decode_tile(tile), factor, x % factor, y % factor)
                    return cv2.imencode(".png", image)[1].tobytes()
        return None


def _decode_tile(tile: bytes) -> np.ndarray:
    if tile.startswith(b"\x1f\x8b"):  # Only vector tiles are stored with gzip.
        raise ValueError(_VECTOR_MESSAGE)
    if (image := cv2.imdecode(np.frombuffer(tile, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError("a tile is not a PNG, JPEG or WebP image")
    return image


def _enlarge_cell(image: np.ndarray, factor: int, column: int, row: int) -> np.ndarray:
    """Return one cell of a `factor` × `factor` grid over `image`, at the size of `image`."""
    height, width = image.shape[:2]
    left, top = ((index * size + 0.5) / factor - 0.5 for index, size in ((column, width), (row, height)))
    to_source = np.array([[1 / factor, 0, left], [0, 1 / factor, top]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, to_source, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


class TileRequest(Struct):
    index: Count
    zoom: Annotated[int, Meta(ge=0, le=MAX_ZOOM)]
    x: Count
    y: Count


def build_tile_route(basemaps: Sequence[Basemap]) -> BaseRoute:
    """Return the route of the tiles of `basemaps`, which a request selects by index."""
    logged_errors: set[str] = set()

    def get_tile(request: TileRequest) -> Response:
        if request.index >= len(basemaps):
            return PlainTextResponse("There is no such base map.", 404)
        try:
            png = basemaps[request.index].render_tile(request.zoom, request.x, request.y)
        except InputError as error:
            logger.log(logging.DEBUG if str(error) in logged_errors else logging.WARNING, "%s", error)
            logged_errors.add(str(error))
            return PlainTextResponse("The base map is corrupt. The station's log has the cause.", 500)
        return Response(png, media_type="image/png") if png else Response(status_code=204)

    return Route("/api/tiles/{index}/{zoom}/{x}/{y}", build_endpoint(TileRequest, get_tile))
