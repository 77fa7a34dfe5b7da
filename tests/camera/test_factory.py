import sys
from contextlib import closing
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from skytally.camera import drivers
from skytally.camera.factory import open_source
from skytally.camera.source import CapturedFrame, NoSignal
from skytally.common.errors import InputError
from support.camera_server import STRIPE_INTENSITY

# open_source does not connect; a camera connects when its first frame is requested.


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("rtsp://admin:hunter2@127.0.0.1:554/main", "rtsp://127.0.0.1:554"),
        ("RTSP://admin:hun@ter2@127.0.0.1/main", "rtsp://127.0.0.1"),
        ("rtsp://admin:hun/ter2@127.0.0.1/main", "rtsp://…"),
        ("rtsp://admin:hun#ter2@127.0.0.1", "rtsp://…"),
        ("http://127.0.0.1:81?user=admin&pwd=hunter2", "http://127.0.0.1:81"),
        ("rtsp://127.0.0.1/user=admin_password=hunter2_channel=1", "rtsp://127.0.0.1"),
        ("udp://@127.0.0.1:5600", "udp://127.0.0.1:5600"),
        ("/dev/video7?width=640&height=512&fourcc=y16", "/dev/video7"),
        ("7", "camera 7"),
    ],
)
def test_camera_is_live_and_name_omits_password(spec, name):
    source = open_source(spec)
    assert (source.name, source.live, source.length) == (name, True, None)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "empty"),
        ("missing.mp4", "missing.mp4: no such file"),
        ("rtps://admin:hunter2@127.0.0.1/", "starts with one of rtsp://"),
        ("rtsp:/admin:hunter2@127.0.0.1/", "starts with one of rtsp://"),
        ("srt://127.0.0.1:9000?passphrase=hunter2", "gst:srtsrc"),
        ("admin:hunter2@127.0.0.1/main", "no such file"),
        ("rtsp//127.0.0.1/main?password=hunter2", "no such file"),
        ("/dev/video7?widht=640", "no setting 'widht'; it takes width"),
        ("picamera2?fps=fast", "fps must be an integer"),
    ],
)
def test_invalid_source_error_omits_password(spec, message):
    with pytest.raises(InputError, match=message) as error:
        open_source(spec)
    assert "hunter2" not in str(error.value)


def test_absent_usb_camera_reports_no_signal(tmp_path):
    with closing(open_source("/dev/v4l/by-id/not-plugged-in")) as source:
        first = next(iter(source))
    assert isinstance(first, NoSignal)
    assert first.reason == "/dev/v4l/by-id/not-plugged-in cannot be opened"


@pytest.mark.parametrize("spec", ["gst:videotestsrc", "jetson-csi", "rtsp+hw://127.0.0.1/main"])
def test_missing_gstreamer_error_names_package(monkeypatch, spec):
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:    NO\n")
    with pytest.raises(InputError, match="python3-opencv"):
        open_source(spec)


def test_gstreamer_source_name_omits_properties(monkeypatch):
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:    YES (1.20.3)\n")
    assert open_source("gst:rtspsrc user-pw=hunter2 ! decodebin").name == "gst:rtspsrc"


def test_hardware_decoded_stream_escapes_and_hides_password(monkeypatch):
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:    YES (1.20.3)\n")
    assert open_source("rtsp+hw://admin:hunter2@127.0.0.1:8554/main").name == "rtsp://127.0.0.1:8554"
    assert drivers.build_rtsp_pipeline('rtsp://admin:a" ! b%40@127.0.0.1/main', is_jetson=True).split(
        " ! "
    ) == [
        'rtspsrc location="rtsp://admin:a%22%20%21%20b%40@127.0.0.1/main" protocols=tcp latency=0',
        "application/x-rtp,media=video",
        "decodebin",
        "nvvidconv",
        "video/x-raw,format=BGRx",
    ]


