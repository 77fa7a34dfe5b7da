"""Marks that match a detection, whose alert is rejected before or after the mark."""

import pytest
from msgspec.structs import replace

from skytally.ground.annotation_service import SpotCheckKey
from skytally.ground.detected_marks import DetectedMarkTracker
from skytally.ground.review_service import DisplayedAlert
from skytally.link.transfer import encode_record_message
from skytally.schema.pose import Attitude, CameraModel, GeoPosition, Pose
from skytally.schema.records import Find, Label, Review
from support.flights import make_ground_truth, make_header
from support.station_harness import SPOT_CHECK, make_find, make_message, open_harness

MARK = make_ground_truth(1)[0]
REQUEST = replace(SPOT_CHECK, candidates=[(0, 0.9, *MARK.xyxy)])


def send_detection(harness):
    for record in (replace(make_header(), seq=1), REQUEST):
        harness.process_messages(make_message("record", encode_record_message("flight-1", record)))
    harness.process_messages(make_find(3, xyxy=MARK.xyxy))


def submit_mark(harness, client_id="spotter"):
    harness.crew.submit_label(SpotCheckKey(1, 1), [MARK], client_id)


def get_alerts(harness):
    harness.process_messages()
    return sorted(harness.get_updates()["alerts"], key=lambda alert: alert["radio_name"])


def submit_review(harness, decision="rejected", index=0):
    alert = get_alerts(harness)[index]
    displayed = DisplayedAlert(alert["review"]["version"], alert["place"], alert["is_marked"])
    harness.reviews.submit_review((1, alert["number"]), decision, "Ana", displayed)


def list_statuses(harness):
    return [(alert["radio_name"], alert["is_marked"], alert["answer"]) for alert in get_alerts(harness)]


@pytest.mark.parametrize("steps", [(submit_mark, submit_review), (submit_review, submit_mark)])
@pytest.mark.parametrize("has_restart_between_steps", [False, True])
def test_mark_and_rejection_in_either_order_raise_one_alert(tmp_path, steps, has_restart_between_steps):
    expected_statuses = [("Alpha 1", False, "rejected"), ("Bravo 1", True, None)]
    with open_harness(tmp_path) as harness:
        send_detection(harness)
        steps[0](harness)
        assert len(get_alerts(harness)) == 1
        if not has_restart_between_steps:
            steps[1](harness)
            assert list_statuses(harness) == expected_statuses
    with open_harness(tmp_path) as harness:
        if has_restart_between_steps:
            steps[1](harness)
        assert list_statuses(harness) == expected_statuses


@pytest.mark.parametrize("decision", ["confirmed", "rejected"])
def test_reviewed_mark_alert_survives_undo_and_restart_and_does_not_repeat(tmp_path, decision):
    with open_harness(tmp_path) as harness:
        send_detection(harness)
        submit_review(harness)
        submit_mark(harness)
        submit_review(harness, decision, index=1)
        submit_review(harness, None)
    with open_harness(tmp_path) as harness:
        submit_mark(harness, "second spotter")
        assert list_statuses(harness) == [("Alpha 1", False, None), ("Bravo 1", True, decision)]


@pytest.mark.parametrize("decision", [None, "unsure", "confirmed"])
def test_mark_raises_no_duplicate_alert_without_rejection(tmp_path, decision):
    with open_harness(tmp_path) as harness:
        send_detection(harness)
        submit_mark(harness)
        submit_review(harness, decision)
        assert list_statuses(harness) == [("Alpha 1", False, decision)]


@pytest.mark.parametrize(
    ("class_name", "position", "expected_count"),
    [
        ("person", GeoPosition(47.0, 8.0, 5.0), 1),
        ("person", GeoPosition(47.01, 8.0, 5.0), 0),
        ("person", GeoPosition(47.01, 8.0, None), 1),
        ("boat", GeoPosition(47.0, 8.0, 5.0), 0),
    ],
)
def test_rejected_find_is_excluded_only_by_class_or_distance(class_name, position, expected_count):
    header = make_header(lens=CameraModel(hfov_deg=60.0))
    request = replace(REQUEST, pose=Pose(47.0, 8.0, 40.0, Attitude(0, 0, 0), Attitude(0, -90, 0)))
    tracker = DetectedMarkTracker()
    tracker.add_record(Label(frame=1, marks=[MARK]))
    tracker.add_record(Review(find=1, answer="rejected"))
    assert tracker.pop_hidden_finds(header, {1: request}.get) == []
    tracker.add_record(
        Find(seq=3, find=1, name=class_name, score=0.9, frame=1, xyxy=MARK.xyxy, place=position)
    )
    assert len(tracker.pop_hidden_finds(header, {1: request}.get)) == expected_count


def test_mark_at_a_confirmed_find_raises_no_alert_until_the_confirmation_is_undone():
    header = make_header(lens=CameraModel(hfov_deg=60.0))
    pose = Pose(47.0, 8.0, 40.0, gimbal=Attitude(0, -90, 0), height_above_ground_m=40.0, max_slope_deg=0.0)
    request = replace(REQUEST, pose=pose)
    rejected = Find(seq=3, find=1, name="person", score=0.9, frame=1, xyxy=MARK.xyxy)
    records = [Label(frame=1, marks=[MARK]), rejected, Review(find=1, answer="rejected")]

    def create_tracker(*extra_records):
        tracker = DetectedMarkTracker()
        for record in (*records, *extra_records):
            tracker.add_record(record)
        return tracker

    (mark,) = create_tracker().pop_hidden_finds(header, {1: request}.get)
    person = replace(rejected, seq=4, find=2, place=replace(mark.place, radius_m=8.0))
    records += [person, Review(find=2, answer="confirmed")]
    tracker = create_tracker()
    assert tracker.pop_hidden_finds(header, {1: request}.get) == []
    tracker.add_record(Review(find=2, answer="unsure", revision=1))
    assert tracker.pop_hidden_finds(header, {1: request}.get) == [mark]
    restarted = create_tracker(Review(find=mark.find, answer="confirmed"))
    assert restarted.pop_hidden_finds(header, {1: request}.get) == [mark]
