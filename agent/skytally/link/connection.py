"""An MQTT connection that reconnects automatically, for drone and station, and a connectivity probe.

- Every message uses QoS 0 in a clean session. A broker's acknowledgement does not mean that the peer has the
  message, so the peers acknowledge end to end, and paho queues nothing while offline.
- The network thread drives paho through its external event loop interface. paho's own thread would end on
  any exception, such as paho 2.1 raises for a malformed packet; here an exception causes a reconnect.
"""

import contextlib
import logging
import queue
import secrets
import select
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from skytally.common.names import validate_id
from skytally.link.protocol import (
    MAX_MESSAGE_BYTES,
    STATION_MESSAGE_KINDS,
    TOPIC_ROOT,
    InvalidMessageError,
    build_topic,
    decode_message,
    encode_message,
    split_topic,
)
from skytally.link.settings import LinkSettings
from skytally.link.tls import connect_to_any, load_client_config
from skytally.schema.messages import Ping, StatusAck

logger = logging.getLogger(__name__)

KEEPALIVE_S = 5
MIN_RECONNECT_DELAY_S = 1.0
MAX_RECONNECT_DELAY_S = 2.0
HOST_SCAN_PERIOD = 5
"""Only one reconnect attempt in this many tries the station's other hosts, each of which may time out."""
SELECT_TIMEOUT_S = 1.0
MAX_QUEUED_MESSAGES = 1000
_INITIAL_FAULT = "the broker has not answered"
_SUBSCRIPTION_DENIED_FAULT = "the broker's access rules refuse this user these topics"


class IncomingMessage(NamedTuple):
    """A received MQTT message."""

    drone: str
    kind: str
    body: bytes | None
    """None if it exceeded `MAX_MESSAGE_BYTES`."""
    retained: bool

    @property
    def payload(self) -> bytes:
        """The body. Raises `InvalidMessageError` if it exceeded `MAX_MESSAGE_BYTES`."""
        if self.body is None:
            raise InvalidMessageError(f"larger than the limit of {MAX_MESSAGE_BYTES >> 10} kB")
        return self.body


