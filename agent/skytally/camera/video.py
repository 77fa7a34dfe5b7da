"""A source that reads a video file.

The packets are scanned once without decoding, because a header's frame count is often wrong for an intact
file. Each packet then carries its frame number through the decoder, and a number that no decoded frame
carries is a corrupt frame. Like `decoder`, this module is imported only when a video is opened.
"""

import logging
import math
import re
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from skytally.camera.decoder import PixelConverter, decode_packet, open_container, wrap_planes
from skytally.camera.images import convert_to_image
from skytally.camera.recordings import NOMINAL_FRAMES_PER_S, RecordedSource, sanitize_text
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.camera.timeline import MAX_GAP_FRAMES, Timeline, build_timeline
from skytally.common.errors import InputError

logger = logging.getLogger(__name__)

# AVI has no timestamps. With this flag FFmpeg follows the index, instead of counting the chunks it finds.
_FILE_OPTIONS = {"fflags": "+sortdts"}
_DURATION_TOLERANCE_S = 0.1
"""The margin by which a header's duration may exceed an intact file's, because of audio padding."""
_NumberedFrames = Generator[tuple[int, av.VideoFrame], None, None]


class VideoFileSource(RecordedSource):
    """A source that yields the frames of the video at `path`. Raises InputError if it cannot be decoded."""

    def __init__(self, path: Path) -> None:
        self.name = sanitize_text(path)
        self._path = path
        self._is_closed = False
        with self._open_container() as container:
            scan = _PacketScan.from_container(container)
            if scan.first_frame_s is None:
                raise InputError(f"{self.name}: no frame of the video can be decoded")
            self._has_timestamps = scan.has_timestamps
            truncated_count = scan.count_truncated_frames(container)
            self._timeline = scan.build_timeline(container, is_truncated=truncated_count > 0)
            self.length = self._frame_count = len(self._timeline.times_s) + truncated_count
            self.duration_s = float(self._timeline.times_s[-1]) + (1 + truncated_count) * scan.interval_s
            self.image_size = scan.image_size
        self.times_s = self._timeline.times_s
        """Each frame's offset from the first frame, indexed by frame number - 1."""
        key_numbers = self._timeline.packet_numbers[np.array(scan.key_packet_indices, np.int64)]
        # Without timestamps, frames are numbered by counting the decoder's output, so none can be omitted.
        self.key_frame_numbers: NDArray[np.int64] = np.union1d(
            1, key_numbers[(key_numbers > 0) & scan.has_timestamps]
        )
        """The ascending numbers at which decoding can start. A frame costs one decode per frame since one."""

    def __iter__(self) -> Iterator[CapturedFrame | CorruptFrame]:
        return self.read_frames(count(1))

    def read_frames(self, numbers: Iterable[int]) -> Iterator[CapturedFrame | CorruptFrame]:
        """Yield the frames with the strictly ascending `numbers`, up to the end of the video.

        Each number is read only after the previous frame was yielded, so it may depend on that frame. Other
        frames are not converted, and are decoded only from the key frame before a requested one.
        """
        converter, previous_number, was_corrupt = PixelConverter(), 0, False
        with closing(_FrameCursor(self._decode_frames, self.key_frame_numbers)) as cursor:
            for number in numbers:
                frame = cursor.advance_to(number)
                if self._is_closed or (cursor.is_exhausted and number > self._frame_count):
                    return
                if frame is None:
                    corrupt = self._build_corrupt_frame(number, cursor)
                    logger.log(logging.DEBUG if was_corrupt else logging.WARNING, "%s", corrupt.reason)
                    yield corrupt
                else:
                    if frame.is_corrupt:
                        logger.info("%s: the decoder concealed errors in frame %d", self.name, number)
                    yield CapturedFrame(
                        wrap_planes(frame) or convert_to_image(converter.convert_frame(frame)),
                        number,
                        round(float(self.times_s[min(number, len(self.times_s)) - 1]), 6),
                        skipped_count=number - previous_number - 1,
                    )
                previous_number, was_corrupt = number, frame is None

    def close(self) -> None:
        """End the iteration, which owns the decoder: releasing it during a read on another thread crashes."""
        self._is_closed = True

    def _open_container(self) -> InputContainer:
        try:
            self._path.open("rb").close()
        except OSError as error:
            raise InputError(f"{self.name}: {error.strerror}") from error
        try:
            # An absolute path prevents FFmpeg from parsing `12:30.mp4` as a URL.
            container = open_container(str(self._path.absolute()), _FILE_OPTIONS)
        except OSError as error:
            raise InputError(
                f"{self.name}: not a video, or one that is corrupt or was truncated before its index"
            ) from error
        # One decoder thread uses the least CPU time per frame, and leaves the other cores to the detector.
        container.streams.video[0].codec_context.thread_count = 1
        return container

    def _decode_frames(self, cursor: "_FrameCursor") -> _NumberedFrames:
        """Yield each decoded frame with its number, which is 0 if the frame is not displayed.

        While `cursor` is seeking, packets before its key frame are discarded without decoding. So are
        non-reference frames before the requested one.
        """
        packet_numbers, output_count = iter(self._timeline.packet_numbers), 0
        sorted_numbers = np.sort(self._timeline.packet_numbers[self._timeline.packet_numbers > 0])
        with self._open_container() as container:
            stream = container.streams.video[0]
            # In H.265, a higher temporal layer may refer to a frame that is marked as a non-reference.
            can_skip_frames = self._has_timestamps and stream.codec_context.name == "h264"
            for packet in _demux_packets(container):
                if packet.stream is not stream:
                    continue
                if packet.size:
                    packet.pts = int(next(packet_numbers, 0))
                    if cursor.seek_number is not None:
                        if packet.pts != cursor.seek_number:
                            continue
                        stream.codec_context.flush_buffers()
                    cursor.record_packet(packet.pts)
                    if can_skip_frames:
                        is_requested = packet.pts >= cursor.requested_number
                        stream.codec_context.skip_frame = "DEFAULT" if is_requested else "NONREF"
                frames = decode_packet(packet)
                output_count += frames is None
                for frame in frames or ():
                    if self._has_timestamps:
                        yield frame.pts or 0, frame
                        continue
                    # Only the decoder knows the display order, which equals the file order at a key frame.
                    key_position = np.searchsorted(sorted_numbers, frame.pts or 0) if frame.key_frame else 0
                    output_count = max(output_count, int(key_position)) + 1
                    excess_count = max(0, output_count - len(sorted_numbers))
                    yield int(sorted_numbers[output_count - excess_count - 1]) + excess_count, frame

    def _build_corrupt_frame(self, number: int, cursor: "_FrameCursor") -> CorruptFrame:
        progress = f"{cursor.decoded_number} of its {self._frame_count} frames"
        missing_cause = f"is missing: the video is truncated or corrupt after {progress}"
        cause = missing_cause if cursor.is_exhausted else "cannot be decoded"
        return CorruptFrame(number, f"{self.name}: frame {number} {cause}")


