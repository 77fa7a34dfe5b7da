import tracemalloc
from contextlib import closing

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skytally.camera.factory import open_source
from skytally.geo.coordinates import compute_offset_m, offset_position
from skytally.schema.pose import Attitude, CameraModel, Pose
from skytally.schema.records import Frame, LabelBox, Review, SpotCheckRequest
from skytally.sim.flight import SimulatedFlight
from skytally.tracking import find_tracker as tracker_module
from skytally.tracking.association import find_gated_pairs
from skytally.tracking.find_tracker import FindTracker
from support.flights import make_header

HOME = (46.5, 8.0)
IMAGE_SIDE_PX, PX_PER_M = 400, 5
GROUND_IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 255, (250, 250), np.uint8), (2000, 2000))
UNIFORM_IMAGE = np.full((IMAGE_SIDE_PX, IMAGE_SIDE_PX), 90, np.uint8)


class NadirScenario:
    """A tracker fed by a nadir camera with an 80 m footprint. Positions are north + j × east, in metres."""

    def __init__(self, has_position=True, is_featureless=False, max_slope_deg=0):
        self.max_slope_deg = max_slope_deg
        self.header = make_header(classes=["person", "boat"], thresholds=[0.5, 0.7], lens=CameraModel(90))
        self.tracker = FindTracker(self.header, first_find_id=1)
        self.has_position, self.is_featureless = has_position, is_featureless
        self.frame_number, self.time_s, self.nadir_m = 0, 0.0, 0j

    def _project_box(self, position_m):
        offset_px = (position_m - self.nadir_m) * PX_PER_M
        x, y = IMAGE_SIDE_PX / 2 + offset_px.imag, IMAGE_SIDE_PX / 2 - offset_px.real
        return x - 3, y - 3, x + 3, y + 3

    def observe_objects(self, *objects_m, nadir_m=None, elapsed_s=0.1, score=0.8, class_id=0, gps_error_m=0):
        self.frame_number, self.time_s = self.frame_number + 1, self.time_s + elapsed_s
        self.nadir_m = self.nadir_m if nadir_m is None else complex(nadir_m)
        pose = (
            Pose(
                *offset_position(HOME, self.nadir_m + gps_error_m),
                40.0,
                Attitude(0),
                max_slope_deg=self.max_slope_deg,
            )
            if self.has_position
            else None
        )
        self._frame_fields = {
            "frame": self.frame_number,
            "at_s": self.time_s,
            "size": (IMAGE_SIDE_PX, IMAGE_SIDE_PX),
            "candidates": [(class_id, score, *self._project_box(object_m)) for object_m in objects_m],
            "pose": pose,
        }
        centre_px = (1000 + self.nadir_m.imag * PX_PER_M, 1000 - self.nadir_m.real * PX_PER_M)
        image = (
            UNIFORM_IMAGE
            if self.is_featureless
            else cv2.getRectSubPix(GROUND_IMAGE, (IMAGE_SIDE_PX, IMAGE_SIDE_PX), centre_px)
        )
        return self.tracker.process_frame(Frame(**self._frame_fields), image)

    def label_person(self, position_m):
        return self.tracker.add_missed_object(
            SpotCheckRequest(**self._frame_fields, chance=1),
            LabelBox(self._project_box(position_m), "person"),
        )


def get_find_ids(finds):
    return [find.find for find in finds]


def compute_find_offset_m(find):
    return compute_offset_m(HOME, (find.place.lat_deg, find.place.lon_deg))


def test_first_detection_at_threshold_creates_find():
    scenario = NadirScenario()
    assert (
        scenario.observe_objects(10 + 5j, score=0.4999)
        == scenario.observe_objects(10 + 5j, score=0.69, class_id=1)
        == []
    )
    (find,) = scenario.observe_objects(10 + 5j, score=0.5)
    assert (find.find, find.name, find.frame, find.score) == (1, "person", 3, 0.5)
    assert find.xyxy == (222, 147, 228, 153)
    assert compute_find_offset_m(find) == pytest.approx(10 + 5j, abs=0.02)


