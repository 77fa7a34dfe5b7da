"""The embedded MQTT broker: amqtt on its own thread, with the access rules of deploy/mosquitto.acl.

- On loopback, any local client may connect. On any other address, every client needs a password.
- A drone publishes only under its own name and receives only its own topics. Only the station labels.
- The observer receives every topic and publishes nothing, not even a will, also on loopback.
- Authentication, access control and forwarding are amqtt plugins.
- amqtt limits neither packet size nor idle time before CONNECT, so `_LimitedReader` enforces both.
"""

import asyncio
import logging
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from amqtt.adapters import StreamReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker
from amqtt.contexts import Action
from amqtt.mqtt.publish import PublishPacket
from amqtt.plugins.base import BaseAuthPlugin, BaseTopicPlugin
from amqtt.session import ApplicationMessage, Session
from paho.mqtt.client import topic_matches_sub

from skytally.ground.auth import OBSERVER_USER, STATION_USER, Credentials, matches_secret
from skytally.ground.settings import LOOPBACK
from skytally.ground.transport import ListeningSocket
from skytally.link.protocol import DRONE_MESSAGE_KINDS, MAX_MESSAGE_BYTES, STATION_MESSAGE_KINDS, split_topic

logger = logging.getLogger(__name__)

MAX_PACKET_BYTES = 4 * MAX_MESSAGE_BYTES
IDLE_TIMEOUT_S = 120.0
"""Twice the keepalive of the usual command-line clients."""
_SHUTDOWN_TIMEOUT_S = 2.0

RejectionCallback = Callable[[str], None]


@dataclass(frozen=True, repr=False)
class _AccessPolicy:
    passwords: Mapping[str, str] | None
    """By user name. None disables authentication, and access control for all but the observer."""
    observer_password: str | None
    on_rejection: RejectionCallback

    def is_observer(self, session: Session) -> bool:
        """Identify the observer by its password too, because a drone may have the same user name."""
        return session.username == OBSERVER_USER and matches_secret(session.password, self.observer_password)

    def can_publish(self, session: Session, topic: str) -> bool:
        return self._is_allowed(session, topic, publish=True)

    def can_read(self, session: Session, topic: str) -> bool:
        return self._is_allowed(session, topic, publish=False)

    def _is_allowed(self, session: Session, topic: str, *, publish: bool) -> bool:
        if self.is_observer(session):
            return not publish
        if self.passwords is None:
            return True
        drone, kind = split_topic(topic)
        if session.username == STATION_USER:
            return not publish or kind in STATION_MESSAGE_KINDS
        return drone == session.username and kind in (
            DRONE_MESSAGE_KINDS if publish else STATION_MESSAGE_KINDS
        )


@dataclass
class _PluginConfig:
    broker: Any
    """The `_RoutingBroker` that loads the plugin."""


class PasswordAuthPlugin(BaseAuthPlugin):  # type: ignore[misc]
    """Accepts a login if its password is correct and its user may publish to its will topic."""

    Config = _PluginConfig

    async def authenticate(self, *, session: Session) -> bool:
        policy: _AccessPolicy = self.config.broker.policy
        user = session.username or ""
        # amqtt publishes a will without consulting topic plugins.
        is_will_allowed = not session.will_flag or policy.can_publish(session, session.will_topic or "")
        is_authenticated = (
            policy.passwords is None
            or policy.is_observer(session)
            or matches_secret(session.password, policy.passwords.get(user))
        )
        if is_authenticated and is_will_allowed:
            return True
        # An unknown user name is not reported, because it may be a password entered in the wrong field.
        is_known = user == OBSERVER_USER or user in (policy.passwords or ())
        policy.on_rejection(f"failed login as {user}" if is_known else "login by a user not in --drones")
        # amqtt would otherwise keep the rejected session in the "connected" state indefinitely.
        asyncio.get_running_loop().call_later(1, session.transitions.disconnect)
        return False


