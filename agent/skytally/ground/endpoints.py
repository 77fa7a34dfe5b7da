"""Adapts typed handlers to HTTP endpoints. The fields of each request struct are its query or JSON keys."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from msgspec import Struct, field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response

from skytally.common.errors import InputError
from skytally.ground.transport import build_json_response, read_request_body
from skytally.link.protocol import MAX_MESSAGE_BYTES, InvalidMessageError
from skytally.schema.messages import Name

logger = logging.getLogger(__name__)

RequestT = TypeVar("RequestT", bound=Struct)


class ClientIdentity(Struct, kw_only=True):
    client_id: Name = field(default="", name="who")
    """Random, for each open page."""
    author: Name = field(default="", name="name")


def build_endpoint(
    request_type: type[RequestT],
    handler: Callable[[RequestT], object],
    get_delay_s: Callable[[RequestT], float] | None = None,
    max_body_bytes: int | None = None,
) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that parses a `request_type` and runs `handler` in the thread pool.

    `get_delay_s` gives a delay before `handler` runs, during which the request occupies no thread.
    `max_body_bytes` is for a request that contains a file.
    """

    def call_handler(parsed: RequestT) -> Response:
        result = handler(parsed)
        return result if isinstance(result, Response) else build_json_response(result)

    async def handle_request(request: Request) -> Response:
        try:
            parsed = await _parse_request(request, request_type, max_body_bytes)
            if get_delay_s:
                await asyncio.sleep(get_delay_s(parsed))
            return await run_in_threadpool(call_handler, parsed)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ClientDisconnect) as error:
            logger.debug("Invalid %s", request_type.__name__, exc_info=True)
            return PlainTextResponse(f"The station cannot read this request: {str(error)[:200]}", 400)
        except (InvalidMessageError, InputError) as error:
            logger.info("Rejected %s: %r", request_type.__name__, str(error))
            return PlainTextResponse(str(error), 409)

    return handle_request


async def _parse_request(
    request: Request, request_type: type[RequestT], max_body_bytes: int | None
) -> RequestT:
    if request.method != "POST":
        return msgspec.convert({**request.query_params, **request.path_params}, request_type, strict=False)
    # An accepted annotation must also fit in one MQTT message to the drone.
    if (body := await read_request_body(request, max_body_bytes or MAX_MESSAGE_BYTES // 2)) is None:
        raise InvalidMessageError(
            "That file is too large." if max_body_bytes else "That is too many boxes for one picture."
        )
    return msgspec.json.decode(body, type=request_type)
