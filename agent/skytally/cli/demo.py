"""The `skytally demo` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from skytally.cli.options import PATH, json_option
from skytally.cli.signals import exit_without_finalization, install_stop_flag
from skytally.common.errors import CheckFailedError
from skytally.onboard.settings import SIMULATOR_SCENARIOS

if TYPE_CHECKING:
    from skytally.coverage.result import CoverageResult
    from skytally.schema.summary import Summary


@click.command()
@click.option("--browser/--no-browser", default=True, help="Open the page, and serve it until Ctrl-C.")
@click.option(
    "--out",
    type=PATH,
    help="Output directory for the flight, station and report. [default: a new temporary directory]",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Random seed of the simulated search area.")
@click.option(
    "--sim-frames",
    type=click.IntRange(1),
    help="Number of frames to simulate, at 30 frames/s. [default: 3600, or 1800 if dense]",
)
@click.option(
    "--sim-scenario",
    type=click.Choice(SIMULATOR_SCENARIOS),
    default="search",
    show_default=True,
    help="Targets in most frames, or a reference pass and then nearly empty ground.",
)
@json_option
@exit_without_finalization()
def command(
    browser: bool, out: Path | None, seed: int, sim_frames: int | None, sim_scenario: str, as_json: bool
) -> None:
    """Fly a simulated search with the ground station, audit it, and show where to fly again."""
    import tempfile
    import threading
    import time
    import webbrowser

    from skytally.cli import output
    from skytally.cli.flight_view import FlightView
    from skytally.demo.runner import FRAME_COUNTS, DemoRunner
    from skytally.demo.segments import write_demo_segments
    from skytally.ground.settings import StationSettings
    from skytally.ground.station import Station

    output_directory = out or Path(tempfile.mkdtemp(prefix="skytally-demo-"))
    stop_flag = install_stop_flag()
    frame_count, segments_path = (
        sim_frames or FRAME_COUNTS[sim_scenario],
        output_directory / "segments.geojson",
    )
    write_demo_segments(segments_path, frame_count, sim_scenario)
    settings = StationSettings(output_directory / "station", port=0, broker_port=0, segments=segments_path)
    with Station(settings) as station:
        output.print_note(f"Page:   {station.url}\nBroker: {station.broker_url}\nFiles:  {output_directory}")
        output.print_note(
            "The flight is simulated. A simulated crew answers alerts and labels frames until you do."
        )
        if browser:  # a text-mode browser blocks its caller, which would block the flight
            threading.Thread(target=webbrowser.open, args=(station.url,), daemon=True).start()
        runner = DemoRunner(station, output_directory, seed, frame_count, sim_scenario)
        with FlightView() as view:
            flight = runner.run_flight(stop_flag.is_requested, view)
        audit = runner.upload_and_audit(flight)
        if as_json:
            output.print_json(audit)
        else:
            output.stdout_console.print(
                "Uploaded to the station, and audited there:", *audit.statement, sep="\n  "
            )
        output.print_note(f"Log:    {flight.directory}\nReport: {runner.report_path}")
        if not audit.passed:
            raise CheckFailedError(f"{flight.directory}: the audit failed, with integrity {audit.integrity}")
        coverage = runner.compute_coverage(flight)
        output.print_note(f"Wrote {' and '.join(map(str, runner.coverage_paths))}.")
        if not as_json:
            _print_outcome(flight.summary, coverage)
        if browser and not stop_flag.is_requested():
            output.print_note(f"The page stays open at {station.url} until you press Ctrl-C.")
            while not stop_flag.is_requested():
                time.sleep(0.2)


def _print_outcome(summary: "Summary", coverage: "CoverageResult") -> None:
    """Print the last verdict, the segment table and the largest gap.

    The whole flight's metrics are left to the report: they average over ground of two kinds.
    """
    from skytally.cli.coverage import print_coverage
    from skytally.cli.output import stdout_console
    from skytally.coverage.formatting import format_area, format_cause, format_percent

    lines = (
        "The route crosses cool farmland, and then sunlit woodland with hot boulders.",
        f"At landing, {summary.verdict.upper()}: {summary.reason}",
        summary.reference.advice,
    )
    stdout_console.print("", *filter(None, lines), "", sep="\n")
    print_coverage(coverage)
    if coverage.gaps:
        gap = coverage.gaps[0]
        stdout_console.print(
            f"\nFly again first: gap 1 in segment {gap.segment}, {format_area(gap.area_m2)} with a POD of "
            f"{format_percent(gap.pod)} ({format_cause(gap.cause)}).",
            style="bold",
        )
