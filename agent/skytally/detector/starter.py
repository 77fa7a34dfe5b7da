"""Locate the bundled starter model and its calibration."""

from importlib.util import find_spec
from pathlib import Path

from skytally.common.errors import InputError


def _find_bundled_file(name: str) -> Path:
    """Return the path of the bundled file `name`. Raises InputError if it is not installed."""
    package = find_spec("skytally_starter")
    for directory in (package and package.submodule_search_locations) or []:
        if Path(directory, name).is_file():
            return Path(directory, name)
    raise InputError(f"{name} is missing from this installation: reinstall Skytally")


def get_model_path() -> Path:
    return _find_bundled_file("starter.onnx")


def get_calibration_path() -> Path:
    return _find_bundled_file("starter.json")
