"""Compare the ground that live tile scheduling and whole frames cover with the same number of inferences.

Geometry only: a 4K camera in 640 px tiles looks down from 100 m at 15 m/s, with a constant time per window.
"""

import argparse
from types import SimpleNamespace

import numpy as np

from skytally.camera.source import CapturedFrame
from skytally.detector.tiles import compute_windows
from skytally.geo.coordinates import offset_position
from skytally.geo.geolocation import build_camera_view
from skytally.onboard.settings import RunSettings
from skytally.onboard.tile_selector import TileSelector
from skytally.schema.calibration import Tiling
from skytally.schema.pose import Attitude, CameraModel, Pose

SIZE, LENS, HEIGHT_M, SPEED_M_S = (3840, 2160), CameraModel(hfov_deg=74.0), 100.0, 15.0
GROUND_SAMPLE_M = 2 * HEIGHT_M * np.tan(np.radians(LENS.hfov_deg / 2)) / SIZE[0]
WINDOWS = compute_windows(Tiling(size_px=640, overlap=0.2, whole_frame=True, layout="fitted"), *SIZE)
PATTERNS = {  # lane count, lane spacing as a fraction of the swath, speed
    "straight lane": (1, 1.0, SPEED_M_S),
    "lanes, 30% overlap": (6, 0.7, SPEED_M_S),
    "lanes, 50% overlap": (6, 0.5, SPEED_M_S),
    "lanes, 70% overlap": (6, 0.3, SPEED_M_S),
    "hover": (1, 1.0, 0.0),
}
PIXELS = np.broadcast_to(np.uint8(0), (SIZE[1], SIZE[0], 3))


def measure_coverage(pattern, whole_frame_s, lane_s, is_scheduled):
    """Return the fractions of the swept ground with one and with three looks, and that of partial frames."""
    lane_count, spacing, speed_m_s = pattern
    swath_m, length_m = SIZE[0] * GROUND_SAMPLE_M, speed_m_s * lane_s
    settings = RunSettings(source="", detector=None, log_dir=None)
    detector = SimpleNamespace(workers=1, list_windows=lambda *_: WINDOWS)
    selector = TileSelector(
        SimpleNamespace(settings=settings, detector=detector),
        lambda capture: build_camera_view(capture.pose, LENS, SIZE),
        lambda *_: False,
    )
    norths_m = np.arange(50, length_m - 50, 2.0) if speed_m_s else np.arange(-40, 40, 2.0)
    easts_m = np.arange(-swath_m / 2 + 1, (lane_count - 1) * spacing * swath_m + swath_m / 2, 2.0)
    look_counts, time_s, partial_flags = np.zeros((len(norths_m), len(easts_m)), int), 0.0, []
    while (lane_index := int(time_s // lane_s)) < lane_count:
        sign, distance_m = (-1) ** lane_index, speed_m_s * (time_s % lane_s)
        offset_m = complex(distance_m if sign > 0 else length_m - distance_m, lane_index * spacing * swath_m)
        gimbal = Attitude(90.0 - 90 * sign, -90.0)
        pose = Pose(*offset_position((47.0, 8.0), offset_m), HEIGHT_M, gimbal=gimbal)
        capture = CapturedFrame(PIXELS, 1, time_s, skipped_count=1, pose=pose)
        capture = selector.select_tiles(capture) if is_scheduled else capture
        left, top, right, bottom = capture.region or (0, 0, *SIZE)
        xs = SIZE[0] / 2 + sign * (easts_m - offset_m.imag) / GROUND_SAMPLE_M
        ys = SIZE[1] / 2 - sign * (norths_m - offset_m.real) / GROUND_SAMPLE_M
        look_counts += np.outer((top <= ys) & (ys < bottom), (left <= xs) & (xs < right))
        time_s += whole_frame_s * len(capture.windows or WINDOWS) / len(WINDOWS)
        partial_flags.append(capture.region is not None)
    return (look_counts >= 1).mean(), (look_counts >= 3).mean(), np.mean(partial_flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fly one lane length instead of four")
    parser.add_argument("--seed", type=int, default=4)
    arguments = parser.parse_args()
    lane_durations_s = np.random.default_rng(arguments.seed).uniform(50, 90, 1 if arguments.quick else 4)
    print("| pattern | s per whole frame | 1 look: whole | tiles | 3 looks: whole | tiles | partial |")
    for name, pattern in PATTERNS.items():
        for whole_frame_s in (1.5, 2.0, 2.25, 2.5, 3.0, 7.0):
            whole, scheduled = (
                np.mean([measure_coverage(pattern, whole_frame_s, s, flag) for s in lane_durations_s], axis=0)
                for flag in (False, True)
            )
            fractions = (whole[0], scheduled[0], whole[1], scheduled[1], scheduled[2])
            print(f"| {name} | {whole_frame_s} |", *(f"{f:.1%} |" for f in fractions), flush=True)


if __name__ == "__main__":
    main()
