import pytest

from skytally.common import clock
from skytally.common.errors import InputError
from skytally.flightlog import keys, segment_writer
from skytally.flightlog.directory import find_flights, list_segments
from skytally.flightlog.reader import find_frame, list_resumable_flights, read_flight_header, read_records
from skytally.schema.records import LEG_SPAN, EndRecord, Event, FlightHeader, Frame, ResumeRecord
from support.external_services import wait_until
from support.flights import FlightBuilder, make_flight, make_jpeg


def test_records_are_numbered_and_ordered_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(segment_writer, "SEGMENT_BYTES", 1500)
    builder = FlightBuilder.create(tmp_path)
    for _ in range(6):
        builder.add_frames(10).flush_log()
    directory = builder.seal_log()
    records = list(read_records(directory))
    assert len(list_segments(directory)) > 2
    assert [record.seq for record in records] == list(range(1, len(records) + 1))
    assert (type(records[0]), type(records[-1])) == (FlightHeader, EndRecord)
    assert list(read_records(directory, after_seq=40)) == records[40:]
    expected_frames = [record for record in records if isinstance(record, Frame)]
    assert [find_frame(directory, number) for number in range(1, 61)] == expected_frames
    assert find_frame(directory, 61) is None


def test_record_is_synced_without_explicit_flush(tmp_path):
    builder = FlightBuilder.create(tmp_path)
    builder.add_record(Event(kind="note", text="alone"))
    wait_until(lambda: builder.log.synced_seq == 2)
    assert list(read_records(builder.log.directory))[-1].text == "alone"
    assert keys.has_valid_signature(builder.log.checkpoint)
    builder.seal_log()


def test_existing_flight_is_never_overwritten(tmp_path):
    original_records = list(read_records(make_flight(tmp_path, "f")))
    for live in (False, True):
        with pytest.raises(InputError, match="exists already"):
            FlightBuilder.create(tmp_path, "f", live=live)
    assert list(read_records(tmp_path / "f")) == original_records


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".hidden"])
def test_unsafe_flight_id_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="flight ID"):
        FlightBuilder.create(tmp_path / "logs", name)
    assert not list(tmp_path.iterdir())


def test_resumed_flight_starts_new_leg(tmp_path):
    directory = make_flight(tmp_path, sealed=False)
    assert list_resumable_flights(tmp_path) == [directory]
    builder = FlightBuilder.resume(directory)
    assert list_resumable_flights(tmp_path) == []
    with pytest.raises(InputError, match="another agent"):
        FlightBuilder.resume(directory)
    records = list(read_records(builder.add_frames(5).seal_log()))
    (resume,) = (record for record in records if isinstance(record, ResumeRecord))
    assert (resume.seq, resume.leg) == (LEG_SPAN + 1, 1)
    assert [record.t_s for record in records] == sorted(record.t_s for record in records)
    assert list_resumable_flights(tmp_path) == []


def test_resume_rejects_sealed_flight_and_different_key(tmp_path):
    with pytest.raises(InputError, match="sealed"):
        FlightBuilder.resume(make_flight(tmp_path, "sealed"))
    with pytest.raises(InputError, match="another key"):
        FlightBuilder.resume(make_flight(tmp_path, "open", sealed=False), keys.SigningKey.generate())


def test_expired_flight_is_not_resumable_unless_clock_stepped_back(tmp_path, monkeypatch):
    directory, now_s = make_flight(tmp_path, sealed=False), clock.get_utc_s()
    monkeypatch.setattr(clock, "get_utc_s", lambda: now_s + 3600)
    assert list_resumable_flights(tmp_path) == []
    monkeypatch.setattr(clock, "get_utc_s", lambda: now_s - 86400)
    assert list_resumable_flights(tmp_path) == [directory]
    FlightBuilder.resume(directory).seal_log()
    assert [record.gap_s for record in read_records(directory) if isinstance(record, ResumeRecord)] == [None]


def test_image_is_readable_before_and_after_flush(tmp_path):
    builder = FlightBuilder.create(tmp_path)
    builder.log.append_image("check-1.jpg", make_jpeg(1))
    assert builder.log.read_image("check-1.jpg") == make_jpeg(1)
    builder.seal_log()
    assert builder.log.read_image("check-1.jpg") == make_jpeg(1)
    assert builder.log.read_image("../flight.spare") is None


def test_path_that_is_not_a_flight_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a flight log"):
        read_flight_header(tmp_path)
    with pytest.raises(InputError, match="no such directory"):
        find_flights([tmp_path / "absent"])
    directory = make_flight(tmp_path, frame_count=1)
    (tmp_path / ".DS_Store").touch()
    assert find_flights([tmp_path, directory]) == [directory]


def test_newer_log_format_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("skytally.flightlog.batch.LOG_FORMAT", 2)
    with pytest.raises(InputError, match="log format 2; this version reads 1"):
        read_flight_header(make_flight(tmp_path, frame_count=1))
