"""Reference passes and injection through the flight session, with a detector of bright squares."""

import math
import threading

import numpy as np
import pytest
from msgspec.structs import replace

from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.common.errors import InputError
from skytally.estimation import reference_passes
from skytally.estimation.injection_totals import compute_ground_cells
from skytally.estimation.online_evaluator import compute_summary_after_landing
from skytally.geo.coordinates import compute_offset_m, offset_position
from skytally.onboard.reference_reuse import load_reference_pass
from skytally.onboard.reference_schedule import PASS_TIMEOUT_S
from skytally.schema.pose import Attitude, CameraModel, Pose
from skytally.schema.records import (
    EndRecord,
    Event,
    Find,
    Frame,
    ImageRecord,
    Injection,
    Label,
    LabelBox,
    ReferenceCommand,
    ReferencePass,
    SpotCheckRequest,
)
from skytally.schema.summary import Estimate
from support.external_services import wait_until
from support.graphs import BACKGROUND_INTENSITY, draw_blobs, get_blob_box, open_detector, write_blob_detector
from support.reference_flights import FRAME_INTERVAL_S, SessionDriver

SIZE = (192, 192)
THRESHOLD = 0.5
FOUND, FAINT, MISSED = 0.9, 0.53, 0.35
"""Scores. A faint subject is found, but not on ground that is darker than that of the pass."""
PASS_FRAMES = (range(1, 21),)
HOME = (46.5, 8.0)
LENS = CameraModel(2 * math.degrees(math.atan(0.05)))
HEIGHT_M = 960.0
"""With LENS, a pixel covers half a metre, and the range hardly varies over the image."""


class CountingDetector:
    """Counts inferences. Those on other threads than the test's wait for `may_run_in_background`."""

    def __init__(self, detector):
        self.detector, self.inference_count = detector, 0
        self.may_run_in_background, self.is_waiting = threading.Event(), threading.Event()
        self.may_run_in_background.set()
        self.background_error = None

    def detect(self, image):
        if threading.current_thread() is not threading.main_thread():
            self.is_waiting.set()
            assert self.may_run_in_background.wait(60)
            if self.background_error:
                raise self.background_error
        self.inference_count += 1
        return self.detector.detect(image)


class RecordingAutopilot:
    def __init__(self):
        self.texts = []

    def get_pose(self, monotonic_s):
        return None

    def send_status_text(self, text, status=False):
        self.texts.append(text)


@pytest.fixture(scope="module")
def blob_detector(tmp_path_factory):
    return open_detector(
        write_blob_detector(tmp_path_factory.mktemp("model") / "blobs.onnx", SIZE, channels=1)
    )


@pytest.fixture
def detector(blob_detector):
    return CountingDetector(blob_detector)


@pytest.fixture
def start_flight(tmp_path, detector):
    def create_driver(**options):
        return SessionDriver(tmp_path, detector, THRESHOLD, **{"injection_fraction": 0.25} | options)

    return create_driver


def list_boxes(blobs):
    return [LabelBox(get_blob_box(left, top), "person") for left, top, _ in blobs]


def list_crew(index, scores=(FOUND,) * 5):
    return [(6 + 38 * column, 2 + 9 * index, score) for column, score in enumerate(scores)]


def add_blobs(driver, blobs, pose=None):
    driver.add_frame(draw_blobs(blobs, SIZE), list_boxes(blobs), pose)


def fly_pass(driver, scores=(FOUND,) * 5, pose=None):
    for index in range(20):
        add_blobs(driver, list_crew(index, scores), pose)


def fly_empty_ground(driver, frame_count=40, intensity=BACKGROUND_INTENSITY, pose=None):
    for _ in range(frame_count):
        driver.add_frame(np.full((*SIZE, 3), intensity, np.uint8), pose=pose)


def make_pose(north_m=0.0, height_m=HEIGHT_M):
    return Pose(*offset_position(HOME, complex(north_m, 0)), height_m, gimbal=Attitude(0, -90))


def make_crew_label(frame, scores=(FOUND,) * 5, **fields):
    return Label(frame=frame, marks=list_boxes(list_crew(frame - 1, scores)), **fields)


def test_empty_search_without_a_pass_is_unknown_and_asks_for_one(start_flight, detector):
    driver = start_flight()
    fly_empty_ground(driver)
    summary = driver.land()
    assert (summary.verdict, summary.basis, summary.reference.state) == ("unknown", None, "none")
    assert "Fly a reference pass" in summary.reason
    assert detector.inference_count == 40


