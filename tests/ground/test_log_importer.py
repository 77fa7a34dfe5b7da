"""Importing records that MQTT did not deliver from logs in the station's directory."""

import shutil
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from skytally.flightlog import keys
from skytally.flightlog.reader import read_flight_header, read_records
from skytally.ground import views
from skytally.ground.database import DATABASE_FILE, StationDatabase
from skytally.ground.flight_registry import VISIBLE_WINDOW_S
from skytally.ground.log_importer import LogImporter
from skytally.ground.state import StationState
from skytally.link import heartbeat
from skytally.link.settings import LinkSettings
from skytally.link.uplink import Uplink
from skytally.schema.messages import StatusMessage
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, Label
from skytally.upload.runner import upload_flights
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import FlightBuilder, make_flight, make_jpeg
from support.lossy_proxy import LossyTcpProxy
from support.tampering import re_sign_log, read_batches

FIND = Find(find=2, name="person", score=0.5, frame=1, xyxy=(1, 1, 9, 9))


class ImporterHarness:
    """The station state and log importer, without threads."""

    def __init__(self, database):
        self.state = StationState(database)
        self.importer = LogImporter(self.state, database.path.with_name("flights"))

    def import_logs(self):
        """Import all changed logs and return the page's updates."""
        while self.importer.import_next_log():
            pass
        return views.build_updates(self.state, views.UpdateCursor(), 0.0)


@contextmanager
def open_harness(directory):
    with closing(StationDatabase(directory)) as database:
        yield ImporterHarness(database)


@pytest.fixture
def harness(tmp_path):
    with open_harness(tmp_path) as harness:
        yield harness


@pytest.fixture
def flights_directory(tmp_path):
    return tmp_path / "flights"


def test_uploaded_finds_are_not_duplicated_by_mqtt_or_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "STATUS_INTERVAL_S", 0.3)
    with make_station(tmp_path / "station") as station:
        page = PageClient(station.url)
        with LossyTcpProxy(station.broker_url) as proxy, FakeDrone(tmp_path / "log", proxy.url) as drone:
            drone.add_find()
            page.submit_review(wait_until(page.get_alerts)[0], "rejected")
            proxy.drop_connections()
            drone.add_find()
        assert len(page.get_alerts()) == 1
        assert upload_flights(tmp_path / "log", station.url, station.token)[0].is_complete
        wait_until(lambda: page.get_flight()["ended"])
        live_alert, imported_alert = alerts = sorted(page.get_alerts(), key=lambda alert: alert["number"])
        assert (live_alert["answer"], imported_alert["answer"]) == ("rejected", None)
        assert imported_alert["place"]["lat_deg"] == pytest.approx(47.0002)
        assert page.http.get(imported_alert["picture"]).content == make_jpeg(2)

        outbox_path = drone.log.directory / "outbox.json"
        wait_until(outbox_path.exists)
        with closing(Uplink(LinkSettings(station.broker_url), "heron", tmp_path / "log")) as uplink:
            uplink.start()
            wait_until(lambda: not outbox_path.exists())
        assert sorted(page.get_alerts(), key=lambda alert: alert["number"]) == alerts
    with open_harness(tmp_path / "station") as harness:
        assert sorted(alert["number"] for alert in harness.import_logs()["alerts"]) == [1, 2]


def test_partial_copy_imports_finds_and_complete_copy_imports_remaining_records(
    harness, flights_directory, tmp_path
):
    source_directory = make_flight(tmp_path / "card", labelled=False)
    shutil.copytree(
        source_directory, flights_directory / source_directory.name, ignore=shutil.ignore_patterns("*.jpg")
    )
    updates = harness.import_logs()
    assert [alert["picture"] for alert in updates["alerts"]] == [None]
    assert (updates["flights"][0]["judgement"], updates["track"]) == (None, [])
    assert harness.importer.fault_messages == [
        "Alerts may be missing from flight-1: its log is altered; see its report."
    ]

    shutil.copytree(source_directory, flights_directory / source_directory.name, dirs_exist_ok=True)
    updates = harness.import_logs()
    (alert,), (flight,) = updates["alerts"], updates["flights"]
    assert alert["picture"] and harness.importer.fault_messages == []
    assert (flight["ended"], flight["checks_waiting"], len(updates["track"])) == (True, 12, 6)


