"""A raster of canopy cover: the fraction of the ground that foliage hides from above."""

from pathlib import Path
from typing import Literal

import numpy as np
import rasterio
from pyproj import CRS
from rasterio.errors import RasterioError, RasterioIOError
from rasterio.warp import Resampling, reproject

from skytally.common.errors import InputError
from skytally.coverage.raster import Float32Array

CanopyUnits = Literal["percent", "fraction"]
MAX_PIXEL_COUNT = 25_000_000
_BYTE_FILL_VALUES = (254, 255)
"""Products such as NLCD mark unprocessed ground with these, without declaring both as nodata."""


class CanopyCover:
    """The single-band GeoTIFF at `path`. Raises InputError if it is unreadable or its `units` are ambiguous.

    Without `units`, a value above 1 means percent, and a value strictly between 0 and 1 means a fraction.
    """

    def __init__(self, path: Path, units: CanopyUnits | None = None) -> None:
        try:
            # The driver is fixed because others, such as VRT, can name further files and URLs.
            with rasterio.open(path.absolute(), driver="GTiff") as dataset:
                if dataset.count != 1 or dataset.crs is None:
                    raise InputError(
                        f"{path}: canopy cover needs 1 band and a coordinate system, got {dataset.count} "
                        f"bands and {dataset.crs or 'no coordinate system'}"
                    )
                if dataset.width * dataset.height > MAX_PIXEL_COUNT:
                    raise InputError(
                        f"{path}: has {dataset.width}×{dataset.height} pixels, and the limit is "
                        f"{MAX_PIXEL_COUNT:,}: crop it to the search area"
                    )
                self._crs, self._transform = dataset.crs, dataset.transform
                band, scale, offset = dataset.read(1, masked=True), dataset.scales[0], dataset.offsets[0]
        except (RasterioError, RasterioIOError) as error:
            raise InputError(f"{path}: not a readable GeoTIFF file: {error}") from error
        if band.dtype == np.uint8:
            band[np.isin(band.data, _BYTE_FILL_VALUES)] = np.ma.masked
        values = band.astype(np.float32).filled(np.nan) * np.float32(scale) + np.float32(offset)
        self._cover = values / _choose_full_scale(path, values[~np.isnan(values)], units)

    def sample_cover(self, crs: CRS, transform: rasterio.Affine, shape: tuple[int, int]) -> Float32Array:
        """Return the mean cover, from 0 to 1, of each cell of a raster. It is NaN where there is no data."""
        cover = np.full(shape, np.nan, np.float32)
        reproject(
            self._cover,
            cover,
            src_transform=self._transform,
            src_crs=self._crs,
            src_nodata=np.nan,
            dst_transform=transform,
            dst_crs=crs.to_wkt(),
            dst_nodata=np.nan,
            resampling=Resampling.average,
        )
        return cover


def _choose_full_scale(path: Path, values: Float32Array, units: CanopyUnits | None) -> int:
    """Return the value that means full cover. Raises InputError if `values` are ambiguous or out of range."""
    if not len(values):
        raise InputError(f"{path}: every pixel is nodata")
    minimum, maximum = float(values.min()), float(values.max())
    if units is None and maximum == 1 and np.isin(values, (0, 1)).all():
        raise InputError(f"{path}: has only the values 0 and 1; state its units, percent or fraction")
    full_scale = 100 if units == "percent" or (units is None and maximum > 1) else 1
    if minimum < 0 or maximum > full_scale:
        raise InputError(
            f"{path}: canopy cover must be between 0 and {full_scale}, "
            f"got values from {minimum:g} to {maximum:g}"
        )
    return full_scale
