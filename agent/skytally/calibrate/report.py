"""The HTML report, with its plots, and the data card of a calibration."""

import msgspec
import numpy as np

from skytally import __version__
from skytally.calibrate.conditions import CONDITION_TITLES
from skytally.calibrate.error_gallery import crop_false_negatives, crop_false_positives
from skytally.calibrate.objective_values import compute_objective_values
from skytally.calibrate.study import ScoredPartition, Study
from skytally.common.files import compute_sha256
from skytally.metrics.boxes import compute_area
from skytally.metrics.platt_scaling import calibrate_scores
from skytally.metrics.requirement import get_false_positive_limit
from skytally.reports.plots import LinePlot, PlotSeries
from skytally.reports.rendering import render_template
from skytally.schema.calibration import ClassCalibration

_SCORE_BIN_EDGES = np.linspace(0, 1, 11)
_MIN_BIN_COUNT = 5
_MAX_PLOT_POINTS = 600


def render_report(study: Study) -> str:
    """Render `study` as a self-contained HTML page."""
    return render_template(
        "skytally.calibrate",
        "report.html",
        **_build_template_context(study),
        build_plots=_build_plots,
        compute_objective_values=compute_objective_values,
        crop_false_negatives=crop_false_negatives,
        crop_false_positives=crop_false_positives,
        compute_threshold_probability=_compute_threshold_probability,
    )


def render_data_card(study: Study) -> str:
    """Render the Markdown data card of `study`."""
    return render_template(
        "skytally.calibrate",
        "data-card.md",
        **_build_template_context(study),
        compute_size_percentiles_px=_compute_size_percentiles_px,
    )


def _compute_threshold_probability(entry: ClassCalibration) -> float:
    """Return the probability that a detection with a score at the threshold is a true positive."""
    return float(calibrate_scores(entry.reliability, np.array([entry.threshold]))[0])


def _build_template_context(study: Study) -> dict[str, object]:
    return {
        "study": study,
        "calibration": study.calibration,
        "false_positive_limits": {
            name: get_false_positive_limit(study.calibration, name) for name in study.calibration.classes
        },
        "test_verdict": study.test_verdict,
        "condition_titles": CONDITION_TITLES,
        "metadata": _list_metadata(study),
    }


def _list_metadata(study: Study) -> list[tuple[str, str]]:
    calibration, pipeline, settings = study.calibration, study.calibration.pipeline, study.settings
    tiles = "none"
    if tiling := pipeline.tiling:
        suffix = ", and the full frame" if tiling.whole_frame else ""
        tiles = f"{tiling.size_px} px, {tiling.layout}, overlapping by {tiling.overlap:g}{suffix}"
    training_text = "not specified, so leakage from it was not checked"
    if study.training:
        training_text = f"{study.training.dataset.path.name}: its training flights are in neither set below"
    factor = calibration.false_positive_factor
    limit_text = f"{factor:g} × the validated rate, and at least 3 in {calibration.frames:,} frames"
    if settings.max_false_positives_per_frame is not None:
        limit_text = "set by --max-false-positives-per-frame"
    elif settings.require_precision is not None:
        limit_text = "the rate that gives the precision of --require-precision on the validation flights"
    capacity = calibration.max_false_alerts_per_minute
    return [
        ("Objective", calibration.objective),
        ("False-positive limit", limit_text),
        ("Crew capacity", "not specified" if capacity is None else f"{capacity:g} false alerts a minute"),
        ("Matching", f"one to one, highest score first, {calibration.matching}"),
        ("Model", f"{study.model} ({pipeline.family})"),
        ("Model SHA-256", pipeline.model_sha256),
        ("Preprocessing", pipeline.preprocessing),
        ("Non-maximum suppression", "none" if pipeline.nms_iou is None else f"at IoU {pipeline.nms_iou:g}"),
        ("Minimum score", f"{pipeline.floor:g}"),
        ("Tiles", tiles),
        ("Renamed classes", ", ".join(map(" = ".join, calibration.class_map.items())) or "none"),
        ("Flights grouped by", settings.group_by),
        ("Training set", training_text),
        *(
            (f"{partition.role.capitalize()} set", _describe_dataset(partition))
            for partition in study.partitions
        ),
        ("Created", f"{calibration.created} by Skytally {__version__}"),
    ]


