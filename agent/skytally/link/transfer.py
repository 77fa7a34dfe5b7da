"""Reliable transfer of records: chunking, reassembly, scheduling and flow control. No socket and no clock.

- A large payload is split into chunks, because one large message can block a slow link indefinitely.
- The receiver accepts only a chunk that extends its contiguous prefix, and acknowledges the prefix length.
  After a loss or a restart the sender resumes there, so chunks may be lost, duplicated or reordered.
- Queues are served in priority order and, within a queue, the newest record first.
- A failing detector can produce finds faster than their crops can be sent. Spot checks, which would reveal
  the failure, and the track are then served round-robin with the crops.
- About half a second of measured throughput is unacknowledged at any time. A new find therefore waits
  behind a short queue, even on a radio far slower than the configured bandwidth.
- There is no retransmission timer. The link preserves order, so when the station acknowledges a status,
  all unacknowledged data sent before that status is known to be lost. A slow link causes no duplicates.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skytally.link.outbox import Outbox
from skytally.link.protocol import InvalidMessageError, decode_message, encode_message
from skytally.schema.messages import ChunkHeader, RecordAck, RecordMessage
from skytally.schema.records import AnyRecord, ImageRecord

logger = logging.getLogger(__name__)

CHUNK_BYTES = 2000
"""A quarter of a second at 64 kbit/s."""
MAX_PAYLOAD_BYTES = 32 << 20
MAX_BUFFERED_BYTES = 256 << 20
MAX_BUFFERED_PAYLOADS = 2000


def encode_chunk(
    flight_id: str,
    seq: int,
    payload: bytes,
    offset: int,
    size_bytes: int = CHUNK_BYTES,
    *,
    start_utc_s: float | None = None,
    run_id: str | None = None,
) -> bytes:
    """Encode a chunk message: a JSON header line, then up to `size_bytes` of `payload` from `offset`."""
    header = ChunkHeader(
        flight_id=flight_id,
        began_utc_s=start_utc_s,
        run=run_id,
        seq=seq,
        offset=offset,
        size_bytes=len(payload),
    )
    return encode_message(header) + b"\n" + payload[offset : offset + size_bytes]


def decode_chunk(message_body: bytes) -> tuple[ChunkHeader, bytes]:
    """Split a chunk message into its header and data. Raises `InvalidMessageError` if either is invalid."""
    header_line, _, data = message_body.partition(b"\n")
    header = decode_message(header_line, ChunkHeader)
    if header.size_bytes > MAX_PAYLOAD_BYTES:
        raise InvalidMessageError(
            f"chunk size_bytes={header.size_bytes} is larger than the limit of {MAX_PAYLOAD_BYTES >> 20} MB"
        )
    if not data or header.offset + len(data) > header.size_bytes:
        raise InvalidMessageError(
            f"chunk data must be non-empty and end within size_bytes={header.size_bytes}, "
            f"got {len(data)} bytes at offset={header.offset}"
        )
    return header, data


class ChunkAssembler:
    """Reassembles chunked payloads. Above the buffer limits, it evicts the least recently updated one."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str, int, int, str | None], bytearray] = {}
        self._buffered_bytes = 0

    def add_chunk(self, drone: str, header: ChunkHeader, data: bytes) -> bytes | int:
        """Return the payload if `data` completes it, or else the length of the prefix received so far."""
        key = (drone, header.flight_id, header.seq, header.size_bytes, header.run)
        buffer = self._buffers.pop(key, bytearray())
        self._buffered_bytes -= len(buffer)
        if header.offset <= len(buffer):
            buffer += data[len(buffer) - header.offset :]
        if len(buffer) == header.size_bytes:
            return bytes(buffer)
        self._buffers[key] = buffer
        self._buffered_bytes += len(buffer)
        while self._buffered_bytes > MAX_BUFFERED_BYTES or len(self._buffers) > MAX_BUFFERED_PAYLOADS:
            oldest_key = next(iter(self._buffers))
            self._buffered_bytes -= len(self._buffers.pop(oldest_key))
            logger.warning(
                "Reassembly buffer is full: dropped a partial record (drone=%r, flight=%r, seq=%d)",
                *oldest_key[:3],
            )
        return len(buffer)


