"""Verify a flight log's checksums, signatures, hash chain and image hashes.

- `damaged` is accidental corruption: bytes that fail a checksum. `altered` cannot be accidental: intact
  batches that are missing, out of order or wrongly signed, or an image whose hash is not the logged one.
- Records are yielded only from batches with a valid signature. Reading continues after a fault.
- A torn write at the end of a leg is a power loss, not a fault: none of its records was acknowledged.
- A record of an unknown type is verified with its batch, then counted and skipped.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec import Struct

from skytally.audit.settings import AuditSettings
from skytally.common.errors import InputError
from skytally.common.files import compute_sha256, read_bytes
from skytally.flightlog.batch import INITIAL_CHAIN_HASH, Batch
from skytally.flightlog.directory import (
    HEADER_BACKUP_FILE,
    IMAGES_DIRECTORY,
    MAX_LOG_FILE_BYTES,
    get_image_path,
    list_log_files,
    list_segments,
)
from skytally.flightlog.keys import has_valid_signature
from skytally.flightlog.reader import (
    CorruptSpan,
    FileOffset,
    read_first_batch,
    read_flight_header,
    scan_segment,
)
from skytally.schema.checkpoint import Checkpoint
from skytally.schema.messages import StationEvidence
from skytally.schema.records import AnyRecord, EndRecord, FlightHeader, ImageRecord

logger = logging.getLogger(__name__)

Integrity = Literal["sealed", "unsealed", "damaged", "altered"]
FindingKind = Literal["unsealed", "damaged", "altered"]
INTEGRITY_BY_SEVERITY: tuple[Integrity, ...] = ("sealed", "unsealed", "damaged", "altered")
"""In increasing order of severity."""
MAX_FINDINGS_PER_KIND = 20


class IntegrityFinding(Struct, frozen=True):
    """One fault in a log."""

    kind: FindingKind
    place: str
    """The location: a file and byte offset, an image path or a record number."""
    text: str

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"


class LogVerifier:
    """Verifies one log in a single pass. The attributes are final once the record iterator is exhausted."""

    def __init__(self, directory: Path, settings: AuditSettings, evidence: StationEvidence | None) -> None:
        self.directory = directory
        self.header = read_flight_header(directory)
        header_batch = read_first_batch(directory)
        assert header_batch is not None
        self.public_key_hex = header_batch.public_key.hex()
        self.findings: list[IntegrityFinding] = []
        self.has_all_records = True
        """Whether no record so far is missing."""
        self.matched_checkpoint_count = 0
        self.is_key_trusted = False
        self.dropped_image_count = 0
        self.unknown_record_count = 0
        self.unsigned_images = {
            name for name in list_log_files(directory) if name.startswith(IMAGES_DIRECTORY)
        }
        """Image files that no record describes. A power loss can leave some."""
        self._settings = settings
        self._header_batch = header_batch
        self._unmatched_checkpoints: dict[int, set[Checkpoint]] = {}
        self._station_keys = evidence.trusted_keys if evidence else None
        for checkpoint in evidence.heads if evidence else ():
            if checkpoint.flight_id == self.header.flight_id and has_valid_signature(checkpoint):
                self._unmatched_checkpoints.setdefault(checkpoint.seq, set()).add(checkpoint)
        self._chain_hash: bytes | None = INITIAL_CHAIN_HASH
        self._last_seq = 0
        self._is_sealed = False
        self._corrupt_spans: list[tuple[FileOffset, CorruptSpan]] = []
        """Those after the last accepted batch."""
        self._end_location = FileOffset(HEADER_BACKUP_FILE, 0)

    @property
    def integrity(self) -> Integrity:
        """The most severe kind of finding so far, or "sealed" if there is none."""
        kinds: list[Integrity] = ["sealed", *(finding.kind for finding in self.findings)]
        return max(kinds, key=INTEGRITY_BY_SEVERITY.index)

    @property
    def no_verdict_reason(self) -> str:
        """Why the log must not yield a verdict, or "" if it may."""
        if self.integrity == "altered":
            return "The log was altered, so it is no evidence of the detector's performance."
        if not self.is_key_trusted:
            return "The log's key is not trusted, so it is no evidence of the detector's performance."
        return ""

    def iter_verified_records(self, frame_numbers: Collection[int] | None = None) -> Iterator[AnyRecord]:
        """Yield each verified record after the header, once and in order.

        If `frame_numbers` is set, other frame records may be omitted. Their batches are still verified.
        """
        for path in list_segments(self.directory):
            for location, entry in _scan_file(path):
                if isinstance(entry, CorruptSpan):
                    self._corrupt_spans.append((location, entry))
                elif self._verify_batch(location, entry):
                    yield from self._decode_batch(location, entry, frame_numbers)
        self._check_tail()
        self._check_header_backup()
        self._check_unmatched_checkpoints()
        self._check_key()

    def _check_key(self) -> None:
        station_keys = self._station_keys
        if station_keys is None:  # a witness file without keys attests the key of its checkpoints
            station_keys = [self.public_key_hex] if self.matched_checkpoint_count else []
        self.is_key_trusted = self._settings.is_key_trusted(self.header, self.public_key_hex, station_keys)
        if not self.is_key_trusted and (reason := self._settings.get_key_rejection_reason(self.header)):
            self._add_finding("altered", "record 1", f"signed with the key {self.public_key_hex}, {reason}")

    def _add_finding(self, kind: FindingKind, location: object, text: str) -> None:
        if sum(finding.kind == kind for finding in self.findings) < MAX_FINDINGS_PER_KIND:
            logger.debug("%s is %s: %s: %s", self.directory, kind, location, text)
            self.findings.append(IntegrityFinding(kind, str(location), text))

    def _verify_batch(self, location: FileOffset, batch: Batch) -> bool:
        """Check the signature and position of `batch`, and return whether its records may be used."""
        checkpoint = batch.build_checkpoint(self.header.flight_id)
        seq_range = _format_seq_range(batch.first_seq, batch.last_seq)
        if self._is_sealed:
            self._add_finding("altered", location, f"{seq_range}: added after the seal")
        elif checkpoint.key != self.public_key_hex or not has_valid_signature(checkpoint):
            cause = (
                "signed with another key"
                if checkpoint.key != self.public_key_hex
                else "changed after signing"
            )
            self._add_finding("altered", location, f"{seq_range}: {cause}")
            self._chain_hash, self.has_all_records = (
                None,
                False,
            )  # None suppresses the resulting chain-break finding
        elif batch.first_seq <= self._last_seq:
            self._add_finding(
                "altered", location, f"{seq_range}: out of order, after record {self._last_seq}"
            )
        else:
            self._check_chain(location, batch)
            self._match_checkpoint(location, checkpoint)
            return True
        return False

    def _check_chain(self, location: FileOffset, batch: Batch) -> None:
        """Check that `batch` follows the last accepted batch, and classify any gap."""
        corrupt_spans, self._corrupt_spans = self._corrupt_spans, []
        if batch.previous_hash == self._chain_hash:
            for span_location, span in corrupt_spans:
                if not (span.is_torn_write and batch.starts_leg and self._last_seq):
                    text = f"{span.size_bytes:,} stray bytes; no record is lost"
                    self._add_finding("damaged", span_location, text)
            self._last_seq = batch.first_seq - 1 if batch.starts_leg else self._last_seq
        else:
            first_lost_seq = self._last_seq + 1
            if batch.starts_leg:
                lost_range = f"the end of a leg, from record {first_lost_seq}"
            else:
                lost_range = _format_seq_range(first_lost_seq, batch.first_seq - 1)
            if corrupt_spans:
                size_bytes = sum(span.size_bytes for _, span in corrupt_spans)
                cause = f"{size_bytes:,} bytes are unreadable" if size_bytes else "the segment is empty"
                self._add_finding("damaged", corrupt_spans[0][0], f"{cause}; lost: {lost_range}")
                self._discard_checkpoints_of_lost_batches(batch.first_seq)
            elif self._chain_hash is not None:
                has_gap = batch.first_seq > first_lost_seq
                cause = f"missing or replaced: {lost_range}" if has_gap else "batches replaced"
                self._add_finding("altered", location, f"the chain breaks here; {cause}")
            # If only the header batch is lost, its backup replaces it.
            self.has_all_records = (
                self.has_all_records
                and batch.previous_hash == self._header_batch.chain_hash
                and not self._last_seq
            )
            self._last_seq = batch.first_seq - 1
        self._chain_hash = batch.chain_hash
        self._end_location = FileOffset(location.file_name, location.offset + len(batch.data))

    def _decode_batch(
        self, location: FileOffset, batch: Batch, frame_numbers: Collection[int] | None
    ) -> Iterator[AnyRecord]:
        """Yield the records of a verified `batch`, checking their count and their image hashes."""
        body = batch.decode_body(frame_numbers)
        records, valid_count = body.known_records, body.valid_count
        self.unknown_record_count += len(body.unknown_records)
        expected_count = batch.last_seq - self._last_seq
        if valid_count != batch.record_count or expected_count != batch.record_count:
            self.has_all_records = False
            is_corrupt = valid_count != batch.record_count
            cause = "cannot be read" if is_corrupt else "were dropped while the disk was unavailable"
            seq_range = _format_seq_range(self._last_seq + 1, batch.last_seq)
            self._add_finding("damaged", location, f"{expected_count - valid_count:,} of {seq_range} {cause}")
        self._last_seq = batch.last_seq
        self._is_sealed = batch.has_seal and bool(records) and isinstance(records[-1], EndRecord)
        for record in records:
            if isinstance(record, ImageRecord):
                self._check_image(record)
            if not isinstance(record, FlightHeader):
                yield record

    def _check_image(self, record: ImageRecord) -> None:
        if record.shed:
            self.dropped_image_count += 1
            return
        relative_path = f"{IMAGES_DIRECTORY}/{record.name[:100]}"
        self.unsigned_images.discard(relative_path)
        if read_verified_image(self.directory, record) is None:
            text = f"missing, or its SHA-256 differs from the one in record {record.seq}"
            self._add_finding("altered", relative_path, text)

    def _match_checkpoint(self, location: FileOffset, checkpoint: Checkpoint) -> None:
        """Compare a batch's `checkpoint` with those that the station received for the same `seq`."""
        for received in self._unmatched_checkpoints.pop(checkpoint.seq, ()):
            if (received.key, received.digest) == (checkpoint.key, checkpoint.digest):
                self.matched_checkpoint_count += 1
            else:
                field_name = "key" if received.key != checkpoint.key else "hash"
                text = f"the station's checkpoint at record {checkpoint.seq} has a different {field_name}"
                self._add_finding("altered", location, text)

    def _discard_checkpoints_of_lost_batches(self, end_seq: int) -> None:
        """Discard checkpoints in a corrupt range before `end_seq`, except those that show another key."""
        for seq in [seq for seq in self._unmatched_checkpoints if self._last_seq < seq < end_seq]:
            if all(checkpoint.key == self.public_key_hex for checkpoint in self._unmatched_checkpoints[seq]):
                del self._unmatched_checkpoints[seq]

    def _check_tail(self) -> None:
        """Report a missing seal, and any bytes after the last batch other than a torn write."""
        for location, span in self._corrupt_spans:
            if self._is_sealed:
                self._add_finding("altered", location, f"{span.size_bytes:,} bytes added after the seal")
                return
            if not span.is_torn_write:
                text = f"unreadable; everything after record {self._last_seq} is lost"
                self._add_finding("damaged", location, text)
                self._discard_checkpoints_of_lost_batches(1 << 64)
                return
        if not self._is_sealed:
            text = f"the log ends after record {self._last_seq} with no seal"
            self._add_finding("unsealed", self._end_location, text)

    def _check_header_backup(self) -> None:
        backup_path = self.directory / HEADER_BACKUP_FILE
        entries = [entry for _, entry in _scan_file(backup_path)] if backup_path.is_file() else []
        if any(isinstance(entry, Batch) and entry != self._header_batch for entry in entries):
            self._add_finding("altered", HEADER_BACKUP_FILE, "it is not a copy of the first batch")
        elif entries != [self._header_batch] and self._last_seq > 1:  # a power loss can interrupt the backup
            self._add_finding("damaged", HEADER_BACKUP_FILE, "missing or unreadable; no record is lost")
        if not has_valid_signature(self._header_batch.build_checkpoint(self.header.flight_id)):
            self._add_finding("altered", "record 1", "the flight header was changed after signing")

    def _check_unmatched_checkpoints(self) -> None:
        if self._unmatched_checkpoints:
            seq = max(self._unmatched_checkpoints)
            text = f"the station has a checkpoint for a batch ending at record {seq}, which this log lacks"
            self._add_finding(
                "altered", self._end_location if seq > self._last_seq else f"record {seq}", text
            )


