import pytest
from msgspec.structs import replace

from skytally.estimation.online_evaluator import OnlineEvaluator, compute_summary_after_landing
from skytally.schema.records import Find, Frame, Label, LabelBox, ResumeRecord, Review, SpotCheckRequest
from skytally.schema.summary import Estimate
from support.replays import SYNTHETIC_FLIGHT

BOX = (0.0, 0.0, 20.0, 40.0)
FLIGHT = replace(
    SYNTHETIC_FLIGHT, calibration=replace(SYNTHETIC_FLIGHT.calibration, max_false_alerts_per_minute=2.0)
)


def build_find(number, score=0.9):
    return Find(find=number, name="person", score=score, frame=1, xyxy=BOX)


def generate_search(duration_s, has_alert):
    """Yield a frame per second over empty ground, with a spot check of every other alert."""
    alert_count = 0
    for second in range(duration_s + 1):
        candidates = [(0, 0.9, *BOX)] if second and has_alert(second) else []
        frame = Frame(frame=second + 1, at_s=second, size=(640, 512), candidates=candidates)
        yield frame
        if candidates:
            alert_count += 1
            yield build_find(alert_count)
            if alert_count % 2:
                yield SpotCheckRequest.from_frame(replace(frame, chance=0.5), None)
                yield Label(frame=frame.frame, marks=[])


def evaluate_records(records, flight=FLIGHT) -> OnlineEvaluator:
    evaluator = OnlineEvaluator(flight)
    for record in records:
        evaluator.add_record(record)
    return evaluator


def test_rate_counts_each_detector_find_once_less_the_confirmed_ones():
    records = [
        *generate_search(120, lambda _: False),
        *map(build_find, (1, 1, 2, 3)),
        build_find(4, score=None),
        *map(build_find, (4, 5, 2)),
        Review(find=1, answer="rejected"),
        Review(find=2, answer="rejected"),
        Review(find=2, answer="confirmed", revision=1),
        Review(find=3, answer="unsure"),
        Review(find=4, answer="confirmed"),
    ]
    assert evaluate_records(records).compute_summary().false_alerts_per_minute == Estimate(1.5, 0.5, 1.5)


def test_duration_leaves_out_the_time_between_legs():
    frames = [Frame(frame=1, at_s=at_s, size=(640, 512), candidates=[]) for at_s in (5, 65, 1000, 1030)]
    assert (
        evaluate_records([*frames[:2], ResumeRecord(leg=1, gap_s=None), *frames[2:]])
        .compute_summary()
        .capture_duration_s
        == 90
    )


@pytest.mark.parametrize(("interval_s", "failures"), [(6, ["false_alerts"]), (40, [])])
def test_false_alerts_over_the_capacity_degrade_a_flight_within_its_per_frame_limit(interval_s, failures):
    summary = evaluate_records(
        generate_search(600, lambda second: second % interval_s == 0)
    ).compute_summary()
    assert summary.overall.false_positives_per_frame.high < 0.2
    assert summary.false_alerts_per_minute.value == 60 / interval_s
    assert (summary.verdict, summary.failures) == ("degraded" if failures else "unknown", failures)


def test_no_capacity_is_assumed_where_the_calibration_states_none():
    summary = evaluate_records(
        generate_search(600, lambda second: second % 6 == 0), SYNTHETIC_FLIGHT
    ).compute_summary()
    assert (summary.verdict, summary.max_false_alerts_per_minute) == ("unknown", None)


def test_recent_overload_is_not_diluted_by_a_long_quiet_flight():
    summary = evaluate_records(
        generate_search(3600, lambda second: second > 3300 and second % 5 == 0)
    ).compute_summary()
    assert summary.false_alerts_per_minute.value == 1
    assert summary.failures == ["false_alerts"] and "in the last 5 minutes" in summary.reason


def test_ok_is_withheld_while_false_alerts_may_be_over_the_capacity():
    records = []
    for second in range(1, 61):
        frame = Frame(frame=second, at_s=second, size=(640, 512), candidates=[(0, 0.9, *BOX)], chance=1)
        records += [
            frame,
            SpotCheckRequest.from_frame(frame, None),
            Label(frame=second, marks=[LabelBox(BOX, "person")]),
        ]
    assert evaluate_records(records).compute_summary().verdict == "ok"
    records += [
        record for index in (1, 2, 3) for record in (build_find(index), Review(find=index, answer="rejected"))
    ]
    assert evaluate_records(records).compute_summary().verdict == "unknown"


def test_station_gives_the_same_rate_after_landing_as_the_complete_log():
    records = list(generate_search(600, lambda second: second % 6 == 0))
    picks, labels, finds = (
        [r for r in records if isinstance(r, kind)] for kind in (SpotCheckRequest, Label, Find)
    )
    evaluator = evaluate_records(records)
    end, review = evaluator.end_flight("landed"), Review(find=3, answer="confirmed")
    evaluator.add_record(review)
    assert (
        compute_summary_after_landing(FLIGHT, end, picks, labels, [review], finds[::-1])
        == evaluator.compute_summary()
    )
    assert evaluator.compute_summary().false_alerts_per_minute.value == 9.9
