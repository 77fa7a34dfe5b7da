"""Options and parameter types that several commands share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from skytally.common.names import normalize_name
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.detector.settings import DetectorSettings

CommandCallback = Callable[..., Any]

PATH = click.Path(path_type=Path)


class FiniteFloatRange(click.FloatRange):
    """A finite number in a range. `click.FloatRange` accepts NaN, which no score would ever reach."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = float(super().convert(value, param, ctx))
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


FRACTION = FiniteFloatRange(0, 1)
POSITIVE = FiniteFloatRange(0, min_open=True)


def _parse_names(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[str, ...]:
    return tuple(normalize_name(name) for name in (text or "").split(",") if name.strip())


def _parse_class_map(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, str]:
    class_map: dict[str, str] = {}
    for entry in _parse_names(context, option, text):
        old_name, _, new_name = map(str.strip, entry.partition("="))
        if not old_name or not new_name:
            raise click.BadParameter(f"{entry!r} is not of the form OLD=NEW, such as swimmer=person")
        if class_map.setdefault(old_name, new_name) != new_name:
            raise click.BadParameter(
                f"{old_name!r} is renamed to both {class_map[old_name]!r} and {new_name!r}"
            )
    return class_map


canopy_units_option = click.option(
    "--canopy-units",
    type=click.Choice(("percent", "fraction")),
    help="The units of --canopy. [default: detected, if unambiguous]",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on standard output."
)
classes_option = click.option(
    "--classes", metavar="NAME,...", callback=_parse_names, help="Keep only these classes."
)
class_map_option = click.option(
    "--map",
    "class_map",
    metavar="OLD=NEW,...",
    callback=_parse_class_map,
    help="Rename classes, as in swimmer=person.",
)
label_format_option = click.option(
    "--label-format",
    type=click.Choice(get_args(LabelFormat), case_sensitive=False),
    metavar="FORMAT",
    help=f"The format of the labels: {', '.join(get_args(LabelFormat))}. [default: detected, if unambiguous]",
)
unlisted_images_option = click.option(
    "--unlisted-images",
    type=click.Choice(get_args(UnlistedImages), case_sensitive=False),
    help="How to treat images that the labels do not list. empty: they contain no object, so evaluate them. "
    "unchecked: the listed images were selected independently of their content.",
)
match_centre_option = click.option(
    "--match-centre-px", type=POSITIVE, help="Match by centre distance within this many pixels, not by IoU."
)
match_iou_option = click.option(
    "--match-iou",
    type=FiniteFloatRange(0, 1, min_open=True),
    help="The minimum IoU of a true positive. [default: 0.5]",
)

_DETECTOR_OPTIONS = (
    click.option("--model", metavar="FILE|starter", help="The ONNX detector."),
    classes_option,
    class_map_option,
    click.option("--family", help="The model family, if it cannot be detected from the file."),
    click.option(
        "--names", metavar="NAME,...", callback=_parse_names, help="Class names, if the model has none."
    ),
    click.option(
        "--provider",
        help="Execution provider: auto, cpu, cuda, tensorrt, openvino or openvino-native. [default: auto]",
    ),
    click.option("--floor", type=FRACTION, help="The minimum score of a candidate. [default: 0.01]"),
    click.option(
        "--nms-iou", type=FRACTION, help="The IoU threshold of non-maximum suppression. [default: 0.7]"
    ),
    click.option("--tile-px", type=click.IntRange(64), help="Detect on tiles of this size."),
    click.option(
        "--tile-overlap",
        type=FiniteFloatRange(0, 0.9),
        help="The fraction by which tiles overlap. [default: 0.2]",
    ),
    click.option(
        "--tile-layout",
        type=click.Choice(["fitted", "stepped"]),
        help="How tiles are positioned. [default: the calibration's, or fitted]",
    ),
    click.option("--whole-frame/--no-whole-frame", default=True, help="With tiles, also run the full frame."),
    click.option("--workers", type=click.IntRange(1, 64), help="Frames to process concurrently."),
    click.option("--threads", type=click.IntRange(1, 256), help="Inference threads per worker."),
)


def apply_options(
    command: CommandCallback, options: Sequence[Callable[[CommandCallback], CommandCallback]]
) -> CommandCallback:
    """Apply `options` to `command` as if they were stacked decorators, in the same order."""
    for option in reversed(options):
        command = option(command)
    return command


def pop_detector_settings(values: dict[str, Any]) -> DetectorSettings:
    """Remove the detector options from the parsed option `values`, and return them as settings."""
    fields = {field.name: values.pop(field.name) for field in dataclasses.fields(DetectorSettings)}
    overrides = {name: value for name, value in fields.items() if value is not None}
    return DetectorSettings(model=overrides.pop("model", ""), **overrides)


def detector_options(command: CommandCallback) -> CommandCallback:
    """Add the detector options to `command`, and pass them as one `DetectorSettings` keyword, `detector`.

    Each option's name must equal a field name of `DetectorSettings`. `model` is "" without `--model`.
    """

    @functools.wraps(command)
    def call_with_settings(**values: Any) -> Any:
        detector = pop_detector_settings(values)
        return command(detector=detector, **values)

    return apply_options(call_with_settings, _DETECTOR_OPTIONS)
