"""A run imports only the libraries that its options need, because each one takes memory on the aircraft."""

import cv2
import numpy as np

from support.external_services import run_skytally
from support.graphs import write_blob_detector

OPTIONAL_MODULES = {"av", "cryptography.x509", "email", "paho", "pymavlink", "shapely", "ssl", "yaml"}
GROUND_MODULES = {"onnx", "pyarrow", "pyproj", "rasterio", "scipy", "sqlite3", "starlette"}


def test_run_on_images_without_link_imports_no_unused_library(tmp_path, monkeypatch):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    cv2.imwrite(str(image_directory / "1.jpg"), np.zeros((64, 64, 3), np.uint8))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    result = run_skytally(
        *("run", "--model", write_blob_detector(tmp_path / "model.onnx"), "--threshold", 0.5),
        *("--source", image_directory, "--log-dir", tmp_path / "flights", "--key", tmp_path / "key"),
    )

    assert result.returncode == 0
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported_modules
    assert not imported_modules & (OPTIONAL_MODULES | GROUND_MODULES)
