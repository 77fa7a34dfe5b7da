"""The units and the example configuration, validated by systemd and by the real command-line parser."""

import re
import shlex
import subprocess
import sys

import msgspec
import pytest

from skytally.cli.main import cli
from skytally.link.pairing import Pairing
from support.external_services import ROOT, require_program

UNIT_DIRECTORY = ROOT / "systemd"
EXAMPLE_CONFIG = (ROOT / "deploy" / "skytally.toml").read_text(encoding="utf-8")
UNCOMMENTED_CONFIG = re.sub(r"^# (\w+ = )", r"\1", EXAMPLE_CONFIG, flags=re.MULTILINE)


def get_unit_command(unit, key, config):
    (line,) = re.findall(rf"^{key}=(.*)", (UNIT_DIRECTORY / unit).read_text(), re.MULTILINE)
    return [str(config) if token == "/etc/skytally/skytally.toml" else token for token in shlex.split(line)]


def parse_unit_options(unit, config):
    """Return the parsed option values of `unit` by public name: `--log-dir` is `log_dir`."""
    _, name, *arguments = get_unit_command(unit, "ExecStart", config)
    command = cli.get_command(None, name)
    values = command.make_context(name, arguments).params
    return {
        flag.lstrip("-").replace("-", "_"): values.get(option.name)
        for option in command.params
        for flag in option.opts
    }


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "skytally.toml"
    path.write_text(UNCOMMENTED_CONFIG, encoding="utf-8")
    return path


def test_units_pass_systemd_analyze_verify(tmp_path):
    for unit in UNIT_DIRECTORY.iterdir():  # systemd requires the executable to exist
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/opt/skytally/venv/bin/skytally", sys.executable)
        )
    command = [require_program("systemd-analyze"), "verify", "--man=no", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    # An unknown key is only a warning. Warnings about the machine's other units are ignored.
    assert [line for line in (result.stdout + result.stderr).splitlines() if "skytally" in line] == []
    assert result.returncode == 0


def test_services_accept_every_commented_setting(config):
    agent, station, upload = (
        parse_unit_options(f"skytally-{name}.service", config) for name in ("agent", "station", "upload")
    )
    assert (agent["hfov_deg"], agent["autopilot"]) == (66, "/dev/serial0:921600")
    assert (station["listen"], station["drones"]) == ("0.0.0.0", agent["drone"])
    assert (upload["to"], upload["log_dir"]) == (agent["upload_to"], agent["log_dir"])
    for output_path in (agent["log_dir"], agent["key"], station["station_dir"]):
        assert output_path.is_relative_to("/var/lib/skytally")


def test_pair_script_replaces_the_settings_of_an_earlier_station(config, tmp_path):
    pairing = Pairing(
        drone="heron",
        hosts=["127.0.0.2"],
        broker_port=1883,
        broker_password="new-password",
        upload_port=8470,
        token="new-token",
        certificate="PEM",
    )
    (tmp_path / "heron.json").write_bytes(msgspec.json.encode(pairing))
    for _ in range(2):
        command = [require_program("bash"), ROOT / "deploy" / "pair.sh", tmp_path / "heron.json", config]
        subprocess.run(command, check=True, capture_output=True)
    agent, station, upload = (
        parse_unit_options(f"skytally-{name}.service", config) for name in ("agent", "station", "upload")
    )
    assert (agent["drone"], agent["broker"]) == ("heron", "mqtts://127.0.0.2:1883")
    assert (agent["broker_password"], agent["hfov_deg"]) == ("new-password", 66)
    assert (upload["to"], upload["token"]) == ("https://127.0.0.2:8470", "new-token")
    assert agent["broker_ca"] == upload["ca"] == tmp_path / "pairing.json"
    assert upload["ca"].stat().st_mode & 0o007 == 0
    assert (station["drones"], station["broker"]) == ("falcon-1", None)


def test_station_listens_on_loopback_by_default(config):
    config.write_text(EXAMPLE_CONFIG, encoding="utf-8")
    assert parse_unit_options("skytally-station.service", config)["listen"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("text", "expected_status"),
    [(EXAMPLE_CONFIG, 1), (UNCOMMENTED_CONFIG, 0), ("pairing = 'a.json'", 0)],
    ids=["default", "uncommented", "paired"],
)
def test_upload_service_runs_only_if_a_destination_is_configured(config, text, expected_status):
    config.write_text(text, encoding="utf-8")
    _, *arguments = get_unit_command("skytally-upload.service", "ExecCondition", config)
    assert subprocess.run([require_program("grep"), *arguments]).returncode == expected_status


@pytest.mark.parametrize(
    ("argument", "expected_message"), [("--staton", "no such option"), ("--runtime", "needs a package")]
)
def test_installer_rejects_invalid_arguments_before_making_changes(argument, expected_message):
    result = subprocess.run(
        [require_program("bash"), ROOT / "deploy" / "install.sh", argument], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert expected_message in result.stderr
