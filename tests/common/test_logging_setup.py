"""Logging in real processes, with standard error as a file, a simulated journal or a blocked pipe."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from skytally.cli.main import COMMANDS, cli
from skytally.common.logging_setup import MAX_RECORD_CHARACTERS, redact_secrets
from support.external_services import SKYTALLY_COMMAND, run_skytally

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes")

TIMEOUT_S = 120
# Runs the real entry point, with BODY in place of the body of `skytally export`.
SCRIPT_TEMPLATE = """
import atexit, click, logging, os, sys, threading
from skytally.cli import main
from skytally.common.errors import InputError
logger = logging.getLogger("skytally.example")
def log_each_level():
    for name in ("debug", "info", "warning", "error"):
        getattr(logger, name)("at %s", name)
main.load_command = lambda name: click.command()(lambda: exec({body!r}, globals()))
main.main()
"""
LOG_EXCEPTION = """
try:
    raise OSError("cannot open " + "rtsp://admin:hunter" + "2@127.0.0.1/main")
except OSError:
    logger.warning("reconnecting", exc_info=True)
"""


def build_command(body, *flags):
    return [sys.executable, "-c", SCRIPT_TEMPLATE.format(body=body), "export", *map(str, flags)]


@pytest.fixture
def run_body(tmp_path):
    """Run a command body and return its standard error. `journal` makes that look like systemd's stream."""

    def run_body(body, *flags, journal=False, expected_status=0, **variables):
        path = tmp_path / "stderr"
        with path.open("w") as stderr:
            if journal:
                variables["JOURNAL_STREAM"] = f"{path.stat().st_dev}:{path.stat().st_ino}"
            command, environment = build_command(body, *flags), os.environ | variables
            result = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=stderr, env=environment, timeout=TIMEOUT_S
            )
        assert (result.returncode, result.stdout) == (expected_status, b""), path.read_text()
        return path.read_text()

    return run_body


@contextmanager
def open_full_pipe():
    """Yield the read and write ends of a pipe on which every write blocks."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(write_descriptor, "wb") as writer:
        os.set_blocking(write_descriptor, False)
        with suppress(BlockingIOError):
            while True:
                os.write(write_descriptor, b"\n")
        os.set_blocking(write_descriptor, True)
        yield reader, writer


def get_logged_levels(text):
    return re.findall(r"skytally\.example: at (\w+)", text)


def test_every_command_has_log_level_option():
    for name in COMMANDS:
        assert ["--log-level"] in [option.opts for option in cli.get_command(None, name).params]


def test_invalid_log_level_is_rejected_with_the_choices():
    result = run_skytally("export", "--log-level", "loud")
    assert result.returncode == 2
    assert "'debug', 'info', 'warning', 'error'" in result.stderr


def test_default_output_has_no_log_lines_even_with_inherited_journal_variable(run_body):
    assert run_body("log_each_level()" + LOG_EXCEPTION, JOURNAL_STREAM="1:1") == ""


@pytest.mark.parametrize("table", ["", "[export]\n"])
def test_level_precedence_is_flag_then_environment_then_file(run_body, tmp_path, table):
    path = tmp_path / "skytally.toml"
    path.write_text(f'{table}log_level = "error"\n')
    arguments = ("log_each_level()", "--config", path)
    assert get_logged_levels(run_body(*arguments, journal=True)) == ["error"]
    assert get_logged_levels(run_body(*arguments, SKYTALLY_LOG_LEVEL="WARNING")) == ["warning", "error"]
    text = run_body(*arguments, "--log-level", "debug", SKYTALLY_LOG_LEVEL="warning")
    assert get_logged_levels(text) == ["debug", "info", "warning", "error"]


def test_journal_gets_info_and_above_with_a_priority_on_every_line(run_body):
    lines = run_body("log_each_level()" + LOG_EXCEPTION, journal=True).splitlines()
    assert lines[:5] == [
        "<6>skytally.example: at info",
        "<4>skytally.example: at warning",
        "<3>skytally.example: at error",
        "<4>skytally.example: reconnecting",
        "<4>Traceback (most recent call last):",
    ]
    assert all(line.startswith("<4>") for line in lines[3:])
    assert lines[-1] == "<4>OSError: cannot open rtsp://***@127.0.0.1/main"


def test_expected_error_has_a_traceback_only_with_log_output(run_body):
    body = "raise InputError('invalid value')"
    assert run_body(body, expected_status=2) == "Error: invalid value\n"
    text = run_body(body, journal=True, expected_status=2)
    assert text.startswith("<3>skytally.cli.main: Error: invalid value\n<3>Traceback")


def test_uncaught_exceptions_are_critical_in_the_journal(run_body):
    body = "thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join(); {}['key']"
    text = run_body(body, journal=True, expected_status=1)
    assert "<2>ZeroDivisionError" in text
    assert "<2>KeyError" in text


def test_exit_handler_warning_is_written_by_default_before_immediate_exit(run_body):
    text = run_body("atexit.register(os._exit, 0); atexit.register(log_each_level)")
    assert get_logged_levels(text) == ["warning", "error"]


def test_library_records_below_warning_are_never_written(run_body):
    body = """
