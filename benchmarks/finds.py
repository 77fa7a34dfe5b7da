"""Measure alerts per person, and how often a find's radius contains the person, on simulated flights.

The starter model runs on every frame. The tracker receives every frame, or every nth as on a slow board, with
the simulator's noisy pose, a pose with much more drift, or no pose. Ground truth is used only for scoring.
"""

import argparse
import math
import sys
import time
from collections import Counter
from contextlib import ExitStack
from random import Random

import numpy as np
from msgspec.structs import astuple, replace

from skytally.detector.settings import STARTER, DetectorSettings
from skytally.geo.coordinates import compute_offset_m, offset_position
from skytally.metrics.boxes import compute_iou
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import SIMULATOR_SOURCE, RunSettings
from skytally.schema.pose import Attitude, Pose
from skytally.schema.records import Frame
from skytally.sim.flight import DEFAULT_FRAME_COUNT, FRAMES_PER_S
from skytally.sim.route import CAMERA_MODEL, SmoothNoise
from skytally.sim.site import ORIGIN_DEG
from skytally.tracking.find_tracker import FindTracker

CASES = [
    (30, "noisy"),
    (5, "noisy"),
    (1, "noisy"),
    (30, "drifting"),
    (5, "drifting"),
    (30, "none"),
    (5, "none"),
]
CROWD_IMAGE_SIZE = (1920, 1080)
MIN_PERSON_IOU = 0.1
"""Low, so that a second, poorly fitting box on a person counts as a duplicate alert."""


class PoseDriftModel:
    """Raises pose error to what the radius assumes: 2.5 m per axis, 3 m height, 3° yaw, 1.5° tilt."""

    def __init__(self, seed):
        rng = Random(seed)
        noise_parameters = [(2.2, 20), (2.2, 20), (2.9, 15), (2.6, 10), (1.4, 3), (1.4, 3)]
        self.noise_sources = [
            SmoothNoise(rng, deviation, period_s) for deviation, period_s in noise_parameters
        ]

    def __call__(self, pose, at_s):
        north_m, east_m, up_m, *rotations_deg = (noise(at_s) for noise in self.noise_sources)
        lat_deg, lon_deg = offset_position((pose.lat_deg, pose.lon_deg), complex(north_m, east_m))
        gimbal = Attitude(*np.add(astuple(pose.gimbal), rotations_deg).tolist())
        return replace(pose, lat_deg=lat_deg, lon_deg=lon_deg, height_m=pose.height_m + up_m, gimbal=gimbal)


class TrackerTrial:
    """One tracker on one flight. It adds to `counts`, which accumulates over all flights of a case."""

    def __init__(self, header, frames_per_s, pose_model, counts):
        self.header, self.tracker = header, FindTracker(header, 1)
        self.frame_stride, self.pose_model, self.counts = FRAMES_PER_S // frames_per_s, pose_model, counts
        self.latest_finds, self.detected_ids, self.alerted_ids, self.covered_ids = {}, set(), set(), set()

    def process_frame(self, frame, image, people):
        if (frame.frame - 1) % self.frame_stride:
            return
        frame = replace(frame, pose=self.pose_model(frame.pose, frame.at_s))
        start_s = time.thread_time()
        finds = self.tracker.process_frame(frame, image)
        self.counts.update(frames=1, cpu_s=time.thread_time() - start_s)
        for find in finds:
            if find.name == "person":
                if find.find not in self.latest_finds:
                    self._count_alert(find, match_person(find.xyxy, people))
                self.latest_finds[find.find] = find
        for class_index, score, *xyxy in frame.candidates:
            is_person_detection = (
                self.header.classes[class_index] == "person" and score >= self.header.thresholds[class_index]
            )
            if is_person_detection and (person := match_person(xyxy, people)):
                self.detected_ids.add(person.identity)
                if any(is_within_radius(find.place, person) for find in self.latest_finds.values()):
                    self.covered_ids.add(person.identity)

    def finalize_counts(self):
        self.counts.update(
            people=len(self.detected_ids), alerted=len(self.alerted_ids), covered=len(self.covered_ids)
        )

    def _count_alert(self, find, person):
        if person is None:
            self.counts["false_positives"] += 1
            return
        self.alerted_ids.add(person.identity)
        self.counts.update(alerts=1, inside=is_within_radius(find.place, person))
        if find.place:
            self.counts.update(radius_m=find.place.radius_m, error_m=compute_error_m(find.place, person))


def match_person(xyxy, people):
    """Return the person with the highest IoU with `xyxy`, or None if it is below `MIN_PERSON_IOU`."""
    ious = compute_iou(np.array(xyxy), np.array([person.mark.xyxy for person in people]).reshape(-1, 4))
    return people[ious.argmax()] if ious.max(initial=0) >= MIN_PERSON_IOU else None


def compute_error_m(position, person):
    return abs(compute_offset_m((position.lat_deg, position.lon_deg), (person.lat_deg, person.lon_deg)))


def is_within_radius(position, person):
    return position is not None and compute_error_m(position, person) <= position.radius_m


