import shutil
import struct
import subprocess

import pytest
from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.camera.source import CorruptFrame
from skytally.common.errors import InputError
from skytally.schema.records import FrameOrigin
from support.external_services import require_program
from support.fake_firmware import LOCKS, MESSAGES, encode_gimbal_status
from support.recordings import (
    LAT_DEG,
    LON_DEG,
    format_keyed_entry,
    format_srt,
    open_recording,
    write_still,
    write_video,
)


@pytest.fixture(scope="module")
def add_video(tmp_path_factory):
    """Return a function that writes a video of 3 s, with subtitles that start at `start_s` if it is set."""
    template = write_video(tmp_path_factory.mktemp("video") / "template.mp4", 3)

    def copy_video(path, start_s=None, height_m=50):
        shutil.copy(template, path)
        if start_s is not None:
            fields = f"[rel_alt: {height_m:.3f} abs_alt: 900.000]"
            entries = [format_keyed_entry(time_s, fields=fields, start_s=start_s) for time_s in range(3)]
            path.with_suffix(".srt").write_text(format_srt(entries))
        return path

    return copy_video


def write_tlog(path, duration_s, extra_messages=()):
    """Write a flight north at 0.0001° a second, armed after 4 s, with corrupt bytes after each second."""
    codec, data = dialect.MAVLink(None, 1, 1), b""
    for second in range(duration_s + 1):
        base_mode = dialect.MAV_MODE_FLAG_SAFETY_ARMED * (second >= 4)
        lat_e7, lon_e7 = round(LAT_DEG * 1e7) + 1000 * second, round(LON_DEG * 1e7)
        for message in (
            codec.heartbeat_encode(2, dialect.MAV_AUTOPILOT_ARDUPILOTMEGA, base_mode, 0, 4),
            codec.global_position_int_encode(0, lat_e7, lon_e7, 940_000, 40_000, 1112, 0, 0, 0),
            codec.attitude_encode(0, 0, 0, 0, 0, 0, 0),
            *extra_messages,
        ):
            data += struct.pack(">Q", (1_700_000_000 + second) * 10**6) + message.pack(codec)
        data += b"\xfd\x07garbage"
    path.write_bytes(data)
    return path


def test_directory_is_one_flight_in_order_of_start_time(tmp_path, add_video):
    add_video(tmp_path / "DJI_0998.MP4", start_s=0, height_m=0.2)
    add_video(tmp_path / "DJI_0999.MP4", start_s=3)
    add_video(tmp_path / "DJI_0001.MP4", start_s=306)
    for name in ("DJI_0001.LRF", "._DJI_0001.MP4", "flight.pdf"):
        add_video(tmp_path / name)
    write_still(tmp_path / "DJI_0002.JPG")
    source = open_recording(tmp_path)
    frames = list(source)
    assert [frame.number for frame in frames] == list(range(1, 10))
    assert [frame.captured_s for frame in frames] == [0, 1, 2, 3, 4, 5, 306, 307, 308] == list(source.times_s)
    assert [frame.pause_s for frame in frames] == [0] * 6 + [300, 0, 0]
    assert frames[7].origin == FrameOrigin("DJI_0001.MP4", 2, 1.0, "2024-05-04T10:25:37.000")
    assert [frame.pose.home for frame in frames[::3]] == [(LAT_DEG, LON_DEG), None, None]
    assert "--media stills" in source.notes[0]
    assert source.notes[1].endswith("not videos in a supported format: ._DJI_0001.MP4, flight.pdf.")
    selected = [
        (frame.number, frame.skipped_count, frame.pause_s) for frame in source.read_frames([2, 8, 10])
    ]
    assert selected == [(2, 1, 0), (8, 5, 300)]
    assert source.get_pose(4) == frames[3].pose
    assert [frame.origin.file for frame in open_recording(tmp_path, media="stills")] == ["DJI_0002.JPG"]


def test_videos_without_subtitles_are_ordered_by_creation_time(tmp_path):
    write_video(tmp_path / "a.mp4", 2, creation_time="2024-05-04T10:01:00Z")
    write_video(tmp_path / "b.mp4", 2, creation_time="2024-05-04T10:00:00Z")
    frames = [(frame.origin.file, frame.captured_s, frame.pose) for frame in open_recording(tmp_path)]
    assert frames == [("b.mp4", 0, None), ("b.mp4", 1, None), ("a.mp4", 60, None), ("a.mp4", 61, None)]


def test_unreadable_video_and_missing_subtitles_are_reported(tmp_path, add_video):
    add_video(tmp_path / "2.mp4", start_s=0)
    (tmp_path / "3.mp4").write_bytes(b"truncated")
    add_video(tmp_path / "10.mp4")
    source = open_recording(tmp_path)
    *frames, last = source
    assert [frame.origin.file for frame in frames] == ["2.mp4"] * 3 + ["10.mp4"] * 3
    assert frames[3].pose.no_position == "the video has no telemetry"
    assert (type(last), last.number, source.length) == (CorruptFrame, 7, 7)
    assert "3.mp4: not a video" in source.notes[0]
    assert source.notes[-1].startswith("Telemetry of 10.mp4: none was found")


