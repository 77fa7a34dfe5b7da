"""The agent as a subprocess, with a live stream, a serial autopilot, a broker and a systemd socket."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

from skytally.schema.records import (
    LEG_SPAN,
    EndRecord,
    Event,
    Find,
    Frame,
    ImageRecord,
    Label,
    ResumeRecord,
    Review,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)
from support.agent_process import DRONE_NAME, NADIR_CAMERA_OPTIONS, AgentProcess, MqttSubscriber
from support.external_services import (
    SKYTALLY_COMMAND,
    find_free_port,
    require_program,
    run_skytally,
    wait_until,
)
from support.fake_autopilot import HOME, FakeSerialAutopilot, MavlinkEncoder, read_tlog_packets
from support.graphs import get_blob_box


def run_audit(directory):
    return json.loads(run_skytally("audit", directory, "--json").stdout)


def wait_for_frame_number(agent, leg):
    return wait_until(
        lambda: next(
            (record.frame for record in agent.read_logged_records(Frame) if record.frame // LEG_SPAN == leg),
            None,
        )
    )


def test_systemd_is_notified_and_sigterm_seals_log(camera, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        address = f"skytally-test-{os.getpid()}"
        notify_socket.bind(f"\0{address}")
        notify_socket.settimeout(60)
        with AgentProcess(tmp_path, camera.url, env=os.environ | {"NOTIFY_SOCKET": f"@{address}"}) as agent:
            assert [notify_socket.recv(99), notify_socket.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
            agent.wait_for_records(Frame)
            agent.stop()
        wait_until(lambda: notify_socket.recv(99) == b"STOPPING=1")
    assert run_audit(*agent.list_flight_directories())["integrity"] == "sealed"


def test_sighup_seals_log(camera, tmp_path):
    default_sighup_command = [
        "env",
        "--default-signal=HUP",
        *SKYTALLY_COMMAND,
    ]  # the tests may run under nohup
    with AgentProcess(tmp_path, camera.url, program=default_sighup_command) as agent:
        agent.wait_for_records(Frame)
        agent.process.send_signal(signal.SIGHUP)
        assert agent.process.wait(60) == 0
    assert run_audit(*agent.list_flight_directories())["integrity"] == "sealed"


def test_pilot_is_warned_when_arming_without_camera_signal(camera, tmp_path):
    camera.mode = "black"
    with (
        FakeSerialAutopilot(tmp_path, armed=True) as autopilot,
        AgentProcess(tmp_path, camera.url, "--autopilot", autopilot.path),
    ):
        wait_until(lambda: autopilot.get_status_texts() == ["Skytally: NOT SEARCHING"])
        camera.mode = "running"
        wait_until(lambda: "Skytally: searching, detector UNKNOWN" in autopilot.get_status_texts())


def test_camera_delay_selects_pose_at_capture_time(camera, tmp_path):
    with (
        FakeSerialAutopilot(tmp_path, armed=None) as autopilot,
        AgentProcess(tmp_path, camera.url, "--autopilot", autopilot.path, "--camera-delay-ms", 3000) as agent,
    ):
        wait_until(
            lambda: (
                autopilot.send_bytes(MavlinkEncoder().encode_heartbeat(armed=True))
                or agent.list_flight_directories()
            )
        )
        autopilot.armed = True  # the first GPS fix arrives after the flight begins
        geotagged_frames = wait_until(
            lambda: [frame for frame in agent.read_logged_records(Frame) if frame.pose.lat_deg]
        )
    assert geotagged_frames[0].at_s > 2, "earlier frames were captured before the first fix"


def test_each_arming_creates_flight_with_geolocated_finds_sent_to_pilot(camera, blob_scene, tmp_path):
    blob_scene.blobs = [(56, 56, 0.9)]
    with (
        FakeSerialAutopilot(tmp_path) as autopilot,
        AgentProcess(tmp_path, camera.url, "--autopilot", autopilot.path, *NADIR_CAMERA_OPTIONS) as agent,
    ):
        wait_until(autopilot.get_received_messages)
        assert agent.list_flight_directories() == []
        for flight_count in (1, 2):
            autopilot.armed = True
            agent.wait_for_records(Find, flight_count)
            agent.wait_for_records(TrackPoint, len(agent.read_logged_records(TrackPoint)) + 2)
            autopilot.armed = False
            agent.wait_for_records(EndRecord, flight_count)
        wait_until(
            lambda: any(text.startswith("FIND 46.50000,8.00000") for text in autopilot.get_status_texts())
        )
        assert len(agent.stop()["flights"]) == 2
    position = agent.read_logged_records(Find)[-1].place
    assert (round(position.lat_deg, 5), round(position.lon_deg, 5)) == HOME
    assert any(track.seen for track in agent.read_logged_records(TrackPoint))


def test_unknown_mount_pitch_gives_aircraft_position_and_no_footprint(camera, blob_scene, tmp_path):
    with (
        FakeSerialAutopilot(tmp_path, armed=True) as autopilot,
        AgentProcess(tmp_path, camera.url, "--autopilot", autopilot.path, "--hfov-deg", 60) as agent,
    ):
        agent.wait_for_records(TrackPoint, 2)
        blob_scene.blobs = [(20, 20, 0.9)]
        position = agent.wait_for_records(Find)[0].place
    assert (position.radius_m, position.aircraft_because) == (None, "the camera's direction is unknown")
    assert not any(track.seen for track in agent.read_logged_records(TrackPoint))
    assert "Without --mount-pitch-deg" in agent.stderr_path.read_text()


def test_copter_tlog_produces_seven_flights(camera, data, tmp_path):
    with (
        FakeSerialAutopilot(tmp_path, armed=False) as autopilot,
        AgentProcess(tmp_path, camera.url, "--autopilot", autopilot.path, "--flight-id", "copter") as agent,
    ):
        wait_until(autopilot.get_received_messages)
        autopilot.armed = None
        for _, packet in read_tlog_packets(data / "telemetry/ardupilot_copter_2015.tlog"):
            autopilot.send_bytes(packet)
        wait_until(lambda: len(agent.list_flight_directories()) == 7)
        agent.stop()
    assert [directory.name for directory in agent.list_flight_directories()] == [
        "copter",
        *(f"copter-{n}" for n in range(2, 8)),
    ]
    assert len(agent.read_logged_records(EndRecord)) == 7


def test_label_published_with_mosquitto_pub_is_scored(camera, blob_scene, mosquitto, tmp_path):
    blob_scene.blobs = [(20, 20, 0.9)]
    options = ["--broker", mosquitto.url, "--flight-id", "f", "--checks-per-minute", 120]
    with MqttSubscriber(mosquitto.port) as subscriber, AgentProcess(tmp_path, camera.url, *options) as agent:
        spot_checks = wait_until(
            lambda: [
                payload["record"]
                for payload in subscriber.get_payloads("record")
                if payload["record"]["type"] == "pick"
            ]
        )
        boxes = [
            {"xyxy": get_blob_box(20, 20), "name": "person"},
            {"xyxy": get_blob_box(80, 80), "name": "person"},
        ]
        label = json.dumps({"flight_id": "f", "frame": spot_checks[0]["frame"], "marks": boxes})
        publish_command = [require_program("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(mosquitto.port)]
        subprocess.run([*publish_command, "-t", f"skytally/{DRONE_NAME}/label", "-m", label], check=True)
        wait_until(lambda: subscriber.get_latest_payload("summary").get("labelled_frames") == 1)
        overall = agent.stop()["overall"]
    assert (overall["tp"], overall["fp"], overall["fn"]) == (1, 0, 1)
    assert [find.xyxy for find in agent.read_logged_records(Find, score=None)] == [get_blob_box(80, 80)]


def test_each_label_revision_on_same_frame_gets_unique_crop_name(camera, blob_scene, mosquitto, tmp_path):
    blob_scene.blobs = [(56, 56, 0.9)]
    options = [
        "--broker",
        mosquitto.url,
        "--flight-id",
        "f",
        "--checks-per-minute",
        6000,
        *NADIR_CAMERA_OPTIONS,
    ]
    with (
        FakeSerialAutopilot(tmp_path, armed=True) as autopilot,
        AgentProcess(tmp_path, camera.url, *options, "--autopilot", autopilot.path) as agent,
        MqttSubscriber(mosquitto.port) as subscriber,
    ):
        frame = agent.wait_for_records(SpotCheckRequest)[0].frame
        for revision, left in enumerate((66, 46)):
            boxes = [{"xyxy": get_blob_box(left, 56)}]
            label = {"flight_id": "f", "frame": frame, "marks": boxes, "id": str(left), "revision": revision}
            wait_until(
                lambda label=label: (
                    subscriber.publish_message("label", label)
                    or agent.read_logged_records(Label, id=label["id"])
                )
            )
        agent.stop()
    crop_names = [
        image_record.name
        for image_record in agent.read_logged_records(ImageRecord)
        if image_record.name.startswith("find")
    ]
    assert len(set(crop_names)) == len(crop_names) >= 3
    assert run_audit(*agent.list_flight_directories())["integrity"] == "sealed"


def test_invalid_annotations_are_rejected_counted_and_logged(camera, blob_scene, mosquitto, tmp_path):
    blob_scene.blobs = [(20, 20, 0.9)]
    options = ["--broker", mosquitto.url, "--flight-id", "f"]
    with MqttSubscriber(mosquitto.port) as subscriber, AgentProcess(tmp_path, camera.url, *options) as agent:
        wait_until(subscriber.get_finds)
        subscriber.publish_message("label", b"\xff{")
        subscriber.publish_message("label", {"flight_id": "f", "frame": 10**7, "marks": []})
        subscriber.publish_message("review", {"flight_id": "f", "find": 99, "answer": "confirmed"})
        subscriber.publish_message("review", {"flight_id": "f", "find": 1, "answer": "rejected"})
        wait_until(lambda: subscriber.get_health().get("refused_messages") == 3)
        agent.wait_for_records(Event, 3, kind="refused_message")
        agent.wait_for_records(Review)
        crew_counts = agent.stop()["crew_chosen"]
    assert (crew_counts["frames"], crew_counts["confirmed"], crew_counts["rejected"]) == (0, 0, 1)
    assert (len(agent.read_logged_records(Label)), len(agent.read_logged_records(Review))) == (0, 1)


def test_flight_resumes_after_sigkill_with_every_acknowledged_label(camera, mosquitto, tmp_path):
    rng, acknowledged = random.Random(0), set()
    options = ["--broker", mosquitto.url, "--flight-id", "f"]
    with MqttSubscriber(mosquitto.port) as subscriber, AgentProcess(tmp_path, camera.url, *options) as agent:
        for leg in range(3):
            frame = wait_for_frame_number(agent, leg)

            def publish_and_check_ack(leg=leg, frame=frame):
                subscriber.publish_message(
                    "label", {"flight_id": "f", "id": f"a{leg}", "frame": frame, "marks": []}
                )
                acknowledged.update(*(message["logged"] for message in subscriber.get_payloads("taken")))
                return f"a{leg}" in acknowledged

            wait_until(publish_and_check_ack)
            time.sleep(rng.uniform(0, 0.3))  # randomizes the kill time
            agent.kill()
            assert run_audit(*agent.list_flight_directories())["integrity"] == "unsealed"
            agent.start()
        agent.wait_for_records(ResumeRecord, 3)
        wait_for_frame_number(agent, 3)
        summary = agent.stop()
    assert sorted(label.id for label in agent.read_logged_records(Label)) == sorted(acknowledged)
    assert all(resume.gap_s > 0 for resume in agent.read_logged_records(ResumeRecord))
    assert summary["frames"] == len(agent.read_logged_records(Frame))
    assert run_audit(*agent.list_flight_directories())["integrity"] == "sealed"


def test_restart_with_different_threshold_creates_new_flight(camera, tmp_path):
    with AgentProcess(tmp_path, camera.url) as agent:
        agent.wait_for_records(Frame)
    with AgentProcess(tmp_path, camera.url, "--threshold", 0.6) as agent:
        wait_until(lambda: len(agent.list_flight_directories()) == 2)
    assert agent.read_logged_records(ResumeRecord) == []


@pytest.mark.parametrize("armed", [False, True])
def test_flight_resumes_after_reboot_only_if_armed(camera, tmp_path, armed):
    reboot_script = (
        "from skytally.onboard import system; system.read_boot_id = str\n"
        "from skytally.cli.main import main; main()"
    )
    with FakeSerialAutopilot(tmp_path, armed=True) as autopilot:
        options = ["--autopilot", autopilot.path] * armed
        with AgentProcess(tmp_path, camera.url, *options) as agent:
            agent.wait_for_records(Frame)
        with AgentProcess(
            tmp_path, camera.url, *options, program=[sys.executable, "-c", reboot_script]
        ) as agent:
            wait_until(
                lambda: agent.read_logged_records(ResumeRecord) or len(agent.list_flight_directories()) == 2
            )
    assert len(agent.list_flight_directories()) == (1 if armed else 2)


def test_flight_without_camera_signal_reports_that_nothing_was_searched(tmp_path):
    agent = AgentProcess(tmp_path, f"http://127.0.0.1:{find_free_port()}/")
    with subprocess.Popen(
        [*SKYTALLY_COMMAND, "run", *agent.arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(lambda: agent.read_logged_records(Event, kind="blind"))
        finally:
            process.terminate()
        stdout = process.stdout.read()
    assert "No frame was searched." in stdout
    assert "The camera was blind for" in stdout


def test_agent_recovers_from_simultaneous_camera_autopilot_and_broker_loss(
    camera, blob_scene, mosquitto, tmp_path
):
    with (
        FakeSerialAutopilot(tmp_path, armed=True) as autopilot,
        MqttSubscriber(mosquitto.port) as subscriber,
        AgentProcess(tmp_path, camera.url, "--autopilot", autopilot.path, "--broker", mosquitto.url) as agent,
    ):
        wait_until(lambda: subscriber.get_health().get("camera") == "seeing")
        camera.stop()
        autopilot.disconnect_port()
        mosquitto.stop()
        for event_fields in (
            {"kind": "blind"},
            {"kind": "link_down"},
            {"kind": "autopilot", "text": "silent"},
        ):
            agent.wait_for_records(Event, **event_fields)

        blob_scene.blobs = [(56, 56, 0.9)]
        camera.start()
        autopilot.connect_port()
        mosquitto.start()
        agent.wait_for_records(Find)
        wait_until(
            lambda: (health := subscriber.get_health()).get("blind_s") and health["autopilot"] == "fix"
        )
        wait_until(lambda: subscriber.get_health()["camera"] == "seeing")
        agent.stop()
    assert len(agent.list_flight_directories()) == 1
    assert agent.read_logged_records(Event, kind="seeing")
    assert any(tally.health.camera == "blind" for tally in agent.read_logged_records(SummaryRecord))


def test_passwords_are_not_logged_printed_or_published(camera, mosquitto, tmp_path):
    source, broker = (url.replace("//", "//admin:hunter2@") for url in (camera.url, mosquitto.url))
    with (
        MqttSubscriber(mosquitto.port) as subscriber,
        AgentProcess(tmp_path, source, "--broker", broker) as agent,
    ):
        agent.wait_for_records(Frame)
        camera.stop()
        wait_until(lambda: subscriber.get_health().get("camera") == "blind")
        stdout = agent.stop()
    published = [subscriber.get_payloads(kind) for kind in ("status", "summary", "record")]
    assert "hunter2" not in repr(
        [stdout, agent.stderr_path.read_text(), agent.read_logged_records(), published]
    )
