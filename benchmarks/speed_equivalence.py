"""Compare the detections in a video with those in the same frames, extracted as PNG images by ffmpeg."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import speed_setup as setup

from skytally.camera.images import read_image
from skytally.camera.video import VideoFileSource
from skytally.detector.detector import Detector
from skytally.detector.settings import DetectorSettings
from skytally.metrics.boxes import compute_iou

FOOTAGE_PATH = setup.DATA_DIRECTORY / "pets09" / "vtest.avi"
THRESHOLD, MIN_IOU = 0.25, 0.5
ENCODINGS = {
    "BT.601, limited range": ("1280:720", "smpte170m", "tv", "yuv420p"),
    "BT.709, 1080p": ("1920:1080", "bt709", "tv", "yuv420p"),
    "BT.709, full range": ("1280:720", "bt709", "pc", "yuv420p"),
    "BT.709, 10 bits": ("1920:1080", "bt709", "tv", "yuv420p10le"),
    "odd size, 4:4:4": ("767:575", "bt709", "tv", "yuv444p"),
}


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, arguments)], check=True)


def measure_score_differences(detector, video):
    """Return the score in `video` minus that in the image, for each detection at THRESHOLD in the images."""
    run_ffmpeg("-i", video, "-pix_fmt", "rgb24", "-compression_level", 0, video.with_name("%d.png"))
    differences = []
    for frame in VideoFileSource(video):
        actual = detector.detect(frame.pixels)
        expected = detector.detect(read_image(video.with_name(f"{frame.number}.png")))
        expected = expected[expected.score >= THRESHOLD]
        ious = compute_iou(expected.xyxy[:, None], actual.xyxy)
        differences += [
            *np.where(ious.max(axis=1) >= MIN_IOU, actual.score[ious.argmax(axis=1)], 0) - expected.score
        ]
    return np.array(differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use 2 frames of each encoding, not 8")
    frame_count = 2 if parser.parse_args().quick else 8
    detector = Detector(DetectorSettings(model=str(setup.MODEL_PATH), classes=("person",)))
    print(
        "| encoding | detections | mean score difference | mean absolute | largest |\n|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as directory:
        video = Path(directory, "video.mkv")
        for name, (size, matrix, color_range, pixel_format) in ENCODINGS.items():
            scale = f"scale={size}:out_color_matrix={matrix}:out_range={color_range}"
            filters = f"select=not(mod(n\\,20)),setpts=N/10/TB,{scale}"
            run_ffmpeg(
                *("-i", FOOTAGE_PATH, "-vf", filters, "-frames:v", frame_count, "-pix_fmt", pixel_format),
                *("-colorspace", matrix, "-color_range", color_range, "-preset", "ultrafast", video),
            )
            differences = measure_score_differences(detector, video)
            errors = np.abs(differences)
            cells = f"{len(errors)} | {differences.mean():+.3f} | {errors.mean():.3f} | {errors.max():.3f}"
            print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
