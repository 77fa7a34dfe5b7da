"""One flight's unacknowledged records: a bounded in-memory cache over the flight log, which holds them all.

- Records wait in queues, by priority. A queue keeps its newest records in memory, so finds are sent even
  when disk writes fail.
- Records evicted from a full queue become its gap: a range of the log to reload later. Memory use is
  therefore bounded, however long the link is down.
- Only the station's acknowledgement or rejection removes a record. A gap may also cover acknowledged records.
"""

import logging
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from skytally.schema.records import (
    AnyRecord,
    EndRecord,
    Event,
    Find,
    FlightHeader,
    ImageRecord,
    Injection,
    Label,
    ReferenceCommand,
    ReferencePass,
    Review,
    SpotCheckRequest,
    TrackPoint,
)
from skytally.schema.reference import ConditionChange

logger = logging.getLogger(__name__)

QUEUE_CAPACITIES = {
    "finds": 1000,
    "flight": 2,
    "notes": 200,
    "crops": 1000,
    "picks": 100,
    "checks": 100,
    "track": 200,
    "injections": 100,
}
"""In records, by queue name. The names are stored in `outbox.json` and must not change."""
SPOT_CHECK_QUEUES = ("picks", "checks")
IMAGE_QUEUES = ("crops", "checks")
END_OF_LOG_SEQ = 1 << 62


def get_queue_name(record: AnyRecord) -> str | None:
    """Return the name of the queue for `record`, or None if the record is not sent to the station."""
    match record:
        case Find():
            return "finds"
        case FlightHeader() | EndRecord():
            return "flight"
        case Label(final=False) | Review() | ReferenceCommand() | ReferencePass():
            return "notes"
        case Event() if record.kind != "refused_message":
            return "notes"
        case SpotCheckRequest():
            return "picks"
        case ImageRecord():
            return "checks" if record.name.startswith(("check-", "injected-")) else "crops"
        case Injection(change=ConditionChange()) if record.targets:
            return "injections"
        case TrackPoint():
            return "track"
    return None


def is_ground_truth_label(record: AnyRecord) -> bool:
    """Return whether `record` is a label from a file or the simulator. The crew then gets no spot checks."""
    return isinstance(record, Label) and record.final


class SequenceRange(NamedTuple):
    """The records with `after_seq < seq <= last_seq`."""

    after_seq: int
    last_seq: int


class Outbox:
    """The send queues of the flight in `directory`.

    `previous_legs_end_seq` bounds the records that earlier runs of the agent wrote: each queue's initial gap.
    """

    def __init__(
        self, directory: Path, previous_legs_end_seq: int = 0, start_utc_s: float | None = None
    ) -> None:
        self.directory = directory
        self.flight_id = directory.name
        self.start_utc_s = start_utc_s
        """The timestamp of the flight's header, or None if that is unreadable."""
        self.queues: dict[str, dict[int, AnyRecord]] = {name: {} for name in QUEUE_CAPACITIES}
        """The records in memory, by queue name and sequence number."""
        self.gaps: dict[str, SequenceRange] = {}
        """By queue name, for the queues that have records only on disk."""
        if previous_legs_end_seq:
            self.gaps = dict.fromkeys(QUEUE_CAPACITIES, SequenceRange(0, previous_legs_end_seq))
        self.jpegs: dict[int, bytes] = {}
        """The prefetched data of the next images to send, by sequence number."""
        self._max_seq = previous_legs_end_seq
        self._sends_spot_checks = True
        self._reference_image_names: deque[str] = deque(maxlen=QUEUE_CAPACITIES["checks"])

    @property
    def record_count(self) -> int:
        """The number of records in memory."""
        return sum(map(len, self.queues.values()))

    @property
    def is_delivered(self) -> bool:
        return not self.gaps and not any(self.queues.values())

    def add_record(self, record: AnyRecord) -> bool:
        """Queue `record` if the station needs it, and return whether it was queued."""
        self._max_seq = max(self._max_seq, record.seq)
        if self._sends_spot_checks and is_ground_truth_label(record):
            logger.info("Flight %s has ground-truth labels: its spot checks are not sent", self.flight_id)
            self._sends_spot_checks = False
            for name in SPOT_CHECK_QUEUES:
                self.queues[name].clear()
                self.gaps.pop(name, None)
        queue_name = get_queue_name(record)
        if queue_name is None or (queue_name in SPOT_CHECK_QUEUES and not self._sends_spot_checks):
            return False
        if isinstance(record, SpotCheckRequest) and record.reference_pass is not None and record.picture:
            self._reference_image_names.append(record.picture)
        self.queues[queue_name][record.seq] = record
        if len(self.queues[queue_name]) > QUEUE_CAPACITIES[queue_name]:
            self._evict_oldest_record(queue_name)
        return True

    def remove_records(self, seqs: Iterable[int]) -> None:
        for seq in seqs:
            self.jpegs.pop(seq, None)
            for records in self.queues.values():
                records.pop(seq, None)

    def list_in_sending_order(self, queue_name: str) -> list[AnyRecord]:
        """List the records of a queue: those of a reference pass, then the others, newest first."""
        records = [record for _, record in sorted(self.queues[queue_name].items(), reverse=True)]
        if queue_name in SPOT_CHECK_QUEUES:
            records.sort(key=lambda record: not self._is_reference_pick(record))
        return records

    def count_spot_check_images(self) -> int:
        """Count the unsent images, except those of a reference pass, which is outside the budget."""
        return sum(not self._is_reference_pick(record) for record in self.queues["checks"].values())

    def get_reload_limit(self, queue_name: str) -> int:
        """Return how many records to reload: half the capacity if the queue is at most a quarter full."""
        capacity = QUEUE_CAPACITIES[queue_name]
        return capacity // 2 if len(self.queues[queue_name]) <= capacity // 4 else 0

    def shrink_gap(self, queue_name: str, seq: int) -> None:
        """Exclude the records up to and including `seq` from the queue's gap."""
        gap = self.gaps.pop(queue_name, None)
        if gap and seq < gap.last_seq:
            self.gaps[queue_name] = SequenceRange(max(gap.after_seq, seq), gap.last_seq)

    def compute_cursors(self) -> dict[str, int]:
        """Return, for each queue, the sequence number up to which the station has every record."""
        return {
            name: min(
                self.gaps[name].after_seq if name in self.gaps else self._max_seq,
                min(records, default=END_OF_LOG_SEQ + 1) - 1,
            )
            for name, records in self.queues.items()
        }

    def restore_cursors(self, cursors: dict[str, int]) -> None:
        """Exclude the records that `cursors` marks as acknowledged from the gaps."""
        for name in self.queues:
            self.shrink_gap(name, cursors.get(name, 0))

    def _is_reference_pick(self, record: AnyRecord) -> bool:
        if isinstance(record, ImageRecord):
            return record.name in self._reference_image_names
        return isinstance(record, SpotCheckRequest) and record.reference_pass is not None

    def _evict_oldest_record(self, queue_name: str) -> None:
        records = self.queues[queue_name]
        seq = min(records)
        del records[seq]
        gap = self.gaps.get(queue_name)
        if gap is None:
            logger.info(
                "Flight %s: queue %r is full; older records will be reloaded from the log",
                self.flight_id,
                queue_name,
            )
            gap = SequenceRange(seq - 1, seq)
        self.gaps[queue_name] = SequenceRange(min(gap.after_seq, seq - 1), max(gap.last_seq, seq))
