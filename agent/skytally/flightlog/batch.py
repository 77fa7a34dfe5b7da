"""Encode and decode a batch: the unit that is written, synced, checksummed, hash-chained and signed.

- A failed checksum indicates accidental corruption. A failed chain hash or signature under a valid
  checksum indicates tampering.
- A batch can be found and decoded without earlier data, so corruption loses only the batches it overlaps.
- A record of an unknown type, such as a later version writes, is not corruption. The checksums, chain
  and signature cover it and its sequence number is checked; it is then skipped and counted.
- A reader's time and memory are bounded by a constant multiple of the input size, for any input.
"""

import hashlib
import logging
import re
import struct
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import msgspec

from skytally.flightlog.keys import SigningKey, build_signed_message
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.records import LEG_SPAN, LOG_FORMAT, AnyRecord

logger = logging.getLogger(__name__)

MARKER = b"\x89SKY\r\n"
INITIAL_CHAIN_HASH = bytes(32)
"""The previous-batch hash that a flight's first batch stores."""
MAX_BODY_BYTES = 4 << 20
"""The maximum decompressed size of a body."""
MAX_COMPRESSION_RATIO = 100

# Marker, format, seal flag, first seq, last seq, record count, body size, previous hash, public key.
_HEADER = struct.Struct(">6sB?QQII32s32s")
_CRC_BYTES = 4
_BODY_OFFSET = _HEADER.size + _CRC_BYTES
_SIGNATURE_BYTES = 64
_TRAILER_BYTES = _SIGNATURE_BYTES + _CRC_BYTES


class UnknownRecord(msgspec.Struct, frozen=True):
    """The fields that every record has, from a record whose type this version does not define."""

    type: str
    seq: int
    t_s: float = 0.0
    utc_s: float = 0.0


_KNOWN_TAGS = frozenset(record_class.__struct_config__.tag for record_class in get_args(AnyRecord))
_FRAME_LINE_PREFIX = b'{"type":"frame",'
_RECORD_DECODER: msgspec.json.Decoder[AnyRecord] = msgspec.json.Decoder(AnyRecord)
_UNKNOWN_RECORD_DECODER = msgspec.json.Decoder(UnknownRecord)


class DecodedBody(NamedTuple):
    """The valid lines of a batch. Each list is in log order."""

    known_records: list[AnyRecord]
    unknown_records: list[UnknownRecord]
    skipped_frame_count: int = 0

    @property
    def valid_count(self) -> int:
        """The number of valid lines. It equals the batch header's record count unless a line is corrupt."""
        return len(self.known_records) + len(self.unknown_records) + self.skipped_frame_count


@dataclass(frozen=True, slots=True)
class Batch:
    """The bytes of one batch, and its parsed header fields."""

    data: bytes
    format: int
    has_seal: bool
    first_seq: int
    last_seq: int
    record_count: int
    previous_hash: bytes
    public_key: bytes

    @classmethod
    def from_bytes(cls, data: bytes) -> "Batch":
        """Parse the header of `data`, without verifying any checksum."""
        _, log_format, has_seal, first_seq, last_seq, record_count, _, previous_hash, public_key = (
            _HEADER.unpack_from(data)
        )
        return cls(data, log_format, has_seal, first_seq, last_seq, record_count, previous_hash, public_key)

    @property
    def starts_leg(self) -> bool:
        return self.first_seq % LEG_SPAN == 1

    @property
    def chain_hash(self) -> bytes:
        """The SHA-256 of all bytes, signature included. The next batch stores it as its previous hash."""
        return hashlib.sha256(self.data).digest()

    def build_checkpoint(self, flight_id: str) -> Checkpoint:
        """Build this batch's checkpoint. Its signature is valid only if `flight_id` is the one signed."""
        return Checkpoint(
            flight_id=flight_id,
            seq=self.last_seq,
            digest=hashlib.sha256(self.data[:-_TRAILER_BYTES]).hexdigest(),
            key=self.public_key.hex(),
            signature=self.data[-_TRAILER_BYTES:-_CRC_BYTES].hex(),
        )

    def decompress_body(self) -> bytes:
        """Decompress the body to JSON lines. Return b"" if it is not a zlib stream within the size limits."""
        body = self.data[_BODY_OFFSET:-_TRAILER_BYTES]
        decompressor = zlib.decompressobj()
        try:
            lines = decompressor.decompress(body, min(MAX_BODY_BYTES, MAX_COMPRESSION_RATIO * len(body)) + 1)
        except zlib.error:
            logger.debug("Cannot decompress the batch at seq=%d", self.first_seq, exc_info=True)
            return b""
        return lines if decompressor.eof else b""

    def decode_records(self) -> list[AnyRecord]:
        """Decode the records of known types, skipping unknown types and corrupt lines."""
        return self.decode_body().known_records

    def decode_body(self, frame_numbers: Collection[int] | None = None) -> DecodedBody:
        """Decode the records of known and unknown types, skipping corrupt lines.

        An unknown record counts as corrupt unless its `seq` is in the batch's range and in increasing order.
        Unless `frame_numbers` is None, frame records are counted without decoding in a batch that has none of
        those frames.
        """
        lines, skipped_count = self.decompress_body(), 0
        if frame_numbers is not None and not _mentions_any_frame(lines, frame_numbers):
            all_lines = lines.split(b"\n", self.record_count)
            other_lines = [line for line in all_lines if not line.startswith(_FRAME_LINE_PREFIX)]
            lines, skipped_count = b"\n".join(other_lines), len(all_lines) - len(other_lines)
        try:
            return DecodedBody(_RECORD_DECODER.decode_lines(lines), [], skipped_count)
        except (ValueError, RecursionError):  # at least one line is unknown or corrupt
            decoded_lines = [_decode_line(line) for line in lines.split(b"\n", self.record_count) if line]
        records = [record for record in decoded_lines if record is not None]
        seqs = [self.first_seq - 1, *(record.seq for record in records), self.last_seq + 1]
        body = DecodedBody([], [], skipped_count)
        for previous_seq, record, next_seq in zip(seqs, records, seqs[2:], strict=False):
            if not isinstance(record, UnknownRecord):
                body.known_records.append(record)
            elif previous_seq < record.seq < next_seq and self.first_seq <= record.seq <= self.last_seq:
                body.unknown_records.append(record)
        return body


