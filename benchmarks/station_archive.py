"""Measure a station's memory, start-up CPU time and first page load against the number of stored flights.

The flights are logs in the station's `flights/` directory, in weekly searches.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil

from skytally.common import clock
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, TrackPoint
from support.drones import PageClient, StationProcess
from support.flights import FlightBuilder

FLIGHTS_PER_SEARCH, SEARCH_INTERVAL_S = 5, 7 * 86_400
TRACK_POINT_COUNT, FIND_COUNT = 600, 20
IDLE_INTERVAL_S, MAX_IDLE_CPU_S = 3.0, 0.3


def write_flight(directory, index, flights_per_search):
    """Write the flight `index`, counted backwards in time."""
    start_utc_s = clock.get_utc_s() - index // flights_per_search * SEARCH_INTERVAL_S
    with patch.object(clock, "get_utc_s", lambda: start_utc_s):
        builder = FlightBuilder.create(directory, f"flight-{index:04}").add_frames(20)
        for second in range(TRACK_POINT_COUNT):
            lat_deg = 47 + second * 7e-5
            footprint = [
                (lat_deg + north, 8 + east) for north, east in ((0, 0), (4e-4, 0), (4e-4, 6e-4), (0, 6e-4))
            ]
            builder.log.append_record(TrackPoint(lat_deg=lat_deg, lon_deg=8.0, seen=footprint))
        for number in range(2, FIND_COUNT + 1):
            position = GeoPosition(47 + number * 1e-3, 8.0, 6.0)
            builder.add_record(
                Find(find=number, name="person", score=0.5, frame=1, xyxy=(1, 1, 9, 9), place=position)
            )
        builder.seal_log()


def measure_start(directory, flight_count):
    """Start a station, and return its CPU seconds until idle, its RSS in MB and its first load in MB."""
    station = StationProcess(directory)
    station.start()
    try:
        process, page = psutil.Process(station.process.pid), PageClient(station.startup_info["page"])
        cpu_s = -MAX_IDLE_CPU_S
        while sum(process.cpu_times()[:2]) - cpu_s > MAX_IDLE_CPU_S or count_flights(page) < flight_count:
            cpu_s = sum(process.cpu_times()[:2])
            time.sleep(IDLE_INTERVAL_S)
        cursor, size_bytes = {}, 0
        while (updates := (response := page.http.get("/api/news", params=cursor)).json())["track"]:
            size_bytes += response.num_bytes_downloaded
            cursor = dict(
                zip(("flights", "alerts", "track"), updates["cursor"], strict=True), run=updates["run"]
            )
        return cpu_s, process.memory_info().rss / 1e6, size_bytes / 1e6
    finally:
        station.kill()


def count_flights(page):
    return page.get_updates()["search"]["stored_flight_count"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="measure only 20 flights")
    parser.add_argument("--flights", type=int, nargs="+", default=[20, 200, 1000], help="in ascending order")
    parser.add_argument("--flights-per-search", type=int, default=FLIGHTS_PER_SEARCH)
    arguments = parser.parse_args()
    print("| stored flights | start | CPU until idle | memory | first page load |\n|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temp_directory:
        directory, written_count = Path(temp_directory), 0
        for flight_count in [20] if arguments.quick else arguments.flights:
            for index in range(written_count, flight_count):
                write_flight(directory / "flights", index, arguments.flights_per_search)
            written_count = flight_count
            for path in directory.glob("station.db*"):
                path.unlink()
            for name in ("first, importing", "restart"):
                cpu_s, memory_mb, load_mb = measure_start(directory, flight_count)
                print(
                    f"| {flight_count:,} | {name} | {cpu_s:.1f} s | {memory_mb:.0f} MB | {load_mb:.2f} MB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
