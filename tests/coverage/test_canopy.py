"""Canopy-cover rasters, and their effect on POD."""

import numpy as np
import pytest
import rasterio

from skytally.common.errors import InputError
from skytally.coverage.canopy import CanopyCover
from support.pod_flights import ORIGIN, build_grid, get_cell, make_lane


def write_canopy(path, north_value, south_value, dtype, **profile):
    """Write a raster with `south_value` up to 111 m north of ORIGIN, and `north_value` for the next 55 m."""
    transform = rasterio.Affine(0.002, 0, ORIGIN[1] - 0.001, 0, -0.0005, ORIGIN[0] + 0.0015)
    profile = {"width": 1, "height": 3, "count": 1, "crs": "EPSG:4326", "transform": transform} | profile
    with rasterio.open(path, "w", driver="GTiff", dtype=dtype, **profile) as dataset:
        dataset.write(np.array([[north_value], [south_value], [south_value]], dtype), 1)
    return path


@pytest.mark.parametrize(
    ("value", "dtype", "units"), [(75, "uint8", None), (75, "float32", "percent"), (0.75, "float32", None)]
)
def test_cover_lowers_pod_and_missing_data_removes_the_lower_bound(tmp_path, value, dtype, units):
    canopy = CanopyCover(write_canopy(tmp_path / "canopy.tif", 0, value, dtype), units)
    bare, covered = build_grid(make_lane()), build_grid(make_lane(), canopy=canopy)
    assert get_cell(covered, 50)["pod"] == pytest.approx(0.25 * get_cell(bare, 50)["pod"], rel=1e-3)
    assert get_cell(covered, 140) == get_cell(bare, 140)
    assert get_cell(covered, 185)["low"] == 0 < get_cell(bare, 185)["low"]
    assert covered.compute_raster(covered.list_searched_bounds()[0]).is_canopy_considered


@pytest.mark.parametrize(
    ("values", "units", "profile", "message"),
    [
        ((0, 1), None, {}, "only the values 0 and 1"),
        ((0, 60), "fraction", {}, "between 0 and 1, got values from 0 to 60"),
        ((0, 180), None, {}, "between 0 and 100"),
        ((254, 255), None, {}, "every pixel is nodata"),
        ((0, 60), None, {"count": 3}, "got 3 bands"),
        ((0, 60), None, {"crs": None}, "no coordinate system"),
    ],
)
def test_ambiguous_or_invalid_raster_is_refused(tmp_path, values, units, profile, message):
    with pytest.raises(InputError, match=message):
        CanopyCover(write_canopy(tmp_path / "canopy.tif", *values, "uint8", **profile), units)


def test_file_that_is_not_a_geotiff_is_refused(tmp_path):
    (tmp_path / "canopy.tif").write_text("cover")
    with pytest.raises(InputError, match=r"canopy\.tif: not a readable GeoTIFF"):
        CanopyCover(tmp_path / "canopy.tif")
