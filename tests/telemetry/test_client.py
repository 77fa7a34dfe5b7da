"""Tests over real transports: a pseudo-terminal and loopback UDP."""

import logging
import socket
import time
from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest
import serial
from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.common.errors import InputError
from skytally.onboard.arming import ArmingStateMachine
from skytally.telemetry import client as client_module
from skytally.telemetry.client import AutopilotClient
from support.external_services import find_free_port, wait_until
from support.fake_autopilot import (
    HOME,
    FakeSerialAutopilot,
    MavlinkEncoder,
    decode_messages,
    read_tlog_packets,
)
from support.fake_firmware import PX4, FakeFirmware


@pytest.fixture
def start_client():
    with ExitStack() as stack:

        def create_and_start(connection_string, **options) -> AutopilotClient:
            client = stack.enter_context(closing(AutopilotClient(str(connection_string), **options)))
            client.start()
            return client

        yield create_and_start


@pytest.fixture
def fake_autopilot(tmp_path):
    with FakeSerialAutopilot(tmp_path) as fake_autopilot:
        yield fake_autopilot


@pytest.fixture
def udp_socket():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as peer_socket:
        peer_socket.bind(("127.0.0.1", 0))
        peer_socket.settimeout(60)
        yield peer_socket


def get_position(client: AutopilotClient):
    pose = client.get_pose(time.monotonic())
    return pose.lat_deg, pose.lon_deg


def test_copter_log_over_serial_gives_seven_flights(data, fake_autopilot: FakeSerialAutopilot, start_client):
    client = start_client(fake_autopilot.path)
    wait_until(fake_autopilot.get_received_messages)
    fake_autopilot.armed = None
    log = b"".join(
        packet for _, packet in read_tlog_packets(data / "telemetry" / "ardupilot_copter_2015.tlog")
    )
    fake_autopilot.send_bytes(log)
    fake_autopilot.armed = False
    wait_until(lambda: get_position(client) == HOME)
    arming = ArmingStateMachine(client, time.monotonic())
    assert list(iter(lambda: arming.poll_transition(time.monotonic()), None)) == ["begin", "end"] * 7


def test_vtol_log_over_udp_gives_one_flight(data, udp_socket, start_client):
    address = ("127.0.0.1", find_free_port())
    client = start_client(f"udp:127.0.0.1:{address[1]}")
    packets = [
        packet for _, packet in read_tlog_packets(data / "telemetry" / "ardupilot_vtol_sitl_2018.tlog")
    ]
    wait_until(
        lambda: udp_socket.sendto(MavlinkEncoder().encode_heartbeat(), address) and client.armed is False
    )
    for lat_deg, start in enumerate(range(0, len(packets), 1000), 1):
        # UDP drops unread datagrams, so each batch ends with a sentinel position to wait for.
        sentinel = MavlinkEncoder().encode_gps_status(3) + MavlinkEncoder().encode_position(lat_deg, 0)
        udp_socket.sendto(b"".join(packets[start : start + 1000]) + sentinel, address)
        wait_until(lambda: get_position(client) == (lat_deg, 0))  # noqa: B023
    assert (client.flights_armed, client.armed) == (1, False)
    assert decode_messages(udp_socket.recv(4096))[0].get_srcComponent() == 191


def test_udpout_client_sends_first_heartbeat(udp_socket, start_client):
    client = start_client(f"udpout:127.0.0.1:{udp_socket.getsockname()[1]}")
    first_packet, client_address = udp_socket.recvfrom(4096)
    assert decode_messages(first_packet)[0].get_type() == "HEARTBEAT"
    udp_socket.sendto(MavlinkEncoder().encode_heartbeat(armed=True), client_address)
    wait_until(lambda: client.armed)


@pytest.mark.parametrize(
    ("receiver", "last_position"),
    [
        ("quectel-l76k", (47 + 39.71870 / 60, -122 - 19.58353 / 60)),
        ("ublox-neo-m9n", (38 + 6.63006 / 60, -122 - 37.61538 / 60)),
        ("ublox-zed-f9p", (-45 - 52.65393 / 60, 170 + 30.00670 / 60)),
    ],
)
def test_gps_receiver_provides_positions_and_is_sent_nothing(
    data, tmp_path, start_client, receiver, last_position
):
    log = (data / "telemetry" / f"{receiver}-nmea.log").read_bytes()
    with FakeSerialAutopilot(tmp_path, armed=None) as fake_autopilot:
        client = start_client(fake_autopilot.path)
        wait_until(lambda: fake_autopilot.send_bytes(log) or client.state == "fix")
        wait_until(lambda: get_position(client) == pytest.approx(last_position, abs=1e-7))
    assert (client.armed, fake_autopilot.get_received_messages()) == (None, [])


