"""The coverage grid: the probability of detection (POD) of each ground cell, over one or more sorties.

- Only the cells that a sortie looked at are stored, so a stray position or a distant search costs nothing.
- Adding a record is cheap. Its looks are projected when a raster first includes them, and are then cached.
- The grid is not thread-safe.
"""

import logging
from collections.abc import Hashable, Iterator
from itertools import chain

import numpy as np
import shapely
from pyproj import CRS
from rasterio.transform import array_bounds

from skytally.common.errors import InputError
from skytally.common.names import is_person_class, normalize_name
from skytally.coverage.canopy import CanopyCover
from skytally.coverage.combination import HIGH, LOW, MARGIN_CELLS, MEASURED, VALUE, SortieCells, combine_looks
from skytally.coverage.detection import (
    DEFAULT_DEPENDENCE,
    LOW_DEPENDENCE,
    convert_to_hazard,
    convert_to_probability,
)
from skytally.coverage.looks import Patch, get_transformer, rasterize_looks
from skytally.coverage.raster import CELL_SIZE_M, Bounds, Cause, PodRaster, Window
from skytally.coverage.sortie_model import Slot, SortieModel
from skytally.geo.elevation import ElevationModel
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import AnyRecord, FlightHeader

logger = logging.getLogger(__name__)

MAX_CELL_COUNT = 16_000_000
"""Of one raster: 400 km²."""
MEASURED_SHARE = 0.9
"""A cell is measured if its measured looks alone give this fraction of its POD."""
_CLUSTER_GAP_DEG = 0.01
_SORTIE_DEPENDENCES = (DEFAULT_DEPENDENCE, LOW_DEPENDENCE, DEFAULT_DEPENDENCE, DEFAULT_DEPENDENCE)
"""Between sorties, for each row of a POD array."""


