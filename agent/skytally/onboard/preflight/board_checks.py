"""Checks of the link, the disk, the signing key, the clock and the temperature."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator

from skytally.common import clock
from skytally.common.errors import InputError
from skytally.flightlog.keys import get_public_key_hex, load_or_create_key
from skytally.link.connection import probe_link
from skytally.onboard import system
from skytally.onboard.preflight.result import PreflightResult, report_error
from skytally.onboard.run_context import get_drone_name
from skytally.onboard.settings import RunSettings
from skytally.telemetry.client import AutopilotClient

logger = logging.getLogger(__name__)

MIN_FREE_DISK_MB = 1024
MAX_TEMPERATURE_C = 75.0  # a Raspberry Pi throttles from 80 °C, and inference will add heat
MAX_CLOCK_ERROR_S = 5.0
MIN_VALID_UTC_S = 1_798_761_600  # 2027-01-01, before the first release
GPS_ROLLOVER_PERIOD_S = 1024 * 7 * 86_400


def check_link(settings: RunSettings, timeout_s: float) -> Iterator[PreflightResult]:
    if settings.link is None:
        yield PreflightResult("broker", "caution", "none: the crew will get no alerts", "Give --broker.")
        return
    response = probe_link(settings.link, get_drone_name(settings), timeout_s)
    if response.is_access_denied:
        remedy = "Set --drone to the user name that it logs in with, or allow its topics in the broker's ACL."
        yield PreflightResult("broker", "no-go", response.fault, remedy)
        return
    if not response.is_broker_reachable:
        remedy = "Check the radio, the address and the password."
        yield PreflightResult("broker", "no-go", response.fault, remedy)
        return
    yield PreflightResult("broker", "go", f"{settings.link.address} is reachable")
    if response.is_station_reachable:
        yield PreflightResult("station", "go", "reachable")
    else:
        yield PreflightResult("station", "no-go", response.fault, "Start `skytally ground` on this broker.")


def check_disk(settings: RunSettings) -> PreflightResult:
    directory = settings.log_dir
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as test_file:
            test_file.write(bytes(4096))
    except OSError as error:
        logger.debug("The disk check failed", exc_info=True)
        remedy = "Check the storage card and the directory's permissions."
        return PreflightResult("disk", "no-go", f"cannot write {directory}: {error.strerror}", remedy)
    free_mb = system.get_free_disk_mb(directory) or 0
    finding = f"{free_mb / 1024:.1f} GB free in {directory}"
    if free_mb < MIN_FREE_DISK_MB:
        remedy = "Run `skytally upload`, so that old flights can be deleted."
        return PreflightResult("disk", "no-go", finding, remedy)
    return PreflightResult("disk", "go", finding)


def check_signing_key(settings: RunSettings) -> PreflightResult:
    try:
        return PreflightResult("key", "go", get_public_key_hex(load_or_create_key(settings.key)))
    except InputError as error:
        return report_error("key", error, "Set --key to a file that this user can read or create.")


def check_system_clock(settings: RunSettings, autopilot: AutopilotClient | None) -> PreflightResult:
    gps_utc_s = autopilot.get_utc_s(time.monotonic()) if autopilot else None
    return check_clock(clock.get_utc_s(), gps_utc_s, f"the GPS receiver on {settings.autopilot}")


def check_clock(system_utc_s: float, gps_utc_s: float | None, receiver_name: str) -> PreflightResult:
    """Compare the system clock with GPS time. A remedy never sets the clock back: the receiver may be wrong.

    GPS broadcasts the week number modulo 1,024, so old firmware reports a date that is off by a multiple of
    19.6 years. Its time is otherwise correct, and still verifies the clock.
    """
    finding, is_plausible = clock.format_utc(system_utc_s), system_utc_s >= MIN_VALID_UTC_S
    remedy = "Set the time, or the log's timestamps will be wrong."
    if gps_utc_s is None:
        if not is_plausible:
            return PreflightResult("clock", "no-go", f"{finding} is in the past", remedy)
        finding = f"{finding}, unverified: no GPS time"
        return PreflightResult("clock", "caution", finding, "Compare it with another clock.")
    offset_s, gps_text = gps_utc_s - system_utc_s, clock.format_utc(gps_utc_s)
    is_time_equal = abs(math.remainder(offset_s, GPS_ROLLOVER_PERIOD_S)) <= MAX_CLOCK_ERROR_S
    if gps_utc_s < MIN_VALID_UTC_S or (is_plausible and is_time_equal and abs(offset_s) > MAX_CLOCK_ERROR_S):
        fault = f"{receiver_name} reports {gps_text}, as after a GPS week rollover"
        firmware_remedy = "Update the receiver's firmware."
        if is_plausible and is_time_equal:
            finding = f"{finding} is correct, but {fault}"
            return PreflightResult("clock", "caution", finding, firmware_remedy)
        remedy = f"{firmware_remedy} Verify this computer's time against another clock."
        return PreflightResult("clock", "no-go", f"{finding} could not be verified: {fault}", remedy)
    if abs(offset_s) <= MAX_CLOCK_ERROR_S:
        return PreflightResult("clock", "go", f"{finding}, which matches GPS time")
    if offset_s > 0:
        remedy += f" Try: sudo date --set={offset_s:+.0f}seconds"
    else:
        remedy = "Compare both with another clock, and correct the one that is wrong."
    return PreflightResult("clock", "no-go", f"{finding}, but {receiver_name} reports {gps_text}", remedy)


def check_temperature() -> PreflightResult:
    temperature_c, remedy = system.read_temperature_c(), "Shade it, and check the fan and the power supply."
    if system.is_throttled():
        return PreflightResult("temperature", "no-go", "the board is throttling", remedy)
    if temperature_c is None:
        return PreflightResult("temperature", "caution", "this computer does not report it")
    if temperature_c > MAX_TEMPERATURE_C:
        finding = f"{temperature_c:.0f} °C, above the maximum {MAX_TEMPERATURE_C:.0f} °C"
        return PreflightResult("temperature", "no-go", finding, remedy)
    return PreflightResult("temperature", "go", f"{temperature_c:.0f} °C")
