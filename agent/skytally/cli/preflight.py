"""The `skytally preflight` command."""

import click

from skytally.cli.options import POSITIVE, FiniteFloatRange, json_option
from skytally.cli.run_options import add_run_options
from skytally.cli.signals import exit_without_finalization, restore_default_sigint
from skytally.onboard.settings import RunSettings

_RESULT_STYLES = {"go": "green", "caution": "yellow", "no-go": "bold red"}


@click.command()
@add_run_options
@click.option(
    "--min-frames-per-s", type=POSITIVE, default=2.0, show_default=True, help="A lower frame rate is a no-go."
)
@click.option(
    "--wait-s",
    type=POSITIVE,
    default=10.0,
    show_default=True,
    help="Timeout for each of the first frame, the GPS fix and the link.",
)
@click.option(
    "--model-wait-s",
    "model_timeout_s",
    type=POSITIVE,
    help="Timeout for loading the model, and for each inference. [default: 30, or 1200 with an accelerator]",
)
@click.option(
    "--search-height-m",
    type=FiniteFloatRange(5, 500),
    default=50.0,
    show_default=True,
    help="The height above ground for which the speed and lane spacing are stated.",
)
@json_option
@exit_without_finalization()
def command(
    settings: RunSettings,
    min_frames_per_s: float,
    wait_s: float,
    model_timeout_s: float | None,
    search_height_m: float,
    as_json: bool,
) -> None:
    """Check the aircraft with the settings of `run`. Exits 0 for go and 1 for no-go."""
    restore_default_sigint()
    from rich.text import Text

    from skytally.cli.output import print_json, stderr_console, stdout_console
    from skytally.onboard.preflight.runner import run_preflight_checks

    console, checks = stderr_console if as_json else stdout_console, []
    for check in run_preflight_checks(settings, min_frames_per_s, wait_s, model_timeout_s, search_height_m):
        checks.append(check)
        details = f"{check.name:12} {check.finding}" + (f" → {check.remedy}" if check.remedy else "")
        console.print(
            Text.assemble((f"{check.result.upper():8}", _RESULT_STYLES[check.result]), details),
            soft_wrap=True,
        )
    is_go = all(check.result != "no-go" for check in checks)
    caution_count = sum(check.result == "caution" for check in checks)
    caution_text = f", with cautions: {caution_count}" if caution_count else ""
    console.print(f"GO{caution_text}" if is_go else "NO-GO")
    if as_json:
        print_json({"go": is_go, "checks": checks})
    raise SystemExit(0 if is_go else 1)
