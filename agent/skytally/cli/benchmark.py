"""The `skytally benchmark` command."""

import click

from skytally.cli.options import POSITIVE, json_option
from skytally.cli.run_options import add_run_options
from skytally.cli.signals import exit_without_finalization
from skytally.onboard.settings import RunSettings


@click.command()
@add_run_options
@click.option("--duration-s", type=POSITIVE, default=60.0, show_default=True, help="How long to run.")
@json_option
@exit_without_finalization()
def command(settings: RunSettings, duration_s: float, as_json: bool) -> None:
    """Measure a run with the settings of `run`, and print a report to share. Nothing is sent or kept."""
    from skytally.cli.output import print_json, print_note
    from skytally.onboard.board_benchmark import measure_board

    print_note(f"Measuring for up to {duration_s:g} s.")
    report = measure_board(settings, duration_s)
    if as_json:
        print_json(report)
        return
    tiles = f", tiles of {report.tile_px} px" if report.tile_px else ""
    temperature = "unknown" if report.max_temperature_c is None else f"{report.max_temperature_c:.0f} °C"
    rows = {
        "board": f"{report.board}, {report.cores} cores, {report.memory_mb:,} MB",
        "system": report.system,
        "versions": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        "model": f"{report.model_sha256[:12]} on {report.provider}: {report.preprocessing}{tiles}",
        "source": f"{report.source}, {report.frame_size[0]}×{report.frame_size[1]}",
        "frames/s": f"{report.frames_per_s:g} over {report.duration_s:g} s; "
        f"{report.first_third_frames_per_s:g} in the first third, "
        f"{report.last_third_frames_per_s:g} in the last",
        "peak memory": f"{report.peak_memory_mb} MB",
        "temperature": temperature + (", throttled" if report.throttled else ""),
    }
    for name, value in rows.items():
        click.echo(f"{name:12} {value}")
