"""The agent's interface to the link, and the link thread.

Only `close` blocks on the network or the disk. Every other method schedules a callback on the link thread,
which owns the protocol state, so a missing or unresponsive broker never slows the flight.
"""

import logging
import queue
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path

from skytally.common.names import validate_id
from skytally.flightlog.writer import FlightLogWriter
from skytally.link.connection import IncomingMessage, create_drone_connection
from skytally.link.heartbeat import StatusHeartbeat
from skytally.link.outbox_store import Callback
from skytally.link.protocol import ANNOTATION_KINDS, InvalidMessageError, build_topic, encode_message
from skytally.link.publisher import MessagePublisher
from skytally.link.rate_limiter import EventRateLimiter
from skytally.link.settings import MAX_INBOX_SIZE, LinkSettings
from skytally.schema.messages import StatusMessage
from skytally.schema.records import (
    AnyRecord,
    CrewRecord,
    EndRecord,
    Event,
    Find,
    Frame,
    SummaryRecord,
)
from skytally.schema.summary import Health

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.05
CONNECT_GRACE_PERIOD_S = 2.0
"""For this long after the start, a pending first connection does not count as a link outage."""
FINAL_ACK_TIMEOUT_S = 0.2
MAX_REJECTION_EVENTS_PER_MINUTE = 30