def test_good_pass_gives_ok_over_empty_ground_and_the_audit_agrees(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver)
    fly_empty_ground(driver)
    summary = driver.land()
    person = summary.classes["person"]
    assert (summary.verdict, summary.basis, summary.reference.subjects) == (
        "ok",
        "reference_pass",
        {"person": 5},
    )
    assert person.reference_recall.value == person.injected_recall.value == person.expected_recall.value == 1
    assert person.expected_recall.low == pytest.approx(0.585, abs=0.01)
    assert person.expected_recall.low < person.reference_recall.low < 0.95
    assert (summary.frames, person.detections, person.tp, person.recall) == (40, 0, 0, Estimate())
    audit = audit_flight(driver.log.directory, AuditSettings())
    assert (audit.figures_agree, audit.classes["person"]) == (True, person)


def test_one_subject_never_gives_ok(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver, (FOUND,))
    fly_empty_ground(driver)
    summary = driver.land()
    assert (summary.verdict, summary.classes["person"].expected_recall.value) == ("unknown", 1)
    assert "more people" in summary.reason


def test_missed_subjects_are_injected_too_and_give_degraded(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver, (FOUND, MISSED, MISSED, FOUND, MISSED))
    fly_empty_ground(driver)
    summary = driver.land()
    person = summary.classes["person"]
    assert (summary.verdict, summary.failures) == ("degraded", ["missed_objects"])
    assert person.reference_recall.value == 0.4
    assert person.injected_recall.value == pytest.approx(0.4, abs=0.2)


@pytest.mark.parametrize(
    ("scores", "intensity_change", "injected", "max_expected"),
    [((FAINT,) * 5, -15, 0.0, 0.25), ((0.47, FAINT) * 2, 12, 1.0, 0.5)],
    ids=["harder ground lowers it", "easier ground does not raise it"],
)
def test_injection_only_lowers_the_expected_recall(
    start_flight, scores, intensity_change, injected, max_expected
):
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver, scores)
    fly_empty_ground(driver, intensity=BACKGROUND_INTENSITY + intensity_change)
    summary = driver.land()
    assert summary.classes["person"].injected_recall.value == injected
    assert summary.classes["person"].expected_recall.value <= max_expected
    assert summary.verdict == "degraded"


def test_injected_targets_reach_no_frame_find_pilot_spot_check_or_stored_frame(start_flight):
    autopilot = RecordingAutopilot()
    driver = start_flight(reference_frames=PASS_FRAMES, autopilot=autopilot, checks_per_minute=60)
    fly_pass(driver)
    empty_image = draw_blobs([], SIZE)
    for _ in range(40):
        driver.add_frame(empty_image)
    summary = driver.land()
    assert sum(len(record.candidates) for record in driver.read_records(Injection)) > 30
    assert (empty_image == BACKGROUND_INTENSITY).all()
    assert [frame.frame for frame in driver.read_records(Frame)] == list(range(1, 61))
    search_records = [record for record in driver.read_records(Frame | SpotCheckRequest) if record.frame > 20]
    assert not any(record.candidates for record in search_records)
    assert all(find.reference and find.frame <= 20 for find in driver.read_records(Find))
    assert (autopilot.texts, summary.false_alerts_per_minute.high) == ([], 0)
    digests = {record.name: record.sha256 for record in driver.read_records(ImageRecord)}
    names = [record.picture for record in search_records if isinstance(record, SpotCheckRequest)]
    assert len(names) > 10
    assert len({digests[name] for name in names}) == 1
    assert summary.reference.example_picture in digests.keys() - names


def test_default_injection_takes_under_five_percent_of_inferences(tmp_path, detector):
    driver = SessionDriver(tmp_path, detector, THRESHOLD, reference_frames=PASS_FRAMES)
    fly_pass(driver)
    fly_empty_ground(driver, 180)
    driver.land()
    assert 0.04 < 1 - 200 / detector.inference_count <= 0.05


def test_alert_is_raised_while_a_live_injection_is_blocked(start_flight, detector):
    autopilot = RecordingAutopilot()
    driver = start_flight(live=True, reference_frames=PASS_FRAMES, autopilot=autopilot)
    detector.may_run_in_background.clear()
    fly_pass(driver)
    fly_empty_ground(driver, 1)
    assert detector.is_waiting.wait(60)
    fly_empty_ground(driver, 30)
    add_blobs(driver, [(90, 90, FOUND)])
    assert autopilot.texts == ["FIND person"]
    assert detector.inference_count == driver.frame_count
    detector.may_run_in_background.set()
    wait_until(lambda: fly_empty_ground(driver, 1) or driver.compute_summary().reference.injected_frames)
    driver.land()


