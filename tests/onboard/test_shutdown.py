"""A stop request is honoured at any time, even if a component is blocked."""

import json
import os
import signal
import subprocess
import sys
import termios
from contextlib import suppress

import cv2
import numpy as np
import pytest

from skytally.schema.records import EndRecord, Event, Frame, SummaryRecord
from support.agent_process import AgentProcess, MqttSubscriber
from support.camera_server import CameraServer
from support.external_services import ROOT, SKYTALLY_COMMAND, run_skytally, wait_until
from support.graphs import write_blob_detector


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)


def test_signal_sets_stop_flag_when_no_thread_can_start():
    script = """
import signal, threading
from skytally.cli.signals import install_stop_flag as install_stop_flag
stop_flag = install_stop_flag()
threading.stack_size(1 << 50)
signal.raise_signal(signal.SIGTERM)
print(stop_flag.is_requested())
"""
    assert run_python(script).stdout == "True\n"


@pytest.mark.parametrize(
    ("last_statement", "exit_status"), [("pass", 0), ("sys.exit(1)", 1), ("raise InputError", 2)]
)
def test_interpreter_is_not_finalized_while_thread_is_running(last_statement, exit_status):
    script = f"""
import atexit, sys, threading
from skytally.cli.signals import exit_without_finalization
from skytally.common.errors import InputError
atexit.register(print, "finalized")
with exit_without_finalization():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    print("result")
    {last_statement}
"""
    result = run_python(script)
    assert (result.stdout, result.returncode) == ("result\n", exit_status)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_blocked_startup_exits_immediately_without_flight(tmp_path, signal_number):
    def try_open_model_fifo():
        with suppress(OSError):
            return os.open(tmp_path / "slow.onnx", os.O_WRONLY | os.O_NONBLOCK)

    os.mkfifo(tmp_path / "slow.onnx")
    with AgentProcess(tmp_path, "sim", "--model", tmp_path / "slow.onnx") as agent:
        model_fd = wait_until(try_open_model_fifo)
        agent.process.send_signal(signal_number)
        assert agent.process.wait(60) == -signal_number
        os.close(model_fd)
    assert (agent.list_flight_directories(), agent.stderr_path.read_text()) == ([], "")


def test_sigterm_during_slow_inference_stops_cleanly(tmp_path):
    """Each of the 1,936 tiles is one call of ONNX Runtime, with 100 million multiplications."""
    cv2.imwrite(str(tmp_path / "wide.png"), np.zeros((2816, 2816), np.uint8))
    model = write_blob_detector(tmp_path / "slow.onnx", size=(384, 384))
    options = ["--model", model, "--threads", 1, "--tile-px", 64, "--tile-overlap", 0]
    with AgentProcess(tmp_path, tmp_path / "wide.png", *options) as agent:
        agent.wait_for_records(SummaryRecord)
        summary = agent.stop()
    assert (summary["ended"], summary["frames"]) == ("stopped on request", 0)


def test_hung_camera_does_not_shorten_wait_for_stalled_disk(tmp_path):
    fault_command_path = tmp_path / "fault_command"
    fault_command_path.write_text("")
    program = [
        sys.executable,
        "-c",
        (ROOT / "tests/support/fault_injection.py").read_text(),
        fault_command_path,
    ]
    with CameraServer() as camera, AgentProcess(tmp_path, camera.url, program=program) as agent:
        agent.wait_for_records(Frame)
        camera.mode = "hung"
        agent.wait_for_records(Event, kind="blind")
        fault_command_path.write_text("hang")
        agent.process.terminate()
        wait_until(lambda: "waiting up to" in agent.stderr_path.read_text() or agent.process.poll() == 0)
        fault_command_path.write_text("")
        assert agent.process.wait(60) == 0
    assert (
        json.loads(run_skytally("audit", *agent.list_flight_directories(), "--json").stdout)["integrity"]
        == "sealed"
    )


def test_annotation_flood_blocks_neither_detection_nor_stop(camera, mosquitto, tmp_path):
    flood_script = """
from skytally.cli.main import main
from skytally.link.uplink import Uplink
reject = Uplink.reject_annotation
def reject_and_requeue(uplink, label, reason):
    reject(uplink, label, reason)
    uplink.inbox.put(label)
Uplink.reject_annotation = reject_and_requeue
main()
"""
    options, program = ["--broker", mosquitto.url, "--flight-id", "f"], [sys.executable, "-c", flood_script]
    label = {"flight_id": "f", "frame": 10**7, "marks": []}
    with (
        MqttSubscriber(mosquitto.port) as subscriber,
        AgentProcess(tmp_path, camera.url, *options, program=program) as agent,
    ):
        wait_until(
            lambda: (
                subscriber.publish_message("label", label)
                or subscriber.get_health().get("refused_messages", 0) > 100
            )
        )
        agent.wait_for_records(Frame, len(agent.read_logged_records(Frame)) + 10)
        agent.stop()


def test_blocked_terminal_blocks_neither_detection_nor_seal(camera, tmp_path):
    agent, (master_fd, slave_fd) = AgentProcess(tmp_path, camera.url), os.openpty()
    command, env = [*SKYTALLY_COMMAND, "run", *agent.arguments], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=slave_fd, env=env) as process:
        try:
            wait_until(agent.list_flight_directories)
            termios.tcflow(slave_fd, termios.TCOOFF)  # Ctrl-S, or a stalled SSH session
            report_count = len(agent.read_logged_records(SummaryRecord))
            wait_until(lambda: len(agent.read_logged_records(SummaryRecord)) > report_count + 2)
            process.terminate()
            wait_until(lambda: agent.read_logged_records(EndRecord))
            os.close(master_fd)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(slave_fd)
