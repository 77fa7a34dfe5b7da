"""The HTTP(S) client for the station, used by the uploader and the audit.

The token is sent only to the specified address, or to a paired station's other hosts once it has
authenticated itself. No proxy is used and no redirect is followed.
"""

import ssl
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection, InvalidURL
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from skytally.common.errors import InputError
from skytally.link.tls import connect_to_any, load_client_config
from skytally.upload.manifest import Manifest
from skytally.upload.receiver import ConflictError, UnreachableError, UploadStatus

T = TypeVar("T")

CONNECT_TIMEOUT_S = 15.0
SOCKET_TIMEOUT_S = 60.0
MAX_RESPONSE_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 16


class ErrorResponse(msgspec.Struct):
    """The body of the station's response to a rejected request."""

    error: str


class StationClient:
    """A Destination at the station's `url`. The constructor validates its arguments and does not connect.

    A request raises InputError for HTTP 400, ConflictError for 409, and UnreachableError for other failures.
    """

    def __init__(self, url: str, token: str | None, ca_file: Path | None = None) -> None:
        self._token = (token or "").strip()
        try:
            parsed = urlsplit(url)
            if "@" in parsed.netloc or parsed.query or parsed.fragment or not parsed.hostname:
                raise ValueError
            use_tls = parsed.scheme == "https"
            self._port = parsed.port or (443 if use_tls else 80)
            self._hosts = [parsed.hostname]
            self._tls_context: ssl.SSLContext | None = None
            if use_tls:
                self._tls_context, self._hosts = load_client_config(
                    parsed.hostname, ca_file, keep_system_cas=True
                )
            self._create_connection(parsed.hostname)  # It validates the host name.
        except (ValueError, InvalidURL):  # the URL and the parser's message may contain a secret
            raise InputError("give the station as http(s)://HOST:PORT, and its token separately") from None
        self._base_path = parsed.path.rstrip("/")
        self.name = f"{parsed.scheme}://{parsed.netloc}{self._base_path}"
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError("the token must contain only printable ASCII characters")

    def offer_manifest(self, flight_name: str, manifest: Manifest) -> UploadStatus:
        return self._request_json(
            "POST", quote(f"upload/{flight_name}/offer"), UploadStatus, manifest.encode()
        )

    def put_file(self, flight_name: str, file_name: str, data: bytes) -> None:
        self._request_json("PUT", quote(f"upload/{flight_name}/files/{file_name}"), type(None), data)

    def verify_flight(self, flight_name: str) -> UploadStatus:
        return self._request_json("POST", quote(f"upload/{flight_name}/verify"), UploadStatus)

    def get_json(self, path: str, query: Mapping[str, object], response_type: type[T]) -> T:
        """Send a GET request for `path` with `query`, and decode the JSON response as `response_type`."""
        return self._request_json("GET", f"{path}?{urlencode(query)}", response_type)

    def _request_json(self, method: str, path: str, response_type: type[T], body: bytes = b"") -> T:
        status, response_body = self._send_request(method, f"{self._base_path}/{path}", body)
        if status in (401, 403):
            raise UnreachableError(
                f"{self.name} rejected the upload token: set --token to the one that it prints"
            )
        try:
            if status == 200:
                return msgspec.json.decode(response_body, type=response_type)
            reason = msgspec.json.decode(response_body, type=ErrorResponse).error[:300]
        except (ValueError, RecursionError) as error:
            raise UnreachableError(f"{self.name} does not respond as a station (HTTP {status})") from error
        error_class = {400: InputError, 409: ConflictError}.get(status, UnreachableError)
        raise error_class(f"{self.name}: {reason}")

    def _send_request(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        """Send one request, and return the status code and the response body, truncated to the size limit."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Length": str(len(body))}
        # The timeout applies to each write, so small chunks keep a slow radio link within it.
        chunks = (body[offset : offset + _CHUNK_BYTES] for offset in range(0, len(body), _CHUNK_BYTES))
        try:
            host, connection = connect_to_any(self._hosts, self._connect)
            self._hosts.sort(key=lambda other_host: other_host != host)
            with closing(connection):
                connection.request(method, path, chunks, headers)
                with connection.getresponse() as response:
                    return response.status, response.read(MAX_RESPONSE_BYTES)
        except ssl.SSLCertVerificationError as error:
            raise UnreachableError(
                f"{self.name}: certificate verification failed ({error.verify_message}); "
                "give --pairing, or the station's certificate as --broker-ca"
            ) from error
        except (OSError, UnicodeError, HTTPException) as error:
            raise UnreachableError(f"{self.name}: {getattr(error, 'strerror', None) or error}") from error

    def _create_connection(self, host: str) -> HTTPConnection:
        if self._tls_context:
            return HTTPSConnection(host, self._port, timeout=CONNECT_TIMEOUT_S, context=self._tls_context)
        return HTTPConnection(host, self._port, timeout=CONNECT_TIMEOUT_S)

    def _connect(self, host: str) -> HTTPConnection:
        connection = self._create_connection(host)
        connection.connect()
        connection.sock.settimeout(SOCKET_TIMEOUT_S)
        return connection
