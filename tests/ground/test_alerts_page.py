"""Alerts and alarms on the crew's page, in a real browser. Each page's clock advances only on request."""

import time
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from skytally.common.files import compute_sha256
from skytally.ground import drone_status
from skytally.schema.messages import StatusMessage, VerdictDetails
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, ImageRecord, TrackPoint
from support.drones import HEALTHY, PageClient, make_station
from support.external_services import find_free_port, wait_until
from support.flights import make_jpeg

LAPTOP, SMALL_LAPTOP = {"width": 1366, "height": 768}, {"width": 1024, "height": 700}
TABLET, PHONE = {"width": 820, "height": 1180}, {"width": 390, "height": 740}
MIN_VIEW_MS = 1000
OBSERVE_AUDIO_JS = """
  window.playedTones = [];
  window.OscillatorNode = class extends OscillatorNode {
    start(time) { playedTones.push(this.frequency.value); super.start(time); }
  };
  window.isAudioBlocked = false;
  window.AudioContext = class extends AudioContext {
    get state() { return isAudioBlocked ? "suspended" : "running"; }
  };
"""
ALERT_TONE_HZ, PROBLEM_TONE_HZ = 1320, 400


@pytest.fixture
def open_tab(chromium):
    """Return a function that opens a station's page as one user, with a paused clock."""
    errors = []
    with ExitStack() as stack:

        def open_station_page(station, viewport=LAPTOP, user_name="Ana"):
            tab = stack.enter_context(chromium.new_page(viewport=viewport))
            tab.on("pageerror", lambda error: errors.append(error))
            tab.add_init_script(f"localStorage.name ??= {user_name!r}; {OBSERVE_AUDIO_JS}")
            tab.clock.install(time=0)
            tab.clock.pause_at(3600)
            tab.goto(station.url)
            return tab

        yield open_station_page
    assert errors == []


def add_find(station, number, north_m=0.0, drone="heron", has_image=True, **overrides):
    """Ingest a record of find `number`. Lower numbers have higher scores, and so are displayed first."""
    jpeg, image_name = make_jpeg(number), f"find-{number}.jpg"
    position = GeoPosition(47 + number * 1e-3 + north_m / 111_170, 8.0, 6.0)
    fields = {"score": 1 - number / 100, "place": position, "picture": image_name} | overrides
    with station.state.lock:
        seq = len(station.state.registry.get_or_create_flight(drone, "flight-1").record_hashes) + 1
        find = Find(seq=seq, find=number, name="person", frame=1, xyxy=(1, 1, 9, 9), **fields)
        station.state.ingest_record(drone, "flight-1", find)
        if has_image:
            image = ImageRecord(
                seq=seq + 1, name=image_name, sha256=compute_sha256(jpeg), size_bytes=len(jpeg)
            )
            station.state.ingest_record(drone, "flight-1", image, jpeg)


def set_status(station, drone, health=HEALTHY, age_s=0.0, **verdict_details):
    """Ingest a status of `drone` that was sent `age_s` ago."""
    details = VerdictDetails(**{"verdict": "unknown", "reason": "Too few checks."} | verdict_details)
    status = StatusMessage(
        drone=drone,
        run="run",
        beat=time.monotonic_ns(),
        state="flying",
        flight_id="flight-1",
        health=health,
        judgement=details,
    )
    with station.state.lock:
        station.state.ingest_status(status, False, time.monotonic() - age_s)


@pytest.fixture(autouse=True)
def long_status_timeout(monkeypatch):
    monkeypatch.setattr(drone_status, "STATUS_TIMEOUT_S", 600.0)


def get_answers(station):
    return {alert["radio_name"]: alert["answer"] for alert in PageClient(station.url).get_alerts()}


def wait_for_image(tab, radio_name):
    expect(tab.locator("#alert h3")).to_have_text(radio_name)
    wait_until(
        lambda: tab.evaluate("import('/static/selection.js').then((module) => module.hasShownImage())")
    )


def view_alert(tab, radio_name):
    """Wait until `radio_name` is displayed, and then for long enough that it can be answered."""
    wait_for_image(tab, radio_name)
    tab.clock.run_for(MIN_VIEW_MS)


def accept_change(tab):
    expect(tab.locator("#change-accept")).to_be_disabled()
    tab.clock.run_for(MIN_VIEW_MS)
    tab.click("#change-accept")


def wait_for_tone(tab, frequency_hz):
    tab.clock.run_for(2000)
    wait_until(lambda: frequency_hz in tab.evaluate("playedTones"))
    tab.evaluate("playedTones.length = 0")


