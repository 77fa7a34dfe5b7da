"""Resolves an alert's reviews to the status that the crew sees.

- Of two answers given without knowledge of each other, the more cautious stands. The other is an objection,
  which is shown until someone answers again with knowledge of both.
- A rejection does not apply to an object that the crew marked in a spot check after the reviewer saw it.
- A confirmed position is compared with the latest one, because the crew has read it out.
"""

from collections import defaultdict
from typing import NamedTuple

from skytally.geo.coordinates import compute_offset_m
from skytally.ground.annotations import Alert
from skytally.ground.database_rows import Objection, ReviewContext, ReviewDecision
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Review

CAUTION_RANKS: dict[ReviewDecision, int] = {"rejected": 0, "unsure": 1, "confirmed": 2}
MIN_POSITION_SHIFT_M = 5.0
"""A smaller shift is within the error of a searcher's GPS receiver, and is not worth a radio call."""


class PositionChange(NamedTuple):
    """The field names are sent to the page."""

    previous: GeoPosition | None
    distance_m: float | None
    """None if there was no previous position."""


class ReviewStatus(NamedTuple):
    version: int = 0
    """The revision of the alert's next review. A client sends it back, to show which reviews it has seen."""
    review: Review | None = None
    """The review that stands. None if the alert needs an answer."""
    context: ReviewContext | None = None
    """None if `review` was not submitted at this station, or was submitted before version 0.3.0."""
    objections: tuple[Objection, ...] = ()
    is_marked_after_rejection: bool = False

    @property
    def decision(self) -> ReviewDecision | None:
        return self.review.answer if self.review else None

    def get_position_change(self, position: GeoPosition | None) -> PositionChange | None:
        """Return how `position` differs from the one that was confirmed, or None if it barely does."""
        if self.decision != "confirmed" or self.context is None or position is None:
            return None
        if (previous := self.context.position) is None:
            return PositionChange(None, None)
        offset_m = compute_offset_m(
            (previous.lat_deg, previous.lon_deg), (position.lat_deg, position.lon_deg)
        )
        return PositionChange(previous, abs(offset_m)) if abs(offset_m) >= MIN_POSITION_SHIFT_M else None


class ReviewTable:
    """All reviews of one flight, from its log and from this station, in any order."""

    def __init__(self) -> None:
        self.contexts: dict[str, ReviewContext] = {}
        """By review ID."""
        self._reviews: defaultdict[int, dict[str | int, Review]] = defaultdict(dict)
        """By find number, then review ID, or sequence number if it has no ID."""

    def add_review(self, review: Review) -> None:
        self._reviews[review.find].setdefault(review.id or review.seq, review)

    def resolve_status(self, alert: Alert) -> ReviewStatus:
        """Return the status of `alert`, from the reviews under all of its find numbers."""
        reviews = [review for number in alert.find_numbers for review in self._reviews[number].values()]
        if not reviews:
            return ReviewStatus()
        version = max(review.revision for review in reviews) + 1
        latest = [
            review for review in reviews if not any(self._supersedes(other, review) for other in reviews)
        ]
        review = max(latest, key=lambda review: (CAUTION_RANKS[review.answer], review.id))
        context = self.contexts.get(review.id)
        if context and context.is_undo:
            return ReviewStatus(version)
        if review.answer == "rejected" and alert.is_marked and not _has_seen_mark(alert, context):
            return ReviewStatus(version, is_marked_after_rejection=True)
        objections = [Objection(other.by, other.answer) for other in latest if other.answer != review.answer]
        return ReviewStatus(version, review, context, (*objections, *(context.objections if context else ())))

    def _supersedes(self, review: Review, other: Review) -> bool:
        """Return whether `review` is a later revision of `other`, and not of what was another alert."""
        context = self.contexts.get(review.id)
        return review.revision > other.revision and (context is None or other.find in context.find_numbers)


def _has_seen_mark(alert: Alert, context: ReviewContext | None) -> bool:
    """Return whether the reviewer knew of the mark. Without `context`, only if the alert began as a mark."""
    if context:
        return context.is_marked
    return all(history.first.score is None for history in alert.histories.values())
