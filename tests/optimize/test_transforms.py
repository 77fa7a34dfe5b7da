"""Compare each transformed model with its original, both loaded as detectors."""

import re
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from skytally.detector.detector import Detector
from skytally.detector.families import IMAGENET
from skytally.detector.runtime import list_installed_providers
from skytally.metrics.boxes import Detections, compute_iou
from skytally.optimize.frame_sample import CachedFrame, FrameSample
from skytally.optimize.graph import TransformNotApplicableError
from skytally.optimize.qdq_graph import build_qdq_graph
from skytally.optimize.transforms import ModelTransformer
from support.graphs import (
    get_real_model_path,
    open_detector,
    write_blob_detector,
    write_constant_model,
    write_small_yolo,
)

SELECTED_CLASSES = ("person", "boat")


def make_noise_image(seed, size=(128, 64)):
    """Return smooth random noise of `size` (width, height)."""
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    return cv2.resize(coarse, size)


IMAGE = make_noise_image(99)


class TransformHarness:
    """A model's detector, transformer and float32 variant, for a sample of `images`."""

    def __init__(self, directory, model_path, images=None, **detector_options):
        self._variant_path, self._detector_options = directory / "new.onnx", detector_options
        self.original: Detector = open_detector(model_path, **detector_options)
        images = images or [make_noise_image(seed) for seed in range(8)]
        frames = []
        for index, image in enumerate(images):
            frames.append(CachedFrame(directory / f"{index}.npy", image.shape[1::-1], []))
            np.save(frames[-1].path, image)
        self.transformer = ModelTransformer(self.original, FrameSample(frames, frames, None, []))
        self.base = self.transformer.build_float_variant(require_lossless=False)

    def apply_lossless_transforms(self):
        return self.transformer.apply_uint8_input(self.transformer.rewrite_head(self.base))

    def load_variant(self, variant, **overrides) -> Detector:
        self._variant_path.write_bytes(self.transformer.build_candidate(variant).to_bytes())
        return open_detector(self._variant_path, **self._detector_options | overrides)


def assert_same_detections(expected: Detections, actual: Detections):
    assert len(expected) == len(actual) > 0
    for detections in (expected, actual):
        assert (compute_iou(detections.xyxy[:, None], expected.xyxy).max(axis=1) > 0.9).all()
    assert actual.score == pytest.approx(expected.score, abs=3e-4)
    assert sorted(expected.class_id) == sorted(actual.class_id)


@pytest.mark.parametrize(("channels", "concatenated_head"), [(3, False), (3, True), (1, False)])
def test_sparse_head_and_uint8_input_preserve_detections(tmp_path, channels, concatenated_head):
    path = write_small_yolo(tmp_path / "m.onnx", channels=channels, concatenated_head=concatenated_head)
    harness = TransformHarness(tmp_path, path, classes=SELECTED_CLASSES, floor=0.1)
    transformed = harness.load_variant(harness.apply_lossless_transforms())
    assert transformed.session.has_uint8_input
    assert transformed.model_class_names == ["person", "boat"]
    assert_same_detections(harness.original.detect(IMAGE), transformed.detect(IMAGE))
    grey = IMAGE[..., 0].copy()
    assert_same_detections(harness.original.detect(grey), transformed.detect(grey))


def test_sparse_head_removes_box_branch_convolutions(tmp_path):
    harness = TransformHarness(tmp_path, write_small_yolo(tmp_path / "m.onnx"))
    dense_count, sparse_count = (
        sum(node.op_type == "Conv" for node in variant.graph.nodes)
        for variant in (harness.base, harness.transformer.rewrite_head(harness.base))
    )
    # On each of 3 levels, 3 box convolutions and the final score convolution; and the DFL convolution.
    assert dense_count - sparse_count == 3 * (3 + 1) + 1


def test_sparse_head_takes_min_score_at_run_time_and_allows_empty_output(tmp_path):
    path = write_small_yolo(tmp_path / "m.onnx")
    harness = TransformHarness(tmp_path, path, floor=0.3)
    sparse = harness.transformer.rewrite_head(harness.base)
    expected = open_detector(path, floor=0.02).detect(IMAGE)
    assert_same_detections(expected, harness.load_variant(sparse, floor=0.02).detect(IMAGE))
    assert len(harness.load_variant(sparse, floor=1.0).detect(IMAGE)) == 0