def test_confirmed_find_stays_displayed_and_listed_and_its_movement_is_flagged(open_tab, station):
    for number in range(1, 41):
        add_find(station, number)
    tab = open_tab(station)
    view_alert(tab, "Alpha 1")
    tab.keyboard.press("c")
    confirmed_position = tab.locator("#confirmed .position")
    expect(confirmed_position).to_have_text("47.00100, 8.00000 ± 6 m")
    tab.clock.run_for(3500)
    tab.keyboard.press("c")
    expect(tab.locator("#alert-message")).to_have_text("Alpha 1 is already answered. Choose Next alert.")
    expect(tab.locator("#alert .position")).to_have_text("47.00100, 8.00000 ± 6 m")

    tab.keyboard.press("a")
    add_find(station, 1, north_m=2)
    expect(confirmed_position).to_contain_text("47.00102")
    expect(confirmed_position).to_be_in_viewport(ratio=1)
    expect(tab.locator("#confirmed .flag")).to_have_count(0)
    add_find(station, 1, north_m=30)
    expect(tab).to_have_title("(39) ALERT · CHECK Alpha 1 · Skytally")
    expect(tab.locator("#confirmed .flag")).to_have_text("moved")
    tab.click("#alarm")
    expect(tab.locator("#alert-notes")).to_contain_text("moved 30 m from 47.00100, 8.00000")
    view_alert(tab, "Alpha 1")
    tab.click("text=I have read it out")
    expect(tab.locator("#confirmed .flag")).to_have_count(0)


def test_concurrent_rejection_leaves_confirmation_and_both_users_see_conflict(open_tab, station):
    add_find(station, 1)
    first_tab, second_tab = tabs = open_tab(station), open_tab(station, PHONE, "Ben")
    for tab in tabs:
        view_alert(tab, "Alpha 1")
    first_tab.keyboard.press("c")
    expect(second_tab.locator("#alert")).to_contain_text("by Ana")
    second_tab.clock.run_for(2000)
    second_tab.click("#alert-buttons >> text=Reject")
    for tab in tabs:
        expect(tab.locator("#alert-notes")).to_contain_text(
            "Ana confirmed it. Ben rejected it. It stays confirmed"
        )
        expect(tab.locator("#alarm")).to_have_text("CHECK Alpha 1")

    view_alert(second_tab, "Alpha 1")
    second_tab.keyboard.press("x")
    expect(second_tab.locator("#change")).to_contain_text("Change Alpha 1?")
    second_tab.keyboard.press("Enter")
    expect(second_tab.locator("#change")).to_be_hidden()
    assert get_answers(station) == {"Alpha 1": "confirmed"}
    view_alert(second_tab, "Alpha 1")
    second_tab.keyboard.press("x")
    accept_change(second_tab)
    expect(first_tab.locator("#alert .state")).to_have_text("rejected")
    expect(first_tab.locator("#alert-notes")).to_be_empty()


def test_rejection_from_tablet_that_slept_through_confirmation_is_conflict(open_tab, station):
    add_find(station, 1)
    tab = open_tab(station, TABLET, "Ben")
    view_alert(tab, "Alpha 1")
    with tab.expect_event("requestfailed"):
        tab.route("**/api/news*", lambda route: route.abort())
    station.reviews.submit_reviews({(1, 1): "confirmed"}, "Ana")
    tab.clock.fast_forward(95_000)
    expect(tab.locator("#alert .state")).to_have_text("new")
    tab.click("#alert-buttons >> text=Reject")
    expect(tab.locator("#alert-notes")).to_contain_text("Ana confirmed it. Ben rejected it.")
    assert get_answers(station) == {"Alpha 1": "confirmed"}


def test_double_click_rejects_one_alert_and_undo_makes_it_new(open_tab, station):
    add_find(station, 1)
    add_find(station, 2)
    tab = open_tab(station)
    view_alert(tab, "Alpha 1")
    tab.click("#alert-buttons >> text=Reject")
    wait_for_image(tab, "Bravo 1")
    tab.clock.run_for(400)
    tab.click("#alert-buttons >> text=Reject", force=True)
    expect(tab.locator("#alert-message")).to_have_text("Not answered. Look at Bravo 1 first.")
    assert get_answers(station) == {"Alpha 1": "rejected", "Bravo 1": None}
    tab.click("text=Undo Alpha 1")
    expect(tab.locator("#alarm")).to_have_text("2 NEW ALERTS")
    expect(tab.locator("#alert h3")).to_have_text("Alpha 1")


