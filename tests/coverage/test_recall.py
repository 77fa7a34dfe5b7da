"""Which evidence sets the recall of each piece of ground, and whether its POD is measured."""

import pytest
from msgspec.structs import replace

from skytally.link.compact_summary import build_summary_message
from skytally.schema.calibration import ValueRange
from skytally.schema.records import (
    InjectedTarget,
    Injection,
    Label,
    LabelBox,
    ReferencePass,
    SpotCheckRequest,
)
from skytally.schema.reference import ConditionChange
from skytally.schema.summary import Estimate, Health
from support.flights import CALIBRATION, PERSON_CALIBRATION
from support.pod_flights import (
    FRAME_SIZE,
    POD_CALIBRATION,
    build_grid,
    get_cell,
    make_pod_header,
    make_summary_record,
    make_track_point,
    make_valid_summaries,
)

EARLY_S, LATE_S = 20, 180
BOXES = [(30.0 * index, 100.0, 30.0 * index + 15, 115.0) for index in range(20)]


def get_cells(records, height_m=50.0, **options):
    """Return the cells under one frame at EARLY_S and one at LATE_S. Their POD is the single-frame recall."""
    looks = [make_track_point(t_s, t_s, height_m, frame_count=1) for t_s in (EARLY_S, LATE_S)]
    grid = build_grid([*records, *looks], **options)
    return get_cell(grid, EARLY_S), get_cell(grid, LATE_S)


def make_injection(t_s, found_count, **change):
    return Injection(
        t_s=t_s,
        reference_pass=1,
        frame=10 * t_s,
        size=FRAME_SIZE,
        change=ConditionChange(**change),
        targets=[InjectedTarget(0, box, 1) for box in BOXES],
        candidates=[(0, 0.9, *box) for box in BOXES[:found_count]],
    )


def make_labelled_pick(t_s, found_count, height_m=50.0, **fields):
    candidates, pose = (
        [(0, 0.9, *box) for box in BOXES[:found_count]],
        make_track_point(0, 0, height_m).view.pose,
    )
    return [
        SpotCheckRequest(
            frame=t_s, chance=0.1, at_s=t_s, size=FRAME_SIZE, candidates=candidates, pose=pose, **fields
        ),
        Label(frame=t_s, marks=[LabelBox(box, "person") for box in BOXES[:4]]),
    ]


def test_validation_alone_is_assumed_and_has_a_wide_interval():
    cell, _ = get_cells([make_summary_record(t_s) for t_s in range(0, 200, 10)])
    assert cell["pod"] == pytest.approx(0.8, abs=0.01)
    assert not cell["is_measured"] and cell["low"] < 0.35


def test_uncalibrated_flight_claims_nothing_until_it_has_evidence():
    header = make_pod_header(calibration=None)
    cell, _ = get_cells([], header=header)
    assert (cell["pod"], cell["low"], cell["is_covered"], cell["is_measured"]) == (0, 0, True, False)
    cell, _ = get_cells(make_valid_summaries(range(0, 200, 10), 0.5), header=header)
    assert cell["is_measured"] and cell["pod"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("sharpness", "assumed_pod", "measured_pod"),
    [(1.2, 0.8, 0.6), (0.75, 0.4, 0.6), (0.3, 0, 0.6), (0.0, 0, 0)],
)
def test_blurred_frame_loses_its_assumed_pod_and_a_blank_one_all(sharpness, assumed_pod, measured_pod):
    header = make_pod_header(
        calibration=replace(POD_CALIBRATION, conditions={"sharpness": ValueRange(2.0, 5.0)})
    )
    looks = [
        make_track_point(0, 0, frame_count=1, sharpness=3.0),
        make_track_point(1, 100, frame_count=1, sharpness=sharpness),
    ]
    for summaries, sharp_pod, pod in (
        ([], 0.8, assumed_pod),
        (make_valid_summaries([0], 0.6), 0.6, measured_pod),
    ):
        grid = build_grid([*summaries, *looks], header=header)
        assert [get_cell(grid, north_m)["pod"] for north_m in (0, 100)] == pytest.approx(
            [sharp_pod, pod], abs=0.02
        )


def test_calibration_without_recall_by_size_credits_only_validated_sizes():
    person = replace(PERSON_CALIBRATION, conditions={"size_px": ValueRange(9.0, 20.0)})
    header = make_pod_header(calibration=replace(CALIBRATION, classes={"person": person}))
    pods = [get_cells([], height_m, header=header)[0]["pod"] for height_m in (50, 83, 110)]
    assert pods[0] == pytest.approx(0.8, abs=0.01) and 0.2 < pods[1] < 0.6 and pods[2] == 0


def test_pass_that_is_labelled_late_applies_to_the_ground_since_it_was_flown():
    unlabelled = [make_summary_record(t_s, "unlabelled") for t_s in range(0, 200, 10)]
    early, _ = get_cells([*unlabelled, *make_valid_summaries([200], 0.3)])
    assert early["is_measured"] and early["pod"] == pytest.approx(0.3, abs=0.01)


