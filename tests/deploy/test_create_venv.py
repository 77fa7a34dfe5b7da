"""Interpreter selection by scripts/create_venv.sh, on a PATH that contains only what each test adds."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.external_services import ROOT, require_program

SCRIPT = ROOT / "scripts" / "create_venv.sh"
EXECUTABLE = os.path.realpath(sys.executable)
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
WORKING_PYTHON = f'exec {shlex.quote(EXECUTABLE)} "$@"'
FAILING_SHIM = "echo \"pyenv: version '3.14' is not installed\" >&2; exit 1"
# Runs the script's `-I -c CODE ARGUMENT` probe as if the interpreter were 3.15.
UNSUPPORTED_PYTHON = (
    f'exec {shlex.quote(EXECUTABLE)} -I -c "import sys; sys.version_info = (3, 15, 0); $3" "$4"'
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the script needs a POSIX shell")


def write_script(path: Path, body: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("ls", "tail"):
        (tmp_path / "bin" / name).symlink_to(require_program(name))
    environment = {"PATH": f"{tmp_path}/shims:{tmp_path}/bin", "PYENV_ROOT": f"{tmp_path}/pyenv"}

    def run_script(*arguments):
        command = [require_program("sh"), SCRIPT, ".venv", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_script


@pytest.mark.parametrize("location", ["bin/python3", f"pyenv/versions/{VERSION}.1/bin/python"])
def test_interpreter_behind_failing_shims_is_found(tmp_path, run_script, location):
    for name in ("python3", "python3.14", f"python{VERSION}"):
        write_script(tmp_path / "shims" / name, FAILING_SHIM)
    write_script(tmp_path / location, WORKING_PYTHON)
    result = run_script()
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / ".venv/bin/pip").exists()


def test_unsupported_venv_is_recreated_and_then_kept(tmp_path, run_script):
    write_script(tmp_path / ".venv/bin/python", UNSUPPORTED_PYTHON)
    (tmp_path / ".venv/pyvenv.cfg").touch()
    write_script(tmp_path / "bin" / f"python{VERSION}", WORKING_PYTHON)
    assert f"Created .venv with Python {VERSION}" in run_script().stdout
    for arguments in ([], [EXECUTABLE]):
        result = run_script(*arguments)
        assert (result.returncode, result.stdout) == (0, "")


def test_missing_interpreter_error_is_one_line_with_the_fix(tmp_path, run_script):
    write_script(tmp_path / "bin/python3", UNSUPPORTED_PYTHON)
    result = run_script()
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "install Python 3.14" in line
    assert not (tmp_path / ".venv").exists()


def test_override_by_name_is_found_behind_a_failing_shim(tmp_path, run_script):
    write_script(tmp_path / "shims" / f"python{VERSION}", FAILING_SHIM)
    write_script(tmp_path / f"pyenv/versions/{VERSION}.1/bin/python", WORKING_PYTHON)
    assert f"Created .venv with Python {VERSION}" in run_script(f"python{VERSION}").stdout


def test_unsupported_override_has_no_fallback(tmp_path, run_script):
    write_script(tmp_path / "bin/python3.15", UNSUPPORTED_PYTHON)
    write_script(tmp_path / "bin/python3", WORKING_PYTHON)
    result = run_script("python3.15")
    assert result.returncode == 1
    assert "PYTHON=python3.15 is not a working CPython" in result.stderr


def test_directory_that_is_not_a_venv_is_not_cleared(tmp_path, run_script):
    write_script(tmp_path / ".venv/notes", "")
    assert "not a virtual environment" in run_script(EXECUTABLE).stderr
    assert (tmp_path / ".venv/notes").exists()


def test_supported_versions_agree():
    bounds = re.search(r'requires-python = ">=3\.(\d+),<3\.(\d+)"', (ROOT / "pyproject.toml").read_text())
    lower, upper = map(int, bounds.groups())
    expected_versions = [f"3.{minor}" for minor in reversed(range(lower, upper))]
    assert f'VERSIONS="{" ".join(expected_versions)}"' in SCRIPT.read_text()
    assert (ROOT / ".python-version").read_text().strip() == expected_versions[0]
    assert f"(3, {lower}) <= sys.version_info < (3, {upper})" in (ROOT / "deploy/install.sh").read_text()
