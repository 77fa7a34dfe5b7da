"""Flags, the environment and the settings file, tested with the options of `run`."""

import subprocess
import sys
from pathlib import Path

import click
import pytest

from skytally.cli.main import COMMANDS, load_command
from skytally.cli.run_options import add_run_options
from skytally.cli.settings import MAX_SETTINGS_BYTES, add_common_options
from skytally.common.errors import InputError
from support.external_services import ROOT, run_skytally

VALID_TOML = 'source = "sim"\nthreshold = 0.4\nclasses = ["person", "คน"]\nlog_dir = "logs"\n'


@pytest.fixture
def parse_settings(tmp_path):
    stub_command = click.command()(add_run_options(lambda settings: settings))

    def parse_settings(text, *flags):
        path = tmp_path / "skytally.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        command = add_common_options(
            "run", COMMANDS, lambda name: stub_command if name == "run" else load_command(name)
        )
        return command.main(["--config", str(path), *flags], standalone_mode=False)

    return parse_settings


def test_flag_overrides_environment_and_environment_overrides_file(parse_settings, monkeypatch):
    assert parse_settings(VALID_TOML).threshold == 0.4
    monkeypatch.setenv("SKYTALLY_THRESHOLD", "0.5")
    assert parse_settings(VALID_TOML).threshold == 0.5
    assert parse_settings(VALID_TOML, "--threshold", "0.6").threshold == 0.6


def test_table_applies_only_to_its_command(parse_settings):
    settings = parse_settings(VALID_TOML + '[run]\nseed = 3\nmap = {Swimmer = "person"}\n[split]\nseed = 9\n')
    assert (settings.seed, settings.detector.class_map) == (3, {"swimmer": "person"})


@pytest.mark.parametrize(
    "contents",
    [
        VALID_TOML.replace("\n", "\r\n"),
        "\ufeff" + VALID_TOML,
        VALID_TOML.replace("\n", "\n\n  "),
        VALID_TOML.replace("log_dir", "Log-Dir").replace('"person"', '" Person "'),
        VALID_TOML.replace("0.4", '"0.4"').replace('["person", "คน"]', '"person,คน"'),
    ],
)
def test_encoding_whitespace_and_spelling_variants_parse_identically(parse_settings, contents):
    assert parse_settings(contents) == parse_settings(VALID_TOML)
    assert (parse_settings(contents).detector.classes, parse_settings(contents).log_dir) == (
        ("person", "คน"),
        Path("logs"),
    )


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        (VALID_TOML + "treshold = 1", "did you mean 'threshold'"),
        (VALID_TOML + "[run]\nport = 1", r"table \[run\]: unknown setting 'port'"),
        (VALID_TOML + "Threshold = 0.1", "given twice"),
        (VALID_TOML.replace("0.4", "0,4"), "decimals with a point"),
        (VALID_TOML.replace("logs", r"C:\new\flights"), "Windows path"),
        (VALID_TOML.replace('log_dir = "logs"', "[run]\n" + r'log_dir = "C:\new"'), "Windows path"),
        (VALID_TOML.encode("utf-16"), "save it as UTF-8"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("#" * (MAX_SETTINGS_BYTES + 1), "limit of 1 MB"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_names_the_cause(parse_settings, contents, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_settings(contents)


def test_unknown_environment_variable_is_rejected(parse_settings, monkeypatch):
    monkeypatch.setenv("SKYTALLY_BROKR", "mqtt://127.0.0.1")
    with pytest.raises(InputError, match="did you mean 'broker'"):
        parse_settings(VALID_TOML)


def test_example_configuration_has_only_known_settings(parse_settings):
    assert parse_settings((ROOT / "deploy/skytally.toml").read_text(), "--source", "sim").source == "sim"


def test_help_lists_commands_and_imports_no_heavy_library():
    assert all(name in run_skytally("--help").stdout for name in COMMANDS)
    script = "import sys; from skytally.cli.main import *; [*map(load_command, COMMANDS)]"
    script += "; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "cv2", "onnxruntime", "starlette"} & set(imported_modules)
