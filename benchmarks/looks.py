"""Measure `run --looks`: the people that it finds against every frame, and its speed on 4K video.

The speed part requires GNU time, FFmpeg and ../shared/data.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import speed_setup as setup
from finds import match_person

from skytally.detector.settings import STARTER, DetectorSettings
from skytally.onboard.frame_selection import select_frames
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import SIMULATOR_SOURCE, RunSettings
from skytally.schema.records import Frame
from skytally.sim.flight import SimulatedFlight
from skytally.sim.route import LANE_SPACING_M
from skytally.sim.survey import SurveyArea
from skytally.tracking.find_tracker import FindTracker
from support.external_services import SKYTALLY_COMMAND
from support.recordings import format_keyed_entry, format_srt

CASES = {"every frame": (None, True), "`--looks 3`": (3, True), "`--looks 3`, no pose": (3, False)}
AREA = SurveyArea(size_m=(2 * LANE_SPACING_M, 120), person_count=50, canopy_fraction=0.1, hard_fraction=0.5)
FRAMES_PER_S, SPEED_M_S = 30, 15
HFOV_DEG = 74
"""At 100 m, a point is in view for 170 frames."""
SIZE = WIDTH_PX, HEIGHT_PX = 3840, 2160
LOOP_FRAME_COUNT, LOOP_LENGTH_PX = 360, 4576
SWAY_PX = 30
MODEL_OPTIONS = ["--tile-px", 640, "--threshold", 0.25, "--classes", "person"]


class UnlocatedFlight(SimulatedFlight):
    """A simulated flight without telemetry."""

    def capture(self, number):
        return replace(super().capture(number), pose=None)

    def get_pose(self, _number):
        return None


def fly_simulation(seed, look_count, has_pose):
    """Return the identities of the people with a detection, those with their own alert, and other counts."""
    settings = RunSettings(
        source=SIMULATOR_SOURCE,
        detector=DetectorSettings(model=STARTER, threads=1),
        seed=seed,
        looks=look_count,
    )
    with ExitStack() as exit_stack:
        context = open_run_context(settings, exit_stack)
    source, header = (SimulatedFlight if has_pose else UnlocatedFlight)(seed, scenario=AREA), context.header
    tracker, class_id = FindTracker(header, 1), header.classes.index("person")
    detected, alerted, find_ids, counts = set(), set(), set(), Counter()
    for capture in select_frames(replace(context, source=source)):
        candidates = context.detector.detect(capture.pixels).to_candidates()
        people = [target for target in source.sightings(capture.number) if target.mark.name == "person"]
        frame = Frame(
            frame=capture.number,
            at_s=capture.captured_s,
            size=capture.size,
            candidates=candidates,
            pose=capture.pose,
        )
        counts["frames"] += 1
        for candidate_class_id, score, *xyxy in candidates:
            is_detection = candidate_class_id == class_id and score >= header.thresholds[class_id]
            if is_detection and (person := match_person(xyxy, people)):
                detected.add(person.identity)
        for find in tracker.process_frame(frame, capture.pixels, motion=capture.motion):
            if find.name == "person" and find.find not in find_ids:
                find_ids.add(find.find)
                person = match_person(find.xyxy, people)
                counts["true alerts" if person else "false alerts"] += 1
                alerted.update([person.identity] if person else [])
    return detected, alerted, counts


def benchmark_people(seeds, cases):
    totals = {name: Counter() for name in cases}
    for seed in seeds:
        for name, case in cases.items():
            detected, alerted, counts = fly_simulation(seed, *case)
            totals[name].update(counts, detected=len(detected), alerted=len(alerted))
    print("| run | frames | people detected | people alerted | alerts per person | false alerts |")
    print("|---|--:|--:|--:|--:|--:|")
    baseline = totals["every frame"]
    for name, counts in totals.items():
        detected_text, alerted_text = (
            f"{counts[key]} ({counts[key] / baseline[key]:.1%})" for key in ("detected", "alerted")
        )
        print(
            f"| {name} | {counts['frames']:,} | {detected_text} | {alerted_text} | "
            f"{counts['true alerts'] / counts['alerted']:.2f} | {counts['false alerts']:,} |",
            flush=True,
        )


def write_loop(path):
    """Encode a swaying flight over a cyclic strip of aerial photographs."""
    image_paths = sorted((setup.DATA_DIRECTORY / "visdrone" / "images").iterdir())
    strip_size = (WIDTH_PX + 2 * SWAY_PX, HEIGHT_PX)
    strip = np.vstack(
        [
            cv2.resize(cv2.imread(str(image_path)), strip_size)[-LOOP_LENGTH_PX // len(image_paths) :]
            for image_path in image_paths
        ]
    )
    strip = cv2.add(strip, np.random.default_rng(0).integers(0, 12, strip.shape, np.uint8))  # fine detail
    cv2.imwrite(str(strip_path := path.with_suffix(".bmp")), np.vstack([strip, strip[:HEIGHT_PX]]))
    phase = f"n/{LOOP_FRAME_COUNT}"
    filters = (
        f"format=yuv420p,loop=-1:1,crop={WIDTH_PX}:{HEIGHT_PX}:"
        f"{SWAY_PX}*(1+sin(6*PI*{phase})):{LOOP_LENGTH_PX}*(1-{phase})"
    )
    options = ["-r", str(FRAMES_PER_S), "-i", strip_path, "-vf", filters, "-frames:v", str(LOOP_FRAME_COUNT)]
    setup.encode_video(options, path, max_mbit_per_s=100)
    strip_path.unlink()


def prepare_inputs(directory, loop_count):
    """Return the video, its subtitles and the optimized model in `directory`. Create any that is missing."""
    loop_path, model_path = directory / "loop.mp4", directory / "optimized.onnx"
    video_path, subtitles_path = directory / f"flight-{loop_count}.mp4", directory / "subtitles.srt"
    if not loop_path.exists():
        write_loop(loop_path)
    if not video_path.exists():
        options = ["-stream_loop", str(loop_count - 1), "-i", loop_path, "-c", "copy", video_path]
        subprocess.run(["ffmpeg", "-v", "error", *options], check=True)
    fields = "[rel_alt: 100.000 abs_alt: 900.000] [gb_yaw: 0.0 gb_pitch: -90.0 gb_roll: 0.0]"
    times_s = np.arange(loop_count * LOOP_FRAME_COUNT) / FRAMES_PER_S
    entries = [format_keyed_entry(time_s, SPEED_M_S * time_s, 0, fields) for time_s in times_s]
    subtitles_path.write_text(format_srt(entries, 1 / FRAMES_PER_S))
    if not model_path.exists():
        options = ["--model", setup.MODEL_PATH, "--source", loop_path, "--frames", 4, "--out", model_path]
        subprocess.run([*SKYTALLY_COMMAND, "optimize", *map(str, options + MODEL_OPTIONS)], check=True)
    return video_path, subtitles_path, model_path


def benchmark_speed(directory, loop_count):
    video_path, subtitles_path, model_path = prepare_inputs(directory, loop_count)
    duration_s = loop_count * LOOP_FRAME_COUNT / FRAMES_PER_S
    print(f"| {duration_s:g} s of 4K30 | frames | wall s | CPU s | × real time | peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    cases = {"with subtitles": ["--telemetry", subtitles_path, "--hfov-deg", HFOV_DEG], "without": []}
    for name, telemetry_options in cases.items():
        options = ["--model", model_path, "--source", video_path, "--looks", 3, *telemetry_options, "--json"]
        options += ["--log-dir", directory / "flights", "--key", directory / "key", *MODEL_OPTIONS]
        start_s = time.monotonic()
        command = ["time", "--format", "%U %S %M", *SKYTALLY_COMMAND, "run", *map(str, options)]
        result = subprocess.run(command, capture_output=True, text=True)
        wall_s = time.monotonic() - start_s
        assert result.returncode == 0, result.stderr
        user_s, system_s, peak_kb = map(float, result.stderr.split()[-3:])
        print(
            f"| {name} | {json.loads(result.stdout)['frames']} | {wall_s:.1f} | {user_s + system_s:.1f} | "
            f"{duration_s / wall_s:.2f} | {peak_kb / 1024:.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use one seed and 12 s of video")
    parser.add_argument("--only", choices=("people", "speed"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(101, 104))
    parser.add_argument("--directory", type=Path, help="where to keep the video and the model between runs")
    options = parser.parse_args()
    if options.only != "speed":
        benchmark_people(options.seeds[:1] if options.quick else options.seeds, CASES)
    if options.only != "people":
        with tempfile.TemporaryDirectory() as temp_directory:
            benchmark_speed(options.directory or Path(temp_directory), 1 if options.quick else 5)


if __name__ == "__main__":
    main()
