"""Authentication and access control in the page, the embedded broker and the deployed Mosquitto."""

import datetime
import getpass
import ipaddress
import json
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import httpx
import paho.mqtt.client as mqtt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from skytally.common.errors import InputError
from skytally.ground.broker import MAX_PACKET_BYTES
from skytally.link.connection import probe_link
from skytally.link.protocol import DRONE_MESSAGE_KINDS, MAX_MESSAGE_BYTES, STATION_MESSAGE_KINDS
from skytally.link.settings import LinkSettings
from support.drones import NETWORK_HOST, FakeDrone, PageClient, StationProcess, make_station
from support.external_services import (
    ROOT,
    MosquittoBroker,
    find_free_port,
    require_program,
    run_skytally,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("simulated_network")


def get_port(url):
    return urlsplit(url).port


@pytest.fixture
def tls_files(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=station")
    alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(NETWORK_HOST))])
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2099, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    certificate = builder.add_extension(alternative_name, False).sign(key, hashes.SHA256())
    pem, files = serialization.Encoding.PEM, {"tls_cert": tmp_path / "a.crt", "tls_key": tmp_path / "a.key"}
    files["tls_cert"].write_bytes(certificate.public_bytes(pem))
    files["tls_key"].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return files


@contextmanager
def connect_client(url, user=None, password=None, topics=(), will=None):
    """Yield an MQTT client that records `.is_accepted` and `.received_topics`."""
    client, ready = (
        mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, reconnect_on_failure=False),
        threading.Event(),
    )
    client.received_topics, client.is_accepted = [], False
    client.username_pw_set(user, password)
    if will:
        client.will_set(will, b"{}", retain=True)

    def on_connect(_client, _data, _flags, reason, _extra):
        client.is_accepted = not reason.is_failure
        client.subscribe([(topic, 0) for topic in topics]) if topics and client.is_accepted else ready.set()

    client.on_connect, client.on_subscribe = on_connect, lambda *_: ready.set()
    client.on_message = lambda _client, _data, message: client.received_topics.append(message.topic)
    client.connect(urlsplit(url).hostname, get_port(url))
    client.loop_start()
    try:
        assert ready.wait(60)
        yield client
    finally:
        client.disconnect()
        client.loop_stop()


@pytest.fixture
def deployed_mosquitto(tmp_path, tls_files):
    """Mosquitto on the files in deploy/, with only their paths and ports changed."""
    broker, passwords = (
        MosquittoBroker(tmp_path),
        {user: f"{user}-secret" for user in ("station", "heron", "kite", "observer")},
    )
    broker.tls_url, broker.passwords = f"mqtts://127.0.0.1:{find_free_port()}", passwords
    (tmp_path / "passwords").touch(0o600)
    for login in passwords.items():
        subprocess.run(
            [require_program("mosquitto_passwd"), "-b", tmp_path / "passwords", *login], check=True
        )
    text = (ROOT / "deploy/mosquitto.conf").read_text()
    for old, new in {
        "listener 1883": f"listener {broker.port}",
        "listener 8883": f"listener {get_port(broker.tls_url)} 127.0.0.1",
        "/etc/mosquitto/skytally.passwords": tmp_path / "passwords",
        "/etc/mosquitto/skytally.acl": ROOT / "deploy/mosquitto.acl",
        "/etc/mosquitto/certs/skytally.crt": tls_files["tls_cert"],
        "/etc/mosquitto/certs/skytally.key": tls_files["tls_key"],
    }.items():
        assert old in text
        text = text.replace(old, str(new))
    broker.config.write_text(f"user {getpass.getuser()}\n{text}")
    broker.start()
    yield broker
    broker.stop()


@pytest.fixture(params=["embedded", "mosquitto"])
def authenticated_broker(request, tmp_path):
    """Yield the URL and passwords of a broker that requires authentication."""
    if request.param == "mosquitto":
        broker = request.getfixturevalue("deployed_mosquitto")
        yield broker.url, broker.passwords
    else:
        with make_station(
            tmp_path, broker_listen=NETWORK_HOST, no_tls=True, drones=("heron", "kite")
        ) as station:
            credentials = station.credentials
            yield station.broker_url, credentials.passwords | {"observer": credentials.observer_password}


