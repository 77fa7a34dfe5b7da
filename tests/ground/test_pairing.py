"""TLS by default, pairing and certificate pinning. Loopback addresses stand in for the network."""

import json
import socket
from contextlib import ExitStack
from datetime import datetime
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from skytally.cli.main import cli
from skytally.common.errors import InputError
from skytally.ground import transport
from skytally.ground.pairing import CERTIFICATE_FILE, KEY_FILE, load_or_create_identity
from skytally.link.connection import probe_link
from skytally.link.pairing import read_pairing_settings
from skytally.link.settings import LinkSettings, is_plaintext_network_url
from skytally.upload.runner import upload_flights
from support.drones import NETWORK_HOST, FakeDrone, make_station
from support.external_services import run_skytally, wait_until
from support.flights import make_flight

OTHER_HOST = "127.0.0.3"


@pytest.fixture
def make_public_station(tmp_path, simulated_network):
    def make(name="station", **settings):
        return make_station(tmp_path / name, **{"listen": NETWORK_HOST, "drones": ("heron",)} | settings)

    return make


def get_ports(station):
    return {"port": urlsplit(station.url).port, "broker_port": urlsplit(station.broker_url).port}


def make_link(pairing_path):
    settings = read_pairing_settings(pairing_path)
    return LinkSettings(settings["broker"], password=settings["broker_password"], ca_file=pairing_path)


def upload_new_flight(pairing_path, log_directory):
    make_flight(log_directory, frame_count=3)
    settings = read_pairing_settings(pairing_path)
    return upload_flights(log_directory, settings["upload_to"], settings["token"], ca_file=pairing_path)[0]


def test_only_loopback_is_closed_to_the_network():
    assert not any(map(transport.is_network_address, ["127.0.0.1", "127.9.9.9", "::1"]))
    assert all(map(transport.is_network_address, ["0.0.0.0", "::", "192.0.2.1"]))


def test_loopback_station_has_no_tls_and_no_pairing_files(tmp_path):
    with make_station(tmp_path, drones=("heron",)) as station:
        assert (station.url[:5], station.broker_url[:5], station.pairing_paths) == ("http:", "mqtt:", {})
    assert not (tmp_path / CERTIFICATE_FILE).exists()


def test_wildcard_listener_lists_running_interfaces_then_host_names(monkeypatch):
    wildcard_socket = SimpleNamespace(
        family=socket.AF_INET, setsockopt=lambda *_: None, getsockname=lambda: ("0.0.0.0", 1883)
    )
    addresses = {"lo": "127.0.0.1", "wlan0": "192.0.2.1", "eth0": "192.0.2.2"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in addresses.items()}
    stats = {name: SimpleNamespace(isup=name != "eth0") for name in addresses}
    monkeypatch.setattr("socket.create_server", lambda *_, **__: wildcard_socket)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: entries)
    monkeypatch.setattr("psutil.net_if_stats", lambda: stats)
    monkeypatch.setattr("socket.gethostname", lambda: "laptop")
    listener = transport.ListeningSocket("0.0.0.0", 1883, "--listen")
    assert listener.is_public and listener.list_hosts() == ["192.0.2.1", "laptop.local", "laptop"]


def test_pairing_file_alone_lets_a_drone_fly_upload_and_be_audited(make_public_station, tmp_path):
    with make_public_station() as station:
        assert station.url.startswith("https://") and station.broker_url.startswith("mqtts://")
        pairing, log_directory = station.pairing_paths["heron"], tmp_path / "log"
        options = ("--source", "sim", "--sim-frames", 30, "--flight-id", "a", "--log-dir", log_directory)
        result = run_skytally("run", *options, "--pairing", pairing)
        assert result.returncode == 0, result.stderr
        assert list(station.state.drones) == ["heron"]
        assert run_skytally("upload", "--log-dir", log_directory, "--pairing", pairing).returncode == 0
        assert (station.flights_dir / "a").is_dir()
        trust = ("--token", station.token, "--ca", station.identity.cert_path)
        result = run_skytally("audit", log_directory / "a", "--station", station.url, *trust)
        assert result.returncode == 0, result.stderr
        with pytest.raises(httpx.TransportError):
            httpx.get(station.url.replace("https", "http"), trust_env=False)
    for path in (pairing, station.identity.key_path):
        assert path.stat().st_mode & 0o077 == 0
    assert station.credentials.crew_key not in pairing.read_text()


@pytest.mark.parametrize("year", [1971, 2100])
def test_pinned_certificate_is_accepted_outside_its_validity(
    make_public_station, tmp_path, monkeypatch, year
):
    """To a verifier, this is equivalent to a drone whose clock is decades ahead or behind."""
    period = datetime(year, 1, 1), datetime(year + 1, 1, 1)
    monkeypatch.setattr("skytally.ground.pairing._VALIDITY_PERIOD", period)
    with make_public_station() as station:
        assert probe_link(make_link(station.pairing_paths["heron"]), "heron", 60).is_station_reachable
        assert upload_new_flight(station.pairing_paths["heron"], tmp_path / "log").is_complete