def test_sparse_head_is_not_applicable_to_nonstandard_box_decoding(tmp_path):
    path = write_small_yolo(tmp_path / "m.onnx")
    model = onnx.load(path)
    (centre_factor,) = (tensor for tensor in model.graph.initializer if not tensor.dims)
    centre_factor.CopyFrom(onnx.numpy_helper.from_array(np.float32(0.25), centre_factor.name))
    onnx.save(model, path)
    harness = TransformHarness(tmp_path, path)
    with pytest.raises(TransformNotApplicableError, match="does not have the YOLOv8 layout"):
        harness.transformer.rewrite_head(harness.base)


def test_head_rewrite_is_not_applicable_without_convolutions(tmp_path):
    path = write_constant_model(tmp_path / "m.onnx", {"output0": np.zeros((5, 84))}, names=["a"])
    harness = TransformHarness(tmp_path, path)
    with pytest.raises(TransformNotApplicableError, match="no convolutional head"):
        harness.transformer.rewrite_head(harness.base)


def test_camera_shape_preserves_boxes_of_square_input(tmp_path):
    image = make_noise_image(0, (512, 256))
    path = write_small_yolo(tmp_path / "m.onnx", size_px=512)
    harness = TransformHarness(tmp_path, path, [image], nms_iou=1.0)
    resized = harness.load_variant(harness.transformer.apply_camera_shape(harness.base, margin_px=96))
    assert (resized.session.width, resized.session.height) == (512, 448)
    # Only the receptive fields of the coarsest level reach the removed padding.
    expected, actual = (detector.detect(image)[:50] for detector in (harness.original, resized))
    assert (compute_iou(expected.xyxy[:, None], actual.xyxy).max(axis=1) > 0.95).mean() > 0.9


def test_camera_shape_fits_every_sampled_frame_size(tmp_path):
    path = write_small_yolo(tmp_path / "m.onnx")
    harness = TransformHarness(
        tmp_path, path, [make_noise_image(0, size) for size in ((256, 64), (256, 144))]
    )
    assert harness.transformer.apply_camera_shape(harness.base, 0).input_shape == (96, 128)
    harness = TransformHarness(tmp_path, path, [make_noise_image(0, size) for size in ((128, 64), (64, 128))])
    with pytest.raises(TransformNotApplicableError, match="already fill"):
        harness.transformer.apply_camera_shape(harness.base, 0)


def test_dynamic_input_becomes_static_at_its_run_time_shape(tmp_path):
    path = write_small_yolo(tmp_path / "m.onnx")
    model = onnx.load(path)
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_param = "size"
    onnx.helper.set_model_props(model, {"names": "['person', 'car', 'boat']", "imgsz": "128"})
    onnx.save(model, path)
    image = make_noise_image(0, (256, 250))
    harness = TransformHarness(tmp_path, path, [image], floor=0.1)
    static = harness.load_variant(harness.apply_lossless_transforms())
    assert (harness.original.session.has_dynamic_size, static.session.has_dynamic_size) == (True, False)
    assert_same_detections(harness.original.detect(image), static.detect(image))


@pytest.mark.parametrize(
    ("size", "tile_px", "expected_reduction"),
    [((256, 128), None, ""), ((256, 80), None, ""), ((256, 192), None, "33%"), ((256, 128), 128, "50%")],
)
def test_camera_shaped_model_warns_when_it_downscales_images(tmp_path, size, tile_px, expected_reduction):
    harness = TransformHarness(tmp_path, write_small_yolo(tmp_path / "m.onnx"))
    variant = harness.transformer.apply_camera_shape(harness.base, 0)
    resized = harness.load_variant(variant, tile_px=tile_px, tile_layout="stepped")
    for detector in (resized, harness.original):
        detector.detect(make_noise_image(0, size))
    assert re.findall(r"shrink by (\d+%)", resized.get_warning(0.25)) == expected_reduction.split()
    assert harness.original.get_warning(0.25) == ""