def _describe_dataset(partition: ScoredPartition) -> str:
    """Describe the dataset, with a fingerprint that depends on its images and boxes but not on file paths."""
    dataset = partition.flights.dataset
    hashed_images = zip(partition.inference.digests, dataset.images, strict=True)
    fingerprint = compute_sha256(
        b"".join(sorted(msgspec.json.encode((digest, image.boxes)) for digest, image in hashed_images))
    )
    return f"{dataset.path.name} ({dataset.format}), fingerprint {fingerprint[:16]}"


def _compute_size_percentiles_px(partition: ScoredPartition, class_name: str) -> list[float]:
    """Return the 5th, 50th and 95th percentiles of labelled object size, or [] without objects."""
    truth = partition.alerts.truth
    boxes = truth.xyxy[~truth.ignore & (truth.class_id == partition.alerts.classes.index(class_name))]
    return np.percentile(np.sqrt(compute_area(boxes)), (5, 50, 95)).tolist() if len(boxes) else []


def _build_plots(study: Study, class_name: str) -> list[LinePlot]:
    """Build the plots of one class: curves of the validation flights, and one point for the test flights."""
    return [
        _plot_precision_recall(study, class_name),
        _plot_threshold_sweep(study, class_name),
        _plot_reliability(study, class_name),
    ]


def _subsample_indices(length: int) -> list[int]:
    indices: list[int] = np.unique(np.linspace(0, length - 1, _MAX_PLOT_POINTS).astype(np.int64)).tolist()
    return indices


def _plot_precision_recall(study: Study, class_name: str) -> LinePlot:
    curve = study.candidates[class_name].compute_curve()
    indices = _subsample_indices(len(curve.tp))
    series = [PlotSeries("validation", curve.recall[indices].tolist(), curve.precision[indices].tolist())]
    for partition, colour in zip(study.partitions, (0, 4), strict=False):
        metrics = partition.result.scores.classes[class_name]
        if metrics.recall.value is not None and metrics.precision.value is not None:
            legend = f"{partition.role} at {metrics.threshold:g}"
            series.append(
                PlotSeries(legend, [metrics.recall.value], [metrics.precision.value], colour, "dots")
            )
    return LinePlot("Precision against recall", "recall", "precision", series)


def _plot_threshold_sweep(study: Study, class_name: str) -> LinePlot:
    curve = study.candidates[class_name].compute_curve()
    indices = _subsample_indices(len(curve.tp))
    lines = {"recall": curve.recall, "precision": curve.precision, "F1": curve.compute_f_score(1)}
    series = [
        PlotSeries(legend, curve.threshold[indices].tolist(), values[indices].tolist(), colour)
        for colour, (legend, values) in enumerate(lines.items())
    ]
    threshold = study.calibration.classes[class_name].threshold
    markers = [(threshold, f"chosen: {threshold:g}")]
    return LinePlot("Validation metrics by threshold", "threshold", "", series, vertical_lines=markers)


def _plot_reliability(study: Study, class_name: str) -> LinePlot:
    candidates = study.candidates[class_name]
    counts, score_sums, true_positive_counts = (
        np.histogram(candidates.score, _SCORE_BIN_EDGES, weights=weights)[0]
        for weights in (None, candidates.score, candidates.is_true_positive.astype(np.float64))
    )
    valid = counts >= _MIN_BIN_COUNT
    score_grid = np.linspace(candidates.score.min(), candidates.score.max(), 60)
    fitted = calibrate_scores(study.calibration.classes[class_name].reliability, score_grid)
    observed = (
        (score_sums[valid] / counts[valid]).tolist(),
        (true_positive_counts[valid] / counts[valid]).tolist(),
    )
    series = [
        PlotSeries("uncalibrated", [0, 1], [0, 1], 5, "dashed"),
        PlotSeries("fitted", score_grid.tolist(), fitted.tolist(), 1),
        PlotSeries("observed on validation", *observed, 0, "dots"),
    ]
    return LinePlot("Reliability diagram", "score", "true-positive fraction", series)