def test_unsealed_log_is_imported_after_write_lock_is_released(harness, flights_directory):
    builder = FlightBuilder.create(flights_directory).add_frames(5).flush_log()
    assert harness.import_logs()["alerts"] == []
    builder.log.close()
    assert (len(harness.import_logs()["alerts"]), harness.importer.fault_messages) == (1, [])


def test_spot_checks_labelled_from_file_are_not_offered_to_crew(harness, flights_directory):
    builder = FlightBuilder.create(flights_directory).add_frames(5, labelled=False)
    builder.add_record(Label(frame=5, marks=[], final=True))
    builder.seal_log()
    assert harness.import_logs()["flights"][0]["checks_waiting"] == 0


def test_log_signed_with_different_key_is_not_imported(harness, flights_directory):
    directory = make_flight(flights_directory)
    row = harness.state.registry.get_or_create_flight(
        "heron", "flight-1", read_flight_header(directory).utc_s
    ).row
    harness.state.database.put_checkpoint(row.key, read_batches(directory)[0].build_checkpoint("flight-1"))
    harness.state.database.commit()
    re_sign_log(directory, keys.SigningKey.generate())
    assert (
        harness.import_logs()["alerts"] == []
        and "not signed with the key" in harness.importer.fault_messages[0]
    )


def test_invalid_record_and_log_are_reported_and_valid_records_are_imported(harness, flights_directory):
    builder = FlightBuilder.create(flights_directory)
    builder.add_record(replace(FIND, place=GeoPosition(1e308, 8.0, 5.0)))
    builder.add_frames(5).seal_log()
    (flights_directory / "junk").mkdir()
    (flights_directory / "junk" / "000001.log").write_text("not a log")
    assert [alert["number"] for alert in harness.import_logs()["alerts"]] == [1]
    range_fault, junk_fault = sorted(harness.importer.fault_messages)
    assert "lat_deg must be in [-90, 90]" in range_fault and junk_fault.startswith(
        "Alerts may be missing from junk: the flight header is damaged"
    )


def test_imported_log_with_same_id_does_not_capture_records_of_live_flight(harness, flights_directory):
    logged_find = next(
        record for record in read_records(make_flight(flights_directory)) if isinstance(record, Find)
    )
    status = StatusMessage(
        drone="heron", state="flying", run="a", beat=1, flight_id="flight-1", began_utc_s=5.0
    )
    harness.state.ingest_status(status, False, time.monotonic() + 3600)  # stays fresh in a slow test
    harness.import_logs()
    harness.state.ingest_record("heron", "flight-1", replace(FIND, seq=logged_find.seq), start_utc_s=5.0)
    assert [(alert["flight"], alert["number"]) for alert in harness.import_logs()["alerts"]] == [
        (2, 1),
        (1, 2),
    ]


def test_restart_does_not_load_old_flight(flights_directory, tmp_path):
    make_flight(flights_directory)
    with open_harness(tmp_path) as harness:
        assert len(harness.import_logs()["alerts"]) == 1
        harness.state.registry.searches.start_search(None)
        row = harness.state.registry.get_or_create_flight("kite", "today").row
        harness.state.database.put_flight(
            replace(row, received_utc_s=row.received_utc_s + 2 * VISIBLE_WINDOW_S)
        )
    with open_harness(tmp_path) as harness:
        assert [flight["flight_id"] for flight in harness.import_logs()["flights"]] == ["today"]


def test_restart_reads_only_changed_logs(flights_directory, tmp_path):
    make_flight(flights_directory, frame_count=5)
    builder = FlightBuilder.create(flights_directory, "unsealed").add_frames(5)
    builder.log.close()
    with open_harness(tmp_path) as harness:
        harness.import_logs()
    with open_harness(tmp_path) as harness:
        assert not harness.importer.import_next_log()
    FlightBuilder.resume(builder.log.directory).seal_log()
    with open_harness(tmp_path) as harness:
        assert [harness.importer.import_next_log() for _ in range(2)] == [True, False]
        assert [flight["ended"] for flight in harness.import_logs()["flights"]] == [True, True]


def test_format_1_database_keeps_its_flights_after_import(flights_directory, tmp_path):
    shutil.copy(Path(__file__).with_name("golden") / "station-format-1.db", tmp_path / DATABASE_FILE)
    make_flight(flights_directory, "copied")
    with open_harness(tmp_path) as harness:
        assert [alert["answer"] for alert in harness.import_logs()["alerts"]] == ["confirmed", None]
