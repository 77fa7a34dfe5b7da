"""Operating system interfaces: board sensors, free disk space, systemd notifications and thread failures.

A reading that the system does not provide is None.
"""

import logging
import os
import platform
import re
import shutil
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skytally.common.errors import format_error

logger = logging.getLogger(__name__)

SYSFS_ROOT = Path("/sys")
_PI_THROTTLED_MASK = 0xF  # current under-voltage, frequency cap, throttling or soft temperature limit
_THROTTLING_DEVICE_TYPES = ("cpufreq", "devfreq")  # excludes fans, which are also cooling devices
_JETSON_CONSTANT_MILLIDEGREES = 100_000  # some Jetsons' power-management zone always reads exactly 100 °C

_failing_operations: set[str] = set()


def read_temperature_c(sysfs_root: Path = SYSFS_ROOT) -> float | None:
    """Return the temperature of the hottest thermal zone, in °C."""
    readings = [_read_integer(path) for path in sysfs_root.glob("class/thermal/thermal_zone*/temp")]
    return max(
        (reading / 1000 for reading in readings if reading and reading != _JETSON_CONSTANT_MILLIDEGREES),
        default=None,
    )


def is_throttled(sysfs_root: Path = SYSFS_ROOT) -> bool | None:
    """Return whether the board is currently reducing its clock frequency."""
    for path in sysfs_root.glob("devices/platform/soc*/soc*firmware/get_throttled"):
        if (flags := _read_integer(path, 16)) is not None:
            return bool(flags & _PI_THROTTLED_MASK)
    states = [
        _read_integer(device / "cur_state")
        for device in sysfs_root.glob("class/thermal/cooling_device*")
        if any(device_type in _read_text(device / "type") for device_type in _THROTTLING_DEVICE_TYPES)
    ]
    return any(states) if states else None


def read_board_name(sysfs_root: Path = SYSFS_ROOT) -> str:
    """Return the board's model from the device tree, or else the processor's."""
    board = _read_text(sysfs_root / "firmware/devicetree/base/model").strip("\0\n")
    processor = re.search(r"^model name\s*: (.+)", _read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return board or (processor[1] if processor else platform.machine())


def read_boot_id() -> str:
    """Return the kernel's boot ID, which changes at every reboot. It is empty on systems other than Linux."""
    return _read_text(Path("/proc/sys/kernel/random/boot_id")).strip()


def get_free_disk_mb(directory: Path) -> int | None:
    """Return the free space, in MiB, of the file system that contains `directory`."""
    with _log_os_error(f"measure the free space in {directory}", logging.WARNING):
        try:
            return shutil.disk_usage(directory).free >> 20
        except FileNotFoundError:  # the first flight creates the log directory
            return None
    return None


def notify_systemd(message: str) -> None:
    """Send an sd_notify `message` without blocking. Do nothing if NOTIFY_SOCKET is unset."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # No retry is needed: if notifications stop, systemd restarts the agent.
    with (
        _log_os_error("notify systemd", logging.WARNING),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket,
    ):
        notify_socket.setblocking(False)
        notify_socket.sendto(message.encode(), address)


@contextmanager
def capture_thread_failures() -> Iterator[list[str]]:
    """Yield a list that receives one message for each thread that ends with an uncaught exception."""
    failures: list[str] = []
    previous_hook = threading.excepthook

    def record_failure(args: threading.ExceptHookArgs) -> None:
        name = args.thread.name if args.thread else "unnamed"
        failures.append(f"The agent's {name} thread died: {format_error(args.exc_value)}")
        previous_hook(args)  # logs or prints the traceback

    threading.excepthook = record_failure
    try:
        yield failures
    finally:
        threading.excepthook = previous_hook


@contextmanager
def _log_os_error(operation: str, level: int) -> Iterator[None]:
    """Suppress an OSError. Log it at `level` unless the previous attempt at `operation` also failed."""
    try:
        yield
    except OSError:
        if operation not in _failing_operations:
            _failing_operations.add(operation)
            logger.log(level, "Cannot %s", operation, exc_info=True)
    else:
        _failing_operations.discard(operation)


def _read_text(path: Path) -> str:
    """Return the content of the kernel file `path`, or an empty string if it is unavailable."""
    with _log_os_error(f"read {path}", logging.DEBUG):
        # A powered-down sensor returns EAGAIN, for which read_bytes() returns None.
        return (path.read_bytes() or b"").decode()
    return ""


def _read_integer(path: Path, base: int = 10) -> int | None:
    try:
        return int(_read_text(path), base)
    except ValueError:  # an unavailable sensor reads as an empty string
        return None
