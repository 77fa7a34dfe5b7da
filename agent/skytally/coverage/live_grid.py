"""A coverage grid that recomputes only the blocks of cells whose inputs have changed, for a live display."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import product

import numpy as np
from rasterio.transform import array_bounds

from skytally.coverage.canopy import CanopyCover
from skytally.coverage.grid import CoverageGrid
from skytally.coverage.looks import Patch, get_transformer
from skytally.coverage.raster import Bounds, PodRaster, Window
from skytally.coverage.sortie_model import Slot, SortieModel
from skytally.geo.elevation import ElevationModel
from skytally.metrics.boxes import FloatArray
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import AnyRecord

_MARGIN_DEG = 0.002
"""Of latitude. A look affects the POD of cells that are less than this far from its footprint."""
_BLOCK_SIZE_CELLS = 128
_LAYER_NAMES = ("pod", "low", "high", "is_covered", "is_measured", "is_assumed_flat", "cause")
_EMPTY_DIGEST = hash(())


class LiveGrid(CoverageGrid):
    """A `CoverageGrid` whose rasters have digests. Call `update_digests` after adding records."""

    def __init__(self, terrain: ElevationModel | None = None, canopy: CanopyCover | None = None) -> None:
        super().__init__(terrain, canopy)
        self._slot_states: dict[SortieModel, FloatArray] = {}
        """A row for each slot: its bounds, then every other input to its POD. Absent if out of date."""
        self._slot_digests: dict[int, tuple[int, int]] = {}
        """The look count and the digest of the looks, by the `id` of each slot."""
        self._removed_patches: dict[int, dict[int, Patch | None]] = {}
        """By the digest of their looks. A sortie that is added again reuses them."""
        self._blocks: dict[tuple[Hashable, Window], tuple[int, PodRaster]] = {}
        """The digest and the raster of each block with a look, by sortie key and window."""

    def add_record(self, sortie_key: Hashable, record: AnyRecord | SummaryMessage) -> None:
        super().add_record(sortie_key, record)
        if sortie := self._sorties.get(sortie_key):
            self._slot_states.pop(sortie, None)

    def remove_sortie(self, sortie_key: Hashable) -> None:
        if sortie := self._sorties.get(sortie_key):
            self._slot_states.pop(sortie, None)
            for slot in sortie.slots.values():
                self._removed_patches[self._hash_looks(sortie, slot)] = slot.patches
                del self._slot_digests[id(slot)]
        super().remove_sortie(sortie_key)

    def update_digests(self) -> None:
        """Account for the records that were added since the last call."""
        for sortie in self._sorties.values():
            if sortie.slots and sortie not in self._slot_states:
                self._slot_states[sortie] = self._build_slot_states(sortie)
        self._removed_patches.clear()
        self._blocks = {key: block for key, block in self._blocks.items() if key[0] in (None, *self._sorties)}

    def compute_digest(self, bounds: Bounds, sortie_key: Hashable | None = None) -> int:
        """Return a number that changes whenever `compute_raster` with these arguments may change."""
        west, south, east, north = bounds
        lon_margin_deg = _MARGIN_DEG / max(np.cos(np.radians(north)), 0.01)
        digests = []
        for states in self._select_states(sortie_key):
            distance_deg = abs((states[:, 0] + states[:, 2] - west - east + 360) / 2 % 360 - 180)
            is_near = distance_deg <= (states[:, 2] - states[:, 0] + east - west) / 2 + lon_margin_deg
            is_near &= (states[:, 1] <= north + _MARGIN_DEG) & (states[:, 3] >= south - _MARGIN_DEG)
            if is_near.any():
                digests.append(hash(states[is_near].tobytes()))
        return hash(tuple(sorted(digests)))

    def get_look_bounds(self) -> FloatArray:
        """Return rows of west, south, east and north that contain the looks of the cumulative raster."""
        return np.vstack([np.empty((0, 4)), *(states[:, :4] for states in self._select_states(None))])

    def _compute_cells(self, window: Window, sortie_key: Hashable | None) -> PodRaster:
        """Assemble `window` from cached blocks. A cell's value does not depend on the window that has it."""
        template, size = super()._compute_cells(window._replace(shape=(1, 1)), sortie_key), _BLOCK_SIZE_CELLS
        layers = {name: np.zeros(window.shape, getattr(template, name).dtype) for name in _LAYER_NAMES}
        row_offsets = range(-(-window.top_row % size), window.shape[0], size)
        for row, column in product(row_offsets, range(-(window.left_column % size), window.shape[1], size)):
            block_window = Window(
                window.epsg, window.top_row - row, window.left_column + column, (size, size)
            )
            if block := self._get_block(block_window, sortie_key):
                target = slice(max(row, 0), row + size), slice(max(column, 0), column + size)
                source = (
                    slice(max(-row, 0), window.shape[0] - row),
                    slice(max(-column, 0), window.shape[1] - column),
                )
                for name, layer in layers.items():
                    layer[target] = getattr(block, name)[source]
        return replace(template, **layers)  # type: ignore[arg-type]

    def _get_block(self, window: Window, sortie_key: Hashable | None) -> PodRaster | None:
        left, bottom, right, top = array_bounds(*window.shape, window.transform)
        west, south, east, north = get_transformer(window.epsg).transform_bounds(
            left, bottom, right, top, densify_pts=2, direction="INVERSE"
        )
        digest = self.compute_digest((west, south, west + (east - west) % 360, north), sortie_key)
        if digest == _EMPTY_DIGEST:
            return None
        key = sortie_key, window
        if key not in self._blocks or self._blocks[key][0] != digest:
            self._blocks[key] = digest, super()._compute_cells(window, sortie_key)
        return self._blocks[key][1]

    def _select_states(self, sortie_key: Hashable | None) -> list[FloatArray]:
        return [self._slot_states[sortie] for sortie in self._select_sorties(sortie_key) if sortie.slots]

    def _build_slot_states(self, sortie: SortieModel) -> FloatArray:
        slots = list(sortie.slots.values())
        digests = [self._hash_looks(sortie, slot) for slot in slots]
        for slot, digest in zip(slots, digests, strict=True):
            slot.patches = slot.patches or dict(self._removed_patches.get(digest, {}))
        shared_inputs = sortie.compute_subject_size_px(), *sortie.estimate_dependence()
        recall, is_measured = sortie.compute_recall(slots)
        bounds = np.array([slot.bounds for slot in slots])
        return np.column_stack(
            [bounds, digests, *recall, is_measured, np.tile(shared_inputs, (len(slots), 1))]
        )

    def _hash_looks(self, sortie: SortieModel, slot: Slot) -> int:
        """Return a digest of the looks of `slot`, to which looks are only ever appended."""
        look_count, digest = self._slot_digests.get(id(slot), (0, hash(sortie.header.utc_s)))
        for look in slot.looks[look_count:]:
            geometry = look.vertices.tobytes(), look.height_m, look.relief_m, look.optics
            digest = hash((digest, *geometry, look.weight))
        self._slot_digests[id(slot)] = len(slot.looks), digest
        return digest
