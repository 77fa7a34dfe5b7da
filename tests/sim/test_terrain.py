"""The simulator over elevation rasters, checked against closed-form geometry."""

import math

import numpy as np
import pytest

from skytally.common.errors import InputError
from skytally.geo.coordinates import compute_offset_m
from skytally.sim import surface
from skytally.sim.flight import SimulatedFlight
from skytally.sim.pinhole import CameraSettings
from skytally.sim.route import FlightPlan, Route
from skytally.sim.site import ElevationRaster, Site, select_site
from skytally.sim.surface import TerrainSurface
from skytally.sim.survey import SurveyArea

ORIGIN_DEG = (-41.5, 172.5)
SLOPE = math.tan(math.radians(30))
SLOW_CAMERA = CameraSettings(frames_per_s=2)


def build_raster(compute_elevation_m):
    """Return 4 × 4 km around ORIGIN_DEG at 10 m, from a function of metres east and north."""
    offsets_m = np.arange(-2000, 2001, 10.0)
    north_west_deg, next_deg = (Site(ORIGIN_DEG).convert_to_lat_lon(-m, m) for m in (2000, 1990))
    elevations_m = compute_elevation_m(*np.meshgrid(offsets_m, -offsets_m)).astype(np.float32)
    return ElevationRaster(elevations_m, north_west_deg, tuple(abs(np.subtract(north_west_deg, next_deg))))


@pytest.fixture(scope="module")
def slope():
    """A plane that rises northwards at 30°."""
    return Site(ORIGIN_DEG, build_raster(lambda _, north_m: 1500 + SLOPE * north_m))


@pytest.fixture
def no_relief(monkeypatch):
    monkeypatch.setattr(surface, "_RELIEF_STD_DEV_M", {100.0: 0.0})


@pytest.mark.parametrize("lat_deg", [-70, 0, 44.3])
def test_site_coordinates_agree_with_geolocation_geodesy(lat_deg):
    site = Site((lat_deg, -71.3))
    position_deg = site.convert_to_lat_lon(300, -400)
    assert compute_offset_m(site.origin_deg, position_deg) == pytest.approx(-400 + 300j, abs=0.02)
    assert site.convert_to_world(*position_deg) == pytest.approx((300, -400))


def test_rays_meet_slope_at_closed_form_range(slope, no_relief):
    depressions_rad = np.radians([90, 60, 20, 120, 140, 160])
    directions = np.column_stack([np.zeros(6), np.cos(depressions_rad), -np.sin(depressions_rad)])
    ranges_m = TerrainSurface(0, slope, np.zeros((1, 2))).cast_rays(np.array([0, 0, 1560.0]), directions)
    expected_m = 60 / (np.sin(depressions_rad) + SLOPE * np.cos(depressions_rad))
    assert ranges_m == pytest.approx([*expected_m[:-1], np.inf], abs=0.01)


def test_true_surface_differs_from_raster_by_metres_and_is_independent_of_route(slope):
    points_m = np.random.default_rng(0).uniform(-400, 400, (2000, 2))
    first_m, second_m = (
        TerrainSurface(1, slope, np.array([corner_m])).get_elevations_m(points_m)
        for corner_m in ((0, 0), (99, 51))
    )
    assert first_m == pytest.approx(second_m, abs=0.01)
    assert 2 < np.std(first_m - (1500 + SLOPE * points_m[:, 1])) < 4


def test_level_raster_renders_same_frame_as_flat_ground(no_relief):
    level = Site(ORIGIN_DEG, build_raster(lambda east_m, _: 0 * east_m + 800))
    expected, actual = SimulatedFlight(2).capture(120), SimulatedFlight(2, site=level).capture(120)
    assert np.abs(actual.image.astype(int) - expected.image).mean() < 0.3
    assert actual.truth == expected.truth


def test_pose_height_is_above_takeoff_and_rangefinder_height_is_above_ground(slope, no_relief):
    site = Site(ORIGIN_DEG, slope.raster, slope.convert_to_lat_lon(0, 600))
    pose = SimulatedFlight(site=site, plan=FlightPlan(has_rangefinder=True)).capture(200).pose
    north_m = Route(0).compute_planned_pose(199 / 30).north_m
    assert pose.home == site.takeoff_deg
    assert pose.height_m == pytest.approx(70 - SLOPE * (600 - north_m), abs=3)
    assert (pose.height_above_ground_m, pose.height_source) == (pytest.approx(70, abs=2), "rangefinder")