def test_failed_injection_is_a_fault_and_gives_no_estimate(start_flight, detector):
    detector.background_error = InputError("out of memory")
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver)
    fly_empty_ground(driver)
    summary = driver.land()
    assert (summary.frames, summary.verdict, summary.reference.state) == (40, "unknown", "measuring")
    assert [event.text for event in driver.read_records(Event)] == ["Target injection failed: out of memory"]


def test_ok_lapses_when_injection_stops(start_flight, detector, monkeypatch):
    monkeypatch.setattr(reference_passes, "MAX_COMPARISON_GAP_FRAMES", 20)
    monkeypatch.setattr(reference_passes, "MAX_COMPARISON_GAP_S", 10.0)
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver)
    fly_empty_ground(driver, 20)
    assert driver.compute_summary().verdict == "ok"
    detector.background_error = InputError("out of memory")
    fly_empty_ground(driver, 50)
    for summary in (driver.compute_summary(), driver.land()):
        assert (summary.verdict, summary.classes["person"].expected_recall) == ("unknown", Estimate())


def test_change_of_height_withdraws_the_estimate_until_a_new_pass(start_flight):
    driver = start_flight(reference_frames=(range(1, 21), range(61, 81)))
    fly_pass(driver, pose=make_pose(height_m=60))
    fly_empty_ground(driver, pose=make_pose(height_m=120))
    summary = driver.compute_summary()
    assert (summary.reference.state, summary.reference.changed_conditions) == (
        "withdrawn",
        ["ground_sample_distance"],
    )
    assert summary.classes["person"].expected_recall == Estimate()
    assert summary.verdict != "ok"
    assert "Fly a new one" in summary.reason
    fly_pass(driver, pose=make_pose(height_m=120))
    fly_empty_ground(driver, pose=make_pose(height_m=120))
    summary = driver.land()
    assert (summary.verdict, summary.reference.number) == ("ok", 2)


def test_missed_real_subjects_override_a_good_pass_and_the_disagreement_is_shown(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES, checks_per_minute=40)
    fly_pass(driver)
    fly_empty_ground(driver)
    assert driver.compute_summary().verdict == "ok"
    for index in range(60):
        add_blobs(driver, [(2 * index, 90, MISSED)])
    summary = driver.land()
    assert (summary.verdict, summary.basis) == ("degraded", "spot_checks")
    assert summary.classes["person"].expected_recall.value < 0.7
    assert "0.00 in spot checks" in summary.reference.disagreements["person"]


def test_excess_false_positives_withdraw_the_estimate(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES, checks_per_minute=40, false_positive_limit=0.1)
    fly_pass(driver)
    fly_empty_ground(driver)
    assert driver.compute_summary().verdict == "ok"
    for index in range(60):
        driver.add_frame(draw_blobs([(2 * index, 90, FOUND)], SIZE), [])
    summary = driver.land()
    assert (summary.failures, summary.reference.state) == (["false_alerts"], "withdrawn")
    assert summary.reference.changed_conditions == []
    assert summary.classes["person"].expected_recall == Estimate()


def test_position_picks_spread_frames_and_alerts_only_the_other_person(start_flight):
    autopilot = RecordingAutopilot()
    driver = start_flight(reference_position=HOME, lens=LENS, autopilot=autopilot, crew=True)
    for north_m in np.arange(-60, 60, 1.0):
        top = round(88 + 2 * north_m)
        blobs = [(88, top, FOUND), (160, top, FOUND)] if 0 <= top <= 176 else []
        add_blobs(driver, blobs, make_pose(north_m))
    driver.land()
    frames = [frame for frame in driver.read_records(Frame) if frame.reference_pass]
    picks = [pick for pick in driver.read_records(SpotCheckRequest) if pick.reference_pass]
    assert len(frames) == pytest.approx(96, abs=1)
    assert len(picks) == 25
    assert {(find.xyxy[0], find.reference) for find in driver.read_records(Find)} == {
        (88, True),
        (160, False),
    }
    assert len(autopilot.texts) == 1


def test_position_starts_no_pass_during_the_climb(start_flight):
    driver = start_flight(reference_position=HOME, lens=LENS)
    for height_m in range(0, 90, 2):
        add_blobs(driver, [], make_pose(height_m=height_m))
    assert driver.compute_summary().reference.state == "none"
    fly_empty_ground(driver, 6, pose=make_pose(height_m=90))
    assert driver.compute_summary().reference.state == "flying"
    driver.land()


