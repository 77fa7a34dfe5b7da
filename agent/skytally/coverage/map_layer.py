"""Render the cumulative POD as images on the Web Mercator tile grid, for the station's map.

- The bands differ in lightness, so they need no colour vision.
- Measured and assumed cells are in separate images, so that the page can hatch the assumed ones.
- A cell that no processed frame included is transparent in both.
"""

import math
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from skytally.coverage.live_grid import LiveGrid
from skytally.coverage.looks import get_transformer
from skytally.coverage.raster import Bounds
from skytally.coverage.result import POD_BANDS, PodBasis
from skytally.metrics.boxes import FloatArray

TILE_COUNT = 2**15
"""Along the equator. A tile is 1.2 km wide there."""
TILE_SIZE_PX = 512
MAX_SLOT_TILE_SPAN = 16
"""Wider bounds come from a faulty footprint, and only their centre is drawn."""
_MAX_LATITUDE_DEG = 84.0
_PALETTE_BGRA = np.array(
    [(0, 0, 0, 0), *((*bytes.fromhex(colour[1:])[::-1], 255) for colour in POD_BANDS.values())], np.uint8
)


class PodTile(NamedTuple):
    """One tile of the layer."""

    bounds: Bounds
    digest: int
    images: dict[PodBasis, bytes]
    """A PNG for each basis that the tile's cells have."""


def render_tiles(grid: LiveGrid, previous: dict[str, PodTile]) -> dict[str, PodTile]:
    """Return the tiles of `grid` by name, reusing those of `previous` that are still valid."""
    tiles = {}
    for x, y in _list_tile_indices(grid.get_look_bounds()):
        lons_deg, lats_deg = _locate_tile_points(np.array([x, x + 1.0]), np.array([y + 1.0, y]))
        bounds = lons_deg.item(0), lats_deg.item(0), lons_deg.item(1), lats_deg.item(1)
        name, digest = f"{x}-{y}", grid.compute_digest(bounds)
        tile = previous.get(name)
        is_valid = tile is not None and tile.digest == digest
        tiles[name] = tile if tile and is_valid else PodTile(bounds, digest, _render_tile(grid, x, y, bounds))
    return tiles


def _list_tile_indices(look_bounds: FloatArray) -> list[tuple[int, int]]:
    """Return the x and y of each tile that any row of `look_bounds` touches."""
    lats_deg = look_bounds[:, [3, 1]].clip(-_MAX_LATITUDE_DEG, _MAX_LATITUDE_DEG)
    xs = (look_bounds[:, [0, 2]] / 360 + 0.5) * TILE_COUNT
    ys = (0.5 - np.arcsinh(np.tan(np.radians(lats_deg))) / math.tau) * TILE_COUNT
    ranges = np.stack([xs, ys], axis=1)
    centres = ranges.mean(axis=2, keepdims=True)
    ranges = ranges.clip(centres - MAX_SLOT_TILE_SPAN / 2, centres + MAX_SLOT_TILE_SPAN / 2)
    return sorted(
        {
            (x % TILE_COUNT, y)
            for left, right, top, bottom in set(
                map(tuple, np.floor(ranges).astype(int).reshape(-1, 4).tolist())
            )
            for x, y in product(range(left, right + 1), range(top, bottom + 1))
        }
    )


def _locate_tile_points(xs: FloatArray, ys: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the longitudes of `xs` and the latitudes of `ys`, which are in tiles."""
    return (xs / TILE_COUNT - 0.5) * 360, np.degrees(np.arctan(np.sinh((0.5 - ys / TILE_COUNT) * math.tau)))


def _render_tile(grid: LiveGrid, x: int, y: int, bounds: Bounds) -> dict[PodBasis, bytes]:
    raster = grid.compute_raster(bounds)
    band_numbers = (np.digitize(raster.pod, list(POD_BANDS)) * raster.is_covered).astype(np.uint8)
    # Within one tile, the projection is affine to well under a cell, so three pixels define it.
    pixels = np.array([(0, 0), (TILE_SIZE_PX - 1, 0), (0, TILE_SIZE_PX - 1)], np.float32)
    positions = _locate_tile_points(*((pixels.astype(np.float64) + 0.5) / TILE_SIZE_PX + (x, y)).T)
    points_m = np.column_stack(get_transformer(raster.crs.to_epsg() or 0).transform(*positions))
    transform = raster.transform
    cells = (points_m - (transform.c, transform.f)) / (transform.a, transform.e) - 0.5
    pixel_to_cell = cv2.getAffineTransform(pixels, cells.astype(np.float32))
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    layers: dict[PodBasis, np.ndarray] = {
        "measured": band_numbers * raster.is_measured,
        "assumed": band_numbers * ~raster.is_measured,
    }
    images = {}
    for basis, layer in layers.items():
        if layer.any():
            warped = cv2.warpAffine(layer, pixel_to_cell, (TILE_SIZE_PX, TILE_SIZE_PX), flags=flags)
            images[basis] = cv2.imencode(".png", _PALETTE_BGRA.take(warped.astype(np.uint8), axis=0))[
                1
            ].tobytes()
    return images
