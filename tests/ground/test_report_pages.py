"""The station's Reports page, and its error and sign-in pages."""

import os
import re
import threading

import pytest
from msgspec.structs import replace

from skytally.flightlog.reader import read_flight_header
from skytally.ground import audit_cache
from skytally.ground.audit_cache import AuditCache
from skytally.schema.messages import StationEvidence
from skytally.schema.records import Label
from support.drones import NETWORK_HOST, PageClient, make_station
from support.external_services import wait_until
from support.flights import CALIBRATION, PERSON_CALIBRATION, FlightBuilder, make_flight, make_ground_truth
from support.report_pages import assert_fits_phone
from support.tampering import read_batches

BROWSER_HEADERS = {"accept": "text/html"}
LENIENT_CALIBRATION = replace(
    CALIBRATION, classes={"person": replace(PERSON_CALIBRATION, required_recall=0.5)}
)


def flip_byte(path, offset):
    """Change one byte of `path`, keeping its size and mtime."""
    stat, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def get_audits(cache):
    return wait_until(lambda: not (status := cache.get_status()).pending_names and status.results)


@pytest.mark.parametrize(
    ("file_name", "expected_cells"),
    [("000001.log", ["damaged", "unknown"]), ("pictures/check-5.jpg", ["altered", "unknown"])],
)
def test_listing_shows_verified_integrity_after_one_byte_changes(
    station, page, chromium, file_name, expected_cells
):
    builder = FlightBuilder.create(station.flights_dir, calibration=LENIENT_CALIBRATION, simulated=True)
    directory = builder.add_frames(5).flush_log().add_frames(295).flush_log().seal_log()
    tab = chromium.new_page()

    def read_cells():
        wait_until(lambda: 'id="pending"' not in page.http.get("/flights").text)
        tab.goto(f"{station.url.rstrip('/')}/flights")
        return [text.strip() for text in tab.locator("#flights td").all_inner_texts()[:2]]

    assert read_cells() == ["sealed", "ok"]
    assert "simulated" in tab.inner_text("#flights tbody th")
    assert tab.locator(".plot").count() == 3 and "heron, simulated" in tab.inner_text("main")
    assert_fits_phone(tab)
    flip_byte(directory / file_name, len(read_batches(directory)[0].data) + 150)
    integrity_text, verdict_text = read_cells()
    assert integrity_text == expected_cells[0]
    assert verdict_text in (expected_cells[1], "ok in the surviving records")
    assert tab.inner_text("#summary > strong") == "1 of 1 logs did not pass the audit."
    assert tab.locator(".good").count() == 0
    tab.close()


def test_flight_is_audited_once_per_change_and_off_the_request_thread(tmp_path, monkeypatch):
    directory, evidence = make_flight(tmp_path, labelled=False), StationEvidence()
    audit_threads, may_run, audit_flight = [], threading.Event(), audit_cache.audit_flight

    def audit_when_released(*arguments, **options):
        audit_threads.append(threading.current_thread())
        may_run.wait(60)
        return audit_flight(*arguments, **options)

    monkeypatch.setattr(audit_cache, "audit_flight", audit_when_released)
    monkeypatch.setattr(audit_cache, "AUDIT_WAIT_TIMEOUT_S", 0)
    cache = AuditCache(tmp_path, lambda _header: evidence)
    assert cache.get_status() == ([], ["flight-1"], [], 1)
    may_run.set()
    assert get_audits(cache) == get_audits(cache)
    assert len(audit_threads) == 1 and threading.current_thread() not in audit_threads

    evidence.labels.extend(
        Label(frame=frame, marks=make_ground_truth(frame + 50), id=str(frame)) for frame in range(5, 61, 5)
    )
    assert get_audits(cache)[0].verdict_text.startswith("degraded, misses people")
    may_run.clear()
    flip_byte(directory / "pictures" / "check-5.jpg", 100)
    assert cache.get_status() == ([], ["flight-1"], [], 1)
    may_run.set()
    assert (get_audits(cache)[0].integrity, len(audit_threads)) == ("altered", 3)
    cache.close()


def test_evidence_does_not_load_archived_flight_onto_crew_page(tmp_path):
    header = read_flight_header(make_flight(tmp_path / "logs", frame_count=1))
    with make_station(tmp_path / "station") as station:
        station.state.import_record(header, header, b"")
        station.state.registry.start_search()
    with make_station(tmp_path / "station") as station:
        station.build_evidence(header)
        assert PageClient(station.url).get_updates()["flights"] == []


def test_reports_are_paginated(station, page, monkeypatch):
    monkeypatch.setattr(audit_cache, "FLIGHTS_PER_PAGE", 1)
    for flight_id in ("older", "recent"):
        make_flight(station.flights_dir, flight_id, frame_count=1)
    texts = [page.http.get(path).text for path in ("/flights", "/flights/page/2", "/flights/page/3")]
    assert [set(re.findall("/flights/(.*?)/report", text)) for text in texts] == [
        {"recent"},
        {"older"},
        set(),
    ]
    assert "Page 1 of 2" in texts[0] and "must be in [1, 2]" in texts[2]


def test_error_pages_name_the_cause_and_link_back(station, page, monkeypatch):
    (station.flights_dir / "invalid").mkdir(parents=True)
    (station.flights_dir / "invalid" / "000001.log").write_text("not a log")
    for path, status_code, cause in (
        ("/<b>", 404, "GET /&lt;b&gt;: Not Found"),
        ("/api/take", 405, "Method Not Allowed"),
        ("/flights/absent/report", 404, "no complete upload of a flight named &#39;absent&#39;"),
        ("/flights/invalid/report", 422, "invalid: "),
    ):
        response = page.http.get(path, headers=BROWSER_HEADERS)
        assert (response.status_code, cause in response.text) == (status_code, True), response.text
        assert re.findall('<a href="(.*?)"', response.text) == ["/", "/flights"]
        assert page.http.get(path).headers["content-type"].startswith("text/plain")
    listing = page.http.get("/flights").text
    assert "Not audited: invalid" in listing and str(station.flights_dir) not in listing

    response = page.http.get("/", headers=BROWSER_HEADERS | {"host": "laptop.example"})
    assert response.status_code == 403
    assert f'href="{station.url.rstrip("/").replace("127.0.0.1", "localhost")}/"' in response.text
    monkeypatch.setattr(AuditCache, "get_status", None)
    response = page.http.get("/flights", headers=BROWSER_HEADERS)
    assert (response.status_code, "Back to the station" in response.text) == (500, True)


@pytest.mark.usefixtures("simulated_network")
def test_sign_in_reports_wrong_key_and_returns_to_requested_report(tmp_path, chromium):
    make_flight(tmp_path / "flights", "50% & 海", frame_count=1)
    with make_station(tmp_path, listen=NETWORK_HOST, no_tls=True) as station:
        tab, crew_key = chromium.new_page(), station.credentials.crew_key
        report_url = f"{station.url.rstrip('/')}/flights/50%25%20%26%20%E6%B5%B7/report"
        tab.goto(report_url)
        assert tab.get_by_role("alert").count() == 0
        for key, expected_text in (("wrong", "not this station's crew key"), (crew_key, "Flight 50% & 海")):
            tab.fill("input", key)
            tab.press("input", "Enter")
            tab.get_by_text(expected_text).wait_for()
        assert tab.url == report_url
        tab.close()
        http = PageClient(station.url).http
        assert "no longer valid" in http.get("/", headers={"cookie": "skytally_crew=old"}).text
        response = http.get("/%2Fother.example", params={"key": crew_key}, headers=BROWSER_HEADERS)
        assert response.headers["location"] == "/"
