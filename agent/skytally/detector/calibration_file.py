"""Read and validate a calibration file, merge it into detector settings, and check it against a detector."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from skytally.common.errors import InputError
from skytally.common.files import read_text
from skytally.common.names import normalize_name
from skytally.detector import starter
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.schema.calibration import CALIBRATION_FORMAT, Calibration, ClassCalibration

if TYPE_CHECKING:  # reading a calibration must not load ONNX Runtime
    from skytally.detector.detector import Detector

MAX_CALIBRATION_BYTES = 16 << 20
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,12})?(?:e[+-][0-9]{2})?"
_ALERT_BUDGET = re.compile(
    rf"the best recall within ({_NUMBER}) false alerts a minute at ({_NUMBER}) frames a"
)


class _CalibrationFormatHeader(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class ResolvedPipeline:
    """Detector settings with a calibration, a threshold or neither, not yet checked against the model."""

    detector: DetectorSettings
    calibration: Calibration | None
    threshold: float | None


def resolve_pipeline(
    detector: DetectorSettings, calibration_path: Path | None, threshold: float | None
) -> ResolvedPipeline:
    """Merge `threshold`, or the calibration at `calibration_path`, into `detector`.

    - With neither, the starter model uses its bundled calibration.
    - A threshold lowers `floor` to itself, so that no candidate above the threshold is dropped.
    - A calibration supplies the default classes, class map and tile layout; `detector` overrides them.

    Raises InputError if both are set, or if the calibration is invalid.
    """
    if threshold is not None:
        if calibration_path:
            raise InputError(
                f"give --calibration ({calibration_path}) or --threshold ({threshold:g}), not both"
            )
        return ResolvedPipeline(replace(detector, floor=min(detector.floor, threshold)), None, threshold)
    if not calibration_path and detector.model != STARTER:
        return ResolvedPipeline(detector, None, None)
    calibration = read_calibration(calibration_path or starter.get_calibration_path())
    detector = replace(
        detector,
        classes=detector.classes or tuple(calibration.classes),
        class_map={**calibration.class_map, **detector.class_map},
    )
    if tiling := calibration.pipeline.tiling:
        detector = replace(detector, tile_layout=detector.tile_layout or tiling.layout)
    return ResolvedPipeline(detector, calibration, None)


def read_calibration(path: Path) -> Calibration:
    """Read the calibration at `path`, with normalized class names. Raises InputError if it is invalid."""
    text = read_text(path, MAX_CALIBRATION_BYTES)
    try:
        version = msgspec.json.decode(text, type=_CalibrationFormatHeader).format
        if version != CALIBRATION_FORMAT:
            raise InputError(f"{path}: calibration format {version}; this version reads {CALIBRATION_FORMAT}")
        calibration = msgspec.json.decode(text, type=Calibration)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a calibration file: {error}") from error
    if message := _find_calibration_error(calibration):
        raise InputError(f"{path}: {message}")
    classes = {normalize_name(name): entry for name, entry in calibration.classes.items()}
    capacity = calibration.max_false_alerts_per_minute
    if capacity is None and all(entry.max_false_positives_per_frame is None for entry in classes.values()):
        capacity = _parse_crew_capacity(calibration.objective)
    return msgspec.structs.replace(calibration, classes=classes, max_false_alerts_per_minute=capacity)


def _parse_crew_capacity(objective: str) -> float | None:
    """Migrate a file from version 0.2, which states its alert budgets only in the `objective` sentence."""
    budgets = set(_ALERT_BUDGET.findall(objective))
    return sum(float(per_minute) for per_minute, _ in budgets) if budgets else None


def check_pipeline(calibration: Calibration, detector: "Detector") -> None:
    """Raise InputError if the pipeline of `detector` differs from that of `calibration`."""
    if differences := detector.pipeline.describe_differences(calibration.pipeline):
        raise InputError(
            f"{detector.name} with these settings is not the pipeline that was calibrated: "
            f"{'; '.join(differences)}. Use the calibrated model and settings, or calibrate again"
        )


def _find_calibration_error(calibration: Calibration) -> str:
    """Describe the first invalid value in `calibration`, or return "" if it is valid."""
    matching, min_score = calibration.matching, calibration.pipeline.floor
    if not calibration.classes:
        return "classes must not be empty"
    if len({normalize_name(name) for name in calibration.classes}) < len(calibration.classes):
        return f"classes must be distinct ignoring case, got {list(calibration.classes)}"
    if matching.limit <= 0 or (matching.by == "iou" and matching.limit > 1):
        return f"matching.limit must be above 0, and at most 1 for IoU, got {matching.limit:g}"
    if not 0 <= min_score <= 1:
        return f"pipeline.floor must be between 0 and 1, got {min_score:g}"
    if calibration.false_positive_factor < 1:
        return f"false_positive_factor must be at least 1, got {calibration.false_positive_factor:g}"
    if (capacity := calibration.max_false_alerts_per_minute) is not None and capacity < 0:
        return f"max_false_alerts_per_minute must be at least 0, got {capacity:g}"
    if calibration.frames < 1:
        return f"frames must be at least 1, got {calibration.frames}"
    errors = (
        f"class {name!r}: {message}"
        for name, entry in calibration.classes.items()
        if (message := _find_class_error(entry, min_score))
    )
    return next(errors, "")


def _find_class_error(entry: ClassCalibration, min_score: float) -> str:
    """Describe the first invalid value in `entry`, or return "" if it is valid."""
    if not min_score <= entry.threshold <= 1:
        return f"threshold must be between pipeline.floor ({min_score:g}) and 1, got {entry.threshold:g}"
    ratios = {"required_precision": [entry.required_precision], "required_recall": [entry.required_recall]}
    for name in ("precision", "recall", "mean_iou"):
        ratios[name] = [value for value in msgspec.structs.astuple(getattr(entry, name)) if value is not None]
    for name, values in ratios.items():
        if invalid := [value for value in values if not 0 <= value <= 1]:
            return f"{name} must be between 0 and 1, got {invalid[0]:g}"
    rates = {
        "false_positives_per_frame": msgspec.structs.astuple(entry.false_positives_per_frame),
        "max_false_positives_per_frame": (entry.max_false_positives_per_frame,),
    }
    for name, numbers in rates.items():
        if negative := [number for number in numbers if number is not None and number < 0]:
            return f"{name} must be at least 0, got {negative[0]:g}"
    if entry.reliability.unseen_per_object < 0:
        return f"unseen_per_object must be at least 0, got {entry.reliability.unseen_per_object:g}"
    if entry.objects < 0:
        return f"objects must be at least 0, got {entry.objects}"
    sizes_px = [size_bin.size_px for size_bin in entry.recall_by_size]
    if sizes_px != sorted(sizes_px) or min(sizes_px, default=0) < 0:
        return f"recall_by_size must have ascending size_px of at least 0, got {sizes_px}"
    for size_bin in entry.recall_by_size:
        if not 0 <= size_bin.found <= size_bin.total or not size_bin.total:
            return f"recall_by_size needs 0 ≤ found ≤ total and total ≥ 1, got {size_bin}"
    return ""
