import math
import random

import pytest

from skytally.common.errors import InputError
from skytally.geo.coordinates import compute_offset_m
from skytally.schema.pose import Attitude
from skytally.telemetry.assumptions import PoseAssumptions
from skytally.telemetry.srt import parse_subtitles, read_srt_entries
from support.recordings import LAT_DEG, LON_DEG, format_keyed_entry, format_srt

GIMBAL_FIELDS = "[rel_alt: 50.000 abs_alt: 900.000] [gb_yaw: {} gb_pitch: -90.0 gb_roll: {}]"


def parse_entries(texts, size=(1920, 1080), interval_s=1.0, **assumptions):
    entries = [(index * interval_s, text) for index, text in enumerate(texts)]
    return parse_subtitles(entries, "a.srt", size, PoseAssumptions(**assumptions))


def parse_file(path, **assumptions):
    return parse_subtitles(read_srt_entries(path), path.name, (1920, 1080), PoseAssumptions(**assumptions))


@pytest.mark.parametrize(
    ("name", "time_s", "expected"),
    [
        ("Mini5PRO.SRT", 0, (53.365108, 6.460719, 6.0)),
        ("air2s.srt", 0, (41.424724, 2.234156, None)),
        ("avata360.SRT", 0, (53.36508, 6.460739, 5.4)),
        ("broken_incomplete.SRT", 1, (-34.7383, -58.4563, 20.1)),
        ("matrice_300.srt", 0, (36.6146, -6.112, 0.3)),
        ("mavic_2_style.SRT", 467, (-20.2532, 149.0251, None)),
        ("mavic_air2.srt", 0, (41.420684, 2.162162, None)),
        ("mavic_mini.SRT", 116, (48.0775, -121.7476, 200.8)),
        ("mavic_pro.SRT", 1, (-20.2533, 149.0251, 1.9)),
        ("neo2_nogps.SRT", 0, (None, None, None)),
        ("neo2_nogps.SRT", 0.165, (32.848932, -84.861966, 0.4)),
        ("old_format.SRT", 1, (-20.2533, 149.0251, 1.9)),
        ("p4_rtk.SRT", 0, (-34.237922, -58.851745, 85.8)),
        ("p4p_sample.SRT", 0, (47.4692, 8.209, 45.6)),
    ],
)
def test_real_file_gives_position_and_height_but_no_absolute_altitude(data, name, time_s, expected):
    pose = parse_file(data / "dji" / "srt" / name).track.get_pose(time_s)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m, pose.altitude_m) == (*expected, None)


def test_phantom_file_gives_gimbal_angles_and_home(data):
    pose = parse_file(data / "dji" / "srt" / "p4_rtk.SRT").track.get_pose(0)
    assert (pose.gimbal, pose.home) == (Attitude(110.4, -24.4, 0), (-34.232707, -58.847509))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[latitude : -36.5] [longtitude : 174.25] [rel_alt: 30.5] "
            "[Drone: Yaw:-146.0, Pitch:-0.6, Roll:1.3]",
            (-36.5, 174.25, 30.5, Attitude(214, -45)),
        ),
        (
            "[latitude: 1.5] [longitude: 2.5] [rel_alt: -4.0 abs_alt: 9.8]\n"
            "[drone_yaw: -20.4 drone_pitch: 2.4]\n"
            "[gb_yaw: -30.0 gb_pitch: -29.9 gb_roll: 0.0]\n\n0\n[dzoom_ratio: 10000, delta:0]",
            (1.5, 2.5, -4.0, Attitude(330, -29.9)),
        ),
        (
            "Af Rect(X:0, W:0, H:0), GPS (-2.5000, 52.0000, 15), D 0.61m, H 12.00m, H.S 3m/s",
            (52.0, -2.5, 12.0, None),
        ),
        (
            "RTK (120.5, 30.25, 28), HOME (120.5, 30.2, 103.55m), H 76.19m, G.PRY (-40.0°, 0.0°, 28.2°)",
            (30.25, 120.5, 76.19, Attitude(28.2, -40)),
        ),
        (
            "HOME(W: 70.5, S: 33.5) 2023-09-12 10:28:07\n"
            "GPS(W: 70.25, S: 33.75, 2371.76m)\nG.PRY (-51.1°, 0.0°, 8°)",
            (-33.75, -70.25, None, Attitude(8, -51.1)),
        ),
        ("GPS(-41.3899,174.0177,0.0M) BAROMETER:97.7M", (-41.3899, 174.0177, 97.7, None)),
        ("GPS(39.906217,116.391305,69.800) BAROMETER(91.2)", (39.906217, 116.391305, 91.2, None)),
        ("F/2.8, SS 60, GPS (n/a, n/a, 0), D n/a, H 3.00m", (None, None, None, None)),
    ],
)
def test_other_layout_is_read_from_a_file(tmp_path, text, expected):
    (tmp_path / "a.srt").write_text(format_srt([text] * 2))
    pose = parse_file(tmp_path / "a.srt", mount_pitch_deg=-45).track.get_pose(0.5)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m, pose.gimbal) == expected


