import os
import subprocess
import sys
from contextlib import closing

import av
import cv2
import numpy as np
import pytest

from skytally.camera.decoder import decode_packet
from skytally.camera.factory import open_source
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.camera.video import VideoFileSource
from skytally.common.errors import InputError
from skytally.common.pixels import resize_image
from support.camera_server import make_numbered_image, read_all_frames
from support.external_services import require_program

H264 = "-c:v libx264 -preset veryfast -g 10 -sc_threshold 0"
FRAME_COUNT = 40


def write_video(path):
    """Write a 10 frame/s video to `path`, in which a white bar at the top grows by 4 pixels per frame."""
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter_fourcc(*"mp4v"), 10, (320, 240))
    for number in range(1, FRAME_COUNT + 1):
        image = make_numbered_image(number)
        image[:32] = 0
        image[:32, : 4 * number] = 255
        writer.write(image)
    writer.release()
    return path


def run_ffmpeg(arguments, output_path):
    command = [require_program("ffmpeg"), "-nostdin", *arguments.split(), output_path]
    subprocess.run(command, capture_output=True, check=True)
    return output_path


def remux_with_rotation(path, degrees):
    output_path = path.with_name("rotated.mp4")
    with av.open(path) as source, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(degrees)
        packet = next(source.demux())
        packet.stream = stream
        output.mux(packet)
    return output_path


def read_bar_number(frame):
    return (frame.image[8, :, 0] > 128).sum() / 4


@pytest.fixture(scope="module")
def h264_video(tmp_path_factory):
    """The video of `write_video` with B-frames and a key frame each second."""
    directory = tmp_path_factory.mktemp("videos")
    return run_ffmpeg(f"-i {write_video(directory / 'mpeg4.avi')} {H264}", directory / "h264.mp4")


@pytest.mark.parametrize("name", ["flight.avi", "บิน 12:30 100%d.mp4", "flight.mkv"])
def test_video_yields_every_frame_in_order_with_timestamp(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / f"plain{name[-4:]}").rename(name)
    frames = read_all_frames(name)
    assert [frame.number for frame in frames] == list(range(1, FRAME_COUNT + 1))
    assert [frame.captured_s for frame in frames] == pytest.approx(np.arange(FRAME_COUNT) / 10)
    assert [(frame.image[8, :, 0] > 128).sum() / 4 for frame in frames] == list(range(1, FRAME_COUNT + 1))


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_frames_after_truncation_are_reported_as_corrupt(tmp_path, suffix):
    path = write_video(tmp_path / f"flight{suffix}")
    os.truncate(path, path.stat().st_size // 3)
    *frames, last = read_all_frames(path)
    assert any(isinstance(frame, CapturedFrame) for frame in frames)
    assert isinstance(last, CorruptFrame)
    assert [frame.number for frame in (*frames, last)] == list(range(1, FRAME_COUNT + 1))
    assert f"of its {FRAME_COUNT} frames" in last.reason


@pytest.mark.parametrize("suffix", [".avi", ".flv", ".mkv", ".mp4", ".ts"])
def test_frames_after_damage_keep_their_numbers(tmp_path, h264_video, suffix):
    path = run_ffmpeg(f"-i {h264_video} -c copy", tmp_path / f"flight{suffix}")
    data = bytearray(path.read_bytes())
    length = len(data) // 8
    data[3 * length : 4 * length] = bytes(length)
    path.write_bytes(data)
    frames = read_all_frames(path)
    assert [frame.number for frame in frames] == list(range(1, FRAME_COUNT + 1))
    assert any(isinstance(frame, CorruptFrame) for frame in frames)
    assert [read_bar_number(frame) for frame in frames[30:]] == list(range(31, FRAME_COUNT + 1))


@pytest.mark.parametrize("suffix", [".mkv", ".ts"])
def test_timestamp_gap_at_constant_rate_is_reported_as_corrupt_frames(tmp_path, h264_video, suffix):
    arguments = f"-i {h264_video} -vf select='not(between(n,20,23))' -vsync vfr {H264}"
    frames = read_all_frames(run_ffmpeg(arguments, tmp_path / f"flight{suffix}"))
    assert [frame.number for frame in frames if isinstance(frame, CorruptFrame)] == [21, 22, 23, 24]
    assert [(read_bar_number(frame), frame.captured_s) for frame in frames[24:26]] == [(25, 2.4), (26, 2.5)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("edit-list.mp4", "-ss 1.3 -i {} -t 1.5 -c copy"),
        ("cut-in-b-frames.mkv", "-ss 1.3 -i {} -t 1.3 -c copy"),
        ("starts-between-key-frames.ts", "-i {} -ss 1.3 -c copy -copyinkf"),
        ("long-audio.mkv", "-i {} -f lavfi -i sine=d=6 -c:v copy -c:a aac"),
        ("late-start.mkv", "-i {} -c copy -output_ts_offset 100"),
        ("b-frames.avi", "-i {} -c copy"),
        ("raw.h264", "-i {} -c copy"),
        ("rate-change.mkv", "-i {} -vf select='lt(n,15)+not(mod(n,2))' -vsync vfr " + H264),
        ("irregular.mkv", "-i {} -vf select='mod(n,3)*mod(n,7)' -vsync vfr " + H264),
        ("paused.mp4", "-i {} -vf select='not(between(n,20,23))' -vsync vfr " + H264),
    ],
)
def test_intact_video_has_exact_length_and_no_corrupt_frame(tmp_path, h264_video, name, arguments):
    path = run_ffmpeg(arguments.format(h264_video), tmp_path / name)
    with av.open(path) as container:
        expected_count = sum(1 for _ in container.decode(video=0))
    source = open_source(str(path))
    assert [type(frame) for frame in source] == [CapturedFrame] * expected_count
    assert source.length == expected_count > 10


