"""A parser for the NMEA 0183 GGA and RMC sentences of a GPS receiver. No I/O and no clock.

A receiver reports altitude above sea level, not height above the ground, so its fixes have no height.
"""

import logging
import operator
import re
from contextlib import suppress
from datetime import datetime
from functools import reduce

from skytally.telemetry.time_series import TimeSeries
from skytally.telemetry.vehicle_state import MAX_FIX_AGE_S, GpsFix, VehicleState

logger = logging.getLogger(__name__)

_SENTENCE_PATTERN = re.compile(rb"\$([A-Z]{2}(?:GGA|RMC),[ -#%-)+-~]{0,150})\*([0-9A-Fa-f]{2})")
_MAX_SENTENCE_BYTES = 160
_POSITION_PATTERN = re.compile(r"(\d\d)([0-5]\d(?:\.\d+)?),([NS]),(\d{3})([0-5]\d(?:\.\d+)?),([EW])")
_ALTITUDE_PATTERN = re.compile(r"(\d+),[^,]*,(-?\d+(?:\.\d+)?),M")
_MIN_ALTITUDE_SATELLITES = 4
_VALID_GGA_QUALITIES = frozenset("12345")  # the others: no fix, dead reckoning, manual input and simulation
_INVALID_RMC_MODES = frozenset("NEMS")  # the same four cases


class NmeaParser:
    """Updates `vehicle` from a byte stream that may be split at any point and may contain other data."""

    def __init__(self, vehicle: VehicleState) -> None:
        self._vehicle = vehicle
        self._buffer = b""
        self._last_checksum_valid = True
        self._altitudes_m = TimeSeries[float](MAX_FIX_AGE_S)  # RMC sentences have none

    def feed_bytes(self, data: bytes, now_s: float) -> None:
        """Parse `data`, received at `now_s`. Sentences with an invalid checksum are discarded."""
        data, parsed_end = self._buffer + data, 0
        for sentence in _SENTENCE_PATTERN.finditer(data):
            body, parsed_end = sentence[1], sentence.end()
            is_checksum_valid = reduce(operator.xor, body) == int(sentence[2], 16)
            if is_checksum_valid:
                fields = body.decode().split(",") + [""] * 13  # older receivers send fewer fields
                self._handle_sentence(fields, now_s)
            elif self._last_checksum_valid:
                logger.debug("Discarding NMEA sentences with an invalid checksum, from %r", sentence[0])
            self._last_checksum_valid = is_checksum_valid
        self._buffer = data[parsed_end:][-_MAX_SENTENCE_BYTES:]

    def _handle_sentence(self, fields: list[str], now_s: float) -> None:
        self._vehicle.last_received_s = now_s
        fix = _parse_fix(fields)
        if fix and fields[0].endswith("GGA") and (altitude_m := _parse_altitude_m(fields)) is not None:
            self._altitudes_m.add_sample(now_s, altitude_m)
        self._vehicle.add_fix(now_s, fix and fix._replace(altitude_m=self._altitudes_m.get_value(now_s)))
        if fields[0].endswith("RMC"):
            with suppress(ValueError):  # expected: the date is empty until the receiver has acquired it
                utc = datetime.strptime(f"{fields[9]} {fields[1][:6]}Z", "%d%m%y %H%M%S%z")
                self._vehicle.set_utc(now_s, utc.timestamp())


def _parse_fix(fields: list[str]) -> GpsFix | None:
    """Return the position in a GGA or RMC sentence, or None unless it is a satellite measurement."""
    if fields[0].endswith("GGA"):
        is_valid, position_fields = fields[6] in _VALID_GGA_QUALITIES, fields[2:6]
    else:
        is_valid, position_fields = fields[2] == "A" and fields[12] not in _INVALID_RMC_MODES, fields[3:7]
    position = _POSITION_PATTERN.fullmatch(",".join(position_fields))
    if not (is_valid and position):
        return None
    return GpsFix(_parse_degrees(*position.group(1, 2, 3)), _parse_degrees(*position.group(4, 5, 6)))


def _parse_altitude_m(gga_fields: list[str]) -> float | None:
    """Return the altitude above sea level, or None if it is absent or too few satellites determine it."""
    match = _ALTITUDE_PATTERN.fullmatch(",".join(gga_fields[7:11]))
    return float(match[2]) if match and int(match[1]) >= _MIN_ALTITUDE_SATELLITES else None


def _parse_degrees(degrees: str, minutes: str, hemisphere: str) -> float:
    return (int(degrees) + float(minutes) / 60) * (-1 if hemisphere in "SW" else 1)
