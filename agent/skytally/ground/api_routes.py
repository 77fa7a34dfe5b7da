"""The HTTP routes of the crew's page. The fields of each request struct are its query or JSON keys."""

import mimetypes
import time
from typing import Annotated

from msgspec import Meta, Struct
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from skytally.ground import views
from skytally.ground.endpoints import ClientIdentity, build_endpoint
from skytally.ground.log_importer import LogImporter
from skytally.ground.mqtt_service import MqttService
from skytally.ground.state import StationState
from skytally.ground.transport import STATIC_DIRECTORY
from skytally.schema.messages import Count, Name

MIN_COMPRESSED_BYTES = 20_000
UPDATE_INTERVAL_S = 0.2
"""The server delays each poll, not the page, because browsers throttle timers in background tabs."""


class UpdatesRequest(ClientIdentity):
    run: Name = ""
    flights: Count = 0
    alerts: Count = 0
    track: Count = 0


class HistoryRequest(Struct):
    flight: Count
    name: Annotated[str, Meta(max_length=1000)] | None = None


class ImageRequest(Struct):
    flight: Count
    seq: Count


class EvidenceRequest(Struct):
    drone: Name
    flight_id: Name
    began_utc_s: float


class ApiRoutes:
    """The page's static files and the /api routes."""

    def __init__(
        self,
        state: StationState,
        mqtt_service: MqttService,
        log_importer: LogImporter,
        page_settings: views.JsonView,
    ) -> None:
        self._state = state
        self._mqtt_service = mqtt_service
        self._log_importer = log_importer
        self._page_settings = page_settings

    def build_routes(self) -> list[BaseRoute]:
        # The Windows registry may map these extensions to text/plain, which browsers reject.
        mimetypes.add_type("text/javascript", ".js")
        mimetypes.add_type("text/css", ".css")
        return [
            Route("/", lambda _request: FileResponse(STATIC_DIRECTORY / "index.html")),
            Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
            Route(
                "/api/news",
                build_endpoint(UpdatesRequest, self._get_updates, _get_poll_delay_s),
                middleware=[Middleware(GZipMiddleware, minimum_size=MIN_COMPRESSED_BYTES, compresslevel=1)],
            ),
            Route("/api/history", build_endpoint(HistoryRequest, self._get_history)),
            Route("/api/pictures/{flight}/{seq}", build_endpoint(ImageRequest, self._get_image)),
            Route("/api/witnessed", build_endpoint(EvidenceRequest, self._get_evidence)),
        ]

    def _get_updates(self, request: UpdatesRequest) -> object:
        with self._state.lock:
            offsets = (
                (request.flights, request.alerts, request.track) if request.run == self._state.view_id else ()
            )
            updates = views.build_updates(self._state, views.UpdateCursor(*offsets), time.monotonic())
        service_faults = filter(
            None,
            (
                self._mqtt_service.fault_message,
                self._state.database.fault_message,
                self._state.tak_fault_message,
            ),
        )
        return updates | {
            "settings": self._page_settings,
            "faults": [
                *service_faults,
                *self._log_importer.fault_messages,
                *self._state.drone_keys.fault_messages,
            ],
            "refused": self._state.rejection_count + self._mqtt_service.connection.dropped_message_count,
        }

    def _get_history(self, request: HistoryRequest) -> object:
        with self._state.lock:
            flight = self._state.flights.get(request.flight)
            return views.build_history(flight, request.name) if flight else []

    def _get_image(self, request: ImageRequest) -> Response:
        jpeg = self._state.database.read_image(request.flight, request.seq)
        if jpeg is None:
            return PlainTextResponse("There is no such image.", 404)
        return Response(jpeg, media_type="image/jpeg", headers={"cache-control": "private, max-age=86400"})

    def _get_evidence(self, request: EvidenceRequest) -> object:
        return self._state.build_evidence(request.drone, request.flight_id, request.began_utc_s)


def _get_poll_delay_s(request: UpdatesRequest) -> float:
    return UPDATE_INTERVAL_S if request.run else 0.0
