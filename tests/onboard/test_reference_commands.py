"""A reference pass through the command line and over MQTT."""

import json

import cv2
import pytest

from skytally.link.outbox import Outbox
from skytally.schema.records import ImageRecord, ReferenceCommand, ReferencePass, SpotCheckRequest
from support.agent_process import AgentProcess, MqttSubscriber
from support.external_services import run_skytally, wait_until
from support.graphs import draw_blobs, write_blob_detector


@pytest.fixture
def recording(tmp_path):
    """Write 10 frames with one person and 20 empty ones, and return the options that fly them."""
    (tmp_path / "images").mkdir()
    labels = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "person"}]}
    for index in range(30):
        blobs = [(10 * index, 50, 0.9 if index % 5 else 0.3)] if index < 10 else []
        cv2.imwrite(str(tmp_path / "images" / f"{index:02}.png"), draw_blobs(blobs))
        labels["images"].append({"id": index, "file_name": f"{index:02}.png", "width": 128, "height": 128})
        labels["annotations"] += [
            {"id": index, "image_id": index, "category_id": 1, "bbox": [x, y, 16, 16]} for x, y, _ in blobs
        ]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    options = ["--source", tmp_path / "images", "--labels", tmp_path / "labels.json", "--threshold", 0.5]
    return [*options, "--model", write_blob_detector(tmp_path / "m.onnx"), "--log-dir", tmp_path / "flights"]


def test_recording_reports_the_three_recalls(recording):
    options = ["--reference-frames", "1-10", "--injection-fraction", 0.5, "--json"]
    summary = json.loads(run_skytally("run", *recording, *options).stdout)
    person = summary["classes"]["person"]
    assert (summary["frames"], person["recall"]["value"], person["reference_recall"]["value"]) == (
        20,
        None,
        0.8,
    )
    assert person["injected_recall"]["value"] == pytest.approx(0.8, abs=0.15)
    assert 0.6 < person["expected_recall"]["value"] <= 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reference-frames", "0-5"], "1 <= FIRST <= LAST"),
        (["--reference-frames", "1-5,5-9"], "6 <= FIRST <= LAST"),
        (["--reference-frames", "40-50"], "has 30 frames"),
        (["--reference-position", "95,8"], "expected LAT,LON"),
        (["--reference-position", "46,8"], "requires --hfov-deg"),
        (["--reuse-reference", "no-such-flight"], "no-such-flight"),
    ],
)
def test_invalid_reference_option_is_an_error_and_creates_no_log(recording, tmp_path, options, message):
    result = run_skytally("run", *recording, *options)
    assert (result.returncode, message in " ".join(result.stderr.split())) == (2, True), result.stderr
    assert not list(tmp_path.glob("flights/*"))


def test_crew_starts_and_ends_a_pass_over_mqtt(tmp_path, mosquitto):
    options = ["--broker", mosquitto.url, "--flight-id", "f", "--paced", "--crew", "--sim-frames", 9000]
    with MqttSubscriber(mosquitto.port) as subscriber, AgentProcess(tmp_path, "sim", *options) as agent:

        def send_command(action):
            subscriber.publish_message("reference", {"flight_id": "f", "action": action, "id": action})
            return any(action in payload["logged"] for payload in subscriber.get_payloads("taken"))

        wait_until(lambda: subscriber.get_latest_payload("status").get("state") == "flying")
        wait_until(lambda: send_command("start"))
        agent.wait_for_records(SpotCheckRequest, reference_pass=1)
        wait_until(lambda: send_command("end"))
        assert agent.stop()["reference"]["state"] == "unlabelled"
        for record_type in (ReferenceCommand, ReferencePass):
            assert [record.action for record in agent.read_logged_records(record_type)] == ["start", "end"]


def test_reference_images_are_sent_first_and_are_outside_the_backlog(tmp_path):
    outbox = Outbox(tmp_path)
    for frame, reference_pass in ((1, 1), (2, 1), (3, None)):
        name = f"check-{frame}.jpg"
        pick = SpotCheckRequest(
            seq=2 * frame,
            frame=frame,
            chance=1,
            at_s=0,
            size=(9, 9),
            candidates=[],
            picture=name,
            reference_pass=reference_pass,
        )
        outbox.add_record(pick)
        outbox.add_record(ImageRecord(seq=2 * frame + 1, name=name, sha256="", size_bytes=1))
    assert [record.name for record in outbox.list_in_sending_order("checks")] == [
        f"check-{n}.jpg" for n in (2, 1, 3)
    ]
    assert outbox.count_spot_check_images() == 1
