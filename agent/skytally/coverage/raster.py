"""The result of a coverage grid: per-cell arrays on a north-up UTM raster."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyproj import CRS
from rasterio import Affine

from skytally.metrics.boxes import BoolArray

Bounds = tuple[float, float, float, float]
"""West, south, east and north in WGS 84 degrees, as shapely orders them."""
Float32Array = NDArray[np.float32]
CELL_SIZE_M = 5.0


class Window(NamedTuple):
    """A rectangle of the cells of the projection `epsg`, in which rows are counted northwards from 0."""

    epsg: int
    top_row: int
    left_column: int
    shape: tuple[int, int]

    @property
    def transform(self) -> Affine:
        west_m, north_m = self.left_column * CELL_SIZE_M, (self.top_row + 1) * CELL_SIZE_M
        return Affine(CELL_SIZE_M, 0, west_m, 0, -CELL_SIZE_M, north_m)

    def add_margin(self, margin_cells: int) -> "Window":
        """Return the window with `margin_cells` more on every side."""
        shape = self.shape[0] + 2 * margin_cells, self.shape[1] + 2 * margin_cells
        return Window(self.epsg, self.top_row + margin_cells, self.left_column - margin_cells, shape)


class Cause(IntEnum):
    """What limits a cell's POD. Where several causes apply, the cell has the one with the highest value."""

    NOT_FLOWN = 0
    NO_CAMERA_SIGNAL = 1
    HIDDEN_BY_TERRAIN = 2
    TOO_HIGH = 3
    """A person would have had too few pixels: the aircraft was too high, or the ground too distant."""
    POOR_DETECTION = 4
    """The cell was seen with enough pixels, so recall or canopy limits its POD, however high that is."""


@dataclass(frozen=True, kw_only=True)
class PodRaster:
    """Arrays of rows × columns. Row 0 is the northernmost."""

    crs: CRS
    transform: Affine
    """Maps (column, row) to `crs`, in metres. The centre of the first cell is (0.5, 0.5)."""
    pod: Float32Array
    """The probability that a stationary person in the cell would have raised an alert."""
    low: Float32Array
    high: Float32Array
    is_covered: BoolArray
    """The cell was in view of a processed frame of the search."""
    is_measured: BoolArray
    """Recall measured on the day supports nearly all of the cell's POD."""
    is_assumed_flat: BoolArray
    """The cell is covered, but only by footprints that were projected onto flat ground."""
    cause: NDArray[np.uint8]
    """Values of `Cause`."""
    is_canopy_considered: bool
    """If False, `pod` is that of an unobscured person."""
    is_simulated: bool
    """The raster comes from simulated flights."""
