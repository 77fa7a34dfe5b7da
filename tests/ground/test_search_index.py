"""The current search, and the loading and unloading of earlier flights."""

import pytest

from skytally.ground import flight_registry
from skytally.ground.flight_registry import MAX_OPEN_EARLIER_FLIGHTS
from skytally.schema.messages import StatusMessage
from skytally.schema.records import Find, TrackPoint
from support.drones import PageClient, make_station
from support.station_harness import open_harness

DAY_S, EPOCH_S = 86_400, 1.8e9


@pytest.fixture
def set_day(monkeypatch):
    """Return a function that sets the station's clock."""
    return lambda day: monkeypatch.setattr(flight_registry, "get_utc_s", lambda: EPOCH_S + day * DAY_S)


def add_flight(state, flight_id, start_day, find_number=1):
    """Ingest a track point and a find of a flight whose own clock reads `start_day`."""
    find = Find(seq=1 + find_number, find=find_number, name="person", score=0.5, frame=1, xyxy=(1, 1, 9, 9))
    with state.lock:
        for record in (TrackPoint(seq=1, lat_deg=47.0, lon_deg=8.0), find):
            state.ingest_record("heron", flight_id, record, start_utc_s=EPOCH_S + start_day * DAY_S)
    state.commit_and_unload()


def list_search_ids(state):
    flight_ids = [flight.row.flight_id for flight in state.registry.list_search_flights()]
    assert len(state.registry.track_points) == len(flight_ids)
    return sorted(flight_ids)


def test_search_of_many_days_survives_restarts_and_ends_after_gap(tmp_path, set_day):
    for day in (0, 2, 4, 6):
        set_day(day)
        with open_harness(tmp_path) as harness:
            add_flight(harness.state, f"day-{day}", day)
    set_day(30)
    with open_harness(tmp_path) as harness:
        add_flight(harness.state, "late-upload", 5)
        assert list_search_ids(harness.state) == ["day-0", "day-2", "day-4", "day-6", "late-upload"]
        previous_run = harness.get_updates()["run"]
        add_flight(harness.state, "day-30", 30)
        assert harness.get_updates()["run"] != previous_run
    with open_harness(tmp_path) as harness:
        updates = harness.get_updates()
        assert list_search_ids(harness.state) == ["day-30"]
        assert (len(updates["alerts"]), updates["search"]["archived_unreviewed_count"]) == (2, 4)


def test_flight_with_stale_clock_raises_alert_and_joins_search_if_flying(tmp_path, set_day):
    set_day(0)
    with open_harness(tmp_path) as harness:
        add_flight(harness.state, "a", 0)
        add_flight(harness.state, "stale", -400)
        assert (list_search_ids(harness.state), len(harness.get_updates()["alerts"])) == (["a"], 2)
        status = StatusMessage(drone="heron", state="flying", run="a", beat=1, flight_id="stale")
        harness.state.ingest_status(status, False, 0.0)
        assert list_search_ids(harness.state) == ["a", "stale"]


def test_unloaded_flight_keeps_late_record_and_review(tmp_path, set_day):
    set_day(0)
    with open_harness(tmp_path) as harness:
        state = harness.state
        add_flight(state, "today", 0)
        for index in range(MAX_OPEN_EARLIER_FLIGHTS + 3):
            set_day(index / 1000)
            add_flight(state, f"old-{index}", -50)
        assert len(state.flights) == MAX_OPEN_EARLIER_FLIGHTS + 1 and not {2, 3} & state.flights.keys()
        set_day(1)
        add_flight(state, "old-0", -50, find_number=2)
        harness.reviews.submit_reviews({(3, 1): "confirmed"}, "Ana")
    with open_harness(tmp_path) as harness:
        updates = harness.get_updates()
        answers = {alert["radio_name"]: alert["answer"] for alert in updates["alerts"]}
        assert [answers[name] for name in ("Bravo 1", "Oscar 1", "Charlie 1")] == [None, None, "confirmed"]
        assert len(answers) + updates["search"]["archived_unreviewed_count"] == MAX_OPEN_EARLIER_FLIGHTS + 5
        assert list_search_ids(harness.state) == ["today"]


def test_clock_set_back_after_new_search_hides_no_alert(tmp_path, set_day):
    set_day(100)
    with open_harness(tmp_path) as harness:
        harness.state.registry.start_search()
    set_day(0)
    with open_harness(tmp_path) as harness:
        add_flight(harness.state, "a", 0)
    with open_harness(tmp_path) as harness:
        assert len(harness.get_updates()["alerts"]) == 1


def test_flight_with_unsaved_rows_is_not_unloaded(tmp_path, set_day, monkeypatch):
    set_day(0)
    with open_harness(tmp_path) as harness:
        with monkeypatch.context() as patch:
            patch.setattr(harness.state.database, "commit", lambda: False)
            add_flight(harness.state, "a", 0)
            set_day(30)
            add_flight(harness.state, "b", 30)
            assert len(harness.state.flights) == 2
        harness.state.commit_and_unload()
        assert len(harness.state.flights) == 1


def test_crew_starts_new_search_and_adds_earlier_flight(tmp_path, set_day):
    with make_station(tmp_path) as station:
        page = PageClient(station.url)
        set_day(0)
        for index in range(21):
            add_flight(station.state, f"flight-{index}", 0)
        set_day(0.1)
        for _ in range(2):
            page.post("search", current_search=1).raise_for_status()
        updates = page.get_updates()
        assert (updates["alerts"], updates["track"], updates["search"]["number"]) == ([], [], 2)
        listing = page.http.get("/api/archive", params={"page": 1}).json()
        assert [flight["unreviewed_count"] for flight in listing["flights"]] == [1]
        page.post("archive/open", flight=1).raise_for_status()
        page.post("archive/open", flight=2, add_to_search=True).raise_for_status()
        assert (len(page.get_alerts()), list_search_ids(station.state)) == (2, ["flight-1"])
        assert page.post("archive/open", flight=99).status_code == 409
