"""Entry point of `skytally run`: opens every component, runs the agent, and closes them in reverse order."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from skytally.onboard.agent import Agent, FlightResult, ReportCallback
from skytally.onboard.maintenance import MaintenanceWorker
from skytally.onboard.run_context import RunContext, create_autopilot, open_run_context
from skytally.onboard.settings import RunSettings
from skytally.onboard.system import capture_thread_failures

LINK_SHUTDOWN_TIMEOUT_S = 5.0
"""The time that the link has to deliver pending messages after the log is sealed."""
LINK_STOP_REQUEST_TIMEOUT_S = 0.5
"""Replaces LINK_SHUTDOWN_TIMEOUT_S after a stop request."""


class RunObserver(Protocol):
    """Displays the progress of a run."""

    def begin_run(self, context: RunContext) -> ReportCallback:
        """Handle the end of start-up, and return the callback that receives each report."""

    def show_note(self, text: str) -> None: ...


def run_agent(
    settings: RunSettings,
    is_stop_requested: Callable[[], bool],
    observer: RunObserver,
    on_loaded: Callable[[], None] = lambda: None,
) -> list[FlightResult]:
    """Run until the source ends or `is_stop_requested` returns True, and return each flight's result.

    `on_loaded` is called once the source and the model are open; killing the process earlier loses no data.
    Raises InputError for invalid settings or input files.
    """
    with ExitStack() as exit_stack:
        thread_failures = exit_stack.enter_context(capture_thread_failures())
        context = open_run_context(settings, exit_stack)
        on_loaded()
        maintenance = MaintenanceWorker(settings, is_stop_requested, observer.show_note)
        autopilot = create_autopilot(settings)
        uplink = None
        if settings.link:
            from skytally.link.uplink import Uplink  # deferred: it loads the MQTT client and TLS

            uplink = Uplink(settings.link, context.header.drone, settings.log_dir)

        maintenance.start()
        exit_stack.callback(maintenance.close)
        if autopilot:
            autopilot.start()
            exit_stack.callback(autopilot.close)
        if uplink:
            uplink.start()
            exit_stack.callback(
                lambda: uplink.close(
                    LINK_STOP_REQUEST_TIMEOUT_S if is_stop_requested() else LINK_SHUTDOWN_TIMEOUT_S
                )
            )
        on_report = observer.begin_run(context)
        agent = Agent(context, maintenance, uplink, autopilot, thread_failures, on_report, observer.show_note)
        return agent.run(is_stop_requested)
