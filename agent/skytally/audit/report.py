"""Render the HTML reports of a flight audit and a fleet audit."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from skytally.audit.confirmed_finds import list_confirmed_finds
from skytally.audit.error_gallery import build_error_galleries
from skytally.audit.fleet import FleetAudit
from skytally.audit.map_view import build_map_view
from skytally.audit.report_data import OutageTracker, ReportData
from skytally.audit.result import AuditResult
from skytally.metrics.requirement import get_false_positive_limit, get_validated_rate
from skytally.reports.formatting import describe_false_alerts, get_advice
from skytally.reports.plots import LinePlot, LineStyle, PlotSeries
from skytally.reports.rendering import render_template
from skytally.schema.calibration import Calibration
from skytally.schema.summary import Estimate

TEMPLATE_PACKAGE = "skytally.audit"
MAX_GALLERY_FINDS = 96
MAX_DETAILED_CLASSES = 4
"""Classes shown over time and by height. Each is shown separately, so that cars cannot mask missed people."""
_FALSE_POSITIVE_RATE = "false_positives_per_frame"
_METRIC_LABELS = {
    "recall": "recall",
    _FALSE_POSITIVE_RATE: "false positives per frame",
    "precision": "precision",
}
"""The axis label of each plotted metric."""
_COLOUR_COUNT = 6


def render_flight_report(audit: AuditResult, data: ReportData, outages: OutageTracker, list_url: str) -> str:
    """Return the HTML report of one flight. It links to the list of flights at `list_url`, if not empty."""
    false_negative_crops, false_positive_crops = build_error_galleries(data)
    detailed_classes = _select_detailed_classes(audit, data.header.unscored)
    return render_template(
        TEMPLATE_PACKAGE,
        "flight.html",
        detailed_classes=detailed_classes,
        audit=audit,
        list_url=list_url,
        confirmed_finds=list_confirmed_finds(data),
        header=data.header,
        data=data,
        outages=outages,
        false_alerts_text=describe_false_alerts(audit),
        false_positive_baselines=_get_false_positive_baselines(data.header.calibration),
        timeline_plots=[
            _build_timeline_plot(data, class_name, metric, audit.duration_s)
            for class_name in detailed_classes
            for metric in _METRIC_LABELS
        ],
        metrics_by_height=list(data.compute_metrics_by_height()),
        map_view=build_map_view(data, audit.injected_ground_cells, audit.last_position),
        injection_example=data.read_image(audit.reference.example_picture),
        finds=[
            (find, data.read_image(data.finds[find.find].latest_crop_name))
            for find in data.select_top_finds(MAX_GALLERY_FINDS)
        ],
        false_negative_crops=false_negative_crops,
        false_positive_crops=false_positive_crops,
    )


def render_fleet_report(fleet: FleetAudit, report_urls: Mapping[str, str]) -> str:
    """Return the HTML report of `fleet`. `report_urls` has each flight's unquoted URL, by its `folder`."""
    return render_template(TEMPLATE_PACKAGE, "fleet.html", **_build_fleet_context(fleet, report_urls))


def render_flight_list(
    fleet: FleetAudit, pending_names: list[str], uploading_names: list[str], page_number: int, page_count: int
) -> str:
    """Return a station's Reports page: the report of `fleet`, and the flights that have no audit yet."""
    report_urls = {audit.folder: f"/flights/{audit.folder}/report" for audit in fleet.flights}
    return render_template(
        TEMPLATE_PACKAGE,
        "uploaded.html",
        **_build_fleet_context(fleet, report_urls),
        pending_names=pending_names,
        uploading_names=uploading_names,
        page_number=page_number,
        page_count=page_count,
    )


def _build_fleet_context(fleet: FleetAudit, report_urls: Mapping[str, str]) -> dict[str, object]:
    """Build the variables of fleet.html. The advice and the trends exclude altered and untrusted logs."""
    audits = [audit for audit in fleet.distinct_flights if audit.has_usable_metrics]
    audits_by_advice: dict[str, list[AuditResult]] = {}
    for audit in sorted(audits, key=lambda audit: "missed_objects" not in audit.actual_failures):
        if failures := audit.actual_failures:
            audits_by_advice.setdefault(get_advice(failures), []).append(audit)
    return {
        "fleet": fleet,
        "report_urls": report_urls,
        "audits_by_advice": audits_by_advice,
        "trend_plots": [_build_trend_plot(audits, metric) for metric in _METRIC_LABELS if audits],
    }


