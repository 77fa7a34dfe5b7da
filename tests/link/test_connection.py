"""Reconnection and its logging, against a scripted broker."""

import logging
import socket
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from paho.mqtt.client import Client

from skytally.link.connection import create_drone_connection
from skytally.link.protocol import STATION_MESSAGE_KINDS
from skytally.link.settings import LinkSettings
from support.external_services import wait_until

CONNACK = b"\x20\x02\x00\x00"
TOPIC_COUNT = len(STATION_MESSAGE_KINDS)
DISCONNECT = b"\xe0\x00"
MALFORMED_SUBACK = b"\x90\x01\x00"
"""It ends within the message ID."""


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


@pytest.fixture
def connection(server, caplog):
    caplog.set_level(logging.DEBUG, "skytally.link")
    settings = LinkSettings(f"mqtt://heron:s3cret@127.0.0.1:{server.getsockname()[1]}")
    connection = create_drone_connection(settings, "heron")
    connection.start()
    yield connection
    connection.close(1.0)


@contextmanager
def accept_client(server):
    """Accept a client, acknowledge its CONNECT and SUBSCRIBE packets, and yield its socket."""
    client, _ = server.accept()
    with client:
        client.settimeout(60)
        client.recv(4096)
        client.sendall(CONNACK)
        subscribe = client.recv(4096)
        message_id = subscribe[3:5] if subscribe[1] & 0x80 else subscribe[2:4]  # after a variable length
        client.sendall(bytes([0x90, 2 + TOPIC_COUNT]) + message_id + bytes(TOPIC_COUNT))
        yield client


def test_malformed_packet_causes_a_reconnect_that_is_logged_without_the_password(server, connection, caplog):
    with accept_client(server) as client:
        wait_until(lambda: connection.connected)
        client.sendall(MALFORMED_SUBACK)
        with accept_client(server):
            wait_until(lambda: connection.connected and connection.connection_count == 2)
    assert any(record.levelno == logging.WARNING for record in caplog.records)
    assert "reconnected" in caplog.text and "s3cret" not in caplog.text


def test_exception_in_paho_causes_a_reconnect_and_is_logged_with_its_traceback(server, connection, caplog):
    with accept_client(server) as client:
        wait_until(lambda: connection.connected)
        with patch.object(Client, "loop_read", side_effect=ValueError("unparsable packet")):
            client.sendall(MALFORMED_SUBACK)
            wait_until(lambda: not connection.connected)
        with accept_client(server):
            wait_until(lambda: connection.connected)
    assert "ValueError: unparsable packet" in caplog.text


def test_close_sends_queued_messages_before_disconnecting(server, connection, caplog):
    with accept_client(server) as client:
        wait_until(lambda: connection.connected)
        connection.publish("skytally/heron/status", b"final")
        connection.close(60)
        assert b"".join(iter(lambda: client.recv(4096), b"")).endswith(b"final" + DISCONNECT)
    assert all(record.levelno < logging.WARNING for record in caplog.records)
