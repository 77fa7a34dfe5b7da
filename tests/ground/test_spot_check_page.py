"""Spot checks on the crew's page, in real browsers."""

import re
from contextlib import ExitStack
from itertools import combinations
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from skytally.ground import annotation_service
from skytally.schema.records import Label, ReferencePass
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import make_ground_truth
from support.spot_check_page import (
    LAPTOP,
    PHONE,
    TABLET,
    click_centre,
    drag_mouse,
    frame_to_viewport,
    open_spot_checks,
    wait_for_drawing_step,
)

FIRST, SECOND = (box.xyxy for box in make_ground_truth(1))
FIRST_DETECTED = [(0, 0.9, *FIRST)]


@pytest.fixture
def open_browser(chromium):
    """Return a function that opens a tab with its own storage. A script error in any fails the test."""
    errors = []
    with ExitStack() as stack:

        def open_tab(viewport=LAPTOP):
            tab = stack.enter_context(chromium.new_page(viewport=viewport, has_touch=viewport != LAPTOP))
            tab.on("pageerror", lambda error: errors.append(error))
            return tab

        yield open_tab
    assert errors == []


def send_spot_checks(drone, station, count=1, **fields):
    for _ in range(count):
        drone.add_spot_check(detections=FIRST_DETECTED, **fields)
    wait_until(lambda: station.crew.count_open_spot_checks() == count)


def list_mark_states(station):
    return [alert["mark_state"] for alert in PageClient(station.url).get_alerts()]


def expect_result(tab, text):
    expect(tab.locator("#check-task")).to_contain_text(text)


def test_tap_on_sleeping_tablet_raises_alert_after_other_browser_answered(
    open_browser, station, drone, monkeypatch
):
    send_spot_checks(drone, station)
    laptop, tablet = open_browser(), open_browser(TABLET)
    monkeypatch.setattr(annotation_service, "LEASE_DURATION_S", -1)
    open_spot_checks(tablet, station)
    tablet.touchscreen.tap(*frame_to_viewport(tablet, 150, 140))
    tablet.context.set_offline(True)
    open_spot_checks(laptop, station)
    laptop.keyboard.press("n")
    expect_result(laptop, "0 misses and 1 false alarm")

    tablet.tap("#submit")
    expect_result(tablet, "is sent again")
    tablet.context.set_offline(False)
    expect_result(tablet, "1 miss")
    wait_until(lambda: list_mark_states(station) == ["marked"] and drone.get_summary().overall.fn == 1)
    assert [box.fit for box in drone.read_logged_records(Label)[-1].marks] == ["point"]


def test_marks_survive_reload_lost_reply_and_restart_and_can_be_withdrawn(open_browser, tmp_path):
    phone, laptop = open_browser(PHONE), open_browser()
    with (
        make_station(tmp_path / "station") as station,
        FakeDrone(tmp_path / "log", station.broker_url) as drone,
    ):
        send_spot_checks(drone, station)
        open_spot_checks(phone, station)
        click_centre(phone, SECOND)
        phone.reload()
        expect(phone.locator("#submit")).to_contain_text("Send 1 mark")
        phone.route("**/api/label", lambda route: route.abort())
        phone.route("**/api/label", lambda route: route.fetch() and route.abort(), times=1)
        with phone.expect_event("requestfailed", lambda request: request.url.endswith("/label")):
            phone.tap("#submit")
    phone.unroute("**/api/label")

    with make_station(tmp_path / "station", port=urlsplit(station.url).port) as station:
        expect_result(phone, "1 miss")
        assert station.state.flights[1].labels[1].revision == 0
        phone.tap("#withdraw")
        expect_result(
            phone, "No drone is sending any. Ask someone on another device to do the 1 skipped picture."
        )
        open_spot_checks(laptop, station)
        expect(laptop.locator("#alerts")).to_contain_text("has withdrawn the mark")
        expect(laptop.locator(".verdict span")).to_contain_text(["1 spot check is left"])
        click_centre(laptop, FIRST)
        laptop.keyboard.press("Enter")
        expect_result(laptop, "1 hit, 0 misses")
        expect(laptop.locator(".verdict span")).to_have_text(["Do not count this ground as cleared"])