def test_probe_reports_drone_name_that_acl_forbids(authenticated_broker):
    url, passwords = authenticated_broker
    link = LinkSettings(url, "heron", passwords["heron"])
    result = wait_until(lambda: (result := probe_link(link, "kite", 0.5)).is_access_denied and result)
    assert "forbid the drone name 'kite' to the user 'heron'" in result.fault
    assert not probe_link(link, "heron", 0.5).is_access_denied


def test_drone_uses_only_its_own_topics_and_only_station_labels(authenticated_broker):
    url, passwords = authenticated_broker
    for user, password in [(None, None), ("heron", None), ("heron", passwords["kite"]), ("owl", "x")]:
        with connect_client(url, user, password) as unauthorized_client:
            assert not unauthorized_client.is_accepted

    all_topics = [
        f"skytally/{drone}/{kind}"
        for drone in ("kite", "heron")
        for kind in STATION_MESSAGE_KINDS + DRONE_MESSAGE_KINDS
    ]
    permitted_topics = [f"skytally/heron/{kind}" for kind in DRONE_MESSAGE_KINDS]
    with ExitStack() as stack:
        station = stack.enter_context(connect_client(url, "station", passwords["station"], ["skytally/#"]))
        heron = stack.enter_context(connect_client(url, "heron", passwords["heron"], all_topics))
        for topic in all_topics:
            heron.publish(topic, b"{}", retain=True)
        wait_until(lambda: permitted_topics[-1] in station.received_topics)
        assert station.received_topics == permitted_topics

        kite = stack.enter_context(
            connect_client(url, "kite", passwords["kite"], ["skytally/#", *all_topics])
        )
        for topic in reversed(all_topics):
            station.publish(topic, b"{}")
        wait_until(
            lambda: (
                "skytally/kite/receipt" in kite.received_topics
                and "skytally/heron/receipt" in heron.received_topics
            )
        )
        assert set(kite.received_topics) == {f"skytally/kite/{kind}" for kind in STATION_MESSAGE_KINDS}
        assert set(heron.received_topics) == {f"skytally/heron/{kind}" for kind in STATION_MESSAGE_KINDS}


def test_observer_receives_all_topics_and_publishes_none(authenticated_broker):
    url, passwords = authenticated_broker
    with connect_client(url, "observer", passwords["heron"]) as unauthorized_client:
        assert not unauthorized_client.is_accepted
    expected_topics = ["skytally/heron/ack", "skytally/kite/head"]
    with ExitStack() as stack:
        station, observer, kite = (
            stack.enter_context(connect_client(url, user, passwords[user], ["skytally/#"]))
            for user in ("station", "observer", "kite")
        )
        with connect_client(
            url, "observer", passwords["observer"], will="skytally/observer/status"
        ) as client:
            if client.is_accepted:  # Mosquitto accepts the login, and discards the will.
                client.socket().shutdown(socket.SHUT_RDWR)
        for drone in ("observer", "heron"):
            for kind in STATION_MESSAGE_KINDS + DRONE_MESSAGE_KINDS:
                observer.publish(f"skytally/{drone}/{kind}", b"{}", qos=1, retain=True).wait_for_publish(60)
        station.publish(expected_topics[0], b"{}")
        kite.publish(expected_topics[1], b"{}")
        for client in (station, observer):
            wait_until(lambda client=client: set(expected_topics) <= set(client.received_topics))
            assert sorted(client.received_topics) == expected_topics


def test_earlier_credentials_gain_observer_and_keep_drone_of_that_name(tmp_path):
    passwords = {"station": "station-secret", "observer": "drone-s-secret"}
    earlier_credentials = {"crew_key": "k" * 12, "upload_token": "t" * 12, "passwords": passwords}
    (tmp_path / "credentials.json").write_text(json.dumps(earlier_credentials))
    with make_station(tmp_path, broker_listen=NETWORK_HOST, no_tls=True) as station:
        saved_credentials = json.loads((tmp_path / "credentials.json").read_text())
        observer_password = saved_credentials.pop("observer_password")
        assert saved_credentials == earlier_credentials
        with (
            connect_client(station.broker_url, "observer", observer_password, ["#"]) as observer,
            connect_client(station.broker_url, "observer", passwords["observer"]) as drone,
        ):
            drone.publish("skytally/observer/head", b"{}")
            assert wait_until(lambda: observer.received_topics) == ["skytally/observer/head"]


