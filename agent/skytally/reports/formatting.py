"""Format rates, verdicts and advice identically for the terminal, the reports and the exports."""

import math
from collections.abc import Sequence

from skytally.schema.records import Find, FrameOrigin
from skytally.schema.summary import Estimate, Failure, Summary, Verdict

FAILURE_NAMES: dict[Failure, str] = {
    "missed_objects": "misses people",
    "false_alerts": "too many false alerts",
}
_FAILURE_ADVICE: dict[Failure, str] = {
    "missed_objects": "The detector misses people: search this ground again.",
    "false_alerts": (
        "Too many false alerts: the crew cannot keep up. They do not show that anyone was missed, "
        "and they do not clear this ground."
    ),
}
_COMBINED_ADVICE = (
    "The detector misses people: search this ground again. "
    "It also gives too many false alerts: the crew cannot keep up."
)


def format_duration(duration_s: float) -> str:
    """Format `duration_s` as M:SS, or H:MM:SS from one hour. It is rounded down, as a video player does."""
    minutes, seconds = divmod(int(duration_s), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def describe_origin(origin: FrameOrigin, *, with_time: bool = True) -> str:
    """Return the file of `origin`, its offset and frame in a video, and `with_time`, the camera's time."""
    parts = [
        origin.file if origin.offset_s is None else f"{origin.file} at {format_duration(origin.offset_s)}"
    ]
    if origin.frame is not None:
        parts.append(f"frame {origin.frame}")
    if with_time and origin.local_time:
        parts.append(f"{origin.local_time[:19].replace('T', ' ')} camera time")
    return ", ".join(parts)


def format_find_position(find: Find) -> str:
    """Format the position of `find` with its error radius, or the reason why it has none."""
    if (position := find.place) is None:
        return f"No position: {find.no_place}" if find.no_place else "No position"
    accuracy = "(the aircraft)" if position.radius_m is None else f"±{position.radius_m:.0f} m"
    return f"{position.lat_deg:.5f}, {position.lon_deg:.5f} {accuracy}"


def describe_position_limitation(find: Find) -> str:
    """Return why `find` has no position for the object itself, or "" if it has one."""
    if find.place is None:
        return f"No position: {find.no_place or 'none was known'}."
    if find.place.radius_m is None:
        return f"This is where the aircraft was, not the object: {find.place.aircraft_because}."
    return ""


def describe_position(find: Find) -> str:
    """Return a sentence with the error radius of `find`, or with the reason why it has none."""
    if find.place and find.place.radius_m is not None:
        return f"Within {find.place.radius_m:.0f} m of here, nine times in ten."
    return describe_position_limitation(find)


def describe_score(find: Find) -> str:
    """Return the detector's score for `find`, or that the crew marked it."""
    return "Marked by the crew, missed by the detector" if find.score is None else f"Score {find.score:.2f}"


def format_rate(rate: float | None) -> str:
    """Format a non-negative `rate` with at least two significant digits, so that only 0 prints as 0."""
    if rate is None:
        return "n/a"
    decimals = 1 - math.floor(math.log10(rate)) if 0 < rate < 0.1 else 2
    return f"{rate:,.{decimals}f}"


def format_rate_estimate(estimate: Estimate) -> str:
    """Format a rate, which may exceed 1 or be far below 0.01, with its confidence interval."""
    if estimate.value is None or estimate.low == estimate.high:
        return format_rate(estimate.value)
    return f"{format_rate(estimate.value)} ({format_rate(estimate.low)}–{format_rate(estimate.high)})"


def describe_false_alerts(summary: Summary) -> str:
    """Return a sentence with the false alerts per minute, and the crew's capacity if one is stated."""
    rate, capacity = summary.false_alerts_per_minute, summary.max_false_alerts_per_minute
    rate_text = "unknown" if rate.value is None else format_rate_estimate(rate)
    capacity_text = "" if capacity is None else f"; the crew can handle {capacity:g}"
    return f"False alerts per minute: {rate_text}{capacity_text}."


def describe_reference_pass(summary: Summary) -> str:
    """Return the origin and the frame counts of the reference pass in `summary`."""
    status = summary.reference
    origin = f" of flight {status.reused_from}" if status.reused_from else ""
    return (
        f"Reference pass{origin}: {status.labelled_frames} of {status.picked_frames} frames labelled. "
        f"Search frames with injected targets: {status.injected_frames}."
    )


def describe_basis(summary: Summary) -> str:
    """Return which evidence for recall the verdict uses, or "" if there is none."""
    evidence = "the reference pass" if summary.basis == "reference_pass" else "real objects in spot checks"
    return f"The verdict takes recall from {evidence}." if summary.basis else ""


def format_verdict(verdict: Verdict, failures: Sequence[Failure]) -> str:
    """Return `verdict`, followed by the names of its `failures` if there are any."""
    names = " and ".join(name for failure, name in FAILURE_NAMES.items() if failure in failures)
    return f"{verdict}, {names}" if names else verdict


def get_advice(failures: Sequence[Failure]) -> str:
    """Return the action that `failures` call for; empty if there are none."""
    if len(set(failures)) > 1:
        return _COMBINED_ADVICE
    return _FAILURE_ADVICE[failures[0]] if failures else ""


def describe_skipped_frames(look_count: int | str, skipped_count: int) -> str:
    """State that `--looks look_count` skipped `skipped_count` frames, and what that means for the metrics."""
    return (
        f"Frames skipped by --looks {look_count}: {skipped_count:,}. "
        "The metrics and the coverage count only the processed frames."
    )