def test_shortcut_does_not_answer_off_screen_alert_or_overwrite_open_one(open_tab, station):
    add_find(station, 1)
    tab = open_tab(station, PHONE)
    view_alert(tab, "Alpha 1")
    tab.locator("#metrics").scroll_into_view_if_needed()
    tab.keyboard.press("x")
    expect(tab.locator("#alert-message")).to_have_text("Not answered. Look at Alpha 1 first.")
    expect(tab.locator("#alert img")).to_be_in_viewport(ratio=1)

    view_alert(tab, "Alpha 1")
    tab.keyboard.press("u")
    tab.click(".row:has(.unsure)")
    add_find(station, 2)
    expect(tab.locator(".row", has_text="Bravo 1")).to_be_attached()
    expect(tab.locator("#alarm")).to_have_text("1 NEW ALERT")
    view_alert(tab, "Alpha 1")
    tab.keyboard.press("x")
    expect(tab.locator("#alert-message")).to_contain_text("Alpha 1 is already answered")
    assert get_answers(station) == {"Alpha 1": "unsure", "Bravo 1": None}


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [({"score": None}, "Someone marked it"), ({"has_image": False}, "Its picture has not come yet")],
)
def test_rejecting_marked_or_unseen_object_needs_consent(open_tab, station, overrides, expected_reason):
    add_find(station, 1, **overrides)
    tab = open_tab(station)
    if "has_image" not in overrides:
        wait_for_image(tab, "Alpha 1")
    expect(tab.locator("#alert h3")).to_have_text("Alpha 1")
    tab.clock.run_for(MIN_VIEW_MS)
    tab.keyboard.press("x")
    expect(tab.locator("#change")).to_contain_text(expected_reason)
    assert get_answers(station) == {"Alpha 1": None}


def test_confirmation_survives_outage_and_reload_and_banner_clears_after_restart(open_tab, tmp_path):
    port = find_free_port()
    with make_station(tmp_path, port=port) as station:
        add_find(station, 1, drone="kite")
        add_find(station, 1, drone="heron", score=0.999)
        tab = open_tab(station)
        view_alert(tab, "Bravo 1")
    tab.keyboard.press("c")
    expect(tab.locator("#alert-message")).to_contain_text("Your answer to Bravo 1 is not sent yet")
    tab.clock.run_for(5000)
    expect(tab).to_have_title("(2) ALERT · NO CONTACT · Skytally")
    tab.route("**/api/review", lambda route: route.abort())
    with make_station(tmp_path, port=port) as station:
        tab.reload()
        expect(tab.locator("#faults")).to_contain_text("That did not reach the station")
        tab.unroute("**/api/review")
        tab.clock.run_for(1000)
        expect(tab.locator("#confirmed")).to_contain_text("Bravo 1")
        expect(tab.locator("#confirmed")).to_contain_text("heron")
        expect(tab.locator("#faults")).to_be_empty()


def test_request_error_expires_without_another_request(open_tab, station):
    tab = open_tab(station)
    tab.route("**/api/take", lambda route: route.abort())
    tab.evaluate("import('/static/api.js').then(({ postJson }) => postJson('take').catch(() => null))")
    expect(tab.locator("#faults")).to_contain_text("That did not reach the station")
    tab.clock.run_for(6000)
    expect(tab.locator("#faults")).to_be_empty()


def test_new_drone_fault_is_audible_and_visible_at_every_size_despite_older_fault(open_tab, station):
    set_status(station, "heron", verdict="degraded", failures=["missed_objects"])
    set_status(station, "kite")
    tab = open_tab(station, SMALL_LAPTOP)
    expect(tab).to_have_title("heron: DEGRADED · Skytally")
    wait_for_tone(tab, PROBLEM_TONE_HZ)
    tab.click("#status")
    expect(tab.locator("#problem-list")).to_contain_text("search this ground again")
    tab.keyboard.press("Escape")

    for title, status in (
        ("CAMERA BLIND", {"health": replace(HEALTHY, camera="blind")}),
        ("NO NEWS", {"age_s": 700}),
    ):
        set_status(station, "kite", **status)
        expect(tab).to_have_title(f"kite: {title} · Skytally")
        wait_for_tone(tab, PROBLEM_TONE_HZ)
    expect(tab.locator("#drone-faults")).to_have_text("2 drones need help. kite: NO NEWS · heron: DEGRADED")
    for viewport in (LAPTOP, SMALL_LAPTOP, TABLET, PHONE):
        tab.set_viewport_size(viewport)
        tab.locator("#metrics").scroll_into_view_if_needed()
        expect(tab.locator("#drone-faults")).to_be_in_viewport(ratio=1)
        assert tab.locator("#drone-faults").evaluate("(node) => node.scrollHeight <= node.clientHeight + 1")