def test_drone_follows_the_station_to_another_listed_host(make_public_station, tmp_path, monkeypatch):
    monkeypatch.setattr("skytally.link.connection.MAX_RECONNECT_DELAY_S", 0.05)
    pairing = tmp_path / "heron.json"
    with ExitStack() as stack:
        with make_public_station() as station:
            contents = json.loads(station.pairing_paths["heron"].read_text())
            pairing.write_text(json.dumps(contents | {"hosts": [NETWORK_HOST, OTHER_HOST]}))
            drone = stack.enter_context(FakeDrone(tmp_path / "live", make_link(pairing), flight_id="live"))
            wait_until(lambda: drone.uplink.is_station_reachable)
        with make_public_station(listen=OTHER_HOST, **get_ports(station)) as moved_station:
            number = drone.add_find()
            wait_until(lambda: number in moved_station.state.flights[1].alerts)
            assert probe_link(make_link(pairing), "heron", 60).is_station_reachable
            assert upload_new_flight(pairing, tmp_path / "log").is_complete


def test_drone_sends_no_credentials_to_a_station_with_another_certificate(make_public_station, tmp_path):
    with make_public_station() as station:
        pairing = station.pairing_paths["heron"]
    with make_public_station("replacement", **get_ports(station)) as replacement:
        assert "pair again" in probe_link(make_link(pairing), "heron", 60).fault
        assert "pair again" in upload_new_flight(pairing, tmp_path / "log").reason
        assert replacement.state.rejection_count == 0  # A login would have failed, and been counted.


def test_certificate_authority_gets_standard_verification(tmp_path):
    identity, ca_key = load_or_create_identity(tmp_path / "leaf"), ec.generate_private_key(ec.SECP256R1())
    ca_name, leaf = x509.Name.from_rfc4514_string("CN=Team CA"), identity.certificate
    period = datetime(2020, 1, 1), datetime(2099, 1, 1)
    ca_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    ca_extensions = [x509.BasicConstraints(True, None), ca_usage, x509.SubjectKeyIdentifier(b"ca")]
    leaf_extensions = [
        x509.SubjectAlternativeName([x509.DNSName("localhost")]),
        x509.AuthorityKeyIdentifier(b"ca", None, None),
    ]
    for path, subject, key, extensions in [
        (tmp_path / "ca.crt", ca_name, ca_key.public_key(), ca_extensions),
        (identity.cert_path, leaf.subject, leaf.public_key(), leaf_extensions),
    ]:
        builder = x509.CertificateBuilder(ca_name, subject, key, x509.random_serial_number(), *period)
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        path.write_bytes(builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM))
    with make_station(tmp_path, tls_cert=identity.cert_path, tls_key=identity.key_path) as station:
        by_name, by_address = (
            probe_link(LinkSettings(url, ca_file=tmp_path / "ca.crt"), "heron", 60)
            for url in (station.broker_url.replace("127.0.0.1", "localhost"), station.broker_url)
        )
    assert by_name.is_station_reachable and "mismatch" in by_address.fault


def test_certificate_without_its_key_is_an_error_and_is_not_replaced(tmp_path):
    certificate = load_or_create_identity(tmp_path).cert_path.read_bytes()
    (tmp_path / KEY_FILE).unlink()
    with pytest.raises(InputError, match=KEY_FILE):
        load_or_create_identity(tmp_path)
    assert (tmp_path / CERTIFICATE_FILE).read_bytes() == certificate


def test_plaintext_network_urls_are_recognized():
    exposed_urls = ["mqtt://192.0.2.1", " HTTP://station.example:8470", "http://127.0.0.1.example"]
    other_urls = ["mqtts://192.0.2.1", "mqtt://user:password@[::1]", "http://localhost", "s3://bucket", "usb"]
    assert list(filter(is_plaintext_network_url, exposed_urls + other_urls)) == exposed_urls


@pytest.mark.parametrize(
    "arguments",
    [
        "run --source sim --broker mqtt://127.0.0.2 --broker-password s3cret",
        "preflight --source sim --broker mqtt://heron:s3cret@127.0.0.2",
        "run --source sim --upload-to http://127.0.0.2 --token s3cret",
        "upload --to http://127.0.0.2 --token s3cret",
        "audit flights --station http://127.0.0.2 --token s3cret",
        "ground --broker mqtt://127.0.0.2 --broker-password s3cret",
    ],
)
def test_command_refuses_to_send_a_credential_unencrypted(arguments, monkeypatch):
    monkeypatch.setattr("skytally.link.settings.is_loopback", lambda host: host == "127.0.0.1")
    with pytest.raises(InputError, match="--allow-plaintext") as error_info:
        cli.main(arguments.split(), standalone_mode=False)
    assert "s3cret" not in str(error_info.value)


def test_plaintext_needs_the_choice_of_both_station_and_drone(make_public_station, tmp_path, monkeypatch):
    monkeypatch.setattr("skytally.link.settings.is_loopback", lambda host: host == "127.0.0.1")
    flight = make_flight(tmp_path / "log", frame_count=3)
    with make_public_station(no_tls=True) as station:
        arguments = ["upload", str(flight), "--pairing", str(station.pairing_paths["heron"])]
        with pytest.raises(InputError, match="--allow-plaintext"):
            cli.main(arguments, standalone_mode=False)
        cli.main([*arguments, "--allow-plaintext"], standalone_mode=False)
        assert (station.flights_dir / flight.name).is_dir()


@pytest.mark.parametrize("contents", ["", "{}", '{"drone": "heron"', "[" * 100_000], ids=len)
def test_invalid_pairing_file_error_names_the_file(tmp_path, contents):
    (tmp_path / "heron.json").write_text(contents)
    with pytest.raises(InputError, match=r"heron\.json: not a pairing file"):
        read_pairing_settings(tmp_path / "heron.json")
