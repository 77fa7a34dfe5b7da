"""The station's credentials, and the middleware that enforces them on HTTP requests.

- Credentials are generated on the first start and stored in one file that only its owner can read.
- Each grants one capability: the password and upload token on a lost drone cannot submit labels.
- On loopback the page needs no key, but the Host header must be a loopback name, to prevent DNS rebinding.
- On any other address the page needs the crew key, which a cookie then carries.
- Uploads always need the upload token. The token also grants read access, for audits.
- No other origin can post to the page, embed it in a frame or inject a script.
"""

import hmac
import logging
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated
from urllib.parse import quote, urlsplit

import msgspec
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skytally.common.errors import InputError
from skytally.common.files import read_text, replace_atomically
from skytally.common.names import validate_id
from skytally.ground.error_pages import accepts_html, build_error_response, build_sign_in_response
from skytally.link.settings import is_loopback

logger = logging.getLogger(__name__)

CREDENTIALS_FILE = "credentials.json"
STATION_USER = "station"
OBSERVER_USER = "observer"
COOKIE_NAME = "skytally_crew"
_COOKIE_MAX_AGE_S = 30 * 24 * 3600
_SECRET_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"
"""Excludes characters that are ambiguous when read aloud or typed on a tablet."""
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}

Secret = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{12,}\Z")]


class Credentials(msgspec.Struct, forbid_unknown_fields=True):
    """The contents of credentials.json."""

    crew_key: Secret
    upload_token: Secret
    passwords: dict[str, Secret]
    """Passwords for the embedded broker, by user name: the station and each drone."""
    observer_password: Secret | None = None
    """That of the broker's read-only account. It is not in `passwords`, where a drone may have its name."""

    def __repr__(self) -> str:
        return "Credentials(...)"


def load_or_create_credentials(directory: Path, drones: Iterable[str]) -> Credentials:
    """Load the credentials in `directory`, generating and saving any that are missing, also of `drones`.

    Raises `InputError` if the file or a drone name is invalid.
    """
    path = directory / CREDENTIALS_FILE
    if path.exists():
        credentials = _read_credentials(path)
    else:
        credentials = Credentials(_generate_secret(), _generate_secret(), {})
    for drone in drones:
        if validate_id(drone, "the drone name") == STATION_USER:
            raise InputError(f"--drones: {STATION_USER!r} is reserved for the station's own user")
    new_users = [user for user in (STATION_USER, *drones) if user not in credentials.passwords]
    credentials.passwords |= {user: _generate_secret() for user in new_users}
    needs_write = bool(new_users)
    if credentials.observer_password is None:
        credentials.observer_password = _generate_secret()
        new_users.append(OBSERVER_USER)
    if new_users:
        try:
            write_secret_file(path, msgspec.json.format(msgspec.json.encode(credentials)) + b"\n")
        except InputError:
            if needs_write:
                raise
            # With a full disk, a station that lacks only the observer's password must still start.
            logger.warning(
                "Cannot save the observer's password, which is valid until a restart", exc_info=True
            )
        else:
            logger.info("Generated broker passwords for %s in %s", ", ".join(new_users), path)
    return credentials


def write_secret_file(path: Path, contents: bytes) -> None:
    """Replace `path` atomically with a file that only its owner can read. Raises `InputError` on failure."""
    with replace_atomically(path) as temporary_path:
        temporary_path.touch(mode=0o600)
        temporary_path.write_bytes(contents)


def matches_secret(submitted: str | None, secret: str | None) -> bool:
    """Compare `submitted` with `secret` in constant time. An empty or missing value never matches."""
    if not (submitted and secret):
        return False
    return hmac.compare_digest(submitted.encode(errors="replace"), secret.encode())


def _generate_secret() -> str:
    """Return a random secret with 79 bits of entropy."""
    return "-".join("".join(secrets.choice(_SECRET_ALPHABET) for _ in range(4)) for _ in range(4))


def _read_credentials(path: Path) -> Credentials:
    try:
        return msgspec.json.decode(read_text(path, 1 << 20), type=Credentials)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: {error}. Fix the file, or delete it to get new credentials.") from error


class AuthMiddleware:
    """ASGI middleware that rejects unauthorized requests and adds security headers to every response."""

    def __init__(self, app: ASGIApp, credentials: Credentials, is_public: bool) -> None:
        self._app = app
        self._credentials = credentials
        self._is_public = is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        response = self._intercept_request(Request(scope))
        if response:  # The query string is not logged: it may contain the crew key.
            logger.debug("Intercepted %.100r with status %d", scope["path"], response.status_code)
        await (response or self._app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return a rejection or login response, or None if `request` is authorized."""
        path, is_read_only = request.scope["path"], request.method in ("GET", "HEAD")
        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
        has_token = matches_secret(bearer_token, self._credentials.upload_token)
        if path.startswith("/upload"):
            return None if has_token else PlainTextResponse("The upload token is missing or wrong.", 401)
        if has_token and is_read_only:
            return None
        if not self._is_public and not is_loopback(_get_hostname(request)):
            origin = f"{request.scope['scheme']}://localhost:{request.scope['server'][1]}"
            message = (
                f"This station accepts only the host name localhost: open {origin} on its own machine. "
                "To use it from other devices, restart it with --listen."
            )
            return build_error_response(request, 403, "Wrong address", message, origin)
        if not is_read_only and not _is_same_origin_json(request):
            return PlainTextResponse("Only the station's own page may post here.", 403)
        if not self._is_public or matches_secret(
            request.cookies.get(COOKIE_NAME), self._credentials.crew_key
        ):
            return None
        if is_read_only and (path == "/" or accepts_html(request)):
            return self._handle_login(request)
        return PlainTextResponse("The crew's key is missing or wrong. Sign in on the station's page.", 401)

    def _handle_login(self, request: Request) -> Response:
        """Return the sign-in form, or for the right key a redirect to the requested page."""
        crew_key, submitted_key = self._credentials.crew_key, request.query_params.get("key")
        if submitted_key is None:
            is_stale = COOKIE_NAME in request.cookies
            return build_sign_in_response("This browser's saved key is no longer valid." if is_stale else "")
        if not matches_secret(submitted_key.strip(), crew_key):
            return build_sign_in_response("That is not this station's crew key. Check it and try again.")
        path = request.scope["path"]  # Only a known prefix is followed: "//host" would leave the station.
        redirect = RedirectResponse(quote(path) if path.startswith("/flights") else "/", 303)
        is_https = request.scope["scheme"] == "https"
        redirect.set_cookie(COOKIE_NAME, crew_key, _COOKIE_MAX_AGE_S, secure=is_https, httponly=True)
        return redirect


def _get_hostname(request: Request) -> str:
    """Return the host name in the Host header, or "" if it is missing or malformed."""
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _is_same_origin_json(request: Request) -> bool:
    """Check for CSRF: a browser sends Origin, and cross-origin JSON needs a preflight that always fails."""
    host = request.headers.get("host", "")
    is_same_origin = request.headers.get("origin") in (None, f"http://{host}", f"https://{host}")
    return is_same_origin and request.headers.get("content-type", "").startswith("application/json")
