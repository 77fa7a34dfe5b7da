"""The starter's exact metrics on each half of the simulated flight, against its calibration's
requirements."""

import argparse

from skytally.detector import starter
from skytally.detector.calibration_file import read_calibration
from skytally.metrics.requirement import get_false_positive_limit
from support.simulated import evaluate_halves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    seeds = range(1 if parser.parse_args().quick else 10)
    flights = [evaluate_halves(seed) for seed in seeds]
    print("| class | metric | required | easy half | hard half |\n|---|---|--:|---|---|")
    calibration = read_calibration(starter.get_calibration_path())
    for name, validated in calibration.classes.items():
        required = {
            "recall": validated.required_recall,
            "false positives per frame": get_false_positive_limit(calibration, name),
        }
        for metric, limit in required.items():
            halves = [sorted(flight[half][name][metric] for flight in flights) for half in ("easy", "hard")]
            ranges = " | ".join(f"{values[0]:.2f} to {values[-1]:.2f}" for values in halves)
            print(f"| {name} | {metric} | {limit:.2f} | {ranges} |")


if __name__ == "__main__":
    main()
