"""The bounded in-memory buffer of unwritten records and images, for one producer and one consumer thread.

While the disk is unavailable, data is dropped in this order: spot-check images, images of finds, periodic
records (one per frame or second), and last the finds, events and the crew's annotations.
"""

import threading
from collections import deque
from typing import NamedTuple

from skytally.flightlog.batch import MAX_BODY_BYTES
from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    FlightHeader,
    Frame,
    ImageRecord,
    Label,
    ResumeRecord,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)

MAX_PERIODIC_RECORD_BYTES = 12 << 20
"""The buffered size above which periodic records are dropped."""
MAX_RECORD_BYTES = 16 << 20
"""The buffered size above which all records are dropped, except those that start a leg or end the flight."""
MAX_IMAGE_BYTES = 12 << 20
TARGET_BATCH_BYTES = 1 << 20
"""The uncompressed size at which a batch is split."""
_RECORD_OVERHEAD_BYTES = 150  # the Python objects of one BufferedRecord


class BufferedRecord(NamedTuple):
    """A record encoded as a JSON line."""

    seq: int
    line: bytes
    image_record: ImageRecord | None
    needs_own_batch: bool
    """True for a record that must survive the corruption of its neighbours."""
    continues_group: bool
    """True if the record belongs in the same batch as the previous one."""


class WriteBuffer:
    """A FIFO queue of encoded records, and the JPEG data that they refer to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: deque[BufferedRecord] = deque()
        self._group: list[BufferedRecord] | None = None
        self._images: dict[str, bytes] = {}
        self.record_bytes = 0
        self.image_bytes = 0

    def __len__(self) -> int:
        return len(self._records)

    def add_record(self, record: AnyRecord, line: bytes) -> bool:
        """Queue `record`, encoded as `line`. Return False if `line` is too long or the buffer is full."""
        needs_own_batch = isinstance(record, FlightHeader | ResumeRecord | EndRecord)
        capacity_bytes = MAX_PERIODIC_RECORD_BYTES if _is_periodic(record) else MAX_RECORD_BYTES
        is_full = self.record_bytes + len(line) > capacity_bytes
        if len(line) >= MAX_BODY_BYTES or (is_full and not needs_own_batch):
            return False
        image_record = record if isinstance(record, ImageRecord) else None
        with self._lock:
            queue = self._records if self._group is None else self._group
            queue.append(BufferedRecord(record.seq, line, image_record, needs_own_batch, bool(self._group)))
            self.record_bytes += len(line) + _RECORD_OVERHEAD_BYTES
        return True

    def begin_group(self) -> None:
        """Withhold the following records from the consumer until `end_group`."""
        self._group = []

    def end_group(self) -> None:
        with self._lock:
            self._records.extend(self._group or ())
            self._group = None

    def pop_batch(self) -> list[BufferedRecord]:
        """Remove and return the oldest records, as many as belong in one batch."""
        batch: list[BufferedRecord] = []
        batch_bytes = 0
        with self._lock:
            while self._records:
                record = self._records[0]
                batch_bytes += len(record.line) + _RECORD_OVERHEAD_BYTES
                max_bytes = TARGET_BATCH_BYTES * (2 if record.continues_group else 1)
                if batch and (record.needs_own_batch or batch[0].needs_own_batch or batch_bytes > max_bytes):
                    break
                batch.append(self._records.popleft())
                self.record_bytes -= len(record.line) + _RECORD_OVERHEAD_BYTES
        return batch

    def add_image(self, name: str, jpeg: bytes) -> None:
        """Buffer `jpeg`, evicting older images above MAX_IMAGE_BYTES, spot checks first.

        An image that cannot be written stays buffered until it is evicted, so the link can still send it.
        """
        with self._lock:
            self._discard_image(name)
            self._images[name] = jpeg
            self.image_bytes += len(jpeg)
            while self.image_bytes > MAX_IMAGE_BYTES and len(self._images) > 1:
                older_names = [other for other in self._images if other != name]
                spot_check_names = (other for other in older_names if not other.startswith("find-"))
                self._discard_image(next(spot_check_names, older_names[0]))

    def get_image(self, name: str) -> bytes | None:
        return self._images.get(name)

    def remove_image(self, name: str) -> None:
        with self._lock:
            self._discard_image(name)

    def _discard_image(self, name: str) -> None:
        self.image_bytes -= len(self._images.pop(name, b""))


def _is_periodic(record: AnyRecord) -> bool:
    if isinstance(record, SpotCheckRequest):
        return record.picture is None  # a pick without an image is for a label file, up to one per frame
    return isinstance(record, Frame | SummaryRecord | TrackPoint) or (
        isinstance(record, Label) and record.final
    )
