"""The error and interval coverage of spot-check estimates, and the error rate of the verdict.

Every trial uses the on-board sampler and evaluator. A case is one metric of one class on one flight. Its gain
is the mean squared error under simple random sampling of as many frames, divided by the estimator's. Its
width is the median interval width divided by the ideal, 3.92 root mean squared errors. The last column is the
minimum coverage of F1, mean IoU and false positives per frame.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the matrices are tiny, and the trials already fill the cores

import argparse
import dataclasses
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from skytally.estimation import online_evaluator
from skytally.estimation.spot_check import match_spot_check
from support.replays import (
    DAYS,
    SYNTHETIC_FLIGHT,
    Replay,
    build_fault_replays,
    build_simulated_replay,
    detect_starter_days,
    generate_clustered_scenes,
    generate_scenes,
    generate_sparse_video,
    load_real_replay,
)

CLASSES = ("person", "car")
OTHER_DAYS = ("20201217", "20210115", "20210120")
"""No constant of the method was fitted to these."""
METRIC_NAMES = ("precision", "recall", "f1", "mean_iou", "false_positives_per_frame")


class CaseResult(NamedTuple):
    name: str
    metric: str
    truth: float
    error: float
    gain: float
    coverage: float
    width: float


def cache_frame_matches() -> None:
    """Cache each frame's match outcome: it is the same in every trial and dominates the run time."""
    cache: dict[int, tuple] = {}

    def match_cached(candidates, marks, *arguments):
        if id(marks) not in cache:
            cache[id(marks)] = match_spot_check(candidates, marks, *arguments), marks
        return cache[id(marks)][0]

    online_evaluator.match_spot_check = match_cached


def measure_cases(
    replay: Replay, check_count: int, nonresponse_rate: float, trial_count: int
) -> list[CaseResult]:
    cache_frame_matches()
    exact, baseline = (
        replay.compute_exact_summary(),
        replay.compute_random_sampling_mse(round(check_count * (1 - nonresponse_rate))),
    )
    replay.plan_sampling(check_count)
    summaries = [replay.compute_final_summary(seed, nonresponse_rate) for seed in range(trial_count)]
    rows = []
    for class_id, name in enumerate(replay.flight.classes):
        for metric_index, metric in enumerate(METRIC_NAMES):
            truth = getattr(exact.classes[name], metric).value
            estimates = [getattr(summary.classes[name], metric) for summary in summaries]
            table = np.array([(e.value, e.low, e.high) for e in estimates if e.value is not None])
            if truth is None or not len(table):
                continue
            value, low, high = table.T
            mean_squared_error = max(float(((value - truth) ** 2).mean()), 1e-12)
            gain = (
                baseline[metric_index, class_id] / mean_squared_error
                if metric_index < len(baseline)
                else np.nan
            )
            width = np.median(high - low) / (3.92 * mean_squared_error**0.5)
            covered = ((low <= truth) & (truth <= high)).mean()
            rows.append(CaseResult(replay.name, metric, truth, mean_squared_error**0.5, gain, covered, width))
    return rows


def measure_verdict_rates(replays: Sequence[Replay], check_count: int, trial_count: int) -> str:
    """Return the fractions of trials in which each verdict occurs, testing after every label."""
    cache_frame_matches()
    for replay in replays:
        replay.plan_sampling(check_count)
    flights = [
        [
            evaluator.compute_summary().verdict
            for evaluator in replays[trial % len(replays)].iter_evaluations(trial)
        ]
        for trial in range(trial_count)
    ]
    occurrences = [
        ["ok" in verdicts, "degraded" in verdicts, "degraded" in verdicts[:20]] for verdicts in flights
    ]
    return " | ".join(f"{fraction:.1%}" for fraction in np.mean(occurrences, axis=0))


def set_requirements(replay: Replay, false_positive_limit: float, recall: float) -> Replay:
    calibration = replay.flight.calibration
    ((name, entry),) = calibration.classes.items()
    classes = {
        name: replace(entry, max_false_positives_per_frame=false_positive_limit, required_recall=recall)
    }
    return dataclasses.replace(
        replay, flight=replace(replay.flight, calibration=replace(calibration, classes=classes))
    )


