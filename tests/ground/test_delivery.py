"""End-to-end delivery through a lossy proxy, on Mosquitto and on the embedded broker."""

import random
import threading

import pytest

from skytally.flightlog.keys import has_valid_signature
from skytally.link import heartbeat
from skytally.link.connection import probe_link
from skytally.link.settings import LinkSettings
from skytally.link.uplink import Uplink
from skytally.schema.records import Label, Review
from support.drones import FakeDrone, LinkFaultScenario, PageClient, make_station
from support.external_services import wait_until
from support.flights import make_ground_truth
from support.lossy_proxy import LossyTcpProxy


@pytest.fixture(params=["embedded", "mosquitto"])
def station_per_broker(request, tmp_path):
    broker_url = request.getfixturevalue("mosquitto").url if request.param == "mosquitto" else None
    with make_station(tmp_path / "station", broker_url) as station:
        yield station


@pytest.fixture
def short_status_interval(monkeypatch):
    monkeypatch.setattr(heartbeat, "STATUS_INTERVAL_S", 0.3)


@pytest.mark.usefixtures("short_status_interval")
def test_disconnect_during_image_transfer_loses_and_duplicates_nothing(station_per_broker, tmp_path):
    page, image = PageClient(station_per_broker.url), random.Random(1).randbytes(40_000)
    with (
        LossyTcpProxy(station_per_broker.broker_url, 800, 0.02) as proxy,
        FakeDrone(tmp_path / "log", proxy.url) as drone,
    ):
        drone.add_spot_check()
        first = wait_until(page.lease_spot_check)
        drone.add_spot_check(image)
        wait_until(lambda: proxy.bytes_from_drone > 20_000)
        proxy.drop_connections()
        page.submit_label(first, make_ground_truth(1))
        for _ in range(5):
            drone.add_find()
        proxy.restore_traffic()

        assert page.http.get(wait_until(page.lease_spot_check)["picture"]).content == image
        wait_until(lambda: sum(bool(alert["picture"]) for alert in page.get_alerts()) == 5)
        wait_until(
            lambda: page.get_metrics().get("labelled_frames") and not page.get_flight()["answers_unlogged"]
        )
        assert sorted(alert["number"] for alert in page.get_alerts()) == [1, 2, 3, 4, 5]
        assert [label.frame for label in drone.read_logged_records(Label)] == [1]
        assert page.get_metrics()["overall"]["tp"] == 2
        assert page.get_updates()["refused"] == 0


def test_alert_is_delivered_before_queued_image_on_slow_link(station, page, tmp_path):
    with (
        LossyTcpProxy(station.broker_url, 64) as proxy,
        FakeDrone(tmp_path / "log", proxy.url, summary_interval_s=1) as drone,
    ):
        drone.add_spot_check(random.Random(1).randbytes(1_000_000))
        wait_until(lambda: proxy.bytes_from_drone > 8000)
        drone.add_find()
        wait_until(page.get_alerts)
        assert not page.get_flight()["checks_waiting"]
        # Without flow control, the whole image would be buffered and delay the alert by two minutes.
        assert proxy.bytes_from_drone < 200_000


@pytest.mark.usefixtures("short_status_interval")
def test_undelivered_records_are_sent_from_log_by_next_run(station, page, tmp_path):
    with LossyTcpProxy(station.broker_url) as proxy:
        proxy.drop_connections()
        with FakeDrone(tmp_path / "log", proxy.url) as drone:
            drone.add_find()
            drone.add_spot_check()
    uplink = Uplink(LinkSettings(station.broker_url), "heron", tmp_path / "log")
    uplink.start()
    try:
        wait_until(lambda: page.get_flight().get("ended") and page.get_flight()["checks_waiting"])
        wait_until(lambda: [alert for alert in page.get_alerts() if alert["picture"]])
    finally:
        uplink.close()
    assert len(page.get_alerts()) == 1


def test_second_flight_with_same_id_is_not_treated_as_duplicate(station, page, tmp_path):
    for count, name in enumerate(["monday", "tuesday"], 1):
        with FakeDrone(tmp_path / name, station.broker_url) as drone:
            drone.add_find()
            wait_until(lambda: len(page.get_alerts()) == count)  # noqa: B023
    assert len(page.get_updates()["flights"]) == 2


def test_evidence_contains_signed_checkpoints_and_annotations(station, page, drone):
    drone.add_find()
    page.submit_review(wait_until(page.get_alerts)[0], "unsure")
    wait_until(lambda: drone.read_logged_records(Review))
    evidence = wait_until(lambda: (result := station.build_evidence(drone.log.flight)).heads and result)
    assert all(has_valid_signature(checkpoint) for checkpoint in evidence.heads)
    assert [review.id for review in evidence.reviews] == [
        review.id for review in drone.read_logged_records(Review)
    ]

    query = {"drone": "another", "flight_id": "flight-1", "began_utc_s": 5}
    mismatched_evidence = page.http.get("/api/witnessed", params=query).json()
    assert mismatched_evidence["heads"] and not mismatched_evidence["reviews"]


@pytest.mark.usefixtures("short_status_interval")
def test_spot_check_rate_follows_crew_backlog(page, drone):
    for _ in range(9):
        drone.add_spot_check()
    wait_until(lambda: page.get_flight().get("checks_waiting") == 9 and drone.uplink.sampling_factor <= 0.25)
    while check := page.lease_spot_check():
        page.submit_label(check, None)
    wait_until(lambda: drone.uplink.sampling_factor == 1)


def test_probe_distinguishes_missing_station_from_missing_broker(mosquitto, tmp_path):
    link = LinkSettings(mosquitto.url)
    with make_station(tmp_path / "station", mosquitto.url):
        assert probe_link(link, "heron", 60).is_station_reachable
    assert (
        "no station answers"
        in wait_until(lambda: (result := probe_link(link, "heron", 0.5)).is_broker_reachable and result).fault
    )
    mosquitto.stop()
    assert not probe_link(link, "heron", 60).is_broker_reachable


@pytest.mark.usefixtures("short_status_interval")
def test_page_reports_fault_while_broker_is_down(mosquitto, tmp_path):
    with make_station(tmp_path / "station", mosquitto.url) as station:
        page = PageClient(station.url)
        assert page.get_updates()["faults"] == []
        mosquitto.stop()
        assert "cannot hear any drone" in wait_until(lambda: page.get_updates()["faults"])[0]
        mosquitto.start()
        wait_until(lambda: not page.get_updates()["faults"])


def test_stopped_station_leaks_no_threads(tmp_path):
    initial_threads = set(threading.enumerate())
    with make_station(tmp_path) as station:
        PageClient(station.url).get_updates()
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_killing_broker_station_and_agent_loses_and_duplicates_nothing(mosquitto, tmp_path):
    scenario = LinkFaultScenario(tmp_path, mosquitto, phase_s=1.0).run(rounds=1)
    assert len(scenario.flights) == 1
    assert sorted(scenario.logged_labels) == sorted(scenario.labelled - scenario.rejected_frames)
    assert not scenario.rejected_frames & scenario.logged_frames
    assert scenario.summary["labelled_frames"] == len(scenario.logged_labels)
    assert sorted(scenario.logged_reviews) == sorted(scenario.reviewed)
    assert len(set(scenario.alert_numbers)) == len(scenario.alert_numbers) and scenario.logged_finds <= set(
        scenario.alert_numbers
    )
