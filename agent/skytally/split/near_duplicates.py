"""Detection of near-duplicate images: copies, and adjacent frames of one pass.

- The comparison is invariant to size, brightness, compression and a shift of up to a sixth of the image.
- Mirrored copies and quarter turns match in the same way. A copy rotated by any other angle matches if its
  centre and scale are unchanged, as in data augmentation.
- All regions of an image have equal weight, so a shared horizon, road or black border is not sufficient.
- An image without texture, such as a black frame, matches no other image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.camera.images import read_image
from skytally.common.errors import InputError
from skytally.common.progress import ProgressCallback

MIN_SIMILARITY = 0.7
"""The minimum correlation of near-duplicates. benchmarks/leaks.py measures the margin."""
MAX_COMPARED_IMAGES = 200_000

_SIDE_PX, _SHIFT_PX, _DESCRIPTOR_PX = 72, 12, 16
_ORIENTATION_COUNT = 8
"""Four quarter turns, each with and without mirroring. Orientation 0 is the identity."""
_MAX_CANDIDATES, _MAX_REORIENTED_CANDIDATES = 8, 4
_RING_COUNT, _ANGLE_COUNT, _HARMONIC_COUNT = 16, 128, 16
_NOISE_GREY_LEVELS = 0.25
_MIN_TEXTURED_FRACTION = 0.25
_MAX_DISTANCE_MATRIX_SIZE = 1 << 20
_MIN_BATCH_SIZE = 8

Plane = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class DuplicatePair:
    """An image and the most similar image in another partition, as indices into the list of images."""

    index: int
    other_index: int
    similarity: float


class SimilarityIndex:
    """Descriptors and textures for comparing images, about 9 kB per image."""

    def __init__(self, paths: Sequence[Path], progress: ProgressCallback) -> None:
        if len(paths) > MAX_COMPARED_IMAGES:
            raise InputError(
                f"{len(paths):,} images exceed the limit of {MAX_COMPARED_IMAGES:,} for comparison"
            )
        self.sizes: list[tuple[int, int]] = []
        self.is_featureless = np.zeros(len(paths), np.bool_)
        self._descriptors = np.zeros((len(paths), _DESCRIPTOR_PX**2), np.float32)
        self._textures = np.zeros((len(paths), _SIDE_PX, _SIDE_PX), np.int8)
        self._polar_descriptors = np.zeros((len(paths), _RING_COUNT * _HARMONIC_COUNT), np.float32)
        self._polar_textures = np.zeros((len(paths), _RING_COUNT, _ANGLE_COUNT), np.int8)
        for index, path in enumerate(progress(paths, len(paths), "Reading images")):
            image = read_image(path)
            self.sizes.append((image.shape[1], image.shape[0]))
            grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image
            thumbnail = _resize_square(grey.astype(np.float32), _SIDE_PX)
            self._descriptors[index] = _compute_descriptor(thumbnail)
            self._textures[index], self.is_featureless[index] = _compute_texture(thumbnail)
            self._polar_textures[index] = _compute_polar_texture(grey)
            magnitudes = np.abs(_compute_ring_spectra(self._polar_textures[index]))
            self._polar_descriptors[index] = _normalize(magnitudes[:, 1 : _HARMONIC_COUNT + 1].ravel())

    def find_near_duplicates(
        self, partition_names: Sequence[str], min_similarity: float = MIN_SIMILARITY
    ) -> list[DuplicatePair]:
        """Return each image's best match in another partition, if its correlation is at least
        `min_similarity`.

        `partition_names` has one entry per image. Coarse descriptors select candidates, and the correlation
        of aligned textures decides.
        """
        partition_ids = np.unique(np.array(partition_names), return_inverse=True)[1]
        indices = np.flatnonzero(~self.is_featureless)
        descriptors, partition_ids = self._descriptors[indices], partition_ids[indices]
        polar_descriptors = self._polar_descriptors[indices]
        batch_size = max(_MIN_BATCH_SIZE, _MAX_DISTANCE_MATRIX_SIZE // max(1, len(indices)))
        pairs = []
        for start in range(0, len(indices), batch_size):
            queries = descriptors[start : start + batch_size].reshape(-1, _DESCRIPTOR_PX, _DESCRIPTOR_PX)
            oriented = np.stack([_orient(queries, turn) for turn in range(_ORIENTATION_COUNT)], axis=1)
            correlations = np.split(oriented.reshape(-1, _DESCRIPTOR_PX**2) @ descriptors.T, len(queries))
            polar_correlations = polar_descriptors[start : start + batch_size] @ polar_descriptors.T
            for offset, index in enumerate(indices[start : start + batch_size].tolist()):
                columns = np.flatnonzero(partition_ids != partition_ids[start + offset])
                similarities = [
                    (self._compute_similarity(index, orientation, int(indices[column])), column)
                    for orientation, column in _select_candidates(correlations[offset], columns)
                ] + [
                    (self._compute_rotated_similarity(index, int(indices[column])), column)
                    for column in _select_highest(
                        polar_correlations[offset], columns, _MAX_REORIENTED_CANDIDATES
                    )
                ]
                similarity, column = max(similarities, default=(-1, 0))
                if similarity >= min_similarity:
                    pairs.append(DuplicatePair(index, int(indices[column]), round(similarity, 3)))
        return pairs

    def _compute_rotated_similarity(self, index: int, other_index: int) -> float:
        """Return the highest correlation over all rotations about the centre, mirrored or not."""
        spectra, other_spectra = map(_compute_ring_spectra, self._polar_textures[[index, other_index]])
        cross_spectra = np.stack([spectra.conj() * other_spectra, spectra * other_spectra]).sum(axis=1)
        return float(np.fft.irfft(cross_spectra).max())

    def _compute_similarity(self, index: int, orientation: int, other_index: int) -> float:
        centre = _orient(self._textures[index, _SHIFT_PX:-_SHIFT_PX, _SHIFT_PX:-_SHIFT_PX], orientation)
        texture = self._textures[other_index].astype(np.float32)
        template = np.ascontiguousarray(centre, np.float32)
        return float(cv2.matchTemplate(texture, template, cv2.TM_CCOEFF_NORMED).max())


def _orient(planes: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate the last two axes of `planes` by `orientation` quarter turns, mirroring them from 4 on."""
    return np.rot90(planes if orientation < 4 else planes[..., ::-1], orientation, axes=(-2, -1))