def test_input_is_shaped_to_fitted_tiles_without_scaling(tmp_path):
    image = make_noise_image(0, (320, 152))
    harness = TransformHarness(tmp_path, write_small_yolo(tmp_path / "m.onnx"), [image], tile_px=128)
    variant = harness.transformer.apply_camera_shape(harness.base, 0)
    detector = harness.load_variant(variant)
    assert variant.input_shape == (96, 128)
    assert detector.list_windows(320, 152)[:4] == [
        (0, 0, 128, 96),
        (96, 0, 224, 96),
        (192, 0, 320, 96),
        (0, 56, 128, 152),
    ]
    assert len(detector.list_windows(320, 152)) == len(harness.original.list_windows(320, 152))
    detector.detect(image)
    assert detector.get_warning(0.25) == ""


def test_originally_rectangular_input_gives_no_downscaling_warning(tmp_path):
    harness = TransformHarness(tmp_path, write_blob_detector(tmp_path / "m.onnx", size=(128, 64)))
    assert harness.load_variant(harness.base).session.get_input_shape_warning(64, 128) == ""


def test_uint8_input_preserves_imagenet_normalization(tmp_path):
    harness = TransformHarness(tmp_path, write_blob_detector(tmp_path / "m.onnx"))
    harness.original.family = replace(harness.original.family, normalization=IMAGENET)
    graph = harness.transformer.apply_uint8_input(harness.base).graph
    image = make_noise_image(1, (128, 128))
    normalized = np.float32((image[..., ::-1] / 255 - IMAGENET.mean) / IMAGENET.std).transpose(2, 0, 1)
    ((expected,),) = harness.base.graph.compute_tensors(["mean"], [{"images": normalized[None]}])
    ((actual,),) = graph.compute_tensors(["mean"], [{"images": image[None]}])
    assert actual == pytest.approx(expected, abs=1e-4)


def compute_scores(detector: Detector):
    tensor = cv2.copyMakeBorder(IMAGE, 32, 32, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)[None]
    return detector.session.run(tensor[..., : detector.session.channel_count].copy())["candidates"][4:]


@pytest.mark.parametrize("float_silu", [True, False])
def test_int8_graph_approximates_scores_without_intermediate_conversions(tmp_path, float_silu):
    harness = TransformHarness(tmp_path, write_small_yolo(tmp_path / "m.onnx"))
    float_variant = harness.apply_lossless_transforms()
    float_detector = harness.load_variant(float_variant)
    graph = harness.transformer.create_quantizer(float_variant, float_detector).build_int8_graph(
        2, float_silu
    )
    expected = compute_scores(float_detector)
    actual = compute_scores(harness.load_variant(float_variant.with_transform("int8", graph)))
    assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.05 * expected.std()
    op_types = [node.op_type for node in graph.nodes if not node.domain]
    assert (op_types.count("Conv"), op_types.count("QuantizeLinear")) == (2, 1)
    assert op_types.count("Transpose") == 3  # the image input, the first quantized tensor and the output


@pytest.mark.parametrize("channels", [1, 3])
def test_packed_first_layer_gives_same_scores_as_unpacked(tmp_path, monkeypatch, channels):
    harness = TransformHarness(tmp_path, write_small_yolo(tmp_path / "m.onnx", channels=channels))
    variant = harness.apply_lossless_transforms()
    float_detector = harness.load_variant(variant)
    quantizer = harness.transformer.create_quantizer(variant, float_detector)
    packed_graph = quantizer.build_int8_graph(0, True)
    monkeypatch.setattr("skytally.optimize.int8_graph.can_pack_pixels", lambda *arguments: False)
    packed, unpacked = (
        compute_scores(harness.load_variant(variant.with_transform("int8", graph)))
        for graph in (packed_graph, quantizer.build_int8_graph(0, True))
    )
    expected = compute_scores(float_detector)
    assert [node.op_type for node in packed_graph.nodes[:3]] == ["Reshape", "QLinearConv", "Reshape"]
    assert np.array_equal(packed, unpacked)
    assert np.sqrt(np.mean((packed - expected) ** 2)) < 0.1 * expected.std()


