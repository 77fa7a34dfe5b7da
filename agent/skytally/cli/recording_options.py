"""The options of `run` that select a recording's files and complete its telemetry."""

from typing import get_args

import click

from skytally.camera.settings import CAMERA_NAMES, Media
from skytally.cli.options import CommandCallback, FiniteFloatRange, apply_options
from skytally.telemetry.assumptions import AltitudeReference, CoordinateOrder

_OPTIONS = (
    click.option(
        "--looks",
        type=click.IntRange(1, 100),
        metavar="N",
        help="Process only enough of a recording to see each ground point N times. [default: every frame]",
    ),
    click.option(
        "--telemetry",
        metavar="PATH",
        help="A recording's .srt or .tlog file, or `none`. [default: the file beside it, or its metadata]",
    ),
    click.option(
        "--telemetry-offset-s",
        type=FiniteFloatRange(-86_400, 86_400),
        help="Seconds from the start of the telemetry to the recording's first frame.",
    ),
    click.option(
        "--coordinate-order",
        type=click.Choice(get_args(CoordinateOrder)),
        help="The order of the coordinates in a subtitle's GPS(…).",
    ),
    click.option(
        "--altitude-reference",
        type=click.Choice(get_args(AltitudeReference)),
        help="What a subtitle's `altitude` is measured from.",
    ),
    click.option(
        "--heading-deg",
        type=FiniteFloatRange(-180, 360),
        help="The camera's constant true heading, if a recording has none. [default: along the track]",
    ),
    click.option(
        "--forward-flight",
        is_flag=True,
        default=None,
        help="The camera always faced along the track. Applies to a recording that has no heading.",
    ),
    click.option(
        "--flight-height-m",
        type=FiniteFloatRange(2, 5000),
        help="The constant height above take-off, if a recording has none.",
    ),
    click.option(
        "--media", type=click.Choice(get_args(Media)), help="What to read in a directory that has both."
    ),
    click.option(
        "--camera-suffix",
        type=click.Choice(list(CAMERA_NAMES), case_sensitive=False),
        metavar="LETTER",
        help="A DJI directory's camera to read: T (thermal), W (wide), V (visible), Z (zoom), S (screen).",
    ),
)


def add_recording_options(command: CommandCallback) -> CommandCallback:
    """Add the recording options to `command`."""
    return apply_options(command, _OPTIONS)
