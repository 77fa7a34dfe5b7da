import re
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from skytally.estimation.sequential_test import ClassRequirement, ProportionEvidence, SequentialTest
from skytally.schema.summary import Estimate
from support.replays import (
    SYNTHETIC_FLIGHT,
    Replay,
    build_fault_replays,
    build_search,
    generate_clustered_scenes,
    generate_scenes,
    load_real_replay,
)

REQUIRED_RECALL = 0.6
NO_EVIDENCE = ProportionEvidence(Estimate(), Estimate(), REQUIRED_RECALL, 0, 0)


def build_evidence(value, half_width, frame_count=40):
    recall = Estimate(value, max(0, value - half_width), min(1, value + half_width))
    return ProportionEvidence(recall, recall, REQUIRED_RECALL, frame_count, 2000)


def decide_verdict(cumulative, recent=None, window_count=1):
    requirement = ClassRequirement(
        "missed_objects", "person", REQUIRED_RECALL, cumulative, recent or cumulative
    )
    return SequentialTest([requirement], window_count, 300).decide_verdict(40)


def collect_verdicts(replay: Replay, check_count, seed=0):
    replay.plan_sampling(check_count)
    return [evaluator.compute_summary().verdict for evaluator in replay.iter_evaluations(seed)]


def test_verdict_reason_states_value_interval_and_requirement():
    assert decide_verdict(build_evidence(0.3, 0.1)) == (
        "degraded",
        "Recall for person is 0.30 (0.20 to 0.40), under the required 0.60.",
        None,
        ("missed_objects",),
    )
    assert decide_verdict(build_evidence(0.85, 0.05)).verdict == "ok"


def test_checks_needed_is_undefined_without_labelled_object():
    result = decide_verdict(NO_EVIDENCE)
    assert (result.verdict, result.checks_needed) == ("unknown", None)
    assert result.reason == (
        "Recall for person is not known, as no checked frame has held any person. "
        "More spot checks of empty ground cannot settle it."
    )


@given(st.floats(0.01, 0.99), st.floats(0.01, 0.4), st.integers(1, 60), st.booleans())
def test_reason_never_contradicts_its_interval(value, half_width, frame_count, is_recent):
    evidence = build_evidence(value, half_width, frame_count)
    result = decide_verdict(build_evidence(0.9, 0.02), evidence, 3) if is_recent else decide_verdict(evidence)
    if interval := re.search(r"\(([\d.]+) to ([\d.]+)\)", result.reason):
        low, high = map(float, interval.groups())
        expected = "ok" if low >= REQUIRED_RECALL else "degraded" if high < REQUIRED_RECALL else "unknown"
        assert result.verdict == expected
    else:
        assert result.verdict == "unknown" and "not yet enough for a verdict" in result.reason


def test_checks_needed_grows_near_requirement():
    far, near, equal = (decide_verdict(build_evidence(value, 0.15)) for value in (0.75, 0.69, 0.6))
    assert far.verdict == near.verdict == equal.verdict == "unknown"
    assert 0 < far.checks_needed < near.checks_needed < equal.checks_needed


@pytest.mark.parametrize("recall", [0.0, 1.0])
def test_verdict_is_unknown_with_few_crowded_frames(recall):
    assert decide_verdict(build_evidence(recall, 0.0, frame_count=3)).verdict == "unknown"


def test_ok_requires_supporting_recent_checks():
    healthy = build_evidence(0.85, 0.05)
    assert decide_verdict(healthy, NO_EVIDENCE, 3).verdict == "unknown"
    assert decide_verdict(healthy, build_evidence(0.55, 0.3), 3).verdict == "unknown"
    failed = decide_verdict(healthy, build_evidence(0.2, 0.1), 3)
    assert failed.verdict == "degraded" and "in the last 5 minutes" in failed.reason


def test_later_window_requires_stronger_evidence():
    healthy, low_recall = build_evidence(0.85, 0.05), build_evidence(0.35, 0.13)
    assert decide_verdict(healthy, low_recall, 2).verdict == "degraded"
    assert decide_verdict(healthy, low_recall, 120).verdict == "unknown"