class MqttConnection:
    """A client of the broker in `settings`, subscribed to the topic filters in `subscriptions`.

    Raises `InputError` if the CA file is unreadable.
    """

    def __init__(
        self,
        settings: LinkSettings,
        default_username: str,
        subscriptions: Sequence[str],
        protocol: MQTTProtocolVersion = MQTTProtocolVersion.MQTTv311,
    ) -> None:
        self.address = settings.address
        self.connected = False
        self.fault = _INITIAL_FAULT
        """Why there is no connection, or empty."""
        self.connection_count = 0
        self.dropped_message_count = 0
        """The number of received messages dropped for a full queue or an undecodable topic."""
        self.wake_event = threading.Event()
        """Set it to make `receive_messages` return early."""
        self._subscriptions = [(topic_filter, 0) for topic_filter in subscriptions]
        self._received: queue.Queue[IncomingMessage] = queue.Queue(MAX_QUEUED_MESSAGES)
        self._is_dropping = False
        self._reconnect_delay_s = MIN_RECONNECT_DELAY_S
        self._stop_event = threading.Event()
        self._wakeup_writer: socket.socket | None = None
        self._thread = threading.Thread(target=self._run, name="mqtt", daemon=True)
        # The client ID is random, so that knowing a drone's name is not enough to take over its session.
        self._client = Client(
            CallbackAPIVersion.VERSION2, client_id=f"{TOPIC_ROOT}-{secrets.token_hex(7)}", protocol=protocol
        )
        self._client.username_pw_set(*settings.get_credentials(default_username))
        self._hosts = [self.address.host]
        if self.address.scheme == "mqtts":
            tls_context, self._hosts = load_client_config(self.address.host, settings.ca_file)
            self._client.tls_set_context(tls_context)
        self._failed_attempt_count = 0
        """Since the last successful connection."""
        self._client.on_connect = self._on_connect
        self._client.on_subscribe = self._on_subscribe
        self._client.on_disconnect = self._on_disconnect
        self._client.on_message = self._on_message
        # With this callback set, `publish` only queues, and the network thread alone writes to the socket.
        self._client.on_socket_register_write = lambda _client, _userdata, _socket: None

    @property
    def is_first_attempt_pending(self) -> bool:
        """Whether the first connection attempt has neither succeeded nor failed yet."""
        return self.fault == _INITIAL_FAULT

    def set_will(self, topic_name: str, payload: bytes) -> None:
        """Set the retained last-will message. Call this before `start`."""
        self._client.will_set(topic_name, payload, retain=True)

    def start(self) -> None:
        """Start connecting in the background."""
        self._thread.start()

    def publish(self, topic_name: str, payload: bytes, retain: bool = False) -> None:
        """Queue a message without blocking. It is discarded if there is no connection."""
        self._client.publish(topic_name, payload, retain=retain)
        self._wake_network_thread()

    def publish_and_wait(self, topic_name: str, payload: bytes, timeout_s: float) -> ReasonCode | None:
        """Publish at QoS 1, and return the reason code of the PUBACK, or None after `timeout_s`."""
        reasons: queue.Queue[ReasonCode] = queue.Queue()
        self._client.on_publish = lambda _client, _userdata, _message_id, reason, _: reasons.put(reason)
        self._client.publish(topic_name, payload, qos=1)
        self._wake_network_thread()
        try:
            return reasons.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def receive_messages(self, timeout_s: float) -> list[IncomingMessage]:
        """Wait up to `timeout_s` for a message or the wake event, and return all received messages."""
        self.wake_event.wait(timeout_s)
        self.wake_event.clear()
        return [self._received.get() for _ in range(self._received.qsize())]

    def close(self, timeout_s: float) -> None:
        """Flush queued messages and disconnect, waiting up to `timeout_s`, and only if connected."""
        was_connected = self.connected
        self._stop_event.set()
        self._wake_network_thread()
        if was_connected and self._thread.is_alive():
            self._thread.join(timeout_s)
        self.connected = False

    def _wake_network_thread(self) -> None:
        if self._wakeup_writer:
            # A full buffer already holds a wakeup, and a closed socket means that the thread has ended.
            with contextlib.suppress(OSError):
                self._wakeup_writer.send(b"\0")

    def _run(self) -> None:
        wakeup_reader, self._wakeup_writer = socket.socketpair()
        with wakeup_reader, self._wakeup_writer:
            self._wakeup_writer.setblocking(False)
            while not self._stop_event.is_set():
                try:
                    self._connect()
                    self._run_network_loop(wakeup_reader)
                except Exception as error:
                    if broker_socket := self._client.socket():
                        broker_socket.close()
                    self._set_fault(f"no connection to the broker ({error})", error)
                self._stop_event.wait(self._reconnect_delay_s)
                self._reconnect_delay_s = MAX_RECONNECT_DELAY_S

    def _connect(self) -> None:
        """Open a connection to the last host that worked, or to another of the station's hosts."""
        self._failed_attempt_count += 1
        should_scan = not self.connection_count or self._failed_attempt_count % HOST_SCAN_PERIOD == 0
        host, _ = connect_to_any(
            self._hosts if should_scan else [self.address.host],
            lambda host: self._client.connect(host, self.address.port, KEEPALIVE_S),
        )
        self.address, self._failed_attempt_count = self.address._replace(host=host), 0

    def _run_network_loop(self, wakeup_reader: socket.socket) -> None:
        """Read, write and send keepalives until the connection ends."""
        client, is_disconnecting = self._client, False
        while broker_socket := client.socket():
            if self._stop_event.is_set() and not is_disconnecting:
                is_disconnecting = True
                client.disconnect()  # paho closes the socket after it has written the queued packets.
            # `select` does not see bytes that the TLS layer has already decrypted.
            has_tls_data = isinstance(broker_socket, ssl.SSLSocket) and broker_socket.pending() > 0
            readable, _, _ = select.select(
                [broker_socket, wakeup_reader],
                [broker_socket] if client.want_write() else [],
                [],
                0 if has_tls_data else SELECT_TIMEOUT_S,
            )
            if wakeup_reader in readable:
                wakeup_reader.recv(4096)
            # Each of these returns a non-zero error code once the connection has failed.
            if (has_tls_data or broker_socket in readable) and client.loop_read():
                return
            if (client.want_write() and client.loop_write()) or client.loop_misc():
                return

    def _set_fault(self, fault: str, error: Exception | None = None) -> None:
        """Mark the connection as down. A repetition of the same `fault` is logged at DEBUG level."""
        level = logging.DEBUG if fault == self.fault or self._stop_event.is_set() else logging.WARNING
        logger.log(level, "%s: %s", self.address, fault, exc_info=error)
        self.fault = fault
        self.connected = False

    def _on_connect(self, client: Client, _userdata: Any, _flags: Any, reason: ReasonCode, _: Any) -> None:
        if reason.is_failure:
            self._set_fault(f"the broker refused the login ({reason})")
        else:
            self._reconnect_delay_s = MIN_RECONNECT_DELAY_S
            client.subscribe(self._subscriptions)

    def _on_subscribe(
        self, _client: Client, _userdata: Any, _message_id: int, reasons: list[ReasonCode], _: Any
    ) -> None:
        self.connection_count += 1
        if any(reason.is_failure for reason in reasons):
            self._set_fault(_SUBSCRIPTION_DENIED_FAULT)
        else:
            logger.info("%s: %s", self.address, "connected" if self.connection_count == 1 else "reconnected")
            self.fault = ""
            self.connected = True
        self.wake_event.set()

    def _on_disconnect(
        self, _client: Client, _userdata: Any, _flags: Any, reason: ReasonCode, _: Any
    ) -> None:
        if self.connected:
            self._set_fault(f"the connection to the broker broke ({reason})")
        self.wake_event.set()

    def _on_message(self, _client: Client, _userdata: Any, message: MQTTMessage) -> None:
        body = bytes(message.payload) if len(message.payload) <= MAX_MESSAGE_BYTES else None
        try:
            self._received.put_nowait(IncomingMessage(*split_topic(message.topic), body, message.retain))
        except queue.Full:
            self._count_dropped_message(f"the receive queue holds {MAX_QUEUED_MESSAGES} messages")
        except UnicodeDecodeError:
            self._count_dropped_message("its topic is not UTF-8")
        else:
            self._is_dropping = self._is_dropping and self._received.qsize() > 1
        self.wake_event.set()

    def _count_dropped_message(self, reason: str) -> None:
        """Count a dropped message. Only the first since the queue was last empty is logged as a warning."""
        self.dropped_message_count += 1
        level = logging.DEBUG if self._is_dropping else logging.WARNING
        logger.log(level, "Dropped a received message (%d in total): %s", self.dropped_message_count, reason)
        self._is_dropping = True


