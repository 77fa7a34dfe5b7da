"""Drives the on-board flight session frame by frame, without a camera thread or a link."""

from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from skytally.camera.source import CapturedFrame
from skytally.detector.settings import DetectorSettings
from skytally.flightlog.reader import read_records
from skytally.flightlog.writer import FlightLogWriter
from skytally.onboard.flight_log import RecordDispatcher
from skytally.onboard.flight_session import FlightSession
from skytally.onboard.ground_truth import SimulatedGroundTruth
from skytally.onboard.run_context import RunContext
from skytally.onboard.settings import RunSettings
from support.flights import CALIBRATION, make_header

REQUIRED_RECALL = 0.7072
"""The starter's requirement for people."""
FRAME_INTERVAL_S = 0.5


def make_search_header(threshold, flight_id="flight-1", false_positive_limit=100.0, **overrides):
    """Return the header of a search for people. By default, false positives cannot affect the verdict."""
    person = replace(
        CALIBRATION.classes["person"],
        threshold=threshold,
        required_recall=REQUIRED_RECALL,
        max_false_positives_per_frame=false_positive_limit,
    )
    calibration = replace(CALIBRATION, classes={"person": person})
    return make_header(flight_id, thresholds=[threshold], calibration=calibration, **overrides)


class SessionDriver:
    """One flight, logged in `directory`. With `crew=True`, the caller labels the picks."""

    def __init__(
        self,
        directory,
        detector,
        threshold,
        *,
        flight_id="flight-1",
        live=False,
        lens=None,
        autopilot=None,
        false_positive_limit=100.0,
        **settings,
    ):
        run_settings = RunSettings(
            source="", detector=DetectorSettings(model=""), log_dir=directory, **settings
        )
        self.header = make_search_header(threshold, flight_id, false_positive_limit, lens=lens)
        ground_truth = None if run_settings.crew else SimulatedGroundTruth()
        source = SimpleNamespace(live=live, length=None)
        context = RunContext(run_settings, source, detector, ground_truth, self.header)
        self.log = FlightLogWriter.create(directory, self.header, Ed25519PrivateKey.generate(), live=live)
        self.session = FlightSession(context, RecordDispatcher(self.log, None), autopilot)
        self.frame_count = 0
        self._detector = detector
        self._start_s = self.log.started_s if live else 0.0

    def add_frame(self, image, truth=(), pose=None):
        """Detect and process the next frame."""
        self.frame_count += 1
        captured_s = self._start_s + self.frame_count * FRAME_INTERVAL_S
        capture = CapturedFrame(image, self.frame_count, captured_s, pose=pose, truth=list(truth))
        self.session.process_frame(capture, self._detector.detect(image))

    def compute_summary(self):
        return self.session.dispatcher.evaluator.compute_summary()

    def land(self):
        """End the flight, and return its final summary."""
        self.session.close()
        return self.session.dispatcher.seal("landed")

    def read_records(self, record_type=object):
        """Return the records of `record_type` in the log. Call after `land`."""
        return [record for record in read_records(self.log.directory) if isinstance(record, record_type)]
