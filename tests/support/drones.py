"""Test doubles for both ends of the link: a drone without a camera, and an HTTP client for the station."""

import json
import random
import subprocess
import threading
import time
from contextlib import ExitStack, closing, suppress

import httpx

from skytally.flightlog.reader import read_records
from skytally.flightlog.writer import FlightLogWriter
from skytally.ground.database import StationDatabase
from skytally.ground.settings import StationSettings
from skytally.ground.station import Station
from skytally.link.settings import LinkSettings
from skytally.link.uplink import Uplink
from skytally.onboard.flight_log import RecordDispatcher
from skytally.schema.pose import Attitude, CameraModel, GeoPosition, Pose
from skytally.schema.records import (
    Find,
    Frame,
    Label,
    ReferencePass,
    Review,
    SpotCheckRequest,
    SummaryRecord,
    TrackPoint,
)
from skytally.schema.summary import Health
from support.agent_process import AgentProcess, BlobScene
from support.camera_server import CameraServer
from support.external_services import SKYTALLY_COMMAND, find_free_port, wait_until
from support.flights import (
    FRAME_SIZE,
    SIGNING_KEY,
    make_candidates,
    make_false_positives,
    make_ground_truth,
    make_header,
    make_jpeg,
)
from support.lossy_proxy import LossyTcpProxy

NETWORK_HOST = "127.0.0.2"
"""A loopback address that the `simulated_network` fixture makes the station treat as a network's."""
HEALTHY = Health(camera="seeing", detector="running", frames_per_s=10.0, frame_age_ms=80)
POSE = Pose(47.0, 8.0, 60.0, Attitude(0.0))


def make_station(directory, broker_url=None, **settings):
    """Return an unstarted station on free ports, with an embedded broker unless `broker_url` is set."""
    link = broker_url and LinkSettings(broker_url)
    return Station(StationSettings(directory, **{"port": 0, "broker_port": 0, "link": link} | settings))


class FakeDrone:
    """The agent's real log, evaluator and link, with records from the test. Use as a context manager."""

    def __init__(
        self,
        log_dir,
        link,
        name="heron",
        flight_id="flight-1",
        summary_interval_s=0.25,
        key=SIGNING_KEY,
        **header_overrides,
    ):
        self.uplink = Uplink(LinkSettings(link) if isinstance(link, str) else link, name, log_dir)
        flight = make_header(flight_id, drone=name, lens=CameraModel(60.0), **header_overrides)
        self.log = FlightLogWriter.create(log_dir, flight, key)
        self.dispatcher = RecordDispatcher(self.log, self.uplink)
        self.health = HEALTHY
        self.frame_count = self.find_count = 0
        self._summary_interval_s = summary_interval_s
        self._lock = threading.RLock()
        self._landed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self.uplink.update_health(self.health)
        self.uplink.start()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.land()
        self.uplink.close(0.5)

    def add_record(self, record):
        with self._lock:
            self.dispatcher.dispatch_record(record)
        return record

    def add_spot_check(self, image=None, detections=None, **frame_fields):
        """Log a spot check and return its frame number.

        By default the frame has two people, and every third frame has one false negative.
        """
        with self._lock:
            number = self.frame_count = self.frame_count + 1
            at_s = time.monotonic() - self.log.started_s
            frame = {
                "frame": number,
                "at_s": at_s,
                "size": FRAME_SIZE,
                "candidates": make_candidates(number) if detections is None else detections,
                "pose": POSE,
                **frame_fields,
            }
            self.add_record(Frame(chance=1.0, **frame))
            self.add_record(SpotCheckRequest(chance=1.0, picture=f"check-{number}.jpg", **frame))
            self.dispatcher.dispatch_image(f"check-{number}.jpg", image or make_jpeg(number))
        return number

    def add_reference_pass(self, pick_count):
        """Log a whole reference pass with the default frames of `add_spot_check`, and return its picks."""
        self.add_record(ReferencePass(number=1, action="start"))
        frame_numbers = [self.add_spot_check(reference_pass=1) for _ in range(pick_count)]
        self.add_record(ReferencePass(number=1, action="end"))
        return frame_numbers

    def add_labelled_frames(self, frame_count, false_positive_count=0, has_missed_people=False):
        """Log labelled spot checks in which the detector finds no person."""
        for _ in range(frame_count):
            with self._lock:
                number = self.add_spot_check(detections=make_false_positives(false_positive_count))
                self.add_record(
                    Label(
                        frame=number, marks=make_ground_truth(number) if has_missed_people else [], by="crew"
                    )
                )

    def add_find(self, name="person", score=0.9):
        """Log a find with its crop, and return its number."""
        with self._lock:
            number = self.find_count = self.find_count + 1
            position, crop = GeoPosition(47.0 + number * 1e-4, 8.0, 6.0), f"find-{number}.jpg"
            self.add_record(
                Find(
                    find=number,
                    name=name,
                    score=score,
                    frame=1,
                    xyxy=(1, 2, 11, 22),
                    place=position,
                    picture=crop,
                )
            )
            self.dispatcher.dispatch_image(crop, make_jpeg(number))
        return number

    def add_track_point(self, index):
        lat = 47.0 + index * 1e-4
        footprint = [(lat - 2e-4, 7.9997), (lat + 2e-4, 7.9997), (lat + 2e-4, 8.0003), (lat - 2e-4, 8.0003)]
        self.add_record(TrackPoint(lat_deg=lat, lon_deg=8.0, height_m=60.0, seen=footprint))

    def get_summary(self):
        with self._lock:
            return self.dispatcher.evaluator.compute_summary()

    def read_logged_records(self, record_class):
        return [record for record in read_records(self.log.directory) if isinstance(record, record_class)]

    def land(self):
        if not self._landed.is_set():
            self._landed.set()
            self._thread.join()
            self.dispatcher.seal("landed")

    def _run(self):
        while not self._landed.wait(self._summary_interval_s):
            with self._lock:
                while not self.uplink.inbox.empty():
                    self.add_record(self.uplink.inbox.get())
                self.add_record(SummaryRecord(summary=self.get_summary(), health=self.health))
            self.uplink.update_health(self.health)