def _select_candidates(correlation: Plane, columns: NDArray[np.intp]) -> list[tuple[int, int]]:
    """Return the (orientation, column) of the highest values of `correlation` within `columns`.

    The identity has its own quota, so that chance matches in other orientations displace no adjacent frame.
    """
    reoriented = correlation[1:].max(axis=0)
    return [(0, column) for column in _select_highest(correlation[0], columns, _MAX_CANDIDATES)] + [
        (1 + int(correlation[1:, column].argmax()), column)
        for column in _select_highest(reoriented, columns, _MAX_REORIENTED_CANDIDATES)
    ]


def _select_highest(values: Plane, columns: NDArray[np.intp], count: int) -> list[int]:
    """Return up to `count` of `columns`: those with the highest `values`."""
    if len(columns) > count:
        columns = columns[np.argpartition(-values[columns], count - 1)[:count]]
    return list(map(int, columns))


def _compute_descriptor(thumbnail: Plane) -> Plane:
    coarse = _resize_square(thumbnail, _DESCRIPTOR_PX)
    return _normalize((coarse - _apply_blur(coarse, 4)).ravel())


def _normalize(values: NDArray[Any]) -> Plane:
    return np.asarray(values / max(float(np.linalg.norm(values)), 1e-6), np.float32)


def _compute_polar_texture(grey: NDArray[Any]) -> Plane:
    """Sample the texture of the central disc by ring and angle, so that a rotation becomes a cyclic shift."""
    side_px = min(grey.shape)
    top, left = (grey.shape[0] - side_px) // 2, (grey.shape[1] - side_px) // 2
    square = grey[top : top + side_px, left : left + side_px].astype(np.float32)
    texture, _ = _compute_texture(_resize_square(square, _SIDE_PX))
    # The rings have equal areas, and avoid the border, which a rotation fills.
    radii = 0.45 * _SIDE_PX * np.sqrt((np.arange(_RING_COUNT)[:, None] + 0.5) / _RING_COUNT)
    points = radii * np.exp(2j * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT)
    xs, ys = (np.asarray((_SIDE_PX - 1) / 2 + offsets, np.float32) for offsets in (points.real, points.imag))
    return np.asarray(cv2.remap(texture, xs, ys, cv2.INTER_LINEAR), np.float32)


def _compute_ring_spectra(polar_texture: NDArray[Any]) -> NDArray[Any]:
    """Return each ring's Fourier transform, whose magnitude is invariant to rotation and mirroring.

    Ring means are removed, so that vignetting or a circular mask is not a similarity.
    """
    return np.fft.rfft(_normalize(polar_texture - polar_texture.mean(axis=1, keepdims=True)))


def _compute_texture(thumbnail: Plane) -> tuple[Plane, bool]:
    """Return the contrast-normalized fine detail, and whether the centre has too little to compare."""
    detail = _apply_blur(thumbnail, 0.7) - _apply_blur(thumbnail, 2)
    contrast = np.sqrt(_apply_blur(detail * detail, 2))
    textured = contrast[_SHIFT_PX:-_SHIFT_PX, _SHIFT_PX:-_SHIFT_PX] > _NOISE_GREY_LEVELS
    normalized = np.clip(40 * detail / (contrast + _NOISE_GREY_LEVELS), -127, 127)
    return np.asarray(normalized, np.float32), bool(textured.mean() < _MIN_TEXTURED_FRACTION)


def _resize_square(plane: Plane, side_px: int) -> Plane:
    return np.asarray(cv2.resize(plane, (side_px, side_px), interpolation=cv2.INTER_AREA), np.float32)


def _apply_blur(plane: Plane, sigma_px: float) -> Plane:
    return np.asarray(cv2.GaussianBlur(plane, (0, 0), sigma_px), np.float32)
