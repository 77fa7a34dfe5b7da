"""MAVLink signing, against pymavlink's implementation in an autopilot that drops unsigned packets."""

import hashlib

import pytest

from skytally.common.errors import InputError
from skytally.telemetry.signing import derive_signing_key
from support.fake_autopilot import HOME, MavlinkEncoder
from support.fake_firmware import FakeFirmware, SimulatedLink

PASSPHRASE = "correct horse"
KEY = hashlib.sha256(PASSPHRASE.encode()).digest()


def create_link(passphrase=PASSPHRASE, signing_key=KEY):
    return SimulatedLink(FakeFirmware(parameters={"MNT1_TYPE": 0}, passphrase=passphrase), True, signing_key)


@pytest.mark.parametrize("secret", [PASSPHRASE, KEY.hex(), f" {KEY.hex().upper()}\n"])
def test_key_is_derived_from_passphrase_or_hexadecimal(secret):
    assert derive_signing_key(secret) == KEY


def test_blank_secret_raises_input_error():
    with pytest.raises(InputError, match="--mavlink-key is empty"):
        derive_signing_key(" ")


def test_text_is_accepted_without_clock_also_after_agent_restart():
    firmware = FakeFirmware(passphrase=PASSPHRASE)
    for text in ("first run", "second run"):
        link = SimulatedLink(firmware, True, KEY)
        assert link.advance_time().lat_deg == HOME[0]
        firmware.exchange_bytes(link.session.encode_status_text(text))
        assert firmware.accepted_messages[-1].text == text


def test_unsigned_and_replayed_positions_are_rejected():
    link = create_link()
    link.firmware.height_m = 20
    old_packets = link.firmware.exchange_bytes(b"")
    link.firmware.height_m = 100
    link.advance_time()
    link.session.feed_bytes(old_packets + MavlinkEncoder().encode_position(10, 10), link.now_s)
    pose = link.vehicle.get_pose(link.now_s)
    assert (pose.lat_deg, pose.height_m) == (HOME[0], 100)


def test_corrupt_timestamp_does_not_block_later_packets():
    link = create_link()
    packets = bytearray(link.firmware.exchange_bytes(b""))
    packets[-7] ^= 0x80
    link.session.feed_bytes(packets, 0)
    assert link.advance_time(1.5).aircraft is not None


@pytest.mark.parametrize(
    ("passphrase", "signing_key", "expected_fault"),
    [
        (PASSPHRASE, None, "ignores the agent"),
        (PASSPHRASE, bytes(32), "signatures are invalid"),
        (None, KEY, "are unsigned"),
    ],
)
def test_signing_mismatch_is_reported(passphrase, signing_key, expected_fault):
    link = create_link(passphrase, signing_key)
    link.advance_time(11)
    assert expected_fault in link.session.get_signing_fault(link.now_s)
