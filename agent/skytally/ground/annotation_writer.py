"""The write path that labels and reviews share."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skytally.common.clock import get_utc_s
from skytally.ground.database_rows import SubmittedAnnotation
from skytally.ground.flight_state import FlightState
from skytally.ground.state import StationState
from skytally.schema.records import Label, Review


class AnnotationWriter:
    """Base class of the services that store annotations in `state`. Calls `on_submit` after each commit."""

    def __init__(self, state: StationState, on_submit: Callable[[], None]) -> None:
        self._state = state
        self._on_submit = on_submit

    @contextmanager
    def _lock_then_commit(self) -> Iterator[None]:
        with self._state.lock:
            yield
        self._state.database.commit()
        self._on_submit()

    def _submit_annotation(self, flight: FlightState, annotation: Label | Review, author: str) -> None:
        annotation.id, annotation.by, annotation.utc_s = secrets.token_hex(8), author, get_utc_s()
        self._state.ingest_submission(flight, SubmittedAnnotation(annotation))