class TopicAccessPlugin(BaseTopicPlugin):  # type: ignore[misc]
    """Applies the access rules to topics, and forwards each permitted message immediately.

    amqtt forwards all clients' messages through one queue, where an alert would wait behind every drone's
    images. `topic_filtering` therefore keeps published messages out of that queue, which carries only wills.
    """

    Config = _PluginConfig

    async def topic_filtering(self, *, session: Session, topic: str, action: Action) -> bool:
        policy: _AccessPolicy = self.config.broker.policy
        return action != Action.PUBLISH and policy.can_read(session, topic)

    async def on_broker_message_received(self, *, client_id: str, message: ApplicationMessage | None) -> None:
        if message is not None:
            await self.config.broker.route_message(client_id, message)

    async def on_broker_client_subscribed(self, *, client_id: str, topic: str, qos: int) -> None:
        self.config.broker.send_retained(client_id, topic)


class _RoutingBroker(Broker):  # type: ignore[misc]
    """An amqtt broker that delivers published and retained messages at QoS 0, subject to `policy`."""

    def __init__(self, policy: _AccessPolicy) -> None:
        self.policy = policy
        self._retained_payloads: dict[str, bytes] = {}
        plugins = {
            f"{plugin.__module__}.{plugin.__name__}": {"broker": self}
            for plugin in (PasswordAuthPlugin, TopicAccessPlugin)
        }
        super().__init__({"listeners": {"default": {"type": "external"}}, "plugins": plugins})

    async def retain_message(
        self, source_session: Session | None, topic_name: str, data: bytes | None, qos: int | None = None
    ) -> None:
        """Retain `data` for `topic_name`, or clear the topic if `data` is empty.

        amqtt's own store must stay empty: it sends each new client the retained messages that match any
        client's subscription, without access control.
        """
        if data:
            self._retained_payloads[topic_name] = bytes(data)
        else:
            self._retained_payloads.pop(topic_name, None)

    async def route_message(self, client_id: str, message: ApplicationMessage) -> None:
        """Forward `message` to its subscribers, if the client `client_id` may publish it."""
        sender, _ = self.sessions.get(client_id, (None, None))
        topic = message.topic
        # amqtt disconnects the sender of an invalid topic, but only after it has notified plugins.
        is_valid = bool(topic) and not _has_wildcard(topic) and not topic.startswith("$")
        if not (sender and is_valid):
            return
        if not self.policy.can_publish(sender, topic):
            logger.debug("User %r may not publish to %.100r", sender.username, topic)
            return
        packet = _encode_publish(topic, message.data, retain=False)
        for topic_filter, subscribers in self.subscriptions.items():
            if _matches_filter(topic, topic_filter):
                for session, _qos in subscribers:
                    self._send_packet(session.client_id, topic, packet)
        if message.retain:
            await self.retain_message(sender, topic, message.data)

    def send_retained(self, client_id: str, topic_filter: str) -> None:
        """Send the retained messages that match `topic_filter` to the client `client_id`."""
        for topic, payload in self._retained_payloads.items():
            if _matches_filter(topic, topic_filter):
                self._send_packet(client_id, topic, _encode_publish(topic, payload, retain=True))

    def _send_packet(self, client_id: str, topic: str, packet: bytes) -> None:
        session, handler = self.sessions.get(client_id, (None, None))
        is_connected = handler and handler.writer and session.transitions.state == "connected"
        if is_connected and self.policy.can_read(session, topic):
            handler.writer.write(packet)


def _has_wildcard(topic: str) -> bool:
    return "+" in topic or "#" in topic


def _matches_filter(topic: str, topic_filter: str) -> bool:
    return topic_filter == topic or (_has_wildcard(topic_filter) and topic_matches_sub(topic_filter, topic))


def _encode_publish(topic: str, payload: bytes, *, retain: bool) -> bytes:
    return bytes(PublishPacket.build(topic, payload, None, False, 0, retain).to_bytes())


