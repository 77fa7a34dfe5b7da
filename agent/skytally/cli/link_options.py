"""The command-line options for reaching a station: pairing, the MQTT broker and the drone's bandwidth."""

import functools
from pathlib import Path
from typing import Any

import click

from skytally.cli.options import PATH, CommandCallback, FiniteFloatRange, apply_options
from skytally.cli.settings import add_default_settings
from skytally.common.errors import InputError
from skytally.link.settings import (
    DEFAULT_BANDWIDTH_KBIT_S,
    MIN_BANDWIDTH_KBIT_S,
    LinkSettings,
    is_plaintext_network_url,
)

_BROKER_OPTIONS = (
    click.option("--broker", metavar="mqtt://HOST:PORT", help="The MQTT broker; mqtts:// for TLS."),
    click.option("--broker-user", help="The broker username. [default: the drone's name, or station]"),
    click.option("--broker-password", help="The broker password. Prefer SKYTALLY_BROKER_PASSWORD."),
    click.option("--broker-ca", type=PATH, help="The broker's certificate or its CA's, as PEM."),
)
_BANDWIDTH_OPTION = click.option(
    "--bandwidth-kbit-s",
    type=FiniteFloatRange(MIN_BANDWIDTH_KBIT_S),
    default=DEFAULT_BANDWIDTH_KBIT_S,
    show_default=True,
    help="The rate limit on this drone's messages.",
)


def _apply_pairing(context: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path:
        from skytally.link.pairing import read_pairing_settings

        add_default_settings(context, read_pairing_settings(path))


def add_pairing_options(command: CommandCallback) -> CommandCallback:
    """Add `--pairing` and the plaintext guard. Apply this above the options that a pairing file supplies."""
    pairing_option = click.option(
        "--pairing",
        type=PATH,
        expose_value=False,
        callback=_apply_pairing,
        help="The station's pairing file for this drone: its address, credentials and certificate.",
    )
    return pairing_option(add_plaintext_guard(command))


def add_plaintext_guard(command: CommandCallback) -> CommandCallback:
    """Add `--allow-plaintext`, without which `command` refuses to send a credential unencrypted."""

    @functools.wraps(command)
    def invoke_command(allow_plaintext: bool, **values: Any) -> Any:
        if not allow_plaintext:
            _check_encryption(click.get_current_context())
        return command(**values)

    return click.option(
        "--allow-plaintext", is_flag=True, help="Allow a password or token to cross a network without TLS."
    )(invoke_command)


def _check_encryption(context: click.Context) -> None:
    """Raise `InputError` if the options in `context` would send a credential over a network unencrypted."""
    values = {option.opts[0]: context.params.get(str(option.name)) for option in context.command.params}
    broker = values.get("--broker")
    _, url_password = LinkSettings(broker).get_credentials("") if broker else (None, None)
    for flag, secret, description in [
        ("--broker", url_password or values.get("--broker-password"), "password"),
        ("--upload-to", values.get("--token"), "token"),
        ("--station", values.get("--token"), "token"),
    ]:
        if secret and is_plaintext_network_url(values.get(flag) or ""):
            raise InputError(
                f"{flag} has no TLS, so the {description} would cross the network unencrypted. Use the "
                "station's pairing file (--pairing) or a URL with TLS, or give --allow-plaintext."
            )


def add_broker_options(command: CommandCallback) -> CommandCallback:
    """Add the broker options to `command`, which receives them as `link`: None without `--broker`."""

    @functools.wraps(command)
    def invoke_command(**values: Any) -> Any:
        broker, username, password, ca_file = map(
            values.pop, ("broker", "broker_user", "broker_password", "broker_ca")
        )
        bandwidth_kbit_s = values.pop("bandwidth_kbit_s", DEFAULT_BANDWIDTH_KBIT_S)
        link = LinkSettings(broker, username, password, ca_file, bandwidth_kbit_s) if broker else None
        return command(link=link, **values)

    return apply_options(invoke_command, _BROKER_OPTIONS)


def add_link_options(command: CommandCallback) -> CommandCallback:
    """Add the broker options and `--bandwidth-kbit-s` to `command`."""
    return _BANDWIDTH_OPTION(add_broker_options(command))
