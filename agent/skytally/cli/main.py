"""The `skytally` command. Exit status: 0 success, 1 a check failed, 2 invalid input."""

import codecs
import importlib
import io
import logging
import os
import sys
from typing import NoReturn

import click

from skytally.cli.repeated_options import PairedOptionsCommand, find_repeated_options, reject_repeated_options
from skytally.cli.settings import add_common_options
from skytally.common import logging_setup
from skytally.common.errors import SkytallyError
from skytally.common.heap import use_single_arena

logger = logging.getLogger(__name__)

# Name to summary. Each command is `skytally.cli.<name>.command`, imported lazily so that `--help` is fast.
COMMANDS = {
    "demo": "Fly a simulated search with the ground station, on this machine.",
    "run": "Detect, log, evaluate and publish a flight.",
    "preflight": "Check the aircraft: go or no-go.",
    "benchmark": "Measure this board's speed, and print a report to share.",
    "terrain": "Prepare an elevation model for the aircraft.",
    "ground": "Serve the ground crew's page.",
    "keys": "List, export or accept the keys of a station's drones.",
    "split": "Split labelled data by flight, or check a split for leaks.",
    "calibrate": "Choose thresholds on validation flights.",
    "evaluate": "Evaluate detections or a model against labels.",
    "optimize": "Make a model faster on this machine, and verify its accuracy.",
    "upload": "Send finished flights to the station, a directory or S3.",
    "audit": "Verify flight logs and recompute their metrics.",
    "coverage": "Compute POD per search segment, and where to fly again.",
    "export": "Export flights for other tools.",
}
_EXTRA_BY_MODULE = dict.fromkeys(
    (
        "amqtt",
        "mgrs",
        "onnx",
        "pmtiles",
        "psutil",
        "pyarrow",
        "pyproj",
        "pytak",
        "rasterio",
        "starlette",
        "uvicorn",
    ),
    "ground",
)
_EXTRA_BY_MODULE |= {"boto3": "s3", "botocore": "s3", "distributed": "dask"}
_ENCODING_ERROR_HANDLER = "skytally-transliterate"
_ASCII_BY_SYMBOL = str.maketrans(
    {"×": "x", "–": "-", "−": "-", "…": "...", "→": "->", "°": "deg ", "±": "+/-", "≥": ">=", "≤": "<="}
)


class LazyCommandGroup(click.Group):
    """A group that imports a command's module only when that command is invoked."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return add_common_options(cmd_name, COMMANDS, load_command) if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not isinstance(command, PairedOptionsCommand):
            reject_repeated_options(
                find_repeated_options(command, arguments), click.Context(command, ctx, name)
            )
        return name, command, arguments

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(COMMANDS.items())


def load_command(name: str) -> click.Command:
    """Import the command `name`, without the options that all commands share."""
    command: click.Command = importlib.import_module(f"skytally.cli.{name}").command
    return command


@click.group(
    cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="skytally")
def cli() -> None:
    """Can the detector be trusted today? On-board evaluation for search drones."""


def main() -> None:
    """Run the command line, and convert an expected failure to a message and an exit status."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on the detector's cores
    use_single_arena()
    _configure_output_encoding()
    logging_setup.start_logging()
    try:
        cli(prog_name="skytally")
    except SkytallyError as error:
        _exit_with_error(str(error), error.exit_status)
    except OSError as error:  # such as standard output redirected to a full disk
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("out of memory. The input is too large for this machine.")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_BY_MODULE:
            raise
        extra = _EXTRA_BY_MODULE[error.name]
        _exit_with_error(f"this needs {error.name}. Install Skytally with its `{extra}` extra.")
    finally:
        logging_setup.begin_shutdown()


def _configure_output_encoding() -> None:
    """Make standard output and error accept any text, whatever their encoding, such as cp1252 or ASCII."""
    codecs.register_error(_ENCODING_ERROR_HANDLER, _replace_unencodable_text)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ENCODING_ERROR_HANDLER)


def _replace_unencodable_text(error: UnicodeError) -> tuple[str, int]:
    """Transliterate symbols to ASCII. Escape other characters, so that different names stay distinct."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII_BY_SYMBOL)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def _exit_with_error(message: str, exit_status: int = 2) -> NoReturn:
    """Report the exception that is being handled, with its traceback only if log output is enabled."""
    if logging_setup.is_log_output_enabled():
        logger.exception("Error: %s", message)
    else:
        click.echo(f"Error: {message}", sys.stderr, err=True)
    sys.exit(exit_status)
