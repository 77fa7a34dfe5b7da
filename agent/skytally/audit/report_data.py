"""Collect a flight's outages, time series, finds and spot checks from its records, in bounded memory."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from msgspec.structs import replace

from skytally.audit.log_verifier import read_verified_image
from skytally.audit.result import LastPosition
from skytally.common.clock import format_utc
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.geo.flight_map import CoverageUnion, SegmentedPoint, TrackSegmenter
from skytally.geo.geolocation import get_height_above_ground_m
from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Event,
    Find,
    FlightHeader,
    Frame,
    ImageRecord,
    Label,
    ResumeRecord,
    Review,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)
from skytally.schema.summary import Metrics, MetricsByClass
from skytally.tracking.flight_contents import FlightContents

T = TypeVar("T")

HEIGHT_BIN_EDGES_M = (20, 40, 60, 80, 100, 120, 150)
MAX_SAMPLES = 600
MAX_EVENTS = 200
MAX_FINDS = 20_000
MAX_SPOT_CHECKS = 5_000


@dataclass
class IntervalSet:
    """Time intervals in seconds since the flight started. At most one is open."""

    intervals_s: list[tuple[float, float]] = field(default_factory=list)
    open_since_s: float | None = None

    @property
    def total_s(self) -> float:
        """The total duration of the closed intervals."""
        return round(sum((end_s - start_s for start_s, end_s in self.intervals_s), 0.0), 1)

    def open_interval(self, t_s: float) -> None:
        """Start an interval at `t_s`, unless one is open."""
        if self.open_since_s is None:
            self.open_since_s = t_s

    def close_interval(self, t_s: float) -> None:
        """End the open interval, if any, at `t_s`."""
        if self.open_since_s is not None:
            self.intervals_s.append((self.open_since_s, t_s))
            self.open_since_s = None


class CaptureClock:
    """Times the records of a replayed flight by its frames, because their `t_s` is processing time."""

    def __init__(self, header: FlightHeader) -> None:
        self._is_replayed = header.replayed
        self._latest_s = 0.0
        self._pick_times_s: dict[int, float] = {}

    def retime_record(self, record: AnyRecord) -> AnyRecord:
        """Return the next `record` of the log, copied with capture time as `t_s` if it is replayed."""
        if not self._is_replayed:
            return record
        if isinstance(record, Frame):
            self._latest_s = record.at_s
        elif isinstance(record, SpotCheckRequest) and len(self._pick_times_s) < MAX_SPOT_CHECKS:
            self._pick_times_s[record.frame] = record.at_s
        elif isinstance(record, Find) and record.frame in self._pick_times_s:  # the crew labels it later
            return replace(record, t_s=self._pick_times_s[record.frame])
        return replace(record, t_s=self._latest_s)


class OutageTracker:
    """Records when the camera had no signal, the link was down or the agent was stopped."""

    def __init__(self, header: FlightHeader) -> None:
        self.no_signal = IntervalSet()
        self.link_down = IntervalSet()
        self.agent_stopped = IntervalSet()
        self.has_link = {"mqtt": True, "none": False}.get(header.settings.get("link", ""))
        """None if neither the header nor a link event states it."""
        self.restarts: list[ResumeRecord] = []
        self.duration_s = 0.0

    def add_record(self, record: AnyRecord) -> None:
        """Process the next record of the log."""
        if isinstance(record, ResumeRecord):
            self.close_intervals()
            self.restarts.append(record)
            self.agent_stopped.intervals_s.append((self.duration_s, record.t_s))
        elif isinstance(record, Event):
            match record.kind:
                case "blind":
                    self.no_signal.open_interval(record.t_s)
                case "seeing":
                    self.no_signal.close_interval(record.t_s)
                case "link_down":
                    self.link_down.open_interval(record.t_s)
                case "link_up":
                    self.link_down.close_interval(record.t_s)
            if record.kind in ("link_down", "link_up"):
                self.has_link = True
        self.duration_s = record.t_s

    def close_intervals(self) -> None:
        """End any open outage at the time of the last record."""
        self.no_signal.close_interval(self.duration_s)
        self.link_down.close_interval(self.duration_s)


class PositionTracker:
    """Keeps the aircraft's latest position until the log ends normally."""

    def __init__(self) -> None:
        self._latest: Frame | TrackPoint | None = None

    def add_record(self, record: AnyRecord) -> None:
        """Process the next record of the log."""
        if isinstance(record, Frame):
            if record.pose and record.pose.lat_deg is not None and record.pose.lon_deg is not None:
                self._latest = record
        elif isinstance(record, TrackPoint):
            self._latest = record
        elif isinstance(record, EndRecord):
            self._latest = None

    def get_last_position(self, end_s: float) -> LastPosition | None:
        """Return the last position of a log that stops at `end_s`; None if it has none or ended normally."""
        if (record := self._latest) is None:
            return None
        pose = record.pose if isinstance(record, Frame) else record
        assert pose is not None and pose.lat_deg is not None and pose.lon_deg is not None
        age_s = round(end_s - record.t_s, 1)
        return LastPosition(pose.lat_deg, pose.lon_deg, pose.height_m, format_utc(record.utc_s), age_s)


