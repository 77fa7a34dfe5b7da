"""The elevation formats that need only numpy: SRTM `.hgt` tiles and prepared `.terrain` files.

Both are memory-mapped, so only the ground that is looked up occupies memory. A prepared file is a signature
line, a line of JSON that lists its grids, and then each grid's samples as little-endian float32.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from skytally.common.errors import InputError
from skytally.common.files import replace_atomically
from skytally.geo.elevation import ElevationGrid

PREPARED_SUFFIX = ".terrain"
HGT_SUFFIX = ".hgt"

_SIGNATURE = b"skytally terrain 1\n"
_MAX_HEADER_BYTES = 1 << 20
_SAMPLE_TYPE = np.dtype("<f4")
_HGT_NAME = re.compile(r"([NS])(\d\d)([EW])(\d{3})(?!\d)", re.IGNORECASE)
_HGT_SHAPES = {
    2 * rows * columns: (rows, columns) for rows, columns in ((1201, 1201), (3601, 3601), (3601, 1801))
}


class GridLayout(msgspec.Struct, frozen=True):
    """The shape and the position of one grid of a prepared file, as in `ElevationGrid`."""

    row_count: Annotated[int, msgspec.Meta(ge=2)]
    column_count: Annotated[int, msgspec.Meta(ge=2)]
    north_deg: Annotated[float, msgspec.Meta(ge=-91, le=91)]
    west_deg: Annotated[float, msgspec.Meta(ge=-361, le=361)]
    lat_step_deg: Annotated[float, msgspec.Meta(gt=0, le=1)]
    lon_step_deg: Annotated[float, msgspec.Meta(gt=0, le=1)]

    @property
    def size_bytes(self) -> int:
        return self.row_count * self.column_count * _SAMPLE_TYPE.itemsize


def read_hgt_tile(path: Path) -> ElevationGrid:
    """Map the SRTM tile at `path`. Raise InputError if its name or its size is not that of a tile."""
    match = _HGT_NAME.search(path.name)
    if not match or int(match[2]) > 90 or int(match[4]) > 180:
        raise InputError(
            f"{path}: the name of an SRTM tile gives its position, as in N44W072.hgt; restore it"
        )
    if (size_bytes := path.stat().st_size) not in _HGT_SHAPES:
        raise InputError(
            f"{path}: {size_bytes} bytes is not the size of an SRTM tile (1201 or 3601 rows); "
            "unzip it or download it again"
        )
    south_deg = int(match[2]) * (1 if match[1] in "Nn" else -1)
    west_deg = int(match[4]) * (1 if match[3] in "Ee" else -1)
    row_count, column_count = shape = _HGT_SHAPES[size_bytes]
    samples = np.asarray(np.memmap(path, ">i2", "r", shape=shape))
    return ElevationGrid(samples, south_deg + 1, west_deg, 1 / (row_count - 1), 1 / (column_count - 1))


def read_prepared_file(path: Path) -> list[ElevationGrid]:
    """Map the grids of the prepared file at `path`. Raise InputError if it is not one, or is truncated."""
    remedy = "write it again with `skytally terrain`"
    with path.open("rb") as file:
        if file.read(len(_SIGNATURE)) != _SIGNATURE:
            raise InputError(f"{path}: not a prepared terrain file of format 1; {remedy}")
        try:
            layouts = msgspec.json.decode(file.readline(_MAX_HEADER_BYTES), type=list[GridLayout])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path}: invalid header ({error}); {remedy}") from error
        offset = file.tell()
    expected_bytes = offset + sum(layout.size_bytes for layout in layouts)
    if (size_bytes := path.stat().st_size) != expected_bytes:
        raise InputError(f"{path}: {size_bytes} bytes, but its header describes {expected_bytes}; {remedy}")
    data, grids = np.asarray(np.memmap(path, np.uint8, "r")), []
    for layout in layouts:
        samples = data[offset : offset + layout.size_bytes].view(_SAMPLE_TYPE).reshape(layout.row_count, -1)
        position = (layout.north_deg, layout.west_deg, layout.lat_step_deg, layout.lon_step_deg)
        grids.append(ElevationGrid(samples, *position))
        offset += layout.size_bytes
    return grids


def write_prepared_file(path: Path, layouts: Sequence[GridLayout], strips: Iterable[NDArray[Any]]) -> None:
    """Write `path` atomically. `strips` yields the rows of each of `layouts` in order, in metres or NaN."""
    header = _SIGNATURE + msgspec.json.encode(layouts)
    padding = b" " * (-(len(header) + 1) % _SAMPLE_TYPE.itemsize)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(header + padding + b"\n")
        for strip in strips:
            file.write(strip.astype(_SAMPLE_TYPE).tobytes())
