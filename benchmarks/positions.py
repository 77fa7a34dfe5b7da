"""Measure finds' error radii and the covered area on real terrain, against the simulator's ground truth.

Each flight is rendered once, and the whole agent with the starter model runs on it three times: with
`--terrain`, with only a rangefinder, and with neither. The simulator reads the elevation file with rasterio,
so it does not even share the agent's reader.
"""

import argparse
import dataclasses
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import cv2
import msgspec
import numpy as np
import rasterio
import shapely
from finds import compute_error_m, match_person

from skytally.detector.settings import STARTER, DetectorSettings
from skytally.flightlog.reader import read_records
from skytally.geo.flight_map import CoverageUnion
from skytally.geo.geolocation import MAX_COVERAGE_RANGE_RATIO
from skytally.onboard import run_context
from skytally.onboard.runner import run_agent
from skytally.onboard.settings import SIMULATOR_SOURCE, RunSettings
from skytally.schema.records import Find, TrackPoint
from skytally.sim.flight import SimulatedFlight
from skytally.sim.pinhole import CameraSettings
from skytally.sim.route import FlightPlan
from skytally.sim.site import ElevationRaster, Site
from skytally.sim.survey import SurveyArea
from support.external_services import require_shared_data

TERRAIN_FILES = ("N44W072.hgt", "cobb.tif")
MODES = ("terrain", "rangefinder", "neither")
AREA_SIZE_M = 160.0
TAKEOFF_RANGE_M = 800.0
RIDGE_DESCENT_M = 100.0
CELL_SIZE_M = 2.5
MIN_SITE_COUNT = 60


@dataclass(frozen=True)
class Case:
    """A kind of flight. Its plan's `heading_deg` is relative to uphill, or to a ridge's descent."""

    name: str
    plan: FlightPlan
    person_count: int = 90
    frames_per_s: float = 2
    is_below_takeoff: bool = False
    is_ridge: bool = False


ONE_LANE = FlightPlan(lane_spacing_m=2 * AREA_SIZE_M)
CASES = [
    Case("one lane uphill", ONE_LANE),
    Case("one lane downhill", dataclasses.replace(ONE_LANE, heading_deg=180)),
    Case("one lane across", dataclasses.replace(ONE_LANE, heading_deg=90)),
    Case(
        "one lane over a ridge",
        dataclasses.replace(ONE_LANE, height_m=40, camera_pitch_deg=-35),
        is_ridge=True,
    ),
    Case(
        "search below take-off",
        FlightPlan(heading_deg=90),
        person_count=40,
        frames_per_s=1,
        is_below_takeoff=True,
    ),
    Case(
        "search at one altitude",
        FlightPlan(height_m=40, follows_terrain=False),
        person_count=40,
        frames_per_s=1,
    ),
]


@dataclass
class Score:
    """The result of one run. Each of the lists has an entry per find on a real person."""

    errors_m: list
    radii_m: list
    """NaN for a find that has only the aircraft's position."""
    is_alert_inside: list
    covered_m2: float
    true_m2: float
    unseen_m2: float
    """Reported as covered, but in no frame."""


class RenderedFlight:
    """A frame source that replays `captures` of `flight`, with or without its rangefinder."""

    name, live, simulated = SIMULATOR_SOURCE, False, True

    def __init__(self, flight, captures, has_rangefinder):
        self.length, self.lens = flight.length, flight.lens
        self._captures, self._has_rangefinder = captures, has_rangefinder

    def __iter__(self):
        changes = {} if self._has_rangefinder else {"height_above_ground_m": None, "height_source": None}
        for capture in self._captures:
            yield dataclasses.replace(capture, pose=msgspec.structs.replace(capture.pose, **changes))

    def close(self):
        pass


