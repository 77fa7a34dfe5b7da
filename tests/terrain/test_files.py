"""Elevation files as mapping agencies publish them, and the `terrain` command."""

import importlib.util
import json

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from pyproj import CRS, Transformer
from rasterio.transform import Affine

from skytally.cli.main import cli
from skytally.common.errors import InputError
from skytally.terrain.geotiff import prepare_terrain
from skytally.terrain.loader import open_terrain

CENTRE = (44.27, -71.30)
LAT_DEG, LON_DEG = (CENTRE + np.random.default_rng(0).uniform(-0.002, 0.002, (200, 2))).T
US_FOOT_M = 1200 / 3937


def compute_elevations_m(lat_deg, lon_deg):
    return 1500 + 40_000 * (lat_deg - CENTRE[0]) - 20_000 * (lon_deg - CENTRE[1])


def write_geotiff(path, crs, step, encode=np.float32, columns=range(80), nodata=None, **attributes):
    """Write the `columns` of an 80 × 80 raster around `CENTRE`. `encode` converts metres to stored values."""
    horizontal_crs = CRS(crs).to_2d()
    x, y = Transformer.from_crs(4326, horizontal_crs, always_xy=True).transform(*CENTRE[::-1])
    transform = Affine(step, 0, x + (columns.start - 40) * step, 0, -step, y + 40 * step)
    grid_x, grid_y = np.meshgrid(x + (np.array(columns) - 39.5) * step, y - (np.arange(80) - 39.5) * step)
    lon_deg, lat_deg = Transformer.from_crs(horizontal_crs, 4326, always_xy=True).transform(grid_x, grid_y)
    values = encode(compute_elevations_m(lat_deg, lon_deg))
    with rasterio.open(
        path, "w", "GTiff", len(columns), 80, 1, crs, transform, values.dtype, nodata=nodata
    ) as dataset:
        for name, value in attributes.items():
            setattr(dataset, name, (value,))
        dataset.write(values, 1)
    return path


def prepare_files(directory, *paths, **options):
    prepare_terrain(paths, directory / "area.terrain", **options)
    return open_terrain(directory / "area.terrain")


def encode_feet(elevations_m):
    return np.float32(elevations_m / US_FOOT_M)


@pytest.mark.parametrize(
    ("crs", "step", "options"),
    [
        pytest.param("EPSG:4326", 1e-4, {}, id="geographic"),
        pytest.param("EPSG:32619", 10, {}, id="UTM"),
        pytest.param("EPSG:3857", 14, {}, id="web Mercator"),
        pytest.param("EPSG:3437", 30, {"encode": encode_feet, "units": "US survey foot"}, id="band in feet"),
        pytest.param("EPSG:3437+6360", 30, {"encode": encode_feet}, id="vertical axis in feet"),
        pytest.param("EPSG:3437+5703", 30, {}, id="grid in feet, vertical axis in metres"),
        pytest.param(
            "EPSG:32619",
            10,
            {"encode": lambda m: np.uint16(np.round((m - 1000) * 10)), "scales": 0.1, "offsets": 1000},
            id="scale and offset",
        ),
    ],
)
def test_geotiff_gives_elevations_in_metres(tmp_path, crs, step, options):
    terrain = prepare_files(tmp_path, write_geotiff(tmp_path / "dem.tif", crs, step, **options))
    expected_m = compute_elevations_m(LAT_DEG, LON_DEG)
    assert terrain.get_elevations_m(LAT_DEG, LON_DEG) == pytest.approx(expected_m, abs=0.2)


@pytest.mark.parametrize(("marker", "nodata"), [(-9999, -9999), (-9999, None), (0, 0), (np.nan, None)])
def test_void_has_no_elevation_and_does_not_affect_its_neighbours(tmp_path, marker, nodata):
    def encode(elevations_m):
        return np.float32(np.where(elevations_m > 1530, marker, elevations_m))

    terrain = prepare_files(
        tmp_path, write_geotiff(tmp_path / "dem.tif", "EPSG:32619", 10, encode, nodata=nodata)
    )
    expected_m, actual_m = compute_elevations_m(LAT_DEG, LON_DEG), terrain.get_elevations_m(LAT_DEG, LON_DEG)
    assert np.isnan(actual_m[expected_m > 1535]).all() and not np.isnan(actual_m[expected_m < 1520]).any()
    assert np.nanmax(abs(actual_m - expected_m)) < 3


