import signal
import threading
import time
from contextlib import closing
from itertools import count

import pytest

from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.detector.pool import InferencePool, detect_all
from support.graphs import draw_blobs, open_detector, write_blob_detector


@pytest.fixture
def detector(tmp_path):
    return open_detector(write_blob_detector(tmp_path / "m.onnx"))


def make_frame(number):
    return CapturedFrame(draw_blobs([(number % 100, 8, 0.8)]), number, 0.0)


@pytest.mark.parametrize("live", [False, True])
def test_results_keep_source_order_and_match_their_frames(detector, live):
    items = [
        CorruptFrame(number, "bad") if number % 7 == 0 else make_frame(number) for number in range(1, 60)
    ]
    results = [
        (item.number, detections and detections.xyxy[0, 0])
        for item, detections in detect_all(detector, items, live)
    ]
    assert results == [(number, None if number % 7 == 0 else number) for number in range(1, 60)]


def test_source_error_is_raised_after_preceding_frames(detector):
    def read_then_fail():
        yield from map(make_frame, range(1, 6))
        raise OSError("unplugged")

    numbers = []
    with pytest.raises(OSError, match="unplugged"):
        for item, _ in detect_all(detector, read_then_fail()):
            numbers.append(item.number)
    assert numbers == [1, 2, 3, 4, 5]


def test_slow_consumer_applies_backpressure_and_close_stops_threads(detector):
    initial_threads, numbers = set(threading.enumerate()), count(1)
    with closing(detect_all(detector, map(make_frame, numbers))) as results:
        next(results)
    assert next(numbers) <= max(2, detector.workers) + 2
    assert set(threading.enumerate()) <= initial_threads


def test_hung_source_does_not_block_consumer(detector):
    unblocked = threading.Event()

    def read_after_unblock():
        unblocked.wait()
        yield make_frame(1)

    pool = InferencePool(detector, read_after_unblock(), live=True)
    assert pool.get_result(0.01) is None
    unblocked.set()
    assert pool.get_result()[0].number == 1
    assert pool.stop()


def test_timeout_expires_when_signal_handler_outlasts_it(detector):
    unblocked = threading.Event()

    def read_after_unblock():
        unblocked.wait(20)
        yield make_frame(1)

    pool = InferencePool(detector, read_after_unblock(), live=True)
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    sender = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    sender.start()
    result = pool.get_result(0.3)
    sender.join()
    signal.signal(signal.SIGUSR1, previous_handler)
    unblocked.set()
    assert result is None
    assert pool.stop()
