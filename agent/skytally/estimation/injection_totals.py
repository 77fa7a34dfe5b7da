"""Reduces injection records to recall by frame region and by ground position, and checks their conditions."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from skytally.estimation.expected_recall import TargetSample
from skytally.geo.coordinates import LatLon, compute_offset_m, offset_position
from skytally.geo.geolocation import CameraView, build_camera_view
from skytally.metrics.boxes import BoolArray, compute_centre
from skytally.metrics.matcher import match_frame
from skytally.schema.records import FlightHeader, Injection, LabelBox
from skytally.schema.reference import (
    REGION_GRID_SIZE,
    Condition,
    ConditionChange,
    InjectionTotals,
    TargetCounts,
)

RECENT_FRAME_COUNT = 15
RATIO_TOLERANCES: dict[Condition, tuple[float, float]] = {
    "blur": (0.6, 1.35),
    "contrast": (0.45, 3.0),
    "noise": (0.5, 2.0),
    "ground_sample_distance": (0.67, 1.5),
}
"""Within these ranges, adapted chips stay representative. A sharper image or one with more contrast can only
make the estimate too low, and is often just a busier scene, so those bounds are looser."""
MAX_CHANGED_FRACTION = 0.3
"""The estimate is withdrawn if a condition was out of tolerance for more than this fraction of the search."""


class GroundCell(NamedTuple):
    """The injected targets of one class in a square of ground around (`lat_deg`, `lon_deg`)."""

    lat_deg: float
    lon_deg: float
    class_name: str
    counts: TargetCounts


def sum_counts(counts: Iterable[TargetCounts]) -> TargetCounts:
    found = total = 0
    for entry in counts:
        found, total = found + entry.found, total + entry.total
    return TargetCounts(found, total)


def get_target_samples(totals: InjectionTotals, name: str) -> tuple[TargetSample, TargetSample, TargetSample]:
    """Return the targets of class `name` in all search frames, in the recent ones, and in the controls."""
    recent = totals.recent.get(name, [])
    search, latest, control = (
        TargetSample(counts.found, counts.total, frame_count)
        for counts, frame_count in (
            (sum_counts(totals.regions.get(name, ())), totals.search_frames.get(name, 0)),
            (sum_counts(recent), len(recent)),
            (totals.control.get(name, TargetCounts()), totals.control_frames.get(name, 0)),
        )
    )
    return search, latest, control


def list_changed_conditions(change: ConditionChange) -> list[Condition]:
    """Return the conditions of `change` that are out of tolerance."""
    ratios = (change.blur_ratio, change.contrast_ratio, change.noise_ratio, change.ground_sample_ratio)
    changed = [
        condition
        for (condition, (min_ratio, max_ratio)), ratio in zip(RATIO_TOLERANCES.items(), ratios, strict=True)
        if not min_ratio <= ratio <= max_ratio
    ]
    return [*changed, "palette"] if change.is_inverted or change.is_recoloured else changed


def list_withdrawal_causes(totals: InjectionTotals, has_landed: bool) -> list[Condition]:
    """Return the conditions that differed for much of the search or, in flight, that differ now."""
    max_frame_count = MAX_CHANGED_FRACTION * totals.compared_frames
    return sorted(
        condition
        for condition, frame_count in totals.changed_frames.items()
        if frame_count > max_frame_count or (not has_landed and condition in totals.current_changes)
    )


def match_targets(injection: Injection, flight: FlightHeader) -> BoolArray:
    """Return whether each target of `injection` was found, by the flight's thresholds and matching rule."""
    boxes = [
        LabelBox(target.xyxy, flight.classes[target.class_id], fit=target.fit) for target in injection.targets
    ]
    matched = match_frame(flight, injection.candidates, boxes)
    return ~matched.matches.mask_false_negatives(matched.truth)


def add_injection(totals: InjectionTotals, injection: Injection, flight: FlightHeader) -> None:
    """Add the conditions and the targets of `injection` to `totals`."""
    if injection.change:
        totals.compared_frames += 1
        totals.current_changes = list_changed_conditions(injection.change)
        for condition in totals.current_changes:
            totals.changed_frames[condition] = totals.changed_frames.get(condition, 0) + 1
    totals.example_picture = injection.picture or totals.example_picture
    outcomes: dict[str, list[tuple[int, TargetCounts]]] = {}
    for target, is_found in zip(injection.targets, match_targets(injection, flight).tolist(), strict=True):
        position = compute_centre(np.array(target.xyxy)) / injection.size * REGION_GRID_SIZE
        column, row = np.clip(position, 0, REGION_GRID_SIZE - 1).astype(int).tolist()
        outcome = (row * REGION_GRID_SIZE + column, TargetCounts(int(is_found), 1))
        outcomes.setdefault(flight.classes[target.class_id], []).append(outcome)
    for name, class_outcomes in outcomes.items():
        frame_counts = sum_counts(counts for _, counts in class_outcomes)
        if injection.change is None:
            totals.control[name] = sum_counts([totals.control.get(name, TargetCounts()), frame_counts])
            totals.control_frames[name] = totals.control_frames.get(name, 0) + 1
            continue
        totals.search_frames[name] = totals.search_frames.get(name, 0) + 1
        totals.recent[name] = [*totals.recent.get(name, []), frame_counts][-RECENT_FRAME_COUNT:]
        regions = totals.regions.setdefault(name, [TargetCounts()] * REGION_GRID_SIZE**2)
        for region, counts in class_outcomes:
            regions[region] = sum_counts([regions[region], counts])


def compute_ground_cells(
    injections: Iterable[Injection], flight: FlightHeader, cell_size_m: float = 50.0
) -> list[GroundCell]:
    """Count the targets in search frames per square of ground. Those without a position are omitted."""
    origin: LatLon | None = None
    cells: dict[tuple[int, int, int], TargetCounts] = {}
    for injection in injections:
        view = build_camera_view(injection.pose, flight.lens, injection.size)
        if not (injection.change and injection.targets and isinstance(view, CameraView)):
            continue
        origin = origin or view.nadir
        centres = compute_centre(np.array([target.xyxy for target in injection.targets]))
        offsets_m, _ = view.geolocate_pixels(centres[:, 0] + 1j * centres[:, 1])
        positions = ((offsets_m + compute_offset_m(origin, view.nadir)) / cell_size_m).tolist()
        outcomes = match_targets(injection, flight).tolist()
        for target, position, is_found in zip(injection.targets, positions, outcomes, strict=True):
            if not math.isnan(position.real):
                key = (round(position.real), round(position.imag), target.class_id)
                cells[key] = sum_counts([cells.get(key, TargetCounts()), TargetCounts(int(is_found), 1)])
    return [
        GroundCell(
            *offset_position(origin, complex(north, east) * cell_size_m), flight.classes[class_id], counts
        )
        for (north, east, class_id), counts in cells.items()
        if origin
    ]
