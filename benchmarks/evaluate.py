"""Compare evaluation time with two COCO evaluators, on 1 and 10 copies of HIT-UAV's baseline detections.

Each run is a new process, timed from the end of its imports to the last metric, including file reading.
Skytally's time also covers results that the others do not compute: counts with intervals, the confusion
matrix and frame-level metrics. A second table times `calibrate` with other objectives, on cached model
outputs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "hit-uav"

COCO_API_SCRIPT = """
ground_truth = COCO(labels)
evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
evaluator.evaluate(); evaluator.accumulate(); evaluator.summarize()
ap = float(evaluator.stats[0])
"""
TOOLS = {
    "Skytally": ("from skytally import api", "ap = api.evaluate(labels, detections, threshold=0.3).ap50_95"),
    "faster-coco-eval": ("from faster_coco_eval import COCO, COCOeval_faster as COCOeval", COCO_API_SCRIPT),
    "hotcoco": ("from hotcoco import COCO, COCOeval", COCO_API_SCRIPT),
}
TIMING_SCRIPT = """
import json, re, sys, time
{imports}
labels, detections = sys.argv[1:]
wall_s, cpu_s = time.perf_counter(), time.process_time()
{statements}
wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
peak_kb = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print("\\n" + json.dumps([wall_s, cpu_s, int(peak_kb) / 1024, ap]))
"""


def write_repeated_dataset(directory: Path, copy_count: int) -> tuple[Path, Path, int]:
    """Write `copy_count` copies of the baseline with new IDs. Return both paths and the detection count."""
    labels = json.loads((DATA_DIRECTORY / "baseline" / "labels.json").read_text())
    results = json.loads((DATA_DIRECTORY / "baseline" / "detections.json").read_text())
    id_offsets = [copy_index * 1_000_000 for copy_index in range(copy_count)]
    labels["images"] = [
        image | {"id": image["id"] + id_offset, "file_name": f"{id_offset}/{image['file_name']}"}
        for id_offset in id_offsets
        for image in labels["images"]
    ]
    labels["annotations"] = [
        box | {"id": box["id"] + id_offset, "image_id": box["image_id"] + id_offset}
        for id_offset in id_offsets
        for box in labels["annotations"]
    ]
    results = [box | {"image_id": box["image_id"] + id_offset} for id_offset in id_offsets for box in results]
    paths = directory / "labels.json", directory / "detections.json"
    for path, content in zip(paths, (labels, results), strict=True):
        path.write_text(json.dumps(content, separators=(",", ":")))
    return *paths, len(results)


def measure_tool(tool: str, labels: Path, detections: Path) -> list[float]:
    """Run `tool` in a new process. Return wall time (s), CPU time (s), peak memory (MB) and AP50-95."""
    imports, statements = TOOLS[tool]
    command = [
        sys.executable,
        "-c",
        TIMING_SCRIPT.format(imports=imports, statements=statements),
        labels,
        detections,
    ]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])


def benchmark_evaluation(directory: Path, copy_counts: list[int], run_count: int) -> None:
    """Print the median of `run_count` runs for each tool and each of `copy_counts`."""
    print("| data | detections | tool | seconds | CPU seconds | peak MB | AP50-95 |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for copy_count in copy_counts:
        labels, detections, detection_count = write_repeated_dataset(directory, copy_count)
        rounds = [{tool: measure_tool(tool, labels, detections) for tool in TOOLS} for _ in range(run_count)]
        for tool in TOOLS:
            wall_s, cpu_s, peak_mb, ap = map(
                statistics.median, zip(*(measurements[tool] for measurements in rounds), strict=True)
            )
            print(
                f"| {copy_count}× | {detection_count:,} | {tool} "
                f"| {wall_s:.2f} | {cpu_s:.2f} | {peak_mb:.0f} | {ap:.6f} |"
            )


def benchmark_calibration(directory: Path) -> None:
    """Print the time of `calibrate` with an empty cache, then with a populated cache."""
    command = [
        sys.executable,
        "-m",
        "skytally",
        "calibrate",
        "--model",
        "starter",
        "--out",
        directory / "c.json",
    ]
    command += ["--labels", DATA_DIRECTORY / "labels.json", "--group-by", "date_captured"]
    command += ["--flights", "20210116,20210118", "--test-flights", "20210121"]
    environment = os.environ | {"XDG_CACHE_HOME": str(directory)}
    print("\n| `calibrate` on 803 frames, complete command with its report | seconds |\n|---|--:|")
    for label, objective in (
        ("first run", "--best-f=1"),
        ("then a recall target", "--target-recall=0.6"),
        ("then a false negative cost", "--miss-cost=5"),
    ):
        start_s = time.perf_counter()
        subprocess.run([*command, objective], capture_output=True, check=True, env=environment)
        print(f"| {label} | {time.perf_counter() - start_s:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run each tool once, on one copy of the data")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmark_evaluation(Path(temp_directory), [1] if quick else [1, 10], 1 if quick else 3)
        if not quick:
            benchmark_calibration(Path(temp_directory))


if __name__ == "__main__":
    main()
