"""The station's error and sign-in responses: a page for a browser, and plain text for any other client."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from skytally.reports.rendering import render_template

TEMPLATE_PACKAGE = "skytally.ground"


def accepts_html(request: Request) -> bool:
    """Return whether `request` is a browser's navigation, not a script's or an API client's request."""
    return "text/html" in request.headers.get("accept", "")


def build_error_response(
    request: Request, status_code: int, title: str, message: str, origin: str = ""
) -> Response:
    """Return `message`, for a browser with `title` and with links to the station at `origin`."""
    if not accepts_html(request):
        return PlainTextResponse(message, status_code)
    html = render_template(TEMPLATE_PACKAGE, "error.html", title=title, message=message, origin=origin)
    return HTMLResponse(html, status_code)


def build_sign_in_response(error_message: str) -> Response:
    """Return the form for the crew key, which submits to the requested URL."""
    return HTMLResponse(render_template(TEMPLATE_PACKAGE, "sign_in.html", error_message=error_message), 401)


def handle_exception(request: Request, error: Exception) -> Response:
    """Convert a routing error or an unhandled exception, which the server logs, into a response."""
    if not isinstance(error, HTTPException):
        message = "The station failed to answer this request. Its log has the cause."
        return build_error_response(request, 500, "Internal error", message)
    message = f"The station cannot serve {request.method} {request.scope['path'][:200]}: {error.detail}."
    response = build_error_response(request, error.status_code, error.detail.capitalize(), message)
    response.headers.update(error.headers or {})
    return response


EXCEPTION_HANDLERS = dict.fromkeys((HTTPException, Exception), handle_exception)
