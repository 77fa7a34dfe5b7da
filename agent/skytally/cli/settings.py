"""The options of all commands, and settings from the environment and a TOML file.

A flag overrides the environment, which overrides the file. A key is the option's name: `--log-dir` is
`log_dir` in the file and SKYTALLY_LOG_DIR in the environment. A top-level key applies to every command that
has that option; a table such as `[run]` applies to one command.
"""

import copy
import difflib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from skytally.common import logging_setup
from skytally.common.errors import InputError
from skytally.common.files import read_text

ENVIRONMENT_PREFIX = "SKYTALLY_"
MAX_SETTINGS_BYTES = 1 << 20

CommandLoader = Callable[[str], click.Command]


def _apply_log_level(_context: click.Context, _option: click.Parameter, level_name: str | None) -> None:
    if level_name:
        logging_setup.set_log_level(logging_setup.LOG_LEVELS[level_name])


_LOG_LEVEL_OPTION = click.Option(
    ["--log-level"],
    type=click.Choice(list(logging_setup.LOG_LEVELS), case_sensitive=False),
    expose_value=False,
    callback=_apply_log_level,
    help="Log at this level and above on standard error. [default: info under systemd, otherwise off]",
)


def add_common_options(
    name: str, command_names: Collection[str], load_command: CommandLoader
) -> click.Command:
    """Return a copy of the command `name` with `--log-level`, `--config` and environment variables.

    Parsing raises `InputError` for an invalid file, or for a key that none of `command_names` has.
    """
    command = copy.copy(load_command(name))
    options = _get_options_by_key(command)
    for key, option in options.items():
        option.envvar = ENVIRONMENT_PREFIX + key.upper()

    def validate_global_key(key: str, location: str) -> None:
        # The other commands are imported only for a key that this command lacks.
        if key not in options and key != "config":
            all_keys = {key for other in command_names for key in _get_options_by_key(load_command(other))}
            _validate_key(key, all_keys, location)

    def apply_settings(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
        for variable in os.environ:
            if variable.startswith(ENVIRONMENT_PREFIX):
                key = _normalize_key(variable.removeprefix(ENVIRONMENT_PREFIX))
                validate_global_key(key, f"environment variable {variable}")
        if path is None:
            return
        values = _read_settings_file(path)
        tables = {key: values.pop(key) for key in command_names if isinstance(values.get(key), dict)}
        for key in values:
            validate_global_key(key, str(path))
        for table_name, table in tables.items():
            for key in map(_normalize_key, table):
                valid_keys = _get_options_by_key(load_command(table_name))
                _validate_key(key, valid_keys, f"{path}, table [{table_name}]")
        values |= _normalize_table(tables.get(name, {}), path)
        context.default_map = {
            str(option.name): _convert_to_argument(values[key], option)
            for key, option in options.items()
            if key in values
        }

    config_option = click.Option(
        ["--config"],
        type=click.Path(path_type=Path),
        envvar=ENVIRONMENT_PREFIX + "CONFIG",
        is_eager=True,
        expose_value=False,
        callback=apply_settings,
        help="A TOML file of settings.",
    )
    command.params = [*command.params, _LOG_LEVEL_OPTION, config_option]
    return command


def add_default_settings(context: click.Context, settings: dict[str, str]) -> None:
    """Apply `settings`, by key, to the unparsed options of `context`. All other sources override them."""
    options = _get_options_by_key(context.command)
    defaults = {str(options[key].name): value for key, value in settings.items() if key in options}
    context.default_map = {**defaults, **(context.default_map or {})}


def _normalize_key(name: str) -> str:
    return name.strip().lstrip("-").lower().replace("-", "_")


def _get_options_by_key(command: click.Command) -> dict[str, click.Option]:
    """Return the options of `command` that a setting can supply, including `--log-level`."""
    parameters = [*command.params, _LOG_LEVEL_OPTION]
    return {
        _normalize_key(option.opts[0]): option for option in parameters if isinstance(option, click.Option)
    }


def _validate_key(key: str, valid_keys: Collection[str], location: str) -> None:
    if key not in valid_keys:
        matches = difflib.get_close_matches(key, valid_keys, n=1)
        suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
        raise InputError(f"{location}: unknown setting {key!r}{suggestion}")


def _read_settings_file(path: Path) -> dict[str, Any]:
    import msgspec

    try:
        values = msgspec.toml.decode(read_text(path, MAX_SETTINGS_BYTES), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid TOML: {error}. Put text in quotes, a Windows path in 'single' ones, "
            "and write decimals with a point."
        ) from error
    return _normalize_table(values, path)


def _normalize_table(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Normalize the keys of `values`. Raise `InputError` for a duplicate key or a control character."""
    normalized: dict[str, Any] = {}
    for name, value in values.items():
        key = _normalize_key(name)
        if key in normalized:
            raise InputError(f"{path}: setting {key!r} is given twice, in two spellings; remove one")
        # "C:\new\flights" is valid TOML, and contains a line feed and a form feed.
        if isinstance(value, str) and any(character < " " for character in value):
            raise InputError(
                f"{path}: {key} contains a backslash escape; put a Windows path in 'single' quotes"
            )
        normalized[key] = value
    return normalized


def _convert_to_argument(value: Any, option: click.Option) -> Any:
    """Convert a TOML value to its command-line form, so that one parser validates both."""
    if option.multiple:
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if option.is_flag else str(value)