class _FrameCursor:
    """A position in the output of `decode_frames`. It seeks forward to a key frame where that saves work."""

    def __init__(
        self, decode_frames: Callable[["_FrameCursor"], _NumberedFrames], key_numbers: NDArray[np.int64]
    ) -> None:
        self._decode_frames, self._key_numbers = decode_frames, key_numbers
        self._key_frame_margin = self.requested_number = 0
        self._rewind()

    def _rewind(self) -> None:
        self._frames = self._decode_frames(self)
        self._frame: av.VideoFrame | None = None
        self._max_packet_number = self.decoded_number = 0
        self.seek_number: int | None = None
        """The key frame at which decoding resumes; None unless a seek is in progress."""
        self.is_exhausted = self._has_seeked = False

    def record_packet(self, number: int) -> None:
        """Record that the decoder receives the packet of frame `number`, which completes a seek."""
        self._max_packet_number, self.seek_number = max(self._max_packet_number, number), None

    def advance_to(self, number: int) -> av.VideoFrame | None:
        """Return frame `number`, or None if the decoder does not output it."""
        self.requested_number = number
        key_index = int(self._key_numbers.searchsorted(number, "right")) - 1 - self._key_frame_margin
        key_number = int(self._key_numbers[max(0, key_index)])
        if key_number > self._max_packet_number + 1:
            self.seek_number, self._has_seeked = key_number, True
        while self.decoded_number < number and not self.is_exhausted:
            decoded_number, frame = next(self._frames, (0, None))
            self.is_exhausted = frame is None
            if decoded_number > self.decoded_number:
                self.decoded_number, self._frame = decoded_number, frame
        if self.decoded_number == number:
            return self._frame
        if self._has_seeked and not self._key_frame_margin:
            # With intra refresh, the decoder has no output for up to one key frame interval after a seek.
            logger.info("Frame %d is missing after a seek; seeking one key frame earlier from now on", number)
            self._key_frame_margin = 1
            self.close()
            self._rewind()
            return self.advance_to(number)
        return None

    def close(self) -> None:
        self._frames.close()


def _demux_packets(container: InputContainer) -> Iterator["av.Packet[Any]"]:
    """Yield the packets of all streams up to the end or a read error, then one that flushes the video."""
    try:
        yield from (packet for packet in container.demux() if packet.size)
    except av.FFmpegError as error:
        logger.warning("%s: cannot read to the end: %s", sanitize_text(container.name), error.strerror)
    flush_packet: av.Packet[Any] = av.Packet()
    flush_packet.stream = container.streams.video[0]
    yield flush_packet


