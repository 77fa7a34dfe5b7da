"""Kill the agent at random times. Measure the data loss, and check that the flight resumes and audits.

The agent is a real process that reads a loopback camera. Labels arrive through Mosquitto several times per
second. Exits with 1 if more than one second of records, or any acknowledged label, is lost.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from pathlib import Path

from skytally.common import clock
from skytally.flightlog.reader import read_log_tail
from skytally.schema.records import LEG_SPAN, Label, ResumeRecord
from support.agent_process import AgentProcess, BlobScene, MqttSubscriber
from support.camera_server import CameraServer
from support.external_services import MosquittoBroker, run_skytally, wait_until


def read_latest_leg(agent):
    """Return the index of the last leg on disk, or -1 if there is none."""
    tails = [read_log_tail(directory) for directory in agent.list_flight_directories()]
    return tails[0].batch.last_seq // LEG_SPAN if tails and tails[0] else -1


def kill_repeatedly(kill_count, agent, subscriber):
    """Kill and restart `agent` `kill_count` times, yielding the seconds of records lost each time.

    Only odd legs receive labels, because a label triggers an early sync.
    """
    rng, label_ids = random.Random(0), itertools.count()
    for leg in range(kill_count):
        wait_until(lambda leg=leg: read_latest_leg(agent) == leg)
        kill_at_s = time.monotonic() + rng.uniform(0, 2)
        while (remaining_s := kill_at_s - time.monotonic()) > 0:
            if leg % 2:
                label = {
                    "flight_id": "f",
                    "id": str(next(label_ids)),
                    "frame": leg * LEG_SPAN + 2,
                    "marks": [],
                }
                subscriber.publish_message("label", label)
            time.sleep(min(remaining_s, 0.2))
        killed_utc_s = clock.get_utc_s()
        agent.kill()
        yield killed_utc_s - read_log_tail(*agent.list_flight_directories()).utc_s
        if leg + 1 == kill_count:
            assert audit_integrity(agent) == "unsealed"
        agent.start()


def audit_integrity(agent):
    result = run_skytally("audit", *agent.list_flight_directories(), "--json")
    return json.loads(result.stdout)["integrity"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="kill the agent 6 times instead of 200")
    kill_count = 6 if parser.parse_args().quick else 200
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        CameraServer(BlobScene(), frames_per_s=30) as camera,
    ):
        broker = MosquittoBroker(Path(temp_directory))
        broker.start()
        options = ["--broker", broker.url, "--flight-id", "f"]
        try:
            with (
                MqttSubscriber(broker.port) as subscriber,
                AgentProcess(Path(temp_directory), camera.url, *options) as agent,
            ):
                max_lost_s = max(kill_repeatedly(kill_count, agent, subscriber))
                wait_until(lambda: read_latest_leg(agent) == kill_count)
                sigterm_s = time.monotonic()
                agent.stop()
                seal_s = time.monotonic() - sigterm_s
        finally:
            broker.stop()
        acknowledged = {label_id for ack in subscriber.get_payloads("taken") for label_id in ack["logged"]}
        lost_labels = acknowledged - {label.id for label in agent.read_logged_records(Label)}
        rows = {
            "kills": kill_count,
            "resumed as the same flight": len(agent.read_logged_records(ResumeRecord)),
            "max data loss per kill": f"{max_lost_s:.2f} s",
            "acknowledged labels lost": f"{len(lost_labels)} of {len(acknowledged)}",
            "SIGTERM to exit, sealed": f"{seal_s:.2f} s",
            "final audit": audit_integrity(agent),
        }
    print("| measure | result |\n|---|---|")
    for name, value in rows.items():
        print(f"| {name} | {value} |")
    raise SystemExit(bool(lost_labels) or max_lost_s > 1)


if __name__ == "__main__":
    main()
