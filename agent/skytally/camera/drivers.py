"""Drivers for each type of live camera. A driver yields images until it raises; it never retries.

Error messages are logged and published, so none contains a URL or a pipeline, which may hold a password.
"""

import errno
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.common.errors import InputError
from skytally.common.pixels import YuvImage

RawPixels = NDArray[Any] | YuvImage
RawFrames = Generator[RawPixels, None, None]
CameraDriver = Callable[[], RawFrames]
"""Each call opens a new connection to the camera."""

# Long enough to receive a stream's next key frame. Signal loss is reported much sooner, by a separate timer.
STREAM_TIMEOUT_S = 5
TLS_URL_PREFIXES = ("https:", "rtsps:")
_LEPTON_HEIGHT_BY_SHAPE = {(122, 160): 120, (63, 80): 60}
"""The image rows in those modes of a FLIR Lepton whose last rows are telemetry."""
_RTSP_LATENCY_MS = 0  # the default of 2 s would delay every frame, and TCP needs no reordering
_LATEST_FRAME_SINK = "appsink drop=true max-buffers=1 sync=false"


def create_stream_driver(url: str, certificate_path: Path | None) -> CameraDriver:
    """Return a driver that reads the network stream at `url` with FFmpeg.

    A TLS server must present the certificate at `certificate_path`, or by default one that the system trusts.
    Raises InputError if that file is invalid.
    """
    from skytally.camera.decoder import read_stream  # deferred: it loads FFmpeg
    from skytally.camera.tls import build_tls_options

    tls_options = build_tls_options(certificate_path)  # for every scheme, because of redirects

    def read_frames() -> RawFrames:
        try:
            yield from read_stream(url, STREAM_TIMEOUT_S, tls_options)
        except OSError as error:
            # FFmpeg reports every failure of the TLS handshake as EIO.
            if url.startswith(TLS_URL_PREFIXES) and str(error).endswith(os.strerror(errno.EIO)):
                raise OSError(
                    "cannot be opened: its TLS certificate cannot be verified. Set --camera-cert to the "
                    "camera's current certificate, and check its dates against this computer's clock"
                ) from error
            raise

    return read_frames


def create_device_driver(
    path_or_index: str | int, *, width: int, height: int, fps: int, fourcc: str
) -> CameraDriver:
    """Return a driver for a USB or V4L2 camera, which selects the mode nearest to the requested one."""
    properties = [
        (cv2.CAP_PROP_FOURCC, int.from_bytes(fourcc.ljust(4).encode()[:4], "little")),
        (cv2.CAP_PROP_FRAME_WIDTH, width),
        (cv2.CAP_PROP_FRAME_HEIGHT, height),
        (cv2.CAP_PROP_FPS, fps),
    ]
    if fourcc == "Y16":
        properties.append((cv2.CAP_PROP_CONVERT_RGB, 0))  # otherwise OpenCV keeps only the high 8 bits
    # With CAP_ANY, OpenCV opens an index through GStreamer if it can, which ignores the FOURCC.
    backend = cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY
    return partial(_read_frames, path_or_index, backend, properties)


def create_gstreamer_driver(pipeline: str) -> CameraDriver:
    """Return a driver for `pipeline`, appending an appsink if it has none.

    Raises InputError if OpenCV was built without GStreamer.
    """
    if not re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()):
        raise InputError(
            "this OpenCV build has no GStreamer support. Use the system package (python3-opencv), as "
            "deploy/install.sh does, and uninstall the opencv-python packages that shadow it"
        )
    if "appsink" not in pipeline:
        pipeline += f" ! videoconvert ! video/x-raw,format=BGR ! {_LATEST_FRAME_SINK}"
    return partial(_read_frames, pipeline, cv2.CAP_GSTREAMER)


