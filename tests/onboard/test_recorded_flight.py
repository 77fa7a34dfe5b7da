"""A directory of videos with subtitles, from `skytally run` to the exports and the audit report."""

import csv
import json
import re
from fractions import Fraction

from skytally.geo.coordinates import compute_offset_m
from support.cards import run_command
from support.graphs import draw_blobs, write_blob_detector
from support.recordings import LAT_DEG, LON_DEG, format_keyed_entry, format_srt, write_video

FIELDS = "[focal_len: 40.00] [rel_alt: 50.000 abs_alt: 900.000] [gb_yaw: 90.0 gb_pitch: -90.0 gb_roll: 0.0]"
# The diagonal of a 160 × 128 frame is 43.27 mm in 35 mm format. At 40 mm and 50 m, a pixel covers:
METRES_PER_PIXEL = 0.2639


def test_find_has_its_position_file_and_recording_time_in_every_output(tmp_path):
    card = tmp_path / "card"
    card.mkdir()
    empty, person = (draw_blobs(blobs, (160, 128)) for blobs in ([], [(112, 16, 0.9)]))
    for name, start_s, frames in (("DJI_0001", 0, [empty] * 2), ("DJI_0002", 600, [empty] * 13 + [person])):
        write_video(card / f"{name}.MP4", frames, frames_per_s=Fraction(1, 6))
        entries = [format_keyed_entry(s, 0, 2 * s, FIELDS, start_s) for s in range(6 * len(frames))]
        (card / f"{name}.SRT").write_text(format_srt(entries))
    write_blob_detector(tmp_path / "blobs.onnx", (160, 128))
    options = ["--model", "blobs.onnx", "--threshold", 0.3, "--flight-id", "one"]
    output = run_command(tmp_path, "run", "--source", "card", *options)
    assert "Finds in 11:18 of recording: 1" in output
    assert "DJI_0002.MP4 at 1:18, frame 14: 46.49" in output

    run_command(tmp_path, "export", "flights/one", "--format", "kml", "--out", "finds.kml")
    kml = (tmp_path / "finds.kml").read_text()
    assert "first seen in DJI_0002.MP4 at 1:18, frame 14, 2024-05-04 10:31:48 camera time" in kml
    lon_deg, lat_deg = map(float, re.search(r"<Point>\s*<coordinates>([^<]+)", kml)[1].split(","))
    expected_m = complex(-40 * METRES_PER_PIXEL, 156 + 40 * METRES_PER_PIXEL)
    assert abs(compute_offset_m((LAT_DEG, LON_DEG), (lat_deg, lon_deg)) - expected_m) < 0.5

    run_command(
        tmp_path, "export", "flights/one", "--format", "csv", "--table", "finds", "--out", "finds.csv"
    )
    (row,) = csv.DictReader((tmp_path / "finds.csv").read_text("utf-8-sig").splitlines())
    columns = ("frame", "file", "file_frame", "offset_s", "local_time", "utc")
    assert [row[name] for name in columns] == [
        "16",
        "DJI_0002.MP4",
        "14",
        "78.0",
        "2024-05-04T10:31:48.000",
        "",
    ]

    audit = json.loads(run_command(tmp_path, "audit", "flights/one", "--json", "--report", "report.html"))
    assert (audit["duration_s"], audit["capture_duration_s"], audit["figures_agree"]) == (678, 90, True)
    report = (tmp_path / "report.html").read_text()
    assert "lasted 11:18" in report
    assert "DJI_0002.MP4 at 1:18, frame 14" in report