def test_later_pass_does_not_raise_the_ground_searched_before_it():
    second_pass = ReferencePass(t_s=100, number=2, action="start")
    first, second = (
        make_valid_summaries(range(0, 100, 10), 0.3),
        make_valid_summaries(range(110, 200, 10), 0.9),
    )
    early, late = get_cells([*first, second_pass, *second])
    assert [early["pod"], late["pod"]] == pytest.approx([0.3, 0.9], abs=0.01)


@pytest.mark.parametrize(("state", "max_pod"), [("withdrawn", 0.16), ("measuring", 0.31)])
def test_estimate_that_ends_never_restores_the_validated_recall(state, max_pod):
    ended = [make_summary_record(t_s, state) for t_s in range(100, 200, 10)]
    early, late = get_cells([*make_valid_summaries(range(0, 100, 10), 0.3), *ended])
    assert early["is_measured"] and early["pod"] == pytest.approx(0.3, abs=0.01)
    assert not late["is_measured"] and 0 < late["pod"] < max_pod and late["low"] < 0.13


def test_degraded_recall_lowers_the_ground_of_that_time():
    degraded = make_valid_summaries(range(100, 200, 10), 0.9, failures=["missed_objects"])
    early, late = get_cells([*make_valid_summaries(range(0, 100, 10), 0.9), *degraded])
    assert late["pod"] <= 0.7 < early["pod"] and late["low"] < 0.6 * early["low"]


def test_few_missed_subjects_lower_an_assumed_pod_and_many_measure_it():
    few = [make_summary_record(t_s, fn=2, recall=Estimate(0.0, 0.0, 0.8)) for t_s in range(0, 200, 10)]
    cell, _ = get_cells(few)
    assert not cell["is_measured"] and cell["pod"] == pytest.approx(0.4, abs=0.01)
    many = [
        make_summary_record(t_s, tp=20, fn=60, recall=Estimate(0.25, 0.17, 0.36)) for t_s in range(0, 200, 10)
    ]
    cell, _ = get_cells(many)
    assert cell["is_measured"] and cell["pod"] == pytest.approx(0.25, abs=0.01)


def test_injection_lowers_only_the_ground_where_targets_were_missed():
    injections = [make_injection(t_s, 18 if t_s < 100 else 2) for t_s in range(0, 200, 4)]
    early, late = get_cells([*make_valid_summaries(range(0, 200, 10), 0.6), *injections])
    assert early["pod"] == pytest.approx(0.6, abs=0.01) and late["pod"] < 0.25


def test_injected_targets_that_are_missed_everywhere_lower_the_estimate_of_a_pass():
    injections = [make_injection(t_s, 2) for t_s in range(0, 200, 4)]
    cell, _ = get_cells([*make_valid_summaries(range(0, 200, 10), 0.9), *injections])
    assert cell["pod"] == pytest.approx(0.3, abs=0.02) and cell["low"] < 0.11


def test_spot_checks_lower_only_the_ground_where_subjects_were_missed():
    picks = [record for t_s in range(0, 200, 2) for record in make_labelled_pick(t_s, 4 if t_s < 100 else 0)]
    early, late = get_cells([*make_valid_summaries(range(0, 200, 10), 0.6), *picks])
    assert early["pod"] == pytest.approx(0.6, abs=0.01) and late["pod"] < 0.3


def test_size_lowers_a_measured_recall_only_below_the_size_of_the_subjects():
    summaries = make_valid_summaries(range(0, 200, 10), 0.4)
    pods = [
        get_cells([*summaries, *make_labelled_pick(1, 2, pass_height_m, reference_pass=1)], 110.0)[0]["pod"]
        for pass_height_m in (110.0, 50.0)
    ]
    assert pods == pytest.approx([0.4, 0.2], abs=0.02)


def test_subjects_below_the_validated_sizes_give_credit_at_their_size_only():
    summaries, picks = (
        make_valid_summaries(range(0, 200, 10), 0.4),
        make_labelled_pick(1, 2, 190.0, reference_pass=1),
    )
    same_size, _ = get_cells([*summaries, *picks], 190.0)  # 4.6 px
    assert same_size["pod"] == pytest.approx(0.4, abs=0.02) and same_size["low"] == 0
    assert get_cells([*summaries, *picks], 230.0)[0]["pod"] == 0  # under 4 px
    assert get_cells(picks, 190.0)[0]["pod"] == 0  # no measured recall


def test_live_summaries_give_the_result_of_the_logged_ones():
    logged = [*make_valid_summaries(range(0, 100, 10), 0.5), make_summary_record(170, "withdrawn")]
    live = [build_summary_message("heron", record.t_s, record.summary, Health()) for record in logged]
    assert get_cells(live) == get_cells(logged)


def test_ground_searched_during_a_link_outage_is_not_measured():
    early, late = get_cells(make_valid_summaries([0, 10, 20, 30, 400], 0.6))
    assert early["is_measured"] and not late["is_measured"] and late["low"] < 0.6 * early["low"]
    _, late = get_cells([*make_valid_summaries([0, 400], 0.6), make_injection(LATE_S, 20, is_inverted=True)])
    assert late["low"] == 0
