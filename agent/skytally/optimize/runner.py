"""Run `skytally optimize`: sample frames, search the variants, and write the fastest model.

The written file has either passed the accuracy gate or holds the original graph.
"""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from skytally.calibrate.runner import calibrate
from skytally.calibrate.settings import CalibrateSettings
from skytally.common.errors import InputError
from skytally.common.files import write_atomic
from skytally.common.names import format_names
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.detector.calibration_file import check_pipeline, resolve_pipeline
from skytally.detector.detector import Detector
from skytally.optimize.accuracy_gate import MIN_OBJECT_COUNT, AccuracyGate
from skytally.optimize.benchmark import CandidateBenchmark, TrialResult
from skytally.optimize.frame_sample import sample_frames
from skytally.optimize.search import VariantSearch, tune_workers
from skytally.optimize.settings import OptimizeSettings
from skytally.optimize.transforms import ModelTransformer

logger = logging.getLogger(__name__)


class OptimizationReport(Struct, kw_only=True):
    """The result of `optimize_model`. The field names are the keys of the `--json` output."""

    out: str
    speedup: float
    """Throughput of the detector alone, relative to the original file in Skytally."""
    kept: TrialResult
    trials: list[TrialResult]
    skipped: dict[str, str]
    """The reason why each transform did not apply, keyed by transform name."""
    against: str
    """What served as the ground truth."""
    unproven: list[str]
    """The classes for which the original has too few true positives to verify the accuracy."""
    threshold: float
    """The lowest class threshold at which the metrics of `trials` are reported."""
    thresholds: dict[str, list[float]]
    """The checked thresholds of each class. The metrics of `trials` are for the first."""
    quantised_on_frames: int
    checked_on_frames: int
    workers: int
    threads: int
    notes: list[str]


def optimize_model(
    settings: OptimizeSettings,
    progress: ProgressCallback = ignore_progress,
    calibration_settings: CalibrateSettings | None = None,
) -> OptimizationReport:
    """Write to `settings.out` the fastest variant of the model that loses at most `settings.max_loss`.

    `calibration_settings` are those with which the result will be calibrated. Unless `settings` give the
    thresholds, the original is calibrated with them first, which raises CheckFailedError if it cannot meet
    the objective. Raises InputError, without writing, if the model, source, labels or output are invalid.
    """
    pipeline = resolve_pipeline(settings.detector, settings.calibration, settings.threshold)
    settings = replace(settings, detector=pipeline.detector)
    original = Detector(settings.detector)
    _validate_model_and_output(settings, original)
    calibration = pipeline.calibration
    if calibration and settings.calibration:
        check_pipeline(calibration, original)
    elif calibration_settings and settings.threshold is None:
        calibration = calibrate(
            replace(calibration_settings, detector=settings.detector), progress
        ).calibration
    known_thresholds = (
        {name: entry.threshold for name, entry in calibration.classes.items()} if calibration else {}
    )
    if settings.threshold is not None:
        known_thresholds = dict.fromkeys(original.classes, settings.threshold)
    with tempfile.TemporaryDirectory() as directory:
        sample = sample_frames(settings, original, Path(directory), progress)
        benchmark = CandidateBenchmark(
            settings, original, known_thresholds, sample, Path(directory), progress
        )
        search = VariantSearch(ModelTransformer(original, sample), benchmark)
        best = tune_workers(search.find_best_candidate(), benchmark, settings)
    write_atomic(settings.out, best.to_bytes())
    logger.info("Wrote %s with transforms %s", settings.out, best.transform_names)
    operating_points = benchmark.thresholds.operating_points
    return OptimizationReport(
        out=str(settings.out),
        speedup=round((benchmark.best_trial.frames_per_s or 0) / (benchmark.trials[0].frames_per_s or 1), 2),
        kept=benchmark.best_trial,
        trials=benchmark.trials,
        skipped=search.skipped_transforms,
        against="labels" if settings.labels else "the original's detections",
        unproven=benchmark.gate.unverified_classes,
        threshold=min(operating_points[0].values()),
        thresholds={
            name: list(dict.fromkeys(point[name] for point in operating_points)) for name in original.classes
        },
        quantised_on_frames=len(sample.quantization_frames),
        checked_on_frames=len(sample.validation_frames),
        workers=best.metadata.workers or 1,
        threads=best.metadata.threads or 1,
        notes=[
            *original.notes,
            *sample.notes,
            *benchmark.thresholds.notes,
            *_collect_sample_size_warnings(benchmark.gate),
        ],
    )


def _validate_model_and_output(settings: OptimizeSettings, original: Detector) -> None:
    output_path, model_path = settings.out, original.session.file.path
    if original.session.file.optimization:
        raise InputError(f"{model_path}: already optimised; give --model the original file")
    if output_path.is_dir() or output_path.suffix.lower() != ".onnx":
        raise InputError(f"{output_path}: give --out the name of an ONNX file, such as fast.onnx")
    if output_path.resolve() == model_path.resolve():
        raise InputError(
            f"{output_path}: is the original, which would be overwritten; give --out another name"
        )


def _collect_sample_size_warnings(gate: AccuracyGate) -> list[str]:
    if not gate.has_enough_true_positives:
        return [
            f"Accuracy is not verified: that needs {MIN_OBJECT_COUNT} detected objects, and the original "
            f"found {gate.baseline.overall.found} in these frames. The camera shape and int8 transforms, "
            "which give most of the speedup, were not tried: give a --source with more target objects."
        ]
    if classes := gate.unverified_classes:
        return [
            f"Accuracy is not verified for classes with fewer than {MIN_OBJECT_COUNT} detected objects in "
            f"these frames: {format_names(classes)}."
        ]
    return []
