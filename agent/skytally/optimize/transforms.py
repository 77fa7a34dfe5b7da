"""Apply the graph transforms to one model.

Each transform returns a new variant, or raises TransformNotApplicableError with the reason. Transform names,
such as "sparse head", are values of the JSON report.
"""

import math
from dataclasses import dataclass, field, replace

import onnx

from skytally.camera.source import Image
from skytally.detector import tiles
from skytally.detector.detector import Detector
from skytally.detector.model_file import OptimizationMetadata
from skytally.detector.preprocess import InputBuffer, LetterboxTransform, compute_transform, get_stride_px
from skytally.detector.session import Array
from skytally.optimize.activation_statistics import collect_activation_statistics
from skytally.optimize.benchmark import CandidateModel
from skytally.optimize.detection_head import find_final_convolutions, prune_classes
from skytally.optimize.float_graph import load_float_graph
from skytally.optimize.frame_sample import FrameSample, select_evenly_spaced
from skytally.optimize.graph import Graph, TransformNotApplicableError, update_metadata
from skytally.optimize.input_transforms import convert_input_to_uint8, resize_graph_input
from skytally.optimize.int8_graph import GraphQuantizer
from skytally.optimize.sparse_head import build_sparse_head

# The families that support a sparse head, and the family of the resulting model.
_SPARSE_FAMILIES = {"yolov8": "yolov8", "yolo-nms": "yolov8", "yolo-end2end": "yolo-one-to-one"}
_MAX_QUANTIZATION_IMAGES = 32


@dataclass(frozen=True)
class ModelVariant:
    """A graph derived from the original model, with the information needed to load it."""

    graph: Graph
    input_shape: tuple[int, int]
    """Height and width, in pixels."""
    family: str
    class_names: list[str]
    head_outputs: list[str]
    """Output names of the head's final convolutions, which are never quantized."""
    transform_names: list[str] = field(default_factory=list)

    def with_transform(self, name: str, graph: Graph) -> "ModelVariant":
        """Return the variant whose `graph` results from applying the transform `name` to this one."""
        return replace(self, graph=graph, transform_names=[*self.transform_names, name])


