"""Combines one sortie's looks into a POD for each cell, with the sortie's current recall."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.coverage.detection import convert_to_hazard, convert_to_probability, extrapolate_size_factor
from skytally.coverage.looks import Patch
from skytally.coverage.raster import CELL_SIZE_M, Cause, Float32Array, Window
from skytally.coverage.sortie_model import Slot, SortieModel
from skytally.metrics.boxes import BoolArray, IntArray

VALUE, LOW, HIGH, MEASURED = range(4)
"""The rows of a POD array: the value, its two bounds, and the value from measured looks alone."""
_ERRORS_M = (2.5, 5.0, 10.0, 20.0, 40.0)
"""The standard deviations of position at which the searched ground is blurred, for interpolation."""
MARGIN_CELLS = math.ceil(2 * _ERRORS_M[-1] / CELL_SIZE_M)
"""Cells this far outside a window affect those inside it."""
_BATCH_SIZE = 100_000


class SortieCells(NamedTuple):
    """One sortie's result, with a column for each cell that it includes or may have had in view."""

    row: IntArray
    column: IntArray
    """With `row`, the cell's position in the window."""
    pod: Float32Array
    cause: NDArray[np.uint8]
    has_terrain: BoolArray
    has_measured_look: BoolArray


def combine_looks(
    sortie: SortieModel, projected: Sequence[tuple[Slot, Patch]], window: Window
) -> SortieCells:
    """Return the cells of `window` that the `projected` slots of `sortie` include."""
    slots, patches = zip(*projected, strict=True)
    padded = window.add_margin(MARGIN_CELLS)
    cell_count = math.prod(padded.shape)
    recall, is_measured = sortie.compute_recall(slots)
    recall = np.vstack([recall, recall[VALUE] * is_measured]).clip(0, 1).astype(np.float32)
    # A recall refers to objects of the size that it was measured on.
    subject_size_px = sortie.compute_subject_size_px()
    subject_factor = sortie.curve.compute_subject_factor(subject_size_px)
    scale = (1 / np.where(is_measured, subject_factor, sortie.curve.mean_factor)).astype(np.float32)
    estimate = sortie.estimate_dependence()
    dependence = (*estimate, estimate.value)

    # The last layer is needed only if the slots differ.
    layers = (
        (VALUE, LOW, HIGH) if is_measured.all() or not is_measured.any() else (VALUE, LOW, HIGH, MEASURED)
    )
    hazard, best = np.zeros((2, len(layers), cell_count), np.float32)
    low_in_view, precision = np.zeros((2, cell_count), np.float32)
    cause, has_terrain, has_measured_look = np.zeros((3, cell_count), np.uint8)
    for cells, slot_index, batch in _iter_batches(patches, padded):
        size_factor = batch.size_factor * scale[slot_index]
        if subject_size_px:
            measured_factor = extrapolate_size_factor(batch.size_px / subject_size_px)
            size_factor = np.maximum(size_factor, measured_factor * is_measured[slot_index])
        for layer in layers:
            factor = batch.low_size_factor * scale[slot_index] if layer == LOW else size_factor
            probability = recall[layer, slot_index] * np.minimum(factor, 1)
            np.add.at(
                hazard[layer], cells, batch.look_count * convert_to_hazard(probability, dependence[layer])
            )
            np.maximum.at(best[layer], cells, probability)
            if layer == LOW:
                np.maximum.at(low_in_view, cells, probability * batch.low_visibility)
        np.maximum.at(precision, cells, 1 / batch.error_m.astype(np.float32))
        np.maximum.at(cause, cells, batch.cause)
        has_terrain[cells[batch.has_terrain]] = True
        has_measured_look[cells[is_measured[slot_index] & (batch.cause >= Cause.TOO_HIGH)]] = True

    cells, sources, in_view = _spread_swath(
        (best[VALUE] > 0).reshape(padded.shape), cause.reshape(padded.shape), precision
    )
    pod = np.zeros((4, len(cells)), np.float32)
    for layer in layers:
        combined = convert_to_probability(hazard[layer, sources], dependence[layer])
        pod[layer] = np.maximum(combined, best[layer, sources])
        pod[layer] *= low_in_view[cells] / best[LOW, cells].clip(1e-9) if layer == LOW else in_view
    if is_measured.all():
        pod[MEASURED] = pod[VALUE]
    row, column = np.divmod(cells, padded.shape[1])
    return SortieCells(
        row - MARGIN_CELLS,
        column - MARGIN_CELLS,
        pod,
        cause[cells],
        has_terrain[cells] > 0,
        has_measured_look[sources] > 0,
    )


def _iter_batches(patches: Sequence[Patch], window: Window) -> Iterator[tuple[IntArray, IntArray, Patch]]:
    """Yield the elements of `patches` in `window`, with their flat cell indices and their patch indices."""
    sizes = np.array([len(patch.row) for patch in patches])
    boundaries = np.flatnonzero(np.diff(np.cumsum(sizes) // _BATCH_SIZE)) + 1
    for indices in np.split(np.arange(len(patches)), boundaries):
        batch = Patch(*map(np.concatenate, zip(*(patches[index] for index in indices.tolist()), strict=True)))
        row, column = window.top_row - batch.row.astype(np.int64), batch.column - window.left_column
        is_inside = (row >= 0) & (row < window.shape[0]) & (column >= 0) & (column < window.shape[1])
        inside_values: list[NDArray[Any]] = [values[is_inside] for values in batch]
        yield (
            (row * window.shape[1] + column)[is_inside],
            np.repeat(indices, sizes[indices])[is_inside],
            Patch(*inside_values),
        )


def _spread_swath(
    is_searched: BoolArray, cause: NDArray[np.uint8], precision: Float32Array
) -> tuple[IntArray, IntArray, Float32Array]:
    """Return flat cell indices, the cell whose looks each takes, and the probability that each was in view.

    The swath `is_searched` is displaced at random, by a standard deviation of 1 / `precision` metres. So the
    ground just outside it gains what its edge loses. Cells within MARGIN_CELLS of the border are omitted.
    """
    sources, is_listed = np.arange(cause.size), cause > Cause.NOT_FLOWN
    error_m = 1 / precision.clip(1 / _ERRORS_M[-1])
    if is_searched.any():
        distances, labels = cv2.distanceTransformWithLabels(
            (~is_searched).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        nearest = np.flatnonzero(is_searched)[np.asarray(labels, np.int32) - 1]
        sources = np.where(is_listed.ravel(), sources, nearest.ravel())
        is_listed |= distances * CELL_SIZE_M <= 2 * error_m[nearest]
    row, column = is_listed[MARGIN_CELLS:-MARGIN_CELLS, MARGIN_CELLS:-MARGIN_CELLS].nonzero()
    cells = (row + MARGIN_CELLS) * cause.shape[1] + column + MARGIN_CELLS
    sources = sources[cells]
    level = np.interp(np.log(error_m[sources]), np.log(_ERRORS_M), range(len(_ERRORS_M))).astype(np.float32)
    swath, probability = is_searched.astype(np.float32), np.zeros(len(cells), np.float32)
    for index, sigma_m in enumerate(_ERRORS_M):
        if (weight := np.maximum(1 - abs(level - index), 0)).any():
            kernel_size = 2 * math.ceil(2 * sigma_m / CELL_SIZE_M) + 1
            blurred = cv2.GaussianBlur(swath, (kernel_size, kernel_size), sigma_m / CELL_SIZE_M)
            probability += weight * blurred.ravel()[cells]
    return cells, sources, probability
