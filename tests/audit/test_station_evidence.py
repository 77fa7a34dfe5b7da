from msgspec.structs import replace

from skytally.audit.station_evidence import LateAnnotationMerger
from skytally.schema.messages import StationEvidence
from skytally.schema.records import Find, Frame, Label, Review, SpotCheckRequest
from skytally.tracking.missed_objects import build_station_finds
from support.flights import FRAME_SIZE, make_ground_truth, make_header


def test_confirmed_alert_for_a_detected_mark_reaches_the_audit():
    header, marks = make_header(), make_ground_truth(1)
    frame = Frame(
        seq=2, frame=1, at_s=0, size=FRAME_SIZE, candidates=[(0, 0.9, *mark.xyxy) for mark in marks]
    )
    label = Label(seq=3, frame=1, marks=marks, id="label")
    request = SpotCheckRequest.from_frame(replace(frame, candidates=[]), None)
    confirmed, _ = build_station_finds(header, request, label)
    evidence = StationEvidence(
        labels=[label], reviews=[Review(find=confirmed.find, answer="confirmed", id="review")]
    )
    merger = LateAnnotationMerger(header, evidence)
    for record in (frame, label):
        merger.add_record(record)
    find, review = merger.build_late_records()
    assert isinstance(find, Find) and find.xyxy == marks[0].xyxy
    assert (review.find, review.answer) == (find.find, "confirmed")
