import errno
import logging
import os
import random
import threading

import pytest

from skytally.audit.runner import audit_flight
from skytally.common.errors import InputError
from skytally.flightlog import flush_thread, segment_writer, write_buffer, writer
from skytally.flightlog.reader import list_resumable_flights, read_records
from skytally.schema.records import Find, ImageRecord, Label
from support.external_services import wait_until
from support.flights import FlightBuilder
from support.power_loss import FsyncRecorder


class FaultyDisk:
    """Fails writes with `error_number` (ENOSPC after half the data), and blocks them until `unblocked`."""

    def __init__(self, monkeypatch):
        self.error_number = None
        self.unblocked = threading.Event()
        self.unblocked.set()
        self._real_write = segment_writer._write_and_sync
        monkeypatch.setattr(segment_writer, "_write_and_sync", self.write_and_sync)
        monkeypatch.setattr(flush_thread, "SYNC_INTERVAL_S", 0.02)

    def write_and_sync(self, path, offset, data):
        self.unblocked.wait()
        if error_number := self.error_number:
            if error_number == errno.ENOSPC:
                self._real_write(path, offset, data[: len(data) // 2])
            raise OSError(error_number, os.strerror(error_number))
        self._real_write(path, offset, data)


@pytest.fixture
def disk(monkeypatch):
    disk = FaultyDisk(monkeypatch)
    yield disk
    disk.unblocked.set()


def count_messages(caplog, text):
    return sum(text in message for message in caplog.messages)


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EROFS])
def test_transient_disk_error_loses_no_record(tmp_path, disk, error_number, caplog):
    builder = FlightBuilder.create(tmp_path).add_frames(10).flush_log()
    acknowledged_seq = builder.log.synced_seq
    disk.error_number = error_number
    builder.add_frames(20)
    wait_until(lambda: builder.log.disk_state == "failing")
    assert os.strerror(error_number) in builder.log.fault_message
    assert builder.log.synced_seq == acknowledged_seq
    disk.error_number = None
    wait_until(lambda: builder.log.disk_state != "failing")
    audit = audit_flight(builder.add_frames(10).seal_log())
    assert (audit.integrity, audit.frames, audit.labelled_frames, audit.passed) == ("sealed", 40, 8, True)
    assert count_messages(caplog, "cannot write the flight log") == 1


def test_only_live_flight_starts_on_read_only_disk(tmp_path, disk):
    disk.error_number = errno.EROFS
    with pytest.raises(InputError, match="cannot write"):
        FlightBuilder.create(tmp_path, "recording")
    builder = FlightBuilder.create(tmp_path, live=True).add_frames(10)
    wait_until(lambda: builder.log.disk_state == "failing")
    disk.error_number = None
    directory = builder.flush_log().seal_log()
    wait_until(lambda: builder.log.is_sealed)
    assert audit_flight(directory).passed


def test_stalled_disk_blocks_neither_appending_nor_sealing(tmp_path, disk):
    builder = FlightBuilder.create(tmp_path, live=True).flush_log()
    disk.unblocked.clear()
    directory = builder.add_frames(30).seal_log()  # this would never return if it waited for the disk
    wait_until(lambda: builder.log.disk_state == "stalled")
    assert not builder.log.is_sealed
    disk.unblocked.set()
    wait_until(lambda: builder.log.is_sealed)
    assert audit_flight(directory).passed


def test_unwritten_seal_is_reported_when_disk_hangs(tmp_path, disk, monkeypatch, caplog):
    exit_handlers = []
    monkeypatch.setattr(flush_thread.atexit, "register", exit_handlers.append)
    monkeypatch.setattr(writer, "LIVE_CLOSE_TIMEOUT_S", 0)
    for module in (flush_thread, writer):
        monkeypatch.setattr(module, "DISK_TIMEOUT_S", 0.05)
    live, recording = (
        FlightBuilder.create(tmp_path, "live", live=True).flush_log(),
        FlightBuilder.create(tmp_path),
    )
    disk.unblocked.clear()
    live.seal_log()
    recording.seal_log()
    assert "the disk has not responded" in recording.log.fault_message
    (exit_handler,) = exit_handlers
    caplog.clear()
    exit_handler()
    assert "waiting up to" in caplog.messages[0]
    assert "has no seal" in caplog.messages[1]


