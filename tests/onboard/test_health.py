"""No detections, no camera signal and a stopped detector are distinct states."""

import numpy as np

from skytally.camera.source import CapturedFrame, NoSignal
from skytally.onboard.health import MIN_STALL_TIMEOUT_S, HealthMonitor, log_health_changes
from skytally.schema.summary import Health


def make_frame(captured_s, skipped_count=0):
    return CapturedFrame(np.zeros((2, 2), np.uint8), 1, captured_s, skipped_count=skipped_count)


def make_running_monitor():
    monitor = HealthMonitor(is_live=True, now_s=0)
    for frame_number in range(1, 11):
        monitor.record_frame(make_frame(frame_number / 10 - 0.05, skipped_count=2), frame_number / 10)
    return monitor


def test_health_reports_frame_rate_age_and_skipped_count():
    health = make_running_monitor().sample_health(1.0)
    assert (health.camera, health.detector) == ("seeing", "running")
    assert (health.frames_per_s, health.frame_age_ms, health.skipped_frames) == (10, 50, 20)


def test_state_is_starting_before_first_frame():
    health = HealthMonitor(is_live=True, now_s=0).sample_health(5)
    assert (health.camera, health.detector, health.frame_age_ms) == ("starting", "starting", None)


def test_detector_is_stopped_after_stall_timeout():
    assert make_running_monitor().sample_health(1.1 + MIN_STALL_TIMEOUT_S).detector == "stopped"


def test_slow_detector_is_not_reported_as_stopped():
    monitor = HealthMonitor(is_live=True, now_s=0)
    for now_s in (5, 10, 15):
        monitor.record_frame(make_frame(now_s - 5), now_s)
    assert monitor.sample_health(21).detector == "running"


def test_long_stall_does_not_inflate_next_timeout():
    monitor = make_running_monitor()
    monitor.record_frame(make_frame(599), 600)
    assert monitor.sample_health(601 + 4 * MIN_STALL_TIMEOUT_S).detector == "stopped"


def test_outage_duration_spans_last_valid_frame_to_next():
    monitor = make_running_monitor()
    monitor.camera_outage = NoSignal("unplugged", since_s=1.0)
    monitor.record_frame(make_frame(1.0), 2.6)  # captured before the outage began
    assert (monitor.sample_health(3).camera, monitor.sample_health(3).blind_s) == ("blind", 2)
    monitor.record_frame(make_frame(5.0), 5.1)
    assert (monitor.sample_health(6).camera, monitor.sample_health(6).blind_s) == ("seeing", 4)


def test_fault_is_logged_only_when_it_appears_and_clears(caplog):
    caplog.set_level("INFO", "skytally.onboard.health")
    healthy, faulty = Health(), Health(faults=["disk full"])
    for previous, current in ((healthy, faulty), (faulty, faulty), (faulty, healthy)):
        log_health_changes(previous, current)
    assert caplog.messages == ["Fault: disk full", "Fault cleared: disk full"]
