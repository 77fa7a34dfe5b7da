"""Options that `audit`, `export` and `coverage` share: trusted keys and a station's evidence."""

import functools
from pathlib import Path
from typing import Any

import click

from skytally.cli.link_options import add_pairing_options
from skytally.cli.options import CommandCallback, apply_options
from skytally.cli.upload import ca_option

trust_option = click.option(
    "--trust",
    multiple=True,
    metavar="KEY",
    help="A drone's public key, a key file, or a directory of .pub files.",
)
_OPTIONS = (
    trust_option,
    click.option(
        "--station",
        metavar="URL|DIR|FILE",
        help="Check the log against this station's checkpoints, and add its labels and reviews.",
    ),
    add_pairing_options,
    click.option("--token", help="The station's token. Prefer setting SKYTALLY_TOKEN."),
    ca_option,
)


def add_evidence_options(command: CommandCallback) -> CommandCallback:
    """Add the options, and pass `command` `trusted_keys` and `evidence_source` (None without --station)."""

    @functools.wraps(command)
    def invoke_command(
        trust: tuple[str, ...],
        station: str | None,
        token: str | None,
        ca_file: Path | None,
        **other_options: Any,
    ) -> Any:
        from skytally.audit.settings import read_trusted_keys
        from skytally.audit.station_evidence import StationEvidenceSource

        evidence_source = None
        if station:
            from skytally.ground.state import read_station_evidence

            evidence_source = StationEvidenceSource(station, token, read_station_evidence, ca_file)
        return command(
            trusted_keys=read_trusted_keys(trust), evidence_source=evidence_source, **other_options
        )

    return apply_options(invoke_command, _OPTIONS)