@dataclass
class _PacketScan:
    """The timestamps of the video packets of one file."""

    interval_s: float
    """The nominal frame interval."""
    has_timestamps: bool
    """False if the times are in decoding order, not in display order."""
    pts_s: "array[float]" = field(default_factory=lambda: array("d"))
    segments: "array[int]" = field(default_factory=lambda: array("q"))
    key_packet_indices: list[int] = field(default_factory=list)
    first_frame_s: float | None = None
    """The time of the first frame that can be decoded."""
    image_size: tuple[int, int] = (0, 0)
    """That frame's width and height as displayed."""
    first_key_frame_s: float = math.inf
    end_s: float = 0.0
    """The end of the last packet of any stream: audio may be longer than the video."""

    @classmethod
    def from_container(cls, container: InputContainer) -> "_PacketScan":
        """Read all packets, and decode only up to the first frame."""
        stream = container.streams.video[0]
        is_raw = _is_raw_stream(container)
        is_reordered_avi = container.format.name == "avi" and stream.codec_context.name in ("h264", "hevc")
        scan = cls(
            interval_s=1 / float(stream.guessed_rate or NOMINAL_FRAMES_PER_S),
            has_timestamps=not (is_raw or is_reordered_avi),
        )
        segment, last_dts, time_s = 0, -math.inf, 0.0
        for packet in _demux_packets(container):
            tick_s = float(packet.time_base or 0)
            timestamp = packet.pts if scan.has_timestamps else packet.dts
            if timestamp is not None:
                scan.end_s = max(scan.end_s, (timestamp + (packet.duration or 0)) * tick_s)
            if packet.stream is not stream:
                continue
            if packet.size:
                time_s = time_s + scan.interval_s if timestamp is None or is_raw else timestamp * tick_s
                if packet.dts is not None and not is_raw:
                    segment, last_dts = segment + (packet.dts < last_dts), packet.dts
                if packet.is_keyframe:
                    scan.first_key_frame_s = scan.first_key_frame_s if scan.key_packet_indices else time_s
                    scan.key_packet_indices.append(len(scan.pts_s))
                packet.pts = len(scan.pts_s)
                # A trimmed MP4 flags the frames before its start; Matroska cannot store their negative times.
                is_before_start = scan.has_timestamps and timestamp is None and last_dts == -math.inf
                is_trimmed = packet.is_discard or (is_before_start and not packet.is_keyframe)
                scan.pts_s.append(math.nan if is_trimmed else time_s)
                scan.segments.append(segment)
            if scan.first_frame_s is None and (frames := decode_packet(packet)):
                scan.first_frame_s = scan.pts_s[frames[0].pts or 0]
                width, height = frames[0].width, frames[0].height
                scan.image_size = (height, width) if frames[0].rotation % 180 == 90 else (width, height)
        return scan

    def build_timeline(self, container: InputContainer, is_truncated: bool) -> Timeline:
        pts_s, segments = np.array(self.pts_s), np.array(self.segments)
        # A recording of a stream begins between key frames. Players and labelling tools omit those frames.
        start_s = min(self.first_key_frame_s, self.first_frame_s or 0.0)
        pts_s[(segments == 0) & (pts_s < start_s)] = math.nan
        may_have_gaps = not _has_sample_table(container)
        return build_timeline(
            pts_s, segments, self.interval_s, may_have_gaps=may_have_gaps, is_truncated=is_truncated
        )

    def count_truncated_frames(self, container: InputContainer) -> int:
        """Return the number of frames that the header declares after the last packet."""
        stream = container.streams.video[0]
        if _has_sample_table(container):
            return max(0, len(stream.index_entries) - len(self.pts_s))
        missing_s = 0.0
        video_end_s = float(np.nanmax(self.pts_s)) + self.interval_s
        if container.format.name == "avi":
            missing_s = stream.frames * float(stream.time_base or 0) - video_end_s
        elif container.duration and not _is_raw_stream(container):
            duration_s = container.duration / av.time_base
            if duration_s > max(self.end_s, video_end_s) + _DURATION_TOLERANCE_S:
                missing_s = min(duration_s, _read_matroska_duration_s(stream)) - video_end_s
        return min(max(0, round(missing_s / self.interval_s)), MAX_GAP_FRAMES)


def _read_matroska_duration_s(stream: av.VideoStream) -> float:
    """Return the duration of `stream` alone from its tag, or infinity if it has none."""
    match = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    return 3600 * float(match[1]) + 60 * float(match[2]) + float(match[3]) if match else math.inf


def _has_sample_table(container: InputContainer) -> bool:
    """Return whether `container` is MP4 or QuickTime, which list each frame even if its data is lost."""
    return "mp4" in container.format.name


def _is_raw_stream(container: InputContainer) -> bool:
    return bool(container.format.flags & av.format.Flags.no_timestamps.value)