def create_drone_connection(settings: LinkSettings, drone: str) -> MqttConnection:
    """Create a connection that subscribes to the station's messages for `drone`."""
    return MqttConnection(settings, drone, [build_topic(drone, kind) for kind in STATION_MESSAGE_KINDS])


@dataclass(frozen=True)
class LinkProbeResult:
    """Whether the broker and a station responded."""

    is_broker_reachable: bool
    is_station_reachable: bool
    fault: str
    """The cause of the first failure, or empty."""
    is_access_denied: bool = False
    """Whether the broker accepted the login, but its ACL forbids the drone's topics."""


def probe_link(settings: LinkSettings, drone: str, timeout_s: float = 5.0) -> LinkProbeResult:
    """Check whether the broker and a station respond to `drone` within `timeout_s`.

    It publishes pings and never a status, because an agent may be running under the same name.
    """
    connection = create_drone_connection(settings, validate_id(drone, "the drone name"))
    ping = Ping(run=secrets.token_hex(4))
    deadline_s = time.monotonic() + timeout_s
    connection.start()
    try:
        while time.monotonic() < deadline_s:
            if connection.connected:
                connection.publish(build_topic(drone, "ping"), encode_message(ping))
            elif not connection.is_first_attempt_pending:
                break
            for message in connection.receive_messages(0.5):
                try:
                    if (
                        message.kind == "receipt"
                        and decode_message(message.payload, StatusAck).run == ping.run
                    ):
                        return LinkProbeResult(True, True, "")
                except InvalidMessageError as error:
                    logger.warning("Rejected a receipt message: %r", str(error))
        is_connected, fault = connection.connected, connection.fault
    finally:
        connection.close(0.5)
    reason = _query_ping_reason_code(settings, drone, ping, timeout_s) if is_connected else None
    if fault == _SUBSCRIPTION_DENIED_FAULT or reason == "Not authorized":
        username = settings.get_credentials(drone)[0]
        user = f"the user {username!r}" if username else "anonymous users"
        fault = f"the broker's access rules (ACL) forbid the drone name {drone!r} to {user}"
        return LinkProbeResult(True, False, f"{settings.address}: {fault}", is_access_denied=True)
    if reason == "Success":  # as opposed to "No matching subscribers"
        fault = (
            f"no station answers, or the broker's access rules (ACL) forbid {build_topic(drone, 'receipt')}"
        )
    return LinkProbeResult(is_connected, False, f"{settings.address}: {fault or 'no station answers'}")


def _query_ping_reason_code(
    settings: LinkSettings, drone: str, ping: Ping, timeout_s: float
) -> ReasonCode | None:
    """Publish `ping` with MQTT 5 and return the broker's reason code, or None after `timeout_s`.

    Mosquitto grants a subscription that its ACL forbids, and MQTT 3.1.1 cannot report a denied publish.
    """
    connection = MqttConnection(settings, drone, [build_topic(drone, "receipt")], MQTTProtocolVersion.MQTTv5)
    deadline_s = time.monotonic() + timeout_s
    connection.start()
    try:
        while connection.is_first_attempt_pending and time.monotonic() < deadline_s:
            connection.receive_messages(0.1)
        if not connection.connected:
            return None
        return connection.publish_and_wait(build_topic(drone, "ping"), encode_message(ping), timeout_s)
    finally:
        connection.close(0.5)
