import json
import logging
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from skytally.common import clock
from skytally.common.errors import InputError
from skytally.flightlog.directory import RECEIPT_FILE, find_flights, list_flights
from skytally.flightlog.reader import list_resumable_flights
from skytally.upload import retention, runner
from skytally.upload.manifest import read_receipt
from skytally.upload.receiver import DirectoryStore
from skytally.upload.runner import FlightUploader, open_destination, upload_flights
from support.drones import make_station
from support.external_services import run_skytally
from support.flights import FlightBuilder, make_flight
from support.s3_server import isolate_aws_settings


@pytest.fixture
def log_directory(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def usb_path(tmp_path):
    return str(tmp_path / "usb")


@pytest.fixture
def stub_server():
    """A loopback HTTP stub that records each request path and returns `response`."""
    state = SimpleNamespace(paths=[], response=(403, b""))

    class StubHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            state.paths.append(self.path)
            self.send_response(state.response[0])
            self.send_header("Location", f"{state.url}/elsewhere")
            self.end_headers()
            self.wfile.write(state.response[1])

        do_GET = do_PUT = do_POST = handle_request

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), StubHandler) as httpd:
        state.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        httpd.shutdown()


def get_states(results):
    return [result.state for result in results]


def test_upload_waits_while_a_flight_is_in_progress(log_directory, usb_path):
    make_flight(log_directory, "a", frame_count=5)
    builder = FlightBuilder.create(log_directory, "b")
    assert get_states(upload_flights(log_directory, usb_path)) == ["waiting", "waiting"]
    builder.seal_log()
    assert get_states(upload_flights(log_directory, usb_path)) == ["uploaded", "uploaded"]


def test_unsealed_flight_is_uploaded_after_resume_timeout(log_directory, usb_path, monkeypatch):
    make_flight(log_directory, frame_count=5, sealed=False)
    assert get_states(upload_flights(log_directory, usb_path)) == ["waiting"]
    expired_utc_s = clock.get_utc_s() + 601
    monkeypatch.setattr(clock, "get_utc_s", lambda: expired_utc_s)
    assert get_states(upload_flights(log_directory, usb_path)) == ["uploaded"]


def test_started_upload_prevents_resume_and_partial_copy_is_not_listed(log_directory, usb_path, tmp_path):
    directory = make_flight(log_directory, frame_count=5, sealed=False)
    copy_directory = tmp_path / "usb" / directory.name
    FlightUploader(
        [directory], usb_path, should_yield=(copy_directory / "flight.spare").exists, include_unsealed=True
    ).run()
    assert (list_resumable_flights(log_directory), list_flights(copy_directory.parent)) == ([], [])
    with pytest.raises(InputError, match="has not finished"):
        find_flights([copy_directory])


def test_destination_that_corrupts_files_gets_no_verified_copy(log_directory, usb_path, monkeypatch):
    directory, real_write = make_flight(log_directory, frame_count=5), DirectoryStore.write_file
    monkeypatch.setattr(
        DirectoryStore,
        "write_file",
        lambda self, flight, name, data: real_write(self, flight, name, data[::-1]),
    )
    (result,) = upload_flights(log_directory, usb_path)
    assert (result.state, read_receipt(directory).copies) == ("failed", {})
    assert "verification failed" in result.reason


def test_flight_on_read_only_disk_is_uploaded_without_receipt(log_directory, usb_path, monkeypatch):
    def raise_read_only(*_):
        raise InputError("Read-only file system")

    make_flight(log_directory, frame_count=5)
    monkeypatch.setattr(runner, "write_receipt", raise_read_only)
    (result,) = upload_flights(log_directory, usb_path)
    assert (result.state, result.reason) == ("uploaded", "no receipt was written: Read-only file system")


def test_existing_directory_without_manifest_is_not_modified(log_directory, usb_path, tmp_path):
    make_flight(log_directory, frame_count=5)
    existing_directory = make_flight(tmp_path / "usb", frame_count=9)
    original_paths = sorted(existing_directory.rglob("*"))
    assert get_states(upload_flights(log_directory, usb_path)) == ["failed"]
    assert sorted(existing_directory.rglob("*")) == original_paths


@pytest.mark.parametrize("relative_path", ["", "flight-1/backup"])
def test_destination_inside_source_is_rejected(log_directory, relative_path):
    make_flight(log_directory, frame_count=1)
    with pytest.raises(InputError, match="must be outside"):
        upload_flights(log_directory, str(log_directory / relative_path))


