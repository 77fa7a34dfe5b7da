"""`skytally evaluate`."""

from typing import Any, get_args

import click

from skytally.cli.audit_options import trust_option
from skytally.cli.calibrate import parse_case_sensitive_names
from skytally.cli.options import (
    FRACTION,
    PATH,
    detector_options,
    json_option,
    label_format_option,
    match_centre_option,
    match_iou_option,
    pop_detector_settings,
    unlisted_images_option,
)
from skytally.cli.repeated_options import FIRST_VALUES_KEY, PairedOptionsCommand
from skytally.evaluate.settings import (
    DEFAULT_THRESHOLD,
    EvaluateSettings,
    ImageIdSource,
    PartitionName,
    ProtocolName,
)

_PER_DETECTOR_FLAGS = (
    "--calibration",
    "--threshold",
    "--family",
    "--names",
    "--image-ids",
    "--first-class-id",
    "--provider",
    "--floor",
    "--nms-iou",
    "--tile-px",
    "--tile-overlap",
)


@click.command(
    cls=PairedOptionsCommand, trigger_flags=("--model", "--detections"), paired_flags=_PER_DETECTOR_FLAGS
)
@click.option("--labels", type=PATH, required=True, help="A label file or directory, in any known format.")
@click.option(
    "--detections", type=PATH, help="A COCO results file or a flight directory, instead of --model."
)
@trust_option
@click.option("--images", type=PATH, help="The directory of the images.")
@label_format_option
@unlisted_images_option
@click.option(
    "--image-ids",
    type=click.Choice(get_args(ImageIdSource), case_sensitive=False),
    help="Whether a results file's image_id is the labels' id or the file stem. [default: detected]",
)
@click.option(
    "--first-class-id",
    type=click.IntRange(0),
    help="A results file's category_id for the first class: 1 for Ultralytics. [default: detected]",
)
@click.option(
    "--threshold",
    type=FRACTION,
    help=f"Count detections that score this or more. [default: the calibration's, or {DEFAULT_THRESHOLD}]",
)
@click.option("--calibration", type=PATH, help="Take the thresholds from this file, and give a verdict.")
@click.option("--group-by", metavar="KEY", help="Identifies an image's flight, for confidence intervals.")
@click.option(
    "--flights", metavar="NAME,...", callback=parse_case_sensitive_names, help="Score these flights only."
)
@click.option(
    "--part",
    type=click.Choice(get_args(PartitionName)),
    help="The partition to score. [default: val]",
)
@click.option(
    "--slice-by", metavar="KEY", multiple=True, help="Also score each value of a field. Repeatable."
)
@click.option(
    "--protocol",
    "protocols",
    type=click.Choice(get_args(ProtocolName), case_sensitive=False),
    multiple=True,
    help="Also score by this protocol. Repeatable.",
)
@click.option(
    "--max-detections",
    type=click.IntRange(10),
    default=EvaluateSettings.max_detections,
    show_default=True,
    help="The limit per class and frame, for AP and AR.",
)
@match_iou_option
@match_centre_option
@detector_options
@json_option
def command(**options: Any) -> None:
    """Score detections or a model against labels. Exits 0 regardless of the metrics.

    Give --model or --detections twice to compare a baseline (the first) with a candidate. --calibration,
    --threshold and the model's options then apply to both, or can be given twice, in the same order.
    """
    from skytally.cli import output
    from skytally.cli.comparison_view import print_comparison
    from skytally.cli.evaluate_view import print_evaluation
    from skytally.evaluate.comparison import Comparison, compare
    from skytally.evaluate.result import Evaluation
    from skytally.evaluate.runner import evaluate

    settings = _build_settings(**options)
    result: Comparison | Evaluation
    if baseline_options := click.get_current_context().meta.get(FIRST_VALUES_KEY):
        baseline_detector = pop_detector_settings(baseline_options)
        baseline_settings = _build_settings(detector=baseline_detector, **baseline_options)
        result = compare(baseline_settings, settings, output.track_progress)
    else:
        result = evaluate(settings, output.track_progress)
    if options["as_json"]:
        output.print_json(result)
    elif isinstance(result, Comparison):
        print_comparison(result)
    else:
        print_evaluation(result)
    for note in result.notes:
        output.print_note(f"Note: {note}")


def _build_settings(
    match_iou: float | None, match_centre_px: float | None, as_json: bool, **options: Any
) -> EvaluateSettings:
    from skytally.metrics.matcher import resolve_matching

    matching = resolve_matching(match_iou, match_centre_px) if match_iou or match_centre_px else None
    return EvaluateSettings(matching=matching, **options)
