"""Wrap an ONNX Runtime session as a function of one image tensor, supplying its auxiliary inputs."""

import ast
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skytally.common.errors import InputError
from skytally.detector.model_file import ModelFile
from skytally.detector.runtime import build_warm_up_options, format_runtime_error

Array = NDArray[Any]
OutputTensors = dict[str, Array]
"""A model's outputs by name, without the batch axis."""

MAX_SIDE_PX = 8192
MAX_BATCH_SIZE = 64
_DEFAULT_SIDE_PX = 640
_SCALE_WARNING_RATIO = 0.95
_INDEXED_ROW_LENGTH = 7
_IMAGE_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
_INPUT_DTYPES = _IMAGE_DTYPES | {
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
    "tensor(bool)": np.bool_,
}
MIN_SCORE_INPUT = "score_floor"
"""The stored name of an optimized model's input: it computes boxes only for scores that reach this value."""
_TARGET_SIZES_INPUT, _PIXEL_MASK_INPUT = "orig_target_sizes", "pixel_mask"
_AUXILIARY_INPUT_RANKS = {MIN_SCORE_INPUT: 1, _TARGET_SIZES_INPUT: 2, _PIXEL_MASK_INPUT: 3}


def _get_static_dimensions(shape: Sequence[object]) -> list[int | None]:
    """Return `shape` with None for each dynamic dimension."""
    return [size if isinstance(size, int) and size > 0 else None for size in shape]


