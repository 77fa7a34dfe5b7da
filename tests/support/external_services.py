"""External programs, services and data. If one is missing, a test is skipped, or fails in CI."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SKYTALLY_COMMAND = [sys.executable, "-m", "skytally"]


def skip_or_fail_in_ci(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def require_shared_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        skip_or_fail_in_ci("needs the reference data in ../shared/data")
    return directory


def require_program(name):
    """Return the path of the executable `name`."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    return path or skip_or_fail_in_ci(f"needs the program {name}")


def find_free_port():
    with socket.socket() as tcp_socket:
        tcp_socket.bind(("127.0.0.1", 0))
        return tcp_socket.getsockname()[1]


def wait_until(condition, timeout_s=60):
    """Poll `condition` until its result is truthy, and return that result. Fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def is_port_listening(port):
    with socket.socket() as tcp_socket:
        return tcp_socket.connect_ex(("127.0.0.1", port)) == 0


def omit_overridden(defaults, options):
    """Return `defaults`, alternating flags and values, without the flags that `options` also gives."""
    pairs = zip(defaults[::2], defaults[1::2], strict=True)
    return [argument for pair in pairs if pair[0] not in options for argument in pair]


def run_skytally(*arguments, **options):
    """Run `skytally` in a subprocess and capture its output. `options` go to `subprocess.run`."""
    return subprocess.run(
        [*SKYTALLY_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


class MosquittoBroker:
    """A Mosquitto process on a free loopback port, with anonymous access."""

    def __init__(self, directory):
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.config = directory / "mosquitto.conf"
        self.config.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n")

    def start(self):
        self.process = subprocess.Popen(
            [require_program("mosquitto"), "-c", self.config], stderr=subprocess.DEVNULL
        )
        wait_until(lambda: is_port_listening(self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()
