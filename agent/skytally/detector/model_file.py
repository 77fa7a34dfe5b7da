"""Read a model's digest and metadata from its bytes, before ONNX Runtime loads it.

The `onnx` package is too large for the aircraft, and the required values are plain strings in the file.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from skytally.common.errors import InputError
from skytally.common.files import compute_sha256, read_bytes

OPTIMIZATION_METADATA_KEY = "skytally"
OPTIMIZATION_FORMAT = 1
FAMILY_MARKERS = ("dinov3", "class_labels_classifier", "enc_score_head", "ref_point_head", "sampling_offsets")
"""Substrings of tensor names that distinguish families with identical inputs and outputs."""

_SidePx = Annotated[int, Meta(ge=1)]


class OptimizationMetadata(Struct, frozen=True, kw_only=True):
    """The settings that `optimize` stores in a model's metadata, so that the model runs without options.

    The field names are stored JSON keys.
    """

    format: int = OPTIMIZATION_FORMAT
    family: str
    classes: list[str] = []
    """The classes that the accuracy check covered. No other class can be selected."""
    original_px: tuple[_SidePx, _SidePx] | None = None
    """The input width and height of the model before optimization."""
    provider: str | None = None
    cores: int | None = None
    """`workers` and `threads` apply only on a machine with this core count."""
    workers: Annotated[int, Meta(ge=1, le=64)] | None = None
    threads: Annotated[int, Meta(ge=1, le=256)] | None = None


@dataclass(frozen=True)
class ModelFile:
    """The properties of an ONNX file that are known without loading it."""

    path: Path
    sha256: str
    """The digest of the model file and of its external data files, if any."""
    family_markers: frozenset[str]
    """The members of FAMILY_MARKERS that occur in the file."""
    optimization: OptimizationMetadata | None


def read_model_file(path: Path) -> ModelFile:
    """Read the model at `path`. Raises InputError if it or its external data is missing or invalid."""
    if path.suffix.lower() in (".pt", ".pth", ".engine", ".tflite", ".safetensors"):
        raise InputError(f"{path}: not an ONNX file; export the model to ONNX first")
    data = read_bytes(path)
    external_names = sorted({name.decode(errors="replace") for name in _find_entry_values(data, "location")})
    digests = [
        compute_sha256(data),
        *(compute_sha256(read_bytes(_resolve_external_data(path, name))) for name in external_names),
    ]
    return ModelFile(
        path,
        compute_sha256("".join(digests).encode()) if external_names else digests[0],
        frozenset(marker for marker in FAMILY_MARKERS if marker.encode() in data),
        next(
            (
                _parse_optimization(path, value)
                for value in _find_entry_values(data, OPTIMIZATION_METADATA_KEY)
            ),
            None,
        ),
    )


def _find_entry_values(data: bytes, key: str) -> list[bytes]:
    """Return the value of each ONNX key-value entry with `key`: length-delimited protobuf fields 1 and 2."""
    prefix = b"\x0a" + bytes([len(key)]) + key.encode() + b"\x12"
    values = []
    for entry in re.finditer(re.escape(prefix) + rb"([\x80-\xff]{0,3}[\x00-\x7f])", data):
        length = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(entry[1]))  # a varint
        values.append(data[entry.end() : entry.end() + length])
    return values


def _resolve_external_data(model_path: Path, name: str) -> Path:
    data_path = model_path.parent / name
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name or not data_path.is_file():
        raise InputError(
            f"{model_path}: its weights are in {name!r}, which is not a file in the model's directory"
        )
    return data_path


def _parse_optimization(path: Path, encoded: bytes) -> OptimizationMetadata:
    try:
        optimization = msgspec.json.decode(encoded, type=OptimizationMetadata)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: its `{OPTIMIZATION_METADATA_KEY}` metadata is invalid: {error}") from error
    if optimization.format != OPTIMIZATION_FORMAT:
        raise InputError(
            f"{path}: optimized in format {optimization.format}; this version reads {OPTIMIZATION_FORMAT}"
        )
    return optimization
