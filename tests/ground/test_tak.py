"""Cursor on Target output, received by listeners on loopback."""

import datetime
import re
import socket
import ssl
import threading
from contextlib import closing, suppress
from xml.etree import ElementTree

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from skytally.common.clock import get_utc_s
from skytally.common.errors import InputError
from skytally.ground.database import StationDatabase
from skytally.ground.settings import TakSettings
from skytally.ground.state import StationState
from skytally.ground.tak import build_pytak_config, encode_marker
from skytally.ground.tak_markers import MarkerSchedule
from skytally.schema.messages import StatusMessage
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, Review, TrackPoint
from skytally.tracking.missed_objects import compute_station_find_id
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import make_header

POSITION = GeoPosition(47.1234567, -8.7654321, 7.5)


class TakListener:
    """A TCP, TLS or UDP server on loopback. It serves one client at a time and records its events."""

    def __init__(self, scheme="tcp", port=0, tls_context=None):
        if scheme == "udp":
            self._socket = socket.socket(type=socket.SOCK_DGRAM)
            self._socket.bind(("127.0.0.1", port))
        else:
            self._socket = socket.create_server(("127.0.0.1", port))
        self.port = self._socket.getsockname()[1]
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.received, self.connection = b"", None
        self._scheme, self._tls_context = scheme, tls_context
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._socket.settimeout(0.05)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()
        self._socket.close()

    def _run(self):
        while not self._stop_event.is_set():
            with suppress(OSError):
                connection = self._socket if self._scheme == "udp" else self._socket.accept()[0]
                if self._tls_context:
                    connection = self._tls_context.wrap_socket(connection, server_side=True)
                with connection as self.connection:
                    self._read_until_closed(connection)

    def _read_until_closed(self, connection):
        connection.settimeout(0.05)
        while not self._stop_event.is_set():
            with suppress(TimeoutError):
                if not (data := connection.recv(1 << 16)):
                    return
                self.received += data

    def get_markers(self):
        """Return the events that a device would display, by callsign."""
        events = {}
        for event in map(ElementTree.fromstring, re.findall(rb"<event .*?</event>", self.received, re.S)):
            if event.get("type") == "t-x-d-d" and event.find("detail/__forcedelete") is not None:
                events.pop(event.find("detail/link").get("uid"), None)
            elif event.get("type").startswith("a-"):
                events[event.get("uid")] = event
        return {event.find("detail/contact").get("callsign"): event for event in events.values()}

    def wait_for_marker(self, callsign):
        wait_until(lambda: callsign in self.get_markers())
        return self.get_markers()[callsign]


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    for name in ("POLL_INTERVAL_S", "RECONNECT_INTERVAL_S", "MIN_CONNECTED_S"):
        monkeypatch.setattr(f"skytally.ground.tak.{name}", 0.05)


@pytest.fixture
def state(tmp_path):
    with closing(StationDatabase(tmp_path)) as database:
        yield StationState(database)


def make_find(number=1, **overrides):
    fields = {
        "seq": number,
        "name": "person",
        "score": 0.8,
        "frame": 1,
        "xyxy": (1, 2, 3, 4),
        "place": POSITION,
    }
    return Find(find=number, **fields | overrides)


def add_flight(state, *records, drone="heron", flight_id="f", **header_fields):
    header = make_header(flight_id, drone=drone, **{"utc_s": get_utc_s()} | header_fields)
    for record in (header, *records):
        state.import_record(header, record, b"")
    return header


def take_markers(schedule, now_s=0.0):
    schedule.update_markers(now_s)
    return schedule.take_due_markers(now_s, 1000)


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
def test_find_follows_its_review_and_keeps_uid_after_restart(tmp_path, monkeypatch, scheme):
    with TakListener(scheme) as listener, TakListener(scheme) as environment_listener:
        monkeypatch.setenv("COT_URL", environment_listener.url)
        with (
            make_station(tmp_path / "station", tak=TakSettings(listener.url)) as station,
            FakeDrone(tmp_path / "log", station.broker_url) as drone,
        ):
            page = PageClient(station.url)
            drone.add_find()
            drone.add_track_point(3)
            unreviewed = listener.wait_for_marker("Alpha 1 person (unreviewed)")
            aircraft = listener.wait_for_marker("heron")
            assert (aircraft.get("type"), aircraft.find("point").get("lat")) == ("a-f-A-C", "47.0003")
            alert = page.get_alerts()[0]
            page.submit_review(alert, "rejected").raise_for_status()
            wait_until(lambda: list(listener.get_markers()) == ["heron"])
            displayed = {"version": 1, "position": alert["place"], "is_marked": False}
            page.post(
                "review", flight=alert["flight"], number=1, answer=None, displayed=displayed
            ).raise_for_status()
            listener.wait_for_marker("Alpha 1 person (unreviewed)")
            page.submit_review(alert, "confirmed").raise_for_status()
            confirmed = listener.wait_for_marker("Alpha 1 person (confirmed)")
            assert (unreviewed.get("type"), confirmed.get("type")) == ("a-u-G", "a-n-G")
        listener.received = b""
        with make_station(tmp_path / "station", tak=TakSettings(listener.url)):
            restored = listener.wait_for_marker("Alpha 1 person (confirmed)")
        assert unreviewed.get("uid") == confirmed.get("uid") == restored.get("uid")
        assert environment_listener.received == b""


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
def test_outage_is_shown_and_finds_are_resent_after_it(tmp_path, scheme):
    listener = TakListener(scheme)
    with make_station(tmp_path, tak=TakSettings(listener.url)) as station:
        page = PageClient(station.url)
        with listener:
            header = add_flight(station.state, make_find(1))
            listener.wait_for_marker("Alpha 1 person (unreviewed)")
        station.state.import_record(header, make_find(2), b"")
        assert (
            f"TAK at {listener.url} is not receiving" in wait_until(lambda: page.get_updates()["faults"])[0]
        )
        assert len(page.get_alerts()) == 2
        with TakListener(scheme, listener.port) as restarted_listener:
            wait_until(lambda: len(restarted_listener.get_markers()) == 2)
            wait_until(lambda: not page.get_updates()["faults"])