def build_jetson_pipeline(*, sensor: int, width: int, height: int, fps: int) -> str:
    """Return the GStreamer pipeline of a Jetson CSI camera. It ends in BGRx: `nvvidconv` cannot write BGR."""
    return (
        f"nvarguscamerasrc sensor-id={sensor}"
        f" ! video/x-raw(memory:NVMM),width={width},height={height},framerate={fps}/1"
        " ! nvvidconv ! video/x-raw,format=BGRx"
    )


def build_rtsp_pipeline(url: str, is_jetson: bool) -> str:
    """Return a GStreamer pipeline for the RTSP stream at `url`. `decodebin` prefers a hardware decoder.

    A Jetson's decoder writes to GPU memory, which only `nvvidconv` can read.
    """
    location = quote(url, safe=":/?#[]@$&()*+,;=%")  # no character may end the property or the element
    pipeline = (
        f'rtspsrc location="{location}" protocols=tcp latency={_RTSP_LATENCY_MS}'
        " ! application/x-rtp,media=video ! decodebin"
    )
    return f"{pipeline} ! nvvidconv ! video/x-raw,format=BGRx" if is_jetson else pipeline


def create_picamera_driver(*, sensor: int, width: int, height: int, fps: int) -> CameraDriver:
    """Return a driver for a Raspberry Pi camera. Raises InputError if picamera2 is not installed."""
    if importlib.util.find_spec("picamera2") is None:
        raise InputError("picamera2 is not installed. On Raspberry Pi OS: apt install python3-picamera2")

    def read_frames() -> RawFrames:
        from picamera2 import Picamera2

        with Picamera2(sensor) as camera:
            main_stream = {"size": (width, height), "format": "RGB888"}  # BGR order in memory
            mode = _select_sensor_mode(camera.sensor_modes, width, height, fps)
            configuration = camera.create_video_configuration(
                main=main_stream,
                sensor={"output_size": mode["size"], "bit_depth": mode["bit_depth"]},
                controls={"FrameRate": min(fps, mode["fps"])},
            )
            camera.configure(configuration)
            camera.start()
            while True:
                yield camera.capture_array()

    return read_frames


def _select_sensor_mode(modes: list[dict[str, Any]], width: int, height: int, fps: int) -> dict[str, Any]:
    """Return the mode with the widest field of view; then the nearest to `fps` and `width`, in that order.

    By default, picamera2 selects a mode by size alone, which may crop the sensor and invalidate `--hfov-deg`.
    """

    def rank_mode(mode: dict[str, Any]) -> tuple[float, ...]:
        *_, crop_width, crop_height = mode["crop_limits"]
        visible_width, mode_width = min(crop_width, crop_height * width / max(height, 1)), mode["size"][0]
        return visible_width, min(mode["fps"], fps), min(mode_width, width), -mode_width, mode["bit_depth"]

    return max(modes, key=rank_mode)


def _read_frames(source: str | int, backend: int, properties: Sequence[tuple[int, int]] = ()) -> RawFrames:
    """Yield frames from an OpenCV capture. Raises OSError with a message that follows the camera's name."""
    camera = cv2.VideoCapture(source, backend)
    try:
        if not camera.isOpened():
            raise OSError("cannot be opened")
        for property_id, value in properties:
            camera.set(property_id, value)
        while True:
            decoded, pixels = camera.read()
            if not decoded:
                raise OSError("stopped sending")
            if len(pixels) == 1:
                size = (camera.get(cv2.CAP_PROP_FRAME_HEIGHT), camera.get(cv2.CAP_PROP_FRAME_WIDTH))
                pixels = _unpack_y16(pixels, *map(int, size))
            yield pixels[: _LEPTON_HEIGHT_BY_SHAPE.get(pixels.shape[:2])]
    finally:
        camera.release()


def _unpack_y16(row: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Convert the one `row` of bytes that OpenCV 4.11 returns for Y16. Raises OSError for another format."""
    if row.nbytes != 2 * height * width:
        raise OSError(f"does not support fourcc=Y16: it sent {row.nbytes} bytes for {width}×{height} pixels")
    return row.view(np.dtype("<u2")).reshape(height, width)
