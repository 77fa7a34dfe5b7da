"""How well a reference pass and target injection estimate the recall on a flight's other people.

A trial is a flight through the on-board session: 20 labelled reference frames, then empty ground. A camera
fault is present from take-off or begins after the pass. The true recall is that on the footage's other
labelled frames, under the conditions of the search. Half of the passes are consecutive frames, and half are
scattered over the footage.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the matrices are tiny, and the trials already fill the cores

import argparse
import random
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from reference_footage import FAULTS, FOOTAGE_NAMES, CachingDetector, Footage, load_footage

from skytally.estimation.expected_recall import (
    VARIANCE_MODEL,
    SubjectCounts,
    VarianceModel,
    compute_ground_factor,
    estimate_expected_recall,
)
from skytally.estimation.injection_totals import get_target_samples
from skytally.metrics.matcher import match_frame
from skytally.schema.reference import InjectionTotals
from skytally.schema.summary import Estimate
from support.external_services import require_shared_data
from support.reference_flights import REQUIRED_RECALL, SessionDriver

REFERENCE_FRAME_COUNT = 20
SEARCH_FRAME_COUNT = 115
CASES = [
    ("none", "none"),
    *((fault, onset) for onset in ("take-off", "after the pass") for fault in list(FAULTS)[1:]),
]
MAX_EXCEEDANCE_RATE = 0.05
CANDIDATE_MODELS = [
    VARIANCE_MODEL._replace(ground=ground) for ground in (0.0, 0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2)
]


class Trial(NamedTuple):
    """One flight's true recall, its final summary, and the evidence behind that."""

    footage: str
    case: tuple[str, str]
    is_consecutive: bool
    true_recall: float
    expected: Estimate
    verdict: str
    subjects: SubjectCounts
    totals: InjectionTotals

    def compute_lower_bound(self, model: VarianceModel) -> float:
        """Return the lower bound that `model` would have given, or 0 if the estimate was withdrawn."""
        if self.expected.value is None:
            return 0.0
        search, _, control = get_target_samples(self.totals, "person")
        factor = compute_ground_factor(self.subjects, search, control, model)
        return estimate_expected_recall(self.subjects, factor, search.frames, model).to_estimate().low