def pack_batch(
    lines: Sequence[bytes], seqs: range, previous_hash: bytes, flight_id: str, key: SigningKey, seal: bool
) -> Batch:
    """Compress, chain and sign the JSON `lines`. `seqs` spans the first to the last record's `seq`."""
    uncompressed = b"\n".join([*lines, b""])
    body = zlib.compress(uncompressed)
    if len(uncompressed) > MAX_COMPRESSION_RATIO * len(body):  # readers would reject a decompression bomb
        body = zlib.compress(uncompressed, 0)
    public_key = key.public_key().public_bytes_raw()
    header = _HEADER.pack(
        MARKER, LOG_FORMAT, seal, seqs[0], seqs[-1], len(lines), len(body), previous_hash, public_key
    )
    signed_data = _append_crc(header) + body
    signature = key.sign(build_signed_message(flight_id, seqs[-1], hashlib.sha256(signed_data).digest()))
    return Batch.from_bytes(_append_crc(signed_data + signature))


def find_batches(data: bytes) -> Iterator[tuple[int, Batch]]:
    """Yield the byte offset and the batch for every batch in `data` whose checksums are valid."""
    # Ample for accidental corruption. Without a budget, forged headers could make the scan quadratic.
    scan_budget_bytes = 4 * len(data)
    offset = data.find(MARKER)
    while offset >= 0 and scan_budget_bytes > 0:
        size_bytes = _read_declared_size(data, offset)
        candidate = data[offset : offset + size_bytes] if offset + size_bytes <= len(data) else b""
        if candidate and _has_valid_crc(candidate):
            yield offset, Batch.from_bytes(candidate)
            offset = data.find(MARKER, offset + size_bytes)
        else:
            scan_budget_bytes -= max(len(candidate), _BODY_OFFSET)
            offset = data.find(MARKER, offset + 1)


def is_torn_write(tail: bytes) -> bool:
    """Return whether the unreadable `tail` matches a power loss: a truncated batch, or zeroed blocks."""
    has_zeroed_blocks = tail.startswith(b"\0") or tail.endswith(b"\0\0") or bytes(64) in tail
    return has_zeroed_blocks or len(tail) < max(_BODY_OFFSET, _read_declared_size(tail, 0))


def is_unknown_tag(tag: str) -> bool:
    """Return whether this version defines no record type with `tag`."""
    return tag not in _KNOWN_TAGS


def _mentions_any_frame(lines: bytes, frame_numbers: Collection[int]) -> bool:
    numbers = re.findall(rb'"frame":(\d{1,18})', lines) if frame_numbers else []
    return any(int(number) in frame_numbers for number in numbers)


def _decode_line(line: bytes) -> AnyRecord | UnknownRecord | None:
    """Decode one JSON line. Return None if it is corrupt, which includes a known type with invalid fields."""
    try:
        return _RECORD_DECODER.decode(line)
    except (ValueError, RecursionError):
        try:
            record = _UNKNOWN_RECORD_DECODER.decode(line)
        except (ValueError, RecursionError):  # callers detect and report this from the record count
            return None
        return record if is_unknown_tag(record.type) else None


def _read_declared_size(data: bytes, offset: int) -> int:
    """Return the batch size in bytes from the header at `offset`, or 0 if no valid header starts there."""
    header = data[offset : offset + _BODY_OFFSET]
    if len(header) < _BODY_OFFSET or not _has_valid_crc(header):
        return 0
    body_bytes: int = _HEADER.unpack_from(header)[6]
    return _BODY_OFFSET + body_bytes + _TRAILER_BYTES


def _append_crc(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "big")


def _has_valid_crc(data: bytes) -> bool:
    return _append_crc(data[:-_CRC_BYTES]) == data
