import pytest
from PIL.ExifTags import GPS, Base

from skytally.schema.pose import Attitude
from skytally.schema.records import FrameOrigin
from support.recordings import LAT_DEG, open_recording, write_still

NADIR_XMP = {
    "RelativeAltitude": "+60.00",
    "GimbalYawDegree": "-30.0",
    "GimbalPitchDegree": "-90.0",
    "GimbalRollDegree": "+0.00",
    "FlightYawDegree": "+75.0",
}
EQUIVALENT_24_MM = {Base.FocalLengthIn35mmFilm: 24}


def read_pose(path, **values):
    (frame,) = open_recording(path, **values)
    return frame.pose


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("DJI_H20T.jpg", (40.5637811, -79.7649628, 16.51, Attitude(32.5, -10.5), 32.48)),
        ("DJI_XT2.jpg", (9.9721574, 76.3777859, 1.9, Attitude(82.4, 0), 31.95)),
        ("DJI_XTS.jpg", (36.729694, 119.8433415, 37.7, Attitude(91.3, 19.9), 31.95)),
    ],
)
def test_real_still_gives_pose_but_no_absolute_altitude(data, name, expected):
    pose = read_pose(data / "dji" / "stills" / name)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m, pose.gimbal, pose.hfov_deg) == expected
    assert pose.altitude_m is None


@pytest.mark.parametrize(("status", "expected_m"), [("Normal", 53.7), ("TooFar", None)])
def test_laser_range_is_read_only_with_normal_status(tmp_path, status, expected_m):
    xmp = NADIR_XMP | {"LRFStatus": status, "LRFTargetDistance": "53.700"}
    assert read_pose(write_still(tmp_path / "a.jpg", xmp=xmp)).laser_range_m == expected_m


def test_stills_follow_their_capture_times(tmp_path):
    for name, time_s in {"DJI_0998.JPG": 0, "DJI_0999.JPG": 3, "DJI_0001.JPG": 603}.items():
        write_still(tmp_path / name, -33.5, -70.25, time_s, NADIR_XMP, EQUIVALENT_24_MM)
    source = open_recording(tmp_path)
    frames = list(source)
    assert [(frame.captured_s, frame.pause_s) for frame in frames] == [(0, 0), (3, 0), (603, 599)]
    assert frames[2].origin == FrameOrigin("DJI_0001.JPG", local_time="2024-05-04T10:30:33.000")
    assert (frames[0].pose.lat_deg, frames[0].pose.lon_deg, source.notes) == (-33.5, -70.25, [])


@pytest.mark.parametrize(
    ("tags", "expected_deg"),
    [
        (EQUIVALENT_24_MM, 71.59),
        (EQUIVALENT_24_MM | {Base.Orientation: 6}, 56.81),
        (EQUIVALENT_24_MM | {Base.DigitalZoomRatio: 2.0}, None),
        (EQUIVALENT_24_MM | {Base.ExifImageWidth: 4000, Base.ExifImageHeight: 2250}, None),
        (
            {Base.FocalLength: 10.0, Base.FocalPlaneXResolution: 2000.0, Base.FocalPlaneResolutionUnit: 3},
            None,
        ),
        (
            {
                Base.FocalLength: 10.0,
                Base.FocalPlaneXResolution: 2000.0,
                Base.FocalPlaneResolutionUnit: 3,
                Base.ExifImageWidth: 4000,
            },
            90,
        ),
    ],
)
def test_field_of_view_is_set_only_if_unambiguous(tmp_path, tags, expected_deg):
    source = open_recording(write_still(tmp_path / "a.jpg", xmp=NADIR_XMP, tags=tags))
    assert next(iter(source)).pose.hfov_deg == expected_deg
    assert ("--hfov-deg" in str(source.notes)) == (expected_deg is None)


@pytest.mark.parametrize(
    ("xmp", "tags", "expected"),
    [
        ({}, {}, Attitude(330, -90)),
        ({}, {Base.Orientation: 6}, Attitude(330, -90, -90)),
        ({"GimbalYawDegree": "+0.00", "GimbalPitchDegree": "+0.00"}, {}, Attitude(75, -45)),
        ({"GimbalYawDegree": "+0.00"}, {Base.Model: "FC7303"}, Attitude(75, -90)),
        ({"GimbalYawDegree": "+0.00"}, {Base.Model: "ZH20T"}, Attitude(0, -90)),
    ],
)
def test_camera_attitude_ignores_placeholders_and_follows_orientation(tmp_path, xmp, tags, expected):
    path = write_still(tmp_path / "a.jpg", xmp=NADIR_XMP | xmp, tags=tags)
    assert read_pose(path, mount_pitch_deg=-45).gimbal == expected


@pytest.mark.parametrize("gps", [{GPS.GPSLatitudeRef: ""}, {GPS.GPSStatus: "V"}])
def test_position_without_hemisphere_or_fix_is_not_used(tmp_path, gps):
    assert read_pose(write_still(tmp_path / "a.jpg", gps=gps)) is None


def test_stills_with_only_gps_use_the_options_and_the_track(tmp_path):
    for index in range(3):
        write_still(tmp_path / f"{index}.jpg", LAT_DEG - index * 1e-4, time_s=2 * index)
    note = open_recording(tmp_path).notes[0]
    assert all(option in note for option in ("--flight-height-m", "--mount-pitch-deg", "--hfov-deg"))
    frames = open_recording(tmp_path, flight_height_m=80, mount_pitch_deg=-90, hfov_deg=60)
    poses = {(frame.pose.height_m, frame.pose.gimbal, frame.pose.errors.height_m) for frame in frames}
    assert poses == {(80, Attitude(180, -90), 12)}
