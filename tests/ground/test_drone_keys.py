"""The station trusts each drone's first key, shows a changed one, and exports the trusted ones."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings, read_trusted_keys
from skytally.cli.main import cli
from skytally.common.errors import InputError
from skytally.flightlog import keys
from skytally.ground.database import DATABASE_FILE, StationDatabase
from skytally.ground.drone_keys import DroneKey, DroneKeyStore
from skytally.ground.mqtt_service import MqttService
from skytally.ground.state import StationState
from skytally.link.connection import IncomingMessage
from skytally.link.protocol import encode_message
from skytally.link.settings import LinkSettings
from skytally.schema.messages import CheckpointMessage
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import SIGNING_KEY, make_flight
from support.tampering import read_batches

OTHER_KEY = keys.SigningKey.from_private_bytes(bytes(32))
PUBLIC_KEY, OTHER_PUBLIC_KEY = map(keys.get_public_key_hex, (SIGNING_KEY, OTHER_KEY))


def invoke_keys(directory, *options):
    result = CliRunner().invoke(cli, ["keys", "--station-dir", str(directory), *map(str, options)])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_first_key_is_trusted_and_changed_key_is_shown_until_accepted(tmp_path, monkeypatch):
    station_directory, logs = tmp_path / "station", []
    with make_station(station_directory) as station:
        page = PageClient(station.url)
        for flight_id, key in (("first", SIGNING_KEY), ("second", OTHER_KEY)):
            with FakeDrone(tmp_path / "log", station.broker_url, flight_id=flight_id, key=key) as drone:
                logs.append(drone.log)
                wait_until(lambda: station.build_evidence(logs[-1].flight).heads)
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "auditor"))

        def list_audit_results():
            return [
                audit_flight(log.directory, evidence=station.build_evidence(log.flight)).passed
                for log in logs
            ]

        assert list_audit_results() == [True, False]
        (fault,) = page.get_updates()["faults"]
        assert "heron signs with a changed key" in fault
        assert page.http.get("/flights/drone-keys.pub").text == f"{PUBLIC_KEY} heron\n"
        assert read_trusted_keys([str(station_directory)]) == {PUBLIC_KEY}

        invoke_keys(station_directory, "--accept", fault.split()[-1], "--out", tmp_path / "fleet.pub")
        assert (list_audit_results(), page.get_updates()["faults"]) == ([True, True], [])
    settings = AuditSettings(trusted_keys=read_trusted_keys([str(tmp_path / "fleet.pub")]))
    assert all(audit_flight(log.directory, settings).passed for log in logs)


def test_copied_log_with_unknown_key_gives_finds_but_no_verdict_until_accepted(tmp_path, monkeypatch):
    make_flight(tmp_path / "flights", frame_count=300)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "laptop"))
    with make_station(tmp_path) as station:
        page = PageClient(station.url)
        assert "its key is not trusted" in wait_until(lambda: page.get_updates()["faults"])[0]
        assert (len(page.get_alerts()), page.get_flight()["judgement"]) == (1, None)
        wait_until(lambda: "sealed, key not trusted" in page.http.get("/flights").text)
        assert "Detector: unknown" in page.http.get("/flights/flight-1/report").text

        invoke_keys(tmp_path, "--accept", PUBLIC_KEY)
        wait_until(lambda: page.get_flight()["ended"])
        wait_until(lambda: 'good">ok' in page.http.get("/flights").text)
        assert "Detector: ok" in page.http.get("/flights/flight-1/report").text


@pytest.mark.parametrize(
    ("link", "expected_keys"),
    [
        (LinkSettings("mqtt://broker.invalid"), []),
        (LinkSettings("mqtt://broker.invalid", password="a"), [PUBLIC_KEY]),
    ],
)
def test_first_key_is_trusted_only_if_remote_broker_requires_login(tmp_path, link, expected_keys):
    checkpoint = read_batches(make_flight(tmp_path / "log", frame_count=1))[0].build_checkpoint("flight-1")
    payload = encode_message(CheckpointMessage(flight_id="flight-1", head=checkpoint))
    with closing(StationDatabase(tmp_path)) as database:
        state = StationState(database)
        MqttService(state, link).process_batch(
            [IncomingMessage("heron", "head", payload, False)], 0
        )  # never connects
        assert state.drone_keys.get_trusted_keys("heron") == expected_keys
        assert state.drone_keys.get_trusted_keys("kite") == []


def test_keys_are_migrated_from_format_1_database(tmp_path):
    shutil.copy(Path(__file__).with_name("golden") / "station-format-1.db", tmp_path / DATABASE_FILE)
    with closing(sqlite3.connect(tmp_path / DATABASE_FILE)) as connection:
        drone, body = connection.execute(
            "SELECT drone, body FROM heads JOIN flights ON flight = key"
        ).fetchone()
    assert invoke_keys(tmp_path) == f"{json.loads(body)['key']} {drone}\n"


def test_edited_file_is_reloaded_and_accept_requires_one_match(tmp_path):
    store = DroneKeyStore(tmp_path)
    store.path.write_text(f"{PUBLIC_KEY.upper()}  นก 1  # no final newline", encoding="utf-8-sig")
    store.record_key(DroneKey("นก 1", OTHER_PUBLIC_KEY), is_authenticated=True)
    assert DroneKeyStore(tmp_path).get_trusted_keys("นก 1") == [PUBLIC_KEY]
    for prefix in ("", OTHER_PUBLIC_KEY[:4], "f" * 16):
        with pytest.raises(InputError, match="exactly one untrusted key"):
            store.accept_key(prefix)
    assert store.accept_key(OTHER_PUBLIC_KEY[:16]) == ("นก 1", OTHER_PUBLIC_KEY)
