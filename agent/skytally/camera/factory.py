"""Create a frame source from the value of `--source`.

An unreadable recording, or a camera type that this installation does not support, is an input error.
An absent camera only has no signal: it may be connected, or finish booting, at any time.
"""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from skytally.camera import drivers
from skytally.camera.directory import FileSelection, select_files
from skytally.camera.images import is_image_path, read_image
from skytally.camera.live import LiveCamera
from skytally.camera.settings import NO_TELEMETRY, RecordingSettings
from skytally.camera.source import FrameSource
from skytally.common.errors import InputError

STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "http", "https", "udp", "rtp", "tcp")

_DEFAULT_MODE = {"width": 1920, "height": 1080, "fps": 30}
_FRAMES_ONLY = RecordingSettings(telemetry=NO_TELEMETRY, prefers_stills=True)
_JETSON_MARKER_PATH = Path("/etc/nv_tegra_release")
_URL_PATTERN = re.compile(r"([a-z][a-z0-9+]+):(/.*)", re.IGNORECASE | re.DOTALL)


def open_source(
    spec: str, camera_cert: Path | None = None, recording: RecordingSettings = _FRAMES_ONLY
) -> FrameSource:
    """Return the source for `spec`: a path, a stream URL, a `gst:` pipeline or a camera with its settings.

    A live camera connects only when it is iterated. Raises InputError, with no credentials in its message,
    if `spec` is invalid.
    """
    if not spec:
        raise InputError("the source is empty: specify a video, a directory of videos or images, or a camera")
    if os.path.isfile(spec) or os.path.isdir(spec):  # noqa: PTH112, PTH113 (Path raises on a long pipeline)
        return _open_recording(Path(spec), recording)
    if spec.startswith("gst:"):
        pipeline = spec.removeprefix("gst:").strip()
        first_element = re.split(r"\W", pipeline)[0]  # its properties may contain a password
        return LiveCamera(f"gst:{first_element}", drivers.create_gstreamer_driver(pipeline))
    if url := _URL_PATTERN.fullmatch(spec):
        return _open_stream(url[1].lower(), url[2], camera_cert)
    name, _, query = spec.partition("?")
    if name == "jetson-csi":
        pipeline = drivers.build_jetson_pipeline(**_parse_camera_settings(name, query, sensor=0))
        return LiveCamera(name, drivers.create_gstreamer_driver(pipeline))
    if name == "picamera2":
        settings = _parse_camera_settings(name, query, sensor=0)
        return LiveCamera(name, drivers.create_picamera_driver(**settings))
    if name.startswith("/dev/"):
        settings = _parse_camera_settings(name, query, fourcc="MJPG")
        return LiveCamera(name, drivers.create_device_driver(name, **settings))
    if re.fullmatch(r"[0-9]{1,2}", name):
        settings = _parse_camera_settings(name, query, fourcc="MJPG")
        return LiveCamera(f"camera {name}", drivers.create_device_driver(int(name), **settings))
    redacted_spec = re.sub(r":.*@", ":…@", spec).partition("?")[0]
    raise InputError(f"{redacted_spec}: no such file, directory or camera type")


def _open_recording(path: Path, settings: RecordingSettings) -> FrameSource:
    """Open the file or directory `path`. The imports are deferred: they load FFmpeg and Pillow."""
    if path.is_dir():
        selection = select_files(path, settings)
    elif is_image_path(path):
        read_image(path)  # raise now instead of logging a flight whose only frame is corrupt
        selection = FileSelection([path], has_videos=False, notes=[])
    else:
        selection = FileSelection([path], has_videos=True, notes=[])
    if selection.has_videos:
        from skytally.camera.video_flight import VideoFlightSource

        return VideoFlightSource(path, selection, settings)
    from skytally.camera.still_flight import StillFlightSource

    return StillFlightSource(selection, settings)


def _open_stream(scheme: str, remainder: str, camera_cert: Path | None) -> FrameSource:
    """Create a camera for the URL `scheme`:`remainder`. The error omits the URL, which may hold a secret."""
    if scheme == "srt":
        raise InputError("PyAV is built without SRT; use the source 'gst:srtsrc uri=srt://… ! decodebin'")
    if scheme == "rtsp+hw" and remainder.startswith("//"):
        pipeline = drivers.build_rtsp_pipeline(f"rtsp:{remainder}", _JETSON_MARKER_PATH.exists())
        return LiveCamera(f"rtsp://{_extract_host(remainder[2:])}", drivers.create_gstreamer_driver(pipeline))
    if scheme not in STREAM_SCHEMES or not remainder.startswith("//"):
        raise InputError(f"a stream URL starts with one of {'://, '.join(STREAM_SCHEMES)}://")
    name = f"{scheme}://{_extract_host(remainder[2:])}"
    return LiveCamera(name, drivers.create_stream_driver(f"{scheme}:{remainder}", camera_cert))


def _extract_host(address: str) -> str:
    """Return only the host and port: cameras accept passwords in the user info, the path and the query."""
    authority, *path = re.split(r"[/?#]", address, maxsplit=1)
    if "@" in "".join(path):  # the password may contain a slash, so `authority` may end with its prefix
        return "…"
    return authority.rpartition("@")[2]


def _parse_camera_settings(name: str, query: str, **defaults: int | str) -> dict[str, Any]:
    """Return _DEFAULT_MODE and `defaults`, overridden by the query string `query`."""
    settings: dict[str, int | str] = {**_DEFAULT_MODE, **defaults}
    for key, value in parse_qsl(query, keep_blank_values=True):
        if key not in settings:
            raise InputError(f"{name}: no setting {key!r}; it takes {', '.join(settings)}")
        if isinstance(settings[key], str):
            settings[key] = value.upper()
        elif re.fullmatch(r"[0-9]{1,5}", value):
            settings[key] = int(value)
        else:
            raise InputError(f"{name}: {key} must be an integer in [0, 99999], got {value!r}")
    return settings