def make_borderline(replay: Replay, window_s: float) -> Replay:
    """Set the requirements to the flight's exact metrics, so that any verdict is due to sampling error."""
    exact = replay.compute_exact_summary().overall
    replay = dataclasses.replace(replay, flight=replace(replay.flight, window_s=window_s))
    return set_requirements(replay, exact.false_positives_per_frame.value, exact.recall.value)


def relax_false_positive_limit(replay: Replay) -> Replay:
    """Relax the false-positive limit, so that recall alone decides the verdict."""
    (entry,) = replay.flight.calibration.classes.values()
    return set_requirements(replay, 1000.0, entry.required_recall)


def set_recall_margin(replay: Replay, margin: float) -> Replay:
    (entry,) = replay.flight.calibration.classes.values()
    return set_requirements(replay, entry.max_false_positives_per_frame, entry.recall.value - margin)


def shuffle_frames(replay: Replay) -> Replay:
    """Shuffle the frames: in flight order, a borderline day's metrics vary about the requirement."""
    return dataclasses.replace(replay, scenes=random.Random(0).sample(replay.scenes, len(replay.scenes)))


def repeat_frames(replay: Replay, repeat_count: int) -> Replay:
    return dataclasses.replace(
        replay, scenes=[scene for scene in replay.scenes for _ in range(repeat_count)], frames_per_s=30
    )


def add_label_outage(replay: Replay) -> Replay:
    third = len(replay.scenes) // 3
    return dataclasses.replace(replay, outage=range(third, 2 * third))


def meets_requirements(replay: Replay) -> bool:
    exact = replay.compute_exact_summary().classes
    return all(
        exact[name].false_positives_per_frame.value <= entry.max_false_positives_per_frame
        and exact[name].recall.value >= entry.required_recall
        for name, entry in replay.flight.calibration.classes.items()
    )


def print_accuracy(results: dict[str, list[CaseResult]]) -> None:
    print("| flights, labels | cases | median gain | min gain | min coverage | median width | others |")
    print("|---|---|---|---|---|---|---|")
    for title, rows in results.items():
        primary = [case for case in rows if case.metric in METRIC_NAMES[:2]]
        inexact = [case for case in primary if case.error > 1e-6]  # without detections, recall is exact
        gains, width = [c.gain for c in inexact], median(c.width for c in inexact)
        print(
            f"| {title} | {len(primary)} | {median(gains):.1f} | {min(gains):.1f} "
            f"| {min(c.coverage for c in primary):.1%} | {width:.2f} "
            f"| {min(c.coverage for c in rows if c.metric in METRIC_NAMES[2:]):.1%} |"
        )


