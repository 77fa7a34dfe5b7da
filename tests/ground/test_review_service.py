"""Concurrent reviews and radio names, across station restarts."""

import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from skytally.ground.annotation_service import SpotCheckKey
from skytally.ground.database import DATABASE_FILE
from skytally.ground.database_rows import Objection
from skytally.ground.flight_registry import VISIBLE_WINDOW_S
from skytally.ground.radio_names import format_radio_name
from skytally.ground.review_service import DisplayedAlert
from skytally.link.protocol import InvalidMessageError
from skytally.link.transfer import encode_record_message
from skytally.schema.messages import AnnotationAck
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Review
from support.flights import make_ground_truth, make_header
from support.station_harness import GOLDEN_DATABASE, SPOT_CHECK, make_find, make_message, open_harness

MARK = make_ground_truth(1)[0]


def get_alerts(harness):
    return sorted(harness.get_updates()["alerts"], key=lambda alert: alert["radio_name"])


def list_answers(harness):
    return [(alert["radio_name"], alert["answer"]) for alert in get_alerts(harness)]


def submit_review(harness, alert, decision, author="Ana"):
    """Submit `decision` as a page that displays `alert` would."""
    displayed = DisplayedAlert(alert["review"]["version"], alert["place"], alert["by_crew"])
    harness.reviews.submit_review((alert["flight"], alert["number"]), decision, author, displayed)


def process_records(harness, *records):
    harness.process_messages(
        *(make_message("record", encode_record_message("flight-1", record)) for record in records)
    )


def confirm_offline_mark(harness):
    """Mark a person while the drone is disconnected, and confirm the alert that the station raises."""
    process_records(harness, replace(make_header(), seq=1), SPOT_CHECK)
    harness.crew.submit_label(SpotCheckKey(1, 1), [MARK], "spotter")
    harness.process_messages()
    submit_review(harness, get_alerts(harness)[-1], "confirmed")
    label_id = next(
        id_
        for id_, entry in harness.state.flights[1].delivery.submissions.items()
        if not isinstance(entry.annotation, Review)
    )
    harness.process_messages(make_message("taken", AnnotationAck(flight_id="flight-1", logged=[label_id])))


@pytest.mark.parametrize("decisions", list(itertools.permutations(("confirmed", "unsure", "rejected"))))
def test_confirmation_stands_in_any_order_of_concurrent_and_repeated_answers(tmp_path, decisions):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(2))
        (alert,) = get_alerts(harness)
        for decision in decisions * 2:
            submit_review(harness, alert, decision, f"user {decision}")
    with open_harness(tmp_path) as harness:
        (alert,) = get_alerts(harness)
        assert (alert["answer"], alert["answered_by"]) == ("confirmed", "user confirmed")
        assert sorted(objection.by for objection in alert["review"]["objections"]) == [
            "user rejected",
            "user unsure",
        ]
        assert harness.state.flights[1].get_decision(1) == "confirmed"
        submit_review(harness, alert, "confirmed")
        assert get_alerts(harness)[0]["review"]["objections"] == ()


def test_concurrent_rejection_through_drone_is_objection(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(2))
        submit_review(harness, get_alerts(harness)[0], "confirmed")
        process_records(harness, Review(seq=5, find=1, answer="rejected", by="script"))
        (alert,) = get_alerts(harness)
        assert (alert["answer"], alert["review"]["objections"]) == (
            "confirmed",
            (Objection("script", "rejected"),),
        )


def test_undo_survives_restart_and_cannot_remove_later_confirmation(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(2))
        submit_review(harness, get_alerts(harness)[0], "rejected")
        (rejected_alert,) = get_alerts(harness)
        submit_review(harness, rejected_alert, None)
    with open_harness(tmp_path) as harness:
        assert list(harness.reviews.get_unreviewed_alerts()) == [(1, 1)]
        submit_review(harness, get_alerts(harness)[0], "confirmed", "Ben")
        with pytest.raises(InvalidMessageError, match="someone else has answered"):
            submit_review(harness, rejected_alert, None)
        assert list_answers(harness) == [("Alpha 1", "confirmed")]


def test_mark_reopens_rejected_find(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(2))
        (unmarked_alert,) = get_alerts(harness)
        harness.process_messages(make_find(9, score=None))
        submit_review(harness, unmarked_alert, "rejected")
        (alert,) = get_alerts(harness)
        assert alert["answer"] is None and alert["review"]["is_marked_after_rejection"]
        submit_review(harness, alert, "rejected")
        assert list_answers(harness) == [("Alpha 1", "rejected")]


def test_position_that_arrives_after_confirmation_is_flagged_after_restart(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(2, place=None))
        submit_review(harness, get_alerts(harness)[0], "confirmed")
        harness.process_messages(make_find(3, place=GeoPosition(47.0, 8.0, 5.0)))
    with open_harness(tmp_path) as harness:
        expected = {"previous": None, "previous_texts": None, "distance_m": None}
        assert get_alerts(harness)[0]["review"]["position_change"] == expected


@pytest.mark.parametrize("has_drone_find", [False, True])
def test_confirmed_mark_keeps_name_and_answer_after_restart(tmp_path, has_drone_find):
    with open_harness(tmp_path) as harness:
        confirm_offline_mark(harness)
        if has_drone_find:
            harness.process_messages(make_find(9, number=4, score=None, xyxy=MARK.xyxy))
    with open_harness(tmp_path) as harness:
        assert list_answers(harness) == [("Alpha 1", "confirmed")]


def test_confirmed_mark_that_merges_with_rejected_find_stays_confirmed(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(8, number=4))
        confirm_offline_mark(harness)
        harness.process_messages(make_find(9, number=4, score=None, xyxy=MARK.xyxy))
        for decision in ("unsure", "rejected"):
            submit_review(harness, get_alerts(harness)[0], decision)
    with open_harness(tmp_path) as harness:
        assert list_answers(harness) == [("Alpha 1 / Bravo 1", "confirmed")]


def test_restart_keeps_old_flight_with_confirmed_find(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(2))
        submit_review(harness, get_alerts(harness)[0], "confirmed")
        harness.state.registry.searches.start_search(None)
        row = harness.state.registry.get_or_create_flight("kite", "today").row
        harness.state.database.put_flight(
            replace(row, received_utc_s=row.received_utc_s + 2 * VISIBLE_WINDOW_S)
        )
    with open_harness(tmp_path) as harness:
        assert list_answers(harness) == [("Alpha 1", "confirmed")]


def test_radio_names_follow_arrival_order_and_persist(tmp_path):
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(9, number=100_000_005), make_find(2, number=1))
    with open_harness(tmp_path) as harness:
        harness.process_messages(make_find(3, number=2))
        evidence = harness.state.build_evidence("heron", "flight-1", 0.0)
    assert evidence.radio_names == {100_000_005: "Alpha 1", 1: "Bravo 1", 2: "Charlie 1"}
    assert [format_radio_name(serial) for serial in (25, 26, 2573)] == ["Zulu 1", "Alpha 2", "Zulu 99"]


def test_golden_database_gains_radio_names_and_keeps_its_rows(tmp_path):
    def dump_database():
        with closing(sqlite3.connect(tmp_path / DATABASE_FILE)) as connection:
            return set(connection.iterdump())

    shutil.copy(GOLDEN_DATABASE, tmp_path / DATABASE_FILE)
    original_statements = dump_database()
    for _ in range(2):
        with open_harness(tmp_path) as harness:
            assert list_answers(harness) == [("Alpha 1", "confirmed")]
    assert dump_database() > original_statements
