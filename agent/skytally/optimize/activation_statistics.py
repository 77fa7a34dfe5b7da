"""Collect the activation ranges and input covariances that static quantization needs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skytally.detector.session import Array
from skytally.optimize.graph import Graph, TransformNotApplicableError, get_group_count

_MEASURED_OP_TYPES = ("Mul", "Add", "Relu", "Clip")
_WINDOWS_PER_FRAME = 512
_SAMPLE_COUNT = 512
_PASS_COUNT = 4  # holding all tensors of a frame at once would set the peak memory use
# Values per window. A larger covariance is expensive, and such layers tolerate rounding error well.
_MAX_WINDOW_SIZE = 1200


@dataclass(frozen=True)
class ActivationRange:
    """The per-channel minimum and maximum of a tensor. Indexing selects channels."""

    low: Array
    high: Array
    samples: Array
    """Values at random spatial positions, as [samples, channels]."""

    def __getitem__(self, channels: slice) -> "ActivationRange":
        return ActivationRange(self.low[channels], self.high[channels], self.samples[:, channels])


@dataclass(frozen=True)
class ActivationStatistics:
    ranges: dict[str, ActivationRange]
    """Keyed by tensor name."""
    covariances: dict[str, Array]
    """Unnormalized covariance of each convolution's input window, keyed by the convolution's output name.

    A window is flattened in the order row, column, channel.
    """


def collect_activation_statistics(graph: Graph, feeds: Sequence[dict[str, Array]]) -> ActivationStatistics:
    """Run `graph` on `feeds` and measure the inputs and outputs of its convolutions and activations.

    Raises TransformNotApplicableError if the graph has no such tensor or does not run.
    """
    shapes = graph.infer_shapes()
    measured_names = {
        name for node in graph.nodes if graph.is_convolution(node) for name in (node.input[0], *node.output)
    }
    measured_names |= {
        node.output[0]
        for node in graph.nodes
        if node.op_type in _MEASURED_OP_TYPES and len(shapes.get(node.output[0], ())) == 4
    }
    names = [name for name in (graph.image_input, *graph.get_producers()) if name in measured_names]
    if not names:
        raise TransformNotApplicableError("the model has no convolutions")
    cumulative_sizes = np.cumsum([math.prod(shapes.get(name, ())) for name in names])
    pass_limits = cumulative_sizes[-1] * np.arange(1, _PASS_COUNT) / _PASS_COUNT
    statistics = ActivationStatistics({}, {})
    for pass_names in np.split(names, np.searchsorted(cumulative_sizes, pass_limits)):
        if len(pass_names):
            _measure_tensors(graph, pass_names.tolist(), feeds, statistics)
    return statistics


def _measure_tensors(
    graph: Graph, names: list[str], feeds: Sequence[dict[str, Array]], statistics: ActivationStatistics
) -> None:
    """Add to `statistics` the ranges of the tensors `names`, and the covariances of their convolutions."""
    convolutions = [
        (node, graph.constants[node.input[1]])
        for node in graph.nodes
        if graph.is_convolution(node) and node.input[0] in names and get_group_count(node) == 1
    ]
    rng = np.random.default_rng(0)
    extrema, samples = defaultdict(list), defaultdict(list)
    for tensors in graph.compute_tensors(names, feeds):
        for name, tensor in zip(names, tensors, strict=True):
            channels = tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
            extrema[name].append((channels.min(axis=1), channels.max(axis=1)))
            samples[name].append(
                channels.T[rng.integers(channels.shape[1], size=_SAMPLE_COUNT // len(feeds))]
            )
        for node, weights in convolutions:
            if weights[0].size <= _MAX_WINDOW_SIZE:
                windows = _sample_windows(tensors[names.index(node.input[0])][0], weights.shape[2:], rng)
                windows -= windows.mean(axis=0)
                accumulated = statistics.covariances.get(node.output[0], 0)
                statistics.covariances[node.output[0]] = accumulated + windows.T @ windows
        tensors.clear()  # free them before the next frame's are allocated
    for name, frame_extrema in extrema.items():
        low, high = np.stack(frame_extrema, axis=1).astype(np.float64)
        statistics.ranges[name] = ActivationRange(
            low.min(axis=0), high.max(axis=0), np.concatenate(samples[name])
        )


def _sample_windows(feature_map: Array, kernel_shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Sample flattened windows of `kernel_shape` from the CHW `feature_map`.

    A position's probability is proportional to its squared deviation from the mean, because the objects to
    detect are the outliers.
    """
    _, height, width = feature_map.shape
    mean = feature_map.mean(axis=(1, 2), keepdims=True)
    deviations = np.square(feature_map - mean, dtype=np.float32).sum(axis=0) + 1e-9
    cumulative = np.cumsum(np.nan_to_num(deviations), dtype=np.float64)
    positions = np.searchsorted(cumulative, rng.random(_WINDOWS_PER_FRAME) * cumulative[-1])
    row, column = np.divmod(positions, width)
    row_offsets, column_offsets = (
        np.indices(kernel_shape).reshape(2, -1) - np.array(kernel_shape)[:, None] // 2
    )
    rows = (row[:, None] + row_offsets).clip(0, height - 1)
    columns = (column[:, None] + column_offsets).clip(0, width - 1)
    windows: Array = feature_map.transpose(1, 2, 0)[rows, columns]
    return windows.reshape(_WINDOWS_PER_FRAME, -1)
