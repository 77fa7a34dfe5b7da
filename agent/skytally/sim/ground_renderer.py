"""Rasterizes the ground into one tile per cell and warps the tiles into the camera's image.

Only the tiles near the aircraft are cached. Each tile also draws the patches of the adjacent cells, in a
fixed order, so a patch that crosses a cell boundary has no seam.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.camera.source import Image
from skytally.sim.entities import GroundPatch, TerrainCell
from skytally.sim.pinhole import PinholeCamera
from skytally.sim.site import Coordinates
from skytally.sim.surface import MAX_RANGE_M, Surface, TerrainSurface
from skytally.sim.textures import generate_noise
from skytally.sim.world import CELL_SIZE_M, CellCache, World

_TILE_SIZE_PX = 512
_PX_PER_M = _TILE_SIZE_PX / CELL_SIZE_M
_MARGIN_PX = 24
"""Drawn around each tile, as input for the edge distortion and the blur."""
_CANVAS_SIZE_PX = _TILE_SIZE_PX + 2 * _MARGIN_PX
_FRACTION_BITS = 3
_ROUGHNESS_SCALE = 100
"""Roughness is stored in an 8-bit channel, multiplied by this factor."""
_RAY_GRID_WIDTH = 40
"""Over terrain, this many rays are cast across the image, and the pixels between them are interpolated."""
_HAZE_INTENSITY = 100


class GroundRenderer:
    """Renders the ground of `world` on `surface`, with textures drawn from `random`."""

    def __init__(self, world: World, surface: Surface, random: np.random.Generator) -> None:
        self._world, self._surface = world, surface
        octaves = {128: 4.0, 64: 3.0, 32: 2.2, 16: 1.8, 8: 1.7, 4: 1.7, 2: 1.6}
        self._noise = generate_noise(random, _TILE_SIZE_PX, octaves)
        self._distortion_map = _generate_distortion_map(random)
        self._get_tile = CellCache(self._render_tile)
        self._get_mosaic = lru_cache(1)(self._build_mosaic)

    def render_view(self, camera: PinholeCamera) -> tuple[Image, Coordinates]:
        """Return a new image of the ground, and points (east, north) whose bounding box contains it."""
        if isinstance(self._surface, TerrainSurface):
            return self._render_terrain(camera, self._surface)
        footprint_m = camera.compute_footprint()
        return self._render_plane(camera, *find_cells(footprint_m)), footprint_m

    def _render_terrain(self, camera: PinholeCamera, surface: TerrainSurface) -> tuple[Image, Coordinates]:
        width, height = camera.image_size
        step_px = -(-width // _RAY_GRID_WIDTH)
        # One ray passes through the centre of each block of pixels. The blocks extend beyond the image.
        x, y = np.meshgrid(
            *((np.arange(-1, -(-size // step_px) + 1) + 0.5) * step_px for size in (width, height))
        )
        directions = camera.compute_ray_directions(np.column_stack([x.ravel(), y.ravel()]))
        ranges_m = surface.cast_rays(camera.position_m, directions)
        points_m = camera.position_m[:2] + directions[:, :2] * np.minimum(ranges_m, MAX_RANGE_M)[:, None]
        is_hit = np.isfinite(ranges_m)
        footprint_m = points_m[is_hit] if is_hit.any() else camera.position_m[None, :2]
        columns, rows = find_cells(footprint_m)

        def upsample(values: Coordinates) -> NDArray[np.float32]:
            upsampled = cv2.resize(values.reshape(x.shape).astype(np.float32), None, fx=step_px, fy=step_px)
            return np.asarray(upsampled[step_px : step_px + height, step_px : step_px + width])

        mosaic_px = (points_m - np.array([columns.start, rows.start]) * CELL_SIZE_M) * _PX_PER_M
        map_x, map_y = map(upsample, mosaic_px.T)
        mosaic = self._get_mosaic(columns, rows)
        image = np.asarray(
            cv2.remap(mosaic, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.uint8
        )
        if not is_hit.all():
            image[upsample(is_hit.astype(float)) < 0.99] = _HAZE_INTENSITY
        return image, footprint_m

    def _render_plane(self, camera: PinholeCamera, columns: range, rows: range) -> Image:
        west_m, south_m = columns.start * CELL_SIZE_M, rows.start * CELL_SIZE_M
        ground_to_mosaic = np.array(
            [[_PX_PER_M, 0, -west_m * _PX_PER_M], [0, _PX_PER_M, -south_m * _PX_PER_M], [0, 0, 1]]
        )
        index_to_pixel_centre = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
        homography = ground_to_mosaic @ camera.compute_ground_homography() @ index_to_pixel_centre
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        mosaic = self._get_mosaic(columns, rows)
        return np.asarray(
            cv2.warpPerspective(
                mosaic, homography, camera.image_size, flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
        )

    def _build_mosaic(self, columns: range, rows: range) -> Image:
        self._get_tile.evict_distant(columns, rows, margin=2)
        self._world.get_cell.evict_distant(columns, rows, margin=3)
        return np.block([[self._get_tile(column, row) for column in columns] for row in rows])

    def _render_tile(self, column: int, row: int) -> Image:
        neighbourhood = product(range(column - 1, column + 2), range(row - 1, row + 2))
        cells = [self._world.get_cell(*index) for index in neighbourhood]
        canvas = _TileCanvas(np.array([column, row]) * CELL_SIZE_M)
        _draw_soil(canvas, cells)
        canvas.distort_edges(self._distortion_map)
        canvas.fill_patches([patch for cell in cells for patch in cell.paving])
        canvas.fill_patches([patch for cell in cells for patch in cell.rocks])
        intensity, roughness = cv2.split(canvas.pixels[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX])
        noise = cv2.multiply(self._noise, roughness, scale=1 / _ROUGHNESS_SCALE, dtype=cv2.CV_32F)
        return np.asarray(cv2.add(noise, intensity, dtype=cv2.CV_8U))


def find_cells(footprint_m: Coordinates, margin_m: float = 0) -> tuple[range, range]:
    """Return the columns and rows of the cells within `margin_m` of the bounding box of `footprint_m`."""
    west, south = ((footprint_m.min(axis=0) - margin_m) // CELL_SIZE_M).astype(int).tolist()
    east, north = ((footprint_m.max(axis=0) + margin_m) // CELL_SIZE_M).astype(int).tolist()
    return range(west, east + 1), range(south, north + 1)


class _TileCanvas:
    """A tile with its margin, in two channels: intensity and roughness."""

    def __init__(self, origin_m: Coordinates) -> None:
        self._origin_m = origin_m
        self.pixels: Image = np.zeros((_CANVAS_SIZE_PX, _CANVAS_SIZE_PX, 2), np.uint8)

    def fill_patches(self, patches: Sequence[GroundPatch]) -> None:
        for patch in patches:
            polygon = self._to_fixed_point(patch.polygon)
            cv2.fillPoly(self.pixels, [polygon], _encode_colour(patch), shift=_FRACTION_BITS)

    def draw_polylines(self, patch: GroundPatch, width_m: float) -> None:
        """Draw closed polylines. Here `patch.polygon` has shape (polyline count, vertex count, 2)."""
        polylines, width_px = list(self._to_fixed_point(patch.polygon)), round(width_m * _PX_PER_M)
        cv2.polylines(self.pixels, polylines, True, _encode_colour(patch), width_px, shift=_FRACTION_BITS)

    def distort_edges(self, distortion_map: NDArray[np.int16]) -> None:
        distorted = cv2.remap(
            self.pixels, distortion_map, np.empty(0), cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
        )
        self.pixels = np.asarray(cv2.blur(distorted, (3, 3)))

    def _to_fixed_point(self, points_m: Coordinates) -> NDArray[np.int32]:
        pixels = (points_m - self._origin_m) * _PX_PER_M + _MARGIN_PX
        return np.asarray(np.rint(pixels * 2**_FRACTION_BITS), np.int32)


def _encode_colour(patch: GroundPatch) -> tuple[float, float]:
    return patch.intensity, patch.roughness * _ROUGHNESS_SCALE


def _draw_soil(canvas: _TileCanvas, cells: list[TerrainCell]) -> None:
    """Draw the fields, their furrows, their boundaries and the soil patches, in that order."""
    canvas.fill_patches([cell.base for cell in cells])
    for cell in cells:
        canvas.draw_polylines(GroundPatch(cell.furrows, cell.base.intensity - 6, cell.base.roughness), 0.3)
    for cell in cells:
        canvas.draw_polylines(GroundPatch(cell.base.polygon[None], cell.base.intensity - 20, 2.2), 1.0)
    canvas.fill_patches([patch for cell in cells for patch in cell.soil])


def _generate_distortion_map(random: np.random.Generator) -> NDArray[np.int16]:
    """Return a `cv2.remap` map that displaces each canvas pixel by a few pixels."""
    indices = np.arange(_CANVAS_SIZE_PX, dtype=np.float32)
    noise = generate_noise(random, _TILE_SIZE_PX, {32: 1.6, 8: 1.0, 4: 0.9})
    displacement_px = np.pad(noise, _MARGIN_PX, mode="wrap")
    source_xy = np.dstack([displacement_px + indices, displacement_px.T + indices[:, None]])
    return source_xy.round().astype(np.int16)