def test_altitude_hold_clears_highest_ground_of_route(slope, no_relief):
    flight = SimulatedFlight(site=slope, plan=FlightPlan(height_m=40, follows_terrain=False))
    heights_m = [flight.capture(number).pose.height_m for number in (300, 450)]
    assert heights_m == pytest.approx([40 + SLOPE * 180] * 2, abs=3)


def test_ridge_hides_ground_and_people_behind_it(no_relief):
    # The camera is 40 m above the plain at north 0; the crest is 20 m high at north 60 m.
    ridge = Site(ORIGIN_DEG, build_raster(lambda _, north_m: 20.0 * (north_m == 60)))
    plan = FlightPlan(height_m=40, camera_pitch_deg=-30, speed_m_s=69.3, lane_spacing_m=20)
    area = SurveyArea(size_m=(20, 140), person_count=30)
    flight = SimulatedFlight(
        0, 2, scenario=area, site=ridge, plan=plan, camera=CameraSettings(frames_per_s=1)
    )
    points_m = np.array([(10, north_m) for north_m in (30, 50, 80, 105, 130)])
    assert flight.count_views(points_m, [2]).tolist() == [0, 1, 0, 0, 1]
    everyone_m, visible_m = (
        np.array([ridge.convert_to_world(person.lat_deg, person.lon_deg)[1] for person in people])
        for people in (flight.list_people(), flight.sightings(2))
    )
    assert (abs(everyone_m - 88) < 24).sum() > 5
    assert len(visible_m) > 2 and not (abs(visible_m - 88) < 24).any()


def test_true_coverage_of_nadir_frame_equals_closed_form_area():
    camera = CameraSettings(image_size=(320, 180), hfov_deg=60)
    flight = SimulatedFlight(plan=FlightPlan(height_m=100, camera_pitch_deg=-90), camera=camera)
    points_m = np.mgrid[-100:140, -100:140].reshape(2, -1).T
    expected_m2 = (200 * math.tan(math.radians(30))) ** 2 * 180 / 320
    assert flight.count_views(points_m, [1]).sum() == pytest.approx(expected_m2, rel=0.03)
    assert flight.capture(1).image.shape == (180, 320)


@pytest.mark.parametrize("heading_deg", [0, 135, 270])
def test_survey_at_any_heading_views_whole_area(heading_deg):
    plan = FlightPlan(heading_deg=heading_deg, lane_spacing_m=30)
    flight = SimulatedFlight(scenario=SurveyArea(size_m=(100, 200)), plan=plan, camera=SLOW_CAMERA)
    assert flight.count_views(np.mgrid[0:101:10, 0:201:10].reshape(2, -1).T).min() > 0


def test_second_sortie_has_same_people_and_different_sensor_error():
    area = SurveyArea(size_m=(80, 80), person_count=20, canopy_fraction=0.3)
    first, second = (
        SimulatedFlight(4, scenario=area, plan=FlightPlan(sortie_index=index)) for index in (0, 1)
    )
    people = first.list_people()
    assert people == second.list_people() and len(people) == 20
    assert first.capture(90).pose != second.capture(90).pose
    clear_ids = {
        target.identity
        for number in range(1, first.length, 20)
        for target in first.sightings(number)
        if not target.mark.difficult
    }
    assert clear_ids == {person.identity for person in people if not person.is_obscured}
    assert 10 <= len(clear_ids) < 20


def test_default_origin_is_on_steep_part_of_raster():
    raster = build_raster(lambda east_m, _: SLOPE * np.clip(east_m, -400, 0))
    origin_deg = select_site([raster], None, None).origin_deg
    assert -400 < Site(ORIGIN_DEG).convert_to_world(*origin_deg)[0] < -80


def test_flight_outside_raster_or_near_void_raises_input_error(slope):
    with pytest.raises(InputError, match=r"--sim-origin 1.0,2.0 is outside the terrain"):
        select_site([slope.raster], (1.0, 2.0), None)
    with pytest.raises(InputError, match="outside the terrain"):
        SimulatedFlight(site=Site(slope.convert_to_lat_lon(0, 1900), slope.raster))
    with pytest.raises(InputError, match="has a void at"):
        SimulatedFlight(site=Site(ORIGIN_DEG, build_raster(lambda east_m, _: -32768 * (east_m == 100))))
    with pytest.raises(InputError, match="at most 16 km² of terrain"):
        SimulatedFlight(frames=10**6, site=slope)
