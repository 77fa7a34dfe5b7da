"""The drone's side of the protocol: what to publish next, and how to handle each received message.

The priority order is status, finds, the latest summary, then all other records, within the bandwidth's rate
limit. While no station responds, each small record is broadcast once, unacknowledged, for other MQTT
subscribers, and no image is sent.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from skytally.common.clock import get_utc_s
from skytally.flightlog.writer import FlightLogWriter
from skytally.link.annotation_inbox import AnnotationInbox
from skytally.link.compact_summary import (
    SummaryTrimmer,
    build_summary_message,
    build_verdict_details,
    encode_summary,
)
from skytally.link.connection import IncomingMessage, MqttConnection
from skytally.link.heartbeat import StatusHeartbeat
from skytally.link.outbox import QUEUE_CAPACITIES, Outbox
from skytally.link.outbox_store import Callback, OutboxStore
from skytally.link.protocol import (
    ANNOTATION_KINDS,
    InvalidMessageError,
    build_topic,
    decode_message,
    encode_message,
)
from skytally.link.rate_limiter import BYTES_PER_KBIT, RateLimiter
from skytally.link.transfer import CHUNK_BYTES, OutgoingMessage, TransferScheduler, encode_record_message
from skytally.schema.messages import CheckpointMessage, RecordAck, StatusAck
from skytally.schema.records import (
    AnyRecord,
    CrewRecord,
    EndRecord,
    Find,
    ImageRecord,
    SummaryRecord,
)

logger = logging.getLogger(__name__)

SUMMARY_KBIT_S = 7.95
BROADCAST_SUMMARY_FRACTION = 1 / 30
"""Of the bandwidth, until a station responds: no image is sent, and no receiver merges partial summaries."""
MAX_BROADCAST_BYTES = 4 * CHUNK_BYTES
MAX_BROADCAST_RECORDS = 200
MQTT_OVERHEAD_BYTES = 5
TCP_OVERHEAD_BYTES = 52
STATION_GRACE_PERIOD_S = 3.0
"""After an outage, broadcasts wait this long for a known station: only its replies provide flow control."""
CHECKPOINT_INTERVAL_S = 5.0
CURSOR_SAVE_INTERVAL_S = 10.0
SPOT_CHECK_BACKLOG_THRESHOLD = 3
"""This many pending spot checks do not reduce the sampling rate. Each further multiple halves it."""
MIN_SAMPLING_FACTOR = 0.1


@dataclass
class _FlightLinkState:
    """The publisher's state for the current flight, or the last one."""

    log: FlightLogWriter
    annotations: AnnotationInbox
    outbox: Outbox
    unsent_summary: SummaryRecord | EndRecord | None = None
    trimmer: SummaryTrimmer = field(default_factory=SummaryTrimmer)
    broadcast_finds: deque[AnyRecord] = field(default_factory=lambda: deque(maxlen=QUEUE_CAPACITIES["finds"]))
    broadcast_records: deque[AnyRecord] = field(default_factory=lambda: deque(maxlen=MAX_BROADCAST_RECORDS))
    checkpoint_sent_s: float = float("-inf")