def test_adjacent_geotiffs_have_no_seam(tmp_path):
    paths = [
        write_geotiff(tmp_path / f"{start}.tif", "EPSG:32619", 10, columns=range(start, start + 40))
        for start in (0, 40)
    ]
    actual_m = prepare_files(tmp_path, *paths).get_elevations_m(LAT_DEG, LON_DEG)
    assert actual_m == pytest.approx(compute_elevations_m(LAT_DEG, LON_DEG), abs=1.5)


def test_grid_in_feet_without_an_elevation_unit_is_ambiguous(tmp_path):
    path = write_geotiff(tmp_path / "dem.tif", "EPSG:3437", 30, encode_feet)
    with pytest.raises(InputError, match=r"dem\.tif.*states no elevation unit.*--elevation-unit"):
        prepare_files(tmp_path, path)
    terrain = prepare_files(tmp_path, path, elevation_unit="ft")
    assert terrain.find_sample(CENTRE)[0] == pytest.approx(1500, abs=0.2)


def test_hillshade_is_refused(tmp_path):
    path = write_geotiff(tmp_path / "shade.tif", "EPSG:32619", 10, lambda m: np.uint8(m % 256))
    with pytest.raises(InputError, match="not an elevation model"):
        prepare_files(tmp_path, path)


def test_hgt_tiles_south_and_east_of_the_origin_join_and_have_voids(tmp_path):
    for name, base_m in (("S09E007.hgt", 100), ("s09e008.HGT", 1300)):
        samples = base_m + np.add.outer(np.arange(1201) * 2, np.arange(1201))
        samples[600, 600] = -32768
        samples.astype(">i2").tofile(tmp_path / name)
    actual_m = open_terrain(tmp_path).get_elevations_m(
        [-8, -9, -8.25, -8.25, -8.5, -7.9], [7, 9, 8, 8.25, 7.5, 8]
    )
    assert actual_m == pytest.approx([100, 4900, 1900, 2200, np.nan, np.nan], nan_ok=True)


def test_real_files_agree_with_gdal_and_the_geotiff_is_then_cached(data, monkeypatch):
    terrain = open_terrain(data / "terrain")
    for name in ("N44W072.hgt", "cobb.tif"):
        with rasterio.open(data / "terrain" / name) as dataset:
            rows, columns = np.random.default_rng(0).integers(1, 1200, (2, 100))
            lon_deg, lat_deg = dataset.xy(rows, columns)
            expected_m = dataset.read(1)[rows, columns]
        assert terrain.get_elevations_m(lat_deg, lon_deg) == pytest.approx(expected_m, abs=0.01)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert len(open_terrain(data / "terrain").grids) == 2


def test_geotiff_without_the_ground_extra_names_the_command(tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "dem.tif", "EPSG:4326", 1e-4)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"`ground` extra.*skytally terrain dem\.tif --out"):
        open_terrain(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("N44W072.hgt", bytes(100), "100 bytes is not the size"),
        ("mountain.hgt", b"", "gives its position"),
        ("N44W072.hgt.zip", b"", "unzip"),
        ("dem.tif", b"<html>", "not a readable GeoTIFF"),
        ("area.terrain", b"", "not a prepared terrain file"),
        ("area.terrain", b"skytally terrain 1\n[{}]\n", "invalid header"),
        ("area.terrain", b"skytally terrain 1\n[]\nmore", "its header describes 22"),
    ],
)
def test_invalid_file_is_refused_with_its_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        open_terrain(tmp_path / name)


def test_command_crops_a_real_tile(data, tmp_path):
    source_path, output_path = data / "terrain/N44W072.hgt", tmp_path / "area.terrain"
    arguments = [str(source_path), "--out", str(output_path), "--bounds", "44.2,-71.4,44.3,-71.2", "--json"]
    (grid,) = json.loads(CliRunner().invoke(cli, ["terrain", *arguments], catch_exceptions=False).stdout)[
        "grids"
    ]
    assert grid["bounds_deg"] == pytest.approx([44.2, -71.4, 44.3, -71.2], abs=0.003)
    assert grid["max_elevation_m"] == 1908  # Mount Washington
    expected_m = open_terrain(source_path).get_elevations_m(LAT_DEG, LON_DEG)
    assert open_terrain(output_path).get_elevations_m(LAT_DEG, LON_DEG) == pytest.approx(expected_m, abs=0.01)
