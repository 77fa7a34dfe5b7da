"""Opens the path of `--terrain`. GeoTIFFs are prepared in a child process, so this one never loads GDAL."""

import importlib.util
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from skytally import __version__
from skytally.common.errors import InputError
from skytally.common.files import compute_sha256, get_cache_directory
from skytally.geo.elevation import ElevationModel
from skytally.terrain.grid_files import HGT_SUFFIX, PREPARED_SUFFIX, read_hgt_tile, read_prepared_file

logger = logging.getLogger(__name__)

GEOTIFF_SUFFIXES = (".tif", ".tiff")
MAX_FILE_COUNT = 500
"""Each mapped file holds a file descriptor, of which a process typically has 1,024."""

_SUFFIXES = (HGT_SUFFIX, *GEOTIFF_SUFFIXES, PREPARED_SUFFIX)


def open_terrain(path: Path) -> ElevationModel:
    """Open an SRTM tile, a GeoTIFF, a prepared file or a directory of them. Raise InputError if invalid."""
    paths = list_terrain_files(path)
    try:
        grids = [read_hgt_tile(entry) for entry in paths if entry.suffix.lower() == HGT_SUFFIX]
        prepared_paths = [entry for entry in paths if entry.suffix.lower() == PREPARED_SUFFIX]
        if geotiff_paths := [entry for entry in paths if entry.suffix.lower() in GEOTIFF_SUFFIXES]:
            prepared_paths.append(_prepare_cached_file(geotiff_paths))
        grids += [grid for entry in prepared_paths for grid in read_prepared_file(entry)]
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}") from error
    if not grids:
        raise InputError(f"{path}: contains no elevation grid; write it again with `skytally terrain`")
    return ElevationModel(grids)


def list_terrain_files(path: Path) -> list[Path]:
    """Return `path`, or the elevation files under it. Raise InputError if there is none, or too many."""
    if not path.exists():
        raise InputError(f"{path}: no such terrain file or directory")
    candidates = (
        [entry for entry in path.rglob("*") if not entry.name.startswith(".")] if path.is_dir() else [path]
    )
    paths = sorted(entry for entry in candidates if entry.suffix.lower() in _SUFFIXES and entry.is_file())
    if not paths:
        raise InputError(
            f"{path}: expected an elevation file ({', '.join(_SUFFIXES)}) or a directory of them; "
            "unzip an archive first"
        )
    if len(paths) > MAX_FILE_COUNT:
        raise InputError(
            f"{path}: {len(paths)} elevation files exceed the limit of {MAX_FILE_COUNT}; "
            "give only those of the search area"
        )
    return paths


def _prepare_cached_file(paths: Sequence[Path]) -> Path:
    """Return the prepared form of the GeoTIFFs at `paths`, from the cache if they are unchanged."""
    identities = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = compute_sha256(ascii((__version__, identities)).encode())[:32]
    cached_path = get_cache_directory() / "terrain" / f"{key}{PREPARED_SUFFIX}"
    if cached_path.exists():
        return cached_path
    if importlib.util.find_spec("rasterio") is None:
        raise InputError(
            f"{paths[0]}: reading a GeoTIFF needs Skytally's `ground` extra. On a computer that has it, run "
            f"`skytally terrain {paths[0].name} --out area{PREPARED_SUFFIX}`, and give that file to --terrain"
        )
    logger.info("Preparing %d GeoTIFF files as %s", len(paths), cached_path)
    command = [sys.executable, "-m", "skytally.terrain.geotiff", str(cached_path), *map(str, paths)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        logger.debug("GeoTIFF preparation failed: %s", result.stderr)
        failure = (
            f"{paths[0]}: preparation failed with exit status {result.returncode}; try `skytally terrain`"
        )
        raise InputError(result.stdout.strip() or failure)
    return cached_path
