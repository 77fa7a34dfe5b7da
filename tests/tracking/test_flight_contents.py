from itertools import permutations

import pytest
from msgspec.structs import replace

from skytally.schema.records import Find, Label, Review
from skytally.tracking.flight_contents import FlightContents

SUBMITTED = Review(find=1, answer="confirmed", id="a")
OTHER_LOGGED = Review(find=1, answer="rejected", id="b", seq=9)


def reduce_records(records):
    contents = FlightContents()
    for record in records:
        contents.apply_record(record)
    return contents


@pytest.mark.parametrize(
    ("reviews", "expected_id"),
    [
        pytest.param([replace(SUBMITTED, seq=5, revision=1), OTHER_LOGGED], "a", id="highest revision"),
        pytest.param([replace(SUBMITTED, seq=5), OTHER_LOGGED], "b", id="last logged"),
        pytest.param([SUBMITTED, OTHER_LOGGED], "a", id="unlogged follows the log"),
        pytest.param([SUBMITTED, replace(SUBMITTED, seq=5), OTHER_LOGGED], "b", id="logged copy sets order"),
    ],
)
def test_effective_review_is_independent_of_arrival_order_and_duplicates(reviews, expected_id):
    for ordered_reviews in permutations(reviews):
        assert reduce_records(ordered_reviews).reviews[1].id == expected_id
        assert reduce_records(ordered_reviews * 2).reviews[1].id == expected_id


def test_repeated_submission_does_not_supersede_later_one():
    later = replace(SUBMITTED, id="c", answer="unsure")
    assert reduce_records([SUBMITTED, later, SUBMITTED]).get_decision(1) == "unsure"


def test_last_label_wins_without_ids_or_sequence_numbers():
    assert reduce_records([Label(frame=1, marks=None), Label(frame=1, marks=[])]).labels[1].marks == []


def test_find_history_is_independent_of_arrival_order():
    first = Find(find=1, name="person", score=0.5, frame=1, xyxy=(1, 2, 3, 4), seq=1, picture="1.jpg")
    latest = replace(first, seq=3, picture=None)
    for finds in permutations([first, replace(first, seq=2, picture="2.jpg"), latest]):
        history = reduce_records(finds).finds[1]
        assert (history.first, history.latest, history.latest_crop_name) == (first, latest, "2.jpg")
