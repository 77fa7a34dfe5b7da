"""A simulated crew that reviews finds and labels spot checks and reference picks from the ground truth.

It permanently stops each of the two tasks once a person has performed that task on the page.
"""

import logging
import threading
import time
from functools import lru_cache

from skytally.ground.database_rows import ReviewDecision
from skytally.ground.reference_routes import ReferenceRequest
from skytally.ground.review_service import AlertKey
from skytally.ground.station import Station
from skytally.link.protocol import InvalidMessageError
from skytally.metrics.boxes import Detections, GroundTruth
from skytally.metrics.matcher import match_detections
from skytally.schema.calibration import Matching
from skytally.schema.records import Find, LabelBox
from skytally.sim.flight import FRAMES_PER_S, SimulatedFlight
from skytally.sim.search import REFERENCE_PASS_DURATION_S

logger = logging.getLogger(__name__)

ANNOTATOR_NAME = "simulated crew"
RESERVED_SPOT_CHECK_COUNT = 2
"""Spot checks left for a person, once one requests a check or the flight is nearly complete.

They are not reserved earlier because unlabelled spot checks widen the confidence intervals.
"""
NEAR_END_FRACTION = 0.95
REVIEW_DELAY_S = 1.0
"""How long a find stays unreviewed, so that a viewer sees it arrive."""
_POLL_INTERVAL_S = 0.05
_FIRST_SEARCH_FRAME = (REFERENCE_PASS_DURATION_S + 1) * FRAMES_PER_S


def decide_review(find: Find, truth_boxes: list[LabelBox]) -> ReviewDecision:
    """Return a person's decision on `find`: confirmed if its box is on an object, even if it fits poorly.

    A find on an object that is marked difficult is "unsure".
    """
    x1, y1, x2, y2 = find.xyxy
    detections = Detections.from_candidates([(0, 1.0, *find.xyxy)])
    matching = Matching("centre", max(x2 - x1, y2 - y1) / 2)
    matches = match_detections(detections, GroundTruth.from_label_boxes(truth_boxes, [find.name]), matching)
    return (
        "confirmed"
        if matches.is_true_positive[0]
        else "rejected"
        if matches.is_false_positive[0]
        else "unsure"
    )


class SimulatedCrew:
    """A context manager that annotates `flight` at `station` from a background thread.

    With `ends_reference_pass`, it ends the pass at the first spot check of the search. A slow machine skips
    frames, and the pass then has too few picks to end by itself.
    """

    def __init__(self, station: Station, flight: SimulatedFlight, ends_reference_pass: bool = False) -> None:
        self._references = station.references
        self._should_end_pass = ends_reference_pass
        self._annotations = station.crew
        self._get_truth_boxes = lru_cache(lambda frame: [target.mark for target in flight.sightings(frame)])
        self._near_end_frame = NEAR_END_FRACTION * (flight.length or 0)
        self._is_near_end = False
        self._reviews = station.reviews
        self._arrival_times_s: dict[AlertKey, float] = {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name=ANNOTATOR_NAME, daemon=True)

    def __enter__(self) -> "SimulatedCrew":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop_event.wait(_POLL_INTERVAL_S):
            self._label_spot_checks()
            self._review_finds(REVIEW_DELAY_S)
        self._review_finds(0.0)

    def _label_spot_checks(self) -> None:
        operator = self._annotations.operator_activity
        reserved_count = (
            RESERVED_SPOT_CHECK_COUNT if operator.has_requested_spot_check or self._is_near_end else 0
        )
        while (
            not operator.has_labelled
            and self._annotations.count_open_spot_checks() > reserved_count
            and (spot_check := self._annotations.lease_spot_check(ANNOTATOR_NAME))
        ):
            self._is_near_end |= spot_check.frame > self._near_end_frame
            self._annotations.submit_label(
                spot_check, self._get_truth_boxes(spot_check.frame), ANNOTATOR_NAME
            )
            if self._should_end_pass and spot_check.frame > _FIRST_SEARCH_FRAME:
                self._end_reference_pass(spot_check.flight)

    def _end_reference_pass(self, flight_key: int) -> None:
        try:
            self._references.submit_command(ReferenceRequest(flight_key, "end", author=ANNOTATOR_NAME))
            self._should_end_pass = False
        except InvalidMessageError:
            logger.debug("Cannot end the reference pass; retrying at the next spot check", exc_info=True)

    def _review_finds(self, min_age_s: float) -> None:
        if self._reviews.has_operator_reviewed:
            return
        now_s = time.monotonic()
        decisions = {
            key: decide_review(find, self._get_truth_boxes(find.frame))
            for key, find in self._reviews.get_unreviewed_alerts().items()
            if now_s - self._arrival_times_s.setdefault(key, now_s) >= min_age_s
        }
        if decisions:
            self._reviews.submit_reviews(decisions, ANNOTATOR_NAME)
