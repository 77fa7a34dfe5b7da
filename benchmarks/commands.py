"""Measure the time and peak memory of each command, including start-up, on small and large inputs.

Requires GNU time and ../shared/data.
"""

import argparse
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from support.external_services import SKYTALLY_COMMAND, require_shared_data
from support.graphs import write_constant_model

VIDEO_OPTIONS = "--source data/pets09/vtest.avi"
THERMAL_OPTIONS = "--labels data/hit-uav/labels.json --group-by date_captured"
TERRAIN_PATH = "data/terrain/N44W072.hgt"
SEA_OPTIONS = "--labels data/seadronessee/instances.json"
CALIBRATE_COMMAND = (
    f"calibrate --model starter {THERMAL_OPTIONS} "
    "--flights 20210116,20210118 --test-flights 20210121 --out c.json"
)
SMALL_COMMANDS = {
    "`--help`": "--help",
    "`run --help`": "run --help",
    "`run --source sim`: 900 frames": "run --source sim --flight-id sim",
    "`audit` of that flight, with its report": "audit flights/sim --report sim.html",
    "`export` of it as GeoJSON": "export flights/sim --format geojson --out sim.geojson",
    "`upload` of it to a directory": "upload flights/sim --to archive",
    "`run --source sim`, with a reference pass and injection: 900 frames": "run --source sim "
    "--sim-scenario search --sim-frames 900",
    "`terrain`: an SRTM tile": f"terrain {TERRAIN_PATH} --out area.terrain",
    "`run --source sim --terrain --looks 3`: 900 frames": f"run --source sim --terrain {TERRAIN_PATH} "
    "--looks 3 --flight-id hills",
    "`coverage` of that flight, with a debrief and a plan": "coverage flights/hills "
    f"--terrain {TERRAIN_PATH} --out debrief.html --out gaps.plan --plan-height-m 60",
    "`split --check`: 86 large images": f"split --check {SEA_OPTIONS} --split-by source.video",
}
LARGE_COMMANDS = {
    "`run`, starter: 363 thermal frames, all labelled": "run --model starter "
    "--source data/hit-uav/images/20210121 --labels data/hit-uav/labels.json",
    "`run`, YOLOX, 80 classes: 795 frames": f"run --model data/models/yolox_nano.onnx {VIDEO_OPTIONS} "
    "--threshold 0.3",
    "the same, located by DJI subtitles": f"run --model data/models/yolox_nano.onnx {VIDEO_OPTIONS} "
    "--threshold 0.3 --telemetry data/dji/srt/p4_rtk.SRT --hfov-deg 74",
    "`run`, 300 detections per frame, no inference: 795 labelled frames": "run --model crowd.onnx "
    f"{VIDEO_OPTIONS} --threshold 0.3 --labels data/pets09/gt/gt.txt --flight-id crowd",
    "`audit` of those 238,500 detections": "audit flights/crowd",
    "`export` of them as COCO": "export flights/crowd --format coco --out crowd.json",
    "`export` of them as CSV": "export flights/crowd --format csv --out crowd.csv",
    "`export` of them as Parquet": "export flights/crowd --format parquet --out tables",
    "`evaluate` of them": "evaluate --labels data/pets09/gt/gt.txt --detections flights/crowd",
    "`split`: 2,420 images": f"split {THERMAL_OPTIONS} --out split",
    "`calibrate`, starter: 803 images": f"{CALIBRATE_COMMAND} --target-recall 0.8",
    "`calibrate` again, with another objective": f"{CALIBRATE_COMMAND} --best-f 1",
    "`optimize`, YOLOv8n: 240 frames": f"optimize --model data/models/yolov8n.onnx {VIDEO_OPTIONS} "
    "--classes person --out fast.onnx",
}


def write_crowd_model(path):
    """Write a model that outputs a constant grid of 300 person detections."""
    grid_x, grid_y = np.indices((20, 15)).reshape(2, -1)
    rows = [grid_x * 32 + 16.0, grid_y * 32 + 96.0, np.full(300, 14.0), np.full(300, 26.0), np.full(300, 0.9)]
    write_constant_model(path, {"output0": rows}, shape=(1, 3, 640, 640), names={0: "person"})


def measure_command(command, directory):
    """Run `command` in `directory`. Return its wall time (s) and peak memory (MB)."""
    xdg_environment = {"XDG_CACHE_HOME": str(directory), "XDG_CONFIG_HOME": str(directory)}
    timed_command = ["time", "--format", "%M", *SKYTALLY_COMMAND, *shlex.split(command)]
    start_s = time.monotonic()
    result = subprocess.run(
        timed_command, cwd=directory, env=os.environ | xdg_environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return time.monotonic() - start_s, int(result.stderr.split()[-1]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use only the small inputs")
    commands = SMALL_COMMANDS if parser.parse_args().quick else SMALL_COMMANDS | LARGE_COMMANDS
    print("| command | s | peak MB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        (directory / "data").symlink_to(require_shared_data())
        write_crowd_model(directory / "crowd.onnx")
        for label, command in commands.items():
            print("| {} | {:.2f} | {:.0f} |".format(label, *measure_command(command, directory)), flush=True)


if __name__ == "__main__":
    main()