class _LimitedReader(StreamReaderAdapter):  # type: ignore[misc]
    """Calls `abort` on a packet over `MAX_PACKET_BYTES`, or after `IDLE_TIMEOUT_S` without data."""

    def __init__(
        self, reader: asyncio.StreamReader, abort: Callable[[], None], on_rejection: RejectionCallback
    ) -> None:
        super().__init__(reader)
        self._abort = abort
        self._on_rejection = on_rejection
        self._last_read_s = time.monotonic()
        self.idle_watchdog = asyncio.create_task(self._abort_when_idle())

    async def _abort_when_idle(self) -> None:
        while (remaining_s := self._last_read_s + IDLE_TIMEOUT_S - time.monotonic()) > 0:
            await asyncio.sleep(remaining_s)
        logger.info("Closing an MQTT connection that was idle for %g s", IDLE_TIMEOUT_S)
        self._abort()

    async def read(self, n: int = -1) -> bytes:
        if not 0 <= n <= MAX_PACKET_BYTES:
            self._on_rejection(f"a packet of {n} bytes exceeds the limit of {MAX_PACKET_BYTES >> 20} MB")
            self._abort()
            raise ConnectionAbortedError
        data: bytes = await super().read(n)
        self._last_read_s = time.monotonic()
        return data


class EmbeddedBroker:
    """Serves MQTT on `listener`, and on a second loopback port for the station's own client."""

    def __init__(
        self,
        listener: ListeningSocket,
        credentials: Credentials,
        tls_context: ssl.SSLContext | None,
        on_rejection: RejectionCallback,
    ) -> None:
        self.url = listener.build_urls("mqtts" if tls_context else "mqtt")[0]
        self._listener = listener
        self._loopback_listener = ListeningSocket(LOOPBACK, 0, "--broker")
        passwords = credentials.passwords if listener.is_public else None
        self._policy = _AccessPolicy(passwords, credentials.observer_password, on_rejection)
        self._tls_context = tls_context
        self._stop_callback: Future[Callable[[], object]] = Future()
        """Resolved when the broker accepts connections."""
        self._thread = threading.Thread(target=self._run, name="broker", daemon=True)

    def start(self) -> str:
        """Start the broker and return the URL of its loopback listener, which needs no TLS."""
        # These log every closed connection as an error, and whole CONNECT packets at DEBUG.
        for name in ("amqtt", "transitions"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self._thread.start()
        self._stop_callback.result()
        logger.info("Embedded broker is listening at %s", self.url)
        return self._loopback_listener.build_urls("mqtt")[0]

    def close(self) -> None:
        self._stop_callback.result()()
        self._thread.join(5)

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except Exception as error:
            if self._stop_callback.done():
                logger.exception("Embedded broker failed")
            else:
                self._stop_callback.set_exception(error)

    async def _serve(self) -> None:
        broker = _RoutingBroker(self._policy)
        transports: set[asyncio.WriteTransport] = set()

        async def serve_client(stream: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            reader = _LimitedReader(stream, writer.transport.abort, self._policy.on_rejection)
            transports.add(writer.transport)
            try:
                await broker.external_connected(reader, StreamWriterAdapter(writer), "default")
            except (Exception, asyncio.CancelledError) as error:
                # Invalid input ends only its own connection. The error text may quote a password.
                logger.debug("MQTT connection ended with %s", type(error).__name__)
            reader.idle_watchdog.cancel()
            transports.discard(writer.transport)
            writer.close()

        await broker.start()
        servers = [
            await asyncio.start_server(serve_client, sock=self._listener.socket, ssl=self._tls_context),
            await asyncio.start_server(serve_client, sock=self._loopback_listener.socket),
        ]
        stop_event, loop = asyncio.Event(), asyncio.get_running_loop()
        self._stop_callback.set_result(lambda: loop.call_soon_threadsafe(stop_event.set))
        await stop_event.wait()
        for server in servers:
            server.close()
        for transport in list(transports):
            transport.abort()
        try:
            await asyncio.wait_for(broker.shutdown(), _SHUTDOWN_TIMEOUT_S)
        except asyncio.TimeoutError:
            logger.warning("Embedded broker did not shut down within %g s", _SHUTDOWN_TIMEOUT_S)