def test_disconnection_sets_fault_and_keeps_armed_state(fake_autopilot: FakeSerialAutopilot, start_client):
    fake_autopilot.armed = True
    client = start_client(fake_autopilot.path)
    wait_until(lambda: client.state == "fix")
    fake_autopilot.disconnect_port()
    wait_until(lambda: client.state == "silent" and "No such file" in client.fault)
    assert (client.armed, get_position(client)) == (True, (None, None))
    fake_autopilot.connect_port()
    wait_until(lambda: client.state == "fix")
    assert (client.flights_armed, client.fault) == (1, "")


def test_locked_port_is_reported_in_fault(fake_autopilot: FakeSerialAutopilot, start_client):
    first = start_client(fake_autopilot.path)
    wait_until(lambda: first.state == "fix")
    second = start_client(fake_autopilot.path)
    assert "another program has the port open" in wait_until(lambda: second.fault)


def test_client_sends_only_heartbeats_status_text_and_read_requests(
    fake_autopilot: FakeSerialAutopilot, start_client
):
    client: AutopilotClient = start_client(f"{fake_autopilot.path}:57600")
    client.send_status_text("FIND 46.50000,8.00000 person")
    assert wait_until(fake_autopilot.get_status_texts) == ["FIND 46.50000,8.00000 person"]
    wait_until(lambda: fake_autopilot.get_received_messages("PARAM_REQUEST_READ"))
    assert {message.get_type() for message in fake_autopilot.get_received_messages()} == {
        "HEARTBEAT",
        "STATUSTEXT",
        "COMMAND_LONG",
        "PARAM_REQUEST_READ",
    }
    assert {message.command for message in fake_autopilot.get_received_messages("COMMAND_LONG")} == {
        dialect.MAV_CMD_SET_MESSAGE_INTERVAL
    }


@pytest.mark.parametrize(
    "connection_string", ["ttyACM0", "tcp:127.0.0.1:5760", "udp:14550", "udp:127.0.0.1:70000"]
)
def test_invalid_connection_string_raises_input_error_with_examples(connection_string):
    with pytest.raises(InputError, match="/dev/ttyACM0"):
        AutopilotClient(connection_string)


def test_repeated_fault_is_logged_once_and_recovery_is_logged(tmp_path, start_client, caplog, monkeypatch):
    monkeypatch.setattr(client_module, "RECONNECT_DELAY_S", 0.01)
    caplog.set_level(logging.INFO, client_module.logger.name)
    open_port = Mock(wraps=serial.Serial)
    monkeypatch.setattr(serial, "Serial", open_port)
    fake_autopilot = FakeSerialAutopilot(tmp_path)
    client = start_client(fake_autopilot.path)
    wait_until(lambda: open_port.call_count > 3)
    with fake_autopilot:
        wait_until(lambda: client.state == "fix")
        fault, recovery = (record for record in caplog.records if record.name == client_module.logger.name)
    assert (fault.levelname, recovery.levelname) == ("WARNING", "INFO")
    assert "No such file" in fault.message
    assert fault.exc_info


def test_px4_usb_port_that_waits_for_heartbeat_is_started(tmp_path, start_client):
    with FakeSerialAutopilot(tmp_path, firmware=FakeFirmware(PX4, waits_for_heartbeat=True)) as autopilot:
        client = start_client(autopilot.path)
        wait_until(lambda: get_position(client) == HOME)


def test_restarted_udpout_client_receives_from_px4_that_keeps_first_peer(udp_socket, start_client):
    connection_string = f"udpout:127.0.0.1:{udp_socket.getsockname()[1]}"
    first_client = start_client(connection_string)
    _, first_peer = udp_socket.recvfrom(4096)
    first_client.close()
    wait_until(lambda: not first_client._thread.is_alive())
    client = start_client(connection_string)
    wait_until(
        lambda: udp_socket.sendto(MavlinkEncoder().encode_heartbeat(True), first_peer) and client.armed
    )


def test_wrong_signing_key_is_reported_without_secret(tmp_path, start_client, caplog):
    caplog.set_level(logging.DEBUG)
    with FakeSerialAutopilot(tmp_path, firmware=FakeFirmware(passphrase="correct horse")) as autopilot:
        client = start_client(autopilot.path, signing_secret="hunter2")
        assert "signatures are invalid" in wait_until(lambda: client.fault)
    assert (client.state, "hunter2" in client.fault + caplog.text) == ("silent", False)


def test_find_has_severity_that_qgroundcontrol_pops_up(fake_autopilot, start_client):
    start_client(fake_autopilot.path).send_status_text("FIND 46.50000,8.00000 person")
    (message,) = wait_until(lambda: fake_autopilot.get_received_messages("STATUSTEXT"))
    assert message.severity == dialect.MAV_SEVERITY_ERROR