def test_unknown_layout_with_ambiguous_order_requires_the_option():
    texts = ["GPS(46.5000,8.2500,912.5) BAROMETER:40.0"]
    with pytest.raises(InputError, match=r"a\.srt: GPS\(46.5000, 8.2500\).*--coordinate-order"):
        parse_entries(texts)
    assert parse_entries(texts, coordinate_order="lat-lon").track.get_pose(0).lat_deg == 46.5
    assert parse_entries(texts, coordinate_order="lon-lat").track.get_pose(0).lat_deg == 8.25


def test_coordinate_order_that_contradicts_the_values_is_rejected():
    with pytest.raises(InputError, match="beyond 90°"):
        parse_entries(["GPS(149.0251,-20.2533,16) BAROMETER:1.9"], coordinate_order="lat-lon")


def test_file_truncated_at_any_byte_gives_no_wrong_position(tmp_path):
    text = format_srt([format_keyed_entry(time_s) for time_s in range(2)])
    for length in range(len(text) - 60, len(text) - 24):
        (tmp_path / "a.srt").write_text(text[:length])
        pose = parse_file(tmp_path / "a.srt").track.get_pose(1)
        assert (pose.lat_deg, pose.lon_deg, pose.height_m) == (LAT_DEG, LON_DEG, 50), text[:length]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_entries_without_timecodes_are_timed_by_their_dates(tmp_path, line_ending):
    text = "\n\n".join(format_keyed_entry(time_s, north_m=10 * time_s) for time_s in range(3))
    (tmp_path / "a.srt").write_bytes(text.replace("\n", line_ending).encode("utf-8-sig"))
    assert parse_file(tmp_path / "a.srt").track.get_pose(2).lat_deg == 46.50018


def test_subtitles_without_positions_are_not_telemetry():
    assert parse_entries(["Search of the north ridge"]) is None


@pytest.mark.parametrize(
    ("altitudes_m", "reference", "expected"),
    [
        ((117, 118), None, (None, None)),
        ((0.1, 18), None, (18, None)),
        ((117, 118), "takeoff", (118, None)),
        ((117, 118), "sea-level", (None, 118)),
    ],
)
def test_altitude_is_used_only_with_a_known_reference(altitudes_m, reference, expected):
    texts = [format_keyed_entry(0, fields=f"[altitude: {altitude_m:.6f}]") for altitude_m in altitudes_m]
    subtitles = parse_entries(texts, altitude_reference=reference)
    pose = subtitles.track.get_pose(1)
    assert (pose.height_m, pose.altitude_m) == expected
    assert ("--altitude-reference" in str(subtitles.limitations)) == (expected == (None, None))


