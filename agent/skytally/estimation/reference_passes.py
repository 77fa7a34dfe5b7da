"""Reduces the records of a flight's reference passes, and selects the pass that the estimates rest on."""

from collections.abc import Sequence

from msgspec.structs import replace

from skytally.estimation.expected_recall import SubjectCounts, count_subjects
from skytally.estimation.injection_totals import MAX_CHANGED_FRACTION, add_injection, list_withdrawal_causes
from skytally.geo.geolocation import MAX_BAROMETER_DRIFT_M, MIN_HEIGHT_M, get_height_above_ground_m
from skytally.schema.records import (
    FlightHeader,
    Frame,
    Injection,
    Label,
    ReferenceFrame,
    ReferencePass,
    ReferencePassTotals,
    SpotCheckRequest,
    compute_area_fraction,
)
from skytally.schema.reference import InjectionTotals, ReferenceState
from skytally.schema.revisions import RevisionMap

MIN_SUBJECT_FRAMES = 4
"""A class has an expected recall once this many of the pass's frames have a labelled subject of it."""
MAX_RETAINED_PASSES = 8
MAX_COMPARISON_GAP_FRAMES = 300
MAX_COMPARISON_GAP_S = 60.0
"""Beyond both limits injection has stopped, so a change of conditions would go unnoticed."""


def is_on_ground(frame: Frame) -> bool:
    """Return whether `frame` is known to precede take-off or follow touchdown, and so is not injected."""
    if frame.pose is None or (height_m := get_height_above_ground_m(frame.pose)) is None:
        return False
    # Far below the assumed ground, the aircraft is flying and the assumption is wrong.
    return height_m < MIN_HEIGHT_M and (frame.pose.height_source is None or height_m > -MAX_BAROMETER_DRIFT_M)


class PassEvidence:
    """One reference pass: its frames with their current labels, and the totals of its injections."""

    def __init__(self, opening: ReferencePass, flight: FlightHeader) -> None:
        self.opening = opening
        self.is_open = opening.action == "start"
        self.frames = {frame.frame: frame for frame in opening.frames}
        self.picks: dict[int, SpotCheckRequest] = {}
        self.labels: RevisionMap[Label] = RevisionMap()
        self.injections = InjectionTotals()
        self.is_comparison_overdue = False
        self._flight = flight
        self._subjects: dict[str, SubjectCounts] | None = None

    @property
    def subjects(self) -> dict[str, SubjectCounts]:
        """The counts of each class that has a labelled subject."""
        if self._subjects is None:
            self._subjects = count_subjects((self.frames[key] for key in sorted(self.frames)), self._flight)
        return self._subjects

    @property
    def is_usable(self) -> bool:
        """Whether the pass has ended and has enough labelled subjects for an estimate."""
        return not self.is_open and any(
            entry.frames >= MIN_SUBJECT_FRAMES for entry in self.subjects.values()
        )

    def add_pick(self, pick: SpotCheckRequest) -> None:
        thresholds = self._flight.thresholds
        self.picks[pick.frame] = pick
        self.frames[pick.frame] = ReferenceFrame(
            frame=pick.frame,
            size=pick.size,
            candidates=[row for row in pick.candidates if row[1] >= thresholds[row[0]]],
            pose=pick.pose,
            picture=pick.picture,
        )

    def add_label(self, label: Label) -> None:
        if self.labels.add_revision(label.frame, label, label):
            self.frames[label.frame] = replace(self.frames[label.frame], marks=label.marks)
            self._subjects = None

    def get_state(self, has_landed: bool) -> ReferenceState:
        if self.is_open:
            return "flying"
        if list_withdrawal_causes(self.injections, has_landed):
            return "withdrawn"
        if not self.is_usable:
            return "unlabelled"
        totals = self.injections
        max_unmonitored = MAX_CHANGED_FRACTION * (totals.monitored_frames + totals.unmonitored_frames)
        is_stale = totals.unmonitored_frames > max_unmonitored or (
            self.is_comparison_overdue and not has_landed
        )
        return "measuring" if is_stale or not totals.compared_frames else "valid"