class PageClient:
    """Sends the same HTTP requests as the crew's page."""

    def __init__(self, url, client_id="spotter"):
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60, headers={"connection": "close"})
        self.client_id = client_id

    def get_updates(self, **cursor):
        return self.http.get("/api/news", params=cursor).raise_for_status().json()

    def get_alerts(self):
        return self.get_updates()["alerts"]

    def get_drone(self):
        return next(iter(self.get_updates()["drones"]), {})

    def get_flight(self):
        return next(reversed(self.get_updates()["flights"]), {})

    def get_metrics(self):
        return self.get_flight().get("figures") or {}

    def post(self, path, **fields):
        return self.http.post(f"/api/{path}", json={"who": self.client_id, **fields})

    def lease_spot_check(self):
        return self.post("take").json()

    def submit_label(self, check, label_boxes):
        boxes = label_boxes and [
            {"xyxy": label_box.xyxy, "name": label_box.name} for label_box in label_boxes
        ]
        return self.post("label", flight=check["flight"], frame=check["frame"], marks=boxes)

    def submit_review(self, alert, decision):
        return self.post("review", flight=alert["flight"], number=alert["number"], answer=decision)


class StationProcess:
    """`skytally ground` in its own process, which restarts on the same ports after `kill()`."""

    def __init__(self, directory, broker_url=None):
        broker = ["--broker", broker_url] if broker_url else ["--broker-port", find_free_port()]
        self._options = [*map(str, ["--station-dir", directory, "--port", find_free_port(), *broker])]

    def start(self):
        self.process = subprocess.Popen(
            [*SKYTALLY_COMMAND, "ground", *self._options, "--json"], stdout=subprocess.PIPE
        )
        with self.process.stdout as stdout:
            self.startup_info = json.loads(stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.wait()


class LinkFaultScenario:
    """The real agent and station as processes. The link is down half of the time, while the crew annotates.

    Each round kills and restarts the station, the agent, and Mosquitto if that is the broker.
    """

    def __init__(self, directory, mosquitto=None, seed=0, phase_s=1.5):
        self._directory, self._mosquitto, self._phase_s = directory, mosquitto, phase_s
        self._random = random.Random(seed)
        self.labelled, self.reviewed = set(), set()
        """The frame and alert numbers of the annotations that the station accepted."""
        self.down_s = self.up_s = 0.0
        self.kill_count = 0

    def run(self, rounds):
        with ExitStack() as stack:
            self._view = BlobScene()
            camera = stack.enter_context(CameraServer(self._view, 10))
            self._station = StationProcess(
                self._directory / "station", self._mosquitto and self._mosquitto.url
            )
            self._station.start()
            stack.callback(self._station.kill)
            self._page = PageClient(self._station.startup_info["page"])
            self._proxy = stack.enter_context(LossyTcpProxy(self._station.startup_info["broker"], 512, 0.05))
            options = ("--broker", self._proxy.url, "--checks-per-minute", 120)
            self._agent = stack.enter_context(AgentProcess(self._directory, camera.url, *options))
            self._annotate_until(lambda: self.labelled and self.reviewed)
            for _ in range(rounds):
                self._run_round()
            self._drain_and_collect()
        return self

    def _run_round(self):
        targets = [(self._station.kill, self._station.start), (self._agent.kill, self._agent.start)]
        targets += [(self._mosquitto.stop, self._mosquitto.start)] if self._mosquitto else []
        for kill, start in self._random.sample(targets, len(targets)):
            self.up_s += self._annotate_for(self._phase_s * self._random.uniform(0.8, 1.2))
            kill()
            self.kill_count += 1
            self._random.choice([self._proxy.drop_connections, self._proxy.stall_traffic])()
            start_s = time.monotonic()
            start()
            self.down_s += time.monotonic() - start_s
            self.down_s += self._annotate_for(self.up_s - self.down_s)
            self._proxy.restore_traffic()
            self.up_s += self._annotate_for(self.down_s - self.up_s)

    def _annotate_for(self, duration_s):
        start_s = time.monotonic()
        self._annotate_until(lambda: time.monotonic() - start_s >= duration_s)
        return time.monotonic() - start_s

    def _annotate_until(self, condition):
        def annotate_once():
            assert self._agent.process.poll() is None, self._agent.stderr_path.read_text()
            self._view.blobs = [(self._random.randrange(8, 104), self._random.randrange(8, 96), 0.9)]
            with suppress(StopIteration):
                alert = next(alert for alert in self._page.get_alerts() if not alert["answer"])
                self._page.submit_review(alert, "confirmed").raise_for_status()
                self.reviewed.add(alert["number"])
            if check := self._page.lease_spot_check():
                self._page.submit_label(check, []).raise_for_status()
                self.labelled.add(check["frame"])
            time.sleep(0.2)  # the crew's response time
            return condition()

        wait_until(annotate_once)

    def _drain_and_collect(self):
        """Wait for a new spot check from the restarted agent and for all deliveries, then collect results."""
        latest_frame = max(self.labelled)
        self._annotate_until(lambda: max(self.labelled) > latest_frame)
        self._view.blobs = []
        wait_until(lambda: not self._page.get_flight()["answers_unlogged"])
        logged = {find.find for find in self._agent.read_logged_records(Find)}
        wait_until(lambda: logged <= {alert["number"] for alert in self._page.get_alerts()})
        self.alert_numbers = [alert["number"] for alert in self._page.get_alerts()]
        self.summary = self._agent.stop()
        self._station.kill()
        with closing(StationDatabase(self._directory / "station")) as database:
            rejected = [entry.annotation for entry in database.read_submissions(1) if entry.rejection_reason]
        self.rejected_frames = {annotation.frame for annotation in rejected if isinstance(annotation, Label)}
        """Frames that were transmitted in the second before a kill and never reached the drone's disk."""
        self.logged_frames = {frame.frame for frame in self._agent.read_logged_records(Frame)}
        self.flights = self._agent.list_flight_directories()
        self.logged_finds = logged
        self.logged_labels = [label.frame for label in self._agent.read_logged_records(Label)]
        self.logged_reviews = [review.find for review in self._agent.read_logged_records(Review)]
