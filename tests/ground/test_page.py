"""The crew's page in a real browser."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from skytally.ground import drone_status
from skytally.link import heartbeat
from skytally.schema.pose import GeoPosition
from skytally.schema.records import (
    Find,
    Injection,
    Label,
    ReferenceCommand,
    ReferencePass,
    Review,
    SummaryRecord,
)
from skytally.schema.reference import ConditionChange
from skytally.upload.runner import upload_flights
from support.agent_process import AgentProcess, BlobScene
from support.camera_server import CameraServer
from support.drones import HEALTHY, FakeDrone, make_station
from support.external_services import wait_until
from support.flights import CALIBRATION, FRAME_SIZE, make_flight, make_ground_truth
from support.graphs import get_blob_box
from support.lossy_proxy import LossyTcpProxy
from support.spot_check_page import (
    LAPTOP,
    TABLET,
    click_centre,
    drag_mouse,
    frame_to_viewport,
    open_spot_checks,
    wait_for_drawing_step,
)

IS_ALERT_SEEN_JS = (
    "import('/static/selection.js').then((module) => module.hasShownImage() && module.isAlertSeen())"
)


@pytest.fixture
def tab(chromium):
    browser_page, errors = chromium.new_page(viewport=LAPTOP), []
    browser_page.on("pageerror", lambda error: errors.append(error))
    yield browser_page
    assert "out of date" not in browser_page.locator("body").inner_text()
    browser_page.close()
    assert errors == []


def test_boxes_drawn_on_real_agent_spot_check_update_onboard_metrics(tab, station, tmp_path):
    view = BlobScene()
    view.blobs = [(20, 30, 0.9), (80, 70, 0.35)]  # The second is under the threshold.
    options = ["--broker", station.broker_url, "--checks-per-minute", 120]
    with CameraServer(view, 5) as camera, AgentProcess(tmp_path, camera.url, *options) as aircraft:
        open_spot_checks(tab, station)
        expect(tab.locator("#recall output")).to_have_text("not known")
        for left, top, _ in view.blobs:
            drag_mouse(tab, *get_blob_box(left, top), size=(128, 128))
        tab.keyboard.press("Enter")

        expect(tab.locator("#check-task")).to_contain_text("1 hit, 1 miss and 0 false alarms")
        expect(tab.locator("#counts")).to_contain_text(": 1 hit, 1 miss, 0 false alarms.")
        expect(tab.locator("#recall output")).to_contain_text("%")
        expect(tab.locator(".row", has_text="Crew's mark")).to_have_count(1)
        wait_until(
            lambda: any(
                tally.summary.labelled_frames for tally in aircraft.read_logged_records(SummaryRecord)
            )
        )
        onboard_metrics = aircraft.stop()["overall"]
    assert (onboard_metrics["tp"], onboard_metrics["fn"], onboard_metrics["fp"]) == (1, 1, 0)


def test_boxes_can_be_moved_resized_deleted_and_undone(tab, station, drone):
    for _ in range(3):
        drone.add_spot_check()
    wait_until(lambda: sum(len(flight.images) for flight in list(station.state.flights.values())) == 3)
    open_spot_checks(tab, station)
    expect(tab.locator("#recall output")).to_have_text("not known")
    true_positive, false_negative = (mark.xyxy for mark in make_ground_truth(3))

    drag_mouse(tab, *true_positive)
    drag_mouse(tab, false_negative[0] + 50, false_negative[1], false_negative[2] + 50, false_negative[3] + 30)
    tab.mouse.click(*frame_to_viewport(tab, false_negative[0] + 60, false_negative[1] + 20))
    drag_mouse(
        tab, false_negative[0] + 60, false_negative[1] + 20, false_negative[0] + 10, false_negative[1] + 20
    )  # moves it
    click_centre(tab, false_negative)
    drag_mouse(tab, false_negative[2], false_negative[3] + 30, *false_negative[2:])  # resizes it
    drag_mouse(tab, 250, 20, 290, 60)
    click_centre(tab, (250, 20, 290, 60))
    tab.keyboard.press("Delete")
    tab.keyboard.press("z")
    expect(tab.locator("#submit")).to_contain_text("Send 3 marks")
    tab.keyboard.press("z")
    tab.keyboard.press("n")  # Must not discard the boxes.
    tab.keyboard.press("Enter")

    expect(tab.locator("#check-task")).to_contain_text("1 hit, 1 miss and 0 false alarms")
    expect(tab.locator("#counts")).to_have_text("1 frame checked of 3: 1 hit, 1 miss, 0 false alarms.")
    expect(tab.locator("#recall output")).to_contain_text("%")
    expect(tab.locator("#recall .band")).to_have_count(1)
    assert (drone.get_summary().overall.tp, drone.get_summary().overall.fn) == (1, 1)

    for key in "nt":
        expect(tab.locator("#next")).to_be_enabled()
        tab.keyboard.press("Enter")
        wait_for_drawing_step(tab)
        tab.keyboard.press(key)
        expect(tab.locator("#checks")).not_to_have_attribute("data-step", "drawing")
    box_label, empty_label, skipped_label = wait_until(
        lambda: len(labels := drone.read_logged_records(Label)) == 3 and labels
    )
    assert [mark.xyxy for mark in box_label.marks] == [
        pytest.approx(box, abs=1) for box in (true_positive, false_negative)
    ]
    assert (empty_label.marks, skipped_label.marks) == ([], None)


def test_zoomed_box_on_tablet_has_frame_coordinates_and_selected_class(tab, station, tmp_path):
    tab.set_viewport_size(TABLET)
    with FakeDrone(
        tmp_path / "log",
        station.broker_url,
        classes=["person", "boat"],
        thresholds=[0.5, 0.5],
        calibration=None,
    ) as drone:
        drone.add_spot_check()
        open_spot_checks(tab, station)
        for key in "+++2":
            tab.keyboard.press(key)
        offset_px = 5 * 1.6**3
        drag_mouse(tab, 160 - offset_px, 120 - offset_px, 160 + offset_px, 120 + offset_px)
        tab.click("#submit")
        (label,) = wait_until(lambda: drone.read_logged_records(Label))
        drone.health = replace(HEALTHY, camera="blind")
        tab.set_viewport_size({"width": 820, "height": 700})
        tab.locator("#result-buttons").scroll_into_view_if_needed()
        expect(tab.locator("#drone-faults")).to_have_text("heron: CAMERA BLIND. Tell the pilot.")
    assert label.marks[0].name == "boat"
    assert label.marks[0].xyxy == pytest.approx((155, 115, 165, 125), abs=0.4)
    assert tab.evaluate("document.documentElement.scrollWidth") <= TABLET["width"]


def test_new_alert_raises_alarm_and_shortcut_reviews_displayed_alert(tab, station, tmp_path):
    with FakeDrone(tmp_path / "log", station.broker_url, "นก & 'co'") as drone:
        tab.goto(station.url)
        drone.add_track_point(0)
        drone.add_find("<b>bold</b>", 0.6)
        expect(tab).to_have_title("(1) ALERT · Skytally")
        drone.add_find(score=0.9)
        expect(tab.locator("#alarm")).to_have_text("2 NEW ALERTS")
        expect(tab.locator("#alert h3")).to_have_text("Alpha 1")
        expect(tab.locator("#alert")).to_contain_text("<b>bold</b>")
        expect(tab.locator("#alert")).to_contain_text("47.00010, 8.00000 ± 6 m")
        expect(tab.locator("#alert img")).to_have_js_property("naturalWidth", FRAME_SIZE[0])
        expect(tab.locator(".verdict")).to_contain_text("นก & 'co'")
        expect(tab.locator("#map-empty")).to_be_hidden()

        wait_until(lambda: tab.evaluate(IS_ALERT_SEEN_JS))
        tab.keyboard.press("x")
        expect(tab.locator("#alert h3")).to_have_text("Bravo 1")
        (review,) = wait_until(lambda: drone.read_logged_records(Review))
        assert (review.find, review.answer) == (1, "rejected")


def test_alert_reviewed_by_other_client_stays_displayed_until_timeout(tab, station, drone):
    tab.clock.install(time=0)
    drone.add_find()
    tab.goto(station.url)
    expect(tab.locator("#alert h3")).to_have_text("Alpha 1")
    drone.add_find()
    expect(tab.locator("#alarm")).to_have_text("2 NEW ALERTS")
    tab.clock.pause_at(1000)
    tab.clock.run_for(500)
    station.reviews.submit_reviews({(1, 1): "confirmed"}, "spotter")
    expect(tab.locator("#alert")).to_contain_text("by spotter")
    tab.clock.run_for(3500)
    expect(tab.locator("#alert h3")).to_have_text("Bravo 1")


def test_undelivered_find_becomes_alert_after_upload(tab, station, tmp_path):
    tab.goto(station.url)
    expect(tab.locator("#alert")).to_contain_text("None so far")
    assert upload_flights(make_flight(tmp_path / "card").parent, station.url, station.token)[0].is_complete
    expect(tab.locator("#alarm")).to_have_text("1 NEW ALERT")
    expect(tab.locator("#alert")).to_contain_text("47.00001, 8.00001 ± 5 m")
    expect(tab.locator("#alert img")).to_have_js_property("naturalWidth", FRAME_SIZE[0])
    expect(tab.locator("#metric-notes")).to_contain_text("Last verdict: UNKNOWN. Recall for person")


@pytest.mark.parametrize(("days_later", "has_date"), [(0, False), (30, True)])
def test_find_from_earlier_day_shows_date(tab, station, tmp_path, days_later, has_date):
    upload_flights(make_flight(tmp_path / "card").parent, station.url, station.token)
    tab.add_init_script(f"const now = Date.now; Date.now = () => now() + {days_later} * 864e5")
    tab.goto(station.url)
    expect(tab.locator("#alert-list")).to_contain_text("person")
    assert bool(re.search(r"20\d\d", tab.locator("#alert-list").inner_text())) == has_date


def test_each_failure_state_has_distinct_text(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "STATUS_INTERVAL_S", 0.2)
    verdict = tab.locator(".verdict strong")
    with make_station(tmp_path / "station") as station:
        tab.goto(station.url)
        expect(tab.locator("#drones")).to_contain_text("No drone has been heard")
        with LossyTcpProxy(station.broker_url) as proxy, FakeDrone(tmp_path / "log", proxy.url) as drone:
            expect(verdict).to_have_text("UNKNOWN")
            drone.health = replace(HEALTHY, camera="blind", camera_fault="the picture is frozen")
            expect(verdict).to_have_text("CAMERA BLIND")
            drone.health = replace(HEALTHY, detector="stopped")
            expect(verdict).to_have_text("DETECTOR STOPPED")
            monkeypatch.setattr(drone_status, "STATUS_TIMEOUT_S", 1.0)
            proxy.stall_traffic()
            expect(verdict).to_have_text("NO NEWS")
            expect(tab.locator("#metrics-title")).to_have_text("Old figures: no news")
            proxy.restore_traffic()
            drone.health = HEALTHY
            expect(verdict).to_have_text("UNKNOWN")
            drone.land()
            expect(verdict).to_have_text("LANDED: UNKNOWN")
    expect(tab.locator("#faults")).to_contain_text("No contact with the station")
    tab.click("#show-checks")
    expect(tab.locator("#faults")).to_contain_text("That did not reach the station")


def test_empty_frames_give_unknown_verdict_without_spot_check_estimate(tab, station, drone):
    tab.goto(station.url)
    expect(tab.locator(".verdict span")).to_have_text("Do spot checks")
    drone.add_labelled_frames(28)
    drone.add_labelled_frames(2, false_positive_count=1)
    expect(tab.locator("#counts")).to_contain_text("30 frames checked")
    expect(tab.locator(".verdict strong")).to_have_text("UNKNOWN")
    expect(tab.locator(".verdict span")).to_have_text(
        "Checks of empty ground cannot settle this: fly a reference pass"
    )
    expect(tab.locator("#recall output")).to_have_text("not known")
    expect(tab.locator("#false_positives_per_frame output")).to_have_text("0.067")
    expect(tab.locator("#false_positives_per_frame svg")).to_contain_text("tested 0.25limit 0.5")
    expect(tab.locator("#precision .required")).to_have_count(0)


def test_false_positives_and_false_negatives_have_distinct_advice(tab, station, tmp_path):
    calibration = replace(CALIBRATION, max_false_alerts_per_minute=2.0)
    with FakeDrone(tmp_path / "log", station.broker_url, calibration=calibration) as drone:
        tab.goto(station.url)
        drone.add_labelled_frames(20, false_positive_count=5)
        drone.add_find()
        false_alerts, leader = "Too many false alerts: the crew cannot keep up", "Tell the search leader"
        expect(tab.locator(".verdict span")).to_have_text([false_alerts, leader])
        expect(tab.locator(".status-details")).to_contain_text("do not show that anyone was missed")
        expect(tab.locator("#false_positives_per_frame output")).to_have_text("5")
        expect(tab.locator("#false-alerts.over-capacity")).to_contain_text("The crew can handle 2.")

        drone.add_labelled_frames(20, false_positive_count=5, has_missed_people=True)
        missed = "Misses people: search this ground again"
        expect(tab.locator(".verdict span")).to_have_text([missed, false_alerts, leader])
        expect(tab.locator(".status-details")).not_to_contain_text("do not show that anyone was missed")


def test_small_rate_is_not_formatted_as_zero(tab, station):
    tab.goto(station.url)
    script = "import('/static/dom.js').then(({ formatRate }) => [0, 0.00052, 0.5, 12.34].map(formatRate))"
    assert tab.evaluate(script) == ["0", "0.00052", "0.5", "12.3"]


def test_phone_layout_has_no_overflow_and_long_list_is_paginated(tab, station):
    tab.set_viewport_size({"width": 360, "height": 740})
    with station.state.lock:
        for number in range(1, 251):
            position = GeoPosition(47 + number * 1e-5, 8.0, 5.0)
            find = Find(
                seq=number, find=number, name="person", score=0.5, frame=1, xyxy=(1, 1, 9, 9), place=position
            )
            station.state.ingest_record("heron", "flight-1", find)
    station.reviews.submit_reviews({(1, number): "rejected" for number in range(150, 0, -1)}, "spotter")
    tab.goto(station.url)
    expect(tab.locator(".row[data-id]")).to_have_count(200)
    expect(tab.locator(".row", has_text="rejected").first).to_contain_text("Alpha 1rejected")
    tab.click("text=Show more: 50 rejected")
    expect(tab.locator(".row")).to_have_count(250)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360

    tab.on("dialog", lambda dialog: dialog.accept())
    tab.click("#archive-open")
    tab.click("#search-start")
    expect(tab.locator("#archive-notice")).to_contain_text("100 unanswered alerts")
    expect(tab.locator(".row, .pin")).to_have_count(0)
    tab.click("#archive-notice")
    tab.click("#archive-list >> text=Open")
    expect(tab.locator("#alert-count")).to_have_text("100 new of 250")


def test_map_click_selects_alert_and_drag_does_not(tab, station, drone):
    drone.add_find(score=0.6)
    drone.add_record(Find(find=2, name="person", score=0.9, frame=1, xyxy=(1, 1, 9, 9)))
    wait_until(lambda: len(station.reviews.get_unreviewed_alerts()) == 2)
    tab.goto(station.url)
    expect(tab.locator("#alert h3")).to_have_text("Bravo 1")
    pin = tab.locator(".pin i").bounding_box()
    x, y = pin["x"] + pin["width"] / 2, pin["y"] + pin["height"] / 2
    tab.mouse.move(x, y)
    tab.mouse.down()
    tab.mouse.move(x + 50, y, steps=2)
    tab.mouse.up()
    assert tab.inner_text("#alert h3") == "Bravo 1"
    tab.mouse.click(x + 50, y)
    expect(tab.locator("#alert h3")).to_have_text("Alpha 1")


def test_single_touch_draws_and_pinch_only_zooms(chromium, station, drone):
    drone.add_spot_check()
    with chromium.new_page(viewport=TABLET, has_touch=True) as tab:
        open_spot_checks(tab, station)
        session = tab.context.new_cdp_session(tab)

        def dispatch_touches(*steps):
            for kind, fingers in zip(("touchStart", "touchMove", "touchEnd"), (*steps, []), strict=True):
                points = [dict(zip("xy", frame_to_viewport(tab, *finger), strict=True)) for finger in fingers]
                points = [point | {"id": number} for number, point in enumerate(points)]
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

        dispatch_touches([(140, 120), (180, 120)], [(120, 120), (200, 120)])
        dispatch_touches([(140, 100)], [(180, 140)])
        tab.tap("#submit")
        (label,) = wait_until(lambda: drone.read_logged_records(Label))
    assert [mark.xyxy for mark in label.marks] == [pytest.approx((150, 110, 170, 130), abs=1)]


def enter_reference_position(tab, text):
    tab.click("#reference-position-open")
    tab.fill("#reference-position", text)
    tab.keyboard.press("Enter")
    expect(tab.locator("#reference-position")).to_be_hidden()
    expect(tab.locator("#reference-position-open")).to_contain_text(text)


def test_reference_subject_raises_no_alarm_and_page_ends_the_pass(tab, station, drone):
    tab.goto(station.url)
    enter_reference_position(tab, "north of the barn")
    tab.click("#reference-command")
    expect(tab.locator("#reference")).to_contain_text("Type the position in degrees")
    enter_reference_position(tab, "47.0, 8.0")
    tab.click("#reference-command")
    assert wait_until(lambda: drone.read_logged_records(ReferenceCommand))[0].position == (47, 8)

    drone.add_record(ReferencePass(number=1, action="start"))
    number = drone.add_find()
    expect(tab).to_have_title(re.compile("ALERT"))
    drone.add_record(
        Find(find=number, name="person", score=0.9, frame=1, xyxy=(1, 2, 11, 22), reference=True)
    )
    expect(tab.locator("#reference-evidence")).to_contain_text("1 sighting of reference subjects")
    expect(tab).not_to_have_title(re.compile("ALERT"))
    expect(tab.locator(".row")).to_have_count(0)
    expect(tab.locator("#expected_recall output")).to_have_text("not known")
    tab.get_by_role("button", name="End the pass").click()
    wait_until(lambda: drone.read_logged_records(ReferenceCommand)[-1].action == "end")


def test_expected_recall_is_replaced_by_advice_when_withdrawn(tab, station, drone):
    for number in drone.add_reference_pass(6):
        drone.add_record(Label(frame=number, marks=make_ground_truth(number)))
    change = ConditionChange(is_inverted=True)
    drone.add_record(Injection(reference_pass=1, frame=7, size=FRAME_SIZE, change=change))
    tab.goto(station.url)
    expect(tab.locator("#expected_recall output")).to_have_text("withdrawn")
    expect(tab.locator("#reference_recall output")).to_contain_text("83%")
    expect(tab.locator("#reference .warning")).to_contain_text("The palette changed")
