"""Counts the annotations that the crew chose to make, apart from the sampled spot checks."""

from collections import Counter

from skytally.schema.records import Label, Review
from skytally.schema.revisions import RevisionMap
from skytally.schema.summary import CrewCounts


class CrewCounter:
    """Counts the crew's reviews and its labels of frames that it selected.

    These are not a probability sample, so they never enter an estimate of recall or precision.
    """

    def __init__(self) -> None:
        self._frame_counts: RevisionMap[dict[str, int]] = RevisionMap()
        self._review_counts: RevisionMap[dict[str, int]] = RevisionMap()
        self._totals: Counter[str] = Counter()
        self.counts = CrewCounts()
        self.review_answers: dict[int, str] = {}
        """The current answer by find number."""

    def add_frame_counts(self, label: Label, match_counts: tuple[int, int, int] | None) -> None:
        """Record the (true positives, false positives, false negatives) of `label`; None if undecidable."""
        counts = dict(zip(("tp", "fp", "fn"), match_counts, strict=True), frames=1) if match_counts else {}
        self._update_totals(self._frame_counts, label.frame, label, counts)

    def add_review(self, review: Review) -> None:
        self._update_totals(self._review_counts, review.find, review, {review.answer: 1})
        (self.review_answers[review.find],) = self._review_counts[review.find]

    def _update_totals(
        self,
        revisions: RevisionMap[dict[str, int]],
        key: int,
        annotation: Label | Review,
        counts: dict[str, int],
    ) -> None:
        self._totals.subtract(revisions.get(key, {}))
        revisions.add_revision(key, annotation, counts)
        self._totals.update(revisions[key])
        self.counts = CrewCounts(**self._totals)
