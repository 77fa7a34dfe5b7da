"""Open and decode video files and network streams with PyAV.

Import this module only when a video is opened: FFmpeg's libraries add about 15 MB to the process.
PyAV's exceptions quote the URL, which may hold a password, so only their `strerror` is passed on.
"""

import logging
from collections.abc import Generator
from functools import cache
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from skytally.common.pixels import YuvImage

logger = logging.getLogger(__name__)

# Without this flag, FFmpeg decodes a truncated frame and synthesizes its missing rows.
_STREAM_OPTIONS = {"fflags": "+discardcorrupt"}
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}
_OPTIONS_BY_SCHEME = {"rtsp": _RTSP_OPTIONS, "rtsps": _RTSP_OPTIONS}
# PyAV 17, the last for Python 3.10, rejects tags that are not UTF-8 by default. PyAV 19 has no such option.
_METADATA_ARGUMENTS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_ROTATE_CODE_BY_DEGREES = {
    90: cv2.ROTATE_90_COUNTERCLOCKWISE,
    180: cv2.ROTATE_180,
    270: cv2.ROTATE_90_CLOCKWISE,
}
_YUV_420_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le")
MIN_PLANAR_PIXEL_COUNT = 1280 * 720
"""A smaller frame is hardly scaled, so planes save little. FFmpeg converts it, exactly as for other tools."""
_BT_601, _BT_709, _BT_2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
_LUMA_WEIGHTS_BY_COLORSPACE = {1: _BT_709, 2: _BT_601, 5: _BT_601, 6: _BT_601, 9: _BT_2020}
"""Kr and Kb by the matrix code of ITU-T H.273. FFmpeg treats 2, which is unspecified, as BT.601."""


def open_container(url: str, options: dict[str, str], timeout_s: float | None = None) -> InputContainer:
    """Open `url`, which must have a video stream. Raises OSError with a message that omits `url`.

    `timeout_s` applies to the open and to each read.
    """
    try:
        container: InputContainer = av.open(
            url, "r", container_options=options, timeout=timeout_s, **_METADATA_ARGUMENTS
        )
    except av.FFmpegError as error:
        cause = "timed out" if isinstance(error, av.ExitError) else error.strerror
        raise OSError(f"cannot be opened: {cause}") from None
    streams = container.streams.video
    # FFmpeg's `tty` format renders any text file as a video.
    if not streams or streams[0].codec_context is None or container.format.name == "tty":
        container.close()
        raise OSError("has no video stream in a supported codec")
    return container


def decode_packet(packet: "av.Packet[Any]") -> list[av.VideoFrame] | None:
    """Return the frames that `packet` completes, or None if the decoder rejects it."""
    try:
        frames: list[av.VideoFrame] = packet.decode()
    except av.FFmpegError as error:
        logger.debug("Cannot decode the packet at byte %s: %s", packet.pos, error.strerror)
        return None
    return frames


def wrap_planes(frame: av.VideoFrame) -> YuvImage | None:
    """Return `frame` without color conversion, rotated as a player does; None if it is not YUV 4:2:0.

    An upright 8-bit frame is not copied. A small or odd size and a rare color matrix also give None.
    """
    name, luma_weights = frame.format.name, _LUMA_WEIGHTS_BY_COLORSPACE.get(frame.colorspace)
    if name not in _YUV_420_FORMATS or luma_weights is None or frame.width % 2 or frame.height % 2:
        return None
    if frame.width * frame.height < MIN_PLANAR_PIXEL_COUNT:
        return None
    if frame.planes[0].line_size < 0:  # the rows are stored bottom-up
        return None
    is_10_bit, planes = name.endswith("10le"), []
    for plane in frame.planes:
        rows = np.frombuffer(memoryview(plane), np.uint16 if is_10_bit else np.uint8).reshape(
            plane.height, -1
        )
        samples = rows[:, : plane.width]
        planes.append(
            _rotate_upright(cv2.convertScaleAbs(samples, alpha=1 / 4) if is_10_bit else samples, frame)
        )
    is_full_range = frame.color_range == ColorRange.JPEG or name.startswith("yuvj")
    return YuvImage(tuple(planes), _build_color_matrix(*luma_weights, is_full_range))


@cache
def _build_color_matrix(red_weight: float, blue_weight: float, is_full_range: bool) -> NDArray[np.float64]:
    """Return the 3 × 4 transform from 8-bit YUV to BGR, for the luma weights Kr and Kb."""
    luma = np.array([blue_weight, 1 - blue_weight - red_weight, red_weight])
    blue, _, red = np.eye(3)
    bgr_to_yuv = np.array([luma, (blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])
    spans, black_level = ((255, 255, 255), 0) if is_full_range else ((219, 224, 224), 16)
    gains = np.linalg.inv(bgr_to_yuv) * 255 / spans
    return np.column_stack([gains, -gains @ (black_level, 128, 128)])


def _rotate_upright(pixels: NDArray[Any], frame: av.VideoFrame) -> NDArray[Any]:
    """Apply the display rotation of `frame` to `pixels`."""
    rotate_code = _ROTATE_CODE_BY_DEGREES.get(frame.rotation % 360)
    return pixels if rotate_code is None else cv2.rotate(pixels, rotate_code)


class PixelConverter:
    """Converts one stream's frames to arrays, each at its own size.

    A filter graph takes its output buffers from a pool. `VideoFrame.reformat` allocates one per frame,
    whose page faults cost a third as much as decoding.
    """

    def __init__(self) -> None:
        self._graph = Graph()
        self._input_arguments = ""

    def convert_frame(self, frame: av.VideoFrame) -> NDArray[Any]:
        """Return the pixels of `frame`, rotated as a player does: BGR, or raw thermal data at full depth."""
        arguments = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            f":colorspace={frame.colorspace}:range={frame.color_range}"
        )
        if arguments != self._input_arguments:
            self._input_arguments = arguments
            self._graph = graph = Graph()
            graph.threads = 1
            output_format = graph.add("format", _select_pixel_format(frame.format))
            graph.link_nodes(
                graph.add("buffer", arguments), output_format, graph.add("buffersink")
            ).configure()
        self._graph.vpush(frame)
        return np.ascontiguousarray(_rotate_upright(self._graph.vpull().to_ndarray(), frame))


def _select_pixel_format(source: av.VideoFormat) -> str:
    """Return the output format for `source`. In 8 bits, a raw thermal scene would be uniform."""
    bit_depth = source.components[0].bits
    if bit_depth > 8 and source.name.startswith(("gray", "ya")):
        return "grayf32le" if source.name.startswith("grayf") else "gray16le"
    return "bgr48le" if bit_depth == 16 else "bgr24"


def read_stream(
    url: str, timeout_s: float, tls_options: dict[str, str]
) -> Generator[NDArray[Any] | YuvImage, None, None]:
    """Yield the frames of the network stream at `url`, then raise OSError when it ends or times out."""
    converter = PixelConverter()
    options = _STREAM_OPTIONS | _OPTIONS_BY_SCHEME.get(url.partition(":")[0], {}) | tls_options
    with open_container(url, options, timeout_s) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"  # one core of a board may not keep up with the stream
        try:
            for packet in container.demux(stream):
                for frame in decode_packet(packet) or ():
                    yield wrap_planes(frame) or converter.convert_frame(frame)
        except av.FFmpegError as error:
            logger.debug("Cannot read the stream: %s", error.strerror)
    raise OSError("stopped sending")
