import os

import pytest

from skytally.common.errors import InputError
from skytally.common.files import replace_atomically, write_atomic


def test_failed_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    write_atomic(tmp_path / "out", b"old")
    with pytest.raises(KeyError), replace_atomically(tmp_path / "out") as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise KeyError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_follows_symlink_and_rejects_fifo(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_atomic(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_bytes() == b"new"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="device or pipe"):
        write_atomic(tmp_path / "pipe", b"new")
    assert (tmp_path / "pipe").is_fifo()
