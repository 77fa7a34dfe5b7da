"""The HTTP route with which the crew's page reviews alerts."""

from starlette.routing import BaseRoute, Route

from skytally.ground import views
from skytally.ground.database_rows import ReviewDecision
from skytally.ground.endpoints import ClientIdentity, build_endpoint
from skytally.ground.review_service import DisplayedAlert, ReviewService
from skytally.ground.state import StationState
from skytally.schema.messages import Count


class ReviewRequest(ClientIdentity, forbid_unknown_fields=True):
    flight: Count
    number: Count
    answer: ReviewDecision | None
    """None undoes the answer."""
    displayed: DisplayedAlert | None = None


class ReviewRoutes:
    """POST /api/review, which responds with the alert's resulting view."""

    def __init__(self, state: StationState, review_service: ReviewService) -> None:
        self._state = state
        self._review_service = review_service

    def build_routes(self) -> list[BaseRoute]:
        return [Route("/api/review", build_endpoint(ReviewRequest, self._submit_review), methods=["POST"])]

    def _submit_review(self, request: ReviewRequest) -> object:
        self._review_service.has_operator_reviewed = True
        key = request.flight, request.number
        self._review_service.submit_review(key, request.answer, request.author or "crew", request.displayed)
        with self._state.lock:
            self._state.registry.open_flight(request.flight)
            return views.build_alert_view(self._state, *key)
