"""Combine a model and its settings into one function from an image to its candidate detections.

- Candidates are sorted by descending score and rounded as in the log, so all consumers see the same values.
- An invalid model output raises an error; it is never reported as an image with no detections.
- A truncated top-k output is reported by `get_warning`.
- `detect` is thread-safe.
"""

import logging
import math
import queue
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skytally.common.heap import trim_heap
from skytally.common.names import normalize_name
from skytally.common.pixels import Pixels
from skytally.detector import classes, starter, tiles
from skytally.detector.decode import DecodeOptions, OutputLayoutError, apply_nms
from skytally.detector.family_detection import detect_family, get_builtin_limits
from skytally.detector.model_file import ModelFile, read_model_file
from skytally.detector.output_checks import MAX_SCORE
from skytally.detector.preprocess import InputBuffer, format_preprocessing_identity
from skytally.detector.runtime import OPENVINO_NATIVE, count_cores, open_session
from skytally.detector.session import ModelSession, OutputTensors
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.metrics.boxes import Detections, compute_area
from skytally.schema.calibration import Pipeline, Tiling

logger = logging.getLogger(__name__)

_SCORE_DECIMALS = 4
_SCORE_RESOLUTION = 10.0**-_SCORE_DECIMALS
_CPU_FALLBACK_WARNING = (
    "The detector fell back to the CPU, and may skip more frames. Preflight gives the cause."
)