class Uplink:
    """Sends the records of `drone`'s flights in `log_dir` to the station, and receives annotations."""

    def __init__(self, settings: LinkSettings, drone: str, log_dir: Path) -> None:
        self.inbox: queue.Queue[CrewRecord | Event] = queue.Queue()
        """New annotations and link events. The agent logs each one and passes it to `send_record`."""
        self.sampling_factor = 1.0
        """The fraction of the spot-check rate that the link and the crew can sustain."""
        self._drone = validate_id(drone, "the drone name")
        self._started_s = time.monotonic()
        self._connection = create_drone_connection(settings, drone)
        self._heartbeat = StatusHeartbeat(drone, self._started_s)
        will = StatusMessage(drone=drone, state="lost", run=self._heartbeat.run_id)
        self._connection.set_will(build_topic(drone, "status"), encode_message(will))
        self._publisher = MessagePublisher(
            self._connection, self._heartbeat, log_dir, settings.bandwidth_kbit_s, self._call_soon
        )
        self._callbacks: deque[Callback] = deque()
        self._rejected_count = 0
        self._rejection_rate_limiter = EventRateLimiter(MAX_REJECTION_EVENTS_PER_MINUTE)
        self._is_reported_up = True
        self._was_station_reachable = False
        self._last_fault = ""
        self._close_deadline_s: float | None = None
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)

    @property
    def connected(self) -> bool:
        return self._connection.connected

    @property
    def is_station_reachable(self) -> bool:
        return self.connected and self._heartbeat.is_station_reachable(time.monotonic())

    @property
    def rejected_message_count(self) -> int:
        """The number of received messages that were rejected or dropped."""
        return self._rejected_count + self._connection.dropped_message_count

    @property
    def fault(self) -> str:
        """Why there is no connection, or empty."""
        return self._connection.fault

    def start(self) -> None:
        self._publisher.store.start()
        self._connection.start()
        self._thread.start()

    def attach_flight(self, log: FlightLogWriter) -> None:
        """Make `log` the current flight, and discard the inbox, which belongs to the previous flight."""
        while not self.inbox.empty():
            record = self.inbox.get()
            level = logging.INFO if isinstance(record, Event) else logging.WARNING
            logger.log(level, "Dropped an inbox record (%s) that arrived between flights", _get_tag(record))
        self._call_soon(partial(self._attach_flight, log))

    def send_record(self, record: AnyRecord) -> None:
        """Queue a logged `record`. Finds and summaries wake the link thread; frames are never sent."""
        if isinstance(record, Find | SummaryRecord | EndRecord):
            self._call_soon(partial(self._publisher.enqueue_record, record))
        elif not isinstance(record, Frame):
            self._callbacks.append(partial(self._publisher.enqueue_record, record))

    def reject_annotation(self, annotation: CrewRecord, reason: str) -> None:
        """Reject an `annotation` from the inbox, so that the station stops retransmitting it."""
        self._call_soon(partial(self._publisher.reject_annotation, annotation, reason))
        self._call_soon(partial(self._report_rejection, _get_tag(annotation), reason))

    def update_health(self, health: Health) -> None:
        """Set the health for the next status. Without regular calls, the detector is reported as stopped."""
        self._heartbeat.health, self._heartbeat.health_updated_s = health, time.monotonic()

    def close(self, timeout_s: float = 1.0) -> None:
        """Flush the outboxes for up to `timeout_s` and disconnect. The rest is sent after the next start."""
        if self._thread.is_alive():
            deadline_s = time.monotonic() + timeout_s
            self._close_deadline_s = deadline_s - min(0.3, timeout_s / 2)
            self._connection.wake_event.set()
            self._thread.join(timeout_s)
            self._connection.close(max(0.0, deadline_s - time.monotonic()))
            self._publisher.store.close(max(0.0, deadline_s - time.monotonic()))

    def _call_soon(self, callback: Callback) -> None:
        self._callbacks.append(callback)
        self._connection.wake_event.set()

    def _attach_flight(self, log: FlightLogWriter) -> None:
        self._is_reported_up = True
        self._publisher.attach_flight(log)

    def _run(self) -> None:
        while not self._should_stop():
            messages = self._connection.receive_messages(POLL_INTERVAL_S)
            for _ in range(len(self._callbacks)):
                self._run_callback(self._callbacks.popleft())
            for message in messages:
                self._run_callback(partial(self._handle_message, message))
            self._run_callback(self._update_link)
        while self._callbacks:
            self._run_callback(self._callbacks.popleft())
        self._run_callback(partial(self._publisher.publish_final_messages, time.monotonic()))
        self._run_callback(self._wait_for_final_ack)

    def _wait_for_final_ack(self) -> None:
        """Read the last replies. Unread data resets TCP on close, and a broker may then drop messages."""
        deadline_s = time.monotonic() + FINAL_ACK_TIMEOUT_S
        while (
            self.is_station_reachable
            and not self._heartbeat.is_acknowledged
            and time.monotonic() < deadline_s
        ):
            for message in self._connection.receive_messages(POLL_INTERVAL_S):
                if message.kind == "receipt":
                    self._handle_message(message)

    def _should_stop(self) -> bool:
        now_s = time.monotonic()
        if self._close_deadline_s is None:
            return False
        if now_s >= self._close_deadline_s:
            return True
        if not self.connected:
            return not self._connection.is_first_attempt_pending
        is_awaiting_station = (
            not self._heartbeat.last_ack and now_s - self._started_s < CONNECT_GRACE_PERIOD_S
        )
        return not (self._callbacks or is_awaiting_station or self._publisher.has_deliverable_records(now_s))

    def _run_callback(self, callback: Callback) -> None:
        """Run `callback`, catching any exception and reporting it unless it repeats the previous one."""
        try:
            callback()
        except Exception as error:
            fault = f"The link continues after an unexpected error: {error!r}"
            if fault != self._last_fault:
                logger.exception("Unexpected error on the link thread")
                self._last_fault = fault
                self.inbox.put(Event(kind="fault", text=fault))

    def _update_link(self) -> None:
        now_s = time.monotonic()
        self._publisher.publish_due_messages(now_s)
        self.sampling_factor = self._publisher.compute_sampling_factor()
        self._report_connectivity_changes(now_s)

    def _report_connectivity_changes(self, now_s: float) -> None:
        is_starting = (
            now_s - self._started_s < CONNECT_GRACE_PERIOD_S and not self._connection.connection_count
        )
        is_up = self.connected or is_starting
        if is_up != self._is_reported_up and self._heartbeat.state == "flying":
            self._is_reported_up = is_up
            text = f"{self._connection.address}: {'connected' if is_up else self.fault}"
            self.inbox.put(Event(kind="link_up" if is_up else "link_down", text=text))
        if self._heartbeat.is_station_reachable(now_s) != self._was_station_reachable:
            self._was_station_reachable = not self._was_station_reachable
            if self._was_station_reachable:
                logger.info("A station is responding")
            else:
                logger.warning("The station stopped responding: records are kept in the outbox")

    def _handle_message(self, message: IncomingMessage) -> None:
        if message.drone != self._drone:
            return
        try:
            if message.kind in ANNOTATION_KINDS and self.inbox.qsize() >= MAX_INBOX_SIZE:
                raise InvalidMessageError(
                    f"the inbox is full ({MAX_INBOX_SIZE} records are waiting to be logged)"
                )
            if annotation := self._publisher.handle_message(message, time.monotonic()):
                self.inbox.put(annotation)
        except InvalidMessageError as error:
            self._report_rejection(message.kind, str(error))

    def _report_rejection(self, kind: str, reason: str) -> None:
        """Count a rejected message. Above the rate limit, create no event and log at DEBUG level."""
        self._rejected_count += 1
        is_within_limit = self._rejection_rate_limiter.try_acquire(time.monotonic())
        logger.log(
            logging.WARNING if is_within_limit else logging.DEBUG, "Rejected a %s message: %r", kind, reason
        )
        if is_within_limit:
            self.inbox.put(Event(kind="refused_message", text=f"{kind}: {reason}"))


def _get_tag(record: AnyRecord) -> str:
    """Return the `type` value of `record` in the log. For an annotation, it is also the message kind."""
    return str(record.__struct_config__.tag)
