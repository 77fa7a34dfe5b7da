"""Writers of recordings with telemetry: videos, DJI subtitles and geotagged stills."""

import math
from datetime import datetime, timedelta
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from skytally.camera.factory import open_source
from skytally.camera.settings import RecordingSettings
from skytally.telemetry.assumptions import PoseAssumptions

START_TIME = datetime(2024, 5, 4, 10, 20, 30)
LAT_DEG, LON_DEG = 46.5, 8.25
NORTH_M_PER_DEG = 111_161.0
EAST_M_PER_DEG = 76_762.0


def open_recording(path, **values):
    """Open `path` as `skytally run` does with the options `values`."""
    names = PoseAssumptions.__dataclass_fields__.keys() & values.keys()
    assumptions = PoseAssumptions(**{name: values.pop(name) for name in names})
    return open_source(str(path), recording=RecordingSettings(**values, assumptions=assumptions))


def format_keyed_entry(
    time_s, north_m=0.0, east_m=0.0, fields="[rel_alt: 50.000 abs_alt: 900.000]", start_s=0
):
    date = (START_TIME + timedelta(seconds=start_s + time_s)).isoformat(" ", "milliseconds")
    lat_deg, lon_deg = LAT_DEG + north_m / NORTH_M_PER_DEG, LON_DEG + east_m / EAST_M_PER_DEG
    return (
        f'<font size="28">FrameCnt: 1, DiffTime: 33ms\n{date}\n'
        f"[latitude: {lat_deg:.6f}] [longitude: {lon_deg:.6f}] {fields} </font>"
    )


def format_srt(entries, interval_s=1.0):
    def format_timecode(time_s):
        return (START_TIME.min + timedelta(seconds=time_s)).time().isoformat("milliseconds").replace(".", ",")

    return "".join(
        f"{index + 1}\n{format_timecode(index * interval_s)} --> "
        f"{format_timecode((index + 1) * interval_s)}\n{text}\n\n"
        for index, text in enumerate(entries)
    )


def write_video(path, frames, frames_per_s=1, size=(160, 128), creation_time=None, key_interval=250):
    """Write `frames`, which is a list of BGR images or a count of gray images of `size` pixels."""
    images = [np.full((*size[::-1], 3), 90, np.uint8)] * frames if isinstance(frames, int) else frames
    with av.open(str(path), "w", format="mp4") as container:
        if creation_time:
            container.metadata["creation_time"] = creation_time
        stream = container.add_stream("libx264", Fraction(frames_per_s), {"preset": "ultrafast", "qp": "4"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.thread_count, stream.codec_context.gop_size = 1, key_interval
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())
    return path


def write_still(path, lat_deg=LAT_DEG, lon_deg=LON_DEG, time_s=0, xmp=None, tags=(), gps=(), size=(160, 120)):
    """Write a JPEG with EXIF `tags` and `gps` tags, and the `drone-dji` properties `xmp`."""

    def split_degrees(degrees):
        minutes, seconds = divmod(abs(degrees) * 3600, 60)
        return (math.floor(minutes / 60), minutes % 60, round(seconds, 4))

    exif = Image.Exif()
    exif[Base.Make] = "DJI"
    exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = (
        f"{START_TIME + timedelta(seconds=time_s):%Y:%m:%d %H:%M:%S}"
    )
    for tag, value in dict(tags).items():
        (exif if tag < Base.ExposureTime else exif.get_ifd(IFD.Exif))[tag] = value
    exif.get_ifd(IFD.GPSInfo).update(
        {
            GPS.GPSLatitude: split_degrees(lat_deg),
            GPS.GPSLatitudeRef: "NS"[lat_deg < 0],
            GPS.GPSLongitude: split_degrees(lon_deg),
            GPS.GPSLongitudeRef: "EW"[lon_deg < 0],
            **dict(gps),
        }
    )
    properties = " ".join(f'drone-dji:{name}="{value}"' for name, value in (xmp or {}).items())
    Image.new("RGB", size).save(path, exif=exif, xmp=f"<rdf:Description {properties}/>".encode())
    return path
