"""The result of one preflight check."""

import logging
from typing import Literal

from msgspec import Struct

from skytally.common.errors import SkytallyError

logger = logging.getLogger(__name__)

DEVICE_BUSY_REMEDY = "If the agent is running, stop it first: it holds the device."


class PreflightResult(Struct, frozen=True):
    """The result of one check. The field names are keys of `preflight --json`."""

    name: str
    result: Literal["go", "caution", "no-go"]
    finding: str
    remedy: str = ""


def report_error(name: str, error: SkytallyError, remedy: str) -> PreflightResult:
    """Return a no-go for check `name` with the message of `error`, and log its traceback."""
    logger.debug("The %s check failed", name, exc_info=error)
    return PreflightResult(name, "no-go", str(error), remedy)
