"""The drone's uplink: Mosquitto's command-line clients, the summary rate, long outages and rejections."""

import json
import logging
import subprocess
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.flightlog.writer import FlightLogWriter
from skytally.ground.database_rows import FlightRow
from skytally.ground.flight_state import FlightState
from skytally.link import heartbeat as heartbeat_module
from skytally.link import outbox
from skytally.link.protocol import decode_message
from skytally.link.publisher import MessagePublisher
from skytally.link.settings import DEFAULT_BANDWIDTH_KBIT_S, LinkSettings
from skytally.link.uplink import Uplink
from skytally.schema.messages import StatusAck, SummaryMessage
from skytally.schema.records import Event, Label, Review, SummaryRecord, TrackPoint
from skytally.schema.summary import Estimate, Health, Metrics
from support.agent_process import DRONE_NAME, MqttSubscriber
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import require_program, wait_until
from support.flights import SIGNING_KEY, make_header
from support.lossy_proxy import LossyTcpProxy


def test_mosquitto_clients_can_read_summaries_and_publish_labels(mosquitto, tmp_path):
    def run_client(client, kind, *options):
        address_options = ["-h", "127.0.0.1", "-p", str(mosquitto.port), "-t", f"skytally/heron/{kind}"]
        return subprocess.run(
            [require_program(client), *address_options, *options], capture_output=True, check=True
        ).stdout

    def receive_message(kind):
        return json.loads(run_client("mosquitto_sub", kind, "-C", "1", "-W", "60"))

    with FakeDrone(tmp_path / "log", mosquitto.url) as drone:
        drone.add_spot_check()
        assert wait_until(lambda: receive_message("summary")["frames"]) == 1
        run_client("mosquitto_pub", "label", "-m", "{not json")
        boxes = [{"xyxy": [21, 40, 41, 80], "name": "person"}]
        run_client(
            "mosquitto_pub", "label", "-m", json.dumps({"flight_id": "flight-1", "frame": 1, "marks": boxes})
        )
        labelled = wait_until(lambda: (summary := receive_message("summary"))["labelled_frames"] and summary)
        assert (labelled["version"], labelled["overall"]["tp"], labelled["overall"]["fp"]) == (1, 1, 1)
        assert receive_message("status")["state"] == "flying" and drone.uplink.rejected_message_count == 1
    assert "refused_message" in [event.kind for event in drone.read_logged_records(Event)]
    wait_until(lambda: receive_message("status")["state"] == "stopped")


@pytest.mark.parametrize("with_station", [False, True])
def test_summary_is_published_every_second_with_many_classes(with_station, tmp_path):
    """The clock is simulated, so that the rate does not depend on the machine."""
    names = ["person", *(f"class {number}" for number in range(7))]
    estimate = Estimate(0.53, 0.41, 0.67)
    metrics = Metrics(threshold=0.25, detections=1234, tp=56, fp=78, fn=90)
    metrics = replace(
        metrics,
        precision=estimate,
        recall=estimate,
        f1=estimate,
        mean_iou=estimate,
        false_positives_per_frame=estimate,
    )
    summary = replace(
        OnlineEvaluator(make_header()).compute_summary(),
        overall=metrics,
        classes=dict.fromkeys(names, metrics),
    )
    connection, heartbeat = (
        Mock(connected=True, connection_count=1),
        heartbeat_module.StatusHeartbeat("heron", 0.0),
    )
    publisher = MessagePublisher(
        connection, heartbeat, tmp_path, DEFAULT_BANDWIDTH_KBIT_S, lambda callback: callback()
    )
    log = FlightLogWriter.create(tmp_path, make_header(), SIGNING_KEY)
    publisher.attach_flight(log)
    for tick in range(200):
        if with_station:
            heartbeat.accept_ack(
                StatusAck(run=heartbeat.run_id, beat=heartbeat.status_seq, station="s", clock_s=0), tick / 20
            )
        if tick % 20 == 10:
            publisher.enqueue_record(SummaryRecord(summary=summary, health=Health(), t_s=tick // 20))
        publisher.publish_due_messages(tick / 20)
    log.close()

    payloads = [call.args[1] for call in connection.publish.mock_calls if call.args[0].endswith("/summary")]
    sent = [decode_message(payload, SummaryMessage) for payload in payloads]
    assert [message.t_s for message in sent] == list(range(10))
    if with_station:
        assert max(map(len, payloads)) < 1000
        flight_state = FlightState(FlightRow(1, "heron", "flight-1", None, 0.0), print)
        for message in sent:
            flight_state.apply_summary(message)
        assert set(flight_state.get_metrics_and_verdict()[0].classes) == set(names)
    else:
        assert all(set(message.classes) == set(names) for message in sent)


def test_finds_are_sent_first_and_evicted_records_are_reloaded_after_a_long_outage(
    mosquitto, tmp_path, monkeypatch
):
    monkeypatch.setattr(heartbeat_module, "STATUS_INTERVAL_S", 0.3)
    point_count = 3 * outbox.QUEUE_CAPACITIES["track"]
    with (
        make_station(tmp_path / "station", mosquitto.url) as station,
        MqttSubscriber(mosquitto.port) as listener,
    ):
        page = PageClient(station.url)
        with LossyTcpProxy(mosquitto.url) as proxy:
            proxy.drop_connections()
            with FakeDrone(tmp_path / "log", proxy.url, DRONE_NAME) as drone:
                for step in range(point_count):
                    drone.add_track_point(step)
                drone.add_find()
                wait_until(
                    lambda: (
                        len(drone.read_logged_records(TrackPoint)) == point_count
                        and drone.read_logged_records(Event)
                    )
                )
                (flight_outbox,) = drone.uplink._publisher.store.outboxes.values()
                assert len(flight_outbox.queues["track"]) == outbox.QUEUE_CAPACITIES["track"]
                proxy.restore_traffic()
                wait_until(lambda: len(page.get_updates()["track"]) == point_count)
    assert listener.get_payloads("record")[0]["record"]["type"] == "find"
    assert listener.get_payloads("summary")[0]["t_s"] >= 1
    assert [event.kind for event in drone.read_logged_records(Event)] == ["link_down", "link_up"]


@pytest.mark.parametrize(
    ("annotation", "kind"), [(Label(frame=1, marks=[]), "label"), (Review(find=1, answer="unsure"), "review")]
)
def test_rejected_annotation_is_logged_with_its_message_kind(annotation, kind, mosquitto, tmp_path, caplog):
    uplink = Uplink(LinkSettings(mosquitto.url), "heron", tmp_path)
    uplink.start()
    try:
        uplink.reject_annotation(annotation, "unknown target")
        assert uplink.inbox.get(timeout=60).text == f"{kind}: unknown target"
    finally:
        uplink.close()
    expected = ("skytally.link.uplink", logging.WARNING, f"Rejected a {kind} message: 'unknown target'")
    assert expected in caplog.record_tuples