@pytest.mark.parametrize(
    "location",
    ["", "station:8470", "ftp://station", "s3://", "s3:/bucket", "http://", "http://me:hunter2@station"],
)
def test_invalid_destination_is_rejected_without_revealing_password(location):
    with pytest.raises(InputError, match="give") as error_info:
        open_destination(location, "token")
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    "response",
    [
        (200, b"<html>Sign in to this hotspot</html>"),
        (307, b""),
        (200, b'{"manifest_sha256": "", "missing": ["../../drone.key"], "verified": true}'),
    ],
)
def test_non_station_server_gets_no_files_and_no_verified_copy(log_directory, stub_server, response):
    directory, stub_server.response = make_flight(log_directory, frame_count=5), response
    assert get_states(upload_flights(log_directory, stub_server.url, "token")) == ["failed"]
    assert set(stub_server.paths) <= {"/upload/flight-1/offer", "/upload/flight-1/verify"}
    assert not getattr(read_receipt(directory), "copies", None)


def test_s3_client_never_contacts_metadata_endpoints(log_directory, stub_server, tmp_path, monkeypatch):
    make_flight(log_directory, frame_count=1)
    isolate_aws_settings(f"{stub_server.url}/s3", tmp_path, monkeypatch)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"{stub_server.url}/instance")
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{stub_server.url}/container")
    (tmp_path / "config").write_text("[default]\ndefaults_mode = auto\n")
    with pytest.raises(InputError, match="no S3 credentials"):
        upload_flights(log_directory, "s3://flights")
    assert stub_server.paths == []
    (tmp_path / "credentials").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b\n")
    assert get_states(upload_flights(log_directory, "s3://flights")) == ["failed"]
    assert {path.split("/")[1] for path in stub_server.paths} == {"s3"}


def test_s3_endpoint_password_is_not_reported_or_logged(log_directory, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "skytally")
    make_flight(log_directory, frame_count=1)
    with socket.socket() as closed_port:  # bound and not listening, so connections fail
        closed_port.bind(("127.0.0.1", 0))
        isolate_aws_settings(
            f"http://me:hunter2@127.0.0.1:{closed_port.getsockname()[1]}", tmp_path, monkeypatch
        )
        (tmp_path / "credentials").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b\n")
        (result,) = upload_flights(log_directory, "s3://flights")
    assert (result.state, "upload failed" in caplog.text) == ("failed", True)
    assert "hunter2" not in result.reason + caplog.text


def test_retention_deletes_oldest_flights_with_copy_on_other_disk(
    log_directory, usb_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "skytally.upload.retention")
    names = ["on the same disk", "partly uploaded", "modified after upload", "z oldest", "y next", "x newest"]
    directories = []
    for day, name in enumerate(names):
        monkeypatch.setattr(clock, "get_utc_s", lambda day=day: 86400.0 * day)
        directories.append(make_flight(log_directory, name, frame_count=1))
    FlightUploader(directories[1:2], usb_path, should_yield=(directories[1] / RECEIPT_FILE).exists).run()
    with make_station(log_directory.parent / "station") as station:
        FlightUploader(directories[2:], station.url, station.token).run()
    (same_disk_result,) = FlightUploader(directories[:1], usb_path).run()
    assert (same_disk_result.state, "same disk" in same_disk_result.reason) == ("uploaded", True)
    shutil.copy(directories[2] / "000001.log", directories[2] / "000002.log")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=6 - len(list(log_directory.iterdir())))
    )
    assert retention.free_disk_space(log_directory, target_free_bytes=0) == []
    assert retention.free_disk_space(log_directory, target_free_bytes=2) == directories[3:5]
    assert retention.free_disk_space(log_directory, target_free_bytes=99) == directories[5:]
    assert list_flights(log_directory) == sorted(directories[:3])
    assert retention.free_disk_space(log_directory / "absent") == []
    logged_paths = [text.partition(": ")[0] for text in caplog.messages if "deleted the flight" in text]
    assert logged_paths == list(map(str, directories[3:]))


def test_retention_completes_interrupted_deletion_and_logs_failure(tmp_path, caplog):
    (tmp_path / ".uploaded-first" / "pictures").mkdir(parents=True)
    undeletable = tmp_path / ".uploaded-second"
    undeletable.touch()  # rmtree fails on a file, even as root
    assert retention.free_disk_space(tmp_path, target_free_bytes=0) == []
    assert list(tmp_path.glob(".uploaded-*")) == [undeletable]
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert warning.getMessage() == f"{undeletable}: cannot complete an interrupted deletion"
    assert isinstance(warning.exc_info[1], OSError)


def test_command_reports_each_flight_and_exits_1_on_failure(log_directory, usb_path, stub_server):
    make_flight(log_directory, frame_count=5)
    uploaded = run_skytally("upload", "--log-dir", log_directory, "--to", usb_path, "--json")
    assert (uploaded.returncode, json.loads(uploaded.stdout)["done"]) == (0, True)
    rejected = run_skytally(
        "upload", log_directory / "flight-1", "--to", stub_server.url, "--token", "hunter2"
    )
    assert (rejected.returncode, "rejected the upload token" in rejected.stderr) == (1, True)
    assert "hunter2" not in rejected.stderr + (log_directory / "flight-1" / RECEIPT_FILE).read_text()
