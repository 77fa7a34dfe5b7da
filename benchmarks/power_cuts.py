"""Simulate power cuts on a log that is written in real time.

A flight of 30 frames per second is snapshotted at each sync. Each cut occurs just before a random sync takes
effect, which is the worst case. Unsynced data is kept, dropped, torn, or zeroed fully or in blocks. The
resulting log is audited, resumed, sealed and audited again.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from skytally.audit.runner import audit_flight
from skytally.flightlog import segment_writer
from skytally.flightlog.reader import list_resumable_flights, read_records
from skytally.schema.records import Label
from support.flights import FlightBuilder
from support.power_loss import FsyncRecorder


def record_flight(log_dir, duration_s):
    """Write a flight of `duration_s`. Return its log and the disk snapshots after the first sync."""
    segment_writer.SEGMENT_BYTES = 8000  # so that some cuts coincide with a segment rollover
    recorder = FsyncRecorder(log_dir / "flight-1")
    os.fsync = recorder.fsync
    builder = FlightBuilder.create(log_dir)
    recorder.log = builder.log
    for _ in range(30 * duration_s):
        builder.add_frames(1, spot_check_interval=70)
        time.sleep(1 / 30)
    builder.log.close()
    os.fsync = lambda _descriptor: None
    return builder.log, [snapshot for snapshot in recorder.snapshots if snapshot.acknowledged_seq]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    duration_s, cut_count = (4, 20) if parser.parse_args().quick else (40, 200)
    rng, counts, max_lost_s = random.Random(0), Counter(), 0.0
    with tempfile.TemporaryDirectory() as temp_directory:
        log, snapshots = record_flight(Path(temp_directory), duration_s)
        all_records = list(read_records(log.directory))
        for index in range(cut_count):
            snapshot = rng.choice(snapshots)
            directory = snapshot.simulate_power_loss(Path(temp_directory, f"cut-{index}", "flight-1"), rng)
            surviving = list(read_records(directory))
            lost_records = all_records[len(surviving) :]
            max_lost_s = max(
                max_lost_s, snapshot.at_s - log.started_s - lost_records[0].t_s if lost_records else 0.0
            )
            counts["the surviving records are an unchanged prefix of the log"] += (
                surviving == all_records[: len(surviving)]
            )
            counts["no acknowledged label is lost"] += not any(
                isinstance(record, Label) and record.seq <= snapshot.acknowledged_seq
                for record in lost_records
            )
            counts["the audit reports `unsealed`"] += audit_flight(directory).integrity == "unsealed"
            counts["the flight can be resumed"] += list_resumable_flights(directory.parent) == [directory]
            audit = audit_flight(FlightBuilder.resume(directory).add_frames(10).seal_log())
            counts["it then audits as `sealed`, with one restart"] += audit.passed and audit.restarts == 1
    print(f"| after {cut_count} power cuts | result |\n|---|---|")
    for invariant, pass_count in counts.items():
        print(f"| {invariant} | {pass_count} of {cut_count} |")
    print(f"| max age of a lost record | {max_lost_s:.2f} s |")
    sys.exit(min(counts.values()) < cut_count)


if __name__ == "__main__":
    main()
