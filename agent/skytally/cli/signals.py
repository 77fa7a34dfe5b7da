"""Signal handling: SIGINT, SIGTERM and SIGHUP request a clean stop, which never waits for a slow thread."""

import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from skytally.common.errors import SkytallyError
from skytally.common.logging_setup import LISTENER_THREAD_NAME

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopFlag:
    """A boolean that signals set. It is not an Event, whose lock the interrupted code may hold."""

    _is_requested = False

    def is_requested(self) -> bool:
        """Return whether a stop has been requested."""
        return self._is_requested

    def install_signal_handlers(self) -> None:
        """Set this flag on SIGINT, SIGTERM and, unless it is ignored (as under nohup), SIGHUP."""
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, self._handle_signal)
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._handle_signal)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        # A second SIGINT or SIGTERM terminates the process. A second SIGHUP is ignored, because both the
        # kernel and the shell send one when a terminal closes.
        signal.signal(signal_number, signal.SIG_DFL if signal_number in _STOP_SIGNALS else signal.SIG_IGN)
        self._is_requested = True


def install_stop_flag() -> StopFlag:
    """Return a new flag with its signal handlers installed."""
    stop_flag = StopFlag()
    stop_flag.install_signal_handlers()
    return stop_flag


def restore_default_sigint() -> None:
    """Make Ctrl-C terminate the process immediately. Use only while there is no data to save.

    Python's own handler would wait for the model to load, which can take minutes.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def exit_without_finalization() -> Iterator[None]:
    """Skip interpreter finalization at exit if other threads are still running; keep the exit status.

    A thread that returns from the model or the camera during finalization would abort the process.
    """
    exit_status: object = None

    @atexit.register  # registered early, so that it runs after the flight log's final flush
    def exit_if_threads_remain() -> None:
        threads = [thread for thread in threading.enumerate() if thread.name != LISTENER_THREAD_NAME]
        if isinstance(exit_status, int) and len(threads) > 1:
            try:
                sys.stdout.flush()
            except OSError:
                logger.debug("Cannot flush standard output at exit", exc_info=True)
            os._exit(exit_status)

    try:
        yield
        exit_status = 0
    except (SkytallyError, SystemExit) as error:
        exit_status = error.code if isinstance(error, SystemExit) else error.exit_status
        raise
