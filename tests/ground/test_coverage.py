"""Segments, the live segment table and its downloads at the station."""

import base64
import json
from contextlib import closing

import msgspec
import pytest
from playwright.sync_api import expect

from skytally.audit.station_evidence import StationEvidenceSource
from skytally.common.clock import get_utc_s
from skytally.common.errors import InputError
from skytally.coverage.runner import CoverageSettings, run_coverage
from skytally.coverage.segments import SegmentFile
from skytally.flightlog.reader import read_records
from skytally.ground.database import StationDatabase
from skytally.ground.search_index import MAX_SEARCH_GAP_S
from skytally.ground.search_plan import SearchPlanStore
from skytally.ground.state import StationState
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find
from skytally.upload.runner import upload_flights
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import SIGNING_KEY, make_flight
from support.pod_flights import POD_CALIBRATION, POD_PIPELINE
from support.search_flights import (
    generate_track,
    locate_point,
    make_search_flight,
    make_segment,
    write_segments,
)
from support.spot_check_page import LAPTOP

PUBLIC_KEY = SIGNING_KEY.public_key().public_bytes_raw().hex()
NAME = "<b>Ridge</b>"
SEGMENTS = [make_segment(NAME, 0, 0, 200, 200), make_segment("B", 200, 0, 300, 200)]
FIND = Find(
    find=1,
    name="person",
    score=0.9,
    frame=1,
    xyxy=(1, 1, 9, 9),
    place=GeoPosition(*locate_point(20, 50), 5.0),
)
POD_HEADER = {"calibration": POD_CALIBRATION, "pipeline": POD_PIPELINE}


def get_table(page):
    """Return the station's segment rows without their text for display."""
    result = page.http.get("/api/coverage").json()["result"] or {"segments": []}
    return json.loads(
        json.dumps(result["segments"]),
        object_hook=lambda fields: {key: value for key, value in fields.items() if not key.endswith("_text")},
    )


def test_station_and_command_agree_after_disordered_records_upload_review_and_restart(tmp_path):
    segments_path, logs = write_segments(tmp_path / "segments.json", SEGMENTS), tmp_path / "logs"
    first = make_search_flight(logs, "one", [*generate_track([20, 75], 200), FIND], **POD_HEADER)
    simulated = make_search_flight(logs, "two", generate_track([250], 200), simulated=True, **POD_HEADER)
    settings = CoverageSettings(segments_path=segments_path, trusted_keys=frozenset([PUBLIC_KEY]))

    def run_command(evidence_source=None):
        return json.loads(msgspec.json.encode(run_coverage([logs], settings, evidence_source).segments))

    with make_station(tmp_path / "station", segments=segments_path) as station:
        page, expected = PageClient(station.url), run_command()
        for directory in (first, simulated):
            header, *records = read_records(directory)
            for record in (*records[::2], header, *records[::-1]):
                station.state.import_record(header, record, b"")
        wait_until(lambda: get_table(page) == expected)
        assert expected[0]["pod"]["value"] > 0.2 and expected[0]["unreviewed_alerts"] == 1
        assert expected[1]["pod"]["value"] == 0 < expected[1]["sorties"][0]["pod"]["value"]

        with FakeDrone(logs, station.broker_url, flight_id="three", **POD_HEADER) as drone:
            for point in generate_track([120, 170], 200):
                drone.add_record(point)
            drone.add_labelled_frames(12, has_missed_people=True)
        make_flight(logs, "four")  # which the station never receives by radio
        assert all(result.is_complete for result in upload_flights(logs, station.url, station.token))
        page.submit_review(page.get_alerts()[0], "confirmed").raise_for_status()
        expected = run_command(StationEvidenceSource(station.url, station.token))
        wait_until(lambda: get_table(page) == expected)
        assert (expected[0]["confirmed_finds"], len(expected[0]["sorties"])) == (1, 2)

        for name in ("debrief.html", "gaps.geojson", "gaps.kml", "pod.tif", "gaps.plan?is_ground_flat=true"):
            assert b"Canopy was not considered" in page.http.get(f"/api/coverage/files/{name}").content
        assert "select “The ground is flat”" in page.http.get("/api/coverage/files/gaps.plan").text
    with make_station(tmp_path / "station") as station:
        page = PageClient(station.url)
        wait_until(lambda: get_table(page) == expected)
        page.post("search", current_search=1)
        update = page.http.get("/api/coverage").json()
        assert (update["result"], update["plan"]["segments"]) == (None, [])


