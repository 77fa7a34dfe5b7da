"""How often the verdict is wrong on a search: a long flight with one person in view for 0%, 0.1% or 1% of it.

The flights are built from the starter's candidates on real HIT-UAV frames, and go through the on-board
sampler and evaluator. The verdict is read after every label. `degraded` is wrong if it names a failure that
the whole flight does not have. `ok` is wrong if the flight has either failure, or contains no person.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the matrices are tiny, and the trials already fill the cores

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np

from skytally.estimation.score_model import ScoreModel
from skytally.estimation.spot_check import count_outcomes, match_spot_check
from skytally.metrics.requirement import get_false_positive_limit
from support.replays import VALIDATION_DAYS, Replay, build_search, detect_starter_days

FRAME_COUNT = 3000
PREVALENCES = (0.0, 0.001, 0.01)
CHECK_COUNTS = (30, 90)
DETECTORS = {
    "healthy": (0.85, 1),
    "healthy, no false positives": (0.85, 0),
    "misses people": (0.55, 1),
    "misses people, no false positives": (0.55, 0),
    "8× the false positives": (0.85, 8),
}
"""The probability of detecting the person in a frame, and the multiple of the real false positives."""
SEEDS_PER_FLIGHT = 2


def find_true_failures(search: Replay) -> set[str]:
    """Return the requirements that `search` fails when every frame is labelled."""
    flight = search.flight
    edges = np.array(ScoreModel(flight).edges)
    tp, fp, fn = np.sum(
        [count_outcomes(match_spot_check(*scene, flight, edges)) for scene in search.scenes], axis=0
    )[:, 0]
    is_failed = {
        "missed_objects": tp < flight.calibration.classes["person"].required_recall * (tp + fn),
        "false_alerts": fp > get_false_positive_limit(flight.calibration, "person") * len(search.scenes),
    }
    return {failure for failure, failed in is_failed.items() if failed}


def run_trials(source: list[Replay], prevalence: float, detector: str, flight_count: int) -> np.ndarray:
    """Return, by check count, the fractions of trials with a wrong and with any `degraded` and `ok`."""
    rows = []
    for seed in range(flight_count):
        search = build_search(source, seed, FRAME_COUNT, prevalence, *DETECTORS[detector])
        failures = find_true_failures(search)
        for check_count in CHECK_COUNTS:
            search.plan_sampling(check_count)
            for trial in range(seed * SEEDS_PER_FLIGHT, (seed + 1) * SEEDS_PER_FLIGHT):
                summaries = [evaluator.compute_summary() for evaluator in search.iter_evaluations(trial)]
                reported = {failure for summary in summaries for failure in summary.failures}
                was_ok = any(summary.verdict == "ok" for summary in summaries)
                is_ok_wrong = was_ok and bool(failures or not prevalence)
                rows.append((bool(reported - failures), is_ok_wrong, bool(reported), was_ok))
    return np.reshape(rows, (flight_count, len(CHECK_COUNTS), SEEDS_PER_FLIGHT, -1)).mean(axis=(0, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few trials, as a smoke test")
    flight_count = 2 if parser.parse_args().quick else 20
    source = detect_starter_days((*VALIDATION_DAYS, "20210121"))
    cases = [case for case in product(PREVALENCES, DETECTORS) if case[0] or "misses" not in case[1]]
    print("| prevalence | detector | labels | wrong `degraded` | wrong `ok` | ever `degraded` | ever `ok` |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor() as pool:
        futures = [pool.submit(run_trials, source, *case, flight_count) for case in cases]
        for (prevalence, detector), future in zip(cases, futures, strict=True):
            for check_count, fractions in zip(CHECK_COUNTS, future.result(), strict=True):
                cells = " | ".join(f"{fraction:.0%}" for fraction in fractions)
                print(f"| {prevalence:.1%} | {detector} | {check_count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
