"""Finds for false negatives: objects that the crew labelled and the detector missed.

The aircraft creates them when it receives the label. For a label that never reached the aircraft, the
station and the audit create them with the same function, so that the two agree.
"""

import hashlib
from itertools import compress

from msgspec.structs import replace

from skytally.metrics.boxes import Detections
from skytally.metrics.matcher import match_frame
from skytally.schema.records import Find, FlightHeader, Label, SpotCheckRequest
from skytally.tracking.find_tracker import FindTracker


def add_false_negative_finds(
    tracker: FindTracker, header: FlightHeader, request: SpotCheckRequest, label: Label
) -> list[Find]:
    """Add each false negative of `label` to `tracker` and return the finds, omitting boxes added before.

    In a pick of a reference pass, a missed subject is no find, and a bystander is one even if detected.
    """
    boxes = match_frame(header, request.candidates, label.marks or ()).list_false_negatives()
    if request.reference_pass is not None and label.candidates is None and label.marks:
        candidates = [(header.classes.index(box.name), 1.0, *box.xyxy) for box in boxes]
        is_subject = tracker.mask_subjects(request, Detections.from_candidates(candidates), boxes)
        bystanders = [box for index, box in enumerate(label.marks) if index in label.bystanders]
        boxes = [*compress(boxes, ~is_subject), *(box for box in bystanders if not box.ignore)]
    return [find for box in boxes if (find := tracker.add_missed_object(request, box))]


MIN_STATION_FIND_ID = 1 << 52
"""The lowest ID of a find that the station created. All such IDs are below 2⁵³, so exact in JavaScript."""


def compute_station_find_id(find: Find) -> int:
    """Derive an ID from the frame and box of `find`, which identifies it if the aircraft reports it later.

    The IDs are stored in reviews, so the hashed representation must not change.
    """
    digest = hashlib.sha256(repr((find.frame, [float(value) for value in find.xyxy])).encode()).digest()
    return MIN_STATION_FIND_ID + int.from_bytes(digest[:6], "big")


def build_station_finds(header: FlightHeader, request: SpotCheckRequest, label: Label) -> list[Find]:
    """Return the finds for the false negatives of a `label` that the aircraft never received."""
    finds = add_false_negative_finds(FindTracker(header, 1), header, request, label)
    return [
        replace(find, find=compute_station_find_id(find), t_s=request.t_s, utc_s=request.utc_s)
        for find in finds
    ]
