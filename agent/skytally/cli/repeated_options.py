"""Detect an input option that is given more than once. Click would silently use only the last value.

For a setting such as `--threshold` the last value wins, as is conventional.
"""

from collections.abc import Sequence
from typing import Any

import click

FIRST_VALUES_KEY = "skytally.first_values"
_INPUT_SUFFIXES = ("classes", "config", "detections", "flights", "images", "labels", "model", "source")
"""A user who repeats an option that ends in one of these expects both values to be used."""
RepeatedOptions = dict[str, tuple[str, ...]]
"""The values of each repeated option, by its flag, in command-line order."""


class PairedOptionsCommand(click.Command):
    """A command that accepts some options twice, once for each of two runs that it compares.

    The callback receives the second values. `context.meta[FIRST_VALUES_KEY]` holds all parsed options with
    the first values instead, if one of `trigger_flags` is given twice.
    """

    def __init__(
        self, *args: Any, trigger_flags: Sequence[str], paired_flags: Sequence[str], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.trigger_flags, self.paired_flags = trigger_flags, (*trigger_flags, *paired_flags)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        repeated = find_repeated_options(self, args)
        paired = {}
        if any(flag in repeated for flag in self.trigger_flags):
            paired = {flag: repeated.pop(flag) for flag in self.paired_flags if flag in repeated}
        reject_repeated_options(repeated, ctx, self.paired_flags)
        for flag, values in paired.items():
            if len(values) > 2:
                raise click.UsageError(f"{flag} is given {len(values)} times; a comparison takes two.", ctx)
        if paired:
            first_context = click.Context(self, ctx.parent, ctx.info_name)
            super().parse_args(
                first_context, [*args, *(f"{flag}={values[0]}" for flag, values in paired.items())]
            )
            ctx.meta[FIRST_VALUES_KEY] = first_context.params
        return super().parse_args(ctx, args)


def find_repeated_options(command: click.Command, arguments: list[str]) -> RepeatedOptions:
    """Return the single-value options of `command` that occur more than once in `arguments`."""
    options = [option for option in command.params if isinstance(option, click.Option) and not option.is_flag]
    collectors = [click.Option([*option.opts, str(option.name)], multiple=True) for option in options]
    context = click.Command(None, params=[*collectors], add_help_option=False).make_context(
        None, list(arguments), resilient_parsing=True, ignore_unknown_options=True, allow_extra_args=True
    )
    return {
        option.opts[0]: values
        for option in options
        if not option.multiple and len(values := context.params[str(option.name)] or ()) > 1
    }


def reject_repeated_options(
    repeated: RepeatedOptions, context: click.Context, flags: Sequence[str] = ()
) -> None:
    """Raise UsageError if an input or one of `flags` has different values, without showing them."""
    for flag, values in repeated.items():
        if (flag in flags or flag.endswith(_INPUT_SUFFIXES)) and len(set(values)) > 1:
            raise click.UsageError(
                f"{flag} is given {len(values)} times with different values. Give it once; "
                "an option that takes a list separates its items with commas.",
                context,
            )
