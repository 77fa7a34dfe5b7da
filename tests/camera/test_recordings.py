import os

import msgspec
import pytest

from skytally.camera.factory import open_source
from skytally.camera.images import encode_jpeg
from skytally.camera.source import CapturedFrame, CorruptFrame
from skytally.common.errors import InputError
from support.camera_server import make_numbered_image, read_all_frames


@pytest.mark.parametrize(
    ("name", "content"), [("gt.txt", b"1,2,3,4,5,6\n" * 900), ("empty.mp4", b""), ("one.jpg", b"\xff\xd8")]
)
def test_undecodable_file_is_rejected(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_all_frames(tmp_path / name)


def test_directory_without_images_is_rejected(tmp_path):
    (tmp_path / "._1.jpg").touch()
    with pytest.raises(InputError, match="no images"):
        read_all_frames(tmp_path)


def test_corrupt_image_consumes_frame_number_and_iteration_continues(tmp_path):
    jpeg = encode_jpeg(make_numbered_image(1), 80)
    for name, data in {"1.jpg": jpeg, "2.jpg": jpeg[:2000], "10.jpg": jpeg}.items():
        (tmp_path / name).write_bytes(data)
    first, second, third = read_all_frames(tmp_path)
    assert (first.number, first.captured_s, first.name) == (1, 0, str(tmp_path / "1.jpg"))
    assert second == CorruptFrame(2, f"{tmp_path / '2.jpg'}: the JPEG is truncated", str(tmp_path / "2.jpg"))
    assert (third.number, third.captured_s, third.name) == (3, 2, str(tmp_path / "10.jpg"))


def test_non_utf8_file_name_is_json_serializable(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).write_bytes(encode_jpeg(make_numbered_image(1), 80))
    (frame,) = read_all_frames(tmp_path)
    assert b"caf" in msgspec.json.encode(frame.name)


@pytest.mark.parametrize("content", [b"", b"not an image", b"\xff\xd8", None])
def test_corrupt_frame_reason_starts_with_stored_path_prefix(tmp_path, content):
    """Logs store the reason as event text, and their readers parse the file name from its prefix."""
    path = tmp_path / "1.jpg"
    if content is None:
        path.symlink_to("missing.jpg")
    else:
        path.write_bytes(content)
    (frame,) = read_all_frames(tmp_path)
    assert frame.reason.startswith(f"{path}: ")


def test_radiometric_jpegs_are_read_and_other_entries_are_counted(tmp_path):
    for name in ("a_1.JPG", "a_2.RJPG", "a_3.rjpg"):
        (tmp_path / name).write_bytes(encode_jpeg(make_numbered_image(1), 80))
    assert open_source(str(tmp_path)).notes == []
    for name in (*(f"a_{number}.txt" for number in range(1, 7)), "b.DNG", "c.MP4"):
        (tmp_path / name).touch()
    (tmp_path / "more").mkdir()
    source = open_source(str(tmp_path))
    assert [type(frame) for frame in source] == [CapturedFrame] * 3
    assert source.notes == [
        f"{tmp_path}: skipped 9 of its entries, which are not images in a supported format: "
        "a_1.txt, b.DNG, c.MP4, more, a_2.txt and 4 more."
    ]
