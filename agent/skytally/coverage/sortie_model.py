"""One sortie's records, reduced to looks in time slots and to the evidence for its recall.

Records may arrive twice or out of order, as they do over the radio.
"""

import math
from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
from msgspec.structs import replace

from skytally.coverage.dependence import Dependence, SubjectSightings, estimate_dependence, track_subjects
from skytally.coverage.detection import (
    DEFAULT_DEPENDENCE,
    SizeCurve,
    compute_input_size_px,
    compute_sharpness_factors,
)
from skytally.coverage.look_builder import LookBuilder, LookCounter
from skytally.coverage.looks import Look, Patch
from skytally.coverage.raster import Bounds
from skytally.coverage.recall import RecallTimeline, Trial
from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.geo.elevation import ElevationModel
from skytally.geo.geolocation import CameraView
from skytally.metrics.boxes import BoolArray, FloatArray, compute_centre
from skytally.metrics.matcher import match_frame
from skytally.schema.messages import SummaryMessage
from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Event,
    FlightHeader,
    Injection,
    Label,
    LabelBox,
    ReferencePass,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)

SLOT_DURATION_S = 10.0
"""The looks of one time slot share a recall."""
VERDICT_LAG_S = 20.0
"""A withdrawal or a failure also applies to the ground captured for this long before it."""
_MAX_COINCIDENT_FRACTION = 0.02
"""Separate flights of one route have exactly equal positions at no more than this fraction of their looks."""
_SLOT_CELLS_PER_DEGREE = 20
"""Distant looks are in different slots, so that a stray position does not enlarge a slot's bounds."""


@dataclass(slots=True)
class Slot:
    """The looks of a few seconds."""

    start_s: float
    end_s: float
    """Flight times, as in `Record.t_s`."""
    at_s: float
    """The capture time of its middle."""
    bounds: Bounds
    sharpness_factors: tuple[float, float]
    """Those of an assumed and of a measured recall. Looks that differ in them are in different slots."""
    looks: list[Look] = field(default_factory=list)
    patches: dict[int, Patch | None] = field(default_factory=dict)
    """The cached projections of `looks`, by EPSG code."""


