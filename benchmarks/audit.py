"""Measure the log size of a long flight, and the time and memory that `skytally audit` uses on it.

The flight has 30 frames per second with 10 random candidates each, a pose that never repeats, one summary and
one track point per second, two labelled spot checks per minute, and no images. Each batch covers 0.8 s, as on
the aircraft.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog.flush_thread import SYNC_INTERVAL_S
from skytally.flightlog.segment_writer import SegmentWriter
from skytally.schema.pose import Attitude, Pose
from skytally.schema.records import Frame, Label, LabelBox, SpotCheckRequest, SummaryRecord, TrackPoint
from skytally.schema.summary import Health
from support.flights import SIGNING_KEY, make_header

FRAMES_PER_S = 30
CANDIDATES_PER_FRAME = 10
SPOT_CHECK_INTERVAL_FRAMES = 900
CORNER_SIGNS = ((1, 1), (1, -1), (-1, -1), (-1, 1))


def generate_frames(second, rng):
    """Yield the random frames of one `second` of the flight."""
    shape = (FRAMES_PER_S, CANDIDATES_PER_FRAME)
    scores = np.sort(0.01 + 0.99 * rng.random(shape) ** 6)[:, ::-1].round(4)
    corners = rng.random((*shape, 2)) * (1850, 1010)
    boxes = np.concatenate([corners, corners + rng.uniform(10, 70, (*shape, 2))], axis=2).round(1)
    rows = np.concatenate([scores[..., None], boxes], axis=2).tolist()
    noise = rng.normal(0, 3, (FRAMES_PER_S, 6)).round(2).tolist()
    for frame_offset, (candidates, (yaw, pitch, roll, height, brightness, sharpness)) in enumerate(
        zip(rows, noise, strict=True), 1
    ):
        frame_number = second * FRAMES_PER_S + frame_offset
        position = (
            round(47 + frame_number % 3000 * 3e-6, 7),
            round(8 + frame_number * 1e-7, 7),
            round(60 + height, 2),
        )
        yield Frame(
            frame=frame_number,
            at_s=round(frame_number / FRAMES_PER_S, 3),
            size=(1920, 1080),
            candidates=[(0, *row) for row in candidates],
            chance=round(1 / SPOT_CHECK_INTERVAL_FRAMES, 6),
            brightness=round(120 + brightness, 1),
            sharpness=round(40 + sharpness, 1),
            pose=Pose(*position, Attitude(yaw, pitch, roll)),
        )


def generate_records(duration_s, evaluator):
    """Yield all records after the header. The caller must add each record to `evaluator`."""
    rng = np.random.default_rng(0)
    for second in range(duration_s):
        for frame in generate_frames(second, rng):
            yield frame
            if frame.frame % SPOT_CHECK_INTERVAL_FRAMES == 0:
                yield SpotCheckRequest(
                    **{
                        field: getattr(frame, field)
                        for field in ("frame", "chance", "at_s", "size", "candidates", "pose")
                    }
                )
                label_boxes = [
                    LabelBox(box[2:], "person") for box in frame.candidates if rng.random() < box[1]
                ]
                yield Label(frame=frame.frame, marks=label_boxes, id=str(frame.frame))
        pose = frame.pose
        footprint = [
            (round(pose.lat_deg + north * 3e-4, 7), round(pose.lon_deg + east * 5e-4, 7))
            for north, east in CORNER_SIGNS
        ]
        yield TrackPoint(lat_deg=pose.lat_deg, lon_deg=pose.lon_deg, height_m=pose.height_m, seen=footprint)
        yield SummaryRecord(
            summary=evaluator.compute_summary(), health=Health(camera="seeing", detector="running")
        )
    yield evaluator.end_flight("disarmed")


def write_flight(directory, duration_s):
    """Write a sealed log to `directory` with the agent's `SegmentWriter`, faster than real time."""
    header = make_header(directory.name, seq=1)
    evaluator, writer = OnlineEvaluator(header), SegmentWriter(directory, directory.name, SIGNING_KEY)
    writer.append_batch(writer.pack_next_batch([msgspec.json.encode(header)], range(1, 2)))
    lines, t_s, due_s = [], 0.0, SYNC_INTERVAL_S
    for seq, record in enumerate(generate_records(duration_s, evaluator), 2):
        t_s = getattr(record, "at_s", t_s)
        if t_s > due_s:
            writer.append_batch(writer.pack_next_batch(lines, range(seq - len(lines), seq)))
            lines, due_s = [], due_s + SYNC_INTERVAL_S
        record.seq, record.t_s, record.utc_s = seq, t_s, round(1.8e9 + t_s, 3)
        lines.append(msgspec.json.encode(record))
        evaluator.add_record(record)
    writer.append_batch(writer.pack_next_batch(lines, range(seq + 1 - len(lines), seq + 1), seal=True))
    writer.close()


def measure_audit(directory, options):
    """Audit `directory`. Return the frame count, wall time (s), CPU time (s) and peak memory (MB)."""
    command, start_s = (
        [sys.executable, "-m", "skytally", "audit", directory, "--json", *options],
        time.monotonic(),
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert result["passed"], result
    return (
        result["frames"],
        time.monotonic() - start_s,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / 1024,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="audit a two-minute flight only")
    durations_s = [120] if parser.parse_args().quick else [3600, 36000]
    os.fsync = lambda _descriptor: None  # the write time is not measured
    print("| flight | frames | log, MB | audit mode | seconds | CPU seconds | peak memory, MB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temp_directory:
        for duration_s in durations_s:
            directory = Path(temp_directory, f"{duration_s}s")
            write_flight(directory, duration_s)
            size_mb = sum(path.stat().st_size for path in directory.glob("*.*")) / 1e6
            modes = {"verify and recompute": []}
            if duration_s <= 3600:
                modes["also at another threshold"] = ["--threshold", "0.3"]
                modes["also write the report"] = ["--report", Path(temp_directory, "report.html")]
            for mode, options in modes.items():
                frame_count, wall_s, cpu_s, peak_mb = measure_audit(directory, options)
                cells = f"{wall_s:.1f} | {cpu_s:.1f} | {peak_mb:.0f}"
                print(
                    f"| {duration_s // 60} min | {frame_count:,} | {size_mb:.1f} | {mode} | {cells} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
