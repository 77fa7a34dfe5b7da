"""The station's end of the pipes to `coverage_worker`."""

import logging
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple


class CoverageSnapshot(NamedTuple):
    """One consistent result."""

    view_json: bytes
    images: dict[str, bytes]
    """The PNG of each tile that the view lists, by name."""


class CoverageProcess:
    """A running worker. Only `kill` is thread-safe."""

    def __init__(self) -> None:
        command = [sys.executable, "-m", "skytally.ground.coverage_worker"]
        # In its own session, Ctrl-C does not reach it before the station has stopped.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def call_method(self, method_name: str, *arguments: object) -> Any:
        """Return the result of a method of `CoverageWorker`.

        Raises its `InputError`, or `ChildProcessError` if it fails otherwise or the process has ended.
        """
        calls, replies = self._process.stdin, self._process.stdout
        assert calls and replies
        try:
            pickle.dump((method_name, arguments), calls)
            calls.flush()
            result, failure, log_records = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ChildProcessError("its process has ended") from error
        for record in log_records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        if failure:
            raise failure
        return result

    def kill(self) -> None:
        """End the process, and so any call in progress. It stores nothing, so nothing is lost."""
        self._process.kill()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self.kill()
