"""The HTTP routes with which the page lists earlier flights, opens them, and starts a new search."""

from starlette.routing import BaseRoute, Route

from skytally.ground.endpoints import ClientIdentity, build_endpoint
from skytally.ground.state import StationState
from skytally.schema.messages import Count

PAGE_SIZE = 20


class ArchiveRequest(ClientIdentity):
    page: Count = 0


class OpenFlightRequest(ClientIdentity, forbid_unknown_fields=True):
    flight: Count
    add_to_search: bool = False


class NewSearchRequest(ClientIdentity, forbid_unknown_fields=True):
    current_search: Count
    """The number of the search that the user saw, so that a repeated request has no effect."""


class SearchRoutes:
    """GET /api/archive, POST /api/archive/open and POST /api/search."""

    def __init__(self, state: StationState) -> None:
        self._state = state
        self._registry = state.registry

    def build_routes(self) -> list[BaseRoute]:
        return [
            Route("/api/archive", build_endpoint(ArchiveRequest, self._list_flights)),
            Route(
                "/api/archive/open", build_endpoint(OpenFlightRequest, self._open_flight), methods=["POST"]
            ),
            Route("/api/search", build_endpoint(NewSearchRequest, self._start_search), methods=["POST"]),
        ]

    def _list_flights(self, request: ArchiveRequest) -> object:
        """Return one page of the flights outside the current search, the last received first."""
        with self._state.lock:
            rows, start = self._registry.list_earlier_rows(), request.page * PAGE_SIZE
            flights = [
                {
                    "key": row.key,
                    "drone": row.drone,
                    "flight_id": row.flight_id,
                    "start_utc_s": row.start_utc_s,
                    "is_open": row.key in self._registry.flights,
                    "unreviewed_count": self._registry.searches.entries[row.key].unreviewed_count,
                    "confirmed_count": self._registry.searches.entries[row.key].confirmed_count,
                }
                for row in rows[start : start + PAGE_SIZE]
            ]
        return {"flights": flights, "has_next_page": start + PAGE_SIZE < len(rows)}

    def _open_flight(self, request: OpenFlightRequest) -> None:
        with self._state.lock:
            flight = self._registry.open_flight(request.flight)
            if request.add_to_search:
                self._registry.add_to_search(flight)
        self._state.commit_and_unload()

    def _start_search(self, request: NewSearchRequest) -> None:
        with self._state.lock:
            if request.current_search == self._registry.searches.current.number:
                self._registry.start_search()
        self._state.commit_and_unload()
