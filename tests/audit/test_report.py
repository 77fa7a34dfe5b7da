import pytest

from skytally.audit.map_view import build_map_view
from skytally.audit.report_data import MAX_SAMPLES, Decimator, ReportData
from skytally.audit.runner import audit_flight, audit_with_report
from skytally.audit.settings import AuditSettings
from skytally.schema.messages import StationEvidence
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Event, Find, Label, Review, TrackPoint
from skytally.tracking.missed_objects import compute_station_find_id
from support.external_services import require_program, run_skytally
from support.flights import FlightBuilder, make_flight, make_ground_truth, make_jpeg
from support.report_pages import assert_fits_phone

BOX = (0.0, 0.0, 20.0, 40.0)
SCRIPT_INJECTION = "<script>alert('海')</script>"


def render_report(directory, **settings):
    audit_flight(directory, AuditSettings(**settings), report_path=directory.parent / "report.html")
    return (directory.parent / "report.html").read_text()


def test_report_is_self_contained_and_escapes_names_in_browser(tmp_path):
    chromium = require_program("chromium")
    from playwright.sync_api import sync_playwright

    builder = FlightBuilder.create(tmp_path, drone=SCRIPT_INJECTION, model=SCRIPT_INJECTION).add_frames(60)
    builder.add_record(Event(kind="blind", text=SCRIPT_INJECTION))
    builder.add_record(Review(find=1, answer="confirmed"))
    audit = audit_flight(builder.seal_log(), report_path=tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert (page.locator("script").count(), page.inner_text("body").count(SCRIPT_INJECTION)) == (0, 3)
        assert audit.reason in page.inner_text("#verdict")
        assert page.locator(".crop").count() == audit.overall.fn + audit.overall.fp == 7
        assert page.locator(".map .c2 .marker").count() == 1
        assert page.evaluate("document.querySelector('.find img').naturalWidth") > 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert_fits_phone(page)
        assert page.locator("#confirmed img").bounding_box()["y"] < 400


def test_height_bins_partition_frames(tmp_path):
    page = " ".join(render_report(make_flight(tmp_path, frame_count=40)).split())
    for row in ("20–40 m<td>10<td>2", "40–60 m<td>20<td>4", "60–80 m<td>10<td>2"):
        assert row in page


def test_error_gallery_uses_threshold_override(tmp_path):
    assert render_report(make_flight(tmp_path), thresholds={"person": 0.3}).count('class="crop"') == 3


def test_altered_log_banner_is_first_and_replaced_image_is_omitted(tmp_path):
    directory = make_flight(tmp_path)
    (directory / "pictures" / "find-1-1.jpg").write_bytes(make_jpeg(2))
    page = render_report(directory)
    assert page.index("The log was altered") < page.index('id="verdict"')
    assert "<img" not in page


@pytest.mark.parametrize("frame_count", [0, 20])
def test_unlabelled_flight_reports_errors_as_unknown(tmp_path, frame_count):
    page = render_report(make_flight(tmp_path, frame_count=frame_count, labelled=False, calibration=None))
    assert page.count("Unknown: no frame was labelled.") == 2
    assert "uncalibrated" in page


def test_decimator_samples_evenly_and_keeps_first_and_last_items():
    decimator = Decimator()
    for number in range(10_000):
        decimator.add_item(number)
    assert decimator.items == [*range(0, 10_000, 32), 9_999]
    assert len(decimator.items) <= MAX_SAMPLES


def test_map_of_decimated_track_breaks_only_at_gap():
    data = ReportData(directory=None, header=None)
    for t_s in [*range(5_000), *range(5_010, 10_000)]:
        lat_deg = 47 + t_s * 1e-6
        footprint = [(lat_deg, 8.0), (lat_deg + 2e-4, 8.0), (lat_deg + 2e-4, 8.0003), (lat_deg, 8.0003)]
        data.apply_record(TrackPoint(t_s=t_s, lat_deg=lat_deg, lon_deg=8.0, seen=footprint))
    map_view = build_map_view(data)
    assert (len(map_view.track_lines), len(map_view.flat_coverage)) == (2, 1)


def get_confirmed_section(html):
    return html[html.index('id="confirmed"') : html.index('id="verdict"')]


def test_report_leads_with_confirmed_find_among_many_unresolved(tmp_path):
    builder = FlightBuilder.create(tmp_path).add_frames(10)
    for number in range(2, 121):
        position = GeoPosition(46, 7, 5.0)
        builder.add_record(Find(find=number, name="person", score=0.99, frame=1, xyxy=BOX, place=position))
    builder.add_record(Review(find=1, answer="confirmed", by="<team 2>"))
    builder.add_record(Review(find=2, answer="confirmed"))
    builder.add_record(Review(find=2, answer="rejected", revision=1))
    section = get_confirmed_section(render_report(builder.seal_log()))
    assert section.count("<article>") == section.count("<img") == 1
    for expected in ("47.00001, 8.00001 ±5 m", "Confirmed by &lt;team 2&gt;", " UTC, 0:0", "</a>: 118."):
        assert expected in section


def test_person_marked_and_confirmed_after_landing_has_image_and_radio_name(tmp_path):
    box = make_ground_truth(15)[1].xyxy
    find_number = compute_station_find_id(Find(find=0, name="person", score=None, frame=15, xyxy=box))
    evidence = StationEvidence(
        labels=[Label(frame=15, marks=make_ground_truth(15), id="label")],
        reviews=[Review(find=find_number, answer="confirmed", id="review", by="team 2")],
        radio_names={find_number: "Bravo 1"},
    )
    _, html = audit_with_report(make_flight(tmp_path, labelled=False), AuditSettings(), evidence)
    for expected in ("Bravo 1: person", "data:image/jpeg", "the detector missed it", "Confirmed by team 2"):
        assert expected in get_confirmed_section(html)


def test_killed_flight_reports_position_of_its_last_frame(tmp_path):
    audit, html = audit_with_report(
        make_flight(tmp_path, frame_count=27, sealed=False), AuditSettings(), None
    )
    position = audit.last_position
    assert (position.lat_deg, position.lon_deg, position.height_m) == pytest.approx((47.00027, 8.00007, 57))
    assert "47.00027, 8.00007, 57 m above take-off" in html and 'class="last-position"' in html
    assert audit_flight(make_flight(tmp_path, "landed", frame_count=10)).last_position is None


@pytest.mark.parametrize(
    ("settings", "expected_offline_s", "expected_text"),
    [
        ({"link": "mqtt"}, 0, 'Link down <td class="total-time">0.0 s'),
        ({"link": "none"}, None, "Flown without a link."),
        ({}, None, "does not state whether the flight had a link"),
    ],
)
def test_link_without_outage_is_distinct_from_no_link(tmp_path, settings, expected_offline_s, expected_text):
    directory = make_flight(tmp_path, frame_count=1, settings=settings)
    audit, html = audit_with_report(directory, AuditSettings(), None)
    assert audit.offline_s == expected_offline_s
    assert expected_text in " ".join(html.split())


def test_agent_logs_that_it_had_a_link(tmp_path, mosquitto):
    arguments = ("--source", "sim", "--model", "starter", "--sim-frames", "2", "--broker", mosquitto.url)
    run_skytally("run", *arguments, "--log-dir", tmp_path / "logs", "--flight-id", "linked")
    assert audit_flight(tmp_path / "logs" / "linked").offline_s == 0
