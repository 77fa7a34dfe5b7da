"""Expected failures and their exit statuses. Any other exception that ends a command is a bug."""


class SkytallyError(Exception):
    """An expected failure. Its message states the cause and the fix, so no traceback is printed."""

    exit_status = 1


class CheckFailedError(SkytallyError):
    """The input was valid, but a check on it failed."""


class InputError(SkytallyError):
    """Invalid input. The message names the file or setting, and the cause."""

    exit_status = 2


def format_error(error: BaseException | None) -> str:
    """Return the message of `error`, prefixed with its type name unless it is a `SkytallyError`."""
    return str(error) if isinstance(error, SkytallyError) else f"{type(error).__name__}: {error}"