def test_videos_of_several_cameras_require_a_selection(tmp_path, add_video):
    for suffix in "TS":
        add_video(tmp_path / f"DJI_20240504102030_0001_{suffix}.MP4", start_s=0)
    assert {frame.origin.file[-5] for frame in open_recording(tmp_path)} == {"T"}
    add_video(tmp_path / "DJI_20240504102030_0001_W.MP4", start_s=0)
    with pytest.raises(InputError, match=r"T \(thermal\), W \(wide\).*--camera-suffix"):
        open_recording(tmp_path)
    assert {frame.origin.file[-5] for frame in open_recording(tmp_path, camera_suffix="W")} == {"W"}
    with pytest.raises(InputError, match="no file for --camera-suffix Z"):
        open_recording(tmp_path, camera_suffix="Z")


def test_subtitle_track_gives_the_same_poses_as_a_sidecar(tmp_path, add_video):
    path = add_video(tmp_path / "a.mp4", start_s=0)
    inputs = ["-i", path, "-i", tmp_path / "a.srt"]
    subprocess.run(
        [
            require_program("ffmpeg"),
            "-v",
            "error",
            *inputs,
            "-c",
            "copy",
            "-c:s",
            "mov_text",
            tmp_path / "b.mp4",
        ],
        check=True,
    )
    embedded, sidecar = (list(open_recording(tmp_path / name)) for name in ("b.mp4", "a.mp4"))
    assert [frame.pose for frame in embedded] == [frame.pose for frame in sidecar]
    assert embedded[2].pose.lat_deg == LAT_DEG
    assert [frame.pose for frame in open_recording(path, telemetry="none")] == [None] * 3


def test_tlog_is_aligned_by_its_offset(tmp_path, add_video):
    path, tlog = add_video(tmp_path / "a.mp4"), write_tlog(tmp_path / "a.tlog", 20)
    poses = [frame.pose for frame in open_recording(path, telemetry_offset_s=10.5, mount_pitch_deg=-90)]
    assert [pose.lat_deg for pose in poses] == pytest.approx([46.50105, 46.50115, 46.50125], abs=1e-6)
    assert (poses[0].height_m, poses[0].errors.position_m) == (40, pytest.approx(5.6, abs=1))
    with pytest.raises(InputError, match=r"lasts 20 s \(armed at 4 s\).*--telemetry-offset-s"):
        open_recording(path, telemetry=str(tlog))
    with pytest.raises(InputError, match=r"must be in \[-3, 20\].*got 25"):
        open_recording(path, telemetry=str(tlog), telemetry_offset_s=25)
    unaligned = open_recording(path)
    assert not unaligned.has_poses
    assert "--telemetry-offset-s" in unaligned.notes[0]


def test_tlog_notes_name_the_options_that_locate_finds(tmp_path, add_video):
    path, _ = add_video(tmp_path / "a.mp4"), write_tlog(tmp_path / "a.tlog", 20)
    first, second = open_recording(path, telemetry_offset_s=10).notes
    assert "(--mount-pitch-deg)" in first and "(--hfov-deg)" in second
    assert open_recording(path, telemetry_offset_s=10, hfov_deg=60, mount_pitch_deg=-90).notes == []
    flags = LOCKS | dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK | dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME
    facing_east = MESSAGES.attitude_encode(0, 0, 0, 1.57, 0, 0, 0)
    write_tlog(tmp_path / "a.tlog", 20, [facing_east, encode_gimbal_status((10, -60, 0), flags)])
    (note,) = open_recording(path, telemetry_offset_s=10, hfov_deg=60).notes
    assert note.endswith("is ambiguous: set --gimbal-frame.")


def test_stills_are_aligned_with_a_tlog_by_capture_time(tmp_path):
    for name, time_s in {"a.jpg": 4, "b.jpg": 0}.items():
        write_still(tmp_path / name, 0, 0, time_s)
    frames = open_recording(
        tmp_path, telemetry=str(write_tlog(tmp_path / "a.tlog", 20)), telemetry_offset_s=5
    )
    assert [(frame.origin.file, frame.pose.lat_deg) for frame in frames] == [
        ("b.jpg", 46.5005),
        ("a.jpg", 46.5009),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.tlog", b"text " * 100, "not a MAVLink telemetry log"),
        ("b.srt", b"1\n00:00:00,000 --> 00:00:01,000\nHello\n", "no subtitle entry has a position"),
        ("b.csv", b"", "expected an .srt file"),
        ("missing.srt", None, "No such file"),
        ("missing.tlog", None, "No such file"),
    ],
)
def test_invalid_telemetry_file_is_rejected(tmp_path, add_video, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: {message}"):
        open_recording(add_video(tmp_path / "a.mp4"), telemetry=str(tmp_path / name))
