"""Write batches and images to disk. Every write blocks until it is synced, or raises OSError.

- A batch is synced before the next one is started, so a power loss can tear only the last batch.
- A failed write is retried with the same bytes at the same offset, so it leaves no stray bytes.
- Each leg starts a new segment and never modifies an earlier one.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from skytally.common.files import sync_directory
from skytally.flightlog.batch import INITIAL_CHAIN_HASH, Batch, pack_batch
from skytally.flightlog.directory import (
    HEADER_BACKUP_FILE,
    IMAGES_DIRECTORY,
    FlightLock,
    get_image_path,
    get_segment_path,
    list_segments,
)
from skytally.flightlog.keys import SigningKey

logger = logging.getLogger(__name__)

SEGMENT_BYTES = 1 << 20
"""The size at which a new segment starts. Small, because an interrupted upload resends a whole segment."""


class SegmentWriter:
    """Appends signed batches to one flight's segment files, holding the flight's exclusive lock."""

    def __init__(self, directory: Path, flight_id: str, key: SigningKey) -> None:
        self.directory = directory
        self._flight_id = flight_id
        self._key = key
        self._lock: FlightLock | None = None
        self._chain_hash = INITIAL_CHAIN_HASH
        self._segment_number = 1
        self._offset = 0

    def create_directory(self) -> None:
        """Create and lock the flight directory, unless already done. Raise FileExistsError if it exists."""
        if self._lock is None:
            self.directory.parent.mkdir(parents=True, exist_ok=True)
            self.directory.mkdir()
            self._lock = FlightLock(self.directory, exclusive=True)

    def resume_after(self, last_batch: Batch, lock: FlightLock) -> None:
        """Continue the chain after `last_batch` in a new segment, and take ownership of `lock`."""
        self._lock = lock
        self._chain_hash = last_batch.chain_hash
        last_segment = list_segments(self.directory)[-1]
        _write_and_sync(last_segment, 0, b"")  # a killed agent may have left `last_batch` unsynced
        if last_batch.previous_hash == INITIAL_CHAIN_HASH:
            self._initialize_directory(last_batch)
        self._segment_number = int(last_segment.stem) + 1

    def pack_next_batch(self, lines: Sequence[bytes], seqs: range, seal: bool = False) -> Batch:
        """Build the next batch of the chain from the JSON `lines`, without writing it."""
        return pack_batch(lines, seqs, self._chain_hash, self._flight_id, self._key, seal)

    def append_batch(self, batch: Batch) -> None:
        """Write and sync `batch`. After an OSError, call this again with the same batch."""
        self.create_directory()
        _write_and_sync(get_segment_path(self.directory, self._segment_number), self._offset, batch.data)
        if batch.previous_hash == INITIAL_CHAIN_HASH:
            self._initialize_directory(batch)
        if self._offset == 0:
            sync_directory(self.directory)
        self._chain_hash = batch.chain_hash
        self._offset += len(batch.data)
        if self._offset >= SEGMENT_BYTES:
            self._segment_number, self._offset = self._segment_number + 1, 0

    def write_image(self, name: str, jpeg: bytes) -> None:
        """Write and sync the new image file `name`. On an OSError, remove the partial file."""
        path = get_image_path(self.directory, name)
        path.touch(exist_ok=False)
        try:
            _write_and_sync(path, 0, jpeg)
            sync_directory(path.parent)
        except OSError:
            try:
                path.unlink()
            except OSError:
                logger.warning("%s: cannot remove the partly written image", path, exc_info=True)
            raise

    def close(self) -> None:
        """Release the flight's lock."""
        if self._lock:
            self._lock.close()

    def _initialize_directory(self, header_batch: Batch) -> None:
        _write_and_sync(self.directory / HEADER_BACKUP_FILE, 0, header_batch.data)
        (self.directory / IMAGES_DIRECTORY).mkdir(exist_ok=True)
        sync_directory(self.directory.parent)


def _write_and_sync(path: Path, offset: int, data: bytes) -> None:
    """Write `data` at `offset`. The file is opened on every call, so writing recovers after a remount."""
    with open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