@pytest.mark.parametrize(("has_position", "is_featureless"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("frames_per_s", [15, 2])
def test_adjacent_people_remain_two_finds_throughout_pass(has_position, is_featureless, frames_per_s):
    scenario, finds = NadirScenario(has_position, is_featureless), []
    for north_m in np.arange(-30, 30, 15 / frames_per_s):
        finds += scenario.observe_objects(0, 1.5j, nadir_m=north_m, elapsed_s=1 / frames_per_s)
    assert get_find_ids(finds) == [1, 2]


@pytest.mark.parametrize("frames_per_s", [10, 60])
def test_track_survives_two_second_gap_without_position(frames_per_s):
    scenario, finds = NadirScenario(has_position=False), []
    for time_s in np.arange(0, 4, 1 / frames_per_s):
        finds += scenario.observe_objects(
            *([] if 0.5 < time_s < 2.6 else [0]), nadir_m=15 * time_s - 30, elapsed_s=1 / frames_per_s
        )
    assert [(find.find, find.place) for find in finds] == [(1, None)]
    assert finds[0].no_place == "no autopilot or GPS receiver is connected"


def test_gps_jump_does_not_create_find():
    scenario = NadirScenario()
    assert get_find_ids(
        scenario.observe_objects(0)
        + scenario.observe_objects(0, gps_error_m=12j)
        + scenario.observe_objects(0)
    ) == [1]


def test_detections_in_unrelated_images_are_separate_finds():
    scenario = NadirScenario(has_position=False)
    assert get_find_ids(
        scenario.observe_objects(0) + scenario.observe_objects(100j, nadir_m=100j, elapsed_s=1)
    ) == [1, 2]


@pytest.mark.parametrize(("distance_m", "class_id", "expected"), [(2.8, 0, []), (3, 0, [2]), (0, 1, [2])])
def test_later_pass_matches_find_only_within_half_radius_and_same_class(distance_m, class_id, expected):
    scenario = NadirScenario()
    assert scenario.observe_objects(0)[0].place.radius_m == 5.8
    assert get_find_ids(scenario.observe_objects(distance_m, elapsed_s=60, class_id=class_id)) == expected


@pytest.mark.parametrize(("nadir_m", "expected_find_ids"), [(3, []), (20j, [2])])
def test_position_with_wide_radius_matches_only_from_same_viewpoint(nadir_m, expected_find_ids):
    scenario = NadirScenario(max_slope_deg=31)
    (first,) = scenario.observe_objects(20)
    assert first.place.radius_m > 50
    later_finds = scenario.observe_objects(20, nadir_m=nadir_m, elapsed_s=60)
    assert [find.find for find in later_finds if find.find != first.find] == expected_find_ids


def test_detection_near_registered_track_creates_new_find():
    scenario = NadirScenario()
    assert get_find_ids(scenario.observe_objects(0) + scenario.observe_objects(2.5)) == [1, 2]


@pytest.mark.parametrize(("decisions", "expected"), [(["rejected"], [2]), (["rejected", "confirmed"], [])])
def test_rejected_find_is_not_matched_on_later_pass(decisions, expected):
    scenario = NadirScenario()
    scenario.observe_objects(0)
    for decision in decisions:
        scenario.tracker.apply_review(Review(find=1, answer=decision))
    assert scenario.observe_objects(0) == []
    assert get_find_ids(scenario.observe_objects(2, elapsed_s=60)) == expected


def test_find_is_revised_only_for_significantly_better_crop():
    scenario = NadirScenario()
    (first,) = scenario.observe_objects(0, score=0.6)
    assert scenario.observe_objects(0, score=0.65) == []
    (revised,) = scenario.observe_objects(0, score=0.9)
    assert (revised.find, revised.frame, revised.sightings, revised.place) == (1, 3, 3, first.place)
    assert (first.frame, first.sightings) == (1, 1)  # a logged record is never modified


def test_untruncated_crop_replaces_truncated_crop():
    scenario = NadirScenario()
    finds = scenario.observe_objects(39.6, score=0.9) + scenario.observe_objects(39.6, nadir_m=2, score=0.6)
    assert [find.frame for find in finds] == [1, 2]


def test_find_gains_position_and_keeps_crop_when_fix_arrives():
    scenario = NadirScenario(has_position=False)
    scenario.observe_objects(10)[0].picture = "find-1-1.jpg"
    scenario.has_position = True
    (find,) = scenario.observe_objects(10)
    assert (find.find, find.frame, find.picture, find.no_place) == (1, 1, "find-1-1.jpg", "")
    assert compute_find_offset_m(find) == pytest.approx(10, abs=0.02)


def test_walking_person_remains_one_find_within_reported_radius():
    scenario, reported = NadirScenario(), []
    for north_m in np.arange(-30, 0, 0.15):
        reported += scenario.observe_objects(north_m)
        assert (
            abs(compute_find_offset_m(reported[-1]) - north_m) <= reported[-1].place.radius_m + 0.1
        )  # the radius is rounded
    assert get_find_ids(reported) == [1] * 5


def test_manual_label_near_detection_creates_one_find():
    scenario = NadirScenario()
    scenario.observe_objects(0)
    find = scenario.label_person(2)
    assert (find.find, find.score) == (2, None)
    assert compute_find_offset_m(find) == pytest.approx(2, abs=0.02)
    assert scenario.label_person(2.1) is None
    assert scenario.label_person(4).find == 3


def test_manual_label_crop_is_not_replaced_by_later_detection():
    scenario = NadirScenario()
    scenario.observe_objects(0, score=0.5)
    scenario.observe_objects()
    find = scenario.label_person(0)
    assert (find.find, find.score, find.frame) == (1, None, 2)
    assert scenario.observe_objects(0, score=1.0) == []


def test_restored_find_is_not_reported_again():
    scenario = NadirScenario()
    (logged,) = scenario.observe_objects(0)
    scenario.tracker = FindTracker(scenario.header, first_find_id=101)
    scenario.tracker.restore_find(logged)
    assert get_find_ids(scenario.observe_objects(1, 30)) == [101]


@given(st.lists(st.lists(st.complex_numbers(max_magnitude=38), max_size=6), max_size=8), st.booleans())
def test_find_count_is_at_least_simultaneous_detection_count(frames, has_position):
    scenario, find_ids = NadirScenario(has_position), set()
    for objects_m in frames:
        find_ids.update(get_find_ids(scenario.observe_objects(*objects_m)))
        assert len(find_ids) >= len(objects_m)
    assert find_ids == set(range(1, len(find_ids) + 1))


@given(*[st.lists(st.complex_numbers(max_magnitude=20), max_size=12)] * 2)
def test_find_gated_pairs_equals_brute_force(points, centres):
    points, centres = np.round(np.array(points, complex)), np.round(np.array(centres, complex))
    gate_radii = np.arange(len(centres), dtype=float)
    point_indices, centre_indices, _ = find_gated_pairs(points, centres, gate_radii)
    assert (
        sorted(map(list, zip(point_indices, centre_indices, strict=True)))
        == np.argwhere(abs(points[:, None] - centres) <= gate_radii).tolist()
    )


def test_memory_is_bounded_and_least_recent_find_is_evicted(monkeypatch):
    monkeypatch.setattr(tracker_module, "MAX_TRACKED_FINDS", 20)
    scenario = NadirScenario(is_featureless=True)

    def measure_memory(indices):
        for index in indices:
            north_m = 100 * index
            assert len(scenario.observe_objects(north_m, north_m + 20j, nadir_m=north_m, elapsed_s=10)) == 2
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early_bytes, late_bytes = measure_memory(range(200)), measure_memory(range(200, 500))
    finally:
        tracemalloc.stop()
    assert late_bytes - early_bytes < 20_000  # 600 more finds would take ten times that
    assert scenario.observe_objects(49_500, nadir_m=49_500, elapsed_s=10) == []
    assert get_find_ids(scenario.observe_objects(0, nadir_m=0, elapsed_s=10)) == [1001]


@pytest.mark.parametrize("frame_stride", [4, 15])
def test_simulated_flight_gives_about_one_find_per_person_within_radius(frame_stride):
    """Detections are ground truth with jitter and 30% dropout. The benchmark uses a real detector."""
    source, random = SimulatedFlight(seed=3), np.random.default_rng(0)
    tracker = FindTracker(make_header(lens=source.lens), first_find_id=1)
    detected_identities, identity_by_find_id, is_within_radius = set(), {}, []
    for number in range(1, source.length, frame_stride):
        capture = source.capture(number)
        boxes = {
            tuple(random.normal(target.mark.xyxy, 1).tolist()): target
            for target in source.sightings(number)
            if target.mark.name == "person" and random.random() < 0.7
        }
        detected_identities.update(target.identity for target in boxes.values())
        candidates = [(0, 0.8, *box) for box in boxes]
        frame = Frame(
            frame=number, at_s=capture.captured_s, size=(640, 512), candidates=candidates, pose=capture.pose
        )
        for find in tracker.process_frame(frame, capture.image):
            if find.find not in identity_by_find_id:
                target, position = boxes[find.xyxy], find.place
                identity_by_find_id[find.find] = target.identity
                error_m = abs(
                    compute_offset_m((position.lat_deg, position.lon_deg), (target.lat_deg, target.lon_deg))
                )
                is_within_radius.append(error_m <= position.radius_m)
    assert len(detected_identities) > 20
    assert len(identity_by_find_id) <= 1.3 * len(detected_identities)
    assert len(set(identity_by_find_id.values())) >= 0.9 * len(detected_identities)
    assert np.mean(is_within_radius) >= 0.9


def test_pets09_pedestrians_give_about_one_find_each(data):
    """Detections are the ground truth of people who cross and turn. There is no telemetry."""
    labels = np.loadtxt(data / "pets09" / "gt" / "gt.txt", delimiter=",")
    tracker, identity_by_find_id = FindTracker(make_header(), first_find_id=1), {}
    with closing(open_source(str(data / "pets09" / "vtest.avi"))) as source:
        for capture in source:
            rows = labels[labels[:, 0] == capture.number, 1:6].tolist()
            boxes = {(x, y, x + width, y + height): person for person, x, y, width, height in rows}
            candidates = [(0, 0.8, *box) for box in boxes]
            frame = Frame(
                frame=capture.number, at_s=capture.captured_s, size=(768, 576), candidates=candidates
            )
            for find in tracker.process_frame(frame, capture.image):
                identity_by_find_id.setdefault(find.find, boxes.get(find.xyxy))
    assert set(identity_by_find_id.values()) == set(labels[:, 1])
    assert len(identity_by_find_id) <= 1.3 * len(set(labels[:, 1]))