class MessagePublisher:
    """Publishes a drone's messages within `bandwidth_kbit_s`, and handles the station's.

    All methods run on the link thread, and `call_soon` schedules a callback there. `now_s` is monotonic.
    """

    def __init__(
        self,
        connection: MqttConnection,
        heartbeat: StatusHeartbeat,
        log_dir: Path,
        bandwidth_kbit_s: float,
        call_soon: Callable[[Callback], None],
    ) -> None:
        self._connection = connection
        self._heartbeat = heartbeat
        self._rate_limiter = RateLimiter(bandwidth_kbit_s)
        self._summary_rate_limiter = RateLimiter(SUMMARY_KBIT_S)
        self._broadcast_summary_kbit_s = max(SUMMARY_KBIT_S, bandwidth_kbit_s * BROADCAST_SUMMARY_FRACTION)
        self._scheduler = TransferScheduler(heartbeat.run_id)
        self._rejected_records: set[tuple[str, int]] = set()
        """The flight ID and sequence number of each record that a station rejected. They count as unsent."""
        self._flight: _FlightLinkState | None = None
        self._cursors_saved_s = heartbeat.health_updated_s
        self._last_offline_s = float("-inf")
        self.store = OutboxStore(log_dir, heartbeat.drone, call_soon)

    def attach_flight(self, log: FlightLogWriter) -> None:
        """Make `log` the current flight."""
        annotations = AnnotationInbox(log.flight)
        outbox = self.store.open_outbox(log, annotations.restore_logged_ids)
        self._flight = _FlightLinkState(log, annotations, outbox)
        self._flight.broadcast_records.append(log.flight)
        self._heartbeat.start_flight(log.flight)

    def enqueue_record(self, record: AnyRecord) -> None:
        """Queue a logged record of the current flight, and update the status and annotations from it."""
        if not (flight := self._flight):
            return
        if flight.outbox.add_record(record) and not isinstance(record, ImageRecord):
            (flight.broadcast_finds if isinstance(record, Find) else flight.broadcast_records).append(record)
        if isinstance(record, SummaryRecord | EndRecord):
            flight.unsent_summary = record
            self._heartbeat.verdict_details = build_verdict_details(record.summary)
        if isinstance(record, EndRecord):
            self._heartbeat.state = "idle"
        if isinstance(record, CrewRecord):
            flight.annotations.set_outcome(record.id, record.seq)

    def reject_annotation(self, annotation: CrewRecord, reason: str) -> None:
        if self._flight:
            self._flight.annotations.set_outcome(annotation.id, reason)

    def handle_message(self, message: IncomingMessage, now_s: float) -> CrewRecord | None:
        """Handle `message`, and return its annotation if that is new. Raises `InvalidMessageError`."""
        if message.kind == "receipt":
            self._handle_status_ack(decode_message(message.payload, StatusAck), now_s)
        elif message.kind == "ack" and not message.retained:
            self._handle_record_ack(decode_message(message.payload, RecordAck), now_s)
        elif message.kind in ANNOTATION_KINDS:
            if not self._flight or self._heartbeat.state != "flying":
                raise InvalidMessageError("no flight is in progress")
            return self._flight.annotations.parse_message(message)
        return None

    def publish_due_messages(self, now_s: float) -> None:
        """Save the cursors and publish the status if due, then publish messages up to the rate limit."""
        if now_s - self._cursors_saved_s >= CURSOR_SAVE_INTERVAL_S:
            self._cursors_saved_s = now_s
            self.store.save_cursors(self._heartbeat.state == "flying")
        if not self._connection.connected:
            self._last_offline_s = now_s
            if self._flight and not self._connection.is_first_attempt_pending:
                # Stale broadcasts would delay the next find. The records remain in the outbox.
                self._flight.broadcast_records.clear()
            return
        if self._heartbeat.is_status_due(self._connection.connection_count, now_s):
            self._publish_status(now_s)
        if self._heartbeat.is_station_reachable(now_s):
            self.store.refill_outboxes()
        while self._rate_limiter.can_send(now_s) and (message := self._pop_next_message(now_s)):
            self._publish_message(message, now_s)

    def publish_final_messages(self, now_s: float) -> None:
        """Publish the last annotation acknowledgement, summary, checkpoint and status; save the cursors."""
        self._heartbeat.state = "stopped"
        if self._connection.connected:
            if flight := self._flight:
                flight.checkpoint_sent_s = float("-inf")
                for message in (
                    self._pop_annotation_ack(flight),
                    self._pop_summary(flight, now_s),
                    self._pop_checkpoint(flight, now_s),
                ):
                    if message:
                        self._publish_message(message, now_s)
            self._publish_status(now_s)
        self.store.save_cursors(is_flying=False)

    def has_deliverable_records(self, now_s: float) -> bool:
        """Return whether delaying the shutdown would deliver more records."""
        if self._heartbeat.is_station_reachable(now_s):
            return bool(self.store.list_active_outboxes())
        return bool(self._flight and (self._flight.broadcast_finds or self._flight.broadcast_records))

    def compute_sampling_factor(self) -> float:
        """Return the spot-check rate multiplier: backpressure from unsent and unlabelled spot checks."""
        if not self._flight:
            return 1.0
        unlabelled_count = self._heartbeat.last_ack.waiting if self._heartbeat.last_ack else 0
        backlog = unlabelled_count + self._flight.outbox.count_spot_check_images()
        return max(MIN_SAMPLING_FACTOR, float(0.5 ** max(0.0, backlog / SPOT_CHECK_BACKLOG_THRESHOLD - 1)))

    def _handle_record_ack(self, ack: RecordAck, now_s: float) -> None:
        if ack.run not in (None, self._heartbeat.run_id):
            return  # It is for another agent with this drone name, whose sequence numbers overlap.
        self._scheduler.handle_ack(ack, now_s)
        if outbox := self.store.outboxes.get(ack.flight_id):
            outbox.remove_records([*ack.stored, *ack.rejected])
            if ack.rejected:
                logger.error(
                    "Flight %s: the station rejected the records with seq in %s. They remain in the log",
                    ack.flight_id,
                    ack.rejected,
                )
                self._rejected_records.update((ack.flight_id, seq) for seq in ack.rejected)

    def _handle_status_ack(self, ack: StatusAck, now_s: float) -> None:
        previous_ack = self._heartbeat.last_ack
        if self._heartbeat.accept_ack(ack, now_s):
            self._scheduler.rewind_lost_transfers(ack.beat)
            if previous_ack and previous_ack.station != ack.station and self._flight:
                # A replacement station cannot interpret the flight's records without the header.
                logger.info("The station restarted or was replaced: sending the flight header again")
                self._flight.outbox.add_record(self._flight.log.flight)

    def _pop_next_message(self, now_s: float) -> OutgoingMessage | None:
        if not self._heartbeat.is_station_reachable(now_s):
            if self._heartbeat.last_ack and now_s - self._last_offline_s < STATION_GRACE_PERIOD_S:
                return self._pop_transient_message(now_s)
            return (
                self._pop_broadcast(finds=True)
                or self._pop_transient_message(now_s)
                or self._pop_broadcast(finds=False)
            )
        if self._flight:
            self._flight.broadcast_finds.clear()
            self._flight.broadcast_records.clear()
        outboxes, heartbeat_seq = self.store.list_active_outboxes(), self._heartbeat.status_seq
        return (
            self._scheduler.pop_find_message(outboxes, heartbeat_seq, now_s)
            or self._pop_transient_message(now_s)
            or self._scheduler.pop_message(outboxes, heartbeat_seq, now_s)
        )

    def _pop_transient_message(self, now_s: float) -> OutgoingMessage | None:
        """Return a due message of a kind that is never retransmitted, because a newer one supersedes it."""
        if not (flight := self._flight):
            return None
        summary = self._pop_summary(flight, now_s) if self._summary_rate_limiter.can_send(now_s) else None
        return summary or self._pop_annotation_ack(flight) or self._pop_checkpoint(flight, now_s)

    def _pop_broadcast(self, *, finds: bool) -> OutgoingMessage | None:
        flight = self._flight
        while flight and (records := flight.broadcast_finds if finds else flight.broadcast_records):
            record = records.popleft()
            payload = encode_record_message(
                flight.outbox.flight_id,
                record,
                start_utc_s=flight.outbox.start_utc_s,
                run_id=self._heartbeat.run_id,
            )
            if len(payload) <= MAX_BROADCAST_BYTES:
                return OutgoingMessage("record", payload)
            logger.debug("Record seq=%d is too large to broadcast (%d bytes)", record.seq, len(payload))
        return None

    def _pop_summary(self, flight: _FlightLinkState, now_s: float) -> OutgoingMessage | None:
        record, flight.unsent_summary = flight.unsent_summary, None
        if record is None:
            return None
        health = record.health if isinstance(record, SummaryRecord) else self._heartbeat.health
        message = build_summary_message(
            self._heartbeat.drone, record.t_s, record.summary, health, is_recording=flight.log.flight.replayed
        )
        message.began_utc_s = flight.outbox.start_utc_s
        rate_kbit_s = SUMMARY_KBIT_S if self._heartbeat.last_ack else self._broadcast_summary_kbit_s
        if not isinstance(record, EndRecord):
            max_bytes = rate_kbit_s * BYTES_PER_KBIT - self._compute_packet_bytes("summary", b"")
            message = flight.trimmer.trim_to_size(message, max_bytes)
        payload = encode_summary(message)
        if rate_kbit_s == SUMMARY_KBIT_S:
            self._summary_rate_limiter.record_sent(self._compute_packet_bytes("summary", payload), now_s)
        return OutgoingMessage("summary", payload)

    def _pop_annotation_ack(self, flight: _FlightLinkState) -> OutgoingMessage | None:
        ack = flight.annotations.pop_ack(flight.log.synced_seq)
        return OutgoingMessage("taken", encode_message(ack)) if ack else None

    def _pop_checkpoint(self, flight: _FlightLinkState, now_s: float) -> OutgoingMessage | None:
        if now_s - flight.checkpoint_sent_s < CHECKPOINT_INTERVAL_S or not (
            checkpoint := flight.log.checkpoint
        ):
            return None
        flight.checkpoint_sent_s = now_s
        message = CheckpointMessage(
            flight_id=flight.outbox.flight_id, began_utc_s=flight.outbox.start_utc_s, head=checkpoint
        )
        return OutgoingMessage("head", encode_message(message))

    def _publish_status(self, now_s: float) -> None:
        unsent_count = sum(outbox.record_count for outbox in self.store.outboxes.values())
        unsent_count += len(self._rejected_records)
        status = self._heartbeat.build_next_status(
            self._connection.connection_count, unsent_count, now_s, get_utc_s()
        )
        self._publish_message(OutgoingMessage("status", encode_message(status)), now_s)

    def _publish_message(self, message: OutgoingMessage, now_s: float) -> None:
        kind, payload = message
        self._rate_limiter.record_sent(self._compute_packet_bytes(kind, payload) + TCP_OVERHEAD_BYTES, now_s)
        self._connection.publish(build_topic(self._heartbeat.drone, kind), payload, retain=kind == "status")

    def _compute_packet_bytes(self, kind: str, payload: bytes) -> int:
        return len(payload) + len(build_topic(self._heartbeat.drone, kind).encode()) + MQTT_OVERHEAD_BYTES