class Detector:
    """An object detector: preprocessing, inference, decoding, NMS and optional tiling.

    The constructor loads the model and runs it once. It raises InputError if the model cannot be used with
    `settings`.
    """

    def __init__(self, settings: DetectorSettings) -> None:
        file = read_model_file(
            starter.get_model_path() if settings.model == STARTER else Path(settings.model)
        )
        self.name = STARTER if settings.model == STARTER else file.path.name
        optimization = file.optimization
        workers, threads = settings.workers, settings.threads
        if optimization and optimization.cores == count_cores() and not (workers or threads):
            workers, threads = optimization.workers, optimization.threads
        self.workers, self.threads = _allocate_cores(workers, threads)
        opened = open_session(
            file.path,
            file.sha256,
            requested_provider=normalize_name(settings.provider),
            preferred_provider=optimization.provider if optimization else None,
            workers=self.workers,
            threads=self.threads,
            warm_up=partial(_warm_up_session, file),
        )
        self.provider, self.notes = opened.provider, opened.notes
        self.fallback_warning = _CPU_FALLBACK_WARNING if opened.notes and opened.provider == "cpu" else ""
        """A warning for the crew, whose page does not show `notes`; "" if no CPU fallback occurred."""
        if optimization and optimization.provider == OPENVINO_NATIVE != self.provider:
            self.notes.append(
                f"{self.name} was optimised for OpenVINO, and is slower on {self.provider}. "
                "Install openvino, or run optimize on this machine."
            )
        self.session, outputs = opened.warm_up_result
        self._resolve_family_and_classes(settings, outputs)
        self._builtin_limits = get_builtin_limits(self.session, self.family)
        if (batch_size := self.session.batch_size) > 1:
            self.notes.append(
                f"{self.name} has a fixed batch, so each frame costs {batch_size} inferences. "
                "An export with a batch of 1 is faster."
            )
        self.pipeline = self._build_pipeline(settings)
        self._fitted_tile_size = self._compute_fitted_tile_size()
        self._input_buffers: queue.Queue[InputBuffer] = queue.Queue()
        """One per worker. This limits the concurrent inferences, each of which needs its own memory block."""
        for _ in range(self.workers):
            self._input_buffers.put(InputBuffer(self.session, self.family))
        self._max_truncated_score = -1.0
        self.input_shape_warning = ""
        """A warning that an image processed so far did not suit the model's input shape; "" if all did."""
        trim_heap()
        logger.info(
            "Loaded model %s: family=%s provider=%s workers=%d threads=%d",
            self.name,
            self.family.name,
            self.provider,
            self.workers,
            self.threads,
        )

    def _resolve_family_and_classes(self, settings: DetectorSettings, outputs: OutputTensors) -> None:
        session = self.session
        if session.file.optimization:
            # A settings file may still hold the `names` and `family` of the model before optimization.
            settings = replace(settings, names=(), family=session.file.optimization.family)
        self.model_class_names = classes.expand_class_names(settings.names) or classes.read_class_names(
            session
        )
        """The model's class names before `class_map`, by class index."""
        self.family = detect_family(session, outputs, settings.family, len(self.model_class_names))
        if not self.model_class_names:
            self.model_class_names = classes.infer_coco_names(session, self.family, outputs)
            self.notes.append(f"{self.name} has no class names; the COCO names are assumed.")
        self.class_map = classes.read_class_aliases(session) | classes.normalize_class_map(settings.class_map)
        self._class_mapping = classes.build_class_mapping(
            session, self.model_class_names, self.class_map, settings.classes
        )
        self.classes = self._class_mapping.selected_names
        """The reported class names, by class id."""
        self.model_class_indices = self._class_mapping.model_indices
        """The model's class indices that are decoded."""

    def _build_pipeline(self, settings: DetectorSettings) -> Pipeline:
        builtin_min_score = self._builtin_limits.min_score
        if builtin_min_score > settings.floor:
            self.notes.append(
                f"{self.name} drops scores under {builtin_min_score:g} itself, so no lower threshold exists."
            )
        tiling = (
            Tiling(
                settings.tile_px,
                settings.tile_overlap,
                settings.whole_frame,
                settings.tile_layout or "fitted",
            )
            if settings.tile_px
            else None
        )
        needs_nms = self.family.needs_nms or self._class_mapping.has_merged_classes
        return Pipeline(
            model_sha256=self.session.file.sha256,
            family=self.family.name,
            preprocessing=format_preprocessing_identity(self.session, self.family),
            nms_iou=settings.nms_iou if needs_nms else None,
            floor=max(builtin_min_score, settings.floor),
            tiling=tiling,
            class_map=self._class_mapping.renamed,
        )

    def _compute_fitted_tile_size(self) -> tuple[int, int] | None:
        """Return the width and height of a tile that fills the input without padding; None for a square."""
        tiling, session = self.pipeline.tiling, self.session
        if tiling is None or tiling.layout == "stepped" or "letterbox" not in self.family.resize_mode:
            return None
        optimization = session.file.optimization
        original_size = (optimization and optimization.original_px) or (session.width, session.height)
        scale = tiling.size_px / min(original_size)
        return math.ceil(session.width * scale), math.ceil(session.height * scale)

    def list_windows(self, width: int, height: int) -> list[tiles.TileWindow]:
        """Return the inference windows of a `width` × `height` frame: its tiles, then the full frame if run.

        Raises InputError if the frame needs too many tiles.
        """
        if (tiling := self.pipeline.tiling) is None:
            return [(0, 0, width, height)]
        return tiles.compute_windows(tiling, width, height, self._fitted_tile_size)

    def detect(self, image: Pixels, windows: Sequence[tiles.TileWindow] | None = None) -> Detections:
        """Return the candidates in `image` that score at least `pipeline.floor`, in image pixels.

        With tiling, `windows` selects a non-empty subset of `list_windows` to run. Raises InputError if
        inference fails, the output is invalid, or the image needs too many tiles.
        """
        min_score = self.pipeline.floor
        if self.pipeline.tiling is None:
            detections = self._detect_in_window(image, min_score - _SCORE_RESOLUTION)
        else:
            windows = self.list_windows(image.shape[1], image.shape[0]) if windows is None else windows
            tile_min_score = (min_score - _SCORE_RESOLUTION) * tiles.MIN_MERGE_SCORE_RATIO
            window_detections = [
                self._detect_in_window(tiles.crop_window(image, window), tile_min_score) for window in windows
            ]
            detections = tiles.merge_detections(window_detections, windows)
        detections = detections[np.argsort(-detections.score, kind="stable")]
        scores = np.minimum(detections.score, 1.0).round(_SCORE_DECIMALS)
        detections = Detections(detections.xyxy.round(1), scores, detections.class_id)
        return detections[(scores >= min_score) & (compute_area(detections.xyxy) > 0)]

    def get_warning(self, threshold: float) -> str:
        """Return a warning if detections above `threshold` may have been lost so far, else "".

        The causes are a truncated top-k output and an image that does not suit the input shape.
        """
        if self._max_truncated_score < threshold:
            return self.input_shape_warning
        return (
            f"A frame held more objects than {self.name} can list: boxes scoring up to "
            f"{self._max_truncated_score:.2f} were lost. Use tiles, or export the model with a longer list."
        )

    def _detect_in_window(self, image: Pixels, min_score: float) -> Detections:
        """Run one inference on `image`, a frame or a tile, and return detections in its pixels."""
        input_buffer = self._input_buffers.get()
        try:
            tensor, transform = input_buffer.load_image(image)
            outputs = self.session.run(tensor, min_score)
        finally:
            self._input_buffers.put(input_buffer)
        if not (self.input_shape_warning or self._fitted_tile_size):  # fitted tiles keep their scale
            self.input_shape_warning = self.session.get_input_shape_warning(*transform.image_size)

        options = DecodeOptions(
            self.model_class_indices, min_score, *transform.input_size, self.session.batch_size
        )
        try:
            with np.errstate(invalid="ignore"):
                detections = self.family.decode(outputs, options)
        except OutputLayoutError as error:
            signature = self.session.format_signature()
            raise self.session.build_error(f"{signature}; decoded as {self.family.name}, {error}") from error
        self._check_detections(detections)
        class_ids = self._class_mapping.class_ids[detections.class_id]
        detections = Detections(detections.xyxy, detections.score, class_ids)[class_ids != classes.UNSELECTED]
        if self.pipeline.nms_iou is not None:
            detections = apply_nms(detections, self.pipeline.nms_iou)
        xyxy = transform.map_boxes_to_image(detections.xyxy)
        has_area = (xyxy[:, 2] > xyxy[:, 0]) & (xyxy[:, 3] > xyxy[:, 1])
        return Detections(xyxy, detections.score, detections.class_id)[has_area]

    def _check_detections(self, detections: Detections) -> None:
        """Raise InputError for invalid values, and record the lowest score of a full top-k output."""
        if not len(detections):
            return
        scores, class_indices = detections.score, detections.class_id
        if not (np.isfinite(scores).all() and np.isfinite(detections.xyxy).all()):
            raise self.session.build_error(
                "the model returned NaN or infinity, so the frame's detections are unknown"
            )
        if scores.max() > MAX_SCORE:
            raise self.session.build_error(
                f"decoded as {self.family.name} it returned a score of {scores.max():.3g}, "
                "outside [0, 1]: check --family"
            )
        if not self.family.has_top_k_output:
            return
        if class_indices.min() < 0 or class_indices.max() >= len(self.model_class_names):
            invalid_index = class_indices.min() if class_indices.min() < 0 else class_indices.max()
            raise self.session.build_error(
                f"it returned class index {invalid_index}, "
                f"outside the {len(self.model_class_names)} named classes: "
                "check --names"
            )
        if len(detections) == self._builtin_limits.max_box_count:
            self._max_truncated_score = max(self._max_truncated_score, float(scores.min()))


def _warm_up_session(file: ModelFile, onnx_session: Any) -> tuple[ModelSession, OutputTensors]:
    session = ModelSession(file, onnx_session)
    return session, session.warm_up()


def _allocate_cores(workers: int | None, threads: int | None) -> tuple[int, int]:
    """Return the worker count and the threads per worker, defaulted and limited by the core count.

    Parallel frames give more throughput than intra-op threads, but each worker adds memory and latency.
    """
    core_count = count_cores()
    if not workers:
        workers = max(1, core_count // threads) if threads else 2 if core_count <= 4 else 4
    workers = min(workers, core_count)
    return workers, min(threads or core_count, max(1, core_count // workers))