@pytest.mark.parametrize("provider", ["cpu", "openvino-native"])
def test_standard_int8_graph_approximates_scores(tmp_path, provider):
    if provider not in list_installed_providers():
        pytest.skip("needs the optional openvino package")
    harness = TransformHarness(tmp_path, write_small_yolo(tmp_path / "m.onnx"))
    variant = harness.apply_lossless_transforms()
    float_detector = harness.load_variant(variant)
    quantizer = harness.transformer.create_quantizer(variant, float_detector)
    graph = build_qdq_graph(variant.graph, quantizer.statistics, quantizer.select_layers(2))
    detector = harness.load_variant(variant.with_transform("int8", graph), provider=provider)
    expected = compute_scores(float_detector)
    assert {node.domain for node in graph.nodes} == {""}
    assert (detector.provider, detector.classes) == (provider, float_detector.classes)
    assert 0 < np.sqrt(np.mean((compute_scores(detector) - expected) ** 2)) < 0.05 * expected.std()


class NoiseImageReader(quantization.CalibrationDataReader):
    def __init__(self):
        images = (make_noise_image(seed, (128, 128)) for seed in range(4))
        self._feeds = ({"images": np.float32(image.transpose(2, 0, 1) / 255)[None]} for image in images)

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize("is_static", [True, False])
def test_int8_model_is_converted_to_float32_unless_lossless_is_required(tmp_path, is_static):
    float_path, int8_path = write_small_yolo(tmp_path / "m.onnx"), tmp_path / "int8.onnx"
    if is_static:
        quantization.quantize_static(
            float_path, int8_path, NoiseImageReader(), op_types_to_quantize=["Conv"], per_channel=True
        )
    else:
        quantization.quantize_dynamic(float_path, int8_path, weight_type=quantization.QuantType.QUInt8)
    harness = TransformHarness(tmp_path, int8_path)
    assert not any(
        "Quantize" in node.op_type or "Integer" in node.op_type for node in harness.base.graph.nodes
    )
    expected, actual = (
        open_detector(float_path).detect(IMAGE),
        harness.load_variant(harness.base).detect(IMAGE),
    )
    assert actual.score[:10] == pytest.approx(expected.score[:10], abs=0.03)
    with pytest.raises(TransformNotApplicableError, match="too few objects to verify"):
        harness.transformer.build_float_variant(require_lossless=True)


@pytest.mark.parametrize(
    ("name", "input_shape", "head_transform"),
    [
        ("yolo11n_int8", (256, 320), "sparse head"),
        ("yolo26n_int8", (480, 640), "sparse head"),
        ("yolov5n_fp16", (480, 640), "fewer classes"),
        ("yolox_nano", (320, 416), "fewer classes"),
        ("deimv2_atto", None, None),
    ],
)
def test_transforms_preserve_detections_of_real_models(tmp_path, data, name, input_shape, head_transform):
    image = cv2.VideoCapture(str(data / "pets09" / "vtest.avi")).read()[1]
    harness = TransformHarness(tmp_path, get_real_model_path(data, name), [image], classes=SELECTED_CLASSES)
    transformer, variant = harness.transformer, harness.base
    if input_shape:
        variant = transformer.rewrite_head(transformer.apply_camera_shape(variant, 0))
        assert (variant.input_shape, variant.transform_names[-1]) == (input_shape, head_transform)
    variant = transformer.apply_uint8_input(variant)
    int8_graph = transformer.create_quantizer(variant, harness.load_variant(variant)).build_int8_graph(
        2, True
    )
    int8_detector = harness.load_variant(variant.with_transform("int8", int8_graph))
    assert len(int8_detector.detect(image).filter_by_threshold([0.25] * 2)) >= 2
    expected = harness.original.detect(image).filter_by_threshold([0.4] * 2)
    actual = harness.load_variant(variant).detect(image).filter_by_threshold([0.25] * 2)
    assert len(expected) >= 2
    assert (compute_iou(expected.xyxy[:, None], actual.xyxy).max(axis=1) > 0.7).all()