def generate_flight(seed, frame_count):
    """Yield the flight header, then (frame, image, ground-truth people) for each frame."""
    detector = DetectorSettings(model=STARTER)
    with ExitStack() as cleanup:
        context = open_run_context(
            RunSettings(source=SIMULATOR_SOURCE, detector=detector, seed=seed, sim_frames=frame_count),
            cleanup,
        )
        yield context.header
        for capture in context.source:
            frame = Frame(
                frame=capture.number,
                at_s=capture.captured_s,
                size=capture.image.shape[1::-1],
                candidates=context.detector.detect(capture.image).to_candidates(),
                pose=capture.pose,
            )
            sightings = context.source.sightings(capture.number)
            yield frame, capture.image, [sighting for sighting in sightings if sighting.mark.name == "person"]


def run_trials(seed, frames, results):
    """Run every case in `results` on one flight, updating its counts. Return the flight header."""
    header = next(frames)
    pose_models = {
        "noisy": lambda pose_mode, _: pose_mode,
        "drifting": PoseDriftModel(seed),
        "none": lambda *_: None,
    }
    trials = [
        TrackerTrial(header, rate, pose_models[pose_mode], counts)
        for (rate, pose_mode), counts in results.items()
    ]
    for frame in frames:
        for trial in trials:
            trial.process_frame(*frame)
    for trial in trials:
        trial.finalize_counts()
    return header


def print_accuracy_table(results):
    print(
        "| frames/s | pose | people detected | alerts per person | inside the radius | mean error "
        "| mean radius | people alerted | within any find's radius | false positives | CPU per frame |"
    )
    print("|---" * 11 + "|")
    for (frames_per_s, pose_mode), counts in results.items():
        person_count, alert_count = counts["people"], counts["alerts"]
        inside, error, radius, covered = (
            (
                f"{counts['inside'] / alert_count:.1%}",
                f"{counts['error_m'] / alert_count:.1f} m",
                f"{counts['radius_m'] / alert_count:.1f} m",
                f"{counts['covered'] / person_count:.1%}",
            )
            if pose_mode != "none"
            else ("",) * 4
        )
        print(
            f"| {frames_per_s} | {pose_mode} | {person_count} | {alert_count / person_count:.2f} | {inside} "
            f"| {error} | {radius} | {counts['alerted'] / person_count:.1%} | {covered} "
            f"| {counts['false_positives']} | {1000 * counts['cpu_s'] / counts['frames']:.2f} ms |"
        )


def measure_frame_cpu_ms(tracker, frames, image):
    """Return the mean CPU time in milliseconds that `tracker` uses per frame."""
    cpu_times_s = []
    for frame in frames:
        start_s = time.thread_time()
        tracker.process_frame(frame, image)
        cpu_times_s.append(time.thread_time() - start_s)
    return 1000 * np.mean(cpu_times_s)


def generate_crowd_frames(person_count, frame_numbers, frames_per_s, speed_m_s):
    """Yield frames of a northbound flight at 60 m, each with `person_count` scattered detections."""
    rng = np.random.default_rng(0)
    initial_centres = rng.uniform(0, CROWD_IMAGE_SIZE, (person_count, 2))
    px_per_m = CROWD_IMAGE_SIZE[0] / 2 / math.tan(math.radians(CAMERA_MODEL.hfov_deg) / 2) / 60
    for frame_number in frame_numbers:
        north_m = speed_m_s * frame_number / frames_per_s
        centres = rng.normal(initial_centres + np.array([0, north_m * px_per_m])) % CROWD_IMAGE_SIZE
        candidates = [(0, 1.0, x - 8, y - 8, x + 8, y + 8) for x, y in centres.tolist()]
        pose = Pose(*offset_position(ORIGIN_DEG, north_m), 60.0, gimbal=Attitude(0, -90), max_slope_deg=0)
        yield Frame(
            frame=frame_number,
            at_s=frame_number / frames_per_s,
            size=CROWD_IMAGE_SIZE,
            candidates=candidates,
            pose=pose,
        )


def print_cpu_table(header, hours):
    """Print the tracker's CPU time by detection count, and early and late in a flight of `hours`."""
    print("\n| tracker load | CPU per frame | allocated Python blocks |\n|---|---|---|")
    blank_image = np.zeros((*CROWD_IMAGE_SIZE[::-1], 3), np.uint8)
    for person_count in (3, 30, 300):
        cpu_ms = measure_frame_cpu_ms(
            FindTracker(header, 1),
            generate_crowd_frames(person_count, range(300), 30, speed_m_s=5),
            blank_image,
        )
        print(f"| {person_count} detections per frame | {cpu_ms:.2f} ms | |")
    tracker = FindTracker(header, 1)
    for hour in range(hours):
        cpu_ms = measure_frame_cpu_ms(
            tracker,
            generate_crowd_frames(3, range(3600 * hour, 3600 * (hour + 1)), 1, speed_m_s=15),
            blank_image,
        )
        if hour in (1, hours - 1):
            print(
                f"| hour {hour + 1}, one new find per second | {cpu_ms:.2f} ms "
                f"| {sys.getallocatedblocks():,} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="simulate one short flight")
    quick = parser.parse_args().quick
    results = {case: Counter() for case in CASES}
    for seed in range(1 if quick else 4):
        header = run_trials(seed, generate_flight(seed, 400 if quick else DEFAULT_FRAME_COUNT), results)
    print_accuracy_table(results)
    print_cpu_table(header, hours=2 if quick else 10)


if __name__ == "__main__":
    main()
