import itertools
import logging
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from skytally.camera.factory import open_source
from skytally.camera.live import CameraTimeouts, LiveCamera
from skytally.camera.source import CapturedFrame, NoSignal
from skytally.common.errors import SkytallyError
from support.camera_server import STRIPE_INTENSITY, CameraServer, make_numbered_image
from support.external_services import find_free_port, require_program, wait_until

SHORT_TIMEOUTS = CameraTimeouts(no_signal_s=0.05, retry_s=0.01, hang_s=0.3)


def read_until(items, item_type, reason=""):
    """Return the next item of `item_type` with `reason`, asserting that each frame read is complete."""
    for item in items:
        if isinstance(item, CapturedFrame):
            assert np.abs(item.image[-16:].astype(int) - STRIPE_INTENSITY).max() < 8
        if isinstance(item, item_type) and reason in getattr(item, "reason", ""):
            return item
    raise AssertionError("the source ended")


def read_new_frame(items):
    """Return the first frame captured after this call."""
    now_s = time.monotonic()
    while (frame := read_until(items, CapturedFrame)).captured_s < now_s:
        pass
    return frame


@pytest.fixture
def server():
    with CameraServer() as camera:
        yield camera


@pytest.fixture
def source(server):
    with closing(open_source(server.url)) as camera:
        yield camera


def test_no_signal_is_reported_within_two_seconds(monkeypatch):
    source = LiveCamera("camera", None)
    now_s = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now_s + 1.6)
    assert source.get_outage().reason == "camera has given no picture yet"


def test_disconnect_in_mid_frame_reports_no_signal_then_reconnects(server, source):
    items = iter(source)
    before = read_until(items, CapturedFrame)
    server.stop()
    outage = read_until(items, NoSignal, "cannot be opened")
    assert outage.since_s >= before.captured_s
    server.start()
    after = read_new_frame(items)
    assert after.number > before.number


@pytest.mark.parametrize(
    ("mode", "reason"), [("hung", "stopped sending"), ("frozen", "is frozen"), ("black", "blank picture")]
)
def test_connected_camera_without_valid_frames_reports_no_signal(server, source, mode, reason):
    items = iter(source)
    read_until(items, CapturedFrame)
    server.mode = mode
    outage = read_until(items, NoSignal, reason)
    assert [next(items), next(items)] == [outage, outage]
    server.mode = "running"
    assert read_new_frame(items).captured_s > outage.since_s


def test_stream_that_changes_resolution_is_not_rescaled(server, source):
    items = iter(source)
    assert read_until(items, CapturedFrame).image.shape == (240, 320, 3)
    server.make_image = lambda number: np.tile(make_numbered_image(number), (2, 2, 1))
    first_large_number = server.frame_count + 2
    while (frame := read_until(items, CapturedFrame)).number < first_large_number:
        pass
    assert frame.image.shape == (480, 640, 3)


def test_slow_consumer_gets_latest_frame_and_skipped_count():
    images, drained, finished = (
        [make_numbered_image(n) for n in range(9)],
        threading.Event(),
        threading.Event(),
    )
    first_consumed = threading.Event()

    def read_frames():
        yield images[0]
        first_consumed.wait()
        yield from images[1:]
        drained.set()
        finished.wait()

    with closing(LiveCamera("camera", read_frames)) as source:
        items = iter(source)
        first = read_until(items, CapturedFrame)
        first_consumed.set()
        drained.wait()
        latest = read_until(items, CapturedFrame)
        finished.set()
    assert [(frame.number, frame.skipped_count) for frame in (first, latest)] == [(1, 0), (9, 7)]
    assert np.array_equal(latest.image, images[-1])


def test_outage_is_reported_while_consumer_is_busy():
    restored, finished = threading.Event(), threading.Event()

    def read_frames():
        yield make_numbered_image(1)
        restored.wait()
        yield make_numbered_image(2)
        drained.set()
        finished.wait()

    drained = threading.Event()
    with closing(LiveCamera("camera", read_frames, CameraTimeouts(no_signal_s=0.05))) as source:
        items = iter(source)
        first = read_until(items, CapturedFrame)
        assert wait_until(source.get_outage).since_s == first.captured_s
        restored.set()
        drained.wait()
        assert next(items) == NoSignal("camera stopped sending", first.captured_s)
        assert next(items).number == 2
        finished.set()


