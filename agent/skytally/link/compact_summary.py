"""The compact summary message, sized for a radio to carry one each second.

- Rounding never overstates a result: a confidence interval only widens, and a ratio below 1 stays below 1.
- A rate keeps two significant digits, so a positive rate is never sent as 0.
- Classes that do not all fit are sent round-robin, so that a summary is still sent each second. If two
  classes are still too large, so are F1 and mean IoU, on which no verdict depends.
- A reference pass adds its estimates, which every status also has, to that rotation. It then includes
  precision too, to leave capacity for them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from skytally.link.protocol import encode_message
from skytally.schema.messages import CompactMetrics, RecallEstimates, SummaryMessage, VerdictDetails
from skytally.schema.reference import ReferenceStatus
from skytally.schema.summary import Estimate, Health, Metrics, Summary

MAX_UNFILTERED_CLASSES = 8
"""With more classes than this, those with no detections and no labels are omitted."""
MAX_REFERENCE_CLASSES = 4
"""The number of classes whose estimates from the reference pass are sent."""
_MIN_CLASSES_PER_MESSAGE = 2
_MIN_ROUNDED_RATE = 1e-12
_RATIO_METRICS = ("precision", "recall", "f1", "mean_iou")
_OPTIONAL_METRICS = ("mean_iou", "f1")
_REFERENCE_METRICS = ("expected_recall", "injected_recall", "reference_recall")
_NOMINAL_HEALTH = {"camera": "seeing", "detector": "running", "disk": "ok", "throttled": False}
_HEALTH_MEASUREMENTS = ("frames_per_s", "frame_age_ms", "temperature_c", "free_disk_mb")


def build_summary_message(
    drone: str, t_s: float, summary: Summary, health: Health, *, is_recording: bool = False
) -> SummaryMessage:
    """Build the message for `summary` at flight time `t_s`, with rounded metrics."""
    classes = {name: round_metrics(summary.classes[name]) for name in _list_reported_classes(summary.classes)}
    for name, estimates in _round_recall_estimates(summary).items():
        if name in classes:
            classes[name] = replace(classes[name], **asdict(estimates))
    has_reference_pass = summary.reference.state != "none"
    return SummaryMessage(
        drone=drone,
        flight_id=summary.flight_id,
        t_s=round(t_s),
        recording_s=round(summary.capture_duration_s) if is_recording else msgspec.UNSET,
        frames=summary.frames,
        labelled_frames=summary.labelled_frames,
        verdict=summary.verdict,
        failures=summary.failures,
        basis=summary.basis if summary.basis and has_reference_pass else msgspec.UNSET,
        reference_state=summary.reference.state if has_reference_pass else msgspec.UNSET,
        overall=round_metrics(summary.overall),
        classes=classes,
        health=health,
    )


class SummaryTrimmer:
    """Trims successive summary messages to a size limit, rotating the classes and metrics that it omits."""

    def __init__(self) -> None:
        self._message_index = 0
        self._last_sent_by_class: dict[str, int] = {}
        """The index of the last message that included each class."""
        self._last_sent_by_metric: dict[tuple[str | None, str], int] = {}
        """The same by class name, which is None for `overall`, and metric."""

    def trim_to_size(self, message: SummaryMessage, max_bytes: float) -> SummaryMessage:
        """Return `message` reduced to `max_bytes` when encoded, as far as the required fields allow."""
        self._message_index += 1
        return self._select_metrics(self._select_classes(message, max_bytes), max_bytes)

    def _select_metrics(self, message: SummaryMessage, max_bytes: float) -> SummaryMessage:
        """Omit optional metrics, the most recently sent first, until `message` fits. One is always kept."""
        reference_metrics = (
            (*_REFERENCE_METRICS, "precision") if message.reference_state is not msgspec.UNSET else ()
        )
        keys = [
            (name, metric)
            for metric in (*reference_metrics, *_OPTIONAL_METRICS)
            for name, metrics in (*message.classes.items(), (None, message.overall))
            if getattr(metrics, metric) is not msgspec.UNSET
        ]
        keys.sort(key=lambda key: self._last_sent_by_metric.get(key, 0))
        while len(keys) > 1 and len(encode_summary(message)) > max_bytes:
            name, metric = keys.pop()
            trimmed = replace(
                message.overall if name is None else message.classes[name], **{metric: msgspec.UNSET}
            )
            if name is None:
                message = replace(message, overall=trimmed)
            else:
                message = replace(message, classes=message.classes | {name: trimmed})
        self._last_sent_by_metric |= dict.fromkeys(keys, self._message_index)
        return message

    def _select_classes(self, message: SummaryMessage, max_bytes: float) -> SummaryMessage:
        """Keep "person", or else the most active class, then the least recently sent classes that fit."""
        classes = message.classes
        names = list(classes)
        if len(names) <= _MIN_CLASSES_PER_MESSAGE:
            return message
        primary = (
            "person" if "person" in names else max(names, key=lambda name: _count_activity(classes[name]))
        )
        names.sort(key=lambda name: (name != primary, self._last_sent_by_class.get(name, 0)))
        trimmed = replace(message, classes={})
        remaining_bytes = max_bytes - len(encode_summary(trimmed))
        for name in names:
            remaining_bytes -= len(encode_message({name: classes[name]}))
            if remaining_bytes < 0 and len(trimmed.classes) >= _MIN_CLASSES_PER_MESSAGE:
                break
            trimmed.classes[name], self._last_sent_by_class[name] = classes[name], self._message_index
        return trimmed


def fill_omitted_metrics(message: SummaryMessage, previous: SummaryMessage | None) -> SummaryMessage:
    """Return `message` with each omitted metric taken from `previous`, or undefined if that lacks it too."""

    def fill_metrics(metrics: CompactMetrics, previous_metrics: CompactMetrics | None) -> CompactMetrics:
        omitted = (name for name in _RATIO_METRICS if getattr(metrics, name) is msgspec.UNSET)
        return replace(metrics, **{name: getattr(previous_metrics, name, Estimate()) for name in omitted})

    previous_classes = previous.classes if previous else {}
    return replace(
        message,
        overall=fill_metrics(message.overall, previous.overall if previous else None),
        classes={
            name: fill_metrics(metrics, previous_classes.get(name))
            for name, metrics in message.classes.items()
        },
    )


def encode_summary(message: SummaryMessage) -> bytes:
    """Encode `message` without its nominal health states. The status message has the complete health."""
    fields = msgspec.to_builtins(message)
    del fields["overall"]["threshold"]
    if not message.failures:
        del fields["failures"]
    health = fields["health"]
    fields["health"] = {
        name: health[name] for name, nominal in _NOMINAL_HEALTH.items() if health[name] not in (nominal, None)
    }
    fields["health"] |= {
        name: _round_measurement(health[name]) for name in _HEALTH_MEASUREMENTS if health[name] is not None
    }
    return encode_message(fields)


def build_verdict_details(summary: Summary) -> VerdictDetails:
    """Extract the verdict, its explanation and the recent metrics from `summary`, for the status message."""
    return VerdictDetails(
        verdict=summary.verdict,
        reason=summary.reason,
        failures=summary.failures,
        checks_needed=summary.checks_needed,
        warnings=summary.warnings,
        recent_precision=_round_ratio(summary.recent.overall.precision),
        recent_false_positives_per_frame=_round_rate(summary.recent.overall.false_positives_per_frame),
        recent_recall=_round_ratio(summary.recent.overall.recall),
        false_alerts_per_minute=_round_rate(summary.false_alerts_per_minute),
        max_false_alerts_per_minute=summary.max_false_alerts_per_minute,
        basis=summary.basis,
        reference=_trim_reference_status(summary.reference),
        classes=_round_recall_estimates(summary),
    )


def _list_reference_classes(status: ReferenceStatus) -> list[str]:
    """Return up to MAX_REFERENCE_CLASSES class names: "person", then those with the most subjects."""
    names = sorted(status.subjects, key=lambda name: (name != "person", -status.subjects[name]))
    return names[:MAX_REFERENCE_CLASSES]


def _trim_reference_status(status: ReferenceStatus) -> ReferenceStatus | None:
    if status.state == "none":
        return None
    names = _list_reference_classes(status)
    return replace(status, regions={name: status.regions[name] for name in names if name in status.regions})


def _round_recall_estimates(summary: Summary) -> dict[str, RecallEstimates]:
    return {
        name: RecallEstimates(
            **{metric: _round_ratio(getattr(summary.classes[name], metric)) for metric in _REFERENCE_METRICS}
        )
        for name in _list_reference_classes(summary.reference)
        if name in summary.classes
    }


def _list_reported_classes(classes: Mapping[str, Metrics]) -> list[str]:
    if len(classes) <= MAX_UNFILTERED_CLASSES:
        return list(classes)
    return [name for name, metrics in classes.items() if name == "person" or any(_count_activity(metrics))]


def _count_activity(metrics: Metrics) -> tuple[int, int]:
    """Return the number of match outcomes in labelled frames, and the number of detections."""
    return metrics.tp + metrics.fp + metrics.fn, metrics.detections


def _round_measurement(value: float) -> float:
    return round(value) if value >= 10 else round(value, 1)


def round_metrics(metrics: Metrics) -> CompactMetrics:
    rounded: dict[str, Any] = {name: _round_ratio(getattr(metrics, name)) for name in _RATIO_METRICS}
    rounded["false_positives_per_frame"] = _round_rate(metrics.false_positives_per_frame)
    return CompactMetrics(**{name: getattr(metrics, name) for name in Metrics.__struct_fields__} | rounded)


def _round_rate(estimate: Estimate) -> Estimate:
    """Round to two decimals, or to two significant digits below 0.1. The interval only widens."""

    def round_bound(rate: float | None, rounding: Callable[[float], int]) -> float | None:
        if rate is None or rate < _MIN_ROUNDED_RATE:
            return rate
        scale: int = 10 ** max(2, 1 - math.floor(math.log10(rate)))
        return rounding(round(rate * scale, 9)) / scale

    value = round_bound(estimate.value, round)
    if estimate.low == estimate.high == estimate.value:
        return Estimate(value, value, value)
    return Estimate(value, round_bound(estimate.low, math.floor), round_bound(estimate.high, math.ceil))


def _round_ratio(estimate: Estimate) -> Estimate:
    """Round to two decimals, but never up to 1. The interval only widens."""

    def round_bound(ratio: float | None, rounding: Callable[[float], int]) -> float | None:
        return None if ratio is None else rounding(round(ratio * 100, 6)) / 100

    value = round_bound(estimate.value, math.floor if (estimate.value or 0) > 0.99 else round)
    if estimate.low == estimate.high == estimate.value:
        return Estimate(value, value, value)
    return Estimate(value, round_bound(estimate.low, math.floor), round_bound(estimate.high, math.ceil))
