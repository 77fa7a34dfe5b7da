"""Starts and stops the components of the ground station."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import uvicorn
from starlette.applications import Starlette

from skytally.common.errors import InputError
from skytally.coverage.segments import read_segments
from skytally.ground.annotation_service import AnnotationService
from skytally.ground.api_routes import ApiRoutes
from skytally.ground.auth import STATION_USER, AuthMiddleware, load_or_create_credentials
from skytally.ground.basemap import Basemap, build_tile_route
from skytally.ground.broker import EmbeddedBroker
from skytally.ground.coverage_routes import CoverageRoutes
from skytally.ground.coverage_service import CoverageService
from skytally.ground.database import StationDatabase
from skytally.ground.error_pages import EXCEPTION_HANDLERS
from skytally.ground.flight_routes import ReportRoutes, UploadRoutes
from skytally.ground.log_importer import LogImporter
from skytally.ground.mqtt_service import MqttService
from skytally.ground.pairing import (
    ServerIdentity,
    load_identity,
    load_or_create_identity,
    write_pairing_files,
)
from skytally.ground.reference_routes import ReferenceService, build_reference_route
from skytally.ground.review_routes import ReviewRoutes
from skytally.ground.review_service import ReviewService
from skytally.ground.search_routes import SearchRoutes
from skytally.ground.settings import StationSettings
from skytally.ground.spot_check_routes import SpotCheckRoutes
from skytally.ground.state import StationState
from skytally.ground.transport import ListeningSocket
from skytally.ground.views import build_settings_view
from skytally.link.settings import LinkSettings
from skytally.schema.messages import StationEvidence
from skytally.schema.records import FlightHeader

logger = logging.getLogger(__name__)

STARTUP_TIMEOUT_S = 10.0


class Station:
    """The ground station, as a context manager. Invalid settings raise `InputError` before it serves."""

    def __init__(self, settings: StationSettings) -> None:
        self.settings = settings
        self.flights_dir = settings.directory / "flights"
        """The destination of uploads."""
        self.is_broker_public = False
        """Whether the embedded broker listens on a non-loopback address, and so requires passwords."""
        self.identity: ServerIdentity | None = None
        """The TLS certificate in use, if any."""
        self.pairing_paths: dict[str, Path] = {}
        """Each drone's pairing file, if the embedded broker is public."""
        self.segment_notes: list[str] = []
        """What was skipped, repaired or replaced in the segments file."""

    def __enter__(self) -> "Station":
        settings = self.settings
        if settings.link and (settings.drones or settings.broker_listen):
            raise InputError(
                "--drones and --broker-listen configure the embedded broker; omit them with --broker"
            )
        if (settings.tls_cert is None) != (settings.tls_key is None):
            raise InputError("--tls-cert and --tls-key must be used together")
        if settings.no_tls and settings.tls_cert:
            raise InputError("--no-tls and --tls-cert contradict each other; omit one")
        with ExitStack() as stack:
            self._basemaps = [Basemap(path, stack) for path in settings.basemaps]
            database = StationDatabase(settings.directory)
            stack.callback(database.close)
            self.state = StationState(database)
            self.log_importer = LogImporter(self.state, self.flights_dir)
            self._start_coverage(stack)
            if settings.tak:
                from skytally.ground.tak import TakOutput  # Importing pytak reads the environment.

                tak_output = TakOutput(self.state, settings.tak)
                tak_output.start()
                stack.callback(tak_output.close)
            self.credentials = load_or_create_credentials(settings.directory, settings.drones)
            self.token = self.credentials.upload_token
            http_listener = ListeningSocket(settings.listen, settings.port, "--listen and --port")
            stack.callback(http_listener.socket.close)
            self.is_page_public = http_listener.is_public
            page_identity = self._select_identity(http_listener)
            self.url, *self.alternative_urls = http_listener.build_urls("https" if page_identity else "http")
            self.mqtt_service = MqttService(self.state, self._set_up_broker(http_listener, stack))
            self.crew = AnnotationService(self.state, self.mqtt_service.connection.wake_event.set)
            self.reviews = ReviewService(self.state, self.mqtt_service.connection.wake_event.set)
            self.references = ReferenceService(self.state, self.mqtt_service)
            self.mqtt_service.start()
            stack.callback(self.mqtt_service.close)
            self.log_importer.start()
            stack.callback(self.log_importer.close)
            self._start_http_server(http_listener, page_identity, stack)
            _wait_until(
                lambda: not self.mqtt_service.connection.is_first_attempt_pending, "the broker connection"
            )
            self._exit_stack = stack.pop_all()
        logger.info("Station started at %s with data in %s", self.url, settings.directory)
        return self

    def __exit__(self, *_exc_info: object) -> None:
        self._exit_stack.close()
        logger.info("Station stopped")

    def build_evidence(self, header: FlightHeader) -> StationEvidence:
        """Return the checkpoints received in flight and the crew's annotations, for the flight `header`."""
        return self.state.build_evidence(header.drone, header.flight_id, header.utc_s)

    def _start_coverage(self, stack: ExitStack) -> None:
        segment_file = read_segments(self.settings.segments) if self.settings.segments else None
        self.coverage = CoverageService(self.state, self.log_importer, self.settings)
        self.coverage.start()
        stack.callback(self.coverage.close)
        if segment_file:
            self.segment_notes = self.coverage.plans.add_segments(segment_file, may_replace=True)

    def _select_identity(self, listener: ListeningSocket) -> ServerIdentity | None:
        """Return the certificate with which to serve `listener`, or None to serve it without TLS."""
        settings = self.settings
        if settings.tls_cert and settings.tls_key:
            self.identity = load_identity(settings.tls_cert, settings.tls_key)
        elif listener.is_public and not settings.no_tls:
            self.identity = load_or_create_identity(settings.directory)
        else:
            return None
        return self.identity

    def _set_up_broker(self, http_listener: ListeningSocket, stack: ExitStack) -> LinkSettings:
        """Start the embedded broker unless an external one is set. Return the station's link settings."""
        settings, passwords = self.settings, self.credentials.passwords
        if settings.link:
            self.broker_url = str(settings.link.address)
            return settings.link
        host = settings.broker_listen or settings.listen
        listener = ListeningSocket(
            host, settings.broker_port, "--broker-port, or --broker for an existing broker"
        )
        stack.callback(listener.socket.close)
        identity = self._select_identity(listener)
        if listener.is_public:
            hosts = listener.list_hosts()
            upload_port = http_listener.port if hosts[0] in http_listener.list_hosts() else None
            self.pairing_paths = write_pairing_files(
                settings.directory, self.credentials, identity, hosts, listener.port, upload_port
            )
        tls_context = identity.context if identity else None
        broker = EmbeddedBroker(listener, self.credentials, tls_context, self.state.record_rejection)
        loopback_url = broker.start()
        stack.callback(broker.close)
        self.broker_url, self.is_broker_public = broker.url, listener.is_public
        return LinkSettings(loopback_url, password=passwords[STATION_USER])

    def _start_http_server(
        self, listener: ListeningSocket, identity: ServerIdentity | None, stack: ExitStack
    ) -> None:
        report_routes = ReportRoutes(self.flights_dir, self.build_evidence, self.state.drone_keys)
        stack.callback(report_routes.close)
        page_settings = build_settings_view(self.settings.coordinate_format, self._basemaps)
        routes = [
            *ApiRoutes(self.state, self.mqtt_service, self.log_importer, page_settings).build_routes(),
            build_tile_route(self._basemaps),
            *ReviewRoutes(self.state, self.reviews).build_routes(),
            *SearchRoutes(self.state).build_routes(),
            *CoverageRoutes(self.state, self.coverage).build_routes(),
            build_reference_route(self.references),
            *SpotCheckRoutes(self.state, self.crew).build_routes(),
            *UploadRoutes(self.flights_dir).build_routes(),
            *report_routes.build_routes(),
        ]
        app = Starlette(routes=routes, exception_handlers=EXCEPTION_HANDLERS)
        config = uvicorn.Config(
            AuthMiddleware(app, self.credentials, listener.is_public),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",  # An access log would contain the crew key.
            proxy_headers=False,
            timeout_graceful_shutdown=2,
            ssl_certfile=identity.cert_path if identity else None,
            ssl_keyfile=identity.key_path if identity else None,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener.socket],), name="http", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        _wait_until(lambda: server.started, "the HTTP server")


def _wait_until(condition: Callable[[], bool], description: str) -> None:
    """Poll `condition` for up to `STARTUP_TIMEOUT_S`. A timeout is not fatal: the page reports the fault."""
    deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
    while not condition():
        if time.monotonic() >= deadline_s:
            logger.warning("Continuing after waiting %g s for %s", STARTUP_TIMEOUT_S, description)
            return
        time.sleep(0.01)
