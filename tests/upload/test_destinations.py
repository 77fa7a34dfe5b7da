"""The upload protocol, tested against a directory, a real station and a real S3 server."""

import itertools

import pytest

from skytally.audit.runner import audit_flight
from skytally.flightlog.directory import MANIFEST_FILE, VERIFIED_FILE, list_log_files
from skytally.ground.settings import StationSettings
from skytally.ground.station import Station
from skytally.upload.manifest import get_log_file_sizes, read_receipt
from skytally.upload.receiver import DirectoryStore
from skytally.upload.runner import FlightUploader, upload_flights
from skytally.upload.s3_store import S3Store
from support.flights import make_flight
from support.s3_server import (
    ACCESS_KEY_ID,
    SECRET_ACCESS_KEY,
    SeaweedFsServer,
    isolate_aws_settings,
    serve_without_conditional_writes,
)

FLIGHT_NAME_PREFIX = "ค้นหา 50% & more"
_flight_counter = itertools.count()


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3_server")
    server = SeaweedFsServer(directory)
    try:
        with pytest.MonkeyPatch.context() as patch:
            isolate_aws_settings(server.url, directory, patch)
            patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID)
            patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_ACCESS_KEY)
            server.wait_until_listening()
            S3Store("flights", "")._client.create_bucket(Bucket="flights")
            yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    with Station(StationSettings(tmp_path_factory.mktemp("station"), port=0, broker_port=0)) as station:
        yield station


@pytest.fixture
def s3_without_conditional_writes(s3_server, monkeypatch):
    with serve_without_conditional_writes(s3_server.port) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield


class UploadScenario:
    """A new flight, a destination, and direct access to the destination's `store`."""

    def __init__(self, log_directory, location, store, token=None):
        self.location, self.store, self.token = location, store, token
        self.name = f"{FLIGHT_NAME_PREFIX} {next(_flight_counter)}"
        self.directory = make_flight(log_directory, self.name, frame_count=20)

    def run_upload(self, **options):
        (result,) = FlightUploader([self.directory], self.location, self.token, **options).run()
        return result

    def has_identical_copy(self):
        return all(
            self.store.read_file(self.name, name) == (self.directory / name).read_bytes()
            for name in list_log_files(self.directory)
        )


@pytest.fixture(params=["directory", "station", "s3_server", "s3_without_conditional_writes"])
def scenario(request, tmp_path):
    if request.param == "directory":
        return UploadScenario(tmp_path / "logs", str(tmp_path / "usb"), DirectoryStore(tmp_path / "usb"))
    if request.param == "station":
        station = request.getfixturevalue("station")
        return UploadScenario(
            tmp_path / "logs", station.url, DirectoryStore(station.flights_dir), station.token
        )
    request.getfixturevalue(request.param)
    return UploadScenario(tmp_path / "logs", "s3://flights/team/2026/", S3Store("flights", "team/2026"))


def test_upload_is_complete_and_idempotent(scenario, tmp_path):
    first, second = scenario.run_upload(), scenario.run_upload()
    total_bytes = sum(get_log_file_sizes(scenario.directory).values())
    assert (first.state, first.sent_bytes) == ("uploaded", total_bytes), first
    assert (second.state, second.sent_bytes) == ("already there", 0)
    assert len(read_receipt(scenario.directory).copies) == 1
    download_store = DirectoryStore(tmp_path / "download")
    for name in scenario.store.get_file_sizes(scenario.name):
        download_store.write_file(scenario.name, name, scenario.store.read_file(scenario.name, name))
    assert audit_flight(tmp_path / "download" / scenario.name).passed


def test_interrupted_upload_has_no_verified_copy_and_resumes(scenario):
    interrupted = scenario.run_upload(
        should_yield=lambda: len(scenario.store.get_file_sizes(scenario.name)) > 3
    )
    assert (interrupted.state, read_receipt(scenario.directory).copies) == ("waiting", {})
    stored_sizes = scenario.store.get_file_sizes(scenario.name)
    assert VERIFIED_FILE not in stored_sizes
    remaining_bytes = sum(
        size for name, size in get_log_file_sizes(scenario.directory).items() if name not in stored_sizes
    )
    assert (scenario.run_upload().sent_bytes, scenario.has_identical_copy()) == (remaining_bytes, True)


def test_different_flight_with_same_name_is_never_overwritten(scenario, tmp_path):
    scenario.run_upload()
    same_name_directory = make_flight(tmp_path / "other", scenario.name, frame_count=5)
    make_flight(tmp_path / "other", f"{scenario.name} b", frame_count=5)
    rejected, next_result = upload_flights(tmp_path / "other", scenario.location, scenario.token)
    assert (rejected.state, next_result.state) == ("failed", "uploaded")
    assert "rename" in rejected.reason
    assert scenario.has_identical_copy()
    assert read_receipt(same_name_directory) is None


def test_corrupt_or_missing_files_at_destination_are_resent(scenario):
    scenario.run_upload(should_yield=lambda: len(scenario.store.get_file_sizes(scenario.name)) > 1)
    size_bytes = get_log_file_sizes(scenario.directory)["000001.log"]
    scenario.store.write_file(scenario.name, "000001.log", bytes(size_bytes))
    assert (scenario.run_upload().state, scenario.has_identical_copy()) == ("uploaded", True)

    scenario.store.delete_file(scenario.name, "000001.log")
    assert (scenario.run_upload().sent_bytes, scenario.has_identical_copy()) == (size_bytes, True)

    scenario.store.write_file(scenario.name, "000001.log", bytes(size_bytes))
    assert (scenario.run_upload(recheck=True).sent_bytes, scenario.has_identical_copy()) == (size_bytes, True)


def test_wrong_s3_secret_or_bucket_fails_without_revealing_secret(s3_server, tmp_path, monkeypatch):
    make_flight(tmp_path, frame_count=1)
    assert upload_flights(tmp_path, "s3://No_Such!Bucket")[0].state == "failed"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    (result,) = upload_flights(tmp_path, "s3://flights")
    assert result.state == "failed"
    assert "SignatureDoesNotMatch" in result.reason
    assert "wrong-secret" not in result.reason


@pytest.mark.parametrize("request_count", range(1, 7))
def test_concurrent_uploader_never_replaces_manifest_without_conditional_writes(
    s3_without_conditional_writes, request_count
):
    """A second uploader reserves the same name after the first has completed `request_count` requests."""
    first, second = (S3Store("flights", f"race{request_count}") for _ in range(2))
    request_counter, manifests_seen = itertools.count(1), []

    def run_second_uploader(**_):
        if next(request_counter) == request_count:
            second.reserve_name("flight", b"second")
            manifests_seen.append(second.read_file("flight", MANIFEST_FILE))

    first._client.meta.events.register("after-call.s3", run_second_uploader)
    first.reserve_name("flight", b"first")
    stored_manifest = second.read_file("flight", MANIFEST_FILE)
    assert stored_manifest == (b"second" if request_count <= 2 else b"first")
    assert manifests_seen in ([stored_manifest], [None])
    assert second.get_file_sizes(".locks") == {}
