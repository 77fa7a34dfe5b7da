"""The simulator's ground truth, checked against its images and against the geolocation code."""

from collections import defaultdict

import numpy as np
import pytest

from skytally.geo.coordinates import compute_offset_m
from skytally.sim.flight import FRAMES_PER_S, SimulatedFlight
from skytally.sim.route import Route
from support.geolocation import geolocate_pixel

SEED, FRAME_COUNT = 2, 1200
SAMPLED_FRAMES = range(1, FRAME_COUNT + 1, 10)
EASY_FRAMES, HARD_FRAMES = range(1, 500), range(700, FRAME_COUNT + 1)


@pytest.fixture(scope="module")
def flight():
    return SimulatedFlight(seed=SEED, frames=FRAME_COUNT)


@pytest.fixture(scope="module")
def frames(flight):
    return [(flight.capture(number), flight.sightings(number)) for number in SAMPLED_FRAMES]


def compute_true_pose(number):
    return Route(SEED).compute_true_pose((number - 1) / FRAMES_PER_S).to_geodetic()


def iterate_unoccluded_targets(frames, class_name):
    """Yield (capture, target) for each target that is neither difficult nor truncated."""
    for capture, targets in frames:
        for target in targets:
            x1, y1, x2, y2 = target.mark.xyxy
            if (
                target.mark.name == class_name
                and not target.mark.difficult
                and min(x1, y1, 640 - x2, 512 - y2) > 0
            ):
                yield capture, target


def geolocate_target(flight, pose, target):
    """Return the geolocated position of the box centre and its error in m."""
    x1, y1, x2, y2 = target.mark.xyxy
    position = geolocate_pixel(pose, flight.lens, (640, 512), ((x1 + x2) / 2, (y1 + y2) / 2))
    return position, abs(
        compute_offset_m((target.lat_deg, target.lon_deg), (position.lat_deg, position.lon_deg))
    )


def measure_contrast(image, xyxy):
    x1, y1, x2, y2 = np.rint(xyxy).astype(int)
    patch = image[y1:y2, x1:x2].astype(float)
    return np.percentile(patch, 90) - np.median(np.concatenate([patch[:, 0], patch[:, -1]]))


def test_labels_are_inside_image_and_in_order_of_sightings(frames):
    for capture, targets in frames:
        assert capture.truth == [target.mark for target in targets]
        assert len({target.identity for target in targets}) == len(targets)
        for x1, y1, x2, y2 in (label.xyxy for label in capture.truth):
            assert 0 <= x1 < x2 <= 640 and 0 <= y1 < y2 <= 512


def test_flight_has_both_classes_empty_frames_and_difficult_targets(frames):
    labels = [label for capture, _ in frames for label in capture.truth]
    assert {label.name for label in labels} == {"person", "vehicle"}
    assert 0 < np.mean([label.difficult for label in labels]) < 0.25
    assert np.mean([not capture.truth for capture, _ in frames]) > 0.1


def test_person_contrast_is_high_on_easy_terrain_and_low_on_hard_terrain(frames):
    def measure_contrasts(frame_numbers):
        people = iterate_unoccluded_targets(frames, "person")
        return [
            measure_contrast(capture.image, target.mark.xyxy)
            for capture, target in people
            if capture.number in frame_numbers
        ]

    assert np.percentile(measure_contrasts(EASY_FRAMES), 10) > 70
    assert 10 < np.median(measure_contrasts(HARD_FRAMES)) < 45


@pytest.mark.parametrize("class_name", ["person", "vehicle"])
def test_box_geolocated_from_true_pose_is_near_true_position(flight, frames, class_name):
    """The error is not zero because the centre of a box is above the ground."""
    errors_m = [
        geolocate_target(flight, compute_true_pose(capture.number), target)[1]
        for capture, target in iterate_unoccluded_targets(frames, class_name)
    ]
    assert len(errors_m) > 50
    assert max(errors_m) < 1.3


def test_sensor_error_is_within_reported_error_radius(flight, frames):
    results = [
        geolocate_target(flight, capture.pose, target)
        for capture, target in iterate_unoccluded_targets(frames, "person")
    ]
    assert np.mean([error_m for _, error_m in results]) > 1
    assert np.mean([error_m <= position.radius_m for position, error_m in results]) >= 0.9


def test_target_is_stationary_or_moves_at_bounded_speed(frames):
    trajectories = defaultdict(list)
    for capture, targets in frames:
        for target in targets:
            trajectories[target.identity].append((capture.number / FRAMES_PER_S, target))
    moving_count = 0
    for (first_s, first), *_, (last_s, last) in (
        trajectory for trajectory in trajectories.values() if len(trajectory) > 1
    ):
        distance_m = abs(compute_offset_m((first.lat_deg, first.lon_deg), (last.lat_deg, last.lon_deg)))
        assert first.mark.name == last.mark.name
        assert distance_m <= first.moving * 3.1 * (last_s - first_s)
        moving_count += distance_m > 1
    assert 0 < moving_count < len(trajectories) / 2


def test_route_is_continuous_lawnmower_pattern():
    poses = [compute_true_pose(number) for number in range(1, FRAME_COUNT + 1, FRAMES_PER_S)]
    path_m = np.array(
        [
            compute_offset_m((poses[0].lat_deg, poses[0].lon_deg), (pose.lat_deg, pose.lon_deg))
            for pose in poses
        ]
    )
    steps_m = np.diff(path_m)
    assert np.abs(steps_m) == pytest.approx(15, abs=1.5)
    assert np.count_nonzero(np.diff(np.sign(steps_m.real))) == 2
    assert path_m[-1].imag == pytest.approx(80, abs=3)
