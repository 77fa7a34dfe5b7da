"""The options of `run`. `preflight` shares them, so that it checks the flight's actual settings."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any, get_args

import click

from skytally.cli.link_options import add_link_options, add_pairing_options
from skytally.cli.options import (
    FRACTION,
    PATH,
    POSITIVE,
    CommandCallback,
    FiniteFloatRange,
    apply_options,
    detector_options,
    label_format_option,
    match_centre_option,
    match_iou_option,
    unlisted_images_option,
)
from skytally.cli.recording_options import add_recording_options
from skytally.onboard.settings import DEFAULT_INJECTION_FRACTION, SIMULATOR_SCENARIOS, RunSettings
from skytally.telemetry.settings import GimbalFrameSetting


def _parse_position(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([-+]?\d+(?:\.\d+)?)\s*,\s*([-+]?\d+(?:\.\d+)?)\s*", text)
    if not match or abs(float(match[1])) > 90 or abs(float(match[2])) > 180:
        raise click.BadParameter(
            f"expected LAT,LON in decimal degrees, such as 44.2706,-71.3033, got {text!r}"
        )
    return float(match[1]), float(match[2])


def _parse_frame_ranges(_: click.Context, __: click.Parameter, text: str | None) -> tuple[range, ...]:
    ranges: list[range] = []
    for item in () if text is None else text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})-(\d{1,9})\s*", item)
        min_frame = ranges[-1].stop if ranges else 1
        if not match or not min_frame <= int(match[1]) <= int(match[2]):
            raise click.BadParameter(
                f"expected FIRST-LAST with {min_frame} <= FIRST <= LAST, such as 1-20, got {item!r}"
            )
        ranges.append(range(int(match[1]), int(match[2]) + 1))
    return tuple(ranges)


_OPTIONS = (
    click.option(
        "--source",
        required=True,
        help="A video, a directory of videos or images, a camera, a stream, or `sim`.",
    ),
    detector_options,
    click.option("--calibration", type=PATH, help="Thresholds from `skytally calibrate`."),
    click.option("--threshold", type=FRACTION, help="Run uncalibrated, with this score threshold."),
    match_iou_option,
    match_centre_option,
    click.option(
        "--labels", type=PATH, help="Ground-truth labels of a recording, used instead of the crew's."
    ),
    label_format_option,
    unlisted_images_option,
    click.option(
        "--spot-checks", type=click.IntRange(1), help="Approximate number of spot checks in a recording."
    ),
    click.option(
        "--checks-per-minute",
        type=POSITIVE,
        default=2.0,
        show_default=True,
        help="Spot-check rate for a live source.",
    ),
    click.option(
        "--window-s",
        type=FiniteFloatRange(1),
        default=300.0,
        show_default=True,
        help="Duration of the window for recent metrics.",
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, help="Random seed of the sampler and the simulator."
    ),
    click.option("--paced", is_flag=True, help="Run the simulator in real time."),
    click.option("--crew", is_flag=True, help="Have the crew label the simulator's spot checks."),
    click.option("--sim-frames", type=click.IntRange(1), help="Number of frames to simulate."),
    click.option(
        "--sim-scenario",
        type=click.Choice(SIMULATOR_SCENARIOS),
        help="Targets in most frames, or a reference pass and then nearly empty ground. [default: dense]",
    ),
    click.option(
        "--sim-height-m",
        type=FiniteFloatRange(20, 200),
        help="The simulated aircraft's height above ground. [default: 70]",
    ),
    click.option(
        "--sim-origin",
        metavar="LAT,LON",
        callback=_parse_position,
        help="The south-west corner of the simulated search. [default: a steep part of --terrain]",
    ),
    click.option(
        "--sim-takeoff",
        metavar="LAT,LON",
        callback=_parse_position,
        help="The simulated take-off point. [default: --sim-origin]",
    ),
    click.option(
        "--reference-position",
        metavar="LAT,LON",
        callback=_parse_position,
        help="Where the reference subjects stand. Level flight over it starts a reference pass.",
    ),
    click.option(
        "--reference-frames",
        metavar="FIRST-LAST",
        callback=_parse_frame_ranges,
        help="The frames of a recording's reference pass, such as 1-20. Separate several passes by commas.",
    ),
    click.option(
        "--reuse-reference",
        metavar="FLIGHT",
        help="Reuse the reference pass in this flight directory, or with `last`, the latest in --log-dir.",
    ),
    click.option(
        "--injection-fraction",
        type=FiniteFloatRange(0.01, 0.5),
        default=DEFAULT_INJECTION_FRACTION,
        show_default=True,
        help="Injected frames per real frame, once there is a reference pass.",
    ),
    add_pairing_options,
    click.option("--drone", help="This aircraft's name. [default: the host name]"),
    click.option("--flight-id", help="The flight's ID. [default: a timestamp and a random suffix]"),
    click.option(
        "--log-dir", type=PATH, default=Path("flights"), show_default=True, help="Directory for flight logs."
    ),
    click.option("--key", type=PATH, help="The key that signs the log. It is created if missing."),
    add_link_options,
    click.option("--autopilot", help="A serial port or UDP address with MAVLink or NMEA."),
    click.option(
        "--hfov-deg",
        type=FiniteFloatRange(1, 170),
        help="The camera's horizontal field of view, to geolocate finds.",
    ),
    click.option(
        "--mount-pitch-deg",
        type=FiniteFloatRange(-90, 0),
        help="A fixed camera's pitch, or that of a recording without gimbal angles: -90 is straight down.",
    ),
    click.option(
        "--camera-delay-ms",
        type=FiniteFloatRange(0, 10_000),
        help="Latency from exposure to frame delivery. Without it, a find's radius allows for 0.5 s.",
    ),
    click.option("--camera-cert", type=PATH, help="The camera's own TLS certificate, as PEM, to trust it."),
    click.option(
        "--gimbal-id",
        type=click.IntRange(1, 255),
        help="The search camera's gimbal, if there are several: a mount number or a MAVLink component ID.",
    ),
    click.option(
        "--gimbal-frame",
        type=click.Choice(get_args(GimbalFrameSetting)),
        help="What the gimbal's angles are relative to. [default: from the firmware and its parameters]",
    ),
    click.option(
        "--camera-id",
        type=click.IntRange(0, 255),
        help="The camera whose zoom to follow: a camera number, a MAVLink component ID, or 0 for none.",
    ),
    click.option(
        "--max-zoom",
        type=FiniteFloatRange(1, 1000),
        help="The magnification at full zoom, for a camera that reports its zoom as a percentage.",
    ),
    click.option(
        "--mavlink-key", help="The autopilot's signing passphrase or hex key. Prefer SKYTALLY_MAVLINK_KEY."
    ),
    click.option(
        "--terrain", type=PATH, help="An elevation model: .hgt, GeoTIFF, .terrain, or a directory of them."
    ),
    click.option(
        "--takeoff-elevation-m",
        type=FiniteFloatRange(-500, 9000),
        help="The take-off point's elevation, if the telemetry gives no home position within --terrain.",
    ),
    click.option(
        "--max-slope-deg",
        type=FiniteFloatRange(0, 60),
        help="The steepest slope that error radii allow for where there is no terrain data. [default: 31]",
    ),
    add_recording_options,
    click.option("--upload-to", help="After landing, upload to this station URL, directory or s3:// bucket."),
    click.option("--token", help="The station's upload token."),
)


def add_run_options(command: CommandCallback) -> CommandCallback:
    """Add the run options to `command`, which receives them as one `settings` argument."""

    @functools.wraps(command)
    def invoke_with_settings(**values: Any) -> Any:
        setting_values = {field.name: values.pop(field.name) for field in dataclasses.fields(RunSettings)}
        return command(settings=RunSettings(**setting_values), **values)

    return apply_options(invoke_with_settings, _OPTIONS)