@pytest.fixture
def hang_event():
    event = threading.Event()
    yield event
    event.set()


def test_hung_read_is_abandoned(hang_event):
    numbers, target_frame_count = itertools.count(), 1

    def read_frames():
        if source._frame_count < target_frame_count:  # otherwise a slow test gets a later frame
            yield make_numbered_image(next(numbers))
        hang_event.wait()

    with closing(LiveCamera("camera", read_frames, SHORT_TIMEOUTS)) as source:
        items = iter(source)
        read_until(items, CapturedFrame)
        read_until(items, NoSignal)
        target_frame_count = 2
        assert read_until(items, CapturedFrame).number == 2


def test_repeated_driver_hangs_raise_at_thread_limit(hang_event):
    def read_frames():
        hang_event.wait()
        yield from ()

    with closing(LiveCamera("camera", read_frames, CameraTimeouts(0, 0, 0))) as source:
        with pytest.raises(SkytallyError, match="hung 8 times"):
            list(source)
        assert source.get_outage()


def test_driver_exception_reports_no_signal_and_is_retried():
    attempts = itertools.count(1)

    def read_frames():
        raise RuntimeError(f"attempt {next(attempts)}")

    with closing(LiveCamera("camera", read_frames, SHORT_TIMEOUTS)) as source:
        items = iter(source)
        first = read_until(items, NoSignal, "attempt")
        wait_until(lambda: read_until(items, NoSignal, "attempt") != first)


def test_16_bit_frames_are_converted_to_8_bits():
    def read_frames():
        yield make_numbered_image(1)[..., 0].astype(np.uint16) + 30_000

    with closing(LiveCamera("camera", read_frames)) as source:
        image = next(item for item in source if isinstance(item, CapturedFrame)).image
    assert (image.dtype, image.shape) == (np.uint8, (240, 320))
    assert np.ptp(image) > 150


def test_h264_stream_over_udp_is_decoded():
    url = f"udp://127.0.0.1:{find_free_port()}"
    arguments = (
        "-v error -re -f lavfi -i testsrc2=s=160x120:r=20 -c:v libx264 -preset ultrafast -g 10 -f mpegts"
    )
    with subprocess.Popen(
        [require_program("ffmpeg"), *arguments.split(), url], stdin=subprocess.DEVNULL
    ) as sender:
        try:
            with closing(open_source(url)) as source:
                frame = next(item for item in source if isinstance(item, CapturedFrame))
        finally:
            sender.kill()
    assert frame.image.shape == (120, 160, 3)


def test_password_is_absent_from_outage_reason_and_stderr():
    script = (
        f"import sys; from {open_source.__module__} import open_source; "
        "print(next(iter(open_source(sys.argv[1]))))"
    )
    url = f"rtsp://admin:hunter2@127.0.0.1:{find_free_port()}/main?token=hunter2"
    result = subprocess.run([sys.executable, "-c", script, url], capture_output=True, text=True)
    assert NoSignal.__name__ in result.stdout
    assert result.stderr == ""
    assert "hunter2" not in result.stdout


def test_repeated_driver_error_is_logged_once_per_outage(caplog):
    attempts, restored = itertools.count(), threading.Event()

    def read_frames():
        if not restored.is_set():
            next(attempts)
            raise OSError("cannot be opened")
        yield make_numbered_image(1)

    caplog.set_level(logging.INFO)
    with closing(LiveCamera("camera", read_frames, CameraTimeouts(0.05, 0.01))) as source:
        items = iter(source)
        for _ in range(3):
            read_until(items, NoSignal, "cannot be opened")
        restored.set()
        read_until(items, CapturedFrame)
    assert next(attempts) > 1
    assert sum(bool(record.exc_info) for record in caplog.records) == 1
    assert caplog.text.count("No camera signal") == 1
    assert caplog.text.count("recovered after") == 1


@pytest.mark.parametrize("scheme", ["rtsp", "rtsps", "http", "https", "rtmp"])
def test_password_is_absent_from_log(caplog, scheme):
    caplog.set_level(logging.DEBUG)
    with closing(
        open_source(f"{scheme}://admin:hunter2@127.0.0.1:{find_free_port()}/main?token=hunter2")
    ) as source:
        read_until(iter(source), NoSignal, "cannot be opened")
    assert "reconnecting" in caplog.text
    assert "hunter2" not in caplog.text
