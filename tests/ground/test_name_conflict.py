"""Agents that share a drone name and a flight ID."""

import json
import time
from contextlib import closing

import pytest

from skytally.common.files import compute_sha256
from skytally.ground.database import StationDatabase
from skytally.ground.mqtt_service import MqttService
from skytally.ground.state import StationState
from skytally.link.connection import IncomingMessage
from skytally.link.settings import LinkSettings
from skytally.link.transfer import encode_chunk, encode_record_message
from skytally.schema.records import Find, ImageRecord, Review
from support.drones import FakeDrone
from support.external_services import wait_until


def send_to_new_service(directory, kind, payload):
    """Start a service on the database in `directory`, and return its ack of `payload` and its fault."""
    with closing(StationDatabase(directory)) as database:
        service, acks = MqttService(StationState(database), LinkSettings("mqtt://127.0.0.1")), []
        service.connection.connected = True
        service.connection.publish = lambda _topic, body: acks.append(json.loads(body))
        service.process_batch([IncomingMessage("heron", kind, payload, False)], time.monotonic())
        return acks[0], service.fault_message


def encode_find(score, start_utc_s=1.0, number=1):
    find = Find(seq=5, find=number, name="person", score=score, frame=1, xyxy=(1, 1, 9, 9))
    return "record", encode_record_message("flight-1", find, start_utc_s=start_utc_s, run_id="a")


def encode_image(score, start_utc_s=1.0, chunk_bytes=2000):
    jpeg, sender = str(score).encode() * 200, {"start_utc_s": start_utc_s, "run_id": "a"}
    image = ImageRecord(seq=5, name="find-1.jpg", sha256=compute_sha256(jpeg), size_bytes=len(jpeg))
    payload = encode_record_message("flight-1", image, **sender) + b"\n" + jpeg
    return "chunk", encode_chunk("flight-1", 5, payload, 0, chunk_bytes, **sender)


@pytest.mark.parametrize("encode", [encode_find, encode_image])
def test_known_seq_is_a_duplicate_only_with_same_content_and_flight_start(tmp_path, encode):
    for arguments in [(0.5,), (0.5,), (0.9, 2.0)]:
        ack, fault = send_to_new_service(tmp_path, *encode(*arguments))
        assert (ack["run"], ack["stored"], ack["rejected"], fault) == ("a", [5], [], "")
    ack, fault = send_to_new_service(tmp_path, *encode(0.9))
    assert (ack["stored"], ack["rejected"]) == ([], [5])
    assert fault.startswith("Alerts may be missing") and "--drone" in fault
    with closing(StationDatabase(tmp_path)) as database:
        assert [len(database.read_records(row.key)) for row in database.read_flights()] == [1, 1]


def test_stored_image_is_acknowledged_after_its_first_chunk(tmp_path):
    send_to_new_service(tmp_path, *encode_image(0.5))
    assert send_to_new_service(tmp_path, *encode_image(0.5, chunk_bytes=400))[0]["stored"] == [5]
    assert send_to_new_service(tmp_path, *encode_image(0.9, chunk_bytes=400))[0]["partial"] == {"5": 400}


def test_rejected_record_is_shown_as_unsent_and_does_not_block_later_finds(drone, page):
    wait_until(lambda: drone.uplink.is_station_reachable)
    drone.add_record(Find(find=-1, name="person", score=0.5, frame=1, xyxy=(1, 1, 9, 9)))
    drone.add_find()
    wait_until(lambda: any(alert["picture"] for alert in page.get_alerts()))
    wait_until(lambda: page.get_drone()["unsent"] == 1)
    assert page.get_updates()["faults"][0].startswith("Alerts may be missing")


def test_two_agents_with_one_name_and_flight_id_keep_their_own_alerts_and_reviews(station, page, tmp_path):
    with FakeDrone(tmp_path / "first", station.broker_url) as first:
        wait_until(page.get_flight)
        with FakeDrone(tmp_path / "second", station.broker_url) as second:
            for _ in range(12):
                first.add_find(score=0.6)
                second.add_find(score=0.8)
            wait_until(lambda: sum(bool(alert["picture"]) for alert in page.get_alerts()) == 24)
            wait_until(lambda: page.get_drone()["has_namesake"])
            alerts = {(alert["score"], alert["number"]): alert for alert in page.get_alerts()}
            page.submit_review(alerts[0.6, 1], "confirmed").raise_for_status()
            page.submit_review(alerts[0.8, 2], "confirmed").raise_for_status()
            wait_until(lambda: first.read_logged_records(Review) and second.read_logged_records(Review))
            wait_until(
                lambda: not any(flight["answers_unlogged"] for flight in page.get_updates()["flights"])
            )
    for drone, expected_find in [(first, 1), (second, 2)]:
        assert [review.find for review in drone.read_logged_records(Review)] == [expected_find]
        checkpoints = station.build_evidence(drone.log.flight).heads
        assert {checkpoint.key for checkpoint in checkpoints} == {drone.log.checkpoint.key}
    assert page.get_updates()["refused"] == 0
