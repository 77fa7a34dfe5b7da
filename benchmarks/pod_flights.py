"""The simulated searches of the `pod` benchmark, flown by the real agent and the starter detector."""

import json
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np

from skytally.detector.settings import DetectorSettings
from skytally.flightlog.reader import read_flight_header, read_records
from skytally.metrics.boxes import compute_iou
from skytally.onboard.agent import Agent
from skytally.onboard.maintenance import MaintenanceWorker
from skytally.onboard.run_context import open_run_context
from skytally.onboard.settings import RunSettings
from skytally.schema.records import Find, Frame
from skytally.sim.flight import SimulatedFlight
from skytally.sim.pinhole import CameraSettings
from skytally.sim.route import FlightPlan
from skytally.sim.search import REFERENCE_PASS_DURATION_S
from skytally.sim.site import FLAT_SITE, ElevationRaster, Site
from skytally.sim.survey import SurveyArea
from skytally.terrain.loader import open_terrain

CALIBRATION_PATH = Path(__file__).parent.parent / "calibration/starter.json"
HEIGHTS_M = (55, 70, 85, 100, 120, 145, 170)
FRAME_RATES = (0.25, 0.5, 1.0, 2.0)
AREA = SurveyArea(size_m=(240.0, 240.0), person_count=80)
REFERENCE_FRAME_COUNT = 18
INJECTION_INTERVAL_S = 4.0
"""That of a live camera. The default fraction of frames would give far fewer at these frame rates."""
MIN_ALERT_IOU = 0.1
"""A box that overlaps a person by this much shows them to the crew."""


@dataclass(frozen=True)
class Search:
    """The parameters of one search. Consecutive seeds cycle through the grounds, heights and frame rates."""

    seed: int
    hard_fraction: float = 0.0

    @property
    def is_steep(self):
        return (self.seed + self.seed // len(FRAME_RATES)) % 2 == 1

    @property
    def height_m(self):
        return HEIGHTS_M[self.seed % len(HEIGHTS_M)]

    @property
    def frames_per_s(self):
        return FRAME_RATES[self.seed % len(FRAME_RATES)]

    def build_plan(self):
        random = Random(self.seed)
        return FlightPlan(
            height_m=self.height_m,
            lane_spacing_m=self.height_m * random.uniform(0.45, 0.75),
            heading_deg=random.choice((0.0, 90.0)),
            camera_pitch_deg=random.choice((-60.0, -75.0, -90.0)),
        )

    def select_site(self, terrain_path):
        """Return flat ground, or a site on the steepest part of the terrain file."""
        if not self.is_steep:
            return FLAT_SITE
        grid = open_terrain(terrain_path).grids[0]
        spacing_deg = grid.lat_step_deg, grid.lon_step_deg
        raster = ElevationRaster(grid.samples, (grid.north_deg, grid.west_deg), spacing_deg)
        offset_m = (Random(f"{self.seed} {axis}").uniform(-300, 60) for axis in "xy")
        return Site(Site(raster.find_steep_position()).convert_to_lat_lon(*offset_m), raster)


class SearchSource:
    """A reference pass over the crew, then a survey of other people, whose true boxes it keeps."""

    name, simulated, live = "sim", True, False

    def __init__(self, search, terrain_path):
        site, plan = search.select_site(terrain_path), search.build_plan()
        self._reference = SimulatedFlight(
            search.seed,  # the same sensor, but another world
            REFERENCE_FRAME_COUNT,
            scenario="search",
            site=site,
            plan=FlightPlan(height_m=plan.height_m, camera_pitch_deg=plan.camera_pitch_deg),
            camera=CameraSettings(frames_per_s=REFERENCE_FRAME_COUNT / REFERENCE_PASS_DURATION_S),
        )
        self.survey = SimulatedFlight(
            search.seed,
            scenario=replace(AREA, hard_fraction=search.hard_fraction),
            site=site,
            plan=plan,
            camera=CameraSettings(frames_per_s=search.frames_per_s),
        )
        self.lens, self.length = self.survey.lens, REFERENCE_FRAME_COUNT + self.survey.length
        self.true_boxes = {}

    def __iter__(self):
        yield from self._reference
        for capture in self.survey:
            number = capture.number + REFERENCE_FRAME_COUNT
            targets = self.survey.sightings(capture.number) if capture.truth else []
            self.true_boxes[number] = {target.identity: target.mark.xyxy for target in targets}
            # The crew labels no spot check, so the people who are scored are no evidence for the recall.
            yield replace(capture, number=number, captured_s=capture.captured_s + 20.0, truth=None)

    def close(self):
        pass


def fly_search(search, terrain_path, directory):
    """Fly `search` unless `directory` already has it. Return its flight directory and its people."""
    flight_id = f"search-{search.seed}-{search.hard_fraction * 100:.0f}"
    people_path = directory / f"{flight_id}.json"
    if not people_path.exists():
        source = SearchSource(search, terrain_path)
        settings = RunSettings(
            source="sim",
            detector=DetectorSettings(model="starter", classes=("person",), workers=1, threads=1),
            calibration=CALIBRATION_PATH,
            spot_checks=1,
            reference_frames=(range(1, REFERENCE_FRAME_COUNT + 1),),
            injection_fraction=min(0.5, 1 / (INJECTION_INTERVAL_S * search.frames_per_s)),
            terrain=terrain_path if search.is_steep else None,
            flight_id=flight_id,
            log_dir=directory,
            key=directory / "key.pem",
        )
        with ExitStack() as exit_stack:
            context = open_run_context(settings, exit_stack)
            context.header.lens = source.lens
            maintenance = MaintenanceWorker(settings, lambda: False, print)
            Agent(replace(context, source=source), maintenance, None, None, [], lambda *_: None).run(bool)
        people_path.write_text(json.dumps(list_outcomes(source, directory / flight_id)))
    return directory / flight_id, json.loads(people_path.read_text())


def list_outcomes(source, flight_directory):
    """Return each unobscured person's position, detection in each frame, and whether an alert showed them."""
    histories, alerted = defaultdict(list), set()
    (threshold,) = read_flight_header(flight_directory).thresholds
    for record in read_records(flight_directory):
        if isinstance(record, Frame):
            boxes = [candidate[2:] for candidate in record.candidates if candidate[1] >= threshold]
            for identity, true_box in source.true_boxes.get(record.frame, {}).items():
                histories[identity].append(any(is_on_person(box, true_box) for box in boxes))
        elif isinstance(record, Find):
            true_boxes = source.true_boxes.get(record.frame, {}).items()
            alerted.update(identity for identity, box in true_boxes if is_on_person(record.xyxy, box))
    return [
        {
            "position": (person.lat_deg, person.lon_deg),
            "detections": histories[person.identity],
            "is_found": person.identity in alerted,
        }
        for person in source.survey.list_people()
        if not person.is_obscured
    ]


def is_on_person(box, true_box):
    return bool(compute_iou(np.array(box), np.array(true_box)) >= MIN_ALERT_IOU)
