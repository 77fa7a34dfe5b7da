import operator
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.telemetry.nmea import NmeaParser
from skytally.telemetry.vehicle_state import VehicleState


def encode_sentence(body):
    return f"${body}*{reduce(operator.xor, body.encode()):02X}\r\n".encode()


SOUTH_WEST_GGA = encode_sentence("GPGGA,120000,3330.0000,S,07045.0000,W,1,08,0.9,545.4,M,46.9,M,,")


def parse_chunks(*chunks):
    vehicle = VehicleState()
    parser = NmeaParser(vehicle)
    for chunk in chunks:
        parser.feed_bytes(chunk, 1)
    return vehicle


@given(noise=st.binary(max_size=400), split_index=st.integers(0, len(SOUTH_WEST_GGA)))
def test_gga_position_is_converted_to_degrees_without_height(noise, split_index):
    pose = parse_chunks(noise + SOUTH_WEST_GGA[:split_index], SOUTH_WEST_GGA[split_index:]).get_pose(1)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m) == (-33.5, -70.75, None)


@pytest.mark.parametrize(
    "body",
    [
        "GPGGA,120001,,,,,0,00,,,M,,M,,",
        "GPGGA,120001,3330.0000,S,07045.0000,W,6,00,,,M,,M,,",
        "GPGGA,120001,0000.0000,N,00000.0000,E,1,08,,,M,,M,,",
        "GPRMC,120001,V,3330.0000,S,07045.0000,W,,,010125,,",
        "GNRMC,120001,A,3330.0000,S,07045.0000,W,,,010125,,,E",
        "GPGGA,",
    ],
)
def test_invalid_or_estimated_fix_invalidates_previous_fix(body):
    vehicle = parse_chunks(SOUTH_WEST_GGA, encode_sentence(body))
    assert (vehicle.get_status(1), vehicle.get_pose(1).no_position) == ("no fix", "no GPS fix")


def test_sentence_with_invalid_checksum_is_discarded():
    assert parse_chunks(SOUTH_WEST_GGA.replace(b"3330", b"3430")).get_status(1) == "silent"


@pytest.mark.parametrize(
    ("status", "date", "utc_s"), [("A", "010125", 1_735_732_801), ("V", "060180", None), ("A", "", None)]
)
def test_rmc_time_is_accepted_only_with_fix(status, date, utc_s):
    assert (
        parse_chunks(
            encode_sentence(f"GPRMC,120001.00,{status},3330.0000,S,07045.0000,W,,,{date},,")
        ).get_utc_s(1)
        == utc_s
    )