@pytest.mark.parametrize("suffix", [".h264", ".ts"])
def test_concatenated_videos_keep_each_resolution(tmp_path, h264_video, suffix):
    small = run_ffmpeg(f"-i {h264_video} -s 100x76 {H264}", tmp_path / f"small{suffix}")
    large = run_ffmpeg(f"-i {h264_video} -c copy", tmp_path / f"large{suffix}")
    small.write_bytes(small.read_bytes() + large.read_bytes())
    frames = read_all_frames(small)
    assert [frame.image.shape for frame in frames] == [(76, 100, 3)] * 40 + [(240, 320, 3)] * 40
    assert [frame.captured_s for frame in frames] == pytest.approx(np.arange(80) / 10)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_video_is_rotated_counterclockwise_by_its_display_matrix(tmp_path, degrees):
    image = make_numbered_image(1)
    with av.open(tmp_path / "rotated.mov", "w") as container:
        stream = container.add_stream("png", 10, width=320, height=240, pix_fmt="rgb24")
        stream.set_display_rotation(degrees)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")) + stream.encode())
    (frame,) = read_all_frames(tmp_path / "rotated.mov")
    assert np.array_equal(frame.image, np.rot90(image, degrees // 90))


@pytest.mark.parametrize("color_range", ["tv", "pc"])
def test_bt709_colors_are_preserved(tmp_path, color_range):
    arguments = (
        f"-f lavfi -i color=0xE05020:64x48:d=0.1,format=rgb24 -pix_fmt yuv420p -colorspace bt709 {H264} "
        f"-vf scale=out_color_matrix=bt709:out_range={color_range} -color_range {color_range}"
    )
    frame = read_all_frames(run_ffmpeg(arguments, tmp_path / "orange.mp4"))[0]
    assert frame.image[20, 20].tolist() == pytest.approx([0x20, 0x50, 0xE0], abs=4)


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray12le", "yuv444p16le", "gbrp16le"])
def test_raw_thermal_video_keeps_contrast(tmp_path, pixel_format):
    scene = "nullsrc=s=64x48:r=5:d=1,format=gray16le,geq=lum=29000+X*3"
    path = run_ffmpeg(f"-f lavfi -i {scene} -c:v ffv1 -pix_fmt {pixel_format}", tmp_path / "raw.mkv")
    assert [np.ptp(frame.image) > 150 for frame in read_all_frames(path)] == [True] * 5


def test_name_and_tag_that_are_not_utf8_are_accepted(tmp_path, h264_video):
    text = os.fsdecode(b"caf\xe9")
    path = run_ffmpeg(f"-i {h264_video} -c copy -metadata title={text}", tmp_path / f"{text}.avi")
    assert len(read_all_frames(path)) == FRAME_COUNT


def test_mp4_truncated_before_index_is_rejected(tmp_path):
    path = write_video(tmp_path / "flight.mp4")
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=r"flight\.mp4: .*truncated"):
        read_all_frames(path)


def test_reference_video_yields_all_frames(data):
    with closing(open_source(str(data / "pets09" / "vtest.avi"))) as source:
        assert source.length == 795
        assert [type(frame) for frame in source] == [CapturedFrame] * 795


@pytest.mark.parametrize(
    ("name", "frame_count", "corrupt_count"),
    [
        ("lost-frames/gap.mkv", 120, 5),
        ("lost-frames/gap.ts", 120, 4),
        ("intact-video/trimmed.mp4", 45, 0),
        ("intact-video/long_audio.mkv", 30, 0),
    ],
)
def test_reference_case_has_expected_frame_counts(data, name, frame_count, corrupt_count):
    frames = read_all_frames(data / "cases" / name)
    assert len(frames) == frame_count
    assert sum(isinstance(frame, CorruptFrame) for frame in frames) == corrupt_count


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("closed-gop.mp4", "-c copy"),
        ("open-gop.mkv", f"{H264} -x264-params open-gop=1:b-adapt=0"),
        ("intra-refresh.mp4", f"{H264} -bf 0 -x264-params intra-refresh=1"),
        ("open-gop-hevc.ts", "-c:v libx265 -preset ultrafast -g 10"),
        ("no-timestamps.h264", "-c copy"),
    ],
)
def test_requested_frames_equal_those_of_sequential_read(tmp_path, h264_video, name, arguments):
    source = VideoFileSource(run_ffmpeg(f"-i {h264_video} {arguments}", tmp_path / name))
    expected_images = [frame.image for frame in source]
    rng = np.random.default_rng(0)
    random_numbers = [sorted(rng.choice(FRAME_COUNT, 3, replace=False) + 1) for _ in range(6)]
    for numbers in ([11, 31], [20, 21], [30, 40], *random_numbers):
        frames = list(source.read_frames([*map(int, numbers), FRAME_COUNT + 1]))
        assert [frame.number for frame in frames] == numbers
        assert all(np.array_equal(frame.image, expected_images[frame.number - 1]) for frame in frames)