class CoverageGrid:
    """The POD for objects of `class_name`. The default is each detector's class for people.

    `terrain` gives ranges and view angles, and corrects assumed flat ground. `canopy` lowers POD.
    """

    def __init__(
        self,
        terrain: ElevationModel | None = None,
        canopy: CanopyCover | None = None,
        class_name: str | None = None,
    ) -> None:
        self._terrain, self._canopy, self._class_name = (
            terrain,
            canopy,
            class_name and normalize_name(class_name),
        )
        self._sorties: dict[Hashable, SortieModel] = {}

    @property
    def has_canopy(self) -> bool:
        """Whether the rasters consider canopy cover."""
        return self._canopy is not None

    def add_record(self, sortie_key: Hashable, record: AnyRecord | SummaryMessage) -> None:
        """Add any `record` of a sortie, or a live summary. Those before the sortie's header are ignored."""
        if sortie := self._sorties.get(sortie_key):
            sortie.add_record(record)
        elif isinstance(record, FlightHeader):
            class_name = self._class_name or _select_person_class(record.classes)
            self._sorties[sortie_key] = SortieModel(record, class_name, self._terrain)
            if class_name not in record.classes:
                logger.warning("Flight %s does not detect %r: its POD is 0", record.flight_id, class_name)

    def remove_sortie(self, sortie_key: Hashable) -> None:
        """Discard a sortie, such as one whose log failed verification or is about to be read again."""
        self._sorties.pop(sortie_key, None)

    def list_searched_bounds(self, sortie_key: Hashable | None = None) -> list[Bounds]:
        """Return the bounds of each separate area that one sortie or all looked at, the largest first."""
        slots = [slot for sortie in self._select_sorties(sortie_key) for slot in sortie.slots.values()]
        if not slots:
            return []
        bounds = np.array([slot.bounds for slot in slots])
        coarse_bounds = np.floor(bounds / _CLUSTER_GAP_DEG) + np.array([-0.1, -0.1, 1.1, 1.1])
        unique_bounds, inverse = np.unique(coarse_bounds, axis=0, return_inverse=True)
        boxes = shapely.box(*unique_bounds.T)
        areas = []
        for cluster in shapely.get_parts(shapely.union_all(boxes)):
            members = bounds[shapely.intersects(cluster, boxes)[inverse.ravel()]]
            areas.append((*members[:, :2].min(axis=0).tolist(), *members[:, 2:].max(axis=0).tolist()))
        return sorted(areas, key=lambda area: -shapely.box(*area).area)

    def compute_raster(self, bounds: Bounds, sortie_key: Hashable | None = None) -> PodRaster:
        """Return the raster that contains `bounds`, for one sortie or cumulatively.

        The cumulative raster omits simulated sorties if there is a real one. Raises InputError if the
        raster would exceed MAX_CELL_COUNT cells.
        """
        return self._compute_cells(_compute_window(bounds), sortie_key)

    def _compute_cells(self, window: Window, sortie_key: Hashable | None) -> PodRaster:
        sorties = self._select_sorties(sortie_key)
        pod, cause = np.zeros((4, *window.shape), np.float32), np.zeros(window.shape, np.uint8)
        has_terrain, has_measured_look = np.zeros((2, *window.shape), bool)
        for group in self._combine_sorties(sorties, window):
            hazard = np.zeros_like(pod)
            for cells in group:
                index = cells.row, cells.column
                for layer, values, dependence in zip(hazard, cells.pod, _SORTIE_DEPENDENCES, strict=True):
                    layer[index] = np.maximum(layer[index], convert_to_hazard(values, dependence))
                cause[index] = np.maximum(cause[index], cells.cause)
                has_terrain[index] |= cells.has_terrain
                has_measured_look[index] |= cells.has_measured_look
            pod += hazard
        for layer, dependence in zip(pod, _SORTIE_DEPENDENCES, strict=True):
            layer[:] = convert_to_probability(layer, dependence)
        is_measured = has_measured_look & (pod[MEASURED] >= MEASURED_SHARE * pod[VALUE])
        crs = CRS.from_epsg(window.epsg)
        if self._canopy:
            cover = self._canopy.sample_cover(crs, window.transform, window.shape)
            pod *= 1 - np.nan_to_num(cover)
            pod[LOW, np.isnan(cover)] = 0  # the ground may be under any canopy
        is_covered = cause >= Cause.TOO_HIGH
        return PodRaster(
            crs=crs,
            transform=window.transform,
            pod=pod[VALUE],
            low=np.minimum(pod[LOW], pod[VALUE], out=pod[LOW]),
            high=np.maximum(pod[HIGH], pod[VALUE], out=pod[HIGH]),
            is_covered=is_covered,
            is_measured=is_measured,
            is_assumed_flat=is_covered & ~has_terrain,
            cause=cause,
            is_canopy_considered=self._canopy is not None,
            is_simulated=any(sortie.header.simulated for sortie in sorties),
        )

    def _combine_sorties(self, sorties: list[SortieModel], window: Window) -> Iterator[list[SortieCells]]:
        """Yield the cells of `sorties` in groups. Runs on one recording are a group, and add no looks."""
        slots = {sortie: self._project_slots(sortie, window.add_margin(MARGIN_CELLS)) for sortie in sorties}
        groups: list[list[SortieModel]] = []
        for sortie in (sortie for sortie in sorties if slots[sortie]):
            related = [group for group in groups if any(map(sortie.shares_recording, group))]
            groups = [*(group for group in groups if group not in related), [sortie, *chain(*related)]]
        for group in groups:
            yield [combine_looks(sortie, slots[sortie], window) for sortie in group]

    def _select_sorties(self, sortie_key: Hashable | None) -> list[SortieModel]:
        if sortie_key is not None:
            return [self._sorties[sortie_key]] if sortie_key in self._sorties else []
        sorties = list(self._sorties.values())
        return [sortie for sortie in sorties if not sortie.header.simulated] or sorties

    def _project_slots(self, sortie: SortieModel, window: Window) -> list[tuple[Slot, Patch]]:
        """Return the slots of `sortie` that may include a cell of `window`, with their patches."""
        left_m, bottom_m, right_m, top_m = array_bounds(*window.shape, window.transform)
        west, south, east, north = get_transformer(window.epsg).transform_bounds(
            left_m, bottom_m, right_m, top_m, direction="INVERSE"
        )
        projected = []
        for slot in sortie.slots.values():
            slot_west, slot_south, slot_east, slot_north = slot.bounds
            span_deg = (east - west) % 360 + slot_east - slot_west
            if (slot_east - west) % 360 <= span_deg and slot_south <= north and slot_north >= south:
                if window.epsg not in slot.patches:
                    slot.patches[window.epsg] = rasterize_looks(
                        slot.looks, sortie.curve, window.epsg, self._terrain
                    )
                if patch := slot.patches[window.epsg]:
                    projected.append((slot, patch))
        return projected


def _select_person_class(classes: list[str]) -> str:
    """Return "person" if it is one of `classes` or none of them is for people, and else the first that is."""
    return "person" if "person" in classes else next(filter(is_person_class, classes), "person")


def _compute_window(bounds: Bounds) -> Window:
    """Return the cells of `bounds`, in the UTM zone of their centre. Raises InputError if too many."""
    west, south, east, north = bounds
    centre_lon_deg = west + (east - west) % 360 / 2
    epsg = (32601 if south + north >= 0 else 32701) + int((centre_lon_deg + 180) % 360 // 6)
    left, bottom, right, top = np.floor(
        np.array(get_transformer(epsg).transform_bounds(*bounds)) / CELL_SIZE_M
    )
    if not 0 < (top - bottom + 1) * (right - left + 1) <= MAX_CELL_COUNT:
        raise InputError(
            f"the area from {south:.4f}, {west:.4f} to {north:.4f}, {east:.4f} is too large for one POD "
            f"raster: the limit is {MAX_CELL_COUNT * CELL_SIZE_M**2 / 1e6:g} km²"
        )
    return Window(epsg, int(top), int(left), (int(top - bottom) + 1, int(right - left) + 1))
