import json
import os

import pytest

from skytally.cli import main, output
from support.external_services import run_skytally


def test_out_of_memory_is_reported_without_traceback(monkeypatch, capsys):
    monkeypatch.setattr(main.logging_setup, "start_logging", lambda: None)  # it would outlive this test
    monkeypatch.setattr(main, "cli", lambda prog_name: bytearray(2**62))
    with pytest.raises(SystemExit) as exit_info:
        main.main()
    assert exit_info.value.code == 2
    assert capsys.readouterr().err.startswith("Error: out of memory")


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_commands_succeed_with_legacy_output_encoding(tmp_path, encoding):
    def run_command(*arguments, expected_status=0):
        result = run_skytally(*arguments, encoding=encoding, env=os.environ | {"PYTHONIOENCODING": encoding})
        assert result.returncode == expected_status, result.stderr
        return result.stdout + result.stderr

    options = ["--source", "sim", "--sim-frames", 3, "--drone", "นก-é", "--log-dir", tmp_path]
    run_command("run", *options, "--flight-id", "ค้นหา")
    assert r"of \u0e19\u0e01-" in run_command("audit", tmp_path / "ค้นหา")
    assert json.loads(run_command("audit", tmp_path / "ค้นหา", "--json"))["drone"] == "นก-é"
    assert r"\u0e19" in run_command("audit", tmp_path / "นก", expected_status=2)
    assert " -> " in run_command("preflight", *options, "--model", "missing.onnx", expected_status=1)


def test_json_is_ascii_and_valid_with_undecodable_path_and_nan(capsys):
    output.print_json({"out": "é.csv".encode().decode("ascii", "surrogateescape"), 1: float("nan")})
    assert capsys.readouterr().out == '{"out":"\\u00e9.csv","1":null}\n'