def test_blocked_audio_is_not_reported_as_on_and_alert_sounds_once_unblocked(open_tab, station):
    tab = open_tab(station)
    tab.evaluate("isAudioBlocked = true")
    add_find(station, 1)
    tab.click("h1")
    expect(tab.locator("#alarm")).to_have_text("1 NEW ALERT")
    expect(tab.locator("#sound")).to_have_text("Turn sound on")
    assert tab.evaluate("playedTones") == []
    tab.evaluate("isAudioBlocked = false")
    expect(tab.locator("#sound")).to_have_text("Sound is on")
    wait_for_tone(tab, ALERT_TONE_HZ)


def test_alerts_and_warnings_move_no_button_and_each_warning_gives_advice(open_tab, station):
    set_status(station, "heron")
    tab = open_tab(station)
    expect(tab.locator("#verdicts")).to_have_text("heron: UNKNOWN")

    def measure_buttons():
        buttons = tab.locator("nav button, #top button, #alerts > .buttons button, .tabs button")
        script = "(nodes) => nodes.map((node) => node.getBoundingClientRect().toJSON())"
        return [
            tab.set_viewport_size(size) or buttons.evaluate_all(script)
            for size in (LAPTOP, SMALL_LAPTOP, TABLET, PHONE)
        ]

    expected_boxes = measure_buttons()
    add_find(station, 1, place=GeoPosition(47.0, 8.0, None, "the camera's angle is unknown"))
    set_status(station, "kite", age_s=700)
    set_status(station, "heron", replace(HEALTHY, disk="low"), warnings=["The picture is darker."])
    expect(tab.locator("#drones .warning")).to_have_text(
        [
            "⚠ Tell the pilot: The disk is low.",
            "⚠ Tell the search leader that the detector is untested in these conditions. "
            "The picture is darker.",
        ]
    )
    assert measure_buttons() == expected_boxes


def test_phone_map_omits_outlier_marks_lost_drone_and_reveals_selected_find(open_tab, station):
    for drone, age_s in (("heron", 0), ("kite", 700)):
        with station.state.lock:
            station.state.ingest_record(drone, "flight-1", TrackPoint(seq=1, lat_deg=47.0015, lon_deg=8.0))
        set_status(station, drone, age_s=age_s)
    add_find(station, 1, score=0.5)
    add_find(station, 2)
    add_find(station, 3, score=0.1, place=GeoPosition(48.0, 9.0, 6.0))
    tab = open_tab(station, PHONE)
    wait_for_image(tab, "Bravo 1")
    expect(tab.locator("#alert-buttons")).to_be_in_viewport(ratio=1)
    expect(tab.locator("#map-outliers")).to_contain_text("1 position")
    expect(tab.locator(".pin b")).to_have_text(["Bravo 1", "Alpha 1"])
    assert (
        len(set(tab.locator(".aircraft svg").evaluate_all("(nodes) => nodes.map((n) => n.outerHTML)"))) == 2
    )

    tab.select_option("#coordinate-format", "mgrs")
    expect(tab.locator(".aircraft.lost")).to_have_text("kite: NO NEWS for 12 min32T MT 23976 05816")
    expect(tab.locator("#alert .position")).to_contain_text("32T MT 23977 05871")
    tab.locator("#metrics").scroll_into_view_if_needed()
    tab.locator(".pin", has_text="Alpha 1").locator("i").click(force=True)
    expect(tab.locator("#alert h3")).to_have_text("Alpha 1")
    expect(tab.locator("#alert img")).to_be_in_viewport(ratio=1)

    tab.click(".row:has-text('Charlie 1')")
    tab.locator("#map-view").scroll_into_view_if_needed()
    expect(tab.locator(".pin.selected", has_text="Charlie 1").locator("i")).to_be_in_viewport()


def test_shortcut_after_entering_name_reviews_alert(open_tab, station):
    add_find(station, 1)
    tab = open_tab(station, user_name="")
    tab.click("text=Your name")
    tab.keyboard.type("Cruz\n")
    expect(tab.locator("#name-dialog")).to_be_hidden()
    expect(tab.locator("#alert-buttons .primary")).to_be_disabled()
    view_alert(tab, "Alpha 1")
    tab.keyboard.press("c")
    expect(tab.locator("#alert small")).to_have_text("by Cruz")
