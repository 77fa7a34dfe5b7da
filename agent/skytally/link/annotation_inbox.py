"""The crew's labels, reviews and commands on the drone: validation, deduplication and acknowledgement.

An annotation is acknowledged only once its record is synced to disk.
"""

import logging
from collections.abc import Iterable, Sized

from msgspec import UNSET
from msgspec.structs import astuple

from skytally.common.files import compute_sha256
from skytally.common.names import format_names, normalize_name
from skytally.link.connection import IncomingMessage
from skytally.link.protocol import InvalidMessageError, decode_message
from skytally.schema.messages import AnnotationAck, BoxInput, LabelMessage, ReferenceMessage, ReviewMessage
from skytally.schema.records import CrewRecord, FlightHeader, Label, LabelBox, ReferenceCommand, Review

logger = logging.getLogger(__name__)

MAX_TRACKED_ANNOTATIONS = 20_000
MAX_COORDINATE_PX = 100_000

CrewMessage = LabelMessage | ReviewMessage | ReferenceMessage
_MESSAGE_TYPES: dict[str, type[CrewMessage]] = {
    "label": LabelMessage,
    "review": ReviewMessage,
    "reference": ReferenceMessage,
}


def validate_boxes(
    boxes: Iterable[BoxInput | LabelBox] | None, flight: FlightHeader
) -> list[LabelBox] | None:
    """Validate `boxes` and map their class names to `flight`'s classes. None is passed through.

    Raises `InvalidMessageError` for invalid coordinates or an unknown class: a mistyped class would hide a
    false negative.
    """
    return None if boxes is None else [_validate_box(box, flight) for box in boxes]


def validate_bystanders(bystanders: Iterable[int], boxes: Sized | None) -> list[int]:
    """Return `bystanders` as a list. Raises `InvalidMessageError` if one is not an index into `boxes`."""
    indices, box_count = list(bystanders), len(boxes or ())
    if indices and max(indices) >= box_count:
        raise InvalidMessageError(f"bystanders has the index {max(indices)}, but there are {box_count} marks")
    return indices


def _validate_box(box: BoxInput | LabelBox, flight: FlightHeader) -> LabelBox:
    x1, y1, x2, y2 = box.xyxy
    if not (x1 < x2 and y1 < y2 and all(abs(value) <= MAX_COORDINATE_PX for value in box.xyxy)):
        raise InvalidMessageError(f"the box {list(box.xyxy)} is not [x1, y1, x2, y2] in pixels, with an area")
    class_name = normalize_name(box.name)
    if class_name not in flight.classes:
        class_name = flight.class_map.get(class_name, class_name)
    if not class_name and not box.ignore and len(flight.classes) == 1:
        class_name = flight.classes[0]
    if class_name not in flight.classes and (class_name or not box.ignore):
        raise InvalidMessageError(f"the class {box.name!r} is not one of {format_names(flight.classes)}")
    return LabelBox(box.xyxy, class_name, box.ignore, box.difficult, box.fit)


def build_annotation_message(flight_id: str, annotation: CrewRecord) -> tuple[str, CrewMessage]:
    """Return the message kind and the message that make a drone log `annotation`."""
    if isinstance(annotation, ReferenceCommand):
        fields = {name: getattr(annotation, name) for name in ("id", "by", "action", "position")}
        return "reference", ReferenceMessage(flight_id=flight_id, **fields)
    fields = {name: getattr(annotation, name) for name in ("id", "revision", "by")}
    if isinstance(annotation, Review):
        review = ReviewMessage(flight_id=flight_id, find=annotation.find, answer=annotation.answer, **fields)
        return "review", review
    boxes = None if annotation.marks is None else [BoxInput(*astuple(box)) for box in annotation.marks]
    return "label", LabelMessage(
        flight_id=flight_id,
        frame=annotation.frame,
        marks=boxes,
        bystanders=annotation.bystanders or UNSET,
        **fields,
    )