@pytest.mark.parametrize(("recall", "clutter", "expected"), [(0.85, 1, []), (0.85, 8, ["false_alerts"])])
@pytest.mark.parametrize("prevalence", [0, 0.001, 0.01])
def test_search_is_degraded_by_false_positives_and_not_by_low_prevalence(
    prevalence, recall, clutter, expected
):
    source = [Replay("", SYNTHETIC_FLIGHT, generate_scenes(0, 600, lambda _: 0.8))]
    for seed in range(3):
        search = build_search(source, seed, 1000, prevalence, recall, clutter)
        search.plan_sampling(30)
        summary = search.compute_final_summary(seed)
        assert summary.overall.precision.value < 0.2
        assert (summary.verdict, summary.failures) == ("degraded" if expected else "unknown", expected)


def test_uncalibrated_flight_has_unknown_verdict():
    summary = Replay(
        "", replace(SYNTHETIC_FLIGHT, calibration=None), generate_scenes(0, 50, lambda _: 0.1)
    ).compute_exact_summary()
    assert (summary.verdict, summary.checks_needed) == ("unknown", None)
    assert "uncalibrated" in summary.reason


def test_verdict_changes_from_ok_to_degraded_after_recall_drops():
    scenes = generate_scenes(0, 1800, lambda progress: 0.92 if progress < 0.5 else 0.3)
    verdicts = collect_verdicts(
        Replay("", replace(SYNTHETIC_FLIGHT, window_s=20), scenes, frames_per_s=30), 150
    )
    assert [verdict for verdict, _ in groupby(v for v in verdicts if v != "unknown")] == ["ok", "degraded"]
    assert verdicts[-1] == "degraded"


@pytest.mark.parametrize("fault", ["no detections", "many false positives"])
def test_failed_detector_is_degraded_within_thirteen_labels(fault):
    replay = next(
        r
        for r in build_fault_replays(Replay("", SYNTHETIC_FLIGHT, generate_scenes(1, 300, lambda _: 0.8)))
        if r.name == fault
    )
    for seed in range(5):
        verdicts = collect_verdicts(replay, 30, seed)
        assert "ok" not in verdicts and set(verdicts[12:]) == {"degraded"}


@pytest.mark.parametrize("correlated", [False, True])
def test_type_one_error_is_bounded_under_repeated_testing(correlated):
    flight = replace(SYNTHETIC_FLIGHT, window_s=15)
    flights = [
        collect_verdicts(
            Replay("", flight, generate_scenes(seed, 300, lambda _: 0.68, correlated=correlated)), 30, seed
        )
        for seed in range(40)
    ]
    assert sum("ok" in verdicts for verdicts in flights) <= 2
    assert sum("degraded" in verdicts for verdicts in flights) <= 2


def test_day_with_low_recall_is_degraded_within_twenty_labels_and_healthy_day_is_not(data):
    low_recall, healthy = load_real_replay("20210118", ["person"]), load_real_replay("20210116", ["person"])
    assert sum("degraded" in collect_verdicts(low_recall, 30, seed)[:20] for seed in range(20)) >= 17
    assert not any("degraded" in collect_verdicts(healthy, 30, seed) for seed in range(10))


def test_day_with_low_precision_through_low_prevalence_is_never_ok_and_fails_only_on_recall(data):
    replay = load_real_replay("20210121", ["person"])
    replay.plan_sampling(30)
    summaries = [
        evaluator.compute_summary() for seed in range(10) for evaluator in replay.iter_evaluations(seed)
    ]
    assert {(summary.verdict, *summary.failures) for summary in summaries} == {
        ("unknown",),
        ("degraded", "missed_objects"),
    }


def test_clustered_false_positives_rarely_degrade_flight_within_limit():
    flights = [
        collect_verdicts(Replay("", SYNTHETIC_FLIGHT, generate_clustered_scenes(seed, 300, 0.8)), 30, seed)
        for seed in range(40)
    ]
    assert sum("degraded" in verdicts for verdicts in flights) <= 2
