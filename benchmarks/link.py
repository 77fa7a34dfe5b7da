"""Measure the link and the station against their targets, on loopback, with the page open in Chromium.

Latency is the time from the drone logging an alert to its text appearing in the page's DOM. The low-bandwidth
and fleet trials use the agent's log, evaluator and link without a camera. The fault trial kills the real
agent. Requires Mosquitto, Chromium and the `dev` extra.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from skytally.common.clock import get_utc_s
from skytally.link.publisher import MQTT_OVERHEAD_BYTES
from skytally.schema.records import Label
from support.agent_process import MqttSubscriber
from support.drones import FakeDrone, LinkFaultScenario, StationProcess
from support.external_services import MosquittoBroker, require_program, wait_until
from support.flights import make_ground_truth
from support.lossy_proxy import LossyTcpProxy

SPOT_CHECK_IMAGE_BYTES = 80_000
RECORD_DISPLAY_TIMES_JS = """() => {
  window.displayTimes = {};
  const list = document.getElementById("alert-list");
  new MutationObserver(() => {
    const names = list.textContent.match(/trial-[0-9]+-[0-9]+/g) ?? [];
    for (const name of names) displayTimes[name] ??= Date.now() / 1000;
  }).observe(list, { childList: true, subtree: true, characterData: true });
}"""


@contextmanager
def start_broker(directory, name):
    """Yield a running Mosquitto if `name` is "Mosquitto", or None to select the embedded broker."""
    with ExitStack() as stack:
        mosquitto = MosquittoBroker(directory) if name == "Mosquitto" else None
        if mosquitto:
            mosquitto.start()
            stack.callback(mosquitto.stop)
        yield mosquitto


@contextmanager
def open_station_page(directory, mosquitto, browser):
    """Start a station and open its page. Yield the broker URL and the browser tab."""
    station = StationProcess(directory / "station", mosquitto and mosquitto.url)
    station.start()
    try:
        with browser.new_page(viewport={"width": 1366, "height": 768}) as tab:
            tab.goto(station.startup_info["page"])
            tab.evaluate(RECORD_DISPLAY_TIMES_JS)
            yield station.startup_info["broker"], tab
    finally:
        station.kill()


def measure_alert_latency(tab, logged_utc_s):
    """Wait until `tab` displays every alert in `logged_utc_s`, and return the latencies as text."""
    displayed_utc_s = wait_until(
        lambda: (times := tab.evaluate("displayTimes")).keys() >= logged_utc_s.keys() and times
    )
    latencies_s = [displayed_utc_s[name] - logged_s for name, logged_s in logged_utc_s.items()]
    median_s = statistics.median(latencies_s)
    return f"median {median_s:.2f} s, max {max(latencies_s):.2f} s of {len(latencies_s)} alerts"


def run_low_bandwidth_trial(directory, mosquitto, browser, duration_s):
    """Yield table rows for a 64 kbit/s link. The drone is not configured with that bandwidth."""
    rng, logged_utc_s = random.Random(0), {}
    with ExitStack() as stack:
        broker_url, tab = stack.enter_context(open_station_page(directory, mosquitto, browser))
        proxy = stack.enter_context(LossyTcpProxy(broker_url, kbit_s=64, delay_s=0.1))
        header_overrides = {"classes": ["person", "vehicle"], "thresholds": [0.5, 0.5], "calibration": None}
        drone = stack.enter_context(
            FakeDrone(directory / "log", proxy.url, summary_interval_s=1.0, **header_overrides)
        )
        for _ in range(10):
            drone.add_spot_check(rng.randbytes(SPOT_CHECK_IMAGE_BYTES))
        wait_until(lambda: drone.uplink.is_station_reachable)
        subscriber = stack.enter_context(MqttSubscriber(int(broker_url.rsplit(":")[-1])))
        for frame in range(1, 6):
            drone.add_record(
                Label(
                    frame=frame, marks=[*make_ground_truth(frame), *make_ground_truth(frame + 50, "vehicle")]
                )
            )
        start_s, initial_bytes = time.monotonic(), proxy.bytes_from_drone
        while time.monotonic() - start_s < duration_s:
            time.sleep(rng.uniform(0.7, 1.7))
            logged_utc_s[name := f"trial-0-{len(logged_utc_s)}"] = get_utc_s()
            drone.add_find(name)
        bytes_to_kbit_s = 8 / 1000 / (time.monotonic() - start_s)
        sent_kbit_s = (proxy.bytes_from_drone - initial_bytes) * bytes_to_kbit_s
        summary_kbit_s, status_kbit_s = (
            bytes_to_kbit_s * count_received_bytes(subscriber, kind) for kind in ("summary", "status")
        )
        yield (
            f"alert to page at 64 kbit/s, images in transit ({sent_kbit_s:.0f} kbit/s sent)",
            "2 s",
            measure_alert_latency(tab, logged_utc_s),
        )
        rates = f"{summary_kbit_s:.1f} kbit/s, and statuses {status_kbit_s:.1f}"
        yield "summaries of two classes", "8 kbit/s", rates


def count_received_bytes(subscriber, kind):
    messages = [
        message for message in subscriber.messages if message.topic.endswith(kind) and not message.retain
    ]
    return sum(len(message.payload) + len(message.topic) + MQTT_OVERHEAD_BYTES for message in messages)


def run_fault_trial(directory, mosquitto, _browser, duration_s):
    """Yield a table row of lost and duplicated records under link outages and process kills."""
    scenario = LinkFaultScenario(directory, mosquitto, phase_s=2.0).run(rounds=2 if duration_s > 10 else 1)
    lost_count = len(scenario.logged_finds - set(scenario.alert_numbers)) + len(
        scenario.reviewed - set(scenario.logged_reviews)
    )
    lost_count += len((scenario.labelled & scenario.logged_frames) - set(scenario.logged_labels))
    duplicate_count = sum(
        len(values) - len(set(values))
        for values in (scenario.alert_numbers, scenario.logged_labels, scenario.logged_reviews)
    )
    counts = (
        f"{len(scenario.alert_numbers)} alerts, {len(scenario.labelled)} labels "
        f"and {len(scenario.reviewed)} reviews"
    )
    rejection_note = (
        f"; {len(scenario.rejected_frames)} labels were for frames lost in a kill"
        if scenario.rejected_frames
        else ""
    )
    down_fraction = scenario.down_s / (scenario.down_s + scenario.up_s)
    trial = f"link down {down_fraction:.0%} of the time, {scenario.kill_count} kills"
    outcome = f"{lost_count} lost, {duplicate_count} duplicated of {counts}{rejection_note}"
    yield trial, "none lost or duplicated", outcome


def simulate_fleet(directory, broker_url, drone_count, duration_s, result_queue):
    """Run drones that each send a summary and track point every 1 s, and a find and spot check every 20 s."""
    rng, logged_utc_s = random.Random(0), {}
    with ExitStack() as stack:
        drones = [
            stack.enter_context(
                FakeDrone(directory / f"log-{index}", broker_url, f"drone-{index}", summary_interval_s=1.0)
            )
            for index in range(drone_count)
        ]
        wait_until(lambda: all(drone.uplink.is_station_reachable for drone in drones))
        start_s = time.monotonic()
        for tick in range(duration_s * drone_count):
            time.sleep(max(0.0, start_s + tick / drone_count - time.monotonic()))
            second, index = divmod(tick, drone_count)
            drones[index].add_track_point(second + 10 * index)
            if (second + index) % 20 == 0:
                drones[index].add_spot_check(rng.randbytes(SPOT_CHECK_IMAGE_BYTES))
                logged_utc_s[name := f"trial-{index}-{second}"] = get_utc_s()
                drones[index].add_find(name)
        result_queue.put(logged_utc_s)
        time.sleep(2)


def run_fleet_trial(directory, mosquitto, browser, duration_s):
    """Yield a table row of the alert latency with 50 drones, which run in a separate process."""
    spawn_context = multiprocessing.get_context("spawn")
    result_queue = spawn_context.Queue()
    with open_station_page(directory, mosquitto, browser) as (broker_url, tab):
        fleet_process = spawn_context.Process(
            target=simulate_fleet, args=(directory, broker_url, 50, duration_s, result_queue), daemon=True
        )
        fleet_process.start()
        yield "alert to page with 50 drones", "1 s", measure_alert_latency(tab, result_queue.get(timeout=120))
        fleet_process.join()


def main():
    trials = {"low_bandwidth": run_low_bandwidth_trial, "faults": run_fault_trial, "fleet": run_fleet_trial}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=trials, help="run only this trial")
    arguments = parser.parse_args()
    print("| trial | broker | target | measured |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temp_directory, sync_playwright() as playwright:
        os.environ["XDG_CONFIG_HOME"] = temp_directory  # for the agent's key
        browser = playwright.chromium.launch(executable_path=require_program("chromium"))
        for name in [arguments.only] if arguments.only else trials:
            for broker in ("embedded", "Mosquitto"):
                directory = Path(tempfile.mkdtemp(dir=temp_directory))
                with start_broker(directory, broker) as mosquitto:
                    for trial, target, measurement in trials[name](
                        directory, mosquitto, browser, 5 if arguments.quick else 15
                    ):
                        print(f"| {trial} | {broker} | {target} | {measurement} |", flush=True)


if __name__ == "__main__":
    main()