class AnnotationInbox:
    """Converts `flight`'s annotation messages to records, once each, and builds their acknowledgements."""

    def __init__(self, flight: FlightHeader) -> None:
        self._flight = flight
        self._has_restored_ids = False
        self._outcomes: dict[str, int | str | None] = {}
        """By annotation ID: its record's sequence number, the rejection reason, or None while pending."""
        self._unacked_ids: set[str] = set()

    def restore_logged_ids(self, logged_ids: list[str]) -> None:
        """Register the IDs that earlier legs logged.

        Until this is called, annotations with an ID are ignored, and the station retransmits them.
        """
        self._outcomes |= dict.fromkeys(logged_ids, 0)
        self._has_restored_ids = True

    def parse_message(self, message: IncomingMessage) -> CrewRecord | None:
        """Return the record to log, or None for a duplicate. Raises `InvalidMessageError` if invalid."""
        annotation = decode_message(message.payload, _MESSAGE_TYPES[message.kind])
        if annotation.began_utc_s not in (UNSET, self._flight.utc_s):
            logger.debug("Ignored annotation %r: it is for a flight with another start time", annotation.id)
            return None
        if annotation.flight_id != self._flight.flight_id:
            raise InvalidMessageError(
                f"it is for flight {annotation.flight_id[:120]!r}, not {self._flight.flight_id!r}"
            )
        if annotation.id and not self._has_restored_ids:
            logger.debug("Ignored annotation %r: the IDs of earlier legs are still loading", annotation.id)
            return None
        if annotation.id:
            self._unacked_ids.add(annotation.id)
        # Without an ID, an identical payload may be intentional. It is a duplicate only if it is retained.
        key = annotation.id or compute_sha256(message.payload)
        if key in self._outcomes and (annotation.id or message.retained):
            logger.debug("Ignored duplicate annotation %r", key)
            return None
        self._mark_pending(key)
        try:
            return self._build_record(annotation)
        except InvalidMessageError as error:
            self.set_outcome(annotation.id, str(error))
            raise

    def set_outcome(self, annotation_id: str, outcome: int | str) -> None:
        """Resolve an annotation. `outcome` is its record's sequence number, or the rejection reason."""
        if annotation_id in self._outcomes:
            self._outcomes[annotation_id] = outcome

    def pop_ack(self, synced_seq: int) -> AnnotationAck | None:
        """Return one acknowledgement of the annotations rejected, or logged up to `synced_seq`, if any."""
        ack = AnnotationAck(flight_id=self._flight.flight_id)
        for annotation_id in self._unacked_ids:
            outcome = self._outcomes.get(annotation_id)
            if isinstance(outcome, str):
                ack.declined[annotation_id] = outcome
            elif outcome is not None and outcome <= synced_seq:
                ack.logged.append(annotation_id)
        self._unacked_ids.difference_update(ack.logged, ack.declined)
        return ack if ack.logged or ack.declined else None

    def _mark_pending(self, key: str) -> None:
        self._outcomes[key] = None
        if len(self._outcomes) > MAX_TRACKED_ANNOTATIONS:
            oldest_key = next(iter(self._outcomes))
            del self._outcomes[oldest_key]
            self._unacked_ids.discard(oldest_key)

    def _build_record(self, message: CrewMessage) -> CrewRecord:
        if isinstance(message, ReferenceMessage):
            return ReferenceCommand(
                action=message.action, position=message.position, id=message.id, by=message.by
            )
        if isinstance(message, ReviewMessage):
            return Review(
                find=message.find,
                answer=message.answer,
                id=message.id,
                revision=message.revision,
                by=message.by,
            )
        boxes = validate_boxes(message.marks, self._flight)
        return Label(
            frame=message.frame,
            marks=boxes,
            bystanders=validate_bystanders(message.bystanders or (), message.marks),
            id=message.id,
            revision=message.revision,
            by=message.by,
        )