class SiteSampler:
    """Draws steep sites from the elevation file at `path`."""

    def __init__(self, path):
        with rasterio.open(path) as dataset:
            self._raster = ElevationRaster(dataset.read(1), dataset.xy(0, 0)[::-1], dataset.res[::-1])
        corner = Site(self._raster.north_west_deg)
        east_m, north_m = corner.convert_to_world(*np.add(corner.origin_deg, self._raster.spacing_deg))
        elevations_m = self._raster.elevations_m.astype(np.float32)
        window = [round(AREA_SIZE_M / spacing_m) | 1 for spacing_m in (east_m, north_m)]
        north_slopes, east_slopes = np.gradient(elevations_m, -north_m, east_m)
        self._gradients = cv2.blur(north_slopes, window) + 1j * cv2.blur(east_slopes, window)
        self._slopes_deg = np.degrees(np.arctan(abs(self._gradients)))
        self._convexities_m = elevations_m - cv2.blur(elevations_m, window)
        self._margin = math.ceil(1.5 * TAKEOFF_RANGE_M / east_m)

    def create_flight(self, case, seed):
        """Return a flight of `case` at a random site, and the slope there in degrees."""
        random = np.random.default_rng(seed)
        draw_site = self._draw_ridge if case.is_ridge else self._draw_slope
        centre, base_heading_deg, slope_deg = draw_site(random)
        offsets_m = np.linspace(-TAKEOFF_RANGE_M, TAKEOFF_RANGE_M, 17)
        elevations_m = centre.sample_raster(offsets_m, offsets_m)
        takeoff_index = elevations_m.argmax() if case.is_below_takeoff else elevations_m.argmin()
        north_m, east_m = offsets_m[list(np.unravel_index(takeoff_index, elevations_m.shape))].tolist()
        origin_deg = centre.convert_to_lat_lon(-AREA_SIZE_M / 2, -AREA_SIZE_M / 2)
        site = Site(origin_deg, self._raster, centre.convert_to_lat_lon(east_m, north_m))
        heading_deg = base_heading_deg + case.plan.heading_deg
        plan = dataclasses.replace(case.plan, heading_deg=heading_deg, has_rangefinder=True)
        area = SurveyArea(size_m=(AREA_SIZE_M, AREA_SIZE_M), person_count=case.person_count)
        camera = CameraSettings(frames_per_s=case.frames_per_s)
        return SimulatedFlight(seed, scenario=area, site=site, plan=plan, camera=camera), slope_deg

    def _draw_slope(self, random):
        """Return a site whose slope is near 30°, its uphill direction and its slope, in degrees."""
        index = self._list_best_indices(np.maximum(abs(self._slopes_deg - 30), 2), random)[0]
        uphill_deg = np.angle(self._gradients[index], deg=True)
        return self._create_site(index), float(uphill_deg), float(self._slopes_deg[index])

    def _draw_ridge(self, random):
        """Return a crest, and the direction and slope of its steepest descent, which is within 5° of 30°."""
        ends_m = RIDGE_DESCENT_M * np.exp(1j * np.radians(np.arange(0, 360, 15)))
        for index in self._list_best_indices(-self._convexities_m, random):
            site = self._create_site(index)
            elevations_m = [site.get_mapped_elevation_m(end_m.imag, end_m.real) for end_m in ends_m]
            drop_m = site.get_mapped_elevation_m(0, 0) - min(elevations_m)
            if abs((slope_deg := math.degrees(math.atan(drop_m / RIDGE_DESCENT_M))) - 30) <= 5:
                return site, float(np.angle(ends_m[np.argmin(elevations_m)], deg=True)), slope_deg
        raise ValueError("the terrain has no crest with a descent of 25° to 35°")

    def _list_best_indices(self, costs, random):
        """Return the `MIN_SITE_COUNT` lowest `costs` away from the edges, and their ties, in random order."""
        costs = costs[self._margin : -self._margin, self._margin : -self._margin]
        indices = np.argwhere(costs <= np.partition(costs.ravel(), MIN_SITE_COUNT)[MIN_SITE_COUNT])
        return [tuple(index) for index in random.permutation(indices) + self._margin]

    def _create_site(self, index):
        offset_deg = np.multiply((-index[0], index[1]), self._raster.spacing_deg)
        return Site(tuple(np.add(self._raster.north_west_deg, offset_deg).tolist()), self._raster)


def score_flight(flight, terrain_path, modes=MODES):
    """Run the agent on `flight` in each of `modes`, and return the `Score` of each."""
    captures, sightings = zip(
        *((capture, flight.sightings(capture.number)) for capture in flight), strict=True
    )
    seen_cells_m = list_seen_cells(flight)
    scores = {}
    for mode in modes:
        source = RenderedFlight(flight, captures, has_rangefinder=mode == "rangefinder")
        records = run_flight(source, terrain_path if mode == "terrain" else None)
        coverage = build_coverage(flight.site, records)
        scores[mode] = Score(
            *score_finds(sightings, records),
            covered_m2=coverage.area,
            true_m2=len(seen_cells_m) * CELL_SIZE_M**2,
            unseen_m2=coverage.area - shapely.contains_xy(coverage, seen_cells_m).sum() * CELL_SIZE_M**2,
        )
    return scores


def list_seen_cells(flight):
    """Return the centre of each cell that is truly in view, within the range that counts as coverage."""
    for margin_m in (250, 500, 1000):
        axis_m = np.arange(-margin_m, margin_m + AREA_SIZE_M, CELL_SIZE_M)
        cells_m = np.stack(np.meshgrid(axis_m, axis_m), axis=-1).reshape(-1, 2)
        seen_m = cells_m[flight.count_views(cells_m, max_range_ratio=MAX_COVERAGE_RANGE_RATIO) > 0]
        if axis_m[0] < seen_m.min() and seen_m.max() < axis_m[-1]:
            break
    return seen_m


