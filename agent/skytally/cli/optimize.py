"""The `skytally optimize` command."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skytally.cli.calibrate import (
    build_objective_fields,
    objective_options,
    parse_case_sensitive_names,
    print_study,
)
from skytally.cli.options import (
    FRACTION,
    PATH,
    FiniteFloatRange,
    detector_options,
    json_option,
    label_format_option,
)
from skytally.common.errors import InputError, SkytallyError
from skytally.common.names import format_names
from skytally.detector.settings import DetectorSettings
from skytally.optimize.settings import OptimizeSettings

if TYPE_CHECKING:
    from skytally.calibrate.objectives import Objective
    from skytally.calibrate.settings import CalibrateSettings
    from skytally.optimize.runner import OptimizationReport


@click.command()
@click.option("--source", required=True, help="A video, image directory or camera with target objects.")
@click.option("--out", type=PATH, required=True, help="The ONNX file to write.")
@click.option("--labels", type=PATH, help="The source's labels. [default: compare with the original]")
@label_format_option
@click.option("--frames", type=click.IntRange(2), help="Use at most this many frames. [default: 240]")
@click.option(
    "--threshold",
    type=FiniteFloatRange(0, 1, min_open=True),
    help="Check accuracy at this flight threshold. [default: from a calibration or the labels]",
)
@click.option(
    "--calibration", type=PATH, help="Check accuracy at the thresholds of the original's calibration."
)
@click.option("--max-loss", type=FRACTION, help="Maximum decrease in AP50 or recall. [default: 0.01]")
@click.option("--group-by", metavar="KEY", help="Calibrate the result too; KEY names an image's flight.")
@click.option(
    "--flights",
    metavar="NAME,...",
    callback=parse_case_sensitive_names,
    help="Calibrate on these flights only.",
)
@objective_options
@detector_options
@json_option
def command(
    detector: DetectorSettings,
    objectives: dict[str, "Objective"],
    group_by: str | None,
    flights: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Make a model faster for this camera and machine, and verify its accuracy.

    The result needs its own thresholds. With --labels and --group-by it is calibrated in the same step.
    """
    from skytally.cli import output
    from skytally.optimize.runner import optimize_model

    if not detector.model:
        raise InputError("give --model: an ONNX file, or `starter`")
    explicit_options = {name: value for name, value in options.items() if value is not None}
    settings = OptimizeSettings(detector=detector, **explicit_options)
    calibration_settings = _build_calibration_settings(settings, group_by, flights, objectives)
    report = optimize_model(settings, output.track_progress, calibration_settings)
    if not as_json:
        _print_report(report)
    for note in report.notes:
        output.print_note(f"Note: {note}")
    output.print_note(f"Wrote {settings.out}")
    calibration = None
    if calibration_settings:
        calibration = _calibrate_optimized_model(calibration_settings, settings.out, as_json)
    else:
        output.print_note(
            f"The original's thresholds do not apply to it. Next: skytally calibrate --model {settings.out} …"
        )
    if as_json:
        import msgspec

        output.print_json(msgspec.structs.asdict(report) | {"calibration": calibration})


def _build_calibration_settings(
    settings: OptimizeSettings,
    group_by: str | None,
    flights: tuple[str, ...],
    objectives: dict[str, "Objective"],
) -> "CalibrateSettings | None":
    """Return the settings for calibrating the optimized model, or None if no option requests that.

    Validates the labels and output paths, so that InputError is raised before the slow optimization.
    """
    from skytally.calibrate.outputs import resolve_output_paths
    from skytally.calibrate.partitions import read_flights
    from skytally.calibrate.settings import CalibrateSettings

    if not (group_by or objectives or flights):
        return None
    if not (group_by and settings.labels and Path(settings.source).is_dir()):
        raise InputError(
            "to calibrate the result, give --group-by, --labels and their image directory as --source"
        )
    calibration_settings = CalibrateSettings(
        detector=replace(settings.detector, model=str(settings.out)),
        labels=settings.labels,
        label_format=settings.label_format,
        images=Path(settings.source),
        group_by=group_by,
        flights=flights,
        **build_objective_fields(objectives),
    )
    read_flights(calibration_settings, dict(settings.detector.class_map))
    resolve_output_paths(settings.out.with_suffix(".json"), calibration_settings)
    return calibration_settings


def _calibrate_optimized_model(
    settings: "CalibrateSettings", model_path: Path, as_json: bool
) -> dict[str, Any]:
    """Write the calibration files beside `model_path`, and return the `calibration` value of `--json`."""
    from skytally.calibrate.outputs import save_study
    from skytally.calibrate.runner import calibrate
    from skytally.cli import output

    try:
        study = calibrate(settings, output.track_progress)
    except SkytallyError as error:
        raise type(error)(f"{model_path} is written, but not calibrated: {error}") from error
    paths = {kind: str(path) for kind, path in save_study(study, model_path.with_suffix(".json")).items()}
    if not as_json:
        print_study(study)
    for note in study.notes:
        output.print_note(f"Note: {note}")
    output.print_note(f"Wrote {', '.join(paths.values())}")
    return study.as_json() | {"files": paths}


def _print_report(report: "OptimizationReport") -> None:
    from skytally.cli.output import build_table, format_optional_number, stdout_console

    rows = [
        (
            ", ".join(trial.levers) or "original",
            trial.provider,
            format_optional_number(trial.frames_per_s, 1),
            format_optional_number(trial.accuracy.ap50 if trial.accuracy else None, 3),
            format_optional_number(trial.accuracy.recall if trial.accuracy else None, 3),
            "KEPT" if trial is report.kept else trial.rejected or "slower",
        )
        for trial in report.trials
    ]
    object_count = report.trials[0].accuracy.objects if report.trials[0].accuracy else 0
    title = f"Against {report.against}: {object_count:,} objects in {report.checked_on_frames} frames"
    stdout_console.print(build_table(title, ("tried", "provider", "frames/s", "AP50", "recall", ""), rows))
    thresholds = [
        f"{name} {'/'.join(f'{value:g}' for value in values)}" for name, values in report.thresholds.items()
    ]
    stdout_console.print(f"Thresholds checked: {format_names(thresholds)}.")
    for transform_name, reason in report.skipped.items():
        stdout_console.print(f"No {transform_name}: {reason}.")
    stdout_console.print(
        f"\nThe detector is {report.speedup:.1f}× as fast. Workers: {report.workers}, threads each: "
        f"{report.threads}.\n"
    )
