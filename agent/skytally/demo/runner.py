"""`skytally demo`: the real agent processes a simulated flight and publishes to a real broker and station."""

import sys
from collections.abc import Callable
from pathlib import Path

from skytally.audit.result import AuditResult
from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.common.errors import CheckFailedError
from skytally.coverage.result import CoverageResult
from skytally.demo.crew import SimulatedCrew
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.flightlog.keys import get_public_key_hex, load_or_create_key
from skytally.flightlog.reader import read_flight_header
from skytally.ground.station import Station
from skytally.link.settings import LinkSettings
from skytally.onboard.agent import FlightResult
from skytally.onboard.runner import RunObserver, run_agent
from skytally.onboard.settings import SIMULATOR_SOURCE, RunSettings
from skytally.sim.flight import SimulatedFlight
from skytally.upload.runner import upload_flights

FRAME_COUNTS = {"dense": 1800, "search": 3600}
"""The default length of each scenario."""
# These compress a long search with two spot checks a minute into a minute or two.
CHECKS_PER_MINUTE = 180.0
WINDOW_S = 20.0
BANDWIDTH_KBIT_S = 20_000.0
MIN_POD = 0.7
"""The POD that the search manager asks for: about the recall that the starter model is required to have."""
THREAD_SWITCH_INTERVAL_S = 0.0005
"""The agent and the station share one interpreter. At the default 5 ms, each thread that returns from disk,
network or numpy calls waits that long for the GIL, and a healthy disk is reported as stalled."""


class DemoRunner:
    """Runs, uploads and audits one simulated flight of `scenario`."""

    def __init__(
        self, station: Station, output_directory: Path, seed: int, frame_count: int, scenario: str
    ) -> None:
        self.report_path = output_directory / "report.html"
        self.coverage_paths = [output_directory / "debrief.html", output_directory / "gaps.geojson"]
        self._station = station
        station.coverage.plans.set_min_pod(MIN_POD)
        self._crew_simulator = SimulatedFlight(seed, frame_count, scenario=scenario)
        """A second instance of the agent's simulated flight, for the crew's ground truth."""
        self._settings = RunSettings(
            source=SIMULATOR_SOURCE,
            detector=DetectorSettings(model=STARTER),
            seed=seed,
            sim_frames=frame_count,
            sim_scenario=scenario,
            paced=True,
            crew=True,
            checks_per_minute=CHECKS_PER_MINUTE,
            window_s=WINDOW_S,
            drone="demo",
            log_dir=output_directory / "flights",
            key=output_directory / "drone.key",
            link=LinkSettings(station.broker_url, bandwidth_kbit_s=BANDWIDTH_KBIT_S),
        )

    def run_flight(self, is_stop_requested: Callable[[], bool], observer: RunObserver) -> FlightResult:
        """Run the agent and the simulated crew until the flight ends or `is_stop_requested` returns True."""
        sys.setswitchinterval(THREAD_SWITCH_INTERVAL_S)
        with SimulatedCrew(self._station, self._crew_simulator, self._settings.sim_scenario == "search"):
            return run_agent(self._settings, is_stop_requested, observer)[-1]

    def upload_and_audit(self, flight: FlightResult) -> AuditResult:
        """Upload `flight` and audit the station's copy. Raise CheckFailedError if the upload fails."""
        station, settings, flight_id = self._station, self._settings, flight.directory.name
        for result in upload_flights(settings.log_dir, station.url, station.token):
            if result.flight == flight_id and not result.is_complete:
                raise CheckFailedError(f"the upload of flight {flight_id} failed: {result.reason}")
        directory = station.flights_dir / flight_id
        audit_settings = AuditSettings(
            trusted_keys=frozenset([get_public_key_hex(load_or_create_key(settings.key))])
        )
        evidence = station.build_evidence(read_flight_header(directory))
        return audit_flight(directory, audit_settings, evidence, self.report_path)

    def compute_coverage(self, flight: FlightResult) -> CoverageResult:
        """Run `coverage` on the station's copy of `flight`, and write `coverage_paths`."""
        from skytally.coverage.runner import CoverageSettings, run_coverage  # GDAL would delay the take-off

        directory = self._station.flights_dir / flight.directory.name
        settings = CoverageSettings(
            segments_path=self._station.settings.segments,
            min_pod=self._station.coverage.plans.get_plan().min_pod,
            output_paths=self.coverage_paths,
        )
        evidence = self._station.build_evidence(read_flight_header(directory))
        return run_coverage([directory], settings, StationEvidenceSource(evidence))
