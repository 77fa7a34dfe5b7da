"""The manual: each page's `sh` blocks run in an empty directory, and its links and options exist."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from skytally.cli.main import COMMANDS, cli
from support.external_services import ROOT, require_program, require_shared_data

PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *(
            page
            for directory in ("docs", "models", "calibration")
            for page in (ROOT / directory).glob("*.md")
        ),
    ]
)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_shell_script(page):
    return "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if extract_shell_script(page)], ids=get_page_id)
def test_shell_blocks_succeed(page, tmp_path):
    commands = extract_shell_script(page)
    if "../shared" in commands:
        (tmp_path / "shared").symlink_to(require_shared_data().parent)
    for program_name in set(re.findall(r"^(mosquitto\w*|ffmpeg)\b", commands, re.MULTILINE)):
        require_program(program_name)
    (tmp_path / "workdir").mkdir()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    shell = [require_program("bash"), "-euxo", "pipefail", "-c", commands]
    with (tmp_path / "output").open(
        "w+"
    ) as output:  # not a pipe, which an orphaned child process would keep open
        result = subprocess.run(
            shell, cwd=tmp_path / "workdir", env=os.environ | {"PATH": path}, stdout=output, stderr=output
        )
    assert result.returncode == 0, (tmp_path / "output").read_text()[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_anchors_match_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        target_page = page.parent / target if target else page
        headings = re.findall(r"^#+ (.+)", target_page.read_text(), re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_options_page_matches_the_commands():
    command = [sys.executable, ROOT / "scripts" / "generate_options.py", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_documented_options_exist():
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for command, arguments in re.findall(rf"skytally ({'|'.join(COMMANDS)})\b([^`\n|;&]*)", text):
            valid_flags = {
                flag
                for option in cli.get_command(None, command).params
                for flag in (*option.opts, *option.secondary_opts)
            }
            assert set(re.findall(r" (--[a-z-]+)", arguments)) <= valid_flags | {"--help"}, (
                get_page_id(page),
                arguments,
            )
