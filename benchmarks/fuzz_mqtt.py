"""Fuzz the station and a drone with mutated MQTT messages, which they must accept or reject cleanly.

The messages of a short flight are recorded, then replayed with bytes or values changed. After each replay to
the station, a spot check is labelled, the page's views are built, and the station restarts from its database.
"""

import argparse
import json
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.ground import views
from skytally.ground.annotation_service import AnnotationService
from skytally.ground.database import StationDatabase
from skytally.ground.mqtt_service import MqttService
from skytally.ground.state import StationState
from skytally.link.connection import IncomingMessage, MqttConnection
from skytally.link.heartbeat import StatusHeartbeat
from skytally.link.protocol import DRONE_MESSAGE_KINDS, InvalidMessageError, encode_message, split_topic
from skytally.link.publisher import MessagePublisher
from skytally.link.settings import LinkSettings
from skytally.link.transfer import encode_record_message
from skytally.schema.records import EndRecord
from support.agent_process import MqttSubscriber
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import make_ground_truth

EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    7,
    1 << 31,
    1 << 63,
    1 << 70,
    0.5,
    -1e308,
    1e308,
    1e-320,
    "",
    " ",
    "../x",
]
EDGE_CASE_VALUES += ["\ud800", "\x00", "<b>", "ก" * 300, [], [[]], [0], [[1, 2]], {}, {"": {}}]
UNCONNECTED_LINK = LinkSettings("mqtt://127.0.0.1")


def record_flight(directory):
    """Run a short flight against a station. Return the drone and the messages sent in both directions."""
    with (
        make_station(directory / "station") as station,
        MqttSubscriber(int(station.broker_url.split(":")[-1])) as subscriber,
    ):
        page = PageClient(station.url)
        with FakeDrone(directory / "log", station.broker_url) as drone:
            for _ in range(4):
                drone.add_spot_check()
            drone.add_find()
            drone.add_track_point(0)
            wait_until(lambda: page.get_flight().get("checks_waiting") == 4)
            page.submit_label(page.lease_spot_check(), make_ground_truth(4))
            page.submit_review(page.get_alerts()[0], "confirmed")
            wait_until(lambda: not page.get_flight()["answers_unlogged"])
            received = [
                IncomingMessage(*split_topic(message.topic), message.payload, False)
                for message in subscriber.messages
            ]
    # The link may send the end record in chunks, of which only the header lines would be mutated.
    return drone, [
        *received,
        IncomingMessage(
            "heron", "record", encode_record_message("flight-1", *drone.read_logged_records(EndRecord)), False
        ),
    ]


def iterate_elements(value):
    """Yield (container, key) for every element nested in the JSON `value`."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iterate_elements(value[key])


def mutate_payload(payload, rng):
    """Return `payload` with random bytes changed, or with one JSON element replaced or deleted."""
    if rng.random() < 0.15:
        offset = rng.randrange(len(payload))
        return (
            payload[:offset] + rng.randbytes(rng.randrange(3)) + payload[offset + rng.choice([0, 1, 1000]) :]
        )
    line, newline, attachment = payload.partition(b"\n")
    tree = json.loads(line)
    container, key = rng.choice(list(iterate_elements(tree)))
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = rng.choice(EDGE_CASE_VALUES)
    return json.dumps(tree).encode() + newline + attachment


def replay_to_station(messages, directory):
    """Pass `messages` to a new station, then restart it. Return the number of rejected messages."""
    rejection_count = 0
    for batch in (messages, []):
        with closing(StationDatabase(directory)) as database:
            state = StationState(database)
            mqtt_service, annotation_service = (
                MqttService(state, UNCONNECTED_LINK),
                AnnotationService(state, lambda: None),
            )
            mqtt_service.process_batch(batch, time.monotonic())
            if spot_check := annotation_service.lease_spot_check("spotter"):
                encode_message(views.build_spot_check_view(state.flights[spot_check.flight], spot_check))
                with suppress(InvalidMessageError):
                    annotation_service.submit_label(
                        spot_check, make_ground_truth(spot_check.frame), "spotter"
                    )
            mqtt_service.process_batch([], time.monotonic())
            encode_message(
                [
                    views.build_updates(state, views.UpdateCursor(), 0.0),
                    *(views.build_history(flight, None) for flight in state.flights.values()),
                ]
            )
            assert not mqtt_service.unexpected_error and not database.fault_message, (
                mqtt_service.unexpected_error + database.fault_message
            )
            rejection_count += state.rejection_count
    return rejection_count


def replay_to_drone(messages, drone):
    """Pass `messages` to a new publisher for `drone`'s log. Return the number of rejected messages."""
    heartbeat = StatusHeartbeat("heron", 0.0)
    heartbeat.status_seq = 100
    publisher = MessagePublisher(
        MqttConnection(UNCONNECTED_LINK, "heron", []), heartbeat, drone.log.directory.parent, 1000, print
    )
    publisher.attach_flight(drone.log)
    evaluator, rejection_count = OnlineEvaluator(drone.log.flight), 0
    for record in drone.frame_records:
        evaluator.add_record(record)
    for message in messages:
        try:
            if annotation := publisher.handle_message(message, 0.0):
                evaluator.add_record(annotation)
        except InvalidMessageError:
            rejection_count += 1
    encode_message(evaluator.compute_summary())
    return rejection_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)  # an overflow would corrupt a metric
    rng, counts, tracebacks = random.Random(arguments.seed), Counter(), Counter()
    with tempfile.TemporaryDirectory() as temp_directory:
        drone, recorded = record_flight(Path(temp_directory))
        drone.frame_records = [
            record for record in drone.read_logged_records(object) if hasattr(record, "candidates")
        ]
        deadline_s = time.monotonic() + (10 if arguments.quick else 150)
        while time.monotonic() < deadline_s:
            receiver = rng.choice(["station", "drone"])
            inbound = [
                message
                for message in recorded
                if (message.kind in DRONE_MESSAGE_KINDS) == (receiver == "station")
            ]
            mutated_indices = set(
                rng.choices(range(len(inbound)), [message.body.count(b'":') for message in inbound], k=4)
            )
            messages = [
                message._replace(body=mutate_payload(message.body, rng))
                if index in mutated_indices
                else message
                for index, message in enumerate(inbound)
            ]
            counts[receiver, "mutated"] += len(mutated_indices)
            try:
                with tempfile.TemporaryDirectory(dir=temp_directory) as directory:
                    rejection_count = (
                        replay_to_station(messages, Path(directory))
                        if receiver == "station"
                        else replay_to_drone(messages, drone)
                    )
                counts[receiver, "rejected"] += rejection_count
            except Exception:
                counts[receiver, "failed"] += 1
                tracebacks[traceback.format_exc(-3)] += 1
    print("| receiver | mutated messages | rejected | failed |\n|---|---|---|---|")
    for receiver in ("station", "drone"):
        print(
            f"| {receiver} | "
            + " | ".join(str(counts[receiver, outcome]) for outcome in ("mutated", "rejected", "failed"))
            + " |"
        )
    sys.exit("\n".join(tracebacks) or 0)


if __name__ == "__main__":
    main()