@contextmanager
def reject_invalid_records(location: object) -> Iterator[None]:
    """Convert errors caused by inconsistent records into an InputError that names `location`.

    A valid signature does not imply valid content: anyone can sign, for example, an out-of-range class index.
    """
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        raise InputError(f"{location}: the log contains inconsistent records ({error!r})") from error


def read_verified_image(directory: Path, record: ImageRecord) -> bytes | None:
    """Return the JPEG that `record` describes, or None if it is missing, unreadable or has another hash."""
    try:
        path = get_image_path(directory, record.name)
        if path.is_file() and compute_sha256(jpeg := read_bytes(path, MAX_LOG_FILE_BYTES)) == record.sha256:
            return jpeg
    except InputError:
        logger.info("%s: cannot read the image of record %d", directory, record.seq, exc_info=True)
    return None


def _scan_file(path: Path) -> list[tuple[FileOffset, Batch | CorruptSpan]]:
    """Return the batches and corrupt spans in `path`. An empty or unreadable file is one corrupt span."""
    try:
        return list(scan_segment(path)) or [(FileOffset(path.name, 0), CorruptSpan(0, is_torn_write=True))]
    except InputError:
        logger.info("Cannot read %s; treating the entire file as corrupt", path, exc_info=True)
        return [(FileOffset(path.name, 0), CorruptSpan(path.stat().st_size, is_torn_write=False))]


def _format_seq_range(first_seq: int, last_seq: int) -> str:
    return f"record {first_seq}" if first_seq == last_seq else f"records {first_seq} to {last_seq}"
