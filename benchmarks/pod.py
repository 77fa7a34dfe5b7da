"""Measure the probability of detection: its look-dependence model, its accuracy and its cost.

Flights and detections are kept in --cache-dir, so that a changed model is evaluated without flying again.
"""

import argparse
import logging
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from pod_dependence import report_dependence
from pod_flights import AREA, Search, fly_search

from skytally.coverage.grid import CoverageGrid
from skytally.flightlog.reader import read_records
from skytally.terrain.loader import open_terrain
from support.external_services import require_shared_data
from support.pod_flights import make_pod_header, make_track_point, make_valid_summaries, sample_raster

SEEDS = range(224, 252)
"""Each height at each frame rate. The model was built on lower seeds, and revised once on these."""
HARD_GROUND_SEEDS = range(141, 145)
BAND_EDGES = (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)
LANE_LENGTH_M, LANE_SPACING_M, SPEED_M_S = 5000, 69.4, 10


def evaluate_search(search, terrain_path, directory):
    """Return a record array with the predicted POD and the outcome of each person of `search`."""
    flight_directory, people = fly_search(search, terrain_path, directory)
    grid = CoverageGrid(open_terrain(terrain_path) if search.is_steep else None)
    for record in read_records(flight_directory):
        grid.add_record(0, record)
    lat_deg, lon_deg = np.array([person["position"] for person in people]).T
    raster = grid.compute_raster((lon_deg.min(), lat_deg.min(), lon_deg.max(), lat_deg.max()))
    columns = {
        name: sample_raster(raster, name, lat_deg, lon_deg)
        for name in ("pod", "low", "is_covered", "is_measured")
    }
    east_m, north_m = search.select_site(terrain_path).convert_to_world(lat_deg, lon_deg)
    columns["quadrant"] = 2 * (east_m > AREA.size_m[0] / 2) + (north_m > AREA.size_m[1] / 2)
    columns["is_found"] = np.array([person["is_found"] for person in people])
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def print_row(title, people):
    if len(people):
        pod, found = people.pod.mean(), people.is_found.mean()
        margin = 1.96 * np.sqrt(found * (1 - found) / len(people))
        print(f"| {title} | {len(people)} | {pod:.2f} | {found:.2f} ± {margin:.2f} | {pod - found:+.3f} |")


def report_accuracy(searches, terrain_path, directory):
    results = {search: evaluate_search(search, terrain_path, directory) for search in searches}
    people = np.concatenate(list(results.values())).view(np.recarray)
    print(f"\n{len(results)} searches; {people.is_measured[people.is_covered].mean():.0%} measured")
    print("| group | people | POD | found | error |")
    bands = np.digitize(people.pod, BAND_EDGES[1:-1])
    for index in range(len(BAND_EDGES) - 1):
        print_row(f"POD {BAND_EDGES[index]} to {BAND_EDGES[index + 1]}", people[bands == index])
    print_row("not covered", people[~people.is_covered])
    print_row("covered, POD under 0.2", people[people.is_covered & (bands == 0)])
    for name in ("is_steep", "height_m", "frames_per_s"):
        for value in sorted({getattr(search, name) for search in results}):
            group = [result for search, result in results.items() if getattr(search, name) == value]
            print_row(f"{name} {value}", np.concatenate(group).view(np.recarray))
    print_row("all", people)
    segments = [result[result.quadrant == index] for result in results.values() for index in range(4)]
    overstated_count = sum(segment.low.mean() > segment.is_found.mean() for segment in segments)
    print(
        f"low averages {people.low.mean():.2f}, and overstates {overstated_count} of {len(segments)} segments"
    )


def report_cost(hours):
    """Print the CPU time and memory of the grid alone, for one sortie of `hours` with a point a second."""
    grid = CoverageGrid()
    grid.add_record(0, make_pod_header())
    (summary,) = make_valid_summaries([0])

    def add_second(t_s):
        lane_index, along_m = divmod(t_s * SPEED_M_S, LANE_LENGTH_M)
        north_m = LANE_LENGTH_M - along_m if lane_index % 2 else along_m
        point = make_track_point(t_s, complex(north_m, lane_index * LANE_SPACING_M), 110.0, size=(1280, 1024))
        start_s = time.process_time()
        grid.add_record(0, replace(point, seq=t_s + 1))
        grid.add_record(0, replace(summary, t_s=t_s))
        return time.process_time() - start_s

    def compute_raster():
        start_s = time.process_time()
        raster = grid.compute_raster(grid.list_searched_bounds()[0])
        return time.process_time() - start_s, raster.is_covered.sum() * raster.transform.a**2 / 1e6

    elapsed_s = sum(map(add_second, range(hours * 3600)))
    first_s, area_km2 = compute_raster()
    update_s = add_second(hours * 3600) + compute_raster()[0]
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"| {hours} h | {area_km2:.1f} km² | {elapsed_s:.1f} s | {first_s:.1f} s "
        f"| {update_s:.2f} s | {peak_mb:.0f} MB |"
    )


def main():
    parts = ("cost", "dependence", "accuracy")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=parts, help="run only this part")
    parser.add_argument("--quick", action="store_true", help="one hour, one detector and two searches")
    parser.add_argument("--cache-dir", type=Path, default=Path(tempfile.gettempdir()) / "skytally-pod")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    selected, directory = arguments.part or parts, arguments.cache_dir / "flights"
    directory.mkdir(parents=True, exist_ok=True)
    if "cost" in selected:  # first, because the peak memory is that of the process
        print("| flight | covered | adding records | first raster | update | peak memory |")
        for hours in (1,) if arguments.quick else (1, 10):
            report_cost(hours)
    if "dependence" in selected:
        for model in ("yolo11n_int8.onnx", "yolox_nano.onnx")[: 1 if arguments.quick else 2]:
            report_dependence(require_shared_data(), arguments.cache_dir / "detections", model)
    if "accuracy" in selected:
        terrain_path = require_shared_data() / "terrain/N44W072.hgt"
        report_accuracy(map(Search, SEEDS[:2] if arguments.quick else SEEDS), terrain_path, directory)
        if not arguments.quick:
            report_accuracy(
                [Search(seed, hard_fraction=0.5) for seed in HARD_GROUND_SEEDS], terrain_path, directory
            )


if __name__ == "__main__":
    main()