def test_only_packets_from_preceding_key_frame_are_decoded(tmp_path, h264_video, monkeypatch):
    source = VideoFileSource(run_ffmpeg(f"-i {h264_video} {H264} -bf 0", tmp_path / "flight.mp4"))
    decoded_numbers = []

    def record_and_decode(packet):
        decoded_numbers.append(packet.pts)
        return decode_packet(packet)

    monkeypatch.setattr("skytally.camera.video.decode_packet", record_and_decode)
    frames = list(source.read_frames([11, 13, 32]))
    assert source.key_frame_numbers.tolist() == [1, 11, 21, 31]
    assert decoded_numbers == [11, 12, 13, 31, 32]
    assert [(frame.captured_s, frame.skipped_count) for frame in frames] == [(1.0, 10), (1.2, 1), (3.1, 18)]


@pytest.mark.parametrize(
    ("pixel_format", "matrix", "color_range", "size", "degrees"),
    [
        ("yuv420p", "bt709", "tv", (192, 270), 0),
        ("yuv420p", "smpte170m", "pc", (190, 142), 90),
        ("yuv420p10le", "bt2020nc", "tv", (190, 142), 180),
        ("yuv420p10le", "bt709", "pc", (192, 144), 270),
        ("yuv420p", "bt709", "tv", (191, 143), 0),
        ("yuv422p", "bt709", "tv", (192, 144), 90),
    ],
)
def test_video_pixels_match_source_image(
    tmp_path, monkeypatch, pixel_format, matrix, color_range, size, degrees
):
    monkeypatch.setattr("skytally.camera.decoder.MIN_PLANAR_PIXEL_COUNT", 0)
    rng = np.random.default_rng(0)
    image = cv2.resize(rng.integers(0, 256, (3, 3, 3), np.uint8), size)
    cv2.imwrite(str(tmp_path / "source.png"), image)
    scale = f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={color_range}:flags=accurate_rnd"
    codec = "ffv1" if size[0] % 2 else "libx264 -qp 0"
    arguments = (
        f"-i {tmp_path / 'source.png'} -vf {scale} -pix_fmt {pixel_format} -colorspace {matrix} "
        f"-color_range {color_range} -c:v {codec}"
    )
    path = run_ffmpeg(arguments, tmp_path / "upright.mkv")
    if degrees:
        path = remux_with_rotation(path, degrees)
    (frame,) = read_all_frames(path)
    expected = np.ascontiguousarray(np.rot90(image, degrees // 90))
    assert frame.size == expected.shape[1::-1]
    assert np.abs(frame.image.astype(int) - expected).mean() < 2
    assert np.array_equal(frame.pixels[33:120, 7:102], frame.image[33:120, 7:102])
    assert np.array_equal(frame.pixels[::5, :], frame.image[::5])
    for resized_size in ((64, 90), (77, 50)):
        difference = resize_image(frame.pixels, resized_size).astype(int) - cv2.resize(
            frame.image, resized_size
        )
        assert np.abs(difference).mean() < 1


def test_close_ends_iteration_without_reporting_corrupt_frames(h264_video):
    source = open_source(str(h264_video))
    frames = iter(source)
    next(frames)
    source.close()
    assert list(frames) == []


def test_pyav_is_imported_only_when_video_is_opened(h264_video):
    script = (
        "import sys, skytally.onboard.runner; from skytally.camera.factory import open_source; "
        "print('av' in sys.modules); open_source(sys.argv[1]); print('av' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, h264_video]).split() == [b"False", b"True"]