def test_server_that_stops_answering_pings_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("skytally.ground.tak.PONG_TIMEOUT_S", 0.1)
    monkeypatch.setattr("skytally.ground.tak.RECONNECT_INTERVAL_S", 60)
    with TakListener() as listener, make_station(tmp_path, tak=TakSettings(listener.url)) as station:
        wait_until(lambda: b'type="t-x-c-t"' in listener.received)
        listener.connection.sendall(b'<event type="t-x-c-t-r"/>')
        assert "no reply" in wait_until(lambda: station.state.tak_fault_message)


def write_identity(directory, name, password=b"50%secret"):
    """Write a self-signed certificate as NAME.crt, with its key as NAME.pem, and as NAME.p12."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2099, 1, 1)
    certificate = x509.CertificateBuilder(subject, subject, key.public_key(), 1, *dates).sign(
        key, hashes.SHA256()
    )
    certificate_pem = certificate.public_bytes(serialization.Encoding.PEM)
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    encryption = serialization.BestAvailableEncryption(password)
    (directory / f"{name}.crt").write_bytes(certificate_pem)
    (directory / f"{name}.pem").write_bytes(certificate_pem + key_pem)
    (directory / f"{name}.p12").write_bytes(
        pkcs12.serialize_key_and_certificates(None, key, certificate, None, encryption)
    )


@pytest.mark.parametrize(
    ("cert_name", "ca_name", "server_name", "expected_fault"),
    [
        ("client.p12", "takserver.crt", "takserver", None),
        ("client.pem", "takserver.crt", "takserver", None),
        ("client.pem", "takserver.crt", None, "mismatch"),
        ("client.pem", "client.crt", "takserver", "check --tak-ca"),
        ("takserver.pem", "takserver.crt", "takserver", "is not receiving"),
    ],
)
def test_tls_verifies_both_ends(tmp_path, monkeypatch, cert_name, ca_name, server_name, expected_fault):
    monkeypatch.setenv("PYTAK_TLS_DONT_VERIFY", "1")
    for name in ("takserver", "client"):
        write_identity(tmp_path, name)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "client.crt")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(tmp_path / "takserver.pem")
    with TakListener("tls", tls_context=context) as listener:
        tak = TakSettings(
            listener.url, tmp_path / cert_name, None, tmp_path / ca_name, server_name, "50%secret"
        )
        with make_station(tmp_path / "station", tak=tak) as station:
            add_flight(station.state, make_find())
            if expected_fault:
                assert expected_fault in wait_until(lambda: station.state.tak_fault_message)
                assert listener.received == b""
            else:
                listener.wait_for_marker("Alpha 1 person (unreviewed)")


def test_invalid_settings_name_the_option(tmp_path):
    for url in [
        "",
        "udp://",
        "udp://:1",
        "tcp://127.0.0.1",
        "127.0.0.1:1",
        "tcp://127.0.0.1:65536",
        "log://stdout",
    ]:
        with pytest.raises(InputError, match="--tak must be"):
            build_pytak_config(TakSettings(url))
    with pytest.raises(InputError) as error:
        build_pytak_config(TakSettings("tls://user:secret@127.0.0.1:1?token=secret"))
    assert "secret" not in str(error.value)
    write_identity(tmp_path, "a")
    url, certificate, identity, bundle = (
        "tls://127.0.0.1:1",
        *(tmp_path / f"a.{end}" for end in ("crt", "pem", "p12")),
    )
    for settings, expected_message in [
        (TakSettings(url, identity), "needs a client certificate"),
        (TakSettings(url, tmp_path / "absent", None, certificate), "--tak-cert .*no such file"),
        (TakSettings(url, certificate, None, certificate), "--tak-cert .*private key"),
        (TakSettings(url, bundle, None, certificate, None, "wrong"), "--tak-cert .*--tak-password"),
        (TakSettings(url, identity, None, bundle), "--tak-ca .*PEM"),
        (TakSettings("tcp://127.0.0.1:1", identity), "unencrypted"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            build_pytak_config(settings)


def test_event_has_exact_position_and_escaped_text(state):
    name = '</event><b>&"คน"'
    add_flight(state, make_find(name=name + "\x01"), simulated=True)
    event = ElementTree.fromstring(encode_marker(*take_markers(MarkerSchedule(state))))
    unknown = "9999999.0"
    expected_point = {"lat": "47.1234567", "lon": "-8.7654321", "ce": "7.5", "hae": unknown, "le": unknown}
    assert event.find("point").attrib == expected_point
    assert event.find("detail/contact").get("callsign") == f"SIMULATED Alpha 1 {name}\ufffd (unreviewed)"
    assert event.get("opex") == "s"
    assert [child.tag for child in event.find("detail")] == ["contact", "remarks"]


def test_only_located_finds_of_search_are_sent_and_limits_are_stated(state):
    aircraft_position = GeoPosition(47.0, 8.0, None, "the height is unknown")
    header = add_flight(
        state, make_find(1, place=aircraft_position), make_find(2, place=None), make_find(3, reference=True)
    )
    schedule = MarkerSchedule(state)
    (marker,) = take_markers(schedule)
    assert (marker.callsign, marker.radius_m) == ("Alpha 1 person (unreviewed, aircraft's position)", None)
    assert "not the object: the height is unknown" in marker.remarks
    state.import_record(header, make_find(1, seq=4, reference=True), b"")
    assert take_markers(schedule) == [marker._replace(is_withdrawn=True)]


def test_find_before_its_header_is_marked_possibly_simulated(state):
    header, schedule = make_header("f", simulated=True, utc_s=get_utc_s()), MarkerSchedule(state)
    markers = []
    for record in (make_find(), header):
        state.import_record(header, record, b"")
        markers += take_markers(schedule)
    assert [marker.callsign.partition(" Alpha")[0] for marker in markers] == [
        "POSSIBLY SIMULATED",
        "SIMULATED",
    ]
    assert markers[0].uid == markers[1].uid


def test_uids_differ_by_drone_flight_and_start_and_new_search_withdraws_them(state):
    start_utc_s, schedule = get_utc_s(), MarkerSchedule(state)
    for drone, flight_id, age_s in [("a", "b-c", 0), ("a-b", "c", 0), ("a", "c", 0), ("a", "c", 60)]:
        add_flight(state, make_find(), drone=drone, flight_id=flight_id, utc_s=start_utc_s - age_s)
    uids = {marker.uid for marker in take_markers(schedule)}
    assert len(uids) == 4
    state.registry.start_search()
    assert {marker.uid for marker in take_markers(schedule) if marker.is_withdrawn} == uids


def test_finds_of_idle_search_are_not_sent(state):
    add_flight(state, make_find(), utc_s=get_utc_s() - 4 * 24 * 3600)
    assert len(state.registry.list_search_flights()) == 1
    assert take_markers(MarkerSchedule(state)) == []


def test_crew_mark_keeps_uid_when_restart_renumbers_its_alert(state):
    drone_find = make_find(2, score=None)
    header = add_flight(state)
    state.flights[1].apply_record(make_find(compute_station_find_id(drone_find), seq=1, score=None))
    state.import_record(header, drone_find, b"")
    (marker,) = take_markers(MarkerSchedule(state))
    state.database.commit()
    restarted_state = StationState(state.database)
    assert [alert.number for alert in restarted_state.flights[1].alerts.list_alerts()] == [2]
    assert take_markers(MarkerSchedule(restarted_state)) == [marker]


def test_markers_repeat_before_stale_and_lost_aircraft_stops(state):
    point = TrackPoint(seq=4, utc_s=1000.0, lat_deg=47.0, lon_deg=8.0)
    header = add_flight(state, make_find(1), make_find(2), Review(seq=3, find=2, answer="rejected"), point)
    schedule, send_times_s = MarkerSchedule(state), {"heron": [], "Alpha": [], "Bravo": []}
    for elapsed_s in range(4000):
        if elapsed_s < 200:  # The aircraft hovers, has no GPS fix from 100 s to 150 s, and is then lost.
            utc_s = 1100.0 if 100 <= elapsed_s < 150 else 1000.0
            identity = {"drone": "heron", "flight_id": "f", "began_utc_s": header.utc_s}
            status = StatusMessage(state="flying", run="r", beat=elapsed_s, utc_s=utc_s, **identity)
            state.ingest_status(status, False, elapsed_s)
        for marker in take_markers(schedule, elapsed_s):
            assert marker.is_withdrawn == marker.callsign.startswith("Bravo")
            send_times_s[marker.callsign.split()[0]].append(elapsed_s)
    assert send_times_s["heron"] == [*range(0, 100, 5), *range(150, 205, 5)]
    assert send_times_s["Alpha"] == [0, 5, 10, 20, 40, *range(80, 4000, 60)]
    assert send_times_s["Bravo"] == [0, 5, 10, 20, 40, 80, 160, 320, *range(640, 4000, 600)]
