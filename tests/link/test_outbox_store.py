"""The stored format of `outbox.json`, and records that are dropped from an outbox."""

import logging
import queue
from contextlib import closing

from skytally.flightlog.writer import FlightLogWriter
from skytally.link.outbox_store import OutboxStore
from skytally.schema.records import Find, ImageRecord, Review, SpotCheckRequest, TrackPoint
from support.flights import SIGNING_KEY, make_header

GOLDEN_CURSORS = (
    b'{"format":1,"drone":"heron","acknowledged":'
    b'{"finds":10,"flight":16,"notes":11,"crops":12,"picks":13,"checks":14,"track":15}}'
)
"""Written by Skytally 0.2.0 with the flight header acknowledged and `UNACKED_RECORDS` queued."""
UNACKED_RECORDS = [
    Find(seq=11, find=1, name="person", score=0.9, frame=1, xyxy=(0, 0, 1, 1)),
    Review(seq=12, find=1, answer="unsure"),
    ImageRecord(seq=13, name="find-1.jpg", sha256="", size_bytes=1),
    SpotCheckRequest(
        seq=14, frame=1, at_s=0.0, size=(1, 1), candidates=[], chance=1.0, picture="check-1.jpg"
    ),
    ImageRecord(seq=15, name="check-1.jpg", sha256="", size_bytes=1),
    TrackPoint(seq=16, lat_deg=47.0, lon_deg=8.0, height_m=60.0, seen=[]),
]


def run_callbacks_until(callbacks, condition):
    while not condition():
        callbacks.get(timeout=60)()


def test_cursor_file_is_written_in_the_released_format(tmp_path):
    callbacks = queue.Queue()
    store = OutboxStore(tmp_path, "heron", callbacks.put)
    with closing(FlightLogWriter.create(tmp_path, make_header(), SIGNING_KEY)) as log:
        outbox = store.open_outbox(log, lambda annotation_ids: None)
        store.start()
        callbacks.get(timeout=60)()  # Completes the initial save, so that the next one is not skipped.
        outbox.remove_records([log.flight.seq])
        for record in UNACKED_RECORDS:
            outbox.add_record(record)
        store.save_cursors(is_flying=True)
        store.close(60)
    expected = GOLDEN_CURSORS.replace(b"}}", b',"injections":16}}')  # a queue that 0.2.0 does not have
    assert (tmp_path / "flight-1" / "outbox.json").read_bytes() == expected


def test_released_cursor_file_restores_the_cursor_of_every_queue(tmp_path):
    (tmp_path / "flight-1").mkdir()
    (tmp_path / "flight-1" / "outbox.json").write_bytes(GOLDEN_CURSORS)
    callbacks = queue.Queue()
    store = OutboxStore(tmp_path, "heron", callbacks.put)
    store.start()
    run_callbacks_until(callbacks, lambda: store.outboxes)
    store.close(60)
    expected = {"finds": 10, "flight": 16, "notes": 11, "crops": 12, "picks": 13, "checks": 14, "track": 15}
    assert store.outboxes["flight-1"].compute_cursors() == expected | {"injections": 0}


def test_record_of_a_missing_image_is_dropped_and_logged(tmp_path, caplog):
    callbacks = queue.Queue()
    store = OutboxStore(tmp_path, "heron", callbacks.put)
    with closing(FlightLogWriter.create(tmp_path, make_header(), SIGNING_KEY)) as log:
        outbox = store.open_outbox(log, lambda annotation_ids: None)
        outbox.add_record(ImageRecord(seq=2, name="find-1.jpg", sha256="", size_bytes=1))
        store.start()
        store.refill_outboxes()
        run_callbacks_until(callbacks, lambda: not outbox.queues["crops"])
        store.close(60)
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "dropped record seq=2" in warning.getMessage()
