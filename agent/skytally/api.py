"""The Python API: the functions behind `skytally evaluate`, `calibrate` and `coverage`.

They print nothing. Invalid input raises InputError, and an objective that cannot be met raises
CheckFailedError. Results are immutable and typed. A parameter that takes a sequence of names also accepts a
single name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from skytally.audit.settings import read_trusted_keys
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.calibrate import runner as calibrate_runner
from skytally.calibrate.objectives import (
    AlertBudget,
    BestF,
    LeastCost,
    Objective,
    PrecisionFloor,
    RecallTarget,
)
from skytally.calibrate.outputs import resolve_output_paths, save_study
from skytally.calibrate.settings import DEFAULT_MARGIN, CalibrateSettings
from skytally.calibrate.study import Study
from skytally.common.errors import CheckFailedError, InputError
from skytally.common.names import normalize_name
from skytally.coverage.result import DEFAULT_MIN_POD, CoverageResult
from skytally.datasets.reader import read_labels
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.detector.settings import DetectorSettings
from skytally.evaluate import comparison
from skytally.evaluate import runner as evaluate_runner
from skytally.evaluate.comparison import Comparison
from skytally.evaluate.result import Evaluation
from skytally.evaluate.settings import EvaluateSettings, ImageIdSource, PartitionName, ProtocolName
from skytally.schema.calibration import DEFAULT_FALSE_POSITIVE_FACTOR, Matching

__all__ = [
    "AlertBudget",
    "BestF",
    "CheckFailedError",
    "Comparison",
    "CoverageResult",
    "DetectorSettings",
    "Evaluation",
    "InputError",
    "LeastCost",
    "Matching",
    "PrecisionFloor",
    "RecallTarget",
    "Study",
    "calibrate",
    "compare",
    "compute_coverage",
    "evaluate",
    "read_labels",
]

Model = str | Path | DetectorSettings
Name = TypeVar("Name", bound=str)


def evaluate(
    labels: str | Path,
    detections: str | Path | None = None,
    *,
    model: Model = "",
    trust: str | Sequence[str] = (),
    images: str | Path | None = None,
    label_format: LabelFormat | None = None,
    unlisted_images: UnlistedImages | None = None,
    image_ids: ImageIdSource | None = None,
    first_class_id: int | None = None,
    threshold: float | None = None,
    calibration: str | Path | None = None,
    classes: Sequence[str] = (),
    class_map: Mapping[str, str] | None = None,
    matching: Matching | None = None,
    group_by: str | None = None,
    flights: Sequence[str] = (),
    part: PartitionName | None = None,
    slice_by: Sequence[str] = (),
    protocols: ProtocolName | Sequence[ProtocolName] = (),
    max_detections: int = EvaluateSettings.max_detections,
) -> Evaluation:
    """Score `detections` (a COCO results file or a flight directory), or `model`, against `labels`.

    Keywords correspond to the options of `skytally evaluate`. Raises InputError for invalid input.
    """
    settings = EvaluateSettings(
        labels=Path(labels),
        detections=_to_optional_path(detections),
        trust=_to_tuple(trust),
        detector=_build_detector_settings(model, classes, class_map),
        images=_to_optional_path(images),
        label_format=label_format,
        unlisted_images=unlisted_images,
        image_ids=image_ids,
        first_class_id=first_class_id,
        threshold=threshold,
        calibration=_to_optional_path(calibration),
        matching=matching,
        group_by=group_by,
        flights=_to_tuple(flights),
        part=part,
        slice_by=_to_tuple(slice_by),
        protocols=_to_tuple(protocols),
        max_detections=max_detections,
    )
    return evaluate_runner.evaluate(settings)


def compare(
    labels: str | Path,
    detections: tuple[str | Path, str | Path] | None = None,
    *,
    models: tuple[Model, Model] | None = None,
    trust: str | Sequence[str] = (),
    images: str | Path | None = None,
    unlisted_images: UnlistedImages | None = None,
    threshold: float | tuple[float | None, float | None] | None = None,
    calibration: str | Path | tuple[str | Path | None, str | Path | None] | None = None,
    classes: Sequence[str] = (),
    class_map: Mapping[str, str] | None = None,
    matching: Matching | None = None,
    group_by: str | None = None,
    flights: Sequence[str] = (),
    part: PartitionName | None = None,
    max_detections: int = EvaluateSettings.max_detections,
) -> Comparison:
    """Compare two `detections` or two `models`, each a pair of baseline and candidate, on `labels`.

    `threshold` and `calibration` are one value for both, or a pair. Raises InputError for invalid input.
    """
    if not any(isinstance(pair, tuple | list) for pair in (detections, models)):
        raise InputError("give detections or models as a pair: (baseline, candidate)")
    baseline, candidate = (
        EvaluateSettings(
            labels=Path(labels),
            detections=_to_optional_path(_select_from_pair(detections, index)),
            trust=_to_tuple(trust),
            detector=_build_detector_settings(_select_from_pair(models, index) or "", classes, class_map),
            images=_to_optional_path(images),
            unlisted_images=unlisted_images,
            threshold=_select_from_pair(threshold, index),
            calibration=_to_optional_path(_select_from_pair(calibration, index)),
            matching=matching,
            group_by=group_by,
            flights=_to_tuple(flights),
            part=part,
            max_detections=max_detections,
        )
        for index in range(2)
    )
    return comparison.compare(baseline, candidate)


def calibrate(
    model: Model,
    labels: str | Path,
    *,
    group_by: str,
    images: str | Path | None = None,
    label_format: LabelFormat | None = None,
    unlisted_images: UnlistedImages | None = None,
    aim: Objective | Mapping[str, Objective] = RecallTarget(),  # noqa: B008 (it is frozen)
    classes: Sequence[str] = (),
    class_map: Mapping[str, str] | None = None,
    matching: Matching = Matching(),  # noqa: B008
    flights: Sequence[str] = (),
    test_flights: Sequence[str] = (),
    test_labels: str | Path | None = None,
    train_labels: str | Path | None = None,
    margin: float = DEFAULT_MARGIN,
    false_positive_factor: float = DEFAULT_FALSE_POSITIVE_FACTOR,
    max_false_positives_per_frame: float | None = None,
    out: str | Path | None = None,
) -> Study:
    """Choose thresholds for `model` on the validation flights of `labels`.

    `aim` is one objective, or a mapping from class name to objective. With `out`, write the calibration to
    that path, with its data card and report. Raises CheckFailedError if an objective cannot be met.
    """
    settings = CalibrateSettings(
        detector=_build_detector_settings(model, classes, class_map),
        labels=Path(labels),
        group_by=group_by,
        images=_to_optional_path(images),
        flights=_to_tuple(flights),
        test_flights=_to_tuple(test_flights),
        test_labels=_to_optional_path(test_labels),
        train_labels=_to_optional_path(train_labels),
        objective=aim if isinstance(aim, Objective) else RecallTarget(),
        class_objectives={}
        if isinstance(aim, Objective)
        else {normalize_name(name): objective for name, objective in aim.items()},
        matching=matching,
        margin=margin,
        label_format=label_format,
        unlisted_images=unlisted_images,
        false_positive_factor=false_positive_factor,
        max_false_positives_per_frame=max_false_positives_per_frame,
    )
    if out:
        resolve_output_paths(Path(out), settings)
    study = calibrate_runner.calibrate(settings)
    if out:
        save_study(study, Path(out))
    return study


def compute_coverage(
    flights: str | Path | Sequence[str | Path],
    segments: str | Path | None = None,
    *,
    terrain: str | Path | None = None,
    canopy: str | Path | None = None,
    min_pod: float = DEFAULT_MIN_POD,
    trust: str | Sequence[str] = (),
    station: str | Path | None = None,
    token: str | None = None,
    out: str | Path | Sequence[str | Path] = (),
) -> CoverageResult:
    """Return the POD per segment and the gaps, as `skytally coverage` does. Needs the `ground` extra.

    `station` is a URL or a witness file. A log that fails verification raises nothing: it earns no POD, and
    its entry in `sorties` has a `no_pod_reason`.
    """
    from skytally.coverage.runner import CoverageSettings, run_coverage  # imports the extra's libraries

    settings = CoverageSettings(
        segments_path=_to_optional_path(segments),
        terrain_path=_to_optional_path(terrain),
        canopy_path=_to_optional_path(canopy),
        min_pod=min_pod,
        output_paths=_to_paths(out),
        trusted_keys=read_trusted_keys(_to_tuple(trust)),
    )
    evidence_source = StationEvidenceSource(str(station), token) if station else None
    return run_coverage(_to_paths(flights), settings, evidence_source)


def _to_paths(paths: str | Path | Sequence[str | Path]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))


def _select_from_pair(value: Any, index: int) -> Any:
    """Return element `index` of a pair, or a single `value` itself."""
    if not isinstance(value, tuple | list):
        return value
    if len(value) != 2:
        raise InputError(f"a comparison takes a baseline and a candidate, got {len(value)} values: {value}")
    return value[index]


def _to_tuple(names: Name | Sequence[Name]) -> tuple[Name, ...]:
    return cast(tuple[Name, ...], (names,) if isinstance(names, str) else tuple(names))


def _to_optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _build_detector_settings(
    model: Model, classes: Sequence[str], class_map: Mapping[str, str] | None
) -> DetectorSettings:
    settings = model if isinstance(model, DetectorSettings) else DetectorSettings(model=str(model))
    merged_class_map = {
        normalize_name(old): normalize_name(new)
        for old, new in {**settings.class_map, **(class_map or {})}.items()
    }
    return replace(
        settings,
        classes=tuple(map(normalize_name, _to_tuple(classes) or settings.classes)),
        class_map=merged_class_map,
    )
