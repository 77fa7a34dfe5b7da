"""Format a coverage result identically for the terminal, the debrief and the exports."""

import math

from skytally.common.names import format_names
from skytally.coverage.result import CoverageResult, SegmentCoverage


def format_cause(cause: str) -> str:
    """Format the `cause` of a gap for display."""
    return cause.replace("_", " ")


def format_area(area_m2: float) -> str:
    """Format `area_m2` in square metres, hectares or square kilometres."""
    if area_m2 < 1e4:
        return f"{area_m2:,.0f} m²"
    return f"{area_m2 / 1e4:.1f} ha" if area_m2 < 1e6 else f"{area_m2 / 1e6:,.2f} km²"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a whole percentage. It is rounded down, so that 100% means all."""
    percent = math.floor((fraction or 0) * 100 + 1e-3)
    return "<1%" if fraction and not percent else f"{percent}%"


def format_pod(row: SegmentCoverage) -> str:
    """Format the POD of `row` with its interval. An assumed value has the prefix `~`."""
    if not row.pod.high:
        return "0%"
    prefix = "~" * (row.pod_basis == "assumed")
    value, low, high = map(format_percent, (row.pod.value, row.pod.low, row.pod.high))
    return f"{prefix}{value} ({low}–{high})"


def format_basis(row: SegmentCoverage) -> str:
    """Return the basis of the POD of `row`, and whether it is simulated or assumes flat ground."""
    if not row.covered_fraction:
        return "not covered"
    qualifiers = ["flat ground"] * bool(row.assumed_flat_fraction) + ["SIMULATED"] * row.simulated
    return ", ".join(["measured" if row.pod_basis == "measured" else "ASSUMED", *qualifiers])


def format_sweep_width(row: SegmentCoverage) -> str:
    """Format the effective sweep width of `row`, or "n/a" if it has none."""
    return "n/a" if row.effective_sweep_width_m is None else f"{row.effective_sweep_width_m:.0f} m"


def describe_conditions(result: CoverageResult) -> list[str]:
    """Return the sentences that every output carries: what the POD in `result` does and does not include."""
    simulated_ids = [sortie.flight_id for sortie in result.sorties if sortie.simulated]
    assumed_names = [row.name for row in result.segments if row.pod.high and row.pod_basis == "assumed"]
    flat_names = [row.name for row in result.segments if row.assumed_flat_fraction]
    simulation_effect = (
        "No real ground was searched." if result.simulated else "The totals omit simulated flights."
    )
    sentences = [
        f"SIMULATED: {format_names(simulated_ids, 4)}. {simulation_effect}"
        if simulated_ids
        else "No flight was simulated.",
        "Canopy was considered."
        if result.canopy_considered
        else "Canopy was not considered: POD is for a stationary person who is visible from the air.",
        f"Flat ground was assumed in {format_names(flat_names, 6)}. "
        "In hills, POD can be far too high without --terrain."
        if flat_names
        else "Flat ground was not assumed in any segment.",
    ]
    if any(row.measured_fraction for row in result.segments):
        sentences.append(
            "Measured POD is for a person like the labelled subjects: "
            "for one who is colder, smaller or lying down, even its lower bound can be too high."
        )
    if assumed_names:
        sentences.append(
            f"POD is ASSUMED (~) in {format_names(assumed_names, 6)}: "
            "it rests on validation, not on recall measured in flight."
        )
    excluded_ids: dict[str, list[str]] = {}
    for sortie in result.sorties:
        if sortie.no_pod_reason:
            excluded_ids.setdefault(sortie.no_pod_reason, []).append(sortie.flight_id)
    return sentences + [
        f"No POD for {format_names(ids, 4)}. {reason}" for reason, ids in excluded_ids.items()
    ]


def describe_remainder(result: CoverageResult, listed_gap_count: int) -> list[str]:
    """Return sentences on the ground and the alerts that a table of the largest gaps does not list."""
    sentences = []
    if not result.segments:
        sentences.append("No flight logged a position, so there is no area to assess.")
    elif not result.gaps:
        sentences.append(f"There is no gap below {format_percent(result.min_pod)} POD.")
    if other_gaps := result.gaps[listed_gap_count:]:
        area_text = format_area(sum(gap.area_m2 for gap in other_gaps))
        sentences.append(f"Smaller gaps: {len(other_gaps):,}, with {area_text} in all.")
    if result.sliver_area_m2:
        sentences.append(
            f"{format_area(result.sliver_area_m2)} more is below {format_percent(result.min_pod)} POD, "
            "in slivers too narrow or small to list."
        )
    if result.unassigned_alerts:
        sentences.append(
            f"Unreviewed alerts outside every segment or with no position: {result.unassigned_alerts}."
        )
    return sentences