def _select_detailed_classes(audit: AuditResult, unscored_classes: Sequence[str]) -> list[str]:
    """Return the most frequent classes, preferring scored ones, in their original order."""
    counts = {name: metrics.detections + metrics.fn for name, metrics in audit.classes.items()}
    if len(counts) <= MAX_DETAILED_CLASSES:
        return list(counts)
    ranking = sorted(counts, key=lambda name: (name in unscored_classes, -counts[name]))
    return [name for name in counts if name in ranking[:MAX_DETAILED_CLASSES] and counts[name]]


def _get_false_positive_baselines(calibration: Calibration | None) -> dict[str, tuple[Estimate, float]]:
    """Return the validated false-positive rate and its limit, by class name."""
    if calibration is None:
        return {}
    return {
        name: (get_validated_rate(calibration, name), get_false_positive_limit(calibration, name))
        for name in calibration.classes
    }


def _compute_y_range(metric: str, all_series: Iterable[PlotSeries]) -> tuple[float, float]:
    """Return 0 to 1 for a ratio. A rate's axis covers every line, and clips the wide early intervals."""
    if metric != _FALSE_POSITIVE_RATE:
        return 0, 1
    values = (value for series in all_series for value in (*series.y, *series.high[-1:]) if value)
    return 0, 1.1 * max(values, default=1.0)


def _build_timeline_plot(data: ReportData, class_name: str, metric: str, duration_s: float) -> LinePlot:
    """Plot the published cumulative and recent values of `metric`, with its requirement if it has one."""
    unit, unit_s = ("minutes", 60) if duration_s > 180 else ("seconds", 1)
    samples, x_range = data.metrics_samples.items, (0, duration_s / unit_s)
    x = [sample.t_s / unit_s for sample in samples]
    cumulative: list[Estimate] = [getattr(sample.cumulative[class_name], metric) for sample in samples]
    recent: list[Estimate] = [getattr(sample.recent[class_name], metric) for sample in samples]
    style: LineStyle = "line" if len(x) > 5 else "line dots"
    series = [
        PlotSeries(
            "flight so far, with its 95% confidence interval",
            x,
            [estimate.value for estimate in cumulative],
            style=style,
            low=[estimate.low for estimate in cumulative],
            high=[estimate.high for estimate in cumulative],
        )
    ]
    if recent != cumulative:
        series.append(
            PlotSeries(f"last {data.header.window_s:g} s", x, [estimate.value for estimate in recent], 1)
        )
    if (calibration := data.header.calibration) and class_name in calibration.classes:
        if metric == "recall":
            required_recall = calibration.classes[class_name].required_recall
            series.append(PlotSeries("required", x_range, (required_recall, required_recall), 5, "dashed"))
        elif metric == _FALSE_POSITIVE_RATE:
            limit = get_false_positive_limit(calibration, class_name)
            series.append(PlotSeries("limit", x_range, (limit, limit), 5, "dashed"))
    label, y_range = _METRIC_LABELS[metric], _compute_y_range(metric, series)
    title = f"{label.capitalize()}: {class_name}"
    return LinePlot(title, unit, label, series, x_range, height_px=210, y_range=y_range)


def _build_trend_plot(audits: Sequence[AuditResult], metric: str) -> LinePlot:
    """Plot each flight's overall `metric` against its start time, with one series per drone."""
    start_times = {audit.began_utc: datetime.fromisoformat(audit.began_utc.rstrip("Z")) for audit in audits}
    first_start = min(start_times.values())
    span_s = (max(start_times.values()) - first_start).total_seconds()
    unit, unit_s = ("days", 86400) if span_s > 2 * 86400 else ("hours", 3600)
    audits_by_drone: dict[str, list[AuditResult]] = {}
    for audit in audits:
        audits_by_drone.setdefault(audit.drone + (", simulated" if audit.simulated else ""), []).append(audit)
    series = []
    for index, (drone, drone_audits) in enumerate(audits_by_drone.items()):
        x = [(start_times[audit.began_utc] - first_start).total_seconds() / unit_s for audit in drone_audits]
        y = [getattr(audit.overall, metric).value for audit in drone_audits]
        series.append(PlotSeries(drone, x, y, index % _COLOUR_COUNT, "line dots"))
    x_label = f"{unit} since {first_start:%Y-%m-%d %H:%M} UTC"
    label, y_range = _METRIC_LABELS[metric], _compute_y_range(metric, series)
    return LinePlot(label.capitalize(), x_label, label, series, (0, span_s / unit_s), y_range=y_range)
