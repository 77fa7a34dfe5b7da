import threading
from itertools import islice

import numpy as np
import pytest

from skytally.common.errors import InputError
from skytally.sim import flight as flight_module
from skytally.sim.flight import FRAMES_PER_S, SimulatedFlight


def are_captures_equal(first, second):
    return np.array_equal(first.image, second.image) and (first.pose, first.truth) == (
        second.pose,
        second.truth,
    )


def test_flight_yields_every_frame_with_time_pose_and_ground_truth():
    flight = SimulatedFlight(frames=5)
    captures = list(flight)
    assert (flight.simulated, flight.live, flight.length) == (True, False, 5)
    assert [capture.number for capture in captures] == [1, 2, 3, 4, 5]
    assert [capture.captured_s * FRAMES_PER_S for capture in captures] == pytest.approx([0, 1, 2, 3, 4])
    for capture in captures:
        assert (capture.image.shape, capture.image.dtype) == ((512, 640), np.uint8)
        assert capture.pose.height_m == pytest.approx(70, abs=5)
        assert capture.truth is not None


def test_frame_is_independent_of_render_order():
    flight = SimulatedFlight(3, 1200)
    expected = flight.capture(40)
    for number in range(100, 1200, 50):
        flight.capture(number)
    assert are_captures_equal(flight.capture(40), expected)
    assert are_captures_equal(flight.capture(900), SimulatedFlight(3, 1200).capture(900))


def test_different_seed_gives_different_world():
    first, second = (SimulatedFlight(seed).capture(40) for seed in (0, 1))
    assert np.abs(first.image.astype(int) - second.image).mean() > 5
    assert first.truth != second.truth


def test_flight_from_first_number_equals_suffix_of_full_flight():
    full, suffix = list(SimulatedFlight(frames=8)), list(SimulatedFlight(frames=8, first_number=6))
    assert [capture.number for capture in suffix] == [6, 7, 8]
    assert all(map(are_captures_equal, full[5:], suffix))


@pytest.mark.parametrize("paced", [False, True])
def test_flight_is_empty_when_first_number_exceeds_length(paced):
    assert list(SimulatedFlight(frames=8, paced=paced, first_number=9)) == []


def test_zero_frames_raises_input_error():
    with pytest.raises(InputError, match="at least 1 frame"):
        SimulatedFlight(frames=0)


def test_ten_hour_flight_has_people_in_last_frames():
    frame_count = 10 * 3600 * FRAMES_PER_S
    flight = SimulatedFlight(frames=frame_count)
    labels = [
        label
        for number in range(frame_count - 400, frame_count, 40)
        for label in flight.capture(number).truth
    ]
    assert "person" in {label.name for label in labels}


def test_paced_flight_yields_no_frame_before_its_timestamp():
    flight = SimulatedFlight(frames=10, paced=True)
    assert flight.live
    for capture in flight:
        assert capture.captured_s <= flight_module.time.monotonic()
    assert capture.number == 10


def test_paced_flight_counts_frames_skipped_by_slow_consumer(monkeypatch):
    class FakeClock:
        now_s = 100.0

        def monotonic(self):
            return self.now_s

    clock = FakeClock()
    monkeypatch.setattr(flight_module, "time", clock)
    observed = []
    for capture in SimulatedFlight(frames=35, paced=True):
        observed.append((capture.number, capture.skipped_count))
        clock.now_s += 10.1 / FRAMES_PER_S
    assert observed == [(1, 0), (11, 9), (21, 9), (31, 9), (35, 3)]


@pytest.mark.parametrize("paced", [False, True])
def test_close_from_another_thread_ends_iteration(paced):
    flight = SimulatedFlight(frames=10**6, paced=paced)
    captures = iter(flight)
    next(captures)
    thread = threading.Thread(target=flight.close)
    thread.start()
    thread.join()
    assert list(islice(captures, 1)) == []
