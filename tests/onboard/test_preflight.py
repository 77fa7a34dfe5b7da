import json

import cv2
import numpy as np
import onnx
import pytest

from skytally.detector.settings import DetectorSettings
from skytally.onboard import system
from skytally.onboard.preflight import autopilot_checks, board_checks
from skytally.onboard.settings import RunSettings
from skytally.telemetry.firmware import Firmware
from support.agent_process import NADIR_CAMERA_OPTIONS, AgentProcess
from support.external_services import find_free_port, run_skytally
from support.fake_autopilot import FakeSerialAutopilot
from support.fake_firmware import LOCKS, FakeFirmware, encode_gimbal_status
from support.graphs import draw_blobs


def run_preflight(agent, *options):
    result = run_skytally("preflight", *agent.arguments, *options, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["go"] else 1)
    assert all(check["remedy"] for check in report["checks"] if check["result"] == "no-go")
    return report["go"], {check["name"]: check for check in report["checks"]}


def get_results(checks, *names):
    return [checks[name]["result"] for name in names]


def test_fully_configured_aircraft_is_go(camera, tmp_path):
    from skytally.ground.settings import StationSettings
    from skytally.ground.station import Station

    with (
        FakeSerialAutopilot(tmp_path) as autopilot,
        Station(StationSettings(tmp_path, port=0, broker_port=0)) as station,
    ):
        options = ["--autopilot", autopilot.path, *NADIR_CAMERA_OPTIONS, "--broker", station.broker_url]
        is_go, checks = run_preflight(
            AgentProcess(tmp_path, camera.url, *options), "--min-frames-per-s", 0.1, "--wait-s", 60
        )
    assert is_go
    assert set(get_results(checks, "camera", "model", "speed", "autopilot", "broker", "station", "disk")) == {
        "go"
    }
    assert get_results(checks, "calibration") == ["caution"]


def test_all_faults_are_reported_in_one_run(mosquitto, tmp_path):
    (tmp_path / "flights").write_text("a file instead of the log directory")
    options = ["--autopilot", tmp_path / "ttyGONE", "--broker", mosquitto.url, "--provider", "cuda"]
    is_go, checks = run_preflight(
        AgentProcess(tmp_path, f"http://127.0.0.1:{find_free_port()}/", *options), "--wait-s", 2
    )
    assert not is_go
    assert set(get_results(checks, "camera", "model", "speed", "autopilot", "disk")) == {"no-go"}
    assert "cuda" in checks["model"]["finding"]
    assert checks.get("station", checks["broker"])["result"] == "no-go"


def test_mismatched_calibration_and_low_frame_rate_are_no_go(camera, tmp_path):
    from skytally.detector.starter import get_calibration_path

    agent = AgentProcess(tmp_path, camera.url, "--calibration", get_calibration_path(), "--classes", "person")
    index = agent.arguments.index("--threshold")
    del agent.arguments[index : index + 2]
    _, checks = run_preflight(agent, "--min-frames-per-s", 500, "--wait-s", 60)
    assert get_results(checks, "camera", "model", "calibration", "speed") == ["go", "go", "no-go", "no-go"]
    assert "model_sha256" in checks["calibration"]["finding"]


def test_speed_is_measured_from_single_image(tmp_path):
    cv2.imwrite(str(tmp_path / "one.png"), draw_blobs([]))
    options = ["--min-frames-per-s", 0.1, "--hfov-deg", 60, "--search-height-m", 80]
    _, checks = run_preflight(AgentProcess(tmp_path, tmp_path / "one.png"), *options)
    assert get_results(checks, "camera", "speed", "pattern") == ["caution", "go", "go"]
    assert "92.3 m lane spacing, at 80 m" in checks["pattern"]["finding"]  # 2 × 80 m × tan 30°


def test_missing_mount_pitch_is_caution(tmp_path):
    with FakeSerialAutopilot(tmp_path) as autopilot:
        options = ["--paced", "--autopilot", autopilot.path, "--hfov-deg", 60, "--wait-s", 60]
        check = run_preflight(AgentProcess(tmp_path, "sim", *options))[1]["autopilot"]
    assert check["result"] == "caution"
    assert "--mount-pitch-deg" in check["remedy"]


def test_signed_servo_gimbal_direction_is_shown_for_confirmation(tmp_path):
    firmware = FakeFirmware(parameters={"MNT1_TYPE": 1}, passphrase="hunter2")
    firmware.attitude_deg = (90, -10, 0)
    firmware.extra_messages = [encode_gimbal_status((0, -35, 0), LOCKS)]
    with FakeSerialAutopilot(tmp_path, firmware=firmware) as autopilot:
        options = ["--autopilot", autopilot.path, "--hfov-deg", 60, "--mavlink-key", "hunter2"]
        _, checks = run_preflight(AgentProcess(tmp_path, "sim", "--paced", *options), "--wait-s", 60)
    assert get_results(checks, "autopilot", "parameters", "direction") == ["go", "go", "go"]
    assert "points 45° below the horizon, towards 090° true" in checks["direction"]["finding"]
    assert "hunter2" not in str(checks)