def test_embedded_broker_delivers_retained_will_only_to_authorized_subscribers(tmp_path):
    with make_station(tmp_path, broker_listen=NETWORK_HOST, no_tls=True, drones=("heron", "kite")) as station:
        url, passwords = station.broker_url, station.credentials.passwords
        status_topic, ack_topic = "skytally/heron/status", "skytally/kite/ack"
        with connect_client(url, "station", passwords["station"], [status_topic]) as observer:
            with connect_client(url, "heron", passwords["heron"], will=status_topic) as heron:
                heron.socket().shutdown(socket.SHUT_RDWR)
                wait_until(lambda: observer.received_topics == [status_topic])
            with connect_client(url, "kite", passwords["kite"], [status_topic, ack_topic]) as kite:
                observer.publish(ack_topic, b"{}")
                assert wait_until(lambda: kite.received_topics) == [ack_topic]
        with connect_client(url, "station", passwords["station"], ["skytally/+/status"]) as late_subscriber:
            assert wait_until(lambda: late_subscriber.received_topics) == [status_topic]


def test_embedded_broker_rejects_will_on_label_topic(tmp_path):
    with make_station(tmp_path, broker_listen=NETWORK_HOST, no_tls=True, drones=("heron",)) as station:
        login = station.broker_url, "heron", station.credentials.passwords["heron"]
        for kind, allowed in [("label", False), ("status", True)]:
            with connect_client(*login, will=f"skytally/heron/{kind}") as heron:
                assert heron.is_accepted == allowed
        assert list(station.state.recent_rejections) == ["failed login as heron"]


def test_embedded_broker_closes_idle_connection(station, monkeypatch):
    monkeypatch.setattr("skytally.ground.broker.IDLE_TIMEOUT_S", 0.1)
    with socket.create_connection(("127.0.0.1", get_port(station.broker_url)), timeout=60) as idle_socket:
        assert idle_socket.recv(1) == b""


def test_flight_works_over_tls_with_deployed_mosquitto(deployed_mosquitto, tls_files, tmp_path):
    link = LinkSettings(
        deployed_mosquitto.tls_url,
        password=deployed_mosquitto.passwords["heron"],
        ca_file=tls_files["tls_cert"],
    )
    station_broker_url = deployed_mosquitto.url.replace(
        "//", f"//station:{deployed_mosquitto.passwords['station']}@"
    )
    with (
        make_station(tmp_path / "station", station_broker_url) as station,
        FakeDrone(tmp_path / "log", link) as drone,
    ):
        page = PageClient(station.url)
        drone.add_find()
        page.submit_review(wait_until(page.get_alerts)[0], "confirmed")
        wait_until(lambda: drone.get_summary().crew_chosen.confirmed)
        assert "secret" not in json.dumps(page.get_updates()) + station.broker_url + repr(link)
    assert (
        "CERTIFICATE_VERIFY_FAILED" in probe_link(LinkSettings(deployed_mosquitto.tls_url), "heron", 60).fault
    )
    assert (
        "refused the login"
        in probe_link(LinkSettings(deployed_mosquitto.url, password="wrong"), "heron", 60).fault
    )


def test_embedded_broker_and_page_support_tls(tls_files, tmp_path):
    with make_station(tmp_path, listen=NETWORK_HOST, drones=("heron",), **tls_files) as station:
        password, broker = (
            station.credentials.passwords["heron"],
            station.broker_url,
        )
        assert probe_link(
            LinkSettings(broker, password=password, ca_file=tls_files["tls_cert"]), "heron", 60
        ).is_station_reachable
        tls_context = ssl.create_default_context(cafile=tls_files["tls_cert"])
        key = {"key": station.credentials.crew_key}
        response = httpx.get(station.url, params=key, verify=tls_context, trust_env=False)
        assert "secure" in response.headers["set-cookie"].lower()


