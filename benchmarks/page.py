"""Measure the response times of the station's page in Chromium, after a short flight and a 10-hour flight.

Each is the CPU time of the page's main thread until it has painted the result, so load affects it little.
A second table gives the time from a drone's record to the updated POD on the page, after ten hours of flight.
Requires Chromium and the `dev` extra.
"""

import argparse
import math
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from page_pod import POD_TABLE_HEADER, measure_pod_rows
from playwright.sync_api import sync_playwright

from skytally.link.settings import LinkSettings
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, TrackPoint
from support.drones import FakeDrone, PageClient, StationProcess
from support.external_services import require_program, wait_until

METRES_PER_DEGREE = 111_320
SPEED_M_S, LANE_LENGTH_M, SWATH_M = 8, 1500, 50
GET_LOADED_COUNTS_JS = "import('/static/api.js').then(({ store }) => [store.track.length, store.alerts.size])"
PRESS_KEY_JS = """async ([key, elementId]) => {
  const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const getText = () => document.getElementById(elementId)?.textContent;
  const initialText = getText();
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  do await waitForPaint(); while (elementId && getText() === initialText);
}"""


def compute_position(second, north_m=0, east_m=0):
    """Return (latitude, longitude) at `second` of a parallel-track search, offset by `north_m`, `east_m`."""
    lane, along_m = divmod(second * SPEED_M_S, LANE_LENGTH_M)
    north_m += LANE_LENGTH_M - along_m if lane % 2 else along_m
    east_m += lane * SWATH_M
    return 47 + north_m / METRES_PER_DEGREE, 8 + east_m / METRES_PER_DEGREE / math.cos(math.radians(47))


def populate_flight(drone, page, duration_s, alert_count):
    """Log `duration_s` track points and `alert_count` finds, and wait until the station has them."""
    rng, half_m = random.Random(0), SWATH_M / 2
    corners = [(-half_m, -half_m), (half_m, -half_m), (half_m, half_m), (-half_m, half_m)]
    for second in range(duration_s):
        lat_deg, lon_deg = compute_position(second)
        footprint = [compute_position(second, *corner) for corner in corners]
        drone.add_record(TrackPoint(lat_deg=lat_deg, lon_deg=lon_deg, height_m=60.0, seen=footprint))
    for find_number in range(1, alert_count + 1):
        position = GeoPosition(
            *compute_position(rng.randrange(duration_s), 0, rng.uniform(-half_m, half_m)), 6.0
        )
        drone.add_record(
            Find(
                find=find_number,
                name="person",
                score=rng.random(),
                frame=1,
                xyxy=(1, 2, 11, 22),
                place=position,
            )
        )
    cursor = {"run": page.get_updates()["run"], "track": duration_s - 1}
    wait_until(lambda: page.get_updates(**cursor)["track"] and len(page.get_alerts()) == alert_count, 300)


def read_cpu_ms(session):
    metrics = session.send("Performance.getMetrics")["metrics"]
    return 1000 * next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")


def measure_key_press_ms(tab, session, key, element_id=None):
    """Return the time from pressing `key` until the next paint, or until the text of `element_id` changes."""
    time.sleep(1.5)  # the page ignores a review of an alert that has only just appeared
    start_ms = read_cpu_ms(session)
    tab.evaluate(PRESS_KEY_JS, [key, element_id])
    return read_cpu_ms(session) - start_ms


def measure_page_ms(browser, url, duration_s, alert_count):
    """Yield the load time, then the median times to zoom, pan and review an alert, in milliseconds."""
    with browser.new_page(viewport={"width": 1366, "height": 768}) as tab:
        session = tab.context.new_cdp_session(tab)
        session.send("Performance.enable")
        tab.goto(url)
        wait_until(lambda: tab.evaluate(GET_LOADED_COUNTS_JS) == [duration_s, alert_count], 300)
        tab.evaluate(PRESS_KEY_JS, ["", None])
        yield read_cpu_ms(session)
        for key, element_id in (("+", None), ("ArrowLeft", None), ("u", "alert-count")):
            yield median(measure_key_press_ms(tab, session, key, element_id) for _ in range(5))


def measure_table_row(browser, temp_directory, duration_s, alert_count):
    station = StationProcess(temp_directory / "station")
    station.start()
    url, link = (
        station.startup_info["page"],
        LinkSettings(station.startup_info["broker"], bandwidth_kbit_s=100_000),
    )
    try:
        with FakeDrone(temp_directory / "log", link, summary_interval_s=1.0) as drone:
            populate_flight(drone, PageClient(url), duration_s, alert_count)
            times = " | ".join(
                f"{ms:.0f} ms" for ms in measure_page_ms(browser, url, duration_s, alert_count)
            )
    finally:
        station.kill()
    return f"| {duration_s // 60} min | {alert_count:,} | {times} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="measure only the short flight")
    parser.add_argument("--pod", action="store_true", help="measure only the POD's updates")
    arguments = parser.parse_args()
    sizes = [(600, 50)] if arguments.quick else [(600, 50), (36_000, 5000)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"))
        if not arguments.pod:
            print("| flight duration | alerts | load | zoom | pan | review an alert |\n" + "|--:" * 6 + "|")
            for size in sizes:
                with tempfile.TemporaryDirectory() as temp_directory:
                    print(measure_table_row(browser, Path(temp_directory), *size), flush=True)
            print()
        print(POD_TABLE_HEADER)
        with tempfile.TemporaryDirectory() as temp_directory:
            for row in measure_pod_rows(browser, Path(temp_directory), 1200 if arguments.quick else 36_000):
                print(row, flush=True)


if __name__ == "__main__":
    main()