class SortieModel:
    """The looks and the evidence of the flight `header`, for objects of `class_name`."""

    def __init__(self, header: FlightHeader, class_name: str, terrain: ElevationModel | None) -> None:
        self.header, self._class_name = header, class_name
        self._look_builder = LookBuilder(header, terrain)
        validated = header.calibration.classes.get(class_name) if header.calibration else None
        self.curve = SizeCurve.from_calibration(validated)
        self._validated_sharpness = (
            header.calibration.conditions.get("sharpness") if header.calibration else None
        )
        self.slots: dict[tuple[float, ...], Slot] = {}
        self._timeline = RecallTimeline(header, class_name) if class_name in header.classes else None
        self._received_seqs: set[int] = set()
        self._last_track_seq = 0
        self._live_counter, self._backlog_counter = LookCounter(), LookCounter()
        self._capture_times_s: dict[int, float] = {}
        """By the frame number of each track point."""
        self._camera_events: list[tuple[float, bool]] = []
        self._pass_events: list[tuple[float, bool]] = []
        self._picks: dict[int, SpotCheckRequest] = {}
        self._labels: dict[int, Label] = {}
        self._subject_sizes_px: dict[int, float] = {}
        """By frame number, for the picks that show a subject."""
        self._sightings: dict[tuple[int, int], SubjectSightings] = {}
        """By the pass and frame numbers of each labelled pick of a reference pass."""
        self._recorded_poses: set[int] = set()
        """A hash of the position of each look, if the flight is a recording."""
        self._origin: LatLon | None = None
        self._dependence: Dependence | None = None

    def add_record(self, record: AnyRecord | SummaryMessage) -> None:
        """Apply `record`, or ignore it if it says nothing of coverage or recall."""
        if isinstance(record, TrackPoint | ReferencePass) and record.seq:
            if record.seq in self._received_seqs:
                return
            self._received_seqs.add(record.seq)
        match record:
            case TrackPoint():
                self._add_track_point(record)
            case Event(kind="blind" | "seeing"):
                insort(self._camera_events, (record.t_s, record.kind == "blind"))
            case ReferencePass():
                insort(self._pass_events, (record.t_s, record.action == "start"))
                if self._timeline and record.action != "end":
                    self._timeline.start_reference_pass()
            case _ if self._timeline:
                self._add_evidence(record, self._timeline)

    def compute_recall(self, slots: Sequence[Slot]) -> tuple[FloatArray, BoolArray]:
        """Return the rows value, low and high with a column for each of `slots`, and which are measured."""
        if self._timeline is None:  # the detector does not report the class
            return np.zeros((3, len(slots))), np.zeros(len(slots), bool)
        injected: list[Trial] = []
        if self._capture_times_s and (counts := self._timeline.injected):
            frames, times_s = zip(*sorted(self._capture_times_s.items()), strict=True)
            at_s = np.interp(list(counts), frames, times_s).tolist()
            injected = [Trial(time_s, *entry) for time_s, entry in zip(at_s, counts.values(), strict=True)]
        # A recording is processed faster or slower than it was captured, so the lag is scaled to flight time.
        first, last = next(iter(self.slots.values())), next(reversed(self.slots.values()))
        lag_s = (
            VERDICT_LAG_S * abs(last.end_s - first.start_s) / (abs(last.at_s - first.at_s) + SLOT_DURATION_S)
        )
        spans_s = [(slot.start_s, slot.end_s, slot.end_s + lag_s) for slot in slots]
        recall, is_measured = self._timeline.compute_recall(
            spans_s, np.array([slot.at_s for slot in slots]), injected
        )
        assumed_factor, measured_factor = np.reshape([slot.sharpness_factors for slot in slots], (-1, 2)).T
        return recall * np.where(is_measured, measured_factor, assumed_factor), is_measured

    def shares_recording(self, other: "SortieModel") -> bool:
        """Return whether this sortie and `other` processed frames of the same recording."""
        poses, other_poses = self._recorded_poses, other._recorded_poses
        return len(poses & other_poses) > _MAX_COINCIDENT_FRACTION * min(len(poses), len(other_poses))

    def compute_subject_size_px(self) -> float:
        """Return the input size of the subjects on which today's recall was measured, or 0 if unknown."""
        sizes_px = list(self._subject_sizes_px.values())
        return float(np.quantile(sizes_px, 0.75)) if sizes_px else 0.0

    def estimate_dependence(self) -> Dependence:
        """Return the dependence between looks, from the subjects of the reference passes."""
        if self._dependence is None:
            passes = groupby(sorted(self._sightings), key=itemgetter(0))
            tracks = (track_subjects(self._sightings[key] for key in keys) for _, keys in passes)
            estimate = estimate_dependence(list(chain.from_iterable(tracks)))
            # A crew is more uniform than missing people are, so it understates their dependence.
            self._dependence = estimate._replace(value=max(estimate.value, DEFAULT_DEPENDENCE))
        return self._dependence

    def _add_evidence(self, record: AnyRecord | SummaryMessage, timeline: RecallTimeline) -> None:
        match record:
            case SummaryRecord() | EndRecord():
                timeline.add_summary(record.t_s, record.summary)
            case SummaryMessage():
                timeline.add_summary(record.t_s, record)
            case Injection():
                timeline.add_injection(record)
            case SpotCheckRequest():
                self._look_builder.frame_size = record.size
                min_score = self.header.thresholds[self.header.classes.index(self._class_name)]
                candidates = [candidate for candidate in record.candidates if candidate[1] >= min_score]
                self._picks[record.frame] = replace(record, candidates=candidates)
                self._apply_label(record.frame, timeline)
            case Label() if record.revision >= self._labels.get(record.frame, record).revision:
                self._labels[record.frame] = record
                self._apply_label(record.frame, timeline)

    def _apply_label(self, frame_number: int, timeline: RecallTimeline) -> None:
        pick, label = self._picks.get(frame_number), self._labels.get(frame_number)
        if pick is None or label is None:
            return
        boxes = label.marks or []
        if pick.reference_pass is None:
            timeline.set_label(pick, boxes)
            if label.final:
                del self._picks[frame_number], self._labels[frame_number]
        self._subject_sizes_px.pop(frame_number, None)
        if pick.reference_pass is not None:
            self._sightings.pop((pick.reference_pass, frame_number), None)
            self._dependence = None
        has_subject = any(box.name == self._class_name and not box.ignore for box in boxes)
        if has_subject and (view := self._look_builder.build_view(pick.pose, pick.size)):
            optics = self._look_builder.build_optics(view, pick.size)
            size_px = np.array([optics.compute_centre_size_px(view.height_m)], np.float32)
            self._subject_sizes_px[frame_number] = compute_input_size_px(size_px, optics.input_scale).item()
            if pick.reference_pass is not None:
                self._sightings[pick.reference_pass, frame_number] = self._locate_subjects(pick, boxes, view)

    def _locate_subjects(
        self, pick: SpotCheckRequest, boxes: list[LabelBox], view: CameraView
    ) -> SubjectSightings:
        matched = match_frame(self.header, pick.candidates, boxes)
        truth = matched.truth
        x_px, y_px = compute_centre(truth.xyxy).T
        self._origin = self._origin or view.nadir
        positions_m = view.geolocate_pixels(x_px + 1j * y_px)[0] + compute_offset_m(self._origin, view.nadir)
        is_subject = (truth.class_id == self.header.classes.index(self._class_name)) & ~truth.ignore
        is_subject &= np.isfinite(positions_m)
        return SubjectSightings(
            positions_m[is_subject], ~matched.matches.mask_false_negatives(truth)[is_subject]
        )

    def _add_track_point(self, point: TrackPoint) -> None:
        position, view = (point.lat_deg, point.lon_deg), point.view
        at_s = point.t_s if point.at_s is None else point.at_s
        if view:
            self._capture_times_s[view.frame] = at_s
        is_reference = view.reference_pass is not None if view else _is_active(self._pass_events, point.t_s)
        # In a reference pass, a person near the subjects raises no alert.
        if (
            is_reference
            or (look := self._look_builder.build_look(point, _is_active(self._camera_events, point.t_s)))
            is None
        ):
            return
        lats_deg, lons_deg = look.vertices[1 : look.ring_ends[0]].T.tolist()
        # At the antimeridian, the bounds extend past ±180° instead of spanning the globe.
        lons_deg = [point.lon_deg + math.remainder(lon_deg - point.lon_deg, 360) for lon_deg in lons_deg]
        bounds = min(lons_deg), min(lats_deg), max(lons_deg), max(lats_deg)
        factors = compute_sharpness_factors(view.sharpness if view else None, self._validated_sharpness)
        slot_index = at_s // SLOT_DURATION_S
        key = (slot_index, *factors, *(round(degrees * _SLOT_CELLS_PER_DEGREE) for degrees in position))
        slot = self.slots.setdefault(
            key, Slot(point.t_s, point.t_s, (slot_index + 0.5) * SLOT_DURATION_S, bounds, factors)
        )
        slot.start_s, slot.end_s = min(slot.start_s, point.t_s), max(slot.end_s, point.t_s)
        if look.optics:
            counter = self._live_counter if point.seq >= self._last_track_seq else self._backlog_counter
            self._last_track_seq = max(self._last_track_seq, point.seq)
            weight = (
                counter.compute_partial_weight(bounds)
                if view and view.region
                else counter.compute_weight(bounds, max(view.frame_count, 1) if view else 1, key)
            )
            if weight is None:
                return
            look.weight = weight
        west, south = map(min, slot.bounds[:2], bounds[:2])
        east, north = map(max, slot.bounds[2:], bounds[2:])
        slot.bounds = west, south, east, north
        if self.header.replayed and not self.header.simulated:
            self._recorded_poses.add(hash((*position, point.height_m)))
        slot.looks.append(look)
        slot.patches.clear()


def _is_active(events: list[tuple[float, bool]], t_s: float) -> bool:
    """Return the state at flight time `t_s`, from sorted `events` of (time, new state)."""
    index = bisect_right(events, (t_s, True))
    return index > 0 and events[index - 1][1]