def test_default_station_serves_only_loopback_and_rejects_cross_origin_posts(station, page):
    assert {urlsplit(url).hostname for url in (station.url, station.broker_url)} == {"127.0.0.1"}
    assert page.http.get("/", headers={"host": "other.example"}).status_code == 403
    assert page.http.post("/api/take", json={}, headers={"origin": "http://other.example"}).status_code == 403
    assert page.http.post("/api/take", json={}, headers={"origin": "null"}).status_code == 403
    assert (
        page.http.post("/api/take", content="{}", headers={"content-type": "text/plain"}).status_code == 403
    )
    assert page.http.post("/upload/flight-1/verify").status_code == 401
    assert not station.crew.operator_activity.has_requested_spot_check
    assert page.http.post("/api/take", json={}, headers={"origin": station.url}).is_success
    assert "frame-ancestors 'none'" in page.http.get("/").headers["content-security-policy"]
    assert page.http.get("/flights").is_success


def test_public_page_requires_crew_key_and_upload_token_cannot_label(tmp_path):
    with make_station(tmp_path, listen=NETWORK_HOST, no_tls=True) as station:
        http = PageClient(station.url).http
        for path in (
            "/",
            "/?key=wrong",
            "/?key=ก",
            "/api/news",
            "/api/pictures/1/1",
            "/flights",
            "/static/main.js",
        ):
            assert http.get(path).status_code == 401
        bearer = {"authorization": f"Bearer {station.token}"}
        assert http.get("/api/news", headers=bearer).is_success
        assert http.post("/api/take", json={}, headers=bearer).status_code == 401

        assert http.get("/", params={"key": station.credentials.crew_key}).headers["location"] == "/"
        assert http.post("/api/take", json={}).is_success
        assert http.post("/upload/flight-1/verify").status_code == 401


def test_oversized_messages_are_rejected_and_counted(station, page):
    with connect_client(station.broker_url) as sender:
        sender.publish("skytally/heron/record", b" " * (MAX_MESSAGE_BYTES + 1))
        wait_until(lambda: page.get_updates()["refused"] == 1)
        sender.publish("skytally/heron/record", b" " * (MAX_PACKET_BYTES + 1))
        wait_until(lambda: page.get_updates()["refused"] == 2)
    assert probe_link(LinkSettings(station.broker_url), "heron", 60).is_station_reachable


def test_credentials_persist_and_are_omitted_from_non_terminal_output(tmp_path):
    with make_station(tmp_path, drones=("heron",)) as station:
        initial_credentials = station.credentials
    process = StationProcess(tmp_path)
    process.start()
    process.process.terminate()
    assert process.process.wait() == 0
    assert process.startup_info["upload_token"] == f"in {tmp_path / 'credentials.json'}"
    with make_station(tmp_path, drones=("นกกระสา",)) as station:
        assert station.token == initial_credentials.upload_token
        assert initial_credentials.passwords.items() < station.credentials.passwords.items()
    assert (tmp_path / "credentials.json").stat().st_mode & 0o077 == 0


def test_invalid_setting_error_names_cause(station, tmp_path):
    for settings, expected_reason in [
        ({"port": get_port(station.url)}, "--port"),
        ({"broker_port": get_port(station.broker_url)}, "--broker-port"),
        ({"drones": ("station",)}, "station's own user"),
        ({"drones": ("a/b",)}, "cannot be used"),
        ({"tls_cert": tmp_path / "none.crt"}, "together"),
        ({"tls_cert": tmp_path / "a.crt", "tls_key": tmp_path / "a.key", "no_tls": True}, "contradict"),
        ({"tls_cert": tmp_path / "none.crt", "tls_key": tmp_path / "none.key"}, "none.crt"),
    ]:
        with pytest.raises(InputError, match=expected_reason), make_station(tmp_path / "second", **settings):
            pass
    result = run_skytally(
        "ground", "--station-dir", station.settings.directory, "--port", 0, "--broker-port", 0
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.endswith("station.db: another station is using it\n")
