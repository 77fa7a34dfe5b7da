"""Assigns spot checks and accepts answers to them, for both the page and the simulated crew.

- A lease only avoids duplicate work. An answer is accepted with or without one, and both survive a restart.
- A frame's label is the union of its submitted answers, so the order of arrival cannot remove an object.
- The detector's boxes are returned only for a submitted answer. A client that has withdrawn its answer has
  seen them, so its marks would bias the metrics upward and no longer count. Another client redoes the frame.
- Marks that do not count still raise alerts. They are published as a revision that is superseded at once.
- Error messages are shown to the crew, so they use plain language.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skytally.ground.annotation_writer import AnnotationWriter
from skytally.ground.database_rows import AnswerState, SpotCheckAnswer
from skytally.ground.flight_metrics import MatchOutcome, match_label
from skytally.ground.flight_state import FlightState
from skytally.ground.label_merge import merge_labels
from skytally.ground.state import StationState
from skytally.link.annotation_inbox import validate_boxes, validate_bystanders
from skytally.link.protocol import InvalidMessageError
from skytally.schema.messages import BoxInput
from skytally.schema.records import FlightHeader, Label, LabelBox

LEASE_DURATION_S = 90.0


class SpotCheckKey(NamedTuple):
    """Identifies a spot check. The field names are sent to the page."""

    flight: int
    """The flight's database key."""
    frame: int


class _SpotCheckLease(NamedTuple):
    key: SpotCheckKey
    expiry_s: float


@dataclass
class OperatorActivity:
    """What a person has done on the page, so that the simulated crew can leave that work to them."""

    has_requested_spot_check: bool = False
    has_labelled: bool = False