def print_cases(rows: list[CaseResult]) -> None:
    print("\n| case | truth | root mean squared error | gain | coverage | width |\n|---|---|---|---|---|---|")
    for c in rows:
        if c.metric in METRIC_NAMES[:2]:
            print(
                f"| {c.name}, {c.metric} | {c.truth:.2f} | {c.error:.3f} "
                f"| {c.gain:.1f} | {c.coverage:.1%} | {c.width:.2f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few trials, as a smoke test")
    quick = parser.parse_args().quick
    high_trial_count, medium_trial_count, low_trial_count = (20, 8, 8) if quick else (500, 150, 100)

    days = [load_real_replay(day, [name]) for name in CLASSES for day in DAYS]
    failing = build_fault_replays(days[0]) + build_fault_replays(days[6])
    no_detections, many_false_positives = (
        next(r for r in failing if r.name == name) for name in ("no detections", "many false positives")
    )
    simulated_replays = [build_simulated_replay(seed, 1800, 30 if quick else 6) for seed in (0, 1)]
    sparse = [
        Replay(
            "", SYNTHETIC_FLIGHT, generate_sparse_video(seed, 18_000, transients_are_true), 30, is_live=True
        )
        for seed, transients_are_true in enumerate((False, False, True))
    ]
    settings = {
        "HIT-UAV, 30": (days, 30, 0, high_trial_count),
        "HIT-UAV, 10": (days, 10, 0, medium_trial_count),
        "HIT-UAV, 100": (days, 100, 0, medium_trial_count),
        "HIT-UAV, 30, a third unanswered": (days, 30, 1 / 3, medium_trial_count),
        "HIT-UAV, two classes share 30": (
            [load_real_replay(day, CLASSES) for day in DAYS],
            30,
            0,
            medium_trial_count,
        ),
        "HIT-UAV, 30, no calibration": (
            [load_real_replay(d, [name], False) for name in CLASSES for d in DAYS],
            30,
            0,
            medium_trial_count,
        ),
        "HIT-UAV bicycles, 30": (
            [load_real_replay(day, ["bicycle"]) for day in DAYS],
            30,
            0,
            medium_trial_count,
        ),
        "simulator and starter, two classes share 30": (simulated_replays, 30, 0, medium_trial_count),
        "starter's people on three other days, 30": (
            detect_starter_days(OTHER_DAYS),
            30,
            0,
            medium_trial_count,
        ),
        "HIT-UAV, each frame held for ten as in video, 30": (
            [repeat_frames(day, 10) for day in days],
            30,
            0,
            medium_trial_count,
        ),
        "HIT-UAV, 45, none answered in the middle third": (
            [add_label_outage(day) for day in days],
            45,
            0,
            low_trial_count,
        ),
        "HIT-UAV, 30, at a live rate": (
            [dataclasses.replace(day, is_live=True) for day in days],
            30,
            0,
            medium_trial_count,
        ),
        "synthetic video of mostly empty ground, 60, at a live rate": (sparse, 60, 0, low_trial_count),
        "six failures of the detector, 30": (failing, 30, 0, medium_trial_count),
        "six failures of the detector, 10": (failing, 10, 0, medium_trial_count),
    }
    borderline_days = [make_borderline(shuffle_frames(day), 15) for day in days]
    correlated = [
        make_borderline(
            Replay("", SYNTHETIC_FLIGHT, generate_scenes(s, 500, lambda _: 0.65, correlated=True)), 20
        )
        for s in range(8)
    ]
    verdict_cases = {
        f"{d.name}: {'meets' if meets_requirements(d) else 'fails'} it": (
            [d],
            30,
            high_trial_count if d is days[2] else low_trial_count,
        )
        for d in days
    }
    stationary = [
        make_borderline(Replay("", SYNTHETIC_FLIGHT, generate_scenes(s, 2000, lambda _: 0.65)), 30)
        for s in range(8)
    ]
    clustered = [
        make_borderline(Replay("", SYNTHETIC_FLIGHT, generate_clustered_scenes(s, 400, 0.55)), 300)
        for s in range(16)
    ]
    verdict_cases |= {
        "person, 20210121, with a margin of 0.15": (
            [set_recall_margin(days[2], 0.15)],
            30,
            medium_trial_count,
        ),
        "person, 20210116, with a margin of 0.15": ([set_recall_margin(days[0], 0.15)], 30, low_trial_count),
        "no detections: fails it": ([no_detections], 30, low_trial_count),
        "many false positives: fails it": ([many_false_positives], 30, low_trial_count),
        "HIT-UAV shuffled, both metrics exactly at it, 60 labels": (borderline_days, 60, high_trial_count),
        "the same, recall alone exactly at it": (
            [relax_false_positive_limit(r) for r in borderline_days],
            60,
            medium_trial_count,
        ),
        "synthetic, ten windows long, both exactly at it, 150 labels": (stationary, 150, low_trial_count),
        "synthetic, outcomes correlated within a frame, recall exactly at it": (
            [relax_false_positive_limit(r) for r in correlated],
            60,
            medium_trial_count,
        ),
        "synthetic, a frame's alerts all real or all false, both exactly at it, 60 labels": (
            clustered,
            60,
            medium_trial_count,
        ),
    }

    with ProcessPoolExecutor() as pool:
        jobs = {
            title: [pool.submit(measure_cases, r, *arguments) for r in replays]
            for title, (replays, *arguments) in settings.items()
        }
        verdict_jobs = {
            title: pool.submit(measure_verdict_rates, *trial) for title, trial in verdict_cases.items()
        }
        results = {title: [case for job in batch for case in job.result()] for title, batch in jobs.items()}
        print_accuracy(results)
        print_cases(results["HIT-UAV, 30"])
        print("\n| flight and its requirement | ever `ok` | ever `degraded` | `degraded` in 20 labels |")
        print("|---|---|---|---|")
        for title, job in verdict_jobs.items():
            print(f"| {title} | {job.result()} |", flush=True)


if __name__ == "__main__":
    main()