class ModelTransformer:
    """Derives variants of the `original` detector's model for the frames of `sample`."""

    def __init__(self, original: Detector, sample: FrameSample) -> None:
        self._original, self._session = original, original.session
        self._selected_classes = [original.model_class_names[index] for index in original.model_class_indices]
        self._quantization_frames = sample.quantization_frames
        self._probe_image = self._load_quantization_images(original, 1)[0]
        frames_by_size = {
            frame.original_size: frame for frame in (*sample.quantization_frames, *sample.validation_frames)
        }
        self._image_sizes = [frame.load_image().shape[1::-1] for frame in frames_by_size.values()]

    def _load_quantization_images(self, detector: Detector, max_count: int) -> list[Image]:
        """Return up to `max_count` of the images that the model of `detector` receives: tiles or frames."""
        images = [
            image[top:bottom, left:right]
            for image in (frame.load_image() for frame in self._quantization_frames)
            for left, top, right, bottom in detector.list_windows(image.shape[1], image.shape[0])
        ]
        return [image.copy() for image in select_evenly_spaced(images, max_count)]

    def _compute_transform(self, window: tiles.TileWindow) -> LetterboxTransform:
        left, top, right, bottom = window
        return compute_transform(self._session, self._original.family, right - left, bottom - top)

    def _compute_required_size(self, width: int, height: int) -> list[int]:
        """Return the input width and height that a `width` × `height` image needs at the original's scale."""
        transform = self._compute_transform(self._original.list_windows(width, height)[0])
        if (tiling := self._original.pipeline.tiling) is None:
            return list(transform.resized_size)
        axes = zip(transform.resized_size, transform.image_size, (width, height), strict=True)
        return [
            math.ceil(resized_px * tiles.compute_min_tile_px(tiling, tile_px, length_px) / tile_px)
            for resized_px, tile_px, length_px in axes
        ]

    def build_original_candidate(self) -> CandidateModel:
        """Return the original graph, unchanged, with the metadata of an optimized model."""
        model = onnx.load(self._session.file.path)
        return self._attach_metadata(model, [], self._original.family.name, self._original.model_class_names)

    def build_candidate(self, variant: ModelVariant) -> CandidateModel:
        model = variant.graph.to_model(self._session.metadata | {"imgsz": str(list(variant.input_shape))})
        return self._attach_metadata(model, variant.transform_names, variant.family, variant.class_names)

    def _attach_metadata(
        self, model: onnx.ModelProto, transform_names: list[str], family: str, class_names: list[str]
    ) -> CandidateModel:
        update_metadata(
            model, {"names": str(dict(enumerate(class_names))), "aliases": str(self._original.class_map)}
        )
        original_px = (self._session.width, self._session.height)
        metadata = OptimizationMetadata(
            family=family, classes=self._selected_classes, original_px=original_px
        )
        return CandidateModel(model, transform_names, metadata)

    def build_float_variant(self, require_lossless: bool) -> ModelVariant:
        """Return the float32 variant from which all others derive. `require_lossless` rejects int8 models."""
        windows = (window for size in self._image_sizes for window in self._original.list_windows(*size))
        input_sizes = (self._compute_transform(window).input_size for window in windows)
        width, height = map(max, zip(*input_sizes, strict=True))
        graph = load_float_graph(self._session, height, width, require_lossless)
        head_outputs = [node.output[0] for node in find_final_convolutions(graph)]
        family = self._original.family.name
        return ModelVariant(graph, (height, width), family, self._original.model_class_names, head_outputs)

    def apply_camera_shape(self, variant: ModelVariant, margin_px: int) -> ModelVariant:
        """Remove the letterbox padding, or the tiles' excess overlap, except for `margin_px` on each side."""
        if "letterbox" not in self._original.family.resize_mode:
            raise TransformNotApplicableError(
                f"the {self._original.family.name} family stretches the image, so it has no padding to remove"
            )
        stride = get_stride_px(self._session)
        resized_sizes = (self._compute_required_size(*size) for size in self._image_sizes)
        required = (max(lengths) + 2 * margin_px for lengths in zip(*resized_sizes, strict=True))
        aligned = (length + -length % stride for length in required)
        width, height = map(min, aligned, variant.input_shape[::-1])
        if (height, width) == variant.input_shape:
            raise TransformNotApplicableError(f"the frames already fill the {width}×{height} input")
        resized = variant.with_transform(
            f"{width}×{height}", resize_graph_input(variant.graph, height, width)
        )
        resized = replace(resized, input_shape=(height, width))
        # Run the graph once, which raises if its shapes are inconsistent.
        list(resized.graph.compute_tensors(resized.graph.outputs, [self._build_float_feed(resized)]))
        return resized

    def rewrite_head(self, variant: ModelVariant) -> ModelVariant:
        """Apply the "sparse head" or the "fewer classes" transform, depending on the family."""
        feed = self._build_float_feed(variant)
        class_count, class_indices = len(variant.class_names), self._original.model_class_indices
        if variant.family in _SPARSE_FAMILIES:
            graph = build_sparse_head(variant.graph, class_count, class_indices, feed)
            sparse = variant.with_transform("sparse head", graph)
            return replace(
                sparse, family=_SPARSE_FAMILIES[variant.family], class_names=self._selected_classes
            )
        if self._original.family.layout != "objectness":
            raise TransformNotApplicableError(f"no head transform supports the {variant.family} family")
        if len(class_indices) == class_count:
            raise TransformNotApplicableError("every class of the model is selected")
        graph = prune_classes(variant.graph, class_count, class_indices, feed)
        return replace(variant.with_transform("fewer classes", graph), class_names=self._selected_classes)

    def apply_uint8_input(self, variant: ModelVariant) -> ModelVariant:
        graph = convert_input_to_uint8(variant.graph, self._original.family.normalization)
        return variant.with_transform("byte input", graph)

    def create_quantizer(self, variant: ModelVariant, detector: Detector) -> GraphQuantizer:
        """Collect the activation statistics of `variant`. `detector` is `variant` loaded, to build feeds."""
        input_buffer = InputBuffer(detector.session, detector.family)
        feeds = [
            detector.session.build_feed(input_buffer.load_image(image)[0].copy(), min_score=1.0)
            for image in self._load_quantization_images(detector, _MAX_QUANTIZATION_IMAGES)
        ]
        statistics = collect_activation_statistics(variant.graph, feeds)
        return GraphQuantizer(variant.graph, statistics, variant.head_outputs)

    def _build_float_feed(self, variant: ModelVariant) -> dict[str, Array]:
        """Build a float32 feed for `variant`. Any real image is sufficient to compare two graphs."""
        session = self._session.copy_with_size(*variant.input_shape)
        return session.build_feed(
            InputBuffer(session, self._original.family).load_image(self._probe_image)[0]
        )