def run_flight(source, terrain_path):
    """Run the whole agent on `source`, and return the records of its flight log."""
    with tempfile.TemporaryDirectory() as directory:
        settings = RunSettings(
            source=SIMULATOR_SOURCE,
            detector=DetectorSettings(model=STARTER, workers=1, threads=1),
            terrain=terrain_path,
            log_dir=Path(directory) / "flights",
        )
        with mock.patch.object(run_context, "open_frame_source", return_value=source):
            (result,) = run_agent(settings, lambda: False, mock.Mock())
        return list(read_records(result.directory))


def score_finds(sightings, records):
    """Return the first three fields of a `Score`. A find belongs to the person in its alert's box."""
    alerts, latest_finds = {}, {}
    for record in records:
        if isinstance(record, Find) and record.name == "person" and record.score is not None:
            alerts.setdefault(record.find, record)
            latest_finds[record.find] = record
    errors_m, radii_m, is_alert_inside = [], [], []
    for number, alert in alerts.items():
        if person := match_person(alert.xyxy, sightings[alert.frame - 1]):
            errors_m.append(compute_error_m(latest_finds[number].place, person))
            radii_m.append(latest_finds[number].place.radius_m or math.nan)
            is_alert_inside.append(compute_error_m(alert.place, person) <= (alert.place.radius_m or math.nan))
    return errors_m, radii_m, is_alert_inside


def build_coverage(site, records):
    """Return the covered ground of the flight's map, as a shapely geometry in the coordinates of `site`."""
    coverage = CoverageUnion(record for record in records if isinstance(record, TrackPoint)).build_coverage()
    polygons = []
    for rings in coverage.on_terrain + coverage.assumed_flat:
        exterior, *holes = ([site.convert_to_world(*vertex) for vertex in ring] for ring in rings)
        polygons.append(shapely.Polygon(exterior, holes).buffer(0))
    return shapely.union_all(polygons)


def format_row(label, scores):
    errors_m, radii_m, is_alert_inside = (
        np.concatenate([getattr(score, name) for score in scores])
        for name in ("errors_m", "radii_m", "is_alert_inside")
    )
    covered_m2, true_m2, unseen_m2 = np.array([(s.covered_m2, s.true_m2, s.unseen_m2) for s in scores]).T
    is_located, area_errors = np.isfinite(radii_m), covered_m2 / true_m2 - 1
    cells = [label, len(errors_m), is_located.sum(), "", "", "", ""]
    if is_located.any():
        cells[3:] = [
            f"{is_alert_inside[is_located].mean():.1%}",
            f"{(errors_m <= radii_m)[is_located].mean():.1%}",
            f"{np.median(errors_m[is_located]):.1f} m",
            f"{np.median(radii_m[is_located]):.1f} m",
        ]
    cells.append(
        f"{covered_m2.sum() / true_m2.sum() - 1:+.1%} ({area_errors.min():+.0%} to {area_errors.max():+.0%})"
    )
    cells.append(f"{unseen_m2.sum() / covered_m2.sum():.1%}" if covered_m2.any() else "")
    return f"| {' | '.join(map(str, cells))} |"


def print_table(results, slopes_deg, cases):
    print(f"{len(results)} flights on slopes of {min(slopes_deg):.0f}° to {max(slopes_deg):.0f}°\n")
    print(
        "| heights | flights | finds | located | alerts inside the radius | finds inside the radius "
        "| median error | median radius | covered area against the truth | covered but never seen |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for case in cases:
        print(format_row(f"terrain | {case.name}", [s["terrain"] for _, c, s in results if c is case]))
    for file_name in TERRAIN_FILES:
        print(format_row(f"terrain | `{file_name}`", [s["terrain"] for f, _, s in results if f == file_name]))
    for mode in MODES:
        print(format_row(f"{mode} | all", [scores[mode] for *_, scores in results]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fly only the first case")
    parser.add_argument("--seed", type=int, default=0, help="selects the sites and the worlds")
    arguments = parser.parse_args()
    cases = CASES[:1] if arguments.quick else CASES
    results, slopes_deg = [], []
    for file_name in TERRAIN_FILES:
        path = require_shared_data() / "terrain" / file_name
        sampler = SiteSampler(path)
        for case in cases:
            flight, slope_deg = sampler.create_flight(case, seed=1000 * arguments.seed + len(results))
            results.append((file_name, case, score_flight(flight, path)))
            slopes_deg.append(slope_deg)
            print(format_row(f"{file_name}, {case.name}", [results[-1][2]["terrain"]]), file=sys.stderr)
    print_table(results, slopes_deg, cases)


if __name__ == "__main__":
    main()
