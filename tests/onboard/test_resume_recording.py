"""A recording that is stopped or killed continues where it stopped, in the same flight."""

import pytest

from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.detector.settings import DetectorSettings
from skytally.flightlog.directory import list_segments
from skytally.flightlog.reader import iter_batches, read_records
from skytally.geo.flight_map import get_leg
from skytally.onboard.flight_session import FlightSession
from skytally.onboard.runner import run_agent
from skytally.onboard.settings import RunSettings
from skytally.schema.records import Find, Frame, TrackPoint
from support.cards import SIZE, draw_ground, list_views, write_card
from support.graphs import write_blob_detector

FRAME_COUNT = 40


class NoteCollector(list):
    def begin_run(self, _context):
        return lambda *_: None

    show_note = list.append


@pytest.fixture
def run_card(tmp_path, monkeypatch):
    """Return a function that runs `tmp_path`/card, and stops after the first frame from `stop_number` on."""
    numbers, process_frame = [], FlightSession.process_frame

    def record_number(session, capture, detections):
        process_frame(session, capture, detections)
        numbers.append(capture.number)
        session.dispatcher.log._flush_thread.wait_until_drained()

    monkeypatch.setattr(FlightSession, "process_frame", record_number)
    detector = DetectorSettings(model=str(write_blob_detector(tmp_path / "blobs.onnx", SIZE, channels=1)))

    def run_card(stop_number=FRAME_COUNT + 1, threshold=0.5, source="card", **values):
        numbers[:], notes = [0], NoteCollector()
        values |= {"log_dir": tmp_path / "flights", "key": tmp_path / "key", "spot_checks": 2}
        settings = RunSettings(
            source=str(tmp_path / source), detector=detector, threshold=threshold, **values
        )
        (flight,) = run_agent(settings, lambda: numbers[-1] >= stop_number, notes)
        return flight, notes

    return run_card


def write_flight(tmp_path, subtitles=None):
    ground = draw_ground([(40, 200), (200, 230), (120, 350)])
    write_card(tmp_path / "card", list_views(ground, range(0, 4 * FRAME_COUNT, 4)), subtitles)


def list_records(flight, record_type):
    return [record for record in read_records(flight.directory) if isinstance(record, record_type)]


def truncate_before_frame(flight, number):
    """Leave the log as a kill would, just before the batch with frame `number` was written."""
    (path,), data = list_segments(flight.directory), b""
    for batch in iter_batches(path):
        if any(isinstance(record, Frame) and record.frame >= number for record in batch.decode_records()):
            break
        data += batch.data
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("looks", "subtitles", "is_killed"), [(None, None, False), (None, "with angles", True), (3, None, False)]
)
def test_resumed_flight_has_each_frame_and_each_person_once(tmp_path, run_card, looks, subtitles, is_killed):
    write_flight(tmp_path, subtitles)
    stopped, _ = run_card(stop_number=19, looks=looks)
    assert stopped.is_resumable
    assert not stopped.log_fault
    if is_killed:
        truncate_before_frame(stopped, 17)
    last_number = list_records(stopped, Frame)[-1].frame
    flight, notes = run_card(looks=looks)

    assert notes == [f"Resuming flight {stopped.directory.name} after frame {last_number}."]
    frames, number = list_records(flight, Frame), 0
    assert [frame.frame for frame in frames] == [number := number + 1 + frame.skipped for frame in frames]
    assert flight.summary.frames + flight.health.skipped_frames == number == FRAME_COUNT
    assert flight.summary.capture_duration_s == pytest.approx(3.9)
    assert len({find.find for find in list_records(flight, Find)}) == len(flight.recording_finds) == 3
    if subtitles:
        points = list_records(flight, TrackPoint)
        assert sum(point.view.frame_count for point in points) == FRAME_COUNT
        assert set(map(get_leg, points)) == {0}
    audit = audit_flight(flight.directory, AuditSettings())
    assert (audit.integrity, audit.figures_agree, audit.estimates_agree) == ("sealed", True, True)


def test_stopped_single_video_is_sealed_unless_the_run_was_long(tmp_path, run_card, monkeypatch):
    write_flight(tmp_path)
    stopped, _ = run_card(stop_number=5, source="card/flight.mp4")
    assert audit_flight(stopped.directory, AuditSettings()).integrity == "sealed"
    monkeypatch.setattr("skytally.onboard.run_context.MIN_RESUMED_RUN_S", 0.0)
    assert run_card(stop_number=5, source="card/flight.mp4")[0].is_resumable


def test_other_settings_or_files_start_a_new_flight(tmp_path, run_card, caplog):
    write_flight(tmp_path, "with angles")
    flights = [run_card(1, **values)[0] for values in ({}, {"threshold": 0.6}, {"looks": 3})]
    subtitles_path = tmp_path / "card" / "flight.srt"
    subtitles_path.write_text(subtitles_path.read_text().replace("50.000", "60.000"))
    flights.append(run_card(1)[0])
    assert len({flight.directory for flight in flights}) == 4
    assert f"Not resuming {flights[0].directory}: the files or the settings have changed" in caplog.text