@pytest.mark.parametrize(
    ("firmware", "expected_result", "expected_text"),
    [
        (
            Firmware("PX4", parameters={"MAV_1_CONFIG": 102, "MAV_1_FORWARD": 0}),
            "caution",
            "MAV_1_FORWARD to 1",
        ),
        (Firmware("PX4", parameters={"MAV_2_CONFIG": 0, "MAV_2_FORWARD": 0}), "go", ""),
        (Firmware("PX4", uses_mavlink1=True), "caution", "MAV_PROTO_VER to 2"),
        (Firmware("ArduPilot", signs_messages=True), "no-go", "--mavlink-key"),
        (Firmware("ArduPilot", parameters={"CAM1_HFOV": 81}), "caution", "Verify --hfov-deg"),
    ],
)
def test_parameter_check_names_the_setting_to_change(firmware, expected_result, expected_text):
    settings = RunSettings(source="0", detector=DetectorSettings(model="starter"), hfov_deg=60)
    check = autopilot_checks.check_parameters(settings, firmware)
    assert (check.result, expected_text in check.remedy) == (expected_result, True)


@pytest.mark.parametrize(("labelled_image", "expected"), [("one.png", "go"), ("another.png", "no-go")])
def test_labels_are_validated_against_recording(tmp_path, labelled_image, expected):
    cv2.imwrite(str(tmp_path / "one.png"), draw_blobs([]))
    (tmp_path / "boxes.csv").write_text(
        f"filename,class,xmin,ymin,xmax,ymax\n{labelled_image},person,1,1,9,9\n"
    )
    options = ["--labels", tmp_path / "boxes.csv", "--classes", "person", "--min-frames-per-s", 0.1]
    _, checks = run_preflight(AgentProcess(tmp_path, tmp_path / "one.png", *options))
    assert get_results(checks, "labels", "speed") == [expected, "go"]


def test_settings_rejected_by_run_are_no_go(camera, tmp_path):
    is_go, checks = run_preflight(AgentProcess(tmp_path, camera.url, "--labels", "gt.txt"))
    assert not is_go
    assert "gt.txt" in checks["camera"]["finding"]


def test_past_clock_and_high_temperature_are_no_go(monkeypatch):
    monkeypatch.setattr(system, "read_temperature_c", lambda: 82.0)
    assert [board_checks.check_clock(86_400.0, None, "").result, board_checks.check_temperature().result] == [
        "no-go",
        "no-go",
    ]


def add_infinite_loop(model_path, min_intensity):
    """Make the model loop forever on an image whose brightest value exceeds `min_intensity`, from 0 to 1."""
    model, helper = onnx.load(model_path), onnx.helper
    body = onnx.parser.parse_graph(
        "body (int64 index, bool is_running, float carried) => (bool keep_running, float carried_out)"
        "{ keep_running = Identity(is_running) carried_out = Identity(carried) }"
    )
    model.graph.node[-1].output[0] = "predictions"
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(value, np.float32), name)
        for name, value in (("limit", min_intensity), ("zero", 0))
    )
    model.graph.node.extend(
        [
            helper.make_node("ReduceMax", ["images"], ["brightest"], keepdims=0),
            helper.make_node("Greater", ["brightest", "limit"], ["should_hang"]),
            helper.make_node("Loop", ["", "should_hang", "zero"], ["offset"], body=body),
            helper.make_node("Add", ["predictions", "offset"], ["output0"]),
        ]
    )
    onnx.save(model, model_path)


@pytest.mark.parametrize(("min_intensity", "check_name"), [(-1, "model"), (0.9999, "speed")])
def test_hung_model_is_no_go_and_later_checks_run(tmp_path, min_intensity, check_name):
    cv2.imwrite(str(tmp_path / "one.png"), draw_blobs([(8, 8, 1.0)]))
    agent = AgentProcess(tmp_path, tmp_path / "one.png")
    add_infinite_loop(tmp_path / "blobs.onnx", min_intensity)
    is_go, checks = run_preflight(agent, "--model-wait-s", 3)
    assert (is_go, checks["disk"]["result"]) == (False, "go")
    assert "--model-wait-s" in checks[check_name]["remedy"]


NOW_UTC_S, ROLLOVER_S = 1_800_000_000, 1024 * 7 * 86_400


@pytest.mark.parametrize(
    ("system_offset_s", "gps_offset_s", "expected_result", "is_rollover", "expected_command"),
    [
        (0, 2, "go", False, ""),
        (0, -ROLLOVER_S + 2, "caution", True, ""),
        (0, -2 * ROLLOVER_S, "caution", True, ""),
        (0, ROLLOVER_S, "caution", True, ""),
        (-3600, -ROLLOVER_S, "no-go", True, ""),
        (-ROLLOVER_S, -ROLLOVER_S, "no-go", True, ""),  # the clock was set from the receiver
        (-NOW_UTC_S, -ROLLOVER_S, "no-go", True, ""),
        (3600, 0, "no-go", False, ""),
        (-3600, 0, "no-go", False, "+3600seconds"),
        (-ROLLOVER_S, 0, "no-go", False, f"+{ROLLOVER_S}seconds"),
    ],
)
def test_clock_check_names_receiver_and_never_sets_clock_back(
    system_offset_s, gps_offset_s, expected_result, is_rollover, expected_command
):
    check = board_checks.check_clock(NOW_UTC_S + system_offset_s, NOW_UTC_S + gps_offset_s, "the receiver")
    assert (check.result, "week rollover" in check.finding) == (expected_result, is_rollover)
    assert ("the receiver" in check.finding) == (expected_result != "go")
    assert check.remedy.partition("--set=")[2] == expected_command