class Decimator(Generic[T]):
    """Keeps up to MAX_SAMPLES evenly spaced items of a stream of any length, plus its last item."""

    def __init__(self) -> None:
        self._samples: list[T] = []
        self._tail: list[T] = []
        self._item_count = 0
        self._stride = 1

    def add_item(self, item: T) -> None:
        """Append `item`, doubling the stride when the sample is full."""
        if self._item_count % self._stride:
            self._tail = [item]
        else:
            self._samples.append(item)
            self._tail = []
            if len(self._samples) > MAX_SAMPLES:
                self._samples, self._stride = self._samples[::2], self._stride * 2
        self._item_count += 1

    @property
    def items(self) -> list[T]:
        """The retained items, in stream order."""
        return self._samples + self._tail


@dataclass(frozen=True, slots=True)
class MetricsSample:
    """The per-class metrics that the drone published at `t_s`."""

    t_s: float
    cumulative: Mapping[str, Metrics]
    recent: Mapping[str, Metrics]


class ReportData(FlightContents):
    """The contents of a flight report other than the audit result."""

    def __init__(self, directory: Path, header: FlightHeader) -> None:
        super().__init__()
        self.header = header
        self.metrics_samples: Decimator[MetricsSample] = Decimator()
        self.track: Decimator[SegmentedPoint] = Decimator()
        self.coverage = CoverageUnion()
        self.events: list[Event | ResumeRecord | EndRecord] = []
        self.omitted_event_count = 0
        self.radio_names: dict[int, str] = {}
        """By find number. Empty without a station's evidence."""
        self._directory = directory
        self._segmenter = TrackSegmenter()
        self._height_bin_evaluators: dict[int, OnlineEvaluator] = {}

    def apply_record(self, record: AnyRecord) -> None:
        """Apply the next `record` of the log, unless it is a frame or a pick of a reference pass."""
        if isinstance(record, Frame | SpotCheckRequest) and record.reference_pass is not None:
            return
        if isinstance(record, Frame | SpotCheckRequest | Label):
            self._add_to_height_bin(record)
        match record:
            case Frame():  # the most frequent type skips the remaining cases
                pass
            case SpotCheckRequest() | Label() | Review() | ImageRecord() | Find() if self._should_retain(
                record
            ):
                super().apply_record(record)
            case TrackPoint():
                self.track.add_item(self._segmenter.assign_segment(record))
                self.coverage.add_point(record)
            case Event() | ResumeRecord() | EndRecord() if len(self.events) < MAX_EVENTS:
                self.events.append(record)
            case Event() | ResumeRecord() | EndRecord():
                self.omitted_event_count += 1
        if isinstance(record, SummaryRecord | EndRecord):
            summary = record.summary
            self.metrics_samples.add_item(MetricsSample(record.t_s, summary.classes, summary.recent.classes))

    def _should_retain(self, record: AnyRecord) -> bool:
        """Return whether the report can show `record` and it is within the memory limits."""
        match record:
            case SpotCheckRequest():
                return record.picture is not None and len(self.spot_checks) < MAX_SPOT_CHECKS
            case Label():
                return record.frame in self.spot_checks
            case ImageRecord():
                return not record.shed and len(self.images) < MAX_SPOT_CHECKS + 4 * MAX_FINDS
            case Find():
                return record.find in self.finds or len(self.finds) < MAX_FINDS
        return True

    def get_find_name(self, find_number: int) -> str:
        """Return the radio name that the crew used for `find_number`, or else the number."""
        return self.radio_names.get(find_number, f"Find {find_number}")

    def read_image(self, name: str | None) -> bytes | None:
        """Return the stored JPEG called `name`, or None if it is absent or fails verification."""
        record = self.images.get(name or "")
        return read_verified_image(self._directory, record) if record else None

    def select_top_finds(self, max_count: int) -> list[Find]:
        """Return the `max_count` highest-priority finds of the search, in chronological order.

        Confirmed finds rank first and rejected ones last, then by score. A crew-labelled find scores 1.
        """

        def get_priority(find: Find) -> tuple[int, float]:
            decision = self.get_decision(find.find)
            return {"confirmed": 2, "rejected": 0}.get(decision or "", 1), find.score or 1.0

        latest_finds = (
            history.latest for number, history in self.finds.items() if not self.is_reference_subject(number)
        )
        return sorted(heapq.nlargest(max_count, latest_finds, get_priority), key=lambda find: find.find)

    def compute_metrics_by_height(self) -> Iterator[tuple[str, MetricsByClass]]:
        """Yield the name and the metrics of each height bin that has frames, from lowest to highest."""
        for bin_index, evaluator in sorted(self._height_bin_evaluators.items()):
            min_m, max_m = (None, *HEIGHT_BIN_EDGES_M)[bin_index], (*HEIGHT_BIN_EDGES_M, None)[bin_index]
            name = (
                f"{min_m}–{max_m} m"
                if min_m and max_m
                else f"over {min_m} m"
                if min_m
                else f"under {max_m} m"
            )
            yield name, evaluator.end_flight("").summary

    def _add_to_height_bin(self, record: Frame | SpotCheckRequest | Label) -> None:
        evaluators = self._height_bin_evaluators
        if isinstance(record, Label):
            for evaluator in evaluators.values():
                if evaluator.has_pending_pick(record.frame):
                    evaluator.add_record(record)
        elif (height_m := get_height_above_ground_m(record.pose)) is not None:
            bin_index = bisect_right(HEIGHT_BIN_EDGES_M, height_m)
            if bin_index not in evaluators:
                evaluators[bin_index] = OnlineEvaluator(self.header)
            evaluators[bin_index].add_record(record)
