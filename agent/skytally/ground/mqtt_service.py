"""The station's MQTT client. One thread handles the drones' messages and sends the crew's annotations.

- Messages received together are committed together, and only then acknowledged. So are duplicates.
- Record acks are sent before status acks: on a status ack, a drone treats earlier unacked records as lost.
- An annotation is resent until the drone reports that it is on its disk.
- An invalid message is counted and shown, and processing continues. If it could have been a find or a
  status, for example from a drone with a later protocol version, it is also shown to the crew as a fault.
- Only a record that is stored, with the same content, is acknowledged as stored. One that is invalid, of an
  unknown type or in conflict with a stored one is reported as rejected. The drone's log still contains it.
- Agents that share a drone name and flight ID get separate flights, by start time, and separate acks.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product

from skytally.flightlog.batch import UnknownRecord, is_unknown_tag
from skytally.flightlog.keys import has_valid_signature
from skytally.ground.auth import STATION_USER
from skytally.ground.drone_keys import DroneKey
from skytally.ground.flight_state import FlightState, hash_record
from skytally.ground.state import StationState
from skytally.ground.validation import validate_record, validate_seq
from skytally.link.annotation_inbox import build_annotation_message
from skytally.link.connection import IncomingMessage, MqttConnection
from skytally.link.protocol import (
    DRONE_MESSAGE_KINDS,
    InvalidMessageError,
    build_topic,
    decode_message,
    encode_message,
    validate_message_id,
)
from skytally.link.settings import LinkSettings, is_loopback
from skytally.link.transfer import ChunkAssembler, decode_chunk
from skytally.schema.messages import (
    AnnotationAck,
    CheckpointMessage,
    ChunkHeader,
    Ping,
    RecordAck,
    RecordMessage,
    StatusAck,
    StatusMessage,
    SummaryMessage,
    TransferMessage,
)
from skytally.schema.records import CrewRecord, ImageRecord

logger = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.1
RESEND_INTERVAL_S = 3.0
MAX_ANNOTATIONS_IN_FLIGHT = 20
"""Per drone, so that a backlog does not saturate a link that has just reconnected."""
FAULT_DISPLAY_S = 60.0


class _UntypedRecordMessage(TransferMessage, kw_only=True):
    """The fields of a record message that do not depend on the record type."""

    record: UnknownRecord


@dataclass
class _PendingAcks:
    """The acknowledgements for one batch of messages."""

    record_acks: dict[tuple[str, str, str | None], RecordAck] = field(default_factory=dict)
    """By drone name, flight ID and run ID."""
    status_acks: dict[tuple[str, str], StatusAck] = field(default_factory=dict)
    """By drone name and run ID."""

    def get_record_ack(self, drone: str, message: TransferMessage) -> RecordAck:
        """Return the ack for the sender of `message`, whose flight ID must be valid."""
        ack = RecordAck(flight_id=message.flight_id, run=message.run)
        return self.record_acks.setdefault((drone, message.flight_id, message.run), ack)


class MqttService:
    """Applies the messages from the broker in `link` to `state`, and sends acks and annotations."""

    def __init__(self, state: StationState, link: LinkSettings) -> None:
        self.connection = MqttConnection(
            link, STATION_USER, [build_topic("+", kind) for kind in DRONE_MESSAGE_KINDS]
        )
        self.unexpected_error = ""
        """The last unexpected exception, formatted for the crew."""
        self._unexpected_error_s = float("-inf")
        self._state = state
        # A broker that admits the station without a password admits anyone who can connect to it.
        self._are_drones_authenticated = is_loopback(link.address.host) or bool(
            link.get_credentials(STATION_USER)[1]
        )
        self._assembler = ChunkAssembler()
        self._last_sent_s: dict[str, float] = {}
        """By annotation ID."""
        self._last_rejection: tuple[str, float] = ("", float("-inf"))
        """The reason and time of the last rejected status or record."""
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="mqtt-service", daemon=True)

    @property
    def fault_message(self) -> str:
        """Why the crew may not be receiving updates, or an empty string."""
        if not self.connection.connected:
            return f"The station cannot hear any drone. {self.connection.address}: {self.connection.fault}."
        reason, rejected_s = self._last_rejection
        if time.monotonic() - rejected_s < FAULT_DISPLAY_S:
            return f"Alerts may be missing: the station cannot use a {reason}"
        return self.unexpected_error if time.monotonic() - self._unexpected_error_s < FAULT_DISPLAY_S else ""

    def start(self) -> None:
        self.connection.start()
        self._thread.start()

    def close(self) -> None:
        self._is_stopping = True
        self.connection.wake_event.set()
        self._thread.join()
        self.connection.close(1.0)

    def _run(self) -> None:
        while not self._is_stopping:
            messages = self.connection.receive_messages(POLL_INTERVAL_S)
            with self._catch_unexpected_errors():
                self.process_batch(messages, time.monotonic())

    @contextmanager
    def _catch_unexpected_errors(self) -> Iterator[None]:
        """Report an exception instead of raising it, so that a bug neither stops the thread nor is hidden."""
        try:
            yield
        except Exception as error:
            error_message = f"The station met an error and carries on: {error!r}"
            if error_message != self.unexpected_error:
                logger.exception("Unexpected error while processing MQTT messages")
            self.unexpected_error, self._unexpected_error_s = error_message, time.monotonic()

    def process_batch(self, messages: list[IncomingMessage], now_s: float) -> None:
        """Handle and commit `messages`, send their acks, and send the annotations that are due at `now_s`."""
        acks = _PendingAcks()
        with self._state.lock:
            for message in messages:
                with self._catch_unexpected_errors():
                    try:
                        self._handle_message(message, acks, now_s)
                    except InvalidMessageError as error:
                        self._reject_message(message, error, now_s)
        if self._state.database.commit():
            for (drone, *_), record_ack in acks.record_acks.items():
                self._publish(drone, "ack", record_ack)
        for (drone, _), status_ack in acks.status_acks.items():
            self._publish(drone, "receipt", status_ack)
        with self._state.lock:
            self._deliver_annotations(now_s)
            self._state.registry.unload_earlier_flights()

    def _reject_message(self, message: IncomingMessage, error: InvalidMessageError, now_s: float) -> None:
        reason = f"{message.kind} from {message.drone[:40]}: {error}"
        self._state.record_rejection(reason)
        if message.kind in ("status", "record", "chunk") and not message.retained:
            self._last_rejection = reason, now_s

    def _handle_message(self, message: IncomingMessage, acks: _PendingAcks, now_s: float) -> None:
        drone, payload = validate_message_id(message.drone, "the drone name"), message.payload
        match message.kind:
            case "status" if payload:  # An empty payload only clears the retained message.
                self._handle_status(
                    drone, decode_message(payload, StatusMessage), message.retained, acks, now_s
                )
            case "summary":
                summary = decode_message(payload, SummaryMessage)
                _check_sender(drone, summary.drone)
                self._state.ingest_summary(summary)
            case "record":
                self._handle_record(drone, payload, b"", acks)
            case "chunk":
                self._handle_chunk(drone, payload, acks)
            case "head":
                self._handle_checkpoint(drone, decode_message(payload, CheckpointMessage))
            case "taken":
                self._handle_annotation_ack(drone, decode_message(payload, AnnotationAck))
            case "ping":
                run_id = decode_message(payload, Ping).run
                acks.status_acks[drone, run_id] = self._build_status_ack(run_id, 0, None, now_s)

    def _handle_status(
        self, drone: str, status: StatusMessage, is_retained: bool, acks: _PendingAcks, now_s: float
    ) -> None:
        _check_sender(drone, status.drone)
        if self._state.ingest_status(status, is_retained, now_s):
            flight = self._state.find_flight(status)
            acks.status_acks[drone, status.run] = self._build_status_ack(
                status.run, status.beat, flight, now_s
            )

    def _build_status_ack(
        self, run_id: str, heartbeat_seq: int, flight: FlightState | None, now_s: float
    ) -> StatusAck:
        return StatusAck(
            run=run_id,
            beat=heartbeat_seq,
            station=self._state.run_id,
            clock_s=round(now_s, 2),
            waiting=flight.count_open_spot_checks().search if flight else 0,
        )

    def _handle_chunk(self, drone: str, payload: bytes, acks: _PendingAcks) -> None:
        chunk, data = decode_chunk(payload)
        if self._starts_stored_record(drone, chunk, data):
            acks.get_record_ack(drone, chunk).stored.append(chunk.seq)
        elif isinstance(assembled := self._assembler.add_chunk(drone, chunk, data), int):
            acks.get_record_ack(drone, chunk).partial[chunk.seq] = assembled
        else:
            record_json, _, jpeg = assembled.partition(b"\n")
            self._handle_record(drone, record_json, jpeg, acks)

    def _starts_stored_record(self, drone: str, chunk: ChunkHeader, data: bytes) -> bool:
        """Return whether `data` begins with a stored record, so that its image need not be sent again."""
        flight = self._state.registry.get_or_create_flight(drone, chunk.flight_id, chunk.began_utc_s)
        record_json, newline, _ = data.partition(b"\n")
        if chunk.offset or not newline or chunk.seq not in flight.record_hashes:
            return False
        return flight.record_hashes[chunk.seq] == hash_record(
            decode_message(record_json, RecordMessage).record
        )

    def _handle_record(self, drone: str, payload: bytes, jpeg: bytes, acks: _PendingAcks) -> None:
        message = _decode_record_message(payload)
        record, ack = message.record, acks.get_record_ack(drone, message)
        if isinstance(record, UnknownRecord):
            ack.rejected.append(record.seq)
            self._state.record_rejection(f"record from {drone}: unknown type {record.type[:40]!r}")
            return
        try:
            validate_record(record, jpeg)
            jpeg = jpeg if isinstance(record, ImageRecord) else b""
            self._state.ingest_record(drone, message.flight_id, record, jpeg, message.began_utc_s)
        except Exception:
            # Without a response, the record's retransmissions would fill the drone's send window.
            ack.rejected.append(record.seq)
            raise
        ack.stored.append(record.seq)

    def _handle_checkpoint(self, drone: str, message: CheckpointMessage) -> None:
        if message.head.flight_id != message.flight_id or not has_valid_signature(message.head):
            raise InvalidMessageError(
                f"checkpoint signature is not valid for flight {message.flight_id[:40]!r}"
            )
        flight = self._state.registry.get_or_create_flight(drone, message.flight_id, message.began_utc_s)
        self._state.database.put_checkpoint(flight.row.key, message.head)
        self._state.drone_keys.record_checkpoint_key(
            DroneKey(drone, message.head.key), is_authenticated=self._are_drones_authenticated
        )

    def _handle_annotation_ack(self, drone: str, ack: AnnotationAck) -> None:
        flights = self._state.registry.list_loaded_flights(drone, ack.flight_id)
        for flight, annotation_id in product(flights, (*ack.logged, *ack.declined)):
            if command_ack := flight.command_acks.pop(annotation_id, None):
                command_ack.set_result(ack.declined.get(annotation_id, ""))
            if (submission := flight.delivery.submissions.get(annotation_id)) and not submission.is_logged:
                submission.is_logged = annotation_id not in ack.declined
                submission.rejection_reason = reason = ack.declined.get(annotation_id, "")
                if reason:
                    logger.warning("Drone %s rejected annotation %s: %.200r", drone, annotation_id, reason)
                self._state.ingest_submission(flight, submission)

    def _deliver_annotations(self, now_s: float) -> None:
        """Send unlogged annotations to live drones, and create finds from labels that cannot be delivered."""
        live_flights = set(self._state.iter_live_flights(now_s)) if self.connection.connected else set()
        unacked_counts: Counter[str] = Counter()
        for flight in self._state.flights.values():
            drone = flight.row.drone
            if flight.update_link_state(flight in live_flights, now_s):
                self._state.registry.flight_changes.mark_changed(flight.row.key)
            for annotation in flight.delivery.list_unlogged():
                if flight in live_flights and not flight.delivery.submissions[annotation.id].rejection_reason:
                    unacked_counts[drone] += 1
                    elapsed_s = now_s - self._last_sent_s.get(annotation.id, -RESEND_INTERVAL_S)
                    if elapsed_s >= RESEND_INTERVAL_S and unacked_counts[drone] <= MAX_ANNOTATIONS_IN_FLIGHT:
                        self._last_sent_s[annotation.id] = now_s
                        self.publish_annotation(flight, annotation)

    def publish_annotation(self, flight: FlightState, annotation: CrewRecord) -> None:
        """Send `annotation` once to the drone of `flight`. The caller holds the state's lock."""
        row = flight.row
        kind, message = build_annotation_message(row.flight_id, annotation)
        is_ambiguous = len(self._state.registry.list_loaded_flights(row.drone, row.flight_id)) > 1
        if is_ambiguous and row.start_utc_s is not None:
            message.began_utc_s = row.start_utc_s
        self._publish(row.drone, kind, message)

    def _publish(self, drone: str, kind: str, message: object) -> None:
        self.connection.publish(build_topic(drone, kind), encode_message(message))


def _decode_record_message(payload: bytes) -> RecordMessage | _UntypedRecordMessage:
    """Decode a record of any type. Raises `InvalidMessageError` if it cannot be identified in an ack."""
    message: RecordMessage | _UntypedRecordMessage
    try:
        message = decode_message(payload, RecordMessage)
    except InvalidMessageError:
        message = decode_message(payload, _UntypedRecordMessage)
        if not is_unknown_tag(message.record.type):
            raise
    validate_seq(message.record.seq)
    validate_message_id(message.flight_id, "the flight ID")
    return message


def _check_sender(topic_drone: str, payload_drone: str) -> None:
    if payload_drone != topic_drone:
        raise InvalidMessageError(
            f"drone must be {topic_drone!r} as in the topic, got {payload_drone[:40]!r}"
        )
