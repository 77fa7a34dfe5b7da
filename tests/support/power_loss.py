"""Simulated power loss. Only synced data is durable: the rest may be kept, dropped, torn or zeroed.

The recorder's `fsync` replaces `os.fsync`. It takes a snapshot of a flight directory just before each sync
takes effect, when the amount of unsynced data is largest.
"""

import os
import stat
import time
from dataclasses import dataclass
from itertools import pairwise

BLOCK_BYTES = 512
FAILURE_MODES = ("kept", "dropped", "torn", "zeroed", "zeroed_blocks")


@dataclass(frozen=True)
class DiskSnapshot:
    """The state of a flight directory at one sync. Files are keyed by relative path."""

    at_s: float
    written_data: dict[str, bytes]
    synced_data: dict[str, bytes]
    synced_names: frozenset[str]
    """The files whose directory entries are synced."""
    acknowledged_seq: int
    """The `seq` through which the log had reported its records as synced."""

    def simulate_power_loss(self, directory, rng):
        """Create and return `directory` with one random state that the disk could have after a power loss."""
        directory.mkdir(parents=True)
        for name, data in self.written_data.items():
            if name in self.synced_names or rng.random() < 0.5:
                durable = self.synced_data.get(name, b"")
                assert data.startswith(durable), "synced bytes were rewritten"
                tail = _corrupt_unsynced_tail(data[len(durable) :], len(durable), rng)
                (directory / name).parent.mkdir(exist_ok=True)
                (directory / name).write_bytes(durable + tail)
        return directory


def _corrupt_unsynced_tail(tail, offset, rng):
    failure_mode = rng.choice(FAILURE_MODES)
    if failure_mode == "zeroed_blocks":  # the card writes blocks in any order
        boundaries = [0, *range(BLOCK_BYTES - offset % BLOCK_BYTES, len(tail), BLOCK_BYTES), len(tail)]
        blocks = [tail[start:end] for start, end in pairwise(boundaries)]
        return b"".join(rng.choice((block, bytes(len(block)))) for block in blocks)
    torn = tail[: rng.randint(0, len(tail))]
    return {"kept": tail, "dropped": b"", "torn": torn, "zeroed": bytes(len(torn))}[failure_mode]


class FsyncRecorder:
    """Records a DiskSnapshot of `directory` at every sync. Set `log` once the flight log exists."""

    def __init__(self, directory):
        self.directory = directory
        self.log = None
        self.snapshots: list[DiskSnapshot] = []
        self._real_fsync = os.fsync
        self._written_data, self._synced_data, self._synced_names = {}, {}, set()

    def fsync(self, descriptor):
        target_stat = os.fstat(descriptor)
        paths = [path for path in self.directory.rglob("*") if path.is_file()]
        files = {path.relative_to(self.directory).as_posix(): path for path in paths}
        for name, path in files.items():
            if name not in self._written_data or path.stat().st_size != len(self._written_data[name]):
                self._written_data[name] = path.read_bytes()
        self._real_fsync(descriptor)
        acknowledged_seq = self.log.synced_seq if self.log else 0
        state = dict(self._written_data), dict(self._synced_data), frozenset(self._synced_names)
        self.snapshots.append(DiskSnapshot(time.monotonic(), *state, acknowledged_seq))
        for name, path in files.items():
            if stat.S_ISDIR(target_stat.st_mode) and os.path.samestat(path.parent.stat(), target_stat):
                self._synced_names.add(name)
            elif os.path.samestat(path.stat(), target_stat):
                self._synced_data[name] = self._written_data[name]
