import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from skytally.audit.settings import read_trusted_keys
from skytally.cli.audit import command
from skytally.common.errors import InputError
from skytally.flightlog import keys
from skytally.ground.settings import StationSettings
from skytally.ground.station import Station
from support.external_services import run_skytally
from support.flights import SIGNING_KEY, make_flight

PUBLIC_KEY = keys.get_public_key_hex(SIGNING_KEY)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return make_flight(tmp_path_factory.mktemp("logs"), key=SIGNING_KEY)


def invoke_audit(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


def test_sealed_flight_exits_0_with_summary_json(directory):
    process = run_skytally("audit", directory, "--trust", PUBLIC_KEY, "--threshold", "Person=0.3", "--json")
    result = json.loads(process.stdout)
    assert (process.returncode, result["integrity"], result["key_trusted"]) == (0, "sealed", True)
    assert (result["flight_id"], result["frames"], result["labelled_frames"]) == ("flight-1", 60, 12)
    assert (result["classes"]["person"]["threshold"], result["overall"]["fn"]) == (0.3, 0)


def test_unsealed_or_altered_flight_exits_1_with_location(directory, tmp_path):
    unsealed_result = invoke_audit(make_flight(tmp_path, "truncated", sealed=False))
    assert (
        unsealed_result.exit_code,
        "unsealed" in unsealed_result.output,
        "000001.log, byte" in unsealed_result.output,
    ) == (1, True, True)
    assert invoke_audit(directory, "--trust", "0" * 64).exit_code == 1
    fleet_result = invoke_audit(directory, tmp_path, "--jobs", 1)
    assert (
        fleet_result.exit_code,
        "By drone" in fleet_result.output,
        "with no seal" in fleet_result.output,
    ) == (1, True, True)


def test_local_flight_is_trusted_unless_other_keys_are_passed(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    local_directory = make_flight(tmp_path, "own", key=keys.load_or_create_key(), frame_count=1)
    assert "is one that you trust" in invoke_audit(local_directory).output
    assert (
        invoke_audit(directory).exit_code,
        "is not one that you trust" in invoke_audit(directory).output,
    ) == (1, True)
    assert invoke_audit(local_directory, "--trust", PUBLIC_KEY).exit_code == 1


def test_fleet_reports_untrusted_keys(tmp_path, monkeypatch):
    make_flight(tmp_path, "one", frame_count=1)
    make_flight(tmp_path, "two", frame_count=1, key=keys.SigningKey.generate())
    assert "could have signed" not in invoke_audit(tmp_path, "--jobs", 1).output
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "elsewhere"))
    output = invoke_audit(tmp_path, "--jobs", 1).output
    assert ("(verify with --trust): 2." in output, "signed with 2 different keys" in output) == (True, True)


def test_fleet_reports_incomplete_flight_directories(tmp_path):
    _, emptied_directory, uploading_directory = (
        make_flight(tmp_path, name, frame_count=5) for name in ("complete", "emptied", "uploading")
    )
    (tmp_path / "notes").mkdir()
    for name in ("000001.log", "flight.spare"):
        (emptied_directory / name).unlink()
    (uploading_directory / "manifest.json").touch()
    process = invoke_audit(tmp_path, "--jobs", 1)
    assert (process.exit_code, process.output.count("Not audited")) == (1, 2)
    assert "the upload of this flight has not finished" in process.output


def test_unreadable_directory_is_reported_except_lost_and_found(tmp_path, monkeypatch):
    def scandir(path, real_scandir=os.scandir):  # tests may run as root, which bypasses permissions
        if Path(path).name in ("lost+found", "denied"):
            raise PermissionError
        return real_scandir(path)

    make_flight(tmp_path, frame_count=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        (tmp_path / "lost+found").mkdir()
        assert invoke_audit(tmp_path).exit_code == 0
        make_flight(tmp_path, "denied", frame_count=1)
        assert "denied: Permission denied" in invoke_audit(tmp_path, "--jobs", 1).output


def test_stopped_station_directory_provides_evidence(directory, tmp_path):
    assert isinstance(invoke_audit(directory, "--station", tmp_path).exception, InputError)
    with Station(StationSettings(tmp_path, port=0, broker_port=0)):
        pass
    assert "No checkpoint that the station received" in invoke_audit(directory, "--station", tmp_path).output


def test_directory_without_flights_exits_2(tmp_path):
    process = run_skytally("audit", tmp_path, "--json")
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("text", ["0,5", "0,1", "nan", "1.5", "person=", "a=0.1,A=0.2"])
def test_invalid_threshold_is_rejected(directory, text):
    assert invoke_audit(directory, "--threshold", text).exit_code == 2


def test_report_cannot_overwrite_log(directory):
    assert "must end in .html" in str(invoke_audit(directory, "--report", directory / "000001.log").exception)
    assert invoke_audit(directory).exit_code == 0


def test_key_file_accepts_bom_crlf_comments_and_drone_names(tmp_path):
    text = f"\ufeff# our drones\r\n\r\n  {PUBLIC_KEY.upper()}  นกกระสา\r\n{'0' * 64} # tern\r\n"
    (tmp_path / "fleet.PUB").write_bytes(text.encode())
    (tmp_path / "._fleet.pub").write_bytes(b"\x00\x05\x16\x07\xff")
    assert (
        read_trusted_keys([str(tmp_path)])
        == read_trusted_keys([PUBLIC_KEY, "0" * 64])
        == {PUBLIC_KEY, "0" * 64}
    )


def test_key_source_without_public_key_is_rejected(tmp_path):
    with pytest.raises(InputError, match="contains no public key"):
        read_trusted_keys([str(tmp_path)])
    keys.load_or_create_key(tmp_path / "drone.key")
    with pytest.raises(InputError, match="line 1: not a public key"):
        read_trusted_keys([str(tmp_path / "drone.key")])
