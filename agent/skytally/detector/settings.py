"""Detector settings. This module imports no heavy library, so that parsing a command line stays fast."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skytally.schema.calibration import TileLayout

STARTER = "starter"


@dataclass(frozen=True, kw_only=True)
class DetectorSettings:
    """The model to load, and the options of its preprocessing, inference and postprocessing."""

    model: str
    """The path of an ONNX file, or `starter` for the bundled model."""
    classes: tuple[str, ...] = ()
    """The classes to report, named as after `class_map`. Empty selects all classes."""
    class_map: Mapping[str, str] = field(default_factory=dict)
    """Renames each key to its value, in both the model and the labels. Names are normalized."""
    family: str | None = None
    """The model family. None infers it from the file."""
    names: tuple[str, ...] = ()
    """The model's class names in index order, for a file whose metadata has none."""
    provider: str = "auto"
    """The ONNX Runtime execution provider."""
    floor: float = 0.01
    """The minimum score of a candidate."""
    nms_iou: float = 0.7
    tile_px: int | None = None
    """The side of a tile. None disables tiling."""
    tile_overlap: float = 0.2
    """The overlap of adjacent tiles, as a fraction of `tile_px`."""
    tile_layout: "TileLayout | None" = None
    """None selects the layout of the calibration, if there is one, and otherwise `fitted`."""
    whole_frame: bool = True
    """Whether tiled inference also runs on the full frame."""
    workers: int | None = None
    """The number of frames in inference at once. None selects it automatically."""
    threads: int | None = None
    """The number of threads per worker. None selects it automatically."""
