"""`skytally calibrate`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from skytally.cli.options import (
    FRACTION,
    PATH,
    POSITIVE,
    CommandCallback,
    FiniteFloatRange,
    apply_options,
    detector_options,
    json_option,
    label_format_option,
    match_centre_option,
    match_iou_option,
    unlisted_images_option,
)
from skytally.common.errors import InputError
from skytally.common.names import normalize_name
from skytally.detector.settings import DetectorSettings

if TYPE_CHECKING:
    from skytally.calibrate.objectives import Objective
    from skytally.calibrate.study import Study

_ALL_CLASSES_KEY = ""


def _build_objective_option(flag: str, number_type: FiniteFloatRange, help_text: str) -> CommandCallback:
    """Build an option that accepts one number for all classes, `person=0.9,car=0.7`, or both."""

    def parse_values(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, float]:
        entries = [entry.rpartition("=") for entry in text.split(",")] if text else []
        if len({normalize_name(name) for name, _, _ in entries}) < len(entries):
            raise click.BadParameter(f"{text} gives two numbers for one class; write decimals with a point")
        return {
            normalize_name(name): number_type.convert(value, option, context) for name, _, value in entries
        }

    return click.option(flag, metavar="X|CLASS=X,...", callback=parse_values, help=help_text)


_TARGET_RATIO = FiniteFloatRange(0, 1, min_open=True)
_OBJECTIVE_OPTIONS = (
    _build_objective_option("--target-recall", _TARGET_RATIO, "The minimum recall. [default: 0.9]"),
    _build_objective_option("--min-precision", _TARGET_RATIO, "Maximize recall at this minimum precision."),
    _build_objective_option(
        "--best-f", FiniteFloatRange(0.01, 100), "Maximize F-beta with this beta; 2 favours recall."
    ),
    _build_objective_option("--miss-cost", POSITIVE, "Minimize cost, with this cost per false negative."),
    click.option(
        "--false-alarm-cost",
        type=POSITIVE,
        help="The cost per false positive, with --miss-cost. [default: 1]",
    ),
    _build_objective_option(
        "--false-alerts-per-minute", FiniteFloatRange(0), "Maximize recall within this alert budget."
    ),
    click.option("--frames-per-s", type=POSITIVE, help="The detector's rate in flight, for that budget."),
)


def objective_options(command: CommandCallback) -> CommandCallback:
    """Add the objective options to `command`, and pass them to it as `objectives`, by class name."""

    @functools.wraps(command)
    def parse_objectives(false_alarm_cost: float | None, frames_per_s: float | None, **values: Any) -> Any:
        from skytally.calibrate.objectives import AlertBudget, BestF, LeastCost, PrecisionFloor, RecallTarget

        if values["false_alerts_per_minute"] and not frames_per_s:
            raise InputError("--false-alerts-per-minute needs --frames-per-s: the detector's rate in flight")
        if false_alarm_cost and not values["miss_cost"]:
            raise InputError("--false-alarm-cost needs --miss-cost")
        factories: dict[str, CommandCallback] = {
            "target_recall": RecallTarget,
            "min_precision": PrecisionFloor,
            "best_f": BestF,
            "miss_cost": functools.partial(LeastCost, false_alarm=false_alarm_cost or 1.0),
            "false_alerts_per_minute": functools.partial(AlertBudget, frames_per_s=frames_per_s or 0.0),
        }
        objectives: dict[str, Objective] = {}
        for option, factory in factories.items():
            for name, number in values.pop(option).items():
                if name in objectives:
                    raise InputError(
                        f"two objectives for {name or 'every class'}: "
                        f"{objectives[name]}, and {factory(number)}"
                    )
                objectives[name] = factory(number)
        return command(objectives=objectives, **values)

    return apply_options(parse_objectives, _OBJECTIVE_OPTIONS)


def build_objective_fields(objectives: dict[str, "Objective"]) -> dict[str, Any]:
    """Convert `objectives` to the corresponding fields of `CalibrateSettings`."""
    fields = {
        "class_objectives": {
            name: objective for name, objective in objectives.items() if name != _ALL_CLASSES_KEY
        }
    }
    return {**fields, "objective": objectives[_ALL_CLASSES_KEY]} if _ALL_CLASSES_KEY in objectives else fields


def parse_case_sensitive_names(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[str, ...]:
    """Parse the comma-separated names in `text`, preserving their case."""
    return tuple(name.strip() for name in (text or "").split(",") if name.strip())


@click.command()
@click.option("--labels", type=PATH, required=True, help="The labelled validation flights.")
@click.option("--images", type=PATH, help="The directory of their images.")
@label_format_option
@unlisted_images_option
@click.option(
    "--group-by", required=True, metavar="KEY", help="Identifies an image's flight, as for `split`."
)
@click.option(
    "--out",
    type=PATH,
    required=True,
    help="The calibration file. Its report and data card are written beside it.",
)
@click.option(
    "--flights", metavar="NAME,...", callback=parse_case_sensitive_names, help="Choose on these flights only."
)
@click.option(
    "--test-flights",
    metavar="NAME,...",
    callback=parse_case_sensitive_names,
    help="Hold these out, and score them once.",
)
@click.option("--test-labels", type=PATH, help="Test flights that are in a separate file.")
@click.option("--test-images", type=PATH, help="Their images, if not under --images.")
@click.option("--train-labels", type=PATH, help="The model's training labels, to reject an overlap.")
@objective_options
@click.option(
    "--margin", type=FRACTION, help="How far a flight's recall may fall below validation. [default: 0.12]"
)
@click.option(
    "--require-recall", type=FRACTION, help="The recall that a flight must have, instead of a margin."
)
@click.option(
    "--false-positive-factor",
    type=FiniteFloatRange(1),
    help="A flight may have this many times the validated false positives per frame. [default: 2]",
)
@click.option(
    "--max-false-positives-per-frame", type=FiniteFloatRange(0), help="That limit, instead of a factor."
)
@click.option(
    "--require-precision",
    type=FRACTION,
    help="Set that limit to the rate that gives this precision on the validation flights.",
)
@click.option(
    "--altitude-field", metavar="KEY", help="The image field with the altitude in metres above ground."
)
@match_iou_option
@match_centre_option
@detector_options
@json_option
def command(
    detector: DetectorSettings,
    objectives: dict[str, "Objective"],
    out: Path,
    match_iou: float | None,
    match_centre_px: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Choose each class's threshold on validation flights. Exits 1 if the objective cannot be met."""
    from skytally.calibrate.outputs import resolve_output_paths, save_study
    from skytally.calibrate.runner import calibrate
    from skytally.calibrate.settings import CalibrateSettings
    from skytally.cli import output
    from skytally.metrics.matcher import resolve_matching

    if not detector.model:
        raise InputError("give --model: an ONNX file, or `starter`")
    settings = CalibrateSettings(
        detector=detector,
        matching=resolve_matching(match_iou, match_centre_px),
        **build_objective_fields(objectives),
        **{name: value for name, value in options.items() if value is not None},
    )
    resolve_output_paths(out, settings)
    study = calibrate(settings, output.track_progress)
    paths = {kind: str(path) for kind, path in save_study(study, out).items()}
    if as_json:
        output.print_json(study.as_json() | {"files": paths})
    else:
        print_study(study)
    for note in study.notes:
        output.print_note(f"Note: {note}")
    output.print_note(f"Wrote {', '.join(paths.values())}")
    if study.coverage_warning:
        output.print_note(
            f"Warning: {study.coverage_warning} If you search for them, see --map and --classes."
        )


