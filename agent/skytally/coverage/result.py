"""The result of `coverage`: the segment table and the gaps. It is printed as is by `--json`."""

from typing import Literal

from msgspec import Struct

from skytally.geo.coordinates import PolygonRings
from skytally.schema.summary import Estimate

DEFAULT_MIN_POD = 0.5
DEFAULT_ROUTE_LENGTH_M = 8000.0
MIN_PLAN_HEIGHT_M = 15.0
POD_BANDS = {0.0: "#fee391", 0.25: "#7fcdbb", 0.5: "#2c7fb8", 0.75: "#1b2a78"}
"""The map's colour for each range of POD, by its lower limit. Lightness falls as POD rises."""

PodBasis = Literal["measured", "assumed"]


class SegmentCoverage(Struct, frozen=True, kw_only=True):
    """What one sortie, or all sorties together, achieved in one segment."""

    covered_fraction: float
    """The fraction of the segment that was in view of a processed frame."""
    pod: Estimate
    """The mean over the whole segment, including ground that was not covered. At most `covered_fraction`."""
    pod_basis: PodBasis
    """`measured` only if recall was measured for nearly all of the ground that earned POD."""
    measured_fraction: float
    """The fraction of the POD that rests on measured recall."""
    assumed_flat_fraction: float
    """The fraction of the covered ground whose footprints assumed flat ground."""
    effective_sweep_width_m: float | None
    """POD × area / track length. None if the segment has no track."""
    track_length_m: float
    unreviewed_alerts: int
    """The alerts whose error circle touches the segment, and that are neither confirmed nor rejected."""
    confirmed_finds: int
    simulated: bool
    """A simulated flight contributes."""


class SortieRow(SegmentCoverage, frozen=True, kw_only=True):
    """The row of one sortie in one segment."""

    flight_id: str
    drone: str


class SegmentRow(SegmentCoverage, frozen=True, kw_only=True):
    """The cumulative row of one segment."""

    name: str
    area_m2: float
    sorties: list[SortieRow]
    """Those that covered part of the segment, or raised an alert in it."""


class Gap(Struct, frozen=True, kw_only=True):
    """Connected ground in one segment whose POD is below the minimum, for one cause."""

    number: int
    """The rank by area, starting at 1."""
    segment: str
    cause: str
    """The name of a `Cause`, in lower case."""
    area_m2: float
    pod: float
    """The mean."""
    lat_deg: float
    lon_deg: float
    """A position inside the gap."""
    polygons: list[PolygonRings]
    """(latitude, longitude) rings. A gap is split at the antimeridian."""


class SortieStatus(Struct, frozen=True, kw_only=True):
    """One of the flights that were given."""

    flight_id: str
    drone: str
    simulated: bool
    start_utc_s: float
    no_pod_reason: str
    """Why the flight earns no POD, or "" if it may."""


class CoverageResult(Struct, frozen=True, kw_only=True):
    """The segment table and the gaps, with the conditions under which they hold."""

    segments: list[SegmentRow]
    gaps: list[Gap]
    """Largest first."""
    min_pod: float
    sliver_area_m2: float
    """The ground below `min_pod` that is in no gap, because it is too narrow or too small to fly."""
    sorties: list[SortieStatus]
    unassigned_alerts: int
    """The unreviewed alerts that are outside every segment or have no position."""
    canopy_considered: bool
    simulated: bool
    """The cumulative rows and the gaps come from simulated flights."""
    notes: list[str]
    """For display: what was skipped or repaired in the input."""