def test_cant_tell_raises_alert_for_marks_and_can_be_taken_back(open_browser, station, drone):
    send_spot_checks(drone, station, 2)
    open_spot_checks(tab := open_browser(), station)
    click_centre(tab, SECOND)
    tab.keyboard.type("tt")
    expect(tab.locator("#alerts")).to_contain_text("could not tell")
    tab.click("#go-back")
    expect(tab.locator("#submit")).to_contain_text("Send 1 mark")
    tab.keyboard.press("Enter")
    wait_until(lambda: list_mark_states(station) == ["marked"])
    assert list(station.state.flights[1].labels) == [2]


def test_next_mark_leaves_previous_unchanged_and_second_enter_keeps_result(open_browser, station, tmp_path):
    header = {"classes": ["person", "boat"], "thresholds": [0.5, 0.5], "calibration": None}
    with FakeDrone(tmp_path / "log", station.broker_url, **header) as drone:
        send_spot_checks(drone, station, 2)
        tab = open_browser()
        tab.clock.install(time=0)
        open_spot_checks(tab, station)
        boxes = [(13, 32, 49, 88), (50, 89, 150, 189), (80, 120, 88, 132)]
        for key, box in zip("121", boxes, strict=True):
            tab.keyboard.press(key)
            drag_mouse(tab, *box)
        tab.mouse.dblclick(*frame_to_viewport(tab, 120, 150))
        tab.clock.pause_at(1000)
        tab.keyboard.press("Enter")
        expect_result(tab, "1 hit, 3 misses and 0 false alarms")
        tab.keyboard.press("Enter")
        assert tab.get_attribute("#checks", "data-step") == "result"
        tab.clock.resume()
        tab.click("#next")
        wait_for_drawing_step(tab)
        (label,) = wait_until(lambda: drone.read_logged_records(Label))
    assert [(box.name, box.fit) for box in label.marks] == [
        ("person", "tight"),
        ("boat", "tight"),
        ("person", "loose"),
        ("person", "point"),
    ]
    assert [box.xyxy for box in label.marks[:3]] == [pytest.approx(box, abs=1) for box in boxes]


def test_failed_image_load_is_retried(open_browser, station, drone):
    send_spot_checks(drone, station)
    tab, image_pattern = open_browser(), re.compile("/api/pictures/")
    tab.route(image_pattern, lambda route: route.abort())
    tab.goto(station.url)
    tab.click("#show-checks")
    expect_result(tab, "did not load")
    expect(tab.locator("#nothing")).to_be_disabled()
    tab.unroute(image_pattern)
    tab.click("#nothing")
    expect_result(tab, "1 false alarm")


def test_reference_pick_sends_bystanders(open_browser, station, drone):
    drone.add_record(ReferencePass(number=1, action="start"))
    send_spot_checks(drone, station, reference_pass=1)
    open_spot_checks(tab := open_browser(TABLET), station)
    drag_mouse(tab, *FIRST)
    drag_mouse(tab, *SECOND)
    tab.tap("#bystander")
    expect(tab.locator("#bystander")).to_have_attribute("aria-pressed", "true")
    tab.tap("#submit")
    expect_result(tab, "not one of the crew is now an alert")
    (label,) = wait_until(lambda: drone.read_logged_records(Label))
    assert (len(label.marks), label.bystanders) == (2, [1])


def test_captions_of_crowded_boxes_do_not_overlap(open_browser, station):
    tab = open_browser()
    tab.goto(station.url)
    areas = tab.evaluate("""async () => {
      const { CaptionLayout } = await import("/static/viewport.js");
      const context = document.createElement("canvas").getContext("2d"), areas = [];
      context.fillText = (text, x, y) => areas.push([x, y - 11, x + context.measureText(text).width, y + 2]);
      const layout = new CaptionLayout(context, [600, 400]);
      for (let x = 200; x < 320; x += 15) layout.add([x, 200, x + 12, 220], "false alarm", "red");
      layout.draw();
      return areas;
    }""")
    assert len(areas) >= 4
    for a, b in combinations(areas, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
