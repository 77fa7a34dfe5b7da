import sys
from pathlib import Path

import pytest

from skytally.common.errors import InputError
from skytally.flightlog import keys


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_default_key_path_is_the_same_on_every_platform(tmp_path, monkeypatch, platform):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        assert keys.get_default_key_path() == tmp_path / "skytally" / "drone.key"
        patch.delenv("XDG_CONFIG_HOME")
        assert keys.get_default_key_path() == Path.home() / ".config" / "skytally" / "drone.key"


def test_key_is_created_once_with_owner_only_permissions(tmp_path):
    path = tmp_path / "keys" / "drone.key"
    created_hex = keys.get_public_key_hex(keys.load_or_create_key(path))
    assert keys.get_public_key_hex(keys.load_or_create_key(path)) == created_hex
    assert keys.get_public_key_path(path).read_text().strip() == created_hex
    assert path.stat().st_mode & 0o777 == 0o600


def test_new_key_replaces_stale_public_key_file(tmp_path):
    path = tmp_path / "drone.key"
    keys.load_or_create_key(path)
    path.unlink()
    assert (
        keys.get_public_key_hex(keys.load_or_create_key(path))
        == keys.get_public_key_path(path).read_text().strip()
    )


def test_invalid_key_file_is_rejected_and_not_replaced(tmp_path):
    path = tmp_path / "drone.key"
    path.write_text("notes")
    with pytest.raises(InputError, match="not an Ed25519 private key"):
        keys.load_or_create_key(path)
    assert path.read_text() == "notes"


def test_only_live_flight_falls_back_to_ephemeral_key(tmp_path, caplog):
    (tmp_path / "file").touch()
    path = tmp_path / "file" / "drone.key"
    with pytest.raises(InputError, match="cannot create the key"):
        keys.load_or_create_key(path)
    assert len(keys.get_public_key_hex(keys.load_or_create_key(path, live=True))) == 64
    assert "ephemeral key" in caplog.text