def test_unidentified_people_are_alerted_and_the_label_marks_only_the_subjects(start_flight):
    driver = start_flight(crew=True)
    driver.session.apply_reference_command(ReferenceCommand(action="start"))
    scores = (FOUND, FOUND, MISSED, MISSED)
    add_blobs(driver, list_crew(0, scores))
    driver.session.apply_label(make_crew_label(1, scores, bystanders=[1, 3]))
    driver.land()
    finds = [(find.find, find.xyxy[0], find.reference) for find in driver.read_records(Find)]
    assert finds == [(1, 6, False), (2, 44, False), (1, 6, True), (3, 44, False), (4, 120, False)]


def test_person_at_a_subjects_pixel_after_the_pass_is_alerted(start_flight):
    driver = start_flight(reference_frames=(range(1, 3),))
    for _ in range(4):
        add_blobs(driver, [(90, 90, FOUND)])
    driver.land()
    assert [(find.frame, find.reference) for find in driver.read_records(Find)] == [(1, True), (3, False)]


def test_forgotten_pass_times_out_and_spot_checks_resume(start_flight):
    driver = start_flight(crew=True, checks_per_minute=30)
    driver.session.apply_reference_command(ReferenceCommand(action="start"))
    fly_empty_ground(driver, round(PASS_TIMEOUT_S / FRAME_INTERVAL_S) + 21)
    summary = driver.land()
    assert (summary.frames, summary.reference.picked_frames, summary.reference.state) == (
        20,
        30,
        "unlabelled",
    )
    assert summary.picked_frames > 0


@pytest.mark.parametrize("labelled_in_flight", [0, 10])
@pytest.mark.parametrize(("scores", "verdict"), [((FOUND,) * 5, "ok"), ((MISSED,) * 5, "degraded")])
def test_station_and_full_log_agree_on_labels_after_landing(
    start_flight, labelled_in_flight, scores, verdict
):
    driver = start_flight(reference_frames=PASS_FRAMES, crew=True, checks_per_minute=1e-6)
    labels = [make_crew_label(frame, scores) for frame in range(1, 21)]
    fly_pass(driver, scores)
    for label in labels[:labelled_in_flight]:
        driver.session.apply_label(label)
    fly_empty_ground(driver)
    driver.land()
    for label in labels[labelled_in_flight:]:
        driver.session.dispatcher.evaluator.add_record(label)
    (end,), picks, finds = map(driver.read_records, (EndRecord, SpotCheckRequest, Find))
    summary = compute_summary_after_landing(driver.header, end, picks, labels, [], finds)
    assert summary == driver.compute_summary()
    assert (summary.verdict, summary.reference.labelled_frames) == (verdict, 20), summary.reason


def test_injected_recall_by_ground_position_locates_the_hard_ground(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES, lens=LENS)
    fly_pass(driver, (FAINT,) * 5, make_pose())
    fly_empty_ground(driver, 30, pose=make_pose(500))
    fly_empty_ground(driver, 30, BACKGROUND_INTENSITY - 15, make_pose(1000))
    summary = driver.land()
    cells = compute_ground_cells(driver.read_records(Injection), driver.header)
    recalls = {
        (round(compute_offset_m(HOME, cell[:2]).real / 500), cell.counts.found / cell.counts.total)
        for cell in cells
    }
    assert recalls == {(1, 1.0), (2, 0.0)}
    assert sum(cell.counts.total for cell in cells) == sum(
        c.total for c in summary.reference.regions["person"]
    )


def test_later_flight_reuses_the_last_pass(start_flight):
    first = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(first)
    first.land()
    for flight_id in ("flight-2", "flight-3"):
        later = start_flight(flight_id=flight_id, reuse_reference="last")
        fly_empty_ground(later)
        summary = later.land()
        assert (summary.verdict, summary.reference.reused_from) == ("ok", "flight-1")
        assert summary.classes["person"].injected_recall.value == 1
    assert [record.action for record in later.read_records(ReferencePass)] == ["reuse"]
    assert audit_flight(later.log.directory, AuditSettings()).figures_agree


def test_pass_with_another_threshold_or_an_altered_image_is_not_reused(start_flight):
    driver = start_flight(reference_frames=PASS_FRAMES)
    fly_pass(driver)
    driver.land()
    with pytest.raises(InputError, match=r"thresholds is \[0.5\], not \[0.6\]"):
        load_reference_pass(driver.log.directory, replace(driver.header, thresholds=[0.6]))
    (driver.log.directory / "pictures" / "check-3.jpg").write_bytes(b"altered")
    with pytest.raises(InputError, match=r"check-3\.jpg.*checksum"):
        load_reference_pass(driver.log.directory, driver.header)