class AnnotationService(AnnotationWriter):
    """Thread-safe spot-check operations on `state`. Calls `on_submit` after each commit."""

    def __init__(self, state: StationState, on_submit: Callable[[], None]) -> None:
        super().__init__(state, on_submit)
        self.operator_activity = OperatorActivity()
        expiry_s = time.monotonic() + LEASE_DURATION_S  # No client could renew while the station was stopped.
        self._leases = {
            client_id: _SpotCheckLease(SpotCheckKey(flight_key, frame), expiry_s)
            for client_id, flight_key, frame in state.database.read_leases()
        }
        """By client ID."""

    def lease_spot_check(self, client_id: str) -> SpotCheckKey | None:
        """Lease the next spot check to `client_id`, or renew the one that it holds. None if there is none.

        Picks of a reference pass come first, and frames that need a second answer last. Otherwise live
        flights have priority, starting with the one that has the fewest labels. Within a flight the newest
        frame has priority, because its result can still affect the search.
        """
        with self._lock_then_commit():
            owners = self._expire_leases()
            live_flights = set(self._state.iter_live_flights(time.monotonic()))
            candidates = []
            for flight in self._state.flights.values():
                is_live = flight in live_flights
                flight_priority = is_live, -len(flight.labels) if is_live else flight.row.key
                for request in flight.iter_open_spot_checks():
                    key = SpotCheckKey(flight.row.key, request.frame)
                    has_answered = client_id in flight.answers.get(key.frame, ())
                    if owners.get(key, client_id) == client_id and not has_answered:
                        kind_priority = key.frame not in flight.labels, request.reference_pass is not None
                        candidates.append(((key in owners, kind_priority, flight_priority, key.frame), key))
            if not candidates:
                return None
            _, key = max(candidates)
            self._grant_lease(client_id, key)
            return key

    def renew_lease(self, client_id: str, key: SpotCheckKey) -> None:
        """Lease `key` to `client_id` again, even after an expiry, unless another client now holds it."""
        with self._lock_then_commit():
            if self._expire_leases().get(key, client_id) == client_id:
                self._grant_lease(client_id, key)

    def count_open_spot_checks(self) -> int:
        """Return the number of unanswered picks in all flights, including leased ones."""
        with self._state.lock:
            return sum(flight.count_open_spot_checks().unanswered for flight in self._state.flights.values())

    def submit_label(
        self,
        key: SpotCheckKey,
        boxes: Sequence[LabelBox | BoxInput] | None,
        client_id: str,
        author: str | None = None,
        *,
        bystanders: Sequence[int] = (),
        is_unsure: bool = False,
    ) -> list[MatchOutcome] | None:
        """Record the answer of `client_id` to the spot check `key`. Idempotent.

        `boxes` is `[]` for an empty frame, and None to skip the frame or withdraw an answer. `is_unsure`
        skips it despite `boxes`. Return the match outcomes of the frame's label, or None if the answer does
        not count. Raises `InvalidMessageError` if `key` is unknown, or a box or a bystander is invalid.
        """
        with self._lock_then_commit():
            flight = self._state.registry.open_flight(key.flight)
            if flight.header is None or key.frame not in flight.spot_checks:
                raise InvalidMessageError("There is no such spot check.")
            label = Label(
                frame=key.frame,
                marks=validate_boxes(boxes, flight.header),
                bystanders=validate_bystanders(bystanders, boxes),
            )
            self._adopt_external_label(flight, key.frame)
            previous = flight.answers.get(key.frame, {}).get(client_id)
            answer = _update_answer(flight.header, previous, label, is_unsure or boxes is None)
            self._store_answer(flight, client_id, answer)
            if (lease := self._leases.get(client_id)) and lease.key == key:
                self._release_lease(client_id)

            answers = flight.answers[key.frame].values()
            counted = [entry.label for entry in answers if entry.state == "submitted"]
            has_new_marks = answer.label.marks and not (previous and previous.label == answer.label)
            if has_new_marks and answer.state != "submitted":
                self._publish_label(flight, key.frame, [*counted, answer.label], author or client_id)
            merged = self._publish_label(flight, key.frame, counted, author or client_id)
            if answer.state != "submitted":
                return None
            return match_label(flight.header, flight.spot_checks[key.frame], merged)

    def _adopt_external_label(self, flight: FlightState, frame: int) -> None:
        """Store the label of `frame` as an answer if it was not merged from this station's answers."""
        label = flight.labels.get(frame)
        is_own = label and frame in flight.answers and label.id in flight.delivery.submissions
        if label and label.marks is not None and not is_own:
            self._store_answer(flight, f"label {label.id}", SpotCheckAnswer(label, "submitted"))

    def _store_answer(self, flight: FlightState, client_id: str, answer: SpotCheckAnswer) -> None:
        answers = flight.answers.setdefault(answer.label.frame, {})
        answers[client_id] = answer
        self._state.database.put_answers(flight.row.key, answer.label.frame, answers)
        flight.alerts.update_mark_states(answer.label.frame)

    def _publish_label(self, flight: FlightState, frame: int, labels: list[Label], author: str) -> Label:
        """Return the union of `labels`, and submit it as the next revision if it differs from the last."""
        assert flight.header is not None
        label, current = merge_labels(flight.header, frame, labels), flight.labels.get(frame)
        if current is None or (current.marks, current.bystanders) != (label.marks, label.bystanders):
            label.revision = current.revision + 1 if current else 0
            self._submit_annotation(flight, label, author)
        return label

    def _expire_leases(self) -> dict[SpotCheckKey, str]:
        """Release the expired leases, and return the client that holds each remaining one."""
        now_s = time.monotonic()
        for client_id in [owner for owner, lease in self._leases.items() if lease.expiry_s <= now_s]:
            self._release_lease(client_id)
        return {lease.key: owner for owner, lease in self._leases.items()}

    def _grant_lease(self, client_id: str, key: SpotCheckKey) -> None:
        self._leases[client_id] = _SpotCheckLease(key, time.monotonic() + LEASE_DURATION_S)
        self._state.database.put_lease(client_id, *key)

    def _release_lease(self, client_id: str) -> None:
        del self._leases[client_id]
        self._state.database.put_lease(client_id, None, None)


def _update_answer(
    header: FlightHeader, previous: SpotCheckAnswer | None, label: Label, is_skipped: bool
) -> SpotCheckAnswer:
    """Return a client's answer after it sends `label`. Once it has submitted, it can only add marks."""
    if previous is None or previous.state == "skipped":
        return SpotCheckAnswer(label, "skipped" if is_skipped else "submitted")
    state: AnswerState = "withdrawn" if is_skipped else previous.state
    return SpotCheckAnswer(merge_labels(header, label.frame, [previous.label, label]), state)
