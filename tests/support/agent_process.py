"""Runs the real `skytally run` as a subprocess with a minimal detector, and observes its MQTT messages."""

import json
import signal
import subprocess
from contextlib import suppress

import numpy as np
import paho.mqtt.client as mqtt

from skytally.common.errors import InputError
from skytally.flightlog.directory import list_flights
from skytally.flightlog.reader import read_records
from support.external_services import SKYTALLY_COMMAND, omit_overridden, wait_until
from support.graphs import draw_blobs, write_blob_detector

DRONE_NAME = "kestrel"
NADIR_CAMERA_OPTIONS = ["--hfov-deg", 60, "--mount-pitch-deg", -90]


class BlobScene:
    """A frame generator that draws the current `blobs`, plus noise so that frames never look frozen."""

    def __init__(self):
        self.blobs = []

    def __call__(self, frame_number):
        image = draw_blobs(self.blobs)
        image[-8:, -8:] = np.random.default_rng(frame_number).integers(0, 36, (8, 8, 1))
        return image


class AgentProcess:
    """A context manager for an agent process. After `kill()` or `stop()`, `start()` restarts it."""

    def __init__(self, directory, source, *options, env=None, program=SKYTALLY_COMMAND):
        self.log_dir = directory / "flights"
        self.stderr_path = directory / "stderr.txt"
        model = write_blob_detector(directory / "blobs.onnx")
        arguments = ["--source", source, "--model", model, "--threshold", 0.5, "--drone", DRONE_NAME]
        self.arguments = [
            *map(str, [*omit_overridden([*arguments, "--log-dir", self.log_dir], options), *options])
        ]
        self._command, self._env = [*program, "run", *self.arguments, "--json"], env

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.stderr_path.open("a") as stderr:
            self.process = subprocess.Popen(
                self._command, stdout=subprocess.PIPE, stderr=stderr, env=self._env
            )

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def stop(self):
        """Send SIGTERM, as systemd does, and return the run's JSON output."""
        self.process.send_signal(signal.SIGTERM)
        stdout, _ = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.stderr_path.read_text()
        return json.loads(stdout)

    def list_flight_directories(self):
        return list_flights(self.log_dir)

    def read_logged_records(self, record_type=object, /, **fields):
        """Return the records on disk, from all flights, that have `record_type` and match `fields`."""
        matching_records = []
        for directory in self.list_flight_directories():
            with suppress(InputError):  # the flight header may not be written yet
                matching_records += [
                    record for record in read_records(directory) if isinstance(record, record_type)
                ]
        return [
            record
            for record in matching_records
            if all(getattr(record, name) == value for name, value in fields.items())
        ]

    def wait_for_records(self, record_type, min_count=1, /, **fields):
        """Return the matching records once at least `min_count` are on disk."""

        def poll_records():
            assert self.process.poll() is None, self.stderr_path.read_text()
            matching_records = self.read_logged_records(record_type, **fields)
            return matching_records if len(matching_records) >= min_count else None

        return wait_until(poll_records)


class MqttSubscriber:
    """Receives every message that a drone publishes, and reconnects after a broker restart."""

    def __init__(self, port):
        self.messages = []
        self._subscribed = False
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self.client.on_connect = lambda client, *_: client.subscribe("skytally/#")
        self.client.on_subscribe = lambda *_: setattr(self, "_subscribed", True)
        self.client.on_message = lambda _client, _data, message: self.messages.append(message)
        self.client.reconnect_delay_set(0.1, 0.5)
        self.client.connect("127.0.0.1", port)

    def __enter__(self):
        self.client.loop_start()
        wait_until(lambda: self._subscribed)
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()

    def get_payloads(self, topic_suffix):
        return [
            json.loads(message.payload)
            for message in self.messages
            if message.topic.endswith(f"/{topic_suffix}")
        ]

    def get_latest_payload(self, topic_suffix):
        return next(reversed(self.get_payloads(topic_suffix)), {})

    def get_health(self):
        return self.get_latest_payload("status").get("health") or {}

    def get_finds(self):
        records = [payload["record"] for payload in self.get_payloads("record")]
        return [record for record in records if record["type"] == "find"]

    def publish_message(self, topic_suffix, payload):
        text = payload if isinstance(payload, bytes) else json.dumps(payload)
        self.client.publish(f"skytally/{DRONE_NAME}/{topic_suffix}", text)
