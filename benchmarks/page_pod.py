"""The POD table of `page.py`: the time from a drone's record to the updated page, after a long search.

The search is a lane pattern at 10 m/s, in sorties of 30 minutes. Ten hours span 25 km². All but the last
seconds are stored in the station directly, and a drone then sends those over MQTT. Lanes are further apart
than the footprint is wide, so a gap lies between every two. Each sample also raises an alert, and
measures when the page can read it and when the drone has the acknowledgement.
"""

import math
import time
from contextlib import closing
from itertools import islice, product
from statistics import median

import numpy as np
import psutil
from msgspec.structs import replace

from skytally.common.clock import get_utc_s
from skytally.coverage.segments import SegmentFile
from skytally.ground.database import StationDatabase
from skytally.ground.search_plan import SearchPlanStore
from skytally.ground.state import StationState
from skytally.link.compact_summary import build_summary_message
from skytally.link.settings import LinkSettings
from support.drones import HEALTHY, FakeDrone, PageClient, StationProcess
from support.external_services import wait_until
from support.pod_flights import POD_CALIBRATION, POD_PIPELINE, make_pod_header, make_valid_summaries
from support.search_flights import LENS, SPEED_M_S, generate_track, make_segment

POD_TABLE_HEADER = (
    "| flown | segments | first table | record to page: median, maximum | CPU per update | alert "
    "| acknowledgement | worker's memory |\n" + "|--:" * 8 + "|"
)
SORTIE_DURATION_S, SUMMARY_INTERVAL_S, LANE_SPACING_M = 1800, 5, 70.0
SAMPLE_COUNT, POINTS_PER_SAMPLE = 5, 2
WAIT_FOR_RESULT_JS = """async ([segmentCount, previous]) => {
  const { coverage } = await import("/static/coverage_store.js");
  const getLength_m = () => coverage.result.segments.reduce((sum, row) => sum + row.track_length_m, 0);
  while (coverage.result?.segments.length !== segmentCount || getLength_m() <= previous)
    await new Promise((resolve) => setTimeout(resolve, 20));
  const length_m = getLength_m();
  const images = [...document.querySelectorAll(".leaflet-pod-pane img")];
  await Promise.allSettled(images.map((image) => image.decode()));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return length_m;
}"""


def store_sorties(directory, points, segments):
    """Store `points` as sorties with a measured recall, and `segments`, in the station `directory`."""
    (summary_record,) = make_valid_summaries([0])
    message = build_summary_message("heron", 0, summary_record.summary, HEALTHY)
    with closing(StationDatabase(directory)) as database:
        state = StationState(database)
        for start in range(0, len(points), SORTIE_DURATION_S):
            flight_id = f"sortie-{start // SORTIE_DURATION_S + 1}"
            header = make_pod_header(flight_id=flight_id, lens=LENS, utc_s=get_utc_s(), seq=1)
            state.ingest_record("heron", flight_id, header)
            for second, point in enumerate(points[start : start + SORTIE_DURATION_S]):
                state.ingest_record("heron", flight_id, replace(point, seq=second + 2, t_s=float(second)))
                if second % SUMMARY_INTERVAL_S == 0:
                    state.ingest_summary(replace(message, flight_id=flight_id, t_s=second))
        SearchPlanStore(state).add_segments(SegmentFile(segments), may_replace=True)


def read_cpu_s(process):
    return sum(sum(entry.cpu_times()[:2]) for entry in (process, *process.children()))


def measure_sample(tab, page, drone, points, segment_count, length_m):
    """Return the new track length, and the seconds until the POD, an alert and its acknowledgement arrive."""
    start_s = time.monotonic()
    for point in points:
        drone.add_record(point)
    new_length_m = tab.evaluate(WAIT_FOR_RESULT_JS, [segment_count, length_m])
    pod_s = time.monotonic() - start_s
    run = tab.evaluate("import('/static/api.js').then(({ store }) => store.run)")
    # The find starts another update of the table.
    start_s, number = time.monotonic(), drone.add_find()
    wait_until(lambda: len(page.get_updates(run=run, track=10**9)["alerts"]) == number)
    alert_s, (outbox,) = time.monotonic() - start_s, drone.uplink._publisher.store.outboxes.values()
    wait_until(lambda: not outbox.queues["finds"])
    return new_length_m, (pod_s, alert_s, time.monotonic() - start_s)


def measure_pod_rows(browser, temp_directory, duration_s):
    """Yield a table row for 25 segments, and one for a search without segments."""
    side_m = math.sqrt(duration_s * SPEED_M_S * LANE_SPACING_M)
    track = generate_track(np.arange(0, side_m + 2 * LANE_SPACING_M, LANE_SPACING_M), side_m)
    size_m = side_m / 5
    segments = [
        make_segment(f"{x}{y}", x * size_m, y * size_m, (x + 1) * size_m + 99 * (x == 4), (y + 1) * size_m)
        for x, y in product(range(5), repeat=2)
    ]
    store_sorties(temp_directory / "station", list(islice(track, duration_s)), segments)
    station = StationProcess(temp_directory / "station")
    station.start()
    page, process = PageClient(station.startup_info["page"]), psutil.Process(station.process.pid)
    link = LinkSettings(station.startup_info["broker"])
    options = {"summary_interval_s": 1.0, "calibration": POD_CALIBRATION, "pipeline": POD_PIPELINE}
    try:
        with (
            browser.new_page(viewport={"width": 1366, "height": 768}) as tab,
            FakeDrone(temp_directory / "log", link, **options) as drone,
        ):
            tab.goto(station.startup_info["page"])
            tab.click("#show-segments")
            for segment_count in (len(segments), 0):
                start_s = time.monotonic()
                for segment in [] if segment_count else segments:
                    page.post("segments/edit", segment=segment.name, new_name=None).raise_for_status()
                row_count = max(segment_count, 1)
                length_m = tab.evaluate(WAIT_FOR_RESULT_JS, [row_count, 0])
                first_s, start_cpu_s, samples = time.monotonic() - start_s, read_cpu_s(process), []
                first_revision = read_revision(page)
                for _ in range(SAMPLE_COUNT):
                    points = list(islice(track, POINTS_PER_SAMPLE))
                    length_m = tab.evaluate(WAIT_FOR_RESULT_JS, [row_count, 0])
                    length_m, sample = measure_sample(tab, page, drone, points, row_count, length_m)
                    samples.append(sample)
                cpu_s = (read_cpu_s(process) - start_cpu_s) / (read_revision(page) - first_revision)
                pod_s, alert_s, acknowledgement_s = zip(*samples, strict=True)
                memory_mb = process.children()[0].memory_info().rss / 1e6
                cells = (
                    f"{duration_s // 60} min, {side_m**2 / 1e6:.1f} km²",
                    str(segment_count),
                    f"{first_s:.1f} s",
                    f"{median(pod_s):.2f} s, {max(pod_s):.2f} s",
                    *(f"{seconds:.2f} s" for seconds in (cpu_s, max(alert_s), max(acknowledgement_s))),
                    f"{memory_mb:.0f} MB",
                )
                yield f"| {' | '.join(cells)} |"
    finally:
        station.kill()


def read_revision(page):
    """Return the number of distinct results that the station has computed."""
    return int(page.http.get("/api/coverage").json()["versions"]["result"].split("-")[2])
