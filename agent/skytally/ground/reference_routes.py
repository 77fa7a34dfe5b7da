"""Starts and ends reference passes, for both the page's HTTP route and the simulated crew.

Unlike a label, a command is not stored for later delivery: a start that arrived minutes late would turn part
of the search into a reference pass. Error messages are shown to the crew, so they use plain language.
"""

import secrets
import time
from concurrent.futures import Future, wait
from typing import Literal

from starlette.routing import BaseRoute, Route

from skytally.ground.endpoints import ClientIdentity, build_endpoint
from skytally.ground.flight_state import FlightState
from skytally.ground.mqtt_service import MqttService
from skytally.ground.state import StationState
from skytally.link.protocol import InvalidMessageError
from skytally.schema.messages import Count, Latitude, Longitude
from skytally.schema.records import ReferenceCommand

RESEND_INTERVAL_S = 1.5
MAX_SEND_COUNT = 4
"""The resulting timeout must be shorter than the page's request timeout."""


class ReferenceRequest(ClientIdentity, forbid_unknown_fields=True):
    flight: Count
    action: Literal["start", "end"]
    position: tuple[Latitude, Longitude] | None = None


class ReferenceService:
    """Sends reference commands to live drones. Thread-safe."""

    def __init__(self, state: StationState, mqtt_service: MqttService) -> None:
        self._state = state
        self._mqtt_service = mqtt_service

    def submit_command(self, request: ReferenceRequest) -> None:
        """Block until the drone has logged the command in `request`, or raise `InvalidMessageError`."""
        command = ReferenceCommand(
            action=request.action,
            position=request.position,
            id=secrets.token_hex(8),
            by=request.author or "crew",
        )
        ack: Future[str] = Future()
        with self._state.lock:
            flight = self._get_idle_flight(request.flight)
            flight.command_acks[command.id] = ack
        try:
            for _ in range(MAX_SEND_COUNT):
                with self._state.lock:
                    self._mqtt_service.publish_annotation(flight, command)
                if wait([ack], RESEND_INTERVAL_S).done:
                    break
        finally:
            with self._state.lock:
                flight.command_acks.pop(command.id, None)
        if not ack.done():
            raise InvalidMessageError(
                f"The drone did not answer. If the reference pass does not {request.action}, try again."
            )
        if rejection_reason := ack.result():
            raise InvalidMessageError(f"The drone declined: {rejection_reason}")

    def _get_idle_flight(self, flight_key: int) -> FlightState:
        """Return the live flight `flight_key`. It must have no pending command, so that none is reordered."""
        flight = self._state.flights.get(flight_key)
        if flight is None or flight.end or flight not in self._state.iter_live_flights(time.monotonic()):
            raise InvalidMessageError("That drone is not flying, or its link is lost.")
        if flight.command_acks:
            raise InvalidMessageError("The drone has not answered the last request yet.")
        return flight


def build_reference_route(service: ReferenceService) -> BaseRoute:
    return Route("/api/reference", build_endpoint(ReferenceRequest, service.submit_command), methods=["POST"])
