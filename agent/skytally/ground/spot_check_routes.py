"""The HTTP routes with which the crew's page leases and answers spot checks."""

from typing import Annotated

from msgspec import Meta
from starlette.routing import BaseRoute, Route

from skytally.ground import views
from skytally.ground.annotation_service import AnnotationService, SpotCheckKey
from skytally.ground.endpoints import ClientIdentity, build_endpoint
from skytally.ground.state import StationState
from skytally.link.protocol import InvalidMessageError
from skytally.schema.messages import MAX_LABEL_BOXES, BoxInputList, Count, Name


class SpotCheckReference(ClientIdentity, forbid_unknown_fields=True, kw_only=True):
    flight: Count
    frame: Count
    picture: Name = ""
    """The URL of the displayed image. A page can outlive the station directory that `flight` refers to."""


class LabelRequest(SpotCheckReference, kw_only=True):
    marks: BoxInputList | None
    bystanders: Annotated[tuple[Count, ...], Meta(max_length=MAX_LABEL_BOXES)] = ()
    is_unsure: bool = False


class SpotCheckRoutes:
    def __init__(self, state: StationState, service: AnnotationService) -> None:
        self._state = state
        self._service = service

    def build_routes(self) -> list[BaseRoute]:
        return [
            Route("/api/take", build_endpoint(ClientIdentity, self._lease_spot_check), methods=["POST"]),
            Route("/api/renew", build_endpoint(SpotCheckReference, self._renew_lease), methods=["POST"]),
            Route("/api/label", build_endpoint(LabelRequest, self._submit_label), methods=["POST"]),
        ]

    def _lease_spot_check(self, request: ClientIdentity) -> object:
        self._service.operator_activity.has_requested_spot_check = True
        key = self._service.lease_spot_check(request.client_id)
        with self._state.lock:
            return (
                views.build_spot_check_view(self._state.registry.open_flight(key.flight), key)
                if key
                else None
            )

    def _renew_lease(self, request: SpotCheckReference) -> None:
        self._service.renew_lease(request.client_id, self._resolve_key(request))

    def _submit_label(self, request: LabelRequest) -> object:
        self._service.operator_activity.has_labelled = True
        outcomes = self._service.submit_label(
            self._resolve_key(request),
            request.marks,
            request.client_id,
            request.author or "crew",
            bystanders=request.bystanders,
            is_unsure=request.is_unsure,
        )
        return outcomes and [outcome._asdict() for outcome in outcomes]

    def _resolve_key(self, request: SpotCheckReference) -> SpotCheckKey:
        """Raise `InvalidMessageError` unless this station has the spot check that the page displays."""
        key = SpotCheckKey(request.flight, request.frame)
        with self._state.lock:
            flight = self._state.flights.get(key.flight)
            is_known = flight and flight.header and key.frame in flight.spot_checks
            picture = views.build_spot_check_view(flight, key)["picture"] if flight and is_known else None
        if not is_known or request.picture not in ("", picture):
            raise InvalidMessageError("This station has no such spot check.")
        return key