class ModelSession:
    """A loaded detection model. The constructor raises InputError if its inputs are not a detector's."""

    def __init__(self, file: ModelFile, onnx_session: Any) -> None:
        self.file = file
        self.metadata: dict[str, str] = onnx_session.get_modelmeta().custom_metadata_map
        self._onnx_session = onnx_session
        self._output_names = [output.name for output in onnx_session.get_outputs()]
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        """The output shapes of the warm-up run, including the batch axis."""
        self._auxiliary_inputs = {
            spec.name: spec for spec in onnx_session.get_inputs() if spec.name in _AUXILIARY_INPUT_RANKS
        }
        image_input = self._find_image_input()
        self.input_name: str = image_input.name
        self.dtype: np.dtype[Any] = np.dtype(_IMAGE_DTYPES[image_input.type])
        self.has_uint8_input = self.dtype == np.uint8
        """Whether the input is raw camera pixels in NHWC order. Only `optimize` writes such models."""

        batch_size, *dimensions = _get_static_dimensions(image_input.shape)
        self.has_channels_last = self.has_uint8_input or (
            dimensions[2] in (1, 3) and dimensions[0] not in (1, 3)
        )
        """Whether the input is in NHWC order instead of NCHW."""
        channel_count, height, width = (
            (dimensions[2], *dimensions[:2]) if self.has_channels_last else dimensions
        )
        self.channel_count = channel_count or 3
        if self.channel_count not in (1, 3) or (self.has_uint8_input and not file.optimization):
            raise self.build_error(
                f"its input is {image_input.type} {image_input.shape}, not floats with 1 or 3 channels in "
                "NCHW or NHWC order: export it without preprocessing in the graph"
            )
        self.batch_size = batch_size or 1
        """The static batch size. Every element of a batch receives the same image."""
        if self.batch_size > MAX_BATCH_SIZE:
            raise self.build_error(
                f"its batch size of {batch_size} exceeds the limit of {MAX_BATCH_SIZE}: "
                "export it with a batch of 1"
            )
        self.has_dynamic_size = height is None and width is None
        training_height, training_width = self._read_training_size()
        self.height, self.width = height or training_height, width or training_width
        if max(self.height, self.width) > MAX_SIDE_PX:
            raise self.build_error(
                f"its input of {self.width}×{self.height} exceeds the limit of {MAX_SIDE_PX} pixels per side"
            )

    @property
    def has_indexed_rows(self) -> bool:
        """Whether the only output is detections × 7, with a batch index in each row and no batch axis."""
        return [shape[1:] for shape in self.output_shapes.values()] == [(_INDEXED_ROW_LENGTH,)]

    def build_error(self, reason: str) -> InputError:
        """Return an InputError that states the model's path and `reason`."""
        return InputError(f"{self.file.path}: {reason}")

    def format_signature(self) -> str:
        """Describe the declared inputs, and the outputs of the warm-up run, by name and shape."""
        inputs = ", ".join(f"{spec.name} {spec.shape}" for spec in self._onnx_session.get_inputs())
        outputs = ", ".join(f"{name} {list(shape)}" for name, shape in self.output_shapes.items())
        return f"it takes {inputs} and outputs {outputs}"

    def parse_metadata(self, key: str) -> Any:
        """Parse the metadata value of `key` as a Python literal, which is how Ultralytics writes it.

        Returns None if `key` is absent. Raises InputError if the value is not a literal.
        """
        try:
            return ast.literal_eval(self.metadata.get(key, "None"))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
            raise self.build_error(
                f"its `{key}` metadata is not a Python literal: {self.metadata[key][:40]!r}"
            ) from error

    def get_input_shape(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the shape of an image tensor of `height` × `width` pixels, in this model's axis order."""
        channel_count = self.channel_count
        return (
            (1, height, width, channel_count) if self.has_channels_last else (1, channel_count, height, width)
        )

    def get_input_shape_warning(self, width: int, height: int) -> str:
        """Return a warning if a `width` × `height` image is downscaled more than before optimization.

        `optimize` crops the input to one camera's aspect ratio. Returns "" if the loss is negligible.
        """
        if not (original_size := self.file.optimization and self.file.optimization.original_px):
            return ""
        original_scale = min(original_size[0] / width, original_size[1] / height)
        scale_ratio = min(self.width / width, self.height / height) / original_scale
        if scale_ratio > _SCALE_WARNING_RATIO:
            return ""
        return (
            f"{self.file.path.name} is shaped for {self.width}×{self.height}, so objects in {width}×{height} "
            f"images shrink by {1 - scale_ratio:.0%}. Run optimize with this camera and tiling."
        )

    def copy_with_size(self, height: int, width: int) -> "ModelSession":
        """Return a copy with a static float32 NCHW input of `height` × `width` pixels.

        The copy builds feeds for a rewritten graph. It cannot run them: it still holds the original session.
        """
        resized = copy.copy(self)
        resized.height, resized.width = height, width
        resized.has_dynamic_size, resized.dtype = False, np.dtype(np.float32)
        resized.has_channels_last = False
        return resized

    def run(self, tensor: Array, min_score: float = 0.0, run_options: Any = None) -> OutputTensors:
        """Run inference on the image `tensor`. Raises InputError if it fails or lacks a batch axis."""
        try:
            results = self._onnx_session.run(None, self.build_feed(tensor, min_score), run_options)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise self.build_error(f"the model failed to run: {format_runtime_error(error)}") from error
        if not all(isinstance(result, np.ndarray) for result in results):
            raise self.build_error(f"not a detector: its outputs {self._output_names} are not all tensors")
        outputs = dict(zip(self._output_names, results, strict=True))
        if not self.output_shapes:
            self.output_shapes = {name: result.shape for name, result in outputs.items()}
        if self.has_indexed_rows:
            return outputs
        if any(result.shape[:1] != (self.batch_size,) for result in results):
            raise self.build_error(f"not a detector of a known family: {self.format_signature()}")
        return {name: result[0] for name, result in outputs.items()}

    def build_feed(self, tensor: Array, min_score: float = 0.0) -> dict[str, Array]:
        """Return the input feed: the image `tensor`, and each auxiliary input that the model declares."""
        height, width = tensor.shape[1:3] if self.has_channels_last else tensor.shape[2:]
        inputs = {self.input_name: tensor}
        for name, spec in self._auxiliary_inputs.items():
            dtype = _INPUT_DTYPES[spec.type]
            if name == MIN_SCORE_INPUT:
                inputs[name] = np.array([min_score], dtype)
            elif name == _TARGET_SIZES_INPUT:  # so that boxes are in input pixels, as in other families
                inputs[name] = np.array([[width, height]], dtype)
            else:
                _, mask_height, mask_width = _get_static_dimensions(spec.shape)
                inputs[name] = np.ones((1, mask_height or height, mask_width or width), dtype)
        if self.batch_size > 1:
            return {name: value.repeat(self.batch_size, axis=0) for name, value in inputs.items()}
        return inputs

    def warm_up(self) -> OutputTensors:
        """Run a uniform gray image. Its outputs have concrete shapes; declared shapes are often symbolic."""
        tensor = np.full(
            self.get_input_shape(self.height, self.width), 114 if self.has_uint8_input else 0.45, self.dtype
        )
        # With min_score=1, the memory plan reserves no space for a box at every anchor.
        return self.run(tensor, 1.0, build_warm_up_options())

    def _find_image_input(self) -> Any:
        inputs = self._onnx_session.get_inputs()
        image_inputs = [spec for spec in inputs if spec.name not in self._auxiliary_inputs]
        if (
            len(image_inputs) != 1
            or image_inputs[0].type not in _IMAGE_DTYPES
            or any(
                len(spec.shape) != _AUXILIARY_INPUT_RANKS.get(spec.name, 4) or spec.type not in _INPUT_DTYPES
                for spec in inputs
            )
        ):
            signature = ", ".join(f"{spec.name} {spec.shape}" for spec in inputs) or "no input"
            raise self.build_error(f"not a detector: it takes {signature}, not one image")
        return image_inputs[0]

    def _read_training_size(self) -> tuple[int, int]:
        """Return the height and width in the `imgsz` metadata, or the default size if it is absent."""
        match self.parse_metadata("imgsz"):
            case None:
                return _DEFAULT_SIDE_PX, _DEFAULT_SIDE_PX
            case int(side_px) if side_px > 0:
                return side_px, side_px
            case [int(height), int(width)] if min(height, width) > 0:
                return height, width
        raise self.build_error(
            "its `imgsz` metadata must be a positive integer or [height, width], "
            f"got {self.metadata['imgsz'][:40]!r}"
        )