MIN_WINDOW_BYTES = 2 * CHUNK_BYTES
WINDOW_S = 0.5
WINDOW_GROWTH_FACTOR = 1.2
FIND_RESERVE_BYTES = 2 * CHUNK_BYTES
"""Finds may exceed the send window by this much, so that images cannot starve them."""
MAX_PRIORITY_CROPS = 10
"""With more crops queued than this, crops lose their priority over spot checks."""


class OutgoingMessage(NamedTuple):
    kind: str
    payload: bytes


def encode_record_message(
    flight_id: str, record: AnyRecord, *, start_utc_s: float | None = None, run_id: str | None = None
) -> bytes:
    """Encode `record` as the payload of a `record` message."""
    return encode_message(
        RecordMessage(flight_id=flight_id, began_utc_s=start_utc_s, run=run_id, record=record)
    )


@dataclass
class _TransferState:
    outbox: Outbox
    seq: int
    queue_name: str
    payload: bytes
    is_chunked: bool
    sent_bytes: int = 0
    acked_bytes: int = 0
    heartbeat_seq: int = 0
    """Of the last status published before this transfer's latest message."""


class TransferScheduler:
    """Selects the next record or chunk to send from the outboxes, within the send window.

    `heartbeat_seq` is always the sequence number of the latest status published.
    """

    def __init__(self, run_id: str | None = None) -> None:
        self._run_id = run_id
        self._transfers: dict[tuple[str, int], _TransferState] = {}
        self._recent_acks: deque[tuple[float, int]] = deque()
        """The time and the newly acknowledged byte count of each acknowledgement in the last `WINDOW_S`."""
        self._round_robin_queues = ["crops", "picks", "checks", "track", "injections"]
        """Least recently served first."""

    def pop_find_message(
        self, outboxes: Sequence[Outbox], heartbeat_seq: int, now_s: float
    ) -> OutgoingMessage | None:
        """Return the next message of a find, or None if there is none or the window and reserve are full."""
        if self._compute_free_window_bytes(now_s) + FIND_RESERVE_BYTES <= 0:
            return None
        return self._pop_from_queue("finds", outboxes, heartbeat_seq)

    def pop_message(
        self, outboxes: Sequence[Outbox], heartbeat_seq: int, now_s: float
    ) -> OutgoingMessage | None:
        """Return the highest-priority message, or None if there is none or the window is full."""
        if self._compute_free_window_bytes(now_s) <= 0:
            return None
        priority_queues = ["finds", "flight", "notes"]
        if sum(len(outbox.queues["crops"]) for outbox in outboxes) <= MAX_PRIORITY_CROPS:
            priority_queues.append("crops")
        for queue_name in (*priority_queues, *self._round_robin_queues):
            if message := self._pop_from_queue(queue_name, outboxes, heartbeat_seq):
                self._round_robin_queues.sort(key=lambda name: name == queue_name)
                return message
        return None

    def handle_ack(self, ack: RecordAck, now_s: float) -> None:
        """Finish the transfers that `ack` reports as stored or rejected, and advance the partial ones."""
        for seq in (*ack.stored, *ack.rejected):
            if transfer := self._transfers.pop((ack.flight_id, seq), None):
                self._recent_acks.append((now_s, max(0, transfer.sent_bytes - transfer.acked_bytes)))
        for seq, acked_bytes in ack.partial.items():
            transfer = self._transfers.get((ack.flight_id, seq))
            if transfer and acked_bytes < len(transfer.payload):
                new_bytes = min(CHUNK_BYTES, max(0, acked_bytes - transfer.acked_bytes))
                self._recent_acks.append((now_s, new_bytes))
                transfer.acked_bytes = acked_bytes
                transfer.sent_bytes = max(transfer.sent_bytes, acked_bytes)

    def rewind_lost_transfers(self, acked_heartbeat_seq: int) -> None:
        """Schedule the retransmission of all unacknowledged data sent before status `acked_heartbeat_seq`."""
        for transfer in self._transfers.values():
            if transfer.heartbeat_seq < acked_heartbeat_seq and transfer.sent_bytes != transfer.acked_bytes:
                logger.debug("Retransmitting seq=%d from offset %d", transfer.seq, transfer.acked_bytes)
                transfer.sent_bytes = transfer.acked_bytes

    def _compute_free_window_bytes(self, now_s: float) -> float:
        while self._recent_acks and self._recent_acks[0][0] < now_s - WINDOW_S:
            self._recent_acks.popleft()
        acked_bytes = sum(size_bytes for _, size_bytes in self._recent_acks)
        unacked_bytes = sum(state.sent_bytes - state.acked_bytes for state in self._transfers.values())
        return max(MIN_WINDOW_BYTES, WINDOW_GROWTH_FACTOR * acked_bytes) - unacked_bytes

    def _pop_from_queue(
        self, queue_name: str, outboxes: Sequence[Outbox], heartbeat_seq: int
    ) -> OutgoingMessage | None:
        transfer = self._select_transfer(queue_name, outboxes)
        if transfer is None:
            return None
        offset, transfer.heartbeat_seq = transfer.sent_bytes, heartbeat_seq
        transfer.sent_bytes = min(offset + CHUNK_BYTES, len(transfer.payload))
        if transfer.is_chunked:
            outbox = transfer.outbox
            chunk = encode_chunk(
                outbox.flight_id,
                transfer.seq,
                transfer.payload,
                offset,
                start_utc_s=outbox.start_utc_s,
                run_id=self._run_id,
            )
            return OutgoingMessage("chunk", chunk)
        return OutgoingMessage("record", transfer.payload)

    def _select_transfer(self, queue_name: str, outboxes: Sequence[Outbox]) -> _TransferState | None:
        """Return the queue's transfer with unsent bytes, or else start one for its newest unsent record."""
        for transfer in self._transfers.values():
            if transfer.queue_name == queue_name and transfer.sent_bytes < len(transfer.payload):
                return transfer
        for outbox in outboxes:
            for record in outbox.list_in_sending_order(queue_name):
                is_unsent = (outbox.flight_id, record.seq) not in self._transfers
                if is_unsent and (new_transfer := self._start_transfer(outbox, queue_name, record)):
                    return new_transfer
        return None

    def _start_transfer(self, outbox: Outbox, queue_name: str, record: AnyRecord) -> _TransferState | None:
        """Return None if the record's image is not loaded yet, or the payload is too large to send."""
        if isinstance(record, ImageRecord) and record.seq not in outbox.jpegs:
            return None
        payload = encode_record_message(
            outbox.flight_id, record, start_utc_s=outbox.start_utc_s, run_id=self._run_id
        )
        is_chunked = len(payload) > CHUNK_BYTES or isinstance(record, ImageRecord)
        if is_chunked:
            payload += b"\n" + outbox.jpegs.get(record.seq, b"")
        if len(payload) > MAX_PAYLOAD_BYTES:
            logger.warning(
                "Flight %s: dropped record seq=%d from the outbox: %d bytes exceeds the limit of %d. "
                "The upload still includes it",
                outbox.flight_id,
                record.seq,
                len(payload),
                MAX_PAYLOAD_BYTES,
            )
            outbox.remove_records([record.seq])
            return None
        transfer = _TransferState(outbox, record.seq, queue_name, payload, is_chunked)
        self._transfers[outbox.flight_id, record.seq] = transfer
        return transfer