def test_low_disk_space_drops_images_and_keeps_records(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "skytally.flightlog")
    monkeypatch.setattr(flush_thread, "MIN_FREE_BYTES_FOR_IMAGES", 1 << 60)
    monkeypatch.setattr(flush_thread, "STALL_THRESHOLD_S", 3600)  # the real disk may be busy
    builder = FlightBuilder.create(tmp_path).add_frames(20).flush_log()
    assert (builder.log.disk_state, builder.log.fault_message) == ("low", "Images not stored: 5.")
    assert builder.log.read_image("check-5.jpg"), "the link can still send it"
    directory = builder.seal_log()
    assert all(record.shed for record in read_records(directory) if isinstance(record, ImageRecord))
    audit = audit_flight(directory)
    assert (audit.passed, audit.frames) == (True, 20)
    assert audit.notes == ["Images that the drone could not store: 5."]
    levels = [entry.levelname for entry in caplog.records if "dropped image" in entry.message]
    assert levels == ["ERROR"] + ["DEBUG"] * 4


def test_full_buffer_drops_frames_before_labels_and_audit_reports_it(tmp_path, disk, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "skytally.flightlog")
    monkeypatch.setattr(write_buffer, "MAX_PERIODIC_RECORD_BYTES", 5000)
    builder = FlightBuilder.create(tmp_path, live=True).flush_log()
    disk.unblocked.clear()
    builder.add_frames(100)
    dropped_count = builder.log.dropped_record_count
    assert f"Records lost from the flight log: {dropped_count}." in builder.log.fault_message
    assert count_messages(caplog, "record seq=") == dropped_count
    assert 0 < sum(entry.levelname == "ERROR" for entry in caplog.records) < dropped_count / 4
    disk.unblocked.set()
    directory = builder.seal_log()
    wait_until(lambda: builder.log.is_sealed)
    record_types = [type(record) for record in read_records(directory)]
    assert (record_types.count(Label), record_types.count(Find)) == (20, 1)
    audit = audit_flight(directory)
    assert (audit.integrity, audit.disagreement) == ("damaged", "")
    assert "dropped while the disk was unavailable" in audit.findings[0].text


def test_recording_faster_than_disk_blocks_and_loses_nothing(tmp_path, monkeypatch):
    for module in (write_buffer, writer):
        monkeypatch.setattr(module, "MAX_PERIODIC_RECORD_BYTES", 20_000)
        monkeypatch.setattr(module, "MAX_IMAGE_BYTES", 20_000)
    audit = audit_flight(
        FlightBuilder.create(tmp_path)
        .add_frames(300, spot_check_interval=300)
        .add_frames(40, spot_check_interval=1)
        .seal_log()
    )
    assert (audit.passed, audit.frames, audit.notes) == (True, 340, [])


def test_dropped_label_is_never_acknowledged(tmp_path, monkeypatch, caplog):
    builder = FlightBuilder.create(tmp_path).add_frames(5).flush_log()
    with monkeypatch.context() as patch:
        patch.setattr(write_buffer, "MAX_RECORD_BYTES", 0)
        builder.add_record(dropped := Label(frame=5, marks=[], id="dropped"))
    builder.add_frames(5).seal_log()
    assert builder.log.synced_seq < dropped.seq
    assert f"dropped label record seq={dropped.seq}" in caplog.text


def test_power_loss_at_any_sync_keeps_acknowledged_records_and_allows_resume(tmp_path, monkeypatch):
    recorder = FsyncRecorder(tmp_path / "flight-1")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", recorder.fsync)
        patch.setattr(segment_writer, "SEGMENT_BYTES", 2500)
        builder = FlightBuilder.create(tmp_path)
        recorder.log = builder.log
        for _ in range(5):
            builder.add_frames(10, spot_check_interval=10).flush_log()
        builder.seal_log()
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, resumed_count = random.Random(0), 0
    for index, snapshot in enumerate(recorder.snapshots * 3):
        directory = snapshot.simulate_power_loss(tmp_path / f"trial-{index}" / "flight-1", rng)
        try:
            seqs = [record.seq for record in read_records(directory)]
        except InputError:
            assert snapshot.acknowledged_seq == 0
            continue
        assert seqs == list(range(1, len(seqs) + 1))
        assert len(seqs) >= snapshot.acknowledged_seq
        audit = audit_flight(directory)
        assert audit.integrity in ("unsealed", "sealed"), audit.findings
        if list_resumable_flights(directory.parent):
            resumed_count += 1
            audit = audit_flight(FlightBuilder.resume(directory).add_frames(10).seal_log())
            assert (audit.passed, audit.restarts) == (True, 1), audit.findings
        else:
            assert audit.integrity == "sealed" or snapshot.acknowledged_seq == 0
    assert resumed_count > 50