@pytest.mark.parametrize(
    ("fields", "size", "hfov_deg", "expected_deg"),
    [
        (["[focal_len : 240]"], (1920, 1080), None, 72.2),
        (["[focal_len: 24.00] [dzoom_ratio: 10000, delta:0]"], (3840, 2160), None, 72.2),
        (["[focal_len: 40.00] [dzoom_ratio: 1.00]"], (640, 512), None, 45.8),
        (["[focal_len: 40.00] [dzoom_ratio: 2.00]"], (640, 512), None, None),
        ([f"[focal_len: 40.00] [dzoom: {zoom}.00]" for zoom in (1, 2)], (640, 512), None, 23.85),
        ([f"[focal_len: {40 * zoom}.00] [dzoom: {zoom}.00]" for zoom in (1, 2)], (640, 512), None, 23.85),
        (["[focal_len : 240]", "[focal_len : 480]"], (1920, 1080), 90, 53.13),
        (["[focal_len: 24.00] [eis: normal]"], (1920, 1080), None, None),
        (["[focal_len: 28.00]"], (3840, 1920), None, None),
        (["[focal_len: 24.00]"], (1080, 1920), None, None),
        (["[focal_len: 24.00]"], None, None, None),
        (["[focal_len: 4.50]"], (1920, 1080), None, None),
        (["[focal_len: 0.00]"], (1920, 1080), None, None),
    ],
)
def test_field_of_view_is_set_only_if_unambiguous(fields, size, hfov_deg, expected_deg):
    subtitles = parse_entries(
        [format_keyed_entry(0, fields=text) for text in fields], size, hfov_deg=hfov_deg
    )
    assert subtitles.track.get_pose(len(fields) - 1).hfov_deg == pytest.approx(expected_deg, abs=0.05)
    assert ("no unambiguous field of view" in str(subtitles.limitations)) == (expected_deg is None)


@pytest.mark.parametrize("seed", range(5))
def test_heading_follows_the_track_and_is_unknown_in_a_hover(seed):
    rng = random.Random(seed)
    course_deg = rng.uniform(0, 360)
    step_m = rng.uniform(0.3, 1.5) * complex(
        math.cos(math.radians(course_deg)), math.sin(math.radians(course_deg))
    )
    offsets_m = [
        step_m * min(index, 50) + complex(rng.gauss(0, 0.05), rng.gauss(0, 0.05)) for index in range(100)
    ]
    texts = [format_keyed_entry(0, offset_m.real, offset_m.imag) for offset_m in offsets_m]
    track = parse_entries(texts, interval_s=0.1, mount_pitch_deg=-60).track
    moving = track.get_pose(2.55)
    assert abs(compute_offset_m((LAT_DEG, LON_DEG), (moving.lat_deg, moving.lon_deg)) - 25.5 * step_m) < 0.3
    assert abs(math.remainder(moving.gimbal.yaw_deg - course_deg, 360)) < 3
    assert (moving.gimbal.pitch_deg, round(moving.errors.yaw_deg), moving.errors.tilt_deg) == (-60, 60, 5)
    assert [track.get_pose(time_s).gimbal for time_s in (5.2, 7, 9.9)] == [None] * 3
    assert parse_entries(texts, mount_pitch_deg=-60, heading_deg=12).track.get_pose(80).gimbal.yaw_deg == 12
    forward = parse_entries(texts, interval_s=0.1, mount_pitch_deg=-60, forward_flight=True).track
    assert round(forward.get_pose(2.55).errors.yaw_deg) == 10


@pytest.mark.parametrize(
    ("angles_deg", "expected"), [(((179, 0), (-177, 0)), (180, 0)), (((10, 0), (-170, 180)), (10, 0))]
)
def test_gimbal_is_interpolated_across_the_wrap_and_the_nadir_flip(angles_deg, expected):
    texts = [format_keyed_entry(0, fields=GIMBAL_FIELDS.format(*angles)) for angles in angles_deg]
    gimbal = parse_entries(texts).track.get_pose(0.25).gimbal
    assert (gimbal.yaw_deg, gimbal.roll_deg) == expected


def test_position_is_not_extrapolated_beyond_the_last_entry():
    track = parse_entries([format_keyed_entry(time_s, north_m=10 * time_s) for time_s in range(3)]).track
    assert track.get_pose(2.9).errors.position_m == pytest.approx(9, abs=0.2)
    assert track.get_pose(3.2).no_position == "the recording has no telemetry for this frame"