def test_invalid_canopy_file_stops_the_station_at_start(tmp_path):
    (tmp_path / "canopy.tif").write_text("not a raster")
    with (
        pytest.raises(InputError, match=r"canopy\.tif: not a readable GeoTIFF"),
        make_station(tmp_path / "station", canopy=tmp_path / "canopy.tif"),
    ):
        pass


def test_invalid_segment_file_names_its_feature_and_changes_nothing(station, page):
    ring = [[8, 47], [8.01, 47.01], [8.01, 47], [8, 47.01], [8, 47]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    content = json.dumps({"type": "Feature", "properties": {"title": "Bowl"}, "geometry": geometry})
    response = page.post(
        "segments/import", file_name="a.json", content=base64.b64encode(content.encode()).decode()
    )
    assert response.status_code == 409 and "'Bowl'" in response.text and "crosses itself" in response.text
    assert station.coverage.plans.get_plan().segments == ()


def test_import_revises_overlapping_segments_and_a_search_after_a_gap_keeps_them(tmp_path):
    with closing(StationDatabase(tmp_path)) as database:
        state = StationState(database)
        plans = SearchPlanStore(state)
        plans.add_segments(SegmentFile(SEGMENTS), may_replace=True)
        plans.rename_segment(NAME, "A")
        revised = [SEGMENTS[0], make_segment("B", 250, 0, 350, 200), make_segment("A", 900, 0, 990, 90)]
        assert len(plans.add_segments(SegmentFile(revised), may_replace=True)) == 2
        with pytest.raises(InputError, match="'B' already exists"):
            plans.rename_segment("A", "B")
        state.registry.searches.assign_flight(1, get_utc_s() - 2 * MAX_SEARCH_GAP_S)
        state.registry.searches.assign_flight(2, get_utc_s())
        assert state.registry.searches.current.number == 2
        assert [(entry.name, entry.wkb) for entry in plans.get_plan().segments] == [
            (name, segment.geometry.wkb) for name, segment in zip(("A", "B", "A (2)"), revised, strict=True)
        ]


def test_segments_are_imported_drawn_renamed_and_deleted_on_the_page(chromium, station, tmp_path):
    with (
        chromium.new_page(viewport=LAPTOP, has_touch=True) as tab,
        FakeDrone(tmp_path / "log", station.broker_url, **POD_HEADER) as drone,
    ):
        errors = []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("dialog", lambda dialog: dialog.accept())
        tab.goto(station.url)
        tab.click("#show-segments")
        tab.set_input_files("#segment-file", write_segments(tmp_path / "segments.json", SEGMENTS))
        expect(tab.locator(".segment-label")).to_have_text([NAME, "B"])
        for record in (*generate_track([20, 75], 200), FIND):
            drone.add_record(record)
        row = tab.locator("tr.segment").first
        expect(row.locator(".pod.assumed")).to_contain_text("ASSUMED, flat ground")
        expect(row.locator(".state.new")).to_have_text("1")
        expect(tab.locator("#gap-list")).to_contain_text("B: not flown, 2.0 ha")
        expect(tab.locator("#pod-status")).to_have_text("canopy not considered · flat ground assumed")
        wait_until(lambda: tab.locator("img.pod-assumed").first.evaluate("(image) => image.naturalWidth"))

        tab.click("#segment-draw")
        for x, y in ((60, 60), (200, 60)):
            tab.click("#map-view", position={"x": x, "y": y})
        tab.tap("#map-view", position={"x": 200, "y": 200})
        tab.fill("#drawing-name", "B")
        tab.click("#drawing-save")
        expect(tab.locator("#drawing-hint")).to_contain_text("'B' already exists")
        tab.fill("#drawing-name", "C")
        tab.click("#drawing-save")
        tab.click("[data-segment=C]")
        tab.fill("#segment-name", "Creek")
        tab.click("text=Rename")
        tab.click("[data-segment=B]")
        tab.click("#segment-delete")
        expect(tab.locator("tr.segment th b")).to_have_text([NAME, "Creek"])

        tab.select_option("#min-pod", "0.9")
        tab.click("#downloads-open")
        wait_until(lambda: station.coverage.plans.get_plan().min_pod == 0.9)
        with tab.expect_download() as download:
            tab.click("text=Gaps: KML")
        assert "below 90%" in download.value.path().read_text()
        assert errors == [] and "out of date" not in tab.inner_text("#faults")