def print_study(study: "Study") -> None:
    """Print the metrics, cross-validation results, requirements and test verdict of `study`."""
    from skytally.cli.output import build_metrics_table, build_table, format_optional_number, stdout_console
    from skytally.metrics.requirement import get_false_positive_limit
    from skytally.reports.formatting import format_rate

    calibration = study.calibration
    stdout_console.print(
        f"Thresholds for {calibration.objective}. "
        f"Matching: {calibration.matching}; 95% confidence intervals.\n"
    )
    for partition in study.partitions:
        title = (
            f"{partition.role.capitalize()}: {partition.alerts.frame_count:,} frames of {partition.flights}"
        )
        stdout_console.print(build_metrics_table(partition.result.scores, title), "")
    cross_validation_rows = [
        (
            name,
            flight,
            f"{held_out.threshold:g}" + ("" if held_out.reached else " (objective not met)"),
            *map(format_optional_number, (held_out.recall, held_out.precision)),
            format_rate(held_out.false_positives_per_frame),
        )
        for name, flight_results in study.leave_one_out_results.items()
        for flight, held_out in flight_results.items()
    ]
    if cross_validation_rows:
        header = ("class", "held-out flight", "threshold", "recall", "precision", "FP/frame")
        stdout_console.print(build_table("Leave one flight out", header, cross_validation_rows), "")
    requirement_rows = [
        (
            name,
            format_optional_number(entry.required_recall),
            format_rate(get_false_positive_limit(calibration, name)),
        )
        for name, entry in calibration.classes.items()
    ]
    stdout_console.print(
        build_table("Required in flight", ("class", "min recall", "max FP/frame"), requirement_rows)
    )
    if (capacity := calibration.max_false_alerts_per_minute) is not None:
        stdout_console.print(f"Crew capacity: {capacity:g} false alerts a minute.")
    if result := study.test_verdict:
        stdout_console.print(f"\nOn the test flights: {result.verdict}. {result.reason}")
