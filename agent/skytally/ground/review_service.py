"""Accepts reviews of alerts, for both the page and the simulated crew.

A submission names the status version that its author saw. Only one that names the current version can make
the status less cautious, so a submission may be delayed or repeated without hiding a confirmed find.
Error messages are shown to the crew, so they use plain language.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from skytally.ground.annotation_writer import AnnotationWriter
from skytally.ground.annotations import Alert
from skytally.ground.database_rows import Objection, ReviewContext, ReviewDecision
from skytally.ground.flight_state import FlightState
from skytally.ground.review_status import CAUTION_RANKS
from skytally.link.protocol import InvalidMessageError
from skytally.schema.messages import Count
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, Review

AlertKey = tuple[int, int]
"""A flight's database key and an alert number."""


class DisplayedAlert(Struct, forbid_unknown_fields=True):
    """An alert as its reviewer saw it. The fields are JSON keys."""

    version: Count
    position: GeoPosition | None
    is_marked: bool


class ReviewService(AnnotationWriter):
    """Thread-safe review operations."""

    has_operator_reviewed = False
    """Whether a person has reviewed an alert on the page. The simulated crew then stops reviewing."""

    def get_unreviewed_alerts(self) -> dict[AlertKey, Find]:
        """Return the latest find of every alert that needs an answer."""
        with self._state.lock:
            return {
                (flight_key, alert.number): alert.latest_find
                for flight_key, flight in self._state.flights.items()
                for alert in flight.list_unreviewed_alerts()
            }

    def submit_reviews(self, decisions: Mapping[AlertKey, ReviewDecision], author: str) -> None:
        """Submit `decisions` as first answers, in one commit. Raises as `submit_review` does."""
        with self._lock_then_commit():
            for key, decision in decisions.items():
                self._apply_decision(key, decision, author, None)

    def submit_review(
        self, key: AlertKey, decision: ReviewDecision | None, author: str, displayed: DisplayedAlert | None
    ) -> None:
        """Submit `decision` for the alert `key`. Idempotent.

        A `decision` of None undoes the answer. Repeating the current decision with the current version in
        `displayed` dismisses its objections and acknowledges its position. If `displayed` is None, the
        author saw the latest find and no review.

        Raises `InvalidMessageError` if `key` is unknown, or if an undo is for an outdated version.
        """
        with self._lock_then_commit():
            self._apply_decision(key, decision, author, displayed)

    def _apply_decision(
        self, key: AlertKey, decision: ReviewDecision | None, author: str, displayed: DisplayedAlert | None
    ) -> None:
        flight_key, number = key
        flight = self._state.registry.open_flight(flight_key)
        if number not in flight.alerts:
            raise InvalidMessageError("There is no such alert.")
        alert = flight.alerts[number]
        status = flight.review_table.resolve_status(alert)
        displayed = displayed or DisplayedAlert(0, alert.latest_find.place, alert.is_marked)
        context = ReviewContext(
            displayed.position, displayed.is_marked, sorted(alert.find_numbers), is_undo=decision is None
        )
        standing = status.review

        if standing is None:
            if decision is None:
                return
        elif displayed.version == status.version:
            if decision == standing.answer and standing.id and not status.objections:
                self._store_context(flight, alert, standing, context)
                return
        elif decision is None:
            raise InvalidMessageError("Not undone: someone else has answered this alert since. Look again.")
        elif decision == standing.answer:
            return
        elif CAUTION_RANKS[decision] > CAUTION_RANKS[standing.answer]:
            context.objections = [Objection(standing.by, standing.answer)]
        else:
            # The standing review is repeated, so that the version changes and the log ends with it.
            if (objection := Objection(author, decision)) in status.objections:
                return
            context = replace(status.context or context, objections=[*status.objections, objection])
            decision, author = standing.answer, standing.by

        # The log cannot represent "no answer", so it records an undo as "unsure".
        review = Review(find=alert.latest_find.find, answer=decision or "unsure", revision=status.version)
        self._submit_annotation(flight, review, author)
        self._store_context(flight, alert, review, context)

    def _store_context(
        self, flight: FlightState, alert: Alert, review: Review, context: ReviewContext
    ) -> None:
        flight.review_table.contexts[review.id] = context
        self._state.database.put_review_context(flight.row.key, review.id, context)
        flight.alerts.notify_review_received(alert.number)
