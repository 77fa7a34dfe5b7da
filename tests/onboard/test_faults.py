"""Detection and alerts continue after a component fails, and the fault is reported to the crew."""

import json
import sys
from contextlib import ExitStack

import pytest

from skytally.schema.records import Event, Find, Frame
from support.agent_process import AgentProcess, MqttSubscriber
from support.external_services import ROOT, run_skytally, wait_until
from support.fake_autopilot import FakeSerialAutopilot


@pytest.fixture
def inject_fault(tmp_path):
    def write_command(text):
        (tmp_path / "fault_command.tmp").write_text(text)
        (tmp_path / "fault_command.tmp").replace(tmp_path / "fault_command")

    write_command("")
    return write_command


@pytest.fixture
def running_agent(camera, mosquitto, inject_fault, tmp_path):
    """Yield an armed agent with a camera, an autopilot and a broker, and a subscriber to its messages."""
    program = [
        sys.executable,
        "-c",
        (ROOT / "tests/support/fault_injection.py").read_text(),
        tmp_path / "fault_command",
    ]
    with ExitStack() as stack:
        autopilot = stack.enter_context(FakeSerialAutopilot(tmp_path, armed=True))
        subscriber = stack.enter_context(MqttSubscriber(mosquitto.port))
        options = ["--broker", mosquitto.url, "--autopilot", autopilot.path]
        agent = stack.enter_context(AgentProcess(tmp_path, camera.url, *options, program=program))
        agent.wait_for_records(Frame)
        yield agent, subscriber


def get_integrity(agent):
    return json.loads(run_skytally("audit", *agent.list_flight_directories(), "--json").stdout)["integrity"]


@pytest.mark.parametrize(
    ("fault", "state"), [("full", "failing"), ("read-only", "failing"), ("stall", "stalled")]
)
def test_disk_fault_blocks_no_alert_and_loses_no_record(
    running_agent, blob_scene, inject_fault, fault, state
):
    agent, subscriber = running_agent
    inject_fault(fault)
    wait_until(lambda: subscriber.get_health().get("disk") == state)
    blob_scene.blobs = [(56, 56, 0.9)]
    wait_until(subscriber.get_finds)
    inject_fault("")
    agent.wait_for_records(Find)
    agent.wait_for_records(Event, kind="disk", text=state)
    assert agent.stop()["frames"] == len(agent.read_logged_records(Frame))
    assert get_integrity(agent) == "sealed"


def test_record_times_stay_monotonic_when_wall_clock_steps(running_agent, inject_fault):
    agent, _ = running_agent
    start_s = agent.read_logged_records(Frame)[0].utc_s
    for step_s in (-86_400, 86_400):
        inject_fault(f"clock {step_s}")
        wait_until(
            lambda step_s=step_s: abs(agent.read_logged_records(Frame)[-1].utc_s - start_s - step_s) < 3600
        )
    agent.stop()
    times_s = [record.t_s for record in agent.read_logged_records()]
    assert times_s == sorted(times_s)
    assert times_s[-1] < 3600
    assert get_integrity(agent) == "sealed"


@pytest.mark.parametrize("thread_name", ["detector", "camera", "autopilot", "link", "mqtt", "flight log"])
def test_thread_death_is_reported_as_fault(running_agent, inject_fault, thread_name):
    agent, subscriber = running_agent
    inject_fault(f"kill {thread_name}")

    def is_fault_reported():
        logged_faults = [event.text for event in agent.read_logged_records(Event, kind="fault")]
        return "InjectedFault" in str([logged_faults, subscriber.get_health().get("faults")])

    wait_until(is_fault_reported)
    assert agent.process.poll() is None