class ReferencePasses:
    """The reference passes of one flight. A later pass replaces an earlier one once it gives an estimate."""

    def __init__(self, flight: FlightHeader) -> None:
        self._flight = flight
        self._passes: dict[int, PassEvidence] = {}
        self._last_compared: PassEvidence | None = None
        self._gap_frames, self._gap_start_s = 0.0, 0.0

    @property
    def is_flying(self) -> bool:
        return any(evidence.is_open for evidence in self._passes.values())

    @property
    def has_revisable_picks(self) -> bool:
        """Whether there are picks, and none was labelled from a file, so that a station has them all."""
        passes = self._passes.values()
        has_final_label = any(label.final for evidence in passes for label in evidence.labels.values())
        return any(evidence.picks for evidence in passes) and not has_final_label

    def add_pass(self, record: ReferencePass) -> None:
        """Apply the start, end or reuse of a pass."""
        self.close_passes()
        if record.action == "end":
            return
        if len(self._passes) >= MAX_RETAINED_PASSES:
            selected = self.select_for_injection()
            del self._passes[next(key for key, evidence in self._passes.items() if evidence is not selected)]
        self._passes[record.number] = PassEvidence(record, self._flight)

    def close_passes(self) -> None:
        """End the pass in progress, if any. A pass without a frame is discarded."""
        self._passes = {number: evidence for number, evidence in self._passes.items() if evidence.frames}
        for evidence in self._passes.values():
            evidence.is_open = False

    def add_pick(self, pick: SpotCheckRequest) -> None:
        if pick.reference_pass in self._passes:
            self._passes[pick.reference_pass].add_pick(pick)

    def add_injection(self, injection: Injection) -> None:
        if evidence := self._passes.get(injection.reference_pass):
            add_injection(evidence.injections, injection, self._flight)
            if injection.change:
                self._last_compared, self._gap_frames, evidence.is_comparison_overdue = evidence, 0, False

    def add_search_frame(self, frame: Frame) -> None:
        """Count `frame` as monitored or not, by the gap since the last comparison of conditions."""
        if (evidence := self._last_compared) is None or is_on_ground(frame):
            return
        if not self._gap_frames:
            self._gap_start_s = frame.at_s
        self._gap_frames += compute_area_fraction(frame.region, frame.size)
        evidence.is_comparison_overdue = (
            self._gap_frames > MAX_COMPARISON_GAP_FRAMES
            and frame.at_s - self._gap_start_s > MAX_COMPARISON_GAP_S
        )
        if frame.region is None:
            evidence.injections.unmonitored_frames += evidence.is_comparison_overdue
            evidence.injections.monitored_frames += not evidence.is_comparison_overdue

    def find_by_pick(self, frame: int) -> PassEvidence | None:
        """Return the pass that picked `frame` in this flight, if any."""
        return next((evidence for evidence in self._passes.values() if frame in evidence.picks), None)

    def select_for_estimate(self, has_landed: bool) -> PassEvidence | None:
        """Return the latest pass that was compared with the search if it is valid, or else the latest."""
        passes = list(self._passes.values())
        compared = [entry for entry in passes if entry.is_usable and entry.injections.compared_frames]
        if compared and compared[-1].get_state(has_landed) == "valid":
            return compared[-1]
        return passes[-1] if passes else None

    def select_for_injection(self) -> PassEvidence | None:
        """Return the latest usable pass unless it is withdrawn, or else the latest that has ended."""
        ended = [evidence for evidence in self._passes.values() if not evidence.is_open]
        usable = [evidence for evidence in ended if evidence.is_usable]
        if usable and usable[-1].get_state(has_landed=False) != "withdrawn":
            return usable[-1]
        return ended[-1] if ended else None

    def export_totals(self) -> list[ReferencePassTotals]:
        return [ReferencePassTotals(entry.opening, entry.injections) for entry in self._passes.values()]

    def restore_totals(self, totals: Sequence[ReferencePassTotals]) -> None:
        """Restore the result of `export_totals`. The caller must then add the picks and their labels."""
        for entry in totals:
            evidence = self._passes[entry.opening.number] = PassEvidence(entry.opening, self._flight)
            evidence.injections = entry.injections