def test_jetson_pipeline_ends_in_bgrx():
    assert drivers.build_jetson_pipeline(sensor=1, width=1280, height=720, fps=60).split(" ! ") == [
        "nvarguscamerasrc sensor-id=1",
        "video/x-raw(memory:NVMM),width=1280,height=720,framerate=60/1",
        "nvvidconv",
        "video/x-raw,format=BGRx",
    ]


def test_missing_picamera2_error_names_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "picamera2", None)
    with pytest.raises(InputError, match="python3-picamera2"):
        open_source("picamera2")


FAKE_PICAMERA2_MODULE = """
import time
from support.camera_server import make_numbered_image

class Picamera2:
    calls = []
    sensor_modes = [  # Camera Module 2
        {"size": (640, 480), "bit_depth": 10, "fps": 103.33, "crop_limits": (1000, 752, 1280, 960)},
        {"size": (1640, 1232), "bit_depth": 10, "fps": 41.85, "crop_limits": (0, 0, 3280, 2464)},
        {"size": (1920, 1080), "bit_depth": 10, "fps": 47.57, "crop_limits": (680, 692, 1920, 1080)},
        {"size": (3280, 2464), "bit_depth": 10, "fps": 21.19, "crop_limits": (0, 0, 3280, 2464)},
    ]
    def __init__(self, sensor): self.calls.append(sensor)
    def __enter__(self): return self
    def __exit__(self, *_): self.calls.append("close")
    def create_video_configuration(self, **settings): return settings
    def configure(self, settings): self.calls.append(settings["main"]); Picamera2.settings = settings
    def start(self): self.calls.append("start")
    def capture_array(self): return make_numbered_image(time.monotonic_ns())
"""


def test_picamera2_is_configured_for_bgr_byte_order(tmp_path, monkeypatch):
    (tmp_path / "picamera2.py").write_text(FAKE_PICAMERA2_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(open_source("picamera2?sensor=1&width=320&height=240")) as source:
        frame = next(item for item in source if isinstance(item, CapturedFrame))
    calls = sys.modules.pop("picamera2").Picamera2.calls
    assert calls[:3] == [1, {"size": (320, 240), "format": "RGB888"}, "start"]
    assert frame.image[-1, 0].tolist() == [STRIPE_INTENSITY] * 3


@pytest.mark.parametrize(
    ("width", "height", "fps", "expected_size"),
    [(1920, 1080, 30, (1640, 1232)), (1920, 1080, 15, (3280, 2464)), (640, 480, 90, (1640, 1232))],
)
def test_picamera2_uses_uncropped_sensor_mode(tmp_path, monkeypatch, width, height, fps, expected_size):
    (tmp_path / "picamera2.py").write_text(FAKE_PICAMERA2_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    next(drivers.create_picamera_driver(sensor=0, width=width, height=height, fps=fps)())
    settings = sys.modules.pop("picamera2").Picamera2.settings
    assert settings["sensor"] == {"output_size": expected_size, "bit_depth": 10}


@pytest.mark.parametrize("is_byte_row", [False, True], ids=["OpenCV 4.6", "OpenCV 4.11"])
def test_lepton_by_index_gives_y16_image_without_telemetry_rows(monkeypatch, is_byte_row):
    raw = np.random.default_rng(0).integers(29_000, 30_000, (122, 160), np.uint16)
    capture = Mock(get={cv2.CAP_PROP_FRAME_WIDTH: 160.0, cv2.CAP_PROP_FRAME_HEIGHT: 122.0}.get)
    capture.read.return_value = (True, raw.view(np.uint8).reshape(1, -1) if is_byte_row else raw)
    monkeypatch.setattr(cv2, "VideoCapture", Mock(return_value=capture))
    pixels = next(drivers.create_device_driver(0, width=160, height=122, fps=9, fourcc="Y16")())
    assert np.array_equal(pixels, raw[:120])
    cv2.VideoCapture.assert_called_once_with(0, cv2.CAP_V4L2)
