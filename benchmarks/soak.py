"""Measure CPU per frame and resource growth over 10 simulated hours, with the broker unreachable.

Everything except decoding and inference is real: log, sampler, evaluator, tracker, images and link. The
starter model processes one lap of the simulated flight, which is then replayed at shifted coordinates. Exits
with 1 if memory, threads or open files grow in the second half.
"""

import argparse
import dataclasses
import socket
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from skytally.detector.settings import STARTER, DetectorSettings
from skytally.link.settings import LinkSettings
from skytally.link.uplink import Uplink
from skytally.onboard.flight_log import FlightLogFactory, RecordDispatcher
from skytally.onboard.flight_session import FlightSession
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import SIMULATOR_SOURCE, RunSettings
from skytally.schema.summary import Health
from skytally.sim.flight import FRAMES_PER_S

LAP_FRAME_COUNT = 300
STAGE_COUNT = 10
MAX_GROWTH_MB = 5


class StageMetrics(NamedTuple):
    hours: float
    cpu_ms_per_frame: float
    heap_mb: float
    thread_count: int
    open_file_count: int


def read_heap_mb():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def reserve_unreachable_broker(cleanup):
    """Return link settings for a loopback port that is bound but not listening."""
    bound_socket = cleanup.enter_context(socket.socket())
    bound_socket.bind(("127.0.0.1", 0))
    return LinkSettings(f"mqtt://127.0.0.1:{bound_socket.getsockname()[1]}")


def simulate_flight(frame_count, directory, cleanup):
    """Process `frame_count` frames, yielding `StageMetrics` after each of `STAGE_COUNT` stages."""
    settings = RunSettings(
        source=SIMULATOR_SOURCE,
        detector=DetectorSettings(model=STARTER),
        sim_frames=frame_count,
        spot_checks=2 * frame_count // FRAMES_PER_S // 60,
        log_dir=directory,
        key=directory / "key",
    )
    context = open_run_context(settings, cleanup)
    captures = [context.source.capture(index + 1) for index in range(LAP_FRAME_COUNT)]
    lap = [(capture, context.detector.detect(capture.image)) for capture in captures]
    uplink = Uplink(reserve_unreachable_broker(cleanup), context.header.drone, directory)
    uplink.start()
    cleanup.callback(uplink.close)
    session = FlightSession(
        context,
        RecordDispatcher(FlightLogFactory(context).open_log(may_resume=False, armed=False), uplink),
        None,
    )

    stage_frames, start_s = frame_count // STAGE_COUNT, time.process_time()
    for index in range(frame_count):
        lap_index, lap_offset = divmod(index, LAP_FRAME_COUNT)
        capture, detections = lap[lap_offset]
        pose = replace(capture.pose, lon_deg=capture.pose.lon_deg + lap_index * 0.002)
        capture = dataclasses.replace(capture, number=index + 1, captured_s=index / FRAMES_PER_S, pose=pose)
        session.process_frame(capture, detections)
        if index % FRAMES_PER_S == 0:
            session.record_status(Health())
        if (index + 1) % stage_frames == 0:
            cpu_ms, start_s = 1000 * (time.process_time() - start_s) / stage_frames, time.process_time()
            open_file_count = len(list(Path("/proc/self/fd").iterdir()))
            hours = (index + 1) / FRAMES_PER_S / 3600
            yield StageMetrics(hours, cpu_ms, read_heap_mb(), threading.active_count(), open_file_count)
    session.dispatcher.seal("the benchmark ended")
    assert session.dispatcher.log.is_sealed and not session.dispatcher.log.dropped_record_count, (
        session.dispatcher.log.fault_message
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="simulate 10 minutes instead of 10 hours")
    minutes = 10 if parser.parse_args().quick else 600
    print("| hours | CPU ms per frame | heap, MB | threads | open files |\n" + "|---" * 5 + "|")
    rows = []
    with tempfile.TemporaryDirectory() as directory, ExitStack() as cleanup:
        for row in simulate_flight(minutes * 60 * FRAMES_PER_S, Path(directory), cleanup):
            rows.append(row)
            print("| {:.2f} | {:.2f} | {:.1f} | {} | {} |".format(*row), flush=True)
    midpoint, final = rows[STAGE_COUNT // 2 - 1], rows[-1]
    max_transient_files = 2  # an image being written, and a connection attempt
    is_stable = (
        final.heap_mb <= midpoint.heap_mb + MAX_GROWTH_MB
        and final.thread_count <= midpoint.thread_count
        and final.open_file_count <= midpoint.open_file_count + max_transient_files
    )
    raise SystemExit(0 if is_stable else f"Heap, threads or open files grew from {midpoint} to {final}.")


if __name__ == "__main__":
    main()
