"""Measure the time and memory that `skytally coverage` uses on a long flight, including reading its log.

The log has the audit benchmark's record sizes and batches, and the track of a lane pattern at 10 m/s. Ten
hours span 25 km², in 25 segments. The command also writes the gaps, the GeoTIFF and the debrief.
"""

import argparse
import math
import os
import resource
import shutil
import tempfile
from itertools import product
from pathlib import Path

import msgspec
import numpy as np
from commands import measure_command

from audit import FRAMES_PER_S, generate_frames
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog.flush_thread import SYNC_INTERVAL_S
from skytally.flightlog.segment_writer import SegmentWriter
from skytally.schema.records import SummaryRecord
from skytally.schema.summary import Health
from support.flights import SIGNING_KEY, make_header
from support.search_flights import LENS, SPEED_M_S, generate_track, make_segment, write_segments

LANE_SPACING_M = 70.0
"""Wider than the footprint, so that a gap lies between every two lanes."""


def write_flight(directory, duration_s, track):
    """Write a sealed log with a summary and a point of `track` each second.

    Every batch repeats the same frame records: `coverage` verifies and decompresses them, but decodes none.
    """
    header = make_header(directory.name, seq=1, lens=LENS)
    evaluator, writer = OnlineEvaluator(header), SegmentWriter(directory, directory.name, SIGNING_KEY)
    frames = list(generate_frames(0, np.random.default_rng(0)))[: round(FRAMES_PER_S * SYNC_INTERVAL_S)]
    frame_lines = list(map(msgspec.json.encode, frames))
    summary = SummaryRecord(summary=evaluator.compute_summary(), health=Health())
    writer.append_batch(writer.pack_next_batch([msgspec.json.encode(header)], range(1, 2)))
    batch_count, seq, t_s = round(duration_s / SYNC_INTERVAL_S), 2, 0
    for batch_number in range(1, batch_count + 1):
        lines, records, is_last = list(frame_lines), [], batch_number == batch_count
        if batch_number * SYNC_INTERVAL_S >= t_s + 1:
            records, t_s = [next(track), summary], t_s + 1
        for record in [*records, evaluator.end_flight("disarmed")] if is_last else records:
            record.seq, record.t_s = seq + len(lines), float(t_s)
            lines.append(msgspec.json.encode(record))
        writer.append_batch(writer.pack_next_batch(lines, range(seq, seq + len(lines)), seal=is_last))
        seq += len(lines)
    writer.close()


def write_search(directory, duration_s, side_m):
    """Write the flight and the segments of a square of `side_m` to `directory`, unless it has them."""
    if (segments_path := directory / "segments.json").exists():
        return
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    lanes_east_m = np.arange(0, side_m + 2 * LANE_SPACING_M, LANE_SPACING_M)
    track = generate_track(lanes_east_m, side_m, frames_per_second=FRAMES_PER_S)
    write_flight(directory / "flight", duration_s, track)
    size_m = side_m / 5
    segments = [
        make_segment(f"{x}{y}", x * size_m, y * size_m, (x + 1) * size_m, (y + 1) * size_m)
        for x, y in product(range(5), repeat=2)
    ]
    write_segments(segments_path, segments)


def get_child_cpu_time_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="measure a two-minute flight only")
    parser.add_argument("--cache-dir", type=Path, help="keep the logs here, and reuse them")
    arguments = parser.parse_args()
    os.fsync = lambda _descriptor: None  # the write time is not measured
    public_key = SIGNING_KEY.public_key().public_bytes_raw().hex()
    print("| flight | area | wall time | CPU time | peak memory |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for duration_s in (120,) if arguments.quick else (3600, 36000):
            directory = Path(arguments.cache_dir or temporary_directory, str(duration_s))
            side_m = math.sqrt(duration_s * SPEED_M_S * LANE_SPACING_M)
            write_search(directory, duration_s, side_m)
            start_s = get_child_cpu_time_s()
            elapsed_s, memory_mb = measure_command(
                f"coverage flight --segments segments.json --trust {public_key} "
                "--out gaps.geojson --out pod.tif --out debrief.html",
                directory,
            )
            print(
                f"| {duration_s / 3600:.2g} h | {side_m**2 / 1e6:.1f} km² | {elapsed_s:.1f} s "
                f"| {get_child_cpu_time_s() - start_s:.1f} s | {memory_mb:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
