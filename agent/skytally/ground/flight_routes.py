"""HTTP routes that receive uploads, and serve the fleet view and each flight's report and evidence file.

`AuthMiddleware` authorizes requests before they reach these routes. A body is rejected as soon as it exceeds
its size limit, and a flight is rejected if it would use the disk space reserved for the database.
"""

import logging
import shutil
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from skytally.audit.fleet import aggregate_audits
from skytally.audit.report import render_flight_list
from skytally.audit.runner import audit_with_report
from skytally.audit.settings import AuditSettings
from skytally.common.errors import InputError, SkytallyError
from skytally.common.names import validate_id
from skytally.flightlog.directory import MAX_LOG_FILE_BYTES, list_flights
from skytally.flightlog.reader import read_flight_header
from skytally.ground.audit_cache import AuditCache, EvidenceGetter, build_failure
from skytally.ground.drone_keys import KEYS_FILE, DroneKeyStore
from skytally.ground.error_pages import build_error_response
from skytally.ground.transport import build_json_response, read_request_body
from skytally.schema.messages import StationEvidence
from skytally.upload.manifest import MAX_MANIFEST_BYTES, Manifest
from skytally.upload.receiver import (
    ConflictError,
    DirectoryStore,
    UnreachableError,
    UploadReceiver,
    UploadStatus,
)
from skytally.upload.station_client import ErrorResponse

logger = logging.getLogger(__name__)

RESERVED_DISK_BYTES = 200 << 20
_ERROR_STATUS_CODES: dict[type, int] = {ConflictError: 409, UnreachableError: 507}

_UploadHandler = Callable[[str, Request, bytes], UploadStatus | None]


class UploadRoutes:
    """The /upload routes, which store flights in `directory`, one request at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._receiver = UploadReceiver(DirectoryStore(directory))
        self._lock = threading.Lock()

    def build_routes(self) -> list[BaseRoute]:
        return [
            Route(f"/upload/{{flight}}/{path}", self._build_endpoint(handler, max_bytes), methods=[method])
            for method, path, handler, max_bytes in (
                ("POST", "offer", self._handle_offer, MAX_MANIFEST_BYTES),
                ("PUT", "files/{name:path}", self._handle_file, MAX_LOG_FILE_BYTES),
                ("POST", "verify", self._handle_verify, 0),
            )
        ]

    def _build_endpoint(
        self, handler: _UploadHandler, max_bytes: int
    ) -> Callable[[Request], Awaitable[Response]]:
        def call_handler(request: Request, body: bytes) -> UploadStatus | None:
            with self._lock:
                return handler(validate_id(request.path_params["flight"], "the flight's name"), request, body)

        async def handle_request(request: Request) -> Response:
            try:
                if (body := await read_request_body(request, max_bytes)) is not None:
                    return build_json_response(await run_in_threadpool(call_handler, request, body))
                reason, status_code = f"the request body exceeds the limit of {max_bytes >> 20} MB", 413
            except (SkytallyError, ClientDisconnect) as error:
                reason, status_code = str(error), _ERROR_STATUS_CODES.get(type(error), 400)
            logger.warning(
                "Upload %.200r failed with status %d: %r", request.scope["path"], status_code, reason
            )
            return build_json_response(ErrorResponse(reason), status_code)

        return handle_request

    def _handle_offer(self, flight_name: str, _request: Request, body: bytes) -> UploadStatus:
        manifest = Manifest.decode(body)
        status = self._receiver.offer_manifest(flight_name, manifest)
        required_bytes = sum(manifest.files[name].size_bytes for name in status.missing)
        if required_bytes and required_bytes + RESERVED_DISK_BYTES > shutil.disk_usage(self._directory).free:
            raise UnreachableError(f"not enough free disk space for another {required_bytes / 1e6:,.1f} MB")
        return status

    def _handle_file(self, flight_name: str, request: Request, body: bytes) -> None:
        self._receiver.put_file(flight_name, request.path_params["name"], body)

    def _handle_verify(self, flight_name: str, _request: Request, _body: bytes) -> UploadStatus:
        status = self._receiver.verify_flight(flight_name)
        logger.info("Upload of %s: verified=%s", flight_name, status.verified)
        return status


class ReportRoutes:
    """The /flights routes, for the flights in `directory`. `get_evidence` takes a flight's header."""

    def __init__(self, directory: Path, get_evidence: EvidenceGetter, drone_keys: DroneKeyStore) -> None:
        self._directory = directory
        self._get_evidence = get_evidence
        self._drone_keys = drone_keys
        self._audit_cache = AuditCache(directory, get_evidence)

    def close(self) -> None:
        self._audit_cache.close()

    def build_routes(self) -> list[BaseRoute]:
        return [
            Route("/flights", self._render_listing),
            Route("/flights/page/{page_number:int}", self._render_listing),
            Route(
                f"/flights/{KEYS_FILE}", lambda _: PlainTextResponse(self._drone_keys.format_trusted_keys())
            ),
            Route("/flights/{flight}/report", self._build_endpoint(_render_report)),
            Route("/flights/{flight}/witnessed.json", self._build_endpoint(_render_evidence)),
        ]

    def _render_listing(self, request: Request) -> Response:
        page_number = request.path_params.get("page_number", 1)
        results, pending_names, uploading_names, page_count = self._audit_cache.get_status(page_number - 1)
        if not 1 <= page_number <= max(page_count, 1):
            message = f"The page number must be in [1, {max(page_count, 1)}], got {page_number}."
            return build_error_response(request, 404, "No such page", message)
        fleet = aggregate_audits(results)
        return HTMLResponse(
            render_flight_list(fleet, pending_names, uploading_names, page_number, page_count)
        )

    def _build_endpoint(
        self, handler: Callable[[Path, StationEvidence], Response]
    ) -> Callable[[Request], Response]:
        def handle_request(request: Request) -> Response:
            directories = {directory.name: directory for directory in list_flights(self._directory)}
            name = request.path_params["flight"]
            if (directory := directories.get(name)) is None:
                message = f"The station has no complete upload of a flight named {name[:200]!r}."
                return build_error_response(request, 404, "No such flight", message)
            try:
                return handler(directory, self._get_evidence(read_flight_header(directory)))
            except InputError as error:
                logger.warning("Cannot read the uploaded flight %s", directory, exc_info=True)
                message = build_failure(directory, error).error
                return build_error_response(request, 422, "The flight cannot be audited", message)

        return handle_request


def _render_report(directory: Path, evidence: StationEvidence) -> Response:
    return HTMLResponse(audit_with_report(directory, AuditSettings(), evidence, "/flights")[1])


def _render_evidence(_directory: Path, evidence: StationEvidence) -> Response:
    return build_json_response(evidence)