def fly_trial(
    name: str,
    case: tuple[str, str],
    seed: int,
    reference: Footage,
    search: Footage,
    detector: CachingDetector,
) -> Trial:
    """Fly one seeded trial, with the pass over `reference` and the search over `search`."""
    generator, frame_count = random.Random(f"{name} {case} {seed}"), len(reference.occupied)
    start, is_consecutive = generator.randrange(frame_count - REFERENCE_FRAME_COUNT + 1), seed % 2 == 0
    indices = range(start, start + REFERENCE_FRAME_COUNT)
    if not is_consecutive:
        indices = sorted(generator.sample(range(frame_count), REFERENCE_FRAME_COUNT))
    scenes = [reference.occupied[index] for index in indices]
    scenes += generator.choices(search.empty, k=SEARCH_FRAME_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        frame_ranges = (range(1, REFERENCE_FRAME_COUNT + 1),)
        driver = SessionDriver(
            Path(directory), detector, search.threshold, reference_frames=frame_ranges, seed=seed
        )
        for scene in scenes:
            driver.add_frame(scene.image, scene.boxes)
        summary = driver.land()
    matched_frames = [
        match_frame(driver.header, detector.detect(scene.image).to_candidates(), scene.boxes)
        for index, scene in enumerate(search.occupied)
        if index not in indices
    ]
    found = sum(int(frame.matches.is_true_positive.sum()) for frame in matched_frames)
    true_recall = found / sum(int((~frame.truth.ignore).sum()) for frame in matched_frames)
    evidence = driver.session.dispatcher.evaluator.reference_passes.select_for_estimate(has_landed=True)
    expected = summary.classes["person"].expected_recall
    return Trial(
        name,
        case,
        is_consecutive,
        true_recall,
        expected,
        summary.verdict,
        evidence.subjects["person"],
        evidence.injections,
    )


def fly_footage(
    name: str, seeds: range, cases: Sequence[tuple[str, str]], cache_directory: Path
) -> list[Trial]:
    """Fly each of `cases` over the footage called `name`, once for each of `seeds`."""
    cv2.setNumThreads(1)
    clean, trials = load_footage(require_shared_data(), name), []
    for fault, onset in cases:
        search = clean.apply_fault(fault)
        reference = search if onset == "take-off" else clean
        detector = CachingDetector(clean.detector, cache_directory)
        detector.preload_scenes([*reference.occupied, *search.occupied, *search.empty])
        trials += [fly_trial(name, (fault, onset), seed, reference, search, detector) for seed in seeds]
    return trials


def format_rate(trials: Sequence[Trial], is_counted: Callable[[Trial], bool]) -> str:
    count = sum(map(is_counted, trials))
    return f"{count / len(trials):.0%} ({count}/{len(trials)})" if trials else "–"


def print_table(title: str, groups: dict[str, list[Trial]]) -> None:
    """Print the error, the safety of the lower bound and the verdicts of each of `groups`."""
    print(f"\n| {title} | true recall | withdrawn | mean absolute error | `low` over the truth ", end="")
    print(
        "| `ok` when failing | `ok` when over by 0.1 | `degraded` when under by 0.25 |\n|---"
        + "|--:" * 7
        + "|"
    )
    for label, trials in groups.items():
        errors = [abs(t.expected.value - t.true_recall) for t in trials if t.expected.value is not None]
        cells = [
            f"{np.mean([t.true_recall for t in trials]):.2f}",
            f"{1 - len(errors) / len(trials):.0%}",
            f"{np.mean(errors):.3f}" if errors else "–",
            format_rate(trials, lambda t: (t.expected.low or 0.0) > t.true_recall),
            format_rate([t for t in trials if t.true_recall < REQUIRED_RECALL], lambda t: t.verdict == "ok"),
            format_rate(
                [t for t in trials if t.true_recall >= REQUIRED_RECALL + 0.1], lambda t: t.verdict == "ok"
            ),
            format_rate(
                [t for t in trials if t.true_recall <= REQUIRED_RECALL - 0.25],
                lambda t: t.verdict == "degraded",
            ),
        ]
        print(f"| {label} | {' | '.join(cells)} |")


def group_trials(trials: Sequence[Trial], get_label: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(get_label(trial), []).append(trial)
    return groups


def compute_worst_exceedance(trials: Sequence[Trial], model: VarianceModel) -> float:
    """Return the highest rate of a lower bound over the truth, among the cases and among the footages."""
    groups = group_trials(trials, lambda t: str(t.case)) | group_trials(trials, lambda t: t.footage)
    return max(
        np.mean([t.compute_lower_bound(model) > t.true_recall for t in group]) for group in groups.values()
    )


def print_leave_one_out(trials: Sequence[Trial]) -> None:
    """Select the smallest safe between-ground variance without each footage, and test it on that footage."""
    print("\n| left out | between-ground variance selected | `low` over the truth |\n|---|--:|--:|")
    for name, held_out in group_trials(trials, lambda t: t.footage).items():
        others = [trial for trial in trials if trial.footage != name]
        safe = (m for m in CANDIDATE_MODELS if compute_worst_exceedance(others, m) <= MAX_EXCEEDANCE_RATE)
        model = next(safe, CANDIDATE_MODELS[-1])
        rate = format_rate(held_out, lambda t, model=model: t.compute_lower_bound(model) > t.true_recall)
        print(f"| {name} | {model.ground:g} | {rate} |")


def print_results(trials: list[Trial]) -> None:
    print_table("footage", group_trials(trials, lambda t: t.footage) | {"all": trials})
    print_table("fault", group_trials(trials, lambda t: ", ".join(dict.fromkeys(t.case))))
    print_table("pass", group_trials(trials, lambda t: "consecutive" if t.is_consecutive else "scattered"))
    print("\nFootage and fault with `low` over the truth in more than one trial:")
    for label, group in group_trials(trials, lambda t: f"{t.footage}, {', '.join(t.case)}").items():
        if (count := sum((t.expected.low or 0.0) > t.true_recall for t in group)) > 1:
            print(f"  {label}: {count} of {len(group)}")
    print_leave_one_out(trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    parser.add_argument("--trials", type=int, default=20, help="trials per footage and case")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the detections between runs")
    arguments = parser.parse_args()
    names, cases = (FOOTAGE_NAMES[1:3], CASES[:1]) if arguments.quick else (FOOTAGE_NAMES, CASES)
    seeds = range(2 if arguments.quick else arguments.trials)
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(2) as executor:
        fly = partial(
            fly_footage, seeds=seeds, cases=cases, cache_directory=arguments.cache or Path(directory)
        )
        print_results([trial for trials in executor.map(fly, names) for trial in trials])


if __name__ == "__main__":
    main()
