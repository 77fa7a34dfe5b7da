"""The `skytally run` command."""

import click

from skytally.cli.options import json_option
from skytally.cli.run_options import add_run_options
from skytally.cli.signals import StopFlag, exit_without_finalization, restore_default_sigint
from skytally.common.errors import CheckFailedError
from skytally.onboard.settings import RunSettings


@click.command()
@add_run_options
@json_option
def command(settings: RunSettings, as_json: bool) -> None:
    """Detect, log, score and publish a flight. A completed run exits 0 regardless of its verdict."""
    restore_default_sigint()
    from skytally.cli.flight_view import FlightView
    from skytally.onboard.runner import run_agent

    with exit_without_finalization():
        with FlightView() as view:
            stop_flag = StopFlag()
            flights = run_agent(
                settings, stop_flag.is_requested, view, on_loaded=stop_flag.install_signal_handlers
            )
        if as_json:
            view.print_flights_json(flights)
        else:
            view.print_flights(flights)
        for flight in flights:
            if flight.log_fault:
                raise CheckFailedError(f"{flight.directory}: the log is incomplete. {flight.log_fault}")
