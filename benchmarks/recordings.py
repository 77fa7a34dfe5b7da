"""Measure the time to load an hour of subtitles, and the error of a heading from the track on real flights.

Requires ../shared/data.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import numpy as np

from skytally.telemetry.assumptions import PoseAssumptions
from skytally.telemetry.recorded_track import RecordedTrack, Sample, build_sample_table
from skytally.telemetry.srt import parse_subtitles, read_srt_entries
from skytally.telemetry.tlog import TlogReplay
from support.external_services import require_shared_data
from support.recordings import format_keyed_entry, format_srt

FIELDS = (
    "[iso: 200] [shutter: 1/6400.0] [fnum: 1.8] [ev: -0.7] [focal_len: 24.00] [dzoom_ratio: 1.00], "
    "[rel_alt: 50.000 abs_alt: 900.000] [gb_yaw: -162.8 gb_pitch: -50.0 gb_roll: 0.0]"
)
ASSUMPTIONS = PoseAssumptions(mount_pitch_deg=-90)
MIN_HEIGHT_M = 5


def load_track(path):
    return parse_subtitles(read_srt_entries(path), path.name, (1920, 1080), ASSUMPTIONS).track


def print_load_time(entry_count):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "flight.srt")
        entries = (format_keyed_entry(index / 30, index / 6, 0, FIELDS) for index in range(entry_count))
        path.write_text(format_srt(entries, 1 / 30))
        start_s = time.process_time()
        load_track(path)
        print(f"{entry_count:,} entries load in {time.process_time() - start_s:.1f} s of CPU time.\n")


def print_heading_errors(name, provider):
    """Compare the recorded heading of `provider` with that from its track, once a second, in one row."""
    poses = {time_s: provider.get_pose(time_s) for time_s in range(int(provider.end_s))}
    poses = {
        time_s: pose
        for time_s, pose in poses.items()
        if pose.lat_deg and pose.height_m > MIN_HEIGHT_M and (pose.aircraft or pose.gimbal)
    }
    samples = (Sample(time_s, pose.lat_deg, pose.lon_deg) for time_s, pose in poses.items())
    track, errors_deg = RecordedTrack(build_sample_table(samples), ASSUMPTIONS), []
    for time_s, pose in poses.items():
        if assumed := track.get_pose(time_s).gimbal:
            errors_deg.append(
                abs(math.remainder(assumed.yaw_deg - (pose.aircraft or pose.gimbal).yaw_deg, 360))
            )
    median_deg, high_deg = np.percentile(errors_deg, [50, 90])
    print(f"| {name} | {len(errors_deg)} of {len(poses)} | {median_deg:.0f}° | {high_deg:.0f}° |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    print_load_time(1800 if parser.parse_args().quick else 108_000)
    data = require_shared_data()
    print("| flight | seconds with a heading | median error | 90th percentile |\n|---|---|---|---|")
    print_heading_errors("p4_rtk.SRT", load_track(data / "dji" / "srt" / "p4_rtk.SRT"))
    for path in sorted(data.glob("telemetry/*.tlog")):
        print_heading_errors(path.name, TlogReplay(path, ASSUMPTIONS))


if __name__ == "__main__":
    main()
