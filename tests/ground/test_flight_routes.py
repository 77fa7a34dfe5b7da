"""The upload and report routes."""

import socket
import subprocess
import threading

import httpx
import msgspec
import pytest
import uvicorn
from starlette.applications import Starlette

from skytally.audit.runner import audit_flight
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.common.errors import InputError
from skytally.flightlog.reader import read_flight_header
from skytally.ground import flight_routes
from skytally.ground.drone_keys import DroneKeyStore
from skytally.ground.settings import StationSettings
from skytally.ground.station import Station
from skytally.schema.messages import StationEvidence
from skytally.schema.records import Label
from skytally.upload.manifest import FileDigest, Manifest
from skytally.upload.runner import upload_flights
from support.external_services import require_program, run_skytally, wait_until
from support.flights import make_flight, make_ground_truth
from support.tampering import read_batches

SEGMENT = b"a segment"
MANIFEST = Manifest({"000001.log": FileDigest.from_bytes(SEGMENT)})
DIGEST = msgspec.to_builtins(FileDigest.from_bytes(SEGMENT))


@pytest.fixture
def evidence():
    return StationEvidence(heads=[], labels=[])


@pytest.fixture
def client(tmp_path, evidence):
    directory = tmp_path / "station"
    routes = flight_routes.UploadRoutes(directory).build_routes()
    routes += flight_routes.ReportRoutes(
        directory, lambda _header: evidence, DroneKeyStore(directory)
    ).build_routes()
    app = Starlette(routes=routes)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client
    server.should_exit = True


@pytest.mark.parametrize(
    "manifest",
    [
        {"files": {"../../evil.log": DIGEST}},
        {"files": {"verified.json": DIGEST}},
        {"files": {"pictures/../x.jpg": DIGEST}},
        {"files": {"000001.log": DIGEST | {"size_bytes": 1 << 40}}},
        {"files": {"000001.log": DIGEST}, "format": 2},
        {"files": {}},
        [],
    ],
)
def test_invalid_manifest_is_rejected_and_writes_no_files(client, tmp_path, manifest):
    response = client.post("/upload/f/offer", json=manifest)
    assert (response.status_code, list(tmp_path.iterdir())) == (400, [])
    assert "not a flight's manifest" in response.json()["error"]


@pytest.mark.parametrize("name", ["%2E%2E", ".hidden", "a%5Cb", "a%00"])
def test_unsafe_flight_name_is_rejected(client, tmp_path, name):
    assert client.post(f"/upload/{name}/offer", content=MANIFEST.encode()).status_code == 400
    assert not list(tmp_path.iterdir())


def test_only_files_matching_manifest_are_stored(client, tmp_path):
    assert client.put("/upload/f/files/000001.log", content=SEGMENT).status_code == 400
    assert client.post("/upload/f/offer", content=MANIFEST.encode()).json()["missing"] == ["000001.log"]
    for name, data in (("000001.log", b"b segment"), ("000002.log", SEGMENT), ("manifest.json", SEGMENT)):
        assert client.put(f"/upload/f/files/{name}", content=data).status_code == 400
    assert client.post("/upload/f/verify").json()["verified"] is False
    assert "has not finished" in client.get("/flights").text
    assert client.get("/flights/f/report").status_code == 404
    assert client.put("/upload/f/files/000001.log", content=SEGMENT).status_code == 200
    assert client.post("/upload/f/verify").json()["verified"] is True
    report = client.get("/flights/f/report")
    assert (report.status_code, str(tmp_path) in report.text) == (422, False)


def test_oversized_body_or_flight_is_rejected(client, monkeypatch):
    assert client.put("/upload/f/files/000001.log", content=bytes(33 << 20)).status_code == 413
    monkeypatch.setattr(flight_routes, "RESERVED_DISK_BYTES", 1 << 60)
    assert client.post("/upload/f/offer", content=MANIFEST.encode()).status_code == 507


def test_listing_links_to_report_with_station_evidence(client, tmp_path, evidence):
    assert "No flight has been uploaded" in client.get("/flights").text
    directory = make_flight(tmp_path / "logs", "50% & 海", labelled=False, drone="<b>heron")
    upload_flights(directory.parent, str(tmp_path / "station"))
    evidence.heads.append(read_batches(directory)[1].build_checkpoint(directory.name))
    evidence.labels.append(Label(frame=15, marks=make_ground_truth(15), id="late"))
    flight_path, listing = "/flights/50%25%20%26%20%E6%B5%B7", client.get("/flights").text
    assert f'href="{flight_path}/report"' in listing
    assert "<b>" not in listing
    report = client.get(f"{flight_path}/report").text
    assert "match the log: 1." in report
    assert "and count here: 1." in report
    (tmp_path / "saved.json").write_bytes(client.get(f"{flight_path}/witnessed.json").content)
    audit = audit_flight(
        directory,
        evidence=StationEvidenceSource(str(tmp_path / "saved.json")).fetch_evidence(
            read_flight_header(directory)
        ),
    )
    assert (audit.witnessed_heads, audit.overall.fn) == (1, 1)
    with pytest.raises(InputError, match="the witness file is for flight"):
        StationEvidenceSource(str(tmp_path / "saved.json")).fetch_evidence(
            read_flight_header(make_flight(tmp_path, "other", frame_count=1))
        )


def test_broker_certificate_also_serves_uploads_and_audits(tmp_path):
    directory, cert, key = (
        make_flight(tmp_path / "logs", frame_count=5),
        tmp_path / "a.crt",
        tmp_path / "a.key",
    )
    openssl_arguments = [
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=skytally",
    ]
    openssl_arguments += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([require_program("openssl"), *openssl_arguments], check=True, capture_output=True)
    settings = StationSettings(tmp_path / "station", port=0, broker_port=0, tls_cert=cert, tls_key=key)
    with Station(settings) as station:
        assert "--broker-ca" in upload_flights(directory.parent, station.url, station.token)[0].reason
        auth_options = ("--token", station.token, "--broker-ca", cert)
        assert run_skytally("upload", directory, "--to", station.url, *auth_options).returncode == 0
        wait_until(station.reviews.get_unreviewed_alerts)
        assert StationEvidenceSource(station.url, station.token, ca_file=cert).fetch_evidence(
            read_flight_header(directory)
        ) == StationEvidence(trusted_keys=[], radio_names={1: "Alpha 1"})
    with pytest.raises(InputError, match="not a readable PEM"):
        StationEvidenceSource(station.url, station.token, ca_file=key)


def test_station_requires_token_for_upload_and_serves_evidence(tmp_path):
    flight = read_flight_header(make_flight(tmp_path / "logs", frame_count=5))
    with Station(StationSettings(tmp_path / "station", port=0, broker_port=0)) as station:
        assert (
            "rejected the upload token" in upload_flights(tmp_path / "logs", station.url, "guessed")[0].reason
        )
        assert not list(station.flights_dir.glob("*"))
        assert upload_flights(tmp_path / "logs", station.url, station.token)[0].is_complete
        report = httpx.get(f"{station.url.rstrip('/')}/flights/flight-1/report", trust_env=False, timeout=60)
        assert "The log is sealed" in report.text
        assert StationEvidenceSource(station.url, station.token).fetch_evidence(flight) == StationEvidence(
            trusted_keys=[]
        )