for name in ("amqtt.broker", "uvicorn.access", "paho.mqtt.client", "botocore.auth"):
    library_logger = logging.getLogger(name)
    library_logger.setLevel(logging.DEBUG)
    library_logger.debug("hunter2")
    library_logger.info("hunter2")
    library_logger.warning("retrying")
"""
    text = run_body(body, "--log-level", "debug")
    assert "hunter2" not in text
    assert text.count("retrying") == 4


def test_malformed_records_are_escaped_truncated_and_redacted(run_body):
    body = r"""
logger.info("%d", "hunter2")
logger.info("\x1b[2J")
logger.info("mqtt://drone:" + "hunter2" * 100_000 + "@127.0.0.1 " + "x" * 100_000)
"""
    text = run_body(body, "--log-level", "info")
    assert "Cannot format the log record" in text
    assert r"\x1b[2J" in text
    assert "hunter2" not in text
    assert len(text) < MAX_RECORD_CHARACTERS + 1000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rtsp://admin:p@ss/w#rd@127.0.0.1/main failed", "rtsp://***@127.0.0.1/main failed"),
        ("mqtt://a:b@localhost and mqtts://c:d@localhost", "mqtt://***@localhost and mqtts://***@localhost"),
        ("http://localhost/?key=abc&page=2", "http://localhost/?key=***&page=2"),
        ("/a?X-Amz-Signature=abc", "/a?X-Amz-Signature=***"),
        ('rtspsrc user-pw="a b" latency=0', "rtspsrc user-pw=*** latency=0"),
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ("http://localhost:8470/ for crew@localhost", "http://localhost:8470/ for crew@localhost"),
    ],
)
def test_secrets_are_redacted(text, expected):
    assert redact_secrets(text) == expected


def test_lines_dropped_on_blocked_pipe_are_counted_and_reported():
    line_count = 5000
    body = f"""
for index in range({line_count}):
    logger.info("line %d %s", index, "x" * 1000)
print("logged", flush=True)
sys.stdin.read()
"""
    command = build_command(body, "--log-level", "info")
    with (
        open_full_pipe() as (reader, writer),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=writer) as process,
    ):
        writer.close()
        assert process.stdout.readline() == b"logged\n"
        written_count = 0
        for line in reader:
            written_count += b"skytally.example: line" in line
            if report := re.search(rb"WARNING .*: Dropped (\d+) log lines", line):
                break
    assert written_count + int(report[1]) == line_count
    assert process.returncode == 0


def test_blocked_pipe_does_not_stall_error_exit():
    command = build_command("atexit.register(log_each_level); raise InputError('x')", "--log-level", "info")
    with open_full_pipe() as (_, writer):
        assert subprocess.run(command, stderr=writer, timeout=TIMEOUT_S).returncode == 2


@pytest.mark.parametrize("flags", [[], ["--log-level", "debug"]], ids=["default", "debug"])
def test_broken_pipe_does_not_fail_the_command(flags):
    body = "from skytally.cli import output; output.print_note('text'); log_each_level(); print('result')"
    with open_full_pipe() as (reader, writer):
        reader.close()
        command = build_command(body, *flags)
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer, timeout=TIMEOUT_S)
    assert (result.returncode, result.stdout) == (0, b"result\n")


def test_flight_completes_and_exits_with_blocked_pipe(tmp_path):
    flags = ["--source", "sim", "--model", "starter", "--sim-frames", "10", "--json", "--log-level", "debug"]
    with open_full_pipe() as (_, writer):
        result = subprocess.run(
            [*SKYTALLY_COMMAND, "run", *flags],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=writer,
            timeout=TIMEOUT_S,
        )
    assert result.returncode == 0
    assert json.loads(result.stdout)["frames"] == 10
